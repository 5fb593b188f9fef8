"""Fuzzes the targets with atheris, under the sanitizers. `make fuzz` starts it."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import pkgutil
import random
import subprocess
import sys
import tempfile
import traceback
from importlib.machinery import PathFinder
from pathlib import Path

import atheris
from atheris.import_hook import HookManager

from fuzzing.findings import RESULTS, Findings, emptied_folder, report
from fuzzing.progress import HEADING, Progress, Tracker

ENGINE = "core_with_libfuzzer"
FLAGS = ("-max_len=200000", "-timeout=300", "-rss_limit_mb=4096", "-mutate_depth=2")
CORPORA = RESULTS / "corpora"
STALL = 1000
"""Without --stall, coverage counts as level after so many inputs without a new edge."""
# No target calls these.
UNTRACED = ("circlet.__main__", "circlet.cli", "circlet.compat", "circlet.demo", "circlet.fleet")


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


def import_instrumented():
    """Once, before the targets fork. Circlet would import most of its modules on first use."""
    # The loader of an editable install would bypass the instrumentation.
    sys.meta_path.insert(0, PathFinder)
    # Tracing comparisons is slow, and only libFuzzer's own mutations would gain by it.
    instrumenting = HookManager({"circlet"}, set(), True, trace_dataflow=False)
    # atheris would name every module that it instruments.
    with instrumenting, contextlib.redirect_stderr(io.StringIO()):
        packages = [importlib.import_module("circlet")]
        for package in packages:
            for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
                if not found.name.startswith(UNTRACED):
                    module = importlib.import_module(found.name)
                    packages += [module] if found.ispkg else []


def fuzz(name, target, arguments, scratch):
    """Ends the process."""
    from circlet.kernels.library import usable_instruction_sets

    folder, corpus = RESULTS / name, CORPORA / name
    findings, instruction_sets = Findings(target, scratch, folder), usable_instruction_sets()
    tracker = Tracker(folder.with_suffix(".log"), corpus.with_suffix(".json"))

    def mutate(content, most_bytes, seed):
        rng = random.Random(seed)
        # Seeds join as the run goes: trying them all first would use up a short one.
        if len(content) < 8 or rng.random() < 0.6:
            content = target.any_seed(rng, scratch)
        return target.damage(content, rng)[:most_bytes]

    def run(content):
        tracker.read_log()
        level = arguments.stall and tracker.progress.has_levelled_off(arguments.stall)
        if not tracker.replaying and (level or tracker.seconds >= arguments.seconds):
            tracker.progress.write(corpus.with_suffix(".json"))
            os._exit(0)  # onnxruntime's exit handlers fail in a forked process
        os.environ["CIRCLET_ISA"] = instruction_sets[sum(content) % len(instruction_sets)]
        tracker.count(findings.run(content))

    corpus.mkdir(parents=True, exist_ok=True)
    flags = [*FLAGS, "-report_slow_units=300", f"-artifact_prefix={folder}/", str(corpus)]
    # Having found libFuzzer loaded, atheris would take it for another program's.
    sys.modules["atheris.core_without_libfuzzer"] = importlib.import_module(f"atheris.{ENGINE}")
    atheris.Setup([sys.argv[0], *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def start(name, target, arguments):
    """In a child, whose id is returned with its scratch folder."""
    scratch = tempfile.TemporaryDirectory()
    with emptied_folder(name).with_suffix(".log").open("w") as log:
        if child := os.fork():
            return child, scratch
        os.dup2(log.fileno(), sys.stderr.fileno())
        try:
            fuzz(name, target, arguments, Path(scratch.name))
        except BaseException:
            traceback.print_exc()
        os._exit(1)


def finish(name, status, stall):
    """Prints a row of results, and returns whether all went well."""
    row = Progress.read(CORPORA / f"{name}.json").row(name, stall)
    outcome = f"{row} stopped early; see {RESULTS / name}.log" if status else row
    return report(RESULTS / name, outcome) and not status


def fuzz_all(targets, arguments):
    waiting, running, results = list(targets), {}, []
    while waiting or running:
        if waiting and len(running) < arguments.jobs:
            name = waiting.pop(0)
            child, scratch = start(name, targets[name], arguments)
            running[child] = name, scratch
            continue
        child, status = os.wait()
        name, scratch = running.pop(child)
        scratch.cleanup()
        results.append(finish(name, status, arguments.stall or STALL))
    return all(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, required=True, help="of CPU time, for each target")
    parser.add_argument("--stall", type=int, help="stop after so many inputs without a new edge")
    parser.add_argument("--jobs", type=int, default=1, help="targets to run at once")
    parser.add_argument("targets", nargs="*", help="by default, all")
    arguments = parser.parse_args()
    if "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_under_sanitizers()
    del os.environ["LD_PRELOAD"]  # a chat template's process has too little memory for them
    import_instrumented()
    from circlet.support import limits
    from fuzzing.target import MACHINE_BYTES
    from fuzzing.targets import TARGETS

    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    limits.machine_bytes = lambda: MACHINE_BYTES
    logging.disable(logging.WARNING)
    print(HEADING, flush=True)
    is_sound = fuzz_all({name: TARGETS[name] for name in arguments.targets or TARGETS}, arguments)
    os._exit(0 if is_sound else 1)  # exit handlers can hang in a process that has forked


main()
