"""The ways in which Circlet saves time must not change a result. Nothing here is timed."""

import numpy as np
import pytest

import circlet
from circlet.runtime.executable import Executable
from circlet.training.step import features
from support.arm.marks import on_every_isa
from support.command import run, run_json
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import Float64Model, assert_close, assert_same_weights


def kernels_of(trainer, x, y):
    return {row.kernel for row in trainer.profile(x, y, steps=1) if row.layer != "loss"}


@pytest.mark.parametrize(("size", "channels"), [(32, 16), (14, 96), (7, 64)])
def test_winograd_is_used_where_it_pays_and_stays_accurate(isa, size, channels):
    net = Net()
    model = net.model(net.conv(net.conv(net.input(1, size, size, channels), channels), channels))
    x, y = random_batch([*model.inputs, *model.outputs], 8)
    x = np.abs(x)  # as after a ReLU: a large mean is the hard case
    is_used = "winograd_join" in kernels_of(circlet.Trainer(model, batch_size=8, threads=1), x, y)
    assert is_used == (isa != "generic")
    expected = Float64Model(model).vjp([x], [y])
    for name, gradient in circlet.vjp(model, [x], [y], list(expected), threads=1).items():
        assert_close(gradient, expected[name], 1e-5)


def test_a_weight_that_is_only_transposed_costs_no_copy_and_keeps_the_files_layout(tmp_path):
    net = Net()
    stored = net.weight(16, 32, 1, 2)
    filters = net.op("TRANSPOSE", stored, net.ints([0, 2, 3, 1]))
    model = net.model(net.op("CONV_2D", net.input(1, 3, 3, 32), filters, None, padding="VALID"))
    x, y = random_batch([*model.inputs, *model.outputs], 4)
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(1.0, momentum=0.5))
    assert "copy" not in kernels_of(trainer, x, y)
    assert_same_weights(trainer.get_weights(), {stored.name: stored.data})

    exact = Float64Model(model)
    error = exact.run([x])[0] - y
    gradient = exact.vjp([x], [2 * error / error.size])[stored.name]
    trainer.step(x, y)
    trainer.save_checkpoint(tmp_path / "a")
    resumed = circlet.Trainer(model, optimizer=circlet.SGD(1.0, momentum=0.5))
    resumed.load_checkpoint(tmp_path / "a")
    assert_close(resumed.model.parameters[stored.name].data, stored.data - gradient)
    assert_close(resumed.get_optimizer_state()["velocity"][stored.name], gradient)


def test_repeated_arrays_skip_no_check_that_matters():
    model = cnn()
    x, y = labelled(model, 6)
    quick, careful = circlet.Trainer(model), circlet.Trainer(model)
    session = circlet.Session(model)
    for arrays in [
        (x, y),
        (x, y),
        (np.asfortranarray(x), y),
        (x[::-1], y[::-1]),
        (x, y),
        (x[:2], y[:2]),
    ]:
        assert quick.step(*arrays) == careful.step(*(array.tolist() for array in arrays))
        np.testing.assert_array_equal(
            session.run(arrays[0])[0], circlet.Session(model).run(arrays[0].tolist())[0]
        )
    with pytest.raises(circlet.DataError, match="holds 9 in row 0"):
        quick.step(x[:2], np.array([9, 0]))
    for action in (lambda bad: quick.step(bad, y[:2]), session.run):
        with pytest.raises(circlet.DataError, match="NaN in row 0"):
            action(x[:2] * np.float32(np.nan))
    assert_same_weights(quick.get_weights(), careful.get_weights())
    one_hot = np.eye(4, dtype=np.float32)[y]
    quick.step(x, one_hot)
    with pytest.raises(circlet.DataError, match="probabilities"):
        quick.step(x, -one_hot)


def test_results_of_repeated_runs_are_separate_arrays():
    session, (x,) = circlet.Session(mlp()), random_batch(mlp().inputs, 1)
    results = [session.run(x * factor)[0] for factor in (1, 1, 2, 1)]
    np.testing.assert_array_equal(results[1], results[0])
    assert not np.array_equal(results[2], results[3])


def branching():
    """The head also reads the data itself, and a second feature."""
    net = Net()
    x = net.input(1, 6)
    first, second = (net.dense(x, 5, activation="RELU") for _ in range(2))
    joined = net.op("CONCATENATION", net.op("TANH", x), first, axis=1)
    return net.model(net.op("SOFTMAX", net.op("ADD", net.dense(joined, 5), second)))


@pytest.mark.parametrize("make", [cnn, branching])
def test_a_frozen_backbone_runs_once_and_gives_the_same_training(make, monkeypatch):
    model, flops, native_run = make(), [], Executable.run
    x, y = labelled(model, 50)

    def counting(self, arrays, samples, *rest):
        per_sample = sum(call.kernel.flops for call in self.program.body) / self.program.micro_batch
        flops[-1] += per_sample * samples
        return native_run(self, arrays, samples, *rest)

    def fit():
        flops.append(0)
        trainer = circlet.Trainer(model, trainable="last:1", batch_size=16)
        return trainer.fit(x, y, epochs=6), trainer.get_weights()

    monkeypatch.setattr(Executable, "run", counting)
    history, weights = fit()
    monkeypatch.setattr(features, "MAX_FEATURE_BYTES", 100)
    expected_history, expected = fit()
    assert flops[0] < 0.85 * flops[1]
    assert history["loss"] == pytest.approx(expected_history["loss"], rel=1e-5)
    for name in expected:
        assert_close(weights[name], expected[name])


def test_profiling_counts_the_plans_work_and_changes_nothing():
    model = cnn()
    x, y = labelled(model, 40)
    profiled, plain = (circlet.Trainer(model, batch_size=8, threads=2) for _ in range(2))
    rows = profiled.profile(x, y, steps=3)
    assert sum(row.flops for row in rows) == pytest.approx(plain.plan.flops)
    assert all(row.seconds > 0 and row.bytes > 0 for row in rows)
    assert profiled.fit(x, y, 1) == plain.fit(x, y, 1)


def test_the_command_shows_a_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circlet.save(cnn(), "a.tflite")
    x, y = labelled(cnn(), 9)
    np.savez("a.npz", x=x, y=y)
    arguments = ("train", "a.tflite", "a.npz", "-o", "b.tflite", "--profile")
    assert "GFLOP/s" in run(*arguments).stdout
    assert {"product", "depthwise", "adam"} <= {
        row["kernel"] for row in run_json(*arguments)["profile"]
    }


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_that_own_rows_update_every_weight_once(threads):
    net = Net()
    model = net.model(net.dense(net.dense(net.dense(net.input(1, 301), 200), 77), 300))
    x, y = random_batch([*model.inputs, *model.outputs], 1)
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(1.0), batch_size=1, threads=threads)
    exact = Float64Model(model)
    error = exact.run([x])[0] - y
    gradients = exact.vjp([x], [2 * error / error.size])
    trainer.step(x, y)
    assert all(program.update[0].shares for program in trainer._runner.engine._executables)
    for name, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[name] - gradients[name])


@on_every_isa
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (1, 2), (2, 1)])
def test_sliding_depthwise_filters_at_every_kind_of_border(isa, padding, stride):
    for height, width in [(2, 2), (3, 3), (4, 5), (5, 4), (3, 140)][padding == "VALID" :]:
        net = Net()
        x = net.op("RELU6", net.input(1, height, width, 19))
        model = net.model(net.depthwise(x, stride=stride, padding=padding, activation="RELU"))
        x, y = random_batch([*model.inputs, *model.outputs], 3)
        exact = Float64Model(model)
        assert_close(circlet.Session(model).run(x)[0], exact.run([x])[0])
        expected = exact.vjp([x], [y])
        for name, gradient in circlet.vjp(model, [x], [y], list(expected)).items():
            assert_close(gradient, expected[name])


def test_threads_that_share_one_samples_tiles_give_the_same_bits():
    net = Net()
    model = net.model(net.conv(net.conv(net.input(1, 32, 32, 16), 16), 32))
    (x,) = random_batch(model.inputs, 1)
    alone, shared = circlet.Session(model, 1), circlet.Session(model, 3)
    np.testing.assert_array_equal(shared.run(x)[0], alone.run(x)[0])
    (program,) = shared._engine._executables
    assert any(call.kernel.params.get("rows_lead") for call in program.body)
