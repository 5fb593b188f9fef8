"""circlet quantize"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.data_flags import DataFlags
from circlet.cli.groups import with_groups
from circlet.cli.output import format_metric, show_json, show_table
from circlet.support.text import show
from circlet.tools.inputs import check_output
from circlet.tools.quantize.quantizer import Options
from circlet.tools.quantize.report import Report, save_quantized


def _cell(name: str, value: float) -> str:
    return f"{value:,}" if name == "bytes" else format_metric(name, value)


def _show_report(report: Report) -> None:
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


@with_groups
def command(
    model_path: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A float .tflite, .circle or .onnx file.")
    ],
    data_path: options.DataPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .tflite, .circle, .nnpackage or .zip.")
    ],
    reading: DataFlags,
    float_io: Annotated[
        bool, typer.Option("--float-io", help="Keep the inputs and outputs float32.")
    ] = Options.float_io,
    samples: Annotated[int, typer.Option(help="How many to calibrate on.")] = Options.samples,
    seed: Annotated[int, typer.Option(help="Chooses those samples.")] = Options.seed,
    input_shape: options.InputShapes = None,
    threads: options.Threads = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Write an int8 model, calibrated on data, and show its size and accuracy."""
    chosen = Options(float_io, samples, seed, threads)
    shapes = options.input_shapes_setting(input_shape)
    model = circlet.with_input_shapes(circlet.load(model_path, signature=signature), shapes)
    check_output(output, model, data_path, is_model=True)
    data = reading.load(data_path, model, needs_labels=False)
    report = save_quantized(model, data, output, chosen, circlet.evaluate)
    if as_json:
        show_json({"output": str(output), **report.as_json()})
        return
    _show_report(report)
    show(f"Wrote {output}")
