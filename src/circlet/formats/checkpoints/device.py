"""The checkpoints that exported C keeps in two slots of flash, and which of them counts."""

import json
import logging
from collections.abc import Sequence
from typing import BinaryIO

from circlet.formats.checkpoints.device_carry import Match, carried, keeps_moments, matched
from circlet.formats.checkpoints.device_catalog import UNNAMED, Catalog
from circlet.formats.checkpoints.device_image import (
    TRIAL,
    Header,
    broken_images,
    class_keys_in,
    header_if_finished,
    is_newer,
    whole_images,
    write_image,
)
from circlet.formats.checkpoints.snapshot import CheckpointSpec, Fingerprint, Snapshot
from circlet.ir.blocks import Content
from circlet.support.errors import CheckpointError, DamagedCheckpointError, setting

log = logging.getLogger("circlet")


def _digest(spec: CheckpointSpec, model: Fingerprint) -> bytes:
    import hashlib

    trained = [tensor.shape for tensor in spec.stored]
    shares = [f"{channels.start}:{channels.stop}]" for channels in spec.channels]
    text = json.dumps([*model, trained, shares], separators=(",", ":"))
    return hashlib.sha256(text.encode()).digest()[:8]


def fingerprints(spec: CheckpointSpec) -> list[bytes]:
    """An image is written with the first, and read with any."""
    return [_digest(spec, each) for each in spec.all_fingerprints]


def write(file: BinaryIO, snapshot: Snapshot, spec: CheckpointSpec) -> None:
    write_image(file, snapshot, Catalog(spec), _digest(spec, spec.fingerprints[0]))


def _warn_of_unknown_order(match: Match, catalog: Catalog) -> None:
    if match.image.header.version == 1:
        return
    had_names, has_names = (
        any(key != UNNAMED for key in keys)
        for keys in (class_keys_in(match.image), catalog.class_keys)
    )
    if had_names and not has_names:
        log.warning(
            "The export's classes had names; give them with %s", setting("class_names", ...)
        )
    if has_names and not had_names:
        log.warning(
            "The export's classes had no names, so check that these follow its labels' order: %s",
            ", ".join(map(repr, catalog.spec.model.class_names or ())),
        )


def _check_is_newest(taken: Header, broken: Sequence[memoryview], trial: bool) -> None:
    """A save that a power cut ended never counted. One that finished must not be passed over."""
    for header in filter(None, map(header_if_finished, broken)):
        counts = header.base == taken.base and (trial or not header.flags & TRIAL)
        if counts and is_newer(header, taken):
            raise DamagedCheckpointError(
                f"its newest checkpoint, of step {header.step}, is damaged or cut short. Read the "
                f"slots again, whole. To go back to step {taken.step}, give only the other slot"
            )


def decode(contents: Sequence[Content], spec: CheckpointSpec, trial: bool = False) -> Snapshot:
    """What the device's `load` would give, or its `load_trial`."""
    catalog, ours = Catalog(spec), fingerprints(spec)
    images = whole_images(contents)
    matches = list(filter(None, (matched(image, catalog, ours) for image in images)))
    if not matches:
        raise CheckpointError(
            "it is another model's, or its export had other classes or another `trainable`; "
            "give the model the same head as the export had"
        )
    newest = matches[0].image.header.sequence
    confirmed = [match for match in matches if not match.image.header.flags & TRIAL]
    has_trial = not confirmed or confirmed[0].image.header.sequence != newest
    how = f"`circlet restore` takes that with {setting('trial', True)}"
    if trial and not has_trial:
        raise CheckpointError("it holds no state on trial")
    if not (trial or confirmed):
        raise CheckpointError(f"it holds only a state on trial, which was never confirmed; {how}")
    match = matches[0] if trial else confirmed[0]
    broken = [image for content in contents for image in broken_images(content)]
    _check_is_newest(match.image.header, broken, trial)
    snapshot = carried(match, catalog)
    if len(matches) < len(images) or broken:
        log.warning(
            "Took the checkpoint of step %d, and left out one that is damaged, cut short or "
            "another model's. Unless a power cut or an update caused that, read the slots again",
            snapshot.step,
        )
    _warn_of_unknown_order(match, catalog)
    if has_trial and not trial:
        log.warning("Left out a newer state on trial, which was never confirmed; %s", how)
    if spec.moments and not keeps_moments(match, catalog):
        log.warning("The checkpoint has no moments that fit, so the optimizer starts afresh")
    return snapshot
