"""The commands that rewrite a model file: optimize, convert, quantize, config, strip and bind."""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import flags
from circlet.cli.flags import DataFlags, with_groups
from circlet.cli.output import show_json, show_table, type_of
from circlet.support.text import first_few, format_bytes, format_metric, note, show
from circlet.tools import choices
from circlet.tools.inspect import describe_tensor
from circlet.tools.model_files import (
    base_written_with,
    save_bound,
    save_configured,
    save_converted,
    save_stripped,
)
from circlet.tools.optimize import Optimized, save_optimized
from circlet.tools.quantize.measurement import Quantized, save_quantized
from circlet.tools.quantize.quantizer import Options

PassNames = list[str] | None


def optimize(
    model: Annotated[
        Path | None, typer.Argument(metavar="MODEL", help="A .tflite, .circle or .onnx file.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The .tflite, .circle, .nnpackage or .zip."),
    ] = None,
    list_passes: Annotated[bool, typer.Option("--list", help="List the passes.")] = False,
    only: Annotated[PassNames, typer.Option(metavar="A,B", help="Run only these passes.")] = None,
    skip: Annotated[PassNames, typer.Option(metavar="A,B", help="Leave these passes out.")] = None,
    nhwc_inputs: flags.NhwcInputs = False,
    nhwc_outputs: flags.NhwcOutputs = False,
    no_compare: flags.NoCompare = False,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a model that gives the same results with less work."""
    if list_passes:
        _show_passes(as_json)
        return
    if model is None or output is None:
        raise typer.BadParameter("give a MODEL and -o OUT, or --list")
    report = save_optimized(
        circlet.load(model, signature=signature),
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
    _show_optimized(report)
    show(f"Wrote {output}")


def _show_passes(as_json: bool) -> None:
    if as_json:
        show_json(choices.PASS_SUMMARIES)
    else:
        show_table(choices.PASS_SUMMARIES.items())


def _show_optimized(report: Optimized) -> None:
    before, after = report.before.operators, report.after.operators
    counts = [(op, before.get(op, 0), after.get(op, 0)) for op in sorted({*before, *after})]
    counts.append(("operators", sum(before.values()), sum(after.values())))
    counts.append(("bytes", report.before.bytes, report.after.bytes))
    rows = [(name, f"{old:,}", f"{new:,}") for name, old, new in counts]
    show_table([("", "before", "after"), *rows], right=(1, 2))
    show(report.comparison.describe())


def convert(
    model: flags.ModelPath,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="The .tflite, .circle, .nnpackage or .zip. For LoRA's side branches alone, an "
            ".onnx_adapter or PEFT's adapter_model.safetensors.",
        ),
    ],
    input_shape: flags.InputShapes = None,
    no_optimize: Annotated[
        bool, typer.Option("--no-optimize", help="Translate the operators, and no more.")
    ] = False,
    nhwc_inputs: flags.NhwcInputs = False,
    nhwc_outputs: flags.NhwcOutputs = False,
    no_compare: flags.NoCompare = False,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a model in another format, optimized."""
    if no_optimize and (nhwc_inputs or nhwc_outputs):
        raise typer.BadParameter("the NHWC options need the optimizer; leave out --no-optimize")
    shapes = flags.input_shapes_setting(input_shape)
    loaded = circlet.with_input_shapes(circlet.load(model, signature=signature), shapes)
    report = save_converted(
        loaded,
        output,
        optimize=not no_optimize,
        nhwc_inputs=nhwc_inputs,
        nhwc_outputs=nhwc_outputs,
        compare=not no_compare,
    )
    written = report.model if report else loaded
    ends = {
        end: list(map(describe_tensor, tensors))
        for end, tensors in (("inputs", written.inputs), ("outputs", written.outputs))
    }
    base = base_written_with(output)
    if as_json:
        files = {"output": str(output)} | ({"base": str(base)} if base else {})
        show_json({**files, **ends, **(report.as_json() if report else {})})
        return
    show_table(
        (end.removesuffix("s"), type_of(tensor), tensor["name"])
        for end, tensors in ends.items()
        for tensor in tensors
    )
    if report:
        show(report.comparison.describe())
    show(f"Wrote {output}" + (f", and its base {base}" if base else ""))


@with_groups
def quantize(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A float .tflite, .circle or .onnx file.")
    ],
    data: flags.DataPath,
    output: flags.CircleOutput,
    reading: DataFlags,
    float_io: Annotated[
        bool, typer.Option("--float-io", help="Keep the inputs and outputs float32.")
    ] = Options.float_io,
    samples: Annotated[int, typer.Option(help="How many to calibrate on.")] = Options.samples,
    seed: Annotated[int, typer.Option(help="Chooses those samples.")] = Options.seed,
    ignore_label: Annotated[
        int | None, typer.Option(metavar="N", help="A label to leave out of the scores.")
    ] = None,
    no_compare: Annotated[
        bool, typer.Option("--no-compare", help="Write it even if it does far worse than MODEL.")
    ] = False,
    input_shape: flags.InputShapes = None,
    threads: flags.Threads = None,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write an int8 model, calibrated on data, and show its size and accuracy."""
    chosen = Options(float_io, samples, seed, threads, ignore_label, compare=not no_compare)
    shapes = flags.input_shapes_setting(input_shape)
    loaded = circlet.with_input_shapes(circlet.load(model, signature=signature), shapes)
    report = save_quantized(loaded, data, output, reading.parsed(), chosen)
    if as_json:
        show_json({"output": str(output), **report.as_json()})
        return
    _show_quantized(report)
    show(f"Wrote {output}")


def _cell(name: str, value: float) -> str:
    return f"{value:,}" if name == "bytes" else format_metric(name, value)


def _show_quantized(report: Quantized) -> None:
    show(f"Calibrated on {report.calibration_samples:,} samples")
    for operator in report.float_operators:
        show(operator.describe())
    rows = [
        (name, _cell(name, report.before[name]), _cell(name, value))
        for name, value in report.after.items()
        if name in report.before
    ]
    show_table([("", "before", "after"), *rows])
    for output in report.differences:
        share = "" if output.relative_rms is None else f"{output.relative_rms:.1%} (RMS), and "
        show(f"Output {output.name!r} differs by {share}at most {output.largest:.3g}")


def config(
    model: flags.ModelPath,
    settings: Annotated[
        Path | None, typer.Argument(metavar="SETTINGS", help="JSON, in circle_plus_gen's form.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The Circle+ file to write.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show a model's Circle+ training settings, or store new ones."""
    if (settings is None) != (output is None):
        raise typer.BadParameter("to store settings, give both SETTINGS.json and -o")
    loaded = circlet.load(model)
    if settings and output:
        loaded = save_configured(loaded, settings, output)
        note(f"Wrote {output}")
    stored = circlet.configuration(loaded)
    if stored or as_json:
        show_json(stored)
    else:
        show(f"{model} has no training settings.")


def strip(
    model: flags.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The skeleton to write.")],
    weights: Annotated[
        Path, typer.Option(metavar="FILE", help="The .safetensors or .wof file to write.")
    ],
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Split a model into a small skeleton and a weights file."""
    names = save_stripped(circlet.load(model, signature=signature), output, weights)
    size = weights.stat().st_size
    if as_json:
        written = {"output": str(output), "weights": str(weights), "weights_bytes": size}
        show_json({**written, "offline": names})
    else:
        show(f"Wrote {output}, and its {len(names)} weights to {weights} ({format_bytes(size)})")


def bind(
    model: flags.ModelPath,
    weights: Annotated[Path, typer.Option(metavar="FILE", help="A safetensors or .wof file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model to write.")],
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Join a skeleton and its weights."""
    missing = save_bound(circlet.load(model, signature=signature), weights, output)
    if missing:
        note(f"{output} is still a skeleton: it lacks {first_few(missing)}")
    if as_json:
        show_json({"output": str(output), "offline": missing})
    else:
        show(f"Wrote {output}")
