"""What `finetune` chooses, and that it obeys what it is given. LiteRT scores the files."""

import math

import numpy as np
import pytest

import circlet
from circlet.training.recipe import linear_fit, rates
from circlet.training.recipe.linear_fit import Penalty, Rows
from support.command import run
from support.net import Net
from support.oracles import assert_close, assert_same_weights, run_litert
from support.tasks import blobs, deployed, rings, untrained


def accuracy(model, tmp_path, x, y):
    circlet.save(model, tmp_path / "scored.tflite")
    return np.mean(run_litert(tmp_path / "scored.tflite", [x])[0].argmax(-1) == y)


def chosen(result):
    return {name: entry["value"] for name, entry in result.recipe.items()}


def weights_of(model):
    return {name: tensor.data for name, tensor in model.parameters.items()}


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("head", [{}, {"classes": 4}])
def test_a_shifted_sensor_is_learned_from_few_samples(tmp_path, head, is_int8):
    test, model = blobs(400, seed=1, shift=2), deployed()
    if is_int8:
        model = circlet.quantize(model, np.concatenate([blobs(200)[0], test[0]]), float_io=True)
    result = circlet.finetune(model, blobs(48, shift=2), threads=1, **head)
    assert accuracy(model, tmp_path, *test) < 0.8
    assert accuracy(result.model, tmp_path, *test) > 0.93
    assert result.recipe["head_start"] == {"value": "solved", "from": "chosen"}


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_layers_before_the_head_learn_at_any_scale(tmp_path, factor):
    """Folding a BatchNorm can leave either."""
    model = untrained(hidden=12)
    first = list(model.parameters.values())[:2]
    model = model.with_weights({tensor: tensor.data * np.float32(factor) for tensor in first})
    test, options = rings(600, seed=1), {"classes": 2, "threads": 1}
    head_only = circlet.finetune(model, rings(600), trainable="last:1", keep_best=False, **options)
    result = circlet.finetune(model, rings(600), **options)
    assert accuracy(head_only.model, tmp_path, *test) < 0.7
    assert accuracy(result.model, tmp_path, *test) > 0.88


def test_a_regression_head_reaches_least_squares():
    model, x = untrained(classes=2, last=None), blobs(300)[0]
    y = 3 * circlet.Session(model).run(x)[0] + 40
    result = circlet.finetune(model, (x, y), threads=1)
    assert np.mean((circlet.Session(result.model).run(x)[0] - y) ** 2) < 1e-3 * y.var(0).mean()


def test_an_offset_that_dwarfs_the_targets_spread_does_not_hide_it():
    model, x = untrained(classes=1, last=None), blobs(300)[0]
    y = 1000 * circlet.Session(model).run(x)[0] + 1e6
    result = circlet.finetune(model, (x, y), trainable="last:1", threads=1)
    assert np.std(circlet.Session(result.model).run(x)[0] - y) < 0.05 * y.std()


@pytest.mark.slow
def test_a_new_head_trains_whole_even_if_only_sgd_fits():
    model, sizes = untrained(hidden=512), {}
    for optimizer in ("adam", "sgd"):
        headed = circlet.replace_head(model, 6)
        sizes[optimizer] = circlet.plan(headed, trainable="last:1", optimizer=optimizer, threads=1)
    memory = sum(plan.smallest_bytes for plan in sizes.values()) // 2
    result = circlet.finetune(model, blobs(90, classes=6), classes=6, memory=memory, threads=1)
    assert chosen(result)["optimizer"] == "sgd"
    assert circlet.evaluate(result.model, *blobs(300, seed=1, classes=6))["accuracy"] > 0.9


def test_a_new_head_for_the_same_names_keeps_their_order(tmp_path):
    names, (x, y) = np.array(["west", "east", "south", "north"]), blobs(80, shift=2)
    circlet.save(circlet.with_class_names(deployed(), list(names)), tmp_path / "a.tflite")
    result = circlet.finetune(tmp_path / "a.tflite", (x, names[y]), classes=4, threads=1)
    assert result.model.class_names == tuple(names)
    assert accuracy(result.model, tmp_path, x, y) > 0.9


def test_a_head_for_each_pixel_is_trained_first():
    net = Net()
    features = net.conv(net.input(1, 4, 4, 3), 12, activation="RELU", taps=(1, 1))
    model = net.model(net.conv(features, 5, taps=(1, 1)))
    x = np.float32(np.random.default_rng(0).normal(size=(80, 4, 4, 3)))
    result = circlet.finetune(model, (x, x.argmax(-1)), classes=3, threads=1)
    assert chosen(result)["head_start"] == "stepped"
    assert np.mean(circlet.Session(result.model).run(x)[0].argmax(-1) == x.argmax(-1)) > 0.9


def test_one_sample_of_each_class_makes_a_new_head(tmp_path):
    result = circlet.finetune(deployed(), blobs(3, classes=3), classes=3, threads=1)
    assert result.scored_on == "training"
    assert accuracy(result.model, tmp_path, *blobs(300, seed=1, classes=3)) > 0.85


@pytest.mark.parametrize("keep_best", [None, False])
def test_a_rate_and_epochs_give_the_trainers_own_steps(keep_best):
    data = blobs(100, shift=2)
    result = circlet.finetune(deployed(), data, lr=0.02, epochs=6, keep_best=keep_best, threads=1)
    trainer = circlet.Trainer(deployed(), optimizer=circlet.Adam(0.02), threads=1)
    trainer.fit(*data, 6, **{} if keep_best is False else {"validation": 0.2, "keep_best": True})
    assert_same_weights(weights_of(result.model), trainer.get_weights())


def test_what_is_given_stands_beside_what_is_chosen():
    given = {"optimizer": "sgd", "batch_size": 5, "epochs": 3, "schedule": "step", "warmup": 0}
    result = circlet.finetune(deployed(), blobs(100, shift=2), trainable="layer:1", **given)
    for name, value in given.items():
        assert result.recipe[name] == {"value": value, "from": "argument"}
    assert result.recipe["lr"]["from"] == "chosen"
    assert len(result.history["loss"]) == 3
    old, new = (list(weights_of(model).values()) for model in (deployed(), result.model))
    assert [np.array_equal(*pair) for pair in zip(old, new, strict=True)] == [0, 0, 1, 1]


@pytest.mark.slow
def test_a_budget_holds_in_every_stage(monkeypatch):
    model, sizes = untrained(hidden=256), []
    whole = circlet.plan(model, threads=1).smallest_bytes
    resize = circlet.runtime.executable.Arena.resize

    def recording(arena, size):
        sizes.append(arena.state.nbytes + size)
        return resize(arena, size)

    monkeypatch.setattr(circlet.runtime.executable.Arena, "resize", recording)
    monkeypatch.setattr("circlet.training.trainer.SPARE_BYTES", whole // 2)
    result = circlet.finetune(model, blobs(80), classes=4, memory=whole * 2 // 3, threads=1)
    assert result.after["accuracy"] > 0.9
    assert result.recipe["trainable"]["from"] == "chosen"
    assert 0 < max(sizes) <= whole * 2 // 3
    with pytest.raises(circlet.BudgetError):
        circlet.finetune(model, blobs(80), memory=whole * 2 // 3, trainable="all", threads=1)


@pytest.mark.parametrize("best", [3e-4, 3e-3, 3e-2])
def test_the_search_climbs_to_the_best_rate(best):
    found = rates.search(circlet.RelativeAdam(), lambda rate: 1 + abs(math.log(rate / best)) / 4)
    assert found.rate == best
    assert len(found.trials) <= rates.MOST_TRIALS


def test_few_samples_cannot_lure_a_known_task_to_a_high_rate():
    found = rates.cautious_search(circlet.RelativeAdam(), lambda rate: 1 / rate, tolerance=0.1)
    assert 3e-3 < found.rate < 1e-2


@pytest.mark.parametrize("seed", range(4))
def test_noisy_quantities_are_not_learned_by_heart(seed):
    model, rng = untrained(classes=1, last=None), np.random.default_rng(seed)
    x = blobs(1100, seed)[0]
    exact = circlet.Session(model).run(x)[0]
    y = np.float32(exact + exact.std() * (0.7 + rng.normal(size=exact.shape)))
    result = circlet.finetune(model, (x[:100], y[:100]), seed=seed, threads=1)
    old, new = (circlet.evaluate(m, x[100:], y[100:])["loss"] for m in (model, result.model))
    assert new < 0.85 * old


def test_neighbours_are_held_out_together():
    """Here they are the windows of a recording, and only the recording decides the label."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(40, 12)).repeat(8, 0) + 0.01 * rng.normal(size=(320, 12)))
    result = circlet.finetune(deployed(), (x, (np.arange(40) % 4).repeat(8)), threads=1)
    assert not result.improved


def test_the_search_keeps_away_from_a_rate_that_diverges():
    found = rates.search(circlet.RelativeAdam(), lambda rate: math.inf if rate > 2e-3 else 1 - rate)
    assert 3e-4 < found.rate < 1e-3


@pytest.mark.parametrize("features", [5, 90])
def test_a_slight_penalty_gives_what_least_squares_gives(features):
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(2, 1, (60, features))), np.float32(rng.normal(size=(60, 2)))
    rows = Rows("identity", x, np.zeros_like(y), y, np.ones(60, np.float32))
    design = np.c_[np.float64(x), np.ones(60)]
    expected = design @ np.linalg.lstsq(design, y, rcond=None)[0]
    assert_close(
        rows.scores_by(linear_fit.fit(rows, Penalty(0, 0.003, 1e-6), True)), expected, 2e-2
    )


@pytest.mark.slow
def test_firmware_gets_a_rate_that_suits_its_data(tmp_path):
    circlet.save(deployed(), tmp_path / "a.tflite")
    x, y = blobs(160, shift=2)
    np.savez(tmp_path / "d.npz", x=x, y=y)
    command = ["export-c", "a.tflite", "--data", "d.npz", "--trainable", "last:1"]
    said = run(*command, "-o", "found", cwd=tmp_path).stderr
    rate = float(said.split()[-1])
    assert not run(*command, "-o", "given", "--lr", rate, cwd=tmp_path).stderr
    for path in (tmp_path / "found").glob("*.[ch]"):
        assert path.read_bytes() == (tmp_path / "given" / path.name).read_bytes()

    def loss_at(rate):
        trainer = circlet.Trainer(deployed(), optimizer=circlet.Adam(rate), trainable="last:1")
        trainer.fit(x, y)
        return trainer.evaluate(*blobs(400, seed=1, shift=2))["loss"]

    assert loss_at(rate) < loss_at(1e-3) / 3
