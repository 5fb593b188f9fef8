"""The operators of ai.onnx.ml into which scikit-learn's scalers and linear models are converted."""

from collections.abc import Sequence

from circlet.formats.onnx.emitter import Emitter, translates
from circlet.formats.onnx.operators.dense import dense
from circlet.formats.onnx.operators.movement import gather
from circlet.formats.onnx.operators.reduction import lp_normalization
from circlet.ir import FLOAT32, INT32, INT64, Tensor
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

Weights = Tensor | Sequence[float]
"""An attribute that trains is a tensor. Inside a function or a branch, it stays numbers."""


@translates("ai.onnx.ml.Scaler")
def scaler(e: Emitter, x: Tensor, *, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    centred = e.sub(e.cast(x, FLOAT32), e.constant(offset, FLOAT32))
    return e.mul(centred, e.constant(scale, FLOAT32))


@translates("ai.onnx.ml.Normalizer")
def normalizer(e: Emitter, x: Tensor, *, norm: str = "MAX") -> Tensor:
    require(norm in ("MAX", "L1", "L2"), f"{norm!r} is not a norm")
    x = e.cast(x, FLOAT32)
    if norm == "MAX":
        largest = e.reduce("REDUCE_MAX", x, [x.rank - 1])
        return e.div(x, e.select(e.binary("EQUAL", largest, 0), 1, largest))
    if norm == "L1" and e.operands_of(x, "SOFTMAX"):
        return x  # it sums to 1 already, and a loss must find the logits behind it
    return lp_normalization(e, x, p=1 if norm == "L1" else 2)


@translates("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(e: Emitter, x: Tensor, indices: Tensor) -> Tensor:
    picked = gather(e, x, e.reshape(indices, (indices.size,)), axis=-1)
    return e.unsqueeze(picked, 0) if x.rank == 1 else picked


def _scores(
    e: Emitter, x: Tensor, coefficients: Weights, intercepts: Weights, count: int
) -> Tensor:
    weights, bias = (
        each if isinstance(each, Tensor) else e.constant(each, FLOAT32)
        for each in (coefficients, intercepts)
    )
    rows = e.cast(e.unsqueeze(x, 0) if x.rank == 1 else x, FLOAT32)
    fits = rows.rank == 2 and weights.size == count * rows.shape[1] and bias.size in (0, count)
    require(fits, f"its weights do not give {count} scores for input {x.shape}")
    return dense(e, rows, e.reshape(weights, (count, rows.shape[1])), bias if bias.size else None)


@translates("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    e: Emitter,
    x: Tensor,
    *,
    coefficients: Weights,
    intercepts: Weights = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    if post_transform != "NONE":
        raise UnsupportedError(f"its post_transform {post_transform} is not supported")
    return _scores(e, x, coefficients, intercepts, targets)


@translates("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    e: Emitter,
    x: Tensor,
    *,
    coefficients: Weights,
    intercepts: Weights = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Sequence[Tensor]:
    """A label that is text is given as its place."""
    classlabels_ints = classlabels_ints or range(len(classlabels_strings))
    if post_transform not in ("NONE", "SOFTMAX", "LOGISTIC"):
        raise UnsupportedError(f"its post_transform {post_transform} is not supported")
    if (intercepts.size if isinstance(intercepts, Tensor) else len(intercepts)) == 1:
        raise UnsupportedError("it has one score for two classes")
    scores = _scores(e, x, coefficients, intercepts, len(classlabels_ints))
    best = e.op("ARG_MAX", scores, e.indices(1), output_type=INT32)
    label = e.op("GATHER", e.constant(classlabels_ints, INT64), best, axis=0)
    if post_transform == "SOFTMAX":
        return label, e.op("SOFTMAX", scores, beta=1.0)
    return label, e.op("LOGISTIC", scores) if post_transform == "LOGISTIC" else scores
