"""The example app, on Flower's real processes. They use only 127.0.0.1."""

import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import circlet
from support.fleet import Fleet, assert_near, central_step, weights_of
from support.paths import EXAMPLES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
SCRIPT = EXAMPLES / "fleet" / "local_fleet.py"


def parents():
    """Of the processes that are alive, by ID."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                found[int(path.parent.name)] = int(parent)
    return found


def descendants(root):
    family, by_child = {root}, parents()
    while more := {child for child, parent in by_child.items() if parent in family} - family:
        family |= more
    return family - {root}


def assert_all_end(processes):
    deadline = time.monotonic() + 5
    while processes & parents().keys() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not processes & parents().keys()


def test_a_run_outlives_a_device_that_is_killed(tmp_path):
    example, files = runpy.run_path(str(SCRIPT)), Fleet(tmp_path)
    parts = files.add_random(10, 25)
    config = {"model": files.source, "output": files.output, "rounds": 3, "timeout": 25}
    config |= {"optimizer": "sgd", "lr": 0.5, "batch-size": 64, "keep-best": False}
    log, others = "", descendants(os.getpid())
    with example["local_fleet"]() as fleet:
        _, victim = (fleet.add_device(**node.node_config) for node in files.devices.values())
        for line in fleet.run(example["as_flag"](config)):
            print(line, end="")
            log += line
            if "Round 1 is saved" in line:
                started = descendants(os.getpid()) - others
                example["kill"](victim)
    assert_all_end(started)

    # The log lags, so the victim may yet have answered in round 2.
    counts = [int(count) for count in re.findall(r"is saved: (\d) device", log)]
    assert counts in ([2, 1, 1], [2, 2, 1])
    assert "Left out device" in log
    expected = weights_of(files.model)
    for count in counts:
        expected = central_step(expected, parts[:count], 0.5)
    assert_near(weights_of(circlet.load(files.output)), expected)


def test_the_command_exits_with_3_if_nothing_is_better(tmp_path):
    files = Fleet(tmp_path)
    files.add_random(40)
    command = [sys.executable, SCRIPT, files.source, files.devices[1].node_config["data"]]
    command += ["-o", files.output, "-c", "rounds=1 lr=0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 3
    assert "on 6 held-out samples" in result.stderr
    assert not files.output.exists()


@pytest.mark.parametrize("ending", ["ctrl-c", "failure"])
def test_the_command_takes_its_processes_down(tmp_path, ending):
    files = Fleet(tmp_path)
    files.add_random(4)
    command = [sys.executable, SCRIPT, files.source, files.devices[1].node_config["data"]]
    command += ["-o", files.output, "-c", "rounds=99" if ending == "ctrl-c" else "rounds=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            next(line for line in process.stdout if "started run" in line)
            started = descendants(process.pid)
            if ending == "ctrl-c":
                process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.terminate()
    assert process.returncode == 1
    assert ("Stopped" if ending == "ctrl-c" else "rounds must be") in errors
    assert len(started) >= 4
    assert_all_end(started)
