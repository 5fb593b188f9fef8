"""Every emulated board: it follows the host, counts instructions, and faults as its core would."""

import subprocess

import numpy as np
import pytest

import circlet
from circlet.kernels.boards import BOARDS
from support import firmware as c
from support.net import cnn, labelled, mlp

pytestmark = pytest.mark.slow

COUNTING = """
#include <stdint.h>
#include <stdio.h>
uint64_t board_instructions(void);
int main(void) {
    int turns = 500000;
    const uint64_t before = board_instructions();
#ifdef __riscv
    __asm__ volatile("1: addi %0, %0, -1\\n bnez %0, 1b" : "+r"(turns));
#else
    __asm__ volatile(".syntax unified\\n 1: subs %0, #1\\n bne 1b" : "+l"(turns) : : "cc");
#endif
    printf("counted: %ld\\n", (long)(board_instructions() - before));
    return 0;
}
"""
UNALIGNED = """
#include <stdint.h>
static uint32_t words[2];
static volatile uintptr_t offset = 1;
int main(void) { return (int)*(volatile uint32_t *)((uintptr_t)words + offset); }
"""


def run_instead_of_the_example(program, folder, target):
    c.require(*c.TOOLS[target])
    circlet.export_c(mlp(), folder, target=target, loss="mse")
    (folder / "main.c").write_text(program)
    command = ["make", "-s", "run", "MODEL=", "CFLAGS=-O1"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("target", BOARDS)
@pytest.mark.parametrize("is_int8", [False, True], ids=["float", "int8"])
def test_a_small_model_follows_the_host(tmp_path, target, is_int8):
    model, (x, y) = cnn(), labelled(cnn(), 9)
    settings = {"batch_size": 3, "trainable": "last:1" if is_int8 else "all"}
    if is_int8:
        model = circlet.quantize(model, x)
    output = c.assert_follows_host(model, x, y, tmp_path, target, **settings)
    assert c.figure(output, "stack") <= circlet.plan(model, target=target, **settings).stack_bytes
    predicting = c.figure(output, "instructions per prediction")
    assert 0 < predicting < c.figure(output, "instructions per sample")
    assert "resumed at step 3" in c.make(tmp_path, "run", "EPOCHS=1")
    slots = [tmp_path / f"slot{slot}.bin" for slot in (0, 1)]
    restored = circlet.restore(model, slots, settings["trainable"])
    assert not np.array_equal(circlet.Session(restored).run(x), circlet.Session(model).run(x))


@pytest.mark.parametrize("target", BOARDS)
def test_a_loop_of_a_million_instructions_counts_as_that(tmp_path, target):
    output = run_instead_of_the_example(COUNTING, tmp_path, target).stdout
    assert c.figure(output, "counted") == pytest.approx(1_000_000, abs=200)


@pytest.mark.parametrize(("target", "faults"), [("cortex-m0plus", True), ("cortex-m3", False)])
def test_an_unaligned_load_faults_only_on_the_m0plus(tmp_path, target, faults):
    result = run_instead_of_the_example(UNALIGNED, tmp_path, target)
    assert ("the processor faulted" in result.stderr) == faults == bool(result.returncode)
