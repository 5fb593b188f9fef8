"""The int8 kernels of hosts against their NumPy meaning, on random shapes and factors."""

from dataclasses import replace

import numpy as np
import pytest

from circlet.ir import INT8, INT32
from circlet.kernels import INSTRUCTION_SETS, Target
from circlet.kernels.call import operand_names
from circlet.kernels.library import ffi, lib, usable_instruction_sets
from circlet.ops.builder import Builder
from circlet.ops.registry import PRIMITIVES, Context, MemoryPolicy
from circlet.ops.window import Slide, Window
from circlet.quant.integer.elementwise import BYTES, look_up
from support import firmware
from support.arm.toolchains import TOOLCHAINS, WITH_DOTS
from support.int8_cases import layer, pick, random_bytes, random_grid, random_slide, random_window
from support.kernel_cases import assert_all_right, case_of, meaning_of, write_program

POLICIES = (MemoryPolicy(), MemoryPolicy(), MemoryPolicy(panel_bytes=8192))
KERNELS = {"int8_bits", "int8_convolution", "int8_pack", "int8_stacks", "int8_sum"}
KERNELS |= {"copy_bytes", "int8_pool", "int8_table"}
HOST_SETS = [
    name for name in usable_instruction_sets() if INSTRUCTION_SETS[name].is_application_core
]
GUARD_BYTES, FILLER = 64, 0x5B


def some_channels(rng):
    return pick(rng, 8, 16, 32, 64, *rng.integers(1, (8, 40, 70, 150)).tolist())


def convolution(g, rng):
    window, columns = random_window(rng, pick(rng, 6, 12, 40)), some_channels(rng)
    inputs = pick(rng, 1, 2, 3, 4, 5, 16, 35)
    shape = (columns, window.down.taps, window.across.taps, inputs)
    layer(g, rng, "int8_layer", window, inputs, columns, shape)


def three_wide(g, rng):
    """Rows of this kind have a tile of their own."""
    across = Slide(pick(rng, 8, 16, 32, int(rng.integers(3, 40))), 3, 1, 1, 1, 1)
    window = Window(random_slide(rng, pick(rng, 1, 3), 5), across)
    inputs, columns = pick(rng, 4, 8, 20), pick(rng, 16, 32, 80, int(rng.integers(1, 33)))
    layer(g, rng, "int8_layer", window, inputs, columns, (columns, window.down.taps, 3, inputs))


def three_square(g, rng):
    """Winograd's method takes these."""
    window = Window(
        *(
            Slide(int(rng.integers(8, top)), 3, 1, 1, *rng.integers(3, size=2).tolist())
            for top in (12, pick(rng, 12, 60))
        )
    )
    inputs, columns = pick(rng, 16, 19, 40), max(some_channels(rng), 16)
    layer(g, rng, "int8_layer", window, inputs, columns, (columns, 3, 3, inputs))


def pointwise(g, rng):
    window = Window(*(Slide(pick(rng, 2, 3, 5, 7, 25), 1) for _ in "yx"))
    inputs, columns = some_channels(rng), some_channels(rng)
    layer(g, rng, "int8_layer", window, inputs, columns, (columns, 1, 1, inputs))


def depthwise(g, rng):
    window, channels = random_window(rng, pick(rng, 6, 12, 70)), some_channels(rng)
    shape = (window.down.taps, window.across.taps, channels)
    layer(g, rng, "int8_depthwise", window, channels, channels, shape)


def addition(g, rng):
    grids = [random_grid(rng, False) for _ in "abc"]
    grids[1] = grids[1]._replace(scale=grids[1].scale * pick(rng, 1, 1, 1, 2**-12, 2**-30, 2**-33))
    grids[2] = grids[2]._replace(scale=grids[2].scale * pick(rng, 1, 1, 4, 2**-19))
    shape = (int(rng.integers(2, pick(rng, 70, 5000))),)
    a, b = (random_bytes(g, rng, shape, grid) for grid in grids[:2])
    g.emit("int8_map", *pick(rng, (a, b), (b, a)), function="add", grid=grids[2])


def mask(g, rng):
    x = random_bytes(g, rng, (int(rng.integers(1, pick(rng, 70, 5000))),))
    low, high = (
        pick(rng, *ends, int(rng.integers(-128, 128))) for ends in ((-129, -128), (127, 128))
    )
    g.emit("mask", x, low=low, high=high)


def table(g, rng):
    x = random_bytes(g, rng, (int(rng.integers(1, pick(rng, 70, 5000))),))
    flips, others = BYTES ^ 128, rng.permutation(BYTES)
    almost = np.where(rng.integers(256) == BYTES, others, flips)
    look_up(g, x, pick(rng, flips, almost, others).view(INT8), random_grid(rng, False).quantization)


def transpose(g, rng):
    sizes = [pick(rng, 1, 3), int(rng.integers(2, pick(rng, 5, 40))), int(rng.integers(2, 70))]
    x = random_bytes(g, rng, tuple(sizes), random_grid(rng, False))
    g.emit("transpose", x, permutation=pick(rng, (0, 2, 1), (2, 1, 0)))


def pooling(g, rng):
    grid, shape = random_grid(rng, False), (2, *rng.integers(4, 9, 2).tolist(), some_channels(rng))
    taps, strides = rng.integers(1, 5, 2).tolist(), rng.integers(1, 4, 2).tolist()
    window = Window.over(shape, taps, strides, pick(rng, "SAME", "VALID"))
    attrs = {"averages": pick(rng, False, True), "file_bias": pick(rng, 0, 128), "grid": grid}
    g.emit("int8_pool", random_bytes(g, rng, shape, grid), window=window, **attrs)


def with_usual_factors(g, rng, node):
    """One odd factor sends a whole panel the slow way, so most layers must have none."""
    if len(node.operands) < 3 or node.attrs["exact"]:
        return node
    if node.attrs["grid"].rounds_as_onnx or pick(rng, False, False, True):
        return node
    x, filters, table, *bias = node.operands
    multipliers, exponents = table.data.reshape(2, -1)
    table = np.concatenate([multipliers, np.minimum(exponents, pick(rng, -1, -2, -2))])
    return replace(node, inputs=(x, filters, g.constant(table, INT32), *bias))


def cases_of(g, node, context):
    """With that of packing its filters, if it does."""
    target, policy, expected = context.target, context.policy, meaning_of(node)
    if PRIMITIVES[node.op].legalize(g, node, context) is None:
        return [case_of(node, policy, target, expected)]
    packing, packed = g.nodes[-2:]
    x, _, *terms = packed.operands
    packed = replace(packed, inputs=(x, g.constant(meaning_of(packing), INT32), *terms))
    own = [case_of(packing, policy, target)] if packing.op == "int8_pack" else []
    return [*own, case_of(packed, policy, target, expected)]


def random_cases(name, count):
    """Only those that the set's own kernels for hosts compute."""
    rng, cases = np.random.default_rng(0), []
    layers = convolution, three_wide, three_square, pointwise, depthwise
    for emit in (*layers, addition, mask, table, transpose, pooling) * count:
        g, target = Builder(), Target(INSTRUCTION_SETS[name], threads=pick(rng, 1, 1, 2, 3))
        emit(g, rng)
        node = with_usual_factors(g, rng, g.nodes[-1])
        cases += cases_of(
            g, node, Context(target, pick(rng, *POLICIES), frozenset(node.operands[1:]))
        )
    wanted = KERNELS if INSTRUCTION_SETS[name].base else KERNELS | {"int8_winograd"}
    own = [c for c in cases if c.call.kernel in wanted and c.call.isa in (None, name)]
    assert {case.call.kernel for case in own} == wanted
    return own


def guarded(size):
    return np.full(size + GUARD_BYTES, FILLER, INT8)


@pytest.mark.parametrize("count", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HOST_SETS)
def test_the_library_gives_the_numpy_meaning(name, count):
    for _, call, _, arrays in random_cases(name, count):
        place = operand_names(call.kernel).index("out")
        expected = arrays[place].tobytes()
        out, scratch = guarded(len(expected)), guarded(call.scratch_bytes)
        arrays[place] = out
        operands = [ffi.NULL if array is None else ffi.from_buffer(array) for array in arrays]
        kernel = lib.circlet_find_kernel(name.encode(), call.kernel.encode())
        params = ffi.new(f"{call.struct} *", dict(call.params))
        pointers = ffi.new(f"void *[{lib.CIRCLET_MAX_OPERANDS}]", operands)
        for unit in reversed(range(call.units)):  # so that one which writes too far is found
            kernel(params, pointers, unit, unit + 1, ffi.cast("float *", scratch.ctypes.data))
        assert out.tobytes() == expected + guarded(0).tobytes(), call.params
        assert (scratch[call.scratch_bytes :] == FILLER).all(), call.params


def machine_flags(isa):
    return [flag for flag in isa.flags.split() if flag.startswith("-m")]


def sanitized_sets():
    """Each with its flags. AVX-512 has the instruction of AVX-VNNI too, in another encoding."""
    features = {name: INSTRUCTION_SETS[name].x86_features for name in HOST_SETS}
    if "avx512vnni" in features:
        features.setdefault("avxvnni", features["avx512vnni"])
    chosen = {HOST_SETS[0], "avxvnni", "avx2"} & set(features)
    return [pytest.param(name, features[name].split(), id=name) for name in sorted(chosen)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "features"), sanitized_sets())
def test_no_access_leaves_its_buffer(tmp_path, name, features):
    isa, cases = INSTRUCTION_SETS[name], random_cases(name, 30)
    write_program(tmp_path, isa, cases)
    flags = [f"-m{feature}" for feature in features] + machine_flags(isa)
    firmware.call(tmp_path, "cc", *firmware.SANITIZED.split(), *flags, "main.c", "-o", "cases")
    assert_all_right(firmware.call(tmp_path, "./cases"), cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("toolchain", "compiler"),
    [
        *((each, "gcc") for each in (WITH_DOTS, *TOOLCHAINS)),
        (WITH_DOTS, "clang"),
        (TOOLCHAINS[0], "clang"),
    ],
    ids=lambda each: getattr(each, "isa", each),
)
def test_arm_gives_the_numpy_meaning(tmp_path, toolchain, compiler):
    command = (
        [toolchain.compiler] if compiler == "gcc" else [compiler, f"--target={toolchain.triple}"]
    )
    firmware.require(toolchain.compiler, command[0], toolchain.emulator)
    isa, cases = INSTRUCTION_SETS[toolchain.isa], random_cases(toolchain.isa, 30)
    write_program(tmp_path, isa, cases)
    options = ["-O2", "-static", *machine_flags(isa), *firmware.STRICT.split()]
    firmware.call(tmp_path, *command, *options, "main.c", "-o", "cases")
    assert_all_right(
        firmware.call(tmp_path, toolchain.emulator, "-cpu", toolchain.cpu, "cases"), cases
    )
