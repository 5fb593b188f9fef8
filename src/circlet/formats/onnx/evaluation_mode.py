"""Switching a file that was exported in training mode to evaluation mode.

The graph itself is changed, and not only its translation, so that a runtime computes from the saved
file what was trained.
"""

from collections.abc import Collection

from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import GraphProto, NodeProto
from circlet.ir import Array


class _Switch:
    def __init__(self, graph: GraphProto, apart: Collection[str]) -> None:
        self._apart, self._stored = apart, protos.stored_tensors(graph)
        self._read = {name for node in graph.node for name in protos.names_read(node)}
        self._read.update(value.name for value in graph.output)
        # Exporters keep one of several equal tensors, and copy it.
        self._originals: dict[str, str] = {}
        for node in graph.node:
            if protos.is_standard(node, "Identity") and node.input and node.output:
                self._originals[node.output[0]] = self._original(node.input[0])

    def _original(self, name: str) -> str:
        return self._originals.get(name, name)

    def _value(self, name: str) -> Array | None:
        name = self._original(name)
        if name not in self._stored or name in self._apart:
            return None
        return protos.array_of(self._stored[name])

    def freeze_statistics(self, node: NodeProto) -> list[str] | None:
        """The values that the node no longer mentions, or None if it stays as it is."""
        updates = [name for name in node.output[1:] if name]
        if not (updates or protos.attribute(node, "training_mode", 0)):
            return None
        has_statistics = all(self._original(name) in self._stored for name in node.input[3:])
        if not has_statistics or self._read.intersection(updates):
            return None
        del node.output[1:]
        for attribute in node.attribute:
            if attribute.name == "training_mode":
                attribute.i = 0
        return updates

    def stop_dropping(self, node: NodeProto) -> list[str] | None:
        """As `freeze_statistics`."""
        if len(node.input) != 3:
            return None
        _, rate_name, switch_name = node.input
        rate, switch = self._value(rate_name), self._value(switch_name)
        if switch is None or not switch.any() or (rate is not None and not rate.any()):
            return None
        del node.input[2]
        return [switch_name]


def switch_to_evaluation(graph: GraphProto, apart: Collection[str]) -> bool:
    """Whether any node was in training mode. `apart` names the tensors that hold no bytes."""
    switch = _Switch(graph, apart)
    edits = {"BatchNormalization": switch.freeze_statistics, "Dropout": switch.stop_dropping}
    results = [edits[n.op_type](n) for n in graph.node if protos.is_standard(n, *edits)]
    dropped = [names for names in results if names is not None]
    if dropped:
        protos.remove_unused(graph, {name for names in dropped for name in names})
    return bool(dropped)
