"""Gradients for the caller's own use."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.compiler import StateLayout, Task
from circlet.data.samples import as_arrays
from circlet.ir import WORD_BYTES, Array, Model, Tensor
from circlet.ir.blocks import copy_into
from circlet.ir.model import require_weights
from circlet.ir.storage import real_values
from circlet.kernels import host_target
from circlet.ops import Builder
from circlet.passes.variables import Variables, make_variable
from circlet.runtime import arrays
from circlet.runtime.engine import Engine, Planner
from circlet.runtime.interface import Forward, Interface, as_batch, check_lengths, sample_shapes
from circlet.support.errors import DataError, SettingsError
from circlet.training.select.selection import real_constants
from circlet.training.state import copies, views_by_name


def vjp(
    model: Model,
    inputs: Any,
    cotangents: Any,
    wrt: str | Sequence[str] | None = None,
    threads: int | None = None,
) -> dict[str, Array]:
    """The gradients of sum(output * cotangent), over all outputs and samples.

    `wrt` names inputs or weights; by default, all of `model.parameters`.
    """
    interface = Interface(model)
    require_weights(model)
    names = list(model.parameters if wrt is None else [wrt] if isinstance(wrt, str) else wrt)
    constants, input_names = real_constants(model), [tensor.name for tensor in model.inputs]
    if unknown := [name for name in names if name not in constants and name not in input_names]:
        raise SettingsError(f"{unknown} are neither inputs nor weights of {model.label}")
    weights = [tensor for name, tensor in constants.items() if name in names]
    wanted_inputs = tuple(index for index, name in enumerate(input_names) if name in names)

    if whole := [
        model.inputs[i].name for i in wanted_inputs if model.inputs[i].dtype != np.float32
    ]:
        raise SettingsError(f"the input {whole[0]!r} is not real-valued, so it has no gradient")

    variables = {weight: make_variable(model.graph, weight) for weight in weights}
    layout = StateLayout(variables.values())
    given = as_arrays(interface, inputs, cotangents, role="a cotangent")
    batch = interface.convert_inputs(given.inputs)
    forward = interface.forward(sample_shapes(batch), Variables(variables)).real_part()
    batch += _take_cotangents(given.targets, forward)
    labels = interface.input_labels + [
        f"the cotangent of {t.name!r}" for t in interface.real_outputs
    ]
    check_lengths(batch, labels)
    interface.check_count(forward, len(batch[0]))
    for array, label in zip(batch, labels, strict=True):
        arrays.check_finite(array, label)

    task = _task(forward, interface.file_batch_size, layout, wanted_inputs)
    engine = Engine(Planner(host_target(threads), len(batch[0]), WORD_BYTES * layout.count))
    held = views_by_name(layout, engine.arena.state.view(np.float32))
    for weight in weights:
        copy_into(held[weight.name], real_values(weight))
    results, _ = engine.run(task, batch)
    shaped = interface.shape_results(results, [forward.graph.inputs[i] for i in wanted_inputs])
    gradients = {
        input_names[i]: interface.stream.as_in_file(model.inputs[i], array)
        for i, array in zip(wanted_inputs, shaped, strict=True)
    }
    gradients |= copies(views_by_name(layout, engine.gradients(task, len(batch[0]))))
    return {name: gradients[name] for name in names}


def _take_cotangents(given: list[Array], forward: Forward) -> list[Array]:
    taken = []
    for array, output, sample in zip(
        given, forward.graph.outputs, forward.output_samples, strict=True
    ):
        batch = as_batch(array, sample, has_batch_axis=sample != output.shape)
        if batch is None:
            expected = arrays.describe_batch(sample)
            raise DataError(f"a cotangent has shape {array.shape}, but its output is {expected}")
        taken.append(arrays.as_float32(batch))
    return taken


def _task(
    forward: Forward, file_batch_size: int, layout: StateLayout, inputs: tuple[int, ...]
) -> Task:
    graph = forward.graph
    g = Builder(graph.nodes)
    cotangents = [Tensor("cotangent", output.shape) for output in graph.outputs]
    products = map(g.mul, graph.outputs, cotangents)
    parts = [
        g.sum(g.reshape(p, (file_batch_size, p.size // file_batch_size)), [1]) for p in products
    ]
    return Task(
        g.graph([*graph.inputs, *cotangents], [functools.reduce(g.add, parts)]),
        file_batch_size,
        layout,
        has_loss=True,
        differentiates=True,
        input_gradients=inputs,
    )
