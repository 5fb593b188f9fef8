"""Timing each kernel."""

import numpy as np
import pytest

import circlet
from support.command import run, run_json
from support.net import cnn, labelled


def test_profiling_counts_the_plans_work_and_changes_nothing():
    model = cnn()
    x, y = labelled(model, 40)
    profiled, plain = (circlet.Trainer(model, batch_size=8, threads=2) for _ in range(2))
    rows = profiled.profile(x, y, steps=3)
    assert sum(row.flops for row in rows) == pytest.approx(plain.plan.flops)
    assert all(row.seconds > 0 and row.bytes > 0 for row in rows)
    assert profiled.fit(x, y, 1) == plain.fit(x, y, 1)


def test_the_command_shows_a_profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circlet.save(cnn(), "a.tflite")
    x, y = labelled(cnn(), 9)
    np.savez("a.npz", x=x, y=y)
    arguments = ("train", "a.tflite", "a.npz", "-o", "b.tflite", "--profile", "--no-keep-best")
    arguments += ("--lr", 0.01, "--epochs", 1)
    assert "GFLOP/s" in run(*arguments).stdout
    assert {"product", "depthwise", "adam"} <= {
        row["kernel"] for row in run_json(*arguments)["profile"]
    }
