"""The payload of Circle+: a FlatBuffer of its own, for which there are no published bindings."""

import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types

from circlet.ir import StoredSettings
from circlet.support.errors import ModelError

METADATA_NAME = b"CIRCLE_TRAINING"
IDENTIFIER = b"CTR0"
DRAFT_IDENTIFIER = b"CTR1"

# The slots of the root table. A union takes two: its tag, which is the enum plus 1, and its table.
VERSION, OPTIMIZER, OPTIMIZER_TAG, OPTIMIZER_OPTIONS, LOSS, LOSS_TAG, LOSS_OPTIONS = range(7)
EPOCHS, BATCH_SIZE, REDUCTION, TRAINABLE_OPS = range(7, 11)
SLOTS = 11

OPTIMIZERS = ("sgd", "adam")
LOSSES = ("sparse_cross_entropy", "cross_entropy", "mse")
REDUCTIONS = ("mean", "sum")
OPTIMIZER_FIELDS = {
    "sgd": ("learning_rate",),
    "adam": ("learning_rate", "beta1", "beta2", "epsilon"),
}


def _field(slot: int) -> int:
    return 4 + 2 * slot


def _scalar(table: Any, slot: int, flags: Any) -> Any:
    return table.GetSlot(_field(slot), 0, flags) if table else 0


def _child(table: Any, slot: int) -> Any:
    offset = table.Offset(_field(slot))
    return flatbuffers.Table(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def _choice(table: Any, slot: int, names: Sequence[str], what: str) -> str:
    number: int = _scalar(table, slot, number_types.Int8Flags)
    if not 0 <= number < len(names):
        raise ModelError(f"its Circle+ settings name an unknown {what}, number {number}")
    return names[number]


def shortest_decimal(value: float) -> float:
    """The number that a float32 was written as: 0.999, not 0.99900001287."""
    return float(str(np.float32(value)))


def decode(payload: bytes) -> StoredSettings:
    if payload[4:8] not in (IDENTIFIER, DRAFT_IDENTIFIER):
        raise ModelError("its CIRCLE_TRAINING entry does not hold Circle+ settings")
    try:
        return _decode(flatbuffers.Table(payload, struct.unpack_from("<I", payload)[0]))
    except (struct.error, TypeError, ValueError):
        raise ModelError("its Circle+ settings are truncated or corrupt") from None


def _decode(root: Any) -> StoredSettings:
    optimizer = _choice(root, OPTIMIZER, OPTIMIZERS, "optimizer")
    loss = _choice(root, LOSS, LOSSES, "loss")
    options = _child(root, OPTIMIZER_OPTIONS)
    numbers: dict[str, Any] = {
        name: shortest_decimal(_scalar(options, slot, number_types.Float32Flags)) or None
        for slot, name in enumerate(OPTIMIZER_FIELDS[optimizer])
    }
    operators = None
    if offset := root.Offset(_field(TRAINABLE_OPS)):
        operators = tuple(root.GetVectorAsNumpy(number_types.Int32Flags, offset).tolist())
    return StoredSettings(
        optimizer,
        loss,
        from_logits=bool(_scalar(_child(root, LOSS_OPTIONS), 0, number_types.BoolFlags)),
        reduction=_choice(root, REDUCTION, REDUCTIONS, "reduction"),
        batch_size=_scalar(root, BATCH_SIZE, number_types.Int32Flags) or None,
        epochs=_scalar(root, EPOCHS, number_types.Int32Flags) or None,
        trainable_ops=operators,
        version=_scalar(root, VERSION, number_types.Uint32Flags),
        **numbers,
    )


def encode(settings: StoredSettings) -> bytes:
    builder = flatbuffers.Builder(128)
    fields = OPTIMIZER_FIELDS[settings.optimizer]
    builder.StartObject(len(fields))
    for slot, name in enumerate(fields):
        builder.PrependFloat32Slot(slot, getattr(settings, name) or 0.0, 0.0)
    optimizer_options = builder.EndObject()

    builder.StartObject(1)
    builder.PrependBoolSlot(0, settings.from_logits and settings.loss != "mse", False)
    loss_options = builder.EndObject()

    operators = 0
    if settings.trainable_ops is not None:
        operators = builder.CreateNumpyVector(np.array(settings.trainable_ops, np.int32))

    optimizer, loss = OPTIMIZERS.index(settings.optimizer), LOSSES.index(settings.loss)
    builder.StartObject(SLOTS)
    builder.PrependUint32Slot(VERSION, settings.version, 0)
    builder.PrependInt8Slot(OPTIMIZER, optimizer, 0)
    builder.PrependUint8Slot(OPTIMIZER_TAG, optimizer + 1, 0)
    builder.PrependUOffsetTRelativeSlot(OPTIMIZER_OPTIONS, optimizer_options, 0)
    builder.PrependInt8Slot(LOSS, loss, 0)
    builder.PrependUint8Slot(LOSS_TAG, loss + 1, 0)
    builder.PrependUOffsetTRelativeSlot(LOSS_OPTIONS, loss_options, 0)
    builder.PrependInt32Slot(EPOCHS, settings.epochs or 0, 0)
    builder.PrependInt32Slot(BATCH_SIZE, settings.batch_size or 0, 0)
    builder.PrependInt8Slot(REDUCTION, REDUCTIONS.index(settings.reduction), 0)
    builder.PrependUOffsetTRelativeSlot(TRAINABLE_OPS, operators, 0)
    builder.Finish(builder.EndObject(), IDENTIFIER)
    return bytes(builder.Output())
