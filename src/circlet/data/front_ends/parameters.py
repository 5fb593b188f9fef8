"""The KEY=VALUE list that follows a front end's name."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from circlet.data.front_ends.base import Misfit

Parser = Callable[[str], Any]
"""Raises a ValueError that says what the value must be."""


def whole(lowest: int, highest: int) -> Parser:
    def parse(text: str) -> int:
        is_number = text.isascii() and text.isdigit() and len(text) < 20
        if not (is_number and lowest <= int(text) <= highest):
            raise ValueError(f"a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e30:
        raise ValueError("a number, 0 or more")
    return abs(value)


def one_of(*words: str) -> Parser:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(f"{', '.join(words[:-1])} or {words[-1]}")
        return text

    return parse


def parsed(text: str, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, item.partition("="))
        if key not in parsers:
            known = f"its parameters are {', '.join(parsers)}" if parsers else "it has none"
            raise Misfit(f"it has no parameter {key!r}; {known}")
        if key in given:
            raise Misfit(f"{key} is given twice")
        try:
            given[key] = parsers[key](value)
        except ValueError as error:
            raise Misfit(f"{key} must be {error}, not {value!r}") from None
    return given


def spelled(name: str, values: Mapping[str, Any]) -> str:
    items = (f"{key}={value}".removesuffix(".0") for key, value in values.items())
    return f"{name}:{','.join(items)}"
