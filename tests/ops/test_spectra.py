"""Models with a Fourier front end. The operators' numbers are checked with the other cases."""

import numpy as np
import pytest

import circlet
from support.cases.spectra import spectrum
from support.net import Net, labelled
from support.oracles import assert_close, run_litert

FRAMES, WINDOW, LENGTH, BANDS = 4, 100, 128, 12


def keyword_spotter():
    """A window, a transform and triangular bands; then the one learned layer."""
    net, bins = Net(), LENGTH // 2 + 1
    x = net.op("MUL", net.input(1, FRAMES, WINDOW), net.constant(np.hanning(WINDOW)))
    z = net.op("RFFT2D", net.reshape(x, FRAMES, 1, WINDOW), net.ints([1, LENGTH]))
    x = net.op("COMPLEX_ABS", net.reshape(z, FRAMES, bins))
    centres = np.linspace(4, bins - 5, BANDS)[:, None]
    bands = net.constant(np.maximum(1 - np.abs(np.arange(bins) - centres) / 5, 0))
    x = net.op("LOG", net.op("FULLY_CONNECTED", x, bands, net.constant([1e-3] * BANDS)))
    return net.model(net.op("SOFTMAX", net.dense(net.reshape(x, 1, FRAMES * BANDS), 3)))


def test_only_what_follows_the_front_end_trains(tmp_path):
    circlet.save(keyword_spotter(), tmp_path / "a.tflite")
    model = circlet.load(tmp_path / "a.tflite")
    x, y = labelled(model, 6)
    trainer = circlet.Trainer(model, batch_size=6, threads=1)
    losses = [trainer.step(x, y) for _ in range(5)]
    circlet.save(trainer.model, tmp_path / "b.tflite")
    (shares,) = run_litert(tmp_path / "b.tflite", [x])
    loss = -np.log(shares[np.arange(6), y]).mean()
    assert loss == pytest.approx(trainer.step(x, y), rel=1e-4)
    assert loss < losses[0]
    pairs = zip(model.graph.tensors, circlet.load(tmp_path / "b.tflite").graph.tensors, strict=True)
    changed = [a.shape for a, b in pairs if not np.array_equal(a.data, b.data)]
    assert sorted(changed) == [(3,), (3, FRAMES * BANDS)]


def test_rewritten_files_keep_their_front_end(tmp_path):
    model = keyword_spotter()
    x, _ = labelled(model, 16)
    circlet.save(model, tmp_path / "a.tflite")
    (expected,) = run_litert(tmp_path / "a.tflite", [x])
    circlet.save(circlet.optimize(model), tmp_path / "b.tflite")
    assert_close(run_litert(tmp_path / "b.tflite", [x])[0], expected)
    quantized = circlet.quantize(model, x, float_io=True, threads=1)
    circlet.save(quantized, tmp_path / "c.tflite")
    (ours,) = circlet.Session(quantized, threads=1).run(x)
    assert_close(ours, run_litert(tmp_path / "c.tflite", [x])[0], 1 / 256, scale=1)


@pytest.mark.parametrize("length", [1, 2, 67, 400, 16384])
def test_any_length_matches_numpy(length):
    net = Net()
    z = spectrum(net, (1, 1, length), [1, length])
    model = net.model(net.op("REAL", z), net.op("IMAG", z))
    x = net.rng.normal(size=(2, 1, length)).astype(np.float32)
    real, imaginary = circlet.Session(model, threads=1).run(x)
    expected = np.fft.rfft(x.astype(np.float64))
    assert_close(np.stack([real, imaginary]), np.stack([expected.real, expected.imag]), 2e-6)


def test_a_slice_of_the_spectrum():
    net = Net()
    z = spectrum(net, (1, 1, 8), [1, 8])
    net.op("COMPLEX_ABS", net.op("SLICE", z, net.ints([0, 0, 1]), net.ints([1, 1, 3])))
    x = net.rng.normal(size=(2, 1, 8)).astype(np.float32)
    assert_close(circlet.Session(net.model()).run(x)[0], np.abs(np.fft.rfft(x))[..., 1:4])


def test_silence_has_no_magnitude_and_no_gradient():
    net = Net()
    model = net.model(net.op("COMPLEX_ABS", spectrum(net, (1, 1, 8), [1, 8])))
    x = np.zeros((1, 1, 8), np.float32)
    (y,) = circlet.Session(model).run(x)
    assert not y.any()
    assert not circlet.vjp(model, [x], [np.ones_like(y)], ["x0"])["x0"].any()


def test_other_uses_of_complex_numbers_are_refused():
    net = Net()
    z = spectrum(net, (1, 1, 8), [1, 8])
    with pytest.raises(circlet.UnsupportedError, match="complex64"):
        circlet.Session(net.model(z))
    joined = net.op("CONCATENATION", z, z, axis=1)
    with pytest.raises(circlet.UnsupportedError, match="CONCATENATION on complex64"):
        circlet.Session(net.model(joined))
