"""Fuzzes each target in turn with atheris, under the sanitizers. `make fuzz` starts it."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import pkgutil
import random
import re
import subprocess
import sys
import tempfile
import time
from importlib.machinery import PathFinder
from pathlib import Path

import atheris

from fuzzing.findings import Findings, emptied_folder, report

ENGINE = "core_with_libfuzzer"
FLAGS = ("-max_len=200000", "-timeout=120", "-rss_limit_mb=4096", "-mutate_depth=2")


def restart_under_sanitizers():
    """AddressSanitizer must be loaded at the start, with the C++ runtime for exceptions."""
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # libFuzzer goes before it, or the sanitizer's stubs would swallow the coverage.
    folder = Path(atheris.__file__).parent
    engine = [str(next(folder.glob(f"{name}.*.so"))) for name in ("custom_mutator", ENGINE)]
    os.environ["LD_PRELOAD"] = " ".join([*engine, *libraries])
    os.environ["ASAN_OPTIONS"] = (
        "detect_leaks=0:allocator_may_return_null=1:abort_on_error=1:"
        "malloc_context_size=0:quarantine_size_mb=32:verify_asan_link_order=0"
    )
    os.environ["UBSAN_OPTIONS"] = "print_stacktrace=1:abort_on_error=1"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.execv(sys.executable, sys.orig_argv)


def fuzz(target, seconds, scratch, folder):
    """Ends the process."""
    from circlet.kernels.library import usable_instruction_sets

    findings, instruction_sets = Findings(target, scratch, folder), usable_instruction_sets()

    deadline = time.monotonic() + seconds

    def mutate(content, most_bytes, seed):
        rng = random.Random(seed)
        # Seeds join as the run goes: trying them all first would use up a short one.
        if len(content) < 8 or rng.random() < 0.6:
            content = target.any_seed(rng, scratch)
        return target.damage(content, rng)[:most_bytes]

    def run(content):
        os.environ["CIRCLET_ISA"] = instruction_sets[sum(content) % len(instruction_sets)]
        findings.run(content)
        if time.monotonic() > deadline:
            print(f"Done: {findings.runs} runs, {findings.accepted} accepted", file=sys.stderr)
            os._exit(0)  # onnxruntime's exit handlers fail in a forked process

    flags = [*FLAGS, "-report_slow_units=120", f"-artifact_prefix={folder}/"]
    # Having found libFuzzer loaded, atheris would take it for another program's.
    sys.modules["atheris.core_without_libfuzzer"] = importlib.import_module(f"atheris.{ENGINE}")
    atheris.Setup([sys.argv[0], *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def fuzz_in_child(name, target, seconds):
    """Prints a line of results, and returns whether all went well."""
    folder = emptied_folder(name)
    log = folder.with_suffix(".log")
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as file:
        child = os.fork()
        if not child:
            os.dup2(file.fileno(), sys.stderr.fileno())
            fuzz(target, seconds, Path(scratch), folder)
        _, status = os.waitpid(child, 0)
    done = re.search(r"Done: (.*)", log.read_text(errors="replace"))
    outcome = f"{seconds} s, {done[1]}" if done else f"stopped early; see {log}"
    return report(folder, outcome) and not status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, required=True, help="for each target")
    parser.add_argument("targets", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_under_sanitizers()
    # The loader of an editable install would bypass the instrumentation.
    sys.meta_path.insert(0, PathFinder)
    # atheris would name every module that it instruments.
    with atheris.instrument_imports(include=["circlet"]), contextlib.redirect_stderr(io.StringIO()):
        import circlet

        # Some are imported only on first use.
        for package in (circlet.formats, circlet.data):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                if module.name != "circlet.data.readers.image_folders":
                    importlib.import_module(module.name)
    from fuzzing.target import MACHINE_BYTES
    from fuzzing.targets import TARGETS

    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    circlet.limits.machine_bytes = lambda: MACHINE_BYTES
    logging.disable(logging.WARNING)
    names = arguments.targets or TARGETS
    results = [fuzz_in_child(name, TARGETS[name], arguments.seconds) for name in names]
    sys.exit(0 if all(results) else 1)


main()
