"""What version 1 stored for ONNX files that are translated otherwise today, or end elsewhere.

The release wrote each folder: LoRA checkpoints after one step, what its next step gave, and the
weights that its `trainable` terms chose. Some have a run after two epochs of four, and its result.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import circlet
from support.command import run
from support.onnx_models import initializers
from support.oracles import assert_close

STORED = Path(__file__).with_name("stored") / "v1-translations"
SLOW = ("arg-max", "present", "split", "state")
KINDS = ["branch", "lstm", "past", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)]


def facts(kind):
    return json.loads((STORED / kind / "facts.json").read_text())


def trainer_for(kind, trainable):
    model, optimizer = circlet.load(STORED / kind / "model.onnx"), circlet.Adam(0.01)
    return circlet.Trainer(model, trainable=trainable, loss="mse", optimizer=optimizer, threads=1)


@pytest.mark.parametrize("suffix", ["safetensors", pytest.param("device", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_loads_whole_and_goes_on(kind, suffix):
    trainer, expected = trainer_for(kind, "lora:2"), np.load(STORED / kind / "lora.npz")
    trainer.load_checkpoint(STORED / kind / f"lora.{suffix}")
    assert list(trainer.get_weights()) == facts(kind)["selections"]["lora:2"]
    for name, weights in trainer.get_weights().items():
        np.testing.assert_array_equal(weights, expected[f"weight/{name}"])

    arrays, inputs = list(np.load(STORED / kind / "data.npz").values()), facts(kind)["inputs"]
    assert_close(trainer.step(arrays[:inputs], arrays[inputs:]), expected["next_loss"])
    for name, weights in trainer.get_weights().items():
        assert_close(weights, expected[f"next/{name}"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stops"), [("branch", [4]), ("state", [4]), ("past", [3, 4])])
def test_a_half_finished_run_ends_as_it_would_have(kind, stops, tmp_path):
    """After another stop, it goes on from a checkpoint of today's."""
    folder, out = shutil.copytree(STORED / kind / "run", tmp_path / "run"), tmp_path / "a.onnx"
    files = (STORED / kind / "model.onnx", STORED / kind / "data.npz")
    for epochs in stops:
        run("train", *files, "-o", out, "--threads", 1, "--epochs", epochs, "--checkpoint", folder)
    expected = initializers(onnx.load(STORED / kind / "finished.onnx"))
    for name, array in initializers(onnx.load(out)).items():
        assert_close(array, expected[name], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["branch", "lstm", "split"])
def test_the_terms_of_the_release_choose_its_weights(kind):
    for terms, names in facts(kind)["selections"].items():
        assert list(trainer_for(kind, f"release:0.1,{terms}").get_weights()) == names


@pytest.mark.parametrize("terms", ["lora:2", "all@0.5", "last:2", "last:2@0.5", "bias"])
def test_plain_terms_choose_the_same_of_a_recurrent_layer(terms):
    assert list(trainer_for("lstm", terms).get_weights()) == facts("lstm")["selections"][terms]


@pytest.mark.slow
@pytest.mark.parametrize("is_file", [True, False])
def test_a_new_run_on_a_past_and_a_present_ends_as_in_the_release(is_file, tmp_path):
    path = STORED / "past" / "data.npz"
    arrays = list(np.load(path).values())
    data = path if is_file else (arrays[:2], arrays[2:])
    settings = {"loss": "mse", "lr": 0.001, "epochs": 4, "keep_best": False, "threads": 1}
    circlet.finetune(path.with_name("model.onnx"), data, output=tmp_path / "a.onnx", **settings)
    expected = initializers(onnx.load(path.with_name("finished.onnx")))
    for name, array in initializers(onnx.load(tmp_path / "a.onnx")).items():
        assert_close(array, expected[name], 1e-5)
