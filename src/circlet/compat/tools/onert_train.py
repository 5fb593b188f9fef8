"""onert_train: train a model on raw files."""

import argparse
import math
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.compat.onert.experimental.train.metrics import CategoricalAccuracy
from circlet.compat.onert.native.libnnfw_api_pybind import (
    loss,
    loss_reduction,
    optimizer,
    trainable_ops,
    traininfo,
)
from circlet.compat.onert.native.libnnfw_api_pybind.sessions import TrainingSession
from circlet.compat.tools.arguments import (
    ToolParser,
    announce_model,
    fraction,
    positive_number,
    sizes_by_index,
    whole_number,
)
from circlet.compat.tools.measurements import RULE, Measurements, milliseconds_since
from circlet.compat.tools.tensor_files import read_samples
from circlet.ir import INT32, Array, Model, Tensor
from circlet.ir.model import files_of
from circlet.runtime.arrays import check_finite
from circlet.support.errors import DataError, spelling_settings
from circlet.support.files import check_spares, check_writable, write_or_rescue
from circlet.support.text import note, show

NO_METRIC, CATEGORICAL_ACCURACY = -1, 0

Batch = list[Array]
"""The inputs, then the expected output."""

LOSS_NAMES = {
    loss.UNDEFINED: "undefined",
    loss.MEAN_SQUARED_ERROR: "mean squared error",
    loss.CATEGORICAL_CROSSENTROPY: "categorical crossentropy",
}
FLAGS_BY_KEYWORD = {
    "batch_size": "--batch_size",
    "epochs": "--epoch",
    "loss": "--loss",
    "lr": "--learning_rate",
    "trainable": "--num_of_trainable_ops",
}


def _parser() -> ToolParser:
    parser = ToolParser(
        "onert_train", "Train a model on raw files. Settings left out come from its Circle+ entry."
    )
    parser.add_model()
    add = parser.add_argument
    add("--load_input:raw", dest="inputs", required=True, metavar="FILE", help="the inputs")
    add("--load_expected:raw", dest="expected", required=True, metavar="FILE", help="the targets")
    add("--epoch", type=whole_number(0), default=5, metavar="N", help="default: 5")
    add("--batch_size", type=whole_number(1), metavar="N")
    add("--learning_rate", type=positive_number, metavar="X")
    add("--loss", type=int, choices=(1, 2), help="1: MSE; 2: categorical cross-entropy")
    add("--loss_reduction_type", type=int, choices=(1, 2), help="1: sum over batch size; 2: sum")
    add("--optimizer", type=int, choices=(1, 2), help="1: SGD; 2: Adam")
    add("--num_of_trainable_ops", type=whole_number(-1), metavar="N", help="the last N; -1: all")
    metrics = (NO_METRIC, CATEGORICAL_ACCURACY)
    add("--metric", type=int, choices=metrics, default=NO_METRIC, help="0: categorical accuracy")
    add("--validation_split", type=fraction, default=0.0, metavar="X", help="taken from the end")
    add("--checkpoint", metavar="FILE", help="start from this checkpoint")
    add("--export_checkpoint", metavar="FILE", help="rewritten after every step")
    add("--export_circle", metavar="FILE", help="write the trained model")
    add("--export_circleplus", metavar="FILE", help="write it together with the settings")
    add("--mem_poll", "-m", action="store_true", help="report memory")
    add("--verbose_level", "-v", type=whole_number(0), metavar="N", help="no effect, as in ONE")
    add("--output_sizes", type=sizes_by_index, metavar="JSON", help="no effect, as in ONE")
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    options = _parser().parse_args(arguments)
    for flag in ("verbose_level", "output_sizes"):
        if getattr(options, flag):
            note(f"onert_train: --{flag} has no effect, here or in ONE")
    return options


def load_batches(
    options: Namespace, model: Model, batch_size: int, has_class_indices: bool
) -> tuple[list[Batch], list[Batch]]:
    """The batches for training, and those for validation."""
    inputs = read_samples(options.inputs, [_one_sample(tensor) for tensor in model.inputs])
    target = _one_sample(model.outputs[0])
    if has_class_indices:
        target = replace(target, shape=target.shape[:-1], dtype=INT32)
    (expected,) = read_samples(options.expected, [target])
    count = len(inputs[0])
    if len(expected) != count:
        raise DataError(
            f"{options.inputs} has {count} samples, but {options.expected} has {len(expected)} "
            f"of {target.dtype} {list(target.shape)}"
        )
    for array, tensor in zip(inputs, model.inputs, strict=True):
        check_finite(array, f"input {tensor.name!r} in {options.inputs}")
    check_finite(expected, options.expected)

    training, validation = split_counts(count, options.validation_split)
    if not training and not validation:
        raise DataError(f"--validation_split leaves neither part any of the {count} samples")
    arrays = [*inputs, expected]
    held_out = [array[training : training + validation] for array in arrays]
    return (
        _full_batches([array[:training] for array in arrays], batch_size, "training"),
        _full_batches(held_out, batch_size, "validation"),
    )


def _one_sample(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=tensor.shape[1:])


def split_counts(count: int, validation_split: float) -> tuple[int, int]:
    """In float32 and truncated, so that each part gets the very samples that it gets in ONE."""
    one, total = np.float32(1), np.float32(count)
    share = one - np.float32(validation_split)
    training = min(int(total * share), count)
    return training, min(int(total * (one - share)), count - training)


def _full_batches(arrays: list[Array], batch_size: int, purpose: str) -> list[Batch]:
    count = len(arrays[0])
    if 0 < count < batch_size:
        raise DataError(
            f"the {count} samples for {purpose} do not fill one batch of {batch_size}; change "
            "--batch_size or --validation_split"
        )
    if left_over := count % batch_size:
        note(f"onert_train: the last {left_over} samples for {purpose} fill no batch and go unused")
    starts = range(0, count - left_over, batch_size)
    return [[array[start : start + batch_size] for array in arrays] for start in starts]


class _Pass(NamedTuple):
    """One pass over some batches. The means are NaN if there were none."""

    milliseconds: float
    loss: float
    accuracy: float


def _as_flag(name: str, value: object) -> str | None:
    """For messages. The tool's flags take numbers where Circlet's settings take names."""
    return FLAGS_BY_KEYWORD.get(name) if value is None or value is ... else None


@spelling_settings(_as_flag)
def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    path = announce_model(options)
    for export in (options.export_checkpoint, options.export_circle, options.export_circleplus):
        if export is not None:
            check_writable(export)
    measured = Measurements(options.mem_poll)
    with measured.phase("MODEL_LOAD"):
        session = TrainingSession(path, "train")
    _check_exports(options, session.model)

    info = _with_flags(session, options)
    session.train_set_traininfo(info)
    _show_settings(info, session)
    with measured.phase("PREPARE"):
        session.train_prepare()
        if options.checkpoint is not None:
            session.train_import_checkpoint(options.checkpoint)

    is_sparse = session.stored is not None and session.stored.loss == "sparse_cross_entropy"
    has_class_indices = is_sparse and options.loss is None
    training, validation = load_batches(options, session.model, info.batch_size, has_class_indices)
    with measured.phase("EXECUTE"):
        epochs = range(1, options.epoch + 1)
        epoch_times = [_run_epoch(session, n, training, validation, options) for n in epochs]

    if options.export_checkpoint is not None and not (training and epoch_times):
        session.train_export_checkpoint(options.export_checkpoint)  # no step has written it
    if options.export_circle is not None:
        write_or_rescue(session.train_export_circle, options.export_circle)
    if options.export_circleplus is not None:
        write_or_rescue(session.train_export_circleplus, options.export_circleplus)
    _show_summary(measured, epoch_times)


def _check_exports(options: Namespace, model: Model) -> None:
    """A model may replace the model, and a checkpoint the checkpoint."""
    data = {"data": [options.inputs, options.expected]}
    if options.export_checkpoint is not None:
        check_spares(options.export_checkpoint, {**data, **files_of(model)})
    checkpoints = {
        "checkpoint": list(filter(None, [options.checkpoint, options.export_checkpoint]))
    }
    for export in filter(None, [options.export_circle, options.export_circleplus]):
        check_spares(export, {**data, **checkpoints, **files_of(model, is_replaced=True)})


def _with_flags(session: TrainingSession, options: Namespace) -> traininfo:
    """The model's settings, each replaced by its flag if that is given."""
    info = session.train_get_traininfo()
    info.learning_rate = options.learning_rate or info.learning_rate
    info.batch_size = options.batch_size or info.batch_size
    info.opt = optimizer(options.optimizer or info.opt)
    info.loss_info.loss = loss(options.loss or info.loss_info.loss)
    reduction = options.loss_reduction_type or info.loss_info.reduction_type
    info.loss_info.reduction_type = loss_reduction(reduction)
    if options.num_of_trainable_ops is not None:
        info.num_of_trainable_ops = options.num_of_trainable_ops
    elif session.stored is None:
        info.num_of_trainable_ops = trainable_ops.ALL
    return info


def _show_settings(info: traininfo, session: TrainingSession) -> None:
    reduction = info.loss_info.reduction_type.name.lower().replace("_", " ")
    operators = str(int(info.num_of_trainable_ops))
    if info.num_of_trainable_ops == trainable_ops.INCORRECT_STATE and session.stored:
        operators = str(list(session.stored.trainable_ops or ()))  # no count describes them
    settings = {
        "learning_rate": f"{info.learning_rate:g}",
        "batch_size": info.batch_size,
        "loss_info": f"{{loss = {LOSS_NAMES[info.loss_info.loss]}, reduction = {reduction}}}",
        "optimizer": info.opt.name.lower(),
        "num_of_trainable_ops": operators,
    }
    show("== training parameter ==")
    for name, value in settings.items():
        show(f"- {name:<20} = {value}")
    show("=" * 24)


def _run_epoch(
    session: TrainingSession,
    number: int,
    training: list[Batch],
    validation: list[Batch],
    options: Namespace,
) -> float:
    """Print the epoch's line, and return the milliseconds that its steps took."""
    trained = _run_pass(session, training, options, update=True)
    passes = {"": trained}
    if validation:
        passes["val_"] = _run_pass(session, validation, options, update=False)
    step_time = trained.milliseconds / max(len(training), 1)
    parts = [f"Epoch {number}/{options.epoch}", f"time: {step_time:.3f}ms/step"]
    for prefix, result in passes.items():
        parts.append(f"{prefix}loss: [0] {result.loss:.4f}")
        if options.metric == CATEGORICAL_ACCURACY:
            parts.append(f"{prefix}categorical_accuracy: [0] {result.accuracy:.4f}")
    show(" - ".join(parts))
    return trained.milliseconds


def _run_pass(
    session: TrainingSession, batches: list[Batch], options: Namespace, update: bool
) -> _Pass:
    if not batches:
        return _Pass(0.0, math.nan, math.nan)
    accuracy = CategoricalAccuracy()
    milliseconds = loss_sum = 0.0
    for *inputs, expected in batches:
        for index, array in enumerate(inputs):
            session.train_set_input(index, array)
        session.train_set_expected(0, expected)
        if options.metric == CATEGORICAL_ACCURACY:
            accuracy.update_state(session.train_predict(), [expected])
        start = time.perf_counter()
        session.train(update_weights=update)
        milliseconds += milliseconds_since(start)
        loss_sum += session.train_get_loss(0)
        if update and options.export_checkpoint is not None:
            session.train_export_checkpoint(options.export_checkpoint)
    return _Pass(milliseconds, loss_sum / len(batches), accuracy.result())


def _show_summary(measured: Measurements, epoch_times: Sequence[float]) -> None:
    show(RULE)
    measured.show_times(decimals=4)
    for number, milliseconds in enumerate(epoch_times, 1):
        show(f"- Epoch {number}{' takes ':>12}{milliseconds:.4f} ms")
    show(RULE)
    if measured.with_memory:
        measured.show_memory(with_peak=False)
