"""Loops whose carries are quantized."""

import numpy as np

import circlet
from circlet.analysis.layers import model_of
from circlet.ir import Graph, Quantization, Tensor, constant
from circlet.ir.loop import Carry, Loop
from circlet.ops.tracing import make_node
from circlet.ops.unrolling import unrolled
from support.oracles import assert_close

UNITS = 6


def on_steps(tensor, scale):
    tensor.quantization = Quantization(np.float32([scale]), np.int64([0]))
    return tensor


def steps_of(name):
    return on_steps(Tensor(name, (1, UNITS), np.dtype(np.int8)), 1 / 64)


def test_a_gradient_passes_through_an_int8_carry():
    x, y = Tensor("x", (1, UNITS)), Tensor("y", (1, UNITS))
    codes = np.random.default_rng(0).integers(-60, 60, (UNITS, UNITS))
    weights = on_steps(constant(codes, np.int8, "w"), 1 / 128)
    carry = Carry(*map(steps_of, ("first", "before", "after", "last")))
    body = [make_node("FULLY_CONNECTED", [carry.before, weights, None], [carry.after])]
    nodes = (
        make_node("QUANTIZE", [x], [carry.first]),
        *Loop(3, [carry], [], [], body).closed("SCAN"),
        make_node("DEQUANTIZE", [carry.last], [y]),
    )
    graph = Graph((x,), (y,), nodes)
    data = np.float32(np.random.default_rng(1).uniform(-1, 1, (4, UNITS)))
    looped, spelled_out = (
        circlet.vjp(model_of(each), [data], [np.ones_like(data)], ["w"])["w"]
        for each in (graph, unrolled(graph))
    )
    assert_close(looped, spelled_out, 1e-5)
