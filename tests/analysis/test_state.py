"""Which inputs and outputs are taken for state."""

from dataclasses import replace

import pytest

import circlet
from circlet.analysis.state import state_of
from support.net import Net
from support.streaming import explicit_lstm


def pairs(graph):
    """By their places."""
    found = state_of(graph)
    return [(graph.inputs.index(each.before), graph.outputs.index(each.after)) for each in found]


def gru(net, x, h):
    def mixed(function):
        return net.op(function, net.op("ADD", net.dense(x, 5), net.dense(h, 5)))

    gate = mixed("LOGISTIC")
    news = net.op("MUL", net.op("SUB", net.constant(1), gate), mixed("TANH"))
    return net.op("ADD", net.op("MUL", gate, h), news)


def elman(net, x, h):
    return net.op("TANH", net.op("ADD", net.dense(x, 5), net.dense(h, 5)))


def delay_line(net, x, h):
    joined = net.op("CONCATENATION", h, net.dense(x, 2), axis=1)
    return net.op("SLICE", joined, net.ints([0, 2]), net.ints([1, 5]))


def masking_denoiser(net, level, noisy):
    hidden = net.op("ADD", net.dense(level, 7), net.dense(noisy, 7), activation="RELU")
    return net.op("MUL", noisy, net.op("LOGISTIC", net.dense(hidden, 5)))


def residual_denoiser(net, level, noisy):
    hidden = net.op("TANH", net.op("ADD", net.dense(level, 7), net.dense(noisy, 7)))
    return net.op("ADD", noisy, net.dense(hidden, 5))


def around(block, width=3):
    net = Net()
    result = block(net, net.input(1, width), net.input(1, 5))
    return net.model(net.dense(result, 2), result).graph


@pytest.mark.parametrize("block", [gru, elman, delay_line])
def test_the_graph_shows_state_without_names(block):
    assert pairs(around(block)) == [(1, 1)]


@pytest.mark.parametrize("block", [masking_denoiser, residual_denoiser])
def test_equal_shapes_are_no_state(block):
    assert pairs(around(block)) == []


def test_names_decide_where_the_graph_cannot():
    graph = around(elman, width=5)
    assert pairs(graph) == []
    assert pairs(around(gru, width=5)) == [(1, 1)]
    named = {graph.inputs[1]: "h0", graph.outputs[1]: "hn"}
    graph = graph.with_tensors({t: replace(t, name=name) for t, name in named.items()})
    assert pairs(graph) == [(1, 1)]


def test_the_two_states_of_an_lstm_are_not_confused(tmp_path):
    assert pairs(circlet.load(explicit_lstm(tmp_path / "m.onnx")).graph) == [(1, 2), (2, 1)]
