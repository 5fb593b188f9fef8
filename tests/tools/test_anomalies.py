import re

import numpy as np
import pytest

import circlet
from circlet.training.anomalies import area_under_curve, threshold_for
from support.command import run, run_json
from support.logs import write_log
from support.net import Net
from support.oracles import litert, run_litert

BASIS = np.random.default_rng(7).normal(0, 0.5, (3, 18))
QUICK = {"epochs": 4, "threads": 1}


def autoencoder(hidden=3):
    net = Net()
    return net.model(net.dense(net.dense(net.input(1, 18), hidden), 18))


def normal(count, seed, noise=0.1):
    """Near a space of three dimensions. More noise makes anomalies."""
    rng = np.random.default_rng(seed)
    return np.float32(rng.normal(0, 1, (count, 3)) @ BASIS + rng.normal(0, noise, (count, 18)))


def mixed(count, seed, anomalies=100):
    x = np.concatenate([normal(count, seed), normal(anomalies, seed + 1, 0.17)])
    return x, np.arange(len(x)) >= count


def litert_scores(path, x):
    return np.square(run_litert(path, [x])[0] - x.astype(np.float64)).mean(1)


def pairwise_auc(scores, marks):
    return np.mean(np.sign(np.subtract.outer(scores[marks], scores[~marks]))) / 2 + 0.5


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anomalies")
    (x, y), (x_test, y_test) = mixed(2000, 0), mixed(2000, 10)
    np.savez(folder / "data.npz", x_train=x, y_train=y * 1, x_test=x_test, y_test=y_test * 1)
    files = {"output": folder / "tuned.tflite", "report": folder / "report.html"}
    result = circlet.finetune(
        autoencoder(), folder / "data.npz", false_alarms=0.05, **files, **QUICK
    )
    return folder, result, x_test, y_test


def test_train_eval_run_and_the_report_agree_with_litert(trained):
    folder, result, x, marks = trained
    tuned, data = folder / "tuned.tflite", folder / "data.npz"
    scores, threshold = litert_scores(tuned, x), circlet.load(tuned).card.threshold
    expected = {
        "auc": pairwise_auc(scores, marks),
        "false_alarms": np.mean(scores[~marks] > threshold),
        "caught": np.mean(scores[marks] > threshold),
        "loss": scores[~marks].mean(),
    }
    assert expected["auc"] > 0.9
    assert 0.02 < expected["false_alarms"] < 0.08
    for found in (result.after, run_json("eval", tuned, data)):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    run("run", tuned, data, "-o", folder / "out.npz")
    with np.load(folder / "out.npz") as found:
        np.testing.assert_allclose(found["scores"], scores, rtol=1e-4)
        assert np.array_equal(found["is_anomalous"], scores > threshold)
    page = (folder / "report.html").read_text()
    assert f"threshold {threshold:.4g}" in page
    assert f"After: AUC {expected['auc']:.1%}" in page


def test_an_int8_model_gets_a_threshold_with_as_many_false_alarms(trained):
    """One sample far out makes the grid so coarse that the old threshold would be useless."""
    folder, result, x, marks = trained
    wide = np.concatenate([normal(999, 20), 12 * normal(1, 21)])
    circlet.save(circlet.quantize(result.model, wide, samples=1000), folder / "int8.tflite")
    model, runtime = circlet.load(folder / "int8.tflite"), litert(folder / "int8.tflite")
    (step, zero), (out_step, out_zero) = (
        details[0]["quantization"]
        for details in (runtime.get_input_details(), runtime.get_output_details())
    )
    codes = np.int8(np.clip(np.rint(x[~marks] / step) + zero, -128, 127))
    (copies,) = run_litert(folder / "int8.tflite", [codes])
    scores = np.square((codes - float(zero)) * step - (copies - float(out_zero)) * out_step).mean(1)
    np.testing.assert_allclose(circlet.anomaly_scores(model, codes), scores, rtol=1e-4)
    old = result.model.card.threshold
    assert np.mean(scores > old) > 0.15
    assert np.mean(scores > model.card.threshold) == pytest.approx(
        result.after["false_alarms"], abs=0.025
    )


def test_other_weights_never_keep_the_threshold(trained):
    model, x = trained[1].model, normal(64, 30)
    trainer = circlet.Trainer(model, threads=1)
    trainer.step(x)
    assert trainer.model.card.threshold is None
    plain = {"lr": 0.01, "epochs": 1, "keep_best": False, "threads": 1}
    assert circlet.finetune(model, (x, None), **plain).model.card.threshold is None
    assert circlet.finetune(model, (x, 2 * x), **plain).model.card.threshold is None


def test_a_model_gets_a_threshold_without_changing(trained):
    model, x = trained[1].model, normal(1000, 31, noise=0.2)
    options = {"lr": 0, "epochs": 1, "keep_best": False, "validation_split": 0.9, "threads": 1}
    same = circlet.finetune(model, (x, None), **options).model
    scores = circlet.anomaly_scores(same, x)
    assert np.array_equal(scores, circlet.anomaly_scores(model, x))
    assert 0.005 <= np.mean(scores > same.card.threshold) <= 0.015


def test_anomalies_change_no_weight():
    x, marks = mixed(300, 0)
    names = np.where(marks, "scratched", "good")
    results = [
        circlet.finetune(autoencoder(), data, **QUICK) for data in ((x, names), (x[~marks], None))
    ]
    assert np.array_equal(*(circlet.anomaly_scores(each.model, x) for each in results))
    assert results[0].model.card.threshold == results[1].model.card.threshold
    assert not results[0].has_learned_held_out


def test_a_lower_loss_does_not_excuse_missing_the_anomalies(trained):
    """The anomalies are all of one kind, and a tenth of the samples labelled normal are too."""
    fault = np.tile([1, -1], 9)
    x = np.float32(normal(800, 40) * 0.3 + np.outer(np.arange(800) % 10 < 2, fault))
    marks = np.arange(800) % 10 == 0
    result = circlet.finetune(trained[1].model, (x, marks * 1), **QUICK)
    assert result.after["loss"] < result.before["loss"]
    assert "its AUC fell" in result.refusal


def test_labels_that_could_be_the_other_way_round_are_asked_about(tmp_path):
    x, marks = mixed(300, 0)
    np.savez(tmp_path / "a.npz", x=x, y=1 - marks)
    with pytest.raises(circlet.DataError, match="say which are normal with normal="):
        circlet.finetune(autoencoder(), tmp_path / "a.npz")
    model = circlet.finetune(autoencoder(), tmp_path / "a.npz", normal="1", **QUICK).model
    assert np.array_equal(circlet.load_data(tmp_path / "a.npz", model).marks.train, marks)


def test_logs_are_marked_by_their_names(tmp_path):
    for name, rows in (("normal_1", 24), ("normal_2", 6), ("unbalanced_1", 12)):
        write_log(tmp_path / f"{name}.csv", normal(rows, 0)[:, :3], "", header="time,x,y,z")
    data = circlet.load_data(tmp_path, autoencoder(), channels="last", hop=6)
    assert data.train.y is None
    assert data.marks.train.tolist() == [False] * 5 + [True] * 2
    assert np.array_equal(data.for_training().x, data.train.x[:5])


def test_a_signal_that_repeats_itself_gets_a_threshold_for_new_recordings(tmp_path):
    def hum(name, rows, seed):
        noise = np.random.default_rng(seed).normal(0, 0.03, (rows, 3))
        values = np.sin(0.5 * np.arange(rows)[:, None] + np.arange(3)) + noise
        return write_log(tmp_path / name, values, "", header="time,x,y,z")

    options = {"channels": "last", "false_alarms": 0.1, **QUICK}
    result = circlet.finetune(autoencoder(), hum("a.csv", 6000, 0), **options)
    assert int(re.search(r"on (\d+) held-out", result.remarks[0])[1]) > 300
    fresh = circlet.load_data(hum("b.csv", 6000, 1), result.model).train.x
    alarms = circlet.anomaly_scores(result.model, fresh) > result.model.card.threshold
    assert 0.06 < alarms.mean() < 0.14


def test_the_auc_counts_ties_half():
    scores, marks = np.random.default_rng(0).integers(0, 6, 90), np.arange(90) % 3 == 0
    scores = scores + marks
    assert area_under_curve(scores[~marks], scores[marks]) == pytest.approx(
        pairwise_auc(scores, marks)
    )


@pytest.mark.parametrize(
    ("count", "share", "rank"), [(99, 0.01, 99), (199, 0.01, 198), (20, 0.01, 20), (99, 0.1, 90)]
)
def test_a_new_score_has_at_most_that_chance_to_exceed_the_threshold(count, share, rank):
    assert threshold_for(np.arange(count, 0, -1), share) == rank


def made_for_loud_data():
    """Its hidden units lie far above zero, and data of a size of 1 hardly moves them."""
    net, rng = Net(), np.random.default_rng(0)
    x = net.input(1, 18)
    for units, size, offset in ((16, 0.004, 8), (4, 0.15, 12), (18, 0.25, 0)):
        weights = net.constant(np.float32(rng.normal(0, size, (units, x.shape[1]))))
        bias = net.constant(np.float32(rng.uniform(0.5, 1, units) * offset))
        x = net.op(
            "FULLY_CONNECTED",
            x,
            weights,
            bias,
            fused_activation_function="RELU" if offset else "NONE",
        )
    return net.model(x)


@pytest.fixture(scope="module")
def faint(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("faint") / "data.npz", normal(800, 0)
    x_test, marks = np.concatenate([normal(200, 1), normal(100, 2, 0.5)]), np.arange(300) >= 200
    np.savez(path, x_train=x, y_train=np.zeros(800, int), x_test=x_test, y_test=marks * 1)
    return path, x_test, marks


def int8_scores(path, x):
    interpreter = litert(path)
    ends = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    (step, zero), (out_step, out_zero) = (end["quantization"] for end in ends)
    codes = np.rint(x / step + zero).clip(-128, 127)
    copy = (run_litert(path, [codes.astype(np.int8)])[0].astype(np.float64) - out_zero) * out_step
    return np.square(copy - (codes - zero) * step).mean(1)


def test_a_detector_that_is_tuned_on_faint_data_still_detects_in_int8(faint, tmp_path):
    (data, x, marks), tuned, int8 = faint, tmp_path / "tuned.tflite", tmp_path / "int8.tflite"
    circlet.finetune(made_for_loud_data(), data, output=tuned, epochs=12, threads=1)
    run("quantize", tuned, data, "-o", int8)
    alarms = int8_scores(int8, x) > circlet.load(int8).card.threshold
    assert alarms[marks].mean() > 0.9
    assert alarms[~marks].mean() < 0.05


def test_a_detector_that_int8_ruins_is_written_only_on_request(faint, tmp_path):
    (data, x, marks), tuned, int8 = faint, tmp_path / "tuned.tflite", tmp_path / "int8.tflite"
    circlet.finetune(made_for_loud_data(), data, output=tuned, trainable="last:1", threads=1)
    assert "caught goes from" in run("quantize", tuned, data, "-o", int8, status=1).stderr
    assert not int8.exists()
    run("quantize", tuned, data, "-o", int8, "--no-compare")
    assert (
        pairwise_auc(int8_scores(int8, x), marks)
        < 0.9
        < pairwise_auc(litert_scores(tuned, x), marks)
    )
