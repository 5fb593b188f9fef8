"""Writes docs/reference/operators.md from the operator registry."""

import contextlib
import inspect
import sys
from collections import defaultdict
from pathlib import Path

from circlet.formats.circle.schema import OPERATOR_CODES
from circlet.ir import FLOAT32, Graph, Model, Tensor, constant
from circlet.ir.loop import has_loops
from circlet.ir.storage import holds_reals, real_values
from circlet.ops import COMPOSITES, PRIMITIVES, Builder
from circlet.ops.custom import UsersComposite
from circlet.ops.registry import Composite
from circlet.passes.expansion import expand
from circlet.support.errors import UnsupportedError

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "reference" / "operators.md"

INTRODUCTION = """\
# Operators

<!-- Written by tools/generate_operator_docs.py. Edit that, or the operator's docstring. -->

These {count} operators run natively. [ONNX operators](onnx.md) are translated into them.

| Column | Meaning |
|---|---|
| Parameters | The inputs that [train by default](trainable.md), if they are constants |
| Gradient | "yes": for every real-valued input. "stops": it is declared to be zero |

## Rules for all

- Real numbers are computed in float32, unless they are [quantized](int8.md). A `CAST` from float32
  to float32 does nothing, and so passes the gradient.
- Integers run as int32. An overflow, or an index out of range, is a `DataError`.
- Shapes, axes, paddings and the fill value of `PADV2` must follow from constants and input shapes.
- Arithmetic and comparisons broadcast. `CONV_2D` also works in groups.
- At a kink, the ReLU family and `ABS` have the gradient 0.
- In a tie, the gradient goes to the first input of `MAXIMUM` and `MINIMUM`, and to the first
  maximum of a pooling window. `REDUCE_MAX` and `REDUCE_MIN` share it.
- A fused `TANH`, and an activation fused into `CONCATENATION`, are applied as the schema says,
  although LiteRT ignores or refuses them.
- `ERF` and `SOFTPLUS` are Circlet's own. They, and in TFLite those marked "Circle only", are
  [spelled out](converting.md) when a model is saved.
- `WHILE`, `IF` and Flex tensor lists are [translated](formats.md#loops-and-branches) when a file is
  loaded. Other Flex operators, and custom ones that nobody has registered, load and save but do
  not run.
"""

FAMILY_TITLES = {
    "activation": "Activations",
    "candidates": "Top-k and suppression",
    "depthwise": "Convolution",
    "dynamic_range": "Narrow types",
    "logic": "Comparisons and logic",
    "mediapipe": "MediaPipe",
    "movement": "Layout",
    "quantized": "Narrow types",
    "reduction": "Reductions",
    "resize": "Resizing and mirroring",
    "shortlists": "Top-k and suppression",
    "slicing": "Slices and blocks",
    "softmax": "Activations",
    "spectra": "Fourier transforms",
    "unary": "Functions of one value",
}


def passes_gradient(model: Model) -> bool:
    """Whether the gradient rules lead from an output back to any real-valued operand."""
    stored = [t for t in model.graph.tensors if t.is_constant and holds_reals(t)]
    widened = {tensor: constant(real_values(tensor)) for tensor in stored}
    graph = expand(model.graph, widened)
    if has_loops(graph):
        return True  # as its body does
    reached = {tensor for tensor in (*graph.inputs, *widened.values()) if tensor.dtype == FLOAT32}
    g = Builder(graph.nodes)
    for node in (node for node in graph.nodes if node.output.dtype == FLOAT32):
        dy = Tensor("dy", node.output.shape)
        live = [index for index, tensor in enumerate(node.inputs) if tensor in reached]
        with contextlib.suppress(UnsupportedError):  # it refuses to give one
            if any(PRIMITIVES[node.op].gradient(g, node, index, dy) for index in live):
                reached.add(node.output)
    return not reached.isdisjoint(graph.outputs)


def differentiable_operators() -> set[str]:
    """A decomposition needs operands to run on, and the test cases have them for each operator."""
    sys.path.insert(0, str(ROOT / "tests"))
    from support.cases import CASES

    found = {"QUANTIZE", "DYNAMIC_QUANTIZE"}  # straight through
    found |= {"SCAN", "NEXT_STATE"}  # as the body does, and from call to call
    found.add("CANDIDATES")  # to the boxes and the logits
    for case in CASES:
        if case.op not in found and passes_gradient(_only(case.op, case.model())):
            found.add(case.op)
    return found


def _only(op: str, model: Model) -> Model:
    """The model up to its operator `op`."""
    graph = model.graph
    outputs = next(node.outputs for node in graph.nodes if node.op == op)
    if COMPOSITES[op].gives_complex:  # which only runs with what reads it
        return model
    return Model(Graph(graph.inputs, outputs, graph.nodes), {})


def parameters_of(record: Composite) -> str:
    slots = list(inspect.signature(record.decompose).parameters.values())[1:]
    names = [slot.name for slot in slots if slot.kind is slot.POSITIONAL_OR_KEYWORD]
    if all(index < len(names) for index in record.roles):
        return ", ".join(f"{names[index]} ({index})" for index in sorted(record.roles))
    return f"inputs {_as_ranges(sorted(record.roles))}"


def _as_ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    spans = zip(starts, ends, strict=True)
    return ", ".join(str(start) if start == end else f"{start} to {end}" for start, end in spans)


def note_on(op: str, record: Composite) -> str:
    words = (record.decompose.__doc__ or "").replace("|", r"\|").split()
    if op.startswith("CUSTOM:"):
        return " ".join(words)
    if op not in OPERATOR_CODES:
        words.insert(0, "Circlet's own.")
    elif OPERATOR_CODES[op] < 0:
        words.insert(0, "Circle only.")
    return " ".join(words)


def render() -> str:
    differentiable = differentiable_operators()
    built_in = sorted(op for op, each in COMPOSITES.items() if not isinstance(each, UsersComposite))
    families = defaultdict(list)
    for op in built_in:
        record = COMPOSITES[op]
        module = record.decompose.__module__.rpartition(".")[2]
        gradient = "yes" if op in differentiable else "stops"
        cells = (f"`{op}`", parameters_of(record), gradient, note_on(op, record))
        families[FAMILY_TITLES.get(module, module.capitalize())].append(f"| {' | '.join(cells)} |")

    lines = [INTRODUCTION.format(count=len(built_in))]
    for title, rows in sorted(families.items()):
        lines += [f"## {title}", "", "| Operator | Parameters | Gradient | Note |"]
        lines += ["|---|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
