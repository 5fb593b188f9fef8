"""Helium's int8 kernels on random shapes, against their NumPy meaning."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import circlet.quant.lowering  # noqa: F401  (it registers the int8 primitives)
from circlet.compiler import Address
from circlet.ir import INT8, INT32, Quantization, Tensor
from circlet.kernels import KernelCall
from circlet.kernels.call import operand_names
from circlet.kernels.target import export_target
from circlet.ops.builder import Builder
from circlet.ops.registry import PRIMITIVES, Context, Epilogue, MemoryPolicy
from circlet.ops.window import Slide, Window
from circlet.quant.fixed_point import Grid, factor, float_factor
from support.arm.emulation import EmulatedExecutable
from support.arm.marks import HELIUM

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("board", [HELIUM])]

TARGET = export_target("cortex-m55")
FENCE = 32
CASES = 120


def run_between_fences(driver, call, values):
    """Each operand and the scratch end where the processor may neither read nor write."""
    state, ends, addresses = bytearray(), [], {}
    for name, content in {**values, "scratch": np.full(call.scratch_bytes, 0xA5, np.uint8)}.items():
        state += bytes(-content.nbytes % FENCE)
        addresses[name] = Address("state", len(state))
        state += content.tobytes()
        ends.append(Address("state", len(state)))
        state += bytes(FENCE)

    def bound(kernel, operands, scratch=None):
        return SimpleNamespace(
            kernel=kernel, operands=operands, scratch=scratch, scratch_stride=0, tasks=1
        )

    fence = KernelCall("fence", "circlet_mask", {}, {}, 1)
    operands = [addresses.get(name) for name in operand_names(call.kernel)]
    body = [bound(fence, ends), bound(call, operands, addresses["scratch"]), bound(fence, [])]
    unused = dict.fromkeys(("accumulate", "fault", "gradient_squares", "scalars"))
    empty = dict.fromkeys(("prepare", "gather", "update", "ports"), ())
    alone = {"workers": 1, "micro_batch": 1, "takes_turns": False}
    program = SimpleNamespace(body=body, target=TARGET, **alone, **unused, **empty)
    arena = SimpleNamespace(state=np.frombuffer(state, np.uint8), workspace=np.zeros(0, np.uint8))
    assert EmulatedExecutable(driver, program, arena, []).run([], 1) == 0
    out, start = values["out"], addresses["out"].offset
    return arena.state[start : start + out.nbytes].view(out.dtype).reshape(out.shape)


def random_slide(rng, taps):
    stride, dilation = (int(rng.choice([1, 1, 1, 2, 3])) for _ in range(2))
    reach = (taps - 1) * dilation + 1
    before, after = (int(rng.integers(reach + 1) * rng.integers(2)) for _ in range(2))
    size = max(reach - before - after, 1) + int(rng.integers(10))
    return Slide(size, taps, stride, dilation, before, after)


def random_bytes(rng, shape):
    """The extremes are what overflows."""
    if rng.random() < 0.2:
        return rng.choice([-128, -128, -128, 127], shape).astype(INT8)
    return rng.integers(-128, 128, shape).astype(INT8)


def random_grid(rng, rounds_as_onnx):
    zero_point = int(rng.choice([-128, 0, rng.integers(-100, 100)]))
    lowest, highest = [(-128, 127), (-128, 127), (zero_point, 127), (-110, 101)][rng.integers(4)]
    return Grid(1.0, zero_point, lowest, highest, rounds_as_onnx)


def random_shapes(rng, kernel):
    """The window, the input's channels, the groups, and the filters' shape."""
    channels = int(rng.choice([rng.integers(1, 18), rng.integers(1, 70), 8, 16, 32]))
    columns = int(rng.choice([rng.integers(1, 40), 8, 32]))
    if kernel in ("helium_dense", "helium_pointwise"):
        window = Window(*(Slide(int(rng.choice([1, rng.integers(1, 12)])), 1) for _ in range(2)))
        return window, channels, 1, (columns, 1, 1, channels)
    taps = [3, 3] if kernel == "helium_nine_taps" else rng.integers(1, 8, 2).tolist()
    window = Window(*(random_slide(rng, count) for count in taps))
    if kernel == "helium_convolution":
        groups, inputs = int(rng.choice([1, 1, 2, 3])), int(rng.choice([1, 3, channels]))
        return window, groups * inputs, groups, (groups * columns, *taps, inputs)
    multiplier = int(rng.choice([1, 1, 1, 2, 3])) if kernel == "helium_depthwise" else 1
    return window, channels, 1, (*taps, channels * multiplier)


def random_table(rng, sums, is_exact, rounds_as_onnx):
    """Factors that spread the sums over the bytes. Powers of two make many ties."""
    reals = 100 / (np.abs(sums).max() + 1) * rng.uniform(0.3, 3, sums.shape[-1])
    if rng.random() < 0.3:
        reals = 2.0 ** np.round(np.log2(reals))
    if rng.random() < 0.2:
        reals[rng.integers(len(reals))] = rng.choice([0, 0.5, 0.75, 3.1])
    if is_exact:
        return reals.view(INT32)
    return np.concatenate((float_factor if rounds_as_onnx else factor)(reals)).astype(INT32)


def random_layer(rng, kernel):
    """A node whose operands are all run-time values, and those values."""
    window, channels, groups, filter_shape = random_shapes(rng, kernel)
    op = "int8_layer" if len(filter_shape) == 4 else "int8_depthwise"
    is_exact = kernel == "helium_dense"
    grid = random_grid(rng, not is_exact and rng.random() < 0.3)
    attrs = {"window": window, "groups": groups, "grid": grid, "exact": is_exact}
    attrs["columns"] = filter_shape[0 if op == "int8_layer" else -1]
    attrs["filter_zero_point"] = int(rng.choice([0, 0, 0, -128, rng.integers(-128, 128)]))
    zero_point = np.int64([rng.choice([-128, 0, 127, rng.integers(-128, 128)])])
    image = (int(rng.integers(1, 3)), window.down.size, window.across.size, channels)
    values = {"x": random_bytes(rng, image), "filters": random_bytes(rng, filter_shape)}

    def node_of(values):
        g, scales = Builder(), Quantization(np.float32([1]), zero_point)
        tensors = [
            Tensor(name, array.shape, array.dtype, quantization=scales if name == "x" else None)
            for name, array in values.items()
        ]
        return g.producer(g.emit(op, *tensors, **attrs))

    if op == "int8_depthwise" or is_exact or rng.random() < 0.9:
        sums = PRIMITIVES[op].evaluate(node_of(values), *values.values())
        values["factors"] = random_table(rng, sums, is_exact, grid.rounds_as_onnx)
        if rng.random() < 0.8:
            reach = math.ceil(np.abs(sums).mean()) + 1
            values["bias"] = rng.integers(-reach, reach, attrs["columns"]).astype(INT32)
    return node_of(values), values


@pytest.mark.parametrize(
    "kernel",
    [f"helium_{name}" for name in ("convolution", "pointwise", "dense", "depthwise", "nine_taps")],
)
def test_random_layers_are_exact_and_stay_within_their_operands(arm_driver, board, kernel):
    rng, reached = np.random.default_rng(0), 0
    for _ in range(CASES):
        node, values = random_layer(rng, kernel)
        expected = PRIMITIVES[node.op].evaluate(node, *values.values())
        policy = MemoryPolicy(panel_bytes=int(rng.choice([256, 1024, 8192, 8192])))
        (call,) = PRIMITIVES[node.op].lower(node, Epilogue(node.output), Context(TARGET, policy))
        reached += call.kernel == kernel
        actual = run_between_fences(arm_driver(board), call, values | {"out": ~expected})
        np.testing.assert_array_equal(actual, expected, err_msg=str(call.params))
    assert reached > CASES / 3


@pytest.mark.parametrize("rounds_as_onnx", [False, True])
def test_random_sums_are_exact_and_stay_within_their_operands(arm_driver, board, rounds_as_onnx):
    rng = np.random.default_rng(0)
    for _ in range(CASES):
        shape, g = (int(rng.integers(1, 3000)),), Builder()
        own = rng.choice([0.25, 0.5, 1]) if rng.random() < 0.3 else rng.uniform(0.05, 1.5)
        grids = [Grid(scale, int(rng.integers(-128, 128))) for scale in (own, 0.5)]
        terms = [
            Tensor(name, shape, INT8, quantization=grid.quantization)
            for name, grid in zip("ab", grids[:: rng.choice([1, -1])], strict=True)
        ]
        grid = random_grid(rng, rounds_as_onnx)
        node = g.producer(g.emit("int8_map", *terms, function="add", grid=grid))
        values = {name: random_bytes(rng, shape) for name in "ab"}
        expected = PRIMITIVES[node.op].evaluate(node, *values.values())
        (call,) = PRIMITIVES[node.op].lower(node, Epilogue(node.output), Context(TARGET))
        actual = run_between_fences(arm_driver(board), call, values | {"out": ~expected})
        np.testing.assert_array_equal(actual, expected, err_msg=str(call.params))
