"""Graphs as text, with a line for each node. The same graph always gives the same text.

Names repeat and can be long, so tensors are numbered in the order in which they appear. Users' text
is shown as Python literals, whose escapes keep it from steering a terminal.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from circlet.ir.graph import Graph, Node
from circlet.ir.loop import Loop, is_loop
from circlet.ir.tensor import Tensor
from circlet.support.text import printable

VALUES_SHOWN = 8
BYTES_SHOWN = 32


def _changed_fields(record: Any) -> dict[str, Any]:
    pairs = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in pairs if repr(value) != repr(field.default)}


def value_text(value: Any) -> str:
    """An attribute, without spaces outside its strings."""
    if isinstance(value, np.ndarray | np.generic):
        is_short = value.size <= VALUES_SHOWN
        return value_text(value.tolist()) if is_short else f"{value.dtype}{value_text(value.shape)}"
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, bytes) and len(value) > BYTES_SHOWN:
        return f"bytes[{len(value)}]"
    if value is None or isinstance(value, int | str | bytes):
        return repr(value)
    if isinstance(value, range):
        return f"{value.start}:{value.stop}:{value.step}"
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, Tensor):
        return type_text(value)
    if dataclasses.is_dataclass(value):
        value = _changed_fields(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(attribute_texts(value)) + "}"
    if isinstance(value, tuple | list):
        return "[" + ",".join(map(value_text, value)) + "]"
    return f"<{type(value).__name__}>"  # its repr might hold an address


def attribute_texts(attrs: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value_text(value)}" for name, value in attrs.items()]


def type_text(tensor: Tensor) -> str:
    sizes = ("?" if i in tensor.unknown_axes else str(n) for i, n in enumerate(tensor.shape))
    text = f"{tensor.storage.name}[{','.join(sizes)}]"
    if (steps := tensor.quantization) is None:
        return text
    if steps.scale.size != 1 or steps.zero_point.size != 1:
        return f"{text}{{{steps.scale.size} scales on axis {steps.axis}}}"
    return f"{text}{{scale={steps.scale.item():.7g},zero_point={steps.zero_point.item()}}}"


class Printer:
    """Collects lines. A tensor that no line has written is declared before its first reader."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers: dict[Tensor, int] = {}
        self._title = ""
        self._layer: str | None = None
        self._indent = "  "

    def text(self) -> str:
        return "".join(f"{printable(line)}\n" for line in self._lines)

    def line(self, text: str) -> None:
        if self._title:
            self._lines.append(f"{self._title}:")
            self._title = ""
        self._lines.append(f"{self._indent}{text}")

    @contextlib.contextmanager
    def indented(self, heading: str) -> Iterator[None]:
        self.line(f"{heading}:")
        self._indent += "  "
        yield
        self._indent = self._indent[2:]

    def section(self, title: str) -> None:
        """Its title is printed with its first line, if it gets one."""
        self._title, self._layer = title, None

    def layer(self, name: str) -> None:
        """Say which of the model's layers the following lines belong to, if that is news."""
        if name != self._layer:
            self.line(f"# {name!r}")
            self._layer = name

    def write(self, tensor: Tensor) -> str:
        return f"%{self._numbers.setdefault(tensor, len(self._numbers))}: {type_text(tensor)}"

    def declare(self, kind: str, tensor: Tensor) -> None:
        values = tensor.data if tensor.master is None else tensor.master
        is_short = values is not None and values.size <= VALUES_SHOWN and kind == "constant"
        shown = f" {value_text(values)}" if is_short else ""
        self.line(f"{self.write(tensor)} = {kind} {tensor.name!r}{shown}")

    def read(self, tensor: Tensor | None) -> str:
        if tensor is None:
            return "_"
        if tensor not in self._numbers:
            self.declare("constant" if tensor.is_constant else "variable", tensor)
        return f"%{self._numbers[tensor]}"

    def read_all(self, tensors: Iterable[Tensor | None]) -> str:
        return ", ".join(map(self.read, tensors))

    def inputs(self, tensors: Iterable[Tensor]) -> None:
        self.section("inputs")
        for tensor in tensors:
            self.declare("input", tensor)

    def node(self, node: Node, *remarks: str, layer: str | None = None) -> None:
        if node.outputs:
            self.layer(node.output.name if layer is None else layer)
        call = f"{node.op}({self.read_all(node.inputs)})"
        results = ", ".join(map(self.write, node.outputs))
        attrs = {name: value for name, value in node.attrs.items() if name != "body"}
        self.line(" ".join([results, "=", call, *attribute_texts(attrs), *remarks]))
        if is_loop(node):
            self._body(Loop.of(node).body)

    def _body(self, body: Graph) -> None:
        with self.indented(f"each step, from {', '.join(map(self.write, body.inputs))}"):
            for node in body.nodes:
                self.node(node)
            self.line(f"gives {self.read_all(body.outputs)}")

    def outputs(self, tensors: Iterable[Tensor]) -> None:
        self.section("outputs")
        self.line(self.read_all(tensors))


def graph_text(graph: Graph) -> str:
    printer = Printer()
    printer.inputs(graph.inputs)
    printer.section("nodes")
    for node in graph.nodes:
        printer.node(node)
    printer.outputs(graph.outputs)
    return printer.text()
