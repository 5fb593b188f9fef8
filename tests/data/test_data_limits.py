"""Small files that ask for much, or for other files, are refused before that is done."""

import itertools
import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from fuzzing.container_damage import zipped
from fuzzing.data import seeds
from fuzzing.data.folders import files_in
from PIL import Image

import circlet
from circlet.data import chat_template, spool
from circlet.data.readers import recordings
from circlet.support import limits
from support import boxes, detectors, logs, sounds, texts
from support.net import cnn, labelled, mlp
from support.tokenizers import CHAT_TEMPLATE

X = labelled(mlp(), 4)[0]
SHEET = "xl/worksheets/sheet1.xml"


def refusal(path, model=None, **keywords):
    with pytest.raises(circlet.DataError) as caught:
        circlet.load_data(path, model, **keywords)
    return str(caught.value)


@pytest.mark.parametrize(
    ("part", "end", "added", "cause"),
    [
        (SHEET, b"</sheetData>", b'<row r="99999999999"/>', "1,048,576 rows"),
        (SHEET, b"</sheetData>", b'<row><c r="XFD1"/></row>' * 300, "column 16,384"),
        (SHEET, b"</row>", b"<c/>" * 10**6, "100 times its size"),
        ("xl/styles.xml", b"</cellXfs>", b"<xf/>" * 10**6, "100 times its size"),
    ],
    ids=["rows", "columns", "cells", "styles"],
)
def test_workbooks(part, end, added, cause, tmp_path):
    parts = files_in(seeds.workbook(tmp_path))
    parts[part] = parts[part].replace(end, added + end, 1)
    (tmp_path / "a.xlsx").write_bytes(zipped(parts))
    assert cause in refusal(tmp_path / "a.xlsx")


def test_a_tables_lines_and_labels(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("1," * 2**23 + "1")
    assert "a line of more than 16,777,216" in refusal(path, encoding="ascii")
    path.write_text(f"a,label\n1.5,up\n2.5,{'w' * 201}\n")
    assert "row 3, column 2 ('label'): the label has more than 200" in refusal(path)


def unwritten(file):
    file.create_dataset("x", (10**11, 6), "f4", chunks=(1, 6))


def unwritten_texts(file):
    file["x"] = X
    file.create_dataset("y", (10**9,), h5py.string_dtype(), chunks=(1,))


def links_to_links(file):
    groups = [file.create_group(f"g{number:02}") for number in range(40)]
    for outer, inner in itertools.pairwise(groups):
        outer["left"] = outer["right"] = inner


def empty_record(file):
    file.create_group("value/0")


def linked_outside(file):
    file["x"] = h5py.ExternalLink("../other.h5", "x")


def virtual_outside(file):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("../other.h5", "x", X.shape)
    file.create_virtual_dataset("x", layout)


def stored_outside(file):
    other = Path(file.filename).parent.with_name("other.h5")
    file.create_dataset("x", X.shape, "u1", external=[(other, 0, X.size)])


@pytest.mark.parametrize(
    ("fill", "cause"),
    [
        (unwritten, "hardly any values"),
        (unwritten_texts, "hardly any values"),
        (links_to_links, "16 levels"),
        (empty_record, "holds no inputs"),
        (linked_outside, "lies outside"),
        (virtual_outside, "lies outside"),
        (stored_outside, "lies outside"),
    ],
)
def test_hdf5(fill, cause, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = X
    (tmp_path / "data").mkdir()
    with h5py.File(tmp_path / "data/a.h5", "w") as file:
        fill(file)
    assert cause in refusal(tmp_path / "data/a.h5", mlp())


def test_a_recordings_rate_and_length(tmp_path, monkeypatch):
    path = sounds.record(tmp_path / "a.wav", sounds.tone(300, 1), rate=2**31 - 1)
    assert "the limit is 768,000" in refusal(path, sounds.ear(), frontend=sounds.WAVEFORM)
    path = sounds.record(tmp_path / "a.wav", sounds.tone(300, 1))
    assert "the limit is 4,096" in refusal(path, sounds.ear(), frontend="waveform:rate=1")
    monkeypatch.setattr(recordings, "MOST_HOURS", 0.5 / 3600)
    path = sounds.record(tmp_path / "a.flac", sounds.tone(300, 1))
    assert "longer than the limit" in refusal(path, sounds.ear(), frontend=sounds.WAVEFORM)


def test_windows_need_room(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    sound = sounds.record(tmp_path / "a.wav", sounds.tone(300, 1))
    message = refusal(sound, sounds.ear(), frontend=sounds.WAVEFORM, hop=1)
    assert "4,001 windows of a.wav would take 61.1 MiB" in message
    log = logs.write_log(tmp_path / "a.csv", logs.counting(999))
    assert "500 windows of the log would take 2.9 MiB" in refusal(log, window=500, hop=1)
    monkeypatch.setattr(spool, "MOST_WINDOWS", 997)
    assert "998 windows, above the limit" in refusal(log, window=2, hop=1)


def test_pictures_need_memory_and_folders_an_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "machine_bytes", lambda: 64 << 20)
    Image.new("1", (3000, 2000)).save(tmp_path / "a.png")
    assert "3,000x2,000 pixels, needs 91.6 MiB" in refusal(tmp_path / "a.png", cnn())
    tmp_path.joinpath(*"a" * 70).mkdir(parents=True)
    assert "64 levels" in refusal(tmp_path / "a", cnn())


@pytest.fixture
def detector(tmp_path):
    boxes.write_yolo(tmp_path / "far/other", *boxes.scenes(2))
    (tmp_path / "far/data").mkdir()
    return circlet.load(detectors.ssd(tmp_path / "m.tflite"))


@pytest.mark.parametrize("part", ["../other/images", "{}/far/other/images", "list.txt"])
def test_only_a_yaml_file_that_is_named_leads_out_of_its_folder(part, detector, tmp_path):
    folder = tmp_path / "far/data"
    (folder / "list.txt").write_text("../other/images/0000.png\n../other/images/0001.png")
    (folder / "a.yaml").write_text(f"train: {part.format(tmp_path)}\nnames: [red, green]")
    keywords = {"pixels": "0..1", "class_names": ["red", "green"]}
    assert "lies outside" in refusal(folder, detector, **keywords)
    assert len(circlet.load_data(folder / "a.yaml", detector, **keywords).train.x) == 2


def test_coco_names_no_picture_outside_the_folder(detector, tmp_path):
    content = {
        "images": [{"id": 1, "file_name": "../other/images/0000.png"}],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}],
    }
    (tmp_path / "far/data/a.json").write_text(json.dumps(content))
    keywords = {"pixels": "0..1", "class_names": ["red", "green"]}
    assert "0000.png, which" in refusal(tmp_path / "far/data", detector, **keywords)
    assert len(circlet.load_data(tmp_path / "far/data/a.json", detector, **keywords).train.x) == 1


@pytest.mark.parametrize(
    ("part", "cause"), [("pipe", "a pipe"), ("a/" * 50_000, "is not in")], ids=["pipe", "long"]
)
def test_a_part_that_would_never_be_read(part, cause, detector, tmp_path):
    os.mkfifo(tmp_path / "far/data/pipe")
    (tmp_path / "far/data/a.yaml").write_text(f"train: {part}\nnames: [red, green]")
    assert cause in refusal(tmp_path / "far/data", detector)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "0.3 s"),
        ("{{ 9 ** (9 ** 9) }}", "0.3 s"),
        ("{{ messages[0].role.ljust(10 ** 10) }}", "512 MiB"),
        ("{{ '%9999999999s' % messages[0].role }}", "512 MiB"),
        ("{% for a in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "4,194,304 characters"),
    ],
)
def test_chat_templates(start, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(chat_template, "MOST_SECONDS", 0.3 if cause == "0.3 s" else 60)
    model = texts.language_model(tmp_path, template=start + CHAT_TEMPLATE)
    assert cause in refusal(texts.write_lines(tmp_path / "a.jsonl", texts.chat("a", "b")), model)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"a": ', '"a": 20000000', "above the limit of 9,999,999"),
        # Before version 1, the library panics.
        ('"BPE", ', '"BPE", "continuing_subword_prefix": "#####", ', "no tokenizer.json that can"),
    ],
)
def test_tokenizers(old, new, cause, tmp_path):
    model, path = texts.language_model(tmp_path), tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace(old, new))
    assert cause in refusal(texts.write_lines(tmp_path / "a.jsonl", {"text": "a"}), model)


def test_a_mark_for_a_missing_value_is_not_rehearsed():
    x = X.copy()
    x[:2, 3] = 9.9e37
    with pytest.raises(circlet.DataError, match=r"the inputs reach 9\.9e\+37"):
        circlet.finetune(mlp(), (x, np.array([1, 2, 1, 2])), epochs=1, lr=0.01, threads=1)
