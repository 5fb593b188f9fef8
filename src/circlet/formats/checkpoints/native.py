"""Circlet's checkpoint: a safetensors file with a checksum.

docs/reference/checkpoint-formats.md specifies the bytes.
"""

import hashlib
import json
import re
from dataclasses import asdict
from typing import Any, BinaryIO

from circlet.formats.checkpoints.snapshot import (
    WEIGHTS,
    Best,
    CheckpointSpec,
    Fingerprint,
    Run,
    Setup,
    Snapshot,
)
from circlet.formats.weights import safetensors_file
from circlet.formats.weights.safetensors_file import LENGTH_BYTES, is_safetensors
from circlet.ir import FLOAT32, Array
from circlet.ir.blocks import Content, byte_blocks
from circlet.support.errors import CheckpointError, DamagedCheckpointError, ModelError

VERSION = 2
KEY = "circlet_checkpoint"
BEST = "best"

BLANK_DIGEST = b"0" * 64
# The record is JSON inside JSON, hence the backslashes. The digest is its first member.
DIGEST = re.compile(rb'"circlet_checkpoint":"\{\\"sha256\\":\\"([0-9a-f]{64})')

COUNTERS = ("step", "epoch", "position", "epoch_data", "seed")


def _digest(content: Content, field: re.Match[bytes]) -> bytes:
    """The hash of the whole file, with zeros where the hash itself stands."""
    view, digest = memoryview(content), hashlib.sha256()
    for block in byte_blocks(view[: field.start(1)], BLANK_DIGEST, view[field.end(1) :]):
        digest.update(block)
    return digest.hexdigest().encode()


def write(file: BinaryIO, snapshot: Snapshot, spec: CheckpointSpec) -> None:
    groups = snapshot.rows()
    if snapshot.best:
        groups[BEST] = dict(snapshot.best.model_values)
    tensors = {
        f"{kind}/{name}": array for kind, group in groups.items() for name, array in group.items()
    }
    record = {
        "sha256": BLANK_DIGEST.decode(),
        "version": VERSION,
        "model": [each._asdict() for each in spec.fingerprints],
        "trained": {tensor.name: tensor.shape for tensor in spec.stored},
        "optimizer": spec.optimizer,
        **{name: getattr(snapshot, name) for name in (*COUNTERS, "loss_sum")},
        "run": asdict(snapshot.run) if snapshot.run else None,
        "best_epoch": snapshot.best.epoch if snapshot.best else None,
        "settings": snapshot.settings,
    }
    metadata = {KEY: json.dumps(record, separators=(",", ":"))}
    header, arrays = safetensors_file.encode(dict(sorted(tensors.items())), metadata)
    field, digest = DIGEST.search(header), hashlib.sha256()
    assert field is not None
    for block in byte_blocks(header, *arrays):
        digest.update(block)
        file.write(block)
    file.seek(field.start(1))
    file.write(digest.hexdigest().encode())


def _from_version_1(record: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
    """It has one fingerprint, and lists the weights in training only as its tensors."""
    prefix = f"{WEIGHTS}/"
    keys = [key for key in tensors if key.startswith(prefix)]
    trained = {key.removeprefix(prefix): tensors[key]["shape"] for key in keys}
    return record | {"model": [record["model"]], "trained": trained}


def _read_record(content: Content) -> dict[str, Any]:
    if not is_safetensors(content):
        raise DamagedCheckpointError("it is not a checkpoint, or its start is damaged")
    end = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    if end > LENGTH_BYTES + safetensors_file.LONGEST_HEADER:
        raise DamagedCheckpointError("its header is truncated or damaged")
    try:
        header = json.loads(content[LENGTH_BYTES:end])
        record: dict[str, Any] = json.loads(header.pop("__metadata__")[KEY])
        version = int(record["version"])
        if version == 1:
            record = _from_version_1(record, header)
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


def _read_groups(content: Content) -> dict[str, dict[str, Array]]:
    try:
        tensors = safetensors_file.read(content)
    except ModelError as error:
        raise DamagedCheckpointError(f"its tensors are damaged: {error}") from None
    groups: dict[str, dict[str, Array]] = {}
    for key in sorted(tensors):
        kind, _, name = key.partition("/")
        groups.setdefault(kind, {})[name] = tensors[key]
    return groups


def _check_record(record: dict[str, Any]) -> None:
    kinds = {"model": list, "trained": dict, "settings": dict, "optimizer": str, "loss_sum": float}
    is_typed = all(isinstance(record.get(name), kind) for name, kind in kinds.items())
    is_typed = is_typed and all(isinstance(each, dict) for each in record["model"])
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


def read_setup(content: Content) -> Setup:
    record = _read_record(content)
    _check_record(record)
    settings = {**record["settings"], "seed": record["seed"]}
    return Setup(record["version"], settings, tuple(record["trained"]))


def _layout(group: dict[str, Array]) -> dict[str, tuple[Any, ...]]:
    return {name: (array.shape, array.dtype) for name, array in group.items()}


def decode(content: Content, spec: CheckpointSpec) -> Snapshot:
    record = _read_record(content)
    _check_record(record)
    theirs = [Fingerprint(each.get("graph"), each.get("frozen")) for each in record["model"]]
    ours = spec.all_fingerprints if record["version"] == 1 else spec.fingerprints
    is_same_graph = any(a.graph == b.graph for a in theirs for b in ours)
    expected = {tensor.name: (tensor.shape, FLOAT32) for tensor in spec.stored}
    moments = _read_groups(content)
    groups = dict(moments)
    weights, best = moments.pop(WEIGHTS, {}), _read_best(record, moments.pop(BEST, None))
    if not is_same_graph:
        may_be_ours = record["version"] == 1 and _layout(weights) == expected
        if not (may_be_ours and spec.is_retranslated_from(weights)):
            raise CheckpointError("it is another model's: the operators or shapes differ")
    spec.check_trained(weights)
    if is_same_graph and not any(each in ours for each in theirs):
        raise CheckpointError("it is another model's: the frozen weights differ")
    spec.check_optimizer(record["optimizer"], moments, must_match=True)
    for kind, group in groups.items():
        if _layout(group) != expected:
            raise DamagedCheckpointError(f"its {kind} tensors have the wrong names or shapes")
    fields = {name: record[name] for name in (*COUNTERS, "loss_sum", "settings")}
    return spec.snapshot_of(
        {WEIGHTS: weights, **moments}, run=_read_run(record), best=best, **fields
    )
