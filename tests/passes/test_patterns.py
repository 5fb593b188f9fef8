"""Spelled-out functions and pads: what is recognized, and near misses that must be left."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.passes import patterns
from circlet.passes.editor import Pass, sweeping
from support.net import random_batch
from support.onert import run_onert
from support.optimizing import Algebra, assert_same_results, counts, operators, optimized
from support.oracles import Float64Model, assert_close, run_litert


def model_of(function, shape=(2, 3, 5, 4)):
    net = Algebra()
    return net.model(function(net, net.input(*shape)))


def erf_gate(f, x, root=2**0.5):
    return f("ADD", 1, f("ERF", f("DIV", x, root)))


def tanh_gate(f, x, cubic=0.044715):
    inner = f("ADD", x, f("MUL", f("POW", x, 3), cubic))
    return f("ADD", f("TANH", f("MUL", math.sqrt(2 / math.pi), inner)), 1)


def factored_tanh_gate(f, x):
    inner = f("ADD", f("MUL", f("MUL", x, 0.044715), x), 1)
    return f("ADD", 1, f("TANH", f("MUL", f("MUL", x, 0.7978845608), inner)))


@pytest.mark.parametrize("gate", [erf_gate, tanh_gate, factored_tanh_gate])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_gelu_in_any_order(gate, order):
    def gelu(f, x):
        factors = [0.5, x, gate(f, x)]
        first, second, third = (factors[index] for index in order)
        return f("MUL", f("MUL", first, second), third)

    (node,) = optimized(model_of(gelu)).graph.nodes
    assert (node.op, node.attrs["approximate"]) == ("GELU", gate is not erf_gate)


@pytest.mark.parametrize("erf", ["CUSTOM:FlexErf", "CUSTOM:Erf"])
def test_gelu_around_tensorflows_erf(erf):
    model = model_of(lambda f, x: f("DIV", f("MUL", x, erf_gate(f, x)), 2))
    nodes = [replace(node, op=erf) if node.op == "ERF" else node for node in model.graph.nodes]
    result = circlet.optimize(replace(model, graph=replace(model.graph, nodes=tuple(nodes))))
    assert operators(result) == ["GELU"]
    assert_same_results(result, model)


def ones_prelu(f, x):
    negative = f("MUL", f("SUB", x, f("ABS", x)), f.weight(4))
    return f("ADD", f("RELU", x), f("MUL", negative, 0.5))


def keras_prelu(f, x):
    return f("SUB", f("RELU", x), f("MUL", f.weight(1, 1, 4), f("RELU", f("NEG", x))))


def rms(f, x, axis=-1):
    return f("RSQRT", f("ADD", f.mean(f("SQUARE", x), axis), 0.01))


def standardized(f, x, axes=(1, 2)):
    centred = f("SUB", x, f.mean(x, 1, 2))
    return f("DIV", centred, f("SQRT", f("ADD", f.mean(f("POW", centred, 2), *axes), 0.01)))


def tensorflows_instance_norm(f, x):
    mean = f.mean(x, 1, 2)
    variance = f.mean(f("SQUARED_DIFFERENCE", x, mean), 1, 2)
    inverse = f("MUL", f("RSQRT", f("ADD", variance, 0.01)), f.weight(4))
    shift = f("SUB", f.weight(4), f("MUL", mean, inverse))
    return f("ADD", f("MUL", x, inverse), shift, activation="RELU")


def rotary(f, x, table=(4,), swap=False):
    halves = [f.cut(x, [0, 0, 0, start], [*x.shape[:3], start + 2]) for start in (0, 2)]
    first, second = halves[::-1] if swap else halves
    turned = f("CONCATENATION", f("NEG", second), first, axis=-1)
    return f("ADD", f("MUL", x, f.weight(*table)), f("MUL", f.weight(*table), turned))


def scaled_and_shifted(f, x):
    return f("ADD", f("MUL", x, f.weight(4)), f.weight(1, 1, 1, 4))


RECOGNIZED = {
    "ONE's prelu": (ones_prelu, ["PRELU"]),
    "Keras' prelu": (keras_prelu, ["PRELU"]),
    "one slope": (
        lambda f, x: f("ADD", f("MAXIMUM", 0, x), f("MUL", f("MINIMUM", x, 0), 0.2)),
        ["LEAKY_RELU"],
    ),
    "relu": (lambda f, x: f("MAXIMUM", x, 0), ["RELU"]),
    "min of max": (lambda f, x: f("MINIMUM", f("MAXIMUM", x, 0), 6), ["RELU6"]),
    "max of min": (lambda f, x: f("MAXIMUM", 0, f("MINIMUM", 6, x)), ["RELU6"]),
    "relu of min": (lambda f, x: f("RELU", f("MINIMUM", x, 6)), ["RELU6"]),
    "rsqrt": (lambda f, x: f("DIV", 1, f("SQRT", f("EXP", x))), ["EXP", "RSQRT"]),
    "over sqrt": (
        lambda f, x: f("DIV", x, f("SQRT", f("EXP", x)), activation="RELU"),
        ["EXP", "RSQRT", "MUL"],
    ),
    "means": (lambda f, x: f.mean(f.mean(x, 1), -2), ["MEAN"]),
    "means that drop axes": (
        lambda f, x: f.mean(f.mean(x, 1, keep_dims=False), 1, keep_dims=False),
        ["MEAN"],
    ),
}
FOR_CIRCLE = {
    "rms norm": (lambda f, x: f("MUL", x, rms(f, x)), ["RMS_NORM"]),
    "scale after": (lambda f, x: f("MUL", f.weight(4), f("MUL", x, rms(f, x))), ["RMS_NORM"]),
    "scale before": (lambda f, x: f("MUL", f("MUL", x, f.weight(4)), rms(f, x)), ["RMS_NORM"]),
    "instance norm": (lambda f, x: scaled_and_shifted(f, standardized(f, x)), ["INSTANCE_NORM"]),
    "TensorFlow's instance norm": (tensorflows_instance_norm, ["INSTANCE_NORM"]),
    "rope": (rotary, ["ROPE"]),
}
NEAR_MISSES = {
    "erf of another multiple": lambda f, x: f("MUL", f("MUL", x, 0.5), erf_gate(f, x, 1.414)),
    "another cubic": lambda f, x: f("MUL", f("MUL", x, 0.5), tanh_gate(f, x, 0.0447)),
    "no half": lambda f, x: f("MUL", x, erf_gate(f, x)),
    "gate of another": lambda f, x: f("MUL", f("MUL", x, 0.5), erf_gate(f, f("TANH", x))),
    "activation within": lambda f, x: f("MUL", f("MUL", x, 0.5, activation="RELU"), erf_gate(f, x)),
    "another bound": lambda f, x: f("MAXIMUM", f("MINIMUM", x, 5), -1),
    "a zero that broadcasts": lambda f, x: f("MAXIMUM", x, f.constant(np.zeros((1,) * 5))),
    "rms of another axis": lambda f, x: f("MUL", x, rms(f, x, 1)),
    "rms of another": lambda f, x: f("MUL", x, rms(f, f("TANH", x))),
    "swapped halves": lambda f, x: rotary(f, x, swap=True),
    "a table that onert would misread": lambda f, x: rotary(f, x, (5, 4)),
}


@pytest.mark.parametrize("name", RECOGNIZED)
def test_recognized(name, tmp_path):
    function, expected = RECOGNIZED[name]
    model = model_of(function)
    result = optimized(model)
    assert operators(result) == expected
    circlet.save(result, tmp_path / "a.tflite")
    inputs = [4 * random_batch(model.inputs, 1)[0]]
    assert_close(run_litert(tmp_path / "a.tflite", inputs)[0], Float64Model(model).run(inputs)[0])


@pytest.mark.parametrize("name", FOR_CIRCLE)
def test_recognized_only_for_circle(name):
    function, expected = FOR_CIRCLE[name]
    assert operators(optimized(model_of(function), format="circle")) == expected
    assert expected[0] not in operators(optimized(model_of(function), format="tflite"))


# onert's CPU back end refuses to load PRELU and INSTANCE_NORM.
@pytest.mark.parametrize("name", ["one slope", "min of max", "over sqrt", "scale after", "rope"])
def test_onert_runs_what_is_recognized(name, tmp_path):
    model = model_of((RECOGNIZED | FOR_CIRCLE)[name][0])
    circlet.save(circlet.optimize(model, format="circle"), tmp_path / "a.circle")
    inputs = random_batch(model.inputs, 1)
    (actual,) = run_onert(tmp_path / "a.circle", inputs, [model.outputs[0].shape])
    assert_close(actual, Float64Model(model).run(inputs)[0])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left(name):
    model = model_of(NEAR_MISSES[name])
    assert operators(optimized(model, format="circle")) == operators(model)


def test_a_variance_over_other_axes_is_no_instance_norm():
    model = model_of(lambda f, x: standardized(f, x, axes=(1,)))
    assert "INSTANCE_NORM" not in operators(optimized(model, format="circle"))


def test_rope_with_a_row_per_position_on_request():
    passes = [Pass("rope", "", sweeping((["ADD"], patterns.any_rope)))]
    model = model_of(lambda f, x: rotary(f, x, (5, 4)))
    assert operators(optimized(model, passes, "circle")) == ["ROPE"]


def test_a_scale_after_a_norm_keeps_its_name():
    model = model_of(FOR_CIRCLE["scale after"][0])
    assert list(optimized(model, format="circle").parameters) == list(model.parameters) != []


def margins(before, after):
    return [[0, 0], [before, after], [before, after], [0, 0]]


@pytest.mark.parametrize("layer", ["conv", "depthwise", "max"])
@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (2, 3, 1), (3, 1, 2)]
)
def test_a_pad_is_fused_exactly_when_it_equals_same_padding(layer, taps, stride, dilation):
    def windowed(size, amounts):
        net = Algebra()
        x = net.input(1, size, size, 2)
        window = {"taps": (taps, taps), "stride": (stride, stride), "padding": "SAME"}
        if amounts:
            x = net.pad(x, margins(*amounts), -np.inf if layer == "max" else None)
            window["padding"] = "VALID"
        if layer == "max":
            return net.model(net("RELU", net.pool("MAX", x, **window)))
        window["dilation"] = (dilation, dilation)
        return net.model(
            net.conv(x, 3, **window) if layer == "conv" else net.depthwise(x, **window)
        )

    verdicts = set()
    for size, *amounts in itertools.product((5, 6, 7), range(3), range(1, 3)):
        padded = windowed(size, amounts)
        x = random_batch(padded.inputs, 1)
        explicit, same = (Float64Model(m).run(x)[0] for m in (padded, windowed(size, None)))
        is_same = np.array_equal(explicit, same)
        assert (len(optimized(padded).graph.nodes) == 1) == is_same, (size, amounts)
        verdicts.add(is_same)
    assert verdicts == {True, False}


def pooled(f, x, kind="MAX", taps=3):
    return f.pool(kind, x, (taps, taps), (1, 1), padding="VALID")


PADS = {
    "an average counts explicit padding": (
        lambda f, x: pooled(f, f.pad(x, margins(1, 1)), "AVERAGE"),
        ["PAD", "AVERAGE_POOL_2D"],
    ),
    "zeros can win a maximum": (
        lambda f, x: pooled(f, f.pad(x, margins(1, 1))),
        ["PAD", "MAX_POOL_2D"],
    ),
    "but not after a ReLU": (
        lambda f, x: pooled(f, f.pad(f("RELU", x), margins(1, 1))),
        ["RELU", "MAX_POOL_2D"],
    ),
    "a low fill after a ReLU": (
        lambda f, x: pooled(f, f.pad(f("RELU", x), margins(2, 1), -9)),
        ["RELU", "PAD", "MAX_POOL_2D"],
    ),
    "a low fill of any data": (
        lambda f, x: pooled(f, f.pad(x, margins(2, 1), -9)),
        ["PADV2", "MAX_POOL_2D"],
    ),
    "a window of nothing but fill": (
        lambda f, x: pooled(f, f.pad(f("RELU", x), margins(2, 1), -9), taps=2),
        ["RELU", "PADV2", "MAX_POOL_2D"],
    ),
    "ones before a convolution": (
        lambda f, x: f.conv(f.pad(x, margins(1, 1), 1), 2, padding="VALID"),
        ["PADV2", "CONV_2D"],
    ),
    "equal fills": (lambda f, x: f.pad(f.pad(x, margins(1, 0), 0), margins(2, 1)), ["PAD"]),
    "other fills": (
        lambda f, x: f.pad(f.pad(x, margins(1, 0), 2), margins(2, 1)),
        ["PADV2", "PAD"],
    ),
}


@pytest.mark.parametrize("name", PADS)
def test_pads(name):
    function, expected = PADS[name]
    assert operators(optimized(model_of(function))) == expected


def test_the_compiler_keeps_gradients_where_values_tie():
    def ties(f, x):
        clamped = f("MINIMUM", f("MAXIMUM", f("MUL", x, 2), 0), 6)
        return pooled(f, f.pad(f("ABS", clamped), margins(1, 1), -1))

    for model in (model_of(ties), model_of(lambda f, x: f("MAXIMUM", f("MUL", x, 2), 0))):
        x = np.random.default_rng(0).choice(np.float32([0, 0, 3]), model.inputs[0].shape)
        cotangents = random_batch(model.outputs, 1)
        expected = Float64Model(model).vjp([x], cotangents)["x0"]
        assert_close(circlet.vjp(model, [x], cotangents, ["x0"])["x0"], expected)
        assert not counts(circlet.optimize(model))["MAXIMUM"]
