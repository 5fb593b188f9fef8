"""Starts worker processes and gathers what they measure."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.peers import PEERS, UnsupportedError
from benchmarks.results import Comparison, Result
from benchmarks.workload import Workload

REPOSITORY = Path(__file__).parent.parent
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUM_THREADS")

# Frameworks that allocate in every step run faster when glibc keeps freed memory instead of
# faulting it in again. That can raise the peak, so memory is measured without it.
RETAIN_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class WorkerError(Exception):
    pass


@dataclass(frozen=True)
class Runner:
    pythons: Mapping[str, Path]
    """Those of other virtual environments, by the names that peers give them."""
    rounds: int
    seconds: float

    def measure(self, comparison: Comparison, workload: Workload) -> None:
        """The peers take turns, so that a busy spell on the machine does not hit just one."""
        for round_number in range(1, self.rounds + 1):
            print(f"{comparison.model}: round {round_number} of {self.rounds}", file=sys.stderr)
            for result in comparison.results:
                if result.error:
                    continue
                try:
                    if round_number == 1 and PEERS[result.peer].exporter:
                        self._run_worker(result, workload, ["export"], {})
                    # First, since it finds the best setting and fills a peer's compile cache.
                    self._add_speed(result, workload)
                    if result is not comparison.one_thread:
                        self._add_footprint(result, workload)
                except (WorkerError, UnsupportedError) as error:
                    result.error = str(error)
                    result.is_expected = isinstance(error, UnsupportedError)

    def _add_speed(self, result: Result, workload: Workload) -> None:
        peer = PEERS[result.peer]
        settings = peer.image_settings if workload.takes_images else peer.image_settings[:1]
        keeps_heap = peer.keeps_heap_for_images or not workload.takes_images
        allocator = RETAIN_FREED_MEMORY if keeps_heap else {}
        arguments = ["speed", str(self.seconds), *settings]
        for setting, speed in self._run_worker(result, workload, arguments, allocator).items():
            result.step_seconds.setdefault(setting, []).extend(speed["step_seconds"])
            result.checks.append(speed["checks"])

    def _add_footprint(self, result: Result, workload: Workload) -> None:
        # Linux's monotonic clock is shared by all processes.
        started = time.monotonic()
        footprint = self._run_worker(result, workload, ["footprint", result.best_setting], {})
        result.version = footprint["version"]
        result.first_step_seconds.append(footprint["first_step_ended"] - started)
        result.peak_rss_bytes.append(footprint["peak_rss_bytes"])

    def _run_worker(
        self, result: Result, workload: Workload, arguments: list[str], allocator: Mapping[str, str]
    ) -> dict[str, Any]:
        peer = PEERS[result.peer]
        name = (arguments == ["export"] and peer.export_python) or peer.python
        python = self.pythons[name] if name else sys.executable
        command = [str(python), "-m", "benchmarks.worker"]
        command += [result.peer, str(workload.folder), str(result.threads), *arguments]
        environment = {
            **os.environ,
            **dict.fromkeys(THREAD_VARIABLES, str(result.threads)),
            **allocator,
            **peer.environment,
        }
        # pip compiles a wheel to bytecode; an editable install must be allowed to do the same.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        timeout = self.seconds + peer.grace_seconds
        try:
            process = subprocess.run(
                command,
                cwd=REPOSITORY,
                env=environment,
                timeout=timeout,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except subprocess.TimeoutExpired:
            raise WorkerError(f"no result after {timeout:.0f} s") from None
        if process.returncode:
            print(process.stderr, file=sys.stderr)
            raise WorkerError(_reason_for_failure(process))
        answer = json.loads(process.stdout.splitlines()[-1])
        if "unsupported" in answer:
            raise UnsupportedError(answer["unsupported"])
        return answer


def _reason_for_failure(process: subprocess.CompletedProcess[str]) -> str:
    if process.returncode < 0:
        return f"crashed: {signal.strsignal(-process.returncode)}"
    lines = process.stderr.strip().splitlines()
    return lines[-1] if lines else f"exit status {process.returncode}"
