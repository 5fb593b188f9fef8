"""What a user would do with each kind of file. Each function gets the file's path."""

import shutil

import numpy as np

import circlet
from circlet.tools.inspect import summarize
from fuzzing.models import seeds
from fuzzing.target import may_refuse
from support.net import labelled, mlp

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


def _run_and_train(model, folder):
    x = _inputs(model)
    outputs = circlet.Session(model, threads=1).run(*x)
    targets = [np.zeros(output.shape, np.float32) for output in outputs]
    trainer = circlet.Trainer(model, loss="mse", batch_size=len(x[0]) if x else 1, threads=1)
    trainer.step(x, targets)
    circlet.save(trainer.model, folder / f"trained.{model.source.format}")


def model(path):
    loaded = circlet.load(path)
    summarize(loaded)
    with may_refuse():
        other = "circle" if loaded.source.format == "tflite" else "tflite"
        circlet.save(loaded, path.with_name(f"converted.{other}"))
    with may_refuse():
        circlet.save(circlet.optimize(loaded, compare=False), path.with_name("optimized.tflite"))
    if _is_light(loaded):
        _run_and_train(loaded, path.parent)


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
