"""Awkward text, from each place that users' text comes from to each place where it goes."""

import csv
import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import circlet
from circlet.analysis.layers import model_of
from circlet.ir import Card, InputCard
from support import boxes, detectors, logs, masks, onnx_models, sounds, tasks, texts
from support.command import run
from support.decoders import write_decoder
from support.net import cnn, mlp
from support.tokenizers import VOCABULARY, write_tokenizer

LINE = "<zq>&lt;*/\"'\\??/{{7*7}}@name$(touch zq)```[bold]%s\x1b[2J\u202eé"
TEXT = f"{LINE}\n#error zq\r\0"
UNDECODABLE = f"{TEXT}\udc80"
"""As Python gives the name of a file that is not UTF-8."""
FILE = UNDECODABLE.replace("/", "").replace("\0", "")
LONG = TEXT + "w" * 5000
PIXELS = ("--pixels", "0..1")


def saved(model, name="m.tflite"):
    circlet.save(model, name)
    return name


def with_awkward_files(folder, classes=False):
    for path in [*folder.glob("*/*"), *(folder.glob("*") if classes else ())]:
        path.rename(path.with_name(FILE + path.name))
    return folder


def blobs(names=None):
    x, y = tasks.blobs(40)
    np.savez(f"{FILE}.npz", x=x, y=np.array(names)[y] if names else y)
    return f"{FILE}.npz"


def tensors_and_card():
    graph = tasks.deployed().graph
    renamed = {each: replace(each, name=f"{LONG}{n}") for n, each in enumerate(graph.tensors)}
    facts = InputCard(
        columns=tuple(f"{UNDECODABLE}{n}" for n in range(12)), label_columns=(UNDECODABLE,)
    )
    card = Card(tuple(f"{UNDECODABLE}{n}{LONG}" for n in range(4))).with_input(0, facts)
    model = replace(model_of(graph.with_tensors(renamed)), card=card)
    return saved(model, f"{FILE}.tflite"), blobs()


def onnx_names_and_labels():
    text = "(float[n, 12] x) => (float[n, 4] y) { h = Gemm(x, w, b) \n y = Softmax(h) }"
    proto = onnx_models.build(text, w=(12, 4), b=(4,))
    graph = proto.graph
    for node in graph.node:
        node.input[:] = [TEXT + name for name in node.input]
        node.output[:] = [TEXT + name for name in node.output]
    for each in [*graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info]:
        each.name = TEXT + each.name
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = proto.producer_name = TEXT
    labels = [UNDECODABLE + letter for letter in "abcd"]
    return onnx_models.write(Path(), proto), blobs(labels), "--classes", 4


def table():
    with Path("d.csv").open("w", newline="") as file:
        csv.writer(file).writerow([*(LINE + letter for letter in "abcdefghijkl"), "label"])
        rows = zip(*tasks.blobs(40), strict=True)
        csv.writer(file).writerows([*x, LINE + "abcd"[y]] for x, y in rows)
    return saved(tasks.deployed()), "d.csv", "--classes", 4, "--encoding", "utf-8"


def log():
    values, labels = logs.activities(60)

    def quoted(end):
        return '"' + LINE.replace('"', '""') + end + '"'

    header = ",".join(["time", *map(quoted, "abc"), "label"])
    logs.write_log(Path(f"d/{FILE}.csv"), values, list(map(quoted, labels)), header=header)
    return saved(logs.window_model(8, 3)), "d", "--classes", 3, "--encoding", "utf-8"


def anomalies():
    x, y = tasks.blobs(200)
    np.savez("d.npz", x=x, y=np.array([LINE, f"{UNDECODABLE}b"])[y // 3])
    return saved(mlp(12, 12), f"{FILE}.tflite"), "d.npz", "--normal", LINE


def recordings():
    folder = with_awkward_files(sounds.tones(Path("d"), 5), classes=True)
    return saved(sounds.listener()), folder, "--frontend", sounds.MEL, "--classes", 3


def pictures():
    for number, picture in enumerate(masks.squares(16)[0]):
        Path(f"d/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(f"d/{'ab'[number % 2]}/{number}.png")
    return saved(cnn(2)), with_awkward_files(Path("d"), classes=True), *PIXELS, "--classes", 2


def detections():
    folder = with_awkward_files(boxes.write_yolo(Path("d"), *boxes.scenes(12)))
    names = [UNDECODABLE + letter for letter in "ab"]
    (folder / "data.yaml").write_text(json.dumps({"train": "images", "names": names}))
    return detectors.yolov8(Path("m.onnx")), folder, *PIXELS, "--classes", 2


def segments():
    model = masks.segmenter(names=tuple(UNDECODABLE + letter for letter in "abc"))
    return saved(model), with_awkward_files(masks.saved(Path("d"), *masks.squares(12)))


def chats():
    write_tokenizer("m")
    samples = (texts.chat(f"{TEXT}{number}", TEXT) for number in range(10))
    model = write_decoder(Path("m/model.onnx"), vocabulary=VOCABULARY)
    return model, texts.write_lines(Path("d.jsonl"), *samples)


def labelled_texts():
    samples = ({TEXT: f"{TEXT}{n}", "label": TEXT + "ab"[n % 2]} for n in range(20))
    data = texts.write_lines(Path("d.jsonl"), *samples)
    return texts.classifier(Path("m")).label, data, "--classes", 2


EXPORTED = (tensors_and_card, onnx_names_and_labels, table)
REPORTED = (log, anomalies, recordings, pictures, detections, segments, chats, labelled_texts)


def shown(*arguments, status=0):
    result = run(*arguments, status=status)
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()
    assert "\n#error" not in result.stdout + result.stderr
    return result.stdout


def check_page(path):
    text = path.read_text("utf-8")
    assert text.replace("\n", "").isprintable()
    page = ElementTree.fromstring(re.sub("<meta [^>]*>", "", text))
    assert not list(page.iter("zq"))
    return "".join(page.itertext())


def check_export(folder):
    """Only the README has the names as they are, as one word of a shell command."""
    for path in (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".bin"):
        for line in path.read_text().split("\n"):
            if path.name == "README.md" and line.startswith("    circlet restore"):
                assert line.isprintable()
                assert not {"zq)", "#error"} & set(shlex.split(line))
            else:
                assert not re.search(r"<zq>|\$\(touch|\?\?/|^#error zq|[\0\r\x1b\u202e]", line)
    sources = [*folder.glob("*.c"), *folder.glob("src/*.c")]
    subprocess.run(["cc", "-std=c99", "-fsyntax-only", "-Wall", "-Werror", *sources], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", [*EXPORTED, *REPORTED])
def test_it_stays_text(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data, *flags = source()
    Path("out").mkdir()
    tuned = Path("out", Path(model).name)
    quick = ("--epochs", 1, "--lr", 0.01, "--no-keep-best", "--threads", 1)
    shown("train", model, data, "-o", tuned, "--report", "r.html", "--log", "l", *quick, *flags)
    assert "<zq>" in check_page(Path("r.html"))
    assert json.loads(Path("l").read_text())["epoch"] == 1
    names = circlet.load(tuned).class_names or ()
    assert all(name.startswith(("<zq>", "normal", "anomal")) for name in names)
    shown("eval", tuned, data, *(flags[-2:] if "--encoding" in flags else ()))
    if source in EXPORTED:
        assert "[bold]" in shown("inspect", tuned)
        assert json.loads(shown("inspect", tuned, "--json"))["class_names"] == list(names)
        shown("plan", tuned, "--dump", "place")
        shown("convert", tuned, "-o", "converted.circle")
        assert circlet.load("converted.circle").class_names == names
        for folder, kind in (("project", ()), ("library", ("--library",))):
            shown("export-c", model, "-o", folder, "--data", data, "--lr", 0.01, *flags, *kind)
            check_export(Path(folder))


@pytest.mark.slow
def test_so_do_the_names_that_a_shell_finds():
    shown("inspect", FILE, status=1)
    shown("inspect", "m.tflite", FILE, status=2)
