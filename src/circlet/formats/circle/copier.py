"""A tracer that also takes a file's own nodes, whose tensors may be quantized."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from circlet.ir import FLOAT32, Node, Tensor, has_grid
from circlet.ir.loop import like
from circlet.ops import COMPOSITES, traits_of
from circlet.ops.registry import require
from circlet.ops.tracing import Tracer, float_twin
from circlet.support.errors import ModelError, UnsupportedError


class Copier(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self._reals: dict[Tensor, Tensor] = {}

    def _twin(self, tensor: Tensor) -> Tensor:
        if tensor not in self._twins:
            self._twins[tensor] = float_twin(tensor)
        return self._twins[tensor]

    def _enter_loop(self, changing: Sequence[Tensor]) -> None:
        self._twins.update({tensor: float_twin(like(tensor)) for tensor in changing})

    def op_all(
        self, op: str, *inputs: Tensor | None, name: str = "", **attrs: Any
    ) -> tuple[Tensor, ...]:
        outputs, traits = super().op_all(op, *inputs, name=name, **attrs), traits_of(op)
        data = inputs[traits.data_input] if traits.keeps_values else None
        if data and data.quantization:
            if data.quantization.scale.size > 1:
                raise UnsupportedError("it picks from values with a scale for each channel")
            for output in outputs:
                output.dtype, output.quantization = data.dtype, data.quantization
        return outputs

    def _inferred(self, node: Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        if node.op not in COMPOSITES:
            raise UnsupportedError(f"it contains {node.op}")
        try:
            twins = self._shadow.emit_all(
                node.op, [x and self._twin(x) for x in inputs], node.attrs
            )
            require(len(twins) == len(node.outputs), f"it must have {len(twins)} output(s)")
        except ModelError as error:
            raise type(error)(f"{node.describe()}: {error}") from None
        return twins

    def repeat(self, node: Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        """The copy keeps the node's options, and the types and scales of its results."""
        twins = self._inferred(node, inputs)
        outputs = tuple(map(resized, node.outputs, twins))
        self._twins.update(zip(outputs, twins, strict=True))
        self.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs))
        return outputs

    def repeat_as_declared(self, node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """A node that cannot run is taken at its word. It is reported if anything needs it."""
        try:
            return self.repeat(node, inputs)
        except ModelError:
            outputs = tuple(map(replace, node.outputs))
            self.nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs))
            return outputs

    def as_real(self, x: Tensor) -> Tensor:
        if not has_grid(x):
            return x
        if x in self._reals:
            return self._reals[x]
        return self.add_node("DEQUANTIZE", [x], [Tensor(x.name, x.shape, FLOAT32)])

    def on_grid_of(self, declared: Tensor, x: Tensor) -> Tensor:
        """Undoes `as_real` exactly."""
        if not has_grid(declared) or has_grid(x):
            return x
        steps = self.add_node("QUANTIZE", [x], [resized(declared, x)])
        self._reals[steps] = x
        return steps


def resized(declared: Tensor, other: Tensor) -> Tensor:
    """A new tensor. Some files declare no shape for what a loop or a branch computes."""
    unknown = declared.unknown_axes if declared.rank == other.rank else ()
    return replace(declared, shape=other.shape, unknown_axes=unknown)
