"""Matrix products."""

import math
from collections import Counter
from collections.abc import Sequence

from circlet.formats.onnx.emitter import Emitter, translates
from circlet.ir import Tensor
from circlet.ops.registry import require

Labelled = tuple[Tensor, list[str]]
"""An operand of Einsum, with a label for each axis."""


def dense(e: Emitter, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weights.T + bias, on the last axis."""
    require(x.shape[-1:] == weights.shape[1:], f"{x.shape} does not fit weights {weights.shape}")
    return e.op("FULLY_CONNECTED", x, weights, bias, keep_num_dims=x.rank != 2)


@translates("MatMul")
def matmul(e: Emitter, a: Tensor, b: Tensor) -> Tensor:
    require(a.rank and b.rank, "it cannot multiply a scalar")
    if b.rank == 1:
        return e.reshape(matmul(e, a, e.unsqueeze(b, 1)), a.shape[:-1])
    if a.rank == 1:
        return e.reshape(matmul(e, e.unsqueeze(a, 0), b), (*b.shape[:-2], b.shape[-1]))
    if b.rank == 2 and b not in e.varying:
        return dense(e, a, e.transpose(b, (1, 0)))
    return e.op("BATCH_MATMUL", a, b)


@translates("Gemm")
def gemm(
    e: Emitter,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.rank and b.rank == 2, f"{a.shape} and {b.shape} are not matrices")
    rows = e.move_axis(a, -2, -1) if transA else a
    weights = b if transB else e.transpose(b, (1, 0))
    if c is None or beta == 0:
        return e.scaled(dense(e, rows, weights), alpha)
    is_bias = c.shape[-1:] == weights.shape[:1] == (c.size,)
    if is_bias and alpha == beta == 1:
        return dense(e, rows, weights, e.reshape(c, (c.size,)))
    if is_bias:
        e.mark(c, "bias")
    return e.add(e.scaled(dense(e, rows, weights), alpha), e.scaled(c, beta))


def _labels(term: str, rank: int) -> list[str]:
    """The axes under an ellipsis are labelled by their distance from its end."""
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    require(hidden == 0 or (ellipsis and hidden > 0), f"{term!r} does not fit rank {rank}")
    return [*before, *(f".{distance}" for distance in range(hidden, 0, -1)), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(left.split(","), operands, strict=True)]
    counts = Counter(label for term in terms for label in term)
    hidden = sum(label.startswith(".") for label in counts)
    if not arrow:
        once = [label for label in counts if counts[label] == 1 and not label.startswith(".")]
        right = "..." + "".join(sorted(once))
    rank = len(right) - 3 + hidden if "..." in right else len(right)
    return terms, _labels(right, rank)


def _arranged(e: Emitter, operand: Labelled, order: Sequence[str]) -> Tensor:
    x, labels = operand
    return e.transpose(x, [labels.index(label) for label in order])


def _without_repeats(e: Emitter, operand: Labelled) -> Labelled:
    """Take the diagonal wherever a label appears twice."""
    x, labels = operand
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        pair = [axis for axis, other in enumerate(labels) if other == label][:2]
        rest = [axis for axis in range(x.rank) if axis not in pair]
        size = x.shape[pair[0]]
        x = e.transpose(x, [*rest, *pair])
        flat = e.reshape(x, (*x.shape[:-2], size * size))
        x = e.take(flat, {len(rest): range(0, size * size, size + 1)})
        labels = [*(labels[axis] for axis in rest), label]
    return x, labels


def _summed_down_to(e: Emitter, operand: Labelled, needed: set[str]) -> Labelled:
    x, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return e.reduce("SUM", x, axes, keep=False), [label for label in labels if label in needed]


def _contract(e: Emitter, a: Labelled, b: Labelled, needed: set[str]) -> Labelled:
    """One batched matrix product, which sums over the shared labels that are not `needed`."""
    a, b = _summed_down_to(e, a, needed | set(b[1])), _summed_down_to(e, b, needed | set(a[1]))
    sizes: dict[str, int] = {}
    for x, labels in (a, b):
        for label, size in zip(labels, x.shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    batch = [label for label in a[1] if label in b[1] and label in needed]
    depth = [label for label in a[1] if label in b[1] and label not in needed]
    rows = [label for label in a[1] if label not in b[1]]
    columns = [label for label in b[1] if label not in a[1]]

    def matrices(operand: Labelled, *groups: list[str]) -> Tensor:
        order = [label for group in (batch, *groups) for label in group]
        x = e.broadcast(_arranged(e, operand, order), [sizes[label] for label in order])
        merged = (batch, *groups) if batch else groups
        return e.reshape(x, [math.prod(sizes[label] for label in group) for group in merged])

    product = matmul(e, matrices(a, rows, depth), matrices(b, depth, columns))
    labels = [*batch, *rows, *columns]
    return e.reshape(product, [sizes[label] for label in labels]), labels


@translates("Einsum")
def einsum(e: Emitter, *operands: Tensor, equation: str) -> Tensor:
    terms, wanted = _parse(equation, operands)
    result, *rest = (_without_repeats(e, pair) for pair in zip(operands, terms, strict=True))
    while rest:
        operand = rest.pop(0)
        needed = {*wanted, *(label for _, labels in rest for label in labels)}
        result = _contract(e, result, operand, needed)
    return _arranged(e, _summed_down_to(e, result, set(wanted)), wanted)
