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
    from circlet.formats.one import onert_checkpoint, onert_micro_checkpoint

    writers = {
        "circlet": native.write,
        "onert": onert_checkpoint.write,
        "onert-micro": onert_micro_checkpoint.write,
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
    from circlet.formats.one import checkpoint_frame, onert_checkpoint, onert_micro_checkpoint

    try:
        content = read_or_map(path)
    except OSError as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error.strerror}") from error
    try:
        is_native = is_safetensors(content)
        is_ones = content[: len(checkpoint_frame.MAGIC)] == checkpoint_frame.MAGIC
        if not (is_native or is_ones) and device.holds_image(content):
            snapshot = device.decode(content, subject)
        elif is_native or not is_ones:
            snapshot = native.decode(content, subject)
        else:
            file = checkpoint_frame.parse(content)
            # onert stores every tensor that it counts, while onert-micro counts all there are.
            decode = (
                onert_micro_checkpoint.decode
                if 0 in file.sections[0].offsets
                else onert_checkpoint.decode
            )
            snapshot = decode(file, subject)
        snapshot.check_values()
    except CheckpointError as error:
        raise type(error)(f"cannot load the checkpoint {path}: {error}") from None
    return snapshot
