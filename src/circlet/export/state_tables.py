"""The tensors in training as C tables, and their first values in flash.

A quantized weight begins as its file's codes, which the frozen part of its layer may read too.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.export.c_text import plain, struct_initializer
from circlet.export.flash import WeightsBlock
from circlet.ir import FLOAT32, WORD_BYTES, Array, Tensor, is_byte
from circlet.ir.storage import has_moved
from circlet.kernels import Axis, coalesce
from circlet.ops.stored import form_of, scales_of
from circlet.passes.variables import Adapter, SomeChannels, in_file_layout
from circlet.quant.codes import grid_of_part
from circlet.training.step.spec import StepSpec


class _Stored(NamedTuple):
    """A variable's first values: runs of `length` among a constant's, `stride` apart."""

    codes: Tensor
    start: int
    length: int
    stride: int


def _axes(variable: Tensor) -> list[Axis]:
    """The loops that walk a variable's values in the order of its file."""
    view = in_file_layout(variable, np.empty(variable.size, np.int8))
    return coalesce(map(Axis, view.shape, view.strides), at_least=1)


def _whole(codes: Tensor) -> _Stored:
    return _Stored(codes, 0, codes.size, 0)


def _some_channels(adapter: SomeChannels, weight: Tensor, block: WeightsBlock) -> _Stored:
    """Within the whole weight, if flash has that anyway."""
    axis, channels = adapter.axis, adapter.channels
    if block.holds(weight):
        each = math.prod(weight.shape[axis + 1 :])
        start, stride = channels.start * each, weight.shape[axis] * each
        return _Stored(weight, start, len(channels) * each, stride)
    data = None if weight.data is None else weight.data.take(channels, axis)
    grid = grid_of_part(weight, axis, channels)
    return _whole(replace(weight, shape=adapter.parts[0].shape, data=data, quantization=grid))


def _stored(spec: StepSpec, block: WeightsBlock) -> Iterator[tuple[Tensor, _Stored]]:
    for weight, variable in spec.trained.variables.weights.items():
        if not is_byte(weight) or has_moved(weight):
            continue
        codes = weight if weight.master is None else replace(weight, master=None)
        if isinstance(variable, SomeChannels):
            yield variable.variables[0], _some_channels(variable, codes, block)
        elif not isinstance(variable, Adapter):
            yield variable, _whole(codes)


class StateTables:
    def __init__(self, spec: StepSpec, block: WeightsBlock) -> None:
        """It adds to the `block`."""
        self._spec, self._block, self._layout = spec, block, spec.layout
        self._stored = dict(_stored(spec, block))
        self._firsts: dict[Tensor, int] = {}
        self._records: dict[Tensor, str] = {}
        for variable in self._layout.tensors:
            if stored := self._stored.get(variable):
                self._firsts[variable] = block.include(stored.codes)
                self._records[variable] = self._record(variable, stored)
            else:
                self._firsts[variable] = block.reserve(WORD_BYTES * variable.size)

    def _record(self, variable: Tensor, stored: _Stored) -> str:
        scales, limits = scales_of(stored.codes), "NONE"
        assert scales is not None
        if attrs := self._layout.code_attrs.get(variable):
            table, row = attrs["limits"]
            limits = f"FLASH({self._block.include(table) + WORD_BYTES * row})"
        form = struct_initializer("circlet_narrow", form_of(stored.codes))
        runs = f"{stored.start}, {stored.length}, {stored.stride}"
        return f"{{FLASH({self._block.include(scales)}), {limits}, {runs},\n    {form}}}"

    def first_floats(self) -> Iterator[tuple[int, Array]]:
        """The first values that are no file's codes, by their offsets in the block."""
        variables = {variable.name: variable for variable in self._layout.tensors}
        for name, values in self._spec.trained.first_values(self._spec.settings.seed):
            if (variable := variables[name]) not in self._stored:
                first = np.empty(variable.size, FLOAT32)
                in_file_layout(variable, first)[...] = values
                yield self._firsts[variable], first

    def fields(self) -> dict[str, object]:
        layout = self._layout
        loops = {variable: _axes(variable) for variable in layout.tensors}
        rank, records, rows = max(map(len, loops.values())), [], []
        for index, (variable, axes) in enumerate(loops.items()):
            stored = "NULL"
            if variable in self._records:
                stored = f"&stored_{index}"
                record = self._records[variable]
                records.append(f"static const stored_codes stored_{index} = {record};\n")
            pairs = ", ".join(f"{{{axis.size}, {axis.a}}}" for axis in coalesce(axes, rank))
            where = f"{layout.places[variable]}, {variable.size}, FLASH({self._firsts[variable]})"
            rows.append(f"    {{{where}, {stored}, {{{pairs}}}}}, /* {plain(variable.name)} */")
        return {
            "rank": rank,
            "words": layout.words,
            "has_stored": int(bool(records)),
            "has_codes": int(bool(layout.codes.tensors)),
            "stored_records": "".join(records),
            "tensor_rows": "\n".join(rows),
        }
