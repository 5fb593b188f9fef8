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


def test_a_gain_on_one_recording_may_be_chance_however_many_windows_it_has(tmp_path):
    """The model is wrong only on a sensor that was worn upside down."""

    def record(part, number, label, sign):
        noise = np.random.default_rng(number).normal(0, 0.1, (60, 3))
        path = tmp_path / part / NAMES[label] / f"{number}.csv"
        write_log(path, sign * np.eye(3)[label] + noise, "", header="time,x,y,z")

    for number in range(12):
        record("train" if number < 9 else "val", number, number % 3, 1)
    options = {"hop": 1, "lr": 0.01, "epochs": 8, "threads": 1}
    model = circlet.finetune(window_model(10, 3), tmp_path, classes=3, **options).model
    record("train", 12, 0, -1)
    record("val", 13, 0, -1)
    result = circlet.finetune(model, tmp_path, **options)
    assert (result.before["accuracy"], result.after["accuracy"]) == (0.75, 1)
    assert "may be chance" in result.refusal


@pytest.mark.slow
def test_the_activity_model_learns_a_turned_sensor_with_another_range(corpus, tmp_path):
    with np.load(corpus / "datasets/st_har.npz") as data:
        recordings = data["recordings"][..., [2, 0, 1]] * [1, -1, -1] // 4
        labels, names = data["labels"], data["classes"]
    is_test = np.arange(len(labels)) % 4 == 0
    rows = recordings[~is_test].reshape(-1, 3)
    times = [f"{row / 26 + 5 * (row // 1000):.3f}" for row in range(len(rows))]
    path = write_log(tmp_path / "log.csv", rows, names[labels[~is_test]].repeat(1000), times)
    original, tuned = corpus / "models/har_conv1d_f32.tflite", tmp_path / "tuned.tflite"
    circlet.finetune(original, path, output=tuned, std=4000, class_names=list(names), threads=1)
    x = np.float32(recordings[is_test, :780].reshape(-1, 260, 3) / 4000)
    before, after = (
        np.mean(run_litert(each, [x])[0].argmax(1) == labels[is_test].repeat(3))
        for each in (original, tuned)
    )
    assert before < 0.45
    assert after > 0.7
    assert circlet.load(tuned).card.input(0).sample_rate == 26


def test_the_recipe_says_why_its_losses_differ(tmp_path):
    circlet.save(window_model(10, 3), tmp_path / "m.tflite")
    write_log(tmp_path / "a.csv", *activities(600))
    command = "train m.tflite a.csv --classes 3 --epochs 6 -o t.tflite --threads 1"
    said = " ".join(run(*command.split(), cwd=tmp_path).stdout.split())
    assert "once over- and underconfidence are corrected" in said
    assert "cross-validation on all samples" in said and "less sure of the same answers" in said


def logs_in_unit(tmp_path, factor):
    """The model's application feeds it values of about 1."""
    values, labels = activities(200)
    return write_log(tmp_path / "a.csv", factor * values, labels)


@pytest.mark.parametrize("head", [{}, {"classes": 3}])
@pytest.mark.parametrize(
    ("factor", "flags", "sign"),
    [(4000, {}, "large"), (4e6, {"std": 4000}, "large"), (9.8, {"std": 4000}, "small")],
)
def test_logs_without_the_applications_scaling_do_not_train(tmp_path, factor, flags, sign, head):
    path = logs_in_unit(tmp_path, factor)
    with pytest.raises(circlet.DataError, match=f"far too {sign} for it.*scale=1"):
        circlet.finetune(window_model(10, 3), path, class_names=NAMES, **flags, **head)


@pytest.mark.parametrize(
    ("factor", "flags"), [(1, {}), (1e-3, {}), (4000, {"std": 4000}), (4000, {"scale": 1})]
)
def test_logs_train_if_they_suit_the_model_or_are_said_to(tmp_path, caplog, factor, flags):
    caplog.set_level("INFO", "circlet")
    path, settings = logs_in_unit(tmp_path, factor), {"lr": 0.01, "epochs": 1, "threads": 1}
    circlet.finetune(window_model(10, 3), path, classes=3, **flags, **settings)
    assert ("gets the readings unscaled" in caplog.text) == (not flags)


@pytest.mark.parametrize("command", [("quantize",), ("export-c", "--classes", 3, "--data")])
def test_no_other_command_builds_on_unscaled_logs(tmp_path, command):
    circlet.save(window_model(10, 3), model := tmp_path / "a.tflite")
    path, output = logs_in_unit(tmp_path, 4000), tmp_path / "b.tflite"
    result = run(command[0], model, *command[1:], path, "-o", output, status=1)
    assert "far too large" in result.stderr
    assert not output.exists()
