"""Many Python processes for the price of one start.

As a program, this imports one module and then forks for each request on its standard input. The
child goes on as the program that was asked for, up to Python's own exit.
"""

import atexit
import collections
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

STREAMS = ("stdin", "stdout", "stderr")
_IDLE = collections.defaultdict(collections.deque)
"""Two take turns for each module, so that runs which are compared do not share a hash seed."""


def _environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


class _Launcher:
    def __init__(self, imported):
        self.environment = _environment()
        program = [sys.executable, "-P", __file__, imported]
        self.process = subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.stop)

    def status_of(self, *request):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        return int(self.process.stdout.readline())

    def stop(self):
        self.process.stdin.close()
        self.process.wait()
        self.process.stdout.close()


def launch(arguments, imported, cwd=".", stdin=b""):
    """As `python ARGUMENTS` would run with the module `imported` loaded. The output is bytes."""
    idle = _IDLE[imported]
    launcher = idle.popleft() if len(idle) > 1 else _Launcher(imported)
    if launcher.environment != _environment():
        launcher.stop()
        launcher = _Launcher(imported)
    with tempfile.TemporaryDirectory() as folder:
        for name in STREAMS:
            Path(folder, name).write_bytes(stdin if name == "stdin" else b"")
        status = launcher.status_of(arguments, str(Path(cwd).absolute()), folder)
        outputs = [Path(folder, name).read_bytes() for name in STREAMS[1:]]
    idle.append(launcher)  # one that was interrupted is not used again
    return subprocess.CompletedProcess(arguments, status, *outputs)


def _serve():
    """Returns in each child, with its arguments."""
    for line in sys.stdin:
        arguments, cwd, folder = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for number, name in enumerate(STREAMS):
            file = os.open(Path(folder, name), os.O_WRONLY if number else os.O_RDONLY)
            os.dup2(file, number)
            os.close(file)
        os.chdir(cwd)
        return arguments
    sys.exit()


if __name__ == "__main__":
    importlib.import_module(sys.argv[1])
    gc.freeze()  # or each child's collector would copy every page
    sys.argv = _serve()
    if sys.argv[0] == "-m":
        sys.argv.pop(0)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
