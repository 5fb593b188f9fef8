"""What the exported functions take and give, and the lines that move it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.compiler import Port, Program
from circlet.export.c_text import float_literal
from circlet.export.flash import Tables
from circlet.ir import BOOL, FLOAT32, Shape, Tensor
from circlet.training.step.boxes import DETECTION, FURTHEST
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.objective import StepTasks

C_TYPES = {
    "float32": "float",
    "int32": "int32_t",
    "int16": "int16_t",
    "int8": "int8_t",
    "uint8": "uint8_t",
}


@dataclass(frozen=True)
class Argument:
    name: str
    tensor: Tensor
    """The model's input or output that it belongs to."""
    dtype: np.dtype[Any]
    shape: Shape
    """Of what one call takes or gives."""
    is_label: bool = False
    is_probability: bool = False
    is_boxes: bool = False
    ignored: int | None = None
    """The label that is left out, as IGNORED then is too."""
    classes: int = 0

    @property
    def is_flag(self) -> bool:
        return self.tensor.dtype == BOOL

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def c_type(self) -> str:
        return C_TYPES[self.dtype.name]

    @property
    def is_by_value(self) -> bool:
        return self.is_label and self.count == 1

    def parameter(self, is_written: bool = False) -> str:
        if self.is_by_value:
            return f"{self.c_type} {self.name}"
        return f"{'' if is_written else 'const '}{self.c_type} *{self.name}"

    def taking(self, place: str, port: Port, copies: int) -> str:
        """The call that checks it and puts it into the arena."""
        source = f"&{self.name}" if self.is_by_value else self.name
        common = f"at(arena, {place}), {source}, {self.count}, {copies}"
        if self.ignored is not None and self.is_label:
            return f"take_labels({common}, {self.classes}, {self.ignored}, kept)"
        if self.ignored is not None:
            return f"take_marks({common}, {self.ignored}, kept)"
        if self.is_boxes:
            return f"take_boxes({common}, {self.classes}, {float_literal(FURTHEST)})"
        if port.kind == "indices":
            lowest = "INT32_MIN" if port.bounds[0] == -(2**31) else port.bounds[0]
            return f"take_indices({common}, {lowest}, {port.bounds[1]})"
        if port.kind == "bytes" and self.dtype == FLOAT32:
            grid = f"{float_literal(port.scale)}, {port.zero_point}, {port.bounds[0]}"
            return f"take_reals({common}, {grid}, {int(port.rounds_as_onnx)})"
        if self.is_flag or self.is_probability:
            return f"take_fractions({common}, {int(self.is_flag)})"
        return f"take_{port.kind}({common})"


class Signature:
    """A call takes one sample; or, if the model mixes those of its own batch, that many."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        reals: Sequence[Tensor],
        outputs: Sequence[Tensor],
        tasks: StepTasks,
        results: Sequence[Tensor],
    ) -> None:
        """The `reals` have targets, and the `outputs` are what a prediction gives."""
        file_batch = tasks.train.file_batch_size
        self.samples = 1 if tasks.forward.can_pad else file_batch
        self.copies = file_batch // self.samples
        """A shorter file batch is filled up with copies, which count for nothing."""

        def argument(
            stem: str, index: int, count: int, declared: Tensor, actual: Tensor
        ) -> Argument:
            name = stem if count == 1 else f"{stem}_{index}"
            shape = (
                actual.shape
                if self.copies == 1
                else (actual.shape[0] // file_batch, *actual.shape[1:])
            )
            return Argument(name, declared, actual.storage.run_time_type, shape, stem == "label")

        data = tasks.train.graph.inputs
        self.inputs = [argument("input", i, len(inputs), t, data[i]) for i, t in enumerate(inputs)]
        self.targets = [
            argument(
                "label" if term.takes_indices else "target",
                i,
                len(reals),
                reals[i],
                data[len(inputs) + i],
            )
            for i, term in enumerate(tasks.terms)
        ]
        for index, term in enumerate(tasks.terms):
            if term.loss == "binary_cross_entropy":
                self.targets[index] = replace(self.targets[index], is_probability=True)
            elif term.loss == DETECTION:
                classes = tasks.targets[index].classes
                self.targets[index] = replace(self.targets[index], is_boxes=True, classes=classes)
        self.labels_per_sample = 1
        """What a sample adds to the divisor of a batch's mean, unless some are ignored."""
        if tasks.ignores:
            (target,), (layout,) = self.targets, tasks.targets
            ignored = IGNORED if layout.ignore_label is None else layout.ignore_label
            self.targets = [replace(target, ignored=ignored, classes=layout.classes)]
            self.labels_per_sample = target.count // self.samples
        self.outputs = [
            argument("output", i, len(outputs), t, results[i]) for i, t in enumerate(outputs)
        ]

    def fields(self) -> dict[str, str]:
        """The lists of parameters, and of their names."""
        groups = {"input": self.inputs, "target": self.targets, "output": self.outputs}
        fields = {}
        for kind, group in groups.items():
            parameters = (each.parameter(is_written=kind == "output") for each in group)
            fields[f"{kind}_parameters"] = ", ".join(parameters)
            fields[f"{kind}_names"] = ", ".join(each.name for each in group)
        return fields

    def taking_lines(
        self, tables: Tables, program: Program, prefix: str, arguments: Sequence[Argument]
    ) -> str:
        lines, ports = [], dict(zip([*self.inputs, *self.targets], program.ports, strict=False))
        for argument in arguments:
            port = ports[argument]
            call = argument.taking(tables.place(program, port.address), port, self.copies)
            status = "BAD_INPUT" if argument in self.inputs else "BAD_TARGET"
            lines.append(f"    if (!{call}) return {prefix}_{status};")
        return "\n".join(lines)

    def giving_lines(self, tables: Tables, program: Program) -> str:
        ports = [port for port in program.ports if port.kind == "output"]
        lines = []
        for each, port in zip(self.outputs, ports, strict=True):
            source = f"at(arena, {tables.place(program, port.address)})"
            size = f"{each.count} * sizeof *{each.name}"
            lines.append(f"    if ({each.name}) memcpy({each.name}, {source}, {size});")
        return "\n".join(lines)
