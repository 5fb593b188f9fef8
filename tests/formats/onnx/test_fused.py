"""onnxruntime's fused operators, with onnxruntime as the oracle."""

import numpy as np
import onnxruntime
import pytest

import circlet
from support.fused_cases import (
    CASES,
    FILTERS,
    IMAGES,
    MASK,
    attention,
    conv,
)
from support.onnx_models import assert_runs_trains_and_saves, build, write

QUICK = ("bias_gelu", "skip_norm", "embeddings_and_attention", "multi_head_causal_mask")


def model_of(inputs, nodes, weights):
    types = {"f": "float", "i": "int32"}
    declared = ", ".join(
        f"{types[x.dtype.kind]}[{', '.join(map(str, ['N', *x.shape[1:]]))}] {name}"
        for name, x in inputs.items()
    )
    body = nodes.replace("ms.", "com.microsoft.")
    return build(f"({declared}) => (float[] y) {{ {body} }}", 14, **weights)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_it_runs_trains_and_saves_in_place(name, tmp_path):
    inputs, _, weights = CASES[name]
    proto = model_of(*CASES[name])
    saved = assert_runs_trains_and_saves(write(tmp_path, proto), list(inputs.values()), weights)
    assert saved.graph.node == proto.graph.node


def test_what_onnxruntimes_optimizer_writes(tmp_path):
    nodes = """c = Conv(x, w, b) r = Relu(c) f = Flatten(r) g = Gemm(f, v, bias) t = Tanh(g)
        m = MatMul(t, u) y = Mul(m, half)"""
    weights = FILTERS | {"v": (18, 4), "bias": (4,), "u": (4, 2)}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimized.onnx")
    plain = model_of(IMAGES, nodes, weights | {"half": np.float32(0.5)})
    onnxruntime.InferenceSession(plain.SerializeToString(), options)
    saved = assert_runs_trains_and_saves(path, [IMAGES["x"]], weights, oracle=plain)
    assert {"FusedConv", "FusedGemm", "FusedMatMul"} <= {n.op_type for n in saved.graph.node}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(", do_rotary = 1"), "do_rotary"),
        (attention(", later = 1"), "its attribute later"),
        (attention(mask=MASK[:, :4]), "a mask of shape"),
        (conv("Softmax"), "its activation Softmax"),
    ],
)
def test_refusals_name_the_cause(case, message, tmp_path):
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.load(write(tmp_path, model_of(*case)))
