"""The gradient of a loop, which is a loop over the same steps in the other direction."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from circlet.compiler.graph.vmap import Stacking
from circlet.ir import FLOAT32, Graph, Node, Tensor
from circlet.ir.loop import Carry, Loop, Series, is_loop, like, sequence_of, stack_of
from circlet.ops import PRIMITIVES, Builder
from circlet.ops.loops import steps_at, steps_first
from circlet.ops.registry import find_roots

Shares = list[tuple[Tensor, Tensor]]
"""Tensors, each with a part of its gradient."""
Backpropagate = Callable[[Builder, Shares, Sequence[Tensor]], Mapping[Tensor, Tensor]]


class _Stacks:
    """A loop's stacks. Asking for all steps' values of a tensor adds one, unless it is there."""

    def __init__(self, loop: Loop, roots: Mapping[Tensor, Tensor]) -> None:
        self.stacks = list(loop.stacks)
        self._steps, self._roots = loop.steps, roots
        self._known = {roots.get(s.part, s.part): s for s in (*loop.stacks, *loop.sequences)}

    def series(self, tensor: Tensor) -> Series:
        """Its parts have the tensor's values, perhaps under another shape."""
        root = self._roots.get(tensor, tensor)
        if root not in self._known:
            self._known[root] = stack_of(root, self._steps)
            self.stacks.append(self._known[root])
        return self._known[root]

    def whole(self, g: Builder, tensor: Tensor) -> Tensor:
        return g.reshape(steps_first(g, self.series(tensor)), (self._steps, *tensor.shape))


def _runs_on_all_steps(node: Node, steps: int, changing: Collection[Tensor]) -> bool:
    stacks = {x: like(x, (steps, *x.shape)) for x in node.operands if x in changing}
    return not is_loop(node) and Stacking(Builder(), steps, stacks).emit([node])


def _shared_by_steps(loop: Loop, wanted: Collection[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The captured tensors that want a gradient: those for which it can wait until after the loop,
    where one product sums over all steps, and those for which each step adds its share."""
    body = loop.body
    changing = {*body.inputs, *body.producers}

    def can_wait(tensor: Tensor) -> bool:
        if loop.recomputes or tensor in body.outputs:
            return False
        return all(_runs_on_all_steps(n, loop.steps, changing) for n in body.consumers[tensor])

    shared = [tensor for tensor in loop.captured if tensor in wanted]
    waiting = list(filter(can_wait, shared))
    return waiting, [tensor for tensor in shared if tensor not in waiting]


def loop_gradients(
    g: Builder,
    node: Node,
    dys: Mapping[Tensor, Tensor],
    wanted: Collection[Tensor],
    backpropagate: Backpropagate,
) -> tuple[Node, Shares]:
    """Emit the gradients of the `wanted` inputs. Also gives the node that must take this one's
    place, since it saves what they need."""
    loop, scope = Loop.of(node), g.scope
    active = {tensor for tensor in loop.reached_from(wanted) if tensor.dtype == FLOAT32}
    carried = [carry for carry in loop.carries if carry.before in active]
    read = [series for series in loop.sequences if series.whole in wanted]
    waiting, summed = _shared_by_steps(loop, wanted)
    users = [inner for inner in loop.nodes if not set(waiting).isdisjoint(inner.inputs)]

    # One step's backward pass.
    d_afters = [like(carry.after) for carry in carried]
    written = [series for series in loop.stacks if series.whole in dys]
    d_results = [sequence_of(dys[series.whole], series.axis) for series in written]
    seeds = [(carry.after, dy) for carry, dy in zip(carried, d_afters, strict=True)]
    seeds += [(series.part, dy.part) for series, dy in zip(written, d_results, strict=True)]
    body = Builder(loop.nodes)
    inputs = [*(carry.before for carry in carried), *(series.part for series in read)]
    found = backpropagate(body, seeds, [*inputs, *summed, *(user.output for user in users)])
    body.scope = scope

    shares: Shares = []
    carries = []
    for carry, d_after in zip(carried, d_afters, strict=True):
        d_last = dys.get(carry.last) or g.full(carry.last.shape, 0.0)
        d_before = found.get(carry.before) or body.full(carry.before.shape, 0.0)
        carries.append(Carry(d_last, d_after, d_before, like(d_after, name=scope)))
        shares.append((carry.first, carries[-1].last))
    for tensor in filter(found.__contains__, summed):
        zeros, so_far = g.full(tensor.shape, 0.0), like(tensor, name=scope)
        carries.append(Carry(zeros, so_far, body.add(found[tensor], so_far), like(so_far)))
        shares.append((tensor, carries[-1].last))

    forward = replace(loop, nodes=body.nodes[: len(loop.nodes)])
    roots = find_roots(body.nodes)
    repeated = [n for n in forward.nodes if loop.recomputes or PRIMITIVES[n.op].is_view]
    steps = [*repeated, *body.nodes[len(loop.nodes) :]]
    reverse = Loop(loop.steps, carries, d_results, [], steps, not loop.backward)

    saved, gathered = _Stacks(forward, roots), _Stacks(reverse, roots)
    users = [user for user in users if user.output in found]
    read = [series for series in read if series.part in found]
    for tensor in (*(series.part for series in read), *(user.output for user in users)):
        gathered.series(found[tensor])
    changing = {*forward.body.inputs, *forward.body.producers}
    reverse = _reading_saved(g, replace(reverse, stacks=gathered.stacks), saved, changing)
    g.nodes += reverse.closed("scan")

    for whole, part, axis in read:
        shares.append((whole, steps_at(g, gathered.whole(g, found[part]), axis)))
    for user in users:
        g.scope = user.output.name
        stacks = {x: saved.whole(g, x) for x in user.operands if x in changing}
        dy = gathered.whole(g, found[user.output])
        shares += _over_all_steps(g, user, stacks, dy, waiting, backpropagate)
    (saving,) = replace(forward, stacks=saved.stacks).closed("scan")
    return saving, [(tensor, share) for tensor, share in shares if tensor in wanted]


def _reading_saved(g: Builder, reverse: Loop, saved: _Stacks, changing: set[Tensor]) -> Loop:
    """With a sequence for each value of the forward steps that it reads and does not compute."""
    body: Graph = reverse.body.pruned()
    reverse = replace(reverse, nodes=body.nodes)
    more = [Series(saved.whole(g, x), x) for x in reverse.captured if x in changing]
    return replace(reverse, sequences=[*reverse.sequences, *more])


def _over_all_steps(
    g: Builder,
    user: Node,
    stacks: dict[Tensor, Tensor],
    dy: Tensor,
    shared: Iterable[Tensor],
    backpropagate: Backpropagate,
) -> Shares:
    """The node's gradient rule, applied to all steps as if they were a batch."""
    side = Builder()
    Stacking(side, dy.shape[0], stacks).emit([user])
    wrt = [tensor for tensor in shared if tensor in user.inputs]
    found = backpropagate(side, [(stacks[user.output], dy)], wrt)
    g.nodes += side.nodes
    return list(found.items())
