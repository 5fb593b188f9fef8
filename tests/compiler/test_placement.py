"""Placing buffers in the arena."""

import math

import numpy as np
import pytest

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
