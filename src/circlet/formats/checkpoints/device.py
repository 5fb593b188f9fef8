"""The checkpoints that exported C keeps in two slots of flash, and which of them counts."""

import json
import logging
from collections.abc import Sequence
from typing import BinaryIO

from circlet.formats.checkpoints.device_carry import carried, keeps_moments, matched
from circlet.formats.checkpoints.device_catalog import Catalog
from circlet.formats.checkpoints.device_image import TRIAL, whole_images, write_image
from circlet.formats.checkpoints.snapshot import CheckpointSpec, Fingerprint, Snapshot
from circlet.ir.blocks import Content
from circlet.support.errors import CheckpointError, setting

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


def decode(contents: Sequence[Content], spec: CheckpointSpec, trial: bool = False) -> Snapshot:
    """What the device's `load` would give, or its `load_trial`."""
    catalog, ours = Catalog(spec), fingerprints(spec)
    images = whole_images(contents)
    matches = list(filter(None, (matched(image, catalog, ours) for image in images)))
    if not matches:
        raise CheckpointError(
            "it is another model's, or its export had other classes or another `trainable`"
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
    snapshot = carried(match, catalog)
    if has_trial and not trial:
        log.warning("Left out a newer state on trial, which was never confirmed; %s", how)
    if spec.moments and not keeps_moments(match, catalog):
        log.warning("The checkpoint has no moments that fit, so the optimizer starts afresh")
    return snapshot
