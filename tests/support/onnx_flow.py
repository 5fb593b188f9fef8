"""Checks for ONNX models with branches and loops, whose weights may lie in inner graphs."""

import numpy as np
import onnx
from onnx import numpy_helper

import circlet
from circlet.formats.onnx import protos
from support.onnx_models import normal, run_onnxruntime
from support.oracles import assert_close


def literal(name, *shape, seed=0):
    """A random tensor in ONNX's text syntax."""
    values = ", ".join(f"{value:.3f}" for value in (normal(*shape, seed=seed) / 2).ravel())
    return f"float{list(shape)} {name} = {{{values}}}"


def held(name, *shape, seed=0):
    """The same, in a Constant node."""
    return f"{name} = Constant <value = {literal('', *shape, seed=seed).replace(' = ', '')}> ()"


def weights_in(proto):
    return {
        name: numpy_helper.to_array(t) for name, t in protos.stored_tensors(proto.graph).items()
    }


def _moved(proto, steps):
    moved = onnx.ModelProto()
    moved.CopyFrom(proto)
    for name, tensor in protos.stored_tensors(moved.graph).items():
        if name in steps:
            values = np.float32(numpy_helper.to_array(tensor) + steps[name])
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return moved


def assert_runs_alike(model, proto, *inputs):
    ours = circlet.Session(model, threads=1).run(*inputs)
    for output, expected in zip(ours, run_onnxruntime(proto, *inputs), strict=True):
        assert_close(output, expected, tolerance=2e-5)


def assert_gradients_match(model, proto, *inputs):
    """Against central differences of onnxruntime's outputs, along a random direction a weight."""
    cotangents = [normal(*y.shape, seed=3) for y in run_onnxruntime(proto, *inputs)]
    gradients = circlet.vjp(model, list(inputs), cotangents, threads=1)
    assert gradients

    def total(steps):
        outputs = run_onnxruntime(_moved(proto, steps), *inputs)
        return sum((np.float64(y) * c).sum() for y, c in zip(outputs, cotangents, strict=True))

    for name, gradient in gradients.items():
        step = 1e-3 * normal(*gradient.shape, seed=4)
        slope = (total({name: step}) - total({name: -step})) / 2e-3
        ours = (gradient * step).sum() / 1e-3
        np.testing.assert_allclose(ours, slope, rtol=5e-3, atol=2e-3, err_msg=name)


def trained_and_saved(model, path, inputs):
    """The names of the weights that moved. onnxruntime must find the saved file better."""
    before = onnx.load(path)
    targets = [y + 0.5 for y in run_onnxruntime(before, *inputs)]
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0.01), threads=1)
    for _ in range(3):
        trainer.step(list(inputs), targets)
    circlet.save(trainer.model, out := path.with_name("trained.onnx"))
    after = onnx.load(out)
    assert_runs_alike(trainer.model, after, *inputs)
    assert np.square(run_onnxruntime(after, *inputs)[0] - targets[0]).mean() < 0.25
    old, new = weights_in(before), weights_in(after)
    assert list(old) == list(new)
    return {name for name in old if (old[name] != new[name]).any()}
