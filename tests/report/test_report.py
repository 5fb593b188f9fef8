import json
import math
import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import circlet
from circlet.report import run as timeline
from support.command import run
from support.net import Net, labelled, mlp
from support.oracles import run_litert
from support.sounds import WAVEFORM, WINDOW, tones


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_page(path):
    """An XML parser is stricter than a browser about tags that do not close."""
    return ElementTree.fromstring(re.sub("<meta [^>]*>", "", path.read_text("utf-8")))


def figure(page, caption):
    return next(f for f in page.iter("figure") if f.findtext("figcaption").startswith(caption))


def cells(page, caption):
    tips = (group.findtext("title") for group in figure(page, caption).iter("g"))
    found = (re.match(r"(\d+) → (\d+): (\d+)", tip).groups() for tip in tips)
    return {(int(truth), int(answer)): int(count) for truth, answer, count in found}


def started(classes=3, **keywords):
    model = mlp(6, classes, "SOFTMAX")
    trainer, data = circlet.Trainer(model, threads=1), labelled(model, 40)
    return trainer, data, circlet.Report("r.html", trainer, *data, **keywords)


@pytest.mark.slow
def test_the_command_reports_what_litert_finds_and_resumes_its_log(tmp_path):
    model = mlp(6, 3, "SOFTMAX")
    x, y = labelled(model, 60)
    circlet.save(model, "m.tflite")
    np.savez("d.npz", x=x, y=y)
    command = "train m.tflite d.npz -o o.tflite --lr 0.1 --checkpoint c --log c/l --report r.html"
    command += " --no-keep-best"
    run(*command.split(), "--epochs", 2)
    history = json.loads(run(*command.split(), "--epochs", 4, "--json").stdout)["history"]

    page = read_page(tmp_path / "r.html")
    for caption, file in (("Before", "m.tflite"), ("After", "o.tflite")):
        answers = run_litert(file, [x])[0].argmax(1)
        assert cells(page, caption) == Counter(zip(y, answers, strict=True))
    assert cells(page, "Before") != cells(page, "After")
    dots = [dot.findtext("title") for dot in figure(page, "Loss").iter("circle")]
    assert [dot.split(":")[0] for dot in dots] == ["epoch 3", "epoch 4"]
    lines = [json.loads(line) for line in (tmp_path / "c/l").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4]
    assert [line["loss"] for line in lines[2:]] == history["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--report no/r.html", "no folder"),
        ("--report m.tflite", "replace the model"),
        ("--log o.tflite", "replace the output"),
        ("--report r --log r", "replace the report"),
    ],
)
def test_bad_paths_are_refused_first(tmp_path, flags, cause):
    circlet.save(mlp(), "m.tflite")
    result = run("train", "m.tflite", "absent.npz", "-o", "o.tflite", *flags.split(), status=1)
    assert cause in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.tflite"]


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", '"><img src=x> $a_b$ &lt;', "\x1b\udc80"]
    trainer, data, report = started(class_names=names, scored_on="<img>")
    trainer.fit(*data, 1, callbacks=[report])
    report.write({"<img>": [1.0]}, settings={"<img>": "</td><img>"})
    page = read_page(tmp_path / "r.html")
    assert not {"script", "img"} & {element.tag for element in page.iter()}
    assert {*names[:2], r"\x1b\udc80", "</td><img>"} <= {cell.text for cell in page.iter("td")}


def test_curves_are_to_scale(tmp_path):
    _, _, report = started()
    report.write({"lr": [0.0, 0.4, math.nan, 0.1, 0.0]}, best_epoch=2)
    chart = figure(read_page(tmp_path / "r.html"), "Learning rate")
    corners = chart.find(".//polyline").get("points").split()
    x, y = np.array([corner.split(",") for corner in corners], float).T
    np.testing.assert_allclose((x - x[0]) / (x[1] - x[0]), [0, 1, 3, 4], atol=0.01)
    np.testing.assert_allclose((y - y[0]) / (y[1] - y[0]), [0, 1, 0.25, 0], atol=0.01)
    assert y[1] < y[0]
    assert float(chart.find(".//line[@class='best']").get("x1")) == pytest.approx(x[1], abs=0.1)


@pytest.mark.parametrize("losses", [[0.0], [-2.0, -2.0], [1e-38, 1e38], [math.inf, 1], [1.0] * 500])
def test_odd_curves_stay_in_their_frame(tmp_path, losses):
    started()[2].write({"loss": losses, "lr": losses})
    curves = list(read_page(tmp_path / "r.html").iter("polyline"))
    assert len(curves) == 2
    for curve in curves:
        points = np.array(re.split("[ ,]", curve.get("points")), float).reshape(-1, 2)
        assert ((points >= 0) & (points <= (480, 250))).all()


def test_a_thousand_classes_make_a_small_page(tmp_path):
    started(1000)[2].write()
    assert (tmp_path / "r.html").stat().st_size < 200_000
    page = read_page(tmp_path / "r.html")
    assert {str(index) for index in range(1000)} <= {row[0].text for row in page.iter("tr")}


def test_several_outputs_and_a_summed_loss(tmp_path):
    net = Net()
    x = net.input(1, 2)
    model = net.model(net.op("LOGISTIC", net.dense(x, 2)), net.op("NEG", x))
    trainer = circlet.Trainer(model, loss=["binary_cross_entropy", "mse"], reduction="sum")
    ones = np.ones((4, 2), np.float32)
    circlet.Report("r.html", trainer, ones, [ones, 2 * ones]).write(model=model)
    found = read_page(tmp_path / "r.html").findall(".//div[@class='tile']")
    tiles = {tile[0].text: (tile[1].text, tile[2].text) for tile in found}
    assert tiles["MSE, output 1"] == ("9", "unchanged")
    assert tiles["Loss"][1] == "unchanged"


def test_speed_leaves_out_the_first_step_and_validation(tmp_path, monkeypatch):
    class Clock:
        perf_counter = iter([0, 50, 52, 60, 64, 66, 80]).__next__

    monkeypatch.setattr(timeline, "time", Clock)
    trainer, data, report = started()
    trainer.fit(*data, 2, callbacks=[report])  # steps of 32 and 8 samples
    report.write()
    rows = {row[0].text: row[1].text for row in read_page(tmp_path / "r.html").iter("tr")}
    assert (rows["Samples per second"], rows["An epoch"]) == ("6", "40 s")


def test_bad_arguments_write_nothing(tmp_path):
    trainer, data, report = started()
    with pytest.raises(circlet.OutputError, match="no folder"):
        circlet.Report("no/r.html", trainer, *data)
    with pytest.raises(circlet.SettingsError, match="2 class names for a model with 3"):
        started(class_names=["a", "b"])
    with pytest.raises(circlet.SettingsError, match="history"):
        report.write({"loss": 3})
    with pytest.raises(circlet.SettingsError, match="other outputs"):
        report.write(model=mlp(6, 5, "SOFTMAX"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "epoch", "epochs"),
    [
        ('{"epoch": 9}\n', 1, [1]),
        ('{"epoch": 1}\n{"epoch": 2, "lo', 2, [1, 2]),
        ('{"epoch": 1}', 2, [1, 2]),
    ],
)
def test_the_log_is_strict_json_at_once(tmp_path, old, epoch, epochs):
    path = tmp_path / "log"
    path.write_text(old)
    log = circlet.JsonLog(path)
    log.on_epoch(epoch, {"loss": math.nan, "lr": np.float32(0.5)})
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["epoch"] for line in lines] == epochs
    assert (lines[-1]["loss"], lines[-1]["lr"]) == (None, 0.5)


def test_the_clips_of_a_model_with_one_score_are_shown(tmp_path):
    net = Net()
    model = net.model(net.op("LOGISTIC", net.dense(net.input(1, WINDOW), 1)))
    data = tones(tmp_path / "clips", 6, pitches={"high": 2200, "low": 300})
    options = {"frontend": WAVEFORM, "class_names": ["high", "low"], "report": tmp_path / "a.html"}
    result = circlet.finetune(model, data, epochs=1, lr=0.0, keep_best=False, threads=1, **options)
    wrong = round(12 * (1 - result.after["accuracy"]))
    assert f"gets {wrong} of 12 clips wrong" in (tmp_path / "a.html").read_text()
