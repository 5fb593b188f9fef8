"""Files that Circlet writes run in the stock runtimes, whatever their source."""

import math
from dataclasses import replace

import numpy as np
import pytest
from flatbuffers import flexbuffers

import circlet
from circlet.formats.circle import schema
from circlet.formats.circle.adaptation import spelled_out
from circlet.formats.circle.document import indices
from circlet.formats.circle.runtimes import SPELLINGS
from circlet.formats.circle.versions import required_version
from circlet.ops import COMPOSITES
from support.cases import CASES
from support.circle_files import edited_file, unpack
from support.command import run, run_json
from support.net import Net, mlp, random_batch
from support.onert import run_onert
from support.onnx_models import build, write
from support.oracles import Float64Model, assert_close, litert, run_litert

TICO_MODELS = ["mlp", "plain_cnn", "resnet", "mobilenet", "transformer_encoder", "llama_block"]


def saved(model, path):
    circlet.save(model, path)
    return path


def operators(path):
    """The name and version of each operator of the first subgraph."""
    root = unpack(path)
    codes = [root.operatorCodes[op.opcodeIndex] for op in root.subgraphs[0].operators]
    return [(schema.OPERATOR_NAMES[schema.operator_code(code)], code.version) for code in codes]


def built(build):
    net = Net()
    build(net)
    return net.model()


def transpose_conv(net, bias, **attrs):
    operands = (net.ints([1, 4, 4, 2]), net.weight(2, 3, 3, 3), net.input(1, 4, 4, 3))
    net.op("TRANSPOSE_CONV", *operands, *[net.weight(2)] * bias, **attrs)


@pytest.mark.parametrize(
    ("version", "build"),
    [
        (1, lambda net: net.conv(net.input(1, 5, 5, 4), 4)),
        (6, lambda net: net.conv(net.input(1, 5, 5, 4), 4, groups=2)),
        (1, lambda net: net.depthwise(net.input(1, 5, 5, 4))),
        (2, lambda net: net.depthwise(net.input(1, 5, 5, 4), dilation=(1, 2))),
        (5, lambda net: net.dense(net.input(1, 2, 3), 4, keep_num_dims=True)),
        (2, lambda net: net.op("BROADCAST_TO", net.input(1, 3), net.ints([2, 3]))),
        (4, lambda net: net.op("TRANSPOSE", net.input(1, 2, 3, 1, 2), net.ints([0, 4, 2, 1, 3]))),
        (3, lambda net: net.op("SUB", net.input(1, 2, 3, 1, 2), net.weight(2))),
        (5, lambda net: net.op("MUL", *[net.integers(2, values=range(3), dtype=np.int64)] * 2)),
        (3, lambda net: net.op("DEQUANTIZE", net.constant([1, 2], np.float16))),
        (1, lambda net: transpose_conv(net, bias=False)),
        (3, lambda net: transpose_conv(net, bias=True)),
        (4, lambda net: transpose_conv(net, bias=True, activation="RELU")),
    ],
)
def test_new_operators_get_the_version_of_their_features(version, build, tmp_path):
    path = saved(built(build), tmp_path / "a.tflite")
    assert operators(path)[0][1] == version
    litert(path)


def test_no_version_is_higher_than_tensorflows_converter_chose(corpus):
    matched = set()
    for path in sorted(corpus.glob("models/*.tflite")):
        if path.name.startswith(("blazeface", "person_detect", "micro_speech", "mcunet")):
            continue  # other or older tools wrote these
        root = unpack(path)
        tensors = root.subgraphs[0].tensors
        for record, (op, version) in zip(root.subgraphs[0].operators, operators(path), strict=True):
            needed = required_version(op, record, tensors)
            assert needed <= version, (path.name, op)
            if needed == version > 1:
                matched.add(op)
    assert len(matched) >= 6


@pytest.mark.parametrize(
    ("source", "target", "expected"), [(".tflite", ".circle", 1), (".circle", ".tflite", 2)]
)
def test_only_a_circle_files_versions_are_raised(source, target, expected, tmp_path):
    model = built(lambda net: net.depthwise(net.input(1, 5, 5, 4), dilation=(2, 2)))
    path = tmp_path / f"a{source}"
    edited_file(model, path, lambda root: setattr(root.operatorCodes[0], "version", 1))
    assert operators(saved(circlet.load(path), tmp_path / f"b{target}"))[0][1] == expected


SPELLED = [case for case in CASES if case.op in SPELLINGS]


@pytest.mark.parametrize("case", [case for case in SPELLED if not case.oracle], ids=str)
def test_a_spelling_gives_what_litert_gives_for_the_operator(case, tmp_path):
    model = case.model()
    inputs = case.batch(model, 1)
    spelled = replace(model, graph=spelled_out(model.graph, "tflite", {case.op}))
    assert case.op not in [node.op for node in spelled.graph.nodes]
    (expected,) = run_litert(saved(model, tmp_path / "whole.tflite"), inputs)
    assert_close(run_litert(saved(spelled, tmp_path / "parts.tflite"), inputs)[0], expected)


@pytest.mark.parametrize("case", [case for case in SPELLED if case.oracle], ids=str)
def test_litert_runs_what_is_spelled_out(case, tmp_path):
    model = case.model()
    inputs = case.batch(model, 1)
    source = circlet.load(saved(model, tmp_path / "a.circle"))
    path = saved(source, tmp_path / "a.tflite")
    for reference in (True, False):
        assert_close(run_litert(path, inputs, reference)[0], case.oracle(model, inputs)[0])


@pytest.mark.parametrize(
    ("op", "function", "slope_at_zero"),
    [
        ("ERF", np.vectorize(math.erf), 2 / math.sqrt(math.pi)),
        ("SOFTPLUS", lambda x: np.logaddexp(0, x), 0.5),
    ],
)
def test_own_operators_keep_float32_accuracy(op, function, slope_at_zero, tmp_path):
    sizes = np.concatenate([np.geomspace(1e-20, 80, 500), np.linspace(0, 5, 2000)])
    x = np.concatenate([sizes, -sizes, [1e30]]).astype(np.float32)[None]
    model = built(lambda net: net.op(op, net.input(*x.shape)))
    expected = function(x.astype(np.float64))
    path = saved(model, tmp_path / "a.tflite")
    np.testing.assert_allclose(run_litert(path, [x])[0], expected, rtol=4 * 2**-23)
    in_onert = run_onert(saved(model, tmp_path / "a.circle"), [x], [x.shape])
    assert_close(in_onert[0][:, :-1], expected[:, :-1], 1e-6)
    slopes = circlet.vjp(circlet.load(path), [np.zeros_like(x)], [np.ones_like(x)], ["x0"])
    assert_close(slopes["x0"], np.full(x.shape, slope_at_zero))


def loose_model():
    """Everything in it is fine for Circlet, and refused or ignored by LiteRT."""
    net = Net()
    x = net.op("TRANSPOSE", net.input(1, 2, 5, 4), net.ints([0, 2, 3, 1], np.int64))
    x = net.op("CONV_2D", x, net.weight(3, 3, 3, 2), activation="TANH")
    x = net.op("DEPTHWISE_CONV_2D", x, net.weight(1, 3, 3, 6), None)
    x = net.op("CONCATENATION", x, x, axis=3, activation="RELU")
    x = net.op("MEAN", x, net.ints([1, 2], np.int64))
    x = net.op("MINIMUM", x, net.constant(0.1), activation="RELU")
    return net.model(net.op("FULLY_CONNECTED", x, net.weight(3, 12)))


def test_operands_and_options_are_fitted_to_the_runtimes(tmp_path):
    model = loose_model()
    inputs = random_batch(model.inputs, 1)
    (expected,) = Float64Model(model).run(inputs)
    for reference in (True, False):
        assert_close(
            run_litert(saved(model, tmp_path / "a.tflite"), inputs, reference)[0], expected
        )
    assert_close(run_onert(saved(model, tmp_path / "a.circle"), inputs, [(1, 3)])[0], expected)


def test_a_registered_operator_is_written_as_a_custom_one(tmp_path, monkeypatch):
    monkeypatch.setitem(COMPOSITES, "CUSTOM:Scale", None)  # so that it is removed afterwards
    circlet.register_op("Scale", lambda ops, x, by, **others: ops.mul(x, by))
    attrs = {"by": np.float32(2.5), "axes": (1, 2), "mode": "fast"}
    model = built(lambda net: net.op("CUSTOM:Scale", net.input(1, 3), **attrs))
    root = unpack(saved(model, tmp_path / "a.tflite"))
    assert root.operatorCodes[0].customCode == b"Scale"
    stored = flexbuffers.Loads(bytes(root.subgraphs[0].operators[0].customOptions))
    assert stored == {"by": 2.5, "axes": [1, 2], "mode": "fast"}
    x = np.float32([[1, 2, 3]])
    assert_close(circlet.Session(circlet.load(tmp_path / "a.tflite")).run(x)[0], 2.5 * x)

    node = replace(model.graph.nodes[0], attrs={"by": object()})
    with pytest.raises(circlet.OutputError, match="attributes of CUSTOM:Scale"):
        circlet.save(
            replace(model, graph=replace(model.graph, nodes=(node,))), tmp_path / "b.circle"
        )


def compress(root):
    root.subgraphs[0].tensors[1].compressionType = 1


def shuffle(root):
    root.subgraphs[0].operators[0].builtinOptions.weightsFormat = 127


@pytest.mark.parametrize(("edit", "message"), [(compress, "compression"), (shuffle, "shuffled")])
def test_storage_that_tflite_would_misread_is_refused(edit, message, tmp_path):
    model = circlet.load(edited_file(mlp(), tmp_path / "a.circle", edit))
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.save(model, tmp_path / "a.tflite")


@pytest.mark.parametrize("name", TICO_MODELS)
def test_tico_models_run_in_litert_and_again_in_onert(name, corpus, tmp_path):
    stored = np.load(corpus / "tico" / name / "io.npz")
    x, expected = stored["input"], stored["output"]
    model = circlet.load(corpus / "tico" / name / "model.circle")
    path = saved(model, tmp_path / "a.tflite")
    for reference in (True, False):
        assert_close(run_litert(path, [x], reference)[0], expected)
    assert list(circlet.load(path).parameters) == list(model.parameters)
    back = saved(circlet.load(path), tmp_path / "a.circle")
    assert_close(run_onert(back, [x], [expected.shape])[0], expected)


@pytest.mark.parametrize("name", ["mnist_cnn", "ultraface_slim"])
def test_onnx_models_become_ordinary_files(name, corpus, tmp_path):
    stored = np.load(corpus / "models" / f"{name}.io.npz")
    inputs = [stored["input_0"]]
    expected = [stored[f"output_{index}"] for index in range(len(stored["output_names"]))]
    model = circlet.load(corpus / "models" / f"{name}.onnx")
    path = saved(model, tmp_path / "a.tflite")
    results = [run_litert(path, inputs, reference) for reference in (True, False)]
    results.append(
        run_onert(saved(model, tmp_path / "a.circle"), inputs, [e.shape for e in expected])
    )
    for outputs in results:
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_close(actual, wanted)
    converted = circlet.load(path)
    assert not any(all(t.is_constant for t in node.operands) for node in converted.graph.nodes)
    assert set(converted.parameters) >= set(model.parameters)


def onnx_file(path, shape, weight_type=np.float32, last="Erf"):
    """Returns the weights of `last(x @ w)`."""
    onnx = pytest.importorskip("onnx")
    make, real = onnx.helper, onnx.TensorProto.FLOAT
    weights = np.random.default_rng(0).normal(size=(4, 3)).astype(weight_type)
    nodes = [
        make.make_node("Cast", ["w"], ["wide"], to=real),
        make.make_node("MatMul", ["x", "wide"], ["product"]),
        make.make_node(last, ["product"], ["y"]),
    ]
    x = make.make_tensor_value_info("x", real, shape)
    y = make.make_tensor_value_info("y", real, [*shape[:-1], 3])
    graph = make.make_graph(nodes, "net", [x], [y], [onnx.numpy_helper.from_array(weights, "w")])
    proto = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)])
    make.set_model_props(proto, {"names": "cat, dog"})
    onnx.save(proto, path)
    return weights.astype(np.float64)


@pytest.mark.slow
@pytest.mark.parametrize("weight_type", [np.float32, np.float16])
def test_the_command_fixes_symbolic_axes(weight_type, tmp_path):
    source, target = tmp_path / "a.onnx", tmp_path / "a.tflite"
    weights = onnx_file(source, ["batch", "length", 4], weight_type)
    assert "--input-shape x=N,N,4" in run("convert", source, "-o", target, status=1).stderr
    assert not target.exists()

    report = run_json("convert", source, "-o", target, "--input-shape", "x=2,5,4")
    assert report["outputs"] == [{"name": "y", "shape": [2, 5, 3], "dtype": "float32"}]
    x = np.random.default_rng(1).normal(size=(2, 5, 4)).astype(np.float32)
    assert_close(run_litert(target, [x])[0], np.vectorize(math.erf)(x @ weights))
    assert circlet.load(target).parameters["w"].dtype == weight_type
    root = unpack(target)
    (entry,) = root.metadata
    assert (entry.name, bytes(root.buffers[entry.buffer].data)) == (b"onnx/names", b"cat, dog")


def test_a_symbolic_batch_becomes_one_and_trained_weights_are_written(tmp_path):
    onnx_file(tmp_path / "a.onnx", ["batch", 4], last="Relu")
    trainer = circlet.Trainer(circlet.load(tmp_path / "a.onnx"))
    trainer.set_weights({"w": np.arange(12.0).reshape(4, 3)})
    path = saved(trainer.model, tmp_path / "a.tflite")
    assert indices(litert(path).get_input_details()[0]["shape_signature"]) == [1, 4]
    assert_close(run_litert(path, [np.ones((1, 4))])[0], np.float32([[18, 22, 26]]))


def test_an_untranslated_onnx_operator_is_not_written(tmp_path):
    onnx_file(tmp_path / "a.onnx", [1, 4], last="RandomUniformLike")
    with pytest.raises(circlet.UnsupportedError, match="RandomUniformLike"):
        circlet.save(circlet.load(tmp_path / "a.onnx"), tmp_path / "a.tflite")


@pytest.mark.parametrize(
    ("op", "dtype", "function"),
    [
        ("Mul", "int8", np.multiply),
        ("Div", "int16", np.floor_divide),
        ("Sub", "uint8", np.subtract),
        ("Less", "uint16", np.less),
    ],
)
def test_narrow_integers_are_not_taken_for_quantized_values(op, dtype, function, tmp_path):
    a, b = np.random.default_rng(0).integers(1, 12, (2, 3, 4, 5)).astype(dtype)
    inputs = [a + b, b] if op == "Sub" else [a, b]  # no result leaves the type
    expected = function(*inputs)
    text = f"({dtype}[3, 4, 5] a, {dtype}[3, 4, 5] b) => ({expected.dtype}[3, 4, 5] c)"
    source = write(tmp_path, build(f"{text} {{ c = {op}(a, b) }}"))
    path = saved(circlet.load(source), tmp_path / "a.tflite")
    assert_close(run_litert(path, inputs)[0], expected)


def open_model():
    return built(
        lambda net: net.dense(net.input(1, 1, 4, unknown_axes=(1,)), 3, keep_num_dims=True)
    )


def test_a_tflite_files_unknown_axes_can_be_fixed(tmp_path):
    model, source = open_model(), tmp_path / "a.tflite"
    run(
        "convert", saved(model, source), "-o", tmp_path / "a.nnpackage", "--input-shape", "x0=1,7,4"
    )
    fixed = circlet.load(tmp_path / "a.nnpackage")
    assert (fixed.inputs[0].unknown_axes, fixed.outputs[0].shape) == ((), (1, 7, 3))
    (x,) = random_batch(fixed.inputs, 1)
    weights, bias = (tensor.data.astype(np.float64) for tensor in model.parameters.values())
    assert_close(run_onert(tmp_path / "a.nnpackage", [x], [(1, 7, 3)])[0], x @ weights.T + bias)
    run("convert", source, "-o", tmp_path / "a.circle", "--input-shape", "1,7,4", status=2)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": (1, 2, 4)}, "no input 'y'; it has 'x0'"),
        ({"x0": (1, 2, 5)}, r"\[1,\?,4\]"),
        ({"x0": (1, 2)}, "does not fit"),
        ({"x0": (1, 0, 4)}, "positive integers"),
        ([(1, 2, 4)], "by input name"),
    ],
)
def test_unfitting_input_shapes_are_refused(shapes, message):
    with pytest.raises(circlet.SettingsError, match=message):
        circlet.with_input_shapes(open_model(), shapes)
