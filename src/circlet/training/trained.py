"""The tensors in training, and their way from a model and back into it."""

from collections.abc import Iterator, Mapping

import numpy as np

from circlet.compiler import StateLayout
from circlet.ir import Array, Model, Tensor
from circlet.ir.storage import real_values
from circlet.passes.adapters import Adapter
from circlet.passes.variables import make_variable
from circlet.training.selection import Selection


class Trained:
    def __init__(self, model: Model, selection: Selection) -> None:
        self._model, self._selection = model, selection
        self.variables: dict[Tensor, Tensor | Adapter] = {}
        self.tensors: tuple[Tensor, ...] = ()
        """As callers see them: whole weights of the model, and the parts of adapters."""
        in_state: list[Tensor] = []
        for weight, adapter in selection.items():
            variable = self.variables[weight] = adapter or make_variable(model.graph, weight)
            self.tensors += adapter.parts if adapter else (weight,)
            in_state += variable.variables if isinstance(variable, Adapter) else (variable,)
        self.layout = StateLayout(in_state)

    def first_values(self, seed: int) -> Iterator[tuple[str, Array]]:
        for index, (weight, adapter) in enumerate(self._selection.items()):
            if adapter:
                rng = np.random.default_rng([seed, index])
                names = [part.name for part in adapter.parts]
                yield from zip(names, adapter.first_values(rng), strict=True)
            else:
                yield weight.name, real_values(weight)

    def model_with(self, values: Mapping[str, Array]) -> Model:
        weights = {}
        for weight, adapter in self._selection.items():
            if adapter:
                weights[weight] = adapter.merged(*(values[part.name] for part in adapter.parts))
            else:
                weights[weight] = values[weight.name]
        return self._model.with_weights(weights)
