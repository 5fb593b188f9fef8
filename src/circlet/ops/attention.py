"""Attention as one primitive, which never holds the square of its scores. Only a host runs it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from circlet.ir import BOOL, WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import KernelCall, Operand, align, constants
from circlet.kernels.call import LINE_FLOATS, operand_names
from circlet.ops.builder import Builder, broadcast_shape
from circlet.ops.logic import truth
from circlet.ops.registry import (
    Context,
    Epilogue,
    MemoryPolicy,
    Primitive,
    keeps_batch_apart,
    primitive,
    require,
)
from circlet.ops.views import View, shared_axes
from circlet.support.errors import UnsupportedError

QUERY_BLOCK = 64
LEAN_QUERY_BLOCK = 16
LEAST_KEY_BLOCK = 64
KEY_BLOCK = 256
"""Where whole rows of keys take too much."""
ROW_PANELS = 64
"""The scratch that whole rows may take, in the policy's panels. They are worth it even from the
last cache, since the gradient takes five products with them and seven without."""
FLOPS_PER_SCORE = 32
CROWDING_FLOATS = 128
"""As in attention_scores.h, which lengthens rows of a multiple of this by a cache line."""


class _Sizes(NamedTuple):
    heads: Shape
    queries: int
    keys: int
    depth: int
    value_depth: int
    is_capped: bool = False

    def shape_of(self, name: str) -> Shape:
        """Of an operand, once it is broadcast."""
        if name in ("bias", "keep"):
            return (*self.heads, self.queries, self.keys)
        if name == "scale":
            return (*self.heads, 1, 1)
        rows = self.queries if name in ("q", "dq", "out", "dy") else self.keys
        return (*self.heads, rows, self.depth if name[-1] in "qk" else self.value_depth)


def _sizes(shapes: Mapping[str, Shape]) -> _Sizes:
    q, k, v = (shapes[name] for name in "qkv")
    heads = broadcast_shape(*(shape[:-2] for shape in shapes.values()))
    return _Sizes(heads, q[-2], k[-2], q[-1], v[-1])


def scratch_floats(sizes: _Sizes, queries: int, keys: int, lanes: int, is_gradient: bool) -> int:
    """With blocks of so many queries and keys. attention.c divides it up."""

    def row(columns: int) -> int:
        whole = align(columns, lanes)
        return whole if whole % CROWDING_FLOATS else whole + LINE_FLOATS

    depth, value_depth = row(sizes.depth), row(sizes.value_depth)
    shared = keys * (depth + value_depth + queries) + queries * (sizes.depth + lanes)
    if not is_gradient:
        return shared + queries * (value_depth + 3)
    by_query = 2 * depth + value_depth + sizes.value_depth
    own = keys * (depth + value_depth + queries) + queries * by_query
    slopes = keys * queries if sizes.is_capped else 0
    return shared + own + slopes + 3 * row(sizes.queries)


def _blocks(sizes: _Sizes, context: Context, is_gradient: bool) -> tuple[int, int]:
    """How many queries, and how many keys."""
    lanes, panel = context.target.isa.lanes, context.policy.panel_bytes
    is_lean = panel < MemoryPolicy.panel_bytes
    count = math.ceil(sizes.queries / (LEAN_QUERY_BLOCK if is_lean else QUERY_BLOCK))
    queries = align(math.ceil(sizes.queries / count), lanes)
    whole = WORD_BYTES * scratch_floats(sizes, queries, sizes.keys, lanes, is_gradient)
    if whole <= ROW_PANELS * panel and not is_lean:
        return queries, sizes.keys
    return queries, min(sizes.keys, LEAST_KEY_BLOCK if is_lean else KEY_BLOCK)


def gradient_scratch(queries: int, keys: int, depth: int, context: Context) -> int:
    """The floats that each thread needs."""
    sizes = _Sizes((), queries, keys, depth, depth)
    return scratch_floats(sizes, *_blocks(sizes, context, True), context.target.isa.lanes, True)


def _scores(node: Node, given: Mapping[str, Array]) -> tuple[Array, Array | float]:
    """Before any mask; and the slope of their cap."""
    scores, cap = given["scale"] * given["q"] @ given["k"].swapaxes(-1, -2), node.attrs["cap"]
    return (cap * np.tanh(scores), cap * (1 - np.tanh(scores) ** 2)) if cap else (scores, 1.0)


def _weights(node: Node, given: Mapping[str, Array]) -> Array:
    scores, _ = _scores(node, given)
    scores = np.where(given.get("keep", 1) != 0, scores, 0) + given.get("bias", 0)
    if node.attrs["is_causal"]:
        queries, keys = scores.shape[-2:]
        ages = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        scores = np.where((ages >= 0) & (ages < (node.attrs["window"] or keys)), scores, -np.inf)
    terms = np.exp(scores - scores.max(-1, keepdims=True))
    weights = terms / terms.sum(-1, keepdims=True)
    return np.where(np.isnan(weights), 0, weights) if node.attrs["zeroes_nan"] else weights


class _Attending(Primitive):
    """(q, k, v, scale), and then the `masks` that it names. Leading axes are heads, and broadcast.

    The scores are s = scale * q k^T, or with a `cap` that times tanh(s), zeroed where "keep" is 0,
    plus the "bias". If it `is_causal`, the last query sees all keys and each before it one fewer;
    with a `window`, only so many of the last of those. A query that sees none, or only through a
    bias of -infinity, gives NaN as softmax does, or zeros if it `zeroes_nan`.
    """

    reads_views = True

    def _inputs(self, node: Node) -> tuple[str, ...]:
        return ("q", "k", "v", "scale", *node.attrs["masks"])

    def _outputs(self, node: Node) -> tuple[str, ...]:
        return ("out",)

    def _sizes(self, node: Node) -> _Sizes:
        shapes = (tensor.shape for tensor in node.operands)
        return _sizes(dict(zip(self._inputs(node), shapes, strict=True)))

    def shape(self, node: Node) -> Shape:
        return self._sizes(node).shape_of(self._outputs(node)[0])

    def further_shapes(self, node: Node) -> Sequence[Shape]:
        return [self._sizes(node).shape_of(name) for name in self._outputs(node)[1:]]

    def _layout(self, node: Node, views: Sequence[View]) -> tuple[_Sizes, dict[str, Any]] | None:
        """The sizes with the fewest axes of heads, and each operand's strides."""
        named = dict(zip((*self._inputs(node), *self._outputs(node)), views, strict=True))
        sizes = _sizes({name: view.shape for name, view in named.items()})
        full = {name: view.broadcast(sizes.shape_of(name)) for name, view in named.items()}
        spread = {name: view for name, view in full.items() if view}
        heads = shared_axes(tuple(spread.values()), kept=2) if len(spread) == len(full) else None
        if heads is None or len(heads) > constants.CIRCLET_MAX_AXES:
            return None
        sizes, layout = sizes._replace(heads=heads), {}
        for name, view in spread.items():
            strides = view.reshaped(sizes.shape_of(name)).strides()
            if strides is None or (name in self._outputs(node) and strides[-1] > 1):
                return None
            layout[name] = {"head": strides[:-2], "row": strides[-2], "column": strides[-1]}
        return sizes, layout

    def takes_views(self, node: Node, views: Sequence[View]) -> bool:
        return self._layout(node, views) is not None

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        names, tensors = self._inputs(node) + self._outputs(node), [*node.operands, *node.outputs]
        tensors[len(node.operands)] = epilogue.output
        views = node.attrs.get("views") or [View.whole(tensor.shape) for tensor in tensors]
        found = self._layout(node, views)
        if found is None:
            raise UnsupportedError(f"{node.describe()} broadcasts over too many separate axes")
        (sizes, layout), is_gradient = found, "dy" in names
        sizes = sizes._replace(is_capped=bool(node.attrs["cap"]))
        queries, keys = _blocks(sizes, context, is_gradient)
        params = {
            **{name: size for name, size in sizes._asdict().items() if name != "is_capped"},
            "query_block": queries,
            "key_block": keys,
            **{name: node.attrs[name] for name in ("is_causal", "window", "cap", "zeroes_nan")},
            "rank": len(sizes.heads),
            "operand": [layout.get(name, {}) for name in operand_names(node.op)],
        }
        operands = {
            name: Operand(tensor, view.offset)
            for name, tensor, view in zip(names, tensors, views, strict=True)
        }
        heads = math.prod(sizes.heads)
        units = heads if is_gradient else heads * math.ceil(sizes.queries / queries)
        products = sizes.depth + sizes.value_depth
        if is_gradient:
            products += sum(sizes.shape_of(name)[-1] for name in self._outputs(node))
        flops = heads * sizes.queries * sizes.keys * (2 * products + FLOPS_PER_SCORE)
        floats = scratch_floats(sizes, queries, keys, context.target.isa.lanes, is_gradient)
        flops //= 2 if node.attrs["is_causal"] and sizes.queries == sizes.keys > queries else 1
        scratch = WORD_BYTES * floats
        return [KernelCall(node.op, "circlet_attention", params, operands, units, flops, scratch)]


@primitive("attention")
class Attention(_Attending):
    def shape(self, node: Node) -> Shape:
        q, k, v, scale, *masks = node.operands
        fits = min(q.rank, k.rank, v.rank) >= 2 and q.size and k.size and v.size
        fits = fits and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
        require(fits, f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit")
        require(scale.shape == (), "its scale is not a scalar")
        square = (q.shape[-2], k.shape[-2])
        for mask in masks:
            fits = broadcast_shape(mask.shape[-2:], square) == square
            require(fits, f"mask {mask.shape} does not fit the scores {square}")
        return super().shape(node)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        given = dict(zip(self._inputs(node), arrays, strict=True))
        return np.asarray(_weights(node, given) @ given["v"])

    def gradients(
        self, g: Builder, node: Node, indices: Sequence[int], dy: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        names = {index: self._inputs(node)[index] for index in indices}
        if not {"scale", "bias"}.isdisjoint(names.values()):
            raise UnsupportedError(f"{node.describe()} has no gradient for its scale or its bias")
        found = sorted(index for index, name in names.items() if name != "keep")
        attrs = {**node.attrs, "gives": tuple(f"d{names[index]}" for index in found)}
        shares = g.emit_all("attention_gradient", [*node.operands, dy], attrs) if found else ()
        for index, share in zip(found, shares, strict=True):
            yield index, g.unbroadcast(share, node.operands[index].shape)

    def vmap(
        self, g: Builder, node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        return (
            None if stacked[3] else g.emit(node.op, *g.align_stacked(inputs, stacked), **node.attrs)
        )

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return keeps_batch_apart(node, samples, varies, own_axes=2)


@primitive("attention_gradient")
class AttentionGradient(_Attending):
    """Its last input is dy. It `gives` some of "dq", "dk" and "dv", each with all the heads."""

    def _inputs(self, node: Node) -> tuple[str, ...]:
        return (*super()._inputs(node), "dy")

    def _outputs(self, node: Node) -> tuple[str, ...]:
        return tuple(node.attrs["gives"])

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        given = dict(zip(self._inputs(node), arrays, strict=True))
        weights, dy = _weights(node, given), given["dy"]
        d_weights = dy @ given["v"].swapaxes(-1, -2)
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        d_scores = d_scores * _scores(node, given)[1]
        d_scores = given["scale"] * np.where(given.get("keep", 1) != 0, d_scores, 0)
        results = {
            "dq": d_scores @ given["k"],
            "dk": d_scores.swapaxes(-1, -2) @ given["q"],
            "dv": weights.swapaxes(-1, -2) @ dy,
        }
        return [results[name] for name in self._outputs(node)]


def attend(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: Tensor,
    mask: Tensor | None = None,
    keep: Tensor | None = None,
    *,
    is_causal: bool = False,
    window: int = 0,
    cap: float = 0.0,
    zeroes_nan: bool = False,
) -> Tensor:
    """q, k and v are [..., heads, positions, depth]. Neighbouring heads of q may share one of k
    and v. The mask is added to the scores; or if it is boolean, it says which keys are seen."""
    if mask and mask.dtype == BOOL:
        mask = g.keep(g.scalar(-math.inf), truth(g, mask), where=False)
    masks = {name: tensor for name, tensor in (("bias", mask), ("keep", keep)) if tensor}
    attrs = {"masks": tuple(masks), "is_causal": is_causal, "zeroes_nan": zeroes_nan}
    attrs |= {"window": window, "cap": cap}
    heads, groups = (x.shape[-3] if x.rank > 2 else 1 for x in (q, k))
    if groups in (1, heads) or heads == 1:
        return g.emit("attention", q, k, v, scale, *masks.values(), **attrs)
    require(heads % groups == 0, f"{heads} heads of queries cannot share {groups} of keys")

    def grouped(x: Tensor) -> Tensor:
        if x.rank < 3:
            return x
        split = (groups, heads // groups) if x.shape[-3] == heads else (x.shape[-3], 1)
        return g.reshape(x, (*x.shape[:-3], *split, *x.shape[-2:]))

    y = g.emit("attention", *map(grouped, (q, k, v, scale, *masks.values())), **attrs)
    return g.reshape(y, (*y.shape[:-4], heads, *y.shape[-2:]))
