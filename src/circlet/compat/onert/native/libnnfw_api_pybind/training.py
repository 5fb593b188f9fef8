"""The native session's training calls, and their settings."""

import copy
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import circlet
from circlet.compat.onert.native.libnnfw_api_pybind.exception import (
    OnertError,
    OnertInsufficientOutputError,
    OnertInvalidStateError,
    OnertTypeError,
    OnertValueError,
    as_onert_errors,
)
from circlet.compat.onert.native.libnnfw_api_pybind.inference import (
    InferenceSession,
    check_index,
    take_buffer,
)
from circlet.compat.onert.native.libnnfw_api_pybind.records import (
    loss,
    loss_reduction,
    lossinfo,
    optimizer,
    tensorinfo,
    trainable_ops,
    traininfo,
)
from circlet.formats.circle import encode_in_pieces
from circlet.formats.one.circle_plus import stored_settings
from circlet.ir import Array, Model, StoredSettings
from circlet.support.errors import SettingsError
from circlet.support.files import PathLike, atomic_write
from circlet.training.optimizers import Optimizer, optimizer_class

Constant = TypeVar("Constant", loss, loss_reduction, optimizer)

LOSSES = {"mse": loss.MEAN_SQUARED_ERROR, "cross_entropy": loss.CATEGORICAL_CROSSENTROPY}
STORED_LOSSES = LOSSES | {"sparse_cross_entropy": loss.CATEGORICAL_CROSSENTROPY}
REDUCTIONS = {"mean": loss_reduction.SUM_OVER_BATCH_SIZE, "sum": loss_reduction.SUM}
OPTIMIZERS = {"sgd": optimizer.SGD, "adam": optimizer.ADAM}


def stored_traininfo(stored: StoredSettings | None, operators: int) -> traininfo:
    """What a new session reports. Zero stands for a setting that the file lacks."""
    if stored is None:
        undefined = lossinfo(loss.UNDEFINED, loss_reduction.UNDEFINED)
        return traininfo(0.0, 0, undefined, optimizer.UNDEFINED, 0)
    return traininfo(
        stored.learning_rate or 0.0,
        stored.batch_size or 0,
        lossinfo(STORED_LOSSES[stored.loss], REDUCTIONS[stored.reduction]),
        OPTIMIZERS[stored.optimizer],
        int(_as_count(stored.trainable_ops, operators)),
    )


def _as_count(indices: tuple[int, ...] | None, operators: int) -> int:
    if indices is None or set(indices) == set(range(operators)):
        return trainable_ops.ALL
    count = len(set(indices))
    is_tail = set(indices) == set(range(operators - count, operators))
    return count if is_tail else trainable_ops.INCORRECT_STATE


def trainer_keywords(
    info: traininfo, stored: StoredSettings | None, operators: int, extras: Mapping[str, float]
) -> dict[str, Any]:
    """`extras` are the optimizer's settings for which a traininfo has no field."""
    _check_complete(info)
    # Left to the file where it agrees, so that an export keeps the file's kind of cross-entropy.
    keeps_loss = stored is not None and STORED_LOSSES[stored.loss] == info.loss_info.loss
    return {
        "loss": None if keeps_loss else _name_of(info.loss_info.loss, LOSSES, "loss"),
        "optimizer": _optimizer(info, stored, extras),
        "batch_size": info.batch_size,
        "reduction": _name_of(info.loss_info.reduction_type, REDUCTIONS, "reduction_type"),
        "trainable": _trainable(info.num_of_trainable_ops, stored, operators),
    }


def _check_complete(info: traininfo) -> None:
    values = {
        "learning_rate": info.learning_rate,
        "batch_size": info.batch_size,
        "loss": info.loss_info.loss,
        "loss_reduction_type": info.loss_info.reduction_type,
        "optimizer": info.opt,
    }
    if missing := [name for name, value in values.items() if not value]:
        raise SettingsError(
            f"these settings are missing or 0: {', '.join(missing)}; give them, or store them in "
            "the model with `circlet config`"
        )
    if not isinstance(info.learning_rate, Real) or not info.learning_rate > 0:
        raise SettingsError(f"learning_rate must be above 0, not {info.learning_rate!r}")


def _name_of(value: Constant, names: Mapping[str, Constant], setting: str) -> str:
    for name, constant in names.items():
        if constant == value:
            return name
    raise SettingsError(f"{setting} must be {' or '.join(map(str, names.values()))}, not {value!r}")


def _optimizer(
    info: traininfo, stored: StoredSettings | None, extras: Mapping[str, float]
) -> Optimizer:
    name = _name_of(info.opt, OPTIMIZERS, "opt")
    settings = {"lr": info.learning_rate}
    if stored is not None and name == stored.optimizer == "adam":
        in_file = {"beta1": stored.beta1, "beta2": stored.beta2, "eps": stored.epsilon}
        settings |= {key: value for key, value in in_file.items() if value is not None}
    return optimizer_class(name)(**{**settings, **extras})


def _trainable(count: int, stored: StoredSettings | None, operators: int) -> str | list[int]:
    if count == trainable_ops.INCORRECT_STATE and stored is not None and stored.trainable_ops:
        return list(stored.trainable_ops)
    if count == trainable_ops.ALL:
        return "all"
    if not isinstance(count, Integral) or not 0 < count <= operators:
        effect = ", so nothing would train" if count == trainable_ops.NONE else ""
        raise SettingsError(
            f"num_of_trainable_ops is {count}{effect}; use -1 for all, or 1 to {operators} for "
            "that many of the model's last operators"
        )
    return list(range(operators - count, operators))


class TrainingSession(InferenceSession):
    @as_onert_errors()
    def __init__(self, path: PathLike, backends: str = "train") -> None:
        super().__init__(path, backends)
        self.stored = stored_settings(self.model)
        self._info = stored_traininfo(self.stored, len(self.model.graph.nodes))
        self._optimizer_extras: dict[str, float] = {}
        self._keywords: dict[str, Any] = {}
        self._trainer: circlet.Trainer | None = None
        self._expected: Array | None = None
        self._output_buffer: Array | None = None
        self._loss: float | None = None

    @property
    def is_prepared(self) -> bool:
        return self._trainer is not None or super().is_prepared

    def _prepared_trainer(self) -> circlet.Trainer:
        if self._trainer is None:
            raise OnertInvalidStateError("call compile() or train_prepare() first")
        return self._trainer

    def input_size(self) -> int:
        """Once prepared, onert counts the expected output as a last input."""
        return super().input_size() + (self._trainer is not None)

    def input_tensorinfo(self, index: int) -> tensorinfo:
        if self._trainer is not None and index == len(self.model.inputs):
            return self.output_tensorinfo(0)
        return super().input_tensorinfo(index)

    def run(self) -> None:
        if self._trainer is not None:
            raise OnertInvalidStateError(
                "run() is not for a session that trains; use train_set_output() or train_predict()"
            )
        super().run()

    def train_get_traininfo(self) -> traininfo:
        return copy.deepcopy(self._info)

    def train_set_traininfo(
        self, info: traininfo, optimizer_extras: Mapping[str, float] | None = None
    ) -> None:
        """`optimizer_extras` are keywords of circlet.SGD or circlet.Adam, such as momentum."""
        self._check_unprepared("a change of settings")
        if not isinstance(info, traininfo):
            raise OnertTypeError(f"expected a traininfo, not a {type(info).__name__}")
        self._info = copy.deepcopy(info)
        self._optimizer_extras = dict(optimizer_extras or {})

    @as_onert_errors()
    def train_prepare(self) -> None:
        self._check_unprepared("train_prepare()")
        if self.output_size() != 1:
            raise OnertError(
                f"{self.model.label} has {self.output_size()} outputs, but onert's interface "
                "trains models with one; use circlet.Trainer or `circlet train`"
            )
        operators = len(self.model.graph.nodes)
        keywords = trainer_keywords(self._info, self.stored, operators, self._optimizer_extras)
        self._trainer = circlet.Trainer(self.model, threads=self._threads, **keywords)
        self._keywords = keywords
        batch_size = self._trainer.settings.batch_size
        self._input_shapes = [(batch_size, *shape[1:]) for shape in self._input_shapes]
        self._output_shapes = [(batch_size, *shape[1:]) for shape in self._output_shapes]

    @as_onert_errors()
    def train_set_input(self, index: int, buffer: Any) -> None:
        self._prepared_trainer()
        check_index(index, len(self.model.inputs), "input")
        self._inputs[index] = self._take_batch(buffer, self._input_shapes[index], f"input {index}")

    @as_onert_errors()
    def train_set_expected(self, index: int, buffer: Any) -> None:
        self._prepared_trainer()
        check_index(index, 1, "output")
        self._expected = self._take_batch(buffer, self._output_shapes[0], "the expected output")

    def _take_batch(self, buffer: Any, shape: tuple[int, ...], label: str) -> Array:
        array = take_buffer(buffer, shape, label)
        if array.ndim and len(array) > shape[0]:
            raise OnertValueError(
                f"{label} has {len(array)} samples, more than the batch size of {shape[0]}"
            )
        return array

    def train_set_output(self, index: int, buffer: Array) -> None:
        """Each train() writes its predictions there, from before the update."""
        self._prepared_trainer()
        check_index(index, 1, "output")
        is_float_array = isinstance(buffer, np.ndarray) and buffer.dtype.kind == "f"
        if not is_float_array or not buffer.flags.writeable:
            raise OnertTypeError("the output buffer must be a writable NumPy array of floats")
        self._output_buffer = buffer

    def _batch_inputs(self) -> list[Array]:
        indices = range(len(self.model.inputs))
        for index in indices:
            if index not in self._inputs:
                raise OnertInvalidStateError(f"input {index} has no data; call train_set_input()")
        return [self._bound_input(index) for index in indices]

    @as_onert_errors()
    def train_predict(self) -> list[Array]:
        """The outputs for the inputs that are set, with the current weights. Not in onert."""
        return self._prepared_trainer().predict(*self._batch_inputs())

    @as_onert_errors()
    def train(self, update_weights: bool = True) -> None:
        trainer, inputs = self._prepared_trainer(), self._batch_inputs()
        if self._expected is None:
            raise OnertInvalidStateError("there is no expected output; call train_set_expected()")
        self._loss = None  # after a failure, the last step's must not pass for this one's
        if self._output_buffer is not None:
            _fill(self._output_buffer, trainer.predict(*inputs)[0])
        if update_weights:
            self._loss = trainer.step(inputs, self._expected)
        else:
            self._loss = trainer.evaluate(inputs, self._expected)["loss"]

    def train_get_loss(self, index: int) -> float:
        check_index(index, 1, "output")
        if self._loss is None:
            raise OnertInvalidStateError("there is no loss until train() has succeeded")
        return self._loss

    @as_onert_errors()
    def train_export_circle(self, path: PathLike) -> None:
        _export(self._prepared_trainer().model, path)

    @as_onert_errors()
    def train_export_circleplus(self, path: PathLike) -> None:
        """The trained model, with this session's settings stored in it."""
        _export(circlet.configure(self._prepared_trainer().model, **self._keywords), path)

    @as_onert_errors()
    def train_export_checkpoint(self, path: PathLike) -> None:
        # onert's format has no place for momentum's velocity, without which a resumed run differs.
        has_velocity = bool(self._optimizer_extras.get("momentum"))
        self._prepared_trainer().save_checkpoint(
            path, format="circlet" if has_velocity else "onert"
        )

    @as_onert_errors()
    def train_import_checkpoint(self, path: PathLike) -> None:
        self._prepared_trainer().load_checkpoint(path)


def _fill(buffer: Array, predictions: Array) -> None:
    if buffer.size < predictions.size:
        raise OnertInsufficientOutputError(
            f"the output buffer has {buffer.size} elements, but the output has shape "
            f"{predictions.shape}"
        )
    buffer.flat[: predictions.size] = predictions.ravel()


def _export(model: Model, path: PathLike) -> None:
    """Circle under any name, as in onert, unless the name says TFLite."""
    content = encode_in_pieces(
        model, "tflite" if Path(path).suffix.lower() == ".tflite" else "circle"
    )
    with atomic_write(path) as file:
        content.write_to(file)
