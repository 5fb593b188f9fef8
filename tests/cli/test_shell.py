"""Help, completion, colour and pipes."""

import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import circlet
from circlet.cli.help import FIRST_FLAGS
from circlet.cli.main import COMMANDS, app
from circlet.cli.output import show_table
from support.command import command_line, run
from support.net import labelled, mlp

TRAIN = ("train", "m.tflite", "d.npz", "-o", "o.tflite")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circlet.save(mlp(), "m.tflite")
    x, y = labelled(mlp(), 10)
    np.savez("d.npz", x=x, y=y)


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_that_parse(name):
    text = CliRunner().invoke(app, [*name.split(), "--help"]).output
    assert not re.search(r"<\w+.*>|\x1b|\{[A-Z]", text)
    assert re.search(r"^ Examples:\n\n # .*\n circlet ", text, re.MULTILINE)
    examples = re.findall(rf"^ circlet ({name}.*)", re.sub(r"\\ *\n", "", text), re.MULTILINE)
    assert examples
    commands = typer.main.get_command(app).commands
    for example in examples:
        command, *arguments = shlex.split(example.replace(" --help", " m d -o o"))
        commands[command].make_context(command, arguments)


@pytest.mark.slow
def test_the_version_names_the_instruction_set():
    assert "(generic)" in run("--version", env=os.environ | {"CIRCLET_ISA": "generic"}).stdout


@pytest.mark.slow
def test_bash_completes_commands_and_flags():
    script = """
        eval "$(_CIRCLET_COMPLETE=source_bash circlet)"
        complete_words() {
            COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _circlet_completion circlet; echo "${COMPREPLY[@]}"
        }
        complete_words circlet ev; complete_words circlet train m d --repo
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    found = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path})
    assert found.split() == [b"eval", b"--report"]


@pytest.mark.slow
def test_training_outlasts_a_closed_pipe(files):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        command_line(*TRAIN, "--no-keep-best"), stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
    assert Path("o.tflite").exists()


@pytest.mark.slow
def test_a_full_disk_is_an_error():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command_line("--version"), stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1
    assert result.stderr == b"error: cannot write the results: No space left on device\n"


@pytest.mark.slow
@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color(files, no_color):
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": no_color}
    arguments = command_line(*TRAIN, "--epochs", 1, "--no-keep-best")
    subprocess.run(arguments, stdout=writer, stderr=writer, env=environment, check=True)
    os.close(writer)
    shown = os.read(reader, 1 << 16)
    os.close(reader)
    assert bool(re.search(rb"\x1b\[[39]\d[;m]", shown)) == (not no_color)


def test_names_in_a_table_stay_text(capsys):
    long = "x" * 300
    show_table([("[bold]a[/] :smile:", "1"), ("猫\x1b", "22"), (long, "")], right=[1])
    assert capsys.readouterr().out.splitlines() == [
        "[bold]a[/] :smile:".ljust(303) + "1",
        "猫\\x1b".ljust(301) + "22",
        long,
    ]


@pytest.mark.slow
def test_a_name_outside_the_encoding_is_escaped(files):
    circlet.save(circlet.with_class_names(mlp(6, 2, "SOFTMAX"), ["猫", "dog"]), "m.tflite")
    shown = run("inspect", "m.tflite", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    assert "Classes: \\u732b, dog" in shown


@pytest.mark.parametrize("name", FIRST_FLAGS)
def test_help_shows_the_few_usual_flags_first_and_then_every_other(name):
    text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "200"}).output
    panels = [re.findall(r"^│[ *]+(--[\w-]+)", panel, re.MULTILINE) for panel in text.split("╭")]
    first, *others = filter(None, panels)
    assert first == [*FIRST_FLAGS[name].split(), "--help"]
    parameters = typer.main.get_command(app).commands[name].params
    flags = {each.opts[0] for each in parameters if each.opts[0][0] == "-" and not each.hidden}
    assert sorted(flag for panel in others for flag in panel) == sorted(flags - set(first))
