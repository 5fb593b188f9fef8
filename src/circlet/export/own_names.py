"""The names in capitals that an export's C defines, so that it can free them first."""

import re
from collections.abc import Iterable

COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
MACRO = re.compile(r"^ *# *define +([A-Z]\w*)", re.MULTILINE)
TESTED = re.compile(r"(?:\bifn?def +|\bdefined\()([A-Z]\w*)")
ENUM = re.compile(r"\benum\b[\w\s]*\{([^}]*)\}")
ENUMERATOR = re.compile(r"(?:^|,)\s*([A-Z]\w*)")


def undefining_lines(sources: Iterable[str]) -> str:
    """Also those that it only asks about, which another instruction set's header defines.

    Names that start with CIRCLET_ are nobody else's, and those with FP_ are <math.h>'s.
    """
    text = COMMENT.sub("", "\n".join(sources))
    names = {*MACRO.findall(text), *TESTED.findall(text)}
    for body in ENUM.findall(text):
        names.update(ENUMERATOR.findall(body))
    shared = [name for name in names if not name.startswith(("CIRCLET_", "FP_"))]
    return "\n".join(f"#undef {name}" for name in sorted(shared))
