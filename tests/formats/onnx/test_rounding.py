"""Quantized ONNX operators give the very bytes that onnxruntime's integer kernels give."""

import numpy as np
import onnxruntime
import pytest

import circlet
from circlet.ops.reference import evaluate
from circlet.passes.expansion import expand
from support import firmware
from support.onnx_models import build, write
from support.qdq_models import SCHEMES, branching_cnn, quantized, samples

RNG = np.random.default_rng(0)
SHAPE = (1, 19, 12, 12)
WEIGHTS = {
    "filters": RNG.integers(-4, 5, (21, 19, 1, 3)),
    "depthwise": RNG.integers(-9, 10, (19, 1, 3, 3)),
    "matrix": RNG.integers(-9, 10, (12, 7)),
    "shifts": RNG.integers(-99, 99, (19, 1, 1)),
    "single": np.array(37),
}
OPERATORS = [
    *("Conv(a, filters)", "Conv<group=19, pads=[1,1,1,1]>(a, depthwise)", "MatMul(a, matrix)"),
    *("Add(a, b)", "Add(single, a)", "Add(a, shifts)", "Sub(a, b)", "Mul(a, b)", "Mul(a, single)"),
    *("AveragePool<kernel_shape=[2,2]>(a)", "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)"),
    *("AveragePool<kernel_shape=[12,12]>(a)", "GlobalAveragePool(a)", "Concat<axis=1>(a, b)"),
    *("MaxPool<kernel_shape=[2,2]>(a)", "Relu(b)", "LeakyRelu<alpha=0.5>(a)", "Sigmoid(a)"),
    *("Abs(b)", "Max(a, b)"),
]
# Of the two inputs, the weights and the result. Round ones make ties common.
SCALES = {"round": (0.1, 0.05, 0.05, 0.1), "any": (0.0731, 0.0417, 0.0563, 0.1129)}


def in_onnxruntime(path, *inputs):
    """With its default optimizations, which choose the integer kernels."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Or its sums of products saturate on some CPUs.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(str(path), options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))[0]


def between_roundings(node, scales):
    used = {name: np.uint8(steps + 128) for name, steps in WEIGHTS.items() if name in node}
    widening = " ".join(f"{name} = DequantizeLinear({name}_steps, sw, zw)" for name in used)
    shape = ",".join(map(str, SHAPE))
    return build(
        f"""(float[{shape}] x, float[{shape}] u) => (float[?,?,?,?] y) {{
            p = QuantizeLinear(x, sa, za)  a = DequantizeLinear(p, sa, za)
            q = QuantizeLinear(u, sb, zb)  b = DequantizeLinear(q, sb, zb)  {widening}
            r = {node}  s = QuantizeLinear(r, sy, za)  y = DequantizeLinear(s, sy, za)
        }}""",
        **dict(zip(("sa", "sb", "sw", "sy"), np.float32(scales), strict=True)),
        za=np.uint8(111),
        zb=np.uint8(140),
        zw=np.uint8(128),
        **{f"{name}_steps": steps for name, steps in used.items()},
    )


def half_steps(scale):
    return np.float32(RNG.integers(-200, 200, SHAPE) * scale / 2)


@pytest.mark.parametrize("scales", SCALES.values(), ids=SCALES)
@pytest.mark.parametrize("node", OPERATORS)
def test_each_operator_in_the_kernels_and_in_numpy(isa, node, scales, tmp_path):
    path = write(tmp_path, between_roundings(node, scales))
    inputs = [half_steps(scale) for scale in scales[:2]]
    model, expected = circlet.load(path), in_onnxruntime(path, *inputs)
    np.testing.assert_array_equal(circlet.Session(model, threads=1).run(*inputs)[0], expected)
    graph = expand(model.graph)
    (meant,) = evaluate(graph, dict(zip(graph.inputs, inputs, strict=True)))
    np.testing.assert_array_equal(np.float32(meant), expected)


@pytest.mark.parametrize("scheme", ["uint8", "uint8_activations"])
def test_a_whole_network(scheme, tmp_path):
    x, _ = samples(256)
    path = quantized(tmp_path, branching_cnn(), x[:16], **SCHEMES[scheme])
    (actual,) = circlet.Session(circlet.load(path), threads=1).run(x)
    np.testing.assert_array_equal(actual, in_onnxruntime(path, x))


def test_exported_c(tmp_path):
    x, _ = samples(64)
    path = quantized(tmp_path, branching_cnn(), x[:16], **SCHEMES["uint8_activations"])
    model = circlet.load(path)
    first = next(node.output for node in model.graph.nodes if node.op == "QUANTIZE")
    half_step = first.quantization.scale[0] / 2
    x = np.rint(x / half_step) * half_step
    library = firmware.Library(model, tmp_path / "c", trainable="last:1", loss="mse")
    device, scores = library.started(), np.zeros((len(x), 4), np.float32)
    for sample, row in zip(x, scores, strict=True):
        assert device.predict(sample, row) == firmware.OK
    # The head is simulated in float32, where an output may land on a neighbouring step.
    assert np.mean(np.abs(scores - in_onnxruntime(path, x)) > 1e-5) < 0.01
