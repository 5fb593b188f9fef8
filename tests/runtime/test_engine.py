"""Threads, forks, the floating-point mode, and the accuracy of the vector mathematics."""

import gc
import math
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.compiler.memory.placement import Buffer, place
from support.arm.marks import on_every_isa
from support.net import Net, cnn, labelled, mlp
from support.oracles import assert_same_weights


def weights_after_training(threads=2):
    model = cnn()
    trainer = circlet.Trainer(model, threads=threads)
    trainer.fit(*labelled(model, 200), epochs=3)
    return trainer.get_weights()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_trains_to_the_same_bits_on_threads_of_its_own():
    expected = weights_after_training()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            assert_same_weights(weights_after_training(), expected)
            status = 0 if len(list(Path("/proc/self/task").iterdir())) > 1 else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_trainers_in_several_threads_give_the_same_bits(monkeypatch):
    monkeypatch.undo()  # the arena's guards are not checked thread-safely
    expected = weights_after_training(threads=5)
    with ThreadPoolExecutor(3) as pool:
        for weights in pool.map(weights_after_training, [5] * 6):
            assert_same_weights(weights, expected)


def test_denormals_are_flushed_inside_a_run_only():
    net = Net()
    session = circlet.Session(net.model(net.op("MUL", net.input(1, 4), net.constant(1e-20))))
    x = np.full((1, 4), 1e-20, np.float32)
    if os.uname().machine in ("x86_64", "aarch64"):
        assert not session.run(x)[0].any()
    assert (x * x).all()


def test_a_dropped_trainer_frees_its_arena_at_once(monkeypatch):
    monkeypatch.undo()
    model = mlp(last="SOFTMAX")
    gc.disable()
    try:
        trainer = circlet.Trainer(model)
        trainer.step(*labelled(model, 4))
        workspace = weakref.ref(trainer._runner.engine.arena.workspace)
        del trainer
        assert workspace() is None
    finally:
        gc.enable()


MAGNITUDES = np.geomspace(1e-30, 80, 4000)


@on_every_isa
@pytest.mark.parametrize(
    ("op", "function", "x"),
    [
        ("EXP", np.exp, np.r_[MAGNITUDES, -MAGNITUDES, 88.7]),
        ("TANH", np.tanh, np.r_[MAGNITUDES, -MAGNITUDES, 1e38, -1e38]),
        ("LOGISTIC", lambda x: 1 / (1 + np.exp(-x)), np.r_[MAGNITUDES, -MAGNITUDES, 1e38]),
        ("LOG", np.log, np.r_[np.geomspace(1e-37, 3e38, 4000), np.linspace(0.5, 2, 4000)]),
    ],
)
def test_functions_are_accurate_over_their_whole_range(isa, op, function, x):
    x = x.astype(np.float32)[None]
    net = Net()
    actual = circlet.Session(net.model(net.op(op, net.input(*x.shape)))).run(x)[0]
    np.testing.assert_allclose(actual, function(x.astype(np.float64)), rtol=5e-7)


@on_every_isa
def test_functions_at_their_limits(isa):
    for op, x, expected in [
        ("EXP", [89, 1e30, -110, -1e30], [np.inf, np.inf, 0, 0]),
        ("LOG", [0, -1, 1, -0.0], [-np.inf, np.nan, 0, -np.inf]),
        ("LOGISTIC", [-200, 200, 0, -1e38], [0, 1, 0.5, 0]),
    ]:
        net = Net()
        actual = circlet.Session(net.model(net.op(op, net.input(1, 4)))).run([x])[0]
        np.testing.assert_array_equal(actual, [expected])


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
