"""Matrices with fewer than eight bits or with blocks: GGML's types, and LiteRT's blockwise ones."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.formats.circle import flatbuffer, schema
from circlet.formats.circle.document import Document, TensorOrigin
from circlet.formats.pieces import IDENTIFIERS
from circlet.formats.slot_tables import OUT_OF_BOUNDS, SlotTable
from circlet.ir import FLOAT16, FLOAT32, Tensor
from circlet.ir.block_weights import block_weight, ggml_weight
from circlet.ir.blocks import Content
from circlet.ir.dtypes import DType, dtype_named
from circlet.ops.registry import require
from circlet.support.errors import ModelError

TFLITE_TAG, CIRCLE_TAG = 2, 3
"""Of BlockwiseQuantization. Circle's schema reads TFLite's tag as another table."""
SCALES_SLOT, ZERO_POINTS_SLOT, SIZE_SLOT, SHAPE_SLOT = range(4)
GGML_TYPES = ("GGML_Q4_0", "GGML_Q8_0")
CODE_TYPES = ("INT4", "INT8")


@dataclass(frozen=True)
class Blockwise:
    """A BlockwiseQuantization table. The scales and zero points are indices of tensors."""

    scales: int
    zero_points: int
    size: int
    shape: tuple[int, ...]

    def Pack(self, builder: Any) -> Any:
        shape = self.shape and builder.CreateNumpyVector(np.array(self.shape, np.int32))
        builder.StartObject(SHAPE_SLOT + 1)
        builder.PrependInt32Slot(SCALES_SLOT, self.scales, 0)
        builder.PrependInt32Slot(ZERO_POINTS_SLOT, self.zero_points, 0)
        builder.PrependInt32Slot(SIZE_SLOT, self.size, 0)
        builder.PrependUOffsetTRelativeSlot(SHAPE_SLOT, shape or 0, 0)
        return builder.EndObject()


def _blockwise(table: SlotTable) -> Blockwise:
    numbers = (table.number(slot, "i") for slot in (SCALES_SLOT, ZERO_POINTS_SLOT, SIZE_SLOT))
    scales, zero_points, size = numbers
    shape = table.vector(SHAPE_SLOT, np.int32)
    require(shape.size <= 8, "a block has too many axes")
    return Blockwise(scales, zero_points, size, tuple(shape.tolist()))


def read_details(content: Content, root: Any) -> None:
    """Gives each blockwise tensor's record its whole table."""
    tag = TFLITE_TAG if content[4:8] == IDENTIFIERS["tflite"] else CIRCLE_TAG
    model = flatbuffer.root_table(content)
    try:
        for number, subgraph in enumerate(root.subgraphs):
            for index, record in enumerate(subgraph.tensors or ()):
                grid = record.quantization
                if grid is not None and grid.detailsType == tag and grid.details is not None:
                    table = model.Subgraphs(number).Tensors(index).Quantization().Details()
                    grid.details = _blockwise(SlotTable(content, table.Pos))
    except OUT_OF_BOUNDS:
        raise ModelError("a table of blockwise quantization lies outside the file") from None


def _details_of(record: Any) -> Blockwise | None:
    details = record.quantization and record.quantization.details
    return details if isinstance(details, Blockwise) else None


def _zero_points(details: Blockwise, tensors: Sequence[Tensor]) -> Tensor | None:
    """Some converters leave the index at 0, where they mean none."""
    is_listed = 0 <= details.zero_points < len(tensors) and details.zero_points != details.scales
    if not (is_listed and 0 <= details.scales < len(tensors)):
        return None
    found = tensors[details.zero_points]
    is_meant = details.zero_points > 0 or found.shape == tensors[details.scales].shape
    return found if is_meant and found.is_constant else None


def _in_blocks(
    tensor: Tensor, codes: DType, details: Blockwise, tensors: Sequence[Tensor]
) -> Tensor | None:
    assert tensor.data is not None
    rows, length = tensor.shape
    require(0 <= details.scales < len(tensors), f"it lacks the scales of {tensor.name!r}")
    scales, zeros = tensors[details.scales], _zero_points(details, tensors)
    size = details.size or (details.shape or (0,))[-1]
    has_scales = scales.data is not None and scales.dtype in (FLOAT16, FLOAT32)
    is_symmetric = zeros is None or (zeros.data is not None and not zeros.data.any())
    if not (has_scales and is_symmetric and details.shape in ((), (1, size))):
        return None
    assert scales.data is not None
    return block_weight(tensor.name, tensor.data, codes, (rows, length), (1, size), scales.data)


def _by_channel(tensor: Tensor, codes: DType, grid: Any) -> Tensor | None:
    """A row, a column or the whole matrix is then one block."""
    assert tensor.data is not None
    rows, length = tensor.shape
    is_symmetric = grid.zeroPoint is None or not grid.zeroPoint.any()
    if grid.scale is None or not grid.scale.size or not is_symmetric:
        return None
    block = (1, length) if grid.quantizedDimension == 0 else (rows, 1)
    block = block if grid.scale.size > 1 else (rows, length)
    return block_weight(tensor.name, tensor.data, codes, (rows, length), block, grid.scale)


def with_blocks(tensor: Tensor, record: Any, tensors: Sequence[Tensor]) -> Tensor:
    """The block weight that a packed constant is. Any other stays as it is, and cannot run."""
    is_plain = record.sparsity is None and not record.compressionType
    if not (tensor.packed and is_plain and tensor.rank == 2 and tensor.size):
        return tensor
    if tensor.data is None:
        return tensor
    name, grid, found = schema.TYPE_NAMES.get(record.type, ""), record.quantization, None
    if name in GGML_TYPES:
        rows, length = tensor.shape
        found = ggml_weight(tensor.name, tensor.data, dtype_named(name), (rows, length))
    elif name in CODE_TYPES and (details := _details_of(record)):
        found = _in_blocks(tensor, dtype_named(name), details, tensors)
    elif name == "INT4" and grid is not None and not grid.detailsType:
        found = _by_channel(tensor, dtype_named(name), grid)
    return replace(found, origin=tensor.origin) if found else tensor


def listed_tensors(tensor: Tensor, document: Document | None) -> list[Tensor]:
    """The scales and any zero points, to which the tensor's record refers by their indices."""
    origin = tensor.origin
    if document is None or not isinstance(origin, TensorOrigin):
        return []
    details, tensors = _details_of(origin.record), document.loaded[origin.subgraph]
    if details is None or not 0 <= details.scales < len(tensors):
        return []
    return list(filter(None, [tensors[details.scales], _zero_points(details, tensors)]))


def renumber(record: Any, places: Sequence[int]) -> None:
    """Points a new record at the places of its `listed_tensors`."""
    scales, zero_points = (*places, -1)[:2]
    grid = record.quantization = copy.copy(record.quantization)
    grid.details = replace(grid.details, scales=scales, zero_points=zero_points)
