"""ONNX's own node tests, run through files and the native runtime.

`python -m support.onnx_conformance` (from tests/) prints the counts, and `-v` each case that fails.
"""

import functools
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import circlet
from circlet.formats.onnx import importer, protos
from circlet.formats.onnx.operators import TRANSLATIONS
from circlet.formats.onnx.qdq.scales import is_qdq

CLAIMED_TYPES = set(protos.TYPES) - {TensorProto.FLOAT16, TensorProto.DOUBLE}
REDUCTIONS = [name for name in TRANSLATIONS if name.startswith("Reduce")]
# The inputs that hold shapes, axes, pads, scales or switches, and no data.
STRUCTURAL_INPUTS = {
    **dict.fromkeys(REDUCTIONS, (1,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split"), (1,)),
    **dict.fromkeys(("CumSum", "OneHot", "Upsample", "CenterCropPad", "AffineGrid"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "ConstantOfShape"), (0,)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "Dropout"), (1, 2)),
    "DFT": (1, 2),
    "STFT": (1, 3),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "NonMaxSuppression": (2,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "TopK": (1,),
}


class Outcome(NamedTuple):
    name: str
    verdict: str
    """One of passed, refused, undropped, drawn and wrong."""
    claimed: bool
    detail: str = ""


@functools.cache
def node_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def is_claimed(model):
    """Whether Circlet has all the case's operators and types, whatever their attributes."""
    graph, opsets = model.graph, importer.opsets_of(model.opset_import)
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return types <= CLAIMED_TYPES and all(
        node.op_type in TRANSLATIONS
        or is_qdq(node)
        or importer.has_body(importer.schema_of(node, opsets))
        for node in graph.node
    )


def _structural_names(case):
    """An expanded case has the same inputs as the case that it spells out."""
    original = node_cases().get(case.name.partition("_expanded")[0], case)
    return {
        node.input[index]
        for node in original.model.graph.node
        for index in STRUCTURAL_INPUTS.get(node.op_type, ())
        if index < len(node.input)
    }


def _as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _prepared(case):
    """The model with its structural inputs fixed, and the arrays for the others."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    structural, data = _structural_names(case), []
    for value, given in zip(case.model.graph.input, case.data_sets[0][0], strict=True):
        if value.name in structural:
            array = np.asarray(_as_array(given))
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        else:
            data.append(_as_array(given))
    if case.name.startswith("test_groupedmatmul_transB_empty_"):
        # Their results are empty, so onnx leaves their inputs as whatever the memory held.
        data = [np.zeros_like(array) for array in data]
    return model, data


def _expected(case):
    """Where an inverse transform is 0, its case holds float32's noise, so float64 redoes it."""
    inputs, outputs = case.data_sets[0]
    if not case.name.startswith("test_dft_inverse"):
        return map(_as_array, outputs)
    signal = np.fft.ifft(_as_array(inputs[0]) @ np.array([1, 1j]), axis=1)
    return [np.stack([signal.real, signal.imag], -1).astype(np.float32)]


def _mismatch(case, results):
    for result, expected in zip(results, _expected(case), strict=True):
        expected = np.asarray(expected)
        if "nonmaxsuppression" in case.name and (result[len(expected) :] == -1).all():
            result = result[: len(expected)]  # without the rows that fill it up
        if (result.dtype, expected.dtype) == (np.float32, np.float16):
            with np.errstate(over="ignore"):
                result = result.astype(np.float16)
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            return f"{result.dtype}{result.shape} instead of {expected.dtype}{expected.shape}"
        if expected.dtype.kind != "f":
            is_right = result == expected
        else:
            is_right = np.isclose(result, expected, case.rtol, case.atol, equal_nan=True)
        if not is_right.all():
            return f"{result[~is_right][:4]} instead of {expected[~is_right][:4]}"
    return ""


def run_case(case, folder):
    model, data = _prepared(case)
    path, claimed = Path(folder) / "case.onnx", is_claimed(case.model)
    path.write_bytes(model.SerializeToString())
    try:
        results = circlet.Session(circlet.load(path), threads=1).run(*data)
    except circlet.CircletError as error:
        return Outcome(case.name, "refused", claimed, str(error).replace(str(path), "it"))
    except Exception as error:
        return Outcome(case.name, "wrong", claimed, repr(error))
    if case.name.startswith("test_bernoulli"):
        # The case holds one draw of its own. tests/runtime/test_sampling.py checks the shares.
        (result,), (expected,) = results, _expected(case)
        is_alike = (result.shape, result.dtype) == (expected.shape, expected.dtype)
        is_draw = is_alike and np.isin(result, (0, 1)).all()
        return Outcome(case.name, "drawn" if is_draw else "wrong", claimed)
    mismatch = _mismatch(case, results)
    if mismatch and case.name.startswith("test_training_dropout"):
        is_identity = np.array_equal(results[0], data[0]) and all(map(np.all, results[1:]))
        return Outcome(case.name, "undropped" if is_identity else "wrong", claimed, mismatch)
    return Outcome(case.name, "wrong" if mismatch else "passed", claimed, mismatch)


def run_all():
    with tempfile.TemporaryDirectory() as folder:
        return [run_case(case, folder) for case in node_cases().values()]


if __name__ == "__main__":
    outcomes = run_all()
    for outcome in outcomes:
        is_notable = outcome.verdict == "wrong" or (outcome.claimed and outcome.detail)
        if is_notable and "-v" in sys.argv:
            print(outcome.verdict, outcome.name, outcome.detail)
    print("all:", dict(Counter(outcome.verdict for outcome in outcomes)))
    print("claimed:", dict(Counter(outcome.verdict for outcome in outcomes if outcome.claimed)))
