"""The attention primitive itself. tests/compiler/test_patterns.py finds it in files."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

import circlet
from circlet.ops import COMPOSITES, attention
from circlet.ops.registry import Composite
from support.arm.marks import on_every_isa
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, slope_along

LOWEST = np.finfo(np.float32).min
SCALE = 0.375
KEY_BLOCK = 37


class Case(NamedTuple):
    queries: int
    keys: int
    depth: int = 8
    value_depth: int = 8
    heads: int = 2
    key_heads: int = 2
    mask: str = ""
    is_causal: bool = False
    zeroes_nan: bool = False
    window: int = 0
    cap: float = 0.0

    def mask_values(self):
        rng, square = np.random.default_rng(0), (self.queries, self.keys)
        if self.mask == "by head":
            return np.float32(rng.normal(size=(self.heads, *square)))
        if self.mask == "by query":
            return np.float32(rng.normal(size=(self.queries, 1)))
        if self.mask == "padding":
            return np.float32(np.where(np.arange(self.keys) < self.keys // 3, 0, -np.inf))
        seen = np.tri(*square, dtype=bool) & (rng.random(square) < 0.8)
        seen[1:2] = False
        return seen if self.mask == "boolean" else np.float32(np.where(seen, 0, LOWEST))

    def model(self):
        net = Net()
        q = net.input(1, self.heads, self.queries, self.depth)
        k = net.input(1, self.key_heads, self.keys, self.depth)
        v = net.input(1, self.key_heads, self.keys, self.value_depth)
        values = self.mask_values()
        mask = net.constant(values, values.dtype) if self.mask else None
        flags = {"is_causal": self.is_causal, "zeroes_nan": self.zeroes_nan}
        net.op("ATTEND", q, k, v, mask, **flags, window=self.window, cap=self.cap)
        return net.model()

    def by_definition(self, q, k, v):
        """One query at a time, over the keys that it sees."""
        mask = self.mask_values() if self.mask else np.zeros(1)
        mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        mask = np.broadcast_to(mask, (self.heads, self.queries, self.keys))
        out = np.zeros((*q.shape[:-1], self.value_depth))
        for sample, head, query in np.ndindex(out.shape[:-1]):
            own = sample, head * self.key_heads // self.heads
            seen = np.isfinite(mask[head, query])
            if self.is_causal:
                seen &= np.arange(self.keys) <= query + self.keys - self.queries
            if self.window:
                seen[: max(query + self.keys - self.queries + 1 - self.window, 0)] = False
            if seen.any():
                scores = SCALE * np.float64(k[own][seen]) @ q[sample, head, query]
                scores = self.cap * np.tanh(scores) if self.cap else scores
                scores += mask[head, query, seen]
                terms = np.exp(scores - scores.max())
                out[sample, head, query] = terms @ v[own][seen] / terms.sum()
        return out


QUICK = Case(70, 83, 5, 19, heads=4, mask="lowest", is_causal=True)
CASES = [
    Case(1, 1, 1, 1),
    Case(64, 64, 32, 32),
    Case(3, 150, 80, 48, key_heads=1),
    Case(128, 20, 128, 256, heads=1, key_heads=1),
    Case(33, 17, mask="by head", heads=6, key_heads=3),
    Case(20, 9, mask="by query"),
    Case(18, 140, mask="padding"),
    Case(130, 130, mask="lowest"),
    Case(67, 75, mask="boolean", zeroes_nan=True),
    Case(140, 140, 64, 3, is_causal=True),
    Case(150, 70, is_causal=True, zeroes_nan=True),
    Case(40, 100, mask="padding", is_causal=True),
    Case(140, 151, is_causal=True, window=19),
    Case(70, 70, is_causal=True, window=1, cap=2.5),
    Case(33, 90, mask="by head", cap=4),
]
ALL = [QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in CASES)]


def name_of(case):
    return "-".join(map(str, case))


@pytest.fixture(autouse=True)
def as_operator(monkeypatch):
    def decompose(g, q, k, v, mask=None, *, is_causal=False, zeroes_nan=False, window=0, cap=0):
        flags = {"is_causal": is_causal, "zeroes_nan": zeroes_nan, "window": window, "cap": cap}
        return attention.attend(g, q, k, v, g.scalar(SCALE), mask, **flags)

    monkeypatch.setitem(COMPOSITES, "ATTEND", Composite(decompose))


@pytest.mark.parametrize("case", ALL, ids=name_of)
def test_the_numpy_meaning_and_its_gradient(case):
    exact = Float64Model(model := case.model(), [])
    inputs = random_batch(model.inputs, 1)
    (y,) = exact.run(inputs)
    assert_close(y, case.by_definition(*inputs), tolerance=1e-12)
    if case.mask == "lowest":  # a step is lost beside such a bias, in a row that has no other
        return
    rng = np.random.default_rng(1)
    dy = rng.normal(size=y.shape)
    for index, gradient in enumerate(exact.vjp(inputs, [dy]).values()):

        def loss(x, index=index):
            return (exact.run([*inputs[:index], x, *inputs[index + 1 :]])[0] * dy).sum()

        direction = rng.normal(size=gradient.shape)
        slope = slope_along(loss, np.float64(inputs[index]), direction)
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-7)


@functools.cache
def solved(case):
    exact = Float64Model(model := case.model(), [])
    inputs = random_batch(model.inputs, 2)
    (y,) = exact.run(inputs)
    dy = np.float32(np.random.default_rng(1).normal(size=y.shape))
    return model, inputs, y, dy, exact.vjp(inputs, [dy])


@on_every_isa
@pytest.mark.parametrize("case", ALL, ids=name_of)
def test_kernels_match_numpy(case, isa, monkeypatch):
    model, inputs, y, dy, expected = solved(case)

    def check(*names):
        assert_close(circlet.Session(model, threads=2).run(*inputs)[0], y)
        for name, actual in circlet.vjp(model, inputs, [dy], names, threads=2).items():
            # With one key, those of the queries and the keys are 0.
            assert_close(actual, expected[name], scale=1 if case.keys == 1 else None)

    check("x0", "x1", "x2")
    if case is QUICK:
        check("x1")
        check("x0", "x2")
    if case.keys > KEY_BLOCK:
        monkeypatch.setattr(attention, "ROW_PANELS", 0)
        monkeypatch.setattr(attention, "KEY_BLOCK", KEY_BLOCK)
        check("x0", "x1", "x2")


def test_heads_that_cannot_share_keys_are_refused():
    with pytest.raises(circlet.ModelError, match="3 heads of queries cannot share 2"):
        Case(4, 4, heads=3).model()
