"""Models with side branches, and what those should compute."""

import numpy as np
import onnx
from onnx import numpy_helper

import circlet

IDS = np.random.default_rng(0).integers(0, 96, (2, 7))


def with_random_factors(model, trainable="lora:4", seed=0, **settings):
    """A trainer whose every B is far from zero, as after a long run."""
    trainer = circlet.Trainer(model, trainable=trainable, loss="mse", threads=1, **settings)
    rng = np.random.default_rng(seed)
    shapes = {name: values.shape for name, values in trainer.get_weights().items()}
    trainer.set_weights({name: rng.normal(0, 0.15, shape) for name, shape in shapes.items()})
    return trainer


def changes_of(factors):
    """By the name of each weight, B·A in float64: outputs by inputs."""
    weights = [name.removesuffix("/lora_a") for name in factors if name.endswith("/lora_a")]
    return {w: factors[f"{w}/lora_b"].astype(float) @ factors[f"{w}/lora_a"] for w in weights}


def write_merged(source, factors, path, outputs_first=()):
    """A float ONNX file with W + B·A. A 4-bit decoder's factors fit its float twin."""
    proto = onnx.load(source)
    changes = {name.removesuffix("_Q4"): change for name, change in changes_of(factors).items()}
    for tensor in proto.graph.initializer:
        if (change := changes.pop(tensor.name, None)) is not None:
            old = numpy_helper.to_array(tensor)
            new = old + (change if tensor.name in outputs_first else change.T)
            tensor.CopyFrom(numpy_helper.from_array(new.astype(old.dtype), tensor.name))
    assert not changes
    onnx.save(proto, path)
    return path


def stored_bytes(path):
    return {t.name: numpy_helper.to_array(t).tobytes() for t in onnx.load(path).graph.initializer}
