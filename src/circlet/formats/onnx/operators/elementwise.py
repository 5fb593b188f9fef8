"""Elementwise mathematics, comparisons and logic; activations and the softmax family."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, axis_in, translates
from circlet.formats.onnx.protos import dtype_of
from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ops.activation import CLAMPS
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError

UNARY = {
    "Abs": "ABS",
    "Ceil": "CEIL",
    "Cos": "COS",
    "Erf": "ERF",
    "Exp": "EXP",
    "Floor": "FLOOR",
    "HardSwish": "HARD_SWISH",
    "Log": "LOG",
    "Neg": "NEG",
    "Not": "LOGICAL_NOT",
    "Relu": "RELU",
    "Round": "ROUND",
    "Sigmoid": "LOGISTIC",
    "Sign": "SIGN",
    "Sin": "SIN",
    "Softplus": "SOFTPLUS",
    "Sqrt": "SQRT",
    "Tanh": "TANH",
}
CHAINED = {
    "And": "LOGICAL_AND",
    "Div": "DIV",
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Max": "MAXIMUM",
    "Min": "MINIMUM",
    "Or": "LOGICAL_OR",
    "Sum": "ADD",
    "Xor": "NOT_EQUAL",
}
TINY = float(np.finfo(np.float32).tiny)

CLAMP_NAMES = {bounds: name for name, bounds in CLAMPS.items()}


def _is_number(e: Emitter, tensor: Tensor, expected: float) -> bool:
    number = e.scalar(tensor)
    return number is not None and math.isclose(number, expected, rel_tol=2e-7)


def _combined_with(e: Emitter, tensor: Tensor | None, op: str, number: float) -> Tensor | None:
    """x, if `tensor` is `op` of x and the number."""
    operands = e.operands_of(tensor, op)
    orders = [operands] if op == "DIV" else [operands, operands[::-1]]
    return next((pair[0] for pair in orders if pair and _is_number(e, pair[1], number)), None)


def _gate_argument(e: Emitter, gate: Tensor) -> Tensor | None:
    """x, if `gate` is 1 + erf(x / sqrt(2))."""
    for scaled in e.operands_of(_combined_with(e, gate, "ADD", 1), "ERF"):
        divided = _combined_with(e, scaled, "DIV", math.sqrt(2))
        return divided or _combined_with(e, scaled, "MUL", math.sqrt(0.5))
    return None


def gelu_argument(e: Emitter, a: Tensor, b: Tensor) -> Tensor | None:
    """x, if a * b is GELU(x), however its three factors are grouped.

    The optimizer finds more spellings. These must stay as they are, since checkpoints of format
    version 1 hold a digest of the translation."""
    for product, third in ((a, b), (b, a)):
        for x, gate, half in itertools.permutations([*e.operands_of(product, "MUL"), third], 3):
            keeps_shape = gate.shape == x.shape and half.rank <= x.rank
            if keeps_shape and _gate_argument(e, gate) is x and _is_number(e, half, 0.5):
                return x
    return None


def log_softmax_axis(e: Emitter, x: Tensor, subtracted: Tensor) -> int | None:
    """The axis, if `subtracted` is log(sum(exp(x))) along one."""
    for total in e.operands_of(subtracted, "LOG"):
        terms, *axes = e.operands_of(total, "SUM") or [total]
        if (
            axes
            and axes[0].size == 1
            and total.rank == x.rank
            and e.operands_of(terms, "EXP") == [x]
        ):
            return e.integers(axes[0], "axis")[0]
    return None


def _unary(op: str, e: Emitter, x: Tensor) -> Tensor:
    return e.op(op, x)


def _chained(op: str, e: Emitter, *operands: Tensor) -> Tensor:
    return functools.reduce(functools.partial(e.binary, op), operands)


for _op_type, _op in UNARY.items():
    translates(_op_type)(functools.partial(_unary, _op))
for _op_type, _op in CHAINED.items():
    translates(_op_type)(functools.partial(_chained, _op))


@translates("Add")
def add(e: Emitter, a: Tensor, b: Tensor) -> Tensor:
    for data, other in ((a, b), (b, a)):
        layer = e.producers.get(data)
        is_unbiased = layer and layer.op == "FULLY_CONNECTED" and len(layer.operands) == 2
        # The search for parameters takes a lone number for a scalar, but this is a unit's bias.
        if is_unbiased and data.shape[-1:] == other.shape == (1,):
            e.mark(other, "bias")
    return e.add(a, b)


@translates("Sub")
def sub(e: Emitter, a: Tensor, b: Tensor) -> Tensor:
    axis = log_softmax_axis(e, a, b)
    return e.sub(a, b) if axis is None else log_softmax(e, a, axis)


@translates("Mul")
def mul(e: Emitter, a: Tensor, b: Tensor) -> Tensor:
    if x := gelu_argument(e, a, b):
        return e.op("GELU", x, approximate=False)
    return e.mul(a, b)


@translates("Mean")
def mean(e: Emitter, *operands: Tensor) -> Tensor:
    return e.div(functools.reduce(e.add, operands), len(operands))


@translates("Reciprocal")
def reciprocal(e: Emitter, x: Tensor) -> Tensor:
    scores = _logits_behind(e, x)
    return e.op("LOGISTIC", scores) if scores else e.div(1, x)


def _beside(e: Emitter, x: Tensor, op: str, number: float) -> Tensor | None:
    """The other operand, if that operator made `x` from it and the number."""
    operands = e.operands_of(x, op)
    for other, fixed in (operands, operands[::-1]) if operands else ():
        if other.shape == x.shape and e.scalar(fixed) == number:
            return other
    return None


def _logits_behind(e: Emitter, x: Tensor) -> Tensor | None:
    """The z of 1 + exp(-z). Spelled out, a sigmoid overflows, and its gradient is no number."""
    powers = e.operands_of(_beside(e, x, "ADD", 1), "EXP")
    if not powers:
        return None
    return next(iter(e.operands_of(powers[0], "NEG")), None) or _beside(e, powers[0], "MUL", -1)


def power(e: Emitter, x: Tensor, exponent: float) -> Tensor:
    if exponent == 1:
        return x
    if exponent == 2:
        return e.op("SQUARE", x) if x.dtype.kind == "f" else e.mul(x, x)
    if exponent == 3:
        return e.mul(power(e, x, 2), x)
    return e.op("SQRT", x) if exponent == 0.5 else e.binary("POW", x, exponent)


@translates("Pow")
def pow_(e: Emitter, x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.kind != "f" and exponent.dtype.kind == "f":
        raise UnsupportedError("it raises integers to a real power")
    number = e.scalar(exponent)
    if number is not None and exponent.rank <= x.rank:
        return power(e, x, number)
    return e.binary("POW", x, e.cast(exponent, x.dtype))


@translates("Mod")
def mod(e: Emitter, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod or a.dtype.kind == "u":
        return e.binary("FLOOR_MOD", a, b)
    # Unlike ABS, a selection passes a gradient at 0.
    is_negative = e.binary("LESS", a, 0)
    rest = e.binary("FLOOR_MOD", e.select(is_negative, e.op("NEG", a), a), e.op("ABS", b))
    return e.select(is_negative, e.op("NEG", rest), rest)


@translates("Where")
def where(e: Emitter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return e.select(condition, a, b)


@translates("IsNaN")
def is_nan(e: Emitter, x: Tensor) -> Tensor:
    return e.op("NOT_EQUAL", x, x)


@translates("IsInf")
def is_inf(e: Emitter, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    low = e.binary("EQUAL", x, -math.inf if detect_negative else math.nan)
    high = e.binary("EQUAL", x, math.inf if detect_positive else math.nan)
    return e.op("LOGICAL_OR", low, high)


@translates("Cast")
def cast(e: Emitter, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    # The two options concern 8-bit floats only.
    return e.cast(x, dtype_of(to))


@translates("CastLike")
def cast_like(
    e: Emitter, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return e.cast(x, like.dtype)


@translates("Expm1")
def expm1(e: Emitter, x: Tensor) -> Tensor:
    # exp(x) - 1 would cancel near 0.
    return e.mul(e.op("TANH", e.mul(x, 0.5)), e.add(e.op("EXP", x), 1))


@translates("Log1p")
def log1p(e: Emitter, x: Tensor) -> Tensor:
    rounded = e.add(x, 1)
    lost = e.sub(x, e.sub(rounded, 1))
    return e.add(e.op("LOG", rounded), e.div(lost, e.binary("MAXIMUM", rounded, TINY)))


def log_softmax(e: Emitter, x: Tensor, axis: int) -> Tensor:
    """ONNX asks for log-probabilities near 0 to keep their digits, which LOG_SOFTMAX loses."""
    shifted = e.sub(x, e.reduce("REDUCE_MAX", x, [axis]))
    terms = e.op("EXP", shifted)
    # The largest terms are 1. Summed apart, they do not swallow the small ones.
    ones = e.op("FLOOR", terms)
    small = e.reduce("SUM", e.sub(terms, ones), [axis])
    excess = e.add(small, e.sub(e.reduce("SUM", ones, [axis]), 1))
    return e.sub(shifted, log1p(e, excess))


@translates("Tan")
def tan(e: Emitter, x: Tensor) -> Tensor:
    return e.div(e.op("SIN", x), e.op("COS", x))


def _other_leg(e: Emitter, x: Tensor) -> Tensor:
    """sqrt(1 - x**2), accurate near 1."""
    return e.op("SQRT", e.mul(e.sub(1, x), e.add(x, 1)))


@translates("Asin")
def asin(e: Emitter, x: Tensor) -> Tensor:
    return e.op("ATAN2", x, _other_leg(e, x))


@translates("Acos")
def acos(e: Emitter, x: Tensor) -> Tensor:
    return e.op("ATAN2", _other_leg(e, x), x)


@translates("Atan")
def atan(e: Emitter, x: Tensor) -> Tensor:
    return e.op("ATAN2", x, e.broadcast(e.constant(1, x.dtype), x.shape))


@translates("Cosh")
def cosh(e: Emitter, x: Tensor) -> Tensor:
    return e.mul(e.add(e.op("EXP", x), e.op("EXP", e.op("NEG", x))), 0.5)


@translates("Sinh")
def sinh(e: Emitter, x: Tensor) -> Tensor:
    return e.mul(e.op("TANH", x), cosh(e, x))


@translates("Asinh")
def asinh(e: Emitter, x: Tensor) -> Tensor:
    sign = e.select(e.binary("LESS", x, 0), -1, 1)
    size = e.mul(x, sign)
    capped = e.binary("MINIMUM", size, 1e9)  # the ratio is 1 by then, and the square stays finite
    ratio = e.div(capped, e.add(e.op("SQRT", e.add(e.op("SQUARE", capped), 1)), 1))
    return e.mul(log1p(e, e.mul(size, e.add(ratio, 1))), sign)


@translates("Acosh")
def acosh(e: Emitter, x: Tensor) -> Tensor:
    excess = e.sub(x, 1)
    return log1p(e, e.add(excess, e.mul(e.op("SQRT", excess), e.op("SQRT", e.add(x, 1)))))


@translates("Atanh")
def atanh(e: Emitter, x: Tensor) -> Tensor:
    return e.mul(e.sub(log1p(e, x), log1p(e, e.op("NEG", x))), 0.5)


def clamp(e: Emitter, x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) in CLAMP_NAMES:
        return e.op(CLAMP_NAMES[low, high], x)
    if low > -math.inf:
        x = e.binary("MAXIMUM", x, low)
    return e.binary("MINIMUM", x, high) if high < math.inf else x


@translates("Clip")
def clip(
    e: Emitter,
    x: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Tensor:
    lowest = e.scalar(low) if low else min
    highest = e.scalar(high) if high else max
    if x.dtype == FLOAT32 and lowest is not None and highest is not None:
        return clamp(e, x, lowest, highest)
    if low:
        x = e.binary("MAXIMUM", x, e.reshape(low, ()))
    return e.binary("MINIMUM", x, e.reshape(high, ())) if high else x


@translates("LeakyRelu")
def leaky_relu(e: Emitter, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return e.op("LEAKY_RELU", x, alpha=alpha)


@translates("PRelu")
def prelu(e: Emitter, x: Tensor, slope: Tensor) -> Tensor:
    return e.op("PRELU", x, slope)


@translates("Elu")
def elu(e: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    y = e.op("ELU", x)
    return y if alpha == 1 else e.op("LEAKY_RELU", y, alpha=alpha)


@translates("Selu")
def selu(e: Emitter, x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return e.scaled(elu(e, x, alpha=alpha), gamma)


@translates("HardSigmoid")
def hard_sigmoid(e: Emitter, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamp(e, e.add(e.scaled(x, alpha), beta), 0, 1)


@translates("ThresholdedRelu")
def thresholded_relu(e: Emitter, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return e.select(e.binary("GREATER", x, alpha), x, 0)


@translates("Softsign")
def softsign(e: Emitter, x: Tensor) -> Tensor:
    return e.div(x, e.add(e.op("ABS", x), 1))


@translates("Gelu")
def gelu(e: Emitter, x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"{approximate!r} is not an approximation")
    return e.op("GELU", x, approximate=approximate == "tanh")


@translates("Dropout")
def dropout(
    e: Emitter,
    x: Tensor,
    rate: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Sequence[Tensor]:
    is_on = training_mode and e.known(training_mode, "training_mode").any()
    if is_on and (rate is None or e.scalar(rate) != 0):
        raise UnsupportedError("it is in training mode; export the model in evaluation mode")
    if e.output_count == 1:
        return [x]
    return [x, e.broadcast(e.constant(1, np.bool_ if e.opset >= 10 else x.dtype), x.shape)]


def _on_rows(e: Emitter, op: str, rows: Tensor) -> Tensor:
    if op == "SOFTMAX":
        return e.op(op, rows, beta=1.0)
    if op == "LOG_SOFTMAX":
        return log_softmax(e, rows, rows.rank - 1)
    limits.check_table(rows.shape[-1])
    best = e.op("ARG_MAX", rows, e.indices(rows.rank - 1), output_type=INT32)
    is_best = e.op("EQUAL", e.unsqueeze(best, best.rank), e.indices(np.arange(rows.shape[-1])))
    return e.cast(is_best, rows.dtype)


def _over_axis(op: str, e: Emitter, x: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        axis = -1 if e.opset >= 13 else 1
    axis = axis_in(axis, x.rank)
    if e.opset < 13:
        # These opsets take all the axes from `axis` on as one.
        rows = e.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
        return e.reshape(_on_rows(e, op, rows), x.shape)
    return e.move_axis(_on_rows(e, op, e.move_axis(x, axis, -1)), -1, axis)


translates("Softmax")(functools.partial(_over_axis, "SOFTMAX"))
translates("LogSoftmax")(functools.partial(_over_axis, "LOG_SOFTMAX"))
translates("Hardmax")(functools.partial(_over_axis, "ARG_MAX"))
