"""Named arrays: each finds its role, or stops the reading by its name."""

import logging

import h5py
import numpy as np
import pytest
import safetensors.numpy

import circlet
from support.command import run_json
from support.net import Net, labelled, mlp

X, Y = labelled(mlp(), 12)
X2, Y2 = X[:5] + 1, Y[:5]
X3, Y3 = X[:3] + 2, Y[:3]


def read(tmp_path, arrays, model=None, **options):
    np.savez(tmp_path / "a.npz", **arrays)
    return circlet.load_data(tmp_path / "a.npz", model or mlp(), **options)


def assert_holds(split, x, y):
    np.testing.assert_array_equal(split.x, x)
    np.testing.assert_array_equal(split.y, y)


@pytest.mark.parametrize(
    "keys",
    [
        "images labels",
        "X Y",
        "data target",
        "inputs outputs",
        "x y_true",
        "x y_train",
        "recordings labels",
        "arr_0 arr_1",
        "run/x run/y",
        "train_x train_y test_x test_y",
        "trainX trainY testX testY",
        "Xtr Ytr Xte Yte",
        "xtrain ytrain xval yval",
        "x_train y_train x_dev y_dev",
        "x y x_test y_test",
        "train_set_x train_set_y test_set_x test_set_y",
        "train_images train_labels val_images val_labels",
        "train train_labels test test_labels",
        "all/train/data all/train/label all/valid/data all/valid/label",
        "arr_0 arr_1 arr_2 arr_3",
        "arr_0 arr_2 arr_1 arr_3",
    ],
)
@pytest.mark.parametrize("kind", ["npz", "h5", "safetensors"])
def test_usual_names(tmp_path, keys, kind):
    arrays, path = dict(zip(keys.split(), (X, Y, X2, Y2), strict=False)), tmp_path / f"a.{kind}"
    if kind == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif kind == "npz":
        np.savez(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)
    data = circlet.load_data(path, mlp())
    assert_holds(data.train, X, Y)
    if len(arrays) > 2:
        assert_holds(data.test, X2, Y2)
    else:
        assert data.test is None


def test_a_folder_of_npy_files(tmp_path):
    for name, array in {"X_train": X, "y_train": Y, "X_test": X2, "y_test": Y2}.items():
        np.save(tmp_path / name, array)
    data = circlet.load_data(tmp_path, mlp())
    assert_holds(data.train, X, Y)
    assert_holds(data.test, X2, Y2)


def test_unnamed_arrays_go_by_their_shapes(tmp_path):
    assert_holds(read(tmp_path, {"arr_0": Y, "arr_1": X}).train, X, Y)
    net = Net()
    model = net.model(net.op("SUB", net.input(1, 6), net.input(1, 6)))
    assert_holds(read(tmp_path, {"arr_0": X, "arr_1": -X}, model).train, [X, -X], None)


@pytest.mark.parametrize(
    ("arrays", "message", "options", "y"),
    [
        ({"x": X, "t": Y}, "'t' could be the labels", {"label": "t"}, Y),
        ({"x": X, "t": Y}, "skip='t'", {"skip": "t"}, None),
        ({"x": X, "class_ids": Y}, "label='class_ids'", {"label": "class_ids"}, Y),
        ({"x": X, "classes": Y}, "label='classes'", {"label": "none"}, None),
        ({"x": X, "labels": Y, "targets": -Y}, "labels, targets", {"label": "labels"}, Y),
        ({"noisy": X, "clean": -X}, "noisy, clean", {"label": "clean"}, -X),
        ({"x": X, "y": Y, "x_more": X2, "y_more": Y2}, "'x_more'", {"skip": "*_more"}, Y),
        ({"x_train": X, "y_train": Y, "x": -X}, "skip='x'", {"skip": ["x"]}, Y),
        ({"x": X, "y": Y, "test_idx": Y2}, "'test_idx'", {"skip": "test_idx"}, Y),
        ({"x": X, "y": Y, "val_loss": Y2}, "'val_loss'", {"skip": "val_loss"}, Y),
        ({"x": X, "y": Y, "sample_weight": Y}, "weigh", {"skip": "sample_weight"}, Y),
        ({"x": X, "y": Y, "x_val": X2, "x_dev": X3}, "x_val, x_dev", {"skip": "x_dev"}, Y),
        ({"x": X, "t": np.array([{}])}, "'t' could be the labels", {"skip": "t"}, None),
    ],
)
def test_a_doubt_stops_until_a_flag_settles_it(tmp_path, arrays, message, options, y):
    with pytest.raises(circlet.DataError, match=message):
        read(tmp_path, arrays)
    assert_holds(read(tmp_path, arrays, **options).train, X, y)


def test_arrays_that_surely_are_no_samples_are_named_and_left(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    spare = {"speaker": Y, "notes": np.array([{}]), "mean": X[0], "label_names": list("abcd")}
    data = read(tmp_path, {"x": X, "y": Y} | spare)
    assert_holds(data.train, X, Y)
    assert data.class_names == tuple("abcd") and "speaker, notes, mean" in caplog.text
    assert_holds(read(tmp_path, {"x": X, "ids": Y, "rate": 100}).train, X, None)
    with pytest.raises(circlet.SettingsError, match="no 'speeker' to skip"):
        read(tmp_path, {"x": X, "y": Y}, skip="speeker")


def test_a_label_names_its_array_in_every_part(tmp_path):
    data = read(tmp_path, {"x_train": X, "t_train": Y, "x_test": X2, "t_test": Y2}, label="t")
    assert_holds(data.test, X2, Y2)


def test_labels_of_the_test_part_alone_do_not_train_a_copy(tmp_path):
    with pytest.raises(circlet.DataError, match="none for its training part"):
        read(tmp_path, {"x_train": X, "x_test": X2, "y_test": X2}, mlp(6, 6)).for_training()


@pytest.mark.slow
def test_each_part_has_its_use(tmp_path):
    circlet.save(mlp(last="SOFTMAX"), model := tmp_path / "a.tflite")
    arrays = {"x_train": X, "y_train": Y, "x_val": X2, "y_val": Y2, "x_test": X3}
    np.savez(data := tmp_path / "a.npz", **arrays, y_test=Y3)
    train = "train", model, data, "-o", tmp_path / "b.tflite", "--epochs=1", "--no-keep-best"
    results = run_json(*train)
    tuned = circlet.load(tmp_path / "b.tflite")
    assert results["after"]["loss"] == pytest.approx(circlet.evaluate(tuned, X3, Y3)["loss"])
    on_validation = circlet.evaluate(tuned, X2, Y2)["loss"]
    assert results["history"]["val_loss"] == pytest.approx([on_validation])

    np.savez(data, **arrays)
    assert run_json(*train)["scored_on"] == "validation"
    assert run_json("eval", tmp_path / "b.tflite", data)["loss"] == pytest.approx(on_validation)
    assert run_json("run", model, data, "-o", tmp_path / "b.npz")["arrays"][0]["shape"] == [3, 4]
    assert run_json(*train, "--skip", "?_val")["scored_on"] == "training"


def test_hdf5_links(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.update({"day/x": X3, "day/y": Y3})
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update({"a/x": X, "a/y": Y, "b/x": X2, "b/y": Y2})
        file.update({"x_train": file["a/x"], "y_train": file["a/y"], "val": h5py.SoftLink("/b")})
        file.update({"test": h5py.ExternalLink("other.h5", "day"), "a/up": h5py.SoftLink("/")})
    data = circlet.load_data(path, mlp())
    for split, *arrays in ((data.train, X, Y), (data.validation, X2, Y2), (data.test, X3, Y3)):
        assert_holds(split, *arrays)
    (tmp_path / "other.h5").unlink()
    with pytest.raises(circlet.DataError, match=r"'test' links to other\.h5"):
        circlet.load_data(path, mlp())
    assert_holds(circlet.load_data(path, mlp(), skip="test").test, X2, Y2)


def test_a_virtual_hdf5_array_without_its_source(tmp_path):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("gone.h5", "x", X.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    with pytest.raises(circlet.DataError, match=r"gone\.h5"):
        circlet.load_data(tmp_path / "a.h5")


def test_raw_outputs_under_another_name(tmp_path):
    X.tofile(tmp_path / "train.input.12.bin")
    X.tofile(tmp_path / "train.expected.12.bin")
    with pytest.raises(circlet.DataError, match=r"train\.expected\.12\.bin"):
        circlet.load_data(tmp_path, mlp(6, 6))
    assert_holds(circlet.load_data(tmp_path, mlp(6, 6), skip="*expected*").train, X, None)


@pytest.mark.parametrize("names", [[], ["val"], ["test"], ["dev", "test"]])
def test_validation_and_test_parts_are_told_apart(tmp_path, names):
    sizes = {"train": 6, "val": 2, "dev": 2, "test": 3}
    arrays = {f"{k}_{name}": np.zeros((sizes[name], 4)) for name in ["train", *names] for k in "xy"}
    np.savez(tmp_path / "d.npz", **arrays)
    data = circlet.load_data(tmp_path / "d.npz")
    found = [part and len(part.x) for part in (data.for_validation(), data.for_testing())]
    assert found == [2 if {"val", "dev"} & set(names) else None, 3 if "test" in names else None]
