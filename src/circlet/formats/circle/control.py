"""WHILE, IF and tensor lists, translated into scans and selections.

The weights of the subgraphs that they call become tensors of the graph, and keep their places in
the file.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from circlet.formats.circle import positions, tensor_lists
from circlet.formats.circle.copier import Copier, resized
from circlet.formats.circle.tensor_lists import is_blank, list_operation
from circlet.formats.control_flow.body import AnyStep, Step
from circlet.formats.control_flow.branches import either
from circlet.formats.control_flow.loops import counted_loop
from circlet.ir import INT32, Graph, Node, Shape, Tensor
from circlet.ir.graph import NEXT_STATE, Names
from circlet.ir.loop import is_loop
from circlet.ops.registry import all_present, require
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

CALLS = {
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
}
MAX_DEPTH = 16


class UntranslatedError(Exception):
    """The graph then stays as the file has it."""

    def __init__(self, node: Node, reason: ModelError) -> None:
        super().__init__(str(reason))
        self.node = node


def is_control(node: Node) -> bool:
    return node.op in CALLS or list_operation(node) is not None


def called_by(node: Node) -> list[int]:
    numbers = [node.attrs.get(name) for name in CALLS.get(node.op, ())]
    require(None not in numbers, "it names no subgraphs")
    return [number for number in numbers if number is not None]


class _Translator:
    def __init__(self, subgraphs: Mapping[int, Graph]) -> None:
        self.t, self._subgraphs = Copier(), subgraphs
        self._step: AnyStep | None = None
        """Of the innermost loop that is being traced for all its steps."""
        self._depth = self._visited = 0

    def control(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if list_operation(node):
            return [tensor_lists.emit(self.t, self._step, node, inputs)]
        first, second = (self._subgraphs[number] for number in called_by(node))
        translate = self._while if node.op == "WHILE" else self._if
        results = translate(node, first, second, inputs)
        return list(map(self.t.on_grid_of, node.outputs, results))

    def _call(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._visited += len(graph.nodes) + 1
        limits.check_count(self._visited, limits.MAX_OPERATORS, "operators or more")
        require(self._depth < MAX_DEPTH, f"its subgraphs nest more than {MAX_DEPTH} deep")
        require(len(inputs) == len(graph.inputs), "a subgraph does not fit its inputs")
        if effects := [node.op for node in graph.nodes if not node.outputs]:
            raise UnsupportedError(f"it contains {effects[0]}")
        given = map(self.t.on_grid_of, graph.inputs, inputs)
        values = dict(zip(graph.inputs, given, strict=True))
        self._depth += 1
        try:
            self._add_nodes(graph.pruned(), values)
        finally:
            self._depth -= 1
        return [values.get(x, x) for x in graph.outputs]

    def _add_nodes(self, graph: Graph, values: dict[Tensor, Tensor]) -> None:
        t, step = self.t, self._step
        splices = positions.splices(graph) if step else {}
        postponed = {cut for cuts in splices.values() for cut in cuts}

        def add(node: Node) -> None:
            results = self._results(node, [x and values.get(x, x) for x in node.inputs])
            values.update(zip(node.outputs, results, strict=True))

        for node in (node for node in graph.nodes if node not in postponed):
            cuts = splices.get(node, ())
            bounds = [values.get(x, x) for cut in cuts for x in cut.operands[1:]]
            if step and cuts and step.counts(*bounds):
                buffer, row = (values.get(x, x) for x in (cuts[0].operands[0], node.operands[1]))
                values[node.output] = positions.splice(t, step, buffer, row, bounds)
                continue
            for each in (*cuts, node):
                add(each)

    def _results(self, node: Node, inputs: Sequence[Tensor | None]) -> Sequence[Tensor]:
        t, step = self.t, self._step
        if is_control(node):
            return self.control(node, all_present(inputs))
        if any(x and x.is_state for x in inputs):
            raise UnsupportedError(f"it contains a {node.op} that keeps a state")
        if node.op == positions.UPDATE and (len(inputs), len(node.outputs)) == (3, 1):
            return [positions.update_slice(t, step, *all_present(inputs))]
        is_plain = None not in inputs and len(node.outputs) == 1
        if (
            step
            and is_plain
            and (part := positions.counted_slice(t, step, node, all_present(inputs)))
        ):
            return [part]
        return t.repeat(node, inputs)

    def _if(
        self, node: Node, then: Graph, otherwise: Graph, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        fits = len(node.outputs) == len(then.outputs) == len(otherwise.outputs)
        require(inputs and fits, "its sides do not fit its tensors")

        def side(graph: Graph) -> list[Tensor]:
            return list(map(self.t.as_real, self._call(graph, inputs[1:])))

        sides = partial(side, then), partial(side, otherwise)
        results, misfit = either(self.t, inputs[0], *sides, node.describe())
        if misfit:
            raise misfit
        return results

    def _while(
        self, node: Node, cond: Graph, body: Graph, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        counts = set(map(len, (inputs, node.outputs, cond.inputs, body.inputs, body.outputs)))
        require(len(counts) == 1 and len(cond.outputs) == 1, "its subgraphs do not fit its tensors")
        (enters,) = self._call(cond, inputs)
        if (known := self.t.value(enters)) is not None and not known.any():
            return list(inputs)
        body, openings = positions.with_buffers_in_steps(body, cond)
        t, kept = self.t, {i for i, x in enumerate(body.inputs) if body.outputs[i] is x}

        def carried(values: Sequence[Tensor]) -> list[Tensor]:
            return [x if i in kept else t.as_real(x) for i, x in enumerate(values)]

        def step(carries: list[Tensor], any_step: AnyStep | None) -> Step:
            outer, self._step = self._step, any_step or self._step
            try:
                nexts = self._call(body, carries)
                return Step(carried(nexts), goes_on=self._call(cond, nexts)[0])
            finally:
                self._step = outer

        rounded = {i: t.repeat(opening, [inputs[i]])[0] for i, opening in openings.items()}
        initial = carried([rounded.get(i, x) for i, x in enumerate(inputs)])
        if any(is_blank(x) for i, x in enumerate(initial) if i not in kept):
            # A first step, which nothing will read, shows what the lists are to hold.
            afters = self._call(body, initial)
            initial = [
                tensor_lists.zeros(t, after.shape, after) if is_blank(x) > is_blank(after) else x
                for x, after in zip(initial, afters, strict=True)
            ]
        return counted_loop(t, step, initial, enters=enters, kept=kept)[0]

    def as_output(self, x: Tensor, declared: Tensor) -> Tensor:
        """A copy under the file's name. Unlike a reshape, it leaves every size open."""
        if x.packed:
            raise UnsupportedError("it gives a tensor list as an output")
        op = "TRANSPOSE" if x.rank else "RESHAPE"
        order = self.t.constant(range(x.rank), INT32)
        return self.t.add_node(op, [x, order], [resized(declared, x)])


def _needed(graph: Graph) -> Graph:
    """Tracing leaves trials behind. Nodes that only have effects stay."""
    effects = [node for node in graph.nodes if not node.outputs or node.op == NEXT_STATE]
    ends = [x for node in effects for x in (*node.operands, *node.outputs)]
    kept = {*replace(graph, outputs=(*graph.outputs, *ends)).pruned().nodes, *effects}
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in kept))


def _name_new_tensors(graph: Graph, keeps_name: Callable[[Tensor], bool], names: Names) -> None:
    for tensor in graph.tensors:
        if not keeps_name(tensor):
            producer = graph.producers.get(tensor)
            stem = producer.op.lower() if producer else "constant"
            tensor.name = names.claim(tensor.name or stem)
    for body in (node.attrs["body"] for node in graph.nodes if is_loop(node)):
        _name_new_tensors(body, set(body.inputs).__contains__, names)


def translated(
    graph: Graph, subgraphs: Mapping[int, Graph], shapes: Sequence[Shape]
) -> tuple[Graph, list[int]]:
    """The graph for inputs of these shapes; and for each node, the place of the one it is from."""
    translator = _Translator(subgraphs)
    t, places = translator.t, dict[Node, int]()
    values = {x: replace(x, shape=shape) for x, shape in zip(graph.inputs, shapes, strict=True)}
    own = set(values.values())
    for place, node in enumerate(graph.nodes):
        start, inputs = len(t.nodes), [x and values.get(x, x) for x in node.inputs]
        try:
            if is_control(node):
                results = list(translator.control(node, all_present(inputs)))
                for index, declared in enumerate(node.outputs):
                    if declared in graph.outputs:
                        results[index] = translator.as_output(results[index], declared)
                        own.add(results[index])
            elif any(x and is_blank(x) for x in inputs):
                raise UnsupportedError("it reads a tensor list")
            else:
                results = list(t.repeat_as_declared(node, inputs))
                own.update(results)
        except ModelError as error:
            raise UntranslatedError(node, error) from None
        values.update(zip(node.outputs, results, strict=True))
        places |= dict.fromkeys(t.nodes[start:], place)

    ends = [tuple(values.get(x, x) for x in each) for each in (graph.inputs, graph.outputs)]
    result = _needed(Graph(ends[0], ends[1], tuple(t.nodes)))
    own.update(x for each in (graph, *subgraphs.values()) for x in each.tensors)
    kept_names = Names(x for x in result.tensors if x in own)
    _name_new_tensors(result, own.__contains__, kept_names)
    return result, [places[node] for node in result.nodes]
