"""The page as a whole: its head, summary and settings."""

import time
from importlib import resources
from typing import Any

from circlet.report.classes import class_sections
from circlet.report.costs import costs_section, format_seconds
from circlet.report.curves import curves_section, title_of
from circlet.report.markup import Markup, columns, counted, remark, section, table, tag
from circlet.report.run import Run
from circlet.text import format_bytes
from circlet.training.metric_names import format_metric, is_share
from circlet.training.output_scores import scalars

# The policy keeps a browser from running or fetching anything, whatever the page may hold.
HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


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
