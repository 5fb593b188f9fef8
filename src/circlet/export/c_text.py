"""Values and users' names as C text. No name can leave its identifier, string or comment."""

import math
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from circlet.kernels.library import ffi
from circlet.support.errors import SettingsError

LINE_WIDTH = 100
LONGEST_NAME = 40
LONGEST_COMMENT = 72
LONGEST_STRING = 1000
"""In bytes, well below what C99 promises to compile."""
TAKEN = {
    *("main", "board", "example", "kernel", "kernels", "circlet", "v", "i", "weights", "run"),
    *("assert", "ctype", "errno", "features", "float", "limits", "math", "memory", "stdarg"),
    *("stdbool", "stddef", "stdint", "stdio", "stdlib", "string", "strings", "time", "alloca"),
    *("endian", "newlib", "immintrin", "arm_neon", "sample", "file", "slot", "print"),
    *("m", "all", "clean", "install", "help", "test", "package", "depend", "preinstall"),
    *("edit_cache", "rebuild_cache", "package_source"),
}
"""They would clash with the project's files, functions or CMake targets, or a system header."""
TAKEN_BY_FRAMEWORKS = re.compile(
    r"arduino.*|zephyr|esp|config|sdkconfig|autoconf|app|sys|k|z|device|init|version|toolchain"
    r"|wire|spi|stream|server|client|serial|variant|binary|freertos|log|heap|hal|soc|driver"
)
"""A library's header, macros or functions would clash with those of a framework."""


def _is_taken(name: str, library: bool) -> bool:
    return name in TAKEN or (library and TAKEN_BY_FRAMEWORKS.fullmatch(name) is not None)


def checked_name(name: Any, library: bool) -> str:
    is_valid = isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name)
    if not is_valid or len(name) > LONGEST_NAME or _is_taken(name, library):
        raise SettingsError(
            f"the name must be a lower-case C identifier of up to {LONGEST_NAME} characters that "
            f"nothing else in the project uses, such as 'keywords'; not {name!r}"
        )
    return str(name)


def name_from(text: str, library: bool) -> str:
    words = re.findall(r"[a-z0-9]+", text.lower())
    if not words or words[0][0].isdigit() or _is_taken("_".join(words), library):
        words.insert(0, "model")
    return "_".join(words)[:LONGEST_NAME].rstrip("_")


def plain(text: str) -> str:
    """Fit for a C comment or a Markdown table: no asterisk, backslash, trigraph or markup."""
    kept = re.sub(r"[^A-Za-z0-9 _.,:;/()=+\[\]-]", "_", text)
    return kept if len(kept) <= LONGEST_COMMENT else kept[: LONGEST_COMMENT - 3] + "..."


def wrapped(text: str, indent: str = "") -> str:
    lines = textwrap.wrap(text.replace(" = ", "\0=\0"), LINE_WIDTH, subsequent_indent="    ")
    return "\n".join(indent + line.replace("\0", " ") for line in lines)


def string_literal(text: str) -> str:
    content = text.encode(errors="backslashreplace")[:LONGEST_STRING]
    is_safe = re.compile(rb"[A-Za-z0-9 _.,:;/()=+\[\]#-]").fullmatch
    return '"' + "".join(chr(b) if is_safe(bytes([b])) else f"\\{b:03o}" for b in content) + '"'


def float_literal(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    if math.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"


def _integer_literal(value: int) -> str:
    if value == -(2**31):
        return "INT32_MIN"
    return f"{value}u" if value >= 2**31 else str(value)


def _initializer(value: Any) -> str | None:
    """None for what is zero throughout, which C fills in by itself."""
    if isinstance(value, float):
        return float_literal(value) if value else None
    if isinstance(value, int):
        return _integer_literal(value) if value else None
    kind = ffi.typeof(value)
    if kind.kind == "array":
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        parts = [(f".{name}", getattr(value, name)) for name, _ in kind.fields]
    listed = [f"{place} = {text}" for place, item in parts if (text := _initializer(item))]
    return "{" + ", ".join(listed) + "}" if listed else None


def struct_initializer(struct: str, params: Mapping[str, Any]) -> str:
    """The values pass through the very struct that the host's kernels get."""
    owner = ffi.new(f"{struct} *", dict(params))
    return _initializer(owner[0]) or "{0}"
