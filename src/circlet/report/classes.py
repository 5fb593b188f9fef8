"""How each class of an output fares, before and after."""

from collections.abc import Iterable, Iterator

from circlet.report.confusion import MOST_WHOLE, confusion_figures, worst_mistakes
from circlet.report.markup import Markup, figure, join, section, table, tag
from circlet.report.run import Run
from circlet.training.metric_names import format_metric
from circlet.training.output_scores import OutputScores

ROWS_SHOWN = 10
MOST_ROWS = 2000
HEADER = ("class", "support", "precision before", "after", "recall before", "after")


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
