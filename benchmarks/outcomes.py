"""How good is the file that `circlet train` writes when nothing is tuned?

Usage: python -m benchmarks.outcomes [SCENARIO or GROUP ...] [--seeds 0 1 2] [--cache FILE]
"""

import argparse
import hashlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import circlet
from benchmarks.outcome_checks import CHECKS
from benchmarks.outcome_common import Array, Maker, Missing, Scenario
from benchmarks.outcome_scenarios import SCENARIOS

GROUPS = {"tuned-on": SCENARIOS, "not-tuned-on": CHECKS}
PLAIN_EPOCHS, PLAIN_RATE = 5, 1e-3
BATCH_SIZE = 16
HEAD_EPOCHS, HEAD_RATE = 40, 1e-2
EPOCHS, RATES = 8, (3e-3, 1e-3, 3e-4, 1e-4, 1e-5)
NOTHING_BETTER = 3
"""The exit status of a run that could not improve its model."""


class Run(NamedTuple):
    score: float
    cpu_seconds: float
    is_written: bool


@dataclass(frozen=True)
class Outcome:
    name: str
    metric: str
    original: float | None
    """None if the task needs a new head."""
    plain: float
    best_of_grid: float
    runs: Sequence[Run]

    @property
    def mean(self) -> float:
        return statistics.mean(run.score for run in self.runs)


def _onnxruntime_outputs(path: Path, inputs: Sequence[Array]) -> Iterator[Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    for sample in zip(*inputs, strict=True):
        feed = {name: array[None] for name, array in zip(names, sample, strict=True)}
        yield session.run(None, feed)[0]


def _litert_outputs(path: Path, inputs: Sequence[Array]) -> Iterator[Array]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    output = interpreter.get_output_details()[0]
    for sample in zip(*inputs, strict=True):
        interpreter.reset_all_variables()
        for port, values in zip(interpreter.get_input_details(), sample, strict=True):
            step, zero_point = port["quantization"]
            if step:
                limits = np.iinfo(port["dtype"])
                values = (np.rint(values / step) + zero_point).clip(limits.min, limits.max)
            interpreter.set_tensor(port["index"], values[None].astype(port["dtype"]))
        interpreter.invoke()
        step, zero_point = output["quantization"]
        yield (interpreter.get_tensor(output["index"]).astype(float) - zero_point) * (step or 1)


def score(path: Path, scenario: Scenario) -> float:
    """On the test data, in the file's stock runtime: accuracy or R², in percent."""
    inputs, targets = scenario.test
    run = _onnxruntime_outputs if path.suffix == ".onnx" else _litert_outputs
    outputs = np.array([output.ravel() for output in run(path, inputs)])
    if scenario.is_regression:
        return float(100 * (1 - np.square(outputs - targets).mean() / targets.var(0).mean()))
    return float(100 * (outputs.argmax(1) == targets).mean())


def _start(scenario: Scenario) -> circlet.Model:
    model = circlet.load(scenario.model)
    if scenario.head is None:
        return model
    with_head = {"--classes": circlet.replace_head, "--add-head": circlet.add_head}
    return with_head[scenario.head](model, scenario.classes)


def _plainly_trained(scenario: Scenario) -> circlet.Model:
    trainer = circlet.Trainer(_start(scenario), optimizer=circlet.Adam(PLAIN_RATE), threads=1)
    trainer.fit(*scenario.training, PLAIN_EPOCHS)
    return trainer.model


def _grid_models(scenario: Scenario) -> Iterator[tuple[str, circlet.Model]]:
    def trained(
        model: circlet.Model, trainable: str, rate: float, epochs: int, warmup: int
    ) -> circlet.Model:
        trainer = circlet.Trainer(
            model,
            trainable=trainable,
            optimizer=circlet.Adam(rate),
            batch_size=BATCH_SIZE,
            threads=1,
        )
        trainer.fit(*scenario.training, epochs, schedule="cosine", warmup=warmup)
        return trainer.model

    model = trained(_start(scenario), "last:1", HEAD_RATE, HEAD_EPOCHS, warmup=0)
    yield "head", model
    for rate in RATES:
        try:
            yield f"{rate:g}", trained(model, "all", rate, EPOCHS, warmup=1)
        except circlet.NumericalError:
            continue


def _digest(scenario: Scenario) -> str:
    """Of all that a cached result depends on, other than Circlet itself."""
    digest = hashlib.sha256(scenario.model.read_bytes())
    grid = (PLAIN_EPOCHS, PLAIN_RATE, BATCH_SIZE, HEAD_EPOCHS, HEAD_RATE, EPOCHS, RATES)
    digest.update(repr((scenario.head, grid)).encode())
    for inputs, targets in (scenario.training, scenario.test):
        for array in (*inputs, targets):
            digest.update(array.tobytes())
    return digest.hexdigest()


def baselines(name: str, scenario: Scenario, cache: Path, folder: Path) -> tuple[float, float]:
    """The score of plain training, and the best of all schedules, picked on the test data."""
    known = json.loads(cache.read_text()) if cache.exists() else {}
    digest = _digest(scenario)
    if known.get(name, {}).get("digest") != digest:
        path = folder / f"baseline{scenario.model.suffix}"

        def as_saved(model: circlet.Model) -> float:
            circlet.save(model, path)
            return score(path, scenario)

        grid = {schedule: as_saved(model) for schedule, model in _grid_models(scenario)}
        plain = as_saved(_plainly_trained(scenario))
        known[name] = {"digest": digest, "plain": plain, "grid": grid}
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(json.dumps(known, indent=2))
    return known[name]["plain"], max(known[name]["plain"], *known[name]["grid"].values())


def _children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def default_run(scenario: Scenario, seed: int, folder: Path) -> Run:
    """One that writes nothing leaves the user the original, which on new classes scores 0."""
    data, output = folder / "training.npz", folder / f"seed{seed}{scenario.model.suffix}"
    inputs, targets = scenario.training
    names = scenario.input_names or ["x"]
    np.savez(data, y=targets, **dict(zip(names, inputs, strict=True)))
    task = [scenario.head, scenario.classes] if scenario.head else []
    words = ["train", scenario.model, data, "-o", output, *task, "--seed", seed, "--threads", 1]
    start = _children_cpu_seconds()
    command = [sys.executable, "-m", "circlet", *map(str, words)]
    finished = subprocess.run(command, capture_output=True, text=True)
    seconds = _children_cpu_seconds() - start
    if finished.returncode == NOTHING_BETTER:
        return Run(0.0 if scenario.head else score(scenario.model, scenario), seconds, False)
    if finished.returncode:
        sys.exit(f"circlet train failed on {scenario.model.name}:\n{finished.stderr}")
    return Run(score(output, scenario), seconds, True)


def measure(
    name: str, scenario: Scenario, seeds: Sequence[int], cache: Path, folder: Path
) -> Outcome:
    return Outcome(
        name,
        "R²" if scenario.is_regression else "Accuracy",
        None if scenario.head else score(scenario.model, scenario),
        *baselines(name, scenario, cache, folder),
        [default_run(scenario, seed, folder) for seed in seeds],
    )


def _row(outcome: Outcome) -> str:
    runs, mean, worst, seconds = outcome.runs, None, None, None
    if runs:
        mean, worst = outcome.mean, min(run.score for run in runs)
        seconds = statistics.mean(run.cpu_seconds for run in runs)
    figures = (outcome.original, outcome.plain, outcome.best_of_grid, mean, worst, seconds)
    cells = ["" if figure is None else f"{figure:.1f}" for figure in figures]
    if unwritten := sum(not run.is_written for run in runs):
        cells[3] += f" ({unwritten} of {len(runs)} wrote nothing)"
    return f"| `{outcome.name}` | {outcome.metric} | {' | '.join(cells)} |"


def table(outcomes: Sequence[Outcome]) -> str:
    lines = [
        "| Scenario | Score, % | Original | Plain | Best of 7 | No flags | Worst seed | CPU s |",
        "|---|---|---:|---:|---:|---:|---:|---:|",
        *map(_row, outcomes),
    ]
    if leads := [outcome.mean - outcome.best_of_grid for outcome in outcomes if outcome.runs]:
        summary = f"{statistics.mean(leads):+.1f} points on average, and {min(leads):+.1f} at worst"
        lines += ["", f"No flags against the best of 7: {summary}."]
    return "\n".join(lines)


def measure_all(makers: dict[str, Maker], seeds: Sequence[int], cache: Path) -> list[Outcome]:
    outcomes = []
    for name, make in makers.items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                scenario = make(Path(scratch))
            except (Missing, ModuleNotFoundError) as error:
                print(f"Skipping {name}: {error}", file=sys.stderr)
                continue
            outcomes.append(measure(name, scenario, seeds, cache, Path(scratch)))
            print(_row(outcomes[-1]), file=sys.stderr)
    return outcomes


def main() -> None:
    listing = "; ".join(f"{group}: {', '.join(makers)}" for group, makers in GROUPS.items())
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", help=f"of groups or scenarios; by default all. {listing}")
    add("--seeds", nargs="*", type=int, default=[0, 1, 2], help="with none, only the baselines")
    add("--cache", type=Path, default=Path("build/baselines.json"), help="of the baselines")
    arguments = parser.parse_args()
    wanted = set(arguments.names or GROUPS)
    if unknown := wanted.difference(GROUPS, *GROUPS.values()):
        parser.error(f"there is no scenario or group {min(unknown)}")
    sections = []
    for group, makers in GROUPS.items():
        chosen = {name: make for name, make in makers.items() if wanted & {group, name}}
        if outcomes := measure_all(chosen, arguments.seeds, arguments.cache):
            sections.append(f"### {group.replace('-', ' ').capitalize()}\n\n{table(outcomes)}")
    if not sections:
        sys.exit("no scenario could run")
    print(*sections, sep="\n\n")


if __name__ == "__main__":
    main()
