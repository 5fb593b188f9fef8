"""Placing buffers in the arena."""

import math

import numpy as np
import pytest

from circlet.compiler.memory import placement
from circlet.compiler.memory.placement import Buffer, place


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_together_do_not_overlap(seed):
    rng = np.random.default_rng(seed)
    buffers = [
        Buffer(4 * int(rng.integers(1, 250)), *sorted(rng.integers(30, size=2))) for _ in range(60)
    ]
    total = place(buffers, alignment=16)
    for time in range(30):
        used = np.zeros(total, int)
        for buffer in (b for b in buffers if b.first <= time <= b.last):
            assert buffer.offset % math.gcd(buffer.size, 16) == 0
            assert buffer.offset + buffer.size <= total
            used[buffer.offset : buffer.offset + buffer.size] += 1
        assert used.max(initial=0) <= 1
    assert total < sum(buffer.size for buffer in buffers)


@pytest.mark.parametrize("seed", range(5))
def test_few_and_many_buffers_are_stacked_alike(seed):
    rng = np.random.default_rng(seed)
    buffers = [Buffer(int(rng.integers(99)), *sorted(rng.integers(30, size=2))) for _ in range(80)]
    pinned, others = buffers[: 5 * seed], buffers[5 * seed :]
    place(pinned, 16)
    expected = placement._stack_many(others, 16, pinned)
    np.testing.assert_array_equal(placement._stack_few(others, 16, pinned), expected)
