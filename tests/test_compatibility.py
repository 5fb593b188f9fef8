"""What users wrote and stored keeps working. Add to tests/stored, and change nothing there."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer.main

import circlet
from circlet.cli.main import app
from support import firmware as c
from support.net import random_batch
from support.oracles import assert_close, run_litert

STORED = Path(__file__).with_name("stored")
MODEL = STORED / "v1.circle"
EXPECTED = dict(np.load(STORED / "v1-expected.npz"))


@pytest.mark.parametrize("name", ["v1-run.safetensors", "v1.device"])
def test_a_stored_checkpoint_loads_whole(name):
    trainer = circlet.Trainer(circlet.load(MODEL), trainable="last:2")
    trainer.load_checkpoint(STORED / name)
    state = trainer.get_optimizer_state()
    assert state["step"] == 3
    for kind, arrays in {"weight": trainer.get_weights(), "m": state["m"], "v": state["v"]}.items():
        for key, array in arrays.items():
            np.testing.assert_array_equal(array, EXPECTED[f"{kind}/{key}"])


def test_a_stored_skeleton_and_its_weights():
    model = circlet.load(STORED / "v1-skeleton.circle", STORED / "v1-weights.safetensors")
    assert_close(circlet.Session(model).run(EXPECTED["x"])[0], EXPECTED["outputs"])


def test_a_stored_skeleton_with_a_loop_and_its_weights(tmp_path):
    folder = STORED / "v1-loop"
    model = circlet.load(folder / "skeleton.tflite", folder / "weights.safetensors")
    circlet.save(model, tmp_path / "bound.tflite")
    x = random_batch(model.inputs, 1)
    expected = run_litert(folder / "whole.tflite", x)[0]
    assert_close(circlet.Session(model).run(*x)[0], expected)
    assert_close(run_litert(tmp_path / "bound.tflite", x)[0], expected)


def test_new_firmware_loads_a_stored_device_checkpoint(tmp_path):
    library = c.Library(circlet.load(MODEL), tmp_path, trainable="last:2")
    device, flash = library.started(), c.Flash.holding(library, STORED / "v1.device")
    assert device.load(flash) == c.OK
    for key, array in device.tensors().items():
        np.testing.assert_array_equal(array, EXPECTED[f"weight/{key}"].ravel())


@pytest.mark.parametrize(
    ("program", "settings"),
    [("v1", {}), ("v1", {"fused_update": True}), ("v2", {"trainable": "last:1"})],
)
def test_a_stored_c_program(tmp_path, program, settings):
    circlet.export_c(circlet.load(MODEL), tmp_path, target="generic", name="net", **settings)
    sources = [STORED / f"{program}_program.c", *tmp_path.glob("net*.c")]
    c.call(tmp_path, "cc", "-std=c99", *c.STRICT.split(), "-I.", *sources, "-lm")
    c.call(tmp_path, "./a.out")


def test_a_stored_python_program_that_uses_every_public_name(tmp_path):
    programs = sorted(STORED.glob("v*_program.py"))
    text = "".join(program.read_text() for program in programs)
    assert [name for name in circlet.__all__ if f"circlet.{name}" not in text] == []
    for program in programs:
        subprocess.run([sys.executable, program], cwd=tmp_path, check=True)


def surface():
    """The parameters of public functions and the flags of commands; starred if only by name."""
    functions = {name: getattr(circlet, name) for name in circlet.__all__}
    for owner in (circlet.Trainer, circlet.Session):
        methods = inspect.getmembers(owner, inspect.isfunction)
        functions |= {f"{owner.__name__}.{n}": f for n, f in methods if not n.startswith("_")}
    found = {
        name: [
            "*" * (p.kind >= p.KEYWORD_ONLY) + p.name
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
        if not name.endswith("Error") and name != "Model"
    }
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
        found[f"circlet {name}"] = [f"*{flag}" for flag in flags]
    return found


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_no_parameter_or_flag_has_gone_or_moved(release):
    current = surface()
    for name, promised in json.loads((STORED / f"{release}-surface.json").read_text()).items():
        positional = [each for each in promised if each[0] != "*"]
        assert current[name][: len(positional)] == positional, name
        assert {each.lstrip("*") for each in promised} <= {e.lstrip("*") for e in current[name]}, (
            name
        )
