"""Seeded random graphs through the optimizer, for files and for the compiler; and its cost."""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from circlet.passes.driver import PASSES, run_passes
from circlet.passes.editor import Goal
from circlet.passes.expansion import expand, graph_for_shapes
from circlet.support.errors import ModelError
from support.net import random_batch
from support.optimizing import (
    TO_NCHW,
    TO_NHWC,
    Algebra,
    assert_same_results,
    converted_model,
    counts,
    optimize,
    optimized,
    transposes_of_data,
)
from support.oracles import Float64Model, assert_close, run_litert


def seeds(fast, slow):
    return [*range(fast), *(pytest.param(s, marks=pytest.mark.slow) for s in range(fast, slow))]


def stored_bytes(model):
    return sum(tensor.nbytes for tensor in model.graph.tensors if tensor.is_constant)


@pytest.mark.parametrize("seed", seeds(60, 600))
def test_all_passes_keep_the_results(seed):
    model = converted_model(seed)
    result = optimized(model, format=["tflite", "circle"][seed % 2])
    assert transposes_of_data(result.graph) <= transposes_of_data(model.graph)
    assert stored_bytes(result) <= stored_bytes(model) + 256 * len(model.graph.nodes)


@pytest.mark.parametrize("seed", seeds(12, 100))
def test_each_pass_alone_keeps_the_results(seed):
    model = converted_model(seed)
    for one in PASSES:
        result = optimized(model, [one], "circle")
        assert transposes_of_data(result.graph) <= transposes_of_data(model.graph), one.name


def test_the_random_graphs_give_every_pass_work():
    changes = Counter()
    for seed in range(60):
        changes += run_passes(converted_model(seed).graph, PASSES, Goal("circle"))[1]
    assert set(changes) | {"dead-code"} == {one.name for one in PASSES}


@pytest.mark.parametrize("seed", seeds(10, 150))
def test_litert_agrees_and_a_saved_result_is_final(seed, tmp_path):
    model = converted_model(seed)
    circlet.save(optimize(model), tmp_path / "once.tflite")
    inputs = random_batch(model.inputs, 1, seed)
    results = run_litert(tmp_path / "once.tflite", inputs)
    for actual, wanted in zip(results, Float64Model(model, []).run(inputs), strict=True):
        assert_close(actual, wanted, scale=max(np.abs(wanted).max(), 1))
    circlet.save(optimize(circlet.load(tmp_path / "once.tflite")), tmp_path / "twice.tflite")
    assert (tmp_path / "twice.tflite").read_bytes() == (tmp_path / "once.tflite").read_bytes()


@pytest.mark.parametrize("seed", seeds(30, 300))
def test_gradients_through_the_compiler(seed):
    model = converted_model(seed)
    trainable = list(model.parameters)[:: 1 + seed % 2]
    inputs = random_batch(model.inputs, 1, seed)
    cotangents = random_batch(model.outputs, 1, seed + 1)
    expected = Float64Model(model, trainable).vjp(inputs, cotangents)
    for name, actual in circlet.vjp(model, inputs, cotangents, list(expected)).items():
        assert_close(actual, expected[name], 1e-4, scale=max(np.abs(expected[name]).max(), 1))


def resized(model, shape):
    graph = graph_for_shapes(model, (shape,) * len(model.inputs))
    return replace(model, graph=graph)


@pytest.mark.parametrize("axes", [(0,), (0, 1)], ids=["batch", "batch and height"])
@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_results_hold_at_other_sizes_of_unknown_axes(axes, count):
    compared = 0
    for seed in range(count):
        model = converted_model(seed)
        opened = {tensor: replace(tensor, unknown_axes=axes) for tensor in model.inputs}
        model = model_of(model.graph.with_tensors(opened))
        result = optimize(model)
        assert optimize(result) is result, seed
        for size in (1, 2, 11):
            shape = tuple(size if a in axes else n for a, n in enumerate(model.inputs[0].shape))
            try:
                expand(resized(model, shape).graph)
            except ModelError:
                continue  # the original has the size baked in
            assert_same_results(resized(result, shape), resized(model, shape))
            compared += size > 1
    assert compared > count / 4


def residual_blocks(nodes):
    """One long region of NCHW additions, with a convolution and BatchNorm beside each."""
    net = Algebra()
    x = net.input(1, 4, 3, 5)
    while len(net.nodes) < nodes:
        y = net.transpose(net.conv(net.transpose(x, TO_NHWC), 4, (1, 1)), TO_NCHW)
        y = net("ADD", net("MUL", y, net.weight(4, 1, 1)), net.weight(4, 1, 1))
        x = net("RELU", net("ADD", x, y))
    return net.model()


def one_layout_chain(nodes):
    net = Algebra()
    x = net.input(2, 3, 4)
    while len(net.nodes) < nodes:
        x = net.transpose(x, net.rng.permutation(3))
        x = net.reshape(net.reshape(x, -1), *x.shape)
    return net.model()


def many_outputs(nodes):
    net = Algebra()
    x, order = net.input(2, 3, 4), net.ints([2, 0, 1])
    outputs = []
    while len(net.nodes) < nodes:
        y = net("MUL", net.op("TRANSPOSE", x, order), net.weight(3))
        outputs.append(net.transpose(net("ADD", y, 0), [1, 2, 0]))
    return net.model(*outputs)


def calls_made_by(function):
    """Of Python and C functions: a measure of work that a busy machine does not change."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("build", [residual_blocks, one_layout_chain, many_outputs])
@pytest.mark.parametrize("nodes", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_work_grows_linearly(build, nodes):
    small, large = build(100), build(nodes)
    per_node = [
        calls_made_by(lambda model=model: optimize(model)) / len(model.graph.nodes)
        for model in (small, large)
    ]
    assert per_node[1] < 1.2 * per_node[0]


def test_a_deep_network_is_finished_not_abandoned():
    model = residual_blocks(700)
    assert counts(optimize(model)) == {"CONV_2D": 100, "ADD": 100, "TRANSPOSE": 2}
