"""Measure a training step of Circlet beside other frameworks. See docs/reference/performance.md."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import deployed, generated, machine, quantized
from benchmarks.architectures import ARCHITECTURES
from benchmarks.chart import TITLE, speed_up_chart
from benchmarks.page import PAGES, write_section
from benchmarks.peers import (
    HEAD_TRAINER,
    INFERENCE_REFERENCE,
    PEERS,
    PREDICTORS,
    PYTHONS,
    REFERENCE,
    TRAINERS,
)
from benchmarks.peers.head_peer import make_trainer
from benchmarks.report import Run, markdown
from benchmarks.results import Comparison, HeadTraining, Result
from benchmarks.runner import Runner

OTHER_PEERS = [name for name in PEERS if name not in (REFERENCE, INFERENCE_REFERENCE, HEAD_TRAINER)]
# The generated workloads cover the same architectures with every peer.
DEPLOYED_PEERS = ("torch", "onert")
# Several seconds a step: together they would add minutes to a run.
SLOW_PAIRS = {("onert", "mobilenet_v2"), ("onert", "resnet18")}


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="*", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    add("--files", nargs="*", choices=deployed.MODEL_FILES, help="all, if CIRCLET_CORPUS is set")
    add("--int8-files", nargs="*", choices=quantized.MODEL_FILES, help="those among --files")
    add("--peers", nargs="*", choices=OTHER_PEERS, help="beside Circlet")
    add("--include-slow", action="store_true", help="also onert on the two largest image models")
    add("--threads", type=positive_integer, default=2)
    add("--rounds", type=positive_integer, default=1, help="turns for each peer")
    add("--seconds", type=float, default=0.7, help="of timed steps in each turn")
    add("--json", type=Path, metavar="FILE", help="also write every sample here")
    add(
        "--update-docs",
        action="store_true",
        help="rewrite the results in docs/reference/performance.md",
    )
    for name, title in PYTHONS.items():
        add(f"--{name}-python", metavar="PATH", help=f"a Python with {title}")
    return parser


def find_files(
    parser: argparse.ArgumentParser, names: list[str] | None, known: Mapping[str, str]
) -> dict[str, Path]:
    corpus = os.environ.get("CIRCLET_CORPUS")
    if not corpus:
        if names:
            parser.error("MLPerf Tiny files need CIRCLET_CORPUS, the folder that holds models/")
        return {}
    names = list(known) if names is None else names
    files = {name: Path(corpus, "models", known[name]) for name in names}
    for file in files.values():
        if not file.is_file():
            parser.error(f"{file} is missing; check CIRCLET_CORPUS")
    return files


def default_peers(options: argparse.Namespace) -> list[str]:
    """All, but for those that would need a Python for their export alone."""
    needs = {peer: PEERS[peer].export_python for peer in OTHER_PEERS}
    return [peer for peer, name in needs.items() if not name or getattr(options, f"{name}_python")]


def find_pythons(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, Path]:
    pythons = {}
    for peer in options.peers:
        name = PEERS[peer].python or PEERS[peer].export_python
        if not name:
            continue
        python = shutil.which(getattr(options, f"{name}_python") or "")
        if not python:
            parser.error(f"--{name}-python must name a Python; or leave {peer} out of --peers")
        # Not resolved: following the link would leave the virtual environment.
        pythons[name] = Path(python).absolute()
    return pythons


def add_generated(
    run: Run, runner: Runner, name: str, peers: list[str], folder: Path, include_slow: bool
) -> None:
    workload = generated.write_workload(name, folder)
    comparison = Comparison(
        name,
        workload.batch_size,
        is_training=True,
        circlet=Result(REFERENCE, run.threads),
        peers=[Result(peer, run.threads) for peer in peers if peer in TRAINERS],
        one_thread=Result(REFERENCE, 1) if run.threads > 1 else None,
    )
    for result in comparison.peers:
        if (result.peer, name) in SLOW_PAIRS and not include_slow:
            result.error, result.is_expected = "not run without `--include-slow`", True
    runner.measure(comparison, workload)
    run.generated.append(comparison)


def add_deployed(
    run: Run, runner: Runner, name: str, peers: list[str], folder: Path, file: Path
) -> None:
    workload = deployed.write_workload(file, folder)
    training = Comparison(
        name,
        workload.batch_size,
        is_training=True,
        circlet=Result(REFERENCE, run.threads),
        peers=[Result(peer, run.threads) for peer in peers if peer in DEPLOYED_PEERS],
    )
    inference = Comparison(
        name,
        batch_size=1,
        is_training=False,
        circlet=Result(INFERENCE_REFERENCE, run.threads),
        peers=[Result(peer, run.threads) for peer in peers if peer in PREDICTORS],
    )
    runner.measure(training, workload)
    runner.measure(inference, workload)
    run.deployed.append(training)
    run.inference.append(inference)


def add_int8(
    run: Run, runner: Runner, name: str, peers: list[str], folder: Path, files: tuple[Path, Path]
) -> None:
    """`files` are the float model and the int8 one."""
    for kind in ("float", "int8"):
        (folder / kind).mkdir()
    in_float = deployed.write_workload(files[0], folder / "float")
    in_int8 = quantized.write_workload(files[1], folder / "int8")
    inference = Comparison(
        name,
        batch_size=1,
        is_training=False,
        circlet=Result(INFERENCE_REFERENCE, run.threads),
        peers=[Result(peer, run.threads) for peer in peers if peer in PREDICTORS],
        reference_steps=quantized.reference_outputs(in_int8),
    )
    runner.measure(inference, in_int8)
    run.int8_inference.append(inference)

    results = (Result(HEAD_TRAINER, run.threads), Result(HEAD_TRAINER, run.threads))
    one_turn = replace(runner, rounds=1)
    for _ in range(runner.rounds):
        for result, workload in zip(results, (in_float, in_int8), strict=True):
            alone = Comparison(
                name, workload.batch_size, is_training=True, circlet=result, peers=[]
            )
            one_turn.measure(alone, workload)
    float_ram, int8_ram = (make_trainer(w, run.threads).plan.ram_bytes for w in (in_float, in_int8))
    run.heads.append(HeadTraining(name, in_int8.batch_size, results, (float_ram, int8_ram)))


def update_page(run: Run) -> None:
    page, paragraphs = PAGES / "performance.md", [markdown(run)]
    if run.generated:
        chart = page.with_suffix(".svg")
        chart.write_text(speed_up_chart(run.generated))
        paragraphs.insert(0, f"![{TITLE}]({chart.name})")
    write_section(page, "results", "\n\n".join(paragraphs))


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if options.peers is None:
        options.peers = default_peers(options)
    files = find_files(parser, options.files, deployed.MODEL_FILES)
    int8_names = options.int8_files
    if int8_names is None:
        int8_names = [name for name in files if name in quantized.MODEL_FILES]
    int8_files = find_files(parser, int8_names, quantized.MODEL_FILES)
    float_twins = find_files(parser, int8_names, deployed.MODEL_FILES)
    runner = Runner(find_pythons(parser, options), options.rounds, options.seconds)
    core_count = len(machine.usable_cores())
    if options.threads > core_count:
        parser.error(f"--threads is {options.threads}, but the usable cores are {core_count}")
    machine.pin_to_cores(options.threads)

    run = Run(machine.cpu_name(), machine.instruction_set(), options.threads, options.rounds)
    for name in options.workloads:
        with tempfile.TemporaryDirectory(prefix="circlet-bench-") as folder:
            add_generated(run, runner, name, options.peers, Path(folder), options.include_slow)
    for name, file in files.items():
        with tempfile.TemporaryDirectory(prefix="circlet-bench-") as folder:
            add_deployed(run, runner, name, options.peers, Path(folder), file)
    for name, file in int8_files.items():
        with tempfile.TemporaryDirectory(prefix="circlet-bench-") as folder:
            add_int8(run, runner, name, options.peers, Path(folder), (float_twins[name], file))

    print(markdown(run))
    if options.json:
        options.json.write_text(json.dumps(asdict(run), indent=1) + "\n")
    if any(result.error for result in run.results if result.peer not in OTHER_PEERS):
        return 1
    if any(comparison.is_circlet_wrong for comparison in run.int8_inference):
        return 1
    if options.update_docs:
        update_page(run)
    return 0


if __name__ == "__main__":
    sys.exit(main())
