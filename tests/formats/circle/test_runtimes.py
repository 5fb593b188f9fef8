"""What `quantize` and `optimize` write runs where its source ran."""

import math

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as litert_schema
from ai_edge_litert.tools import flatbuffer_utils

import circlet
from circlet.formats.circle import schema
from circlet.formats.circle.versions import oldest_release
from support.net import Net, cnn, mlp, random_batch
from support.onert import run_onert
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import Float64Model, assert_close
from support.written import Written, assert_faithful, reals, relative_error, steps_apart


def operators(model):
    return [node.op for node in model.graph.nodes]


def assert_runs_in_micro(written, expected, share=0.03):
    assert (
        relative_error(reals(written.first_in_micro()[0], written.model.outputs[0]), expected[:1])
        < share
    )


def with_spelled_gelu(last=None):
    net = Net()
    x = net.dense(net.input(1, 8), 16)
    cubic = net.op("MUL", net.op("MUL", net.op("MUL", x, x), x), net.constant(0.044715))
    inner = net.op("MUL", net.op("ADD", x, cubic), net.constant(math.sqrt(2 / math.pi)))
    gate = net.op("ADD", net.op("TANH", inner), net.constant(1))
    y = net.dense(net.op("MUL", net.op("MUL", x, net.constant(0.5)), gate), 12)
    return net.model(net.op(last, y) if last else y)


def test_a_gelu_is_fused_only_where_micro_could_not_run_the_source(tmp_path):
    model, beyond_micro = with_spelled_gelu(), with_spelled_gelu("SIGN")
    x = random_batch(model.inputs, 60)
    assert "GELU" not in operators(circlet.optimize(model))
    assert_runs_in_micro(assert_faithful(model, x, tmp_path), Float64Model(model).run(x)[0])
    assert "GELU" in operators(circlet.optimize(beyond_micro, compare=False))
    assert "GELU" in operators(circlet.quantize(beyond_micro, x))


def test_optimize_gives_onert_no_prelu(tmp_path):
    net = Net()
    x = net.input(1, 3, 3, 4)
    below = net.op("MUL", net.op("SUB", x, net.op("ABS", x)), net.weight(4))
    model = net.model(net.op("ADD", net.op("RELU", x), net.op("MUL", below, net.constant(0.5))))
    assert operators(circlet.optimize(model, format="tflite")) == ["PRELU"]
    circlet.save(circlet.optimize(model, format="circle"), tmp_path / "a.circle")
    inputs = random_batch(model.inputs, 1)
    (actual,) = run_onert(tmp_path / "a.circle", inputs, [x.shape])
    assert_close(actual, Float64Model(model).run(inputs)[0])


def test_optimize_gives_onert_no_mean_over_axes_that_it_refuses(tmp_path):
    net = Net()
    x = net.op("TRANSPOSE", net.input(1, 3, 4, 5), net.ints([0, 2, 3, 1]))
    model = net.model(net.op("MEAN", x, net.ints([1, 2]), keep_dims=False))
    assert operators(circlet.optimize(model, format="tflite")) == ["MEAN"]
    circlet.save(circlet.optimize(model, format="circle"), tmp_path / "a.circle")
    inputs = random_batch(model.inputs, 1)
    (actual,) = run_onert(tmp_path / "a.circle", inputs, [(1, 3)])
    assert_close(actual, inputs[0].mean((2, 3)))


def test_no_rewrite_makes_an_operator_read_an_output_in_onert(tmp_path, monkeypatch):
    onert = pytest.importorskip("onert")
    net = Net()
    features = net.dense(net.input(1, 16), 16)
    scores = net.dense(net.dense(net.dense(features, 16), 16), 16)
    model = net.model(net.op("ADD", features, net.constant(0)), scores)
    inputs = random_batch(model.inputs, 20)
    expected = Float64Model(model).run([inputs[0][:1]])
    monkeypatch.chdir(tmp_path)  # the wheel garbles long paths
    optimized = circlet.optimize(model, format="circle")
    quantized = circlet.quantize(model, inputs, format="circle", float_io=True)
    for result, share in ((optimized, 1e-5), (quantized, 0.03)):
        circlet.save(result, "a.circle")
        outputs = onert.infer.session("a.circle").infer([inputs[0][:1]])
        for actual, wanted in zip(outputs, expected, strict=True):
            assert relative_error(actual, wanted) < share


ONNX_ACTIVATIONS = [
    *("Gelu(h)", 'Gelu<approximate="tanh">(h)', "HardSigmoid(h)", "HardSwish(h)"),
    *("Clip(h, zero, one)", "Clip(h, minus_one, one)", "PRelu(h, slopes)"),
]


@pytest.mark.parametrize("node", ONNX_ACTIVATIONS)
def test_onnx_activations_run_in_micro_and_onert(node, tmp_path):
    text = f"""(float[N,8] x) => (float[N,24] y) {{
        m = MatMul(x, w)  h = Concat<axis=1>(m, x)  y = {node} }}"""
    bounds = {"zero": np.float32(0), "one": np.float32(1), "minus_one": np.float32(-1)}
    path = write(tmp_path, build(text, opset=20, w=(8, 16), slopes=(24,), **bounds))
    x = normal(60, 8)
    model, (expected,) = circlet.load(path), run_onnxruntime(path, x)
    assert_runs_in_micro(Written(model, [x], tmp_path), expected)
    written = Written(model, [x], tmp_path, "circle", float_io=True)
    assert relative_error(written.first_in_onert()[0], expected[:1]) < 0.03


def test_an_onnx_arg_max_runs_in_micro(tmp_path):
    text = "(float[N,8] x) => (int64[N,1] y) { m = MatMul(x, w)  y = ArgMax<axis=1>(m) }"
    path, x = write(tmp_path, build(text, w=(8, 5))), normal(20, 8)
    written = Written(circlet.load(path), [x], tmp_path)
    np.testing.assert_array_equal(written.first_in_micro()[0], run_onnxruntime(path, x[:1])[0])


def test_space_to_batch_gets_a_pad_of_its_own(tmp_path):
    net = Net()
    margins = net.ints([[1, 0], [2, 1]])
    model = net.model(net.op("SPACE_TO_BATCH_ND", net.input(1, 3, 5, 2), net.ints([2, 2]), margins))
    x = [random_batch(model.inputs, 1)[0] + 1]
    written = assert_faithful(model, x, tmp_path)
    assert written.ops == ["PAD", "SPACE_TO_BATCH_ND"]
    assert not written.model.graph.nodes[1].inputs[2].data.any()
    assert steps_apart(written.first_in_micro(), written.litert()) == 0


@pytest.mark.parametrize(
    "node", ["ConvTranspose(x, w)", "ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w, b)"]
)
def test_a_transposed_convolution_from_onnx(node, tmp_path):
    text = f"(float[1,3,5,5] x) => (float[1,4,?,?] y) {{ y = {node} }}"
    path, x = write(tmp_path, build(text, w=(3, 4, 4, 4), b=(4,))), normal(8, 3, 5, 5)
    written, (expected,) = Written(circlet.load(path), [x], tmp_path), run_onnxruntime(path, x[:1])
    assert relative_error(written.real_outputs()[0][:1], expected) < 0.03
    assert_runs_in_micro(written, expected)


@pytest.mark.parametrize("bias", [(), (None,)], ids=["no-place", "empty-place"])
def test_a_transposed_convolution_without_a_bias_through_circle(bias, tmp_path):
    net = Net()
    operands = net.ints([1, 6, 6, 4]), net.weight(4, 3, 3, 2), net.input(1, 3, 3, 2), *bias
    model = net.model(net.op("TRANSPOSE_CONV", *operands, stride_h=2, stride_w=2))
    x = random_batch(model.inputs, 8)
    (expected,) = Float64Model(model).run(x)
    assert_runs_in_micro(assert_faithful(model, x, tmp_path), expected)
    written = Written(model, x, tmp_path, "circle")
    written.path = tmp_path / "converted.tflite"
    circlet.save(written.model, written.path)
    assert_runs_in_micro(written, expected)


def with_rescaling_and_float_operators():
    net = Net()
    x = net.input(1, 2, 6)
    small = net.dense(net.op("TRANSPOSE", x, net.ints([0, 2, 1])), 4, keep_num_dims=True)
    joined = net.op("CONCATENATION", net.op("LOGISTIC", small), small, axis=2)
    return net.model(net.op("BATCH_MATMUL", net.op("LEAKY_RELU", x, alpha=0.1), joined))


@pytest.mark.parametrize("make", [cnn, mlp, with_rescaling_and_float_operators])
def test_a_circle_file_runs_in_onert_and_converts_for_micro(make, tmp_path):
    model = make()
    x = random_batch(model.inputs, 40)
    (expected,) = Float64Model(model).run(x)
    written = Written(model, x, tmp_path, "circle", float_io=True)
    (actual,) = written.first_in_onert()
    assert relative_error(actual, expected[:1]) < 0.03
    assert_close(circlet.Session(written.model).run(x[0][:1])[0], actual, 0.01)
    written.path = tmp_path / "converted.tflite"
    circlet.save(written.model, written.path)
    assert_runs_in_micro(written, expected)


def test_a_fine_tuned_circle_file_runs_in_onert(tmp_path):
    model = cnn()
    (x,) = random_batch(model.inputs, 32)
    written, labels = Written(model, [x], tmp_path, "circle", float_io=True), np.arange(32) % 4
    trainer = circlet.Trainer(written.model, optimizer=circlet.Adam(0.01), threads=1)
    trainer.fit(x, labels, epochs=30)
    circlet.save(trainer.model, written.path)
    (scores,) = written.first_in_onert()
    assert scores[0, labels[0]] > 0.7
    assert_close(circlet.Session(circlet.load(written.path)).run(x[:1])[0], scores, 0.01)


def with_metadata(model, path, name, payload):
    circlet.save(model, path)
    root = flatbuffer_utils.read_model(str(path))
    root.buffers.append(litert_schema.BufferT(data=np.frombuffer(payload, np.uint8)))
    root.metadata = [litert_schema.MetadataT(name=name, buffer=len(root.buffers) - 1)]
    flatbuffer_utils.write_model(root, str(path))
    return circlet.load(path)


def stated_release(model):
    document = model.source.document
    (entry,) = [e for e in document.root.metadata if e.name == b"min_runtime_version"]
    return document.buffers[entry.buffer].tobytes()


def test_a_file_with_model_metadata_keeps_float_ends(tmp_path):
    model = with_metadata(cnn(), tmp_path / "float.tflite", "TFLITE_METADATA", b"\0\0\0\0M001")
    written = assert_faithful(model, random_batch(model.inputs, 20), tmp_path)
    assert {t.dtype.name for t in (*written.model.inputs, *written.model.outputs)} == {"float32"}
    assert written.model.graph.nodes[1].output.dtype == np.int8


def test_the_stated_runtime_version_follows_the_operators(tmp_path):
    net = Net()
    x = net.input(1, 6)
    source = net.model(net.op("SQUARED_DIFFERENCE", net.dense(x, 6), x))
    stated = b"1.13.1".ljust(16, b"\0")
    model = with_metadata(source, tmp_path / "float.tflite", "min_runtime_version", stated)
    written = Written(model, random_batch(model.inputs, 8), tmp_path)
    assert stated_release(written.model) == b"2.5.0".ljust(16, b"\0")

    net = Net()
    source = net.model(net.op("MAXIMUM", net.dense(net.input(1, 6), 3), net.constant(0)))
    model = with_metadata(source, tmp_path / "relu.tflite", "min_runtime_version", b"1.14.0")
    circlet.save(circlet.optimize(model), tmp_path / "fused.tflite")
    assert stated_release(circlet.load(tmp_path / "fused.tflite")).rstrip(b"\0") == b"1.5.0"


def test_an_unlisted_operator_keeps_the_stated_version():
    assert oldest_release([("ADD", 2), ("ADD", 99)], b"2.30.0\0").rstrip(b"\0") == b"2.30.0"


def test_the_releases_agree_with_the_converters(corpus):
    compared = 0
    for path in sorted([*corpus.glob("models/*.tflite"), *corpus.glob("wild/**/*.tflite")]):
        root = (model := circlet.load(path)).source.document.root
        if not any(entry.name == b"min_runtime_version" for entry in root.metadata or ()):
            continue
        codes, stated = root.operatorCodes, stated_release(model).rstrip(b"\0")
        used = [(schema.OPERATOR_NAMES[schema.operator_code(c)], c.version) for c in codes]
        found = oldest_release(used, b"").rstrip(b"\0")
        # Some old files understate it, as if the versions had been compared as text.
        assert found == stated or (found, stated) == (b"1.14.0", b"1.5.0"), path
        compared += found == stated
    assert compared > 10
