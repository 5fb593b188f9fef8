"""MediaPipe's operators in whole models. Their numbers are checked with the other cases."""

import struct

import numpy as np
import pytest

import circlet
from circlet.ops import COMPOSITES
from circlet.ops.mediapipe import MAX_POOL_ARGMAX, MAX_UNPOOL, TRANSPOSE_CONV_BIAS
from support.cases.mediapipe import pooled_and_back, upsampled
from support.circle_files import edited_file
from support.net import Net, random_batch
from support.oracles import assert_close, run_litert


def segmenter():
    net = Net()
    x = pooled_and_back(net, net.conv(net.input(1, 4, 6, 3), 8))
    x = upsampled(net, x, (3, 2), (1, 2), channels=8)
    x = net.op("RELU", net.op("MUL", x, net.weight(8)))
    return net.model(upsampled(net, x, (1, 1), (1, 1), channels=8))


@pytest.fixture
def path(tmp_path):
    circlet.save(segmenter(), tmp_path / "segmenter.tflite")
    return tmp_path / "segmenter.tflite"


def in_litert(model, path, x):
    circlet.save(model, path)
    return run_litert(path, [x], reference=False)[0]


@pytest.mark.parametrize("trainable", ["all", "lora:2", "all@0.5"])
def test_they_train_and_are_saved_in_place(path, trainable):
    model = circlet.load(path)
    x, y = random_batch([*model.inputs, *model.outputs], 4)
    trainer = circlet.Trainer(model, loss="mse", trainable=trainable, batch_size=4, threads=1)
    losses = [trainer.step(x, y) for _ in range(5)]
    tuned, saved = trainer.model, path.with_name("tuned.tflite")
    loss = np.mean((in_litert(tuned, saved, x) - y) ** 2)
    assert loss == pytest.approx(trainer.step(x, y), rel=1e-5)
    assert loss < losses[0]
    assert saved.stat().st_size == path.stat().st_size
    filters = model.graph.nodes[-1].inputs[1]
    assert not np.array_equal(tuned.parameters[filters.name].data, filters.data)


def test_rewritten_files_still_run_in_litert(path):
    model = circlet.load(path)
    (x,) = random_batch(model.inputs, 16)
    expected = run_litert(path, [x], reference=False)[0]
    optimized = circlet.optimize(model)
    assert "MUL" not in [node.op for node in optimized.graph.nodes]
    assert_close(in_litert(optimized, path.with_name("optimized.tflite"), x), expected)
    grown = circlet.replace_head(model, 9, keep=True)
    assert_close(in_litert(grown, path.with_name("grown.tflite"), x)[..., :8], expected)


def test_quantizing_leaves_them_in_float32(path):
    model = circlet.load(path)
    quantized = circlet.quantize(model, *random_batch(model.inputs, 8), threads=1)
    custom = [node for node in quantized.graph.nodes if node.op.startswith("CUSTOM:")]
    assert len(custom) == 4
    assert all(t.dtype == np.float32 for node in custom for t in (*node.operands, *node.outputs))


def test_the_first_of_equal_maxima_is_named_and_padding_never():
    net = Net()
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    net.op(MAX_POOL_ARGMAX, net.input(1, 2, 3, 1), **window)
    x = np.float32([[1, 5, -3], [5, 5, -2]]).reshape(1, 2, 3, 1)
    largest, places = circlet.Session(net.model()).run(x)
    assert largest.ravel().tolist() == [5, -2]
    assert_close(places.ravel(), [1.1, 2.1])


def test_tensorflows_unpooling_of_the_same_name_is_refused():
    net = Net()
    with pytest.raises(circlet.UnsupportedError, match="indices are not those"):
        net.op(MAX_UNPOOL, net.input(1, 2, 2, 1), net.integers(1, 2, 2, 1, values=range(4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [((1, 1), "cut short"), ((0, 1, 1), "padding 0 is unknown"), ((1, 2, 2), "does not fit")],
)
def test_bad_options_are_named(options, message, path):
    def edit(root):
        packed = struct.pack(f"<{len(options)}i", *options)
        root.subgraphs[0].operators[-1].customOptions = list(packed)

    with pytest.raises(circlet.ModelError, match=message):
        circlet.Session(circlet.load(edited_file(segmenter(), path, edit))).run(
            np.zeros((1, 4, 6, 3), np.float32)
        )


def test_a_users_definition_goes_first(path, monkeypatch):
    monkeypatch.setitem(COMPOSITES, TRANSPOSE_CONV_BIAS, COMPOSITES[TRANSPOSE_CONV_BIAS])
    circlet.register_op("Convolution2DTransposeBias", lambda ops, x, filters, bias: x)
    assert circlet.load(path).graph.nodes[-1].attrs == {}
