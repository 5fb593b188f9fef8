"""Time attention, norms and activations, fused and spelled out.

See docs/reference/performance.md.
"""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np

from benchmarks import machine
from circlet.compiler import Batching, CompileOptions, Task, compile_task
from circlet.compiler.constants import ConstantFolder
from circlet.compiler.pipeline import STAGES
from circlet.ir import Tensor
from circlet.kernels import host_target
from circlet.ops import Builder
from circlet.ops.dense import matmul
from circlet.ops.normalization import standardize
from circlet.runtime.executable import Arena, Executable
from circlet.runtime.profile import kernel_times, profiling

Part = Callable[[Builder], tuple[list[Tensor], Tensor]]
"""Spells something out, and gives its inputs and its output."""
FEWEST_RUNS = 3


def attention(
    batch: int, heads: int, queries: int, keys: int, depth: int, is_causal: bool, g: Builder
) -> tuple[list[Tensor], Tensor]:
    inputs = [Tensor("x", (batch, length, heads, depth)) for length in (queries, keys, keys)]
    q, k, v = (g.transpose(x, (0, 2, 1, 3)) for x in inputs)
    scores = g.affine(matmul(g, q, k, transpose_b=True), depth**-0.5)
    if is_causal:
        scores = g.add(scores, g.constant(np.triu(np.full((queries, keys), -np.inf), 1)))
    return inputs, g.transpose(matmul(g, g.emit("softmax", scores), v), (0, 2, 1, 3))


def layer_norm(rows: int, width: int, g: Builder) -> tuple[list[Tensor], Tensor]:
    x, ones = Tensor("x", (rows, width)), g.constant(np.ones(width))
    return [x], g.add(g.mul(standardize(g, x, [-1], 1e-5), ones), ones)


def activation(kind: str, g: Builder) -> tuple[list[Tensor], Tensor]:
    x = Tensor("x", (256, 1536))
    if kind == "silu":
        return [x], g.mul(x, g.emit("logistic", x))
    return [x], g.emit("GELU", x, approximate=kind == "tanh")


def attention_part(text: str) -> dict[str, Part]:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){4}( causal)?", text):
        raise argparse.ArgumentTypeError(
            "it must be like 4x12x64x64x32, or '1x9x512x512x64 causal'"
        )
    sizes = map(int, re.findall(r"\d+", text))
    return {f"attention {text}": partial(attention, *sizes, text.endswith("causal"))}


PARTS: dict[str, Part] = {
    **attention_part("4x12x64x64x32"),
    **attention_part("1x12x512x512x64"),
    **attention_part("1x12x512x512x64 causal"),
    "layer norm 256x384": partial(layer_norm, 256, 384),
    "GELU 256x1536": partial(activation, "erf"),
    "GELU by tanh 256x1536": partial(activation, "tanh"),
    "SiLU 256x1536": partial(activation, "silu"),
}


def task_of(part: Part, learns: bool) -> Task:
    g = Builder()
    inputs, y = part(g)
    if not learns:
        return Task(g.graph(inputs, [y]))
    g.scope, dy = "loss", Tensor("dy", y.shape)
    loss = g.sum(g.reshape(g.mul(y, dy), (1, y.size)), [1])
    graph, wanted = g.graph([*inputs, dy], [loss]), tuple(range(len(inputs)))
    return Task(graph, has_loss=True, differentiates=True, input_gradients=wanted)


def timer(task: Task, threads: int, fuses: bool) -> Callable[[], float]:
    """Gives the seconds of one run's kernels, without those of the loss."""
    with mock.patch.dict(STAGES, {} if fuses else {"patterns": lambda step: step}):
        program = compile_task(task, CompileOptions(host_target(threads), Batching(1, 1, 1)))
    arena, rng = Arena(0), np.random.default_rng(0)
    arena.resize(program.workspace_bytes)
    executable = Executable(program, arena, ConstantFolder().fold(program.constants))
    arrays = [rng.standard_normal(tensor.shape, np.float32) for tensor in task.graph.inputs]

    def run() -> float:
        with profiling(executable):
            executable.check(executable.run(arrays, 1))
        return sum(call.seconds for call in kernel_times(executable, 1) if call.layer != "loss")

    return run


def fastest(task: Task, threads: int, seconds: float) -> list[float]:
    """Spelled out and fused, which take turns."""
    timers = [timer(task, threads, fuses) for fuses in (False, True)]
    runs, deadline = [], time.perf_counter() + seconds
    while len(runs) < FEWEST_RUNS or time.perf_counter() < deadline:
        runs.append([run() for run in timers])
    return [min(column) for column in zip(*runs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = "attention's batch, heads, queries, keys and depth, in place of the usual parts"
    parser.add_argument("shapes", nargs="*", type=attention_part, help=shapes)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each pair of figures")
    options = parser.parse_args()
    print(f"{machine.cpu_name()} ({machine.instruction_set()}); threads: {options.threads}\n")
    print("| Milliseconds | Forward, spelled out | Fused | With gradients, spelled out | Fused |")
    print("|---|---|---|---|---|")
    for name, part in (item for found in options.shapes or [PARTS] for item in found.items()):
        tasks = [task_of(part, learns) for learns in (False, True)]
        times = [each for task in tasks for each in fastest(task, options.threads, options.seconds)]
        print(f"| {name} |", " | ".join(f"{1e3 * each:.3f}" for each in times), "|")


if __name__ == "__main__":
    main()
