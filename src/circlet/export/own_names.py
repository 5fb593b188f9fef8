"""The names in capitals that an export's C defines, so that it can free them first."""

import re
from collections.abc import Iterable

COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
MACRO = re.compile(r"^ *# *define +([A-Z]\w*)", re.MULTILINE)
ENUM = re.compile(r"\benum\b[\w\s]*\{([^}]*)\}")
ENUMERATOR = re.compile(r"(?:^|,)\s*([A-Z]\w*)")


def undefining_lines(sources: Iterable[str]) -> str:
    """Names that start with CIRCLET are nobody else's."""
    text = COMMENT.sub("", "\n".join(sources))
    names = set(MACRO.findall(text))
    for body in ENUM.findall(text):
        names.update(ENUMERATOR.findall(body))
    shared = [name for name in names if not name.startswith("CIRCLET_")]
    return "\n".join(f"#undef {name}" for name in sorted(shared))
