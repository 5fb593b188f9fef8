"""Counted loops on a plain Tracer, against the same loop in NumPy."""

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from circlet.formats.control_flow.body import Step
from circlet.formats.control_flow.loops import counted_loop
from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ops.tracing import Tracer
from support.oracles import assert_close


@pytest.mark.parametrize(("first", "stride"), [(0, 1), (5, -1), (1, 2)])
def test_a_while_that_reads_and_writes_at_its_counter_is_one_scan(first, stride):
    t, x = Tracer(), Tensor("x", (1, 6, 2))

    def number(value):
        return t.constant(value, INT32)

    def body(carries, any_step):
        i, h, ys, source = carries
        h = t.op("TANH", t.op("ADD", h, t.op("GATHER", source, i, axis=1)))
        following = t.op("ADD", i, number(stride))
        inside = t.op("LESS", following, number(6)), t.op("GREATER", following, number(-1))
        written = any_step.write(ys, h, i, axis=1)
        return Step([following, h, written, source], goes_on=t.op("LOGICAL_AND", *inside))

    initial = [number(first), t.constant([[0, 0]], FLOAT32), t.op("NEG", x), x]
    (last, _, ys, _), _ = counted_loop(t, body, initial, kept={3})
    graph = t.graph([x], [ys])
    (loop,) = [node for node in graph.nodes if node.op == "SCAN"]
    assert [node.op for node in loop.attrs["body"].nodes] == ["ADD", "TANH"]

    values = np.random.default_rng(0).normal(size=(3, 6, 2)).astype(np.float32)
    expected, h, i = -np.float64(values), 0, first
    while 0 <= i < 6:
        expected[:, i] = h = np.tanh(h + np.float64(values[:, i]))
        i += stride
    assert t.value(last) == i
    assert_close(circlet.Session(model_of(graph)).run(values)[0], expected)
