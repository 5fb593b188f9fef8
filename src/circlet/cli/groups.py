"""Lets several commands share flags: a parameter that is a dataclass stands for its fields."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import typer

from circlet.support.text import parse_numbers


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flat += inspect.signature(parameter.annotation).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def flattened(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])
    vars(flattened)["__signature__"] = signature
    flattened.__annotations__ = {each.name: each.annotation for each in flat}
    return flattened


def flags_under(heading: str) -> Callable[..., Any]:
    """Makes flags that --help lists together."""

    def flag(text: str, *names: str, default: object = None, metavar: str | None = None) -> Any:
        shown = default is not None and str(default)
        return typer.Option(
            *names, help=text, show_default=shown, metavar=metavar, rich_help_panel=heading
        )

    return flag


def numbers_of(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else parse_numbers(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def names_of(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]
