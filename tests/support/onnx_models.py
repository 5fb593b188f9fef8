"""Small ONNX models in ONNX's text syntax, and onnxruntime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import circlet
from support.oracles import assert_close


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def build(text, opset=17, **weights):
    """`text` is "(inputs) => (outputs) { nodes }". A weight is an array, or a shape to fill."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {text}")
    for domain in sorted({node.domain for node in proto.graph.node} - {"", "local"}):
        proto.opset_import.add(domain=domain, version=1)
    for seed, (name, given) in enumerate(weights.items(), 1):
        values = normal(*given, seed=seed) / 2 if isinstance(given, tuple) else np.asarray(given)
        proto.graph.initializer.append(numpy_helper.from_array(values, name))
    return proto


def write(folder, proto, name="model.onnx"):
    path = folder / name
    path.write_bytes(proto.SerializeToString())
    return path


def run_onnxruntime(model, *inputs):
    """`model` is a path or a ModelProto."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_runs_trains_and_saves(path, inputs, trained, oracle=None, tolerance=2e-5):
    """Exactly the `trained` initializers move, and onnxruntime agrees before and after."""

    def agreed_output(model, source):
        expected = run_onnxruntime(source, *inputs)
        for ours, theirs in zip(
            circlet.Session(model, threads=1).run(*inputs), expected, strict=True
        ):
            assert_close(ours, theirs.astype(np.float32), tolerance=tolerance)
        return expected[0].astype(np.float32)

    model, out = circlet.load(path), path.with_name("trained.onnx")
    before = agreed_output(model, oracle or path)
    target = before + normal(*before.shape, seed=5)
    trainer = circlet.Trainer(
        model, loss="mse", optimizer=circlet.Adam(0.003), batch_size=len(before), threads=1
    )
    for _ in range(4):
        trainer.step(list(inputs), target)
    circlet.save(trainer.model, out)
    after = agreed_output(trainer.model, out)
    assert np.square(after - target).mean() < np.square(before - target).mean()
    old, new = initializers(onnx.load(path)), initializers(saved := onnx.load(out))
    assert {name for name in new if (old[name] != new[name]).any()} == set(trained)
    assert all(old[name].dtype == new[name].dtype for name in new)
    return saved


def initializers(proto):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def with_initializers(proto, arrays):
    changed = onnx.ModelProto()
    changed.CopyFrom(proto)
    for tensor in changed.graph.initializer:
        if tensor.name in arrays:
            tensor.CopyFrom(numpy_helper.from_array(np.float32(arrays[tensor.name]), tensor.name))
    return changed


def classifier():
    return build(
        """(float[N, 4] x) => (float[N, 3] y) {
            g = Gemm <transB = 1> (x, w, b)
            n = BatchNormalization(g, scale, shift, mean, variance)
            held = Constant <value = float[2, 3] {1, 2, 3, -1, 0, 1}> ()
            y = MatMul(n, held)
        }""",
        w=(2, 4),
        b=(2,),
        scale=(2,),
        shift=(2,),
        mean=(2,),
        variance=np.float32([1, 2]),
    )


def text_model():
    return build(
        """(int64[N, T] ids) => (float[N, 3] y) {
            shape = Shape(ids)
            length = Gather(shape, one)
            positions = Range(zero, length, one)
            words = Gather(table, ids)
            places = Gather(position_table, positions)
            e = Add(words, places)
            keys = Transpose <perm = [0, 2, 1]> (e)
            scores = MatMul(e, keys)
            attention = Softmax(scores)
            mixed = MatMul(attention, e)
            steps = Transpose <perm = [1, 0, 2]> (mixed)
            all, last = GRU <hidden_size = 3> (steps, w, r)
            y = Squeeze(last, first_axis)
        }""",
        table=(11, 4),
        position_table=(20, 4),
        w=(1, 9, 4),
        r=(1, 9, 3),
        zero=0,
        one=1,
        first_axis=[0],
    )
