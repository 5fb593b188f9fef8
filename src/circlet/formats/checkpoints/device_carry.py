"""From an image to a trainer's state, also if another firmware for the same model wrote it.

kernels/c/board/slot_read.h follows the same rules on the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circlet.formats.checkpoints import device_image
from circlet.formats.checkpoints.device_catalog import (
    OF_CLASSES,
    OF_RANGES,
    UNNAMED,
    Catalog,
    head_digest,
)
from circlet.formats.checkpoints.device_image import WHOLE_HEAD, Image, Rows
from circlet.formats.checkpoints.snapshot import WEIGHTS, Snapshot
from circlet.ir import FLOAT32, Array, Tensor
from circlet.support.errors import CheckpointError, DamagedCheckpointError

NOT_FOUND = -1


class Match(NamedTuple):
    """How an image of the same model relates to a catalog."""

    image: Image
    is_exact: bool
    """Whether the same tensors train, in the same order."""
    has_moved: bool = False
    """Whether a class has another index now."""
    obstacle: str | None = None


def _indices(keys: Sequence[int]) -> dict[int, int]:
    return {key >> 1: index for index, key in enumerate(keys) if key != UNNAMED}


def _match_classes(image: Image, is_exact: bool, catalog: Catalog) -> Match | None:
    """A class goes by its name. Without one on both sides, it keeps its index, if no class has
    moved. With a name on one side only, there must be as many classes as before, too."""
    theirs, ours = device_image.class_keys_in(image), catalog.class_keys
    is_resized, by_name = len(theirs) != len(ours), _indices(ours)
    if is_exact and is_resized:  # only one side knows where the head is
        return Match(image, is_exact)
    places = [by_name.get(key >> 1, index) for index, key in enumerate(theirs)]
    by_index = [index for index, key in enumerate(theirs) if key >> 1 not in by_name]
    has_moved = places != list(range(len(theirs)))
    for index in by_index:
        own, key = ours[index] if index < len(ours) else None, theirs[index]
        if own is None or has_moved or (key != own and (is_resized or UNNAMED not in (key, own))):
            obstacle = (
                f"the class with the index {index} of its {len(theirs)} cannot be told among the "
                f"model's {len(ours)}; give the classes and their names as its export had them"
            )
            return Match(image, is_exact, has_moved, obstacle)
    # First values matter where they are still in use, or are all that tells a class.
    needs_first = not image.header.flags & WHOLE_HEAD or (by_index and is_resized)
    if needs_first and (has_moved or not is_exact):
        digests = (catalog.class_digests[place] for place in places)
        if head_digest(digests) != image.header.head:
            return None
    return Match(image, is_exact, has_moved)


def matched(image: Image, catalog: Catalog, fingerprints: Sequence[bytes]) -> Match | None:
    """None for another model's."""
    header, count = image.header, sum(tensor.size for tensor in catalog.spec.stored)
    is_exact = header.values == count and header.fingerprint in fingerprints
    if header.version == 1:
        return Match(image, True) if is_exact else None
    if is_exact or header.base == catalog.base:
        return _match_classes(image, is_exact, catalog)
    return None


def _dropped() -> CheckpointError:
    return CheckpointError(
        "it has learned weights that do not train here, and they would be lost; "
        "give the `trainable` that its export had"
    )


def _places(rows: Rows, match: Match, catalog: Catalog) -> Array:
    """Which of the model's channels or ranges the record's rows are."""
    record, keys = rows.record, None
    if record.type & OF_RANGES and not match.is_exact:
        keys = catalog.range_keys
    elif record.type & OF_CLASSES and match.has_moved:
        keys = catalog.class_keys
    if keys is None or rows.keys is None:
        return record.first + np.arange(record.rows)
    indices = _indices(keys)
    return np.array([indices.get(key >> 1, NOT_FOUND) for key in rows.keys.tolist()])


def _weights(match: Match, catalog: Catalog) -> dict[str, Array]:
    spec, by_key = catalog.spec, _indices([record.key for record in catalog.records])
    weights: dict[str, Array] = {}
    partial: dict[str, tuple[Array, Array]] = {}
    for position, rows in enumerate(device_image.records_in(match.image)):
        index = position if match.is_exact else by_key.get(rows.record.key >> 1, NOT_FOUND)
        if not 0 <= index < len(spec.stored):
            raise _dropped()
        tensor, places = spec.stored[index], _places(rows, match, catalog)
        count, left_over = divmod(tensor.size, rows.record.width)
        places = places - catalog.records[index].first
        if left_over or places.min() < 0 or places.max() >= count:
            raise _dropped()
        if np.array_equal(places, np.arange(count)):
            weights[tensor.name] = rows.values.reshape(tensor.shape)
        else:
            partial[tensor.name] = places, rows.values
    if len(weights) == len(spec.stored):
        return weights
    for name, first in spec.first_values():
        if name in partial:
            (places, values), own = partial[name], np.array(first, FLOAT32, order="C")
            own.reshape(len(values), -1, values.shape[-1])[:, places] = values
            weights[name] = own
        weights.setdefault(name, np.asarray(first, FLOAT32))
    return weights


def _split(content: memoryview, tensors: Sequence[Tensor]) -> list[dict[str, Array]]:
    """Floats that hold each of the tensors in turn, any number of times."""
    ends = np.cumsum([tensor.size for tensor in tensors])
    return [
        {
            tensor.name: part.reshape(tensor.shape)
            for tensor, part in zip(tensors, np.split(row, ends[:-1]), strict=True)
        }
        for row in np.frombuffer(content, "<f4").reshape(-1, ends[-1])
    ]


def keeps_moments(match: Match, catalog: Catalog) -> bool:
    is_same = match.image.header.moments == len(catalog.spec.moments)
    return is_same and match.is_exact and not match.has_moved


def carried(match: Match, catalog: Catalog) -> Snapshot:
    """What the image lacks has its first values, and its moments are zero."""
    spec, image, step = catalog.spec, match.image, match.image.header.step
    if match.obstacle:
        raise CheckpointError(match.obstacle)
    is_first_version = image.header.version == 1
    weights = (
        _split(image.weights, spec.stored)[0] if is_first_version else _weights(match, catalog)
    )
    if keeps_moments(match, catalog):
        if image.moments is None:
            raise DamagedCheckpointError("it ends before its optimizer's moments do")
        moments = _split(image.moments, spec.stored)
    else:
        zeros = {t.name: np.broadcast_to(np.float32(0), t.shape) for t in spec.stored}
        moments = [zeros] * len(spec.moments)
        step = 0 if "v" in spec.moments else step  # Adam counts from when its moments were zero
    rows = dict(zip((WEIGHTS, *spec.moments), (weights, *moments), strict=True))
    return spec.snapshot_of(rows, step=step)
