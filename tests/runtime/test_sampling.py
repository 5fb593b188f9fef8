"""Sampling in a Session, against the distributions' mathematics.

Noise is never seeded, so each bound is one that sound code passes but for once in 10^9 runs.
"""

import math

import numpy as np
import pytest

import circlet
from circlet.ir import Tensor
from circlet.ops.tracing import make_node
from support.net import Net
from support.onnx_models import build, normal, run_onnxruntime, write

COUNT = 20_000
LOGITS = np.float32([[0.5, -1, -np.inf, 2, 0]])
SHARES = np.exp(LOGITS[0]) / np.exp(LOGITS[0]).sum()


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def slack(count):
    """The Dvoretzky-Kiefer-Wolfowitz bound on a distribution function."""
    return math.sqrt(math.log(2e9) / (2 * count))


def assert_uniform(values):
    ordered = np.sort(values.ravel())
    assert np.abs(ordered - np.linspace(0, 1, ordered.size)).max() < slack(ordered.size)


def assert_independent(*draws):
    """A value with the next sample's, and with every other one of its own sample."""
    rows = np.concatenate([each.reshape(len(each), -1) for each in draws], 1)
    correlations = np.corrcoef(np.concatenate([rows[1:], rows[:-1]], 1).T)
    assert np.abs(correlations - np.eye(len(correlations))).max() < 7 / math.sqrt(len(rows))


def assert_shares(classes):
    found = np.bincount(classes.ravel(), minlength=len(SHARES)) / classes.size
    assert np.abs(np.cumsum(found - SHARES)).max() < slack(classes.size)
    assert found[2] == 0


def session(folder, text, **keywords):
    return circlet.Session(circlet.load(write(folder, build(text))), threads=1, **keywords)


@pytest.mark.parametrize(
    ("node", "cdf"),
    [
        ("RandomNormalLike<mean = 2.0, scale = 3.0>(x)", lambda y: normal_cdf((y - 2) / 3)),
        ("RandomNormal<shape = [1, 3]>()", normal_cdf),
        ("RandomUniformLike(x)", lambda y: y),
        ("RandomUniform<shape = [1, 3], low = -1.0, high = 4.0>()", lambda y: (y + 1) / 5),
    ],
)
def test_noise_is_fresh_for_each_node_sample_and_call(tmp_path, node, cdf):
    text = f"""(float[1, 3] x) => (float[1, 3] y, float[1, 3] z) {{
        y = {node} n = {node} z = Add(x, n)
    }}"""
    net, x = session(tmp_path, text), np.zeros((COUNT, 3), np.float32)
    draws = [*net.run(x), *net.run(x)]
    assert_uniform(cdf(draws[0]))
    assert_uniform(cdf(draws[1]))
    assert_independent(*draws)
    assert len({net.run(x[:1])[0].tobytes() for _ in range(4)}) == 4


def test_classes_and_flags_follow_their_probabilities(tmp_path):
    text = """(float[N, 5] p) => (int64[N, 2] picked, float[N, 5] flags) {
        logits = Log(p)
        picked = Multinomial<dtype = 7, sample_size = 2>(logits)
        flags = Bernoulli(p)
    }"""
    picked, flags = session(tmp_path, text).run(np.tile(SHARES, (COUNT, 1)))
    assert (picked.shape, picked.dtype, flags.dtype) == ((COUNT, 2), np.int64, np.float32)
    assert_shares(picked)
    assert np.abs(flags.mean(0) - SHARES).max() < slack(COUNT)
    assert not flags[:, 2].any()
    assert_independent(picked, flags[:, [0, 3]])


def test_noise_follows_sizes_that_are_computed(tmp_path):
    text = """(float[N, T] x) => (float[] y) {
        sizes = Shape(x) same = Abs(sizes) like = Reshape(x, same)
        n = RandomNormalLike(like) y = Add(x, n)
    }"""
    (y,) = session(tmp_path, text).run(np.zeros((COUNT, 3), np.float32))
    assert_uniform(normal_cdf(y))
    assert_independent(y)


def test_each_chunk_of_a_recording_has_its_own_noise(tmp_path):
    text = """(float[1, 2] x, float[1, 2] state_in) => (float[1, 2] y, float[1, 2] state_out) {
        sum = Add(x, state_in) state_out = Tanh(sum)
        n = RandomNormalLike(x) y = Add(state_out, n)
    }"""
    y, _ = session(tmp_path, text).run(np.zeros((COUNT, 9, 2), np.float32))
    assert_uniform(normal_cdf(y))
    assert_independent(y)
    net, x = session(tmp_path, text, stateful=True), np.zeros((COUNT, 2), np.float32)
    assert_independent(net.run(x)[0], net.run(x)[0])


@pytest.mark.parametrize(("batch", "open_axes"), [(1, (0, 1)), (3, ())])
def test_tflites_samplers(batch, open_axes):
    net = Net()
    x = net.input(batch, 1 if open_axes else 5, unknown_axes=open_axes)
    sizes = net.op("SHAPE", x)
    outputs = [Tensor("n", x.shape), Tensor("u", x.shape), Tensor("c", (batch, 2), np.dtype("i8"))]
    net.nodes += [
        make_node("RANDOM_STANDARD_NORMAL", [sizes], outputs[:1]),
        make_node("RANDOM_UNIFORM", [sizes], outputs[1:2]),
        make_node("MULTINOMIAL", [x, net.ints(2)], outputs[2:]),
    ]
    logits = np.tile(np.maximum(LOGITS, -1e9), (COUNT, 1))
    n, u, classes = circlet.Session(net.model(*outputs), threads=1).run(logits)
    assert n.shape == u.shape == (COUNT, 5)
    assert_uniform(normal_cdf(n))
    assert_uniform(u)
    assert_shares(classes)
    assert_independent(n, u, classes)


@pytest.mark.slow
def test_a_policy_learns_from_observations_and_actions(tmp_path):
    text = """(float[N, 4] x) => (int64[N, 1] action) {
        logits = Gemm(x, w, b) p = Softmax(logits) scores = Log(p)
        action = Multinomial<dtype = 7>(scores)
    }"""
    path, out = write(tmp_path, build(text, w=(4, 3), b=(3,))), tmp_path / "out.onnx"
    x = normal(3000, 4)
    y = (x @ normal(4, 3, seed=9)).argmax(1)
    tuned = circlet.finetune(path, (x[:1000], y[:1000]), threads=1).model
    circlet.save(tuned, out)
    before, after = (
        np.mean(run_onnxruntime(f, x[1000:])[0][:, 0] == y[1000:]) for f in (path, out)
    )
    assert after > before + 0.25
    ours = np.mean(circlet.Session(tuned, threads=1).run(x[1000:])[0][:, 0] == y[1000:])
    assert abs(ours - after) < 2 * slack(2000)


def test_targets_are_for_the_action_and_not_for_the_mean_inside_it(tmp_path):
    text = """(float[N, T, 4] x) => (float[N, T, 2] action) {
        mean = MatMul(x, w) sigma = Exp(log_sigma) n = RandomNormalLike(mean)
        spread = Mul(n, sigma) drawn = Add(mean, spread) action = Div(drawn, three)
    }"""
    proto = build(text, w=(4, 2), log_sigma=np.float32([-6, -6]), three=np.float32(3))
    x, y = normal(6, 5, 4), normal(6, 5, 4) @ normal(4, 2)
    model = circlet.load(write(tmp_path, proto))
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(4.0), threads=1)
    trainer.fit(x, y, 100)
    circlet.save(trainer.model, tmp_path / "out.onnx")
    assert np.abs(run_onnxruntime(tmp_path / "out.onnx", x)[0] - y).max() < 0.02


def test_labels_are_for_the_logits_where_the_only_real_output_is_state(tmp_path):
    text = """(float[1, 4] x, float[1, 4] state_in) => (int64[1, 1] action, float[1, 4] state_out) {
        new = MatMul(x, u) sum = Add(new, state_in) state_out = Tanh(sum)
        logits = MatMul(state_out, w) action = Multinomial<dtype = 7>(logits)
    }"""
    model = circlet.load(write(tmp_path, build(text, u=(4, 4), w=(4, 3))))
    x = normal(200, 4)
    y = x[:, :3].argmax(1)
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.05), threads=1)
    trainer.fit(x, y, 30)
    assert np.mean(circlet.Session(trainer.model, threads=1).run(x)[0][:, 0] == y) > 0.7
