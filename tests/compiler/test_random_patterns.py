"""Whatever the patterns make of a near miss, or of heads that lie anywhere, means the same."""

import math

import numpy as np
import pytest

from circlet.compiler import Batching, CompileOptions, Task
from circlet.compiler.pipeline import run_stages
from circlet.ir import Tensor
from circlet.kernels import host_target
from circlet.ops import Builder
from circlet.ops.reference import evaluate
from circlet.ops.views import View
from circlet.support.errors import ModelError

pytestmark = pytest.mark.slow

SIDE = 4
"""Of every axis, so that nothing is told apart by its size."""
SLIPS = 0.05


class Slipping:
    """Spells arithmetic, and now and then gets an operator, an order, an axis or a shape wrong."""

    def __init__(self, seed):
        self.g, self.rng, self.inputs = Builder(), np.random.default_rng(seed), []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def slips(self):
        return self.rng.random() < SLIPS

    def input(self, *shape):
        self.inputs.append(Tensor("x", shape))
        return self.inputs[-1]

    def constant(self, *shape):
        if self.slips():
            shape = self.pick((), (SIDE,), (SIDE, 1), (SIDE, SIDE), (SIDE, 1, 1))
        return self.g.constant(self.rng.uniform(0.5, 2, shape))

    def moved(self, x):
        if self.slips():
            return self.g.reshape(x, self.rng.permutation(x.shape).tolist())
        return self.g.transpose(x, self.rng.permutation(x.rank).tolist()) if self.slips() else x

    def op(self, name, a, b):
        name = self.pick("add", "sub", "mul", "div") if self.slips() else name
        swaps = self.slips() or (name in ("add", "mul") and self.pick(False, True))
        return self.moved(self.g.emit(name, *((b, a) if swaps else (a, b))))

    def mean(self, x):
        axes = self.pick([-2], [-2, -1]) if self.slips() else [-1]
        return self.moved(self.g.sum(x, axes) if self.slips() else self.g.mean(x, axes))

    def product(self, a, b, flips_b):
        flips = {"transpose_a": self.slips(), "transpose_b": flips_b != self.slips()}
        return self.moved(self.g.emit("matmul", a, b, **flips))


def norm(s):
    x = s.input(*s.pick((SIDE, SIDE), (SIDE, SIDE, SIDE)))
    mean = s.mean(x)
    centred = s.op("sub", x, mean)
    squared = s.pick(x, centred, centred)
    spread = s.op("add", s.mean(s.op("mul", squared, squared)), s.constant())
    if s.pick(False, True):
        y = s.op("div", s.pick(x, centred, squared), s.g.emit("sqrt", spread))
        return s.op("add", s.op("mul", y, s.constant(SIDE)), s.constant(SIDE))
    factor = s.op("mul", s.g.emit("rsqrt", spread), s.constant(SIDE))
    offset = s.op("mul", s.pick(mean, s.g.affine(mean, -1)), factor)
    offset = s.op(s.pick("add", "sub"), s.constant(SIDE), offset)
    return s.op("add", s.op("mul", x, factor), offset)


def attention(s):
    q, k, v = (s.moved(s.input(s.pick(SIDE, SIDE, 1), SIDE, SIDE)) for _ in "qkv")
    scores = s.product(s.op("mul", q, s.constant()), s.op("div", k, s.constant()), True)
    for _ in range(s.rng.integers(4)):
        mask = s.input(*s.pick((SIDE,), (SIDE, 1), (SIDE, SIDE), (SIDE, 1, SIDE)))
        if kind := s.pick("mul", "add", "sub", None):
            scores = s.op(kind, scores, s.constant() if kind == "mul" else mask)
        else:
            scores = s.g.emit("pass_between", scores, mask, alpha=0.0, beta=math.inf)
    weights = s.moved(s.g.emit("softmax", scores))
    return s.product(weights, v, False) if s.pick(False, True) else s.product(v, weights, True)


@pytest.mark.parametrize(("spell", "fused"), [(norm, "normalize"), (attention, "attention")])
def test_near_misses_keep_their_meaning(spell, fused):
    options, found = CompileOptions(host_target(1), Batching(1, 1, 1)), 0
    for seed in range(1000):
        s = Slipping(seed)
        try:
            y = spell(s)
        except ModelError:  # a slip has left shapes that do not fit
            continue
        graph = s.g.graph(s.inputs, [y])
        rewritten = run_stages(Task(graph), options, until="patterns").graph
        found += any(node.op == fused for node in rewritten.nodes)
        feeds = {x: s.rng.normal(size=x.shape) for x in s.inputs}
        actual, expected = evaluate(rewritten, feeds), evaluate(graph, feeds)
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, err_msg=f"seed {seed}")
    assert 100 < found < 900


def moved_at_random(g, x, rng):
    kind = rng.integers(4)
    if kind == 0:
        return g.transpose(x, rng.permutation(x.rank).tolist())
    if kind == 1:
        first = int(rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0]))
        second = math.gcd(x.size // first, int(rng.integers(1, 7)))
        return g.reshape(x, (first, second, x.size // first // second))
    if kind == 2:
        return g.broadcast(x, (2, *x.shape))
    axis = int(rng.integers(-x.rank, 0))
    return g.slice(x, axis, int(rng.integers(x.shape[axis])), None, int(rng.choice([1, 2, -1])))


def test_a_view_finds_the_values_that_its_moves_would_copy():
    followed = 0
    for seed in range(200):
        g, rng, x = Builder(), np.random.default_rng(seed), Tensor("x", (4, 6, 6))
        y, view = x, View.whole(x.shape)
        for _ in range(4):
            y = moved_at_random(g, y, rng)
        for node in g.nodes:
            view = view and view.after(node)
        if view:
            followed += 1
            places = np.array(view.offset)
            for loop in view.loops:
                places = places[..., None] + loop.a * np.arange(loop.size)
            (expected,) = evaluate(g.graph([x], [y]), {x: np.arange(x.size).reshape(x.shape)})
            np.testing.assert_array_equal(places.reshape(view.shape), expected, f"seed {seed}")
    assert followed > 100
