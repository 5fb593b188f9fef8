"""circlet demo"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from circlet import demo
from circlet.kernels import host_target
from circlet.support.files import atomic_folder
from circlet.support.text import show


def command(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder to keep the models and the data in."),
    ] = None,
) -> None:
    """Train a model, watch it fail on a turned sensor, and fine-tune the saved file."""
    target = host_target()
    show(f"Data: {demo.CREDIT}. Kernels: {target.isa.name}, threads: {target.threads}.")
    with atomic_folder(output) if output else tempfile.TemporaryDirectory() as folder:
        for number, scene in enumerate(demo.play(Path(folder)), 1):
            show()
            show(f"{number}. {scene.story}.")
            show(f"   {scene.file.name} gets {scene.accuracy:.1%} of unseen images right.")
    show()
    show("Now yours: circlet train MODEL.tflite DATA.npz -o OUT.tflite")
