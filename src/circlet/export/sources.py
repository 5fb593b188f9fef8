"""Which of the kernels' C files an export takes."""

import posixpath
import re
from collections.abc import Collection, Iterable

from circlet.kernels import InstructionSet
from circlet.kernels.library import C_SOURCES

DEFINITION = re.compile(r"^CIRCLET_KERNEL\((\w+)\)", re.MULTILINE)
INCLUDE = re.compile(r'(?<=^#include ")[\w./]+(?=")', re.MULTILINE)
BOARD_FILES = ("board/tables.h", "board/model.c", "board/checkpoint.c")


def kernel_files(kernels: Collection[str]) -> list[str]:
    """Those that define these kernels."""
    defined = {f.name: DEFINITION.findall(f.read_text("utf-8")) for f in C_SOURCES.glob("*.c")}
    return sorted(name for name, own in defined.items() if any(each in kernels for each in own))


def c_sources(files: Iterable[str], isa: InstructionSet) -> dict[str, str]:
    """By path, the text of these files, of the board's, and of the headers that they reach."""
    unused = ["_vectors.h", "vector_math.h"] if isa.lanes == 1 else ["_one_lane.h"]
    unused += [] if isa.is_helium else ["_helium.h"]
    if isa.is_application_core:
        unused += ["product_blocks.h"]
    else:
        unused += ["product_passes.h", "lookahead.h", "_quads.h"]
    pending, needed = [*files, *BOARD_FILES, f"isa/{isa.name}.h"], {}
    while pending:
        name = pending.pop()
        if name not in needed and not name.endswith(tuple(unused)):
            needed[name] = (C_SOURCES / name).read_text("utf-8")
            for included in INCLUDE.findall(needed[name]):
                pending.append(posixpath.normpath(f"{name}/../{included}"))
    return dict(sorted(needed.items()))
