"""The frame that onert's and onert-micro's checkpoints share.

A header, a section of weights, for Adam one each of m and v, and a footer. A section is a table of
offsets from the start of the file, then raw tensors. No names, shapes or checksum are stored.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from circlet.formats.checkpoints.snapshot import Subject
from circlet.formats.circle import numbered_tensors
from circlet.ir import FLOAT32, Array, Tensor
from circlet.ir.blocks import Buffer, Content, byte_blocks
from circlet.ir.storage import same_bytes, stored_values
from circlet.support.errors import CheckpointError, DamagedCheckpointError

MAGIC = struct.pack("<H", 429)
SCHEMA = 1
HEADER = struct.Struct("<2sBx4I")
FOOTER = struct.Struct("<2I")
ADAM_MOMENTS = ("m", "v")


class Section(NamedTuple):
    offsets: Sequence[int]
    start: int
    """Of the tensors' bytes."""
    end: int


class File(NamedTuple):
    content: Content
    sections: list[Section]
    step: int
    epoch: int

    def entries(self, section: Section, order: Sequence[int]) -> dict[int, memoryview]:
        """Each slot's bytes, given the order in which the slots' tensors lie."""
        bounds = [*(section.offsets[slot] for slot in order), section.end]
        if bounds[0] != section.start or bounds != sorted(bounds):
            raise DamagedCheckpointError("its table of offsets is damaged")
        content = memoryview(self.content)
        return {slot: content[bounds[i] : bounds[i + 1]] for i, slot in enumerate(order)}


def parse(content: Content) -> File:
    if len(content) < HEADER.size + FOOTER.size:
        raise DamagedCheckpointError("it is truncated")
    _, schema, first, second, footer, count = HEADER.unpack_from(content)
    if schema != SCHEMA:
        raise CheckpointError(f"it has ONE's schema {schema}, newer than the {SCHEMA} known here")
    if footer != len(content) - FOOTER.size:
        raise DamagedCheckpointError(
            f"it is truncated or damaged: it has {len(content):,} bytes, but its header says "
            f"{footer + FOOTER.size:,}"
        )
    if not second and first not in (0, footer):
        raise DamagedCheckpointError("its header is damaged")
    starts = [HEADER.size, first, second] if second else [HEADER.size]
    sections = []
    for start, end in zip(starts, [*starts[1:], footer], strict=True):
        if not HEADER.size <= start <= start + 4 * count <= end <= footer:
            raise DamagedCheckpointError("its header is damaged")
        offsets = struct.unpack_from(f"<{count}I", content, start)
        sections.append(Section(offsets, start + 4 * count, end))
    return File(content, sections, *FOOTER.unpack_from(content, footer))


def write(
    file: BinaryIO,
    sections: Sequence[Mapping[int, Array]],
    slots: int,
    counters: tuple[int, int],
    points_past: bool,
) -> None:
    """`sections` give slots' values in file order; the other slots get the offset 0.

    `counters` are the step and the epoch. With `points_past`, a file without moments names the
    footer as the start of m, as onert's does.
    """
    body: list[Buffer] = []
    starts, end = [], HEADER.size
    try:
        for entries in sections:
            starts.append(end)
            offsets, end = [0] * slots, end + 4 * slots
            for slot, values in entries.items():
                offsets[slot] = end
                end += values.nbytes
            body += [struct.pack(f"<{slots}I", *offsets), *entries.values()]
        moments = starts[1:] or [end if points_past else 0, 0]
        header, footer = HEADER.pack(MAGIC, SCHEMA, *moments, end, slots), FOOTER.pack(*counters)
    except struct.error:
        raise CheckpointError("the format is limited to 4 GiB and 2^32 steps") from None
    file.writelines(byte_blocks(header, *body, footer))


def tensor_numbers(subject: Subject) -> tuple[dict[Tensor, int], int]:
    """Each tensor's index in the model's Circle file, and how many that has."""
    if parts := [tensor for tensor in subject.trained if not tensor.is_constant]:
        raise CheckpointError(f"ONE's checkpoints hold whole weights, and {parts[0].name!r} is not")
    if narrow := [tensor for tensor in subject.trained if tensor.dtype != FLOAT32]:
        raise CheckpointError(
            f"ONE trains float32 weights, but {narrow[0].name!r} is {narrow[0].dtype}"
        )
    if set(subject.moments) not in (set(), set(ADAM_MOMENTS)):
        raise CheckpointError("ONE's checkpoints have no place for SGD's momentum")
    numbers = numbered_tensors(subject.model)
    return numbers, len(numbers)


def check_size(tensor: Tensor, data: memoryview) -> None:
    if len(data) != tensor.nbytes:
        raise CheckpointError(
            f"it is another model's: it has {len(data):,} bytes where {tensor.name!r} needs "
            f"{tensor.nbytes:,}"
        )


def as_array(tensor: Tensor, data: memoryview) -> Array:
    check_size(tensor, data)
    return np.frombuffer(data, FLOAT32).reshape(tensor.shape)


def check_frozen(tensor: Tensor, data: memoryview) -> None:
    check_size(tensor, data)
    if not same_bytes(np.frombuffer(data, np.uint8), stored_values(tensor)):
        raise CheckpointError(
            f"its {tensor.name!r} differs from the model's, which this trainer does not train; it "
            "is another model's, or was made with another `trainable`"
        )
