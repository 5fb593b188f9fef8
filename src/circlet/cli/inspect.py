"""circlet inspect"""

import json
from typing import Any

import circlet
from circlet.cli import options
from circlet.cli.output import show_json, show_table
from circlet.ir.model import first_few
from circlet.support.text import format_bytes, show
from circlet.tools.inspect import summarize

FROZEN_SHOWN = 6
"""For each reason."""


def _type_of(tensor: dict[str, Any]) -> str:
    sizes = ("?" if size < 0 else str(size) for size in tensor["shape"])
    return f"{tensor['dtype']}[{','.join(sizes)}]"


def _show_frozen(frozen: list[dict[str, Any]]) -> None:
    by_reason: dict[str, list[dict[str, Any]]] = {}
    for tensor in frozen:
        by_reason.setdefault(tensor["reason"], []).append(tensor)
    rows = [("left frozen", "constant", "name")]
    for reason, tensors in by_reason.items():
        for index, tensor in enumerate(tensors[:FROZEN_SHOWN]):
            rows.append(("" if index else reason, _type_of(tensor), tensor["name"]))
        if more := len(tensors[FROZEN_SHOWN:]):
            rows.append(("", "", f"and {more} more, which --json lists"))
    show_table(rows)
    show("To train one of these too, name it: --trainable all,NAME")
    show()


def command(
    model_path: options.ModelPath,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, layers, what stays frozen, and whether it can train."""
    summary = summarize(circlet.load(model_path, signature=signature))
    if as_json:
        show_json(summary)
        return
    show(f"{model_path}: {summary['format']}, {summary['parameter_count']:,} parameters")
    if keys := summary["signatures"]:
        marked = (f"{key} (shown)" if key == summary["signature"] else key for key in keys)
        show(f"Signatures: {', '.join(marked)}")
    ends = [(end, tensor) for end in ("input", "output") for tensor in summary[f"{end}s"]]
    show_table((end, _type_of(tensor), tensor["name"]) for end, tensor in ends)
    if summary["class_names"]:
        show(f"Classes: {', '.join(summary['class_names'])}")
    show(f"Operators: {', '.join(f'{op} {n}' for op, n in summary['operators'].items())}")
    show()
    offline = set(summary["offline"])
    rows = [("layer", "operator", "output", "parameter", "name")]
    for number, layer in enumerate(summary["layers"], 1):
        heading = (str(number), layer["operator"], _type_of(layer["output"]))
        for tensor in layer["parameters"]:
            mark = " (offline)" if tensor["name"] in offline else ""
            rows.append((*heading, _type_of(tensor) + mark, tensor["name"]))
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
