"""A model's card in the exported header, as macros that cost nothing until a program uses them."""

from collections.abc import Iterable, Sequence

import numpy as np

from circlet.export.c_text import float_literal, string_literal
from circlet.export.signature import Argument
from circlet.ir import Card, InputCard, Scaling


def _list_macro(name: str, items: Iterable[str]) -> str:
    rows = "".join(f"    {item}, \\\n" for item in items)
    return f"#define {name} {{ \\\n{rows}}}"


def _names(macro: str, names: Sequence[str]) -> list[str]:
    listed = _list_macro(f"{macro}_NAMES", map(string_literal, names))
    return [f"#define {macro}_COUNT {len(names)}", listed]


def _scaling(macro: str, scaling: Scaling, what: str) -> list[str]:
    parts = np.broadcast_arrays(scaling.scale, scaling.mean, scaling.std)
    lines = [
        f"/* {what} becomes the real value (x * SCALE[i] - MEAN[i]) / STD[i],",
        " * where i is its channel or column, or 0 if the COUNT is 1. */",
        f"#define {macro}_COUNT {len(parts[0])}",
    ]
    for name, values in zip(("SCALE", "MEAN", "STD"), parts, strict=True):
        lines.append(_list_macro(f"{macro}_{name}", map(float_literal, values)))
    return lines


def _input_lines(macro: str, card: InputCard) -> list[str]:
    lines = _names(f"{macro}_COLUMN", card.columns) if card.columns else []
    if card.colour:
        lines.append(f"#define {macro}_COLOUR {string_literal(card.colour)}")
    if card.pixels:
        lines += _scaling(f"{macro}_PIXEL", card.pixels, "A pixel x of 0 to 255")
    if card.scaling:
        lines += _scaling(f"{macro}_RAW", card.scaling, "A raw number x")
    return lines


def card_macros(card: Card, inputs: Sequence[Argument], prefix: str) -> str:
    lines = _names(f"{prefix}_CLASS", card.class_names) if card.class_names else []
    for index, argument in enumerate(inputs):
        lines += _input_lines(f"{prefix}_{argument.name.upper()}", card.input(index))
    return "".join(f"\n{line}" for line in ["", *lines]) if lines else ""
