"""circlet convert"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json, show_table
from circlet.formats import format_for
from circlet.support.text import show
from circlet.tools.optimize import save_optimized


def command(
    model_path: options.ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .tflite, .circle, .nnpackage or .zip.")
    ],
    input_shape: options.InputShapes = None,
    no_optimize: Annotated[
        bool, typer.Option("--no-optimize", help="Translate the operators, and no more.")
    ] = False,
    nhwc_inputs: options.NhwcInputs = False,
    nhwc_outputs: options.NhwcOutputs = False,
    no_compare: options.NoCompare = False,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model in another format, optimized."""
    if no_optimize and (nhwc_inputs or nhwc_outputs):
        raise typer.BadParameter("the NHWC options need the optimizer; leave out --no-optimize")
    shapes = options.input_shapes_setting(input_shape)
    model = circlet.with_input_shapes(circlet.load(model_path, signature=signature), shapes)
    report = None
    # ONNX can only be written as it was read.
    is_onnx_copy = format_for(model, output) == "onnx" and not (nhwc_inputs or nhwc_outputs)
    if no_optimize or is_onnx_copy:
        circlet.save(model, output)
    else:
        report = save_optimized(
            model,
            output,
            nhwc_inputs=nhwc_inputs,
            nhwc_outputs=nhwc_outputs,
            compare=not no_compare,
        )
        model = report.model

    ends = {
        end: [{"name": t.name, "shape": t.shape, "dtype": str(t.dtype)} for t in tensors]
        for end, tensors in (("inputs", model.inputs), ("outputs", model.outputs))
    }
    if as_json:
        show_json({"output": str(output), **ends, **(report.as_json() if report else {})})
        return
    show_table(
        (end, f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]", tensor.name)
        for end, tensors in (("input", model.inputs), ("output", model.outputs))
        for tensor in tensors
    )
    if report:
        show(report.comparison.describe())
    show(f"Wrote {output}")
