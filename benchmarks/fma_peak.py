"""The most arithmetic that this machine's cores can do: multiply-adds on registers alone."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from circlet.kernels import Target

ROUNDS = 1_000_000
TRIALS = 5
SOURCE = """
typedef float vector __attribute__((vector_size(4 * LANES)));

/* No chain waits for another, so the latency of a multiply-add does not count. */
float spin(long rounds, float factor, float term) {
  vector chains[CHAINS], factors = factor + (vector){0}, terms = term + (vector){0};
#pragma GCC unroll 16
  for (int chain = 0; chain < CHAINS; chain++) chains[chain] = terms + (float)chain;
  while (rounds--) {
#pragma GCC unroll 16
    for (int chain = 0; chain < CHAINS; chain++) chains[chain] = chains[chain] * factors + terms;
  }
#pragma GCC unroll 16
  for (int chain = 0; chain < CHAINS; chain++) terms += chains[chain];
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += terms[lane];
  return total;
}
"""


class Peak:
    """It is held to the target's instruction set. `gflops` is the best rate that it has seen."""

    def __init__(self, target: Target, compiler: str) -> None:
        isa, self._threads, self.gflops = target.isa, target.threads, 0.0
        chains = min(isa.registers * 3 // 4, 16)  # GCC would keep more in memory
        self._flops = 2 * isa.lanes * chains * ROUNDS * target.threads
        flags = [f"-m{feature}" for feature in isa.x86_features.split()]
        flags += [flag for flag in isa.flags.split() if flag.startswith("-m")]
        flags += [f"-DLANES={isa.lanes}", f"-DCHAINS={chains}", "-O3", "-ffp-contract=fast"]
        with tempfile.TemporaryDirectory() as folder:
            library = str(Path(folder, "spin.so"))
            command = [compiler, *flags, "-shared", "-fPIC", "-x", "c", "-", "-o", library]
            subprocess.run(command, input=SOURCE, text=True, check=True)
            self._spin = ctypes.CDLL(library).spin
        self._spin.argtypes = [ctypes.c_long, ctypes.c_float, ctypes.c_float]

    @classmethod
    def of(cls, target: Target) -> "Peak | None":
        """None without a C compiler."""
        compiler = shutil.which(os.environ.get("CC", "cc"))
        return cls(target, compiler) if compiler else None

    def _spin_on(self, core: int, start: threading.Barrier) -> list[tuple[float, float]]:
        """When each trial began and ended."""
        os.sched_setaffinity(0, [core])  # else a thread that wakes may queue behind its sibling
        spans = []
        for _ in range(TRIALS):
            start.wait()
            began = time.perf_counter()
            self._spin(ROUNDS, 0.5, 1.0)
            spans.append((began, time.perf_counter()))
        return spans

    def measure(self) -> None:
        cores = sorted(os.sched_getaffinity(0))[: self._threads]
        spin_on = partial(self._spin_on, start=threading.Barrier(len(cores)))
        with ThreadPoolExecutor(len(cores)) as pool:
            for spans in zip(*pool.map(spin_on, cores), strict=True):
                seconds = max(ended for _, ended in spans) - min(began for began, _ in spans)
                self.gflops = max(self.gflops, self._flops / seconds / 1e9)
