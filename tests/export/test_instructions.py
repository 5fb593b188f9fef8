"""What an export tells its user to do works as it is written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import circlet
from support import firmware as c
from support.command import run
from support.net import labelled, mlp
from support.oracles import assert_close, run_litert
from support.sound_clips import listener

JOB = Path(__file__).parents[2] / "docs/jobs/microcontrollers.md"


@pytest.mark.parametrize(
    ("flag", "with_head"),
    [
        ("--classes=3", lambda model: circlet.replace_head(model, 3)),
        ("--classes=4", lambda model: circlet.replace_head(model, 4)),
        ("--add-classes=2", lambda model: circlet.replace_head(model, 6, keep=True)),
        ("--add-head=3", lambda model: circlet.add_head(model, 3)),
    ],
)
def test_the_readmes_command_restores_a_new_head(tmp_path, flag, with_head):
    model = mlp() if "head" in flag else mlp(last="SOFTMAX")
    circlet.save(model, source := tmp_path / "a.tflite")
    run("export-c", source, "-o", tmp_path, "--trainable", "last:1", flag, "--name", "net")
    trainer = circlet.Trainer(with_head(circlet.load(source)), trainable="last:1")
    x = labelled(model, 8)[0]
    trainer.fit(x, np.arange(8) % 3, epochs=1)
    trainer.save_checkpoint(tmp_path / "slot0.bin", format="device")
    (tmp_path / "slot1.bin").write_bytes(b"")
    (command,) = re.findall(r"circlet (restore .*)", (tmp_path / "README.md").read_text())
    command = command.replace("MODEL", "a.tflite").replace("OUT", "b.tflite")
    run(*shlex.split(command), cwd=tmp_path)
    assert_close(run_litert(tmp_path / "b.tflite", [x])[0], trainer.predict(x)[0])


def test_data_that_the_model_knows_gives_the_highest_harmless_rate(tmp_path):
    x = np.float32(np.random.default_rng(0).normal(size=(200, *mlp().inputs[0].shape[1:])))
    circlet.save(mlp(), model := tmp_path / "a.tflite")
    (y,) = run_litert(model, [x])
    noise = np.float32(np.random.default_rng(1).normal(0, 0.1, y.shape))
    np.savez(tmp_path / "a.npz", x=x, y=y + noise)
    result = run("export-c", model, "-o", tmp_path / "c", "--data", tmp_path / "a.npz")
    trials = np.float64(re.findall(r"([\d.e-]+) \(([\d.e-]+)\)", result.stderr))
    rate = float(re.search(r"rate is (\S+)", result.stderr)[1])
    assert rate == trials[trials[:, 1] <= 2 * trials[:, 1].min(), 0].max() >= 1e-3


def test_the_manuals_code_compiles(tmp_path):
    circlet.save(listener(49, 10), model := tmp_path / "keywords.tflite")
    flags = ("--frontend", "mlperf-kws", "--classes", 3, "--loss", "cross_entropy")
    run("export-c", model, "-o", tmp_path / "c", "--target", "generic", *flags)
    (code,) = re.findall(r"^```c\n(.*?)^```", JOB.read_text(), re.MULTILINE | re.DOTALL)
    (tmp_path / "c/yours.c").write_text(code)
    c.call(tmp_path / "c", "cc", "-std=c99", *c.STRICT.split(), "-c", "yours.c")
