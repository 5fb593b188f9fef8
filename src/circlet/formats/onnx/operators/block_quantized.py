"""The operators on weights that are quantized in blocks.

The codes, scales and zero points of a weight become one tensor, which has the name of the codes.
"""

import math
from collections.abc import Callable

import numpy as np

from circlet.formats.onnx.emitter import Emitter, Translation, axis_in, translates
from circlet.formats.onnx.operators.dense import dense
from circlet.formats.onnx.operators.movement import gather
from circlet.ir import UINT8, Array, Tensor
from circlet.ir.block_weights import block_counts, block_weight, unpacked
from circlet.ir.dtypes import DType
from circlet.ir.storage import bytes_of, stored_values
from circlet.ir.tensor import is_packed_weight
from circlet.ops.registry import require
from circlet.support.errors import ModelError, UnsupportedError

BITS = (2, 4, 8)


def _origin(e: Emitter, x: Tensor, meaning: str) -> Tensor:
    """The constant that `x` only reshapes or widens, as a tied embedding's table does."""
    while True:
        x = e.folded_from.get(x, x)
        if not (sources := e.operands_of(x, "RESHAPE") or e.operands_of(x, "DEQUANTIZE")):
            break
        x = sources[0]
    if not x.is_constant or x.quantization:
        raise UnsupportedError(f"its {meaning} must be stored in the file")
    return x


def _reals(e: Emitter, x: Tensor) -> Array:
    if x.packed and not is_packed_weight(x):
        raise UnsupportedError(f"the type {x.packed.name} is not supported")
    values = e.known(e.unpacked(x) if is_packed_weight(x) else x, "scales")
    require(values.dtype.kind == "f", f"{x.name!r} is {x.storage.name}, not a float")
    return values


def _codes(e: Emitter, x: Tensor) -> Array:
    return bytes_of(e.known(x, "zero points"))


def _row_zero_points(e: Emitter, x: Tensor, bits: int, counts: tuple[int, int]) -> Array:
    """Floats, or bytes that are packed like the codes, with each row rounded up to whole ones."""
    if x.storage.kind == "float":
        return _reals(e, x)
    row_bytes = -(-counts[1] * bits // 8)
    fits = x.dtype == UINT8 and not x.packed and x.size == counts[0] * row_bytes
    require(fits, f"its zero points {x.name!r} are not {counts[0]} rows of {row_bytes} bytes")
    return unpacked(_codes(e, x).reshape(counts[0], row_bytes), bits)[:, : counts[1]]


def _typed_zero_points(e: Emitter, x: Tensor, codes: DType) -> Array:
    """One of the codes' own type for each block."""
    data = _codes(e, x)
    fits = x.storage.name == codes.name and data.size == codes.stored_bytes(x.size)
    require(fits, f"its zero points {x.name!r} are not {x.size} values of {codes.name}")
    fields = unpacked(data, codes.bits)[: x.size].astype(np.int16)
    sign = 1 << codes.bits - 1 if codes.kind == "int" else 0
    return np.asarray((fields ^ sign) - sign)


def _shared(e: Emitter, key: tuple[object, ...], make: Callable[[], Tensor]) -> Tensor:
    """All readers of the same bytes in the same way get one tensor."""
    if key not in e.block_weights:
        weight = make()
        if any(other[0] is key[0] for other in e.block_weights):
            weight.name = e.unique_name(weight.name)
        e.block_weights[key] = weight
    return e.block_weights[key]


def _in_bytes(
    e: Emitter,
    given: tuple[Tensor, Tensor, Tensor | None],
    shape: tuple[int, int],
    bits: int,
    block_size: int,
    stride: int,
) -> Tensor:
    """Unsigned codes that are packed along the rows of a uint8 tensor."""
    if bits not in BITS:
        raise UnsupportedError(f"it has {bits} bits, not 2, 4 or 8")
    data, scales = _origin(e, given[0], "weights"), _origin(e, given[1], "scales")
    zeros = given[2] and _origin(e, given[2], "zero points")
    require(data.dtype == UINT8 and not data.packed, f"{data.name!r} is {data.storage.name}")

    def make() -> Tensor:
        block, codes = (1, block_size), DType(f"uint{bits}", bits, "uint")
        counts = block_counts(shape, block)
        zero = _row_zero_points(e, zeros, bits, counts) if zeros else 1 << bits - 1
        values = stored_values(data)
        return block_weight(data.name, values, codes, shape, block, _reals(e, scales), zero, stride)

    e.constants_read.update(x for x in (scales, zeros) if x)
    return _shared(e, (data, scales, zeros, shape, bits, block_size, stride), make)


def _in_own_type(
    e: Emitter, x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, block_size: int
) -> Tensor:
    """Codes of a type such as int4, in blocks along one axis. The result is a matrix of them."""
    axis = axis_in(axis, x.rank)
    shape, block = (math.prod(x.shape[:-1]), x.shape[-1]), (1, block_size)
    if axis < x.rank - 1:
        shape = (math.prod(x.shape[: axis + 1]), math.prod(x.shape[axis + 1 :]))
        block = (block_size, 1)
    require(block_size > 0, f"its blocks have the size {block_size}")
    expected = (*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :])
    for each in (scales, zeros):
        if each and each.shape != expected:
            raise ModelError(f"{each.name!r} has the shape {each.shape}, but the blocks {expected}")
    if 0 < axis < x.rank - 1 and x.shape[axis] % block_size:
        raise UnsupportedError("it has a short last block along an inner axis")
    data, scales = _origin(e, x, "weights"), _origin(e, scales, "scales")
    zeros = zeros and _origin(e, zeros, "zero points")
    codes = data.storage
    if codes.kind not in ("int", "uint") or codes.bits not in BITS:
        raise UnsupportedError(f"the type {codes.name} is not supported")

    def make() -> Tensor:
        zero = _typed_zero_points(e, zeros, codes) if zeros else 0
        values = stored_values(data)
        return block_weight(data.name, values, codes, shape, block, _reals(e, scales), zero)

    e.constants_read.update(each for each in (scales, zeros) if each)
    return _shared(e, (data, scales, zeros, shape, block), make)


def _real_tensor(e: Emitter, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    return e.reshape(e.op("DEQUANTIZE", matrix), shape)


def _dequantize_blocks(
    e: Emitter,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    block_size: int,
    axis: int = 1,
    output_dtype: int = 0,
) -> Tensor:
    """The result is float32 in any case, as all that a float16 file computes."""
    if codes in e.varying:
        raise UnsupportedError("only weights may have scales for blocks")
    matrix = _in_own_type(e, codes, scales, zero_points, axis, block_size)
    return _real_tensor(e, matrix, codes.shape)


DEQUANTIZE_BLOCKS = Translation(_dequantize_blocks)
"""DequantizeLinear with a block size."""


@translates("com.microsoft.MatMulNBits")
def matmul_n_bits(
    e: Emitter,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` allows a runtime to round x. Circlet never does."""
    if g_idx:
        raise UnsupportedError("its g_idx reorders the blocks; quantize it without act-order")
    if weight_prepacked:
        raise UnsupportedError("its weights are prepacked for CUDA; export it for the CPU")
    stride = block_counts((N, K), (1, block_size))[1] * block_size
    require(block_size * bits % 8 == 0, f"its blocks of {block_size} are not whole bytes")
    weights = _in_bytes(e, (codes, scales, zero_points), (N, K), bits, block_size, stride)
    require(bias is None or bias.shape == (N,), f"its bias does not have {N} values")
    return dense(e, x, weights, bias)


@translates("com.microsoft.GatherBlockQuantized", takes_packed=True)
def gather_block_quantized(
    e: Emitter,
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    require(codes.rank >= 2, f"its table has the shape {codes.shape}")
    if codes.packed:
        shape = codes.shape
        table = _in_own_type(e, codes, scales, zero_points, quantize_axis, block_size)
    else:
        is_last = axis_in(quantize_axis, codes.rank) == codes.rank - 1
        require(is_last and bits > 0, "its bytes are not packed along the last axis")
        shape = (*codes.shape[:-1], codes.shape[-1] * 8 // bits)
        matrix = (math.prod(shape[:-1]), shape[-1])
        table = _in_bytes(e, (codes, scales, zero_points), matrix, bits, block_size, shape[-1])
    table = table if table.shape == shape else _real_tensor(e, table, shape)
    return gather(e, table, indices, axis=gather_axis)
