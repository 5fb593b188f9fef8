"""circlet export-c"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json
from circlet.kernels.target import EXPORT_TARGETS
from circlet.text import format_bytes, show
from circlet.training.settings import resolve_settings


def command(
    model_path: options.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    target: Annotated[str, typer.Option(help=f"One of {', '.join(EXPORT_TARGETS)}.")] = "host",
    name: Annotated[
        str | None,
        typer.Option(help="Names the files and functions. By default, the model's file does."),
    ] = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    optimizer: options.OptimizerName = None,
    momentum: options.Momentum = None,
    loss: options.Loss = None,
    trainable: options.Trainable = None,
    classes: options.Classes = None,
    memory: options.Memory = None,
    fused_update: options.FusedUpdate = False,
    input_shape: options.InputShapes = None,
    seed: options.Seed = None,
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
    model = options.load_with_head(model_path, weights, signature, classes)
    dataset = circlet.load_data(data) if data else None
    plan = circlet.export_c(
        model,
        output,
        target=target,
        name=name,
        loss=options.loss_setting(loss),
        optimizer=resolve_settings(model, optimizer=optimizer, lr=lr, momentum=momentum).optimizer,
        batch_size=batch_size,
        trainable=trainable,
        memory=memory,
        fused_update=fused_update or None,
        input_shapes=options.input_shapes_setting(input_shape),
        seed=seed,
        epochs=epochs,
        data=dataset.for_training() if dataset else None,
        validation=dataset.for_evaluation() if dataset and dataset.test else None,
    )
    if as_json:
        show_json({"output": str(output), "target": target, **plan.as_dict()})
    else:
        arena = f"{plan.arena_bytes:,} bytes ({format_bytes(plan.arena_bytes)})"
        show(f"Training {plan.weight_bytes // 4:,} weights on {target}, in an arena of {arena}")
        show(f"Wrote {output}; see its README.md, or try `make run` there")
