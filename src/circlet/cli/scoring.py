"""The commands that look at a model as it is: inspect, run and eval."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import circlet
from circlet.cli import flags
from circlet.cli.flags import DataFlags, with_groups
from circlet.cli.output import show_json, show_table, type_of
from circlet.support.text import first_few, format_bytes, format_metric, show
from circlet.tools.choices import HELP
from circlet.tools.inspect import summarize
from circlet.tools.scoring import OutputScores, save_outputs, score

MOST_CLASSES_SHOWN = 40
WEAKEST_SHOWN = 20
FROZEN_SHOWN = 6
"""For each reason."""


def inspect(
    model: flags.ModelPath,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, layers, what stays frozen, and whether it can train."""
    summary = summarize(circlet.load(model, signature=signature))
    if as_json:
        show_json(summary)
        return
    show(f"{model}: {summary['format']}, {summary['parameter_count']:,} parameters")
    if keys := summary["signatures"]:
        marked = (f"{key} (shown)" if key == summary["signature"] else key for key in keys)
        show(f"Signatures: {', '.join(marked)}")
    ends = [(end, tensor) for end in ("input", "output") for tensor in summary[f"{end}s"]]
    show_table((end, type_of(tensor), tensor["name"]) for end, tensor in ends)
    if summary["class_names"]:
        show(f"Classes: {_listed(summary['class_names'])}")
    if "threshold" in summary["card"]:
        show(f"Threshold of anomaly scores: {_listed(summary['card']['threshold'])}")
    for tensor, card in zip(summary["inputs"], summary["card"]["inputs"], strict=False):
        for field, value in card.items():
            show(f"{field.replace('_', ' ').capitalize()} of {tensor['name']}: {_listed(value)}")
    show(f"Operators: {', '.join(f'{op} {n}' for op, n in summary['operators'].items())}")
    show()
    offline = set(summary["offline"])
    rows = [("layer", "operator", "output", "parameter", "name")]
    for number, layer in enumerate(summary["layers"], 1):
        heading = (str(number), layer["operator"], type_of(layer["output"]))
        for tensor in layer["parameters"]:
            mark = " (offline)" if tensor["name"] in offline else ""
            rows.append((*heading, type_of(tensor) + mark, tensor["name"]))
            heading = ("", "", "")
    show_table(rows)
    show()
    if summary["frozen"]:
        _show_frozen(summary["frozen"])
    if summary["settings"]:
        show(f"Circle+ settings: {json.dumps(summary['settings'])}")
    if offline:
        size = format_bytes(summary["offline_bytes"])
        show(f"Offline, {size} in all: {first_few(summary['offline'])}")
    condition = " once its weights are bound" if offline else ""
    show(summary["problem"] or f"Circlet can run and train this model{condition}.")


def _listed(value: Any) -> str:
    """A part of the card."""
    if isinstance(value, dict):
        return "; ".join(f"{name} {_listed(each)}" for name, each in value.items())
    if not isinstance(value, tuple):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    shown, left = ", ".join(map(_listed, value[:MOST_CLASSES_SHOWN])), value[MOST_CLASSES_SHOWN:]
    return f"{shown} and {len(left):,} more" if left else shown


def _show_frozen(frozen: list[dict[str, Any]]) -> None:
    by_reason: dict[str, list[dict[str, Any]]] = {}
    for tensor in frozen:
        by_reason.setdefault(tensor["reason"], []).append(tensor)
    rows = [("left frozen", "constant", "name")]
    for reason, tensors in by_reason.items():
        for index, tensor in enumerate(tensors[:FROZEN_SHOWN]):
            rows.append(("" if index else reason, type_of(tensor), tensor["name"]))
        if more := len(tensors[FROZEN_SHOWN:]):
            rows.append(("", "", f"and {more} more, which --json lists"))
    show_table(rows)
    show("To train one of these too, name it: --trainable all,NAME")
    show()


@with_groups
def run(
    model: flags.ModelPath,
    data: flags.DataPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .npz to write: output_0, output_1, ...")
    ],
    reading: DataFlags,
    threads: flags.Threads = None,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run a model on data: on its test part, if it has one."""
    loaded = circlet.load(model, signature=signature)
    written = save_outputs(loaded, data, output, reading.parsed(), threads)
    if as_json:
        show_json({"output": str(output), "arrays": written})
    else:
        show_table([str(cell) for cell in row.values()] for row in written)
        show(f"Wrote {output}")


@with_groups
def evaluate(
    model: flags.ModelPath,
    data: flags.DataPath,
    reading: DataFlags,
    loss: flags.Loss = None,
    ignore_label: Annotated[
        int | None, typer.Option(metavar="N", help=HELP["ignore_label"])
    ] = None,
    outputs: Annotated[str | None, typer.Option(metavar="NAME,...", help=HELP["outputs"])] = None,
    top_k: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            metavar="K",
            help="Also show how often the true class is among the K highest. Can be repeated.",
        ),
    ] = None,
    threads: flags.Threads = None,
    signature: flags.Signature = None,
    as_json: flags.AsJson = False,
) -> None:
    """Score a model on labelled data: on its test part, if it has one."""
    loaded = circlet.load(model, signature=signature)
    losses, names = flags.loss_setting(loss), flags.names_of(outputs)
    found = score(loaded, data, reading.parsed(), losses, top_k or (), threads, ignore_label, names)
    if as_json:
        show_json(found.as_json())
        return
    show_table((name, format_metric(name, value)) for name, value in found.totals.items())
    for index, output in found.classifiers.items():
        show()
        if len(found.outputs) > 1:
            show(f"Output {index}, {output.name}:")
        _show_classes(output)


def _show_classes(output: OutputScores) -> None:
    metrics, count = output.metrics, len(output.class_names)
    shown = list(range(count))
    if count > MOST_CLASSES_SHOWN:
        shown = output.weakest_first()[:WEAKEST_SHOWN]
        show(f"The {len(shown)} of {count:,} classes with the lowest recall; --json has them all.")
    rows = [
        (
            output.class_names[index],
            *(format_metric(name, metrics[name][index]) for name in output.shares),
            f"{metrics['support'][index]:,}",
        )
        for index in shown
    ]
    header = ("class", *output.shares, "support")
    show_table([header, *rows], right=range(1, len(header)))
