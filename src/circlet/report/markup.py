"""Building HTML and SVG. Whatever is not `Markup` is escaped, so names from files stay text."""

import html
from collections.abc import Iterable, Sequence

from circlet.support.text import printable


class Markup(str):
    """Text that is HTML already."""


def _escaped(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(printable(str(value)))


def join(parts: Iterable[object]) -> Markup:
    return Markup("".join(_escaped(part) for part in parts if part is not None))


def tag(element: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` spells class, and `text_anchor` text-anchor. What is None is left out."""
    opening = element
    for name, value in attributes.items():
        if value is not None:
            shown = f"{round(value, 2):g}" if isinstance(value, float) else value
            opening += f' {name.rstrip("_").replace("_", "-")}="{_escaped(shown)}"'
    return Markup(f"<{opening}>{join(children)}</{element}>")


def svg(width: float, height: float, label: str, shapes: Iterable[Markup]) -> Markup:
    box = f"0 0 {width:.0f} {height:.0f}"
    return tag("svg", *shapes, viewBox=box, width=round(width), role="img", aria_label=label)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "numbers") -> Markup:
    head = tag("thead", tag("tr", *(tag("th", name) for name in header))) if header else None
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, tag("tbody", *body), class_=kind), class_="scrolls")


def section(title: str, *children: object) -> Markup:
    return tag("section", tag("h2", title), *children)


def columns(*children: object) -> Markup:
    return tag("div", *children, class_="columns")


def figure(caption: str, *children: object) -> Markup:
    return tag("figure", tag("figcaption", caption), *children)


def remark(text: str) -> Markup:
    return tag("p", text, class_="remark")


def key(kind: str, name: str) -> Markup:
    """An entry of a legend."""
    return tag("span", tag("i", class_=f"key {kind}"), name)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
