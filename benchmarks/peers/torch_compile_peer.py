"""PyTorch with the forward pass, the loss and their gradients compiled. It needs a C++ compiler."""

from functools import partial

import torch

from benchmarks.peers import torch_peer
from benchmarks.workload import Step, Workload


def prepare(workload: Workload, threads: int, setting: str) -> Step:
    compiled = partial(torch.compile, fullgraph=True, dynamic=False)
    return torch_peer.prepare(workload, threads, setting, compiled)
