"""Drawing confusion matrices, or with many classes the part that holds the most mistakes."""

from collections.abc import Iterator, Sequence

import numpy as np

from circlet.ir import Array
from circlet.report.markup import Markup, columns, figure, join, remark, svg, tag
from circlet.text import printable
from circlet.training.output_scores import OutputScores

MOST_WHOLE = 26
CHOSEN = 14
WIDTH = 480
LARGEST_CELL = 64
LONGEST_LABEL = 16
LETTER_WIDTH = 6.6
AXIS_TITLE = 22


def worst_mistakes(pairs: Array) -> Array:
    """The rows (truth, answer, count) that are wrong, the most frequent first."""
    wrong = pairs[pairs[:, 0] != pairs[:, 1]]
    ordered: Array = wrong[np.argsort(-wrong[:, 2], kind="stable")]
    return ordered


def _most_confused(before: Array, after: Array) -> list[int]:
    chosen: dict[int, None] = {}
    for pairs in (worst_mistakes(after), worst_mistakes(before), after):
        for index in pairs[:, :2].flat:
            if len(chosen) == CHOSEN:
                break
            chosen[int(index)] = None
    return sorted(chosen)


def _matrix(pairs: Array, shown: Sequence[int], classes: int) -> Array:
    """The classes that are not shown share a last row and column."""
    place = np.full(classes, len(shown))
    place[list(shown)] = np.arange(len(shown))
    size = min(len(shown) + 1, classes)
    matrix = np.zeros((size, size), np.int64)
    np.add.at(matrix, (place[pairs[:, 0]], place[pairs[:, 1]]), pairs[:, 2])
    return matrix


def _shortened(name: str) -> str:
    """Cut in the middle, since long names often differ only at one end."""
    text, half = printable(name), LONGEST_LABEL // 2
    return text if len(text) <= LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def _width_of(label: str) -> float:
    return LETTER_WIDTH * sum(1 if letter.isascii() else 1.7 for letter in label)


def _brief(count: int) -> str:
    if count >= 10**6:
        return f"{count / 10**6:.1f}M"
    return f"{count / 1000:.0f}k" if count >= 10**4 else str(count)


class _Grid:
    """The layout that the two matrices share."""

    def __init__(self, names: Sequence[str], rows: int) -> None:
        self._names, self._rows = names, rows
        longest = max(_width_of(_shortened(name)) for name in names)
        self._left = AXIS_TITLE + longest + 8
        self._cell = min((WIDTH - self._left) / len(names), float(LARGEST_CELL))
        self._is_slanted = longest > self._cell - 2
        self._right, self._bottom = self._left + self._cell * len(names), self._cell * rows
        self._height = self._bottom + AXIS_TITLE + (0.75 * longest + 16 if self._is_slanted else 20)

    def draw(self, title: str, matrix: Array) -> Markup:
        shapes = list(self._labels())
        for row, counts in enumerate(matrix[: self._rows].tolist()):
            for column, count in enumerate(counts):
                shapes.append(self._square(row, column, count, sum(counts)))
        picture = svg(self._right, self._height, f"{title}: confusion matrix", shapes)
        return figure(title, picture)

    def _labels(self) -> Iterator[Markup]:
        for index, name in enumerate(self._names):
            label = (_shortened(name), tag("title", name))
            middle = (index + 0.5) * self._cell
            if index < self._rows:
                yield tag("text", *label, x=self._left - 6, y=middle + 4, text_anchor="end")
            x, y = self._left + middle, self._bottom + 14
            if self._is_slanted:
                turn = f"translate({x + 4:.1f} {y - 3:.1f}) rotate(-45)"
                yield tag("text", *label, transform=turn, text_anchor="end")
            else:
                yield tag("text", *label, x=x, y=y, text_anchor="middle")
        turn = f"translate(11 {self._bottom / 2:.1f}) rotate(-90)"
        yield tag("text", "true class", transform=turn, class_="axis")
        centre = (self._left + self._right) / 2
        yield tag("text", "predicted class", x=centre, y=self._height - 4, class_="axis")

    def _square(self, row: int, column: int, count: int, total: int) -> Markup:
        x, y, size = self._left + column * self._cell, row * self._cell, self._cell - 1
        if not count:
            return tag("rect", x=x, y=y, width=size, height=size, class_="empty")
        strength = 0.14 + 0.86 * count / total
        kind = "right" if row == column else "wrong"
        square = tag("rect", x=x, y=y, width=size, height=size, class_=kind, opacity=strength)
        text = _brief(count)
        number = tag(
            "text",
            text,
            x=x + size / 2,
            y=y + size / 2,
            font_size=min(13.0, 0.6 * size, 1.5 * size / len(text)),
            class_="count on-dark" if strength > 0.7 else "count",
        )
        tip = f"{self._names[row]} → {self._names[column]}: {count:,} ({count / total:.1%})"
        return tag("g", tag("title", tip), square, number)


def confusion_figures(before: OutputScores, after: OutputScores) -> Markup:
    pairs = {"Before": before.metrics["confusion_pairs"], "After": after.metrics["confusion_pairs"]}
    classes = len(after.class_names)
    shown, names = list(range(classes)), after.class_names
    text = "Blue is right and orange is wrong; the stronger, the larger the share of its row."
    if classes > MOST_WHOLE:
        shown = _most_confused(*pairs.values())
        names = [*(names[index] for index in shown), "(others)"]
        text = f"These are the {len(shown)} most confused of {classes:,} classes. {text}"
    grid = _Grid(names, len(shown))
    figures = (grid.draw(title, _matrix(cells, shown, classes)) for title, cells in pairs.items())
    return join([remark(text), columns(*figures)])
