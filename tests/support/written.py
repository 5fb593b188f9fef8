"""The files that `quantize` writes, in their stock runtimes."""

import numpy as np
import pytest

import circlet
from circlet.ir.storage import widen
from support.onert import run_onert
from support.oracles import Float64Model, run_litert


def grid(tensor):
    return float(tensor.quantization.scale[0]), int(tensor.quantization.zero_point[0])


def stored(array, tensor):
    if not tensor.quantization:
        return array
    scale, zero_point = grid(tensor)
    return np.clip(np.rint(array / scale) + zero_point, -128, 127).astype(np.int8)


def reals(array, tensor):
    return widen(array, tensor.quantization) if tensor.quantization else array


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def steps_apart(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max(np.abs(a.astype(np.float64) - b).max() for a, b in pairs)


class Written:
    """A model quantized on `inputs` and read back, and what stock runtimes make of the file."""

    def __init__(self, model, inputs, folder, format="tflite", **options):
        self.path = folder / f"int8.{format}"
        circlet.save(circlet.quantize(model, inputs, format=format, **options), self.path)
        self.model = circlet.load(self.path)
        self.inputs = list(map(stored, inputs, self.model.inputs))
        self.ops = [node.op for node in self.model.graph.nodes]

    def litert(self, reference=True):
        return run_litert(self.path, self.inputs, reference)

    def real_outputs(self, reference=True):
        return list(map(reals, self.litert(reference), self.model.outputs))

    def first_in_micro(self):
        runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
        interpreter = runtime.Interpreter.from_file(str(self.path), arena_size=1 << 24)
        for index, array in enumerate(self.inputs):
            interpreter.set_input(array[:1], index)
        interpreter.invoke()
        return [interpreter.get_output(index) for index in range(len(self.model.outputs))]

    def first_in_onert(self):
        """For a file with float ends."""
        firsts = [array[:1] for array in self.inputs]
        return run_onert(self.path, firsts, [tensor.shape for tensor in self.model.outputs])


def assert_faithful(model, inputs, folder, share=0.03, **options):
    written = Written(model, inputs, folder, **options)
    expected = Float64Model(model).run(inputs)
    for reference in (True, False):
        for actual, wanted in zip(written.real_outputs(reference), expected, strict=True):
            assert relative_error(actual, wanted) < share
    return written
