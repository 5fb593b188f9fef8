"""Checkpoints of each kind of state, each with its model and its settings."""

import json
from functools import partial

import numpy as np

import circlet
from fuzzing.models import folders
from support import block_files, onnx_models
from support.net import cnn, labelled, mlp
from support.quantized import quantize


def _named(folder):
    return circlet.with_class_names(mlp(), list("abcd"))


def _onnx(folder):
    return circlet.load(onnx_models.write(folder, onnx_models.classifier(), "source"))


def _blocks(folder):
    return circlet.load(onnx_models.write(folder, block_files.NBits(4, 32).model(1), "source"))


def _int8(folder):
    return circlet.with_class_names(quantize(mlp()), list("abcd"))


SETUPS = [
    (_named, "tflite", {"optimizer": "sgd"}),
    (_named, "tflite", {"trainable": "last:1"}),
    (lambda folder: cnn(), "circle", {"trainable": "c0@0.5,bias"}),
    (_int8, "tflite", {}),
    (_int8, "tflite", {"masters": "int8", "optimizer": "sgd"}),
    (_onnx, "onnx", {}),
    (_blocks, "onnx", {"trainable": "lora:2"}),
]


def samples(model):
    x, _ = labelled(model, 4)
    return x, np.arange(4) % 3


def _write(format_name, make, suffix, settings, folder):
    circlet.save(make(folder), folder / f"model.{suffix}")
    (folder / "source").unlink(missing_ok=True)
    (folder / "settings").write_text(json.dumps(settings))
    model = circlet.load(folder / f"model.{suffix}")
    trainer = circlet.Trainer(model, batch_size=2, threads=1, **settings)
    trainer.fit(*samples(model), epochs=1, validation=samples(model), keep_best=True)
    trainer.save_checkpoint(folder / "checkpoint", format_name)
    return folder / "checkpoint"


def checkpoints(format_name):
    return [folders.seed(partial(_write, format_name, *setup)) for setup in SETUPS]
