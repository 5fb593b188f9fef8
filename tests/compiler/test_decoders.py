"""What a language model's step becomes: its kernels, its gradients, and its memory."""

import tracemalloc

import numpy as np
import pytest

import circlet
from circlet.compiler.graph import legalize, repeats
from circlet.compiler.memory import budget
from circlet.compiler.patterns import causal_masks
from circlet.compiler.pipeline import STAGES
from support.arm.marks import on_every_isa
from support.decoders import write_decoder
from support.net import Net, random_batch
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import Float64Model, assert_close

LOWEST = np.finfo(np.float32).min
TOKENS = 20
INPUTS = ("input_ids", "attention_mask")
AGES = np.subtract.outer(np.arange(TOKENS), np.arange(TOKENS))


@pytest.fixture
def compiled(monkeypatch):
    """The nodes of each step that is compiled, before they are fused."""
    steps, legalize = [], STAGES["legalize"]

    def watched(graph):
        steps.append(graph.graph.nodes)
        return legalize(graph)

    monkeypatch.setitem(STAGES, "legalize", watched)
    return steps


def named(nodes, op):
    return [node for node in nodes if node.op == op]


def assert_like_float64(model, inputs, wrt):
    """The float64 model stays spelled out."""
    exact = Float64Model(model, [name for name in wrt if name in model.parameters])
    expected = exact.run(inputs)
    for actual, wanted in zip(circlet.Session(model, 2).run(*inputs), expected, strict=True):
        assert_close(actual, wanted)
    cotangents = [normal(*y.shape, seed=7) for y in expected]
    gradients = exact.vjp(inputs, cotangents)
    for name, actual in circlet.vjp(model, inputs, cotangents, wrt, 2).items():
        assert_close(actual, gradients[name])


def test_a_decoder_is_its_products_and_a_few_kernels(tmp_path, compiled):
    model = circlet.load(write_decoder(tmp_path / "model.onnx", layers=1))
    ids = np.random.default_rng(0).integers(0, 96, (2, 8))
    assert_like_float64(model, [ids, np.ones_like(ids)], list(model.parameters))
    nodes = compiled[-1]
    counts = {"attention": 1, "rotate": 4, "gated_unit": 1, "normalize": 3, "softmax": 0}
    assert {op: len(named(nodes, op)) for op in counts} == counts
    (attention,) = named(nodes, "attention")
    assert attention.attrs["is_causal"] and not attention.attrs["masks"]


def trained(path, length=24, **settings):
    """The plan of a step, and the weights after two."""
    model = circlet.with_input_shapes(circlet.load(path), dict.fromkeys(INPUTS, (1, length)))
    trainer = circlet.Trainer(
        model,
        loss="next_token",
        trainable="lora:2",
        optimizer="sgd",
        batch_size=1,
        threads=1,
        **settings,
    )
    ids = np.random.default_rng(0).integers(0, 96, (1, length))
    for _ in range(2):
        trainer.step(ids)
    return trainer.plan, trainer.get_weights()


def assert_alike(weights, others):
    for name, values in weights.items():
        assert np.any(values)
        assert_close(others[name], values)


def test_a_large_step_repeats_cheap_results_and_copies_no_weight(tmp_path, monkeypatch):
    path = write_decoder(tmp_path / "model.onnx", layers=3)
    plain, expected = trained(path)
    monkeypatch.setattr(repeats, "WORTH_REPEATING", 0)
    monkeypatch.setattr(legalize, "MOST_WEIGHTS_COPIED", 0)
    lean, actual = trained(path)
    assert_alike(expected, actual)
    assert lean.activation_bytes < 0.85 * plain.activation_bytes
    tables = 2 * 24 * 16 * 4  # the rotary embedding's
    assert lean.prepared_bytes < 2 * tables < plain.prepared_bytes / 20


def test_a_long_step_under_a_budget_is_compiled_once(tmp_path, monkeypatch, compiled):
    path = write_decoder(tmp_path / "model.onnx", layers=4)
    monkeypatch.setattr(legalize, "MOST_WEIGHTS_COPIED", 0)
    monkeypatch.setattr(budget, "LONG_STEP_CALLS", 100)
    plain, expected = trained(path, 64)
    compiled.clear()
    memory = plain.ram_bytes - plain.activation_bytes // 3
    lean, actual = trained(path, 64, memory=memory)
    assert_alike(expected, actual)
    assert lean.ram_bytes <= memory and lean.repeated_flops
    assert sum(bool(named(nodes, "attention_gradient")) for nodes in compiled) == 1


def lora_plan(path, trainable="lora:8", **options):
    sized = circlet.with_input_shapes(circlet.load(path), dict.fromkeys(INPUTS, (1, 32)))
    options |= {"loss": "next_token", "batch_size": 1, "threads": 1}
    return circlet.plan(sized, trainable=trainable, **options)


def test_lean_policies_alone_give_a_long_steps_smallest_budget(tmp_path, monkeypatch, compiled):
    path = write_decoder(tmp_path / "model.onnx", int4=True)
    expected, with_all_policies = lora_plan(path).smallest_bytes, len(compiled)
    compiled.clear()
    monkeypatch.setattr(budget, "LONG_STEP_CALLS", 1)
    assert lora_plan(path).smallest_bytes == expected
    assert len(compiled) < with_all_policies


def test_too_small_a_budget_for_lora_advises_lora_on_fewer_layers(tmp_path):
    path = write_decoder(tmp_path / "model.onnx")
    memory = lora_plan(path).smallest_bytes * 3 // 4
    with pytest.raises(circlet.BudgetError, match=r"with trainable='last:\d+@lora:8'$") as refusal:
        lora_plan(path, memory=memory)
    assert lora_plan(path, str(refusal.value).split("'")[-2], memory=memory).ram_bytes <= memory


def test_memory_grows_no_faster_than_the_length(tmp_path):
    model = circlet.load(write_decoder(tmp_path / "model.onnx", layers=1, positions=4096))

    def ram_bytes(length):
        sized = circlet.with_input_shapes(model, dict.fromkeys(INPUTS, (1, length)))
        return circlet.plan(sized, loss="next_token", trainable="lora:2", batch_size=1).ram_bytes

    tracemalloc.start()
    longest, (_, while_compiling) = ram_bytes(4096), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert longest <= 4 * ram_bytes(1024)
    assert while_compiling < 4096**2


def masked_attention(folder, scores, **constants):
    ends = ", ".join(f"float[1, 2, {TOKENS}, 4] {name}" for name in "qkv")
    nodes = f"""t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)  {scores}
        p = Softmax(m)  y = MatMul(p, v)"""
    return write(folder, build(f"({ends}) => (float[] y) {{ {nodes} }}", **constants))


def added(seen, hidden=LOWEST):
    return "m = Add(s, bias)", {"bias": np.float32(np.where(seen, 0, hidden))}


def with_flipped(seen, row, column):
    flipped = seen.copy()
    flipped[row, column] ^= True
    return flipped


COUNTED = {"i": np.arange(TOKENS)[:, None], "j": np.arange(TOKENS), "low": np.float32(-1e4)}
MASKS = {
    "lowest": (*added(AGES >= 0), 0),
    "float16": (*added(AGES >= 0, -65504), 0),
    "window": (*added((AGES >= 0) & (AGES < 6), -np.inf), 6),
    "computed": ("seen = GreaterOrEqual(i, j)  m = Where(seen, s, low)", COUNTED, 0),
    "mild": (*added(AGES >= 0, -5), None),
    "a hole": (*added(with_flipped(AGES >= 0, 3, 1)), None),
    "a glimpse": (*added(with_flipped(AGES >= 0, 0, 9)), None),
    "one ahead": (*added(AGES >= -1), None),
    "by head": (*added(np.stack([AGES >= 0, (AGES >= 0) & (AGES < 6)])), None),
    "sloped": ("m = Add(s, bias)", {"bias": np.float32(np.where(AGES >= 0, -AGES, LOWEST))}, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_causal_mask_becomes_the_flag(name, tmp_path, compiled, monkeypatch):
    monkeypatch.setattr(causal_masks, "BAND_VALUES", 3 * TOKENS)
    scores, constants, window = MASKS[name]
    path = masked_attention(tmp_path, scores, **constants)
    inputs = [normal(1, 2, TOKENS, 4, seed=seed) for seed in range(3)]
    (y,) = circlet.Session(circlet.load(path), 1).run(*inputs)
    assert_close(y, run_onnxruntime(path, *inputs)[0])
    (attention,) = named(compiled[-1], "attention")
    assert attention.attrs["is_causal"] == (window is not None) != bool(attention.attrs["masks"])
    assert attention.attrs["window"] == (window or 0)


@pytest.mark.parametrize(
    ("node", "key_width"),
    [
        ("Attention <is_causal = 1, q_num_heads = 4, kv_num_heads = 2, softcap = 2.0>", 8),
        ("com.microsoft.MultiHeadAttention <unidirectional = 1, num_heads = 4>", 16),
    ],
)
def test_fused_causal_attention_gets_the_flag(node, key_width, tmp_path, compiled):
    widths = {"q": 16, "k": key_width, "v": key_width}
    ends = ", ".join(f"float[1, {TOKENS}, {width}] {name}" for name, width in widths.items())
    path = write(tmp_path, build(f"({ends}) => (float[] y) {{ y = {node} (q, k, v) }}", 23))
    inputs = [normal(1, TOKENS, width, seed=seed) for seed, width in enumerate(widths.values())]
    model = circlet.load(path)
    assert_close(circlet.Session(model, 1).run(*inputs)[0], run_onnxruntime(path, *inputs)[0])
    assert_like_float64(model, inputs, list(widths))
    (attention,) = named(compiled[-1], "attention")
    assert attention.attrs["is_causal"] and not attention.attrs["masks"]


def test_a_query_that_sees_no_key_gets_zeros_from_onnxs_attention(tmp_path, compiled):
    ends = ", ".join(f"float[1, 2, {TOKENS}, 4] {name}" for name in "qkv")
    text = f"({ends}, bool[1, 1, {TOKENS}, {TOKENS}] seen) => (float[] y)"
    path = write(tmp_path, build(f"{text} {{ y = Attention(q, k, v, seen) }}", 23))
    qkv = [normal(1, 2, TOKENS, 4, seed=seed) for seed in range(3)]
    inputs = [*qkv, AGES[None, None] > 0]
    (y,) = circlet.Session(circlet.load(path), 1).run(*inputs)
    assert not y[0, :, 0].any() and named(compiled[-1], "attention")
    assert_close(y[0, :, 1:], run_onnxruntime(path, *inputs)[0][0, :, 1:])


def test_capped_scores_are_fused(tmp_path, compiled):
    scores = "a = Div(s, cap)  b = Tanh(a)  c = Mul(b, cap)  m = Add(c, bias)"
    path = masked_attention(tmp_path, scores, cap=np.float32(3), **added(AGES >= 0)[1])
    inputs = [normal(1, 2, TOKENS, 4, seed=seed) for seed in range(3)]
    assert_like_float64(circlet.load(path), inputs, list("qkv"))
    assert [node.attrs["cap"] for node in named(compiled[-1], "attention")] == [3]


@on_every_isa
@pytest.mark.parametrize("mode", [0, 1])
def test_rotation_and_gating_kernels(mode, isa, compiled):
    net = Net()
    x, factor = net.input(1, 3, 5, 38), net.input(1, 3, 5, 38)
    sines, cosines = (net.constant(normal(5, 38, seed=seed), "float32") for seed in (1, 2))
    turned = net.op("ROPE", x, sines, cosines, mode=mode)
    smooth = net.op("GELU", turned) if mode else net.op("MUL", turned, net.op("LOGISTIC", turned))
    net.op("MUL", factor, smooth)
    model = net.model()
    assert_like_float64(model, random_batch(model.inputs, 2), [x.name, factor.name])
    assert len(named(compiled[-1], "rotate")) == 2 and named(compiled[-1], "gated_unit_gradient")


@pytest.mark.parametrize(
    ("turned", "is_rotation"),
    [("n, a", True), ("a, n", False), ("n, b", False), ("b, a", False)],
)
def test_only_a_quarter_turn_is_a_rotation(turned, is_rotation, tmp_path, compiled):
    nodes = f"""a = Slice(x, start, half, last)  b = Slice(x, half, end, last)  n = Neg(b)
        t = Concat <axis = -1> ({turned})  c = Mul(x, cos)  s = Mul(t, sin)  y = Add(c, s)"""
    places = {"start": 0, "half": 3, "end": 6, "last": -1}
    constants = {name: np.int64([value]) for name, value in places.items()}
    text = f"(float[1, 2, 5, 6] x) => (float[] y) {{ {nodes} }}"
    path = write(tmp_path, build(text, cos=(5, 6), sin=(5, 6), **constants))
    x = normal(1, 2, 5, 6)
    assert_close(circlet.Session(circlet.load(path), 1).run(x)[0], run_onnxruntime(path, x)[0])
    assert bool(named(compiled[-1], "rotate")) == is_rotation
