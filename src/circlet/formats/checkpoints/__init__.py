"""Checkpoint files: Circlet's own, that of its exported C, onert's and onert-micro's.

The codecs are imported on first use, which spares other programs the memory that OpenSSL takes.
"""

from circlet.formats.checkpoints.snapshot import Best, Run, Setup, Snapshot, Subject
from circlet.formats.weights.safetensors_file import is_safetensors
from circlet.ir.blocks import read_or_map
from circlet.support.errors import CheckpointError, SettingsError
from circlet.support.files import PathLike, atomic_write

__all__ = ["Best", "Run", "Setup", "Snapshot", "Subject", "read_checkpoint", "write_checkpoint"]


def write_checkpoint(
    path: PathLike, snapshot: Snapshot, subject: Subject, format_name: str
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
            writers[format_name](file, snapshot, subject)
    except CheckpointError as error:
        raise CheckpointError(f"cannot write {path} in {format_name}'s format: {error}") from None


def read_checkpoint(path: PathLike, subject: Subject) -> Snapshot:
    """A snapshot with exactly the subject's weights and moments. The content decides the format."""
    from circlet.formats.checkpoints import device, native
    from circlet.formats.one import checkpoints as one

    try:
        content = read_or_map(path)
    except OSError as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error.strerror}") from error
    try:
        is_native = is_safetensors(content)
        is_ones = one.is_checkpoint(content)
        if not (is_native or is_ones) and device.holds_image(content):
            snapshot = device.decode(content, subject)
        elif is_native or not is_ones:
            snapshot = native.decode(content, subject)
        else:
            snapshot = one.decode(content, subject)
        snapshot.check_values()
    except CheckpointError as error:
        raise type(error)(f"cannot load the checkpoint {path}: {error}") from None
    return snapshot
