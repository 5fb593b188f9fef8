"""Labels must mean to the model what they mean to its owner."""

import itertools

import numpy as np
import pytest

import circlet
from circlet.data.answers import best_places
from support.command import run, run_json
from support.net import labelled, mlp

NAMES = ["open", "close", "point"]


@pytest.fixture
def deployed(tmp_path):
    """A good model without names, and its data with them."""
    x = labelled(mlp(), 300)[0]
    y = x[:, :3].argmax(1)
    trainer = circlet.Trainer(mlp(6, 3, last="SOFTMAX"), optimizer=circlet.Adam(0.05))
    trainer.fit(x, y, epochs=30)
    circlet.save(trainer.model, tmp_path / "a.tflite")
    np.savez(tmp_path / "a.npz", x=x, y=np.take(NAMES, y))
    return tmp_path / "a.tflite", tmp_path / "a.npz"


def test_the_alphabet_does_not_overrule_what_the_model_answers(deployed):
    assert circlet.load_data(deployed[1], circlet.load(deployed[0])).class_names == tuple(NAMES)
    assert run_json("eval", *deployed)["accuracy"] > 0.95


def test_an_order_that_nothing_shows_is_asked_for(deployed):
    unrelated = mlp(6, 3, seed=1)
    with pytest.raises(circlet.DataError, match=r"class_names=.*classes=3"):
        circlet.load_data(deployed[1], unrelated)
    fresh = circlet.replace_head(unrelated, 3)
    assert circlet.load_data(deployed[1], fresh).class_names == tuple(sorted(NAMES))


def test_always_giving_one_answer_shows_no_order(deployed):
    np.savez(deployed[1], x=np.ones((200, 6)), y=["common"] * 190 + ["rare"] * 10)
    with pytest.raises(circlet.DataError, match="class_names="):
        circlet.load_data(deployed[1], mlp(6, 2))


def test_a_new_class_does_not_take_the_place_of_one_that_it_resembles(deployed):
    x, y = np.load(deployed[1]).values()
    np.savez(deployed[1], x=x, y=np.where((y == "point") & (x[:, 5] > 0), "aim", y))
    grown = circlet.replace_head(circlet.load(deployed[0]), 4, keep=True)
    with pytest.raises(circlet.DataError, match="new ones last"):
        circlet.load_data(deployed[1], grown)


def test_best_places_against_every_order():
    for counts in np.random.default_rng(0).integers(6, size=(50, 5, 5)):
        places = best_places(counts)
        best = max(counts[range(5), order].sum() for order in itertools.permutations(range(5)))
        assert sorted(places) == list(range(5))
        assert counts[range(5), places].sum() == best


def test_given_names_cannot_move_the_stored_ones(deployed):
    model = circlet.with_class_names(circlet.load(deployed[0]), NAMES)
    with pytest.raises(circlet.SettingsError, match="in that order"):
        circlet.load_data(deployed[1], model, class_names=sorted(NAMES))


@pytest.mark.slow
def test_run_and_quantize_do_without_labels_that_do_not_fit(deployed, tmp_path):
    circlet.save(mlp(6, 3, seed=1), deployed[0])
    run("run", *deployed, "-o", tmp_path / "out.npz")
    assert "labels are left out" in run("quantize", *deployed, "-o", tmp_path / "q.tflite").stderr


@pytest.mark.slow
def test_keep_best_holds_a_new_head_to_the_old_one(deployed, tmp_path):
    flags = ["--class-names", ",".join(NAMES), "--classes=3", "--keep-best", "--epochs=1"]
    run("train", *deployed, "-o", tmp_path / "b.tflite", *flags, status=3)
    assert not (tmp_path / "b.tflite").exists()


@pytest.mark.slow
def test_names_reach_the_device_and_come_back(deployed, tmp_path):
    model, names = deployed[0], ["--class-names", ",".join(NAMES)]
    run("export-c", model, "-o", tmp_path / "c", *names)
    assert " ".join(names) in (tmp_path / "c/README.md").read_text()
    circlet.Trainer(circlet.load(model)).save_checkpoint(tmp_path / "slot", format="device")
    run("restore", model, tmp_path / "slot", "-o", tmp_path / "b.tflite", *names, "--scale=4")
    assert run_json("inspect", tmp_path / "b.tflite")["class_names"] == NAMES
    assert circlet.load(tmp_path / "b.tflite").card.input(0).scaling.scale == (4,)


def test_an_autoencoder_does_not_take_labels_for_classes(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.ones((4, 16)), y=[0, 1, 0, 1])
    data = circlet.load_data(path, mlp(16, 16))
    assert data.train.y is None
    assert data.marks.train.tolist() == [False, True, False, True]
    assert circlet.load_data(path, mlp(16, 16), label="none").train.y is None
    assert circlet.load_data(path, mlp(16, 16, last="SOFTMAX")).train.y is not None
