"""Models in QDQ form: running, training and saving, with onnxruntime as the oracle."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

import circlet
from circlet.ir.storage import real_values
from circlet.passes.driver import primitives_for
from circlet.passes.variables import Variables
from support.onnx_models import build, initializers, normal, run_onnxruntime, write
from support.oracles import run_litert
from support.qdq_models import (
    SCHEMES,
    branching_cnn,
    mlp,
    output_step,
    quantized,
    samples,
    steps_from_onnxruntime,
)

X, LABELS = samples()
ONE_STEP = 1.001
CNN_STEPS = 8
"""One for each operator that rounds, on the longest path."""
FAST_SCHEMES = ("per_channel", "uint8", "float_weights")
ALL_SCHEMES = [
    pytest.param(name, marks=() if name in FAST_SCHEMES else pytest.mark.slow) for name in SCHEMES
]


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("cnn"), branching_cnn(), X[:16], per_channel=True)


def run(model, x=X):
    return circlet.Session(model, threads=1).run(x)[0]


def trained(model, epochs=10, **settings):
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.03), threads=1, **settings)
    trainer.fit(X, LABELS, epochs=epochs)
    return trainer


def saved(model, folder):
    circlet.save(model, folder / "saved.onnx")
    onnx.checker.check_model(folder / "saved.onnx", full_check=True)
    return folder / "saved.onnx"


def accuracy_in_onnxruntime(path):
    return np.mean(run_onnxruntime(path, X)[0].argmax(1) == LABELS)


def scales_around(path, op_type):
    """For each such layer, the scales of its inputs."""
    proto = onnx.load(path)
    stored, producers = initializers(proto), {n.output[0]: n for n in proto.graph.node}
    layers = [node for node in proto.graph.node if node.op_type == op_type]
    return [[stored[producers[name].input[1]] for name in node.input] for node in layers]


SINGLE = {
    "Conv<pads=[0,1,2,0], strides=[2,1]>(x, w, b)": ("CONV_2D", {"w": (5, 3, 3, 2), "b": (5,)}),
    "Conv<group=3>(x, w)": ("DEPTHWISE_CONV_2D", {"w": (6, 1, 3, 3)}),
    "MatMul(x, w)": ("FULLY_CONNECTED", {"w": (8, 5)}),
    "Add(x, w)": ("ADD", {"w": (3, 1, 1)}),
    "Mul(x, x)": ("MUL", {}),
    "AveragePool<kernel_shape=[2,2]>(x)": ("AVERAGE_POOL_2D", {}),
    "GlobalAveragePool(x)": ("MEAN", {}),
    "Sigmoid(x)": ("LOGISTIC", {}),
}


@pytest.mark.parametrize("node", SINGLE)
def test_an_operator_becomes_its_quantized_form(node, tmp_path):
    op, weights = SINGLE[node]
    proto = build(f"(float[N,3,8,8] x) => (float[N,?,?,?] y) {{ y = {node} }}", **weights)
    also_alone = {"ForceQuantizeNoInputCheck": True}
    path = quantized(tmp_path, proto, X[:8], per_channel=True, extra_options=also_alone)
    model = circlet.load(path)
    assert [n.output.dtype for n in model.graph.nodes if n.op == op] == [np.int8]
    assert steps_from_onnxruntime(path, X, run(model)) <= ONE_STEP


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
@pytest.mark.parametrize("network", [branching_cnn, mlp])
def test_runs_converts_trains_and_saves(network, scheme, tmp_path):
    path = quantized(tmp_path, network(), X[:16], **SCHEMES[scheme])
    model = circlet.load(path)
    assert steps_from_onnxruntime(path, X, run(model)) <= CNN_STEPS
    assert onnx.load(saved(circlet.Trainer(model).model, tmp_path)) == onnx.load(path)
    assert accuracy_in_onnxruntime(path) < 0.6

    trainer = trained(model)
    result = saved(trainer.model, tmp_path)
    assert accuracy_in_onnxruntime(result) > 0.95
    reported = trainer.evaluate(X, LABELS)["accuracy"]
    assert accuracy_in_onnxruntime(result) == pytest.approx(reported, abs=0.01)
    assert steps_from_onnxruntime(result, X, run(trainer.model)) <= CNN_STEPS
    kinds = [[node.op_type for node in onnx.load(each).graph.node] for each in (path, result)]
    assert kinds[0] == kinds[1]

    circlet.save(trainer.model, tmp_path / "model.tflite")
    (in_litert,) = run_litert(tmp_path / "model.tflite", [X[:1]])
    assert steps_from_onnxruntime(result, X[:1], in_litert) <= CNN_STEPS


def test_all_is_int8_and_only_the_input_is_transposed(cnn, tmp_path):
    model = circlet.load(cnn)
    graph = primitives_for(model, ((1, 3, 8, 8),), Variables())
    varying = graph.downstream_of(graph.inputs)
    ops = [node.op for node in graph.nodes if node.output in varying]
    assert [ops.count(op) for op in ("transpose", "quantize", "dequantize")] == [1, 1, 1]
    assert ops[0] == "quantize"  # which lets training do it on the way into the arena
    circlet.save(circlet.optimize(model), tmp_path / "model.tflite")
    converted = circlet.load(tmp_path / "model.tflite")
    assert {t.dtype.name for t in converted.parameters.values()} == {"int8", "int32"}
    (in_litert,) = run_litert(tmp_path / "model.tflite", [X[:1]])
    assert steps_from_onnxruntime(cnn, X[:1], in_litert) <= CNN_STEPS


def test_parameters_are_the_initializers(cnn):
    stored, parameters = initializers(onnx.load(cnn)), circlet.load(cnn).parameters
    assert len(parameters) == 7
    for name, tensor in parameters.items():
        np.testing.assert_array_equal(tensor.data, stored[name], strict=True)


def test_training_widens_only_the_outputs_range(cnn, tmp_path):
    result = saved(trained(circlet.load(cnn)).model, tmp_path)
    old, new = initializers(onnx.load(cnn)), initializers(onnx.load(result))
    assert (new["x_scale"], new["x_zero_point"]) == (old["x_scale"], old["x_zero_point"])
    assert new["b_scale"] == old["b_scale"] and new["y_scale"] > old["y_scale"]
    assert new["b_zero_point"] == new["e_zero_point"] == -128
    for x, weights, *bias in scales_around(result, "Conv") + scales_around(result, "Gemm"):
        np.testing.assert_allclose(bias[0] if bias else x * weights, x * weights, rtol=1e-6)


def test_a_layer_with_a_float_output_keeps_a_valid_bias_scale(tmp_path):
    path = quantized(tmp_path, mlp(), X[:16], **SCHEMES["float_output"])
    model = circlet.load(path)
    head = model.parameters["head_quantized"]
    result = saved(model.with_weights({head: 2 * real_values(head)}), tmp_path)
    [(x, weights, bias)], [(_, old_weights, _)] = (scales_around(p, "Gemm") for p in (result, path))
    assert weights != old_weights
    np.testing.assert_allclose(bias, x * weights, rtol=1e-6)


@pytest.mark.parametrize("trainable", ["last:1", "lora:2"])
def test_partial_training_changes_only_its_part(cnn, trainable, tmp_path):
    trainer = trained(circlet.load(cnn), epochs=30, trainable=trainable)
    result = saved(trainer.model, tmp_path)
    old, new = initializers(onnx.load(cnn)), initializers(onnx.load(result))
    changed = {name for name in old if not np.array_equal(old[name], new[name])}
    assert "head_quantized" in changed
    assert all(name.startswith(("head", "y_")) for name in changed)
    assert accuracy_in_onnxruntime(result) > accuracy_in_onnxruntime(cnn) + 0.3


@pytest.mark.slow
def test_a_budget_and_a_checkpoint(cnn, tmp_path):
    model = circlet.load(cnn)
    first = trained(model, epochs=1, memory="48KiB")
    assert first.plan.arena_bytes <= 48 * 1024
    first.save_checkpoint(tmp_path / "checkpoint")
    second = circlet.Trainer(model, optimizer=circlet.Adam(0.03), threads=1)
    second.load_checkpoint(tmp_path / "checkpoint")
    assert onnx.load(saved(first.model, tmp_path)) == onnx.load(saved(second.model, tmp_path))
    assert onnx.load(tmp_path / "saved.onnx") != onnx.load(cnn)


@pytest.mark.parametrize("scheme", FAST_SCHEMES)
def test_a_wider_head_keeps_the_old_scores(scheme, tmp_path):
    path = quantized(tmp_path, branching_cnn(), X[:16], **SCHEMES[scheme])
    wider = circlet.replace_head(circlet.load(path), 6, keep=True)
    (scores,) = run_onnxruntime(saved(wider, tmp_path), X)
    assert scores.shape == (len(X), 6)
    assert steps_from_onnxruntime(path, X, scores[:, :4]) <= ONE_STEP
    assert {tensor.dtype.kind for tensor in wider.parameters.values()} <= {"i", "u"}
    assert accuracy_in_onnxruntime(saved(trained(wider).model, tmp_path)) > 0.95


def test_other_image_sizes_use_the_trained_scales(tmp_path):
    proto = branching_cnn()
    for dim, name in zip(proto.graph.input[0].type.tensor_type.shape.dim[2:], "HW", strict=True):
        dim.dim_param = name
    trainer = trained(circlet.load(quantized(tmp_path, proto, X[:16])))
    larger = X.repeat(2, 2)[..., :7]
    trainer.step(larger, LABELS)
    result = saved(trainer.model, tmp_path)
    assert steps_from_onnxruntime(result, larger, run(trainer.model, larger)) <= CNN_STEPS


@pytest.mark.parametrize("scheme", ["per_channel", "float_weights"])
def test_trained_weights_go_offline_and_back(scheme, tmp_path):
    path = quantized(tmp_path, branching_cnn(), X[:16], **SCHEMES[scheme])
    model = trained(circlet.load(path), epochs=2).model
    circlet.save(circlet.strip(model, tmp_path / "w.safetensors"), tmp_path / "skeleton.onnx")
    bound = circlet.load(tmp_path / "skeleton.onnx", tmp_path / "w.safetensors")
    np.testing.assert_array_equal(run(bound), run(model))


def test_a_shared_scale_is_split_when_its_users_differ(tmp_path):
    proto = build(
        """(float[N,3,8,8] x) => (float[N,4] y) {
            q = QuantizeLinear(x, s, z)  f = Flatten(q)  d = DequantizeLinear(f, s, z)
            t = Transpose(w)  wq = QuantizeLinear(t, s)  wd = DequantizeLinear(wq, s)
            m = MatMul(d, wd)  mq = QuantizeLinear(m, s, z)  y = DequantizeLinear(mq, s, z)
        }""",
        s=np.float32(0.02),
        z=np.int8(0),
        w=np.abs(normal(4, 192)) / 20,
    )
    trainer = circlet.Trainer(circlet.load(write(tmp_path, proto)), optimizer=circlet.Adam(0.03))
    trainer.set_weights({"w": 100 * trainer.get_weights()["w"]})
    trainer.fit(X, LABELS, 3)
    result = onnx.load(saved(trainer.model, tmp_path))
    scales = [n.input[1] for n in result.graph.node if n.op_type == "QuantizeLinear"]
    assert scales[0] == "s" and len(set(scales)) == 3
    assert initializers(result)["s"] == np.float32(0.02)
    assert steps_from_onnxruntime(tmp_path / "saved.onnx", X, run(trainer.model)) <= ONE_STEP


def test_gradients_pass_a_float_softmax(tmp_path):
    path = quantized(tmp_path, mlp(), X[:16])
    trainer = circlet.Trainer(circlet.load(path), loss="mse")
    losses = [trainer.step(X, np.eye(4, dtype=np.float32)[LABELS]) for _ in range(10)]
    assert losses[-1] < 0.8 * losses[0]
    assert output_step(saved(trainer.model, tmp_path)) == output_step(path)


def test_ties_round_to_even_and_integer_ends_keep_their_type(tmp_path):
    scales = {"s": np.float32(0.5), "z": np.uint8(101)}
    x = np.arange(-240, 400, dtype=np.float32)[None] / 4
    proto = build("(float[1,640] x) => (uint8[1,640] y) { y = QuantizeLinear(x, s, z) }", **scales)
    steps = run(circlet.load(write(tmp_path, proto)), x)
    np.testing.assert_array_equal(steps, run_onnxruntime(proto, x)[0], strict=True)
    text = "(uint8[1,640] x) => (float[1,640] y) { y = DequantizeLinear(x, s, z) }"
    proto = build(text, **scales)
    reals = run(circlet.load(write(tmp_path, proto)), steps)
    np.testing.assert_array_equal(reals, run_onnxruntime(proto, steps)[0], strict=True)


OTHER_SCHEMES = {
    "int16 only loads and saves": {"activation_type": QuantType.QInt16},
    "int4 only loads and saves": {"weight_type": QuantType.QInt4},
}


@pytest.mark.parametrize("message", OTHER_SCHEMES)
def test_other_schemes_load_save_and_say_why_they_cannot_run(message, tmp_path):
    text = "(float[N,3,8,8] x) => (float[N,2,6,6] y) { c = Conv(x, w, b)  y = Relu(c) }"
    proto = build(text, w=(2, 3, 3, 3), b=(2,))
    path = quantized(tmp_path, proto, X[:4], **OTHER_SCHEMES[message])
    model = circlet.load(path)
    circlet.save(model, tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx") == onnx.load(path)
    with pytest.raises(circlet.CircletError, match=message):
        run(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("q = QuantizeLinear(x, zero, z)  y = DequantizeLinear(q, s, z)", "not a positive"),
        ("q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, other, z)", "not the one"),
        ("q = QuantizeLinear(x, three)  y = DequantizeLinear(q, three)", "only weights"),
        ("q = QuantizeLinear<axis=2>(x, three)  y = DequantizeLinear(q, s)", "do not fit axis"),
        ("q = QuantizeLinear(x, s, z)  y = Cast<to=1>(q)", "quantized integers"),
        ("m = ReduceMax(x)  q = QuantizeLinear(x, m)  y = DequantizeLinear(q, s)", "be stored"),
    ],
)
def test_refusals_name_their_cause(nodes, message, tmp_path):
    scales = {"s": 0.5, "other": 0.25, "zero": 0, "three": [1, 2, 3]}
    constants = {name: np.float32(value) for name, value in scales.items()}
    text = f"(float[N,3,8,8] x) => (float[N,3,8,8] y) {{ {nodes} }}"
    with pytest.raises(circlet.CircletError, match=message):
        run(circlet.load(write(tmp_path, build(text, z=np.int8(0), **constants))))


@pytest.mark.parametrize("classes", [None, 2])
def test_an_output_that_was_never_negative_learns_negative_targets(classes, tmp_path):
    text = "(float[N,4] x) => (float[N,1] y) { y = Gemm<transB=1>(x, w, b) }"
    x = normal(256, 4)
    proto = build(text, w=normal(1, 4) / 8, b=np.float32([2]))
    model = circlet.load(quantized(tmp_path, proto, x))
    model = circlet.replace_head(model, classes) if classes else model
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.02), threads=1)
    targets = x[:, : classes or 1]
    trainer.fit(x, targets, 40)
    (outputs,) = run_onnxruntime(saved(trainer.model, tmp_path), x)
    assert np.abs(outputs - targets).mean() < 0.05
