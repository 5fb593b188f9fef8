"""Exported C under the flags and headers of other people's projects.

The rules that it must keep are in kernels/c/board/fence.h, and beside v_mul_exact in simd.h.
"""

import re
import subprocess

import pytest

import circlet
from circlet.export import firmware
from circlet.export.sources import c_sources
from circlet.kernels.boards import BOARDS
from circlet.kernels.target import INSTRUCTION_SETS
from support import firmware as c
from support.kernel_files import kernel_files_for
from support.net import cnn, labelled, mlp

ONE_OF_EACH_KIND = {(b.isa, b.toolchain, b.has_fpu): name for name, b in BOARDS.items()}
BOLD = (
    "-std=gnu17 -O3 -flto -fstrict-aliasing -ffp-contract=fast -funsigned-char -fshort-enums "
    f"-fsingle-precision-constant {c.STRICT}"
)
FORCED_HEADER = """
#define _GNU_SOURCE
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
typedef unsigned word, byte, boolean;
long map(long, long, long, long, long);
void init(void), setup(void), loop(void), yield(void), delay(long), tone(int);
""" + "".join(
    f"#undef {name}\n#define {name}(...) not_this_macro(,)\n"
    for name in ("min", "max", "abs", "round", "sq", "bit", "constrain", "radians", "interrupts")
)
# It reads and writes a weight in the arena as a type that the model's code never uses.
OTHER_TYPE = """
#include <stdio.h>
static short arena[NET_ARENA_BYTES / 2] __attribute__((aligned(4)));
__attribute__((flatten, noinline)) static void change(int at) {
    const float two = 2;
    float value = 0;
    const short before = arena[at];
    net_write(arena, NET_WEIGHT, 0, 0, 1, &two);
    const short after = arena[at];
    arena[at] = 0x4040;
    net_read(arena, NET_WEIGHT, 0, 0, 1, &value);
    arena[at] = 0;
    printf("%x %x %g", before, after, (double)value);
}
int main(void) {
    const float marked = 1024;
    int at = 0;
    if (net_init(arena, net_weights) || net_write(arena, NET_WEIGHT, 0, 0, 1, &marked)) return 1;
    while (((volatile short *)arena)[at] != 0x4480) at++;
    change(at);
    return 0;
}
"""


def compiler_for(target):
    compiler, board = c.TOOLS.get(target, ["gcc"])[0], BOARDS.get(target)
    c.require(compiler)
    return [compiler, *(f"{board.toolchain.flags} {board.flags}".split() if board else [])]


def library_with(kernels, folder, target, monkeypatch):
    """The src/ of a library that holds these files of kernels too, and keeps their code."""
    needed = firmware.kernel_files
    monkeypatch.setattr(firmware, "kernel_files", lambda used: sorted({*needed(used), *kernels}))
    circlet.export_c(mlp(), folder, target=target, name="net", loss="mse", library=True)
    source = folder / "src/net.c"
    text = re.sub(r"#define CIRCLET_FUNCTIONS_USED.*", "", source.read_text())
    source.write_text(text.replace("CIRCLET_LINKAGE static inline", "CIRCLET_LINKAGE"))
    return folder / "src"


def complaints(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stderr


def test_no_function_of_the_api_can_be_inlined(tmp_path):
    circlet.export_c(mlp(), tmp_path, target="generic", name="net", loss="mse")
    header = (tmp_path / "net.h").read_text()
    declarations = re.findall(r"^\w[^\n(]*\bnet_\w+\(", header, re.MULTILINE)
    assert len(declarations) > 15
    assert [line for line in declarations if not line.startswith("NET_API ")] == []


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_arena_may_have_any_type_when_all_is_optimized_together(tmp_path, compiler):
    c.require(compiler)
    circlet.export_c(mlp(), tmp_path, target="generic", name="net", loss="mse")
    (tmp_path / "all.c").write_text(f'#include "net.c"\n#include "net_weights.c"\n{OTHER_TYPE}')
    c.call(tmp_path, compiler, "-O3", "-fstrict-aliasing", "all.c", "-lm")
    assert c.call(tmp_path, "./a.out") == "4480 4000 3"  # the upper halves of 1024 and 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "aarch64", *BOARDS])
def test_no_kernel_reads_memory_as_a_second_type(tmp_path, target, monkeypatch):
    """Level 1 reports every cast between pointers to types that may not alias."""
    folder = library_with(kernel_files_for(target), tmp_path, target, monkeypatch)
    flags = ["-O2", "-fsyntax-only", "-Wstrict-aliasing=1", "-Wcast-align=strict"]
    flags += ["-Wshadow", "-Wdouble-promotion"]  # some frameworks make errors of these
    found = complaints(folder, *compiler_for(target), *flags, *folder.glob("net*.c"))
    lines = re.findall(r"(\bnet[\w/.]*:\d+):\d+: (?:warning|error|fatal).*\n(.*)", found)
    # The scratch is passed as floats but comes without a type, and x86's vectors may alias.
    assert [line for line in lines if not re.search(r"\*\)\(?scratch|\b__m\d", line[1])] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["generic", *BOARDS])
def test_no_name_clashes_with_a_frameworks(tmp_path, target, monkeypatch):
    folder, compiler = (
        library_with(kernel_files_for(target), tmp_path, target, monkeypatch),
        compiler_for(target),
    )
    forced = tmp_path / "forced.h"
    forced.write_text(FORCED_HEADER)
    code = "".join(path.read_text() for path in folder.rglob("*.*") if "weights" not in path.name)
    words = set(re.findall(r"\b[A-Z][A-Z0-9_]+\b", re.sub(r"/\*.*?\*/", "", code, flags=re.S)))
    system = c.call(folder, *compiler, "-E", "-dM", forced)
    ours = words - set(re.findall(r"#define (\w+)", system)) - {"FP_FAST_FMAF"}
    taken = [f"#define {w} 77\n" for w in ours if not w.startswith(("NET_", "CIRCLET_"))]
    assert len(taken) > 50
    forced.write_text(FORCED_HEADER + "".join(taken))
    flags = ["-std=gnu11", "-Os", "-fsyntax-only", *c.STRICT.split(), "-include", forced]
    c.call(folder, *compiler, *flags, *folder.glob("net*.c"))


@pytest.mark.slow
@pytest.mark.parametrize("target", [n for n in ONE_OF_EACH_KIND.values() if BOARDS[n].has_fpu])
def test_no_flag_changes_how_an_integer_kernel_rounds(tmp_path, target, monkeypatch):
    isa = INSTRUCTION_SETS[BOARDS[target].isa]
    every = kernel_files_for(target)
    rounding = [name for name in every if "requantize.h" in c_sources([name], isa)]
    kernels = sorted({*rounding, *(name for name in every if name.startswith("int8_"))})
    folder = library_with(kernels, tmp_path, target, monkeypatch)
    start = (folder / "net.c").read_text().split("#define API")[0]
    lines = [f'#include "net_kernels/{name[:-2]}.inc"\n' for name in kernels]
    (folder / "only.c").write_text(re.sub(r'#include "\S+\.inc"', "", start) + "".join(lines))
    command = [*compiler_for(target), "-O2", "-S", "-o-", "only.c"]
    texts = [c.call(folder, *command, f"-ffp-contract={mode}") for mode in ("off", "fast")]
    asked_for, made = (len(re.findall(r"\bvfn?m[as]", text)) for text in texts)
    assert made == asked_for > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("gcc -ffast-math", "-fno-fast-math"),
        ("gcc -Ofast -fno-finite-math-only", "-fno-fast-math"),
        ("gcc -ffinite-math-only", "-fno-fast-math"),
        ("gcc -freciprocal-math", "-fno-fast-math"),
        ("clang -Ofast", "-fno-fast-math"),
        ("clang --target=avr -ffreestanding", "32-bit int"),
        ("arm-none-eabi-gcc -mbig-endian", "little-endian"),
    ],
)
def test_what_would_compute_wrongly_does_not_compile(tmp_path, command, message):
    c.require(command.split()[0])
    circlet.export_c(mlp(), tmp_path, name="net", loss="mse", library=True)
    found = complaints(tmp_path, *command.split(), "-fsyntax-only", "src/net.c")
    assert message in re.search("error: .*", found)[0]


@pytest.mark.slow
@pytest.mark.parametrize("target", ONE_OF_EACH_KIND.values())
def test_a_board_follows_the_host_under_bold_flags(tmp_path, target):
    x, y = labelled(cnn(), 9)
    model, settings = circlet.quantize(cnn(), x), {"batch_size": 3, "trainable": "last:2"}
    c.assert_follows_host(model, x, y, tmp_path, target, f"CFLAGS={BOLD}", **settings)
