"""The ways in which Circlet saves time must not change a result. Nothing here is timed."""

import numpy as np
import pytest

import circlet
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import Float64Model, assert_close, assert_same_weights, kernels_of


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


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_that_own_rows_update_every_weight_once(threads, monkeypatch):
    monkeypatch.setattr("circlet.kernels.target._private_cache_bytes", lambda: 256 << 10)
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


def test_threads_that_share_one_samples_tiles_give_the_same_bits():
    net = Net()
    model = net.model(net.conv(net.conv(net.input(1, 32, 32, 16), 32), 62))
    (x,) = random_batch(model.inputs, 1)
    alone, shared = circlet.Session(model, 1), circlet.Session(model, 3)
    np.testing.assert_array_equal(shared.run(x)[0], alone.run(x)[0])
    (program,) = shared._engine._executables
    assert any(call.kernel.params.get("rows_lead") for call in program.body)
