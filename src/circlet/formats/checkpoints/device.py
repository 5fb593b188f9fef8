"""The checkpoint that exported C keeps in a slot of flash. docs/formats.md specifies the bytes."""

import json
import math
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from circlet.formats.checkpoints.snapshot import WEIGHTS, CheckpointSpec, Fingerprint, Snapshot
from circlet.ir.blocks import Content, byte_blocks
from circlet.support.errors import CheckpointError, DamagedCheckpointError

MAGIC = b"CLTD"
VERSION = 1
PAGE_BYTES = 256
HEADER = struct.Struct("<4sIII8sII")
CRC = struct.Struct("<I")
MOMENT_NAMES = {0: (), 1: ("velocity",), 2: ("m", "v")}
ERASED = b"\xff"


class Image(NamedTuple):
    version: int
    sequence: int
    step: int
    fingerprint: bytes
    weight_count: int
    moments: int
    values: memoryview


def _digest(spec: CheckpointSpec, model: Fingerprint) -> bytes:
    import hashlib

    trained = [tensor.shape for tensor in spec.stored]
    shares = [f"{channels.start}:{channels.stop}]" for channels in spec.channels]
    text = json.dumps([*model, trained, shares], separators=(",", ":"))
    return hashlib.sha256(text.encode()).digest()[:8]


def fingerprints(spec: CheckpointSpec) -> list[bytes]:
    """An image is written with the first, and read with any."""
    return [_digest(spec, each) for each in spec.all_fingerprints]


def image_bytes(count: int, moments: int) -> int:
    size = HEADER.size + 4 * count * (1 + moments) + CRC.size
    return math.ceil(size / PAGE_BYTES) * PAGE_BYTES


def write(file: BinaryIO, snapshot: Snapshot, spec: CheckpointSpec) -> None:
    rows = snapshot.rows()
    groups = [rows[kind] for kind in (WEIGHTS, *spec.moments)]
    count, moments = sum(tensor.size for tensor in spec.stored), len(spec.moments)
    step = min(snapshot.step, 2**32 - 1)
    fingerprint = _digest(spec, spec.fingerprints[0])
    header = HEADER.pack(MAGIC, VERSION, 1, step, fingerprint, count, moments)
    checksum = 0
    for block in byte_blocks(header, *(group[t.name] for group in groups for t in spec.stored)):
        checksum = zlib.crc32(block, checksum)
        file.write(block)
    file.write(CRC.pack(checksum).ljust(image_bytes(count, moments) - file.tell(), ERASED))


def _image_at(content: Content, start: int) -> Image | None:
    if len(content) < start + HEADER.size:
        return None
    _, *fields, count, moments = HEADER.unpack_from(content, start)
    end = start + HEADER.size + 4 * count * (1 + moments)
    image, checksum = memoryview(content)[start:end], 0
    for block in byte_blocks(image):
        checksum = zlib.crc32(block, checksum)
    if content[end : end + CRC.size] != CRC.pack(checksum):
        return None
    version, sequence, step, tag = fields
    return Image(version, sequence, step, tag, count, moments, image[HEADER.size :])


def _starts(content: Content) -> Iterator[int]:
    """Of the pages that begin as an image does."""
    offset = 0
    for block in byte_blocks(content):
        first = -offset % PAGE_BYTES
        for page in np.flatnonzero(np.asarray(block)[first::PAGE_BYTES] == MAGIC[0]):
            start = offset + first + int(page) * PAGE_BYTES
            if content[start : start + len(MAGIC)] == MAGIC:
                yield start
        offset += len(block)


def holds_image(content: Content) -> bool:
    return next(_starts(content), None) is not None


def whole_images(content: Content) -> list[Image]:
    """Those in one slot, or in a dump of the flash that holds both; the newest first."""
    found = [_image_at(content, start) for start in _starts(content)]
    images = [image for image in found if image]
    if not images:
        raise DamagedCheckpointError("it holds no whole device checkpoint: no checksum matches")
    if max(image.version for image in images) > VERSION:
        raise CheckpointError(f"its format version is newer than {VERSION}; upgrade Circlet")
    # Sequence numbers wrap around.
    return sorted(images, key=lambda image: (images[0].sequence - image.sequence + 2**31) % 2**32)


def decode(content: Content, spec: CheckpointSpec) -> Snapshot:
    snapshot = newest_of_model(content, spec)
    kind = "adam" if "m" in snapshot.moments else "sgd"
    spec.check_optimizer(kind, snapshot.moments, must_match=False)
    return snapshot


def newest_of_model(content: Content, spec: CheckpointSpec) -> Snapshot:
    """Whatever its optimizer was."""
    count, ours = sum(tensor.size for tensor in spec.stored), fingerprints(spec)
    images = [image for image in whole_images(content) if image.weight_count == count]
    image = next((image for image in images if image.fingerprint in ours), None)
    if image is None or image.moments not in MOMENT_NAMES:
        raise CheckpointError(
            "it is another model's, or its export had other classes or another `trainable`"
        )
    ends = np.cumsum([tensor.size for tensor in spec.stored])[:-1]
    rows = (
        {
            t.name: part.reshape(t.shape)
            for t, part in zip(spec.stored, np.split(row, ends), strict=True)
        }
        for row in np.frombuffer(image.values, "<f4").reshape(-1, image.weight_count)
    )
    kinds = (WEIGHTS, *MOMENT_NAMES[image.moments])
    return spec.snapshot_of(dict(zip(kinds, rows, strict=True)), step=image.step)
