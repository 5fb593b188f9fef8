"""Checkpoint files: Circlet's own, that of its exported C, onert's and onert-micro's.

The codecs are imported on first use, which spares other programs the memory that OpenSSL takes.
"""

from circlet.formats.checkpoints.snapshot import Best, CheckpointSpec, Origin, Run, Setup, Snapshot
from circlet.formats.weights.safetensors_file import is_safetensors
from circlet.ir.blocks import read_or_map
from circlet.support.errors import CheckpointError, SettingsError
from circlet.support.files import PathLike, atomic_write

__all__ = [
    "Best",
    "CheckpointSpec",
    "Origin",
    "Run",
    "Setup",
    "Snapshot",
    "read_checkpoint",
    "write_checkpoint",
]


def write_checkpoint(
    path: PathLike, snapshot: Snapshot, spec: CheckpointSpec, format_name: str
) -> None:
    from circlet.formats.checkpoints import device, native
    from circlet.formats.one import checkpoints as one

    writers = {
        "circlet": native.write,
        "onert": one.write_onert,
        "onert-micro": one.write_onert_micro,
        "device": device.write,
    }
    if format_name not in writers:
        raise SettingsError(f"unknown format {format_name!r}; choose from {', '.join(writers)}")
    try:
        with atomic_write(path) as file:
            writers[format_name](file, snapshot, spec)
    except CheckpointError as error:
        raise CheckpointError(f"cannot write {path} in {format_name}'s format: {error}") from None


def read_checkpoint(path: PathLike, spec: CheckpointSpec) -> Snapshot:
    """A snapshot with exactly the spec's weights and moments. The content decides the format."""
    from circlet.formats.checkpoints import device, device_image, native
    from circlet.formats.one import checkpoints as one

    try:
        content = read_or_map(path)
    except OSError as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error.strerror}") from error
    try:
        is_native = is_safetensors(content)
        is_ones = one.is_checkpoint(content)
        if not (is_native or is_ones) and device_image.holds_image(content):
            snapshot = device.decode([content], spec)
        elif is_native or not is_ones:
            snapshot = native.decode(content, spec)
        else:
            snapshot = one.decode(content, spec)
        snapshot.check_values()
    except CheckpointError as error:
        raise type(error)(f"cannot load the checkpoint {path}: {error}") from None
    return snapshot
