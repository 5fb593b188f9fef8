"""Chains of transposes and reshapes, judged by NumPy."""

import itertools
import math
import random

import numpy as np
import pytest

import circlet
from circlet.passes.chains import Move, shortest_chains, traced_walk, walk_of
from support.optimizing import (
    TO_NCHW,
    TO_NHWC,
    Algebra,
    counts,
    operators,
    optimize,
    optimized,
    run_resized,
    with_open_axes,
)
from support.oracles import assert_close

# The input's shape, a transpose, a reshape, a transpose, and whether ONE removes them.
ONES_CASES = [
    ((1, 14, 14, 192), (0, 3, 1, 2), (1, 192, 196), (0, 2, 1), True),
    ((1, 100, 10, 12), (0, 2, 3, 1), (120, 100), (1, 0), True),
    ((1, 2, 3), (0, 1, 2), (1, 2, 3), (0, 1, 2), True),
    ((1, 7, 7, 448), (0, 3, 1, 2), (1, 448, -1), (0, 2, 1), True),
    ((1, 16384, 512), (0, 2, 1), (1, 512, 128, 128), (0, 2, 3, 1), True),
    ((1, 1, 10, 1), (0, 3, 1, 2), (2, 1, 5, 1), (0, 2, 1, 3), True),
    ((2, 1, 12, 1), (0, 2, 1, 3), (1, 2, 3, 4), (1, 0, 2, 3), True),
    ((1, 2, 4, 6), (0, 1, 3, 2), (1, 12, 4), (0, 2, 1), False),
    ((15, 10, 10), (1, 2, 0), (1, 1, 1500), (2, 0, 1), False),
    ((1, 10, 10, 14), (0, 3, 1, 2), (1, 14, 2, -1), (0, 1, 3, 2), False),
    ((1, 10, 10, 14), (0, 3, 1, 2), (1, 14, -1, 50), (0, 1, 3, 2), False),
    ((1, 6, 49), (0, 2, 1), (1, 7, 6, 7), (1, 0, 2, 3), False),
    ((1, 1, 10, 1), (2, 0, 1, 3), (5, 2, 1, 1), (1, 0, 2, 3), False),
    ((7, 10), (1, 0), (2, 5, 7), (0, 2, 1), False),
    ((1, 2, 3, 4), (0, 3, 1, 2), None, (0, 2, 3, 1), False),
]
MISSED_BY_ONE = [
    ((1, 4, 6, 8), (0, 3, 1, 2), (1, 8, 3, 8), (0, 2, 3, 1)),
    ((2, 3), (0, 1), (3, 2), (0, 1)),
    ((1, 7, 7, 448), (0, 3, 1, 2), (1, 4, 112, 49), (0, 3, 1, 2)),
    ((2, 3, 20), (2, 0, 1), (2, 2, 5, 6), (3, 0, 1, 2)),
]


def steps_of(first, middle, second):
    reshapes = [Move("reshape", middle)] if middle else []
    return [Move("transpose", first), *reshapes, Move("transpose", second)]


def moved(shape, steps):
    numbered = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    for kind, numbers in steps:
        numbered = getattr(numbered, kind)(numbers)
    return numbered


def is_reshape(shape, steps):
    return bool((np.diff(moved(shape, steps).ravel()) == 1).all())


def chain_model(shape, steps, dtype=np.int32, unknown_axes=()):
    net = Algebra()
    x = net.input(*shape, unknown_axes=unknown_axes)
    for kind, numbers in steps:
        x = net.op(kind.upper(), x, net.ints(numbers, dtype))
    return net.model()


def transposes_left(shape, steps, dtype=np.int32):
    result = optimize(chain_model(shape, steps, dtype))
    result.graph.verify()
    left = [Move(node.op.lower(), node.operands[1].data) for node in result.graph.nodes]
    assert np.array_equal(moved(shape, left), moved(shape, steps))
    transposes = counts(result)["TRANSPOSE"]
    assert transposes or operators(result) == ["RESHAPE"]
    return transposes


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("case", [*ONES_CASES, *((*case, True) for case in MISSED_BY_ONE)], ids=str)
def test_the_cases_of_ones_analysis(case, dtype):
    shape, *pattern, is_surely_removable = case
    removable = is_reshape(shape, steps_of(*pattern))
    assert removable or not is_surely_removable
    assert (transposes_left(shape, steps_of(*pattern), dtype) == 0) == removable


def shapes_of(elements, ranks=(1, 2, 3)):
    divisors = [n for n in range(1, elements + 1) if elements % n == 0]
    shapes = (shape for rank in ranks for shape in itertools.product(divisors, repeat=rank))
    return [shape for shape in shapes if math.prod(shape) == elements]


def transposes_of(shapes):
    return [(s, order) for s in shapes for order in itertools.permutations(range(len(s)))]


def patterns_of(elements):
    halves = transposes_of(shapes_of(elements))
    for (shape, first), (middle, second) in itertools.product(halves, repeat=2):
        yield shape, steps_of(first, middle, second)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([12], None), pytest.param([12, 24, 36], (108_675, 26_733), marks=pytest.mark.slow)],
)
def test_every_small_pattern(sizes, expected):
    verdicts = []
    for shape, steps in itertools.chain(*map(patterns_of, sizes)):
        walk, result = walk_of(shape, steps), moved(shape, steps)
        verdicts.append(is_reshape(shape, steps))
        assert (walk is not None and len(walk) == 1) == verdicts[-1], (shape, steps)
        if walk is not None:
            assert traced_walk(shape, steps) == walk
            for chain in shortest_chains(walk, shape, result.shape):
                assert np.array_equal(moved(shape, chain), result), (shape, steps, chain)
    assert expected in (None, (len(verdicts), sum(verdicts)))


@pytest.mark.parametrize(
    ("elements", "count"), [(12, 200), pytest.param(36, 3000, marks=pytest.mark.slow)]
)
def test_a_sample_of_small_patterns_as_graphs(elements, count):
    for shape, steps in random.Random(0).sample(list(patterns_of(elements)), count):
        assert (transposes_left(shape, steps) == 0) == is_reshape(shape, steps), (shape, steps)


@pytest.mark.parametrize("elements", [6, 12, 24])
def test_longer_chains_end_with_one_transpose_or_none_whenever_that_is_possible(elements):
    single = transposes_of([s for s in shapes_of(elements, range(1, 5)) if 1 not in s])
    reachable = {moved(s, [Move("transpose", order)]).tobytes() for s, order in single}
    rng, seen = random.Random(elements), set()
    for _ in range(150):
        steps = []
        for shape, order in rng.choices(single, k=rng.randint(2, 5)):
            steps += [Move("reshape", shape), Move("transpose", order)]
        fewest = 1 if moved((elements,), steps).tobytes() in reachable else 2
        fewest = 0 if is_reshape((elements,), steps) else fewest
        assert min(transposes_left((elements,), steps), 2) == fewest, steps
        seen.add(fewest)
    assert seen == {0, 1, 2}


def test_inner_nodes_with_other_users_stay_for_them():
    net = Algebra()
    front = net.transpose(net.input(1, 3, 4, 5), TO_NCHW)
    middle = net.reshape(front, 1, 5, 12)
    back = net.transpose(middle, (0, 2, 1))
    result = optimized(net.model(back, net("SOFTMAX", front), middle))
    assert counts(result) == {"TRANSPOSE": 1, "RESHAPE": 2, "SOFTMAX": 1}
    assert result.graph.producers[result.outputs[0]].operands[0] is result.inputs[0]


def assert_same_when_resized(model, shapes, tmp_path):
    """Returns the optimized model."""
    circlet.save(with_open_axes(model), tmp_path / "before.tflite")
    result = optimize(circlet.load(tmp_path / "before.tflite"))
    circlet.save(result, tmp_path / "after.tflite")
    for shape in shapes:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        results = (run_resized(tmp_path / name, x) for name in ("after.tflite", "before.tflite"))
        for actual, wanted in zip(*results, strict=True):
            assert_close(actual, wanted)
    return result


def batches(model):
    """Below, at and above the primes that stand in for the batch size."""
    return [(size, *model.inputs[0].shape[1:]) for size in (1, 2, 11, 13, 22, 23, 47)]


@pytest.mark.parametrize(
    ("shape", "pattern", "left"),
    [
        ((1, 3, 4, 5), (TO_NCHW, (-1, 5, 12), (0, 2, 1)), 0),
        ((1, 11, 2, 13), (TO_NCHW, (-1, 13, 22), (0, 2, 1)), 0),
        ((1, 3, 4), ((2, 0, 1), (4, -1), (1, 0)), 0),
        # These two are reshapes only for a batch of 1.
        ((1, 3, 4), ((1, 0, 2), (-1, 12), (0, 1)), 1),
        ((1, 6), ((1, 0), (-1, 2, 3), (1, 0, 2)), 2),
    ],
)
def test_an_unknown_batch_axis(shape, pattern, left, tmp_path):
    model = chain_model(shape, steps_of(*pattern), unknown_axes=(0,))
    result = assert_same_when_resized(model, batches(model), tmp_path)
    assert counts(result)["TRANSPOSE"] == left
    assert (result.inputs[0].shape, result.inputs[0].unknown_axes) == (shape, (0,))


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [(0, 1, 1), (0, 11, 1), (0, 20, 1), (-20, 2**31 - 1, 1), (0, 2**31 - 1, 20)],
)
def test_a_slice_of_an_unknown_batch_is_not_taken_for_idle_or_fixed(start, stop, step, tmp_path):
    net = Algebra()
    part = net.cut(net.input(1, 3, unknown_axes=(0,)), [start, 0], [stop, 3], [step, 1])
    model = net.model(net("TANH", net.transpose(part, (1, 0))), net("SHAPE", part))
    assert_same_when_resized(model, batches(model), tmp_path)


@pytest.mark.parametrize("unknown_axes", [(0,), (2, 3), (0, 2, 3)])
def test_a_network_with_unknown_axes(unknown_axes, tmp_path):
    net = Algebra()
    x = net.input(1, 3, 1 if 2 in unknown_axes else 6, 1 if 3 in unknown_axes else 6)
    x.unknown_axes = unknown_axes
    for stride in (1, 2):
        x = net.transpose(net.pad(x, [[0, 0], [0, 0], [1, 1], [1, 1]]), TO_NHWC)
        x = net.transpose(net.conv(x, 4, stride=(stride, stride), padding="VALID"), TO_NCHW)
        x = net("RELU", net("MUL", x, net.weight(1, 4, 1, 1)))
    model = net.model(net.mean(x, 2, 3, keep_dims=False))
    shapes = [
        [size if axis in unknown_axes else old for axis, old in enumerate(model.inputs[0].shape)]
        for size in (1, 4, 7, 11)
    ]
    result = assert_same_when_resized(model, shapes, tmp_path)
    assert counts(result) == {"TRANSPOSE": 1, "CONV_2D": 2, "PAD": 1, "MEAN": 1}


IN_NCHW = {
    "elementwise": lambda net, x: net("MUL", net("TANH", x), net.weight(6, 1, 5)),
    "pad": lambda net, x: net.pad(x, [[0, 0], [1, 0], [0, 2], [3, 1]], 1.5),
    "concatenation": lambda net, x: net("CONCATENATION", x, net("EXP", x), axis=-3),
    "split": lambda net, x: net("SPLIT", net.ints(1), x, num_splits=2),
    "slice": lambda net, x: net("SLICE", x, net.ints([0, 1, 2, 0]), net.ints([2, 3, -1, 4])),
    "strided slice": lambda net, x: net.cut(
        x, [0, 5, 1, 1], [2, 0, 3, 2], [1, -2, 1, 1], end_mask=8
    ),
    "reduction": lambda net, x: net("REDUCE_MAX", x, net.ints([-1]), keep_dims=True),
}


@pytest.mark.parametrize("name", IN_NCHW)
def test_transposes_cancel_through(name):
    net = Algebra()
    y = IN_NCHW[name](net, net.transpose(net.input(2, 4, 5, 6), TO_NCHW))
    assert "TRANSPOSE" not in operators(optimized(net.model(net.transpose(y, TO_NHWC))))


def test_a_transpose_from_a_region_back_into_it_is_left():
    net = Algebra()
    x = net("TANH", net.input(3, 3))
    model = net.model(net.transpose(net("SUB", x, net.transpose(net("EXP", x), (1, 0))), (1, 0)))
    assert operators(optimized(model)) == operators(model)
