"""However a product is cut into blocks, packed or turned, it gives what float64 does."""

import numpy as np
import pytest

import circlet
from support.arm.marks import on_every_isa
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, kernels_of

CACHES = [(16 << 10, True), (1 << 20, True), (64 << 10, False)]


@pytest.fixture
def cache(request, monkeypatch):
    """Its bytes, and whether small layers fetch ahead as large ones do."""
    monkeypatch.setattr("circlet.kernels.target._private_cache_bytes", lambda: request.param[0])
    monkeypatch.setattr("circlet.compiler.graph.step.outgrows_cache", lambda *_: request.param[1])


def assert_matches_float64(model, samples, threads):
    x, y = random_batch([*model.inputs, *model.outputs], samples)
    exact = Float64Model(model)
    assert_close(circlet.Session(model, threads=threads).run(x)[0], exact.run([x])[0])
    expected = exact.vjp([x], [y])
    for name, gradient in circlet.vjp(model, [x], [y], list(expected), threads=threads).items():
        assert_close(gradient, expected[name])


def residual_dense(rows, inputs, hidden):
    net = Net()
    x = net.dense(net.input(1, rows, 5), inputs, keep_num_dims=True, activation="RELU")
    inner = net.dense(x, hidden, keep_num_dims=True, activation="RELU6")
    return net.model(net.op("ADD", x, net.dense(inner, inputs, keep_num_dims=True)))


@pytest.mark.slow
@on_every_isa
@pytest.mark.parametrize("cache", CACHES, indirect=True)
@pytest.mark.parametrize(
    ("rows", "inputs", "hidden", "threads"),
    [
        (53, 131, 200, 1),
        (101, 530, 129, 2),
        (1100, 64, 144, 3),
        (15, 600, 530, 2),
        (420, 200, 260, 1),
        (3, 77, 1, 1),
    ],
)
def test_dense_layers_in_strips_passes_and_turned(isa, cache, rows, inputs, hidden, threads):
    assert_matches_float64(residual_dense(rows, inputs, hidden), 1, threads)


@pytest.mark.slow
@on_every_isa
@pytest.mark.parametrize("cache", CACHES, indirect=True)
@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "padding", "threads"),
    [((29, 34), 32, 48, "SAME", 1), ((61, 66), 48, 19, "VALID", 3), ((13, 70), 80, 35, "SAME", 2)],
)
def test_convolutions_in_blocks_of_tiles(isa, cache, size, inputs, outputs, padding, threads):
    net = Net()
    x = net.conv(net.input(1, *size, 3), inputs, stride=(1, 2), activation="RELU")
    x = net.conv(x, outputs, padding=padding, activation="RELU")
    assert_matches_float64(net.model(net.op("ADD", x, net.conv(x, outputs))), 1, threads)


@pytest.mark.slow
@on_every_isa
@pytest.mark.parametrize("cache", CACHES[:1], indirect=True)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 2)])
def test_depthwise_layers_that_fetch_ahead(isa, cache, taps, stride):
    net = Net()
    x = net.conv(net.input(1, 23, 13, 3), 35, activation="RELU6")
    x = net.depthwise(x, taps=(taps, taps), stride=(stride, stride), activation="RELU")
    assert_matches_float64(net.model(x), 2, threads=2)


def test_few_rows_are_packed_in_place_of_a_trained_weight(isa):
    net = Net()
    model = net.model(net.dense(net.input(1, 300), 200, activation="RELU"))
    x, y = random_batch([*model.inputs, *model.outputs], 16)
    kernels = kernels_of(circlet.Trainer(model, batch_size=16, threads=1), x, y)
    assert ("turned_product" in kernels) == (isa != "generic")
    assert_matches_float64(model, 16, threads=1)


@pytest.mark.parametrize("size", [1e-18, 1e-6, 0.37, 5e3, 1e15])
def test_adams_first_step_is_the_rate_for_gradients_of_any_size(isa, size):
    """It is m / sqrt(v), so any error of the root shows."""
    net = Net()
    x = net.input(1, 1)
    model = net.model(net.op("FULLY_CONNECTED", x, net.constant(np.zeros((64, 1))), None))
    optimizer = circlet.Adam(lr=1.0, beta1=0.5, beta2=0.5, eps=1e-30)
    trainer = circlet.Trainer(model, loss="mse", optimizer=optimizer, batch_size=1)
    trainer.step(np.ones((1, 1), np.float32), np.float32(size * np.linspace(32, 64, 64))[None])
    (weights,) = trainer.get_weights().values()
    np.testing.assert_allclose(weights, 1, rtol=2**-22)
