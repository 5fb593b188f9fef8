"""From a sensor's log to a saved model, and what the commands then make of other logs."""

import numpy as np
import pytest

import circlet
from support.command import run, run_json
from support.logs import NAMES, activities, window_model, write_log
from support.oracles import run_litert


def test_a_log_trains_a_model_that_needs_no_flags_afterwards(tmp_path):
    for name, seed in (("train", 0), ("fresh", 1)):
        values, labels = activities(400, seed)
        write_log(tmp_path / f"{name}.csv", (1000 * values).round(), labels)
    tuned, fresh, report = tmp_path / "tuned.tflite", tmp_path / "fresh.csv", tmp_path / "r.html"
    options = {"classes": 3, "std": 1000, "hop": 5, "epochs": 4, "threads": 1}
    circlet.finetune(
        window_model(3, 10), tmp_path / "train.csv", output=tuned, report=report, **options
    )

    starts = [400 * label + row for label in range(3) for row in range(0, 391, 5)]
    x = np.float32([(1000 * values[start : start + 10].T).round() / 1000 for start in starts])
    (expected,) = run_litert(tuned, [x])
    accuracy = np.mean(expected.argmax(1) == np.array(starts) // 400)
    assert accuracy > 0.9
    assert run_json("eval", tuned, fresh)["accuracy"] == pytest.approx(accuracy)
    run("run", tuned, fresh, "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as found:
        np.testing.assert_allclose(found["output_0"], expected, atol=1e-5)
        assert found["rows"].tolist() == [start + 2 for start in starts]
    run("quantize", tuned, fresh, "-o", tmp_path / "int8.tflite")
    assert circlet.load(tmp_path / "int8.tflite").card == circlet.load(tuned).card
    page = report.read_text()
    assert all(f"✓ {name}: answers {name}" in page for name in NAMES)


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_windows_do_not_vouch_for_labels_that_mean_nothing(tmp_path, seed):
    """Each recording has an offset of its own, by which its windows could be told apart."""
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 1, (15, 3)).repeat(60, 0) + rng.normal(0, 0.3, (900, 3))
    labels = [f"{NAMES[row // 60 % 3]},{row // 60}" for row in range(900)]
    path = write_log(tmp_path / "a.csv", values, labels, header="time,x,y,z,label,recording")
    result = circlet.finetune(window_model(10, 3), path, classes=3, hop=1, epochs=2, threads=1)
    assert not result.improved
