"""Loading and saving: nothing lost, nothing half-written."""

import struct
import zipfile

import numpy as np
import pytest

import circlet
from circlet.ir.storage import real_values
from support.circle_files import (
    NARROW,
    add_extras,
    edited_file,
    modernize,
    narrow_file,
    record,
    trained,
    unpack,
)
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import assert_close, litert, run_litert


@pytest.fixture
def rich_file(tmp_path):
    path = edited_file(cnn(), tmp_path / "rich.tflite", add_extras)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "a\nb\n")
    return path


def test_new_weights_change_no_other_byte(rich_file, tmp_path):
    model = circlet.load(rich_file)
    trainer = trained(model)
    circlet.save(trainer.model, tmp_path / "out.tflite")
    expected = rich_file.read_bytes()
    for name, values in trainer.get_weights().items():
        expected = expected.replace(model.parameters[name].data.tobytes(), values.tobytes())
    assert (tmp_path / "out.tflite").read_bytes() == expected != rich_file.read_bytes()


def test_a_rewrite_keeps_signatures_metadata_and_appended_files(rich_file, tmp_path):
    model = circlet.replace_head(circlet.load(rich_file), 7, keep=True)
    circlet.save(model, tmp_path / "between.circle")
    circlet.save(circlet.load(tmp_path / "between.circle"), tmp_path / "out.tflite")

    root = unpack(tmp_path / "out.tflite")
    assert root.description == b"by hand"
    assert bytes(root.buffers[root.metadata[0].buffer].data) == b"payload"
    with zipfile.ZipFile(tmp_path / "out.tflite") as archive:
        assert archive.read("labels.txt") == b"a\nb\n"
    x, _ = labelled(model, 1)
    scores = litert(tmp_path / "out.tflite").get_signature_runner("serve")(image=x)["scores"]
    assert_close(scores, circlet.Session(model).run(x)[0])


def test_rewritten_weights_are_aligned(tmp_path):
    circlet.save(cnn(), tmp_path / "a.circle")
    content = (tmp_path / "a.circle").read_bytes()
    offsets = [content.index(tensor.data.tobytes()) for tensor in cnn().parameters.values()]
    assert [offset % 16 for offset in offsets] == [0] * 6


def test_the_content_decides_the_format(tmp_path):
    circlet.save(cnn(), tmp_path / "a.circle")
    assert (
        circlet.load((tmp_path / "a.circle").rename(tmp_path / "a.bin")).source.format == "circle"
    )


def test_tensors_that_share_a_buffer_train_apart(tmp_path):
    net = Net()
    first = net.dense(net.input(1, 3), 3, activation="RELU")

    def share_biases(root):
        biases = [t for t in root.subgraphs[0].tensors if t.name in (b"c1", b"c3")]
        biases[1].buffer = biases[0].buffer

    path = edited_file(net.model(net.dense(first, 3)), tmp_path / "a.tflite", share_biases)
    trainer = trained(circlet.load(path))
    circlet.save(trainer.model, path)
    saved = circlet.load(path).parameters
    assert not np.array_equal(saved["c1"].data, saved["c3"].data)
    for name, values in trainer.get_weights().items():
        np.testing.assert_array_equal(saved[name].data, values)


def test_empty_and_repeated_names_get_the_index_but_are_saved_as_they_were(tmp_path):
    def rename(root):
        for index, name in ((1, "w"), (2, ""), (4, "w")):
            root.subgraphs[0].tensors[index].name = name

    model = circlet.load(edited_file(mlp(), tmp_path / "a.tflite", rename))
    assert list(model.parameters) == ["w#1", "#2", "w#4", "c3"]
    circlet.save(model, tmp_path / "a.circle")
    names = [tensor.name for tensor in unpack(tmp_path / "a.circle").subgraphs[0].tensors]
    assert (names[1], names[2], names[4]) == (b"w", b"", b"w")


def test_unknown_operators_load_and_save(tmp_path):
    def make_custom(root):
        code = record("OperatorCode", deprecatedBuiltinCode=32, builtinCode=32, customCode="Mine")
        root.operatorCodes.append(code)
        last = root.subgraphs[0].operators[-1]
        last.opcodeIndex, last.customOptions = len(root.operatorCodes) - 1, [1, 2, 3]

    model = circlet.load(edited_file(cnn(), tmp_path / "a.tflite", make_custom))
    circlet.save(model, tmp_path / "a.circle")
    assert list(unpack(tmp_path / "a.circle").subgraphs[0].operators[-1].customOptions) == [1, 2, 3]
    with pytest.raises(circlet.UnsupportedError, match="CUSTOM:Mine"):
        circlet.Session(circlet.load(tmp_path / "a.circle"))


def test_an_old_negative_operator_code_is_not_read_as_add(tmp_path):
    def make_old(root):
        root.operatorCodes[-1] = record("OperatorCode", deprecatedBuiltinCode=-3)

    model = circlet.load(edited_file(cnn(), tmp_path / "a.circle", make_old))
    assert model.graph.nodes[-1].op == "BCQ_FULLY_CONNECTED"
    with pytest.raises(circlet.UnsupportedError, match="TFLite has no operator BCQ"):
        circlet.save(model, tmp_path / "a.tflite")


def test_fields_from_a_newer_schema_survive_new_weights_and_stop_a_rewrite(tmp_path):
    model = circlet.load(edited_file(cnn(), tmp_path / "a.tflite", modernize))
    circlet.save(trained(model).model, tmp_path / "b.tflite")
    assert struct.pack("<i", 0x12345678) in (tmp_path / "b.tflite").read_bytes()
    with pytest.raises(circlet.UnsupportedError, match="SoftmaxOptions"):
        circlet.save(circlet.replace_head(model, 3), tmp_path / "c.tflite")
    assert not (tmp_path / "c.tflite").exists()


def test_weights_stored_after_the_flatbuffer(tmp_path):
    model = mlp()
    weights = model.parameters["c0"].data.tobytes()

    def move_out(root):
        root.buffers[1] = record("Buffer", offset=4096, size=len(weights))

    path = edited_file(model, tmp_path / "a.circle", move_out)
    path.write_bytes(path.read_bytes().ljust(4096, b"\0") + weights)
    trainer = trained(circlet.load(path))
    circlet.save(trainer.model, path)
    assert path.read_bytes()[4096:] == trained(model).get_weights()["c0"].tobytes()


@pytest.mark.parametrize("kind", NARROW)
def test_narrow_weights_train_in_float_and_are_stored_in_their_own_type(kind, tmp_path):
    path = tmp_path / "a.tflite"
    model = narrow_file(kind, path)
    original = path.read_bytes()
    circlet.save(circlet.Trainer(model).model, path)
    assert path.read_bytes() == original

    trainer = trained(model, lr=1.0)
    ((name, master),) = trainer.get_weights().items()
    x = random_batch(model.inputs, 3)[0]

    circlet.save(trainer.model, path)
    saved = circlet.load(path).parameters[name]
    assert saved.dtype == model.parameters[name].dtype
    assert len(path.read_bytes()) == len(original)
    assert_close(real_values(saved), master, 2**-11 if kind == "float16" else 1.01 / 254)
    assert_close(circlet.Session(trainer.model).run(x)[0], x @ real_values(saved).T)
    # LiteRT rounds a hybrid layer's activations too.
    tolerance = 2e-2 if "hybrid" in kind else 2e-5
    assert_close(run_litert(path, [x])[0], x @ real_values(saved).T, tolerance)


def test_a_weight_beyond_float16_is_not_saved_as_infinity(tmp_path):
    trainer = circlet.Trainer(narrow_file("float16", tmp_path / "a.tflite"))
    trainer.set_weights({name: 1e6 + value for name, value in trainer.get_weights().items()})
    with pytest.raises(circlet.OutputError, match="float16"):
        circlet.save(trainer.model, tmp_path / "a.tflite")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = tmp_path / "a.tflite"
    circlet.save(mlp(last="SOFTMAX"), path)
    content = path.read_bytes()
    for length in range(len(content) - 3):  # up to three bytes of padding end the file
        path.write_bytes(content[:length])
        with pytest.raises(circlet.ModelError, match=r"truncated|not a Circle or TFLite model"):
            circlet.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda root: setattr(root, "subgraphs", []), "no graph"),
        (lambda root: setattr(root.subgraphs[0].tensors[1], "buffer", 99), "buffer 99"),
        (lambda root: setattr(root.subgraphs[0].tensors[1], "shape", [9, 7]), "needs 252 bytes"),
        (lambda root: root.subgraphs[0].operators.pop(), "nothing computes the output"),
        (lambda root: setattr(root.subgraphs[0].operators[0], "inputs", [0, 50]), "tensor 50"),
        (lambda root: setattr(root.subgraphs[0].operators[0], "outputs", []), "has no output"),
        (lambda root: root.subgraphs[0].operators.reverse(), "not computed before"),
    ],
)
def test_an_inconsistent_file_is_refused(edit, message, tmp_path):
    with pytest.raises(circlet.ModelError, match=message):
        circlet.load(edited_file(mlp(), tmp_path / "a.tflite", edit))


def test_missing_and_foreign_files(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones(3))
    (tmp_path / "text.tflite").write_text("this is not a model")
    (tmp_path / "page.tflite").write_text("<!DOCTYPE html><title>404 Not Found</title>")
    for name, message in [
        ("absent.tflite", "absent.tflite: No such file"),
        ("", "a folder without metadata/MANIFEST"),
        ("data.npz", "looks like a zip archive"),
        ("page.tflite", "a web page.*download the model again"),
        ("text.tflite", "not a Circle or TFLite model"),
    ]:
        with pytest.raises(circlet.ModelError, match=message):
            circlet.load(tmp_path / name)


def test_unwritable_paths(tmp_path):
    (tmp_path / "folder.tflite").mkdir()
    for name, message in [
        ("absent/a.tflite", "there is no folder"),
        ("folder.tflite", "it is a folder"),
        ("a.txt", r"use \.tflite"),
    ]:
        with pytest.raises(circlet.OutputError, match=message):
            circlet.save(mlp(), tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.tflite"]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "a.tflite"
    path.write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(circlet.OutputError, match="No space left"):
        circlet.save(mlp(), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
