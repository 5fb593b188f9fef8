"""PyTorch's side of benchmarks.recurrent. It needs only torch and numpy.

python torch_recurrent.py PROBLEM.npz RESULT.npz THREADS
"""

import sys
import time

import numpy as np
import torch

TIMED_STEPS = 20


def main(problem_path: str, result_path: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    torch.set_flush_denormal(True)
    problem = {name: torch.from_numpy(array) for name, array in np.load(problem_path).items()}
    x, labels = problem.pop("x"), problem.pop("labels")
    rows, units = problem["weight_hh_l0"].shape
    kind = torch.nn.LSTM if rows == 4 * units else torch.nn.GRU
    layer = kind(x.shape[-1], units, batch_first=True)
    head = torch.nn.Linear(units, len(problem["bias"]))
    parameters = {**dict(layer.named_parameters()), **dict(head.named_parameters())}
    for name, parameter in parameters.items():
        parameter.data = problem[name]

    def backward() -> None:
        torch.nn.functional.cross_entropy(head(layer(x)[0][:, -1]), labels).backward()

    backward()
    gradients = {name: each.grad.numpy().copy() for name, each in parameters.items()}
    optimizer, seconds = torch.optim.Adam(parameters.values()), []
    for _ in range(TIMED_STEPS):
        started = time.perf_counter()
        optimizer.zero_grad()
        backward()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
    np.savez(result_path, seconds=np.median(seconds), **gradients)


if __name__ == "__main__":
    main(*sys.argv[1:])
