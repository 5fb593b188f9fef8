"""ONE's command-line tools. Each is a module with `main(arguments)`, imported when it is run."""

import importlib
from collections.abc import Sequence

from circlet.support.errors import CircletError
from circlet.support.text import note

TOOLS = {
    "circle2circle": "circlet.compat.tools.circle2circle",
    "onert_run": "circlet.compat.tools.onert_run",
    "onert_train": "circlet.compat.tools.onert_train",
}

BAD_ARGUMENTS = 1
RUN_TIME_ERROR = 255


class UsageError(CircletError):
    """The command line is wrong, or asks for something that Circlet lacks."""


def run_tool(name: str, arguments: Sequence[str]) -> int:
    """Run a tool, and return the exit code that ONE's would give."""
    try:
        importlib.import_module(TOOLS[name]).main(arguments)
    except UsageError as error:
        note(f"{name}: error: {error}")
        return BAD_ARGUMENTS
    except CircletError as error:
        note(f"{name}: error: {error}")
        return RUN_TIME_ERROR
    except MemoryError:
        note(f"{name}: error: out of memory; try smaller shapes or a smaller batch")
        return RUN_TIME_ERROR
    except SystemExit as request:  # how argparse ends --help and --version
        return int(request.code or 0)
    return 0
