"""onert's loss classes."""

from typing import ClassVar

from circlet.compat.onert.native.libnnfw_api_pybind import loss, loss_reduction, lossinfo
from circlet.compat.onert.native.libnnfw_api_pybind.exception import OnertValueError
from circlet.compat.onert.native.libnnfw_api_pybind.sessions import REDUCTIONS

__all__ = ["CategoricalCrossentropy", "LossFunction", "MeanSquaredError", "lossinfo"]


class LossFunction:
    reduction: loss_reduction = loss_reduction.SUM_OVER_BATCH_SIZE
    """Set on the instance only if the caller chose it; else Circle+ settings come first."""

    kind: ClassVar[loss] = loss.UNDEFINED

    def __init__(self, reduction: str | None = None) -> None:
        if reduction is None:
            return
        if not isinstance(reduction, str) or reduction not in REDUCTIONS:
            raise OnertValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
        self.reduction = REDUCTIONS[reduction]


class MeanSquaredError(LossFunction):
    kind = loss.MEAN_SQUARED_ERROR


class CategoricalCrossentropy(LossFunction):
    kind = loss.CATEGORICAL_CROSSENTROPY


BY_NAME: dict[str, type[LossFunction]] = {
    "mean_squared_error": MeanSquaredError,
    "categorical_crossentropy": CategoricalCrossentropy,
}
