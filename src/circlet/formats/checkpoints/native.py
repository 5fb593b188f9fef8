"""Circlet's checkpoint: a safetensors file with a checksum. docs/formats.md specifies the bytes."""

import hashlib
import json
import re
from dataclasses import asdict
from typing import Any

import numpy as np

from circlet.errors import CheckpointError, DamagedCheckpointError
from circlet.formats.checkpoints.snapshot import Best, Run, Snapshot, Subject
from circlet.ir import FLOAT32, Array

VERSION = 1
KEY = "circlet_checkpoint"
WEIGHTS = "weight"
BEST = "best"
LENGTH_BYTES = 8

BLANK_DIGEST = b"0" * 64
# The record is JSON inside JSON, hence the backslashes. The digest is its first member.
DIGEST = re.compile(rb'"circlet_checkpoint":"\{\\"sha256\\":\\"([0-9a-f]{64})')

COUNTERS = ("step", "epoch", "position", "epoch_data", "seed")


def is_safetensors(content: bytes) -> bool:
    return content[4:9] == b"\0\0\0\0{"


def _digest(content: bytes, field: re.Match[bytes]) -> bytes:
    """The hash of the whole file, with zeros where the hash itself stands."""
    view = memoryview(content)
    digest = hashlib.sha256(view[: field.start(1)])
    digest.update(BLANK_DIGEST)
    digest.update(view[field.end(1) :])
    return digest.hexdigest().encode()


def encode(snapshot: Snapshot, subject: Subject) -> bytes:
    import safetensors.numpy

    groups = {WEIGHTS: snapshot.weights, **snapshot.moments}
    if snapshot.best:
        groups[BEST] = snapshot.best.weights
    tensors = {
        f"{kind}/{name}": np.asarray(array, order="C")
        for kind, group in groups.items()
        for name, array in group.items()
    }
    record = {
        "sha256": BLANK_DIGEST.decode(),
        "version": VERSION,
        "model": subject.fingerprint,
        "optimizer": subject.optimizer,
        **{name: getattr(snapshot, name) for name in (*COUNTERS, "loss_sum")},
        "run": asdict(snapshot.run) if snapshot.run else None,
        "best_epoch": snapshot.best.epoch if snapshot.best else None,
        "settings": snapshot.settings,
    }
    content = safetensors.numpy.save(tensors, {KEY: json.dumps(record, separators=(",", ":"))})
    field = DIGEST.search(content)
    assert field is not None
    return b"".join([content[: field.start(1)], _digest(content, field), content[field.end(1) :]])


def _read_record(content: bytes) -> dict[str, Any]:
    if not is_safetensors(content):
        raise DamagedCheckpointError("it is not a checkpoint, or its start is damaged")
    end = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    try:
        record: dict[str, Any] = json.loads(
            json.loads(content[LENGTH_BYTES:end])["__metadata__"][KEY]
        )
        version = int(record["version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise DamagedCheckpointError(
            "its header is truncated or damaged, or it is some other safetensors file"
        ) from None
    field = DIGEST.search(content, 0, end)
    is_sound = field is not None and field[1] == _digest(content, field)
    if version > VERSION:
        error = CheckpointError if is_sound else DamagedCheckpointError
        raise error(
            f"its format version is {version}, newer than the {VERSION} that this Circlet reads; "
            f"upgrade Circlet{'' if is_sound else ', unless the file is damaged'}"
        )
    if not is_sound:
        raise DamagedCheckpointError("it is truncated or damaged: its checksum does not match")
    return record


def _read_groups(content: bytes) -> dict[str, dict[str, Array]]:
    import safetensors.numpy

    try:
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError) as error:
        raise DamagedCheckpointError(f"its tensors are damaged: {error}") from None
    groups: dict[str, dict[str, Array]] = {}
    for key in sorted(tensors):
        kind, _, name = key.partition("/")
        groups.setdefault(kind, {})[name] = tensors[key]
    return groups


def _check_record(record: dict[str, Any]) -> None:
    kinds = {"model": dict, "settings": dict, "optimizer": str, "loss_sum": float}
    is_typed = all(isinstance(record.get(name), kind) for name, kind in kinds.items())
    counts = [record.get(name) for name in COUNTERS]
    if not is_typed or not all(isinstance(count, int) and count >= 0 for count in counts):
        raise DamagedCheckpointError("its record of the run is incomplete")
    if max(record["step"], record["epoch"], record["position"]) >= 2**63:
        raise DamagedCheckpointError("its step, epoch or position is impossible")


def _read_run(record: dict[str, Any]) -> Run | None:
    members = record.get("run")
    if members is None:
        return None
    kinds = {"data": str, "start": str, "joined": str, "first_epoch": int}
    is_typed = isinstance(members, dict) and all(
        isinstance(members.get(name), kind) for name, kind in kinds.items()
    )
    if not is_typed or not 0 <= members["first_epoch"] <= record["epoch"]:
        raise DamagedCheckpointError("its record of the run is incomplete")
    return Run(**{name: members[name] for name in kinds})


def _read_best(record: dict[str, Any], weights: dict[str, Array] | None) -> Best | None:
    epoch = record.get("best_epoch")
    if weights is not None and not (isinstance(epoch, int) and 0 <= epoch <= record["epoch"]):
        raise DamagedCheckpointError("its record of the best epoch is incomplete")
    return None if weights is None else Best(record["best_epoch"], weights)


def read_settings(content: bytes) -> dict[str, Any]:
    record = _read_record(content)
    _check_record(record)
    return {**record["settings"], "seed": record["seed"]}


def decode(content: bytes, subject: Subject) -> Snapshot:
    record = _read_record(content)
    _check_record(record)
    if record["model"].get("graph") != subject.fingerprint["graph"]:
        raise CheckpointError("it is another model's: the operators or shapes differ")
    moments = _read_groups(content)
    groups = dict(moments)
    weights, best = moments.pop(WEIGHTS, {}), _read_best(record, moments.pop(BEST, None))
    subject.check_trained(weights)
    if record["model"].get("frozen") != subject.fingerprint["frozen"]:
        raise CheckpointError("it is another model's: the frozen weights differ")
    subject.check_optimizer(record["optimizer"], moments, must_match=True)
    expected = {tensor.name: (tensor.shape, FLOAT32) for tensor in subject.trained}
    for kind, group in groups.items():
        if {name: (array.shape, array.dtype) for name, array in group.items()} != expected:
            raise DamagedCheckpointError(f"its {kind} tensors have the wrong names or shapes")
    fields = {name: record[name] for name in (*COUNTERS, "loss_sum", "settings")}
    return Snapshot(weights, moments, run=_read_run(record), best=best, **fields)
