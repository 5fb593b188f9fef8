"""The entry point, and how errors reach the user."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import circlet
from circlet.cli.help import PROGRAM, Command, Program
from circlet.cli.output import prepare_streams, showing_notes
from circlet.compat.tools import TOOLS, run_tool
from circlet.support.errors import spelling_settings
from circlet.support.lazy import freeze_objects, importing
from circlet.support.text import note

with importing():
    from circlet.cli import model_files, planning, scoring, training
    from circlet.tools import choices


def compat(
    tool: Annotated[str, typer.Argument(help=f"One of {', '.join(TOOLS)}.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The tool's own arguments; see TOOL --help.")
    ] = None,
) -> None:
    """Run one of ONE's tools, with its own flags, output and exit codes."""
    if tool not in TOOLS:
        raise typer.BadParameter(f"there is no {tool!r}; choose from {', '.join(TOOLS)}")
    raise typer.Exit(run_tool(tool, arguments or []))


COMMANDS: dict[str, Callable[..., None]] = {
    "demo": training.demo,
    "inspect": scoring.inspect,
    "run": scoring.run,
    "train": training.train,
    "eval": scoring.evaluate,
    "plan": planning.plan,
    "export-c": planning.export_c,
    "restore": planning.restore,
    "config": model_files.config,
    "optimize": model_files.optimize,
    "convert": model_files.convert,
    "quantize": model_files.quantize,
    "strip": model_files.strip,
    "bind": model_files.bind,
    "compat": compat,
}
FLAGS_BY_KEYWORD = {"input_shapes": "input_shape"}
"""Where the two differ by more than dashes."""

app = typer.Typer(
    cls=Program,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, function in COMMANDS.items():
    # All that follows a tool's name is the tool's own, --help included.
    settings = {"allow_interspersed_args": False} if name == "compat" else None
    app.command(name, cls=Command, context_settings=settings)(function)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"circlet {circlet.__version__} ({choices.host_target().isa.name})")
        raise typer.Exit


def as_flag(name: str, value: object, command: str | None = None) -> str | None:
    """A keyword as its flag. One that no command has stays a keyword."""
    flag = "--" + FLAGS_BY_KEYWORD.get(name, name).replace("_", "-")
    if flag not in _flags():
        return None
    if name == "input_shapes" and command and flag not in _flags(command):
        flag = f"{PROGRAM} convert {flag}"  # which writes a file that this command can take
    if value is False:
        return f"--no-{flag[2:]}"
    return flag if value is None or value is ... or value is True else f"{flag} {value}"


@functools.cache
def _flags(only: str | None = None) -> set[str]:
    by_name = typer.main.get_group(app).commands
    commands = [command for name, command in by_name.items() if only in (None, name)]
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
    spelling = functools.partial(as_flag, command=context.invoked_subcommand)
    context.with_resource(spelling_settings(spelling))
    context.with_resource(showing_notes())


def main() -> None:
    freeze_objects()  # scanning the modules at exit would take a tenth of a second
    prepare_streams()
    try:
        app(prog_name=PROGRAM)
    except circlet.CircletError as error:
        note(f"error: {error}")
        sys.exit(1)
