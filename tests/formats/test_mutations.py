"""A short, seeded run of each of the fuzzer's targets."""

import random
from itertools import islice

import pytest
from fuzzing.target import MACHINE_BYTES
from fuzzing.targets import TARGETS

from circlet.support import limits


def accepted(name, count, folder, monkeypatch):
    """For each mutation, whether it was accepted or refused. Anything else raises."""
    monkeypatch.setattr(limits, "machine_bytes", lambda: MACHINE_BYTES)
    target, rng = TARGETS[name], random.Random(f"{name} {count}")
    damaged = (target.damage(target.any_seed(rng, folder), rng) for _ in range(count))
    return (target.accepts(content, folder) for content in damaged)


@pytest.mark.parametrize("name", TARGETS)
def test_a_few_mutations_give_a_result_or_a_circlet_error(name, tmp_path, monkeypatch):
    list(islice(accepted(name, 6, tmp_path, monkeypatch), 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_more_mutations_reach_both_outcomes(name, tmp_path, monkeypatch):
    outcomes = accepted(name, 50, tmp_path, monkeypatch)
    seen = set(islice(outcomes, 20))
    assert all(outcome in seen or outcome in outcomes for outcome in (True, False))
