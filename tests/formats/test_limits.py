"""Absurd model files are refused at once, and deep graphs are not."""

import time
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from circle_schema import circle
from fuzzing.models import seeds

import circlet
from circlet.analysis.detector import why_no_detector
from circlet.analysis.fixed_transforms import transform_kind
from circlet.formats.branches import with_branches
from circlet.formats.circle import custom_options
from circlet.ir import Card, InputCard, Scaling, constant
from circlet.support import limits
from circlet.tools.inspect import summarize
from support import detectors
from support.circle_files import edited_file, record, with_tensor
from support.net import Net, cnn, mlp
from support.onnx_models import build, write
from support.oracles import assert_close, run_litert
from support.quantized import quantize
from support.signatures import add_code


@pytest.mark.parametrize("name", ["MAX_TENSORS", "MAX_OPERATORS", "MAX_PRIMITIVES"])
@pytest.mark.parametrize("seed", [seeds.float_models("tflite")[0], seeds.onnx_models()[0]])
def test_counts_are_limited(name, seed, tmp_path, monkeypatch):
    (tmp_path / "model").write_bytes(seed(tmp_path))
    monkeypatch.setattr(limits, name, 2)
    with pytest.raises(circlet.UnsupportedError, match="above the limit of 2"):
        circlet.Session(circlet.load(tmp_path / "model"))


def _vector(builder, offsets):
    builder.StartVector(4, len(offsets), 4)
    for offset in offsets:
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


@pytest.mark.parametrize(
    ("graphs", "tensor"), [(500, {}), (1, {"name": "x" * 9000}), (1, {"shape": [1] * 9000})]
)
def test_shared_tables_cannot_multiply_a_file(graphs, tensor, tmp_path):
    builder = flatbuffers.Builder()
    tensors = _vector(builder, [record("Tensor", **tensor).Pack(builder)] * 500)
    circle.SubGraph.Start(builder)
    circle.SubGraph.AddTensors(builder, tensors)
    subgraphs = _vector(builder, [circle.SubGraph.End(builder)] * graphs)
    circle.Model.Start(builder)
    circle.Model.AddSubgraphs(builder, subgraphs)
    builder.Finish(circle.Model.End(builder), b"TFL3")
    (tmp_path / "model").write_bytes(builder.Output())
    with pytest.raises(circlet.ModelError, match="more data than its size allows"):
        circlet.load(tmp_path / "model")


def test_shared_members_cannot_multiply_custom_options():
    def nested(depth):
        """A FlexBuffers map of one vector, which holds the vector before it twice."""
        content = bytes([0, 0, 0, 0, 0])
        for _ in range(depth):
            content += bytes([2, 5, 6, 40, 40])
        return content + b"k\0" + bytes([1, 3, 1, 1, 1, 11, 40, 2, 36, 1])

    assert custom_options.decode_map(nested(2)) == {"k": [[[], []], [[], []]]}
    assert custom_options.decode_map(nested(15)) == {}


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = LRN <size = 1000000> (x)", "channels in its window"),
        ("s = SplitToSequence <axis = 2> (x) y = SequenceAt(s, zero)", "parts"),
        ("y = OneHot(zero, many, pair)", "a table of shape"),
    ],
)
def test_onnx_operators_do_not_unroll_without_end(node, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "machine_bytes", lambda: 1 << 30)
    constants = {"zero": np.int64(0), "many": np.int64(2**31 - 1), "pair": np.float32([0, 1])}
    proto = build(f"(float[1, 2, 1000000] x) => (float[] y) {{ {node} }}", **constants)
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.Session(circlet.load(write(tmp_path, proto)))


@pytest.mark.parametrize("kind", ["BOOL", "COMPLEX64"])
def test_only_integers_have_scales(kind, tmp_path):
    code = getattr(circle.TensorType.TensorType, kind)
    path = with_tensor(tmp_path / "a.tflite", 0, quantize(mlp()), type=code)
    assert circlet.load(path).inputs[0].quantization is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization": record("QuantizationParameters", scale=[3e38])}, "impossible scale"),
        ({"type": circle.TensorType.TensorType.COMPLEX64, "buffer": 0}, "on complex64"),
    ],
)
def test_weights_that_are_no_float32_numbers_cannot_run(fields, message, tmp_path):
    path = with_tensor(tmp_path / "a.tflite", 1, quantize(mlp()), **fields)
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.Session(circlet.load(path))


def test_an_input_that_nothing_reads_needs_a_sound_scale_too(tmp_path):
    def add_input(root):
        main, grid = root.subgraphs[0], record("QuantizationParameters", scale=[3e38])
        kind = circle.TensorType.TensorType.INT8
        main.tensors.append(record("Tensor", shape=[1, 2], type=kind, quantization=grid))
        main.inputs = [*main.inputs, len(main.tensors) - 1]

    path = edited_file(quantize(mlp()), tmp_path / "a.tflite", add_input)
    with pytest.raises(circlet.UnsupportedError, match="input or output with an impossible scale"):
        circlet.Session(circlet.load(path))


@pytest.mark.parametrize("inputs", [[0], [0, -1], []])
@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "GATHER", "ONE_HOT", "SUB"])
def test_an_operator_that_lacks_an_input_is_damage(op, inputs, tmp_path):
    def edit(root):
        vars(root.subgraphs[0].operators[0]).update(opcodeIndex=add_code(root, op), inputs=inputs)

    with pytest.raises(circlet.ModelError, match=f"input [01] of a {op} is missing"):
        circlet.load(edited_file(mlp(), tmp_path / "a.tflite", edit))


def test_a_sequence_that_an_unknown_operator_reads_stays_out_of_the_graph(tmp_path):
    text = """(float[1, 4] x) => (float[1, 4] y) {
        h = MatMul(x, w)
        both = SequenceConstruct(x, h)
        y = other.Merge(both, both)
    }"""
    model = circlet.load(write(tmp_path, build(text, w=(4, 4))))
    lean = circlet.optimize(model, compare=False)
    assert [tensor.shape for tensor in lean.graph.nodes[-1].inputs] == [(1, 4)] * 2


def test_a_mean_of_no_values_is_no_norm(tmp_path):
    text = """(float[1, 0] x) => (float[1, 4] y) {
        sum = ReduceSum(x, one)
        y = MatMul(sum, w)
    }"""
    model = circlet.load(write(tmp_path, build(text, one=[1], w=(1, 4))))
    assert summarize(model)["parameter_count"] == 4


def test_a_side_branch_on_a_layer_whose_shape_the_file_leaves_out(tmp_path):
    model = circlet.load(with_tensor(tmp_path / "a.tflite", -1, shape=[]))
    weight = model.graph.nodes[-1].inputs[1]
    a, b = np.full((2, 9), 0.1, np.float32), np.full((4, 2), 0.5, np.float32)
    circlet.save(with_branches(model, {weight: (a, b)}), tmp_path / "b.tflite")
    x, (first, bias, *_) = np.ones((1, 6), np.float32), mlp().parameters.values()
    change = np.maximum(x @ first.data.T + bias.data, 0) @ a.T @ b.T
    before, after = (run_litert(tmp_path / name, [x])[0] for name in ("a.tflite", "b.tflite"))
    assert_close(after, before + change)


@pytest.mark.filterwarnings("error")
def test_float64_weights_beyond_float32_overflow_nothing():
    values = np.random.default_rng(0).normal(size=(48, 96)) * 1e200
    assert transform_kind(constant(values), is_first=True) is None


TYPES = circle.TensorType.TensorType


@pytest.mark.parametrize(
    ("index", "fields", "message"),
    [
        (0, {"quantization": None}, "on int8 without a scale"),
        (2, {"type": TYPES.BOOL, "shape": [36]}, "with a bias of bool"),
        (3, {"type": TYPES.FLOAT32}, "without one scale for its output"),
        (1, {"type": TYPES.INT16, "shape": [9, 3]}, "on int16 weights"),
        (
            1,
            {"quantization": record("QuantizationParameters", scale=[1] * 6, quantizedDimension=1)},
            "scales that are not for its outputs",
        ),
    ],
)
def test_a_quantized_layer_that_no_runtime_computes_is_refused(index, fields, message, tmp_path):
    model = circlet.load(with_tensor(tmp_path / "a.tflite", index, quantize(mlp()), **fields))
    for use in (circlet.Session, circlet.Trainer):
        with pytest.raises(circlet.UnsupportedError, match=message):
            use(model)


def test_numbers_that_their_type_cannot_hold(tmp_path):
    net = Net()
    x = net.integers(1, 200, values=range(3), dtype=np.int8)
    with pytest.raises(circlet.UnsupportedError, match="too large for int8"):
        net.op("MEAN", x, net.ints([1]))
    with pytest.raises(circlet.ModelError, match="needs an integer type"):
        net.op("ARG_MAX", net.input(1, 3), net.ints(1), output_type=np.dtype(np.float32))
    with pytest.raises(circlet.ModelError, match="nor signed integers"):
        net.op("RANGE", *(net.constant(n, np.uint64) for n in (0, 5, 2**63)))
    wide = write(tmp_path, build("(float[1, 4294967296] x) => (float[] y) { y = Identity(x) }"))
    with pytest.raises(circlet.CircletError, match="too large"):
        circlet.save(circlet.load(wide), tmp_path / "a.tflite")
    text = '(float[1, 4] x) => (float[] y) { y = Resize(x, "", scales) }'
    with pytest.raises(circlet.ModelError, match="too large"):
        circlet.load(write(tmp_path, build(text, scales=np.float32([1, 3e38]))))


def test_encoded_bytes_are_not_taken_for_values(tmp_path):
    net = Net()
    net.op("PAD", net.input(1, 3), net.ints([[0, 0], [1, 1]]))
    path = with_tensor(
        tmp_path / "a.tflite", 1, net.model(), type=circle.TensorType.TensorType.INT4
    )
    assert circlet.optimize(circlet.load(path), compare=False).outputs[0].shape == (1, 5)


def test_an_output_of_another_type_than_declared_is_refused(tmp_path):
    net = Net()
    y = net.dense(net.input(1, 3), 2)
    model = net.model(y, net.op("TANH", y))
    path = with_tensor(tmp_path / "a.tflite", -1, model, type=circle.TensorType.TensorType.INT32)
    with pytest.raises(circlet.ModelError, match="not as declared"):
        circlet.Session(circlet.load(path)).run(np.zeros((1, 3), np.float32))


def test_a_signalling_nan_in_a_head_is_no_warning():
    net = Net()
    weights = net.constant(np.full((20, 30), 0x7FA00000, np.uint32).view(np.float32))
    model = net.model(net.op("FULLY_CONNECTED", net.input(1, 30), weights, None))
    with pytest.raises(circlet.SettingsError, match="holds NaN or infinity"):
        circlet.Trainer(model, trainable="lora:2")


@pytest.mark.parametrize(
    ("anchor", "problem"), [(np.inf, "holds NaN or infinity"), (None, "is computed with the shape")]
)
def test_a_decoding_that_makes_no_sense_is_no_detectors(anchor, problem, tmp_path):
    def edit(root):
        main = root.subgraphs[0]
        if anchor is None:
            main.tensors[main.outputs[0]].shape = [1, 7, 3]
            return
        centres = main.tensors[main.operators[-7].inputs[1]]
        size = len(root.buffers[centres.buffer].data) // 4
        root.buffers[centres.buffer].data = np.full(size, anchor, np.float32).view(np.uint8)

    model = circlet.load(detectors.ssd(tmp_path / "a.tflite", size=16))
    graph = circlet.load(edited_file(model, tmp_path / "b.tflite", edit)).graph
    assert problem in why_no_detector(graph)


@pytest.mark.parametrize("odd", [{"y_scale": {}}, {"num_classes": np.nan}])
def test_post_processing_needs_numbers(odd, tmp_path):
    graph = circlet.load(detectors.ssd_with_tail(tmp_path / "a.tflite", size=16)).graph
    *layers, tail = graph.nodes
    graph = replace(graph, nodes=(*layers, replace(tail, attrs={**tail.attrs, **odd})))
    assert "not all finite numbers" in why_no_detector(graph)


def test_pixels_that_leave_float32_can_be_saved(tmp_path):
    card = Card(tuple("abcd"), (InputCard(pixels=Scaling(std=(1e-38,))),))
    circlet.save(replace(cnn(), card=card), tmp_path / "a.tflite")
    assert circlet.load(tmp_path / "a.tflite").card.input(0).pixels == card.inputs[0].pixels


def deep_tflite(folder, layers):
    net = Net()
    x = net.input(1, 4)
    for layer in range(layers):
        x = net.op("TANH", x) if layer % 4 else net.dense(x, 4)
    circlet.save(net.model(x), folder / "deep.tflite")
    return folder / "deep.tflite"


def deep_onnx(folder, layers):
    steps = (f"Tanh(x{i})" if i % 4 else f"MatMul(x{i}, w{i})" for i in range(layers))
    nodes = " ".join(f"x{i + 1} = {step}" for i, step in enumerate(steps))
    weights = {f"w{i}": (4, 4) for i in range(0, layers, 4)}
    text = f"(float[1, 4] x0) => (float[1, 4] x{layers}) {{ {nodes} }}"
    return write(folder, build(text, **weights))


def seconds_for_everything(path):
    start, x = time.process_time(), np.zeros((1, 4), np.float32)
    model = circlet.load(path)
    assert summarize(model)["problem"] is None
    circlet.optimize(model, compare=False)
    trainer = circlet.Trainer(model, loss="mse", batch_size=1, threads=1)
    assert np.isfinite(trainer.step(x, x))
    circlet.save(trainer.model, path)
    return time.process_time() - start


@pytest.mark.slow
@pytest.mark.parametrize("deep", [deep_tflite, deep_onnx])
def test_ten_thousand_layers_meet_no_recursion_and_no_stall(deep, tmp_path):
    shallow = seconds_for_everything(deep(tmp_path, 1000))
    assert seconds_for_everything(deep(tmp_path, 10_000)) < 30 * shallow
