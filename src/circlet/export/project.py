"""`export_c`: from a model and its settings to a folder of C."""

from pathlib import Path
from typing import Unpack

from circlet.data.front_ends import with_front_end
from circlet.export import c_text
from circlet.export.board import board_fields
from circlet.export.budgets import Budgets
from circlet.export.clips import Pair, as_features
from circlet.export.example import Example
from circlet.export.files import export_fields, project_files
from circlet.export.folder import check_folder, write_folder
from circlet.export.library import default_target, library_files
from circlet.export.sizes import sized_plan
from circlet.export.slots import PAGE_BYTES, checked_page_bytes
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.support.arguments import check_switches
from circlet.support.errors import DataError, SettingsError, setting
from circlet.support.files import PathLike
from circlet.training.recipe.head_start import blank_classes, head_of
from circlet.training.settings import (
    SettingArguments,
    checked_arguments,
    shows_settings,
)
from circlet.training.step.losses import BALANCED
from circlet.training.step.plan import Plan
from circlet.training.step.spec import StepSpec


def _check_new_classes_train(spec: StepSpec) -> None:
    head = head_of(spec.model, spec.settings.outputs)
    matrices = [each.weight for each in head.constants if each.role == "matrix"] if head else []
    trained = {origin.weight for origin in spec.checkpoint_spec.origins}
    frozen = [each for each in matrices if each not in trained and each.data is not None]
    if frozen and blank_classes(head)[-1]:  # added classes come last
        raise SettingsError(
            f"the head has new classes, but its matrix {frozen[0].name!r} is frozen, so the device "
            f"could never learn them; add last:1 to {setting('trainable')}"
        )


@shows_settings
def export_c(
    model: Model,
    path: PathLike,
    *,
    target: str | None = None,
    flash: int | str | None = None,
    library: bool = False,
    name: str | None = None,
    page_bytes: int = PAGE_BYTES,
    frontend: str | None = None,
    epochs: int | None = None,
    data: Pair | None = None,
    validation: Pair | None = None,
    **given: Unpack[SettingArguments],
) -> Plan:
    """Write a C project that trains the model, and return its plan. The settings are the Trainer's.

    `data`, `validation` and `epochs` are for the example program. With `library`, the folder is a
    library for Arduino, PlatformIO, Zephyr, ESP-IDF and CMake, which has no such program. The
    `target` is "host" by default, and "generic" for a library. `flash` is a budget for the
    weights, the tables, the code and both checkpoint slots. `page_bytes` is what each read and
    write of a slot covers.

    The export holds the front end that `frontend` or the card names, if that is "mlperf-kws" or
    "micro-speech". The data's x may then be clips [N, 16000], as int16 or in -1 to 1.
    """
    check_is_model(model)
    check_switches(library=library)
    model = with_front_end(model, frontend)
    target = default_target(library) if target is None else target
    stem = Path(model.source.path).stem if model.source else ""
    name = c_text.name_from(stem, library) if name is None else c_text.checked_name(name, library)
    budgets = Budgets(model, target, flash, name, checked_page_bytes(page_bytes))
    settings = budgets.settings(model, epochs=epochs, **checked_arguments(given))
    check_folder(path)
    for pair in (data, validation):
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise DataError("data and validation must each be a pair (x, y)")
    spec = budgets.spec(model, settings, data and as_features(model, data))
    if "class_weights" in spec.assumed:
        raise SettingsError(
            f"{setting('class_weights', BALANCED)} counts labels, so it needs data "
            f"({setting('data', ...)})"
        )
    _check_new_classes_train(spec)
    firmware = budgets.firmware(spec)
    example = Example(firmware, data, validation)
    fields = export_fields(example, target)
    if library:
        files = library_files(firmware, fields)
    else:
        if board := firmware.target.board:
            fields |= board_fields(firmware, board, settings.memory, budgets.flash)
        files = project_files(firmware, fields) | example.data_files()
    write_folder(path, files)
    return sized_plan(firmware)
