"""What a user would do with each kind of file. Each function gets the file's path."""

import json
import shutil
import zlib

import numpy as np

import circlet
from circlet.analysis.detector import find_detector
from circlet.analysis.language import scores_tokens, text_inputs
from circlet.analysis.tail import network_of
from circlet.formats.checkpoints.device_image import holds_image
from circlet.tools.inspect import summarize
from fuzzing.models import checkpoint_seeds, seeds
from fuzzing.target import may_refuse
from support.boxes import scenes
from support.net import labelled, mlp
from support.texts import write_lines

X, Y = labelled(mlp(), 4)
# A valid model may ask for any amount of work. This keeps that from counting as a hang.
MOST_INPUT_VALUES = 1 << 16


def _inputs(model):
    rng = np.random.default_rng(0)
    kinds = [np.float32 if t.quantization else t.dtype for t in model.inputs]
    pairs = zip(model.inputs, kinds, strict=True)
    return [np.asarray(2 * rng.random(t.shape or 1)).astype(kind) for t, kind in pairs]


def _is_light(model):
    sizes = [np.prod(np.maximum(t.shape, 1), dtype=float) for t in model.inputs]
    return sum(sizes) <= MOST_INPUT_VALUES


def _share(path, one_in):
    """Whether this input is among those that get a costly use too."""
    return zlib.crc32(path.read_bytes()) % one_in == 0


def _save_and_reload(model, folder, suffix=None):
    saved = folder / "out" / f"saved.{suffix or model.source.format}"
    shutil.rmtree(saved.parent, ignore_errors=True)
    saved.parent.mkdir()
    circlet.save(model, saved)
    try:
        return circlet.load(saved)
    except circlet.CircletError as error:
        raise AssertionError("it saved a file that it cannot load") from error


def _step(model, x, **settings):
    """With the loss that the model's kind has, or else against zeros."""
    settings |= {"batch_size": len(x[0]) if x else 1, "threads": 1}
    network = network_of(model)
    if find_detector(model.graph):
        trainer, y = circlet.Trainer(model, loss="detection", **settings), scenes(1)[1]
    elif text_inputs(model.graph) and scores_tokens(model.graph):
        trainer, y = circlet.Trainer(model, loss="next_token", **settings), None
        x = np.ones((1, 5), np.int64)
    else:
        trainer = circlet.Trainer(model, loss="mse", **settings)
        outputs = circlet.Session(network, threads=1).run(*x[: len(network.inputs)])
        y = [np.zeros(output.shape, np.float32) for output in outputs]
    trainer.step(x, y)
    return trainer.model


def _go_through(loaded, path, **settings):
    summarize(loaded)
    with may_refuse():
        other = "circle" if loaded.source.format == "tflite" else "tflite"
        circlet.save(loaded, path.with_name(f"converted.{other}"))
    if _share(path, 3):
        with may_refuse():
            circlet.save(circlet.optimize(loaded, compare=False), path.with_name("lean.tflite"))
    if not _is_light(loaded):
        return loaded
    x = _inputs(loaded)
    with may_refuse():  # a tail that cannot run does not stop training
        session = circlet.Session(loaded, threads=1, stateful=_share(path, 2))
        session.run(*x)
        session.run(*x)
    tuned = _step(loaded, x, **settings) if loaded.parameters else loaded
    return _save_and_reload(tuned, path.parent)


def model(path):
    _go_through(circlet.load(path), path)


def with_lora(path):
    """The saved file has side branches, and learns on."""
    tuned = _go_through(circlet.load(path), path, trainable="lora:2")
    if _share(path, 4) and _is_light(tuned):
        _step(tuned, _inputs(tuned), trainable="lora:2")


def _save_adapters(model, folder):
    for name in ("a.onnx_adapter", "adapter_model.safetensors"):
        shutil.rmtree(folder / "adapter", ignore_errors=True)
        with may_refuse():
            circlet.save(model, folder / "adapter" / name)


def adapter(path):
    _save_adapters(_go_through(circlet.load(path), path, trainable="lora:2"), path.parent)


def genai_folder(path):
    loaded, lines = circlet.load(path.parent), path.with_name("text.jsonl")
    summarize(loaded)
    x, y = circlet.load_data(write_lines(lines, {"text": "It is"}), loaded).train
    trainer = circlet.Trainer(
        loaded, loss="next_token", trainable="lora:2", batch_size=1, threads=1
    )
    trainer.step(x, y)
    _save_adapters(trainer.model, path.parent)
    _save_and_reload(trainer.model, path.parent)


def bundle(path):
    loaded = circlet.load(path)
    model(path)
    circlet.save(loaded, path.with_name("copy.task" if loaded.source.bundle else "copy.tflite"))


def card(path):
    """A new head and a new name make a save rewrite every form."""
    loaded, folder = circlet.load(path), path.parent
    summarize(loaded)
    with may_refuse():
        _save_and_reload(circlet.replace_head(loaded, 2), folder)
    with may_refuse():
        _save_and_reload(circlet.with_class_names(loaded, list("abc")), folder, "tflite")
    if _share(path, 8):
        with may_refuse():
            circlet.export_c(loaded, folder / "export", trainable="last:1", library=True)
    data = next(folder.glob("data*"), None)
    if data is None:
        _save_and_reload(_step(loaded, _inputs(loaded)), folder)
        return
    is_unscaled = loaded.inputs[0].rank == 4 and not loaded.card.input(0).pixels
    pixels = "0..1" if is_unscaled and any(data.rglob("*.png")) else None
    dataset, trainer = circlet.load_data(data, loaded, pixels=pixels), _trainer(loaded)
    trainer.fit(*dataset.train, epochs=1)
    _save_and_reload(trainer.model, folder)


def _trainer(model=None, **settings):
    return circlet.Trainer(model or mlp(), batch_size=2, threads=1, **settings)


def circle_plus(path):
    loaded = circlet.load(path)
    circlet.configuration(loaded)
    circlet.Trainer(loaded, threads=1).step(*labelled(seeds.cnn(), 2))
    circlet.save(circlet.configure(loaded), path.with_name("configured.circle"))


def circle_plus_json(path):
    saved = path.with_name("configured.circle")
    circlet.save(circlet.configure(seeds.cnn(), path), saved)
    circle_plus(saved)


def package(path):
    loaded, copy = circlet.load(path), path.with_name("copy.nnpackage")
    shutil.rmtree(copy, ignore_errors=True)
    with may_refuse():
        circlet.save(loaded, path.with_name("copy.zip"))
    circlet.save(loaded, copy)


def manifest(path):
    folder = path.with_name("package")
    if not folder.exists():
        circlet.save(mlp(), path.with_name("new.nnpackage"))
        path.with_name("new.nnpackage").rename(folder)
    shutil.copyfile(path, folder / "metadata/MANIFEST")
    package(folder)


def checkpoint(path):
    trainer = _trainer()
    trainer.load_checkpoint(path)
    trainer.fit(X, Y, epochs=1)
    for format_name in ("circlet", "device", "onert", "onert-micro"):
        trainer.save_checkpoint(path.with_name("again"), format_name)


def run_folder(path):
    folder = path.with_name("run")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    shutil.copyfile(path, folder / "checkpoint-00000001.safetensors")
    with may_refuse():
        _trainer(trainable="auto", memory="1MiB").load_checkpoint(folder)
    _trainer().fit(X, Y, epochs=2, validation=(X, Y), keep_best=True, checkpoint=folder)


def device_image(path):
    with may_refuse():
        circlet.restore(mlp(), path)
    checkpoint(path)


def weights(path):
    bound = circlet.bind(circlet.strip(mlp()), path)
    circlet.save(bound, path.with_name("bound.circle"))
    _trainer(bound).step(X, Y)


def training_config(path):
    _trainer(trainable=path).step(X, Y)


def checkpoint_in_folder(path):
    if not path.with_name("settings").exists():
        return checkpoint(path)
    settings = json.loads(path.with_name("settings").read_text())
    loaded = circlet.load(next(path.parent.glob("model.*")))
    if holds_image(path.read_bytes()):
        # An image outlasts a change of the head.
        for grows in (False, True):
            with may_refuse():
                each = circlet.replace_head(loaded, 5, keep=True) if grows else loaded
                restored = circlet.restore(each, path, settings.get("trainable"))
                _save_and_reload(restored, path.parent)
    trainer = _trainer(loaded, **settings)
    trainer.load_checkpoint(path)
    trainer.step(*checkpoint_seeds.samples(loaded))
    for format_name in ("circlet", "device"):
        trainer.save_checkpoint(path.with_name("again"), format_name)
    return _save_and_reload(trainer.model, path.parent)
