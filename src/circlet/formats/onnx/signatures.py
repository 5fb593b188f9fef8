"""Knowing an ordinary node as sound without ONNX's checker, whose schemas take 9 MiB for good.

This never refuses a node: whatever it is not sure of goes to the checker. A released opset does not
change, so the table needs tools/generate_onnx_signatures.py only to cover newer ones.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from circlet.formats.onnx.messages import AttributeProto, NodeProto

TABLE = Path(__file__).with_suffix(".json")
PLAIN_FIELDS = {
    "FLOAT": "f",
    "INT": "i",
    "STRING": "s",
    "FLOATS": "floats",
    "INTS": "ints",
    "STRINGS": "strings",
}
"""By an attribute's type. Tensors and graphs have checks of their own."""


class Signature(NamedTuple):
    inputs: tuple[int, int]
    """The fewest and the most."""
    outputs: tuple[int, int]
    attributes: Mapping[str, str]
    """Their types, by their names."""
    required: Sequence[str]


@functools.cache
def _table() -> Any:
    return json.loads(TABLE.read_text())


def _signature(op_type: str, opset: int) -> Signature | None:
    versions = _table()["operators"].get(op_type, ()) if opset <= _table()["newest"] else ()
    found = next((fields for since, fields in reversed(versions) if since <= opset), None)
    return Signature(*found) if found else None


def _are_enough(names: Sequence[str], counts: tuple[int, int]) -> bool:
    """Only those beyond the fewest may be left out by an empty name."""
    fewest, most = counts
    return fewest <= len(names) <= most and all(names[:fewest])


def _is_plain(attribute: AttributeProto, kind: str | None) -> bool:
    """Whether it is of that type, and holds such a value and nothing else."""
    if kind not in PLAIN_FIELDS or attribute.type != getattr(AttributeProto, kind):
        return False
    filled = {field.name for field, _ in attribute.ListFields()}
    return filled == {"name", "type", PLAIN_FIELDS[kind]}


def is_surely_sound(node: NodeProto, opsets: Mapping[str, int]) -> bool:
    signature = None if node.domain else _signature(node.op_type, opsets.get("", 0))
    if signature is None or not node.output:
        return False
    names = {each.name for each in node.attribute}
    return (
        _are_enough(node.input, signature.inputs)
        and _are_enough(node.output, signature.outputs)
        and len(names) == len(node.attribute)
        and names.issuperset(signature.required)
        and all(_is_plain(each, signature.attributes.get(each.name)) for each in node.attribute)
    )
