"""Independent sources of expected values."""

import numpy as np
import pytest

from circlet.compiler.graph.autodiff import differentiate
from circlet.ir import Tensor
from circlet.ir.storage import real_values
from circlet.ops import Builder
from circlet.ops.reference import evaluate
from circlet.passes.expansion import expand
from circlet.training.select.selection import real_constants


def assert_close(actual, expected, tolerance=2e-5, scale=None):
    """Within `tolerance` of the largest expected magnitude."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    bound = tolerance * (scale or np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)


def assert_same_weights(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def litert(path, reference=True):
    module = pytest.importorskip("ai_edge_litert.interpreter")
    resolver = module.OpResolverType.BUILTIN_REF if reference else module.OpResolverType.AUTO
    interpreter = module.Interpreter(str(path), experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    return interpreter


def run_litert(path, inputs, reference=True):
    """Runs the file at its own batch size, as often as the inputs need."""
    interpreter = litert(path, reference)
    details = interpreter.get_input_details()
    runs = []
    for group in range(inputs[0].size // int(np.prod(details[0]["shape"]))):
        for detail, array in zip(details, inputs, strict=True):
            part = array.reshape(-1, *detail["shape"])[group]
            interpreter.set_tensor(detail["index"], np.asarray(part, detail["dtype"]))
        interpreter.reset_all_variables()
        interpreter.invoke()
        runs.append([interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()])
    return [_join(parts) for parts in zip(*runs, strict=True)]


def _join(parts):
    return np.concatenate(parts) if parts[0].ndim else np.squeeze(parts)


class Float64Model:
    """A model in NumPy float64, one group at a time: no widening, fusion, placement or kernels."""

    def __init__(self, model, weights=None):
        constants = real_constants(model)
        stored = [constants[name] for name in (model.parameters if weights is None else weights)]
        self.variables = {tensor.name: Tensor(tensor.name, tensor.shape) for tensor in stored}
        self.weights = {tensor.name: real_values(tensor).astype(np.float64) for tensor in stored}
        self.graph = expand(model.graph, {t: self.variables[t.name] for t in stored})

    def _run_groups(self, graph, arrays):
        weights = {self.variables[name]: value for name, value in self.weights.items()}
        stacks = [a.reshape(-1, *t.shape) for a, t in zip(arrays, graph.inputs, strict=True)]
        runs = [
            evaluate(graph, weights | dict(zip(graph.inputs, group, strict=True)))
            for group in zip(*stacks, strict=True)
        ]
        return list(zip(*runs, strict=True))

    def run(self, inputs):
        return [_join(parts) for parts in self._run_groups(self.graph, inputs)]

    def vjp(self, inputs, cotangents):
        g = Builder(self.graph.nodes)
        outputs = [output for output in self.graph.outputs if output.dtype.kind == "f"]
        seeds = [Tensor("cotangent", output.shape) for output in outputs]
        seed_of = {}
        for output, seed in zip(outputs, seeds, strict=True):
            seed_of[output] = g.add(seed_of[output], seed) if output in seed_of else seed
        wrt = [*(t for t in self.graph.inputs if t.dtype.kind == "f"), *self.variables.values()]
        backward = g.graph([*self.graph.inputs, *seeds], differentiate(g, seed_of, wrt))
        results = self._run_groups(backward, [*inputs, *cotangents])
        return {
            tensor.name: _join(parts) if tensor in self.graph.inputs else sum(parts)
            for tensor, parts in zip(wrt, results, strict=True)
        }


def slope_along(function, point, direction, step=1e-6):
    """The central difference of a scalar function."""
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def held_bytes(trainer):
    """The arena, and every copy of a frozen weight that a bound Program keeps."""
    engine = trainer._runner.engine
    prepared = sum(program.prepared_bytes for program in engine._executables)
    return engine.arena.state.size + engine.arena.workspace.size + prepared


def kernels_of(trainer, x, y):
    return {row.kernel for row in trainer.profile(x, y, steps=1) if row.layer != "loss"}
