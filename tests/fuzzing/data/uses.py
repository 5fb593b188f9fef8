"""What a user would do with each kind of data file. Each function gets the file's path."""

import functools
import json
import shutil
import zlib

import numpy as np

import circlet
from circlet.data.front_ends import front_end
from fuzzing.data.folder_seeds import COLOURS
from fuzzing.data.folders import unpacked
from fuzzing.target import may_refuse
from support import detectors, logs, masks, sound_clips, sounds, texts
from support.net import cnn, mlp

MOST_TARGETS = 2000
"""Valid data may ask for any amount of work. This keeps that from counting as a hang."""
HEARINGS = (
    (sounds.listener, sounds.MEL),
    (sounds.ear, sounds.WAVEFORM),
    (functools.partial(sound_clips.listener, 49, 10), "mlperf-kws"),
    (functools.partial(sound_clips.listener, 49, 40), "micro-speech"),
)
CHATS = (texts.chat("Is it?", "It is", "Sure?", "yes"), texts.chat("And?", "No"))

MOST_TRAINERS = 64
_trainers = {}


def _chance(path):
    """The same for the same input, so that a fault can be repeated."""
    return zlib.crc32(path.read_bytes())


def _first_rows(arrays):
    if isinstance(arrays, dict):
        return {name: array[:2] for name, array in arrays.items()}
    if isinstance(arrays, list):
        return list(map(_first_rows, arrays))
    return arrays[:2] if arrays.ndim else arrays


@functools.cache
def _built(build, *arguments):
    return build(*arguments)


def _layout(arrays):
    if isinstance(arrays, dict | list):
        return tuple(map(_layout, arrays.values() if isinstance(arrays, dict) else arrays))
    return arrays.shape, arrays.dtype


def _step(model, x, y, loss=None):
    """Compiling takes longer than reading, so trainers are kept. At their rate they stay alike."""
    x, y = _first_rows(x), _first_rows(y)
    key = id(model), loss, _layout(x), _layout(y)
    if key not in _trainers:
        if len(_trainers) > MOST_TRAINERS:
            _trainers.clear()
        settings = {"optimizer": circlet.SGD(1e-30), "trainable": "all", "batch_size": 2}
        _trainers[key] = circlet.Trainer(model, loss=loss, threads=1, **settings)
    _trainers[key].fit(x, y, epochs=1)


def _learn(path, model, data=None, **keywords):
    """A step. One input in 64 goes on to all that `circlet train` does."""
    dataset = circlet.load_data(data or path, model, **keywords)
    x, y = dataset.parts[0]
    if y is None:
        circlet.Session(model, threads=1).run(_first_rows(x))
        return dataset
    _step(model, x, y, "detection" if dataset.source == "boxes" else None)
    if _chance(path) % 64 == 0 and np.size(y[0] if isinstance(y, list) else y) <= MOST_TARGETS:
        settings = {"epochs": 1, "lr": 0.01, "trainable": "all", "threads": 1}
        with may_refuse():
            report = path.with_name("report.html")
            circlet.finetune(model, data or path, report=report, **settings, **keywords)
    return dataset


def _learn_from_folder(path, model, **given):
    folder, keywords = unpacked(path)
    _learn(path, model, folder, **given | keywords)


def data(path):
    with may_refuse():
        circlet.load_data(path)
    model = _built(mlp)
    with may_refuse():
        return _learn(path, model)
    return _learn(path, model, class_names=["up", "down", "left", "right"])


def arrays(path):
    _learn_from_folder(path, _built(mlp))


def recordings(path):
    build, spec = HEARINGS[_chance(path) // 64 % len(HEARINGS)]
    _learn_from_folder(path, _built(build), frontend=spec, class_names=list(sounds.PITCHES))


def front_end_spec(path):
    spec = path.read_bytes().decode(errors="surrogateescape")
    model = _built(sounds.ear if spec.startswith("waveform") else sounds.listener)
    made = front_end(spec, model.inputs[0])
    assert front_end(made.spec, model.inputs[0]).spec == made.spec
    clips = np.float32([[0], [1e-20], [1]]) * np.cos(np.arange(made.samples, dtype=np.float32))
    features = made.features(clips)
    assert np.isfinite(features).all()
    _step(model, features[1:], np.arange(2))


def pictures(path):
    _learn_from_folder(path, _built(cnn, 2), pixels="0..1", class_names=COLOURS)


@functools.cache
def _detector(scratch):
    return circlet.load(detectors.ssd(scratch / "detector.tflite"))


def boxes(path):
    _learn_from_folder(path, _detector(path.parent), pixels="0..1", class_names=COLOURS)


def segmented(path):
    _learn_from_folder(path, _built(masks.segmenter))


def sensor_logs(path):
    _learn_from_folder(path, _built(logs.window_model, 8, 3), class_names=logs.NAMES)


@functools.cache
def _language_model(folder):
    return texts.language_model(folder)


@functools.cache
def _encoder(folder):
    return texts.classifier(folder)


def _learn_language(path, model, data=None, **keywords):
    x, y = circlet.load_data(data or path, model, **keywords).parts[0]
    assert ((y == x) | (y == -100)).all()
    assert (y[:, 1:] >= 0).any(1).all()
    _step(model, x, y, "next_token")


def language(path):
    _learn_language(path, _language_model(path.parent / "language"))


def labelled_text(path):
    _learn(path, _encoder(path.parent / "encoder"), class_names=["no", "yes"])


def text_folder(path):
    with may_refuse():
        return _learn_from_folder(
            path, _encoder(path.parent / "encoder"), class_names=["no", "yes"]
        )
    return _learn_language(path, _language_model(path.parent / "language"), unpacked(path)[0])


def beside_tokenizer(path):
    """The file's name says what it is."""
    model = _language_model(path.parent / "configured")
    shutil.copy(path, path.parent / "configured")
    _learn_language(path, model, texts.write_lines(path.parent / "chats.jsonl", *CHATS))


def tokenizer(path):
    folder, _ = unpacked(path)
    rows = [json.dumps({"text": text, "label": text[:3].strip()}) for text in ("no é", "yes, it")]
    labelled = texts.write_lines(path.parent / "labelled.jsonl", *rows)
    with may_refuse():
        encoder = _encoder(path.parent / "encoder")
        _learn(path, encoder, labelled, tokenizer=folder, class_names=["no", "yes"])
    plain = texts.write_lines(path.parent / "plain.jsonl", {"text": "It is, yes"})
    _learn_language(path, _language_model(path.parent / "language"), plain, tokenizer=folder)
