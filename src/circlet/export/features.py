"""The record that holds a sample's features, and the routes to it and from it."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from circlet.compiler import Program, Task
from circlet.compiler.graph.cut import after_features, find_features
from circlet.export.digests import digests_of
from circlet.export.flash import Tables
from circlet.export.routes import Step, joined, route_from, route_to
from circlet.ir import FLOAT32, WORD_BYTES, Tensor
from circlet.ir.storage import stored_values
from circlet.kernels import align


def _name_or_table(tensor: Tensor) -> Any:
    """A skeleton lacks the values of its file's constants, and a table has no name of its own."""
    return tensor.name if tensor.origin or tensor.data is None else tensor.data


def _values(tensor: Tensor) -> Any:
    return stored_values(tensor), tensor.master


class Side:
    """Training or predicting. Each has a graph of its own, so digests say what both compute."""

    def __init__(self, task: Task, program: Program, inputs: int) -> None:
        self.graph, self.program, self._inputs = task.graph, program, inputs
        self._changing = [*task.state.tensors, *task.graph.inputs[inputs:]]
        self._keys = digests_of(task.graph, _name_or_table)
        self.tensors = {key: tensor for tensor, key in reversed(self._keys.items())}

    def needs(self, has_backbone: bool) -> list[str]:
        """The features, and the inputs that the head reads itself, as their ports hold them."""
        graph = self.graph
        features = find_features(graph, self._changing) if has_backbone else []
        head = after_features(graph, features)
        read = {*head.consumers, *head.outputs}
        entered = zip(graph.inputs[: self._inputs], self.program.effects[0].writes, strict=False)
        passed_on = [held for tensor, held in entered if tensor in read]
        return [self._keys[tensor] for tensor in (*features, *passed_on)]

    def results(self, keys: Sequence[str]) -> dict[Tensor, str]:
        """The Program's that have one of these keys."""
        roots = self.program.roots
        return {roots.get(t, t): key for t, key in self._keys.items() if key in keys}

    def route_to(self, keys: Sequence[str]) -> list[Step] | None:
        results = {key: tensor for tensor, key in self.results(keys).items()}
        return route_to(self.program, set(results.values())) if len(results) == len(keys) else None

    def route_from(self, keys: Sequence[str]) -> list[Step] | None:
        return route_from(self.program, self.results(keys), self._inputs)

    def float_work(self, route: Sequence[Step]) -> list[str]:
        """The calls whose rounding may depend on the plan."""
        rows = {row for step in route for row in step.calls}
        rounding = (e for e in self.program.effects if any(t.dtype == FLOAT32 for t in e.writes))
        kernels = [
            self.program.body[row].kernel for e in rounding for row in e.calls if row in rows
        ]
        return [f"{kernel.kernel} {kernel.params}" for kernel in kernels]


class Part(NamedTuple):
    offset: int
    size: int
    """In bytes, as is the offset."""
    is_float: bool


class Features:
    """Where the two Programs cannot share a cut, the record holds the inputs."""

    def __init__(self, train: Side, predict: Side, copies: int) -> None:
        """A file batch holds that many `copies` of what a call takes."""
        self._train, self._predict = train, predict
        if not self._find_routes(has_backbone=True):
            is_found = self._find_routes(has_backbone=False)
            assert is_found
        self.size = 0
        self._parts: dict[str, Part] = {}
        for key in self._keys:
            tensor = self._maker.tensors[key]
            size = tensor.storage.run_time_bytes(tensor.size) // copies
            self._parts[key] = Part(self.size, size, tensor.dtype == FLOAT32)
            self.size += align(size, WORD_BYTES)

    def _find_routes(self, has_backbone: bool) -> bool:
        train, predict = sides = self._train, self._predict
        self._keys = keys = list(
            dict.fromkeys(k for side in sides for k in side.needs(has_backbone))
        )
        makers = {side: route for side in sides if (route := side.route_to(keys)) is not None}
        users = {side: route for side in sides if (route := side.route_from(keys)) is not None}
        if not makers or len(users) < len(sides):
            return False
        # The predicting Program spares the prepared weights, but training must not see other bits.
        work = {side: side.float_work(route) for side, route in makers.items()}
        self._maker = predict if work.get(predict) == work.get(train, work.get(predict)) else train
        self._making, self._using = makers[self._maker], users
        return True

    @property
    def are_made_in_training(self) -> bool:
        """By the training Program's calls."""
        return self._maker is self._train

    def tag(self) -> int:
        """Of the frozen layers and their weights alone."""
        outputs = tuple(self._maker.tensors[key] for key in self._keys)
        digests = digests_of(replace(self._maker.graph, outputs=outputs).pruned(), _values)
        return zlib.crc32(" ".join(digests[tensor] for tensor in outputs).encode())

    def _route_text(
        self, tables: Tables, side: Side, name: str, route: Sequence[Step], first_row: int
    ) -> str:
        lines, keys = [f"static const stretch {name}[] = {{"], side.results(self._keys)
        for calls, results in route:
            place, part = "NONE", Part(0, 0, False)
            for tensor, address in results:
                place, part = tables.place(side.program, address), self._parts[keys[tensor]]
            rows = f"{calls.start - first_row}, {calls.stop - first_row}"
            lines.append(f"    {{{rows}, {place}, {part.offset}, {part.size}, {part.is_float:d}}},")
        return "\n".join([*lines, "    {-1, 0, NONE, 0, 0, 0},", "};"])

    def _routes(self) -> list[tuple[Side, str, list[Step], int]]:
        """Each with its name, and the number of its table's first call."""
        train, predict = self._train, self._predict
        learning, until_loss = self._using[train], train.program.calls_until_loss
        forward = [step for step in learning if step.calls.stop <= until_loss]
        return [
            (self._maker, "features_route", joined(self._making), 0),
            (predict, "predict_route", joined(self._using[predict]), 0),
            (train, "forward_route", joined(forward), 0),
            (train, "backward_route", joined(learning[len(forward) :]), until_loss),
        ]

    @property
    def stretch_count(self) -> int:
        return sum(len(route) + 1 for _, _, route, _ in self._routes())

    def text(self, tables: Tables) -> str:
        return "\n".join(self._route_text(tables, *each) for each in self._routes())
