"""The models inside MediaPipe's .task bundles."""

import io
import zipfile

import numpy as np
import pytest

import circlet
from circlet.formats.circle import encode
from support.circle_files import trained
from support.net import cnn, labelled, mlp, random_batch
from support.oracles import assert_close, run_litert

DETECTOR, CLASSIFIER = encode(cnn(), "tflite"), encode(mlp(), "tflite")


def bundled(members, compression=zipfile.ZIP_STORED):
    """With two zeros first, as Google's have."""
    stream = io.BytesIO()
    stream.write(bytes(2))
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def members_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def nested(tmp_path):
    inner = bundled({"notes.txt": b"kept", "classifier.tflite": CLASSIFIER})
    (tmp_path / "a.task").write_bytes(bundled({"detector.tflite": DETECTOR, "inner.task": inner}))
    return tmp_path / "a.task"


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_only_model_needs_no_name(compression, tmp_path):
    (tmp_path / "a.task").write_bytes(bundled({"METADATA": b"", "MODEL": DETECTOR}, compression))
    circlet.save(circlet.load(tmp_path / "a.task"), tmp_path / "alone.tflite")
    assert (tmp_path / "alone.tflite").read_bytes() == DETECTOR


@pytest.mark.parametrize(
    ("name", "problem"), [("", "several"), ("x.tflite", "no model 'x.tflite'")]
)
def test_the_models_are_listed(nested, name, problem):
    listed = r"a.task/detector.tflite', '.*a.task/inner.task/classifier.tflite'"
    with pytest.raises(circlet.SettingsError, match=f"{problem}.*{listed}"):
        circlet.load(nested / name)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_trained_model_goes_back_into_its_bundle(nested, mapped, tmp_path):
    tuned = trained(circlet.load(nested / "inner.task/classifier.tflite", mapped=mapped)).model
    circlet.save(tuned, nested)
    content = nested.read_bytes()
    outer = members_of(content)
    inner = members_of(outer["inner.task"])
    assert list(outer) == ["detector.tflite", "inner.task"]
    assert (outer["detector.tflite"], inner["notes.txt"]) == (DETECTOR, b"kept")
    assert inner["classifier.tflite"] != CLASSIFIER
    assert content.index(DETECTOR) % 16 == content.index(inner["classifier.tflite"]) % 16 == 0
    (tmp_path / "taken.tflite").write_bytes(inner["classifier.tflite"])
    x = random_batch(tuned.inputs, 3)
    assert_close(run_litert(tmp_path / "taken.tflite", x)[0], circlet.Session(tuned).run(*x)[0])


def test_finetune_returns_the_model_that_it_put_back(nested, tmp_path):
    inside = "inner.task/classifier.tflite"
    result = circlet.finetune(
        nested / inside,
        labelled(mlp(), 16),
        output=tmp_path / "b.task",
        lr=0.01,
        epochs=1,
        keep_best=False,
    )
    assert encode(result.model, "tflite") != CLASSIFIER
    inner = members_of(members_of((tmp_path / "b.task").read_bytes())["inner.task"])
    assert encode(result.model, "tflite") == inner["classifier.tflite"]


def test_only_a_model_from_a_bundle_is_saved_as_one(tmp_path):
    with pytest.raises(circlet.OutputError, match="was not loaded from a bundle"):
        circlet.save(mlp(), tmp_path / "a.task")


def test_damage_is_named(nested):
    content = nested.read_bytes()
    nested.write_bytes(content[:-40])
    with pytest.raises(circlet.ModelError, match="damaged zip archive"):
        circlet.load(nested)
    flipped = np.frombuffer(content, np.uint8).copy()
    flipped[content.index(DETECTOR) + len(DETECTOR) // 2] ^= 1
    nested.write_bytes(flipped.tobytes())
    with pytest.raises(circlet.ModelError, match="damaged zip archive"):
        circlet.load(nested / "detector.tflite")


def test_a_model_file_has_no_members(tmp_path):
    (tmp_path / "a.tflite").write_bytes(DETECTOR)
    with pytest.raises(circlet.ModelError, match="Not a directory"):
        circlet.load(tmp_path / "a.tflite/detector.tflite")
