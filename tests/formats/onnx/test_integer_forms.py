"""The QOperator and dynamic forms: running, training and saving, with onnxruntime as the oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import circlet
from support.integer_forms import DYNAMIC, STATIC, in_form, transformer
from support.onnx_models import build, initializers, normal, run_onnxruntime, write
from support.oracles import assert_close, run_litert
from support.qdq_models import branching_cnn, mlp, quantized, samples

X, LABELS = samples()
IDS = np.random.default_rng(0).integers(0, 6, (64, 5)) + 6 * LABELS[:, None]
SOME_STEPS = 0.02
"""Of the largest output. A last bit of float32 can tip a rounding, by 1/255 of its range."""


def one_by_one(path, x):
    """As a deployed model sees its samples."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without VNNI its products of uint8 and int8 could saturate. Files all in int8 fail with this.
    is_signed = all(values.dtype != np.uint8 for values in initializers(onnx.load(path)).values())
    if not (is_signed and "QuantizeLinear" in operators(path)):
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: sample[None]})[0] for sample in x])


def run(model, x):
    return circlet.Session(model, threads=1).run(x)[0]


def assert_agrees(model, path, x):
    expected = one_by_one(path, x)
    assert np.abs(run(model, x) - expected).max() <= SOME_STEPS * np.abs(expected).max()
    return expected


def trained(model, x, rate=0.03, epochs=15, y=LABELS, **settings):
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(rate), threads=1, **settings)
    trainer.fit(x, y, epochs=epochs)
    return trainer.model


def saved(model, folder):
    circlet.save(model, folder / "saved.onnx")
    return folder / "saved.onnx"


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def accuracy(scores):
    return np.mean(scores.argmax(1) == LABELS)


NETWORKS = {"cnn": (branching_cnn, X), "mlp": (mlp, X), "transformer": (transformer, IDS)}
FAST = [("cnn", "static_channels"), ("transformer", "dynamic_uint8_columns")]


def each(networks, forms):
    pairs = [(network, form) for network in networks for form in forms]
    cases = [pytest.param(*pair, marks=() if pair in FAST else pytest.mark.slow) for pair in pairs]
    return pytest.mark.parametrize(("network", "form"), cases)


@each(NETWORKS, DYNAMIC | STATIC)
def test_runs_trains_and_saves_in_its_own_form(network, form, tmp_path):
    make, x = NETWORKS[network]
    path = in_form(tmp_path, make(), x, form)
    model = circlet.load(path)
    assert accuracy(assert_agrees(model, path, x)) < 0.6
    assert len(model.parameters) == len(
        [v for v in initializers(make()).values() if v.dtype == "f"]
    )
    assert onnx.load(saved(trained(model, x, 0, 1), tmp_path)) == onnx.load(path)

    tuned = trained(model, x)
    result = saved(tuned, tmp_path)
    assert accuracy(assert_agrees(tuned, result, x)) > 0.95
    assert operators(result) == operators(path)
    assert_agrees(circlet.load(result), result, x)


@each(["cnn", "transformer"], ["dynamic_uint8_columns", "dynamic_fused", "static_channels"])
def test_a_wider_head_keeps_the_old_scores_and_learns_by_lora(network, form, tmp_path):
    make, x = NETWORKS[network]
    path = in_form(tmp_path, make(), x, form)
    wider = circlet.replace_head(circlet.load(path), 6, keep=True)
    scores = one_by_one(saved(wider, tmp_path), x)
    assert scores.shape == (len(x), 6)
    assert operators(tmp_path / "saved.onnx") == operators(path)
    assert_close(scores[:, :4], one_by_one(path, x))
    tuned = trained(wider, x, epochs=30, trainable="lora:2,last:1")
    assert accuracy(assert_agrees(tuned, saved(tuned, tmp_path), x)) > 0.9


@pytest.mark.parametrize(
    ("form", "reach"),
    [
        ("dynamic_7_bit_columns", 63),
        pytest.param("dynamic", 127, marks=pytest.mark.slow),
        pytest.param(QuantFormat.QDQ, 63, marks=pytest.mark.slow),
        pytest.param(QuantFormat.QOperator, 63, marks=pytest.mark.slow),
    ],
)
def test_a_new_head_keeps_the_bits_of_the_file(form, reach, tmp_path):
    if form in DYNAMIC:
        path = in_form(tmp_path, mlp(), X, form)
    else:
        options = {"activation_type": QuantType.QUInt8, "reduce_range": True}
        path = quantized(tmp_path, mlp(), X[:16], form, **options)
    fresh = circlet.replace_head(circlet.load(path), 6)
    for model in (fresh, circlet.load(saved(fresh, tmp_path))):
        tuned = trained(model, X, trainable="last:1")
        result = saved(tuned, tmp_path)
        (head,) = (
            a for a in initializers(onnx.load(result)).values() if 6 in a.shape[:2] * (a.ndim > 1)
        )
        assert np.abs(head).max() == reach
        assert_agrees(tuned, result, X)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dynamic", "static"])
def test_finetune_adds_a_head(form, tmp_path):
    path = in_form(tmp_path, branching_cnn(), X, form)
    result = circlet.finetune(path, (X, LABELS % 2), add_head=2, threads=1)
    scores = one_by_one(saved(result.model, tmp_path), X)
    assert np.mean(scores.argmax(1) == LABELS % 2) > 0.9
    assert operators(tmp_path / "saved.onnx")[: len(operators(path))] == operators(path)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dynamic_7_bit_columns", "static_channels"])
def test_checkpoints_skeletons_and_conversion(form, tmp_path):
    model = circlet.load(in_form(tmp_path, branching_cnn(), X, form))
    first, second = (circlet.Trainer(model, optimizer=circlet.Adam(0.03)) for _ in range(2))
    first.fit(X, LABELS, epochs=2)
    first.save_checkpoint(tmp_path / "checkpoint")
    second.load_checkpoint(tmp_path / "checkpoint")
    assert onnx.load(saved(first.model, tmp_path)) == onnx.load(saved(second.model, tmp_path))
    expected = one_by_one(tmp_path / "saved.onnx", X)

    weights, skeleton = tmp_path / "w.safetensors", tmp_path / "skeleton.onnx"
    circlet.save(circlet.strip(first.model, weights), skeleton)
    bound = saved(circlet.load(skeleton, weights), tmp_path)
    np.testing.assert_array_equal(one_by_one(bound, X), expected)

    circlet.save(circlet.optimize(first.model), tmp_path / "model.tflite")
    (in_litert,) = run_litert(tmp_path / "model.tflite", [X[:1]])
    assert np.abs(in_litert - expected[:1]).max() <= SOME_STEPS * np.abs(expected).max()


ROUNDING = """(float[{rows},37] x) => (float[{rows},37] y) {{
    q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)
}}"""


def test_each_sample_is_rounded_on_its_own_range(tmp_path):
    path = write(tmp_path, build(ROUNDING.format(rows="N")))
    ties = np.linspace(-127.5, 127.5, 37, dtype=np.float32)
    noise = normal(37)
    x = np.stack([noise, 100 * noise, np.abs(noise) + 1, -np.abs(noise) - 1, 0 * noise, ties])
    model = circlet.load(path)
    np.testing.assert_array_equal(run(model, x), one_by_one(path, x))
    np.testing.assert_array_equal(circlet.vjp(model, [x], [x + 1], ["x"])["x"], x + 1)


def test_a_fixed_batch_shares_its_range(tmp_path):
    path = write(tmp_path, build(ROUNDING.format(rows=2)))
    model, x = circlet.load(path), normal(4, 37) * np.float32([[1], [50], [1], [1]])
    expected = np.concatenate([run_onnxruntime(path, pair)[0] for pair in (x[:2], x[2:])])
    np.testing.assert_array_equal(run(model, x), expected)
    with pytest.raises(circlet.DataError, match="multiples of 2"):
        run(model, x[:3])


def dynamic_product(nodes, **constants):
    text = f"""(float[N,4] x) => (float[N,3] y) {{
        q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, z)  {nodes}
    }}"""
    return build(text, w=np.int8(40 * normal(4, 3)), **constants)


@pytest.mark.parametrize(
    "scaling",
    ["y = Mul(f, s)", "g = Mul(k, f)  y = Mul(g, s)", "both = Mul(k, s)  y = Mul(both, f)"],
)
def test_scales_may_follow_in_any_order_or_lack(scaling, tmp_path):
    scales = {"k": np.float32([[1, 2, 3]])} if "k" in scaling else {}
    path = write(tmp_path, dynamic_product(f"f = Cast<to=1>(i)  {scaling}", **scales))
    model, x = circlet.load(path), normal(8, 4)
    before = assert_agrees(model, path, x)
    assert onnx.load(saved(model, tmp_path)) == onnx.load(path)
    values = circlet.Trainer(model).get_weights()["w"]
    larger = model.with_weights({model.parameters["w"]: 10 * values})
    after = assert_agrees(larger, saved(larger, tmp_path), x)
    onnx.checker.check_model(tmp_path / "saved.onnx", full_check=True)
    assert np.abs(after - 10 * before).max() <= SOME_STEPS * np.abs(after).max()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Cast<to=1>(i)", "MatMulInteger.*multiplied by its scales"),
        ("f = Cast<to=1>(i)  g = Mul(f, s)  y = Add(g, s)", "Add.*stay together"),
    ],
)
def test_integers_without_a_real_meaning_load_save_and_say_so(nodes, message, tmp_path):
    path = write(tmp_path, dynamic_product(nodes))
    model = circlet.load(path)
    assert onnx.load(saved(model, tmp_path)) == onnx.load(path)
    with pytest.raises(circlet.CircletError, match=message):
        run(model, normal(1, 4))


STATIC_NODES = {
    "y = Mul(a, a)": "QLinearMul",
    "y = LeakyRelu<alpha=0.3>(a)": "QLinearLeakyRelu",
    "y = Softmax<axis=1>(a)": "QLinearSoftmax",
    "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)": "QLinearAveragePool",
    "c = Greater(x, zero)  y = Where(c, a, x)": "QLinearWhere",
    "p = Pad(a, pads)  y = Sigmoid(p)": "QLinearSigmoid",
    "y = Pad(a, pads, half)": "Pad",
    'y = Pad<mode="reflect">(a, pads)': "Pad",
    'y = Resize<mode="nearest">(a, , twice)': "Resize",
    'y = Resize<mode="linear">(a, , twice)': "Resize",
    "b, c, d = Split<axis=1>(a)  y = Add(b, d)": "QLinearAdd",
}


@pytest.mark.slow
@pytest.mark.parametrize("nodes", STATIC_NODES)
def test_operators_on_bytes_follow_widening_ranges(nodes, tmp_path):
    constants = {"zero": 0, "half": 0.5, "twice": [1, 1, 2, 2]}
    constants = {name: np.float32(value) for name, value in constants.items() if name in nodes}
    if "pads" in nodes and "Pad" in nodes:
        constants["pads"] = np.array([0, 0, 1, 2, 0, 0, 2, 0])
    text = f"(float[N,3,8,8] x) => (float[N,?,?,?] y) {{ a = Conv(x, w, bias)  {nodes} }}"
    proto = build(text, w=(3, 3, 1, 1), bias=(3,), **constants)
    options = {"extra_options": {"ForceQuantizeNoInputCheck": True}, **STATIC["static_channels"]}
    path = quantized(tmp_path, proto, X[:16], QuantFormat.QOperator, **options)
    assert STATIC_NODES[nodes] in operators(path)
    model = circlet.load(path)
    before = assert_agrees(model, path, X)
    assert onnx.load(saved(model, tmp_path)) == onnx.load(path)
    tuned = trained(model, X, 0.01, y=2 * before, loss="mse")
    after = assert_agrees(tuned, saved(tuned, tmp_path), X)
    assert np.square(after - 2 * before).mean() < np.square(before).mean()


@pytest.mark.slow
def test_qgemm_with_a_factor_and_a_float_output(tmp_path):
    text = """(float[N,4] x) => (float[N,3] y) {
        q = QuantizeLinear(x, s, z)  y = com.microsoft.QGemm<alpha=0.5>(q, s, z, w, k, zeros, b)
    }"""
    weights = {"w": np.int8(40 * normal(4, 3)), "b": np.int32([900, -700, 300])}
    scales = {"s": np.float32(0.03), "k": np.float32([0.01, 0.02, 0.03])}
    proto = build(text, **weights, **scales, z=np.uint8(128), zeros=np.zeros(3, np.int8))
    path, x = write(tmp_path, proto), normal(64, 4)
    model = circlet.load(path)
    target = 3 * assert_agrees(model, path, x)
    tuned = trained(model, x, 0.1, 50, y=target, loss="mse")
    after = assert_agrees(tuned, saved(tuned, tmp_path), x)
    assert np.abs(after - target).max() < 0.1 * np.abs(target).max()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dynamic", "dynamic_uint8_columns"])
def test_fused_attention_and_embeddings(form, tmp_path):
    proto = build(
        """(int32[N,5] ids) => (float[N,4] y) {
            e, lengths = com.microsoft.EmbedLayerNormalization(
                ids, ids, words, places, segments, gain, shift
            )
            a = com.microsoft.Attention<num_heads=2>(e, joined, joined_bias)
            m = ReduceMean<axes=[1], keepdims=0>(a)  y = MatMul(m, head)
        }""",
        words=(24, 8),
        places=(5, 8),
        segments=(24, 8),
        gain=(8,),
        shift=(8,),
        joined=(8, 24),
        joined_bias=(24,),
        head=(8, 4),
    )
    path, x = in_form(tmp_path, proto, IDS, form), np.int32(IDS)
    assert {"QAttention", "QEmbedLayerNormalization"} < set(operators(path))
    model = circlet.load(path)
    assert_agrees(model, path, x)
    assert len(model.parameters) == 8
    tuned = trained(model, x)
    assert accuracy(assert_agrees(tuned, saved(tuned, tmp_path), x)) > 0.95
    assert operators(tmp_path / "saved.onnx") == operators(path)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dynamic", "dynamic_7_bit_columns"])
@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
def test_an_lstm_rounds_its_input_and_each_state(direction, count, form, tmp_path):
    proto = build(
        f"""(float[N,24,8] x) => (float[N,4] y) {{
            t = Transpose<perm=[1,0,2]>(x)
            all, last = LSTM<hidden_size=6, direction="{direction}">(t, w, r, b)
            m = Transpose<perm=[1,0,2]>(last)  f = Flatten(m)  y = MatMul(f, head)
        }}""",
        w=(count, 24, 8),
        r=(count, 24, 6),
        b=(count, 48),
        head=(6 * count, 4),
    )
    proto.graph.node[1].output[0] = ""
    x = X.reshape(-1, 24, 8)
    path = in_form(tmp_path, proto, x, form)
    assert "DynamicQuantizeLSTM" in operators(path)
    model = circlet.load(path)
    differences = np.abs(run(model, x) - assert_agrees(model, path, x))
    assert np.median(differences) < 1e-5  # without the rounding, none would be
    assert onnx.load(saved(trained(model, x, 0, 1), tmp_path)) == onnx.load(path)
    tuned = trained(model, x, epochs=30)
    assert accuracy(assert_agrees(tuned, saved(tuned, tmp_path), x)) > 0.9
    old, new = (initializers(onnx.load(each)) for each in (path, tmp_path / "saved.onnx"))
    assert all((old[name] != new[name]).any() for name in ("w_quantized", "r_quantized"))
    assert operators(tmp_path / "saved.onnx") == operators(path)
