"""The models and the unfinished runs that release 0.2.0 stored for each job open whole.

Each job's facts.json has the settings, the card and the loss that the release gave.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.formats.cards.entry import as_plain
from circlet.ir.storage import real_values
from circlet.tools.inputs import Reading
from circlet.tools.scoring import score
from support.fleet import Fleet
from support.oracles import assert_close

STORED = Path(__file__).with_name("stored") / "v2"
JOBS = ["pictures", "table", "log", "sound", "anomalies", "int8", "language"]


def facts_of(job):
    return json.loads((STORED / job / "facts.json").read_text())


@pytest.mark.parametrize("job", JOBS)
def test_a_tuned_model_still_knows_how_to_read_its_raw_data(job):
    facts = facts_of(job)
    model = circlet.load(STORED / job / facts["tuned"])
    assert json.loads(json.dumps(as_plain(model.card))) == facts["card"]
    scores = score(model, STORED / job / facts["data"], Reading(), None, (), 1, None, None)
    assert scores.totals["loss"] == pytest.approx(facts["loss"], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("job", JOBS)
def test_a_half_finished_run_ends_as_it_would_have(job, tmp_path):
    facts, folder = facts_of(job), shutil.copytree(STORED / job, tmp_path / job)
    files = folder / facts["model"], folder / facts["data"]
    result = circlet.finetune(*files, checkpoint=folder / "run", **facts["settings"])
    assert 0 < len(result.history["loss"]) < facts["settings"]["epochs"]
    expected = circlet.load(folder / facts["tuned"]).parameters
    trained = result.model.parameters
    assert list(trained) == list(expected)
    for name, weight in expected.items():
        assert_close(real_values(trained[name]), real_values(weight), 1e-3)


def test_a_fleet_goes_on_with_its_strategys_moments(tmp_path):
    stored = STORED / "fleet"
    shutil.copy(stored / "model.tflite", tmp_path)
    fleet = Fleet(tmp_path)
    shutil.copytree(stored / "checkpoints", fleet.checkpoints)
    for device in (1, 2):
        fleet.add(**np.load(stored / f"device{device}.npz"))
    weights = fleet.run(strategy="FedAdam", rounds=4, optimizer="sgd", lr=0.05)
    assert len(fleet.sent) == 4
    for name, expected in np.load(stored / "after-4-rounds.npz").items():
        assert_close(weights[name], expected, 1e-4)
