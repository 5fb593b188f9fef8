"""Writing a scan as a WHILE, which reads with GATHER and writes with DYNAMIC_UPDATE_SLICE."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from circlet.formats.circle.flow import OTHER_BATCH
from circlet.formats.circle.positions import UPDATE
from circlet.ir import BOOL, INT32, Graph, Node, Shape, Tensor, constant
from circlet.ir.graph import Names
from circlet.ir.loop import Loop, Series, has_loops, is_loop
from circlet.ir.storage import holds_reals
from circlet.ops import traits_of
from circlet.ops.tracing import infer_shapes, make_node
from circlet.support.errors import UnsupportedError, setting

SUBGRAPHS = "subgraphs"
"""The attribute in which a new WHILE has its condition and its body."""

Shapes = Mapping[Tensor, Shape]


class _Writer:
    """Of one graph. `probes` are its inputs' shapes for another batch, which show what is open."""

    def __init__(
        self, graph: Graph, probes: Sequence[Shape], names: Names, adapt: Callable[[Graph], Graph]
    ) -> None:
        self._names, self._adapt = names, adapt
        shapes, failed = infer_shapes(graph, [x.shape for x in graph.inputs])
        probed, unfit = infer_shapes(graph, probes)
        changed = {}
        for tensor, shape in shapes.items():
            unknown = tensor.unknown_axes if tensor.rank == len(shape) else ()
            if len(unfit) == len(failed) and len(probed[tensor]) == len(shape):
                unknown = tuple(i for i, size in enumerate(shape) if size != probed[tensor][i])
            if tensor not in graph.inputs:
                changed[tensor] = replace(tensor, shape=shape, unknown_axes=unknown)
        self._graph = graph.with_tensors(changed)
        self._probed = {changed.get(tensor, tensor): shape for tensor, shape in probed.items()}
        self._nodes: list[Node] = []

    def graph(self) -> Graph:
        for node in self._graph.nodes:
            if is_loop(node):
                start = len(self._nodes)
                self._add_loop(node)
                for added in self._nodes[start:]:
                    added.trains = node.trains
            else:
                self._nodes.append(node)
        read = {x for node in self._nodes for x in node.operands} | set(self._graph.outputs)
        moved = (n for n in self._nodes if traits_of(n.op).widens and n.output not in read)
        unread = set(moved)
        return replace(self._graph, nodes=tuple(n for n in self._nodes if n not in unread))

    def _new(self, like: Tensor, name: str | None = None) -> Tensor:
        """It has no values, and no place in the file."""
        name = self._names.claim(name or like.name)
        return Tensor(
            name, like.shape, like.dtype, None, None, like.quantization, like.unknown_axes
        )

    def _integer(self, values: int | Sequence[int]) -> Tensor:
        return constant(values, INT32, self._names.claim("while/constant"))

    def _indices(self, *shape: int) -> Tensor:
        return Tensor(self._names.claim("while/index"), shape, INT32)

    def _size_like(self, loop: Node, tensor: Tensor, axis: int) -> Tensor:
        """An open size of a loop's result, from an input that has it too."""
        wanted = tensor.shape[axis], self._probed[tensor][axis]
        for x in loop.operands:
            sizes = list(zip(x.shape, self._probed.get(x, x.shape), strict=True))
            if wanted in sizes:
                shape, size = self._indices(x.rank), self._indices()
                place = self._integer(sizes.index(wanted))
                self._nodes.append(make_node("SHAPE", [x], [shape], {"out_type": INT32}))
                self._nodes.append(make_node("GATHER", [shape, place], [size]))
                return size
        means = setting("input_shapes", ..., python="circlet.with_input_shapes")
        raise UnsupportedError(f"cannot write {loop.describe()} for any batch; fix it with {means}")

    def _blank(self, loop: Node, stack: Tensor) -> Tensor:
        shape = self._integer(stack.shape)
        if stack.unknown_axes:
            sizes = [
                self._size_like(loop, stack, axis)
                if axis in stack.unknown_axes
                else self._integer(n)
                for axis, n in enumerate(stack.shape)
            ]
            shape = self._indices(stack.rank)
            self._nodes.append(make_node("PACK", sizes, [shape], {"axis": 0}))
        blank, zero = self._new(stack), constant(0, stack.dtype, self._names.claim("while/zero"))
        self._nodes.append(make_node("FILL", [shape, zero], [blank]))
        return blank

    def _moving_in(self, loop: Node, tensor: Tensor) -> list[Node] | None:
        """If a constant can lie in the body, the nodes that go with it. A weight that others read
        too stays outside, so that it stays one weight."""
        if tensor.is_constant and not (holds_reals(tensor) and tensor.size > 1):
            return []
        if self._graph.sole_consumer(tensor) is not loop:
            return None
        source = self._graph.producers.get(tensor)
        if source and traits_of(source.op).widens and source.operands[0].is_constant:
            return [source] if self._graph.sole_consumer(source.operands[0]) else None
        return [] if tensor.is_constant else None

    def _step(self, loop: Loop, opening: Sequence[Node], passed: Sequence[Tensor]) -> Graph:
        """The body alone, with all its inputs shaped as the tensors outside are."""
        outer = [*(carry.first for carry in loop.carries), *(s.whole for s in loop.sequences)]
        axes = [None] * len(loop.carries) + [series.axis for series in loop.sequences]
        swaps, probes = {}, []
        inner = [*loop.body.inputs, *passed]
        for x, source, axis in zip(
            inner, [*outer, *passed], axes + [None] * len(passed), strict=True
        ):
            kept = [each for each in range(source.rank) if each != axis]
            unknown = tuple(i for i, each in enumerate(kept) if each in source.unknown_axes)
            shape = tuple(source.shape[each] for each in kept)
            swaps[x] = replace(self._new(source), shape=shape, unknown_axes=unknown)
            probes.append(tuple(self._probed.get(source, source.shape)[each] for each in kept))
        graph = Graph(tuple(inner), loop.body.outputs, (*opening, *loop.nodes)).with_tensors(swaps)
        return _Writer(self._adapt(graph), probes, self._names, self._adapt).graph()

    def _written(
        self, stack: Series, part: Tensor, index: Tensor, before: Tensor
    ) -> tuple[list[Node], Tensor]:
        axis, after, starts = stack.axis, self._new(before), self._indices(before.rank)
        shape = (*part.shape[:axis], 1, *part.shape[axis:])
        row = replace(self._new(before), shape=shape)
        places = [index if each == axis else self._integer(0) for each in range(before.rank)]
        nodes = [
            make_node("EXPAND_DIMS", [part, self._integer(axis)], [row]),
            make_node("PACK", places, [starts], {"axis": 0}),
            make_node(UPDATE, [before, row, starts], [after]),
        ]
        return nodes, after

    def _body(self, loop: Loop, step: Graph) -> Graph:
        """It takes the counter, the carries, the stacks, the sequences and what is passed on."""
        carried, sliced = len(loop.carries), len(loop.carries) + len(loop.sequences)
        count, following = self._indices(), self._indices()
        nodes, index = [make_node("ADD", [count, self._integer(1)], [following])], count
        if loop.backward:
            index = self._indices()
            nodes.append(make_node("SUB", [self._integer(loop.steps - 1), count], [index]))
        wholes = [self._new(series.whole) for series in loop.sequences]
        for series, whole, part in zip(loop.sequences, wholes, step.inputs[carried:], strict=False):
            nodes.append(make_node("GATHER", [whole, index], [part], {"axis": series.axis}))
        nodes += step.nodes
        # LiteRT hands results on by swapping memory, so each must be a tensor of its own.
        afters: list[Tensor] = []
        for x in step.outputs[:carried]:
            afters.append(x if x in step.producers and x not in afters else self._new(x))
            if afters[-1] is not x:
                op = "TRANSPOSE" if x.rank else "RESHAPE"
                nodes.append(make_node(op, [x, self._integer(range(x.rank))], afters[-1:]))
        buffers = [self._new(series.whole) for series in loop.stacks]
        for series, part, buffer in zip(loop.stacks, step.outputs[carried:], buffers, strict=True):
            writing, after = self._written(series, part, index, buffer)
            nodes += writing
            afters.append(after)
        passed = (*wholes, *step.inputs[sliced:])
        inputs = (count, *step.inputs[:carried], *buffers, *passed)
        return Graph(inputs, (following, *afters, *passed), tuple(nodes))

    def _add_loop(self, node: Node) -> None:
        loop = Loop.of(node)
        moving = {x: self._moving_in(node, x) for x in loop.captured}
        passed = [x for x, nodes in moving.items() if nodes is None]
        opening = [each for nodes in moving.values() for each in nodes or ()]
        body = self._body(loop, self._step(loop, opening, passed))

        given = tuple(map(self._new, body.inputs))
        goes_on = Tensor(self._names.claim("while/goes_on"), (), BOOL)
        test = make_node("LESS", [given[0], self._integer(loop.steps)], [goes_on])
        blanks = [self._blank(node, series.whole) for series in loop.stacks]
        passed = [*(series.whole for series in loop.sequences), *passed]
        inputs = (self._integer(0), *(carry.first for carry in loop.carries), *blanks, *passed)
        outputs = (self._indices(), *node.outputs, *map(self._new, passed))
        attrs = {SUBGRAPHS: (Graph(given, (goes_on,), (test,)), body)}
        self._nodes.append(Node("WHILE", inputs, outputs, attrs))


def with_while_loops(graph: Graph, adapt: Callable[[Graph], Graph]) -> Graph:
    """`adapt` fits a body's operators to the file."""
    if not has_loops(graph):
        return graph
    probes = [
        tuple(n * OTHER_BATCH if axis in x.unknown_axes else n for axis, n in enumerate(x.shape))
        for x in graph.inputs
    ]
    return _Writer(graph, probes, Names(graph.tensors), adapt).graph()
