"""The places in the arena where firmware may write its inputs.

They are the predicting Program's ports, which neither pending gradients nor prepared weights
overlap. Training moves the inputs to its own ports, so neither layout is constrained.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from circlet.compiler import Address, Program
from circlet.export.c_text import float_literal
from circlet.export.flash import Tables
from circlet.export.signature import Argument, Signature
from circlet.ir import WORD_BYTES, Tensor, is_byte
from circlet.kernels import align


class InputBuffer(NamedTuple):
    argument: Argument
    """With the type and the steps that the first layer reads."""
    address: Address
    training_address: Address

    @property
    def size(self) -> int:
        return self.argument.count * self.argument.dtype.itemsize


@dataclass
class _Block:
    start: int
    size: int
    goal: int


def _moves(blocks: Sequence[_Block]) -> Iterator[tuple[str, int, int, int]]:
    """Calls that bring each block to its goal, and never overwrite one that has yet to move."""
    ordered = sorted(blocks, key=lambda block: block.start)
    for last in reversed(range(len(ordered))):
        for index in range(last):
            low, high = ordered[index : index + 2]
            if low.goal > high.goal:
                yield "swap_words", low.start, high.start, high.start + high.size
                high.start, low.start = low.start, low.start + high.size
                ordered[index : index + 2] = high, low
    falling = [block for block in ordered if block.goal < block.start]
    rising = [block for block in reversed(ordered) if block.goal > block.start]
    for block in (*falling, *rising):
        yield "move_words", block.goal, block.start, block.start + block.size


def _held_inputs(program: Program) -> list[Tensor]:
    return list(program.effects[0].writes)


class InputBuffers:
    """An input has none if the two Programs hold it in different types."""

    def __init__(self, signature: Signature, train: Program, predict: Program) -> None:
        self._inputs, self._train = signature.inputs, train
        self.by_name: dict[str, InputBuffer] = {}
        for index, argument in enumerate(signature.inputs):
            held = _held_inputs(predict)[index]
            if held.dtype == _held_inputs(train)[index].dtype:
                stored = argument
                if is_byte(held) and not is_byte(argument.tensor):
                    stored = replace(argument, tensor=held, dtype=held.dtype)
                addresses = predict.ports[index].address, train.ports[index].address
                self.by_name[argument.name] = InputBuffer(stored, *addresses)

    def declarations(self, name: str) -> str:
        lines = []
        for argument, _, _ in self.by_name.values():
            macro = f"{name}_{argument.name}_buffer".upper()
            if (steps := argument.tensor.quantization) and argument.dtype.itemsize == 1:
                lines.append(f"#define {macro}_SCALE {float_literal(steps.scale[0])}")
                lines.append(f"#define {macro}_ZERO_POINT ({steps.zero_point[0]})")
            function = f"{name}_{argument.name}_buffer"
            lines.append(f"{name.upper()}_API {argument.c_type} *{function}(void *arena);")
        return "\n".join(lines)

    def definitions(self, name: str, tables: Tables) -> str:
        return "".join(
            f"{argument.c_type} *{name}_{argument.name}_buffer(void *arena) {{\n"
            f"    return is_ready(arena) ? ({argument.c_type} *){self._at(tables, address)} : NULL;"
            "\n}\n\n"
            for argument, address, _ in self.by_name.values()
        )

    def putting_lines(self, tables: Tables) -> str:
        """The place of the first input, and a function that writes one of its real values."""
        buffer = self.by_name[self._inputs[0].name]
        argument, value = buffer.argument, "value"
        if (steps := argument.tensor.quantization) and argument.dtype.itemsize == 1:
            grid = f"{float_literal(steps.scale[0])}, {steps.zero_point[0]}"
            lowest, as_onnx = np.iinfo(argument.dtype).min, int(steps.rounds_as_onnx)
            value = f"({argument.c_type})quantize_value(value, {grid}, {lowest}, {as_onnx})"
        return (
            f"#define FIRST_INPUT {tables.place(self._train, buffer.address)}\n\n"
            "static inline void put_input(void *input, size_t index, float value) {\n"
            f"    (({argument.c_type} *)input)[index] = {value};\n}}"
        )

    def _at(self, tables: Tables, address: Address) -> str:
        return f"at(arena, {tables.place(self._train, address)})"

    def moving_lines(self, tables: Tables) -> str:
        """They bring the inputs that lie in their buffers to where training reads them."""
        buffers = self.by_name.values()
        blocks = [
            _Block(each.address.offset, align(each.size, WORD_BYTES), each.training_address.offset)
            for each in buffers
        ]
        lines, is_there = [], {}
        for function, *offsets in _moves(blocks):
            places = (tables.place(self._train, Address("workspace", each)) for each in offsets)
            lines.append(f"        {function}(arena, {', '.join(places)});")
        if not lines:
            return ""
        for name, buffer in self.by_name.items():
            is_there[name] = f"{name} == {self._at(tables, buffer.address)}"
        for argument in (each for each in self._inputs if each.name in self.by_name):
            moved = self._at(tables, self.by_name[argument.name].training_address)
            assignment = f"{argument.name} = (const {argument.c_type} *){moved};"
            lines.append(f"        if ({is_there[argument.name]}) {assignment}")
        return "\n".join([f"    if ({' || '.join(is_there.values())}) {{", *lines, "    }", ""])
