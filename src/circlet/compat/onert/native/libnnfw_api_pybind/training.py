"""onert's native session, for training."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from circlet.compat.onert.native.libnnfw_api_pybind.records import tensorinfo, traininfo
from circlet.compat.onert.native.libnnfw_api_pybind.settings import (
    stored_traininfo,
    trainer_keywords,
)
from circlet.files import PathLike, atomic_write
from circlet.formats.circle import encode_in_pieces
from circlet.formats.circle_plus import stored_settings
from circlet.ir import Array, Model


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
