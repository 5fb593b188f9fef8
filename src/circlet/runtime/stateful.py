"""Keeping a streaming model's state from one call to the next, as its stock runtime does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from circlet.analysis.state import with_operator_state
from circlet.ir import Array, Graph, Model
from circlet.ir.graph import NEXT_STATE
from circlet.ir.storage import widen
from circlet.passes.editor import same_type
from circlet.runtime import arrays
from circlet.runtime.interface import Interface
from circlet.support.errors import DataError


def _with_state_outside(model: Model) -> Model:
    """With the state that was hidden as further inputs and outputs."""
    graph = with_operator_state(model.graph.pruned())
    marks = [node for node in graph.nodes if node.op == NEXT_STATE]
    hidden = {node.operands[0]: node.output for node in marks if node.operands[0].is_state}
    if not hidden:
        return model
    opened = Graph((*graph.inputs, *hidden), (*graph.outputs, *hidden.values()), graph.nodes)
    plain = {tensor: replace(tensor, is_state=False) for tensor in hidden}
    return replace(model, graph=opened.with_tensors(plain))


class Memory:
    """The state of each stream. `interface` takes and gives all of it."""

    def __init__(self, model: Model) -> None:
        self._own = Interface(model, draws=True).stream
        self.interface = Interface(_with_state_outside(model), draws=True)
        graph = self.interface.model.graph
        self._places = {
            graph.inputs.index(before): graph.outputs.index(each.after)
            for before, each in self.interface.stream.given.items()
        }
        """For each part of the state, from its input to its output."""
        self._values: dict[int, Array] = {}

    def reset(self) -> None:
        self._values = {}

    def step(
        self, run: Callable[[tuple[Any, ...]], list[Array]], given: tuple[Any, ...]
    ) -> list[Array]:
        """The model's own outputs. A call that fails leaves the state as it was."""
        try:
            outputs = run(self._inputs_for(given))
        except DataError as error:
            if self._values and " samples, but " in str(error):
                raise DataError(f"{error}; call reset() to change the number of streams") from None
            raise
        model, values = self.interface.model, {}
        for reader, writer in self._places.items():
            before, after, array = model.inputs[reader], model.outputs[writer], outputs[writer]
            is_same = same_type(before, after)
            values[reader] = array.copy() if is_same else widen(array, after.quantization)
        self._values = values
        return outputs[: len(self._own.model.outputs)]

    def _inputs_for(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """State that the caller gives goes before what is remembered."""
        own = self._own.model.inputs
        values = self._own.with_gaps(given[0] if len(given) == 1 else given, own, self._own.given)
        inputs = arrays.one_each(values, own, "input")
        inputs += [None] * (len(self.interface.model.inputs) - len(own))
        return tuple(self._values.get(i) if x is None else x for i, x in enumerate(inputs))
