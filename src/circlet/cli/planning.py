"""The commands about a step that runs later or elsewhere: plan, export-c and restore."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import circlet
from circlet.cli import flags
from circlet.cli.flags import DataFlags, HeadFlags, ScalingFlags, StepFlags, names_of, with_groups
from circlet.cli.output import show_json, show_table
from circlet.support.text import format_bytes, show
from circlet.tools import choices
from circlet.tools.model_files import save_restored
from circlet.tools.planning import Plan, export_step, plan_step

LAYERS_SHOWN = 5

Flash = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most flash for an export's weights, code and checkpoints, as in 1MiB.",
    ),
]


@with_groups
def plan(
    model: flags.ModelPath,
    reading: DataFlags,
    head: HeadFlags,
    step: StepFlags,
    masters: flags.Masters = None,
    flash: Flash = None,
    input_shape: flags.InputShapes = None,
    threads: flags.Threads = None,
    epochs: Annotated[int | None, typer.Option(hidden=True)] = None,  # so train's flags all work
    data: flags.SampleData = None,
    target: Annotated[
        str | None,
        typer.Option(help=f"Plan for export-c instead: {', '.join(choices.EXPORT_TARGETS)}."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the arena over time: .png, .svg, .pdf."),
    ] = None,
    dump: Annotated[
        str | None,
        typer.Option(metavar="STAGE", help="Print the step after that stage, such as fuse."),
    ] = None,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show the memory and the work of a training step, without running one."""
    new_head = head.parsed()
    planned = plan_step(
        circlet.load(model, signature=signature),
        step.parsed() | {"masters": masters},
        head=new_head,
        data=data,
        reading=reading.parsed(),
        plot=plot,
        input_shapes=flags.input_shapes_setting(input_shape),
        threads=threads,
        target=target,
        flash=flash,
    )
    dumped = None if dump is None else planned.dump(dump)
    if plot:
        planned.plot(plot)
    if dumped is not None and not as_json:
        for line in dumped.splitlines():
            show(line)
    elif as_json:
        show_json(planned.as_dict() | ({"dump": dumped} if dumped else {}))
    else:
        _show_plan(planned)
        if plot:
            show(f"Wrote {plot}")


def _show_sizes(sizes: dict[str, int]) -> None:
    amounts = ((name, f"{size:,} B", format_bytes(size, up=True)) for name, size in sizes.items())
    show_table(amounts, right=[1])
    show()


def _show_firmware(plan: Plan) -> None:
    _show_sizes(
        {
            "The firmware's RAM": plan.total_ram_bytes,
            "  arena": plan.arena_bytes,
            **(
                {"    of which the front end": plan.front_end_bytes} if plan.front_end_bytes else {}
            ),
            "  stack, at most": plan.stack_bytes,
            "  the C library's data, at most": plan.library_bytes,
            "The firmware's flash": plan.flash_bytes,
            "  weights": plan.flash_weight_bytes,
            "  tables": plan.table_bytes,
            "  code, at most": plan.code_bytes,
            "  two checkpoint slots": 2 * plan.slot_bytes,
        }
    )


def _show_plan(plan: Plan) -> None:
    sizes = {
        "Arena": plan.arena_bytes,
        "  weights": plan.weight_bytes,
        "  optimizer state": plan.optimizer_bytes,
        "  gradients": plan.gradient_bytes,
        "  activations": plan.activation_bytes,
        "  scratch": plan.scratch_bytes,
        **({"  front end": plan.front_end_bytes} if plan.front_end_bytes else {}),
        "Prepared copies of frozen weights": plan.prepared_bytes,
        "Frozen weights, used as they lie": plan.constant_bytes,
        "RAM that a budget counts": plan.ram_bytes,
        "Smallest budget that works": plan.smallest_bytes,
    }
    _show_sizes(sizes)
    if plan.flash_bytes:
        _show_firmware(plan)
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


@with_groups
def export_c(
    model: flags.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    reading: DataFlags,
    head: HeadFlags,
    step: StepFlags,
    masters: flags.Masters = None,
    target: Annotated[
        str | None,
        typer.Option(
            help=f"One of {', '.join(choices.EXPORT_TARGETS)}. "
            "By default host, or generic for a library."
        ),
    ] = None,
    library: Annotated[
        bool,
        typer.Option(
            "--library", help="Write a library for Arduino, PlatformIO, Zephyr, ESP-IDF and CMake."
        ),
    ] = False,
    name: Annotated[
        str | None,
        typer.Option(help="Names the files and functions. By default, the model's file does."),
    ] = None,
    flash: Flash = None,
    page_bytes: Annotated[
        int, typer.Option(min=1, help="What each read and write of a checkpoint slot covers.")
    ] = 256,
    input_shape: flags.InputShapes = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="For the example program.")] = None,
    threads: Annotated[int | None, typer.Option(hidden=True)] = None,  # so train's flags all work
    data: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DATA",
            help="For the example program, the rate, and --trainable auto.",
        ),
    ] = None,
    weights: flags.Weights = None,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Write a C project that trains the model, on a microcontroller or without Python."""
    new_head = head.parsed()
    target = choices.default_target(library) if target is None else target
    planned = export_step(
        circlet.load(model, weights, signature=signature),
        output,
        step.parsed() | {"masters": masters},
        head=new_head,
        data=data,
        reading=reading.parsed(),
        weights=weights,
        target=target,
        library=library,
        flash=flash,
        name=name,
        page_bytes=page_bytes,
        input_shapes=flags.input_shapes_setting(input_shape),
        epochs=epochs,
    )
    if as_json:
        show_json({"output": str(output), "target": target, **planned.as_dict()})
    else:
        arena = f"{planned.arena_bytes:,} bytes ({format_bytes(planned.arena_bytes, up=True)})"
        show(f"Training {planned.weight_count:,} weights on {target}, in an arena of {arena}")
        show()
        _show_firmware(planned)
        advice = "" if library else ", or try `make run` there"
        show(f"Wrote {output}; see its README.md{advice}")


@with_groups
def restore(
    model: flags.ModelPath,
    slots: Annotated[
        list[Path], typer.Argument(metavar="SLOT...", help="The slots, or a dump that holds both.")
    ],
    output: flags.ModelOutput,
    head: HeadFlags,
    scaling: ScalingFlags,
    trainable: Annotated[str | None, typer.Option(help="As the export had it.")] = None,
    class_names: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="As the export had them.")
    ] = None,
    trial: Annotated[
        bool, typer.Option("--trial", help="Take the state on trial, not the confirmed one.")
    ] = False,
    weights: flags.Weights = None,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Turn a checkpoint of exported C into a model file. Give the export's settings."""
    new_head = head.parsed()
    save_restored(
        circlet.load(model, weights, signature=signature),
        slots,
        output,
        head=new_head,
        reading=replace(scaling.parsed(), class_names=names_of(class_names)),
        trainable=trainable,
        weights=weights,
        trial=trial,
    )
    if as_json:
        show_json({"output": str(output)})
    else:
        show(f"Wrote {output}")
