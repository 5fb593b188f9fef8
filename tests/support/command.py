"""Running the real command."""

import json
import subprocess
import sys

from support.launcher import launch


def command_line(*arguments):
    return [sys.executable, "-m", "circlet", *map(str, arguments)]


def run(*arguments, status=0, **options):
    """With any option besides `cwd`, the process starts from nothing."""
    command = command_line(*arguments)
    if options.keys() <= {"cwd"}:
        # The command begins with this import, so the fork hides no fault of a later one.
        result = launch(command[1:], "circlet.cli.main", **options)
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    else:
        result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def run_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)
