"""Activations that take options, and the softmax family."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, axis_in
from circlet.formats.onnx.operators.arithmetic import log_softmax
from circlet.formats.onnx.operators.table import translates
from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ops.activation import CLAMPS
from circlet.ops.registry import require
from circlet.support import limits
from circlet.support.errors import UnsupportedError

CLAMP_NAMES = {bounds: name for name, bounds in CLAMPS.items()}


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
