"""Loading and saving ONNX files: symbolic sizes, external data, functions, refusals, damage."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import circlet
from circlet.ops import COMPOSITES
from circlet.ops.registry import Composite
from support.onnx_models import (
    build,
    classifier,
    initializers,
    normal,
    run_onnxruntime,
    text_model,
    write,
)
from support.oracles import assert_close

LABELS = np.arange(6) % 3


def trained(model, x, **settings):
    trainer = circlet.Trainer(model, loss="cross_entropy", optimizer=circlet.SGD(0.1), **settings)
    trainer.step(x, LABELS)
    return trainer


def assert_agrees(model, source, *inputs):
    results = circlet.Session(model).run(*inputs)
    for result, expected in zip(results, run_onnxruntime(source, *inputs), strict=True):
        assert_close(result, expected)


def test_an_untrained_save_changes_no_byte(tmp_path):
    path = write(tmp_path, classifier(), "any.name")
    circlet.save(circlet.load(path), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == path.read_bytes()


def test_saving_changes_the_parameters_and_nothing_else(tmp_path):
    proto, x = classifier(), normal(6, 4)
    model = trained(circlet.load(write(tmp_path, proto)), x).model
    circlet.save(model, tmp_path / "out.onnx")
    saved = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(saved, full_check=True)
    old, new = initializers(proto), initializers(saved)
    assert {name for name in old if (old[name] != new[name]).any()} == {"w", "b", "scale", "shift"}
    same_nodes = [a == b for a, b in zip(proto.graph.node, saved.graph.node, strict=True)]
    assert same_nodes == [True, True, False, True]  # the Constant holds a weight
    assert_agrees(model, tmp_path / "out.onnx", x)


def test_float16_weights_train_and_stay_float16(tmp_path):
    text = "(float[N, 4] x) => (float[N, 3] y) { wide = Cast <to = 1> (w) y = MatMul(x, wide) }"
    proto = build(text, w=normal(4, 3).astype(np.float16))
    trainer = trained(circlet.load(write(tmp_path, proto)), normal(6, 4))
    circlet.save(trainer.model, tmp_path / "out.onnx")
    saved = initializers(onnx.load(tmp_path / "out.onnx"))["w"]
    np.testing.assert_array_equal(saved, trainer.get_weights()["w"].astype(np.float16), strict=True)
    assert (saved != initializers(proto)["w"]).any()


def test_what_the_onnx_graph_cannot_hold_is_not_saved(tmp_path):
    text = "(float[N, 3] x) => (float[N, 3] y) { y = Softsign(x) }"
    model = circlet.load(write(tmp_path, build(text)))
    with pytest.raises(circlet.OutputError, match="no place to store"):
        circlet.save(trained(model, normal(6, 3), trainable="y/*").model, tmp_path / "out.onnx")
    circlet.save(model, tmp_path / "model.tflite")
    with pytest.raises(circlet.UnsupportedError, match="not loaded from an ONNX file"):
        circlet.save(circlet.load(tmp_path / "model.tflite"), tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


def test_symbolic_sizes_follow_the_data_and_the_trained_weights(tmp_path):
    path, rng = write(tmp_path, text_model()), np.random.default_rng(0)
    model = circlet.load(path)
    assert model.inputs[0].unknown_axes == (0, 1)
    assert set(model.parameters) == {"table", "position_table", "w", "r"}
    for shape in [(1, 1), (3, 5), (2, 8), (5, 20)]:
        assert_agrees(model, path, rng.integers(-11, 11, shape))
    with pytest.raises(circlet.DataError, match="out of range"):
        circlet.Session(model).run(np.zeros((1, 21), np.int64))

    tuned = trained(model, rng.integers(0, 11, (6, 5))).model
    assert all(
        (t.data != model.parameters[name].data).any() for name, t in tuned.parameters.items()
    )
    circlet.save(tuned, tmp_path / "out.onnx")
    assert_agrees(tuned, tmp_path / "out.onnx", rng.integers(0, 11, (2, 13)))


TIME_FIRST = {
    "recurrence": "s = RNN <hidden_size = 4> (x, w, w) y = Squeeze(s, second)",
    "softmax": "y = Softmax <axis = 0> (x)",
    "running_sum": "y = CumSum(x, zero)",
    "mean": "m = ReduceMean <axes = [0]> (x) y = Sub(x, m)",
    "positions": "n = Shape <end = 1> (x) p = Slice(codes, first, n) y = Add(x, p)",
}


@pytest.mark.parametrize("nodes", TIME_FIRST.values(), ids=TIME_FIRST)
def test_a_first_axis_of_time_is_never_cut_into_samples(nodes, tmp_path):
    text = f"(float[T, 2, 4] x) => (float[T, 2, 4] y) {{ {nodes} }}"
    proto = build(text, w=(1, 4, 4), codes=(50, 1, 4), zero=0, first=[0], second=[1])
    with pytest.raises(circlet.UnsupportedError, match="'T' is symbolic, but is not a batch"):
        circlet.load(write(tmp_path, proto))


def test_a_first_axis_of_time_that_the_output_lacks_runs_whole(tmp_path):
    text = "(float[T, 2, 4] x) => (float[1, 2, 4] y) { s, y = RNN <hidden_size = 4> (x, w, w) }"
    path = write(tmp_path, build(text, w=(1, 4, 4)))
    for steps in (1, 3, 8, 16):
        assert_agrees(circlet.load(path), path, normal(steps, 2, 4))


def test_a_placeholder_is_found_for_images_that_must_be_large(tmp_path):
    text = """(float[N, 1, H, W] x) => (float[N, 2, 1, 1] y) {
        c = Conv(x, w)
        y = GlobalAveragePool(c)
    }"""
    path = write(tmp_path, build(text, w=(2, 1, 11, 11)))
    assert_agrees(circlet.load(path), path, normal(3, 1, 12, 15))


def test_outputs_keep_their_names(tmp_path):
    text = """(float[1, 3] x) => (float[1, 3] a, float[1, 3] b, float[1, 3] c) {
        a = Relu(x)
        b = Identity(a)
        c = Dropout(x)
    }"""
    path = write(tmp_path, build(text))
    model = circlet.load(path)
    assert [tensor.name for tensor in (*model.inputs, *model.outputs)] == ["x", "a", "b", "c"]
    assert_agrees(model, path, normal(1, 3))


FUNCTION = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'


def test_local_functions_and_branches_on_shapes(tmp_path):
    text = f"""(float[N, 4] x) => (float[N, 4] y) {{
        h = local.Layer <slope = 0.3> (x, w)
        width = Shape <start = 1> (x)
        is_four = Equal(width, four)
        y = If <
            then_branch = yes () => (float[N, 4] a) {{ a = local.Layer(h, w) }},
            else_branch = no () => (float[N, 4] b) {{ b = Neg(h) }}
        > (is_four)
    }}
    {FUNCTION} Layer <slope> (v, m) => (out) {{
        p = MatMul(v, m)
        out = LeakyRelu <alpha: float = @slope> (p)
    }}"""
    path = write(tmp_path, build(text, w=(4, 4), four=[4]))
    model = circlet.load(path)
    assert list(model.parameters) == ["w"]
    assert_agrees(model, path, normal(5, 4))


def test_a_function_that_calls_itself(tmp_path):
    text = f"""(float[1] x) => (float[1] y) {{ y = local.Again(x) }}
    {FUNCTION} Again (v) => (out) {{ out = local.Again(v) }}"""
    with pytest.raises(circlet.ModelError, match="without end"):
        circlet.load(write(tmp_path, build(text)))


def test_a_registered_operator_of_another_domain(tmp_path, monkeypatch):
    def times(g, x, *, factor=1.0):
        return g.affine(x, factor)

    monkeypatch.setitem(COMPOSITES, "CUSTOM:Times", Composite(times))
    text = "(float[N, 2] x) => (float[N, 2] y) { y = local.Times <factor = 3.0> (x) }"
    model = circlet.load(write(tmp_path, build(text)))
    assert_close(circlet.Session(model).run(normal(4, 2))[0], 3 * normal(4, 2))


def test_unsupported_operators_load_and_are_all_named(tmp_path):
    text = """(float[N, 2, 2] x, bool flag) => (float[N] y) {
        d = Det(x)
        c = If <
            then_branch = yes () => (float[N] a) { a = Neg(d) },
            else_branch = no () => (float[N] b) { b = Abs(d) }
        > (flag)
        y = local.Mystery(c)
    }"""
    model = circlet.load(write(tmp_path, build(text)))
    with pytest.raises(circlet.UnsupportedError, match=r"Det.*local\.Mystery"):
        circlet.Session(model)


def test_unsupported_operators_are_all_named_when_shapes_are_lost(tmp_path):
    text = "(float[3] x) => (float[] y) { a = local.Mystery(x) b = Det(a) y = Det(b) }"
    with pytest.raises(circlet.UnsupportedError, match=r"local\.Mystery, Det \(2 times\)"):
        circlet.load(write(tmp_path, build(text)))


@pytest.mark.slow
def test_damaged_files_raise_model_errors(tmp_path):
    content, rng = text_model().SerializeToString(), np.random.default_rng(0)
    path, refused = tmp_path / "damaged.onnx", 0
    for length in range(0, len(content) - 20, 37):
        path.write_bytes(content[:length])
        with pytest.raises(circlet.ModelError):
            circlet.load(path)
    for position in range(0, len(content), 5):
        damaged = bytearray(content)
        damaged[position] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            circlet.load(path)
        except circlet.ModelError:
            refused += 1
    assert refused > 50


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "source" / "model.onnx"
    path.parent.mkdir()
    onnx.save(classifier(), path, save_as_external_data=True, location="data.bin", size_threshold=0)
    return path


def test_external_data_is_read_and_written_beside_the_model(external, tmp_path):
    x, out = normal(6, 4), tmp_path / "out.onnx"
    model = circlet.load(external)
    assert_agrees(model, classifier(), x)
    for saves in (1, 2):
        model = trained(model, x).model
        circlet.save(model, out)
        assert len(list(tmp_path.glob("out.onnx.*.data"))) == saves
        assert_agrees(model, out, x)
        assert_agrees(circlet.load(out), out, x)
    assert all(t.external_data for t in onnx.load(out, load_external_data=False).graph.initializer)
    assert_agrees(circlet.load(external), classifier(), x)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../outside.bin", "outside the model's folder"),
        ("location", "{tmp_path}/outside.bin", "outside the model's folder"),
        ("location", "link.bin", "outside the model's folder"),
        ("offset", "99999", "too short"),
        ("length", "many", "not a number"),
        ("length", "4", "does not fill its shape"),
    ],
)
def test_bad_external_data(external, tmp_path, key, value, message):
    (tmp_path / "outside.bin").write_bytes(external.with_name("data.bin").read_bytes())
    external.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    proto = onnx.load(external, load_external_data=False)
    (entry,) = (each for each in proto.graph.initializer[0].external_data if each.key == key)
    entry.value = value.format(tmp_path=tmp_path)
    with pytest.raises(circlet.ModelError, match=message):
        circlet.load(write(external.parent, proto))


def test_without_the_onnx_package_the_error_names_the_extra(tmp_path):
    script = "import sys; sys.modules['onnx'] = None; import circlet; circlet.load(sys.argv[1])"
    command = [sys.executable, "-c", script, write(tmp_path, classifier())]
    assert (
        "pip install 'circlet[onnx]'"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )
