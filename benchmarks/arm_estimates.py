"""Estimate the speed of the float NEON inner loops with llvm-mca.

See docs/reference/performance.md.
"""

import argparse
import functools
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.arm_loops import Loop, function_lines, loops_in

KERNELS = Path(__file__).parent.parent / "src/circlet/kernels/c"
PROBES = str(Path(__file__).with_name("arm_probes.c"))
ATTENTION = "transformer/attention.c"
FLAGS = "-S -o - -O2 -std=gnu11 -fPIC -fno-math-errno -ffp-contract=off -DCIRCLET_LINKAGE="
"""As in CMakeLists.txt. Kernels are made external, so that a file alone keeps them."""
ITERATIONS = 50
FIRST_WITH_N1 = 19
"""The oldest LLVM seen to model the Neoverse N1. Version 14 takes it for an A57."""


@dataclass(frozen=True)
class Core:
    name: str
    model: str
    peak: int
    """Multiply-adds of four floats in a cycle."""


CORES = [Core("A53", "cortex-a53", 1), Core("A72", "cortex-a72", 1), Core("A76", "neoverse-n1", 2)]


@dataclass(frozen=True)
class Subject:
    """The shortest loop of a function that has so much arithmetic."""

    name: str
    file: str
    function: str
    arithmetic: range
    mark: str = ""
    """A pattern that tells it from its siblings, which one of its instructions matches."""


def exactly(count: int) -> range:
    return range(count, count + 1)


DEPTHWISE = [
    Subject("Depthwise 3x3", "depthwise.c", "convolve_band", exactly(9)),
    Subject("Depthwise 3x3, stride 2", "depthwise.c", "convolve_strided_band", exactly(9)),
    Subject("Depthwise 3x3, filter's gradient", "depthwise.c", "correlate_band", exactly(9)),
]
WINOGRAD = [
    Subject("Winograd, input", PROBES, "split_whole", range(100, 200)),
    Subject("Winograd, output", PROBES, "join_whole", range(100, 200)),
]
BY_STEPS, BY_ROWS = r"fmla.*s\[3\]", r"ldr\s+d\d"
WIDE = [
    Subject("Product, adjacent steps", "product.c", "multiply_4", exactly(96), BY_STEPS),
    Subject("Product, adjacent rows", "product.c", "multiply_4", exactly(96), BY_ROWS),
    Subject("Product, any layout", "product.c", "multiply_4", exactly(80)),
    Subject("Product of 8 columns", "product.c", "multiply_2", exactly(64), BY_STEPS),
    Subject("Attention, adjacent steps", ATTENTION, "small_product", exactly(96), BY_STEPS),
    Subject("Attention, adjacent rows", ATTENTION, "small_product", exactly(96), BY_ROWS),
    *DEPTHWISE,
    Subject("Depthwise 5x5", "depthwise.c", "convolve_55", exactly(30)),
    *WINOGRAD,
    Subject("Adam", "update.c", "kernel_adam", exactly(9), r"ldr\s+q"),
]
NARROW = [
    Subject("Product of 8 columns", "product.c", "multiply_2", exactly(48)),
    Subject("Product of 12 columns", "product.c", "multiply_3", exactly(48)),
    Subject("Attention", ATTENTION, "small_product", exactly(12)),
    *DEPTHWISE,
    *WINOGRAD,
]


@dataclass(frozen=True)
class Compiler:
    command: str
    """With the flags of its record in isa/sets.json."""
    is_wide: bool = True


COMPILERS = {
    "gcc": Compiler("aarch64-linux-gnu-gcc -fno-schedule-insns"),
    "clang": Compiler("clang --target=aarch64-linux-gnu"),
    "gcc32": Compiler("arm-linux-gnueabihf-gcc -march=armv7-a -mfpu=neon", is_wide=False),
}


def output_of(command: list[str], text: str = "") -> str:
    if not shutil.which(command[0]):
        sys.exit(f"{command[0]} is not installed; docs/reference/performance.md lists the packages")
    process = subprocess.run(command, input=text, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command[0]} failed:\n{process.stderr}")
    return process.stdout


@functools.cache
def assembly_of(compiler: Compiler, kernels: Path, file: str) -> str:
    isa, registers = ("neon", 32) if compiler.is_wide else ("neon32", 16)
    definitions = [f"-DKERNEL_SET={isa}", f'-DCIRCLET_ISA="isa/{isa}.h"', "-DCIRCLET_LANES=4"]
    definitions.append(f"-DCIRCLET_REGISTERS={registers}")
    command = [*compiler.command.split(), *FLAGS.split(), *definitions, f"-I{kernels}"]
    return output_of([*command, str(kernels / file)])


def find_loop(assembly: str, subject: Subject) -> Loop | None:
    loops = loops_in(function_lines(assembly, subject.function))
    fitting = (x for x in loops if x.arithmetic in subject.arithmetic and x.count(subject.mark))
    return min(fitting, key=lambda loop: len(loop.lines), default=None)


def cycles_of(loop: Loop, core: Core, mca: str) -> float:
    """For one turn."""
    options = ["-mtriple=aarch64", f"-mcpu={core.model}", f"-iterations={ITERATIONS}"]
    report = output_of([mca, *options, "-all-views=false", "-summary-view"], "\n".join(loop.lines))
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def version_of(mca: str) -> int:
    return int(re.findall(r"version (\d+)", output_of([mca, "--version"]))[0])


def newest_mca() -> str:
    names = (f"llvm-mca-{version}" for version in range(40, FIRST_WITH_N1 - 1, -1))
    return next(filter(shutil.which, names), "llvm-mca")


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_table(compiler: Compiler, kernels: Path, cores: list[Core], mca: str) -> bool:
    """Returns whether it found every loop."""
    counts = ["Instructions", "Arithmetic", "Loads", "Spills"]
    print_row("Loop", *counts, *(core.name for core in cores))
    print_row("---", *["--:"] * (len(counts) + len(cores)))
    found_all = True
    for subject in WIDE if compiler.is_wide else NARROW:
        loop = find_loop(assembly_of(compiler, kernels, subject.file), subject)
        if loop is None:
            print_row(subject.name, "not found: it has changed, or was not unrolled")
            found_all = False
            continue
        shares = [loop.arithmetic / core.peak / cycles_of(loop, core, mca) for core in cores]
        numbers = [len(loop.lines), loop.arithmetic, loop.loads, loop.spills]
        print_row(subject.name, *numbers, *(f"{share:.0%}" for share in shares))
    return found_all


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=list(COMPILERS))
    parser.add_argument("--mca", default=newest_mca(), help="the llvm-mca to run")
    parser.add_argument("--kernels", type=Path, default=KERNELS, help="another copy of kernels/c")
    options = parser.parse_args()
    cores = CORES
    if version_of(options.mca) < FIRST_WITH_N1:
        print(f"The A76 is left out: its estimates need LLVM {FIRST_WITH_N1} or later.")
        cores = CORES[:-1]
    found_all = True
    for name in options.compilers:
        compiler = COMPILERS[name]
        print(f"\n{compiler.command}\n")
        modelled = cores if compiler.is_wide else []
        found_all &= print_table(compiler, options.kernels.resolve(), modelled, options.mca)
    sys.exit(0 if found_all else 1)


if __name__ == "__main__":
    main()
