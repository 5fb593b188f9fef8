"""The tensors in training, and their way from a model and back into it."""

from collections.abc import Iterator, Mapping

import numpy as np

from circlet.compiler import StateLayout
from circlet.int8.ranges import Ranges, with_quantizations
from circlet.ir import FLOAT32, Array, Model, Quantization, Tensor
from circlet.ir.blocks import Store, block_indices
from circlet.ir.storage import real_values
from circlet.passes.adapters import Adapter
from circlet.passes.variables import Variables, make_variable
from circlet.training.selection import Selection


class Trained:
    def __init__(self, model: Model, selection: Selection) -> None:
        self._model, self._selection = model, selection
        variables: dict[Tensor, Tensor | Adapter] = {}
        self.tensors: tuple[Tensor, ...] = ()
        """As callers see them: whole weights of the model, the parts of adapters, and ranges."""
        in_state: list[Tensor] = []
        for weight, adapter in selection.items():
            variable = variables[weight] = adapter or make_variable(model.graph, weight)
            self.tensors += adapter.parts if adapter else (weight,)
            in_state += variable.variables if isinstance(variable, Adapter) else (variable,)
        self._ranges = Ranges(model.graph, selection)
        self.variables = Variables(variables, self._ranges.simulation)
        self.layout = StateLayout(in_state, self._ranges.tensor)
        self.tensors += tuple(filter(None, [self._ranges.tensor]))

    def first_values(self, seed: int) -> Iterator[tuple[str, Array]]:
        for index, (weight, adapter) in enumerate(self._selection.items()):
            if adapter:
                rng = np.random.default_rng([seed, index])
                names = [part.name for part in adapter.parts]
                yield from zip(names, adapter.first_values(rng), strict=True)
            else:
                yield weight.name, real_values(weight)
        if self._ranges.tensor:
            yield self._ranges.tensor.name, self._ranges.first_values()

    def quantizations(self, values: Mapping[str, Array]) -> dict[str, Quantization]:
        """The activations whose scales have moved, by name."""
        ranges = self._ranges.tensor
        return self._ranges.quantizations(values[ranges.name]) if ranges else {}

    def model_with(self, values: Mapping[str, Array]) -> Model:
        """It takes copies, which are on disk if they are large."""
        weights, store = {}, Store(weight.size * FLOAT32.itemsize for weight in self._selection)
        for weight, adapter in self._selection.items():
            if adapter:
                parts = [values[part.name] for part in adapter.parts]
                blocks = (adapter.merged(index, *parts) for index in block_indices(weight.shape))
                weights[weight] = store.add(blocks, weight.shape, FLOAT32)
            else:
                weights[weight] = store.copy(values[weight.name])
        model, moved = self._model.with_weights(weights), self.quantizations(values)
        return with_quantizations(model, moved) if moved else model
