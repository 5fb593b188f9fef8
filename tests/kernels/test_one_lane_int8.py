"""The int8 kernels of small cores against their NumPy meaning, on random shapes and factors."""

import functools

import numpy as np
import pytest

from circlet.ops.builder import Builder
from circlet.ops.registry import MemoryPolicy
from circlet.quant.integer import one_lane
from support import firmware
from support.int8_cases import arithmetic, convolution, depthwise, pick, pointwise, pooling
from support.kernel_cases import assert_all_right, case_of, write_project

POLICIES = (MemoryPolicy(), MemoryPolicy(panel_bytes=256))


@functools.cache
def random_cases(count, seed=0):
    rng, cases = np.random.default_rng(seed), []
    for emit in (convolution, pointwise, depthwise, depthwise, arithmetic, pooling) * count:
        g = Builder()
        emit(g, rng)
        cases.append(case_of(g.nodes[-1], pick(rng, *POLICIES)))
    return cases


def run_on_board(folder, target, flags, cases):
    firmware.require(*firmware.TOOLS[target])
    write_project(folder, target, cases)
    arguments = ("run", "MODEL=", "WEIGHTS=", f"RAM_BYTES={1 << 20}")
    return firmware.make(folder, *arguments, flags=f"{flags} {firmware.STRICT}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cortex-m4", "-O2"),
        ("cortex-m7", "-O0 -fno-omit-frame-pointer"),
        ("cortex-m3", "-Os"),
        ("cortex-m0plus", "-O1"),
        ("rv32", "-O2"),
    ],
)
def test_boards_give_the_numpy_meaning(tmp_path, target, flags):
    cases = random_cases(100)
    assert_all_right(run_on_board(tmp_path, target, flags, cases), cases)


@pytest.mark.slow
@pytest.mark.parametrize("in_pairs", [0, 1])
def test_no_access_leaves_its_buffer(tmp_path, in_pairs):
    cases = random_cases(100)
    write_project(tmp_path, "generic", cases)
    flags = f"-std=c99 {firmware.SANITIZED} -DCIRCLET_PAIRS={in_pairs}".split()
    firmware.call(tmp_path, "cc", *flags, "main.c", "-lm", "-o", "cases")
    assert_all_right(firmware.call(tmp_path, "./cases"), cases)


def test_the_cases_reach_every_kernel_and_scratch_follows_the_policy():
    cases = random_cases(40)
    roundings = {"tiles": ("", "_onnx", "_double", "_sums"), "cells": ("", "_onnx")}
    roundings["planes"] = roundings["cells"]
    wanted = {f"int8_{way}{each}" for way, own in roundings.items() for each in own}
    wanted |= {"int8_add_runs", "int8_multiply_runs", "int8_map", "int8_depthwise"}
    assert wanted <= {case.call.kernel for case in cases}
    for case in cases:
        tight = case_of(case.node, POLICIES[1]).call
        one_patch = 3 * tight.params.get("patch_stride", 0) + 128
        assert tight.scratch_bytes <= max(one_lane.LEAST_ROOM, one_patch)
        assert case.call.scratch_bytes <= one_lane.MOST_TILE_ROOM
