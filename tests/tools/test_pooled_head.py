"""A classifier on top of a model that gives features, checked in the stock runtimes."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save
from onnxruntime import InferenceSession

import circlet
from support.net import Net
from support.oracles import Float64Model, assert_close, run_litert
from support.quantized import quantize

RNG = np.random.default_rng(0)


def trained(model, x, path):
    """Returns the saved head's weights and bias."""
    trainer = circlet.Trainer(
        circlet.add_head(model, 3), optimizer=circlet.Adam(0.1), trainable="last:1"
    )
    assert trainer.fit(x, np.arange(6) % 3, 5)["loss"][0] == pytest.approx(np.log(3))
    circlet.save(trainer.model, path)
    return trainer.get_weights().values()


def probabilities(pooled, weights, bias):
    powers = np.exp(pooled @ weights.T + bias)
    return powers / powers.sum(1, keepdims=True)


@pytest.mark.parametrize("shape", [(1, 4), (1, 5, 4), (1, 3, 5, 4)], ids=str)
@pytest.mark.parametrize("is_int8", [False, True])
def test_tflite(tmp_path, shape, is_int8):
    net, x = Net(), RNG.uniform(-1, 1, (6, *shape[1:])).astype(np.float32)
    features = net.dense(net.input(*shape), 7, keep_num_dims=True)
    exact = net.model(features, net.op("TANH", features))
    circlet.save(quantize(exact) if is_int8 else exact, tmp_path / "old.tflite")
    head = trained(circlet.load(tmp_path / "old.tflite"), x, tmp_path / "new.tflite")
    expected = probabilities(Float64Model(exact).run([x])[0].reshape(6, -1, 7).mean(1), *head)
    if scales := circlet.load(tmp_path / "new.tflite").inputs[0].quantization:
        x = (np.rint(x / scales.scale) + scales.zero_point).astype(np.int8)
    (scores,) = run_litert(tmp_path / "new.tflite", [x])
    assert scores.dtype == (np.int8 if is_int8 else np.float32)
    assert_close((scores + 128.0) / 256 if is_int8 else scores, expected, 0.05 if is_int8 else 1e-5)


def test_padding_is_left_out_in_tflite(tmp_path):
    net = Net()
    x, mask = net.input(1, 5, 4), net.integers(1, 5, values=range(2))
    mask.name = "attention_mask"
    model = net.model(net.dense(x, 7, keep_num_dims=True))
    inputs = [RNG.normal(size=(6, 5, 4)).astype("f"), np.tile(np.int32([1, 1, 0, 0, 0]), (6, 1))]
    head = trained(model, inputs, tmp_path / "new.tflite")
    expected = probabilities(Float64Model(model).run(inputs)[0][:, :2].mean(1), *head)
    assert_close(run_litert(tmp_path / "new.tflite", inputs)[0], expected)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("is_text", [False, True])
def test_onnx(tmp_path, opset, is_text):
    declare, shape = helper.make_tensor_value_info, (5, 4) if is_text else (4, 3, 5)
    weights = RNG.normal(size=(4, 4) if is_text else (4, 4, 1, 1)).astype("f")
    symbolic = ["batch", "tokens", 4] if is_text else ["batch", *shape]
    inputs = [declare("x", TensorProto.FLOAT, symbolic)]
    data = {"x": RNG.normal(size=(6, *shape)).astype("f")}
    if is_text:
        inputs.append(declare("attention_mask", TensorProto.INT64, symbolic[:2]))
        data["attention_mask"] = np.tile([1, 1, 1, 0, 0], (6, 1))
    nodes = [
        helper.make_node("MatMul" if is_text else "Conv", ["x", "w"], ["features"]),
        helper.make_node("Tanh", ["features"], ["other"]),
    ]
    outputs = [declare(name, TensorProto.FLOAT, symbolic) for name in ("features", "other")]
    graph = helper.make_graph(nodes, "g", inputs, outputs, [numpy_helper.from_array(weights, "w")])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    save(proto, tmp_path / "old.onnx")
    head = trained(circlet.load(tmp_path / "old.onnx"), data, tmp_path / "new.onnx")
    features = InferenceSession(tmp_path / "old.onnx").run(None, data)[0]
    pooled = features[:, :3].mean(1) if is_text else features.mean((2, 3))
    (scores,) = InferenceSession(tmp_path / "new.onnx").run(None, data)
    assert_close(scores, probabilities(pooled, *head))
