"""Post-training quantization, against LiteRT, TFLite Micro and float64."""

import tracemalloc

import numpy as np
import pytest

import circlet
from circlet.formats.circle import schema
from circlet.ir.storage import real_values
from circlet.ops import traits_of
from support.cases import CASES
from support.circle_files import edited_file, record, unpack
from support.command import run, run_json
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import Float64Model, assert_close, litert, run_litert
from support.signatures import add_features_signature
from support.written import (
    Written,
    assert_faithful,
    grid,
    reals,
    relative_error,
    steps_apart,
    stored,
)

FLOAT_MODELS = [
    *("blazeface_f16.tflite", "hand_keypoint_f32.tflite", "har_conv1d_f32.tflite"),
    *("hello_world_f32.tflite", "kws_dscnn_hybrid.tflite", "mnist_cnn.onnx"),
    *("mnist_lstm_f32.tflite", "resnet8_f32.tflite", "speech_f32.circle"),
    *("toycar_autoencoder_f32.tflite", "transposes_f32.circle", "ultraface_slim.onnx"),
    "vww_mobilenet_f32.tflite",
]


def test_the_file_follows_the_specification(tmp_path):
    model = cnn()
    x, _ = labelled(model, 40)
    written = assert_faithful(model, [x], tmp_path)
    graph = written.model.graph
    assert written.ops == [node.op for node in model.graph.nodes]
    assert {tensor.dtype.name for tensor in graph.tensors} == {"int8", "int32"}
    assert grid(graph.inputs[0])[0] == pytest.approx(np.ptp(x) / 255)
    assert grid(graph.outputs[0]) == (1 / 256, -128)
    axes = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}
    for node, original in zip(graph.nodes, model.graph.nodes, strict=True):
        if node.op in ("MAX_POOL_2D", "RESHAPE"):
            assert grid(node.output) == grid(node.inputs[0])
        if node.op in axes:
            data, weights, bias = node.inputs
            channels = np.moveaxis(original.inputs[1].data, axes[node.op], 0).reshape(bias.size, -1)
            scales = np.abs(channels).max(None if node.op == "FULLY_CONNECTED" else 1) / 127
            assert weights.quantization.scale.size == scales.size
            assert weights.quantization.axis == axes[node.op]
            assert not weights.quantization.zero_point.any()
            np.testing.assert_allclose(weights.quantization.scale, scales, rtol=1e-6)
            np.testing.assert_allclose(bias.quantization.scale, scales * grid(data)[0], rtol=1e-6)
            error = np.abs(real_values(bias) - original.inputs[2].data)
            assert (error < 0.51 * bias.quantization.scale).all()
    codes = unpack(written.path).operatorCodes
    versions = {schema.OPERATOR_NAMES[code.builtinCode]: code.version for code in codes}
    assert [versions[op] for op in (*axes, "ADD", "SOFTMAX", "RESHAPE")] == [3, 3, 4, 2, 2, 1]
    assert steps_apart(circlet.Session(written.model).run(*written.inputs), written.litert()) <= 1
    assert steps_apart(written.first_in_micro(), [written.litert()[0][:1]]) <= 1


# Their inputs are chosen to saturate the operator, and so are far coarser than its output.
SATURATING = (
    "TANH-saturated",
    "LOGISTIC-saturated",
    "SOFTMAX-large-logits",
    "LOG_SOFTMAX-far-apart",
)


def has_int8_form(op):
    return traits_of(op).has_int8_kernel and not traits_of(op).stays_float


INT8_CASES = [case for case in CASES if has_int8_form(case.op) and str(case) not in SATURATING]


@pytest.mark.slow
@pytest.mark.parametrize("case", INT8_CASES, ids=str)
def test_litert_runs_each_operator_in_int8(case, tmp_path):
    model = case.model()
    inputs = case.batch(model, 4)
    written = Written(model, inputs, tmp_path)
    seen = list(map(reals, written.inputs, written.model.inputs))
    for actual, wanted in zip(written.real_outputs(), Float64Model(model).run(seen), strict=True):
        assert_close(actual, wanted, 0.03)
    written.litert(reference=False)


def test_float_io_keeps_the_types_and_names(tmp_path):
    model = cnn()
    written = assert_faithful(model, random_batch(model.inputs, 20), tmp_path, float_io=True)
    assert (written.ops[0], written.ops[-1]) == ("QUANTIZE", "DEQUANTIZE")
    ends = [(t.name, t.dtype) for t in (*written.model.inputs, *written.model.outputs)]
    assert ends == [(t.name, t.dtype) for t in (*model.inputs, *model.outputs)]


def test_an_operator_without_a_kernel_stays_float_and_is_named(tmp_path, caplog):
    net = Net()
    y = net.reshape(net.op("SIN", net.dense(net.input(1, 6), 8)), 1, 2, 4)
    model = net.model(net.dense(net.op("COS", y), 3, keep_num_dims=True))
    written = assert_faithful(model, random_batch(model.inputs, 30), tmp_path)
    assert written.ops[1:-1] == ["DEQUANTIZE", "SIN", "RESHAPE", "COS", "QUANTIZE"]
    assert "SIN stays float32: LiteRT has no int8 kernel" in caplog.text


def test_a_concatenation_rescales_what_cannot_share_its_scale(tmp_path):
    net = Net()
    x, large = net.input(1, 6), net.input(1, 6)
    small = net.dense(x, 4)
    joined = net.op("CONCATENATION", net.op("LOGISTIC", net.dense(x, 3)), small, large, axis=1)
    model = net.model(joined, small)
    inputs = random_batch(model.inputs, 30)
    inputs[1] *= 20
    written = assert_faithful(model, inputs, tmp_path)
    node = written.model.graph.producers[written.model.outputs[0]]
    assert set(map(grid, node.inputs)) == {grid(node.output)}
    assert written.ops.count("QUANTIZE") == 2


def test_integer_inputs_and_table_rows_that_no_sample_read(tmp_path):
    net = Net()
    table = net.constant(np.linspace(-1, 5, 40).reshape(10, 4))
    model = net.model(net.op("GATHER", table, net.integers(1, 3, values=range(2))))
    written = Written(model, random_batch(model.inputs, 8), tmp_path)
    written.inputs = [np.array([[9, 0, 5]], np.int32)]
    assert written.ops == ["GATHER"]
    assert_close(written.real_outputs()[0], table.data[written.inputs[0]], 0.51, scale=6 / 255)


@pytest.mark.parametrize("mask", [-1e4, -3e38])
def test_a_mask_keeps_its_softmax_in_float(mask, tmp_path):
    net = Net()
    scores = net.op("MUL", net.input(1, 4), net.input(1, 4))
    model = net.model(net.op("SOFTMAX", net.op("ADD", scores, net.constant([0, 0, mask, 0]))))
    assert_faithful(model, random_batch(model.inputs, 30), tmp_path)


@pytest.mark.parametrize("has_bias", [True, False])
def test_blank_and_tiny_channels_and_shared_weights(has_bias, tmp_path):
    net = Net()
    values = net.rng.normal(size=(5, 5)) * np.array([[1], [0], [1e-9], [1e-36], [1]])
    weights, bias = net.constant(values), net.constant([1, 2, -3, 0, 0]) if has_bias else None
    y = net.op("FULLY_CONNECTED", net.input(1, 5), weights, bias)
    model = net.model(net.op("FULLY_CONNECTED", y, weights, bias))
    assert_faithful(model, random_batch(model.inputs, 30), tmp_path)


def test_xnnpack_takes_layers_whose_outputs_were_all_but_zero(tmp_path):
    net = Net()
    x = net.input(1, 4)
    tiny = net.op("FULLY_CONNECTED", x, net.constant([[1, -1, 0, 0]]), net.constant([1e-7]))
    dead = net.op("FULLY_CONNECTED", x, net.weight(1, 4), net.constant([-99]), activation="RELU")
    model = net.model(net.op("ADD", net.op("ADD", tiny, dead), x))
    assert_faithful(model, [np.repeat(np.linspace(-2, 2, 9, dtype="f")[:, None], 4, 1)], tmp_path)


def test_a_model_with_a_batch_of_its_own_and_a_short_last_one():
    net = Net()
    y = net.op("TANH", net.reshape(net.dense(net.input(3, 6), 4), 2, 6))
    model = net.model(net.reshape(y, 3, 4))
    x = np.random.default_rng(0).normal(size=(7, 6)).astype(np.float32)
    x[6, 0] = 9
    assert grid(circlet.quantize(model, x).inputs[0])[0] == pytest.approx(np.ptp(x) / 255)


def test_an_axis_of_unknown_size_stays_open(tmp_path):
    net = Net()
    model = net.model(net.conv(net.input(1, 4, 4, 2, unknown_axes=(1,)), 3))
    x = np.random.default_rng(0).normal(size=(5, 9, 4, 2)).astype(np.float32)
    written = Written(model, [x], tmp_path, float_io=True)
    assert written.model.inputs[0].unknown_axes == (1,)
    actual, expected = (circlet.Session(each).run(x)[0] for each in (written.model, model))
    assert relative_error(actual, expected) < 0.03


@pytest.mark.slow
def test_the_seed_chooses_a_sample_and_little_else_is_read(tmp_path):
    model = mlp(features=4096)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float16, (40_000, 4096))
    x[::100, 0] = np.arange(400)
    tracemalloc.start()
    scales = [grid(circlet.quantize(model, x, samples=300, seed=s).inputs[0]) for s in (0, 0, 1)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scales[0] == scales[1] != scales[2]
    assert peak < x.nbytes / 20


def test_signatures_and_metadata_survive(tmp_path, caplog):
    def edit(root):
        add_features_signature(root)
        root.buffers.append(record("Buffer", data=np.frombuffer(b"cat,dog", np.uint8)))
        root.metadata = [record("Metadata", name="labels", buffer=len(root.buffers) - 1)]

    source = edited_file(mlp(), tmp_path / "two.tflite", edit)
    x, _ = labelled(mlp(), 30)
    written = Written(circlet.load(source, signature="scores"), [x], tmp_path, float_io=True)
    for key, tolerance in (("scores", 0.03), ("features", 0)):
        files = (written.path, source)
        actual, expected = (litert(path).get_signature_runner(key)(x=x[:1])["y"] for path in files)
        assert_close(actual, expected, tolerance)
    root = unpack(written.path)
    assert [bytes(root.buffers[entry.buffer].data) for entry in root.metadata] == [b"cat,dog"]
    assert "other signatures stay float32: 'features'" in caplog.text


def test_onnx_has_its_batch_norm_and_activation_folded(tmp_path):
    pytest.importorskip("onnx")
    from support.onnx_models import build, normal, run_onnxruntime, write

    text = """(float[N,3,6,6] x) => (float[N,4,4,4] y) {
        c = Conv(x, w)
        n = BatchNormalization(c, scale, shift, mean, variance)
        y = Relu(n) }"""
    statistics = {"scale": (4,), "shift": (4,), "mean": (4,), "variance": np.full(4, 2, "f")}
    path, x = write(tmp_path, build(text, w=(4, 3, 3, 3), **statistics)), normal(20, 3, 6, 6)
    written = Written(circlet.load(path), [x], tmp_path)
    assert written.ops == ["TRANSPOSE", "CONV_2D", "TRANSPOSE"]
    assert relative_error(written.real_outputs()[0], run_onnxruntime(path, x)[0]) < 0.03


def test_bad_models_data_and_settings_are_refused():
    model = mlp()
    x, _ = labelled(model, 9)
    with_nan = x.copy()
    with_nan[7, 2] = np.nan
    for arguments, options, error, message in [
        ((circlet.quantize(model, x), x), {}, circlet.ModelError, "quantized already"),
        ((circlet.strip(model), x), {}, circlet.ModelError, "offline"),
        ((model, with_nan), {"samples": 1}, circlet.DataError, "NaN in row 7"),
        ((model, x[:, :5]), {}, circlet.DataError, r"shape \(9, 5\)"),
        ((model, x[:0]), {}, circlet.DataError, "empty"),
        ((model, x), {"samples": 0}, circlet.SettingsError, "samples must"),
        ((model, x), {"format": "onnx"}, circlet.SettingsError, "format must"),
    ]:
        with pytest.raises(error, match=message):
            circlet.quantize(*arguments, **options)


@pytest.mark.slow
def test_the_command_scores_the_written_file(tmp_path):
    source, data, out = (tmp_path / name for name in ("float.tflite", "data.npz", "int8.tflite"))
    circlet.save(mlp(), source)
    pixels = np.random.default_rng(0).integers(256, size=(900, 6)).astype(np.uint8)
    (expected,) = run_litert(source, [pixels[100:]])
    labels = expected.argmax(1)
    # The test part is brighter than the training part, so that the int8 model makes mistakes.
    np.savez(
        data, x_train=pixels[:100] // 2, y_train=labels[:100], x_test=pixels[100:], y_test=labels
    )
    report = run_json("quantize", source, data, "-o", out)
    written = circlet.load(out)
    (steps,) = run_litert(out, [stored(pixels[100:], written.inputs[0])])
    accuracy = (steps.argmax(1) == labels).mean()
    assert report["before"]["accuracy"] == 1
    assert report["after"]["accuracy"] == pytest.approx(accuracy)
    assert accuracy < 0.99
    assert [report[when]["bytes"] for when in ("before", "after")] == [
        path.stat().st_size for path in (source, out)
    ]
    error = relative_error(reals(steps, written.outputs[0]), expected)
    assert report["differences"][0]["relative_rms"] == pytest.approx(error, rel=1e-3)


@pytest.mark.slow
def test_the_command_without_labels_and_with_bad_arguments(tmp_path):
    net = Net()
    source, data = tmp_path / "float.tflite", tmp_path / "x.npy"
    circlet.save(net.model(net.op("SIN", net.dense(net.input(1, 6), 3))), source)
    x, _ = labelled(mlp(), 9)
    np.save(data, x)
    text = run("quantize", source, data, "-o", tmp_path / "int8.circle").stdout
    assert "SIN stays float32" in text
    assert "differs by" in text
    assert "accuracy" not in text

    before = set(tmp_path.iterdir())
    refusal = run("quantize", source, data, "-o", tmp_path / "int8.onnx", status=1).stderr
    assert "as .tflite or .circle" in refusal
    x[4, 0] = np.inf
    np.save(data, x)
    refusal = run("quantize", source, data, "-o", tmp_path / "int8.tflite", status=1).stderr
    assert "x.npy: input 'x0' holds infinity" in refusal
    assert set(tmp_path.iterdir()) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_real_models_run_everywhere_and_fine_tune(corpus, name, tmp_path):
    path = corpus / "models" / name
    with np.load(path.with_suffix(".io.npz")) as arrays:
        x = arrays["input_0"]
    written = Written(circlet.load(path), [x], tmp_path)
    expected = written.litert()
    assert steps_apart(circlet.Session(written.model).run(*written.inputs), expected) <= 1
    # TFLite Micro rounds twice after a dense layer, and LiteRT once.
    assert steps_apart(written.first_in_micro(), expected) <= 2
    written.litert(reference=False)

    loss, targets = "mse", [np.roll(output, 1, -1) / 2 for output in written.real_outputs()]
    if written.ops[-1] == "SOFTMAX" and len(expected) == 1:
        loss, targets = "cross_entropy", expected[0].argmin(-1)
    trainer = circlet.Trainer(written.model, loss=loss, batch_size=1, trainable="last:1")
    # The loss of a rounded model falls in stairs.
    first, *_, last = (trainer.step(x, targets) for _ in range(24))
    assert last < first
    circlet.save(trainer.model, written.path)
    tuned = circlet.Session(circlet.load(written.path)).run(*written.inputs)
    assert steps_apart(tuned, written.litert()) <= 1


@pytest.mark.slow
def test_spoken_digits_keep_their_accuracy_in_litert(corpus, tmp_path):
    data, source = corpus / "datasets/fsdd_mfcc.npz", tmp_path / "digits.tflite"
    model, out = corpus / "models/kws_dscnn_hybrid.tflite", tmp_path / "int8.tflite"
    run("train", model, data, "--classes", 10, "--epochs", 5, "-o", source)
    report = run_json("quantize", source, data, "-o", out)
    x, y = circlet.load_data(data).test
    (scores,) = run_litert(out, [stored(x.astype("f"), circlet.load(out).inputs[0])], False)
    accuracy = (scores.argmax(1) == y).mean()
    assert accuracy >= max(report["before"]["accuracy"] - 0.01, 0.94)
    assert report["after"]["accuracy"] == pytest.approx(accuracy, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("case", INT8_CASES, ids=str)
def test_circlet_runs_each_operator_in_int8(case, tmp_path):
    model = case.model()
    written = Written(model, case.batch(model, 4), tmp_path)
    outputs = circlet.Session(written.model).run(*written.inputs)
    if case.op == "RESIZE_BILINEAR":  # LiteRT's positions have ten fractional bits
        (exact,) = Float64Model(model).run(list(map(reals, written.inputs, written.model.inputs)))
        assert steps_apart(outputs, [stored(exact, written.model.outputs[0])]) <= 1
    else:
        for actual, wanted, tensor in zip(
            outputs, written.litert(), written.model.outputs, strict=True
        ):
            if tensor.quantization:
                assert steps_apart([actual], [wanted]) <= 1
            else:
                assert_close(actual, wanted)


def fine_tuned(written, x, **settings):
    """Trains towards three times the outputs, and leaves the result in the file."""
    trainer = circlet.Trainer(written.model, loss="mse", optimizer=circlet.Adam(0.02), **settings)
    targets = 3 * written.real_outputs()[0]
    before = trainer.evaluate(x, targets)["loss"]
    trainer.fit(x, targets, 40)
    after = trainer.evaluate(x, targets)["loss"]
    circlet.save(trainer.model, written.path)
    written.model = circlet.load(written.path)
    assert after < before / 2
    # The trainer scores with the file's own rounding, so only the sum's precision differs.
    assert np.mean((written.real_outputs()[0] - targets) ** 2) == pytest.approx(after, rel=1e-5)
    assert steps_apart(circlet.Session(written.model).run(*written.inputs), written.litert()) <= 1


def test_a_fine_tuned_embedding_keeps_the_scale_of_its_rows(tmp_path):
    net, ids = Net(), np.arange(64, dtype=np.int32).reshape(64, 1) % 16
    table = net.constant(np.random.default_rng(0).normal(size=(16, 8)))
    rows = net.op("GATHER", table, net.integers(1, 1, values=(0, 16)))
    written = Written(net.model(net.dense(net.reshape(rows, 1, 8), 4)), [ids], tmp_path)
    old = written.model.graph.nodes[0].inputs[0]
    fine_tuned(written, ids)
    lookup = written.model.graph.nodes[0]
    assert grid(lookup.inputs[0]) == grid(lookup.output) == grid(old)
    assert not np.array_equal(lookup.inputs[0].data, old.data)


def test_fine_tuning_keeps_one_scale_around_a_relu6(tmp_path):
    net, x = Net(), np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32)
    a = net.dense(net.input(1, 6), 5)
    written = Written(net.model(net.op("ADD", net.op("RELU6", a), a)), [x], tmp_path)
    fine_tuned(written, x)
    assert steps_apart(written.first_in_micro(), [written.litert()[0][:1]]) <= 1
