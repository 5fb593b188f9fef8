"""Time Circlet's matrix product beside OpenBLAS, forward and backward.

See docs/reference/performance.md.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import machine
from benchmarks.fma_peak import Peak
from benchmarks.product_cases import (
    DIRECTIONS,
    Convolution,
    Dense,
    Layer,
    Timing,
    time_circlet,
    time_openblas,
)
from circlet.kernels import host_target

LAYERS: Mapping[str, Layer] = {
    "minilm/384x384": Dense(512, 384, 384),
    "minilm/384x1536": Dense(512, 384, 1536),
    "minilm/1536x384": Dense(512, 1536, 384),
    "resnet18/7x7s2-3-64": Convolution(8, 224, 3, 64, 7, 2),
    "resnet18/3x3-64": Convolution(8, 56, 64, 64, 3),
    "resnet18/3x3s2-64-128": Convolution(8, 56, 64, 128, 3, 2),
    "resnet18/1x1s2-64-128": Convolution(8, 56, 64, 128, 1, 2),
    "resnet18/3x3-128": Convolution(8, 28, 128, 128, 3),
    "resnet18/3x3s2-128-256": Convolution(8, 28, 128, 256, 3, 2),
    "resnet18/1x1s2-128-256": Convolution(8, 28, 128, 256, 1, 2),
    "resnet18/3x3-256": Convolution(8, 14, 256, 256, 3),
    "resnet18/3x3s2-256-512": Convolution(8, 14, 256, 512, 3, 2),
    "resnet18/1x1s2-256-512": Convolution(8, 14, 256, 512, 1, 2),
    "resnet18/3x3-512": Convolution(8, 7, 512, 512, 3),
    "other/square": Dense(1024, 1024, 1024),
    "other/odd": Dense(333, 517, 251),
    "other/tall": Dense(20000, 40, 112),
    "other/few-rows": Dense(24, 2048, 1000),
}
FIRST_LAYERS = {"resnet18/7x7s2-3-64"}
"""No step computes the gradient of their input."""
CORE_TYPES = {"avx2": "Haswell", "sse2": "Nehalem"}
"""OpenBLAS's names for its kernels of the instruction sets that CIRCLET_ISA can lower to."""
PAUSE_SECONDS = 0.004
"""Until the threads of the process that ran last have stopped spinning."""
TOLERANCE = 1e-4


class Row(NamedTuple):
    name: str
    direction: str
    layer: Timing
    plain: Timing
    """Circlet's product on the sizes that OpenBLAS gets."""
    openblas: Timing

    @property
    def error(self) -> float:
        return float(np.max([self.layer.error, self.plain.error, self.openblas.error]))


def _layer_named(text: str) -> dict[str, Layer]:
    sizes = text.split("x")
    if len(sizes) == 3 and all(size.isdigit() and int(size) for size in sizes):
        return {f"given/{text}": Dense(*map(int, sizes))}
    found = {name: layer for name, layer in LAYERS.items() if text in name}
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is in none of {', '.join(LAYERS)}")
    return found


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", type=_layer_named, help="part of a name, or ROWSxINPUTSxOUTPUTS")
    add("--directions", nargs="+", choices=DIRECTIONS, default=DIRECTIONS)
    add("--threads", type=int, default=2)
    add("--seconds", type=float, default=0.025, help="of timed runs for each figure")
    return parser


@contextlib.contextmanager
def _process(**environment: str) -> Iterator[Executor]:
    """OpenBLAS reads its settings as it loads, so they must be there when the process starts."""
    os.environ.update(environment)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(int).result()
        yield process


def measure(layers: Mapping[str, Layer], options: argparse.Namespace) -> Iterator[Row]:
    """The two processes take turns, so that a busy spell on the machine does not hit just one."""
    threads, seconds = options.threads, options.seconds
    settings = {"OPENBLAS_NUM_THREADS": str(threads), "OPENBLAS_THREAD_TIMEOUT": "22"}
    if core_type := CORE_TYPES.get(os.environ.get("CIRCLET_ISA", "").lower()):
        settings["OPENBLAS_CORETYPE"] = core_type
    with _process(OPENBLAS_NUM_THREADS="1") as ours, _process(**settings) as theirs:
        for name, layer in layers.items():
            for direction in options.directions:
                if direction == "input" and name in FIRST_LAYERS:
                    continue
                time.sleep(PAUSE_SECONDS)
                timings = [
                    ours.submit(time_circlet, each, direction, seconds, threads).result()
                    for each in dict.fromkeys([layer, layer.plain])
                ]
                time.sleep(PAUSE_SECONDS)
                openblas = theirs.submit(time_openblas, layer.plain, direction, seconds).result()
                yield Row(name, direction, timings[0], timings[-1], openblas)


def _gflops(timing: Timing) -> float:
    return timing.flops / timing.seconds / 1e9


def _line(name: str, direction: str, rows: Sequence[Row], peak: Peak | None) -> str:
    """Of the geometric means over the rows."""

    def rate(gflops: float) -> str:
        return f"{gflops:6.0f}" + (f" {gflops / peak.gflops:4.0%}" if peak else "     ")

    layer, plain, openblas = (
        statistics.geometric_mean(_gflops(getattr(row, kind)) for row in rows)
        for kind in ("layer", "plain", "openblas")
    )
    ours_ms = 1e3 * sum(row.layer.whole_seconds for row in rows)
    theirs_ms = 1e3 * sum(row.openblas.seconds for row in rows)
    return (
        f"{name:23} {direction:7} {rate(openblas)} {rate(layer)} {layer / openblas:5.2f} "
        f"{rate(plain)} {plain / openblas:5.2f} {ours_ms:8.2f} {theirs_ms:8.2f}"
    )


def print_table(rows: Sequence[Row], peak: Peak | None) -> None:
    print(f"{'':31} {'OpenBLAS':>11} {'Circlet':>17} {'on plain sizes':>17} {'whole, ms':>17}")
    rate = f"{'GF/s':>6} peak"
    print(f"{'':31} {rate} {rate} ratio {rate} ratio {'Circlet':>8} {'OpenBLAS':>8}")
    for family in dict.fromkeys(row.name.partition("/")[0] for row in rows):
        members = [row for row in rows if row.name.startswith(f"{family}/")]
        for row in members:
            print(_line(row.name, row.direction, [row], peak))
        print(_line(family, "mean", members, peak), end="\n\n")


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if not 1 <= options.threads <= len(machine.usable_cores()):
        parser.error(f"--threads must be from 1 to {len(machine.usable_cores())}, the usable cores")
    machine.pin_to_cores(options.threads)
    layers = {name: layer for found in options.shapes or [LAYERS] for name, layer in found.items()}
    peak, rows = Peak.of(host_target(options.threads)), []
    for row in measure(layers, options):
        rows.append(row)
        if peak and row.direction == options.directions[-1]:
            time.sleep(PAUSE_SECONDS)
            peak.measure()

    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    print(f"{machine.cpu_name()} ({machine.instruction_set()}); threads: {options.threads}")
    print(f"NumPy's BLAS: {blas['name']} {blas['version']}")
    print(f"FMA peak: {peak.gflops:.0f} GFLOP/s\n" if peak else "FMA peak: no C compiler\n")
    print_table(rows, peak)
    wrong = [row for row in rows if not row.error <= TOLERANCE]
    for row in wrong:
        print(f"WRONG: {row.name}, {row.direction}, is {row.error:.1e} from float64")
    if rows and not wrong:
        print(f"All results are within {max(row.error for row in rows):.1e} of float64.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
