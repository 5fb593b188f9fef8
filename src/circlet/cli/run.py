"""circlet run"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import circlet
from circlet.cli import options
from circlet.cli.data_flags import DataFlags
from circlet.cli.groups import with_groups
from circlet.cli.output import show_json, show_table
from circlet.support.errors import named_errors
from circlet.support.files import atomic_write, check_writable
from circlet.support.text import show
from circlet.tools.inputs import check_output


@with_groups
def command(
    model_path: options.ModelPath,
    data_path: options.DataPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .npz to write: output_0, output_1, ...")
    ],
    reading: DataFlags,
    threads: options.Threads = None,
    signature: options.Signature = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model on data: on its test part, if it has one."""
    model = circlet.load(model_path, signature=signature)
    session = circlet.Session(model, threads)
    if output.suffix.lower() != ".npz":
        raise circlet.OutputError(f"cannot write {output}: the outputs go in an .npz file")
    check_writable(output)
    check_output(output, model, data_path)
    inputs = reading.read(data_path, model).for_prediction().x
    with named_errors(data_path):
        results = session.run(inputs)
    arrays: dict[str, Any] = {f"output_{index}": array for index, array in enumerate(results)}
    with atomic_write(output) as file:
        np.savez(file, **arrays)

    written = [
        {"key": key, "name": tensor.name, "shape": array.shape}
        for (key, array), tensor in zip(arrays.items(), model.outputs, strict=True)
    ]
    if as_json:
        show_json({"output": str(output), "arrays": written})
    else:
        show_table([str(cell) for cell in row.values()] for row in written)
        show(f"Wrote {output}")
