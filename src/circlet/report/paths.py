"""Taking the path of a file that is written later."""

import os
from pathlib import Path

from circlet.errors import OutputError
from circlet.files import PathLike, check_writable


def writable_path(path: PathLike) -> Path:
    """Absolute, since the working folder may change during a run."""
    if not isinstance(path, str | os.PathLike):
        raise OutputError(f"expected the path of a file to write, not a {type(path).__name__}")
    check_writable(path)
    return Path(path).absolute()
