"""The compiled library. Its declarations come from the HEADERS of CMakeLists.txt."""

import itertools
from pathlib import Path
from typing import Any

from circlet.kernels import _bindings  # type: ignore[attr-defined]

C_SOURCES: Path = Path(__file__).with_name("c")

ffi: Any = _bindings.ffi
lib: Any = ffi.dlopen(str(Path(_bindings.__file__).with_name("libcirclet.so")))


def usable_instruction_sets() -> list[str]:
    """Those that this build has and this CPU runs, best first."""
    names = map(lib.circlet_instruction_set, itertools.count())
    return [ffi.string(name).decode() for name in itertools.takewhile(bool, names)]
