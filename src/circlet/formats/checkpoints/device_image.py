"""The bytes of one image in a slot of flash. See docs/reference/checkpoint-formats.md."""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from circlet.formats.checkpoints.device_catalog import (
    OF_CLASSES,
    OF_CODES,
    OF_RANGES,
    Catalog,
    Record,
    head_digest,
)
from circlet.formats.checkpoints.snapshot import WEIGHTS, Snapshot
from circlet.ir import FLOAT32, Array, Quantization
from circlet.ir.blocks import Buffer, Content, byte_blocks
from circlet.support.errors import CheckpointError, DamagedCheckpointError

MAGIC = b"CLTD"
VERSION = 2
PAGE_BYTES = 256
ALIGNMENT = 8
"""Of where an image may begin in a dump."""
MOST_IMAGES = 64
"""In one dump. Each may claim all the rest of it, for its checksum."""
HEADER = struct.Struct("<4sIII8sII")
"""As far as all versions agree."""
MORE_HEADER = struct.Struct("<I8sIIIII")
RECORD = struct.Struct("<6I")
CRC = struct.Struct("<I")
RECORDS_START = HEADER.size + MORE_HEADER.size + CRC.size
TRIAL, WHOLE_HEAD = 1, 2
ERASED = b"\xff"


class Header(NamedTuple):
    magic: bytes
    version: int
    sequence: int
    step: int
    fingerprint: bytes
    values: int
    moments: int
    flags: int = 0
    base: bytes = b""
    head: int = 0
    classes: int = 0
    records: int = 0
    record_bytes: int = 0
    slot_bytes: int = 0


class Image(NamedTuple):
    header: Header
    weights: memoryview
    """The classes' keys and the records; in version 1, floats."""
    moments: memoryview | None
    """None if they lie beyond the file's end."""


class Rows(NamedTuple):
    """A record, as it is read."""

    record: Record
    keys: Array | None
    values: Array
    """Real ones, as [outer, rows, inner]."""


def _row_fields(record: Record) -> list[tuple[str, str]]:
    """What a row begins with."""
    keyed = [("key", "<u4")] if record.type & (OF_CLASSES | OF_RANGES) else []
    return keyed + ([("scale", "<f4"), ("zero_point", "i1")] if record.type & OF_CODES else [])


def _row_bytes(record: Record) -> int:
    value_bytes = 1 if record.type & OF_CODES else FLOAT32.itemsize
    return np.dtype(_row_fields(record)).itemsize + value_bytes * record.width


def record_bytes(catalog: Catalog) -> int:
    sizes = (RECORD.size + record.rows * _row_bytes(record) for record in catalog.records)
    return 4 * len(catalog.class_keys) + sum(sizes)


def slot_bytes(catalog: Catalog, page_bytes: int = PAGE_BYTES) -> int:
    spec = catalog.spec
    moments = 4 * len(spec.moments) * sum(tensor.size for tensor in spec.stored)
    size = RECORDS_START + record_bytes(catalog) + CRC.size + moments + CRC.size * bool(moments)
    for unit in (PAGE_BYTES if PAGE_BYTES % page_bytes == 0 else 1, page_bytes):
        size = math.ceil(size / unit) * unit
    return size


def _checksum(checksum: int, *buffers: Buffer) -> int:
    for block in byte_blocks(*buffers):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _record_parts(
    record: Record, values: Array, keys: Sequence[int], grid: Quantization | None
) -> Iterator[Buffer]:
    yield RECORD.pack(*record)
    rows = values.reshape(-1, record.rows, record.inner) if record.rows > 1 else None
    for row in range(record.rows):
        own = values if rows is None else rows[:, row]
        if record.type & (OF_CLASSES | OF_RANGES):
            yield struct.pack("<I", keys[record.first + row])
        if grid and record.type & OF_CODES:
            scale = grid.scale[row % grid.scale.size]
            zero_point = int(grid.zero_point[row % grid.zero_point.size])
            yield struct.pack("<fb", scale, zero_point)
            own = (np.rint(own / (scale or 1)) + zero_point).astype(np.int8)
        yield own


def _weight_parts(snapshot: Snapshot, catalog: Catalog) -> Iterator[Buffer]:
    spec, values = catalog.spec, snapshot.rows()[WEIGHTS]
    yield np.array(catalog.class_keys, "<u4").tobytes()
    grids = {t: origin.grid for t, origin in zip(spec.trained, spec.origins, strict=True)}
    for tensor, record in zip(spec.stored, catalog.records, strict=True):
        keys = catalog.range_keys if record.type & OF_RANGES else catalog.class_keys
        yield from _record_parts(record, values[tensor.name], keys, grids.get(tensor))


def write_image(file: BinaryIO, snapshot: Snapshot, catalog: Catalog, fingerprint: bytes) -> None:
    spec, rows, size = catalog.spec, snapshot.rows(), slot_bytes(catalog)
    count = sum(tensor.size for tensor in spec.stored)
    if size >= 2**32:
        raise CheckpointError(f"a slot holds less than 4 GiB, not {size:,} B")
    step = min(snapshot.step, 2**32 - 1)
    header = HEADER.pack(MAGIC, VERSION, 1, step, fingerprint, count, len(spec.moments))
    header += MORE_HEADER.pack(
        WHOLE_HEAD * catalog.trains_whole_head,
        catalog.base,
        head_digest(catalog.class_digests),
        len(catalog.class_keys),
        len(catalog.records),
        record_bytes(catalog),
        size,
    )
    moments = [rows[kind][tensor.name] for kind in spec.moments for tensor in spec.stored]
    checksum = 0
    for parts in ([header], _weight_parts(snapshot, catalog), *([moments] if moments else [])):
        for part in parts:
            for block in byte_blocks(part):
                checksum = zlib.crc32(block, checksum)
                file.write(block)
        file.write(CRC.pack(checksum))
    file.write(ERASED * (size - file.tell()))


def _first_version(rest: memoryview, header: Header) -> Image | None:
    middle = HEADER.size + 4 * header.values
    end = middle + 4 * header.values * header.moments
    if rest[end : end + CRC.size] != CRC.pack(_checksum(0, rest[:end])):
        return None
    return Image(header, rest[HEADER.size : middle], rest[middle:end])


def _checked_header(rest: memoryview) -> Header | None:
    end = RECORDS_START - CRC.size
    if rest[end:RECORDS_START] != CRC.pack(zlib.crc32(rest[:end])):
        return None
    return Header(*HEADER.unpack_from(rest), *MORE_HEADER.unpack_from(rest, HEADER.size))


def _second_version(rest: memoryview) -> Image | None:
    header = _checked_header(rest)
    if not header:
        return None
    end = RECORDS_START - CRC.size
    checksum = zlib.crc32(rest[:end])
    parts: list[memoryview] = []
    for size in (header.record_bytes, 4 * header.values * header.moments):
        start, end = end + CRC.size, end + CRC.size + size
        if parts and size and len(rest) < end + CRC.size:
            return Image(header, parts[0], None)
        parts.append(rest[start:end])
        checksum = _checksum(checksum, parts[-1])
        if (size or len(parts) == 1) and rest[end : end + CRC.size] != CRC.pack(checksum):
            return None
    return Image(header, *parts)


def _image_at(content: Content, start: int) -> Image | None:
    rest = memoryview(content)[start:]
    if len(rest) < HEADER.size:
        return None
    header = Header(*HEADER.unpack_from(rest))
    image = None if header.version == 1 else _second_version(rest)
    return image or (None if header.version == VERSION else _first_version(rest, header))


def _starts(content: Content) -> Iterator[int]:
    """Of what begins as an image does."""
    offset = found = 0
    for block in byte_blocks(content):
        first = -offset % ALIGNMENT
        for place in np.flatnonzero(np.asarray(block)[first::ALIGNMENT] == MAGIC[0]):
            start = offset + first + int(place) * ALIGNMENT
            if content[start : start + len(MAGIC)] == MAGIC:
                found += 1
                if found > MOST_IMAGES:
                    raise DamagedCheckpointError(
                        f"over {MOST_IMAGES} device checkpoints begin in it; dump only the slots"
                    )
                yield start
        offset += len(block)


def holds_image(content: Content) -> bool:
    return next(_starts(content), None) is not None


def broken_images(content: Content) -> Iterator[memoryview]:
    """Each from its start to the content's end."""
    for start in _starts(content):
        image = _image_at(content, start)
        if image is None or image.moments is None:
            yield memoryview(content)[start:]


def header_if_finished(broken: memoryview) -> Header | None:
    """None if the header is damaged, or if a power cut left the image's last CRC erased."""
    header = _checked_header(broken)
    if not header:
        return None
    moments = 4 * header.values * header.moments
    last = RECORDS_START + header.record_bytes + (moments and CRC.size + moments)
    is_erased = broken[last : last + CRC.size] in (ERASED * CRC.size, bytes(CRC.size))
    return None if is_erased else header


def is_newer(one: Header, other: Header) -> bool:
    """Sequence numbers wrap around."""
    return 0 < (one.sequence - other.sequence) % 2**32 < 2**31


def whole_images(contents: Sequence[Content]) -> list[Image]:
    """Those in slots, or in dumps of the flash that holds both; the newest first."""
    found = [_image_at(content, start) for content in contents for start in _starts(content)]
    images = [image for image in reversed(found) if image and image.header.moments <= 2]
    # A file that ends within the moments is a torn save, or else is cut to a slot that has shrunk.
    images = [image for image in images if image.moments is not None] or images
    if not found:
        raise DamagedCheckpointError("it holds no whole device checkpoint: none begins in it")
    if not images:
        raise DamagedCheckpointError("it holds no whole device checkpoint: no checksum matches")
    if max(image.header.version for image in images) > VERSION:
        raise CheckpointError(f"its format version is newer than {VERSION}; upgrade Circlet")
    # Sequence numbers wrap around. Of two that are equal, a device takes slot 1.
    newest = images[0].header.sequence + 2**31
    return sorted(images, key=lambda image: (newest - image.header.sequence) % 2**32)


def _malformed() -> DamagedCheckpointError:
    return DamagedCheckpointError("its records do not fit its length")


def class_keys_in(image: Image) -> list[int]:
    if 4 * image.header.classes > len(image.weights):
        raise _malformed()
    return list(np.frombuffer(image.weights, "<u4", image.header.classes).tolist())


def _rows(record: Record, content: memoryview) -> Rows:
    """Floats stay where they are."""
    fields, stride = np.dtype(_row_fields(record)), _row_bytes(record)
    dtype = np.dtype(np.int8 if record.type & OF_CODES else "<f4")
    shape = (record.width // record.inner, record.rows, record.inner)
    strides = (dtype.itemsize * record.inner, stride, dtype.itemsize)
    values: Array = np.ndarray(shape, dtype, content, fields.itemsize, strides)
    starts: Array = np.ndarray((record.rows,), fields, content, 0, (stride,))
    if record.type & OF_CODES:
        with np.errstate(all="ignore"):
            steps = values.astype(FLOAT32) - starts["zero_point"][:, None]
            values = steps * starts["scale"][:, None]
    return Rows(record, starts["key"] if "key" in (fields.names or ()) else None, values)


def records_in(image: Image) -> Iterator[Rows]:
    rest = image.weights[4 * image.header.classes :]
    for _ in range(image.header.records):
        if len(rest) < RECORD.size:
            raise _malformed()
        record, rest = Record(*RECORD.unpack_from(rest)), rest[RECORD.size :]
        size = record.rows * _row_bytes(record)
        if 0 in (record.rows, record.width, record.inner) or record.width % record.inner:
            raise _malformed()
        if size > len(rest):
            raise _malformed()
        yield _rows(record, rest[:size])
        rest = rest[size:]
    if len(rest):
        raise _malformed()
