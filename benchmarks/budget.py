"""What a memory budget saves the whole process, and what it costs in time. Linux only.

python -m benchmarks.budget [--workload mobilenet_v2] [--memory 68MiB ...]

Each measurement is a new process, and the budgets take turns with a run that has none.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.peers.circlet_peer import prepare
from benchmarks.worker import measure_speed, peak_rss_bytes
from benchmarks.workload import Workload

REPOSITORY = Path(__file__).parent.parent
CHILD = "from benchmarks.budget import work; import sys; work(*sys.argv[1:])"


def work(folder: str, threads: str, seconds: str, memory: str) -> None:
    step = prepare(Workload.read(Path(folder)), int(threads), "", memory or None)
    speed = measure_speed(step, float(seconds))
    print(json.dumps({**speed, "peak_rss_bytes": peak_rss_bytes()}))


def measure(folder: str, threads: int, seconds: float, memory: str) -> dict[str, Any]:
    command = [sys.executable, "-c", CHILD, folder, str(threads), str(seconds), memory]
    return json.loads(subprocess.check_output(command, cwd=REPOSITORY))


def print_table(runs: dict[str, list[dict[str, Any]]]) -> None:
    times = {
        memory: [seconds for run in own for seconds in run["step_seconds"]]
        for memory, own in runs.items()
    }
    print("| Budget | Peak RSS, MiB | Step, ms | Times as long | Third loss |")
    print("|---|--:|--:|--:|--:|")
    for memory, own in runs.items():
        peak = max(run["peak_rss_bytes"] for run in own) / 2**20
        least, median = min(times[memory]), statistics.median(times[memory])
        ratios = f"{least / min(times['']):.2f} ({median / statistics.median(times['']):.2f})"
        step = f"{least * 1e3:.1f} ({median * 1e3:.1f})"
        print(
            f"| {memory or 'None'} | {peak:.1f} | {step} | {ratios} | {own[0]['checks'][2]:.4f} |"
        )


def main() -> None:
    # The measured processes import this module, and must not hold the onnx package for it.
    from benchmarks import machine
    from benchmarks.architectures import ARCHITECTURES
    from benchmarks.generated import write_workload

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=ARCHITECTURES, default="mobilenet_v2")
    parser.add_argument("--memory", nargs="+", default=["68MiB"], help="the budgets")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="of timed steps in each turn")
    options = parser.parse_args()
    machine.pin_to_cores(options.threads)
    runs: dict[str, list[dict[str, Any]]] = {memory: [] for memory in ("", *options.memory)}
    with tempfile.TemporaryDirectory() as folder:
        write_workload(options.workload, Path(folder))
        for _ in range(options.rounds):
            for memory, own in runs.items():
                own.append(measure(folder, options.threads, options.seconds, memory))
    print(f"{options.workload}, {options.threads} threads; times as minimum (median)\n")
    print_table(runs)


if __name__ == "__main__":
    main()
