"""Streaming models, and their stock runtimes call by call."""

import flatbuffers
import numpy as np
import onnx
import pytest
from circle_schema import circle

from circlet.formats.circle import schema
from support.circle_files import record
from support.oracles import litert
from support.signatures import add_code, signature


class File:
    """Tensors are their indices in the latest subgraph."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.root = record("Model", version=3, buffers=[record("Buffer")], operatorCodes=[])
        self.root.subgraphs = []

    def subgraph(self, initializer=None):
        self.graph = record("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.root.subgraphs.append(self.graph)
        if initializer is not None:
            self.op("CALL_ONCE", [], None, "CallOnceOptions", initSubgraphIndex=initializer)
        return self.graph

    def tensor(self, what, kind="FLOAT32", grid=None):
        """`what` is a shape, or a constant's values."""
        name = f"t{len(self.root.subgraphs)}_{len(self.graph.tensors)}"
        made = record("Tensor", name=name, type=getattr(circle.TensorType.TensorType, kind))
        made.shape = list(getattr(what, "shape", what))
        if isinstance(what, np.ndarray):
            made.buffer = len(self.root.buffers)
            self.root.buffers.append(record("Buffer", data=np.frombuffer(what.tobytes(), np.uint8)))
        if grid:
            scales = {"scale": [grid[0]], "zeroPoint": [grid[1]]}
            made.quantization = record("QuantizationParameters", **scales)
        self.graph.tensors.append(made)
        return len(self.graph.tensors) - 1

    def weight(self, *shape):
        return self.tensor(self.rng.normal(0, 0.4, shape).astype(np.float32))

    def op(self, name, inputs, output, options=None, **fields):
        outputs = [] if output is None else [output]
        code = add_code(self.root, name)
        made = record("Operator", opcodeIndex=code, inputs=inputs, outputs=outputs)
        if options := options or schema.OPTIONS.get(name):
            made.builtinOptionsType = schema.OPTIONS_TAGS[options]
            made.builtinOptions = record(options, **fields)
        self.graph.operators.append(made)
        return output

    def handle(self, name):
        handle = self.tensor([], "RESOURCE")
        return self.op("VAR_HANDLE", [], handle, "VarHandleOptions", container="", sharedName=name)

    def read(self, name, *form):
        return self.op("READ_VARIABLE", [self.handle(name)], self.tensor(*form))

    def assign(self, name, value):
        self.op("ASSIGN_VARIABLE", [self.handle(name), value], None)

    def write(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.root.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def weights_in_variables(path, initialized=True):
    """Two dense layers, whose biases and an optimizer's slot start from one tensor of zeros."""
    f = File()
    main = f.subgraph(2)
    y = f.tensor([1, 6])
    main.inputs = [y]
    for layer in "12":
        operands = [y, f.read(f"w{layer}", [6, 6]), f.read(f"b{layer}", [6])]
        y = f.op("FULLY_CONNECTED", operands, f.tensor([1, 6]))
        y = f.op("TANH", [y], f.tensor([1, 6])) if layer == "1" else y
    main.outputs = [y]
    other = f.subgraph(2)
    other.inputs = [f.tensor([1, 6])]
    other.outputs = [f.op("ADD", [other.inputs[0], f.read("slot", [6])], f.tensor([1, 6]))]
    f.subgraph()
    zeros = f.tensor(np.zeros(6, np.float32))
    for name in ("b1", "slot", "b2"):
        f.assign(name, zeros)
    for name in ("w1", "w2") if initialized else ():
        f.assign(name, f.weight(6, 6))
    f.root.signatureDefs = [signature("infer", f.root, 0), signature("slot", f.root, 1)]
    return f.write(path)


def int8_weight_in_a_variable(path):
    f = File()
    main = f.subgraph(1)
    main.inputs = [f.tensor([1, 6])]
    weights = f.op("DEQUANTIZE", [f.read("w", [6, 6], "INT8", (0.01, 0))], f.tensor([6, 6]))
    main.outputs = [f.op("FULLY_CONNECTED", [*main.inputs, weights, -1], f.tensor([1, 6]))]
    f.subgraph()
    f.assign("w", f.tensor(f.rng.integers(-127, 128, (6, 6), np.int8), "INT8", (0.01, 0)))
    return f.write(path)


def recurrent_cell(path, batch=1):
    """h = tanh([h, x] W + b) from a state that is not zero, and a softmax over 3 classes."""
    f = File()
    main = f.subgraph(1)
    main.inputs = [f.tensor([batch, 4])]
    both = [f.read("h", [batch, 5]), *main.inputs]
    joined = f.op("CONCATENATION", both, f.tensor([batch, 9]), axis=1)
    total = f.op("FULLY_CONNECTED", [joined, f.weight(5, 9), f.weight(5)], f.tensor([batch, 5]))
    f.assign("h", f.op("TANH", [total], f.tensor([batch, 5])))
    operands = [f.read("h", [batch, 5]), f.weight(3, 5), f.weight(3)]
    logits = f.op("FULLY_CONNECTED", operands, f.tensor([batch, 3]))
    main.outputs = [f.op("SOFTMAX", [logits], f.tensor([batch, 3]), beta=1.0)]
    f.subgraph()
    f.assign("h", f.weight(batch, 5))
    return f.write(path)


def int8_delay_line(path, ends_in_uint8=False):
    """A dense layer, a buffer of its last three results, and a dense layer on all four."""
    f, grid = File(), (0.03, -10)

    def dense(x, scale, shape, out):
        weights = f.tensor(f.rng.integers(-127, 128, shape, np.int8), "INT8", (0.004, 0))
        bias = f.tensor(np.zeros(shape[0], np.int32), "INT32", (0.004 * scale, 0))
        return f.op("FULLY_CONNECTED", [x, weights, bias], f.tensor([1, shape[0]], "INT8", out))

    main = f.subgraph(1)
    main.inputs = [f.tensor([1, 4], "INT8", (0.03, 0))]
    parts = [f.read("past", [1, 18], "INT8", grid), dense(*main.inputs, 0.03, (6, 4), grid)]
    window = f.op("CONCATENATION", parts, f.tensor([1, 24], "INT8", grid), axis=1)
    ends = [f.tensor(np.int32(each), "INT32") for each in ([0, 6], [1, 18])]
    f.assign("past", f.op("SLICE", [window, *ends], f.tensor([1, 18], "INT8", grid)))
    main.outputs = [dense(window, grid[0], (2, 24), (0.05, 0))]
    if ends_in_uint8:
        shares = f.op("SOFTMAX", main.outputs, f.tensor([1, 2], "INT8", (1 / 256, -128)), beta=1.0)
        main.outputs = [f.op("QUANTIZE", [shares], f.tensor([1, 2], "UINT8", (1 / 256, 0)))]
    f.subgraph()
    f.assign("past", f.tensor(f.rng.integers(-50, 50, (1, 18), np.int8), "INT8", grid))
    return f.write(path)


def call_by_call(path, recordings, whole=False):
    """LiteRT's first output for [recording, chunk, ...], with a new interpreter for each.

    Unless it is wanted `whole`, it loses the file's batch of 1."""
    results = []
    for recording in recordings:
        interpreter = litert(path)
        given, made = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
        results.append([])
        for chunk in recording:
            interpreter.set_tensor(given["index"], chunk.reshape(given["shape"]))
            interpreter.invoke()
            results[-1].append(interpreter.get_tensor(made["index"])[slice(None) if whole else 0])
    return np.array(results)


def explicit_lstm(path, names=("a", "b", "p", "q"), batch="n"):
    """An ONNX LSTM of one step whose h and c, each [1, batch, 5], go out and come back in."""
    rng, node = np.random.default_rng(0), onnx.helper.make_node
    h, c, next_h, next_c = names
    nodes = [
        node("Unsqueeze", ["x", "zero"], ["steps"]),
        node("LSTM", ["steps", "w", "r", "bias", "", h, c], ["all", next_h, next_c], hidden_size=5),
        node("Squeeze", [next_h, "zero"], ["last"]),
        node("Gemm", ["last", "v", "shift"], ["logits"]),
        node("Softmax", ["logits"], ["y"]),
    ]
    shapes = {"w": (1, 20, 4), "r": (1, 20, 5), "bias": (1, 40), "v": (5, 3), "shift": (3,)}
    constants = {name: rng.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
    inputs = {"x": [batch, 4], h: [1, batch, 5], c: [1, batch, 5]}
    outputs = {"y": [batch, 3], next_c: [1, batch, 5], next_h: [1, batch, 5]}
    return write_onnx(path, nodes, inputs, outputs, constants | {"zero": np.int64([0])})


def write_onnx(path, nodes, inputs, outputs, constants):
    ends = (
        [onnx.helper.make_tensor_value_info(name, 1, shape) for name, shape in each.items()]
        for each in (inputs, outputs)
    )
    stored = [onnx.numpy_helper.from_array(values, name) for name, values in constants.items()]
    graph = onnx.helper.make_graph(nodes, "streaming", *ends, stored)
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def onnx_call_by_call(path, recordings, state_shape, pairs, **fixed):
    """onnxruntime's first output for [recording, chunk, ...], and its outputs after the last."""
    session = pytest.importorskip("onnxruntime").InferenceSession(str(path))
    names = [each.name for each in session.get_outputs()]
    state, results = dict.fromkeys(pairs, np.zeros(state_shape, np.float32)), []
    for chunk in recordings.swapaxes(0, 1):
        outputs = session.run(None, {session.get_inputs()[0].name: chunk, **state, **fixed})
        state = {before: outputs[names.index(after)] for before, after in pairs.items()}
        results.append(outputs[0])
    return np.stack(results, 1), outputs
