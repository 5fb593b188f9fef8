"""Skeletons: taking weights offline, working without them, and binding them again."""

import struct
import zipfile
from dataclasses import astuple, replace

import numpy as np
import onnx
import pytest
import safetensors.numpy

import circlet
from circlet.analysis.layers import find_layers
from circlet.ir import Quantization, Tensor, constant
from circlet.ir.dtypes import dtype_named
from circlet.ir.model import missing_weights, require_weights
from circlet.ir.storage import real_values
from circlet.ops import Builder
from circlet.passes.driver import primitives_for
from circlet.passes.variables import Variables, make_variable
from support.circle_files import NARROW, add_extras, edited_file, narrow_file, trained, unpack
from support.command import run, run_json
from support.net import Net, cnn, mlp, random_batch
from support.onnx_models import build, classifier, initializers, normal, run_onnxruntime, write
from support.oracles import assert_close, assert_same_weights, run_litert
from support.signatures import (
    X,
    add_features_signature,
    expected_outputs,
    nest,
    run_signature,
    signature,
)


def weights_of(model):
    return {name: tensor.data for name, tensor in model.parameters.items()}


def offline_names(model):
    return {tensor.name for tensor in missing_weights(model.graph)}


def saved(model, path, **options):
    circlet.save(model, path)
    return circlet.load(path, **options)


def through_files(model, folder, suffix=".tflite", weights="w.safetensors", **options):
    """The skeleton as its file gives it back, and the path of its weights."""
    skeleton = circlet.strip(model, folder / weights)
    return saved(skeleton, folder / f"skeleton{suffix}", **options), folder / weights


def outline(model, trained_layers):
    """The compiler's input, without any values."""
    layers = find_layers(model.graph)[-trained_layers:]
    weights = list(dict.fromkeys(tensor for layer in layers for tensor in layer.roles))
    shapes = tuple(tensor.shape for tensor in model.inputs)
    variables = Variables({weight: make_variable(model.graph, weight) for weight in weights})
    return outline_of(primitives_for(model, shapes, variables))


def outline_of(graph):
    def attributes(node):
        return repr({k: outline_of(v) if k == "body" else v for k, v in node.attrs.items()})

    numbers = {tensor: number for number, tensor in enumerate(graph.tensors)}
    return (
        [(tensor.shape, tensor.dtype, tensor.is_constant) for tensor in graph.tensors],
        [(n.op, [numbers.get(x) for x in n.inputs], attributes(n)) for n in graph.nodes],
    )


def assert_compiles_alike(skeleton, model):
    assert list(skeleton.parameters) == list(model.parameters)
    assert set(model.parameters) <= offline_names(skeleton)
    for layers in (0, 1):  # the last 0 are all
        assert outline(skeleton, layers) == outline(model, layers)


@pytest.mark.parametrize("weights", ["w.safetensors", "w.wof"])
@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_strip_then_bind_loses_nothing(suffix, weights, tmp_path):
    path = edited_file(cnn(), tmp_path / f"whole{suffix}", add_extras)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "a\nb\n")
    model = circlet.load(path)
    skeleton, weights = through_files(model, tmp_path, suffix, weights)
    assert offline_names(skeleton) == set(model.parameters)
    content = (tmp_path / f"skeleton{suffix}").read_bytes()
    assert not any(values.tobytes() in content for values in weights_of(model).values())

    out = tmp_path / "out.tflite"
    assert_same_weights(weights_of(saved(circlet.bind(skeleton, weights), out)), weights_of(model))
    root = unpack(out)
    assert root.buffers[root.metadata[0].buffer].data.tobytes() == b"payload"
    assert root.signatureDefs[0].signatureKey == b"serve"
    with zipfile.ZipFile(out) as archive:
        assert archive.read("labels.txt") == b"a\nb\n"
    x = random_batch(model.inputs, 2)
    assert_close(run_litert(out, x)[0], circlet.Session(model).run(*x)[0])


def test_the_safetensors_package_reads_and_writes_our_weights(tmp_path):
    skeleton = circlet.strip(cnn(), tmp_path / "ours")
    theirs = safetensors.numpy.load_file(tmp_path / "ours")
    assert_same_weights({name: theirs[name] for name in cnn().parameters}, weights_of(cnn()))
    other = weights_of(cnn(seed=1))
    safetensors.numpy.save_file(other, tmp_path / "theirs", {"format": "np"})
    assert_same_weights(weights_of(circlet.bind(skeleton, tmp_path / "theirs")), other)


def test_a_wof_file_has_the_bytes_of_ones_divider(tmp_path):
    def empty_the_buffers(root):
        for buffer in root.buffers:
            buffer.data = None

    divided = edited_file(mlp(), tmp_path / "divided.circle", empty_the_buffers)
    values = weights_of(mlp())
    names = [tensor.name.decode() for tensor in unpack(divided).subgraphs[0].tensors]
    offsets, data = [], b""
    for name in names:
        offsets.append(8 + 4 * len(names) + len(data) if name in values else 0)
        data += values[name].tobytes() if name in values else b""
    expected = struct.pack(f"<HBBI{len(names)}I", 429, 1, 0, len(names), *offsets) + data
    (tmp_path / "theirs").write_bytes(expected)
    assert_same_weights(weights_of(circlet.load(divided, tmp_path / "theirs")), values)
    circlet.strip(mlp(), tmp_path / "ours.wof")
    assert (tmp_path / "ours.wof").read_bytes() == expected

    for other, message in [(cnn(), "model of 7 tensors"), (mlp(outputs=3), "size that it has")]:
        with pytest.raises(circlet.DataError, match=message):
            circlet.bind(circlet.strip(other), tmp_path / "theirs")


@pytest.mark.parametrize("kind", NARROW)
def test_trained_narrow_weights_bind_to_the_old_skeleton_with_their_scales(kind, tmp_path):
    model = narrow_file(kind, tmp_path / "a.tflite")
    skeleton, _ = through_files(model, tmp_path)
    tuned = trained(model, lr=1.0).model
    circlet.strip(tuned, tmp_path / "tuned.safetensors")
    bound = saved(circlet.bind(skeleton, tmp_path / "tuned.safetensors"), tmp_path / "b.tflite")
    direct = saved(tuned, tmp_path / "c.tflite")
    assert_same_weights(weights_of(bound), weights_of(direct))
    x = random_batch(model.inputs, 2)
    actual, expected, old = (run_litert(tmp_path / f"{name}.tflite", x)[0] for name in "bca")
    np.testing.assert_array_equal(actual, expected)
    assert not np.allclose(actual, old)


@pytest.mark.parametrize("key", ["scores", "features"])
def test_signatures_share_their_weights_again_after_binding(key, tmp_path):
    path = edited_file(mlp(), tmp_path / "two.tflite", add_features_signature)
    model = circlet.load(path, signature="scores")
    skeleton, weights = through_files(model, tmp_path, signature=key)
    assert all(buffer.data is None for buffer in unpack(tmp_path / "skeleton.tflite").buffers)
    assert len(safetensors.numpy.load_file(weights)) == 4

    bound = circlet.bind(skeleton, weights)
    original = list(weights_of(mlp()).values())
    trainer = trained(bound)
    tuned = list(trainer.get_weights().values())
    for result, values in [(bound, original), (trainer.model, tuned + original[len(tuned) :])]:
        circlet.save(result, tmp_path / "out.tflite")
        for other, expected in expected_outputs(values).items():
            assert_close(run_signature(tmp_path / "out.tflite", other), expected)


@pytest.mark.parametrize("has_signatures", [False, True])
def test_weights_inside_composites(has_signatures, tmp_path):
    def edit(root):
        nest(root)
        if has_signatures:
            root.signatureDefs = [signature("twice", root, 0), signature("once", root, 1)]

    path = edited_file(mlp(outputs=6), tmp_path / "a.tflite", edit)
    _, weights = through_files(circlet.load(path), tmp_path)
    once = expected_outputs(weights_of(mlp(outputs=6)).values())["scores"]
    twice = circlet.Session(circlet.load(path)).run(X)[0]
    for key, expected in (
        {"twice": twice, "once": once} if has_signatures else {None: twice}
    ).items():
        assert offline_names(circlet.load(tmp_path / "skeleton.tflite", signature=key))
        bound = circlet.load(tmp_path / "skeleton.tflite", weights, signature=key)
        assert_close(circlet.Session(bound).run(X)[0], expected)


def test_weights_arrive_one_at_a_time_and_are_copied():
    model, values = circlet.strip(mlp()), weights_of(mlp())
    with pytest.raises(circlet.ModelError, match=r"'c0', 'c1', 'c2' and 1 more.*circlet\.bind"):
        require_weights(model)
    for name, array in values.items():
        assert name in offline_names(model)
        given = array.copy()
        model = circlet.bind(model, iter([(name, given)]))
        given.fill(0)
    require_weights(model)
    assert_close(circlet.Session(model).run(X)[0], expected_outputs(values.values())["scores"])


BIAS = np.zeros(8, np.float32)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"c1": BIAS, "c11": BIAS}, "no weight 'c11'; did you mean 'c1'"),
        ({"c1": BIAS[:3]}, r"shape \(3,\), but the model's is \(8,\)"),
        ({"c1": BIAS.astype(float)}, "float64, but the model's is float32"),
        ({"c1": [0.0] * 8}, "NumPy array, not a list"),
        ({"c4": np.int32([1, 72])}, "structure, not a weight"),
        ({"c1:scale": BIAS}, "not quantized"),
        ([("c1", BIAS), ("c1", BIAS)], "given twice"),
        ([BIAS], "pairs of a name and an array"),
        (3, "not a int"),
    ],
)
def test_weights_that_do_not_fit(weights, message):
    skeleton = circlet.strip(cnn())
    with pytest.raises(circlet.DataError, match=message):
        circlet.bind(skeleton, weights)
    assert offline_names(skeleton) == set(cnn().parameters)


@pytest.mark.parametrize("name", ["w.safetensors", "w.wof"])
def test_damaged_weights_files(name, tmp_path):
    skeleton, path = through_files(mlp(), tmp_path, weights=name)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(circlet.ModelError, match=r"truncated|neither a safetensors"):
            circlet.bind(skeleton, path)
    refused = 0
    for position in range(min(len(content), 300)):
        path.write_bytes(content[:position] + b"9" + content[position + 1 :])
        try:
            circlet.bind(skeleton, path)
        except circlet.CircletError:
            refused += 1
    assert refused > 25
    with pytest.raises(circlet.ModelError, match="absent: No such file"):
        circlet.bind(skeleton, tmp_path / "absent")


def test_load_wants_all_the_weights_and_so_does_a_weights_file(tmp_path):
    skeleton, _ = through_files(mlp(), tmp_path)
    some = {name: values for name, values in weights_of(mlp()).items() if name != "c2"}
    with pytest.raises(circlet.ModelError, match="offline weights 'c2';"):
        circlet.load(tmp_path / "skeleton.tflite", some)
    with pytest.raises(circlet.ModelError, match="offline weights"):
        circlet.strip(skeleton, tmp_path / "again.safetensors")


def test_nothing_stands_in_for_an_offline_tensor():
    g, sizes = Builder(), Tensor("sizes", (2,), is_offline=True)
    derived = g.cast(g.affine(sizes, 2), np.int32)
    assert g.value(sizes) is None and g.value(derived) is None
    for read in (lambda: real_values(sizes), lambda: g.shape_from(derived)):
        with pytest.raises(circlet.ModelError, match="'sizes' are needed, but it is offline"):
            read()
    with pytest.raises(circlet.ModelError, match="offline"):
        circlet.replace_head(circlet.strip(mlp()), 7, keep=True)


def test_constants_that_decide_something_stay(tmp_path):
    net = Net()
    x = net.op("ADD", net.dense(net.input(1, 6), 4), net.constant([0, -np.inf, 0, 0]))
    shape = net.op("CAST", net.constant([2, 2]), out_data_type=np.dtype(np.int32))
    x = net.op("POW", net.op("RESHAPE", net.op("TANH", x), shape), net.constant(2))
    table = net.weight(2, 2)
    model = net.model(net.op("MUL", x, table))
    skeleton, _ = through_files(model, tmp_path)
    assert offline_names(skeleton) == {*model.parameters, table.name}
    assert_compiles_alike(skeleton, model)


ONNX_MODELS = {
    "batch norm": classifier,
    "one channel": lambda: build(
        """(float[N, 1, 4, 4] x) => (float[N, 1] y) {
            c = Conv(x, w, b)
            n = BatchNormalization(c, scale, shift, mean, variance)
            flat = Flatten(n)
            y = Gemm(flat, head, last)
        }""",
        **dict.fromkeys(("b", "scale", "shift", "mean", "last"), (1,)),
        w=(1, 1, 3, 3),
        variance=np.float32([2]),
        head=(4, 1),
    ),
    "resize and group norm": lambda: build(
        """(float[N, 4, 2, 2] x) => (float[N, 4, 4, 4] y) {
            c = Conv(x, w)
            r = Resize(c, , scales)
            groups = Reshape(r, grouped)
            n = InstanceNormalization(groups, ones, zeros)
            back = Reshape(n, whole)
            y = Mul(back, gamma)
        }""",
        w=(4, 4, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
        grouped=np.int64([0, 2, -1]),
        whole=np.int64([0, 4, 4, 4]),
        ones=np.float32([1, 1]),
        zeros=np.float32([0, 0]),
        gamma=(4, 1, 1),
    ),
    "class token": lambda: build(
        """(float[N, 2, 4] x) => (float[N, 3, 2] y) {
            batch = Shape <end = 1> (x)
            shape = Concat <axis = 0> (batch, rest)
            tokens = Expand(token, shape)
            joined = Concat <axis = 1> (tokens, x)
            y = MatMul(joined, w)
        }""",
        rest=np.int64([1, 4]),
        token=(1, 1, 4),
        w=(4, 2),
    ),
}
STRUCTURAL = {"scales", "grouped", "whole", "ones", "zeros", "rest"}


@pytest.mark.parametrize("kind", ONNX_MODELS)
def test_an_onnx_skeleton(kind, tmp_path):
    proto = ONNX_MODELS[kind]()
    model = circlet.load(write(tmp_path, proto))
    skeleton, weights = through_files(model, tmp_path, ".onnx")
    assert offline_names(skeleton) - {"held"} == set(initializers(proto)) - STRUCTURAL
    assert not list(tmp_path.glob("skeleton.onnx.*"))
    assert_compiles_alike(skeleton, model)

    bound = circlet.bind(skeleton, weights)
    circlet.save(bound, tmp_path / "out.onnx")
    assert_same_weights(initializers(onnx.load(tmp_path / "out.onnx")), initializers(proto))
    x = normal(3, *model.inputs[0].shape[1:])
    expected = run_onnxruntime(proto, x)[0]
    assert_close(run_onnxruntime(tmp_path / "out.onnx", x)[0], expected)
    assert_close(circlet.Session(bound).run(x)[0], expected)

    converted = saved(circlet.optimize(skeleton), tmp_path / "converted.tflite")
    circlet.save(circlet.bind(converted, weights), tmp_path / "out.tflite")
    assert_close(run_litert(tmp_path / "out.tflite", [x])[0], expected)


def test_an_offline_position_code_still_shows_that_the_first_axis_is_no_batch(tmp_path):
    proto = build(
        """(float[T, 4] x) => (float[T, 4] y) {
            length = Shape <end = 1> (x)
            code = Slice(table, zero, length)
            y = Add(x, code)
        }""",
        table=(64, 4),
        zero=np.int64([0]),
    )
    onnx.save(
        proto, tmp_path / "a.onnx", save_as_external_data=True, location="a.bin", size_threshold=99
    )
    (tmp_path / "a.bin").unlink()
    with pytest.raises(circlet.UnsupportedError, match="not a batch"):
        circlet.load(tmp_path / "a.onnx")


def test_absent_external_data_is_offline_unless_the_import_needs_it(tmp_path, caplog):
    path, data = tmp_path / "a.onnx", tmp_path / "a.bin"
    options = {"save_as_external_data": True, "location": data.name, "size_threshold": 0}
    onnx.save(classifier(), path, **options)
    data.unlink()
    assert offline_names(circlet.load(path)) == set(initializers(classifier()))
    assert "a.bin is missing" in caplog.text
    x, bound = normal(2, 4), circlet.load(path, initializers(classifier()))
    assert_close(circlet.Session(bound).run(x)[0], run_onnxruntime(classifier(), x)[0])

    onnx.save(ONNX_MODELS["resize and group norm"](), path, **options)
    data.unlink()
    with pytest.raises(circlet.ModelError, match="'scales' are needed, but it is offline"):
        circlet.load(path)


def test_an_optimized_skeleton_takes_the_same_weights_file(tmp_path, caplog):
    net = Net()
    x = net.input(1, 6)
    net.dense(x, 5)  # nothing needs it
    y = net.op("RELU", net.op("MUL", net.dense(x, 4), net.weight(4)))

    def drop_names(root):
        for tensor in root.subgraphs[0].tensors:
            tensor.name = "same"

    whole = edited_file(net.model(y), tmp_path / "whole.tflite", drop_names)
    skeleton, weights = through_files(circlet.load(whole), tmp_path)
    optimized = saved(circlet.optimize(skeleton), tmp_path / "optimized.tflite")
    assert "Not compared with the original: it cannot run while its weights are" in caplog.text
    assert [node.op for node in optimized.graph.nodes] == ["FULLY_CONNECTED", "MUL"]
    circlet.save(circlet.bind(optimized, weights), tmp_path / "out.tflite")
    assert_close(run_litert(tmp_path / "out.tflite", [X])[0], run_litert(whole, [X])[0])
    with pytest.raises(circlet.DataError, match="has no weight"):  # its scale has been folded
        circlet.bind(circlet.optimize(circlet.load(whole)), weights)


@pytest.mark.parametrize("suffix", [".tflite", ".onnx"])
def test_a_skeleton_gets_a_new_head(suffix, tmp_path):
    model = mlp() if suffix == ".tflite" else circlet.load(write(tmp_path, classifier()))
    skeleton, weights = through_files(model, tmp_path, suffix)
    widened = saved(circlet.replace_head(skeleton, 7), tmp_path / f"widened{suffix}")
    stored = safetensors.numpy.load_file(weights)
    bound = circlet.bind(widened, {name: stored[name] for name in offline_names(widened)})
    assert_same_weights(weights_of(bound), weights_of(circlet.replace_head(model, 7)))


@pytest.mark.slow
def test_the_commands(tmp_path):
    whole, skeleton, weights, out = (
        tmp_path / name for name in ("a.tflite", "s.circle", "w.wof", "out.tflite")
    )
    circlet.save(mlp(), whole)
    assert run_json("strip", whole, "-o", skeleton, "--weights", weights)["offline"] == list(
        mlp().parameters
    )
    shown = run("inspect", skeleton).stdout
    assert "float32[9,6] (offline)" in shown and "Offline, 412 B in all" in shown
    assert run_json("bind", skeleton, "--weights", weights, "-o", out)["offline"] == []
    assert_close(run_litert(out, [X])[0], run_litert(whole, [X])[0])

    safetensors.numpy.save_file({"c1": np.zeros(9, np.float32)}, weights)
    assert "lacks 'c0', 'c2', 'c3'" in run("bind", skeleton, "--weights", weights, "-o", out).stderr


@pytest.mark.parametrize("failing_sync", [1, 2])
def test_a_failed_strip_leaves_neither_file(failing_sync, tmp_path, monkeypatch):
    syncs = []

    def fill_the_disk(descriptor):
        syncs.append(descriptor)
        if len(syncs) == failing_sync:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(circlet.OutputError, match="No space left"):
        circlet.formats.save_stripped(mlp(), tmp_path / "s.tflite", tmp_path / "w.safetensors")
    with pytest.raises(circlet.OutputError, match="both"):
        circlet.formats.save_stripped(mlp(), tmp_path / "s.zip", tmp_path / "s.zip")
    with pytest.raises(circlet.OutputError, match=r"use \.safetensors"):
        circlet.strip(mlp(), tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


def test_descriptors():
    for dtype in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "c16"]:
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        assert astuple(constant([1, 2], dtype, "t").descriptor())[:6] == (
            "t",
            code,
            (2,),
            False,
            0,
            0,
        )
    scales = Quantization(np.float32([0.5, 0.25]), np.int64([1, -1]), axis=1)
    weight = Tensor("w", (3, 2), np.dtype(np.int8), quantization=scales, is_offline=True)
    assert astuple(weight.descriptor()) == ("w", 3, (3, 2), True, 1, 2, (0.5, 0.25), (1, -1))
    for tensor in (constant([True]), replace(weight, packed=dtype_named("INT4"))):
        with pytest.raises(
            circlet.UnsupportedError, match=r"(bool|int4), for which ONNXIFI has no"
        ):
            tensor.descriptor()


def test_every_real_model_survives_and_compiles_alike(corpus, tmp_path):
    suffixes = (".tflite", ".circle", ".onnx")
    paths = sorted(path for path in (corpus / "models").iterdir() if path.suffix in suffixes)
    assert len(paths) > 15
    for path in paths:
        model = circlet.load(path)
        skeleton, weights = through_files(model, tmp_path, path.suffix)
        assert_compiles_alike(skeleton, model)
        bound = saved(circlet.bind(skeleton, weights), tmp_path / path.name)
        for old, new in zip(model.graph.tensors, bound.graph.tensors, strict=True):
            np.testing.assert_array_equal(new.data, old.data, strict=True)
            assert old.data is None or new.descriptor() == old.descriptor()
