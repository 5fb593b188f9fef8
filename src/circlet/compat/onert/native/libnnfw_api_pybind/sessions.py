"""The native sessions, for inference and for training."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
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
    OnertUnexpectedNullError,
    OnertValueError,
    as_onert_errors,
)
from circlet.compat.onert.native.libnnfw_api_pybind.records import (
    loss,
    loss_reduction,
    lossinfo,
    optimizer,
    prepare_config,
    tensorinfo,
    trainable_ops,
    traininfo,
)
from circlet.formats import load
from circlet.formats.circle import encode_in_pieces
from circlet.formats.one.circle_plus import stored_settings
from circlet.ir import Array, Model, Shape, StoredSettings, Tensor
from circlet.runtime.arrays import as_numbers
from circlet.runtime.session import Session
from circlet.support.errors import SettingsError
from circlet.support.files import PathLike, atomic_write
from circlet.training.optimizers import Optimizer, optimizer_class

CPU_BACKENDS = ("cpu", "train", "ruy", "xnnpack", "acl_neon")

UNKNOWN = -1
LAYOUTS = ("NONE", "NHWC", "NCHW")

Constant = TypeVar("Constant", loss, loss_reduction, optimizer)

LOSSES = {"mse": loss.MEAN_SQUARED_ERROR, "cross_entropy": loss.CATEGORICAL_CROSSENTROPY}
STORED_LOSSES = LOSSES | {"sparse_cross_entropy": loss.CATEGORICAL_CROSSENTROPY}
REDUCTIONS = {"mean": loss_reduction.SUM_OVER_BATCH_SIZE, "sum": loss_reduction.SUM}
OPTIMIZERS = {"sgd": optimizer.SGD, "adam": optimizer.ADAM}


def check_backends(backends: str) -> None:
    """onert falls back along the list, so one that means the CPU is enough."""
    if set(str(backends).split(";")).isdisjoint(CPU_BACKENDS):
        raise SettingsError(
            f"the backend {backends!r} is not supported: Circlet runs on the CPU only; name one of "
            f"{', '.join(CPU_BACKENDS)}"
        )


def thread_count() -> int | None:
    """NUM_THREADS, or None for every usable core."""
    text = os.environ.get("NUM_THREADS", "").strip()
    if text in ("", "-1", "0"):
        return None
    if not text.isdecimal():
        raise SettingsError(f"NUM_THREADS must be a number of threads, or -1 for all, not {text!r}")
    return int(text)


def check_index(index: Any, count: int, kind: str) -> None:
    if not isinstance(index, Integral) or not 0 <= int(index) < count:
        raise OnertValueError(f"there is no {kind} {index!r}: there are {count}, counted from 0")


def take_buffer(buffer: Any, shape: Sequence[int], label: str) -> Array:
    """The caller's array, not copied. A flat one of the right size gets `shape`."""
    if buffer is None:
        raise OnertUnexpectedNullError(f"{label} is None; pass an array")
    array = as_numbers(buffer, label)
    if array.ndim == 1 and UNKNOWN not in shape and array.size == math.prod(shape):
        return array.reshape(shape)
    return array


def _declared_shape(tensor: Tensor) -> Shape:
    return tuple(UNKNOWN if i in tensor.unknown_axes else n for i, n in enumerate(tensor.shape))


class InferenceSession:
    @as_onert_errors()
    def __init__(self, path: PathLike, backends: str = "cpu", signature: str | None = None) -> None:
        check_backends(backends)
        self.model = load(path, signature=signature)
        self._threads = thread_count()
        self._input_shapes = [_declared_shape(tensor) for tensor in self.model.inputs]
        self._output_shapes = [_declared_shape(tensor) for tensor in self.model.outputs]
        self._inputs: dict[int, Array] = {}
        self._channels_first: set[int] = set()
        self._outputs: list[Array] | None = None
        self._session: Session | None = None
        self._awaits_wait = False

    @property
    def is_prepared(self) -> bool:
        return self._session is not None

    def input_size(self) -> int:
        return len(self.model.inputs)

    def output_size(self) -> int:
        return len(self.model.outputs)

    def input_tensorinfo(self, index: int) -> tensorinfo:
        check_index(index, len(self.model.inputs), "input")
        return tensorinfo.of(self.model.inputs[index].dtype, self._input_shapes[index])

    def output_tensorinfo(self, index: int) -> tensorinfo:
        check_index(index, self.output_size(), "output")
        return tensorinfo.of(self.model.outputs[index].dtype, self._output_shapes[index])

    def set_input_tensorinfo(self, index: int, tensor_info: tensorinfo) -> None:
        declared = self.input_tensorinfo(index)
        dims = tuple(tensor_info.dims)
        if not all(isinstance(size, Integral) and size > 0 for size in dims):
            raise OnertValueError(f"the dims of input {index} must be above 0, not {list(dims)}")
        if tensor_info.dtype != declared.dtype:
            raise OnertValueError(f"input {index} is {declared.dtype}, not {tensor_info.dtype}")
        if dims != self._input_shapes[index]:
            self._input_shapes[index] = tuple(map(int, dims))
            self._inputs.pop(index, None)

    def set_input_layout(self, index: int, layout: str = "NONE") -> None:
        """With "NCHW", the arrays for this input are transposed to the model's NHWC."""
        rank = self.input_tensorinfo(index).rank
        if layout not in LAYOUTS:
            raise OnertValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
        if layout == "NCHW" and rank == 4:
            self._channels_first.add(index)
        else:
            self._channels_first.discard(index)

    @as_onert_errors()
    def set_input(self, index: int, buffer: Any) -> None:
        """The array is read at each run, and its shape becomes the input's."""
        check_index(index, len(self.model.inputs), "input")
        shape = self._input_shapes[index]
        if index in self._channels_first and len(shape) == 4:
            shape = (shape[0], shape[3], shape[1], shape[2])
        self._inputs[index] = take_buffer(buffer, shape, f"input {index}")
        self._input_shapes[index] = self._bound_input(index).shape

    def _bound_input(self, index: int) -> Array:
        if index not in self._inputs:
            raise OnertInvalidStateError(f"input {index} has no data; call set_input() first")
        array = self._inputs[index]
        if index in self._channels_first and array.ndim == 4:
            return array.transpose(0, 2, 3, 1)
        return array

    def set_prepare_config(self, config: prepare_config) -> None:
        # Outputs are always allocated by the session, so that option has nothing to change.
        if config != prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC:
            raise OnertError(f"{config} is not supported: Circlet has no profiling mode")

    def _check_unprepared(self, call: str) -> None:
        if self.is_prepared:
            raise OnertInvalidStateError(
                f"{call} is too late: the session is prepared already; make a new session"
            )

    @as_onert_errors()
    def prepare(self) -> None:
        self._check_unprepared("prepare()")
        session = Session(self.model, self._threads)
        if not any(UNKNOWN in shape for shape in self._input_shapes):
            # A trial run compiles for these shapes, checks them, and tells those of the outputs.
            pairs = zip(self._input_shapes, self.model.inputs, strict=True)
            outputs = session.run(*(np.zeros(shape, tensor.dtype) for shape, tensor in pairs))
            self._output_shapes = [output.shape for output in outputs]
        self._session = session

    @as_onert_errors()
    def run(self) -> None:
        if self._session is None:
            raise OnertInvalidStateError("call prepare() before run()")
        self._outputs = None  # after a failure, the last run's must not pass for this one's
        inputs = [self._bound_input(index) for index in range(len(self.model.inputs))]
        self._outputs = self._session.run(*inputs)
        self._output_shapes = [output.shape for output in self._outputs]

    def run_async(self) -> None:
        """Has finished when it returns."""
        self.run()
        self._awaits_wait = True

    def wait(self) -> None:
        if not self._awaits_wait:
            raise OnertInvalidStateError("call run_async() before wait()")
        self._awaits_wait = False

    def get_output(self, index: int) -> Array:
        check_index(index, self.output_size(), "output")
        if self._outputs is None:
            raise OnertInvalidStateError("there are no outputs until run() has succeeded")
        return self._outputs[index]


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
