"""Computing a frozen backbone's features once."""

import errno
import os
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import circlet
from circlet.ir import blocks
from circlet.runtime.executable import Executable
from circlet.training.fit.rewritten import Watch
from circlet.training.step import features
from circlet.training.step.feature_store import FileStore, MemoryStore
from support.net import Net, cnn, labelled
from support.oracles import assert_close, assert_same_weights
from support.quantized import quantize, random_steps


def branching():
    """The head also reads the data itself, and a second feature."""
    net = Net()
    x = net.input(1, 6)
    first, second = (net.dense(x, 5, activation="RELU") for _ in range(2))
    joined = net.op("CONCATENATION", net.op("TANH", x), first, axis=1)
    return net.model(net.op("SOFTMAX", net.op("ADD", net.dense(joined, 5), second)))


@pytest.fixture
def made(monkeypatch):
    """All the features that a test's runs make. Even a small backbone pays on disk."""
    found, make = [], features.FeatureMaker._features

    def recording(*arguments):
        found.append(make(*arguments))
        return found[-1]

    monkeypatch.setattr(features.FeatureMaker, "_features", recording)
    monkeypatch.setattr(features, "FLOPS_PER_CACHED_BYTE", 0)
    monkeypatch.setattr(features, "WINDOW_BYTES", 5000)
    monkeypatch.setattr(blocks, "file_system_of", lambda _: "ext4")
    return found


@pytest.fixture
def on_disk(made, monkeypatch):
    monkeypatch.setattr(features, "MEMORY_SHARE", 0)
    return made


def kinds(made):
    return {type(each.store) if each.store else None for each in made}


def fit(model, data, epochs=3, settings=None, **options):
    trainer = circlet.Trainer(model, trainable="last:1", batch_size=8, **(settings or {}))
    options.setdefault("validation", [array[:21] for array in data])
    return trainer.fit(*data, epochs, **options), trainer.get_weights()


def assert_same(got, expected):
    assert got[0] == expected[0]
    assert_same_weights(got[1], expected[1])


def unchanged(x, y, rng):
    return x, y


@pytest.mark.parametrize("make", [cnn, branching])
def test_a_frozen_backbone_runs_once_and_trains_as_the_whole_model_does(make, made, monkeypatch):
    model, samples, native_run = make(), [], Executable.run
    data = labelled(model, 50)

    def counting(self, arrays, count, *rest):
        is_backbone = all(port.kind != "losses" for port in self.program.ports)
        samples.append(count if is_backbone else 0)
        return native_run(self, arrays, count, *rest)

    monkeypatch.setattr(Executable, "run", counting)
    history, weights = fit(model, data)
    assert sum(samples) == 50 + 21 + 2  # and a first look at each data set
    monkeypatch.setattr(features, "MOST_BATCH_BYTES", 0)
    expected_history, expected = fit(model, data)
    assert made[2:] == [None, None]
    assert history == {k: pytest.approx(each, rel=1e-5) for k, each in expected_history.items()}
    for name in expected:
        assert_close(weights[name], expected[name])


@pytest.mark.parametrize("is_int8", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_memory_a_file_and_no_store_give_the_same_bits(is_int8, made, monkeypatch):
    model, data = cnn(), labelled(cnn(), 50)
    if is_int8:
        model = quantize(model)
        data = (random_steps(model.inputs, 50)[0], data[1])
    expected = fit(model, data)
    assert kinds(made) == {MemoryStore}
    cut = made[-1].halves.features[0]
    assert (cut.dtype == np.int8) == is_int8
    assert made[-1].store.read(np.arange(50))[0].nbytes == 50 * cut.nbytes

    monkeypatch.setattr(features, "MEMORY_SHARE", 0)
    assert_same(fit(model, data), expected)
    assert kinds(made[2:]) == {FileStore}
    monkeypatch.setattr(blocks, "file_system_of", lambda _: "tmpfs")
    assert_same(fit(model, data), expected)
    assert kinds(made[4:]) == {None}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no room", "pwritev", "preadv"])
def test_a_full_or_failing_disk_changes_no_result(fault, on_disk, monkeypatch):
    data, calls = labelled(cnn(), 50), []
    expected = fit(cnn(), data)
    works = getattr(os, fault, None)

    def failing_later(*arguments):
        calls.append(fault)
        if len(calls) > 10:
            raise OSError(errno.ENOSPC, "No space left on device")
        return works(*arguments)

    if works:
        monkeypatch.setattr(os, fault, failing_later)
    else:
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100 << 20))
    assert_same(fit(cnn(), data), expected)
    assert kinds(on_disk[2:]) == {None}


def test_the_file_is_private_and_has_no_name(on_disk, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fit(cnn(), labelled(cnn(), 20), validation=None)
    link = Path(f"/proc/self/fd/{on_disk[0].store._descriptor}")
    assert str(link.readlink()).startswith(str(tmp_path))
    assert link.stat().st_nlink == 0 and stat.S_IMODE(link.stat().st_mode) == 0o600
    on_disk.clear()
    assert not link.exists()


@pytest.mark.slow
def test_a_run_that_stops_within_an_epoch_resumes_to_the_same_bits(made, monkeypatch, tmp_path):
    class Stop(circlet.Callback):
        steps = 0

        def on_step(self, *_):
            self.steps += 1
            if self.steps == 10:
                raise KeyboardInterrupt

    data = labelled(cnn(), 50)
    history, weights = fit(cnn(), data)
    with pytest.raises(KeyboardInterrupt):
        fit(cnn(), data, callbacks=[Stop()], checkpoint=tmp_path, checkpoint_seconds=1e-9)
    monkeypatch.setattr(features, "MEMORY_SHARE", 0)
    expected = {name: values[1:] for name, values in history.items()}, weights
    assert_same(fit(cnn(), data, checkpoint=tmp_path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 1.5, 4, 100])
def test_under_a_budget_features_go_to_a_file_and_the_arena_keeps_to_it(factor, made):
    memory = int(factor * circlet.plan(cnn(), trainable="last:1", batch_size=8).smallest_bytes)
    trainer = circlet.Trainer(cnn(), trainable="last:1", batch_size=8, memory=memory)
    data, engine = labelled(cnn(), 50), trainer._runner.engine

    class Watch(circlet.Callback):
        def on_step(self, *_):
            assert engine.held_bytes + engine.arena.state.size <= memory

    trainer.fit(*data, 3, data, callbacks=[Watch()])
    assert kinds(made if factor > 1 else filter(None, made)) <= {FileStore}
    for name, expected in fit(cnn(), data)[1].items():
        assert_close(trainer.get_weights()[name], expected)


@pytest.mark.slow
def test_augmented_samples_and_the_callers_batches_have_no_features_kept(made):
    x, y = labelled(cnn(), 50)
    fit(cnn(), (x, y), augment=unchanged, validation=[(x[:5], y[:5])] * 3)
    assert not made
    fit(cnn(), (x, y), augment=unchanged)
    assert [each.samples for each in made] == [21]


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["last:1", "all"])
@pytest.mark.parametrize("streamed_bytes", [1000, 1 << 30])
@pytest.mark.parametrize(("dtype", "labels"), [(np.float32, np.uint8), (np.float64, np.int64)])
def test_data_that_changes_meets_no_stale_features_or_labels(
    dtype, labels, streamed_bytes, trainable, made, monkeypatch
):
    monkeypatch.setattr("circlet.data.samples.STREAMED_BYTES", streamed_bytes)

    def train(is_one_call):
        x, y = labelled(cnn(), 50)
        x, y = x.astype(dtype), y.astype(labels)

        class Change(circlet.Callback):
            def on_epoch(self, epoch, _):
                if epoch == 1:
                    x[...], y[...] = x[::-1].copy(), y[::-1].copy()
                else:
                    x[7, 1, 2, 0] += 1

        trainer = circlet.Trainer(cnn(), trainable=trainable, batch_size=8)
        calls = [3] if is_one_call else [1, 1, 1]
        runs = [trainer.fit(x, y, epochs, (x, y), callbacks=[Change()]) for epochs in calls]
        return [loss for run in runs for loss in run["val_loss"]], trainer.get_weights()

    assert_same(train(is_one_call=True), train(is_one_call=False))


@pytest.mark.slow
def test_streamed_soft_labels_of_which_many_are_one_hot(made, monkeypatch):
    x, y = labelled(cnn(), 50)
    y = np.eye(4, dtype=np.float32)[y]
    y[0] = 0.25
    expected = fit(cnn(), (x, y))
    monkeypatch.setattr("circlet.data.samples.STREAMED_BYTES", 1000)
    assert_same(fit(cnn(), (x.astype(np.float64), y)), expected)
    assert kinds(made) == {MemoryStore}


@pytest.mark.slow
def test_samples_with_infinite_features_go_through_the_whole_model(made, monkeypatch):
    net = Net()
    frozen = net.op("EXP", net.dense(net.input(1, 6), 5))
    shifted = net.op("ADD", frozen, net.dense(net.op("TANH", frozen), 5))
    model = net.model(net.op("SOFTMAX", net.op("LOGISTIC", shifted)))
    monkeypatch.setattr(
        "circlet.training.step.halves.find_features",
        lambda graph, _: [node.output for node in graph.nodes if node.op == "exp"][:1],
    )
    x, y = labelled(model, 50)
    x[7] *= 1e4
    history, _ = fit(model, (x, y))
    assert not made[-1]._is_stored[7]
    expected, _ = fit(model, (x, y), augment=unchanged, validation=[(x[:21], y[:21])])
    assert history == {name: pytest.approx(each, rel=1e-5) for name, each in expected.items()}


@pytest.mark.slow
def test_finetune_chooses_the_same_wherever_the_features_lie(made, monkeypatch):
    x, _ = labelled(cnn(), 150)
    y = x[..., 0].mean((1, 2)).argsort().argsort() // 50

    def tune():
        result = circlet.finetune(cnn(), (x, y), classes=3, trainable="last:1")
        return (result.history, result.recipe, result.after), circlet.Session(result.model).run(x)

    expected, outputs = tune()
    monkeypatch.setattr(features, "MEMORY_SHARE", 0)
    for file_system in ("ext4", "tmpfs"):
        monkeypatch.setattr(blocks, "file_system_of", lambda _, name=file_system: name)
        got, got_outputs = tune()
        assert got == expected
        np.testing.assert_array_equal(got_outputs, outputs)
    assert kinds(made) == {MemoryStore, FileStore, None}


@pytest.mark.slow
def test_features_that_cost_less_than_reading_them_leave_the_task_whole(made, monkeypatch):
    monkeypatch.setattr(features, "FLOPS_PER_CACHED_BYTE", 6)
    monkeypatch.setattr(features, "TRAINED_BYTES", 1000)
    monkeypatch.setattr(features, "SCORED_BYTES", 1000)
    fit(cnn(), labelled(cnn(), 50))
    assert made == [None, None]


def test_one_changed_value_of_a_large_array_is_noticed():
    x = np.zeros((70, 1 << 20), np.uint8)
    watch = Watch([x])
    assert not watch.has_changed()
    x[1, 5] = 1
    assert watch.has_changed()
