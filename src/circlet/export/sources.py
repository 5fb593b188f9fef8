"""The kernel sources that an export needs: the host's own files."""

import re
from collections.abc import Iterable
from pathlib import Path

from circlet import kernels as package

DEFINITION = re.compile(r"^CIRCLET_KERNEL\((\w+)\)", re.MULTILINE)
INCLUDE = re.compile(r'^#include "(\w+\.h)"', re.MULTILINE)
VECTOR_ONLY = ("_vectors.h", "simd_vector.h", "simd_math.h")
ONE_LANE_ONLY = ("_one_lane.h",)
HEADER_FOR = {"generic": "simd_scalar.h", "neon": "simd_neon.h"}
X86_HEADER = "simd_x86.h"


def kernel_sources(kernels: Iterable[str], isa: str) -> dict[str, str]:
    """By file name, the .c files that define these kernels and the headers that those reach."""
    folder = Path(package.__file__).with_name("c")
    texts = {file.name: file.read_text("utf-8") for file in folder.iterdir() if file.is_file()}
    unused = {X86_HEADER, *HEADER_FOR.values()} - {HEADER_FOR.get(isa, X86_HEADER)}
    others = VECTOR_ONLY if isa == "generic" else ONE_LANE_ONLY
    unused |= {name for name in texts if name.endswith(others)}
    wanted = set(kernels)
    pending = [
        name for name, text in texts.items() if wanted.intersection(DEFINITION.findall(text))
    ]
    pending += ["rounding.h", "params.h", "simd.h"]
    needed = {}
    while pending:
        name = pending.pop()
        if name not in needed and name not in unused:
            needed[name] = texts[name]
            pending += INCLUDE.findall(texts[name])
    return dict(sorted(needed.items()))
