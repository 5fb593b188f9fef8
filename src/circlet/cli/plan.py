"""circlet plan"""

from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import options
from circlet.cli.data_flags import DataFlags
from circlet.cli.groups import with_groups
from circlet.cli.head_flags import HeadFlags
from circlet.cli.output import show_json, show_table
from circlet.cli.step_flags import StepFlags
from circlet.kernels.target import EXPORT_TARGETS
from circlet.support.text import format_bytes, show
from circlet.tools.inputs import check_output
from circlet.training.step.plan import Plan

LAYERS_SHOWN = 5


@with_groups
def command(
    model_path: options.ModelPath,
    reading: DataFlags,
    head: HeadFlags,
    step: StepFlags,
    input_shape: options.InputShapes = None,
    threads: options.Threads = None,
    epochs: Annotated[int | None, typer.Option(hidden=True)] = None,  # so train's flags all work
    data: options.SampleData = None,
    target: Annotated[
        str | None, typer.Option(help=f"Plan for export-c instead: {', '.join(EXPORT_TARGETS)}.")
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the arena over time: .png, .svg, .pdf."),
    ] = None,
    dump: Annotated[
        str | None,
        typer.Option(metavar="STAGE", help="Print the step after that stage, such as fuse."),
    ] = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the memory and the work of a training step, without running one."""
    model = head.applied(circlet.load(model_path, signature=signature))
    if plot:
        check_output(plot, model, data)
    plan = circlet.plan(
        model,
        threads=threads,
        target=target,
        data=reading.load(data, model).for_training() if data else None,
        **step.arguments(model) | {"input_shapes": options.input_shapes_setting(input_shape)},
    )
    dumped = None if dump is None else plan.dump(dump)
    if plot:
        plan.plot(plot)
    if dumped is not None and not as_json:
        for line in dumped.splitlines():
            show(line)
    elif as_json:
        show_json(plan.as_dict() | ({"dump": dumped} if dumped else {}))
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
