"""Decoders with a cache of keys and values, and other sizes that depend on each other."""

import numpy as np
import onnx
import pytest

import circlet
from support.onnx_branches import decoder, merged, with_symbols
from support.onnx_flow import assert_runs_alike, literal
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close


def feed(new, past):
    mask = np.ones((2, past + new), np.int64)
    mask[1, 1:2] = 0
    return np.arange(2 * new).reshape(2, new) % 9, normal(2, past, 4), mask


def test_a_past_that_is_first_joined_with_nothing_is_a_past(tmp_path):
    proto = decoder()
    join = next(node for node in proto.graph.node if node.op_type == "Concat")
    join.input[0] = "whole"
    proto.graph.node.insert(0, onnx.helper.make_node("Concat", ["past"], ["whole"], axis=1))
    model = circlet.load(write(tmp_path, proto))
    assert [tensor.name for tensor in model.inputs] == ["ids", "attention_mask"]


def trained(model, new=3):
    ids, _, mask = feed(new, 0)
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0.05), threads=1)
    losses = [trainer.step([ids, mask], np.ones((2, new, 4), np.float32)) for _ in range(3)]
    assert losses[-1] < losses[0]
    return trainer.model


@pytest.mark.parametrize(
    ("length", "total"), [("S", "T"), ("S", "P + S"), (1, "T"), (1, "past_sequence_length + 1")]
)
def test_a_decoder_runs_with_a_past_and_without(length, total, tmp_path):
    proto, new = decoder(length, total), 3 if length == "S" else 1
    model = circlet.load(write(tmp_path, proto))
    assert [tensor.name for tensor in model.inputs] == ["ids", "attention_mask"]
    ids, empty, mask = feed(new, 0)
    expected = run_onnxruntime(proto, ids, empty, mask)
    for ours, theirs in zip(circlet.Session(model).run(ids, mask), expected, strict=True):
        assert_close(ours, theirs)
    assert_runs_alike(model, proto, ids, empty, mask)
    assert_runs_alike(model, proto, *feed(new, 4))


def test_training_needs_no_past_and_no_target_for_the_present(tmp_path):
    model = trained(circlet.load(write(tmp_path, decoder())))
    circlet.save(model, path := tmp_path / "trained.onnx")
    assert onnx.load(path).graph.input == decoder().graph.input
    assert_runs_alike(model, path, *feed(2, 3))


def test_training_takes_a_past_whether_empty_or_not(tmp_path):
    model, y = circlet.load(write(tmp_path, decoder())), normal(2, 3, 4)
    ids, _, mask = feed(3, 0)
    losses = [circlet.Trainer(model, loss="mse").step(x, y) for x in ([ids, mask], feed(3, 0))]
    assert losses[0] == losses[1]
    expected = np.square(run_onnxruntime(decoder(), *feed(3, 2))[0] - y).mean()
    assert_close(circlet.Trainer(model, loss="mse").step(feed(3, 2), y), expected)
    assert_close(circlet.evaluate(model, feed(3, 2), y, loss="mse")["loss"], expected)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({"loss": "mse"}, 1),
        ({"loss": ["mse", "mse"]}, 1),
        ({"loss": "mse", "loss_weights": [1, 3]}, 3),
    ],
)
def test_targets_for_the_present_give_it_a_loss(settings, share, tmp_path):
    model, x = circlet.load(write(tmp_path, decoder())), feed(3, 2)
    y, present = run_onnxruntime(decoder(), *x)
    assert_close(circlet.Trainer(model, **settings).step(x, [y + 1, present + 2]), 1.0 + 4 * share)


def test_naming_the_shape_of_a_past_makes_it_an_input(tmp_path):
    model = circlet.load(write(tmp_path, proto := decoder()))
    shapes = {"ids": (1, 2), "past": (1, 3, 4), "attention_mask": (1, 5)}
    fixed = circlet.with_input_shapes(model, shapes)
    assert {tensor.name: tensor.shape for tensor in fixed.inputs} == shapes
    assert_runs_alike(fixed, proto, *feed(2, 3))


def test_what_is_not_called_a_past_stays_an_input(tmp_path):
    model = circlet.load(write(tmp_path, proto := decoder(past="memory")))
    assert [tensor.shape[1] for tensor in model.inputs] == [8, 8, 16]
    assert_runs_alike(model, proto, *feed(2, 3))


def test_a_formula_gives_a_size(tmp_path):
    proto = build(
        """(float[N, A] x, float[N, B] z) => (float[N, B] y) {
            twice = Concat <axis = 1> (x, x) y = Add(twice, z)
        }"""
    )
    model = circlet.load(write(tmp_path, with_symbols(proto, B="2*A")))
    assert [tensor.shape for tensor in model.inputs] == [(1, 8), (1, 16)]


def test_no_size_is_tried_that_makes_a_huge_table(tmp_path, monkeypatch):
    proto = build(
        """(float[N, T] x) => (float[N, 7] y) {
            shape = Shape(x) length = Gather(shape, one) r = Range(zero, length, one)
            column = Unsqueeze(r, second) square = Mul(column, r) wrapped = Mod(square, one)
            picked = Gather <axis = 1> (x, wrapped) y = MatMul(picked, w)
        }""",
        zero=np.int64(0),
        one=np.int64(1),
        second=np.int64([1]),
        w=(7, 7),
    )
    monkeypatch.setattr(circlet.support.limits, "machine_bytes", lambda: 1 << 27)
    with pytest.raises(circlet.ModelError, match="none of those tried fits"):
        circlet.load(write(tmp_path, proto))


@pytest.mark.parametrize("own", ["", f"<{literal('q', 4, 4)}>"], ids=["shared", "repeated"])
def test_both_sides_of_a_merged_decoder_learn(own, tmp_path):
    model = trained(circlet.load(write(tmp_path, merged(own, own))))
    circlet.save(model, path := tmp_path / "trained.onnx")
    ids, _, mask = feed(3, 0)
    first = (ids, normal(2, 1, 4), mask, np.array([False]))
    assert_runs_alike(model, path, *first)
    assert_runs_alike(model, path, *feed(2, 3), np.array([True]))
    with_cache = run_onnxruntime(path, *feed(3, 0), np.array([True]))
    assert_close(with_cache[0], run_onnxruntime(path, *first)[0])


def test_a_merged_decoder_is_not_saved_with_one_side_untrained(tmp_path):
    sides = (f"<{literal('q', 4, 4, seed=seed)}>" for seed in (1, 2))
    model = circlet.load(write(tmp_path, merged(*sides)))
    with pytest.raises(circlet.UnsupportedError, match="only the side with a cache reads 'q'"):
        circlet.save(model, tmp_path / "trained.onnx")


def test_a_state_has_the_batch_of_the_data_under_any_name(tmp_path):
    proto = build(
        """(float[A, 3] x, float[1, B, 2] state) => (float[C, 2] y, float[1, D, 2] state_out) {
            steps = Unsqueeze(x, first)
            all, state_out = GRU <hidden_size = 2> (steps, w, r, "", "", state)
            y = Squeeze(state_out, first)
        }""",
        first=np.int64([0]),
        w=(1, 6, 3),
        r=(1, 6, 2),
    )
    model = circlet.load(write(tmp_path, proto))
    assert model.inputs[0].shape[0] == model.inputs[1].shape[1]
    assert_runs_alike(model, proto, normal(3, 3), normal(1, 3, 2))


@pytest.mark.parametrize("is_projected", [False, True])
def test_fused_attention_takes_a_past(is_projected, tmp_path):
    options = "<num_heads = 2, unidirectional = 1>"
    if is_projected:
        pasts = [normal(2, 2, 3, 2, seed=seed) for seed in (1, 2)]
        text = f"""(float[N, S, 4] x, float[N, 2, P, 2] past_k, float[N, 2, P, 2] past_v)
            => (float[N, S, 4] y, float[N, 2, T, 2] k, float[N, 2, T, 2] v) {{
            q = MatMul(x, u)
            y, k, v = com.microsoft.MultiHeadAttention {options}
                (q, x, x, b, "", "", past_k, past_v)
        }}"""
    else:
        pasts = [normal(2, 1, 2, 3, 2)]
        text = f"""(float[N, S, 4] x, float[2, N, 2, P, 2] past)
            => (float[N, S, 4] y, float[2, N, 2, T, 2] present) {{
            y, present = com.microsoft.Attention {options} (x, w, b, "", past)
        }}"""
    proto, x = build(text, u=(4, 4), w=(4, 12), b=(12,)), normal(pasts[0].shape[-4], 2, 4)
    model = circlet.load(write(tmp_path, proto))
    assert [tensor.name for tensor in model.inputs] == ["x"]
    assert_runs_alike(model, proto, x, *pasts)
    assert_runs_alike(model, proto, x, *(past[..., :0, :] for past in pasts))
