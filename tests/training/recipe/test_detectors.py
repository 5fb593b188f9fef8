"""Detectors from end to end: from pictures with boxes to a file that its stock runtime runs."""

import numpy as np
import onnx
import pytest

import circlet
from circlet.training.recipe.rates import Trials
from support import detectors
from support.boxes import coco_precisions, scenes, suppressed, write_yolo
from support.command import run, run_json
from support.net import cnn
from support.oracles import litert, run_litert

BRIEF = {"epochs": 12, "threads": 1}


def precisions_in_litert(path, x, y):
    scale, zero_point = litert(path).get_input_details()[0]["quantization"]
    x = np.rint(x / scale + zero_point).clip(-128, 127) if scale else x
    found = [
        [*zip(labels[: int(count)], boxes[:, [1, 0, 3, 2]], shares, strict=False)]
        for boxes, labels, shares, count in zip(*run_litert(path, [x]), strict=True)
    ]
    return coco_precisions(found, y, 2)[0]


def precision_in_litert(path, x, y):
    return precisions_in_litert(path, x, y).mean()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With data, and a detector that has learned from it."""
    folder = tmp_path_factory.mktemp("detector")
    detectors.ssd_with_tail(folder / "old.tflite", classes=5)
    write_yolo(folder / "data", *scenes(120), names=("<b>red", "green"))
    command = "train old.tflite data --classes 2 --pixels 0..1 -o new.tflite --report r.html"
    run(*command.split(), "--threads", 1, cwd=folder)
    return folder


def test_one_command_teaches_new_classes(folder):
    assert precision_in_litert(folder / "new.tflite", *scenes(60, seed=1)) > 0.85
    assert circlet.load(folder / "new.tflite").class_names == ("<b>red", "green")
    page = (folder / "r.html").read_text()
    assert "<h2>Boxes</h2>" in page and "average precision before" in page
    assert "&lt;b&gt;red" in page and "<b>red" not in page


def test_eval_and_quantize_need_no_flags(folder, tmp_path):
    x, y = scenes(60, seed=1)
    data, x = write_yolo(tmp_path / "d", x, y, ("<b>red", "green")), np.uint8(255 * x) / 255
    scores = run_json("eval", folder / "new.tflite", data)
    expected = precision_in_litert(folder / "new.tflite", np.float32(x), y)
    assert scores["mean_ap"] == pytest.approx(expected, abs=1e-3)
    result = run_json("quantize", folder / "new.tflite", data, "-o", tmp_path / "q.tflite")
    expected = precision_in_litert(tmp_path / "q.tflite", np.float32(x), y)
    assert result["after"]["mean_ap"] == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_an_int8_detector_learns_new_classes(folder, tmp_path):
    run("quantize", folder / "new.tflite", folder / "data", "-o", tmp_path / "q.tflite")
    (x, y), (x_test, y_test) = scenes(120, seed=2), scenes(60, seed=3)
    x, x_test = (np.roll(each, 1, -1) for each in (x, x_test))  # green and blue
    assert precision_in_litert(tmp_path / "q.tflite", x_test, y_test) < 0.5
    options = {"classes": 2, "loss": "detection", "output": tmp_path / "r.tflite", "threads": 1}
    circlet.finetune(tmp_path / "q.tflite", (x, y), **options)
    assert precision_in_litert(tmp_path / "r.tflite", x_test, y_test) > 0.8


@pytest.mark.slow
def test_a_yolo_learns_in_onnx(tmp_path):
    import onnxruntime

    path, data = detectors.yolov8(tmp_path / "m.onnx", 7), write_yolo(tmp_path / "d", *scenes(120))
    circlet.finetune(path, data, classes=2, pixels="0..1", output=path, threads=1)
    session, (x, y), found = onnxruntime.InferenceSession(path), scenes(60, seed=1), []
    for picture in x.transpose(0, 3, 1, 2):
        table = session.run(None, {"image": picture[None]})[0][0].T
        centres, halves = table[:, :2] / 32, table[:, 2:4] / 64
        found.append(suppressed(np.hstack([centres - halves, centres + halves]), table[:, 4:]))
    assert coco_precisions(found, y, 2)[0].mean() > 0.85
    quantized = run_json("quantize", path, data, "-o", tmp_path / "q.tflite")
    assert quantized["after"]["mean_ap"] > 0.85


def test_few_pictures_get_as_many_steps_as_they_need(folder, tmp_path):
    options = {"classes": 2, "loss": "detection", "output": tmp_path / "m.tflite", "threads": 1}
    result = circlet.finetune(folder / "old.tflite", scenes(30), **options)
    size, epochs = (result.recipe[name]["value"] for name in ("batch_size", "epochs"))
    assert epochs * 30 / size > 400
    assert precision_in_litert(tmp_path / "m.tflite", *scenes(60, seed=1)) > 0.7


def test_each_class_is_scored_since_the_mean_hides_a_weak_one(folder, tmp_path):
    (x, y), path, names = scenes(20, seed=1), tmp_path / "m.tflite", ("red", "green")
    write_yolo(tmp_path / "d/train", *scenes(40), names)
    write_yolo(tmp_path / "d/test", x, y, names)
    options = {"classes": 2, "pixels": "0..1", "output": path, "keep_best": False}
    result = circlet.finetune(folder / "old.tflite", tmp_path / "d", **options, **BRIEF)
    expected = precisions_in_litert(path, np.float32(np.uint8(255 * x) / 255), y)
    assert dict(result.average_precision) == pytest.approx(
        dict(zip(names, expected, strict=True)), abs=1e-3
    )
    assert f"by class, from the weakest, is {names[expected.argmin()]}:" in result.remarks[0]


def test_a_rate_is_not_held_back_since_a_detectors_loss_falls_slowly(folder, monkeypatch):
    losses = {0.0: 4.0, 0.003: 3.73, 0.01: 3.53, 0.03: 3.75, 0.1: 4.77}  # as a real SSD has them
    monkeypatch.setattr(Trials, "loss_at", lambda _, rate: losses[rate])
    options = {"classes": 2, "loss": "detection", "epochs": 1, "threads": 1}
    result = circlet.finetune(folder / "old.tflite", scenes(40), **options)
    assert 0.01 <= result.recipe["lr"]["value"] < 0.03


def test_boxes_of_other_pictures_are_refused(folder):
    x, y = scenes(100, seed=4)
    data, options = (x, np.roll(y, 7, 0)), {"loss": "detection", **BRIEF}
    assert not circlet.finetune(folder / "new.tflite", data, **options).improved
    result = circlet.finetune(folder / "old.tflite", data, classes=2, **options)
    assert "guess that ignores the inputs" in result.refusal


def test_a_missing_or_rare_class_is_not_forgotten(folder):
    x, y = scenes(100, seed=4, classes=1)
    x, options = 0.4 * x, {"loss": "detection", **BRIEF}
    assert "lacks the classes" in circlet.finetune(folder / "new.tflite", (x, y), **options).refusal
    y[0, 0, 0] = 1
    refusal = circlet.finetune(folder / "new.tflite", (x, y), **options).refusal
    assert "'green' have too few samples" in refusal


def test_a_kept_head_adapts_to_dimmer_pictures(folder, tmp_path):
    (x, y), (x_test, y_test), path = scenes(100, seed=4), scenes(60, seed=5), tmp_path / "m.tflite"
    circlet.finetune(folder / "new.tflite", (0.4 * x, y), loss="detection", output=path, **BRIEF)
    before, after = (
        precision_in_litert(each, 0.4 * x_test, y_test) for each in (folder / "new.tflite", path)
    )
    assert after > before + 0.1


@pytest.mark.slow
def test_a_budget_keeps_all_class_layers_in_training(folder):
    model = circlet.replace_head(circlet.load(folder / "new.tflite"), 2)
    whole = circlet.plan(model, loss="detection", batch_size=16, threads=1).smallest_bytes
    options = {"loss": "detection", "memory": whole * 3 // 4, **BRIEF}
    result = circlet.finetune(model, scenes(100), **options)
    assert result.recipe["trainable"]["from"] == "chosen" and result.after["mean_ap"] > 0.7


def test_a_stopped_run_goes_on_with_the_shifts_that_were_chosen(folder, tmp_path):
    class Stop(circlet.Callback):
        def on_epoch(self, epoch, metrics):
            if epoch == 2:
                raise KeyboardInterrupt

    def train(**options):
        options |= {"classes": 2, "loss": "detection", "epochs": 4, "keep_best": False}
        return circlet.finetune(folder / "old.tflite", scenes(20), threads=1, **options)

    whole = train()
    assert whole.recipe["shift"] == {"value": 3, "from": "chosen"}
    with pytest.raises(KeyboardInterrupt):
        train(checkpoint=tmp_path, callbacks=[Stop()])
    assert train(checkpoint=tmp_path).after == whole.after != train(shift=0).after


def test_pictures_with_more_objects_than_the_file_gives(folder, tmp_path):
    x, y = scenes(3, most=11)
    y[0] = [[0, left, 0, left + 0.05, 0.5] for left in np.arange(11) / 12]
    data = write_yolo(tmp_path, x, y, ("<b>red", "green"))
    assert "at most 10 objects, and 1 of" in run("eval", folder / "new.tflite", data).stderr


def test_arrays_of_boxes_ask_for_the_loss(tmp_path):
    with pytest.raises(circlet.DataError, match="add loss='detection'"):
        circlet.finetune(detectors.yolov5(tmp_path / "m.tflite"), scenes(10))


def test_other_models_are_told_what_was_looked_for(folder):
    with pytest.raises(circlet.UnsupportedError, match=r"cannot learn from boxes.*YOLO"):
        circlet.finetune(cnn(), scenes(10), loss="detection")


def test_a_background_that_is_last_is_refused(folder, tmp_path):
    proto = onnx.load(detectors.ssd(tmp_path / "m.onnx"))
    for tensor in (each for each in proto.graph.initializer if list(each.dims) == [6]):
        tensor.raw_data = np.float32([0, 0, 8] * 2).tobytes()
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(circlet.UnsupportedError, match="needs the background first"):
        circlet.finetune(tmp_path / "m.onnx", folder / "data", classes=2, pixels="0..1")


def test_numbered_classes_must_not_contradict_what_the_detector_sees(folder, tmp_path):
    x, y = scenes(30, seed=1)
    swapped = y.copy()
    swapped[..., 0] = np.where(y[..., 0] < 0, -1, 1 - y[..., 0])
    for name, boxes in (("same", y), ("swapped", swapped)):
        (write_yolo(tmp_path / name, x, boxes) / "classes.txt").unlink()
    said = run("eval", folder / "new.tflite", tmp_path / "same").stderr
    assert "1 is green" in " ".join(said.split())
    said = run("eval", folder / "new.tflite", tmp_path / "swapped", status=1).stderr
    assert "sees 0 as green" in " ".join(said.split())
