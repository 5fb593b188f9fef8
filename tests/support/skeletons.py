"""Large models that cost nothing to make, and measuring the memory of a fresh process."""

import json
import subprocess
import sys

import circlet
from circlet.ir import Tensor
from support.net import Net

STATUS = """
import json, sys
import circlet

def status(field):
    lines = open("/proc/self/status").read().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024
"""


def write_dense_skeleton(path, layers=16, width=8192):
    """Dense layers `w0`, `b0`, `w1`, ..., all offline. By default the matrices take 4 GiB."""
    net = Net()
    x = net.input(1, width)
    for layer in range(layers):
        weights = Tensor(f"w{layer}", (width, width), is_offline=True)
        bias = Tensor(f"b{layer}", (width,), is_offline=True)
        activation = "RELU" if layer < layers - 1 else None
        x = net.op("FULLY_CONNECTED", x, weights, bias, activation=activation)
    circlet.save(net.model(x), path)
    return path


def memory_growth(statements, *arguments, setup=""):
    """How many bytes the statements add to a new process's "anonymous" and "peak" memory."""
    script = f"""{STATUS}
from circlet import *  # code is imported on first use, and is not what is measured
import circle_schema
{setup}
before = status("RssAnon"), status("VmHWM")
{statements}
growth = status("RssAnon") - before[0], status("VmHWM") - before[1]
print(json.dumps(dict(zip(["anonymous", "peak"], growth))))
"""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
