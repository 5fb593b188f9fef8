"""The same mutations without coverage or sanitizers, which tries several times as many inputs."""

import argparse
import logging
import random
import sys
import tempfile
import time
from pathlib import Path

from circlet.support import limits
from fuzzing.findings import Findings, emptied_folder, report
from fuzzing.target import MACHINE_BYTES
from fuzzing.targets import TARGETS


def fuzz(name, seconds, scratch):
    target, folder, rng = TARGETS[name], emptied_folder(name), random.Random()
    findings, deadline = Findings(target, scratch, folder), time.process_time() + seconds
    while time.process_time() < deadline:
        findings.run(target.damage(target.any_seed(rng, scratch), rng))
    return report(folder, f"{name:20} {findings.runs:,} inputs, {findings.accepted:,} accepted")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, required=True, help="of CPU time, for each target")
    parser.add_argument("targets", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    limits.machine_bytes = lambda: MACHINE_BYTES
    logging.disable(logging.WARNING)
    results = []
    for name in arguments.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(fuzz(name, arguments.seconds, Path(scratch)))
    sys.exit(0 if all(results) else 1)


main()
