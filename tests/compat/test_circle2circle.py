"""circle2circle: each flag does its own rewrite, and results stay the same."""

import re
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from circle_schema import circle

import circlet
from circlet.compat.luci import flags as table
from circlet.compat.tools import run_tool
from circlet.formats.circle import schema
from circlet.ir import Node, Quantization, Tensor
from circlet.ops import COMPOSITES
from circlet.passes.editor import sweeping
from support import luci_cases
from support.command import run
from support.luci_cases import CASES, NEAR_MISSES
from support.luci_flags import O1, OTHERS
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, run_litert
from support.paths import DOCS

WORKING = {*table.RESOLVERS, *table.REWRITES, *table.LAST_REWRITES, *table.SETTINGS}
WORKING.add("change_outputs")
TESTED_APART = {
    *("fold_densify", "fold_sparse_to_dense", "resolve_customop_max_pool_with_argmax"),
    *("remove_duplicate_const", "expand_broadcast_const", "change_outputs", *table.SETTINGS),
}
NCHW = ["convert_nchw_to_nhwc", "nchw_to_nhwc_input_shape", "nchw_to_nhwc_output_shape"]


def built(build):
    net = Net()
    build(net)
    return net.model()


def operators(model):
    return [node.op for node in model.graph.nodes]


def save_with_custom_operators(model, path, disguise=None):
    """As a converter leaves what it does not know: by name, with FlexBuffer attributes."""
    nodes = [
        replace(node, op=disguise[node.op][0], attrs=disguise[node.op][1])
        if node.op in (disguise or {})
        else node
        for node in model.graph.nodes
    ]
    with pytest.MonkeyPatch.context() as patch:
        for node in nodes:
            if node.op.startswith("CUSTOM:"):  # only known operators can be written
                patch.setitem(COMPOSITES, node.op, COMPOSITES["NEG"])
        circlet.save(replace(model, graph=replace(model.graph, nodes=tuple(nodes))), path)
    return path


def circle2circle(source, *flags, status=0):
    target = source.with_name("out.circle")
    arguments = [*(f"--{flag}" for flag in flags), str(source), str(target)]
    assert run_tool("circle2circle", arguments) == status
    assert target.exists() == (status == 0)
    return circlet.load(target) if status == 0 else None


def in_litert(model, inputs, folder):
    circlet.save(model, folder / "check.tflite")
    return run_litert(folder / "check.tflite", inputs)


def assert_same_results(result, original, folder):
    inputs = random_batch(original.inputs, 2)
    expected = Float64Model(original, weights=()).run(inputs)
    for actual, wanted in zip(in_litert(result, inputs, folder), expected, strict=True):
        assert_close(actual, wanted)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.circle"


def test_every_flag_of_ones_works_or_is_refused():
    assert (len(O1), len(O1) + len(OTHERS)) == (61, 91 + 6)
    assert WORKING.isdisjoint(table.REFUSED)
    assert {*WORKING, *table.REFUSED} == {*O1, *OTHERS}
    assert {*O1, *NCHW} <= WORKING
    assert {case.flag for case in CASES} | TESTED_APART == WORKING


def test_the_docs_list_every_flag_in_its_place():
    text = (DOCS / "reference" / "circle2circle.md").read_text()
    working, refused = text.split("## Refused flags")
    for part, flags in ((working, WORKING), (refused, set(table.REFUSED))):
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", part, re.MULTILINE))
        assert set(re.findall(r"`(\w+)", first_cells)) == flags


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.flag)
def test_a_flag_alone_does_its_rewrite(case, source):
    model = built(case.build)
    save_with_custom_operators(model, source, case.disguise)
    before = operators(circlet.load(source))
    assert before != case.remaining
    assert operators(circle2circle(source)) == before

    result = circle2circle(source, case.flag)
    assert operators(result) == case.remaining
    assert [t.name for t in result.outputs] == [t.name for t in model.outputs]
    assert_same_results(result, model, source.parent)


@pytest.mark.parametrize("case", [c for c in CASES if c.flag in O1], ids=lambda case: case.flag)
def test_all_of_o1_keeps_the_results_of_each_case(case, source):
    model = built(case.build)
    result = circle2circle(save_with_custom_operators(model, source, case.disguise), *O1)
    assert_same_results(result, model, source.parent)


@pytest.mark.parametrize(("flag", "build"), NEAR_MISSES, ids=[flag for flag, _ in NEAR_MISSES])
def test_a_near_miss_is_left_alone(flag, build, source):
    model = built(build)
    circlet.save(model, source)
    assert operators(circle2circle(source, flag)) == operators(model)


def test_layers_with_another_ratio_are_no_gelu(source):
    model = built(lambda net: luci_cases.fc_gelu_fc(net, ratio=0.707))
    save_with_custom_operators(model, source, {"ERF": luci_cases.ERF})
    assert "GELU" not in operators(circle2circle(source, "replace_with_fc_gelu_fc"))


def test_no_flag_removes_only_dead_code(source):
    net = Net()
    x = net.input(2, 3)
    net.op("EXP", x)
    net.op("TANH", net.op("MUL", x, net.constant(1)))
    circlet.save(net.model(), source)
    assert operators(circlet.load(source)) == ["EXP", "MUL", "TANH"]
    assert operators(circle2circle(source)) == ["MUL", "TANH"]


def opaque(net, op, inputs, *outputs, **attrs):
    net.nodes.append(Node(op, tuple(inputs), outputs, attrs))
    return outputs[0]


def make_sparse(path, shape, order, block_map, levels):
    """Marks tensor c0 as sparse. A level is a dense size, or (segments, indices)."""
    root = circle.Model.ModelT.InitFromPackedBuf(path.read_bytes())
    tensor = next(t for t in root.subgraphs[0].tensors if t.name == b"c0")
    tensor.shape, tensor.sparsity = shape, schema.new_record("SparsityParameters")
    tensor.sparsity.traversalOrder, tensor.sparsity.blockMap = order, block_map
    tensor.sparsity.dimMetadata = [schema.new_record("DimensionMetadata") for _ in levels]
    for record, level in zip(tensor.sparsity.dimMetadata, levels, strict=True):
        if isinstance(level, int):
            record.denseSize = level
            continue
        record.format = record.arraySegmentsType = record.arrayIndicesType = 1
        record.arraySegments, record.arrayIndices = (schema.new_record("Int32Vector") for _ in "ab")
        record.arraySegments.values, record.arrayIndices.values = level
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())


def save_sparse_sum(path, count, *layout):
    net = Net()
    dense = opaque(net, "DENSIFY", [net.weight(count)], Tensor("dense", (4, 6)))
    net.op("ADD", net.input(4, 6), dense)
    circlet.save(net.model(), path)
    make_sparse(path, [4, 6], *layout)
    return path


@pytest.mark.parametrize(
    "layout",
    [
        (5, [0, 1], None, [4, ([0, 2, 2, 3, 5], [0, 4, 5, 1, 2])]),
        (4, [0, 1], None, [([0, 2], [1, 3]), ([0, 1, 4], [2, 0, 3, 5])]),
        (12, [0, 1, 2, 3], [0, 1], [2, ([0, 2, 3], [0, 2, 1]), 2, 2]),
        (9, [0, 1, 2], [1], [4, ([0, 1, 1, 3, 3], [1, 0, 1]), 3]),
    ],
)
def test_fold_densify_agrees_with_litert(layout, tmp_path):
    source = save_sparse_sum(tmp_path / "in.tflite", *layout)
    result, zeros = circle2circle(source, "fold_densify"), [np.zeros((4, 6), np.float32)]
    assert operators(result) == ["ADD"]
    (expected,) = run_litert(source, zeros)
    assert np.count_nonzero(expected) == layout[0]
    np.testing.assert_array_equal(in_litert(result, zeros, tmp_path)[0], expected)


def test_a_damaged_sparse_tensor_is_named(tmp_path, capsys):
    levels = [4, ([0, 1, 1, 1, 2], [0, 6])]
    source = save_sparse_sum(tmp_path / "in.tflite", 2, [0, 1], None, levels)
    circle2circle(source, "fold_densify", status=255)
    assert "'c0' is damaged" in capsys.readouterr().err


def test_fold_sparse_to_dense_also_when_its_shape_must_fold_first(source):
    net = Net()
    shape = net.op("CAST", net.ints([2, 3], np.int64), out_data_type=np.dtype(np.int32))
    inputs = [net.ints(np.zeros((0, 2))), shape, net.constant([]), net.constant(1.5)]
    net.op("ADD", net.input(2, 3), opaque(net, "SPARSE_TO_DENSE", inputs, Tensor("full", (2, 3))))
    circlet.save(net.model(), source)
    result, x = circle2circle(source, "fold_sparse_to_dense", "fold_cast"), np.eye(2, 3)
    assert operators(result) == ["ADD"]
    assert_close(in_litert(result, [x], source.parent)[0], x + 1.5)


def test_fold_dequantize_through_a_lookup(source):
    net = Net()
    scales = Quantization(np.float32([0.25]), np.int64([3]))
    table = net.constant(np.arange(-6, 6).reshape(4, 3), np.int8)
    table.quantization = scales
    picked = Tensor("picked", (5, 3), table.dtype, quantization=scales)
    opaque(net, "GATHER", [table, net.integers(5, values=range(4))], picked)
    opaque(net, "DEQUANTIZE", [picked], Tensor("y", (5, 3)))
    circlet.save(net.model(), source)
    result, rows = circle2circle(source, "fold_dequantize"), np.array([3, 0, 1, 1, 2])
    assert operators(result) == ["GATHER"]
    assert_close(in_litert(result, [rows], source.parent)[0], (table.data[rows] - 3) * 0.25)


@pytest.mark.parametrize(
    ("padding", "before", "sides", "counts_batch"),
    [("VALID", 0, (2, 3), False), ("SAME", 1, (3, 4), False), ("SAME", 1, (3, 4), True)],
)
def test_max_pool_with_argmax(padding, before, sides, counts_batch, source):
    net, shape = Net(), (2, *sides, 3)
    outputs = Tensor("pooled", shape), Tensor("indices", shape, np.dtype(np.int64))
    window = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": padding}
    window["include_batch_in_index"] = counts_batch
    opaque(net, "CUSTOM:MaxPoolWithArgmax", [net.input(2, 5, 4, 3)], *outputs, **window)
    save_with_custom_operators(net.model(), source)
    result = circle2circle(source, "resolve_customop_max_pool_with_argmax")

    x = np.random.default_rng(0).integers(-9, 0, (2, 5, 4, 3)).astype(np.float32)  # with ties
    pooled, indices = in_litert(result, [x], source.parent)
    flat = np.arange(x.size).reshape(x.shape) % (x.size if counts_batch else x[0].size)
    assert indices.dtype == np.int64
    for sample, row, column, channel in np.ndindex(shape):
        top, here = 2 * row - before, (sample, row, column, channel)
        seen = np.s_[sample, max(top, 0) : top + 3, column : column + 2, channel]
        assert pooled[here] == x[seen].max()
        assert indices[here] == flat[seen].ravel()[x[seen].argmax()]


def constants_of(model):
    return [tensor.shape for tensor in model.graph.tensors if tensor.is_constant]


def test_flags_that_change_only_constants(source):
    net = Net()
    net.op("MUL", net.op("ADD", net.input(2, 3), net.constant([1, 2, 3])), net.constant([1, 2, 3]))
    circlet.save(net.model(), source)
    assert constants_of(circle2circle(source)) == [(3,), (3,)]
    for flag, shapes in {
        "remove_duplicate_const": [(3,)],
        "expand_broadcast_const": [(2, 3), (2, 3)],
    }.items():
        result = circle2circle(source, flag)
        assert constants_of(result) == shapes
        assert_same_results(result, net.model(), source.parent)


def test_nchw_borders_become_nhwc(source):
    model = built(luci_cases.nchw_convolutions)
    circlet.save(model, source)
    (x,) = random_batch(model.inputs, 1)
    (y,) = Float64Model(model).run([x])
    x_nhwc, y_nhwc = (array.transpose(0, 2, 3, 1) for array in (x, y))
    for flags, given, expected in (
        (NCHW[:2], x_nhwc, y),
        (NCHW[::2], x, y_nhwc),
        (NCHW, x_nhwc, y_nhwc),
    ):
        result = circle2circle(source, *flags)
        assert operators(result).count("TRANSPOSE") == 3 - len(flags)
        assert_close(in_litert(result, [given], source.parent)[0], expected)


def test_dynamic_batch_to_single_batch(source):
    net = Net()
    net.conv(net.input(1, 5, 4, 3, unknown_axes=(0,)), 2).unknown_axes = (0,)
    circlet.save(net.model(), source)
    assert circle2circle(source).outputs[0].unknown_axes == (0,)
    result = circle2circle(source, "dynamic_batch_to_single_batch")
    assert not any(tensor.unknown_axes for tensor in result.graph.tensors)
    assert_same_results(result, net.model(), source.parent)


def test_change_outputs(source, capsys):
    net = Net()
    hidden = net.dense(net.input(1, 4), 5)
    net.dense(hidden, 2)
    circlet.save(net.model(), source)
    circle2circle(source, "change_outputs=nothing", status=255)
    assert "'nothing'" in capsys.readouterr().err
    result = circle2circle(source, f"change_outputs={hidden.name}")
    assert len(result.graph.nodes) == 1
    assert_same_results(result, net.model(hidden), source.parent)


def test_a_wrong_rewrite_is_written_only_on_request(source, monkeypatch, capsys, caplog):
    wrong = sweeping((["ADD"], lambda e, node: node.operands[0]))
    monkeypatch.setitem(table.REWRITES, "remove_unnecessary_add", wrong)
    circlet.save(built(lambda n: n.op("TANH", n.op("ADD", n.input(1, 3), n.weight(3)))), source)
    circle2circle(source, "remove_unnecessary_add", status=255)
    assert "would change its results" in capsys.readouterr().err

    circle2circle(source, "remove_unnecessary_add", "disable_validation", "mute_warnings")
    assert not caplog.text
    circle2circle(source, "remove_unnecessary_add", "disable_validation")
    assert "would change its results" in caplog.text


@pytest.mark.parametrize("flag", [*table.REFUSED, *NCHW[1:], "O1", "fuse_gel"])
def test_what_cannot_be_done_is_refused_by_name(flag, source, capsys):
    circlet.save(built(luci_cases.flat), source)
    circle2circle(source, flag, status=255)
    assert f"--{flag}" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_command(source):
    circlet.save(built(lambda n: n.op("RELU", n.dense(n.input(1, 3), 2))), source)
    assert "OUTPUT" in run("compat", "circle2circle", source, status=255).stderr
    target = source.with_name("any_name")
    told = run("compat", "circle2circle", source, target, "--fuse_activation_function", "-V")
    assert "RELU: 1 -> 0" in told.stderr
    assert "Same results" in told.stderr
    assert target.read_bytes()[4:8] == b"CIR0"


@pytest.mark.parametrize(
    "name", ["mlp", "plain_cnn", "resnet", "mobilenet", "transformer_encoder", "llama_block"]
)
def test_o1_on_the_tico_models(name, corpus, source, caplog):
    source.write_bytes((corpus / "tico" / name / "model.circle").read_bytes())
    model = circlet.load(source)
    result = circle2circle(source, *O1, "convert_nchw_to_nhwc")
    assert "Not compared" not in caplog.text
    assert_same_results(result, model, source.parent)
    if name in ("resnet", "mobilenet"):
        assert operators(result).count("TRANSPOSE") == 1
    again = source.with_name("again.circle")
    circlet.save(result, again)
    assert operators(circle2circle(again, *O1, "convert_nchw_to_nhwc")) == operators(result)
