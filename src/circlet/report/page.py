"""What a run's HTML page shows. The template `page.html` lays it out, and escapes all text."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from circlet.kernels import host_target
from circlet.report import charts
from circlet.report.charts import Chart
from circlet.report.exhibits import Exhibit
from circlet.report.run import RunRecord
from circlet.support.text import format_bytes, format_metric, is_share, printable
from circlet.training.metrics import OutputScores, scalars

MOST_WHOLE = 26
"""With more classes, the page picks those that matter."""
ROWS_SHOWN = 10
MOST_ROWS = 2000
LAYERS_SHOWN = 5

Row = tuple[str, ...]


@dataclass(frozen=True)
class _Classifier:
    """An output that has classes."""

    number: int
    name: str
    classes: int
    is_abridged: bool
    header: list[str]
    rows: list[Row]
    """The weakest classes first, if it is abridged."""
    matrices: list[Chart]
    matrix_classes: int
    mistakes: list[Row]


def _class_row(before: OutputScores, after: OutputScores, index: int) -> Row:
    shares = (
        format_metric(name, scores.metrics[name][index])
        for name in after.shares
        for scores in (before, after)
    )
    return after.class_names[index], f"{after.metrics['support'][index]:,}", *shares


def _classifier(number: int, before: OutputScores, after: OutputScores) -> _Classifier:
    names = after.class_names
    is_abridged = len(names) > MOST_WHOLE
    shown = list(range(len(names)))
    listed = after.weakest_first()[:MOST_ROWS] if is_abridged else shown
    header = ["class", "support"]
    for name in after.shares:
        header += [f"{name.replace('_', ' ')} before", "after"]
    rows = [_class_row(before, after, index) for index in listed]
    matrices: list[Chart] = []
    mistakes: list[Row] = []
    if "confusion_pairs" in after.metrics:
        old, new = before.metrics["confusion_pairs"], after.metrics["confusion_pairs"]
        if is_abridged:
            shown = charts.most_confused(old, new)
        matrices = charts.confusion_matrices({"Before": old, "After": new}, names, shown)
        for truth, answer, count in charts.worst_mistakes(new)[:ROWS_SHOWN].tolist():
            mistakes.append((f"{names[truth]} → {names[answer]}", f"{count:,}"))
    return _Classifier(
        number, after.name, len(names), is_abridged, header, rows, matrices, len(shown), mistakes
    )


def _scores(run: RunRecord) -> Iterator[dict[str, str]]:
    for name, after in scalars(run.after.whole).items():
        before = run.before.whole[name]
        should_rise = is_share(name) and not name.endswith("alarms")
        yield {
            "title": charts.title_of(name, len(run.after.outputs)),
            "before": format_metric(name, before),
            "after": format_metric(name, after),
            "verdict": "better" if (after > before) == should_rise else "worse",
        }


def _epoch_rows(run: RunRecord) -> Iterator[Row]:
    for row, epoch in enumerate(run.epochs):
        cells = (
            format_metric(name, values[row] if row < len(values) else math.nan)
            for name, values in run.history.items()
        )
        yield str(epoch), *cells


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 3600:.1f} h" if seconds >= 7200 else f"{seconds / 60:.1f} min"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def _speed_rows(run: RunRecord) -> list[tuple[str, str]]:
    steps, plan = run.steps, run.plan
    rows = []
    if steps.timed_seconds:
        rate = steps.timed_samples / steps.timed_seconds
        rows.append(("Samples per second", f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"))
        rows.append(("A step", _duration(steps.timed_seconds / steps.timed_steps)))
    if steps.epochs:
        rows.append(("An epoch", _duration(steps.seconds / len(steps.epochs))))
    if steps.count:
        rows.append((f"The run, {_counted(steps.count, 'step')}", _duration(steps.seconds)))
    rows += [
        ("Weights in training", f"{plan.weight_count:,}"),
        ("FLOPs of a step", f"{plan.flops:,}"),
        ("Micro-batches", f"of {plan.micro_batch}, {plan.lanes} at a time"),
        ("Kernels", f"{host_target().isa.name}, {_counted(run.threads, 'thread')}"),
    ]
    return rows


def _setting_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting_text, value))
    return "none" if value is None else str(value)


def _printed(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


def page(run: RunRecord, exhibits: Sequence[Exhibit]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_printed,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        bytes=format_bytes, counted=_counted, duration=_duration, grouped="{:,}".format
    )
    outputs = enumerate(zip(run.before.outputs, run.after.outputs, strict=True))
    text = environment.get_template("page.html").render(
        run=run,
        made=time.strftime("%Y-%m-%d %H:%M %Z"),
        scores=_scores(run),
        curves=charts.curves(run),
        epoch_rows=_epoch_rows(run),
        classifiers=[_classifier(n, old, new) for n, (old, new) in outputs if new.class_names],
        exhibits=exhibits,
        speed_rows=_speed_rows(run),
        setting_rows=[(name, _setting_text(value)) for name, value in run.settings.items()],
        rows_shown=ROWS_SHOWN,
        layers_shown=LAYERS_SHOWN,
    )
    return text.lstrip() + "\n"
