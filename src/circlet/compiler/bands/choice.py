"""Choosing the stretches that run in bands, and the bands' heights, from sizes alone."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import NamedTuple

from circlet.compiler.bands.stretch import Flow, Stretch, rows_read
from circlet.compiler.task import Task
from circlet.ir import Graph, Node, Tensor, run_time_bytes
from circlet.ops import PRIMITIVES
from circlet.ops.registry import find_roots
from circlet.ops.window import OnImages

LIMIT_RATIO = 0.88
"""From one limit to the next. Bands that save less than this are not worth trying."""
FEWEST_BANDS, MOST_BANDS = 3, 128
MOST_PEELED = 8
"""Bands near an edge differ from the others, so each has kernel calls of its own."""
# Costs are in bytes copied.
CALL_COST = 1024
PEELED_CALL_COST = 4096


def _has_window(node: Node) -> bool:
    return isinstance(PRIMITIVES[node.op], OnImages)


def _pads_a_copy(node: Node) -> bool:
    record = PRIMITIVES[node.op]
    if not (isinstance(record, OnImages) and record.pads_a_copy):
        return False
    return any(map(any, node.attrs["window"].margins))


def has_frozen_windows(task: Task) -> bool:
    """A quick test. Bands cannot help without."""
    windows = list(filter(_has_window, task.graph.nodes))
    if not (windows and task.differentiates):
        return bool(windows)
    learning = task.graph.downstream_of(task.state.tensors)
    return any(node.output not in learning for node in windows)


class _Option(NamedTuple):
    first: int
    """The position of its first node."""
    height: int
    flows: dict[Tensor, Flow]
    peak: int
    cost: int


class _Estimate:
    """What a stretch takes at one height, as it grows from its last node towards the input."""

    def __init__(self, rows: int, height: int) -> None:
        self.height, self._bands = height, math.ceil(rows / height)
        self._lasting = self._passing = self._cost_of_band = self._calls = 0
        self._ahead = self._behind = 0

    @property
    def peeled(self) -> int:
        return 1 + 2 * self._ahead + self._behind

    @property
    def bytes(self) -> int:
        return self._lasting + self._passing

    @property
    def cost(self) -> int:
        each = self._cost_of_band + CALL_COST * self._calls
        return self._bands * each + PEELED_CALL_COST * self.peeled * self._calls

    def add_layer(self, weight_bytes: int) -> None:
        self._calls += 1
        self._cost_of_band += weight_bytes

    def add_tensor(self, flow: Flow, row: int, made_row: int, is_shared: bool) -> None:
        """One between two nodes. `made_row` is what its reader adds for a row of the output."""
        rows = self.height * flow.rate
        band, held = rows * row, flow.overlap * row
        self._ahead = max(self._ahead, math.ceil(flow.lead / rows))
        self._behind = max(self._behind, math.ceil(-flow.tail / rows))
        # The loop's carries lie beside their first values.
        self._lasting += 2 * held + (band if is_shared else 0)
        beside = max(self.height * made_row, band if held else 0)
        self._passing = max(self._passing, held + band + beside)
        if held:
            self._calls += 1
            self._cost_of_band += 2 * held + band


class BandChoice:
    """Nodes that depend on a tensor in `learning` stay whole, and their bytes do not count.
    A tensor in `whole` may end a stretch, but never lies within one."""

    def __init__(
        self, graph: Graph, learning: Iterable[Tensor], whole: Collection[Tensor] = ()
    ) -> None:
        self._whole = whole
        self._graph, self._data = graph, graph.downstream_of(graph.inputs)
        self._learning = graph.downstream_of(learning)
        self._nodes = nodes = [node for node in graph.nodes if node.output in self._data]
        self._last_read = {x: time for time, node in enumerate(nodes) for x in node.operands}
        self._last_read |= dict.fromkeys(graph.outputs, len(nodes))
        self._rows_read = cache(partial(rows_read, data=self._data))
        self._live, self._plain = self._plain_bytes()
        self.plain_peak = max(self._plain, default=0)

    def _plain_bytes(self) -> tuple[list[int], list[int]]:
        """What is alive before each node, and while it runs whole."""
        roots, ends = find_roots(self._nodes), dict[Tensor, int]()
        for tensor, time in self._last_read.items():
            root = roots.get(tensor, tensor)
            if root in self._data and root not in self._learning:
                ends[root] = max(ends.get(root, time), time)
        alive = sum(run_time_bytes(x) for x in self._graph.inputs if x in ends)
        before, during = [], []
        for time, node in enumerate(self._nodes):
            read = {roots.get(x, x) for x in node.operands}
            freed = [run_time_bytes(x) for x in read if ends.get(x) == time]
            made = sum(run_time_bytes(x) for x in node.outputs if x in ends)
            added = 0 if PRIMITIVES[node.op].in_place and made in freed else made
            if _pads_a_copy(node):
                copy = run_time_bytes(node.operands[0])
                added = max(copy, copy + made - sum(freed))
            before.append(alive)
            during.append(0 if node.output in self._learning else alive + added)
            alive += made - sum(freed)
        return before, during

    def _only_finishes(self, node: Node) -> bool:
        """Such as a bias or an activation, which is better left with the layer before it."""
        return PRIMITIVES[node.op].in_place and sum(x in self._data for x in node.operands) == 1

    def _row_bytes(self, tensor: Tensor, flow: Flow) -> int:
        return run_time_bytes(tensor) // (tensor.shape[0] * tensor.shape[flow.axis])

    def _end_axis(self, last: int) -> int | None:
        """The axis of the rows, if a stretch may end there. Its bands must be runs of bytes."""
        node = self._nodes[last]
        shape = node.output.shape
        axis = next((axis for axis in range(1 - len(shape), -1) if shape[axis] > 1), None)
        if axis is None or PRIMITIVES[node.op].is_view:
            return None
        follower = self._graph.sole_consumer(node.output)
        if follower and follower.output not in self._learning and self._only_finishes(follower):
            return None if self._rows_read(follower, axis) else axis
        return axis

    def _grow(self, last: int, flows: dict[Tensor, Flow]) -> Iterator[int]:
        """The positions from `last` down that can join its stretch. Each fills in `flows`."""
        for first in range(last, -1, -1):
            node = self._nodes[first]
            flow = flows.get(node.output)
            is_wanted = self._last_read.get(node.output, 0) > last or node.output in self._whole
            escapes = first < last and is_wanted
            if flow is None or escapes or node.output in self._learning:
                return
            if (reads := self._rows_read(node, flow.axis)) is None:
                return
            for x, rows in zip(node.operands, reads, strict=True):
                if rows and x in self._data:
                    wanted = flow.through(rows)
                    if (joined := flows.get(x, wanted).joined(wanted)) is None:
                        return
                    flows[x] = joined
            yield first

    def _options_until(self, last: int) -> Iterator[_Option]:
        if (axis := self._end_axis(last)) is None:
            return
        output = self._nodes[last].output
        flows, rows = {output: Flow(axis)}, output.shape[axis]
        heights = (1 << power for power in range(rows.bit_length()))
        estimates = [_Estimate(rows, h) for h in heights if FEWEST_BANDS <= rows / h <= MOST_BANDS]
        has_window, plain_peak = False, 0
        for first in self._grow(last, flows):
            node = self._nodes[first]
            self._account_for(node, flows, output, estimates)
            estimates = [each for each in estimates if each.peeled <= MOST_PEELED]
            if not estimates:
                return
            has_window |= _has_window(node)
            plain_peak = max(plain_peak, self._plain[first])
            if not has_window or PRIMITIVES[node.op].is_view or self._only_finishes(node):
                continue
            whole = self._live[first] + run_time_bytes(output)
            for each in (each for each in estimates if whole + each.bytes < plain_peak):
                yield _Option(first, each.height, flows, whole + each.bytes, each.cost)

    def _account_for(
        self, node: Node, flows: dict[Tensor, Flow], output: Tensor, estimates: list[_Estimate]
    ) -> None:
        if not (PRIMITIVES[node.op].is_view or self._only_finishes(node)):
            weight_bytes = sum(x.nbytes for x in node.operands if x not in self._data)
            for estimate in estimates:
                estimate.add_layer(weight_bytes)
        if node.output is output:
            return
        *others, reader = self._graph.consumers[node.output]
        record, flow, made = PRIMITIVES[reader.op], flows[node.output], flows[reader.output]
        takes_room = not (record.is_view or record.in_place or reader.output is output)
        made_row = made.rate * self._row_bytes(reader.output, made) if takes_room else 0
        row = self._row_bytes(node.output, flow)
        for estimate in estimates:
            estimate.add_tensor(flow, row, made_row, is_shared=bool(others))

    @cached_property
    def _options(self) -> list[list[_Option]]:
        """By the position of their last node."""
        return [list(self._options_until(last)) for last in range(len(self._nodes))]

    @cached_property
    def _lowest_peak(self) -> int:
        lowest = [0]
        for plain, options in zip(self._plain, self._options, strict=True):
            in_bands = (max(lowest[each.first], each.peak) for each in options)
            lowest.append(min([max(lowest[-1], plain), *in_bands]))
        return lowest[-1]

    def _cheapest(self, limit: int) -> list[tuple[_Option, int]]:
        """Options with the positions of their last nodes. Some must keep to `limit`."""
        costs, taken = [0.0], list[_Option | None]()
        for plain, options in zip(self._plain, self._options, strict=True):
            cost, choice = costs[-1] if plain <= limit else math.inf, None
            for each in options:
                if each.peak <= limit and costs[each.first] + each.cost < cost:
                    cost, choice = costs[each.first] + each.cost, each
            costs.append(cost)
            taken.append(choice)
        chosen, last = [], len(taken) - 1
        while last >= 0:
            if option := taken[last]:
                chosen.append((option, last))
            last = (option.first if option else last) - 1
        return chosen[::-1]

    @cached_property
    def limits(self) -> list[int]:
        """Each gives other stretches than the one before, down to the lowest that can be kept."""
        if self._lowest_peak > LIMIT_RATIO * self.plain_peak:
            return []
        steps = (int(self.plain_peak * LIMIT_RATIO**power) for power in itertools.count(1))
        limits = [*itertools.takewhile(self._lowest_peak.__lt__, steps), self._lowest_peak]
        return [min(alike) for _, alike in itertools.groupby(limits, self._cheapest)]

    def within(self, limit: int) -> list[Stretch]:
        """The cheapest stretches that keep to `limit`, or come nearest to it."""
        return [
            Stretch(self._nodes[option.first : last + 1], option.flows, option.height)
            for option, last in self._cheapest(max(limit, self._lowest_peak))
        ]
