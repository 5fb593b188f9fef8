"""Turn the kernel headers into a cffi module at build time, so that start-up parses no C.

Usage: generate_bindings.py OUTPUT.py HEADER...
"""

import re
import sys
from pathlib import Path

import cffi

INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
# cffi understands `#define NAME 123`, but no other preprocessor line.
OTHER_DIRECTIVES = re.compile(r"^#(?!define \w+ \d+$).*$", re.MULTILINE)


def declarations(header: Path, seen: set[Path]) -> str:
    """With those of the headers that it includes, each only once."""
    if header in seen:
        return ""
    seen.add(header)
    text = INCLUDE.sub(
        lambda line: declarations((header.parent / line[1]).resolve(), seen),
        header.read_text(encoding="utf-8"),
    )
    return OTHER_DIRECTIVES.sub("", text)


def main(output: str, *headers: str) -> None:
    ffi, seen = cffi.FFI(), set[Path]()
    for header in headers:
        ffi.cdef(declarations(Path(header).resolve(), seen))
    ffi.set_source("circlet.kernels._bindings", None)
    ffi.emit_python_code(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
