"""Attention: a product, perhaps scaled and masked, a softmax, and a second product."""

import math
from typing import NamedTuple

from circlet.compiler.patterns.attention_choice import LARGE_SQUARE, AttentionShape, query_parts
from circlet.compiler.patterns.causal_masks import CausalMasks
from circlet.compiler.patterns.surroundings import Surroundings, both_orders
from circlet.ir import Node, Shape, Tensor
from circlet.ops import Builder, traits_of
from circlet.ops.attention import attend

MOST_STEPS = 16
"""Between the first product and the softmax. Bounding them keeps the search linear."""
MOST_AXES = 6


class _Scores(NamedTuple):
    product: Node
    is_flipped: bool = False
    """The product has a row for each key."""
    steps: tuple[tuple[Node, Tensor], ...] = ()
    """Those that scale, cap or mask it, in order, each with the operand that holds the scores."""


class _Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scale: Tensor
    bias: Tensor | None
    keep: Tensor | None
    cap: float
    has_fixed_masks: bool


def _flipped(g: Builder, x: Tensor, flips: bool = True) -> Tensor:
    return g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if flips else x


def _flips(node: Node) -> bool:
    rank = node.output.rank
    return node.op == "transpose" and node.attrs["permutation"] == (
        *range(rank - 2),
        rank - 1,
        rank - 2,
    )


def _private_source(s: Surroundings, tensor: Tensor) -> Node | None:
    """What made it, before any reshapes, if nothing else reads it on the way."""
    while s.graph.sole_consumer(tensor):
        node = s.graph.producers.get(tensor)
        if node is None or node.op != "reshape":
            return node
        tensor = node.operands[0]
    return None


def _scaled_operand(s: Surroundings, node: Node) -> Tensor | None:
    """x, if the node multiplies it by a fixed number."""
    if node.op == "affine":
        return node.operands[0] if node.attrs["beta"] == 0 else None
    if node.op == "div":
        return node.operands[0] if s.is_setting(node.operands[1]) else None
    pairs = both_orders(node) if node.op == "mul" else ()
    return next((x for x, factor in pairs if s.is_setting(factor)), None)


def _other(node: Node, operand: Tensor) -> Tensor:
    return node.operands[1] if node.operands[0] is operand else node.operands[0]


def _scale_like(g: Builder, node: Node, x: Tensor, value: Tensor) -> Tensor:
    """Does to `value` what the node does to x."""
    if node.op == "affine":
        return g.affine(value, node.attrs["alpha"])
    return g.emit(node.op, value, g.reshape(_other(node, x), ()))


def _scores(s: Surroundings, tensor: Tensor, steps: int = MOST_STEPS) -> _Scores | None:
    node = _private_source(s, tensor)
    if node is None or not steps:
        return None
    if node.op == "matmul":
        return _Scores(node)
    if _flips(node):
        found = _scores(s, node.operands[0], steps - 1)
        if found is None or found.product.output.shape[-2:] != node.operands[0].shape[-2:]:
            return None
        is_masked = any(_scaled_operand(s, step) is None for step, _ in found.steps)
        return None if is_masked else found._replace(is_flipped=not found.is_flipped)
    if node.op == "add":
        candidates = [x for x, mask in both_orders(node) if mask not in s.learning]
    elif node.op == "sub":
        candidates = node.operands[:1] if node.operands[1] not in s.learning else []
    elif node.op in ("pass_between", "tanh"):
        candidates = node.operands[:1]
    else:
        candidates = list(filter(None, [_scaled_operand(s, node)]))
    for x in candidates:
        if x.size == node.output.size and (found := _scores(s, x, steps - 1)):
            return found._replace(steps=(*found.steps, (node, x)))
    return None


def _is_nan_test(s: Surroundings, test: Tensor, x: Tensor) -> bool:
    negation = s.source(s.behind(test, "retype"), "affine")
    if negation is None or (negation.attrs["alpha"], negation.attrs["beta"]) != (-1, 1):
        return False
    comparison = s.source(s.behind(negation.operands[0], "retype"), "equal")
    return comparison is not None and comparison.operands == [x, x]


def _zeroing(s: Surroundings, node: Node) -> Node | None:
    """What keeps x where a test is false, if the node ends where(test, 0, x)."""
    for first, second in both_orders(node) if node.op == "add" else ():
        filled, kept = s.source(first, "pass_between"), s.source(second, "pass_between")
        if filled is None or kept is None or not s.graph.sole_consumer(second):
            continue
        zero = s.behind(filled.operands[0])
        is_zero = s.is_setting(zero) and zero.data is not None and not zero.data.any()
        keeps_numbers = kept.attrs["alpha"] < 0 < kept.attrs["beta"] <= 1
        if is_zero and keeps_numbers and kept.operands[0].size == node.output.size:
            return kept
    return None


def _guarded(s: Surroundings, node: Node) -> Tensor | None:
    """x, if the node ends where(isnan(x), 0, x), which PyTorch puts after attention's softmax."""
    kept = _zeroing(s, node)
    if kept is None or not _is_nan_test(s, kept.operands[1], x := kept.operands[0]):
        return None
    return x if len(s.graph.consumers[x]) == 3 and x not in s.graph.outputs else None


def _emptying(s: Surroundings, weights: Tensor) -> Node | None:
    """What zeroes whole rows of them, as ONNX's Attention does for queries that see no key."""
    node = s.graph.producers.get(weights) if s.graph.sole_consumer(weights) else None
    kept = node and _zeroing(s, node)
    return kept if kept and kept.operands[1].shape[-1:] == (1,) else None


def _softmax(s: Surroundings, weights: Tensor) -> tuple[Node, bool] | None:
    """The softmax that gives them, and whether NaN is zeroed after it."""
    node = _private_source(s, weights)
    guarded = node and _guarded(s, node)
    if guarded:
        before = s.source(guarded, "reshape")
        node = _private_source(s, before.operands[0]) if before else s.graph.producers.get(guarded)
    return (node, bool(guarded)) if node and node.op == "softmax" else None


def _unscaled(s: Surroundings, g: Builder, x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Queries or keys without their fixed factors, and the scale with those."""
    moves: list[Node] = []
    source, kept = x, 0
    while node := s.graph.producers.get(x):
        if traits_of(node.op).changes_layout or node.op == "broadcast":
            moves.append(node)
            x = node.operands[0]
        elif plain := _scaled_operand(s, node):
            scale = _scale_like(g, node, plain, scale)
            moves.append(Node("reshape", (plain,), (x,), {"shape": x.shape}))
            x = source = plain
            kept = len(moves)
        else:
            break
    for move in reversed(moves[:kept]):
        source = g.emit(move.op, source, **move.attrs)
    return source, scale


def _with_heads(g: Builder, x: Tensor, own: Shape, heads: Shape) -> Tensor:
    """x broadcasts to the leading axes `own`, which are a reshape of `heads`."""
    matrix = (1, 1, *x.shape)[-2:]
    if own == heads:
        return g.reshape(x, (*x.shape[:-2], *matrix))
    if x.size == math.prod(matrix):
        return g.reshape(x, matrix)
    return g.reshape(g.broadcast(x, (*own, *matrix)), (*heads, *matrix))


def _in_parts(g: Builder, x: Tensor, parts: int) -> Tensor:
    """With one more axis of heads, along which its rows are cut."""
    own = parts if x.shape[-2] > 1 else 1
    return g.reshape(x, (*x.shape[:-2], own, x.shape[-2] // own, x.shape[-1]))


def _operands(
    s: Surroundings, g: Builder, found: _Scores, v: Tensor, v_heads: Shape
) -> _Operands | None:
    product = found.product
    a, b = product.operands
    (q, scale), own = _unscaled(s, g, a, g.scalar(1)), product.output.shape[:-2]
    k, scale = _unscaled(s, g, b, scale)
    q, k = (
        _flipped(g, q, product.attrs["transpose_a"]),
        _flipped(g, k, not product.attrs["transpose_b"]),
    )
    q, k = (k, q) if found.is_flipped else (q, k)
    square = q.shape[-2], k.shape[-2]
    others = [(node, x) for node, x in found.steps if _scaled_operand(s, node) is None]
    masks = [(node, x) for node, x in others if node.op != "tanh"]
    masking = [node.output.shape for node, _ in masks]
    if any(shape[-2:] != square for shape in masking):
        return None
    heads = masking[0][:-2] if masking else own
    bias = keep = before_cap = None
    for node, x in found.steps:
        if _scaled_operand(s, node):
            scale, bias = _scale_like(g, node, x, scale), bias and _scale_like(g, node, x, bias)
            continue
        if node.op == "tanh":
            if bias or keep or before_cap:
                return None
            before_cap, scale = scale, g.scalar(1)
            continue
        mask = _with_heads(g, _other(node, x), node.output.shape[:-2], heads)
        if node.op == "pass_between":
            keep = g.emit(node.op, keep or g.scalar(1), mask, **node.attrs)
            bias = bias and g.emit(node.op, bias, mask, **node.attrs)
        else:
            mask = g.affine(mask, -1) if node.op == "sub" else mask
            bias = g.add(bias, mask) if bias else mask
    cap = g.value(scale) if before_cap else None
    if before_cap and not cap:
        return None
    q, k = (_with_heads(g, x, own, heads) for x in (q, k))
    v, are_fixed = _with_heads(g, v, v_heads, heads), all(_other(*m) not in s.data for m in masks)
    return _Operands(q, k, v, before_cap or scale, bias, keep, float(cap or 0), are_fixed)


def _emit(
    g: Builder, operands: _Operands, parts: int, zeroes_nan: bool, masks: CausalMasks
) -> Tensor:
    q, k, v, scale, bias, keep, cap, has_fixed_masks = operands
    queries, keys = q.shape[-2], k.shape[-2]
    # The flag cannot say where a part of the queries begins, so a small mask serves those.
    may_flag = has_fixed_masks and (parts == 1 or queries * keys >= LARGE_SQUARE)
    if bias and may_flag and (window := masks.window(bias, keep, queries, keys)):
        window = window if window < keys else 0
        return attend(g, q, k, v, scale, is_causal=True, window=window, cap=cap)
    if parts > 1:
        q, k, v = _in_parts(g, q, parts), _in_parts(g, k, 1), _in_parts(g, v, 1)
        bias, keep = (mask and _in_parts(g, mask, parts) for mask in (bias, keep))
    return attend(g, q, k, v, scale, bias, keep, cap=cap, zeroes_nan=zeroes_nan)


def attention(s: Surroundings, g: Builder, node: Node, masks: CausalMasks) -> Tensor | None:
    """The node is the second product, which may also be that of both operands transposed."""
    if node.op != "matmul" or node.output.rank > MOST_AXES:
        return None
    flips = node.attrs["transpose_a"], not node.attrs["transpose_b"]
    for index, (weights, values) in enumerate(both_orders(node)):
        if flips[index]:
            turn = s.graph.producers.get(weights) if s.graph.sole_consumer(weights) else None
            if turn is None or not _flips(turn):
                continue
            weights = turn.operands[0]
        emptying = _emptying(s, weights)
        last = _softmax(s, emptying.operands[0] if emptying else weights)
        found = last and _scores(s, last[0].operands[0])
        if last is None or found is None:
            continue
        scores, heads = found.product.output, node.output.shape[:-2]
        queries, keys = scores.shape[-2:][:: -1 if found.is_flipped else 1]
        fits = weights.shape[-2:] == (queries, keys) and last[0].output.shape[-1] == keys
        fits = fits and math.prod(heads) * queries * keys == scores.size
        has_depth = all(x.size for x in found.product.operands)
        if not (fits and has_depth and scores.rank <= MOST_AXES):
            continue
        v = _flipped(g, values, not flips[1 - index])
        operands = _operands(s, g, found, v, heads)
        if operands is None:
            continue
        depth = (operands.q.shape[-1] + v.shape[-1]) // 2
        shape = AttentionShape(math.prod(heads), queries, keys, depth)
        if parts := query_parts(shape, node.output in s.learning, s.options):
            y = _emit(g, operands, parts, last[1] or bool(emptying), masks)
            y = g.reshape(y, (*heads, queries, v.shape[-1]))
            if emptying:
                y = g.emit(emptying.op, y, emptying.operands[1], **emptying.attrs)
            return _flipped(g, y, index == 1)
    return None
