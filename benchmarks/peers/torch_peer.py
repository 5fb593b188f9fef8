"""PyTorch in eager mode, with fused Adam."""

import itertools
import math
from collections.abc import Callable

import torch
from torch.nn import functional

from benchmarks.layers import Network
from benchmarks.peers.torch_operations import OPERATIONS
from benchmarks.workload import BETA1, BETA2, EPSILON, LEARNING_RATE, Array, Step, Workload

LOSSES = {"cross_entropy": functional.cross_entropy, "mse": functional.mse_loss}

Forward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From the inputs and the targets to the loss."""


def prepare(
    workload: Workload,
    threads: int,
    setting: str,
    compiled: Callable[[Forward], Forward] | None = None,
) -> Step:
    # First, because the pool's threads inherit the mode when they start.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)

    def to_tensor(array: Array) -> torch.Tensor:
        """A copy in PyTorch's own aligned memory."""
        is_permuted = array.ndim == 4 and setting == "channels_last"
        layout = torch.channels_last if is_permuted else torch.contiguous_format
        return torch.from_numpy(array).clone(memory_format=layout)

    network = Network(workload.layers(), OPERATIONS)
    weights = {name: to_tensor(array).requires_grad_() for name, array in workload.weights()}
    optimizer = torch.optim.Adam(weights.values(), LEARNING_RATE, (BETA1, BETA2), fused=True)
    loss_function = LOSSES[workload.loss]
    batches = [(to_tensor(inputs), to_tensor(targets)) for inputs, targets in workload.batches()]
    step_numbers = itertools.count(1)

    def eager(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return loss_function(network(weights, inputs), targets)

    forward = compiled(eager) if compiled else eager

    def step(batch_index: int) -> float:
        loss = forward(*batches[batch_index])
        loss.backward()
        # PyTorch adds epsilon after the bias correction; scaling it gives Keras's update exactly.
        correction = math.sqrt(1 - BETA2 ** next(step_numbers))
        optimizer.param_groups[0]["eps"] = EPSILON / correction
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
