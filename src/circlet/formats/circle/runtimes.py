"""What a format or its leanest stock runtime lacks, and how to spell that in what it has.

LiteRT runs all that the runtimes here lack. A spelling keeps the weights as the same tensors.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import FLOAT32, INT32, Graph, Node, Tensor
from circlet.ops.cells import GruCell
from circlet.ops.dynamic_range import DYNAMIC_QUANTIZE
from circlet.ops.normalization import GPT_NEOX
from circlet.ops.tracing import Tracer
from circlet.support.errors import UnsupportedError, setting

_IN_NEITHER = (
    *("RELU_N1_TO_1", "RELU_0_TO_1", "REVERSE_SEQUENCE", "CONV_3D", "SCATTER_ND", "SIGN", "ATAN2"),
    *("LOCAL_RESPONSE_NORMALIZATION", "BIDIRECTIONAL_SEQUENCE_LSTM", "RNN"),
    *("UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN", "CUSTOM:FlexErf"),
    *("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"),
)

# A minimax fit of P in erf(x) = tanh(x * P(x^2)), lowest power first. Beyond the limit, erf is 1
# in float32.
ERF_COEFFICIENTS = (
    1.1283792,
    0.1027699,
    -1.9543314e-4,
    -6.146255e-4,
    8.446205e-5,
    -4.754688e-6,
    2.2163572e-8,
    5.6891993e-9,
)
ERF_LIMIT = 4.0
GELU_COEFFICIENTS = (math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi))

# The series of P in log(1 + u) = s * P(s^2) with s = u / (2 + u), to 2e-8 for u up to 1.
LOG1P_COEFFICIENTS = tuple(2 / power for power in range(1, 15, 2))


def _is_uncommon_reduction(node: Node) -> bool:
    """Of four axes, onert drops the height, the width, both, or the channels. It goes by sizes."""
    if "keep_dims" not in node.attrs or not (node.operands and node.outputs):
        return False
    if node.operands[0].rank != 4:
        return False
    (n, h, w, c), out = node.operands[0].shape, node.output
    return out.rank in (2, 3) and out.shape not in ((n, c), (n, h, w), (n, h, c), (n, w, c))


class Runtime(NamedTuple):
    name: str
    lacking: frozenset[str]
    float_only: frozenset[str]
    """It has these, but not for quantized tensors."""
    refuses: Callable[[Node], bool] = lambda node: False
    """Whether it has the operator, but not in this form."""

    def lacking_in(self, graph: Graph) -> frozenset[str]:
        return self.lacking.intersection(node.op for node in graph.nodes)

    def to_avoid(self, graph: Graph) -> frozenset[str]:
        """What a rewrite must not add. A graph that cannot run here anyway may get anything."""
        is_beyond = self.lacking_in(graph) or any(map(self.refuses, graph.nodes))
        return frozenset() if is_beyond else self.lacking


MICRO = Runtime(
    "TFLite Micro",
    frozenset(
        {
            *_IN_NEITHER,
            *("GELU", "ERF", "CUSTOM:Erf", "POW", "TILE", "ONE_HOT", "RANGE", "RANK", "SELECT"),
            *("REDUCE_PROD", "REDUCE_ANY", "LSTM"),
        }
    ),
    frozenset(),
)
ONERT = Runtime(
    "onert",
    frozenset(
        {
            *_IN_NEITHER,
            *("PRELU", "HARD_SWISH", "INSTANCE_NORM", "TRANSPOSE_CONV", "RESIZE_NEAREST_NEIGHBOR"),
            *("MIRROR_PAD", "EMBEDDING_LOOKUP", "GATHER_ND", "CEIL", "CUMSUM", "L2_POOL_2D", "GRU"),
        }
    ),
    frozenset(
        {
            *("RELU", "RELU6", "LEAKY_RELU", "ELU", "GELU", "ABS", "SQUARED_DIFFERENCE"),
            *("BATCH_MATMUL", "REDUCE_MAX", "REDUCE_MIN", "SELECT", "SELECT_V2", "STRIDED_SLICE"),
            *("PACK", "UNPACK", "SPLIT_V", "TILE", "BROADCAST_TO", "REVERSE_V2"),
        }
    ),
    _is_uncommon_reduction,
)
"""With its CPU back end, and uint8 as the quantized type."""
RUNTIMES = {"tflite": MICRO, "circle": ONERT}


def _scalar(t: Tracer, value: float) -> Tensor:
    return t.constant(value, FLOAT32)


def _polynomial(t: Tracer, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    total = _scalar(t, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = t.op("ADD", t.op("MUL", x, total), _scalar(t, coefficient))
    return total


def _odd_polynomial(t: Tracer, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    return t.op("MUL", x, _polynomial(t, t.op("MUL", x, x), coefficients))


def erf(t: Tracer, x: Tensor) -> Tensor:
    x = t.op("MINIMUM", t.op("MAXIMUM", x, _scalar(t, -ERF_LIMIT)), _scalar(t, ERF_LIMIT))
    return t.op("TANH", _odd_polynomial(t, x, ERF_COEFFICIENTS))


def softplus(t: Tracer, x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(-|x|)). LOG would round the second term to 0 below -17."""
    # Ties go to the first input, so this order gives the right gradient at 0.
    small = t.op("EXP", t.op("MINIMUM", t.op("NEG", x), x))
    ratio = t.op("DIV", small, t.op("ADD", small, _scalar(t, 2)))
    logarithm = _odd_polynomial(t, ratio, LOG1P_COEFFICIENTS)
    return t.op("ADD", t.op("MAXIMUM", x, _scalar(t, 0)), logarithm)


def gelu(t: Tracer, x: Tensor, *, approximate: bool) -> Tensor:
    if approximate:
        curve = t.op("TANH", _odd_polynomial(t, x, GELU_COEFFICIENTS))
    else:
        curve = erf(t, t.op("MUL", x, _scalar(t, math.sqrt(0.5))))
    return t.op("MUL", x, _polynomial(t, curve, (0.5, 0.5)))


def relu_n1_to_1(t: Tracer, x: Tensor) -> Tensor:
    """Runtimes that lack the operator have it as a fused activation."""
    return t.op("MUL", x, _scalar(t, 1), fused_activation_function="RELU_N1_TO_1")


def _sixth(t: Tracer, x: Tensor) -> Tensor:
    return t.op("MUL", x, _scalar(t, 1 / 6))


def relu_0_to_1(t: Tracer, x: Tensor) -> Tensor:
    return _sixth(t, t.op("MUL", x, _scalar(t, 6), fused_activation_function="RELU6"))


def hard_swish(t: Tracer, x: Tensor) -> Tensor:
    gate = t.op("ADD", x, _scalar(t, 3), fused_activation_function="RELU6")
    return t.op("MUL", x, _sixth(t, gate))


def prelu(t: Tracer, x: Tensor, slopes: Tensor) -> Tensor:
    below = t.op("MUL", t.op("MINIMUM", x, _scalar(t, 0)), slopes)
    return t.op("ADD", t.op("MAXIMUM", x, _scalar(t, 0)), below)


def _as_float(t: Tracer, weights: Tensor) -> Tensor:
    return weights if weights.dtype == FLOAT32 else t.op("DEQUANTIZE", weights)


def _per_channel(t: Tracer, values: Tensor, trailing_axes: int = 0) -> Tensor:
    return t.reshape(_as_float(t, values), (values.size, *[1] * trailing_axes))


def _mean(t: Tracer, x: Tensor, axes: Sequence[int]) -> Tensor:
    return t.op("MEAN", x, t.constant(axes, INT32), keep_dims=True)


def _to_unit_rms(t: Tracer, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    mean_square = _mean(t, t.op("MUL", x, x), axes)
    return t.op("MUL", x, t.op("RSQRT", t.op("ADD", mean_square, _scalar(t, epsilon))))


def instance_norm(
    t: Tracer,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    epsilon: float,
    fused_activation_function: str,
) -> Tensor:
    axes, after_channels = ([1, 2], 0) if x.rank == 4 else ([2], 1)
    y = _to_unit_rms(t, t.op("SUB", x, _mean(t, x, axes)), axes, epsilon)
    y = t.op("MUL", y, _per_channel(t, gamma, after_channels))
    shift = _per_channel(t, beta, after_channels)
    return t.op("ADD", y, shift, fused_activation_function=fused_activation_function)


def rms_norm(t: Tracer, x: Tensor, gamma: Tensor, *, epsilon: float) -> Tensor:
    return t.op("MUL", _to_unit_rms(t, x, [x.rank - 1], epsilon), _per_channel(t, gamma))


def _split(t: Tracer, x: Tensor, parts: int) -> tuple[Tensor, ...]:
    return t.op_all("SPLIT", t.constant(x.rank - 1, INT32), x, num_splits=parts)


def rope(t: Tracer, x: Tensor, sines: Tensor, cosines: Tensor, *, mode: int) -> Tensor:
    last, size = x.rank - 1, x.shape[-1]
    if mode == GPT_NEOX:
        first, second = _split(t, x, 2)
        turned = t.op("CONCATENATION", t.op("NEG", second), first, axis=last)
    else:
        # Picking from [x, -x] needs no shape, and so leaves unknown axes open.
        both_signs = t.op("CONCATENATION", x, t.op("NEG", x), axis=last)
        picks = [index - 1 if index % 2 else size + index + 1 for index in range(size)]
        turned = t.op("GATHER", both_signs, t.constant(picks, INT32), axis=last)
    return t.op("ADD", t.op("MUL", x, cosines), t.op("MUL", turned, sines))


class _Operators(NamedTuple):
    """A cell's arithmetic, in operators that every runtime has."""

    t: Tracer

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> Tensor:
        return self.t.constant(values, dtype)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.t.op("ADD", a, b)

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return self.t.op("SUB", a, b)

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return self.t.op("MUL", a, b)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        operands = (x, self.constant(sizes, INT32), self.constant(axis, INT32))
        return list(self.t.op_all("SPLIT_V", *operands, num_splits=len(sizes)))


def _gru_cell(t: Tracer, recurrent: Tensor, bias: Tensor | None) -> GruCell:
    units = recurrent.shape[1]

    @functools.cache
    def recurred(state: Tensor) -> list[Tensor]:
        """One product serves the gates and the candidate, so that its weights stay whole."""
        product = t.op("FULLY_CONNECTED", state, recurrent, bias)
        return _Operators(t).split(product, [2 * units, units], 1)

    return GruCell(
        recur_to_gates=lambda state: recurred(state)[0],
        recur_to_candidate=lambda state: recurred(state)[1],
        activate_gates=lambda x: t.op("LOGISTIC", x),
        activate_candidate=lambda x: t.op("TANH", x),
        resets_after=True,
    )


def gru(
    t: Tracer,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    recurrent: Tensor,
    recurrent_bias: Tensor | None,
    state: Tensor,
    *,
    fused_activation_function: str,
    return_sequences: bool,
) -> Tensor:
    if x.unknown_axes:
        means = setting("input_shapes", ..., python="circlet.with_input_shapes")
        raise UnsupportedError(f"it is unrolled, so fix its input's shape with {means}")
    state_shape = (x.shape[1], recurrent.shape[1])
    if state.is_state:
        state = t.constant(np.zeros(state_shape), FLOAT32)
    state, recurrent = t.reshape(state, state_shape), _as_float(t, recurrent)
    projected = t.op("FULLY_CONNECTED", x, _as_float(t, weights), bias, keep_num_dims=True)
    cell, states = _gru_cell(t, recurrent, recurrent_bias), []
    for from_input in t.op_all("UNPACK", projected, axis=0):
        (state,) = cell.step(_Operators(t), from_input, [state])
        states.append(state)
    return t.op("PACK", *(states if return_sequences else states[-1:]), axis=0)


def unrounded(t: Tracer, x: Tensor) -> Tensor:
    """Spelled with ROUND, dynamic quantization would stop the gradients of the saved file."""
    return t.op("RESHAPE", x, t.constant(x.shape, INT32), new_shape=x.shape)


def check(t: Tracer, x: Tensor, condition: Tensor, *, problem: str) -> Tensor:
    """A runtime stops at an index out of range."""
    fails = t.op("LOGICAL_NOT", t.reshape(condition, ()))
    index = t.op("CAST", fails, in_data_type=fails.dtype, out_data_type=INT32)
    return t.op("GATHER", t.reshape(x, (1, *x.shape)), index, axis=0)


SPELLINGS: dict[str, Callable[..., Tensor]] = {
    "ERF": erf,
    "SOFTPLUS": softplus,
    "GELU": gelu,
    "RELU_N1_TO_1": relu_n1_to_1,
    "RELU_0_TO_1": relu_0_to_1,
    "HARD_SWISH": hard_swish,
    "PRELU": prelu,
    "INSTANCE_NORM": instance_norm,
    "RMS_NORM": rms_norm,
    "ROPE": rope,
    "GRU": gru,
    "CHECK": check,
    DYNAMIC_QUANTIZE: unrounded,
}
