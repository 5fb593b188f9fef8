"""Resource variables: out of the graph when a file is loaded, and back in when it is written.

A variable that the graph only reads is a weight: the constant that the initializing subgraph
assigns to it. One that the graph also assigns is state: an `is_state` tensor and a NEXT_STATE node.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.formats.circle import schema
from circlet.formats.circle.document import (
    Document,
    Resources,
    Variable,
    indices,
    origin_of,
    place_of,
    text,
)
from circlet.formats.circle.patch import is_stored_constant
from circlet.ir import INT32, Array, Graph, Node, Tensor, constant
from circlet.ir.graph import NEXT_STATE, Names
from circlet.ir.tensor import same_grid
from circlet.ops import COMPOSITES, Builder
from circlet.support.errors import ModelError
from circlet.support.text import first_few

HANDLE, READ, ASSIGN, CALL_ONCE = "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"

Key = tuple[str, str]
"""A variable's container and name."""

log = logging.getLogger("circlet")


class _UnresolvedError(Exception):
    """Its text is the obstacle. The graph then stays as the file has it."""


def _records_of(root: Any, subgraph: Any, op: str) -> list[Any]:
    code = schema.OPERATOR_CODES[op]
    operators = subgraph.operators or ()
    return [r for r in operators if schema.operator_code(root.operatorCodes[r.opcodeIndex]) == code]


def initializers_of(root: Any, main: int) -> list[int]:
    """The subgraphs that `main` calls once, if it has variables."""
    subgraph = root.subgraphs[main]
    if not _records_of(root, subgraph, HANDLE):
        return []
    options = (record.builtinOptions for record in _records_of(root, subgraph, CALL_ONCE))
    numbers = dict.fromkeys(getattr(each, "initSubgraphIndex", 0) for each in options)
    return [number for number in numbers if number != main and 0 <= number < len(root.subgraphs)]


def separate_first_values(root: Any, number: int) -> None:
    """Converters assign one tensor of zeros to many variables. Each needs its own to train."""
    subgraph, seen = root.subgraphs[number], set()
    computed = {index for op in subgraph.operators or () for index in indices(op.outputs)}
    for record in _records_of(root, subgraph, ASSIGN):
        inputs = indices(record.inputs)
        if len(inputs) != 2 or inputs[1] < 0 or inputs[1] in computed:
            continue
        if inputs[1] in seen:
            subgraph.tensors.append(copy.copy(subgraph.tensors[inputs[1]]))
            record.inputs = [inputs[0], len(subgraph.tensors) - 1]
        seen.add(inputs[1])


def _keys(graph: Graph) -> dict[Tensor, Key]:
    """By handle."""
    keys = {
        node.output: (text(node.attrs.get("container")), text(node.attrs.get("shared_name")))
        for node in graph.nodes
        if node.op == HANDLE and node.outputs
    }
    for node in graph.nodes:
        form = {READ: (1, 1), ASSIGN: (2, 0)}.get(node.op)
        is_sound = form == (len(node.operands), len(node.outputs)) and node.inputs[0] in keys
        others = node.inputs[1:] if is_sound else node.inputs
        if (form and not is_sound) or not keys.keys().isdisjoint(others):
            raise _UnresolvedError(f"variables that are handed to {node.op}")
    if not keys.keys().isdisjoint(graph.outputs):
        raise _UnresolvedError("variables that are outputs")
    return keys


def _check_alike(value: Tensor, read: Tensor, key: Key) -> None:
    """A variable holds bytes, so both ends must give them one meaning."""
    if value.dtype != read.dtype or not same_grid(value, read):
        raise _UnresolvedError(f"variables that change their type or scale ({key[1]!r})")


def _copy(source: Tensor, output: Tensor, names: Names) -> Node:
    shape = constant(source.shape, INT32, names.claim(f"{output.name}/shape"))
    return Node("RESHAPE", (source, shape), (output,))


class _Resolver:
    def __init__(self, graph: Graph, initializers: Sequence[Graph], names: Names) -> None:
        self._graph, self._names = graph, names
        self._keys = _keys(graph)
        self._setup = tuple(node for each in initializers for node in each.nodes)
        self._firsts: dict[Key, Tensor] = {}
        for each in initializers:
            keys = _keys(each)
            assigns = (node.operands for node in each.nodes if node.op == ASSIGN)
            self._firsts |= {keys[handle]: value for handle, value in assigns}
        self._last_assigns = {self._key(n): n for n in graph.nodes if n.op == ASSIGN}
        self._first_reads = {self._key(n): n for n in reversed(graph.nodes) if n.op == READ}
        self._handles = {key: graph.producers[handle] for handle, key in self._keys.items()}
        self.variables: dict[Key, Variable] = {}
        self.renamed: dict[Tensor, Tensor] = {}

    def _key(self, node: Node) -> Key:
        return self._keys[node.operands[0]]

    def _computing(self, values: Sequence[Tensor]) -> tuple[Node, ...]:
        nodes = Graph((), tuple(values), self._setup).pruned().nodes
        if strangers := [node.op for node in nodes if node.op not in COMPOSITES]:
            raise _UnresolvedError(f"variables whose initial values come from {strangers[0]}")
        return nodes

    def _first_state(self, key: Key, before: Tensor) -> Array | None:
        """Without an initial value TFLite Micro starts from zeros, and LiteRT does not run."""
        if (first := self._firsts.get(key)) is None:
            return None
        g, values = Builder(), dict[Tensor | None, Tensor]()
        try:
            for node in self._computing([first]):
                results = g.emit_all(node.op, [values.get(t, t) for t in node.inputs], node.attrs)
                values.update(zip(node.outputs, results, strict=False))
            known = g.known(values.get(first, first), "initial value")
        except ModelError:
            known = None
        if known is None or known.shape != first.shape or first.dtype != before.dtype:
            raise _UnresolvedError(f"variables whose initial values do not fit ({key[1]!r})")
        return np.asarray(known, first.dtype)

    def _weight(self, key: Key, read: Node) -> Tensor:
        first = self._firsts[key]
        _check_alike(first, read.output, key)
        if first.is_constant and key[1] and first not in self.renamed:
            name = self._names.claim(key[1]) if first.name != key[1] else key[1]
            origin = replace(origin_of(first), given_name=name)
            self.renamed[first] = replace(first, name=name, origin=origin)
        self.variables[key] = Variable(self._handles[key], read, None, place_of(first))
        return self.renamed.get(first, first)

    def _state(self, key: Key) -> Tensor:
        read, assign = self._first_reads.get(key), self._last_assigns[key]
        self.variables[key] = Variable(self._handles[key], read, assign, None)
        # The shape of what is read is often left open.
        shape = self._firsts.get(key, assign.operands[1]).shape
        like = read.output if read else replace(assign.operands[1], data=None, origin=None)
        is_own = read and like not in self._graph.outputs
        own = like if is_own else replace(like, name=self._names.claim(key[1]), origin=None)
        return replace(own, shape=shape, unknown_axes=(), is_state=True)

    def resolved(self) -> tuple[Graph, list[int]]:
        """Also, for each node, the place of the one that it came from."""
        weights = {k: n for k, n in self._first_reads.items() if k not in self._last_assigns}
        if lacking := [key[1] for key in reversed(weights) if key not in self._firsts]:
            raise _UnresolvedError(f"variables without initial values ({first_few(lacking)})")
        befores = {key: self._state(key) for key in self._last_assigns}
        current = befores | {key: self._weight(key, read) for key, read in weights.items()}
        setup = self._computing([self._firsts[key] for key in weights])
        nodes, swaps = [(node, 0) for node in setup], dict(self.renamed)
        for place, node in enumerate(self._graph.nodes):
            if node.op == READ:
                value = current[self._key(node)]
                _check_alike(value, node.output, self._key(node))
                if node.output in self._graph.outputs:
                    nodes.append((_copy(value, node.output, self._names), place))
                else:
                    swaps[node.output] = value
            elif node.op == ASSIGN:
                key, value = self._key(node), node.operands[1]
                current[key] = swaps.get(value, value)
                if node is self._last_assigns[key]:
                    nodes.append((self._next_state(key, befores[key], current[key]), place))
            elif node.op not in (HANDLE, CALL_ONCE):
                nodes.append((node, place))
        graph = replace(self._graph, nodes=tuple(node for node, _ in nodes))
        return graph.with_tensors(swaps), [place for _, place in nodes]

    def _next_state(self, key: Key, before: Tensor, after: Tensor) -> Node:
        _check_alike(after, before, key)
        name = self._names.claim(f"{key[1]}/next")
        result = Tensor(name, before.shape, before.dtype, quantization=before.quantization)
        attrs = {"variable": key, "first": self._first_state(key, before)}
        return Node(NEXT_STATE, (before, after), (result,), attrs)


def without_variables(
    graph: Graph,
    initializers: Sequence[int],
    subgraph: Callable[[int], Graph],
    loaded: dict[int, list[Tensor]],
    names: Names,
) -> tuple[Graph, Sequence[int], Resources | None]:
    """The graph, the old place of each node, and what `with_variables` needs.

    Weights take the names of their variables, also among the `loaded` tensors."""
    unchanged = range(len(graph.nodes))
    if not any(node.op == HANDLE for node in graph.nodes):
        return graph, unchanged, None
    try:
        resolver = _Resolver(graph, [subgraph(number) for number in initializers], names)
        resolved, places = resolver.resolved()
    except _UnresolvedError as error:
        for number in initializers:
            loaded.pop(number, None)
        nodes = (
            replace(n, attrs={**n.attrs, "obstacle": str(error)}) if n.op in (HANDLE, READ) else n
            for n in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes)), unchanged, None
    for number in initializers:
        loaded[number] = [resolver.renamed.get(tensor, tensor) for tensor in loaded[number]]
    calls = tuple(node for node in graph.nodes if node.op == CALL_ONCE)
    return resolved, places, Resources(calls, tuple(initializers), resolver.variables)


def _read_weights(document: Document, graph: Graph) -> tuple[list[Node], dict[Tensor, Tensor]]:
    """The nodes that read the weights which are still the file's, and what they give for each."""
    assert document.resources
    stored = {place_of(t): t for t in graph.tensors if is_stored_constant(document, t)}
    nodes, swaps, lost = [], {}, []
    for key, (handle, read, assign, place) in document.resources.variables.items():
        if read and place and (weight := stored.get(place)):
            swaps[weight] = replace(read.output, quantization=weight.quantization)
            nodes += [handle, replace(read, inputs=handle.outputs, outputs=(swaps[weight],))]
        elif not assign:
            lost.append(key[1])
    if lost and len(document.root.signatureDefs or ()) > 1:
        log.warning(
            "%r no longer reads the variables %s, so what other signatures do to them does "
            "not reach it",
            document.signature,
            first_few(lost),
        )
    return nodes, swaps


def with_variables(document: Document | None, graph: Graph) -> Graph:
    """The graph as a file holds it. All is read at the start, before anything is assigned."""
    if document is None or document.resources is None:
        return graph
    opening, swaps = _read_weights(document, graph)
    nodes = []
    for node in graph.nodes:
        if node.op != NEXT_STATE:
            nodes.append(node)
            continue
        handle, read, assign, _ = document.resources.variables[node.attrs["variable"]]
        before, after = node.operands
        assert assign
        opening.append(handle)
        if read:
            swaps[before] = replace(before, is_state=False)
            opening.append(replace(read, inputs=handle.outputs, outputs=(before,)))
        nodes.append(replace(assign, inputs=(handle.output, after)))
    return replace(graph, nodes=(*document.resources.calls, *opening, *nodes)).with_tensors(swaps)
