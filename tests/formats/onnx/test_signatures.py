"""A node that skips ONNX's checker is one that the checker would have passed."""

import copy
import itertools

import onnx
import pytest
from onnx import AttributeProto, helper

from circlet.formats.onnx import schemas
from circlet.formats.onnx.reader import OLDEST_OPSET
from circlet.formats.onnx.signatures import is_surely_sound

VALUES = {"FLOAT": 0.5, "INT": 0, "STRING": "a", "FLOATS": [0.5], "INTS": [1], "STRINGS": ["a"]}


def with_attributes(node, *attributes):
    changed = copy.deepcopy(node)
    del changed.attribute[:]
    changed.attribute.extend(attributes)
    return changed


def variants(schema):
    """A node with all its plain attributes; then each way to get a count or an attribute wrong."""
    kinds = {name: each.type.name for name, each in schema.attributes.items()}
    given = {name: VALUES[kind] for name, kind in kinds.items() if kind in VALUES}
    node = helper.make_node(
        schema.name, ["x"] * schema.min_input, ["y"] * schema.min_output, **given
    )
    yield node
    for side, count in itertools.product(("input", "output"), range(11)):
        for blank in {None, 0, max(count - 1, 0), count // 2}:
            changed = copy.deepcopy(node)
            getattr(changed, side)[:] = ["" if i == blank else "v" for i in range(count)]
            yield changed
    yield with_attributes(node, *node.attribute, helper.make_attribute("unknown", 1))
    for own in node.attribute:
        others = [each for each in node.attribute if each.name != own.name]
        yield with_attributes(node, *others)
        yield with_attributes(node, *others, own, own)
        yield with_attributes(node, *others, AttributeProto(name=own.name, type=own.type))
        for value in VALUES.values():
            other = helper.make_attribute(own.name, value)
            yield with_attributes(node, *others, other)
            other.MergeFrom(own)
            yield with_attributes(node, *others, other)


def check_against_onnx(op_type, opset):
    schema, opsets = schemas.find_schema(op_type, opset, ""), {"": opset}
    if schema is None:
        assert not is_surely_sound(helper.make_node(op_type, ["x"], ["y"]), opsets)
        return
    for node in variants(schema):
        if is_surely_sound(node, opsets):
            schemas.check_node(node, opsets)


@pytest.mark.parametrize("op_type", ["Conv", "BatchNormalization", "Concat", "Resize", "Gelu"])
def test_common_operators_are_known_and_their_faults_are_left_to_the_checker(op_type):
    assert is_surely_sound(next(variants(onnx.defs.get_schema(op_type, 20))), {"": 20})
    check_against_onnx(op_type, 10)
    check_against_onnx(op_type, 20)


def test_other_domains_and_unknown_opsets_are_left_to_the_checker():
    node = helper.make_node("Relu", ["x"], ["y"])
    assert not is_surely_sound(node, {"": 1000})
    assert not is_surely_sound(node, {"other": 17})
    node.domain = "other"
    assert not is_surely_sound(node, {"": 17, "other": 17})


@pytest.mark.slow
def test_every_operator_on_both_sides_of_each_change():
    known = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    cases = {(s.name, max(s.since_version - back, OLDEST_OPSET)) for s in known for back in (0, 1)}
    for op_type, opset in sorted(cases):
        check_against_onnx(op_type, opset)
