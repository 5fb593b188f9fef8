"""The ones and zeros that an exporter gives a normalization without weights.

A freshly initialized normalization holds the same values, so the file must also show that these
were no parameters of the exported module.
"""

import re
from collections.abc import Mapping

from circlet.formats.onnx.messages import GraphProto
from circlet.ir import Tensor

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
SPREADING = ("Expand", "CastLike", "Cast", "Unsqueeze", "Reshape", "Identity")


def _made_by_exporter(graph: GraphProto, stored: Mapping[str, Tensor]) -> set[str]:
    initializers = {tensor.name for tensor in graph.initializer}
    # Some converters keep every weight in a Constant node.
    has_weights_apart = any(stored[name].rank > 1 for name in initializers)
    made = set(stored) - initializers if has_weights_apart else set()
    signature = next((str(p.value) for p in graph.metadata_props if p.key == SIGNATURE), "")
    parameters = set(re.findall(r"PARAMETER target='([^']*)'", signature))
    for value in graph.value_info if parameters else ():
        for entry in value.metadata_props:
            sources = re.findall(r"'([^']*)'", str(entry.value))
            if entry.key == FOLDED_FROM and parameters.isdisjoint([value.name, *sources]):
                made.add(value.name)
    return made


def neutral_constants(graph: GraphProto, stored: Mapping[str, Tensor]) -> list[Tensor]:
    behind = {name: stored[name] for name in _made_by_exporter(graph, stored) if name in stored}
    normalized: set[str] = set()
    found = []

    def is_filled(name: str, value: int) -> bool:
        tensor = behind.get(name)
        if tensor is None or tensor.data is None or tensor.dtype.kind != "f":
            return False
        return bool((tensor.data == value).all())

    for node in graph.node:
        inputs = list(node.input)
        follows_norm = not normalized.isdisjoint(inputs)
        neutral: list[tuple[str, int]] = []
        if node.op_type in SPREADING and inputs:
            if inputs[0] in behind:
                behind |= dict.fromkeys(node.output, behind[inputs[0]])
            if inputs[0] in normalized:
                normalized.update(node.output)
        elif str(node.op_type).endswith("Normalization"):
            neutral = list(zip(inputs[1:], (1, 0), strict=False))
        elif node.op_type in ("Mul", "Add") and follows_norm:
            # PyTorch spells GroupNorm's scale and shift as operators of their own.
            value = int(node.op_type == "Mul")
            neutral = [(name, value) for name in inputs if name not in normalized]
        if neutral and all(is_filled(name, value) for name, value in neutral if name):
            found += [behind[name] for name, _ in neutral if name]
            normalized.update(node.output)
    return found
