"""Circle+: a model's training settings, their table in the file, and circle_plus_gen's JSON.

The file lists trainable operators by number. In a graph they are marked instead, so that the list
stays right however the operators are renumbered.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from circlet.analysis.layers import find_layers
from circlet.formats.slot_tables import OUT_OF_BOUNDS, SlotTable
from circlet.ir import Model, StoredSettings
from circlet.support import limits
from circlet.support.errors import ModelError, SettingsError
from circlet.support.files import PathLike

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

# The first spelling of each is the one that is printed.
OPTIMIZER_SPELLINGS = {
    "sgd": ["sgd", "stocasticgradientdescent", "stochasticgradientdescent"],
    "adam": ["adam"],
}
LOSS_SPELLINGS = {
    "sparse_cross_entropy": ["sparse categorical crossentropy", "sparsecce"],
    "cross_entropy": ["categorical crossentropy", "cce", "crossentropy"],
    "mse": ["mean squared error", "mse"],
}
REDUCTION_SPELLINGS = {"mean": ["sum over batch size", "mean"], "sum": ["sum"]}
OPTIMIZER_KEYS = {
    "learning_rate": "learningRate",
    "beta1": "beta1",
    "beta2": "beta2",
    "epsilon": "epsilon",
}
SELECTION_KEYS = ("fineTuning", "train", "trainable", "trainableOps")


def _choice(table: SlotTable, slot: int, names: Sequence[str], what: str) -> str:
    number: int = table.number(slot, "b")
    if not 0 <= number < len(names):
        raise ModelError(f"its Circle+ settings name an unknown {what}, number {number}")
    return names[number]


def shortest_decimal(value: float) -> float:
    """The number that a float32 was written as: 0.999, not 0.99900001287."""
    return float(str(np.float32(value)))


def decode_table(payload: bytes) -> StoredSettings:
    if payload[4:8] not in (IDENTIFIER, DRAFT_IDENTIFIER):
        raise ModelError("its CIRCLE_TRAINING entry does not hold Circle+ settings")
    try:
        return _decode(SlotTable.at(payload))
    except OUT_OF_BOUNDS:
        raise ModelError("its Circle+ settings are truncated or corrupt") from None


def _decode(root: SlotTable) -> StoredSettings:
    optimizer = _choice(root, OPTIMIZER, OPTIMIZERS, "optimizer")
    loss = _choice(root, LOSS, LOSSES, "loss")
    options, loss_options = root.child(OPTIMIZER_OPTIONS), root.child(LOSS_OPTIONS)
    numbers: dict[str, Any] = {
        name: shortest_decimal(options.number(slot, "f")) or None
        for slot, name in enumerate(OPTIMIZER_FIELDS[optimizer])
        if options
    }
    operators = None
    if root.has(TRAINABLE_OPS):
        operators = tuple(root.vector(TRAINABLE_OPS, np.int32).tolist())
    return StoredSettings(
        optimizer,
        loss,
        from_logits=bool(loss_options and loss_options.number(0, "?")),
        reduction=_choice(root, REDUCTION, REDUCTIONS, "reduction"),
        batch_size=root.number(BATCH_SIZE, "i") or None,
        epochs=root.number(EPOCHS, "i") or None,
        trainable_ops=operators,
        version=root.number(VERSION, "I"),
        **numbers,
    )


def encode_table(settings: StoredSettings) -> bytes:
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


def with_stored_settings(model: Model, settings: StoredSettings | None) -> Model:
    listed = set((settings and settings.trainable_ops) or ())
    nodes = [replace(node, trains=i in listed) for i, node in enumerate(model.graph.nodes)]
    return replace(model, graph=replace(model.graph, nodes=tuple(nodes)), settings=settings)


def stored_settings(model: Model) -> StoredSettings | None:
    """The settings, with the operators numbered as they are now."""
    if model.settings is None or model.settings.trainable_ops is None:
        return model.settings
    nodes = model.graph.nodes
    listed = [index for index, node in enumerate(nodes) if node.trains]
    if model.restructured and listed:
        # ONE's tools need an unbroken tail, so new operators without weights must join it.
        weighted = {node for layer in find_layers(model.graph) for node, _ in layer.uses}
        if all(node.trains for node in nodes[listed[0] :] if node in weighted):
            listed = list(range(listed[0], len(nodes)))
    return replace(model.settings, trainable_ops=tuple(listed))


def _plain(spelling: str) -> str:
    return re.sub(r"[\s_-]", "", spelling).lower()


def _object(value: Any, where: str, *keys: str) -> dict[str, Any]:
    """The object's members under the given spellings. Any other key is probably a typing error."""
    if not isinstance(value, Mapping):
        raise SettingsError(f"{where} must be an object with {', '.join(keys)}, not {value!r}")
    known = {_plain(key): key for key in keys}
    members = {}
    for key, member in value.items():
        if _plain(str(key)) not in known:
            raise SettingsError(f"{where} has no key {key!r}; its keys are {', '.join(keys)}")
        if known[_plain(key)] in members:
            raise SettingsError(f"{where} gives {key!r} twice")
        members[known[_plain(key)]] = member
    return {key: member for key, member in members.items() if member is not None}


def _named(value: Any, where: str, spellings: Mapping[str, list[str]]) -> str:
    for name, options in spellings.items():
        if isinstance(value, str) and _plain(value) in map(_plain, options):
            return name
    choices = ", ".join(repr(options[0]) for options in spellings.values())
    raise SettingsError(f"{where} is {value!r}; choose from {choices}")


def _count(value: Any, where: str, lowest: int, highest: int = 2**31 - 1) -> int:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    if not is_whole or not lowest <= value <= highest:
        raise SettingsError(
            f"{where} must be a whole number from {lowest} to {highest}, not {value!r}"
        )
    return int(value)


def _number(value: Any, where: str) -> float:
    if type(value) not in (int, float):
        raise SettingsError(f"{where} must be a number, not {value!r}")
    return float(value)


def _trainable_ops(members: dict[str, Any], operators: int) -> tuple[int, ...]:
    given = [key for key in SELECTION_KEYS if key in members]
    if len(given) > 1:
        raise SettingsError(f"{' and '.join(given)} both say what trains; give one")
    key, value = (given[0], members[given[0]]) if given else ("fineTuning", 0)
    if key == "trainableOps":
        if not isinstance(value, list):
            raise SettingsError(f"trainableOps must be a list of operator numbers, not {value!r}")
        return tuple(
            sorted({_count(index, "an operator number", 0, operators - 1) for index in value})
        )
    if key != "fineTuning":
        match = re.fullmatch(r"all|none|last:?([1-9]\d{0,8})", _plain(str(value)))
        if not match:
            raise SettingsError(f"{key} must be 'all', 'none' or 'lastN', not {value!r}")
        value = int(match[1]) if match[1] else {"all": 0, "none": -1}[match[0]]
    last = _count(value, key, -1, operators)
    return () if last == -1 else tuple(range(operators - last if last else 0, operators))


def from_json(document: Any, operators: int) -> StoredSettings:
    members = _object(
        document, "the top level", "optimizer", "loss", "batchSize", "epochs", *SELECTION_KEYS
    )
    for key in ("optimizer", "loss"):
        if key not in members:
            raise SettingsError(f"the key {key!r} is missing")
    optimizer = _object(members["optimizer"], "optimizer", "type", "args")
    kind = _named(optimizer.get("type"), "optimizer.type", OPTIMIZER_SPELLINGS)
    keys = {OPTIMIZER_KEYS[field]: field for field in OPTIMIZER_FIELDS[kind]}
    given = _object(optimizer.get("args", {}), f"optimizer.args for {kind}", *keys)
    numbers: dict[str, Any] = {
        keys[key]: _number(value, key) or None for key, value in given.items()
    }

    loss = _object(members["loss"], "loss", "type", "args", "reduction")
    loss_args = _object(loss.get("args", {}), "loss.args", "fromLogits", "reduction")
    reduction = loss.get("reduction", loss_args.get("reduction", "mean"))
    from_logits = loss_args.get("fromLogits", False)
    if not isinstance(from_logits, bool):
        raise SettingsError(f"fromLogits must be true or false, not {from_logits!r}")
    return StoredSettings(
        kind,
        _named(loss.get("type"), "loss.type", LOSS_SPELLINGS),
        from_logits=from_logits,
        reduction=_named(reduction, "the reduction", REDUCTION_SPELLINGS),
        batch_size=_count(members.get("batchSize", 0), "batchSize", 0) or None,
        epochs=_count(members.get("epochs", 0), "epochs", 0) or None,
        trainable_ops=_trainable_ops(members, operators),
        **numbers,
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise SettingsError(f"the key {repeated[0]!r} appears twice")
    return dict(pairs)


def read_json(path: PathLike, operators: int) -> StoredSettings:
    try:
        content = limits.read_json_bytes(Path(path))
        document = json.loads(content, object_pairs_hook=_without_repeats)
        return from_json(document, operators)
    except OSError as error:
        raise SettingsError(f"cannot read the settings {path}: {error.strerror}") from error
    except (ValueError, RecursionError, OverflowError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}") from None
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def to_json(settings: StoredSettings, operators: int) -> dict[str, Any]:
    fields = OPTIMIZER_FIELDS[settings.optimizer]
    args = {OPTIMIZER_KEYS[field]: getattr(settings, field) or 0.0 for field in fields}
    loss_args: dict[str, Any] = (
        {} if settings.loss == "mse" else {"fromLogits": settings.from_logits}
    )
    reduction = REDUCTION_SPELLINGS[settings.reduction][0]
    loss = {"type": LOSS_SPELLINGS[settings.loss][0], "args": loss_args | {"reduction": reduction}}
    if settings.reduction != "mean":
        loss["reduction"] = reduction  # the only place where circle_plus_gen takes it from
    document: dict[str, Any] = {
        "optimizer": {"type": settings.optimizer, "args": args},
        "loss": loss,
        "batchSize": settings.batch_size or 0,
    }
    if settings.epochs:
        document["epochs"] = settings.epochs
    listed = settings.trainable_ops
    if listed is None or len(listed) == operators:
        return document | {"fineTuning": 0}
    if listed == tuple(range(operators - len(listed), operators)):
        return document | {"fineTuning": len(listed) or -1}
    return document | {"trainableOps": list(listed)}
