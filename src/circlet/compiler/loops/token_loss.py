"""A language model's output layer and loss, as a loop over chunks of rows.

All logits together would be the largest tensor of a step by far. Rows that have a label are moved
to the front, so the loop can skip the chunks after them.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from circlet.compiler.graph.autodiff import differentiate
from circlet.compiler.options import CompileOptions
from circlet.ir import FLOAT32, INT32, WORD_BYTES, Graph, Node, Tensor
from circlet.kernels import even_part
from circlet.ops import PRIMITIVES, Builder
from circlet.ops.loops import Results, scan

ON_ALL_LOGITS = ("token_loss", "likeliest_token")
CHUNKS = 4
"""If there is room, so that most of the ignored rows are skipped."""
FEWEST_ROWS = 16
MOST_BYTES, MOST_BYTES_IF_LEAN = 32 << 20, 12 << 20
"""Of a chunk's logits. Each chunk reads the whole layer's weights, which more rows repay."""


class _OutputLayer(NamedTuple):
    """Nodes that make each row of the logits from that row of `features` alone."""

    features: Tensor
    nodes: Sequence[Node]
    logits: Tensor

    def applied(self, g: Builder, rows: Tensor) -> Tensor:
        values = {self.features: rows}
        for node in self.nodes:
            first, *others = (values.get(x, x) for x in node.operands)
            is_view = PRIMITIVES[node.op].is_view
            values[node.output] = (
                first if is_view else g.emit(node.op, first, *others, **node.attrs)
            )
        return g.reshape(values[self.logits], (rows.shape[0], self.logits.shape[-1]))


def _keeps_rows(node: Node, varying: Collection[Tensor]) -> bool:
    record, others = PRIMITIVES[node.op], node.operands[1:]
    if node.op == "matmul":
        return not node.attrs["transpose_a"] and others[0] not in varying and others[0].rank == 2
    if not (node.op == "reshape" or record.traits.is_elementwise):
        return False
    width = node.output.shape[-1:]
    return all(
        (x.size, x.shape[-1:]) == (node.output.size, width)
        if x in varying
        else x.size == math.prod(x.shape[-1:])
        for x in node.operands
    )


def _output_layer(graph: Graph, logits: Tensor, varying: Collection[Tensor]) -> _OutputLayer:
    """It goes back to the one tensor that all its products read. Failing that, it is empty."""
    open_tensors, nodes = {logits}, list[Node]()
    for node in reversed(graph.nodes):
        if node.output not in open_tensors:
            continue
        if not _keeps_rows(node, varying):
            break
        nodes.insert(0, node)
        open_tensors.remove(node.output)
        open_tensors.update(x for x in node.operands if x in varying)
        if len(open_tensors) == 1 and any(each.op == "matmul" for each in nodes):
            (features,) = open_tensors
            if features.dtype == FLOAT32:
                return _OutputLayer(features, nodes, logits)
    return _OutputLayer(logits, (), logits)


def _rows_per_chunk(rows: int, vocabulary: int, options: CompileOptions) -> int:
    room = MOST_BYTES if options.policy.keeps_copies else MOST_BYTES_IF_LEAN
    fitting = max(room // (WORD_BYTES * vocabulary), FEWEST_ROWS)
    wanted = max(math.ceil(rows / CHUNKS), 2 * FEWEST_ROWS)
    return even_part(rows, min(fitting, wanted))


@dataclass(frozen=True)
class _Chunks:
    """Moves the rows that are `kept` to the front of whole chunks, and results back."""

    g: Builder
    kept: Tensor
    places: Tensor
    count: int
    rows: int

    @classmethod
    def of(cls, g: Builder, labels: Tensor, rows: int) -> "_Chunks":
        kept = g.clamp(g.affine(labels, 1, 1), 0, 1)
        so_far = g.emit("running_sum", g.reshape(kept, (kept.size,)), first=-1, last=-1)
        places = g.cast(g.clamp(g.affine(so_far, 1, -1), 0), INT32)
        return cls(g, kept, places, math.ceil(kept.size / rows), rows)

    def filled(self, x: Tensor) -> Tensor:
        """[chunk, row, width], with zeros after the kept rows."""
        g, width = self.g, x.shape[-1]
        own = g.reshape(g.keep(x, self.kept), (1, self.kept.size, width))
        table = g.emit("scatter", own, self.places, shape=(1, self.count * self.rows, width))
        return g.reshape(table, (self.count, self.rows, width))

    def emptied(self, x: Tensor) -> Tensor:
        g = self.g
        table = g.reshape(x, (self.count * self.rows, x.shape[-1]))
        return g.keep(g.take(table, self.places, 0), self.kept)


def _of_rows(g: Builder, op: str, logits: Tensor, labels: Tensor) -> Tensor:
    if op == "token_loss":
        inside = g.clamp(labels, 0, logits.shape[-1] - 1)  # the kernel indexes by them
        return g.emit(op, logits, g.cast(inside, INT32))
    places = g.emit("ARG_MAX", logits, g.constant(-1, INT32))
    return g.reshape(g.cast(places, FLOAT32), labels.shape)


def _chunked(
    g: Builder, node: Node, layer: _OutputLayer, options: CompileOptions, learning: set[Tensor]
) -> Tensor:
    """`learning` are the tensors that want a gradient."""
    labels = node.operands[1]
    count = labels.size
    features = g.reshape(layer.features, (count, layer.features.shape[-1]))
    labels = g.reshape(g.cast(labels, FLOAT32), (count, 1))
    chunks = _Chunks.of(g, labels, _rows_per_chunk(count, layer.logits.shape[-1], options))
    weights = {x for each in layer.nodes for x in each.operands}
    weights -= {layer.features, *(each.output for each in layer.nodes)}
    trains = not learning.isdisjoint(weights)
    # Behind a frozen layer, the loop finds each row's gradient while it has the logits.
    gives_slopes = layer.features in learning and not trains
    is_used = chunks.filled(chunks.kept)
    skips = options.target.runs_here and chunks.count > 1

    def step(_: list[Tensor], parts: list[Tensor]) -> Results:
        rows, own_labels, used = parts
        body = Builder()
        body.scope = g.scope
        rows = body.emit("skip_step_unless", rows, used) if skips else rows
        losses = _of_rows(body, node.op, layer.applied(body, rows), own_labels)
        slopes = differentiate(body, {losses: used}, [rows]) if gives_slopes else []
        g.nodes += body.nodes
        return [], [losses, *slopes]

    sequences = [chunks.filled(features), chunks.filled(labels), is_used]
    _, stacks = scan(g, step, [], sequences, chunks.count, recomputes=True)
    if trains:
        return chunks.emptied(stacks[0])
    losses, *slopes = (g.emit("stop_gradient", chunks.emptied(each)) for each in stacks)
    return g.emit("known_slope", losses, features, *slopes) if slopes else losses


def with_chunked_losses(graph: Graph, trained: Sequence[Tensor], options: CompileOptions) -> Graph:
    """`trained` are the tensors whose gradients are wanted."""
    if all(node.op not in ON_ALL_LOGITS for node in graph.nodes):
        return graph
    varying, learning = graph.downstream_of(graph.inputs), graph.downstream_of(trained)
    g = Builder()
    for node in graph.nodes:
        if node.op not in ON_ALL_LOGITS:
            g.nodes.append(node)
            continue
        g.scope = node.output.name
        layer = _output_layer(graph, node.operands[0], varying)
        losses = _chunked(g, node, layer, options, learning)
        g.nodes.append(Node("reshape", (losses,), node.outputs, {"shape": node.output.shape}))
    return g.graph(graph.inputs, graph.outputs)
