"""Many single kernel calls in one program, on an emulated board or under the host's sanitizers."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

import circlet
from circlet.export.sources import c_sources, kernel_files
from circlet.ir import Node
from circlet.kernels import KernelCall, Operand, constants
from circlet.kernels.call import operand_names
from circlet.kernels.library import ffi
from circlet.kernels.target import export_target
from circlet.ops.registry import PRIMITIVES, Context, Epilogue
from support import firmware
from support.net import Net

TARGET = export_target("generic")


class Case(NamedTuple):
    node: Node
    """All its operands are constants."""
    call: KernelCall
    record: bytes
    """Without the kernel's number."""
    arrays: list
    """The operands, with the right output."""


def meaning_of(node):
    with np.errstate(over="ignore", invalid="ignore"):
        return PRIMITIVES[node.op].evaluate(node, *(tensor.data for tensor in node.operands))


def case_of(node, policy, target=TARGET, expected=None):
    """The call that the node becomes. By default its NumPy meaning gives the output."""
    (call,) = PRIMITIVES[node.op].lower(node, Epilogue(node.output), Context(target, policy))
    expected = meaning_of(node) if expected is None else expected
    tensors = [each.tensor if isinstance(each, Operand) else each for each in call.ordered_operands]
    arrays = [np.ascontiguousarray(expected) if t is node.output else t and t.data for t in tensors]
    parts = [b"" if array is None else array.tobytes() for array in arrays]
    parts += [b""] * (constants.CIRCLET_MAX_OPERANDS - len(parts))
    params = bytes(ffi.buffer(ffi.new(f"{call.struct} *", dict(call.params))))
    out = operand_names(call.kernel).index("out")
    header = [call.units, len(params), call.scratch_bytes, out, *map(len, parts)]
    return Case(node, call, b"".join([np.array(header, "<i4").tobytes(), params, *parts]), arrays)


def write_program(folder, isa, cases):
    """main.c, which runs the cases, and what it reads."""
    names = sorted({case.call.kernel for case in cases})
    files = kernel_files(names) + ["host/int8_winograd.c"] * ("int8_winograd" in names)
    for name, text in c_sources(files, isa).items():
        (folder / "kernels" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "kernels" / name).write_text(text)
    lines = [
        f'#define CIRCLET_ISA "isa/{isa.name}.h"',
        f"#define CIRCLET_LANES {isa.lanes}",
        f"#define CIRCLET_REGISTERS {isa.registers}",
        "#define CIRCLET_LINKAGE static inline",
        *(f'#include "kernels/{name}"' for name in files),
        f"static const circlet_kernel kernels[] = {{kernel_{', kernel_'.join(names)}}};\n",
    ]
    (folder / "kernels.h").write_text("\n".join(lines))
    shutil.copy(Path(__file__).with_suffix(".c"), folder / "main.c")
    numbered = (np.int32(names.index(c.call.kernel)).tobytes() + c.record for c in cases)
    (folder / "cases.bin").write_bytes(b"".join(numbered))


def write_project(folder, target, cases):
    """An export's project, whose example program runs the cases."""
    net = Net()
    model = net.model(net.dense(net.input(1, 2), 2))
    circlet.export_c(model, folder, target=target, name="net", loss="mse")
    write_program(folder, TARGET.isa, cases)


def assert_all_right(output, cases):
    wrong = [cases[int(index)].call for index in re.findall(r"wrong: (\d+)", output)]
    assert not wrong, f"{len(wrong)}, first {wrong[0].kernel} with {wrong[0].params}"
    assert firmware.figure(output, "cases") == len(cases)
