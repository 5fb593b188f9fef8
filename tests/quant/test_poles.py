"""Norms, divisions and logarithms in quantized models, where a small value could round to 0."""

import numpy as np
import pytest
from ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper import CalibrationWrapper

import circlet
from support.net import Net
from support.onnx_models import build, run_onnxruntime
from support.oracles import Float64Model, run_litert
from support.qdq_models import quantized
from support.written import Written, relative_error

RNG = np.random.default_rng(0)
LOUDNESS = np.geomspace(0.05, 1, 64)[:, None]
X = np.float32(RNG.normal(size=(64, 16)) * LOUDNESS)
QUIET = slice(0, 16)


def mean(net, x):
    return net.op("MEAN", x, net.ints([1]), keep_dims=True)


def plus_epsilon(net, x):
    return net.op("ADD", x, net.constant(1e-5))


def layer_norm(net, x):
    """As Keras spells it."""
    centre = mean(net, x)
    variance = mean(net, net.op("SQUARED_DIFFERENCE", x, centre))
    scale = net.op(
        "MUL", net.op("RSQRT", plus_epsilon(net, variance)), net.constant(np.full(32, 1.1))
    )
    return net.op("SUB", net.op("MUL", x, scale), net.op("MUL", centre, scale))


def rms_norm(net, x):
    spread = net.op("SQRT", plus_epsilon(net, mean(net, net.op("MUL", x, x))))
    return net.op("DIV", x, spread)


def shares(net, x):
    energy = net.op("MUL", x, x)
    return net.op("DIV", energy, plus_epsilon(net, mean(net, energy)))


def log_energies(net, x):
    bands = net.op(
        "FULLY_CONNECTED", net.op("MUL", x, x), net.constant(np.ones((32, 32)) / 32 + np.eye(32))
    )
    return net.op("LOG", plus_epsilon(net, bands))


def around(function):
    net = Net()
    return net.model(net.dense(function(net, net.dense(net.input(1, 16), 32, bias=False)), 4))


def assert_trains(model, stock_outputs, path):
    """Towards half its outputs, also on silence, and judged by the saved file."""
    x = np.concatenate([X, np.zeros_like(X[:1])])
    targets = 0.5 * stock_outputs(x)

    def loss():
        return np.mean((stock_outputs(x) - targets) ** 2)

    before = loss()
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0.003), threads=1)
    trainer.fit(x, targets, epochs=25)
    circlet.save(trainer.model, path)
    assert loss() < before / 2


FUNCTIONS = [layer_norm, rms_norm, shares, log_energies]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_quantize_keeps_quiet_samples_right_and_trainable(function, tmp_path):
    model = around(function)
    written = Written(model, [X], tmp_path, float_io=True)
    (expected,), (actual,) = Float64Model(model).run([X]), written.litert()
    # The quietest inputs span about ten steps.
    assert relative_error(actual[QUIET], expected[QUIET]) < 0.2
    first, *_, last = [n for n in written.model.graph.nodes if n.op == "FULLY_CONNECTED"]
    assert first.output.dtype == last.output.dtype == np.int8
    assert_trains(written.model, lambda x: run_litert(written.path, [x])[0], written.path)


def test_an_input_that_goes_into_a_logarithm_stays_float(tmp_path):
    net = Net()
    model = net.model(net.dense(net.op("LOG", plus_epsilon(net, net.input(1, 16))), 4))
    written = Written(model, [X**2], tmp_path)
    assert relative_error(written.real_outputs()[0], Float64Model(model).run([X**2])[0]) < 0.03


def quantized_by_litert(model, path):
    circlet.save(model, path)
    content = path.read_bytes()  # the wrapper does not keep it alive
    calibration = CalibrationWrapper(content, [], [])
    calibration.Prepare()
    for sample in X:
        calibration.FeedTensor([sample[None]])
    ends, activations, biases = (np.dtype(name).num for name in ("float32", "int8", "int32"))
    path.write_bytes(calibration.QuantizeModel(ends, ends, True, activations, biases, False, True))
    return circlet.load(path)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_file_from_litert_infers_as_there_and_trains(function, tmp_path):
    path = tmp_path / "model.tflite"
    model = quantized_by_litert(around(function), path)
    (actual,), (expected,) = circlet.Session(model, threads=1).run(X), run_litert(path, [X])
    # In the quietest samples a divisor is 0, and LiteRT's kernels differ on how infinity rounds.
    assert relative_error(actual[QUIET.stop :], expected[QUIET.stop :]) < 0.03
    (exact,) = Float64Model(around(function)).run([X])
    assert relative_error(actual, exact) <= relative_error(expected, exact)
    assert_trains(model, lambda x: run_litert(path, [x], False)[0], path)


def test_a_file_from_onnxruntime_trains(tmp_path):
    text = """(float[N,16] x) => (float[N,4] y) {
        h = MatMul(x, first)  s = Mul(h, h)  m = ReduceMean<axes=[1]>(s)  v = Add(m, epsilon)
        r = Sqrt(v)  n = Div(h, r)  y = MatMul(n, head) }"""
    proto = build(text, first=(16, 32), head=(32, 4), epsilon=np.float32(1e-5))
    path = quantized(tmp_path, proto, X)
    assert_trains(circlet.load(path), lambda x: run_onnxruntime(path, x)[0], path)
