"""Labelled text for an encoder."""

import json
from dataclasses import replace

import numpy as np
import pytest

import circlet
from support.command import run, run_json
from support.encoders import write_encoder
from support.onnx_models import build, run_onnxruntime, write
from support.texts import classifier, texts_of, write_lines
from support.tokenizers import END, PAD, START, TOKENS, VOCABULARY, write_tokenizer

NAMES = ["no", "yes"]
TEXTS = ['Well, "is" it?', "It is;\nor not", "Ok then", "So it is"]
CLEAN = 'text,label\n"Well, ""is"" it?",yes\n"It is;\nor not",no\nOk then,yes\nSo it is,yes\n'
ROWS = [row.rpartition(",")[::2] for row in CLEAN.replace(";\n", ";\r").split("\n")[1:-1]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("model"))


def table(header, line):
    return header + "".join(line.format(*row, n=n) for n, row in enumerate(ROWS))


def read(model, folder, content, name="data.csv", **options):
    if isinstance(content, str):
        content = content.replace(";\r", ";\r\n").encode()
    (folder / name).write_bytes(content)
    return circlet.load_data(folder / name, model, **{"class_names": NAMES} | options)


def texts(part):
    mask, _, ids = part.x
    found = texts_of(ids, mask.sum(1))
    return [text.removeprefix("<|im_start|>").removesuffix("<|im_end|>") for text in found]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        table("Text;Category\n", "{};{}\n"),
        table("sep=;\nlabel;text\n", "{1};{0}\n"),
        table("sentence\tintent\n", "{}\t{}\n"),
        table("Questions of May,,\n,,\ntext,label,\n", "{},{},\n\n"),
        table(",text,label,label_text\n", "{n},{0},{1},so {1}\n"),
        table("Frage,Art\n", "{},{}\n"),
        table("", "{},{}\n"),
        table("", "{1}\t{0}\n"),
        table("", "text,label\n{},{}\n"),
        "".join(
            json.dumps({"text": text, "label": label}) + "\n"
            for text, label in zip(TEXTS, [1, 0, 1.0, 1], strict=True)
        ),
    ],
    ids=range(13),
)
def test_each_form_of_a_table_gives_the_same(content, model, tmp_path):
    data = read(model, tmp_path, content)
    assert (texts(data.train), data.train.y.tolist()) == (TEXTS, [1, 0, 1, 1])
    assert data.provenance.lengths.tolist() == [len(text) + 2 for text in TEXTS]


def test_a_workbook_of_text_is_read(model, tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (("text", "label"), ("It is", "yes"), ("It is not", "no")):
        book.active.append(row)
    book.save(tmp_path / "data.xlsx")
    data = circlet.load_data(tmp_path / "data.xlsx", model, class_names=NAMES)
    assert (texts(data.train), data.train.y.tolist()) == (["It is", "It is not"], [1, 0])


def test_quotes_between_tabs_may_be_text(model, tmp_path):
    data = read(model, tmp_path, 'text\tlabel\n"No" he said\tno\n"Oh\tyes\n')
    assert texts(data.train) == ['"No" he said', '"Oh']


def test_two_texts_are_a_pair_with_segments(model, tmp_path):
    mask, segments, ids = read(model, tmp_path, "premise,hypothesis,label\nab,c,no\n").train.x
    a, b, c = map(TOKENS.index, "abc")
    assert ids.tolist() == [[START, a, b, END, c, END, PAD, PAD]]
    assert segments.tolist() == [[0, 0, 0, 0, 1, 1, 0, 0]]
    assert mask.tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]


def test_cutting_shortens_the_longer_text_and_keeps_the_frame(model, tmp_path):
    content = "premise,hypothesis,label\nabcdefgh,xy,no\nab,stuvwxyz,no\n"
    data = read(model, tmp_path, content, max_tokens=8, truncate=True)
    assert texts(data.train) == ["abc<|im_end|>xy", "ab<|im_end|>stu"]
    assert data.train.x[1].sum(1).tolist() == [3, 4]


def test_the_tokenizer_neither_cuts_nor_pads(tmp_path):
    cutting = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<|pad|>"}
    model = classifier(tmp_path, truncation=cutting, padding=padding)
    assert texts(read(model, tmp_path, CLEAN).train) == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"a\nb",no\nc,\n', "line 4: the label is missing"),
        ("text,label\na,no\n,yes\n", "line 3: the text 'text' is empty"),
        ("text,label\na,no\nb, c,yes\n", "line 3 has 3 cells"),
        ('text,label\na,no\n"b,yes\nc,no\n', "row 3: unexpected end"),
        ("text,label\na,no\nb,maybe\n", "line 3 has the label 'maybe'"),
        ("text,label,Text\na,no,b\n", "2 columns called 'text'"),
        ("text\nIt is\n", "needs a label for each text"),
        ("a,b,c,label\nx y,y z,z x,no\n", "needs one text or a pair"),
        ("text,label\n", "has no samples"),
        ('{"text": 5, "label": "no"}', "line 1: the text 'text' is a number"),
        ('{"text": "a", "label": ["no"]}', "line 1: the label is a list"),
    ],
)
def test_a_bad_table_is_refused(content, message, model, tmp_path):
    with pytest.raises(circlet.CircletError, match=message):
        read(model, tmp_path, content)


def test_flags_name_the_columns(model, tmp_path):
    content = table("body,mood,extra,tone\n", "{0},odd,more words {n},{1}\n")
    data = read(model, tmp_path, content, label="tone", skip="extra")
    assert (texts(data.train), data.train.y.tolist()) == (TEXTS, [1, 0, 1, 1])


def test_all_parts_number_their_labels_alike(model, tmp_path):
    (tmp_path / "bank_train.csv").write_text(CLEAN)
    write_lines(tmp_path / "valid.jsonl", {"label": "Yes", "text": "a"})
    (tmp_path / "bank_test.csv").write_text("text\nIt is\n")
    data = circlet.load_data(tmp_path, circlet.replace_head(model, 2))
    assert (data.class_names, data.validation.y.tolist()) == (("no", "yes"), [1])
    assert (texts(data.test), data.test.y) == (["It is"], None)


def test_folders_name_the_classes_of_plain_files(model, tmp_path):
    for name, text in (("train/yes/1", "It is"), ("train/no/1", "No,\nnot"), ("test/no/2", "Oh")):
        write_lines(tmp_path / f"{name}.txt", text)
    data = circlet.load_data(tmp_path, model, class_names=NAMES)
    assert (texts(data.train), data.train.y.tolist()) == (["No,\nnot", "It is"], [0, 1])
    assert (texts(data.test), data.test.y.tolist()) == (["Oh"], [0])


def test_a_single_score_learns_quantities(tmp_path):
    model = classifier(tmp_path, classes=1)
    data = read(model, tmp_path, "text;score\nIt is;0,5\nNo;2\n", class_names=None)
    assert data.train.y.tolist() == [0.5, 2]


def test_a_table_of_positions_bounds_the_length(tmp_path):
    proto = build(
        """(int64[batch, length] input_ids) => (float[batch, 2] logits) {
        words = Gather(table, input_ids)
        size = Shape <start = 1> (input_ids)
        counted = Slice(counting, zero, size)
        places = Gather(position_table, counted)
        x = Add(words, places)
        logits = ReduceMean <axes = [1], keepdims = 0> (x)
        }""",
        table=(VOCABULARY, 2),
        position_table=(12, 2),
        counting=np.arange(12),
        zero=np.array([0]),
    )
    write_tokenizer(tmp_path)
    model = circlet.load(write(tmp_path, proto))
    assert read(model, tmp_path, "text,label\n0123456789,no\n", max_tokens=12).train.x.shape == (
        1,
        12,
    )
    with pytest.raises(circlet.CircletError, match=r"line 2: .* 13 tokens, but the model takes 12"):
        read(model, tmp_path, "text,label\n0123456789abc,no\n")


def test_a_table_of_ids_is_still_one_of_numbers(tmp_path):
    rows = "".join(f"1,1,0,0,{n},5,{NAMES[n % 2]}\n" for n in range(6))
    data = read(classifier(tmp_path, length=2), tmp_path, rows)
    assert data.source == "table"


@pytest.mark.slow
def test_a_trained_model_reads_text_without_flags(tmp_path):
    classifier(tmp_path / "model")
    tokenizer = write_tokenizer(tmp_path / "elsewhere", framed=True)
    (tmp_path / "model/tokenizer.json").unlink()
    rng = np.random.default_rng(0)
    samples = [
        ("".join(rng.choice(list(letters), rng.integers(4, 14))), name)
        for letters, name in [("abc", "early"), ("xyz", "late")] * 30
    ]
    data, tuned = tmp_path / "data.csv", tmp_path / "tuned/model.onnx"
    data.write_text("body,kind,mood\n" + "".join(f"{a},{b},odd\n" for a, b in samples))
    tuned.parent.mkdir()
    flags = "--label kind --skip mood --classes 2 --max-tokens 12 --truncate --lr 0.05 --epochs 5"
    original = tmp_path / "model/model.onnx"
    run("train", original, data, "-o", tuned, "--tokenizer", tokenizer, *flags.split())
    assert run_json("eval", tuned, data)["accuracy"] == 1

    write_lines(tmp_path / "new.txt", "zz, y", "abca")
    run("run", tuned, tmp_path / "new.txt", "-o", tmp_path / "out.npz")
    ids = np.array([[START, *map(TOKENS.index, "abca"), END]])
    (expected,) = run_onnxruntime(tuned, np.ones_like(ids), np.zeros_like(ids), ids)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output_0"][1:], expected, atol=1e-4)

    swapped = tokenizer.read_text().replace('"a"', '"\\u00e9"')
    tokenizer.write_text(swapped)
    refusal = run("eval", tuned, data, "--tokenizer", tokenizer, status=1)
    assert "trained with another vocabulary" in refusal.stderr


def test_an_encoder_without_a_mask_always_gets_one_length(tmp_path):
    write_tokenizer(tmp_path, framed=True)
    encoder = circlet.load(write_encoder(tmp_path, has_mask=False, vocabulary=VOCABULARY))
    model = circlet.add_head(encoder, 2)
    with pytest.raises(circlet.DataError, match=r"no mask.*max_tokens=.* 16 tokens"):
        read(model, tmp_path, CLEAN)
    data = read(model, tmp_path, CLEAN, max_tokens=30)
    tuned = replace(model, card=data.completing(model.card))
    short = read(tuned, tmp_path, "text,label\nOk then,yes\n")
    assert short.train.x.shape == (1, 30)
    assert np.array_equal(short.train.x[0], data.train.x[2])
    with pytest.raises(circlet.DataError, match="above the limit of 30"):
        read(tuned, tmp_path, f"text,label\n{'long ' * 9},yes\n")


def test_a_linked_folder_of_texts_is_read(model, tmp_path):
    for name in ("data/train/no/a.txt", "data/train/yes/a.txt", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("So it is")
    (tmp_path / "data/test").mkdir()
    (tmp_path / "data/test/yes").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/train/no/loop").symlink_to(tmp_path / "data")
    data = circlet.load_data(tmp_path / "data", model, class_names=NAMES)
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([0, 1], [1])
