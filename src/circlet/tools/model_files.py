"""Writing a model in another form, and never over a file that it was made from."""

from collections.abc import Sequence
from pathlib import Path

from circlet.formats import base_written_with as base_written_with
from circlet.formats import format_for, save
from circlet.formats import save_stripped as save_stripped
from circlet.formats.weights.inventory import Inventory
from circlet.formats.weights.skeleton import bind
from circlet.ir import Model
from circlet.tools.configure import configure
from circlet.tools.inputs import Head, Reading, with_given_names, with_given_scaling
from circlet.tools.optimize import Optimized, save_optimized
from circlet.tools.overwriting import check_output
from circlet.tools.restore import restore


def save_converted(
    model: Model,
    output: Path,
    *,
    optimize: bool = True,
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
    compare: bool = True,
) -> Optimized | None:
    """In the format of the extension. Returns what the optimizer did, if it ran."""
    # ONNX can only be written as it was read.
    is_onnx_copy = format_for(model, output) == "onnx" and not (nhwc_inputs or nhwc_outputs)
    if is_onnx_copy or not optimize:
        save(model, output)
        return None
    return save_optimized(
        model, output, nhwc_inputs=nhwc_inputs, nhwc_outputs=nhwc_outputs, compare=compare
    )


def save_configured(model: Model, settings: Path, output: Path) -> Model:
    """As Circle+, with the settings of that JSON file."""
    check_output(output, model, is_model=True, settings=[settings])
    model = configure(model, settings)
    save(model, output)
    return model


def save_bound(skeleton: Model, weights: Path, output: Path) -> list[str]:
    """Returns the names of the weights that it still lacks."""
    model = bind(skeleton, weights)
    check_output(output, model, is_model=True, weights=[weights])
    save(model, output)
    return Inventory(model).missing()


def save_restored(
    model: Model,
    slots: Sequence[Path],
    output: Path,
    *,
    head: Head,
    reading: Reading,
    trainable: str | None,
    weights: Path | None,
    trial: bool,
) -> None:
    """With what a device has learned. `weights` is the file that the model took."""
    check_output(output, model, is_model=True, checkpoint=slots, weights=[weights])
    exported = with_given_scaling(head.applied(model), reading)
    exported = with_given_names(exported, reading.class_names)
    save(restore(exported, slots, trainable, trial=trial), output)
