"""onert's Keras-like training session."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from circlet.compat.onert.common import BaseSession, timed
from circlet.compat.onert.experimental.train.dataloader import DataLoader
from circlet.compat.onert.experimental.train.losses import BY_NAME as LOSSES
from circlet.compat.onert.experimental.train.losses import LossFunction
from circlet.compat.onert.experimental.train.metrics import BY_NAME as METRICS
from circlet.compat.onert.experimental.train.metrics import Metric
from circlet.compat.onert.experimental.train.optimizer import BY_NAME as OPTIMIZERS
from circlet.compat.onert.experimental.train.optimizer import Optimizer
from circlet.compat.onert.native.libnnfw_api_pybind import loss_reduction, trainable_ops, traininfo
from circlet.compat.onert.native.libnnfw_api_pybind.exception import (
    OnertError,
    OnertInvalidStateError,
    OnertTypeError,
    OnertValueError,
    as_onert_errors,
)
from circlet.compat.onert.native.libnnfw_api_pybind.sessions import TrainingSession
from circlet.ir import Array
from circlet.runtime.arrays import one_each
from circlet.support.arguments import whole_number
from circlet.support.files import PathLike, check_writable

DEFAULT_BATCH_SIZE = 16
"""onert's, which differs from Circlet's own."""

Part = TypeVar("Part")


class _Pass(NamedTuple):
    """Means over the batches of one pass."""

    loss: float
    io_ms: float
    step_ms: float


class TrainSession(BaseSession[TrainingSession]):
    """Trains a model file or an nnpackage."""

    def __init__(self, nnpackage_path: PathLike, backends: str = "train") -> None:
        self.total_time: dict[str, Any] = {}
        with timed(self.total_time, "MODEL_LOAD"):
            super().__init__(TrainingSession(nnpackage_path, backends))
        self.train_info = self.session.train_get_traininfo()
        self.optimizer: Optimizer | None = None
        self.loss: LossFunction | None = None
        self.metrics: list[Metric] = []

    def compile(
        self,
        optimizer: str | Optimizer | None = None,
        loss: str | LossFunction | None = None,
        metrics: Sequence[str | Metric] = (),
        batch_size: int | None = None,
    ) -> None:
        """Prepare to train. What the caller leaves open comes from the model's Circle+ settings."""
        info = self.train_info
        if optimizer is None:
            optimizer = _stored_name(OPTIMIZERS, info.opt, "an optimizer")
        if loss is None:
            loss = _stored_name(LOSSES, info.loss_info.loss, "a loss")
        optimizer = _instance(optimizer, OPTIMIZERS, Optimizer)
        loss = _instance(loss, LOSSES, LossFunction)
        chosen_metrics = [_instance(metric, METRICS, Metric) for metric in metrics or ()]

        info = _merged(info, optimizer, loss, batch_size)
        self.session.train_set_traininfo(info, optimizer.chosen_extras())
        with timed(self.total_time, "COMPILE"):
            self.session.train_prepare()
        self.train_info, self.optimizer, self.loss = info, optimizer, loss
        self.metrics = chosen_metrics
        self._print_settings()

    def _print_settings(self) -> None:
        info = self.train_info
        reduction = loss_reduction(info.loss_info.reduction_type).name.lower().replace("_", " ")
        print("== training parameter ==")
        print(f"- learning_rate = {info.learning_rate:g}")
        print(f"- batch_size = {info.batch_size}")
        print(f"- loss_info = {{loss = {type(self.loss).__name__}, reduction = {reduction}}}")
        print(f"- optimizer = {type(self.optimizer).__name__}")
        print(f"- num_of_trainable_ops = {info.num_of_trainable_ops}")
        print("=" * 24)

    @as_onert_errors()
    def train(
        self,
        data_loader: DataLoader,
        epochs: int,
        validation_split: float = 0.0,
        checkpoint_path: PathLike | None = None,
    ) -> dict[str, Any]:
        """Print a line per epoch, and save a checkpoint after each. Returns the times in ms."""
        self._check_compiled("train()")
        epochs = whole_number("epochs", epochs, 0)
        training, validation = data_loader.split(validation_split)
        if checkpoint_path:
            self._check_exportable(checkpoint_path)
        epoch_times = []
        for number in range(1, epochs + 1):
            times: dict[str, float] = {}
            with timed(times, "epoch"):
                parts = self._run_epoch(training, validation if validation_split else None)
            epoch_times.append(times["epoch"])
            print(" - ".join([f"Epoch {number}/{epochs}", *parts]))
            if checkpoint_path:
                self.session.train_export_checkpoint(checkpoint_path)
        self.total_time |= {"EXECUTE": sum(epoch_times), "EPOCH_TIMES": epoch_times}
        return self.total_time

    def _check_exportable(self, path: PathLike) -> None:
        """Fail before training. The trial goes beside `path`, which may hold a good checkpoint."""
        check_writable(path)
        with tempfile.TemporaryDirectory(".partial", ".", Path(path).resolve().parent) as folder:
            trial = Path(folder) / "checkpoint"
            try:
                self.session.train_export_checkpoint(trial)
            except OnertError as error:
                raise type(error)(str(error).replace(str(trial), str(path))) from None

    def _run_epoch(self, training: DataLoader, validation: DataLoader | None) -> list[str]:
        """Returns the parts of the epoch's line."""
        trained = self._run_pass(training, update=True)
        parts = [
            f"Train time: {trained.step_ms:.3f}ms/step",
            f"IO time: {trained.io_ms:.3f}ms/step",
            f"Train Loss: {trained.loss:.4f}",
        ]
        if validation is not None:
            parts.append(f"Validation Loss: {self._run_pass(validation, update=False).loss:.4f}")
            parts += [f"{name}: {value:.4f}" for name, value in self._metric_results()]
        return parts

    def _run_pass(self, batches: DataLoader, update: bool) -> _Pass:
        sizes, losses, io_times, step_times = [], [], [], []
        for inputs, expecteds in batches:
            result = self._step(inputs, expecteds, update, scored=not update)
            sizes.append(len(inputs[0]))
            losses.append(result.loss)
            io_times.append(result.io_ms)
            step_times.append(result.step_ms)
        if not sizes:
            purpose = "training" if update else "validation"
            raise OnertValueError(f"there are no samples for {purpose}; check validation_split")
        # A short last batch counts for as many samples as it has.
        if self.train_info.loss_info.reduction_type == loss_reduction.SUM:
            loss = sum(losses) * max(sizes) / sum(sizes)
        else:
            loss = float(np.average(losses, weights=sizes))
        return _Pass(loss, float(np.mean(io_times)), float(np.mean(step_times)))

    def train_step(self, inputs: Sequence[Array], expecteds: Sequence[Array]) -> dict[str, Any]:
        """One update. The "loss" and "metrics" are from before it; "train_time" is in ms."""
        self._check_compiled("train_step()")
        return self._report(self._step(inputs, expecteds, update=True), "train_time")

    def eval_step(self, inputs: Sequence[Array], expecteds: Sequence[Array]) -> dict[str, Any]:
        """The "loss" and "metrics" of a batch, and "eval_time" in ms."""
        self._check_compiled("eval_step()")
        return self._report(self._step(inputs, expecteds, update=False), "eval_time")

    def _report(self, step: _Pass, time_key: str) -> dict[str, Any]:
        metrics = dict(self._metric_results())
        return {"loss": [step.loss], "metrics": metrics, time_key: step.step_ms}

    @as_onert_errors()
    def _step(self, inputs: Any, expecteds: Any, update: bool, scored: bool = True) -> _Pass:
        native = self.session
        times: dict[str, float] = {}
        with timed(times, "io"):
            for index, array in enumerate(one_each(inputs, native.model.inputs, "input")):
                native.train_set_input(index, array)
            (expected,) = one_each(expecteds, native.model.outputs, "output")
            native.train_set_expected(0, expected)
        metrics = self.metrics if scored else []
        outputs = native.train_predict() if metrics else []
        with timed(times, "step"):
            native.train(update_weights=update)
        for metric in metrics:
            metric.update_state(outputs, [np.asarray(expected)])
        return _Pass(native.train_get_loss(0), times["io"], times["step"])

    def _metric_results(self) -> list[tuple[str, float]]:
        """Each metric's name and value. They then start afresh."""
        results = [(type(metric).__name__, metric.result()) for metric in self.metrics]
        for metric in self.metrics:
            metric.reset_state()
        return results

    def _check_compiled(self, call: str) -> None:
        if not self.session.is_prepared:
            raise OnertInvalidStateError(f"call compile() before {call}")


def _stored_name(classes: Mapping[str, Any], kind: int, what: str) -> str:
    for name, candidate in classes.items():
        if candidate.kind == kind:
            return name
    raise OnertValueError(f"compile() needs {what}, since the model has no Circle+ settings")


def _instance(value: str | Part, classes: Mapping[str, type[Part]], base: type[Part]) -> Part:
    if isinstance(value, str):
        if value not in classes:
            raise OnertValueError(f"unknown name {value!r}; choose from {', '.join(classes)}")
        return classes[value]()
    if not isinstance(value, base):
        raise OnertTypeError(f"expected a name or an instance of {base.__name__}, not {value!r}")
    return value


def _merged(
    stored: traininfo, optimizer: Optimizer, loss: LossFunction, batch_size: int | None
) -> traininfo:
    """Each setting from the caller, else from the file, else onert's default."""

    def choose(source: Optimizer | LossFunction, name: str, from_file: Any) -> Any:
        return getattr(source, name) if name in vars(source) or not from_file else from_file

    info = copy.deepcopy(stored)
    info.opt, info.loss_info.loss = optimizer.kind, loss.kind
    info.learning_rate = choose(optimizer, "learning_rate", stored.learning_rate)
    info.loss_info.reduction_type = choose(loss, "reduction", stored.loss_info.reduction_type)
    count = choose(optimizer, "nums_trainable_ops", stored.num_of_trainable_ops)
    info.num_of_trainable_ops = count.value if isinstance(count, trainable_ops) else count
    if batch_size is None:
        batch_size = stored.batch_size or DEFAULT_BATCH_SIZE
    info.batch_size = batch_size
    return info
