"""A run's HTML page: its summary, classes, costs and settings."""

import time
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any

from circlet.kernels import host_target
from circlet.report.charts import (
    MOST_WHOLE,
    confusion_figures,
    curves_section,
    title_of,
    worst_mistakes,
)
from circlet.report.markup import (
    Markup,
    columns,
    counted,
    figure,
    join,
    key,
    remark,
    section,
    table,
    tag,
)
from circlet.report.run import Run
from circlet.support.text import format_bytes, format_metric, is_share
from circlet.training.metrics import OutputScores, scalars
from circlet.training.step.plan import Plan

ROWS_SHOWN = 10
MOST_ROWS = 2000
HEADER = ("class", "support", "precision before", "after", "recall before", "after")

LAYERS_SHOWN = 5

# The policy keeps a browser from running or fetching anything, whatever the page may hold.
HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def _class_table(before: OutputScores, after: OutputScores, indices: Iterable[int]) -> Markup:
    def row(index: int) -> Iterator[str]:
        yield after.class_names[index]
        yield f"{after.metrics['support'][index]:,}"
        for name in ("precision", "recall"):
            for scores in (before, after):
                yield format_metric(name, scores.metrics[name][index])

    return table(HEADER, (list(row(index)) for index in indices))


def _per_class(before: OutputScores, after: OutputScores) -> Markup:
    count = len(after.class_names)
    if count <= MOST_WHOLE:
        return _class_table(before, after, range(count))
    weakest = after.weakest_first()[:MOST_ROWS]
    first, rest = weakest[:ROWS_SHOWN], weakest[ROWS_SHOWN:]
    summary = f"The {'other' if count == len(weakest) else 'next'} {len(rest):,} classes"
    more = tag("details", tag("summary", summary), _class_table(before, after, rest))
    return figure("Lowest recall after training", _class_table(before, after, first), more)


def _mistakes(after: OutputScores) -> Markup | None:
    names = after.class_names
    worst = worst_mistakes(after.metrics["confusion_pairs"])[:ROWS_SHOWN].tolist()
    if len(names) <= MOST_WHOLE or not worst:
        return None
    rows = ((f"{names[truth]} → {names[answer]}", f"{count:,}") for truth, answer, count in worst)
    return figure(
        "Most frequent mistakes after training", table(("true → predicted", "count"), rows)
    )


def class_sections(run: Run) -> Markup:
    sections = []
    for index, (before, after) in enumerate(
        zip(run.before.outputs, run.after.outputs, strict=True)
    ):
        if not after.class_names:
            continue
        parts: list[Markup | None] = [_per_class(before, after)]
        if "confusion_pairs" in after.metrics:
            parts = [confusion_figures(before, after), *parts, _mistakes(after)]
        which = f" of output {index}, {after.name}" if len(run.after.outputs) > 1 else ""
        sections.append(section(f"Classes{which}", *parts))
    return join(sections)


def format_seconds(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 3600:.1f} h" if seconds >= 7200 else f"{seconds / 60:.1f} min"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def _memory(plan: Plan, budget: int | None) -> Markup:
    parts = {
        "weights": plan.weight_bytes,
        "optimizer state": plan.optimizer_bytes,
        "gradients": plan.gradient_bytes,
        "activations": plan.activation_bytes,
        "scratch": plan.scratch_bytes,
    }
    bar = []
    sizes: list[tuple[object, int]] = []
    for index, (name, size) in enumerate(parts.items()):
        bar.append(tag("i", class_=f"part{index}", style=f"flex-grow:{size}", title=name))
        sizes.append((key(f"part{index}", name), size))
    sizes += [
        (tag("b", "Arena"), plan.arena_bytes),
        ("Prepared copies of frozen weights", plan.prepared_bytes),
        ("Frozen weights, used as they lie", plan.constant_bytes),
        ("RAM that a budget counts", plan.ram_bytes),
    ]
    if budget is not None:
        sizes.append(("Budget", budget))
    rows = ((name, f"{size:,} B", format_bytes(size)) for name, size in sizes)
    return figure("Memory plan", tag("div", *bar, class_="bar"), table((), rows))


def _speed(run: Run) -> Markup:
    timeline, plan = run.timeline, run.plan
    rows = []
    if timeline.timed_seconds:
        rate = timeline.timed_samples / timeline.timed_seconds
        rows.append(("Samples per second", f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"))
        rows.append(("A step", format_seconds(timeline.timed_seconds / timeline.timed_steps)))
    if timeline.epochs:
        rows.append(("An epoch", format_seconds(timeline.seconds / len(timeline.epochs))))
    if timeline.steps:
        rows.append(
            (f"The run, {counted(timeline.steps, 'step')}", format_seconds(timeline.seconds))
        )
    rows += [
        ("Weights in training", f"{plan.weight_bytes // 4:,}"),
        ("FLOPs of a step", f"{plan.flops:,}"),
        ("Micro-batches", f"of {plan.micro_batch}, {plan.lanes} at a time"),
        ("Kernels", f"{host_target().isa.name}, {counted(run.threads, 'thread')}"),
    ]
    return figure("Speed", table((), rows))


def _one_line(name: str) -> Markup:
    """Converters join the names of all that they fuse, which can fill a paragraph."""
    return tag("div", name, title=name, class_="one-line")


def _layers(plan: Plan) -> Markup:
    rows = (
        (
            _one_line(layer.name),
            f"{layer.flops / max(plan.flops, 1):.0%}",
            format_bytes(layer.bytes),
        )
        for layer in plan.layers[:LAYERS_SHOWN]
    )
    return table(("costliest layers", "FLOPs", "held at the peak"), rows)


def costs_section(run: Run) -> Markup:
    figures = columns(_memory(run.plan, run.budget), _speed(run))
    return section("Memory and speed", figures, _layers(run.plan))


def _tile(name: str, value: str, *note: object) -> Markup:
    return tag("div", tag("span", name), tag("strong", value), tag("span", *note), class_="tile")


def _score_tile(run: Run, name: str) -> Markup:
    before, after = run.before.whole[name], run.after.whole[name]
    old, new = format_metric(name, before), format_metric(name, after)
    verdict = "better" if (after > before) == is_share(name) else "worse"
    note = ["unchanged"] if old == new else [tag("b", verdict, class_=verdict), f", was {old}"]
    return _tile(title_of(name, len(run.after.outputs)), new, *note)


def _summary(run: Run) -> Markup:
    tiles = [_score_tile(run, name) for name in scalars(run.after.whole)]
    tiles.append(_tile("Memory", format_bytes(run.plan.ram_bytes), "for a training step"))
    if run.timeline.epochs:
        epochs = counted(len(run.timeline.epochs), "epoch")
        tiles.append(_tile("Time", format_seconds(run.timeline.seconds), f"for {epochs}"))
    return tag("div", *tiles, class_="tiles")


def _header(run: Run) -> Markup:
    text = f"Scored on {counted(run.after.whole['samples'], 'sample')} of the {run.scored_on}."
    if run.best_epoch == 0:
        text += " No epoch beat the original weights."
    elif run.best_epoch is not None:
        text += f" The weights are those of the best epoch, {run.best_epoch}."
    made = f"Circlet training report · {time.strftime('%Y-%m-%d %H:%M %Z')}"
    return tag("header", remark(made), tag("h1", run.title), remark(text))


def _setting_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting_text, value))
    return "none" if value is None else str(value)


def _settings(run: Run) -> Markup:
    rows = [(name, _setting_text(value)) for name, value in run.settings.items()]
    half = (len(rows) + 1) // 2
    halves = (table((), part, "settings") for part in (rows[:half], rows[half:]))
    return section("Settings", columns(*halves))


def page(run: Run) -> str:
    style = Markup(resources.files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", HEAD, tag("title", f"{run.title} · Circlet"), tag("style", style))
    parts = (_header, _summary, curves_section, class_sections, costs_section, _settings)
    body = tag("body", tag("main", *(part(run) for part in parts)))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"
