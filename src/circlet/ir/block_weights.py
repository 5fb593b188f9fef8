"""Matrices that are quantized in blocks: checking their sizes, and what their codes stand for."""

from dataclasses import replace

import numpy as np

from circlet.ir.blocks import release
from circlet.ir.dtypes import FLOAT16, FLOAT32, UINT8, Array, Blocks, DType
from circlet.ir.tensor import Shape, Tensor
from circlet.support.errors import ModelError, UnsupportedError

MOST_CODES = 2**31 - 1
GGML_SCALE_BYTES = 2


def code_bits(codes: DType) -> int:
    return (codes.bits - 8 * GGML_SCALE_BYTES) // codes.block if codes.block > 1 else codes.bits


def sign_bit(codes: DType) -> int:
    """With it flipped, a code in two's complement counts up from 0. Q4_0 does so already."""
    is_signed = codes.kind == "int" and not (codes.block > 1 and code_bits(codes) == 4)
    return 1 << code_bits(codes) - 1 if is_signed else 0


def unpacked(data: Array, bits: int) -> Array:
    """The fields of the bytes along the last axis, lowest first."""
    if bits == 8:
        return data
    fields = np.empty((*data.shape, 8 // bits), UINT8)
    for index in range(8 // bits):
        fields[..., index] = data >> index * bits & (1 << bits) - 1
    return fields.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def block_counts(shape: Shape, block: tuple[int, int]) -> tuple[int, int]:
    """How many blocks lie down a matrix, and how many across."""
    if min(block) < 1:
        raise ModelError(f"its blocks have the size {min(block)}")
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def _checked(name: str, data: Array, codes: DType, blocks: Blocks) -> Tensor:
    rows, length = blocks.shape
    if min(rows, length) < 1 or blocks.stride < length:
        raise ModelError(f"the block-quantized {name!r} has the shape {list(blocks.shape)}")
    if rows * blocks.stride > MOST_CODES:
        raise UnsupportedError(f"{name!r} has more than {MOST_CODES:,} values")
    expected = codes.stored_bytes(rows * blocks.stride)
    if data.nbytes != expected:
        raise ModelError(
            f"{name!r} holds {data.nbytes:,} bytes, but {list(blocks.shape)} values of "
            f"{codes.name} in its blocks take {expected:,}"
        )
    packed = replace(codes, held="narrow", numpy=None, blocks=blocks)
    return Tensor(name, blocks.shape, UINT8, data.reshape(-1).view(UINT8), packed=packed)


def block_weight(
    name: str,
    data: Array,
    codes: DType,
    shape: tuple[int, int],
    block: tuple[int, int],
    scales: Array,
    zero_points: Array | int = 0,
    stride: int | None = None,
) -> Tensor:
    """real = scale * (code - zero point), with one pair for each `block` of rows and columns.

    `data` is kept as it lies, and so are the scales unless each block has a zero point.
    """
    counts = block_counts(shape, block)
    if scales.dtype not in (FLOAT16, FLOAT32):
        raise UnsupportedError(f"the scales of {name!r} are {scales.dtype}")
    listed = [scales] if isinstance(zero_points, int) else [scales, zero_points]
    for values, meaning in zip(listed, ("scales", "zero points"), strict=False):
        if values.size != counts[0] * counts[1]:
            raise ModelError(
                f"{name!r} has {counts[0] * counts[1]:,} blocks, but {values.size:,} {meaning}"
            )
    if isinstance(zero_points, int):
        table, zero = scales.reshape(1, *counts), zero_points + sign_bit(codes)
    else:
        is_float = zero_points.dtype.kind == "f"
        dtype = np.result_type(scales, zero_points) if is_float else scales.dtype
        table, zero = np.empty((2, *counts), dtype), 0
        table[0], table[1] = scales.reshape(counts), zero_points.reshape(counts)
        table[1] += sign_bit(codes)
        release(scales)
    stride = shape[1] if stride is None else stride
    size = (min(block[0], shape[0]), min(block[1], stride))
    return _checked(name, data, codes, Blocks(shape, stride, size, table, zero))


def ggml_weight(name: str, data: Array, codes: DType, shape: tuple[int, int]) -> Tensor:
    """Each block has its scale before its codes."""
    if shape[1] % codes.block:
        raise ModelError(f"the rows of {name!r} are not whole blocks of {codes.block} values")
    zero = 1 << code_bits(codes) - 1
    return _checked(name, data, codes, Blocks(shape, shape[1], (1, codes.block), None, zero))


def _ggml_rows(data: Array, codes: DType, zero: int, rows: range, length: int) -> Array:
    part = data.reshape(-1, codes.stored_bytes(length))[rows.start : rows.stop]
    blocks = part.reshape(-1, codes.bits // 8)
    scales = blocks[:, :GGML_SCALE_BYTES].copy().view(FLOAT16).astype(FLOAT32)
    steps = blocks[:, GGML_SCALE_BYTES:] ^ sign_bit(codes)
    if code_bits(codes) == 4:
        steps = np.concatenate([steps & 15, steps >> 4], axis=1)
    release(part)
    return np.asarray((steps.astype(FLOAT32) - zero) * scales).reshape(len(rows), length)


def _packed_rows(data: Array, codes: DType, blocks: Blocks, rows: range) -> Array:
    assert blocks.table is not None
    length, in_byte = blocks.shape[1], 8 // codes.bits
    first, skipped = divmod(rows.start * blocks.stride, in_byte)
    part = data[first : -(-rows.stop * blocks.stride // in_byte)]
    steps = unpacked(part, codes.bits)[skipped:][: len(rows) * blocks.stride] ^ sign_bit(codes)
    values = steps.reshape(len(rows), blocks.stride)[:, :length].astype(FLOAT32)
    listed = blocks.table[:, np.arange(rows.start, rows.stop) // blocks.size[0]].astype(FLOAT32)
    scales, *zero_points = np.repeat(listed, blocks.size[1], axis=2)[:, :, :length]
    values -= zero_points[0] if zero_points else blocks.zero_point
    values *= scales
    release(part)
    return values


def real_rows(tensor: Tensor, data: Array, rows: slice = slice(None)) -> Array:
    """Those rows in float32, for which no others are read."""
    codes, blocks = tensor.storage, tensor.blocks
    assert blocks is not None
    wanted = range(blocks.shape[0])[rows]
    spanned = range(min(wanted), max(wanted) + 1) if wanted else range(0)
    with np.errstate(over="ignore", invalid="ignore"):  # a file's scales may be anything
        if blocks.table is None:
            values = _ggml_rows(data, codes, blocks.zero_point, spanned, blocks.shape[1])
        else:
            values = _packed_rows(data, codes, blocks, spanned)
    return values[:: wanted.step]
