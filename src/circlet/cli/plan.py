"""circlet plan"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.output import show_json, show_table
from circlet.kernels.target import EXPORT_TARGETS
from circlet.text import format_bytes, show
from circlet.training.plan import Plan
from circlet.training.settings import resolve_settings

LAYERS_SHOWN = 5


def command(
    model_path: options.ModelPath,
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
    threads: options.Threads = None,
    seed: options.Seed = None,
    epochs: Annotated[int | None, typer.Option(hidden=True)] = None,  # so train's flags all work
    data: options.SampleData = None,
    target: Annotated[
        str | None, typer.Option(help=f"Plan for export-c instead: {', '.join(EXPORT_TARGETS)}.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the arena over time: .png, .svg, .pdf."),
    ] = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the memory and the work of a training step, without running one."""
    model = options.load_with_head(model_path, None, signature, classes)
    plan = circlet.plan(
        model,
        loss=options.loss_setting(loss),
        optimizer=resolve_settings(model, optimizer=optimizer, lr=lr, momentum=momentum).optimizer,
        batch_size=batch_size,
        trainable=trainable,
        memory=memory,
        fused_update=fused_update or None,
        input_shapes=options.input_shapes_setting(input_shape),
        threads=threads,
        seed=seed,
        target=target,
        data=circlet.load_data(data).for_training() if data else None,
    )
    if plot:
        plan.plot(plot)
    if as_json:
        show_json(plan.as_dict())
    else:
        _show(plan)
        if plot:
            show(f"Wrote {plot}")


def _show(plan: Plan) -> None:
    sizes = {
        "Arena": plan.arena_bytes,
        "  weights": plan.weight_bytes,
        "  optimizer state": plan.optimizer_bytes,
        "  gradients": plan.gradient_bytes,
        "  activations": plan.activation_bytes,
        "  scratch": plan.scratch_bytes,
        "Prepared copies of frozen weights": plan.prepared_bytes,
        "Frozen weights, used as they lie": plan.constant_bytes,
        "RAM that a budget counts": plan.ram_bytes,
        "Smallest budget that works": plan.smallest_bytes,
    }
    width = len(f"{max(sizes.values()):,}")
    show_table(
        (name, f"{size:{width},} B", format_bytes(size, up=True)) for name, size in sizes.items()
    )
    show()
    repeated = f", {plan.repeated_flops:,} of them repeated" if plan.repeated_flops else ""
    show(f"A step takes {plan.flops:,} FLOPs{repeated}")
    show(f"Micro-batches of {plan.micro_batch}, {plan.lanes} at a time")
    show()
    largest = sorted(plan.layers, key=lambda layer: -layer.bytes)[:LAYERS_SHOWN]
    costly = {*plan.layers[:LAYERS_SHOWN], *largest}
    rows = [
        (f"{layer.flops / plan.flops:.0%}", format_bytes(layer.bytes), layer.name)
        for layer in plan.layers
        if layer in costly
    ]
    show_table([("FLOPs", "Held at the peak", "Costliest layers"), *rows])
