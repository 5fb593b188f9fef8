"""Circlet reads and makes ONNX's messages as the `onnx` package does."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import circlet
from circlet.formats.onnx import messages, protos


@pytest.mark.parametrize("code", protos.TYPES)
def test_tensors_of_every_type_listed_and_raw(code):
    dtype = protos.TYPES[code]
    limits = {"f": np.finfo, "i": np.iinfo, "u": np.iinfo}.get(dtype.kind)
    ends = [limits(dtype).min, limits(dtype).max] if limits else [False, True]
    values = np.array([ends, [0, 1]], dtype)
    listed = helper.make_tensor("t", code, values.shape, values.ravel().tolist())
    assert protos.tensor_of("t", values) == numpy_helper.from_array(values, "t")
    for tensor in (listed, protos.tensor_of("t", values)):
        found = protos.array_of(tensor)
        assert found.dtype == dtype
        assert np.array_equal(found, values)


@pytest.mark.parametrize(
    "fields",
    [
        {"float_data": [1]},
        {"int32_data": [1, 2]},
        {"raw_data": bytes(7)},
        {"raw_data": bytes(12)},
        {"raw_data": bytes(8), "segment": {"begin": 0}},
        {"raw_data": bytes(8), "data_location": TensorProto.EXTERNAL},
    ],
)
def test_a_tensor_without_exactly_its_values_is_refused(fields):
    with pytest.raises(circlet.ModelError, match="does not fill its shape"):
        protos.array_of(TensorProto(name="t", dims=[2], data_type=TensorProto.FLOAT, **fields))


def test_new_nodes_have_the_same_bytes():
    given = {"perm": [0, 2, 1], "axis": np.int64(-1), "beta": 0.5, "domain": ""}
    ours, theirs = (each.make_node("Op", ["a", ""], ["b"], **given) for each in (messages, helper))
    assert ours.SerializeToString() == theirs.SerializeToString()
    for shape in ([], [None, 0, 3]):
        assert messages.make_tensor_type(1, shape) == helper.make_tensor_type_proto(1, shape)


@pytest.mark.parametrize("value", [1, 0.5, "a", [1, 2], [0.5], ["a"], TensorProto(name="t")])
def test_attributes_give_back_their_values(value):
    assert protos.attribute_value(helper.make_attribute("a", value)) == value
