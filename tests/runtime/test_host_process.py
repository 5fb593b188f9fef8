"""Living in someone else's program: its threads, signals, floating-point mode, files and memory."""

import ctypes
import ctypes.util
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import circlet
from support.command import run
from support.net import Net, cnn, labelled, mlp
from support.oracles import assert_same_weights
from support.paths import TESTS

ROUND_UPWARD = {"x86_64": 0x800, "aarch64": 0x400000}


def stepped(model, batch, steps):
    trainer = circlet.Trainer(model)
    for _ in range(steps):
        trainer.step(*batch)
    return trainer


def test_one_trainer_called_from_several_threads(monkeypatch):
    monkeypatch.undo()  # the arena's guards are not checked thread-safely
    model = cnn()
    batch, trainer = labelled(model, 8), circlet.Trainer(model)

    def work(index):
        trainer.predict(labelled(model, 1 + index % 40)[0])  # other Programs, in the same arena
        return trainer.step(*batch)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(work, range(200)))) == 200
    assert_same_weights(trainer.get_weights(), stepped(model, batch, 200).get_weights())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_used_trainer_goes_on_in_both_halves_of_a_fork():
    model = cnn()
    batch = labelled(model, 64)
    trainer, expected = stepped(model, batch, 3), stepped(model, batch, 4).get_weights()
    child, status = os.fork(), 1
    try:
        trainer.step(*batch)
        assert_same_weights(trainer.get_weights(), expected)
        status = 0
    finally:
        if child == 0:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_is_answered_within_a_step_and_leaves_a_whole_one():
    model = cnn()
    batch, trainer = labelled(model, 32), circlet.Trainer(model)
    counters, seen, has_begun = (
        (lambda: trainer._runner.state.progress.counters),
        [],
        threading.Event(),
    )

    class Begun(circlet.Callback):
        def on_step(self, done, total, loss):
            has_begun.set()

    def interrupt():
        has_begun.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        seen.append(counters().step)

    thread = threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(*batch, 100_000, shuffle=False, callbacks=[Begun()])
    thread.join()
    assert counters().step <= seen[0] + 1
    assert_same_weights(trainer.get_weights(), stepped(model, batch, counters().step).get_weights())


def test_the_callers_rounding_mode_is_kept_and_changes_no_step():
    libm, model = ctypes.CDLL(ctypes.util.find_library("m")), cnn()
    batch, one = labelled(model, 64), np.float32(1)
    trainer = stepped(model, batch, 1)
    assert libm.fesetround(ROUND_UPWARD[os.uname().machine]) == 0
    try:
        trainer.step(*batch)
        assert one + np.float32(1e-10) > one
    finally:
        libm.fesetround(0)
    assert_same_weights(trainer.get_weights(), stepped(model, batch, 2).get_weights())


def test_a_small_models_file_may_be_overwritten_while_it_trains(tmp_path):
    path, batch = tmp_path / "model.tflite", labelled(cnn(), 8)
    circlet.save(cnn(), path)
    trainer = circlet.Trainer(circlet.load(path))
    path.write_bytes(b"something else")
    trainer.step(*batch)
    circlet.save(trainer.model, path)
    saved = circlet.Trainer(circlet.load(path))
    assert_same_weights(saved.get_weights(), stepped(cnn(), batch, 1).get_weights())


@pytest.mark.slow
def test_the_output_may_be_the_input(tmp_path):
    x, y = labelled(cnn(), 8)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    circlet.save(cnn(), tmp_path / "a.tflite")
    for output in ("b.tflite", "a.tflite"):
        run("train", "a.tflite", "data.npz", "-o", output, "--no-keep-best", cwd=tmp_path)
    assert (tmp_path / "a.tflite").read_bytes() == (tmp_path / "b.tflite").read_bytes()


@pytest.mark.slow
def test_the_thread_pool_is_clean_under_thread_sanitizer(tmp_path):
    host = Path(circlet.__file__).parent / "kernels/c/host"
    sources = [TESTS / "support/pool_stress.c", host / "thread_pool.c"]
    flags = ["-O1", "-fsanitize=thread", f"-I{host}", "-pthread", "-o", tmp_path / "stress"]
    subprocess.run(["cc", *flags, *sources], check=True)
    # The sanitizer cannot place its shadow memory if addresses are too random.
    command = ["setarch", "-R", tmp_path / "stress"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    racing = subprocess.run([*command, "race"], capture_output=True, text=True, check=False)
    assert "data race" in racing.stderr


GROWTH = """
import gc, sys
import circlet
from support.net import cnn, labelled

def resident_bytes():
    gc.collect()
    return int(open("/proc/self/statm").read().split()[1]) * 4096

model = cnn()
batches = [labelled(model, size) for size in (2, 3)]
trainer = circlet.Trainer(model)
actions = {
    "steps": lambda index: trainer.step(*batches[index // 8 % 2]),
    "trainers": lambda index: circlet.Trainer(cnn(seed=index)).step(*batches[0]),
}
action, count = actions[sys.argv[1]], int(sys.argv[2])
for index in range(count // 2):  # the heap settles after some 300 trainers
    action(index)
before = resident_bytes()
for index in range(count):
    action(index)
print(resident_bytes() - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("what", "count"), [("steps", 100_000), ("trainers", 1_000)])
def test_memory_stays_flat(what, count):
    command = [sys.executable, "-c", GROWTH, what, str(count)]
    assert int(subprocess.check_output(command, cwd=TESTS)) < 1 << 20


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
