"""Image folders, HDF5, raw files and archives; scaling, shapes, and the names of classes."""

import logging
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from onnxruntime import InferenceSession
from PIL import Image

import circlet
from support.command import run, run_json
from support.net import Net, cnn, labelled, mlp
from support.oracles import assert_close, run_litert
from support.quantized import quantize

PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def taking(*shape, classes=2):
    net = Net()
    return net.model(net.dense(net.reshape(net.input(1, *shape), 1, np.prod(shape)), classes))


def saved(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def test_every_kind_of_image_gives_its_pixels(tmp_path, caplog):
    turned = Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    palette = Image.frombytes("P", (5, 6), bytes(range(30)))
    palette.putpalette(PIXELS.tobytes())
    alpha = np.where(GREY > 127, 255, 0).astype(np.uint8)
    saved(tmp_path / "b/1.png", PIXELS)
    saved(tmp_path / "b/2.png", np.rot90(PIXELS), exif=turned)
    saved(tmp_path / "b/3.png", palette)
    saved(tmp_path / "b/deeper/4.PNG", np.dstack([PIXELS, alpha]))
    saved(tmp_path / "A/5.png", GREY)
    saved(tmp_path / "A/6.png", GREY.astype(np.uint16) * 257)
    saved(tmp_path / "A/7.jpg", np.full((60, 90, 3), 100, np.uint8))
    for stray in ("notes.txt", "A/Thumbs.db", "A/.DS_Store"):
        (tmp_path / stray).write_text("hello")
    caplog.set_level(logging.INFO)
    data = circlet.load_data(tmp_path, circlet.replace_head(taking(6, 5, 3), 2), pixels="0..1")
    grey, on_white = np.dstack([GREY] * 3), np.where(alpha[..., None], PIXELS, 255)
    expected = np.array([grey, grey, 0 * grey + 100, PIXELS, PIXELS, PIXELS, on_white]) / 255
    assert_close(data.train.x, expected)
    assert (list(data.train.y), data.class_names) == ([0, 0, 0, 1, 1, 1, 1], ("A", "b"))
    assert "Skipped 2 stray" in caplog.text


def test_layouts_and_scaling_of_images(tmp_path):
    saved(tmp_path / "train/0/a.png", PIXELS)
    saved(tmp_path / "val/1/a.png", PIXELS)
    mean, std = np.array([0.1, 0.2, 0.3]), 0.5
    data = circlet.load_data(tmp_path, taking(3, 6, 5), scale=1 / 255, mean=mean, std=std)
    assert_close(data.test.x[0], np.moveaxis((PIXELS / 255 - mean) / std, -1, 0))
    assert list(data.test.y) == [1]
    luma = circlet.load_data(tmp_path, taking(6, 5, 1), scale=1).train.x[0, ..., 0]
    np.testing.assert_allclose(luma, PIXELS @ [0.299, 0.587, 0.114], atol=0.51)
    model = quantize(cnn())
    scales, x = model.inputs[0].quantization, circlet.load_data(tmp_path, model).train.x
    np.testing.assert_array_equal(np.rint(x[0] / scales.scale) + scales.zero_point + 128, PIXELS)


def test_a_quantized_model_reads_dull_images_as_its_float_model_did(tmp_path):
    saved(path := tmp_path / "a.png", PIXELS // 3)
    x = circlet.load_data(path, cnn(), pixels="0..1").train.x
    assert_close(x[0], PIXELS // 3 / 255)
    assert_close(circlet.load_data(path, circlet.quantize(cnn(), x)).train.x, x)


def test_folders_named_by_numbers_from_one(tmp_path):
    for name in ("2", "10"):
        saved(tmp_path / f"training/{name}/a.png", PIXELS)
    saved(tmp_path / "testing/10/a.png", PIXELS)
    data = circlet.load_data(tmp_path, taking(6, 5, 3), pixels="0..1")
    assert (data.class_names, list(data.test.y)) == (("2", "10"), [1])


def test_bad_folders(tmp_path, monkeypatch):
    with pytest.raises(circlet.DataError, match="no images"):
        circlet.load_data(tmp_path, cnn())
    saved(tmp_path / "a/cut.png", np.tile(PIXELS, (40, 40, 1)))
    with pytest.raises(circlet.DataError, match="no image of"):
        circlet.load_data(tmp_path, mlp())
    (tmp_path / "a/cut.png").write_bytes((tmp_path / "a/cut.png").read_bytes()[:200])
    with pytest.raises(circlet.DataError, match=r"cut\.png"):
        circlet.load_data(tmp_path, cnn())
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(circlet.UnsupportedError, match=r"circlet\[data\]"):
        circlet.load_data(tmp_path, cnn())


def test_many_images_take_no_memory(tmp_path):
    for index in range(120):
        saved(tmp_path / f"{index % 2}/{index}.png", np.full((4, 4), index % 2 * 255, np.uint8))
    model = taking(224, 224, 3)
    tracemalloc.start()
    x, y = circlet.load_data(tmp_path, model, pixels="0..1").train
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    np.testing.assert_array_equal(x[:, -1, -1, -1], y)


def test_hdf5(tmp_path):
    x, path = labelled(mlp(), 4)[0], tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.update({"x_train": x, "y_train": ["d", "b", "c", "a"], "x_test": x[:1].astype(">f8")})
    data = circlet.load_data(path, mlp(), class_names=list("abcd"))
    assert np.array_equal(data.train.x, x) and np.array_equal(data.test.x, x[:1])
    assert list(data.train.y) == [3, 1, 2, 0]
    with h5py.File(path, "w") as file:
        file.update({f"value/{index}/0": x[index % 4][None] for index in range(12)})
    assert np.array_equal(circlet.load_data(path, mlp()).train.x, np.tile(x, (3, 1)))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(circlet.DataError, match="as HDF5"):
        circlet.load_data(path)


def test_hdf5_with_a_preamble_enumerated_labels_and_validation_data(tmp_path):
    x, path = labelled(mlp(), 2)[0], tmp_path / "a.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({"x": x, "x_val": x[:1]})
        file.create_dataset("y", data=[0, 1], dtype=h5py.enum_dtype({"d": 0, "b": 1}))
    data = circlet.load_data(path, circlet.with_class_names(mlp(), list("abcd")))
    assert (list(data.train.y), len(data.test.x)) == ([3, 1], 1)


def test_raw_files(tmp_path):
    x, y = labelled(cnn(), 5)
    x.tofile(tmp_path / "train.input.5.bin")
    np.eye(4, dtype="f")[y].tofile(tmp_path / "train.output.5.bin")
    for path in (tmp_path, tmp_path / "train.input.5.bin"):
        found = circlet.load_data(path, cnn()).train
        assert np.array_equal(found.x, x) and np.array_equal(found.y.argmax(1), y)
    with pytest.raises(circlet.DataError, match="1,800 bytes"):
        circlet.load_data(tmp_path, mlp(7))


def test_arrays_go_to_inputs_by_name(tmp_path):
    net = Net()
    first, second = net.input(1, 2), net.input(1, 2)
    first.name, second.name = "x1", "x0"
    np.savez(tmp_path / "a.npz", x0=np.zeros((3, 2)), x1=np.ones((3, 2)))
    found = circlet.load_data(tmp_path / "a.npz", net.model(net.op("SUB", first, second))).train
    assert [array.mean() for array in found.x] == [1, 0]


def test_flat_rows_are_reshaped_only_if_that_is_plain(tmp_path):
    np.save(tmp_path / "a.npy", flat := np.arange(180.0).reshape(2, 90))
    x = circlet.load_data(tmp_path / "a.npy", taking(9, 10, 1)).train.x
    assert np.array_equal(x, flat.reshape(2, 9, 10, 1))
    with pytest.raises(circlet.DataError, match="channel by channel"):
        circlet.load_data(tmp_path / "a.npy", cnn())


@pytest.mark.parametrize(("scale", "warns"), [(1, False), (255, True), (1 / 255, True)])
def test_data_far_from_a_quantized_inputs_range(tmp_path, caplog, scale, warns):
    np.save(tmp_path / "a.npy", labelled(cnn(), 20)[0].clip(-1, 1))
    circlet.load_data(tmp_path / "a.npy", quantize(cnn()), scale=scale)
    assert ("scale=" in caplog.text) == warns
    with_float_input = circlet.quantize(cnn(), np.load(tmp_path / "a.npy"), float_io=True)
    caplog.clear()
    circlet.load_data(tmp_path / "a.npy", with_float_input, scale=scale)
    assert ("scale=" in caplog.text) == warns


@pytest.mark.slow
def test_names_keep_their_order_from_training_to_evaluation(tmp_path):
    x = labelled(mlp(), 90)[0]
    names = np.array(["zebra", "<b>ant", "Möwe", "cow"])[x[:, :3].argmax(1)]
    circlet.save(mlp(last="SOFTMAX"), model := tmp_path / "a.tflite")
    np.savez(data := tmp_path / "a.npz", x=x, y=names)
    run("train", model, data, "-o", model, "--classes", "3", "--lr", "0.1", "--epochs", "20")
    assert circlet.load(model).class_names == ("<b>ant", "Möwe", "zebra")
    assert (
        np.mean(np.array([2, 0, 1])[x[:, :3].argmax(1)] == run_litert(model, [x])[0].argmax(1))
        > 0.9
    )

    np.savez(data, x=x[names == "zebra"], y=np.char.upper(names[names == "zebra"]))
    assert run_json("eval", model, data)["recall"][2] > 0.9
    np.savez(data, x=x, y=x[:, :3].argmax(1), classes=["zebra", "<b>ant", "Möwe"])
    assert run_json("eval", model, data)["accuracy"] > 0.9
    np.savez(data, x=x, y=np.where(x[:, 5] > 1, "bee", names))
    assert "'bee'" in run("eval", model, data, status=1).stderr
    run("train", model, data, "-o", model, "--add-classes", "1", "--no-keep-best")
    assert circlet.load(model).class_names == ("<b>ant", "Möwe", "zebra", "bee")

    circlet.save(
        circlet.with_class_names(circlet.replace_head(circlet.load(model), 3), None), model
    )
    refusal = run("train", model, data, "-o", model, "--add-classes", "1", status=1)
    assert "--class-names" in refusal.stderr


def test_names_survive_every_rewrite(corpus, tmp_path):
    names, x = tuple("abcdefghij"), np.zeros((2, 1, 28, 28), np.float32)
    named = circlet.with_class_names(circlet.load(corpus / "models/mnist_cnn.onnx"), names)
    circlet.save(named, tmp_path / "a.onnx")
    assert InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    model = circlet.load(tmp_path / "a.onnx")
    stripped = circlet.strip(model, tmp_path / "w.safetensors")
    for changed in (
        circlet.optimize(model),
        circlet.quantize(model, x),
        circlet.Trainer(model).model,
        circlet.bind(stripped, tmp_path / "w.safetensors"),
    ):
        circlet.save(changed, tmp_path / "a.circle")
        assert circlet.load(tmp_path / "a.circle").class_names == names
    for changed in (circlet.replace_head(model, 10), circlet.add_head(model, 10)):
        circlet.save(changed, tmp_path / "b.onnx")
        assert circlet.load(tmp_path / "b.onnx").class_names is None
