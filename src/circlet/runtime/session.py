"""Inference."""

import functools
import threading
from typing import Any

import numpy as np

from circlet.compiler import StateLayout, Task
from circlet.ir import FLOAT32, Array, Model, Shape, is_byte, is_wide
from circlet.ir.model import missing_weights, require_weights
from circlet.kernels import host_target
from circlet.passes.variables import Variables
from circlet.quant.fixed_point import quantized_like
from circlet.runtime.arrays import check_finite
from circlet.runtime.caches import check_has_no_past, has_unexpected_past, with_past
from circlet.runtime.engine import CACHED_PROGRAMS, FILE_BATCHES_PER_CALL, Engine, Planner
from circlet.runtime.executable import Shortcut
from circlet.runtime.interface import Forward, Interface, Shapes, sample_shapes
from circlet.runtime.noise import fresh_noise, with_noise_inputs
from circlet.runtime.stateful import Memory
from circlet.support.arguments import check_switches
from circlet.support.errors import DataError

PLANNED_BATCH = 64
"""Larger batches run as a loop over the micro-batches chosen for this one."""


def _inference_task(
    interface: Interface, variables: Variables, state: StateLayout, samples: Shapes
) -> tuple[Forward, Task]:
    forward = interface.forward(samples, variables)
    graph = with_noise_inputs(forward.graph, interface.file_batch_size)
    return forward, Task(graph, interface.file_batch_size, state)


class Predictor:
    """Runs a model forward in an engine, whose state may hold some of the weights."""

    def __init__(self, interface: Interface, variables: Variables, state: StateLayout) -> None:
        self._interface = interface
        task_for = functools.partial(_inference_task, interface, variables, state)
        self.task_for = functools.lru_cache(CACHED_PROGRAMS)(task_for)
        self._shortcut: Shortcut | None = None
        self._output_forms: list[tuple[Shape, np.dtype[Any]]] = []

    def run(self, engine: Engine, inputs: tuple[Any, ...]) -> list[Array]:
        if (shortcut := self._shortcut) and shortcut.fits(inputs, engine.arena):
            outputs = [np.empty(shape, dtype) for shape, dtype in self._output_forms]
            if not shortcut.executable.run([*inputs, *outputs], shortcut.samples):
                return outputs
        batch = self._interface.take_inputs(inputs[0] if len(inputs) == 1 else inputs)
        forward, task = self.task_for(sample_shapes(batch))
        self._interface.check_count(forward, len(batch[0]))
        noise = fresh_noise(task, batch)
        try:
            results, _ = engine.run(task, [*batch, *noise])
        except DataError:
            for array, label in zip(batch, self._interface.input_labels, strict=True):
                check_finite(array, label)
            raise
        outputs = self._interface.shape_results(results, forward.graph.outputs)
        stream = self._interface.stream
        outputs = list(map(stream.as_in_file, stream.model.graph.outputs, outputs))
        is_moved = stream.axes and len(batch[0]) > 1
        as_written = (t.dtype == FLOAT32 or is_byte(t) for t in forward.graph.outputs)
        if len(batch[0]) <= FILE_BATCHES_PER_CALL and all(as_written) and not (is_moved or noise):
            self._shortcut = None  # an interrupt must not leave it beside other shapes
            self._output_forms = [(array.shape, array.dtype) for array in outputs]
            self._shortcut = Shortcut.find(engine.executable(task, len(batch[0])), inputs, batch)
        return outputs


class Session:
    """Runs a model on batches of any size.

    Each sample starts from the model's first state. If `stateful`, each row is a stream instead,
    which goes on from where the last call left it.
    """

    def __init__(self, model: Model, threads: int | None = None, *, stateful: bool = False) -> None:
        check_switches(stateful=stateful)
        self.model, self._threads = model, threads
        if stateful:
            check_has_no_past(model)
        self._memory = Memory(model) if stateful else None
        interface = self._memory.interface if self._memory else Interface(model, draws=True)
        self._predictor = Predictor(interface, Variables(), StateLayout())
        self._engine = Engine(Planner(host_target(threads), PLANNED_BATCH))
        self._is_skeleton = bool(missing_weights(model.graph))
        self._wide_outputs = [(i, t) for i, t in enumerate(model.outputs) if is_wide(t)]
        self._lock = threading.Lock()
        if not interface.has_free_axes:
            self._predictor.task_for(interface.input_samples)  # a model that cannot run says so now

    @functools.cached_property
    def _with_past(self) -> "Session":
        return Session(with_past(self.model), self._threads)

    def run(self, *inputs: Any) -> list[Array]:
        """One array per output, given one per input with the samples along the first axis."""
        if has_unexpected_past(self.model, inputs[0] if len(inputs) == 1 else inputs):
            return self._with_past.run(*inputs)
        with self._lock:
            if self._is_skeleton:
                require_weights(self.model)
            if memory := self._memory:
                results = memory.step(functools.partial(self._predictor.run, self._engine), inputs)
            else:
                results = self._predictor.run(self._engine, inputs)
        for index, output in self._wide_outputs:
            results[index] = quantized_like(results[index], output)
        return results

    def reset(self) -> None:
        """The next call starts from the model's first state."""
        with self._lock:
            if self._memory:
                self._memory.reset()
