"""Mapped files, and models beyond what one FlatBuffer or protobuf message holds."""

import json
import shutil
import sys
import zipfile

import numpy as np
import onnx
import pytest

import circlet
from circlet.formats.circle import encoder
from circlet.formats.onnx import writer as onnx_writer
from circlet.ir.blocks import mapping_behind
from support.circle_files import add_extras, edited_file, trained, unpack
from support.net import cnn, random_batch
from support.onnx_models import build, initializers, normal, run_onnxruntime, write
from support.oracles import assert_close, assert_same_weights, run_litert
from support.skeletons import memory_growth, write_dense_skeleton

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def dense_onnx(width):
    text = f"(float[N, {width}] x) => (float[N, {width}] y) {{ y = Gemm(x, w, b) }}"
    return build(text, w=(width, width), b=(width,))


def stored_as(kind, folder, width):
    """The arguments of `load` for one dense layer, and the file that holds its matrix."""
    if kind == "onnx":
        return [write(folder, dense_onnx(width))], folder / "model.onnx"
    if kind == "external":
        onnx.save(dense_onnx(width), folder / "a.onnx", save_as_external_data=True, location="data")
        return [folder / "a.onnx"], folder / "data"
    skeleton = write_dense_skeleton(folder / "skeleton.tflite", 1, width)
    model = circlet.load(skeleton, {"w0": normal(width, width), "b0": normal(width)})
    path = folder / f"a.{kind}"
    if kind == "tflite":
        circlet.save(model, path)
        return [path], path
    circlet.strip(model, path)
    return [skeleton, path], path


def is_mapped(model):
    return any(mapping_behind(tensor.data) for tensor in model.parameters.values())


KINDS = ["tflite", "safetensors", "wof", "onnx", "external"]


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("kind", KINDS)
def test_a_large_file_is_not_copied(kind, tmp_path):
    arguments, _ = stored_as(kind, tmp_path, 2048)
    # ONNX's operator tables take some memory at the first load.
    is_onnx = arguments[0].suffix == ".onnx"
    setup = f"circlet.load('{write(tmp_path, dense_onnx(2), 'small.onnx')}')" if is_onnx else ""
    growth = memory_growth("model = circlet.load(*sys.argv[1:])", *arguments, setup=setup)
    assert growth["anonymous"] < 4 * MIB
    assert is_mapped(circlet.load(*arguments))
    assert not is_mapped(circlet.load(*arguments, mapped=False))


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_model_outlasts_whatever_is_written_to_its_file(kind, tmp_path):
    arguments, path = stored_as(kind, tmp_path, 80)
    x, read, model = normal(2, 80), circlet.load(*arguments), circlet.load(*arguments, mapped=True)
    assert is_mapped(model) and not is_mapped(read)
    assert not next(iter(model.parameters.values())).data.flags.writeable
    outputs = [tmp_path / f"{name}{arguments[0].suffix}" for name in ("expected", "saved")]
    circlet.save(trained(read).model, outputs[0])
    session = circlet.Session(model)
    for other in (path.read_bytes()[::-1], b""):
        path.write_bytes(other)
        np.testing.assert_array_equal(session.run(x), circlet.Session(read).run(x))
        circlet.save(trained(model).model, outputs[1])
        expected, saved = (circlet.Trainer(circlet.load(each)).get_weights() for each in outputs)
        assert_same_weights(saved, expected)


def test_a_mapped_model_is_saved_over_its_own_file(tmp_path):
    path = tmp_path / "a.tflite"
    circlet.save(cnn(), path)
    trainer, x = trained(circlet.load(path, mapped=True)), random_batch(cnn().inputs, 2)
    for _ in range(2):
        circlet.save(trainer.model, path)
    assert_close(run_litert(path, x)[0], trainer.predict(*x)[0])
    with pytest.raises(circlet.SettingsError, match="True, False or None"):
        circlet.load(path, mapped="yes")


@pytest.mark.parametrize("mapped", [False, True])
def test_buffers_go_behind_a_flatbuffer_that_cannot_hold_them(mapped, tmp_path, monkeypatch):
    source = edited_file(cnn(), tmp_path / "a.circle", add_extras)
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr("labels.txt", "a\n")
    monkeypatch.setattr(encoder, "INLINE_LIMIT_BYTES", 1000)
    path, x = tmp_path / "b.tflite", random_batch(cnn().inputs, 2)
    circlet.save(circlet.load(source, mapped=mapped), path)
    offsets = [buffer.offset for buffer in unpack(path).buffers if buffer.offset]
    assert len(offsets) == 3 and not any(offset % 16 for offset in offsets)
    assert_close(run_litert(path, x)[0], circlet.Session(cnn()).run(*x)[0])

    trainer = trained(circlet.load(path, mapped=mapped))
    circlet.save(trainer.model, tmp_path / "c.tflite")
    assert (tmp_path / "c.tflite").stat().st_size == path.stat().st_size
    assert_close(run_litert(tmp_path / "c.tflite", x)[0], trainer.predict(*x)[0])
    with zipfile.ZipFile(tmp_path / "c.tflite") as archive:
        assert archive.read("labels.txt") == b"a\n"


@pytest.mark.parametrize("limit", [1000, 2**30])
@pytest.mark.parametrize("field", ["raw_data", "float_data"])
def test_onnx_weights_go_outside_when_the_message_is_full(field, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "INLINE_LIMIT_BYTES", limit)
    proto, x = dense_onnx(80), normal(2, 80)
    if field == "float_data":
        proto.graph.initializer[0].float_data[:] = initializers(proto)["w"].ravel()
        proto.graph.initializer[0].ClearField("raw_data")
    circlet.save(circlet.load(write(tmp_path, proto)), tmp_path / "out.onnx")
    assert len(list(tmp_path.glob("out.onnx.*.data"))) == (limit == 1000)
    assert_same_weights(initializers(onnx.load(tmp_path / "out.onnx")), initializers(proto))
    assert_close(run_onnxruntime(tmp_path / "out.onnx", x)[0], run_onnxruntime(proto, x)[0])


def test_a_large_onnx_initializer_that_is_cut_short(tmp_path):
    proto = dense_onnx(80)
    path = write(tmp_path, proto)
    path.write_bytes(path.read_bytes()[:20000])
    with pytest.raises(circlet.ModelError, match="truncated"):
        circlet.load(path)
    proto.graph.initializer[0].raw_data = proto.graph.initializer[0].raw_data[:-1]
    with pytest.raises(circlet.ModelError, match="does not fill its shape"):
        circlet.load(write(tmp_path, proto))


@on_linux
def test_a_skeleton_of_four_gigabytes_costs_nothing(tmp_path):
    path = write_dense_skeleton(tmp_path / "large.tflite")
    assert sum(tensor.nbytes for tensor in circlet.load(path).parameters.values()) > 4 << 30
    assert path.stat().st_size < 8192
    statements = "circlet.save(circlet.optimize(circlet.load(sys.argv[1])), sys.argv[2])"
    assert memory_growth(statements, path, tmp_path / "out.circle")["peak"] < 8 * MIB


def write_sparse_weights(path, layers, width):
    """Zeros, except that each layer adds its number to the first feature and passes that on."""
    sizes = {
        f"{kind}{i}": [width] * rank for i in range(layers) for kind, rank in (("w", 2), ("b", 1))
    }
    header, end = {}, 0
    for name, shape in sizes.items():
        begin, end = end, end + 4 * int(np.prod(shape))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode().ljust(4088)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(4096 + end)
        for name, entry in header.items():
            file.seek(4096 + entry["data_offsets"][0])
            file.write(np.float32(1 if name[0] == "w" else int(name[1:])).tobytes())


@on_linux
@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    folder, layers, width = tmp_path / "large", 9, 8192
    folder.mkdir()
    statements = """
import numpy as np
skeleton, weights, path = sys.argv[1:]
circlet.save(circlet.load(skeleton, weights), path)
model = circlet.load(path)
circlet.save(circlet.bind(model, {"b8": model.parameters["b8"].data + np.float32(100)}), path)
"""
    # With this limit, holding the weights in memory fails, and mapping them does not.
    setup = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))"
    try:
        skeleton = write_dense_skeleton(folder / "skeleton.tflite", layers, width)
        weights, path = folder / "w.safetensors", folder / "whole.tflite"
        write_sparse_weights(weights, layers, width)
        memory_growth(statements, skeleton, weights, path, setup=setup)
        assert path.stat().st_size > 2**31
        x = np.ones((1, width), np.float32)
        expected = np.full((1, width), 100, np.float32)
        expected[0, 0] += 1 + sum(range(layers))
        np.testing.assert_array_equal(run_litert(path, [x])[0], expected)
    finally:
        shutil.rmtree(folder)
