"""What follows a network's last layer runs as in onnxruntime, and is saved with its labels."""

import numpy as np
import onnx
import pytest

import circlet
from support.firmware import OK, Library, require
from support.onnx_models import build, normal, run_onnxruntime, write
from support.onnx_tails import NUMBERS, TEXTS, classifier, detector
from support.oracles import assert_close


def loaded(folder, proto):
    return circlet.load(write(folder, proto))


def session(folder, proto):
    return circlet.Session(loaded(folder, proto), threads=1)


@pytest.mark.parametrize("options", ["axis = -1", "axis = 1, largest = 0"])
def test_top_k_with_ties(options, tmp_path):
    text = f"""(float[N, 6, 7] x) => (float[N, A, B] values, int64[N, A, B] places) {{
        values, places = TopK<{options}>(x, k)
    }}"""
    proto, x = build(text, k=np.array([4])), normal(3, 6, 7).round()
    for ours, theirs in zip(
        session(tmp_path, proto).run(x), run_onnxruntime(proto, x), strict=True
    ):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_fills_its_list_up(centred, tmp_path):
    tail = """places = Gather<axis = 1>(found, two)
        picked = Gather<axis = 1>(boxes, places)"""
    outputs = "int64[K, 3] found, float[N, K, 4] picked"
    proto, x = detector(outputs, tail, centred, two=np.array(2)), np.abs(normal(1, 20, 5))
    expected, boxes = run_onnxruntime(proto, x)
    found, picked = session(tmp_path, proto).run(x)
    count = len(expected)
    assert 0 < count < len(found) == 24
    assert np.array_equal(found[:count], expected)
    assert (found[count:] == -1).all()
    assert_close(picked, np.pad(boxes, [(0, 0), (0, 24 - count), (0, 0)]))


@pytest.mark.parametrize(
    "tail",
    [
        "y = ReduceMin<axes = [0]>(found)",
        "places = NonZero(found) unique = Unique(places) y = Relu(unique)",
    ],
)
def test_a_tail_that_cannot_run_does_not_stop_training(tail, tmp_path):
    proto = detector("int64[A, B] y", tail)
    model = loaded(tmp_path, proto)
    with pytest.raises(circlet.UnsupportedError, match="cannot run"):
        circlet.Session(model)
    trainer = circlet.Trainer(model, loss="mse", threads=1)
    x, y = normal(3, 20, 5), [normal(3, 20, 4), normal(3, 3, 20)]
    assert trainer.step(x, y) > trainer.step(x, y)
    circlet.save(trainer.model, tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.node == proto.graph.node


each_form = pytest.mark.parametrize("kind", ["extractor", "encoder", "linear"])
each_label = pytest.mark.parametrize("labels", [NUMBERS, TEXTS], ids=["numbers", "texts"])


@each_form
@each_label
def test_labels_are_the_class_names(kind, labels, tmp_path):
    proto, x = classifier(kind, labels), normal(9, 4)
    model = loaded(tmp_path, proto)
    assert model.class_names == tuple(map(str, labels))
    expected, maps = run_onnxruntime(proto, x)
    found, shares = circlet.Session(model, threads=1).run(x)
    assert list(np.array(TEXTS)[found] if labels is TEXTS else found) == list(expected)
    assert_close(shares, np.float32([[row[label] for label in labels] for row in maps]))
    circlet.save(model, tmp_path / "copy.onnx")
    assert onnx.load(tmp_path / "copy.onnx") == proto


@pytest.mark.slow
@each_form
@each_label
@pytest.mark.parametrize("head", [{}, {"classes": 4}, {"add_classes": 1}], ids=str)
def test_the_tuned_file_gives_the_users_labels(kind, labels, head, tmp_path):
    names = [*labels, *([11 if labels is NUMBERS else "fox"] if head else [])]
    classes = np.arange(120) % len(names)
    x, y = normal(120, 4) / 4 + 2 * np.eye(4, dtype=np.float32)[classes], np.array(names)[classes]
    if "classes" in head:
        head = head | {"class_names": list(map(str, names))}
    model, out = loaded(tmp_path, classifier(kind, labels)), tmp_path / "out.onnx"
    settings = {"lr": 0.1, "epochs": 15, "threads": 1}
    circlet.finetune(model, (x, y), output=out, **settings, **head)
    found, maps = run_onnxruntime(out, x)
    assert np.mean(found == y) > 0.95
    assert [max(row, key=row.get) for row in maps] == list(found)


def test_a_new_head_is_refused_where_the_tail_counts_on_the_old_classes(tmp_path):
    text = """(float[N, 4] x) => (bool[N, 1] y) {
        scores = MatMul(x, w)
        best = ArgMax<axis = 1>(scores)
        y = Equal(best, two)
    }"""
    model = loaded(tmp_path, build(text, w=(4, 3), two=np.array(2)))
    with pytest.raises(circlet.UnsupportedError, match="EQUAL 'y' is made for the 3"):
        circlet.replace_head(model, 5)


@pytest.mark.slow
def test_an_export_predicts_through_suppression(tmp_path):
    require("cc")
    proto, x = detector("int64[K, 3] found", ""), np.abs(normal(1, 20, 5))
    device = Library(loaded(tmp_path, proto), tmp_path / "c", loss="mse").started()
    found, (expected,) = np.zeros((24, 3), np.int32), run_onnxruntime(proto, x)
    assert device.predict(x, found) == OK
    assert np.array_equal(found[found[:, 0] >= 0], expected)
