"""Moving transposes through the operators that do not care, until they cancel.

Such operators form connected regions. A region changes its layout as a whole, and only where that
leaves fewer transposes at its border, or as many but out of the way of a fusion. So the pass can
never make a graph worse.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from circlet.ir import Array, Node, Tensor
from circlet.ops import traits_of
from circlet.ops.activation import FUSABLE_ACTIVATIONS
from circlet.passes import chains, fusion, pads
from circlet.passes.editor import Editor, Pass

Order = Sequence[int]
RESHAPE_COST = 0.01
"""Of a transpose that moves only unit axes, and so becomes a reshape."""
JOIN_A_LAYER = (*fusion.SCALES_AND_SHIFTS, *FUSABLE_ACTIVATIONS)
TAKE_A_PAD = (*pads.CONVOLUTIONS, "MAX_POOL_2D")


RANK_CHANGING_MASKS = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def data_positions(node: Node) -> Sequence[int]:
    """The inputs that it works on. Empty where it cannot take its axes in another order."""
    traits = traits_of(node.op)
    if traits.axis_inputs or traits.per_axis_inputs:
        return [traits.data_input]
    takes_any_order = traits.is_elementwise or traits.ignores_order
    return range(len(node.inputs) if takes_any_order or node.op == "CONCATENATION" else 0)


def working_rank(e: Editor, node: Node) -> int | None:
    """The number of axes that the node works on, if it can take them in another order."""
    traits = traits_of(node.op)
    if not data_positions(node) or None in node.inputs or not node.outputs:
        return None
    if max([*data_positions(node), *traits.axis_inputs, *traits.per_axis_inputs]) >= len(
        node.inputs
    ):
        return None
    rank = max(node.operands[index].rank for index in data_positions(node))
    for tensor in (*node.operands, *node.outputs):
        if tensor.packed or (tensor.quantization and tensor.quantization.scale.size > 1):
            return None
    for index in traits.axis_inputs:
        axes = e.integers(node.inputs[index])
        if axes is None or not all(-rank <= axis < rank for axis in axes):
            return None
    if any(
        e.integers(node.inputs[i]) is None or node.operands[i].shape[:1] != (rank,)
        for i in traits.per_axis_inputs
    ):
        return None
    if any(node.attrs.get(mask) for mask in RANK_CHANGING_MASKS):
        return None
    is_regular = all(output.rank == rank for output in node.outputs) or traits.reduces
    return rank if is_regular and rank > 1 else None


def output_order(e: Editor, node: Node, order: Sequence[int]) -> list[int]:
    """The order of the outputs' axes when the inputs have theirs in `order`."""
    if node.output.rank == len(order):
        return list(order)
    dropped = {axis % len(order) for axis in e.integers(node.inputs[1]) or ()}
    kept = [axis for axis in order if axis not in dropped]
    return [sorted(kept).index(axis) for axis in kept]


def reordered_constants(e: Editor, node: Node, order: Sequence[int]) -> dict[int, Array]:
    position_of, traits = np.argsort(order), traits_of(node.op)
    edits: list[tuple[Sequence[int], Callable[[Array], Array]]] = [
        (traits.axis_inputs, lambda axes: position_of[axes].astype(axes.dtype)),
        (traits.per_axis_inputs, lambda entries: entries[list(order)]),
    ]
    return {i: edit(np.asarray(node.operands[i].data)) for where, edit in edits for i in where}


def reordered_attrs(node: Node, order: Sequence[int]) -> dict[str, Any]:
    if node.op == "CONCATENATION":
        return {"axis": list(order).index(node.attrs.get("axis", 0) % len(order))}
    masks = ("begin_mask", "end_mask") if node.op == "STRIDED_SLICE" else ()
    return {
        mask: sum((node.attrs.get(mask, 0) >> axis & 1) << i for i, axis in enumerate(order))
        for mask in masks
    }


def _inverse(order: Order) -> list[int]:
    return [int(axis) for axis in np.argsort(order)]


def _then(first: Order, second: Order) -> list[int]:
    return [first[axis] for axis in second]


def _data(node: Node) -> list[Tensor]:
    return [node.operands[index] for index in data_positions(node)]


def _regions(e: Editor) -> Iterator[tuple[list[Node], int]]:
    """Each region with its rank."""
    ranks = {}
    for node in e.nodes():
        if node.outputs and e.varies(node.output) and (rank := working_rank(e, node)):
            ranks[node] = rank
    seen: set[Node] = set()
    for first, rank in ranks.items():
        if first in seen:
            continue
        region, links = [first], set()
        seen.add(first)
        for node in region:  # it grows as we go
            for tensor in (*_data(node), *node.outputs):
                if tensor in links or tensor.rank != rank or not e.varies(tensor):
                    continue
                links.add(tensor)
                for other in (e.producer(tensor), *e.readers(tensor)):
                    if other and other not in seen and ranks.get(other) == rank:
                        seen.add(other)
                        region.append(other)
        yield region, rank


class _Border:
    def __init__(self, e: Editor, region: list[Node], rank: int) -> None:
        self.e, self.rank, self.inside = e, rank, set(region)
        self.made = {tensor: node for node in region for tensor in node.outputs}
        # A reduction's result of lower rank enters the region anew where it is used.
        needed = (t for node in region for t in _data(node) if t not in self.made or t.rank < rank)
        self.entering = dict.fromkeys(needed)
        self.before = {t: n for t in self.entering if (n := e.producer(t)) and e.permutation(n)}
        self.after = {t: [n for n in e.readers(t) if e.permutation(n)] for t in self.made}

    def transposes(self) -> set[Node]:
        return {*self.before.values(), *(node for nodes in self.after.values() for node in nodes)}

    def _order(self, node: Node) -> Order:
        return self.e.permutation(node) or ()

    def candidates(self) -> list[tuple[int, ...]]:
        """The orders that would cancel one of the transposes."""
        orders = [_inverse(self._order(node)) for node in self.before.values()]
        orders += [list(self._order(node)) for nodes in self.after.values() for node in nodes]
        return list(dict.fromkeys(tuple(order) for order in orders if len(order) == self.rank))

    def _cost(self, x: Tensor, order: Order) -> float:
        if list(order) == sorted(order):
            return 0
        shape = (1,) * (len(order) - x.rank) + x.shape
        moved = [axis for axis in order if shape[axis] != 1]
        sizes = self.e.sizes
        is_reshape = moved == sorted(moved) and sizes.are_known(x) and sizes.can_reshape_to(shape)
        return RESHAPE_COST if is_reshape else 1

    def _leaves(self, tensor: Tensor, ignoring: Sequence[Node] = ()) -> bool:
        """Whether something outside needs the tensor as it is."""
        outside = (n for n in self.e.readers(tensor) if n not in self.inside and n not in ignoring)
        return self.e.is_output(tensor) or any(outside)

    def _change_entering(self, tensor: Tensor, order: Order) -> float:
        e = self.e
        if tensor.size == 1 and e.sizes.are_known(tensor):
            return 0
        can_gain_axes = e.sizes.are_known(tensor) and e.sizes.can_reshape_to(tensor.shape)
        if tensor.rank < self.rank and not can_gain_axes:
            return float("inf")
        if tensor not in self.before or tensor.rank != self.rank:
            return 0 if e.can_rework(tensor) or e.integers(tensor) else self._cost(tensor, order)
        source, old = self.before[tensor].operands[0], self._order(self.before[tensor])
        if source in self.made:
            # It leads from the region back into it, so both its ends turn.
            turned = e.like_transposed(source, order)
            return self._cost(turned, _then(_then(_inverse(order), old), order))
        saved = 0 if self._leaves(tensor) else self._cost(source, old)
        return self._cost(source, _then(old, order)) - saved

    def _change_leaving(self, tensor: Tensor, order: Order) -> float:
        own = output_order(self.e, self.made[tensor], order)
        turned, total = self.e.like_transposed(tensor, own), 0.0
        for reader in self.after[tensor]:
            total -= self._cost(tensor, self._order(reader))
            only_returns = reader.output in self.entering and not self._leaves(reader.output)
            if tensor.rank < self.rank or not only_returns:
                total += self._cost(turned, _then(_inverse(own), self._order(reader)))
        if self._leaves(tensor, self.after[tensor]) or tensor in self.entering:
            total += self._cost(turned, _inverse(own))
        return total

    def change(self, order: Order) -> float:
        """How many more transposes there would be with the region's axes in `order`."""
        entering = sum(self._change_entering(tensor, order) for tensor in self.entering)
        return entering + sum(self._change_leaving(tensor, order) for tensor in self.made)

    def _fusion_sites(self) -> Iterator[tuple[Tensor, Order]]:
        """Border tensors where a transpose keeps two operators from fusing, each with the order
        that would have none there."""
        e, unchanged = self.e, list(range(self.rank))
        for tensor in self.entering:
            transpose = self.before.get(tensor)
            origin = transpose.operands[0] if transpose else tensor
            can_join = e.has_one_reader(tensor) and e.readers(tensor)[0].op in JOIN_A_LAYER
            if can_join and fusion.private_layer(e, origin):
                yield tensor, _inverse(self._order(transpose)) if transpose else unchanged
        for tensor, node in self.made.items():
            for reader in e.readers(tensor) if node.op in pads.PADS else ():
                is_transpose = reader in self.after[tensor]
                users = e.readers(reader.output) if is_transpose else [reader]
                if any(user.op in TAKE_A_PAD for user in users):
                    yield tensor, self._order(reader) if is_transpose else unchanged

    def frees_a_fusion(self, order: Order) -> bool:
        """Whether more fusions become possible, without transposing a larger tensor for it."""
        sites = list(self._fusion_sites())
        freed = [tensor for tensor, wanted in sites if list(wanted) == list(order)]
        blocked = [tensor for tensor, wanted in sites if list(wanted) == sorted(wanted)]
        if len(freed) <= len(blocked):
            return False
        return max(t.size for t in (*self.entering, *self.made)) <= max(t.size for t in freed)

    def better_order(self) -> Order | None:
        changes = {order: self.change(order) for order in self.candidates()}
        for order in sorted(changes, key=changes.__getitem__):
            is_tie = abs(changes[order]) < RESHAPE_COST / 2
            if self.frees_a_fusion(order) if is_tie else changes[order] < 0:
                return order
        return None


class _Relayout:
    def __init__(self) -> None:
        self.orders: dict[Node, Order] = {}
        self._turned: dict[tuple[Tensor, Order], Tensor] = {}

    def _turn(self, e: Editor, x: Tensor, order: Order) -> Tensor:
        if x.size == 1 and x.rank < len(order) and e.sizes.are_known(x):
            return x
        known = self._turned.get((x, order))
        if known is None or not (known.is_constant or e.producer(known)):
            whole = e.reshape(x, (1,) * (len(order) - x.rank) + x.shape)
            known = self._turned[x, order] = e.transpose(whole, order)
        return known

    def __call__(self, e: Editor, node: Node) -> list[Tensor] | None:
        order = self.orders.get(node)
        if order is None:
            return None
        inputs = list(node.operands)
        for index in data_positions(node):
            inputs[index] = self._turn(e, inputs[index], order)
        for index, values in reordered_constants(e, node, order).items():
            inputs[index] = e.constant(values, values.dtype)
        own = output_order(e, node, order)
        outputs = [e.like_transposed(tensor, own) for tensor in node.outputs]
        results = e.redo(node, inputs, outputs, **reordered_attrs(node, order))
        return [e.transpose(tensor, _inverse(own)) for tensor in results]


def push_transposes(e: Editor) -> int:
    if not any(node.op == "TRANSPOSE" for node in e.nodes()):
        return 0
    relayout = _Relayout()
    claimed: set[Node] = set()
    for region, rank in _regions(e):
        border = _Border(e, region, rank)
        # Two regions cannot both count on removing the transpose between them.
        if not claimed.isdisjoint(border.transposes()):
            continue
        if order := border.better_order():
            relayout.orders.update(dict.fromkeys(region, order))
            claimed |= border.transposes()
    if not relayout.orders:
        return 0
    return e.sweep({None: [relayout]}) + chains.PASS.run(e)


PASS = Pass(
    "push-transposes",
    "Moves transposes through elementwise operators, pads, joins, splits, slices and reductions "
    "until they cancel",
    push_transposes,
)
