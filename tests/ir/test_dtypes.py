"""The records of storage types, against the formats' own packages."""

import numpy as np
import onnx
import pytest
from circle_schema import circle

from circlet.ir import INT8, Quantization, Tensor, run_time_bytes
from circlet.ir.dtypes import DTYPES, dtype_named

SCALE = Quantization(np.ones(1, np.float32), np.zeros(1, np.int64))


@pytest.mark.parametrize("storage", DTYPES, ids=lambda storage: storage.name)
def test_the_codes_are_those_of_the_formats(storage):
    assert storage.circle == getattr(circle.TensorType.TensorType, storage.name.upper())
    if storage.onnx is not None:
        assert np.dtype(onnx.helper.tensor_dtype_to_np_dtype(storage.onnx)).name == storage.name


@pytest.mark.parametrize(
    ("name", "count", "size"),
    [("BFLOAT16", 5, 10), ("int4", 5, 3), ("GGML_Q4_0", 64, 36), ("ggml_q8_0", 32, 34)],
)
def test_packed_types_know_their_size(name, count, size):
    assert dtype_named(name).stored_bytes(count) == size


def test_only_quantized_bytes_and_halves_stay_narrow_at_run_time():
    assert run_time_bytes(Tensor("indices", (5,), INT8)) == 20
    assert run_time_bytes(Tensor("steps", (5,), INT8, quantization=SCALE)) == 8
    assert run_time_bytes(Tensor("halves", (5,), np.dtype(np.float16))) == 12
    assert run_time_bytes(Tensor("long", (5,), np.dtype(np.int64))) == 20
