"""The layers whose products are timed, and timing one of them in Circlet or in OpenBLAS."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.workload import Array
from circlet.compiler import Batching, CompileOptions, StateLayout, Task, compile_task
from circlet.compiler.constants import ConstantFolder
from circlet.ir import Graph, Shape, Tensor
from circlet.kernels import host_target
from circlet.ops import PRIMITIVES, Builder
from circlet.ops.window import Window
from circlet.runtime.executable import Arena, Executable
from circlet.runtime.profile import kernel_times, profiling

DIRECTIONS = ("forward", "input", "weight")
"""The layer itself, and the gradients of its input and of its weight."""
FEWEST_RUNS = 3
NOISE = np.random.default_rng(0).standard_normal(100_003, np.float32)
"""Repeated to any size. Its length is prime, so no two rows of a matrix are alike."""


class Dense(NamedTuple):
    rows: int
    inputs: int
    outputs: int

    def emit(self, g: Builder) -> Tensor:
        x, weight = Tensor("x", (self.rows, self.inputs)), Tensor("w", (self.outputs, self.inputs))
        return g.emit("matmul", x, weight, transpose_a=False, transpose_b=True)

    @property
    def plain(self) -> "Dense":
        return self


class Convolution(NamedTuple):
    images: int
    side: int
    inputs: int
    outputs: int
    taps: int
    stride: int = 1

    def emit(self, g: Builder) -> Tensor:
        x = Tensor("x", (self.images, self.side, self.side, self.inputs))
        filters = Tensor("w", (self.outputs, self.taps, self.taps, self.inputs))
        window = Window.over(x.shape, (self.taps,) * 2, (self.stride,) * 2, "SAME")
        return g.emit("conv", x, filters, window=window, groups=1)

    @property
    def plain(self) -> Dense:
        """The product of a matrix of its patches with its filters."""
        pixels = self.images * math.ceil(self.side / self.stride) ** 2
        return Dense(pixels, self.taps**2 * self.inputs, self.outputs)


Layer = Dense | Convolution


class Timing(NamedTuple):
    flops: float
    """Those that the product kernel does: fewer than the layer's, with Winograd's method."""
    seconds: float
    """Of the product, with its packing."""
    whole_seconds: float
    """With any padding and transforms too."""
    error: float
    """From float64, as a share of the largest value."""


def _noise(shape: Shape, seed: int) -> Array:
    """Aligned to a cache line, as Circlet's tensors are."""
    size = math.prod(shape)
    block = np.resize(np.roll(NOISE, 1009 * seed), size + 16)
    start = -block.ctypes.data % 64 // block.itemsize
    return block[start : start + size].reshape(shape)


def _distance(got: Array, expected: Array) -> float:
    return float(np.abs(got - expected).max() / np.abs(expected).max())


def _product_error(a: Array, b: Array, got: Array) -> float:
    """Both sides are multiplied by one vector, which meets every value at little cost."""
    probe = NOISE[: b.shape[1]].astype(np.float64)

    def times(matrix: Array, vector: Array) -> Array:
        return np.einsum("ij,j->i", matrix, vector, dtype=np.float64)

    return _distance(times(got, probe), times(a, times(b, probe)))


def _fastest(run: Callable[[], Timing], seconds: float) -> Timing:
    run()  # faults the pages in
    timings, deadline = [], time.perf_counter() + seconds
    while len(timings) < FEWEST_RUNS or time.perf_counter() < deadline:
        timings.append(run())
    return min(timings)._replace(whole_seconds=min(timing.whole_seconds for timing in timings))


def time_openblas(layer: Dense, direction: str, seconds: float) -> Timing:
    rows, inputs, outputs = layer
    shapes = {
        "forward": ((rows, inputs), (outputs, inputs)),
        "input": ((rows, outputs), (outputs, inputs)),
        "weight": ((rows, outputs), (rows, inputs)),
    }
    a, b = (_noise(shape, seed) for seed, shape in enumerate(shapes[direction]))
    a, b = a.T if direction == "weight" else a, b.T if direction == "forward" else b
    out = _noise((len(a), b.shape[1]), 2)

    def run() -> Timing:
        started = time.perf_counter()
        np.matmul(a, b, out=out)
        taken = time.perf_counter() - started
        return Timing(2 * math.prod(layer), taken, taken, 0.0)

    return _fastest(run, seconds)._replace(error=_product_error(a, b, out))


MULTIPLYING = ("product", "turned_product", "winograd_convolve", "winograd_correlate")


def _task(layer: Layer, direction: str) -> Task:
    """One direction alone, as autodiff spells it. The weight trains, so it is packed each time."""
    g = Builder()
    result = layer.emit(g)
    node, dy = g.nodes[-1], Tensor("dy", result.shape)
    x, weight = node.operands
    if direction != "forward":
        result = PRIMITIVES[node.op].gradient(g, node, int(direction == "weight"), dy)
    inputs = {"forward": [x], "input": [dy], "weight": [x, dy]}[direction]
    return Task(g.graph(inputs, [result]), state=StateLayout([weight]))


def _graph_error(graph: Graph, values: dict[Tensor, Array], got: Array) -> float:
    (node,) = graph.nodes
    a, b = (values[tensor] for tensor in node.operands)
    if node.op == "matmul":
        flips_a, flips_b = node.attrs["transpose_a"], node.attrs["transpose_b"]
        return _product_error(a.T if flips_a else a, b.T if flips_b else b, got)
    exact = PRIMITIVES[node.op].evaluate(node, a.astype(np.float64), b.astype(np.float64))
    return _distance(got, exact)


def time_circlet(layer: Layer, direction: str, seconds: float, threads: int) -> Timing:
    """The threads share each kernel, as those of OpenBLAS do."""
    task = _task(layer, direction)
    graph, (weight,) = task.graph, task.state.tensors
    program = compile_task(task, CompileOptions(host_target(threads), Batching(1, 1, 1)))
    values = {t: _noise(t.shape, seed) for seed, t in enumerate((*graph.inputs, weight))}
    arena = Arena(task.state.vector_bytes)
    arena.state.view(np.float32)[: weight.size] = values[weight].ravel()
    arena.resize(program.workspace_bytes)
    executable = Executable(program, arena, ConstantFolder().fold(program.constants))
    got = np.empty(graph.outputs[0].shape, np.float32)
    arrays = [*(values[tensor] for tensor in graph.inputs), got]

    def run() -> Timing:
        with profiling(executable):
            executable.check(executable.run(arrays, 1))
        calls = kernel_times(executable, 1)
        products = [call for call in calls if call.kernel in MULTIPLYING]
        packing = [call for call in calls if "pack" in call.kernel]
        return Timing(
            flops=sum(call.flops for call in products),
            seconds=sum(call.seconds for call in products + packing),
            whole_seconds=sum(call.seconds for call in calls),
            error=0.0,
        )

    return _fastest(run, seconds)._replace(error=_graph_error(graph, values, got))
