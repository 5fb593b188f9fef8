"""The optimizer's clean-up passes, and all that must survive a rewrite."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from circlet.formats.one.circle_plus import stored_settings
from circlet.ir import Quantization, Tensor
from circlet.passes.driver import primitives_for
from circlet.passes.variables import Variables
from circlet.support.errors import SettingsError
from support.circle_files import add_extras, edited_file, record, unpack
from support.net import random_batch
from support.optimizing import TO_NCHW, TO_NHWC, Algebra, counts, operators, optimized
from support.oracles import Float64Model, assert_close, litert, run_litert


def with_batch_norm(net, x, channels=4):
    y = net.transpose(net.conv(net.transpose(x, TO_NHWC), channels), TO_NCHW)
    y = net("MUL", y, net.weight(1, channels, 1, 1))
    return net("RELU", net("ADD", y, net.weight(1, channels, 1, 1)))


def nchw_network():
    net = Algebra()
    return net.model(with_batch_norm(net, with_batch_norm(net, net.input(1, 3, 5, 6))))


def test_outputs_that_are_inputs_constants_or_duplicates(tmp_path):
    net = Algebra()
    x, table = net.input(2, 3), net.weight(2, 3)
    first, second = net("TANH", x), net("TANH", x)
    there_and_back = net.transpose(net.transpose(x, (1, 0)), (1, 0))
    outputs = [x, table, first, second, first, there_and_back]
    outputs += [net("ADD", first, 0), net("NEG", table), net("MUL", net("EXP", x), 1)]
    model = net.model(*outputs)
    result = optimized(model)
    assert not {"TRANSPOSE", "MUL"} & set(operators(result))
    circlet.save(result, tmp_path / "a.tflite")
    inputs = random_batch(model.inputs, 1)
    results = run_litert(tmp_path / "a.tflite", inputs)
    for actual, wanted in zip(results, Float64Model(model).run(inputs), strict=True):
        assert_close(actual, wanted)


def test_the_original_is_untouched_and_unused_inputs_stay():
    net = Algebra()
    net.input(1, 2)
    model = net.model(with_batch_norm(net, net.input(1, 3, 5, 6)))

    def described():
        return [(node.op, repr(node.inputs), repr(node.outputs)) for node in model.graph.nodes]

    before = described()
    assert operators(optimized(model)) == ["TRANSPOSE", "CONV_2D", "TRANSPOSE"]
    assert described() == before


def test_dead_code_goes_but_an_unknown_operator_stays():
    net = Algebra()
    x = net.input(2, 3)
    net("EXP", net("TANH", x))
    net("SIN", x)
    net.nodes[-1].op = "CUSTOM:Log"
    assert operators(circlet.optimize(net.model(net("COS", x)))) == ["CUSTOM:Log", "COS"]


def test_a_zero_that_broadcasts_is_no_identity():
    net = Algebra()
    y = net("ADD", net("TANH", net.input(1, 3)), net.constant(np.zeros((2, 3))))
    assert operators(optimized(net.model(y))) == ["TANH", "ADD"]


GROWING = {
    "BROADCAST_TO": lambda net: net("BROADCAST_TO", net.weight(40), net.ints([40, 40])),
    "TILE": lambda net: net("TILE", net.weight(1, 40), net.ints([40, 1])),
    "MUL": lambda net: net("MUL", net.weight(40, 1), net.weight(40)),
    "DEQUANTIZE": lambda net: net("DEQUANTIZE", net.constant(np.ones((40, 40)), np.float16)),
}


@pytest.mark.parametrize("op", GROWING)
def test_folding_does_not_bloat(op):
    net = Algebra()
    model = net.model(net("SUB", net.input(40, 40), GROWING[op](net)))
    assert operators(optimized(model)) == [op, "SUB"]


def test_a_shared_constant_is_not_copied_but_a_private_one_is_folded():
    net = Algebra()
    x, shared = net.input(40, 40), net.weight(40, 40)
    private = net("TANH", net.transpose(net.weight(40, 40), (1, 0)))
    y = net("SUB", net("SUB", net("SUB", x, private), shared), net("EXP", shared))
    assert counts(optimized(net.model(y))) == {"SUB": 3, "EXP": 1}


def test_shared_weights_are_not_scaled_for_one_of_their_layers():
    net = Algebra()
    x, weights = net.input(1, 20), net.weight(20, 20)
    y = net("MUL", net("FULLY_CONNECTED", x, weights, None), net.weight(20))
    model = net.model(net("FULLY_CONNECTED", y, weights, None))
    assert list(optimized(model).parameters) == list(model.parameters)


def test_an_infinite_scale_is_not_folded():
    net = Algebra()
    model = net.model(net("MUL", net.dense(net.input(1, 3), 2), net.constant([1, np.inf])))
    assert operators(circlet.optimize(model)) == ["FULLY_CONNECTED", "MUL"]


def test_parameters_keep_their_names():
    model = nchw_network()
    layers = [node for node in model.graph.nodes if node.op == "CONV_2D"]
    names = [tensor.name for node in layers for tensor in node.operands[1:]]
    assert list(optimized(model).parameters) == names


def test_equal_parameters_stay_apart_and_other_constants_merge(tmp_path):
    net = Algebra()
    x = net.input(1, 3)
    branches = [
        net("FULLY_CONNECTED", x, net.constant(np.eye(3)), net.constant(np.ones(3)))
        for _ in range(2)
    ]
    model = net.model(*(net("MAXIMUM", y, net.constant([0, 1, 2])) for y in branches))
    circlet.save(optimized(model), tmp_path / "a.tflite")
    result = circlet.load(tmp_path / "a.tflite")
    assert list(result.parameters) == list(model.parameters)
    assert sum(tensor.is_constant for tensor in result.graph.tensors) == 5


def test_the_compilers_graph_does_not_depend_on_the_values_of_weights():
    def compiled(value):
        net = Algebra()
        y = net("DIV", net.conv(net.input(1, 9, 9, 2), 3), net.constant([value] * 3))
        y = net("MUL", net("TANH", y), net.constant([value] * 3))
        graph = primitives_for(net.model(y), ((1, 9, 9, 2),), Variables())
        return [(node.op, node.output.shape) for node in graph.nodes]

    assert compiled(0.0) == compiled(1.0) == compiled(2.0)


def test_the_compiler_drops_transposes_and_keeps_each_variable():
    model = nchw_network()
    variables = {t: Tensor(t.name, t.shape) for t in model.parameters.values()}
    graph = primitives_for(model, (model.inputs[0].shape,), Variables(variables))
    varying = graph.downstream_of(graph.inputs)
    assert sum(node.op == "transpose" and node.output in varying for node in graph.nodes) == 2
    assert len(variables) == 8
    assert set(variables.values()) <= set(graph.tensors)


def quantized(model, scales):
    """With int8 in place of each computed tensor and input, at the given scales."""
    tensors = [tensor for tensor in model.graph.tensors if not tensor.is_constant]
    changed = {
        tensor: replace(
            tensor,
            dtype=np.dtype(np.int8),
            quantization=Quantization(np.float32([scale]), np.int64([3])),
        )
        for tensor, scale in zip(tensors, scales, strict=True)
    }
    return model_of(model.graph.with_tensors(changed))


@pytest.mark.parametrize(
    ("last_scale", "expected"),
    [(0.25, ["ADD"]), (0.125, ["ADD", "RELU"])],
    ids=["same", "rescaled"],
)
def test_quantized_tensors_keep_their_parameters(last_scale, expected, tmp_path):
    net = Algebra()
    x = net.transpose(net.input(1, 3, 4, 5), TO_NCHW)
    net.transpose(net("RELU", net("ADD", x, x)), TO_NHWC)
    model = quantized(net.model(), [0.1, 0.1, 0.25, last_scale, last_scale])
    result = circlet.optimize(model)
    assert operators(result) == expected
    inputs = [np.random.default_rng(0).integers(-128, 128, (1, 3, 4, 5), np.int8)]
    circlet.save(model, tmp_path / "before.tflite")
    circlet.save(result, tmp_path / "after.tflite")
    after, before = (run_litert(tmp_path / f"{n}.tflite", inputs)[0] for n in ("after", "before"))
    assert_close(after, before)
    details = litert(tmp_path / "after.tflite").get_output_details()
    assert details[0]["quantization"] == (last_scale, 3)


@pytest.mark.parametrize("nhwc", [False, True])
def test_signatures_and_metadata_survive_and_stale_tables_go(nhwc, tmp_path):
    def add_tables(root):
        add_extras(root)
        root.metadata.append(record("Metadata", name="ONE_op_table", buffer=len(root.buffers) - 1))

    model = circlet.load(edited_file(nchw_network(), tmp_path / "in.tflite", add_tables))
    with zipfile.ZipFile(tmp_path / "in.tflite", "a") as archive:
        archive.writestr("labels.txt", "a\nb\n")
    result = circlet.optimize(
        circlet.load(tmp_path / "in.tflite"), nhwc_inputs=nhwc, nhwc_outputs=nhwc
    )
    assert counts(result)["TRANSPOSE"] == (0 if nhwc else 2)
    circlet.save(result, tmp_path / "out.tflite")

    root = unpack(tmp_path / "out.tflite")
    metadata = {entry.name: bytes(root.buffers[entry.buffer].data) for entry in root.metadata}
    assert metadata[b"note"] == b"payload"
    assert b"ONE_op_table" not in metadata
    with zipfile.ZipFile(tmp_path / "out.tflite") as archive:
        assert archive.read("labels.txt") == b"a\nb\n"
    saved = circlet.load(tmp_path / "out.tflite")
    assert [t.name for t in saved.inputs + saved.outputs] == ["x0", model.outputs[0].name]
    (x,), order = random_batch(model.inputs, 1), TO_NHWC if nhwc else range(4)
    runner = litert(tmp_path / "out.tflite").get_signature_runner("serve")
    scores = runner(image=np.ascontiguousarray(x.transpose(order)))["scores"]
    assert_close(scores, Float64Model(model).run([x])[0].transpose(order))


def test_circle_plus_lists_follow_their_operators(tmp_path):
    model = circlet.configure(nchw_network(), trainable=list(range(7, 12)), loss="mse")
    circlet.save(circlet.optimize(model), tmp_path / "a.circle")
    result = circlet.load(tmp_path / "a.circle")
    assert operators(result) == ["TRANSPOSE", "CONV_2D", "CONV_2D", "TRANSPOSE"]
    assert stored_settings(result).trainable_ops == (2, 3)
    assert list(circlet.Trainer(result).get_weights()) == list(result.parameters)[2:]


def test_choosing_passes():
    model = nchw_network()
    pushed = counts(circlet.optimize(model, only="push-transposes"))
    assert (pushed["TRANSPOSE"], pushed["MUL"]) == (2, 2)
    assert counts(circlet.optimize(model, skip=["fold-scale-shift"]))["MUL"] == 2
    with pytest.raises(SettingsError, match=r"no pass 'fold'.*fold-constants"):
        circlet.optimize(model, only="fold")


def test_litert_does_not_overwrite_what_is_still_needed(tmp_path):
    net = Algebra()
    shared = net("MUL", net("TANH", net.input(1, 6)), net.weight(6))
    shifted = net("ADD", net.transpose(shared, (1, 0)), net.weight(6, 1))
    model = net.model(net("SIN", shifted), net("COS", shared))
    result = circlet.optimize(model)
    assert "TRANSPOSE" not in operators(result)
    assert circlet.optimize(result) is result
    circlet.save(result, tmp_path / "a.tflite")
    inputs = random_batch(model.inputs, 1)
    results = run_litert(tmp_path / "a.tflite", inputs)
    for actual, wanted in zip(results, Float64Model(model).run(inputs), strict=True):
        assert_close(actual, wanted)
