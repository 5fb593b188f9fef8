"""Nothing is written unless it is better, and not by chance."""

import re

import numpy as np
import pytest

import circlet
from support.command import run
from support.tasks import blobs, deployed, untrained


def accuracy(model, x, y):
    return np.mean(circlet.Session(model).run(x)[0].argmax(1) == y)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("samples", [40, 600])
@pytest.mark.parametrize("given", [{}, {"lr": 0.03, "epochs": 10}], ids=str)
def test_mixed_up_labels_never_replace_a_good_model(given, samples, seed):
    x, y = blobs(samples, seed)
    y = np.random.default_rng(seed).permutation(y)
    result = circlet.finetune(deployed(), (x, y), seed=seed, threads=1, **given)
    assert result.model is deployed()


def test_nor_do_mixed_up_quantities():
    model, x = untrained(classes=1, last=None), blobs(300)[0]
    y = np.random.default_rng(0).permutation(circlet.Session(model).run(x)[0])
    assert "guess that ignores the inputs" in circlet.finetune(model, (x, y), threads=1).refusal


def test_a_model_without_mistakes_stays_and_the_report_says_why(tmp_path):
    x = blobs(60)[0]
    circlet.save(deployed(), tmp_path / "a.tflite")
    np.savez(tmp_path / "d.npz", x=x, y=circlet.Session(deployed()).run(x)[0].argmax(1))
    before = (tmp_path / "a.tflite").read_bytes()
    command = "train a.tflite d.npz -o a.tflite --report r.html"
    shown = run(*command.split(), status=3, cwd=tmp_path)
    assert (tmp_path / "a.tflite").read_bytes() == before
    page = (tmp_path / "r.html").read_text()
    assert "gets every sample right already" in shown.stderr and "every sample right" in page
    assert "Tried these rates" in shown.stdout and "Tried these rates" in page
    assert re.findall(r"^  (\w+) +\(default\)", shown.stdout, re.MULTILINE) == ["loss", "trainable"]


def test_test_data_changes_no_bit_of_the_result(tmp_path, caplog):
    (x, y), (x_test, y_test) = blobs(80, shift=2), blobs(200, seed=1, shift=2)
    first_answers = circlet.Session(deployed()).run(x_test)[0].argmax(1)
    for name, labels in (("true", y_test), ("false", first_answers)):
        np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x_test, y_test=labels)
        circlet.finetune(deployed(), tmp_path / "d.npz", output=tmp_path / f"{name}.tflite")
        assert ("which has no say" in caplog.text) == (name == "false")
    assert (tmp_path / "true.tflite").read_bytes() == (tmp_path / "false.tflite").read_bytes()


def test_validation_data_chooses_and_never_trains(tmp_path):
    (x, y), (x_val, y_val) = blobs(80, shift=2), blobs(80, seed=1, shift=2)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_val=x_val, y_val=y_val)
    result = circlet.finetune(deployed(), tmp_path / "d.npz")
    assert not result.has_learned_held_out
    assert result.after["accuracy"] == accuracy(result.model, x_val, y_val) > 0.9
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_val=x_val, y_val=(y_val + 1) % 4)
    assert not circlet.finetune(deployed(), tmp_path / "d.npz").improved


def test_one_sample_of_each_class_proves_nothing_about_a_kept_head():
    assert "too few" in circlet.finetune(deployed(), blobs(4, shift=2)).refusal


@pytest.mark.parametrize("given", [{}, {"lr": 0.03, "epochs": 10}], ids=str)
@pytest.mark.slow
def test_a_new_class_alone_does_not_wipe_out_the_old(given):
    x, y = blobs(200, classes=5)
    new, old = (x[y == 4], y[y == 4]), blobs(400, seed=1)
    careless = circlet.finetune(deployed(), new, add_classes=1, keep_best=False, **given)
    assert accuracy(careless.model, *old) < 0.8
    result = circlet.finetune(deployed(), new, add_classes=1, **given)
    assert accuracy(result.model, *old) >= accuracy(deployed(), *old) - 0.03
    assert result.recipe["rehearsed"]["value"] == [0, 1, 2, 3]
    if result.improved:
        assert accuracy(result.model, *new) > 0.5
    else:
        assert "Add three or more samples of each" in result.refusal


def test_the_classes_at_hand_improve_while_the_others_stay():
    (x, y), (x_test, y_test) = blobs(200, shift=1.5), blobs(800, seed=1, shift=1.5)
    result = circlet.finetune(deployed(), (x[y < 3], y[y < 3]))
    for rows, least_gain in ((y_test < 3, 0.2), (y_test == 3, -0.03)):
        old, new = (accuracy(m, x_test[rows], y_test[rows]) for m in (deployed(), result.model))
        assert new - old >= least_gain


def test_classes_that_cannot_be_rehearsed_are_asked_for_at_once():
    result = circlet.finetune(untrained(classes=150), blobs(40))
    assert "cannot be rehearsed" in result.refusal
    assert result.history["loss"] == []


def test_a_few_samples_of_the_old_classes_keep_them():
    x, y = blobs(100, classes=5)
    rows = (y == 4) | (np.arange(100) < 15)
    result = circlet.finetune(deployed(), (x[rows], y[rows]), add_classes=1)
    assert accuracy(result.model, *blobs(500, seed=1, classes=5)) > 0.93


@pytest.mark.parametrize("noise", [0, 0.002])
def test_copies_of_a_wrong_label_do_not_vouch_for_each_other(noise):
    (x, y), rng = blobs(24, seed=3), np.random.default_rng(0)
    y[:2] = y[2:4]
    rows = rng.permutation(np.arange(24).repeat(10))
    x = x[rows] + np.float32(rng.normal(0, noise, (240, 12)))
    assert not circlet.finetune(deployed(), (x, y[rows]), threads=1).improved


def test_noise_around_a_right_regression_is_not_learned():
    model, x = untrained(classes=1, last=None), blobs(30)[0]
    exact = circlet.Session(model).run(x)[0]
    noises = np.random.default_rng(0).normal(0, 0.4 * exact.std(), (6, *exact.shape))
    assert not any(circlet.finetune(model, (x, exact + each)).improved for each in noises)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("given", [{}, {"lr": 0.03, "epochs": 10}], ids=str)
@pytest.mark.slow
def test_a_rare_class_is_kept(given, count):
    (x, y), (x_test, y_test) = blobs(400, shift=1.5), blobs(800, seed=1, shift=1.5)
    rows = (y != 1) | (np.arange(400) < 4 * count)
    result = circlet.finetune(deployed(), (x[rows], y[rows]), threads=1, **given)
    old, new = (accuracy(m, x_test[y_test == 1], 1) for m in (deployed(), result.model))
    assert new >= old - 0.03 > 0.9


def test_a_mark_that_is_never_set_is_asked_for():
    x, y = blobs(80, classes=3)
    result = circlet.finetune(untrained(last="LOGISTIC"), (x, np.eye(4)[y]))
    assert "lacks the classes '3'" in result.refusal


def test_a_gain_that_only_earlier_layers_make_is_shown_on_all_samples():
    """A fifth of these would hold too few of the original's mistakes."""
    (x, y), (x_test, y_test) = blobs(80, shift=0.8), blobs(800, seed=1, shift=0.8)
    result = circlet.finetune(deployed(), (x, y), trainable="layer:1", threads=1)
    assert result.recipe["cross_validation"]["value"]["samples"] == 80
    assert accuracy(result.model, x_test, y_test) > accuracy(deployed(), x_test, y_test) + 0.05
