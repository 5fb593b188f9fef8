"""The functions of exported C, called through ctypes, against the host and float64."""

import numpy as np
import pytest

import circlet
from support import firmware as c
from support.net import Net, cnn, labelled, mlp
from support.oracles import Float64Model, assert_close
from support.quantized import quantize


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c.Library(cnn(), tmp_path_factory.mktemp("cnn"), optimizer=circlet.Adam(0.01))


def assert_same_state(device, trainer):
    state = trainer.get_optimizer_state()
    assert device.step() == state["step"]
    for part, expected in enumerate([trainer.get_weights(), state["m"], state["v"]]):
        actual = device.tensors(part)
        assert list(actual) == list(expected)
        for name, values in expected.items():
            assert_close(actual[name], values.ravel(), 1e-4)


def test_predictions_match_float64(library):
    x, _ = labelled(library.model, 1)
    scores = np.zeros((1, 4), np.float32)
    assert library.started().predict(x, scores) == c.OK
    assert_close(scores, Float64Model(library.model).run([x])[0])


def test_batches_of_any_size_follow_the_host(library):
    device, trainer = library.started(), library.trainer()
    for size in (3, 1, 5):
        x, y = labelled(library.model, size, size)
        assert_close(device.learn(x, y), trainer.step(x, y))
    assert_same_state(device, trainer)


def test_a_prediction_within_a_batch_disturbs_nothing(library):
    x, y = labelled(library.model, 2)
    plain, disturbed = library.started(), library.started()
    plain.learn(x, y)
    for sample, label in zip(x, y, strict=True):
        assert disturbed.add_sample(sample, label, None) == c.OK
        assert disturbed.predict(x[0], None) == c.OK
    assert disturbed.update() == c.OK
    assert disturbed.state() == plain.state()


@pytest.mark.parametrize(
    ("value", "label", "status"),
    [
        (np.nan, 0, c.BAD_INPUT),
        (-np.inf, 0, c.BAD_INPUT),
        (1.0, 4, c.BAD_TARGET),
        (1.0, -1, c.BAD_TARGET),
    ],
)
def test_a_refused_sample_leaves_the_pending_batch_alone(library, value, label, status):
    x, y = labelled(library.model, 2)
    plain, tried = library.started(), library.started()
    plain.learn(x, y)
    bad = x[0].copy()
    bad.flat[-1] = value
    assert tried.add_sample(x[0], y[0], None) == c.OK
    assert tried.add_sample(bad, label, None) == status
    tried.learn(x[1:], y[1:])
    assert tried.state() == plain.state()


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_or_gradient_that_is_not_finite_changes_nothing(tmp_path, fused):
    net = Net()
    model = net.model(net.op("SQRT", net.op("ABS", net.dense(net.input(1, 2), 1, bias=False))))
    device = c.Library(model, tmp_path, loss="mse", fused_update=fused).started()
    add, before = device.train if fused else device.add_sample, device.state()
    ones = np.ones(2, np.float32)
    assert add(ones, ones * np.nan, None) == c.BAD_TARGET
    assert add(ones, ones * 1e30, None) == c.BAD_LOSS
    if fused:
        assert add(0 * ones, ones, None) == c.BAD_GRADIENT  # the root's slope at 0
    else:
        assert device.update() == c.EMPTY_BATCH
        assert add(ones, ones, None) == add(0 * ones, ones, None) == c.OK
        assert device.update() == c.BAD_GRADIENT
        assert device.update() == c.EMPTY_BATCH
    assert device.state() == before
    assert add(ones, ones, None) == c.OK
    assert fused or device.update() == c.OK
    assert device.step() == 1


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_the_board_and_the_host_refuse_the_same_updates(tmp_path, fused):
    net = Net()
    model = net.model(net.op("FULLY_CONNECTED", net.input(1, 1), net.constant([[0.0]]), None))
    x, y = np.float32([[1]]), np.float32([[0.25]])  # the gradient is -0.5
    settings = {"loss": "mse", "fused_update": fused, "batch_size": 1}
    library = c.Library(model, tmp_path, optimizer="sgd", **settings)

    def on_board(rate):
        device = library.started()
        assert device.set_learning_rate(rate) == c.OK
        return (
            device.train(x, y, None) if fused else device.add_sample(x, y, None) or device.update()
        )

    def on_host(rate):
        return circlet.Trainer(model, optimizer=circlet.SGD(rate), **settings).step(x, y)

    assert on_board(0.9e32) == c.OK
    assert on_host(0.9e32) == 0.25**2
    assert on_board(1.1e32) == c.BAD_GRADIENT
    with pytest.raises(circlet.NumericalError):
        on_host(1.1e32)


def test_the_resets_and_the_learning_rate(library):
    x, y = labelled(library.model, 3)
    device, first = library.started(), library.started().state()
    assert device.add_sample(x[0], y[0], None) == device.reset_gradients() == c.OK
    assert device.update() == c.EMPTY_BATCH
    device.learn(x, y)
    assert device.reset_weights() == c.OK
    assert device.state() == first

    device.learn(x, y)
    assert device.reset_optimizer() == device.set_learning_rate(0.05) == c.OK
    for rate in (-1.0, np.nan, np.inf):
        assert device.set_learning_rate(rate) == c.BAD_ARGUMENT
    trainer = circlet.Trainer(library.model, optimizer=circlet.Adam(0.05))
    shapes = {name: values.shape for name, values in trainer.get_weights().items()}
    trainer.set_weights({name: a.reshape(shapes[name]) for name, a in device.tensors().items()})
    device.learn(x, y)
    trainer.step(x, y)
    assert_same_state(device, trainer)


def test_writing_weights_and_moments(library):
    device, values = library.started(), np.array([1, 2, 3], np.float32)
    for part in range(3):
        assert device.write(part, 0, 5, 3, values) == c.OK
        assert list(next(iter(device.tensors(part).values()))[5:8]) == [1, 2, 3]
    before, size = device.state(), library.code.net_tensor_size(0)
    for place in [(3, 0, 0), (-1, 0, 0), (0, -1, 0), (0, 99, 0), (0, 0, size - 2), (0, 0, -1)]:
        assert device.write(*place, 3, values) == device.read(*place, 3, values) == c.BAD_ARGUMENT
    assert device.write(0, 0, 0, 3, np.array([1, 2, np.nan], np.float32)) == c.BAD_INPUT
    assert device.write(2, 0, 0, 3, -values) == c.BAD_INPUT
    assert device.state() == before


def test_an_arena_without_init_and_foreign_weights_are_refused(library, tmp_path):
    device, (x, _) = c.Device(library), labelled(library.model, 1)
    assert device.predict(x, None) == device.update() == device.reset_weights() == c.BAD_ARGUMENT
    assert device.init(None) == c.BAD_ARGUMENT
    circlet.export_c(mlp(), tmp_path, name="net", loss="mse")
    assert device.init(np.fromfile(tmp_path / "net_weights.bin", np.uint32)) == c.BAD_WEIGHTS
    assert library.started().predict(None, None) == c.BAD_INPUT


def test_an_index_outside_its_table_is_refused(tmp_path):
    net = Net()
    rows = net.op("GATHER", net.weight(5, 3), net.integers(1, 2, values=range(5)))
    model = net.model(net.dense(net.reshape(rows, 1, 6), 2))
    device = c.Library(model, tmp_path, loss="cross_entropy").started()
    for ids, status in (([0, 4], c.OK), ([0, 5], c.BAD_INPUT), ([-(2**31), 0], c.BAD_INPUT)):
        ids = np.array(ids, np.int32)
        assert device.predict(ids, None) == device.add_sample(ids, 1, None) == status


@pytest.mark.slow
@pytest.mark.parametrize("make", [cnn, lambda: quantize(cnn())], ids=["float", "int8"])
def test_a_skeleton_takes_its_weights_at_init(tmp_path, make):
    circlet.save(make(), tmp_path / "whole.tflite")
    whole = circlet.load(tmp_path / "whole.tflite")
    skeleton = circlet.strip(whole, tmp_path / "weights.safetensors")
    library = c.Library(skeleton, tmp_path / "code", trainable="last:1")
    assert not list(library.folder.glob("*weights*"))
    circlet.export_c(whole, tmp_path / "full", name="net", target="generic", trainable="last:1")
    assert (tmp_path / "full/net.c").read_text() == (library.folder / "net.c").read_text()
    device = library.started(tmp_path / "full/net_weights.bin")
    x, y = labelled(whole, 3)
    x = (40 * x.clip(-3, 3)).astype(np.int8) if whole.inputs[0].quantization else x
    trainer = circlet.Trainer(whole, trainable="last:1")
    for _ in range(2):
        assert_close(device.learn(x, y), trainer.step(x, y))


def test_flags_and_probabilities_are_checked(tmp_path):
    net, good = Net(), np.array([0, 1], np.float32)
    model = net.model(net.op("LOGISTIC", net.dense(net.op("CAST", net.flags(1, 2)), 2)))
    device = c.Library(model, tmp_path).started()
    assert device.add_sample(good, good / 2, None) == c.OK
    for factor in (255, -1):
        assert device.add_sample(good, good * factor, None) == c.BAD_TARGET
    for factor in (255, -1, 0.5):
        assert device.predict(good * factor, None) == c.BAD_INPUT
