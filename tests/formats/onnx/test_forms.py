"""Files as exporters, converters and caches really leave them."""

import numpy as np
import onnx
import pytest

import circlet
from support.onnx_models import (
    assert_runs_trains_and_saves,
    build,
    classifier,
    normal,
    run_onnxruntime,
    write,
)
from support.oracles import assert_close

X = normal(6, 4)
ROWS = "(float[N, 4] x) => (float[N, 4] y)"


def reverse(body):
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in body.node]
    del body.node[:]
    body.node.extend(nodes[::-1])


def test_nodes_out_of_order_train_and_are_saved_in_order(tmp_path):
    text = " { a = MatMul(x, w) b = Tanh(a) c = Add(a, b) d = Mul(c, b) y = Gemm(d, v, bias) }"
    proto = build(ROWS + text, w=(4, 4), v=(4, 4), bias=(4,))
    reverse(proto.graph)
    saved = assert_runs_trains_and_saves(write(tmp_path, proto), [X], {"w", "v", "bias"})
    onnx.checker.check_model(saved)


def test_a_branch_out_of_order_that_reads_a_later_node(tmp_path):
    text = """ {
        h = MatMul(x, w)
        picked = If (yes) <
            then_branch = a () => (float[N, 4] t) { s = Tanh(h) t = Neg(s) },
            else_branch = b () => (float[N, 4] e) { e = Identity(x) }>
        y = Abs(picked)
    }"""
    proto = build(ROWS + text, w=(4, 4), yes=True)
    expected = run_onnxruntime(proto, X)[0]
    reverse(proto.graph.node[1].attribute[0].g)
    reverse(proto.graph)
    assert_close(circlet.Session(circlet.load(write(tmp_path, proto))).run(X)[0], expected)


def test_a_cycle_is_named(tmp_path):
    proto = build("(float[4] x) => (float[4] y) { a = Add(x, b) b = Relu(a) y = Neg(b) }")
    with pytest.raises(circlet.ModelError, match="is computed from itself"):
        circlet.load(write(tmp_path, proto))


@pytest.mark.parametrize(
    "factor",
    [
        "wide = Sqrt(four)",
        "s = Shape <start = 1> (x) d = Cast <to = 11> (s) r = Sqrt(d) wide = Reciprocal(r)",
        "d = Cast <to = 11> (half) wide = Pow(four, d)",
        "sum = Add(huge, four) wide = Sub(sum, huge)",  # 0 in float32
        "less = Less(four, huge) n = Neg(four) wide = Where(less, n, huge)",
    ],
)
def test_constant_arithmetic_in_float64(factor, tmp_path):
    text = f" {{ {factor} f = Cast <to = 1> (wide) h = MatMul(x, w) y = Mul(h, f) }}"
    proto = build(ROWS + text, w=(4, 4), four=4.0, huge=1e12, half=np.float32(0.5))
    assert_runs_trains_and_saves(write(tmp_path, proto), [X], {"w"})


def test_a_weight_is_not_frozen_by_a_cast_to_float64(tmp_path):
    text = " { d = Cast <to = 11> (w) f = Cast <to = 1> (d) y = MatMul(x, f) }"
    with pytest.raises(circlet.UnsupportedError, match="float64"):
        circlet.Session(circlet.load(write(tmp_path, build(ROWS + text, w=(4, 4))))).run(X)


def flat_gather(source="Identity(x)", stride=4):
    text = f""" {{
        shape = Shape(x) count = Gather(shape, zero) rows = Range(zero, count, one)
        column = Unsqueeze(rows, last) starts = Mul(column, stride) at = Add(starts, columns)
        source = {source} flat = Reshape(source, last) picked = Gather(flat, at)
        y = MatMul(picked, w)
    }}"""
    return build(
        ROWS + text, w=(4, 4), zero=0, one=1, last=[-1], stride=stride, columns=[3, 1, 2, 0]
    )


def test_rows_that_gather_from_themselves_are_a_batch(tmp_path):
    assert_runs_trains_and_saves(write(tmp_path, flat_gather()), [X], {"w"})


@pytest.mark.parametrize("change", [{"stride": 2}, {"source": "Transpose(x)"}])
def test_rows_that_gather_from_others_are_not(change, tmp_path):
    with pytest.raises(circlet.UnsupportedError, match="not a batch"):
        circlet.load(write(tmp_path, flat_gather(**change)))


@pytest.fixture
def cached(tmp_path):
    """A model with external data, as Hugging Face's cache holds it."""
    path = tmp_path / "repository/snapshots/revision/onnx/model.onnx"
    path.parent.mkdir(parents=True)
    (tmp_path / "repository/blobs").mkdir()
    onnx.save(classifier(), path, save_as_external_data=True, location="data", size_threshold=0)
    for file, digest in ((path, "1111"), (path.with_name("data"), "2222")):
        file.rename(tmp_path / "repository/blobs" / digest)
        file.symlink_to(f"../../../blobs/{digest}")
    return path


def test_a_model_in_the_hub_cache_trains(cached, tmp_path):
    model = circlet.load(cached)
    assert_close(circlet.Session(model).run(X)[0], run_onnxruntime(classifier(), X)[0])
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.SGD(0.1))
    trainer.step(X, normal(6, 3))
    circlet.save(trainer.model, tmp_path / "out.onnx")
    expected = run_onnxruntime(tmp_path / "out.onnx", X)[0]
    assert_close(circlet.Session(trainer.model).run(X)[0], expected)


@pytest.mark.parametrize("place", ["token", "other/blobs/2222", "repository/refs"])
@pytest.mark.parametrize("link", ["snapshots/revision/onnx/data", "blobs/2222"])
def test_a_cached_model_reaches_only_its_own_blobs(cached, tmp_path, link, place):
    target, link = tmp_path / place, tmp_path / "repository" / link
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(link.read_bytes())
    link.unlink()
    link.symlink_to(target)
    with pytest.raises(circlet.ModelError, match="outside the model's folder"):
        circlet.load(cached)


def test_a_cached_model_cannot_name_a_blob(cached):
    proto = onnx.load(cached, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../../../blobs/2222"
    cached.write_bytes(proto.SerializeToString())
    with pytest.raises(circlet.ModelError, match="outside the model's folder"):
        circlet.load(cached)


def test_links_from_elsewhere_do_not_reach_the_blobs(cached, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for name in ("model.onnx", "data"):
        (tmp_path / "elsewhere" / name).symlink_to(cached.with_name(name).resolve())
    with pytest.raises(circlet.ModelError, match="outside the model's folder"):
        circlet.load(tmp_path / "elsewhere/model.onnx")


def normalized(normalization, dropout, opset=17, outputs="float[N, 4] y"):
    text = f"""(float[N, 4] x) => ({outputs}) {{
        on = Constant <value = bool {{1}}> ()
        copy = Identity(variance)
        h = MatMul(x, w)
        {normalization} (h, scale, shift, mean, copy)
        y, mask = {dropout}
    }}"""
    weights = {"w": (4, 4), "scale": (4,), "shift": (4,), "mean": (4,)}
    return build(text, opset, **weights, variance=np.float32([1, 2, 3, 4]), rate=np.float32(0.5))


TRAINING = "n, new_mean, new_variance = BatchNormalization <training_mode = 1>"


@pytest.mark.parametrize(
    ("opset", "normalization"), [(17, TRAINING), (12, "n, m, v, sm, sv = BatchNormalization")]
)
def test_an_export_in_training_mode_becomes_one_in_evaluation_mode(
    opset, normalization, tmp_path, caplog
):
    path = write(tmp_path, normalized(normalization, "Dropout(n, rate, on)", opset))
    oracle = normalized("n = BatchNormalization", "Dropout(n)", opset)
    saved = assert_runs_trains_and_saves(path, [X], {"w", "scale", "shift"}, oracle)
    onnx.checker.check_model(saved, full_check=True)
    assert "exported in training mode" in caplog.text


def test_updated_statistics_that_are_read_are_refused(tmp_path):
    proto = normalized(TRAINING, "Dropout(n)", outputs="float[N, 4] y, float[4] new_mean")
    with pytest.raises(circlet.UnsupportedError, match="training mode"):
        circlet.Session(circlet.load(write(tmp_path, proto))).run(X)
