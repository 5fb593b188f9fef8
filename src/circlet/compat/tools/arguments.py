"""What the tools' command lines have in common."""

import argparse
import json
import math
import os
from collections.abc import Callable
from typing import Any, NoReturn

from circlet import __version__
from circlet.compat.tools import UsageError
from circlet.ir import Shape
from circlet.support.text import show

ONERT_VERSION = "1.30.0"
"""The release whose behaviour the tools follow."""
INT32_MAX = 2**31 - 1


class _Lacking(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        raise UsageError(f"{flag} is not supported: {self.const}")


class ToolParser(argparse.ArgumentParser):
    """Raises UsageError where argparse would exit with 2."""

    def __init__(self, tool: str, description: str) -> None:
        super().__init__(
            prog=f"circlet compat {tool}",
            usage="%(prog)s [flags] PATH",
            description=description,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        version = f"{tool} (nnfw runtime: v{ONERT_VERSION})\nprovided by circlet {__version__}"
        self.add_argument("--version", action="version", version=version)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")

    def add_model(self) -> None:
        given = self.add_mutually_exclusive_group(required=True)
        given.add_argument("path", nargs="?", metavar="PATH", help="a model file or an nnpackage")
        given.add_argument(
            "--modelfile", "--nnpackage", metavar="PATH", help="older ways to give the path"
        )

    def add_lacking(self, *flags: str, reason: str) -> None:
        """A flag of ONE's that Circlet has nothing behind. Using it fails, with the reason."""
        self.add_argument(*flags, action=_Lacking, nargs="?", const=reason, help=argparse.SUPPRESS)


def announce_model(options: argparse.Namespace) -> str:
    """Print the line with which both tools begin, and return the model's path."""
    path: str = options.modelfile if options.path is None else options.path
    # Unlike Path's methods, these never raise, and do not take "" for the current folder.
    if not os.path.exists(path):  # noqa: PTH110
        raise UsageError(f"there is no model file or nnpackage at {path!r}")
    kind = "Package" if os.path.isdir(path) else "Model"  # noqa: PTH112
    show(f"{kind} Filename {path}")
    return path


def whole_number(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if lowest <= int(text) <= INT32_MAX:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"expected a whole number from {lowest} to {INT32_MAX}, not {text!r}"
        )

    return parse


def _real_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan  # fails every range check


def positive_number(text: str) -> float:
    if not 0 < _real_number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


def fraction(text: str) -> float:
    if not 0 <= _real_number(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, not {text!r}")
    return float(text)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_shape(value: Any) -> bool:
    if not isinstance(value, list) or not all(map(_is_count, value)):
        return False
    return len(value) <= 6 and 0 < math.prod(value) <= INT32_MAX  # nnfw_tensorinfo's limits


def _by_index(text: str, is_valid: Callable[[Any], bool], example: str) -> dict[int, Any]:
    """A JSON list in which tensor indices and their values alternate."""
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if isinstance(items, list) and len(items) % 2 == 0:
        indices, values = items[::2], items[1::2]
        if all(map(_is_count, indices)) and all(map(is_valid, values)):
            if len(set(indices)) < len(indices):
                raise argparse.ArgumentTypeError(f"{text!r} names an index twice")
            return dict(zip(indices, values, strict=True))
    raise argparse.ArgumentTypeError(f"expected JSON such as {example}, not {text!r}")


def shapes_by_index(text: str) -> dict[int, Shape]:
    shapes = _by_index(text, _is_shape, "[0, [1, 2], 2, []] (index, shape, ...)")
    return {index: tuple(shape) for index, shape in shapes.items()}


def sizes_by_index(text: str) -> dict[int, int]:
    return _by_index(text, _is_count, "[0, 40, 2, 80] (index, bytes, ...)")
