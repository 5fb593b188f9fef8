"""Block-quantized weights give what their own runtimes do, and stay as their files have them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import circlet
from circlet.ir.storage import real_pieces, real_values
from circlet.tools.inspect import summarize
from support.arm.marks import on_every_isa
from support.block_files import (
    MICROSOFT,
    NBits,
    ggml_file,
    litert_file,
    onnx_model,
    packed,
    qdq_layer,
    typed_parts,
)
from support.circle_files import unpack
from support.onert import run_onert
from support.onnx_models import normal, run_onnxruntime, write
from support.oracles import assert_close, run_litert

IN_ONNXRUNTIME = {
    "plain": NBits(),
    "2 bits": NBits(bits=2, block=64, features=256),
    "2 bits, small blocks": NBits(bits=2, block=16, zeros="packed"),
    "8 bits": NBits(bits=8, block=16, zeros="packed", bias=True),
    "blocks of 16": NBits(block=16, zeros="packed", flat=True),
    "padded": NBits(block=128, features=300, zeros="packed"),
    "one short block": NBits(block=64, features=21, units=3),
    "float zero points": NBits(zeros="float", flat=True, bias=True),
    "deep and wide": NBits(features=1000, units=410),
}
N_BITS = IN_ONNXRUNTIME | {
    "float16": NBits(dtype=np.float16, zeros="packed", features=288, units=80),
    "float16 zero points": NBits(dtype=np.float16, zeros="float", bits=8),
    "blocks of 6": NBits(block=6, features=77, zeros="packed"),
}
QDQ = {
    "int4": {},
    "uint4": {"code": TensorProto.UINT4, "has_zeros": True, "features": 150},
    "odd sizes": {"has_zeros": True, "features": 75, "units": 21, "raw": False},
    "int8": {"code": TensorProto.INT8, "has_zeros": True},
}


def run(path, *inputs):
    return circlet.Session(circlet.load(path), threads=1).run(*inputs)[0]


def assert_is_product_with(path, reals):
    """In both directions, and by the same weights as NumPy's side of Circlet sees."""
    model = circlet.load(path)
    (weight,) = (each for each in model.parameters.values() if each.blocks)
    stored = reals if weight.shape == reals.shape else reals.T
    assert_close(real_values(weight), stored, 1e-7)
    (rows, _), bias = model.inputs[0].shape, model.parameters.get("bias")
    x, dy = normal(rows, reals.shape[1]), normal(rows, len(reals))
    y = circlet.Session(model, threads=2).run(x)[0]
    assert_close(y, x @ reals.T + (bias.data if bias else 0), 2e-6)
    name = model.inputs[0].name
    assert_close(circlet.vjp(model, [x], [dy], [name], 2)[name], dy @ reals, 2e-6)


def all_forms(folder, rows):
    for form in N_BITS.values():
        yield write(folder, form.model(rows)), form.parts()[1]
    for settings in QDQ.values():
        proto, reals = qdq_layer(rows=rows, **settings)
        yield write(folder, proto), reals
    for bits in (4, 8):
        yield folder / "a.circle", ggml_file(folder / "a.circle", bits, rows=rows, features=416)


def test_every_form_is_exact_in_both_directions(tmp_path):
    for path, reals in all_forms(tmp_path, rows=5):
        assert_is_product_with(path, reals)


@pytest.mark.slow
@on_every_isa
def test_every_form_on_every_instruction_set(isa, tmp_path):
    for path, reals in all_forms(tmp_path, rows=61):
        assert_is_product_with(path, reals)


@pytest.mark.parametrize("name", IN_ONNXRUNTIME)
def test_a_layer_matches_onnxruntime(name, tmp_path):
    form = IN_ONNXRUNTIME[name]
    proto, x = form.model(), normal(5, form.features)
    assert_close(run(write(tmp_path, proto), x), run_onnxruntime(proto, x)[0], 1e-5)


@pytest.mark.parametrize("name", QDQ)
def test_the_qdq_form_matches_onnxruntime(name, tmp_path):
    proto, reals = qdq_layer(**QDQ[name])
    x = normal(5, reals.shape[1])
    assert_close(run(write(tmp_path, proto), x), run_onnxruntime(proto, x)[0], 1e-5)


def assert_gathers_as_onnxruntime(folder, tensors, rank=2, **attributes):
    names = ["w", "ids", *(name for name in ("scales", "zeros") if name in tensors)]
    node = helper.make_node("GatherBlockQuantized", names, ["y"], domain=MICROSOFT, **attributes)
    proto = onnx_model([node], {"ids": (TensorProto.INT64, [1, 5])}, tensors, rank + 1)
    ids = np.int64([[0, 3, -1, 3, 6]])
    assert_close(run(write(folder, proto), ids), run_onnxruntime(proto, ids)[0], 1e-6)


@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_table_of_bytes_matches_onnxruntime(bits, zeros, tmp_path):
    tensors, _ = NBits(bits=bits, zeros=zeros, features=128).parts()
    tensors["w"] = tensors["w"].reshape(len(tensors["w"]), -1)
    assert_gathers_as_onnxruntime(tmp_path, tensors, bits=bits, block_size=32)


@pytest.mark.parametrize(
    ("shape", "axis", "along", "form"),
    [
        ((9, 64), 1, 0, {}),
        ((9, 45), 1, 0, {"code": TensorProto.UINT4, "has_zeros": True}),
        ((40, 24), 0, 0, {"has_zeros": True, "raw": False}),
        ((9, 40), 1, 1, {"code": TensorProto.UINT4}),
        ((7, 3, 40), 2, 0, {"has_zeros": True}),
        ((7, 32, 5), 1, 0, {}),
    ],
)
def test_a_table_of_4_bits_matches_onnxruntime(shape, axis, along, form, tmp_path):
    tensors, _ = typed_parts(shape, axis, 16, **form)
    axes = {"quantize_axis": axis, "gather_axis": along}
    assert_gathers_as_onnxruntime(tmp_path, tensors, len(shape), block_size=16, **axes)


def tied_model(words, zeros=None):
    form = NBits(units=words, features=64, zeros=zeros)
    tensors = form.parts()[0] | {"flat": np.int64([words, 32]), "shift": normal(64)}
    names = ["table", "ids", "scales", *(["zeros"] if zeros else [])]
    nodes = [
        helper.make_node("Reshape", ["w", "flat"], ["table"]),
        helper.make_node("GatherBlockQuantized", names, ["rows"], domain=MICROSOFT, block_size=32),
        helper.make_node("Add", ["rows", "shift"], ["x"]),
        form.node(),
    ]
    return onnx_model(nodes, {"ids": (TensorProto.INT64, [1, 4])}, tensors, rank=3)


@pytest.mark.parametrize(("words", "zeros"), [(1100, "packed"), (9000, None)])
def test_a_tied_table_is_one_weight_that_is_never_copied(words, zeros, tmp_path):
    proto, ids = tied_model(words, zeros), np.int64([[0, 7, words - 1, 7]])
    model, (before,) = circlet.load(write(tmp_path, proto)), run_onnxruntime(proto, ids)
    assert {name: t.shape for name, t in model.parameters.items()} == {
        "w": (words, 64),
        "shift": (64,),
    }
    settings = {"loss": "mse", "trainable": "shift", "batch_size": 1, "threads": 1}
    plan = circlet.plan(model, **settings)
    assert plan.prepared_bytes == 0
    assert plan.arena_bytes < words * 64 * 2

    trainer = circlet.Trainer(model, optimizer=circlet.SGD(0.1), **settings)
    assert_close(trainer.step(ids, before + 1), 1.0, 1e-4)
    circlet.save(trainer.model, tmp_path / "trained.onnx")
    saved = onnx.load(tmp_path / "trained.onnx").graph.initializer
    pairs = zip(saved, proto.graph.initializer, strict=True)
    assert [new.name for new, old in pairs if new != old] == ["shift"]
    (after,) = run_onnxruntime(tmp_path / "trained.onnx", ids)
    assert np.square(after - before - 1).mean() < 1


def test_a_weight_is_widened_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("circlet.ir.blocks.BLOCK_VALUES", 70)
    proto, reals = qdq_layer(**QDQ["odd sizes"])
    pieces = list(real_pieces(circlet.load(write(tmp_path, proto)).parameters["w"]))
    assert len(pieces) == 25
    assert_close(np.concatenate(pieces), reals.T, 1e-7)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_ggml_table_is_exact(bits, tmp_path):
    reals, ids = ggml_file(tmp_path / "a.circle", bits, "GATHER"), np.int32([0, 42, 7, 7, 1])
    np.testing.assert_array_equal(run(tmp_path / "a.circle", ids), reals[ids])


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_a_ggml_layer_matches_onert(bits, tmp_path):
    """onert rounds x to int8 by blocks, which leaves this one as it is."""
    ggml_file(tmp_path / "a.circle", bits, rows=1)
    x = whole_steps(1, 160)
    (expected,) = run_onert(tmp_path / "a.circle", [x], [(1, 43)])
    assert_close(run(tmp_path / "a.circle", x), expected, 1e-5)


def whole_steps(rows, features):
    """Values that rounding to int8 keeps, be it by rows or by blocks, with a zero point or not."""
    x = np.random.default_rng(0).integers(-127, 128, (rows, features))
    x[:, ::32], x[:, 1::32] = 127, -127
    return np.float32(x / 64)


@pytest.mark.parametrize("block", [32, None])
def test_an_int4_layer_matches_litert(block, tmp_path):
    path, x = tmp_path / "a.tflite", whole_steps(5, 160)
    assert_is_product_with(path, litert_file(path, block=block))
    # LiteRT rounds each row of x to steps of its own.
    assert_close(run(path, x), run_litert(path, [x], reference=False)[0], 1e-2)


@pytest.mark.parametrize("details", [{}, {"zeroPoints": 0}, {"block": None}])
def test_an_int4_table_matches_litert(details, tmp_path):
    path, ids = tmp_path / "a.tflite", np.int32([0, 47, 7, 7, 1])
    reals = litert_file(path, "EMBEDDING_LOOKUP", **details)
    np.testing.assert_array_equal(run(path, ids), reals[ids])
    np.testing.assert_array_equal(run_litert(path, [ids], reference=False)[0], reals[ids])


def some_file(folder, kind):
    if kind in ("ggml", "litert"):
        path = folder / ("a.circle" if kind == "ggml" else "a.tflite")
        return path, ggml_file(path, 4) if kind == "ggml" else litert_file(path)
    form = NBits(zeros="packed")
    proto, reals = qdq_layer(has_zeros=True) if kind == "qdq" else (form.model(), form.parts()[1])
    return write(folder, proto), reals


every_kind = pytest.mark.parametrize("kind", ["n bits", "qdq", "ggml", "litert"])


@every_kind
def test_a_save_keeps_every_byte(kind, tmp_path):
    path, _ = some_file(tmp_path, kind)
    circlet.save(circlet.load(path), path.with_stem("again"))
    assert path.with_stem("again").read_bytes() == path.read_bytes()


@every_kind
def test_lora_learns_beside_the_blocks_and_nothing_else_does(kind, tmp_path):
    path, reals = some_file(tmp_path, kind)
    model, x = circlet.load(path), whole_steps(5, 160)
    with pytest.raises(circlet.CircletError, match=r"(?i)lora"):
        circlet.Trainer(model, loss="mse", trainable=list(model.parameters))
    settings = {"loss": "mse", "optimizer": circlet.Adam(0.003), "batch_size": 5, "threads": 1}
    trainer, target = circlet.Trainer(model, trainable="lora:4", **settings), x @ reals.T + 1
    for _ in range(30):
        trainer.step(x, np.float32(target))
    circlet.save(trainer.model, tuned := path.with_stem("tuned"))
    y = run(tuned, x)
    assert np.square(y - target).mean() < 0.3
    (weight,) = (each for each in circlet.load(tuned).graph.tensors if each.blocks)
    assert weight.data.tobytes() in path.read_bytes()
    if path.suffix == ".onnx":
        assert_close(y, run_onnxruntime(tuned, x)[0])
    elif path.suffix == ".tflite":
        assert_close(y, run_litert(tuned, [x], reference=False)[0], 1e-2)


def test_a_rewritten_file_still_points_at_its_scales(tmp_path):
    path, ids = tmp_path / "a.tflite", np.int32([0, 47, 7, 7, 1])
    reals = litert_file(path, "EMBEDDING_LOOKUP")
    model = circlet.load(path)
    (output,) = model.outputs
    graph = model.graph.with_tensors({output: replace(output, origin=None)})
    circlet.save(replace(model, graph=graph, restructured=True), tmp_path / "b.tflite")
    assert len(unpack(tmp_path / "b.tflite").subgraphs[0].tensors) == 4
    np.testing.assert_array_equal(run_litert(tmp_path / "b.tflite", [ids], False)[0], reals[ids])


def changed(form, **tensors):
    inputs = {"x": (TensorProto.FLOAT, [5, form.features])}
    return onnx_model([form.node()], inputs, form.parts()[0] | tensors)


def with_g_idx():
    proto = changed(NBits(), order=np.zeros(160, np.int32))
    proto.graph.node[0].input[4] = "order"
    return proto


REFUSED = {
    "holds 3,360 bytes": changed(NBits(), w=np.zeros((42, 5, 16), np.uint8)),
    "holds 3,440 bytes": NBits().model(bits=8),
    "215 blocks, but 172 scales": changed(NBits(), scales=normal(43, 4)),
    "not a float": changed(NBits(), scales=np.ones((43, 5), np.int32)),
    "not 43 rows of 3 bytes": changed(NBits(zeros="packed"), zeros=packed(np.ones(215, int), 4)),
    "215 blocks, but 5 zero points": changed(NBits(zeros="float"), zeros=normal(5)),
    "bias does not have 43": changed(NBits(bias=True), bias=normal(42)),
    "size 0": NBits().model(block_size=0),
    "shape|blocks": NBits().model(N=-43),
    "3 bits": NBits().model(bits=3),
    "prepacked": NBits().model(weight_prepacked=1),
    "g_idx": with_g_idx(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_layer_that_does_not_add_up_is_refused(message, tmp_path):
    with pytest.raises(circlet.ModelError, match=message):
        run(write(tmp_path, REFUSED[message]), normal(5, 160))


@pytest.mark.parametrize(
    ("details", "message"),
    [
        ({"blockSize": 16}, "480 blocks, but 240 scales"),
        ({"blockSize": -1}, "size -1"),
        ({"scales": 99}, "lacks the scales"),
        ({"blockShape": [2, 16]}, "FULLY_CONNECTED on INT4"),
    ],
)
def test_blockwise_details_that_do_not_add_up_are_refused(details, message, tmp_path):
    litert_file(tmp_path / "a.tflite", **details)
    with pytest.raises(circlet.ModelError, match=message):
        run(tmp_path / "a.tflite", normal(5, 160))


@every_kind
def test_inspect_names_the_blocks(kind, tmp_path):
    summary = summarize(circlet.load(some_file(tmp_path, kind)[0]))
    (weight,) = summary["layers"][0]["parameters"]
    assert weight["block"] == ([32, 1] if kind == "qdq" else [1, 32])
    assert "4" in weight["dtype"]
    assert summary["problem"] is None


@every_kind
def test_a_skeleton_keeps_the_blocks(kind, tmp_path):
    (path, reals), x = some_file(tmp_path, kind), normal(5, 160)
    skeleton = circlet.strip(circlet.load(path), tmp_path / "weights.safetensors")
    circlet.save(skeleton, path.with_stem("skeleton"))
    assert_close(run(path.with_stem("skeleton"), x), x @ reals.T)


@every_kind
def test_quantize_makes_int8_of_the_real_weights(kind, tmp_path):
    path, reals = some_file(tmp_path, kind)
    model = circlet.quantize(circlet.load(path), normal(20, 160))
    (weight,) = (each for each in model.parameters.values() if each.rank == 2)
    assert weight.storage.held == "steps"
    assert_close(real_values(weight), reals, 1 / 250)


@every_kind
def test_what_cannot_take_blocks_says_so(kind, tmp_path):
    model = circlet.load(some_file(tmp_path, kind)[0])
    (weight,) = model.parameters.values()
    other_format = tmp_path / ("b.circle" if kind == "litert" else "b.tflite")
    for attempt in (
        lambda: circlet.replace_head(model, 3),
        lambda: circlet.export_c(
            model, tmp_path / "c", loss="mse", trainable="lora:2", batch_size=5
        ),
        lambda: circlet.save(model, other_format),
        lambda: model.with_weights({weight: normal(*weight.shape)}),
    ):
        with pytest.raises(circlet.ModelError, match=r"block|GGML"):
            attempt()
