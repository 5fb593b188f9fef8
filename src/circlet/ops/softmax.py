"""Softmax and cross-entropy, along the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT32, Array, Node, Shape, Tensor
from circlet.kernels import KernelCall
from circlet.ops.builder import Builder
from circlet.ops.reduction import fold
from circlet.ops.registry import Context, Epilogue, Primitive, composite, primitive, require
from circlet.ops.traits import Traits

FLOPS_PER_LOGIT = 16


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _label_rows(labels: Array, logits: Array) -> Array:
    if labels.dtype.kind == "f":
        return labels
    return np.asarray(labels == np.arange(logits.shape[-1]), logits.dtype)


class RowWise(Primitive):
    """Runs as the kernel of its own name, on each row of the first input."""

    inputs: tuple[str, ...]
    """What its kernel calls them."""
    kernel: str | None = None
    """If that has another name."""

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        logits = node.operands[0]
        return logits.size % (samples * logits.shape[-1]) == 0

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        logits = node.operands[0]
        sparse = any(tensor.dtype == INT32 for tensor in node.operands)
        params = {"classes": logits.shape[-1], "sparse": int(sparse)}
        operands = epilogue.plain_operands(node, *self.inputs)
        rows, flops = logits.size // logits.shape[-1], FLOPS_PER_LOGIT * logits.size
        return [KernelCall(self.kernel or node.op, "circlet_rows", params, operands, rows, flops)]


@primitive("softmax")
class Softmax(RowWise):
    inputs = ("x",)

    in_place = True
    traits = Traits(is_softmax=True, squashes=True)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.asarray(np.exp(_log_softmax(arrays[0])))

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        along_output = g.sum(g.mul(dy, node.output), [-1])
        return g.mul(g.sub(dy, along_output), node.output)


@primitive("cross_entropy")
class CrossEntropy(RowWise):
    """(logits, labels) to a loss per row. A label is a row of probabilities, or one int32."""

    inputs = ("logits", "labels")

    def shape(self, node: Node) -> Shape:
        return (*node.operands[0].shape[:-1], 1)

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        logits, labels = arrays
        rows = _label_rows(labels, logits)
        terms = rows * np.where(rows == 0, 0, -_log_softmax(logits))
        return np.asarray(terms.sum(-1, keepdims=True))

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return g.emit("cross_entropy_gradient", *node.operands, dy) if index == 0 else None

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        return g.emit(node.op, *inputs) if all(stacked) else None


@primitive("cross_entropy_gradient")
class CrossEntropyGradient(RowWise):
    inputs = ("logits", "labels", "dy")

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        logits, labels, dy = arrays
        rows = _label_rows(labels, logits)
        return np.asarray(dy * (np.exp(_log_softmax(logits)) * rows.sum(-1, keepdims=True) - rows))


@primitive("token_loss")
class TokenLoss(CrossEntropy):
    """Cross-entropy, but 0 where a label is negative. The compiler turns it, and the layer that
    makes the logits, into a loop over chunks of rows, in which no label is negative."""

    kernel = "cross_entropy"

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return g.emit("token_loss_gradient", *node.operands, dy) if index == 0 else None


@primitive("token_loss_gradient")
class TokenLossGradient(CrossEntropyGradient):
    kernel = "cross_entropy_gradient"
    in_place = True


@primitive("likeliest_token")
class LikeliestToken(CrossEntropy):
    """As `token_loss`, but it gives the place of each row's highest logit, as a float."""

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return np.where(arrays[1] < 0, 0, arrays[0].argmax(-1, keepdims=True)).astype(FLOAT32)


@primitive("known_slope")
class KnownSlope(Primitive):
    """(y, x, slope) gives y, which has a value for each row of x, and that slope along the row."""

    is_view = True

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return arrays[0]

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor | None:
        return g.mul(node.operands[2], dy) if index == 1 else None


@composite(
    "SOFTMAX",
    works_along=(-1,),
    bounds=(0, 1),
    is_softmax=True,
    squashes=True,
    output_grid=(1 / 256, -128),
)
def softmax(g: Builder, x: Tensor, *, beta: float = 1.0) -> Tensor:
    require(x.rank >= 1, "its input is a scalar")
    return g.emit("softmax", g.affine(x, beta))


@composite("LOG_SOFTMAX", works_along=(-1,), is_softmax=True, output_grid=(16 / 256, 127))
def log_softmax(g: Builder, x: Tensor) -> Tensor:
    require(x.rank >= 1 and x.shape[-1], f"its input has the shape {x.shape}")
    shifted = g.sub(x, g.emit("stop_gradient", fold(g, x, [-1], "maximum")))
    return g.sub(shifted, g.emit("log", g.sum(g.emit("exp", shifted), [-1])))
