"""Attention, norms and activations that files spell out, and what must stay spelled out."""

import numpy as np
import pytest

import circlet
from circlet.compiler.pipeline import STAGES
from support.arm.marks import on_every_isa
from support.net import Net, random_batch
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import Float64Model, assert_close, run_litert

slow = pytest.mark.slow
LOWEST = np.finfo(np.float32).min
TOKENS, WIDTH = 20, 24


@pytest.fixture
def compiled(monkeypatch):
    """The primitives of each step that is compiled, before they are fused."""
    steps, legalize = [], STAGES["legalize"]

    def watched(step):
        data = step.graph.downstream_of(step.graph.inputs)
        steps.append([node.op for node in step.graph.nodes if node.output in data])
        return legalize(step)

    monkeypatch.setitem(STAGES, "legalize", watched)
    return steps


def assert_like_float64(model, inputs, wrt, tolerance=2e-5):
    """The float64 model stays spelled out."""
    input_names = [tensor.name for tensor in model.inputs]
    exact = Float64Model(model, [name for name in wrt if name not in input_names])
    expected = exact.run(inputs)
    for actual, wanted in zip(circlet.Session(model, 2).run(*inputs), expected, strict=True):
        assert_close(actual, wanted, tolerance)
    cotangents = [normal(*y.shape, seed=7) for y in expected]
    gradients = exact.vjp(inputs, cotangents)
    for name, actual in circlet.vjp(model, inputs, cotangents, wrt, 2).items():
        assert_close(actual, gradients[name], tolerance)


def ints(*values):
    return np.array(values, np.int64)


HEADS = """
    q4 = Reshape(xq, by_head)  k4 = Reshape(xk, by_head)  v4 = Reshape(xv, by_head)
    q = Transpose <perm = [0, 2, 1, 3]> (q4)
    k = Transpose <perm = [0, 2, 3, 1]> (k4)
    v = Transpose <perm = [0, 2, 1, 3]> (v4)
"""
PACKED = """
    all = Concat <axis = 2> (xq, xk, xv)
    all5 = Reshape(all, in_three)
    turned = Transpose <perm = [2, 0, 3, 1, 4]> (all5)
    q5, k5, v5 = Split <axis = 0> (turned)
    q = Squeeze(q5, first)  k4 = Squeeze(k5, first)  v = Squeeze(v5, first)
    k = Transpose <perm = [0, 1, 3, 2]> (k4)
"""
GROUPED = """
    q4 = Reshape(xq, by_head)
    q = Transpose <perm = [0, 2, 1, 3]> (q4)
    k3 = Slice(xk, first, half, last)  v3 = Slice(xv, first, half, last)
    k5 = Reshape(k3, by_group)  v5 = Reshape(v3, by_group)
    kt = Transpose <perm = [0, 2, 3, 4, 1]> (k5)
    vt = Transpose <perm = [0, 2, 3, 1, 4]> (v5)
    ke = Expand(kt, twice)  ve = Expand(vt, twice)
    k = Reshape(ke, key_shape)  v = Reshape(ve, value_shape)
"""
JOINED = "o = MatMul(p, v)  t = Transpose <perm = [0, 2, 1, 3]> (o)  y = Reshape(t, joined)"
GUARDED = "w = Softmax(m)  bad = IsNaN(w)  p = Where(bad, zero, w)"
SCORES = {
    "scaled after": "s = MatMul(q, k)  m = Div(s, root)  p = Softmax(m)",
    "scaled before": "a = Mul(scale, q)  s = MatMul(a, k)  p = Softmax(s)",
    "split and guarded": "a = Mul(q, scale)  b = Mul(k, scale)  s = MatMul(a, b) "
    f"bias = Where(seen, zero, never)  m = Add(s, bias) {GUARDED}",
    "lowest": "s = MatMul(q, k)  b = Where(seen, zero, lowest)  m = Add(b, s)  p = Softmax(m)",
    "filled": "s = MatMul(q, k)  m = Where(seen, s, far)  p = Softmax(m)",
    "filled, then added": "s = MatMul(q, k)  f = Where(seen, s, far)  m = Add(f, table) "
    "p = Softmax(m)",
    "added, filled, scaled": "s = MatMul(q, k)  a = Sub(s, table)  unseen = Not(seen) "
    "f = Where(unseen, far, a)  m = Mul(f, scale)  p = Softmax(m)",
    "keys first": "a = Transpose <perm = [0, 1, 3, 2]> (k)  b = Transpose <perm = [0, 1, 3, 2]> (q)"
    "s = MatMul(a, b)  m = Transpose <perm = [0, 1, 3, 2]> (s)  p = Softmax(m)",
    "heads as a batch": "a = Reshape(q, flat_q)  b = Reshape(k, flat_k)  f = MatMul(a, b) "
    "s = Reshape(f, square)  m = Where(seen, s, far)  p = Softmax(m)",
}
CONSTANTS = {
    "by_head": ints(0, 0, 4, 6),
    "by_group": ints(0, 0, 2, 1, 6),
    "in_three": ints(0, 0, 3, 4, 6),
    "twice": ints(1, 1, 2, 1, 1),
    "key_shape": ints(0, 4, 6, TOKENS),
    "value_shape": ints(0, 4, TOKENS, 6),
    "flat_q": ints(-1, TOKENS, 6),
    "flat_k": ints(-1, 6, TOKENS),
    "square": ints(-1, 4, TOKENS, TOKENS),
    "joined": ints(0, 0, WIDTH),
    "first": ints(0),
    "half": ints(WIDTH // 2),
    "last": ints(2),
    "root": np.float32(6**0.5),
    "scale": np.float32(0.6),
    "zero": np.float32(0),
    "far": np.float32(-20),
    "lowest": LOWEST,
    "never": np.float32(-np.inf),
    "table": (4, TOKENS, TOKENS),
}
QKV = ["xq", "xk", "xv"]


def attention_file(folder, *parts, more=""):
    body = " ".join(parts)
    tokens = ", ".join(f"float[1, {TOKENS}, {WIDTH}] {name}" for name in QKV)
    ends = (
        f"({tokens}, bool[1, 1, {TOKENS}, {TOKENS}] seen) => (float[1, {TOKENS}, {WIDTH}] y{more})"
    )
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return write(folder, build(f"{ends} {{ {body} }}", **used))


def attention_inputs(samples, hides_a_row):
    seen = np.tri(TOKENS, dtype=bool) & (normal(samples, 1, TOKENS, TOKENS) < 1)
    seen[..., 0] = True
    seen[0, 0, 3] = not hides_a_row
    return [*(normal(samples, TOKENS, WIDTH, seed=seed) for seed in range(3)), seen]


def assert_like_onnxruntime(path, inputs):
    actual = circlet.Session(circlet.load(path), 1).run(*inputs)
    for ours, theirs in zip(actual, run_onnxruntime(path, *inputs), strict=True):
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
        assert_close(np.nan_to_num(ours), np.nan_to_num(theirs))


@pytest.mark.parametrize(
    ("heads", "scores"),
    [
        pytest.param(GROUPED, "split and guarded", id="grouped"),
        pytest.param(PACKED, "scaled before", id="packed", marks=slow),
        *(pytest.param(HEADS, name, id=name, marks=slow) for name in SCORES),
    ],
)
def test_attention_is_found_and_reads_its_heads_where_they_lie(heads, scores, tmp_path, compiled):
    path = attention_file(tmp_path, heads, SCORES[scores], JOINED)
    assert_like_onnxruntime(path, attention_inputs(1, hides_a_row=True))
    assert compiled[0].count("attention") == 1
    assert {"softmax", "matmul", "transpose", "slice", "broadcast"}.isdisjoint(compiled[0])
    # Spelled out, the gradient of a guarded row is NaN.
    inputs = attention_inputs(3, hides_a_row="guarded" not in scores)
    assert_like_float64(circlet.load(path), inputs, QKV)
    assert compiled[-1].count("attention_gradient") == 1
    assert heads != HEADS or "transpose" not in compiled[-1]


@slow
def test_a_row_without_keys_is_nan_as_in_onnxruntime(tmp_path, compiled):
    scores = "s = MatMul(q, k)  m = Where(seen, s, never)  p = Softmax(m)"
    path, inputs = attention_file(tmp_path, HEADS, scores, JOINED), attention_inputs(1, True)
    assert np.isnan(run_onnxruntime(path, *inputs)[0][0, 3]).all()
    assert_like_onnxruntime(path, inputs)
    assert "attention" in compiled[0]


@slow
def test_both_operands_may_be_transposed(tmp_path, compiled):
    turned = """a = Transpose <perm = [0, 1, 3, 2]> (v)  b = Transpose <perm = [0, 1, 3, 2]> (p)
        o = MatMul(a, b)  t = Transpose <perm = [0, 3, 1, 2]> (o)  y = Reshape(t, joined)"""
    path = attention_file(tmp_path, HEADS, SCORES["scaled after"], turned)
    assert_like_float64(circlet.load(path), attention_inputs(2, False), QKV)
    assert "attention_gradient" in compiled[-1]


@slow
@pytest.mark.parametrize("read", ["m", "p"])
def test_scores_with_another_reader_stay_spelled_out(read, tmp_path, compiled):
    more = f", float[1, 4, {TOKENS}, {TOKENS}] {read}"
    path = attention_file(tmp_path, HEADS, SCORES["scaled after"], JOINED, more=more)
    assert_like_onnxruntime(path, attention_inputs(1, False))
    assert "attention" not in compiled[0]


@slow
@pytest.mark.parametrize("learned", ["table", "scale"])
def test_a_mask_or_a_scale_that_learns_stays_spelled_out(learned, tmp_path, compiled):
    path = attention_file(tmp_path, HEADS, SCORES["added, filled, scaled"], JOINED)
    assert_like_float64(circlet.load(path), attention_inputs(2, False), [*QKV, learned])
    assert "attention" not in compiled[-1]


def one_head(queries, keys, depth):
    net = Net()
    q, k, v = (net.input(1, length, depth) for length in (queries, keys, keys))
    scores = net.op("BATCH_MATMUL", q, k, adjoint_rhs=True)
    masked = net.op("ADD", scores, net.constant(np.triu(np.full((queries, keys), -np.inf), 1)))
    return net.model(net.op("BATCH_MATMUL", net.op("SOFTMAX", masked, beta=0.25), v))


@slow
@pytest.mark.parametrize(
    ("sizes", "is_fused"),
    [((128, 128, 8), True), ((2, 128, 8), False), ((32, 32, 160), False), ((131, 131, 8), False)],
    ids=["in parts", "few queries", "deep", "one thread would idle"],
)
def test_the_shape_decides_how_a_gradient_is_computed(sizes, is_fused, compiled):
    model = one_head(*sizes)
    assert_like_float64(model, random_batch(model.inputs, 1), ["x0", "x1", "x2"])
    assert ("attention_gradient" in compiled[-1]) == is_fused


CENTRED = "m = ReduceMean <axes = [-1]> (x)  c = Sub(x, m) "
SPREAD = "v = ReduceMean <axes = [-1]> (s)  e = Add(v, epsilon)  r = Sqrt(e) "
NORMS = {
    "operator": "y = LayerNormalization(x, gain, bias)",
    "over two axes": "y = LayerNormalization <axis = 1> (x, gains, biases)",
    "residual": "n = LayerNormalization(x, gain, bias)  y = Add(n, x)",
    "read before": "a = Sin(x)  n = LayerNormalization(x, gain, bias)  y = Add(n, a)",
    "old opset": f"{CENTRED} s = Pow(c, two) {SPREAD} n = Div(c, r) "
    "g = Mul(n, gain)  y = Add(g, bias)",
    "rms": f"s = Pow(x, two) {SPREAD} i = Div(one, r)  n = Mul(x, i)  y = Mul(gain, n)",
    "keras 2": f"{CENTRED} s = Mul(c, c) {SPREAD} i = Reciprocal(r)  g = Mul(i, gain) "
    "a = Mul(x, g)  o = Mul(m, g)  b = Sub(bias, o)  y = Add(a, b)",
    "keras 3": f"{CENTRED} s = Mul(c, c) {SPREAD} i = Reciprocal(r)  g = Mul(i, gain) "
    "a = Mul(x, g)  n = Neg(m)  o = Mul(n, g)  b = Add(o, bias)  y = Add(a, b)",
    "corrected": f"{CENTRED} s = Mul(c, c)  v = ReduceMean <axes = [-1]> (s) "
    "d = ReduceMean <axes = [-1]> (c)  dd = Mul(d, d)  w = Sub(v, dd)  u = Relu(w) "
    "e = Add(u, epsilon)  r = Sqrt(e)  i = Reciprocal(r)  g = Mul(i, gain)  y = Mul(c, g)",
    "gain by row": f"{CENTRED} s = Mul(c, c) {SPREAD} n = Div(c, r)  y = Mul(n, column)",
}
LOOKALIKES = {
    "uncentred": f"{CENTRED} s = Mul(c, c) {SPREAD} y = Div(x, r)",
    "inverted": f"s = Mul(x, x) {SPREAD} a = Div(r, x)  y = Atan(a)",
    "other axis": "s = Mul(x, x)  v = ReduceMean <axes = [-1], keepdims = 0> (s) "
    "e = Add(v, epsilon)  r = Sqrt(e)  y = Div(x, r)",
    "offset added": f"{CENTRED} s = Mul(c, c) {SPREAD} a = Div(x, r) o = Div(m, r) y = Add(a, o)",
}


def norm_file(folder, body, rows, width):
    constants = {
        **dict.fromkeys(["gain", "bias"], (width,)),
        **dict.fromkeys(["gains", "biases"], (rows, width)),
        "column": (rows, 1),
        "epsilon": np.float32(1e-3),
        "one": np.float32(1),
        "two": np.float32(2),
    }
    words = body.replace(",", " ").replace("(", " ").replace(")", " ").split()
    used = {name: value for name, value in constants.items() if name in words}
    ends = f"(float[1, {rows}, {width}] x) => (float[1, {rows}, {width}] y)"
    learned = [name for name, value in used.items() if isinstance(value, tuple)]
    return write(folder, build(f"{ends} {{ {body} }}", **used)), ["x", *learned]


@pytest.mark.parametrize(
    "name", ["keras 3", *(pytest.param(name, marks=slow) for name in NORMS if name != "keras 3")]
)
def test_norms_are_found(name, tmp_path, compiled):
    path, wrt = norm_file(tmp_path, NORMS[name], 19, 19)
    assert_like_onnxruntime(path, [normal(1, 19, 19)])
    assert compiled[0].count("normalize") == 1 and "sum" not in compiled[0]
    assert_like_float64(circlet.load(path), [normal(3, 19, 19) + 1], wrt)
    assert compiled[-1].count("normalize_gradient") == 1


@slow
@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_norm_is_left(name, tmp_path, compiled):
    path, _ = norm_file(tmp_path, LOOKALIKES[name], 9, 9)
    assert_like_onnxruntime(path, [normal(1, 9, 9) + 1])
    assert "normalize" not in compiled[0]


@slow
@on_every_isa
@pytest.mark.parametrize(
    ("name", "rows", "width"), [("residual", 1, 3), ("rms", 37, 96), ("residual", 2, 4501)]
)
def test_norm_kernels_match_numpy(name, rows, width, isa, tmp_path):
    path, wrt = norm_file(tmp_path, NORMS[name], rows, width)
    assert_like_float64(circlet.load(path), [normal(2, rows, width)], wrt)


def test_a_large_mean_costs_the_variance_no_digits(tmp_path):
    """These values and their mean are exact in float32, but their squares are not."""
    path, wrt = norm_file(tmp_path, NORMS["operator"], 2, 64)
    x = np.float32(4096 + np.round(4 * normal(1, 2, 64)) / 4)
    assert_like_float64(circlet.load(path), [x], wrt, tolerance=1e-6)


def activated(kind, size):
    net = Net()
    x = net.input(1, size)
    if kind == "silu":
        return net.model(net.op("MUL", net.op("LOGISTIC", x), x))
    return net.model(net.op("GELU", x, approximate=kind == "tanh"))


@on_every_isa
@pytest.mark.parametrize("kind", ["erf", "tanh", "silu"])
def test_smooth_activations_are_accurate_over_their_range(kind, isa, compiled):
    x = np.float32([[*np.linspace(-12, 12, 4099), -1e4, -100, 0, 100, 1e4]])
    exact = Float64Model(model := activated(kind, x.size))
    (y,) = circlet.Session(model).run(x)
    np.testing.assert_allclose(y, exact.run([x])[0], rtol=3e-7, atol=5e-7)
    slope = circlet.vjp(model, [x], [np.ones_like(x)], "x0")["x0"]
    np.testing.assert_allclose(slope, exact.vjp([x], [np.ones_like(x)])["x0"], rtol=0, atol=5e-7)
    assert "smooth_relu" in compiled[-1]


def block(tokens):
    """In Circle's operators, with the norm as TensorFlow writes it."""
    net = Net()
    x, last = net.input(1, tokens, 16), net.ints([-1])
    mean = net.op("MEAN", x, last, keep_dims=True)
    variance = net.op("MEAN", net.op("SQUARED_DIFFERENCE", x, mean), last, keep_dims=True)
    factor = net.op(
        "MUL", net.op("RSQRT", net.op("ADD", variance, net.constant(1e-3))), net.weight(16)
    )
    offset = net.op("SUB", net.weight(16), net.op("MUL", mean, factor))
    normalized = net.op("ADD", net.op("MUL", x, factor), offset)
    by_head = net.ints([0, 2, 1, 3])
    q, k, v = (
        net.op("TRANSPOSE", net.reshape(net.dense(normalized, 16, False), 1, tokens, 2, 8), by_head)
        for _ in "qkv"
    )
    weights = net.op("SOFTMAX", net.op("BATCH_MATMUL", q, k, adjoint_rhs=True), beta=0.35)
    mixed = net.op("TRANSPOSE", net.op("BATCH_MATMUL", weights, v), by_head)
    hidden = net.op("GELU", net.dense(net.reshape(mixed, tokens, 16), 32))
    return net.model(net.op("ADD", net.reshape(net.dense(hidden, 16), 1, tokens, 16), x))


@slow
def test_a_tflite_block_runs_as_in_litert(tmp_path, compiled):
    circlet.save(block(24), path := tmp_path / "block.tflite")
    model = circlet.load(path)
    inputs = random_batch(model.inputs, 3)
    assert_close(circlet.Session(model).run(*inputs)[0], run_litert(path, inputs)[0])
    assert_like_float64(model, inputs, list(model.parameters))
    assert {"attention", "normalize", "smooth_relu"} <= set(compiled[-1])


@slow
def test_memory_grows_with_the_tokens_and_not_with_their_square():
    settings = {"loss": "mse", "batch_size": 1, "threads": 1}
    short, long = (circlet.plan(block(tokens), **settings) for tokens in (1024, 4096))
    assert long.workspace_bytes <= 4 * short.workspace_bytes


@slow
def test_the_smallest_budget_changes_only_rounding():
    model, settings = block(150), {"loss": "mse", "batch_size": 2, "optimizer": circlet.SGD(0.1)}
    x, y = normal(2, 150, 16), normal(2, 150, 16, seed=1)
    least = circlet.plan(model, **settings).smallest_bytes
    free, tight = (circlet.Trainer(model, **settings, memory=each) for each in (None, least))
    for _ in range(3):
        assert tight.step(x, y) == pytest.approx(free.step(x, y), rel=1e-5)


@slow
@pytest.mark.parametrize("tokens", [4, 64])
def test_scratch_does_not_raise_the_smallest_budget(tokens, monkeypatch):
    fused = circlet.plan(block(tokens), loss="mse", threads=1).smallest_bytes
    monkeypatch.setitem(STAGES, "patterns", lambda step: step)
    assert fused <= circlet.plan(block(tokens), loss="mse", threads=1).smallest_bytes


@slow
def test_an_export_stays_spelled_out(compiled):
    circlet.plan(block(24), loss="mse", target="cortex-m4")
    assert compiled and all(
        {"attention", "normalize", "smooth_relu"}.isdisjoint(s) for s in compiled
    )
