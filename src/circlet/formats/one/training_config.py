"""onert-micro's training-config file: which operators train, and how much of each."""

import struct
from pathlib import Path

from circlet.support.errors import SettingsError
from circlet.support.files import PathLike

HEADER = struct.Struct("<HBxI")
MAGIC, VERSION = 29, 1
RANKS = ("all", "bias", "0-0.5", "0.5-1")
"""Its four ranks, as `trainable` spells them."""


def read_training_config(path: PathLike) -> tuple[str, ...]:
    """The file as terms of `trainable`."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(HEADER.size + 3 * 2**16 + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the training config {path}: {error.strerror}") from error
    magic, version, count = HEADER.unpack_from(content.ljust(HEADER.size, b"\0"))
    if (magic, version) != (MAGIC, VERSION):
        raise SettingsError(f"{path} is not a training config of onert-micro, version {VERSION}")
    if not count or len(content) != HEADER.size + 3 * count:
        raise SettingsError(f"{path} is damaged: its size does not fit its {count} operators")
    operators = struct.unpack_from(f"<{count}H", content, HEADER.size)
    ranks = content[-count:]
    if max(ranks) >= len(RANKS):
        raise SettingsError(f"{path} is damaged: {max(ranks)} is not one of the four ranks")
    if len(set(operators)) < count:
        raise SettingsError(f"{path} is damaged: it lists an operator twice")
    return tuple(f"op:{index}@{RANKS[rank]}" for index, rank in zip(operators, ranks, strict=True))
