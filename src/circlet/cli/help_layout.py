"""How --help is laid out: as plain text, so that it reads the same in a pipe."""

import re
from typing import Any

from typer.core import TyperCommand, TyperGroup

PLACEHOLDERS = {"int": "N", "float": "X", "path": "PATH", "str": "TEXT"}
CLICK_TYPES = {"INTEGER": "int", "FLOAT": "float"}


def _tidied(flags: str, text: str) -> tuple[str, str]:
    """Without the Python types and the doubled brackets that Typer writes."""
    text = text.replace("\\[", "[")  # some versions escape them for Rich
    if flags.startswith("-"):
        flags = re.sub(r" (INTEGER|FLOAT)( RANGE)?$", lambda m: f" <{CLICK_TYPES[m[1]]}>", flags)
        flags = flags.replace(" <bool>", "")
        flags = re.sub(r"<(\w+)( range)?>", lambda m: PLACEHOLDERS.get(m[1], m[1].upper()), flags)
    else:  # an argument, of which the usage line says the rest
        flags, text = flags.split()[0].upper(), text.removesuffix("[required]").rstrip()
    text = re.sub(r"default: \((.*?)\)(?=[;\]])", r"default: \1", text)
    text = re.sub(r"; x>=?[\d.]+(?=\])|\s*\[x>=?[\d.]+\]", "", text)
    return flags, text


def _declared_help(command: Any, name: str) -> str | None:
    """Click 8.5 discards an argument's help under the older Typer that Flower requires."""
    declared = getattr(command.callback.__annotations__.get(name), "__metadata__", ())
    return next((each.help for each in declared), None)


def _write_parameters(command: Any, context: Any, formatter: Any) -> None:
    """Options that name a `rich_help_panel` are grouped under it."""
    groups: dict[str, list[tuple[str, str]]] = {"Arguments": []}
    for parameter in command.get_params(context):
        is_argument = parameter.param_type_name == "argument"
        if is_argument and not parameter.help:
            parameter.help = _declared_help(command, parameter.name)
        if record := parameter.get_help_record(context):
            usual = "Arguments" if is_argument else "Options"
            title = getattr(parameter, "rich_help_panel", None) or usual
            groups.setdefault(title, []).append(_tidied(*record))
    for title, records in groups.items():
        if records:
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


class _Examples:
    epilog: str | None

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        formatter.write(f"\n{self.epilog}\n")  # as it is: wrapping would break the commands


class Command(_Examples, TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = (re.sub("[{}]", "", piece) for piece in super().collect_usage_pieces(ctx))
        return [piece.upper().replace("......", "...") for piece in pieces]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_parameters(self, ctx, formatter)


class Program(_Examples, TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        summaries = [(name, command.help or "") for name, command in self.commands.items()]
        with formatter.section("Commands"):
            formatter.write_dl([(name, text.split("\n\n")[0]) for name, text in summaries])
        _write_parameters(self, ctx, formatter)
