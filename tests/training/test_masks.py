"""Segmenters: their metric, their augmentation, and a whole run with its guard and report."""

import base64
import io
import re

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import circlet
from support.command import run, run_json
from support.masks import saved, segmenter, squares


def in_litert(path, pictures, channels_first=False):
    """The class of each pixel."""
    interpreter, found = Interpreter(str(path)), []
    interpreter.allocate_tensors()
    for picture in np.float32(pictures / 255):
        x = picture.transpose(2, 0, 1) if channels_first else picture
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x[None])
        interpreter.invoke()
        (y,) = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        if y.ndim == 3:
            y = y[..., 0] > 0.5 if y.shape[-1] == 1 else y.argmax(0 if channels_first else -1)
        found.append(y)
    return np.array(found)


def iou(answers, masks, classes):
    kept = masks != 255
    pairs = (((answers == label) & kept, masks == label) for label in range(classes))
    return np.array([(given & true).sum() / (given | true).sum() for given, true in pairs])


KINDS = {
    "logits": {},
    "softmax": {"last": "SOFTMAX"},
    "arg-max": {"last": "ARG_MAX"},
    "channels first": {"channels_first": True},
    "one sigmoid": {"classes": 1, "last": "LOGISTIC"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_iou_is_that_of_the_pixels_which_litert_gives(kind, tmp_path):
    model, classes = segmenter(**KINDS[kind]), 2 if kind == "one sigmoid" else 3
    pictures, masks = squares(5, classes)
    masks[1:, :, :3] = 255
    circlet.save(model, tmp_path / "m.tflite")
    expected = iou(in_litert(tmp_path / "m.tflite", pictures, "first" in kind), masks, classes)
    data = circlet.load_data(saved(tmp_path, pictures, masks), model)
    scores = circlet.evaluate(model, *data.train, metrics="iou")
    assert scores["iou"] == pytest.approx(expected, abs=1e-12)
    assert scores["mean_iou"] == pytest.approx(expected.mean(), abs=1e-12)


def test_a_class_that_no_mask_has_is_not_in_the_mean():
    pictures, masks = squares(4, 2)
    scores = circlet.evaluate(segmenter(), np.float32(pictures / 255), masks, metrics="iou")
    assert scores["mean_iou"] == pytest.approx(scores["iou"][:2].mean())


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_flips_and_shifts_move_the_masks(stride, channels_first):
    pictures, masks = squares(20)
    x = np.float32(pictures.transpose(0, 3, 1, 2) if channels_first else pictures)
    augment = circlet.Augment("both", 3, moves_masks=stride > 1)
    x, y = augment(x, masks[:, ::stride, ::stride], np.random.default_rng(0))
    colours = np.moveaxis(x, 1, -1) if channels_first else x
    shown = np.where(colours.max(-1) > 150, colours.argmax(-1), 0)
    cells = shown.reshape(20, 16 // stride, stride, 16 // stride, stride)
    assert (cells == y[:, :, None, :, None]).any((2, 4)).all()
    assert np.mean(shown != masks) > 0.1


def test_one_command_teaches_new_classes_and_the_others_need_no_flags(tmp_path):
    pictures, masks = squares(40)
    masks[:, 0] = 255
    data, old, new = tmp_path / "data", tmp_path / "old.tflite", tmp_path / "new.tflite"
    saved(data / "train", pictures[:32], masks[:32])
    saved(data / "test", pictures[32:], masks[32:])
    circlet.save(segmenter(5, last="ARG_MAX"), old)
    flags = "--classes", 3, "--class-names", "sky,<b>,sea", "--report", tmp_path / "run.html"
    result = run_json("train", old, data, "-o", new, "--threads", 1, *flags)
    answers = in_litert(new, pictures[32:])
    expected = iou(answers, masks[32:], 3)
    assert expected.min() > 0.9
    assert result["after"]["mean_iou"] == pytest.approx(expected.mean())
    assert run_json("eval", new, data)["iou"] == pytest.approx(expected)
    run("run", new, data, "-o", tmp_path / "out.npz")
    assert np.array_equal(np.load(tmp_path / "out.npz")["output_0"], answers)
    assert "mean_iou" in run("quantize", new, data, "-o", tmp_path / "int8.tflite").stdout

    page = (tmp_path / "run.html").read_text()
    assert "&lt;b&gt;" in page and "<b><" not in page
    row = 31 + int(re.search(r"Picture (\d+)", page)[1])
    overlays = re.findall(r'data:image/png;base64,([^"]+)', page)
    truth, _, after = (Image.open(io.BytesIO(base64.b64decode(each))) for each in overlays[:3])
    assert np.array_equal(np.asarray(truth)[..., 3] > 0, masks[row] > 0)
    assert np.array_equal(np.asarray(after)[..., 3] > 0, answers[row - 32] > 0)


def test_a_coarse_sigmoid_learns_from_white_masks_that_flip(tmp_path):
    pictures, masks = squares(32, 2)
    model, data = segmenter(1, 2, "LOGISTIC"), saved(tmp_path / "data", pictures, masks * 255)
    circlet.finetune(model, data, output=tmp_path / "m.tflite", flip="both", threads=1)
    pictures, masks = squares(8, 2, seed=1)
    assert iou(in_litert(tmp_path / "m.tflite", pictures), masks[:, 1::2, 1::2], 2).min() > 0.9


def test_a_sigmoid_for_each_class_learns_masks_too(tmp_path):
    pictures, masks = squares(30)
    masks[:, 0] = 255
    model, page = segmenter(1, last="LOGISTIC"), tmp_path / "run.html"
    result = circlet.finetune(
        model, saved(tmp_path / "data", pictures, masks), classes=3, threads=1, report=page
    )
    assert result.improved and min(share for _, share in result.iou) > 0.9
    assert "not scored" in page.read_text() and "IoU by class" in page.read_text()


@pytest.mark.parametrize(("classes", "last"), [(None, None), (2, None), (2, "LOGISTIC")])
def test_masks_that_belong_to_other_pictures_are_no_success(classes, last, tmp_path):
    """Background everywhere would have an accuracy of 91%."""
    data = saved(tmp_path, squares(30, 2)[0], squares(30, 2, seed=1)[1])
    result = circlet.finetune(segmenter(2, last=last), data, classes=classes, epochs=8, threads=1)
    assert not result.improved


def test_rare_pixels_weigh_more_for_a_new_head_and_in_its_resumed_run(tmp_path):
    pictures, masks = squares(12, 2)
    data, options = saved(tmp_path / "data", pictures, masks), {"classes": 2, "threads": 1}
    for epochs in (2, 3):
        result = circlet.finetune(
            segmenter(), data, epochs=epochs, checkpoint=tmp_path / "run", **options
        )
        background, square = result.recipe["class_weights"]["value"]
        assert square / background == pytest.approx((232 / 24) ** 0.5, rel=0.03)
        assert result.recipe["batch_size"]["value"] == 4
