"""Runs this Flower app on a real SuperLink and one SuperNode per data file, all on 127.0.0.1.

Usage: python examples/fleet/local_fleet.py MODEL DATA... -o OUT [-c 'rounds=5 lr=0.01']
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from circlet.fleet.server import NOTHING_WRITTEN

APP = Path(__file__).resolve().parent
HOST = "127.0.0.1"
START_SECONDS = 90
NOTHING_BETTER = 3  # the exit status, as of `circlet train`
STAY_LOCAL = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "NO_PROXY": HOST,
    "no_proxy": HOST,
}


def as_flag(config: Mapping[str, Any]) -> str:
    """The pairs that --run-config and --node-config take."""
    pairs = (
        f"{key}={json.dumps(value, default=str, ensure_ascii=False)}"
        for key, value in config.items()
    )
    return " ".join(pairs)


def kill(process: subprocess.Popen[str]) -> None:
    """With all that it has started, and without notice, like a power cut."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class LocalFleet:
    """Use it through `local_fleet`."""

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack) -> None:
        self.folder, self._cleanup = folder, cleanup
        self._ports: set[int] = set()
        self._address = ""

    def _free_port(self) -> int:
        while True:
            with socket.create_server((HOST, 0)) as probe:
                port: int = probe.getsockname()[1]
            if port not in self._ports:
                self._ports.add(port)
                return port

    def _spawn(self, name: str, command: list[str], output: IO[str] | int) -> subprocess.Popen[str]:
        # Flower's own variables could open further ports, or turn tracing on.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")}
        environment = inherited | STAY_LOCAL
        environment["FLWR_HOME"] = str(self.folder / name)
        environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        environment["PYTHONUNBUFFERED"] = "1"
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(kill, process)
        return process

    def _start(self, name: str, command: list[str]) -> subprocess.Popen[str]:
        with (self.folder / f"{name}.log").open("w") as log:
            return self._spawn(name, command, log)

    def _start_listening(self, name: str, command: list[str], port: int) -> subprocess.Popen[str]:
        process = self._start(name, [*command, "--insecure", "--host", HOST, "--port", str(port)])
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=1):
                return process
            time.sleep(0.1)
        raise RuntimeError(f"{name} did not start:\n{(self.folder / f'{name}.log').read_text()}")

    def start_superlink(self) -> None:
        port = self._free_port()
        self._address = f"{HOST}:{port}"
        # Left to the SuperLink, its SuperExec would be in a process group that `kill` misses.
        self._start_listening("superlink", ["flower-superlink", "--isolation", "process"], port)
        command = ["flower-superexec", "--insecure", "--runtime-api-address", self._address]
        self._start("superexec", command)
        (self.folder / "cli").mkdir()
        (self.folder / "cli" / "config.toml").write_text(
            '[superlink]\ndefault = "loopback"\n\n'
            f'[superlink.loopback]\naddress = "{self._address}"\ninsecure = true\n'
        )

    def add_device(self, **node_config: Any) -> subprocess.Popen[str]:
        port = self._free_port()
        command = [sys.executable, "-m", "circlet.fleet.supernode", "--superlink", self._address]
        command += ["--node-config", as_flag(node_config)]
        return self._start_listening(f"device-{port}", command, port)

    def run(self, *run_configs: str) -> Iterator[str]:
        """The server's log, line by line. It raises unless the run completes."""
        command = ["flwr", "run", str(APP), "loopback", "--stream"]
        for pairs in run_configs:
            command += ["--run-config", pairs]
        process = self._spawn("cli", command, subprocess.PIPE)
        assert process.stdout is not None
        yield from process.stdout
        if process.wait():
            raise RuntimeError("flwr run failed")
        # The exit code of `flwr run` does not tell how the run ended.
        listing = self._spawn("cli", ["flwr", "list", "--format", "json"], subprocess.PIPE)
        runs = json.loads(listing.communicate()[0])["runs"]
        last = max(runs, key=lambda run: run["pending-at"])
        if last["status"] != "finished:completed":
            raise RuntimeError(f"the run did not complete: {last['status-details']}")


@contextlib.contextmanager
def local_fleet() -> Iterator[LocalFleet]:
    """A SuperLink that is up. However the block ends, every process ends with it."""
    with contextlib.ExitStack() as cleanup:
        for number in (signal.SIGTERM, signal.SIGHUP):
            previous = signal.signal(number, signal.default_int_handler)
            cleanup.callback(signal.signal, number, previous)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="circlet-fleet-"))
        fleet = LocalFleet(Path(folder), cleanup)
        fleet.start_superlink()
        yield fleet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, nargs="+", help="a file for each device")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("-c", "--run-config", default="", help="as for `flwr run`")
    arguments = parser.parse_args()
    config = {
        "model": arguments.model.absolute(),
        "output": arguments.output.absolute(),
        "min-devices": len(arguments.data),
    }
    try:
        with local_fleet() as fleet:
            for path in arguments.data:
                fleet.add_device(data=path.absolute(), threads=1)
            for line in fleet.run(as_flag(config), arguments.run_config):
                print(line, end="", flush=True)
    except RuntimeError as error:
        print(error, file=sys.stderr)
        sys.exit(NOTHING_BETTER if NOTHING_WRITTEN in str(error) else 1)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from the last round saved.")


if __name__ == "__main__":
    main()
