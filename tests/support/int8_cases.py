"""Random int8 nodes whose operands are all constants. Each function emits one into a Builder."""

import numpy as np

from circlet.ir import INT8, INT32, Tensor
from circlet.ops.registry import PRIMITIVES
from circlet.ops.window import Slide, Window
from circlet.quant.fixed_point import Grid
from circlet.quant.integer import operators  # noqa: F401


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_grid(rng, rounds_as_onnx):
    zero_point = pick(rng, -128, 0, int(rng.integers(-128, 128)))
    lowest = pick(rng, -128, -128, zero_point, int(rng.integers(-128, 0)))
    highest = pick(rng, 127, 127, int(rng.integers(lowest, 128)))
    scale = float(np.float32(pick(rng, 0.125, rng.uniform(0.01, 0.2))))
    return Grid(scale, zero_point, lowest, highest, rounds_as_onnx)


def random_bytes(g, rng, shape, grid=None):
    values = rng.integers(-128, 128, shape).astype(INT8)
    return Tensor(g.scope, shape, INT8, values, quantization=grid and grid.quantization)


def random_slide(rng, taps, longest):
    stride, dilation = pick(rng, 1, 1, 1, 2, 2, 3), pick(rng, 1, 1, 1, 1, 1, 2, 3)
    reach = (taps - 1) * dilation + 1
    # A margin may be one-sided, and so wide that a window sees nothing else.
    before, after = (pick(rng, 0, reach // 2, int(rng.integers(reach + 2))) for _ in "ba")
    size = max(int(rng.integers(1, longest + 1)), reach - before - after)
    return Slide(size, taps, stride, dilation, before, after)


def random_window(rng, longest):
    taps = pick(rng, (3, 3), (3, 3), (5, 5), (7, 7), rng.integers(1, 6, 2).tolist())
    return Window(random_slide(rng, taps[0], 8), random_slide(rng, taps[1], longest))


def random_terms(g, rng, columns, depth, attrs):
    """Factors that fill the output's range or make ties, and some that no sound model has."""
    usual = rng.uniform(0.2, 2, columns) / (100 * np.sqrt(depth))
    tying = 2.0 ** np.floor(np.log2(usual)) * pick(rng, 1, 1.5)
    odd = pick(rng, 2.0 ** rng.integers(-36, 3, columns), 2.0 ** rng.uniform(-36, 3, columns))
    reals = np.where(rng.random(columns) < 0.15, odd, pick(rng, usual, tying))
    form = {"exact": attrs["exact"], "rounds_as_onnx": attrs["grid"].rounds_as_onnx}
    g.emit("int8_factors", g.constant(reals, np.float64), **form)
    table = g.constant(PRIMITIVES["int8_factors"].evaluate(g.nodes[-1], reals), INT32)
    bias = np.clip(rng.uniform(-60, 60, columns) / reals, -(2**31), 2**31 - 1)
    return [table, g.constant(bias.astype(INT32), INT32)][: pick(rng, 1, 2, 2, 2)]


def layer(g, rng, op, window, channels, columns, filter_shape, groups=1, images=None):
    rounding = pick(rng, "litert", "litert", "onnx", *["double", "sums"] * (op == "int8_layer"))
    grid = random_grid(rng, rounding == "onnx")
    shape = (images or pick(rng, 1, 1, 2), window.down.size, window.across.size, channels)
    x = random_bytes(g, rng, shape, random_grid(rng, grid.rounds_as_onnx))
    filters = random_bytes(g, rng, filter_shape)
    attrs = {"window": window, "columns": columns, "groups": groups, "grid": grid}
    attrs["exact"] = rounding == "double"
    attrs["filter_zero_point"] = pick(rng, 0, 0, int(rng.integers(-128, 128)))
    terms = random_terms(g, rng, columns, filters.size // columns, attrs)
    g.emit(op, x, filters, *([] if rounding == "sums" else terms), **attrs)


def convolution(g, rng):
    window, groups = random_window(rng, 8), pick(rng, 1, 1, 1, 2, 3)
    inputs, columns = pick(rng, 1, 2, 3, 4, 5, 8, 16), groups * int(rng.integers(1, 12))
    shape = (columns, window.down.taps, window.across.taps, inputs)
    layer(g, rng, "int8_layer", window, groups * inputs, columns, shape, groups)


def pointwise(g, rng):
    window = Window(*(Slide(pick(rng, 1, 1, 2, 3, 5), 1) for _ in "yx"))
    inputs, columns = int(rng.integers(1, pick(rng, 10, 70, 200))), int(rng.integers(1, 75))
    layer(g, rng, "int8_layer", window, inputs, columns, (columns, 1, 1, inputs))


def depthwise(g, rng):
    window, channels = random_window(rng, pick(rng, 6, 12, 70)), int(rng.integers(2, 14))
    if rng.random() < 0.05:  # it reaches too far for the scratch
        window = Window(*[Slide(5, 3, dilation=30, before=30, after=30)] * 2)
    columns = channels * pick(rng, 1, 1, 1, 1, 2, 3)
    shape = (window.down.taps, window.across.taps, columns)
    layer(g, rng, "int8_depthwise", window, channels, columns, shape)


def arithmetic(g, rng):
    grids = [random_grid(rng, False) for _ in "abc"]
    grids[1] = grids[1]._replace(scale=grids[1].scale * pick(rng, 1, 1, 1, 2**-12, 2**-33))
    grids[2] = grids[2]._replace(scale=grids[2].scale * pick(rng, 1, 1, 4, 2**-19))
    shape = (pick(rng, 1, 3), int(rng.integers(1, pick(rng, 9, 2500))))
    shapes = pick(rng, (shape, shape), (shape, shape[1:]), (shape, (1,)), ((shape[0], 1), shape))
    a, b = (random_bytes(g, rng, *each) for each in zip(shapes, grids, strict=False))
    a, b = pick(rng, (a, b), (b, a))
    g.emit("int8_map", a, b, function=pick(rng, "add", "add", "sub", "mul"), grid=grids[2])


def pooling(g, rng):
    grid, channels = random_grid(rng, pick(rng, False, False, True)), int(rng.integers(1, 12))
    if pick(rng, False, False, True):
        shape = (pick(rng, 1, 3), int(rng.integers(1, 30)), channels)
        x = random_bytes(g, rng, shape, random_grid(rng, grid.rounds_as_onnx))
        g.emit("int8_mean", x, grid=grid)
        return
    shape = (pick(rng, 1, 2), *rng.integers(4, 9, 2).tolist(), channels)
    taps, strides = rng.integers(1, 5, 2).tolist(), rng.integers(1, 4, 2).tolist()
    window = Window.over(shape, taps, strides, pick(rng, "SAME", "VALID"))
    attrs = {"averages": pick(rng, False, True), "file_bias": pick(rng, 0, 128), "grid": grid}
    g.emit("int8_pool", random_bytes(g, rng, shape, grid), window=window, **attrs)
