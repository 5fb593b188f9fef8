"""Sizes and numbers as text, and showing text that came from users' files."""

import math
import sys


def printable(text: str) -> str:
    """Control characters escaped, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_bytes(count: int, up: bool = False) -> str:
    """With `up` it never understates, so that the text can serve as a budget."""
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{math.ceil(10 * count / size) / 10 if up else count / size:.1f} {unit}"
    return f"{count} B"


def parse_numbers(text: str) -> list[float]:
    try:
        parts = [part.partition("/") for part in text.split(",")]
        return [float(above) / float(below or 1) for above, _, below in parts]
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text!r} is not numbers with commas, such as 0.5,1/255") from None


def show(line: str = "") -> None:
    """Print a result."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def note(line: str) -> None:
    """Print anything else, on standard error."""
    print(printable(line), file=sys.stderr, flush=True)
