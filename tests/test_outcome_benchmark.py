"""The outcome benchmark's scoring, on a model whose answers are known."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import numpy as np
from benchmarks import outcome_common as common, outcomes

def corners(folder):
    "The model mistakes one class of four."
    file = common.OnnxFile({"w": np.eye(4)[[0, 1, 2, 0]] / 10})
    file.add("Softmax", file.add("MatMul", "x", "w"))
    y = np.arange(200) % 4
    part = common.as_part(np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.01, (200, 4)), y)
    return common.Scenario(file.write(folder / "model.onnx", [4], 4), part, part)

outcomes.GROUPS["not-tuned-on"]["corners"] = corners
outcomes.main()
"""


def run(cache, *words):
    command = [sys.executable, "-c", PROGRAM, "--cache", cache, *words]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_table_has_each_score_and_skips_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.delenv("CIRCLET_CORPUS", raising=False)
    cache = tmp_path / "cache.json"
    done = run(cache, "turned_sensor", "corners", "--seeds", "0")
    assert "Skipping turned_sensor: it needs datasets/st_har.npz" in done.stderr
    header, _, row = (line.split(" | ") for line in done.stdout.splitlines()[2:5])
    cells = dict(zip(header, row, strict=True))
    assert (cells["Original"], cells["Best of 7"]) == ("75.0", "100.0")
    assert float(cells["No flags"]) >= 75
    assert "corners" in cache.read_text()


def test_a_group_runs_alone_and_without_seeds_only_fills_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("CIRCLET_CORPUS", raising=False)
    cache = tmp_path / "cache.json"
    done = run(cache, "not-tuned-on", "--seeds")
    assert "Skipping tilted_camera" in done.stderr
    assert "turned_sensor" not in done.stderr
    lines = done.stdout.splitlines()
    assert lines[0] == "### Not tuned on"
    assert lines[-1].startswith("| `corners` |")
    assert lines[-1].endswith("| 100.0 |  |  |  |")
    assert "corners" in cache.read_text()
