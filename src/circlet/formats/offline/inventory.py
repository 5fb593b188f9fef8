"""A model's constants under the names that weights files use, also those outside its graph."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from circlet.formats.circle import rebinding
from circlet.formats.circle.document import document_of, place_of
from circlet.formats.offline.selection import removable_weights
from circlet.ir import Model, Tensor
from circlet.ir.offline import missing_weights
from circlet.ops.layers import model_of

SCALE, ZERO_POINT = ":scale", ":zero_point"
"""After a quantized weight's name."""


def _qualified(subgraph: int, name: str) -> str:
    return f"subgraph {subgraph}/{name}"


class Inventory:
    def __init__(self, model: Model) -> None:
        self._model, self._circle = model, document_of(model)
        source = model.source
        self._onnx = source.document if source and source.format == "onnx" else None
        self.own = {tensor.name: tensor for tensor in model.graph.tensors if tensor.is_constant}
        self.structural: Collection[str] = self._onnx.structural if self._onnx else ()
        self.has_other_subgraphs = bool(self._circle and self._circle.has_other_subgraphs)

    @cached_property
    def _others(self) -> dict[int, rebinding.Subgraph]:
        if self._circle is None or not self.has_other_subgraphs:
            return {}
        return rebinding.other_subgraphs(self._circle, self._model.graph)

    def _file_name(self, name: str) -> str:
        """With several subgraphs, it must not depend on the one that was loaded."""
        if self._circle and self.has_other_subgraphs:
            return _qualified(self._circle.main, name)
        return name

    def _unused(self) -> list[Tensor]:
        """The file's constants that the graph does not need. A weights file may have them."""
        if self._onnx:
            tensors = list(self._onnx.stored.values())
        else:
            tensors = self._circle.main_tensors() if self._circle else []
        if self._model.restructured:
            # One with values may have been folded into others, so that new values would be lost.
            tensors = [tensor for tensor in tensors if tensor.is_offline]
        return [tensor for tensor in tensors if tensor.is_constant and tensor.name not in self.own]

    @cached_property
    def _further(self) -> dict[str, Tensor]:
        local = {tensor.name: tensor for tensor in self._unused()} | self.own
        found = local | {self._file_name(name): tensor for name, tensor in local.items()}
        inlined = {place_of(tensor): tensor for tensor in self.own.values()}
        for number, subgraph in self._others.items():
            for tensor in subgraph.constants:
                found[_qualified(number, tensor.name)] = inlined.get(place_of(tensor), tensor)
        return found

    def find(self, name: str) -> Tensor | None:
        return self.own.get(name) or self._further.get(name)

    def removable(self) -> dict[str, Tensor]:
        saves_unused = self._circle and not self._model.restructured
        own = removable_weights(
            self._model, self._unused() if saves_unused else (), self.structural
        )
        found = {self._file_name(tensor.name): tensor for tensor in own}
        # A decomposition's constants are in the graph, and in their own subgraph as well.
        inlined = {place_of(tensor) for tensor in own}
        for number, (graph, constants) in self._others.items():
            chosen = set(removable_weights(model_of(graph), constants))
            for tensor in constants:
                if tensor in chosen or place_of(tensor) in inlined:
                    found[_qualified(number, tensor.name)] = tensor
        return found

    def missing(self) -> list[str]:
        names = [tensor.name for tensor in missing_weights(self._model.graph)]
        for number, subgraph in self._others.items():
            names += [_qualified(number, tensor.name) for tensor in missing_weights(subgraph.graph)]
        return names

    def model_with(self, changes: Mapping[Tensor, Tensor]) -> Model:
        model = self._model.with_tensors(changes)
        if model.source and self._circle:
            document = rebinding.with_constants(self._circle, changes.values())
        elif model.source and self._onnx:
            document = self._onnx.with_constants(changes.values())
        else:
            return model
        return replace(model, source=replace(model.source, document=document))
