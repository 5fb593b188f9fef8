"""An encoder learns classes from a table of text."""

import csv
import html

import numpy as np
import onnx
import pytest

import circlet
from circlet.tools.inputs import Reading
from circlet.tools.scoring import score
from circlet.training import lengths, streaming
from circlet.training.recipe import effort
from support.encoders import write_encoder
from support.onnx_models import run_onnxruntime
from support.tokenizers import END, PAD, START, TOKENS, VOCABULARY, write_tokenizer

LETTERS = {"<b>early</b>": "abc", "late": "xyz"}
HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(lengths, "FLOPS_PER_NODE", 0)
    monkeypatch.setattr(lengths, "MOST_BUCKETS", 2)
    monkeypatch.setattr(effort, "BRIEF_FLOPS", 1)


@pytest.fixture
def encoder(tmp_path):
    write_tokenizer(tmp_path, framed=True, template=None)
    return write_encoder(tmp_path, vocabulary=VOCABULARY)


def rows_of(count, seed, is_learnable=True):
    rng, names, rows = np.random.default_rng(seed), list(LETTERS), []
    for index in range(count):
        name, length = names[index % 2], rng.integers(6, 10) * (1 if index % 7 else 4)
        label = name if is_learnable else rng.choice(names)
        rows.append(("".join(rng.choice(list(LETTERS[name]), length)), label))
    return rows


def write_table(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def shares_in_onnxruntime(path, texts):
    each = [[START, *map(TOKENS.index, text), END] for text in texts]
    length = max(map(len, each))
    ids = np.array([own + [PAD] * (length - len(own)) for own in each])
    return run_onnxruntime(path, ids, (ids != PAD).astype(np.int64))[0]


def test_a_table_gives_a_classifier_of_any_batch_and_length(encoder, tmp_path, monkeypatch):
    folder, saved, page = tmp_path / "data", tmp_path / "out" / "m.onnx", tmp_path / "page.html"
    tested = [*rows_of(20, 1), (HOSTILE + "xyz" * 20, "<b>early</b>")]
    write_table(folder / "train.csv", rows_of(80, 0))
    write_table(folder / "test.csv", tested)
    result = circlet.finetune(encoder, folder, add_head=2, output=saved, report=page, threads=1)
    assert result.recipe["epochs"]["value"] == effort.ENCODER_EPOCHS
    assert result.recipe["lr"]["from"] == "chosen"
    assert not result.recipe["trials"]["value"]

    texts, labels = zip(*tested, strict=True)
    padded = shares_in_onnxruntime(saved, texts)
    alone = np.concatenate([shares_in_onnxruntime(saved, [text]) for text in texts])
    np.testing.assert_allclose(padded, alone, atol=1e-5)
    is_right = np.array(result.model.class_names)[alone.argmax(1)] == labels
    assert is_right.tolist() == [True] * 20 + [False]
    declared = onnx.load(saved).graph.input[0].type.tensor_type.shape.dim
    assert [each.dim_param for each in declared] == ["batch", "length"]

    shown = page.read_text()
    assert "gets 1 of 21 texts wrong" in shown
    assert html.escape(HOSTILE) in shown
    assert HOSTILE not in shown
    assert "<b>early" not in shown

    made, bucketed = [], streaming.Bucketed.__init__
    monkeypatch.setattr(streaming.Bucketed, "__init__", lambda *a: made.append(a) or bucketed(*a))
    scores = score(circlet.load(saved), folder, Reading(), threads=1).scores
    assert scores["accuracy"] == pytest.approx(is_right.mean())
    assert made


def test_labels_that_do_not_follow_the_text_are_refused(encoder, tmp_path):
    table = write_table(tmp_path / "data" / "rows.csv", rows_of(200, 0, is_learnable=False))
    saved = tmp_path / "tuned.onnx"
    result = circlet.finetune(encoder, table, add_head=2, output=saved, threads=1)
    assert result.recipe["held_out"]["value"] == 40  # no text is taken for a copy of another
    assert result.refusal
    assert not saved.exists()


@pytest.mark.parametrize("head", [{}, {"classes": 2}, {"add_head": 5}])
def test_a_missing_or_wrong_head_is_refused_with_the_right_one(encoder, tmp_path, head):
    table = write_table(tmp_path / "data" / "rows.csv", rows_of(10, 0))
    with pytest.raises(circlet.DataError, match="add_head=2"):
        circlet.finetune(encoder, table, **head)


def test_a_costly_encoder_gets_fewer_epochs():
    def epochs(flops_of_an_epoch):
        return effort.Effort(16, 200, 0, flops_of_an_epoch / 100).for_encoder(100, True).epochs

    assert [epochs(flops) for flops in (0, 1e12, 1e13, 1e15)] == [16, 4, 2, 1]
