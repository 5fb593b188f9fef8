"""circlet export-c"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.data_flags import DataFlags
from circlet.cli.groups import names_of, with_groups
from circlet.cli.head_flags import HeadFlags
from circlet.cli.output import show_json
from circlet.cli.step_flags import StepFlags
from circlet.data.labels import known_names
from circlet.export.project import exported_files
from circlet.kernels.target import EXPORT_TARGETS
from circlet.support.text import format_bytes, show
from circlet.tools.inputs import check_output


@with_groups
def command(
    model_path: options.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    reading: DataFlags,
    head: HeadFlags,
    step: StepFlags,
    target: Annotated[str, typer.Option(help=f"One of {', '.join(EXPORT_TARGETS)}.")] = "host",
    name: Annotated[
        str | None,
        typer.Option(help="Names the files and functions. By default, the model's file does."),
    ] = None,
    input_shape: options.InputShapes = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="For the example program.")] = None,
    threads: Annotated[int | None, typer.Option(hidden=True)] = None,  # so train's flags all work
    data: Annotated[
        Path | None,
        typer.Option(
            "--data", metavar="DATA", help="For the example program, and --trainable auto."
        ),
    ] = None,
    weights: options.Weights = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a C project that trains the model, on a microcontroller or without Python."""
    model = head.applied(circlet.load(model_path, weights, signature=signature))
    for earlier in exported_files(output):
        check_output(earlier, model, data, weights=[weights])
    dataset = reading.load(data, model) if data else None
    if dataset:
        model = head.named(model, dataset)
    elif reading.class_names:
        model = circlet.with_class_names(model, known_names(model, names_of(reading.class_names)))
    plan = circlet.export_c(
        model,
        output,
        target=target,
        name=name,
        epochs=epochs,
        data=dataset.for_training() if dataset else None,
        validation=dataset.for_evaluation() if dataset and dataset.test else None,
        **step.arguments(model) | {"input_shapes": options.input_shapes_setting(input_shape)},
    )
    if as_json:
        show_json({"output": str(output), "target": target, **plan.as_dict()})
    else:
        arena = f"{plan.arena_bytes:,} bytes ({format_bytes(plan.arena_bytes)})"
        show(f"Training {plan.weight_bytes // 4:,} weights on {target}, in an arena of {arena}")
        show(f"Wrote {output}; see its README.md, or try `make run` there")
