"""The entry point, and how errors reach the user."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from circlet import __version__
from circlet.cli import (
    bind,
    compat,
    config,
    convert,
    demo,
    evaluate,
    export_c,
    inspect,
    optimize,
    plan,
    quantize,
    restore,
    run,
    strip,
    train,
)
from circlet.cli.examples import PROGRAM, epilog
from circlet.cli.help_layout import Command, Program
from circlet.cli.output import showing_notes
from circlet.cli.streams import outlast_readers
from circlet.kernels import host_target
from circlet.support.errors import CircletError, spelling_settings
from circlet.support.text import note

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.command,
    "inspect": inspect.command,
    "run": run.command,
    "train": train.command,
    "eval": evaluate.command,
    "plan": plan.command,
    "export-c": export_c.command,
    "restore": restore.command,
    "config": config.command,
    "optimize": optimize.command,
    "convert": convert.command,
    "quantize": quantize.command,
    "strip": strip.command,
    "bind": bind.command,
    "compat": compat.command,
}
FLAGS_BY_KEYWORD = {"input_shapes": "input_shape"}
"""Where the two differ by more than dashes."""

app = typer.Typer(
    cls=Program,
    epilog=epilog(PROGRAM),
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for name, function in COMMANDS.items():
    settings = compat.CONTEXT_SETTINGS if name == "compat" else None
    app.command(name, cls=Command, epilog=epilog(name), context_settings=settings)(function)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"circlet {__version__} ({host_target().isa.name})")
        raise typer.Exit


def as_flag(name: str, value: object) -> str | None:
    """A keyword as its flag. One that no command has stays a keyword."""
    flag = "--" + FLAGS_BY_KEYWORD.get(name, name).replace("_", "-")
    if flag not in _flags():
        return None
    if value is False:
        return f"--no-{flag[2:]}"
    return flag if value is None or value is ... or value is True else f"{flag} {value}"


@functools.cache
def _flags() -> set[str]:
    commands = typer.main.get_group(app).commands.values()
    return {flag for command in commands for each in command.params for flag in each.opts}


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_show_version,
            is_eager=True,
            help="Show the version and the instruction set in use.",
        ),
    ] = False,
) -> None:
    """Train the model you already deployed, on the device it runs on."""
    context.with_resource(spelling_settings(as_flag))
    context.with_resource(showing_notes())


def main() -> None:
    outlast_readers()
    try:
        app(prog_name=PROGRAM)
    except CircletError as error:
        note(f"error: {error}")
        sys.exit(1)
