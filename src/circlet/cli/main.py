"""The entry point, and how errors reach the user."""

import logging
import sys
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
from circlet.cli.output import Notes
from circlet.errors import CircletError
from circlet.kernels import host_target
from circlet.text import note

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command("demo")(demo.command)
app.command("inspect")(inspect.command)
app.command("run")(run.command)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("plan")(plan.command)
app.command("export-c")(export_c.command)
app.command("restore")(restore.command)
app.command("config")(config.command)
app.command("optimize")(optimize.command)
app.command("convert")(convert.command)
app.command("quantize")(quantize.command)
app.command("strip")(strip.command)
app.command("bind")(bind.command)
app.command("compat", context_settings=compat.CONTEXT_SETTINGS)(compat.command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"circlet {__version__} ({host_target().isa.name})")
        raise typer.Exit


@app.callback()
def _options(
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


def main() -> None:
    log = logging.getLogger("circlet")
    log.addHandler(Notes())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="circlet")
    except CircletError as error:
        note(f"error: {error}")
        sys.exit(1)
