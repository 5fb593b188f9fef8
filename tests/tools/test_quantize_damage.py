"""What rounding costs: correcting for it, and refusing a model that it ruins."""

import numpy as np
import pytest

import circlet
from circlet.data import Split
from circlet.tools.quantize import measurement
from circlet.tools.quantize.damage import check_not_ruined
from circlet.tools.quantize.quantizer import Options
from support import onnx_models
from support.command import run
from support.masks import segmenter, squares
from support.net import Net
from support.oracles import run_litert
from support.texts import write_lines
from support.tokenizers import VOCABULARY, write_tokenizer
from support.written import stored


def dense(weights, bias):
    net = Net()
    operands = net.constant(np.float32(weights)), net.constant(np.float32(bias))
    return net.model(net.op("FULLY_CONNECTED", net.input(1, weights.shape[1]), *operands))


def test_the_offset_that_rounded_weights_cause_is_taken_out(tmp_path):
    """One large weight makes the steps so coarse that all the small ones round down."""
    weights = np.full((1, 256), 0.003)
    weights[0, 0] = 1
    x = np.float32(np.random.default_rng(0).normal(10, 1, (200, 256)))
    bias = -10 * weights.sum(1)
    circlet.save(circlet.quantize(dense(weights, bias), x, float_io=True), tmp_path / "q.tflite")
    errors = run_litert(tmp_path / "q.tflite", [x])[0] - (x @ weights.T + bias)
    assert np.abs(errors).max() < 0.3


@pytest.mark.parametrize(
    ("labels", "harm"), [(True, "accuracy goes from 100"), (False, "differs by")]
)
def test_a_model_that_one_column_drowns_is_not_written(tmp_path, labels, harm):
    x = np.float32(np.random.default_rng(0).normal(0, [1e4, 1], (200, 2)))
    np.savez(tmp_path / "d.npz", x=x, **({"y": (x[:, 1] > 0) * 1} if labels else {}))
    circlet.save(dense(np.array([[0, -1], [0, 1]]), [0, 0]), tmp_path / "m.tflite")
    command = "quantize", "m.tflite", "d.npz", "-o", "q.tflite"
    message = " ".join(run(*command, status=1, cwd=tmp_path).stderr.split())
    assert harm in message and "--no-compare" in message
    assert not (tmp_path / "q.tflite").exists()


def test_python_refuses_it_too(tmp_path):
    x = np.float32(np.random.default_rng(0).normal(0, [1e4, 1], (200, 2)))
    model = dense(np.array([[0, -1], [0, 1]]), [0, 0])
    with pytest.raises(circlet.ComparisonError, match=r"differs by.*compare=False"):
        circlet.quantize(model, x)
    circlet.save(circlet.quantize(model, x, float_io=True, compare=False), tmp_path / "q.tflite")
    assert not run_litert(tmp_path / "q.tflite", [x])[0].any()


def test_a_language_model_is_judged_by_its_perplexity(tmp_path):
    """Each token is followed by the next. Offsets of all logits drown that, at a small RMS."""
    offsets = 1000 * np.arange(VOCABULARY)[:, None]
    proto = onnx_models.build(
        f"""(int64[1, 8] input_ids) => (float[1, 8, {VOCABULARY}] logits) {{
        x = Gather(table, input_ids)
        logits = MatMul(x, head)
        }}""",
        table=np.float32(np.roll(np.eye(VOCABULARY), 1, axis=1) * 8 + offsets),
        head=np.eye(VOCABULARY, dtype=np.float32),
    )
    write_tokenizer(tmp_path)
    write_lines(tmp_path / "d.jsonl", {"text": "abcdefg"}, {"text": "hijklmn"})
    command = "quantize", onnx_models.write(tmp_path, proto), "d.jsonl", "-o", "q.tflite"
    message = " ".join(run(*command, status=1, cwd=tmp_path).stderr.split())
    assert "perplexity goes from" in message and "RMS" not in message
    assert not (tmp_path / "q.tflite").exists()


@pytest.mark.parametrize("name", ["accuracy", "mean_ap", "mean_iou", "auc", "caught"])
def test_only_a_far_fall_beyond_chance_is_ruin(name):
    def check(after, samples):
        model, marks = dense(np.ones((1, 1)), [0]), np.arange(samples) % 2 > 0
        check_not_ruined(model, {name: 0.9}, {name: after}, samples, marks, [])

    check(0.85, 100_000)
    check(0.5, 10)
    with pytest.raises(circlet.CircletError, match=f"{name} goes from 90.0% to 50.0%"):
        check(0.5, 200)


def test_whole_numbers_are_scored_as_one_data_set_and_not_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(measurement, "CONVERTED_BYTES", 1)
    pictures, masks = squares(6)
    masks[:3] = 0  # so that a mean of the pieces' IoU would be another number
    circlet.save(circlet.quantize(segmenter(), np.float32(pictures)), tmp_path / "q.tflite")
    model = circlet.load(tmp_path / "q.tflite")
    (scores,) = run_litert(tmp_path / "q.tflite", [stored(pictures, model.inputs[0])])
    pairs = [(scores.argmax(-1) == label, masks == label) for label in range(3)]
    expected = np.mean([(found & true).sum() / (found | true).sum() for found, true in pairs])
    found = measurement._int8_scores(model, Split(pictures, masks), Options(threads=1), None)
    assert found["mean_iou"] == pytest.approx(expected)
