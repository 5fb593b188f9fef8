"""circlet optimize"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json, show_table
from circlet.passes.driver import PASSES
from circlet.support.text import show
from circlet.tools.optimize import Report, save_optimized

PassNames = list[str] | None


def _show_passes(as_json: bool) -> None:
    if as_json:
        show_json({one.name: one.summary for one in PASSES})
    else:
        show_table((one.name, one.summary) for one in PASSES)


def _show_report(report: Report) -> None:
    before, after = report.before.operators, report.after.operators
    counts = [(op, before.get(op, 0), after.get(op, 0)) for op in sorted({*before, *after})]
    counts.append(("operators", sum(before.values()), sum(after.values())))
    counts.append(("bytes", report.before.bytes, report.after.bytes))
    width = max(len(f"{max(report.before.bytes, report.after.bytes):,}"), len("before"))
    rows = [(name, f"{old:>{width},}", f"{new:>{width},}") for name, old, new in counts]
    show_table([("", "before".rjust(width), "after".rjust(width)), *rows])
    show(report.comparison.describe())


def command(
    model_path: Annotated[
        Path | None, typer.Argument(metavar="MODEL", help="A .tflite, .circle or .onnx file.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The .tflite, .circle, .nnpackage or .zip."),
    ] = None,
    list_passes: Annotated[bool, typer.Option("--list", help="List the passes.")] = False,
    only: Annotated[PassNames, typer.Option(metavar="A,B", help="Run only these passes.")] = None,
    skip: Annotated[PassNames, typer.Option(metavar="A,B", help="Leave these passes out.")] = None,
    nhwc_inputs: options.NhwcInputs = False,
    nhwc_outputs: options.NhwcOutputs = False,
    no_compare: options.NoCompare = False,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model that gives the same results with less work."""
    if list_passes:
        _show_passes(as_json)
        return
    if model_path is None or output is None:
        raise typer.BadParameter("give a MODEL and -o OUT, or --list")
    report = save_optimized(
        circlet.load(model_path, signature=signature),
        output,
        only=",".join(only) if only else None,
        skip=",".join(skip) if skip else None,
        nhwc_inputs=nhwc_inputs,
        nhwc_outputs=nhwc_outputs,
        compare=not no_compare,
    )
    if as_json:
        show_json({"output": str(output), **report.as_json()})
        return
    _show_report(report)
    show(f"Wrote {output}")
