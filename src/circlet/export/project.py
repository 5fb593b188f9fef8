"""`export_c`: from a model and its settings to a folder of C."""

from pathlib import Path
from typing import Unpack

from circlet.export import c_text
from circlet.export.example import Pair, data_files
from circlet.export.files import export_fields, project_files
from circlet.export.firmware import Firmware
from circlet.export.folder import check_folder, write_folder
from circlet.export.library import default_target, library_files
from circlet.ir import Model
from circlet.ir.model import check_is_model
from circlet.kernels.target import export_target
from circlet.support.arguments import check_switches
from circlet.support.errors import DataError
from circlet.support.files import PathLike
from circlet.training.resolution import require_choice, resolve
from circlet.training.settings import (
    SettingArguments,
    checked_arguments,
    resolve_settings,
    shows_settings,
)
from circlet.training.step.plan import Plan


@shows_settings
def export_c(
    model: Model,
    path: PathLike,
    *,
    target: str | None = None,
    library: bool = False,
    name: str | None = None,
    epochs: int | None = None,
    data: Pair | None = None,
    validation: Pair | None = None,
    **given: Unpack[SettingArguments],
) -> Plan:
    """Write a C project that trains the model, and return its plan. The settings are the Trainer's.

    `data`, `validation` and `epochs` are for the example program. With `library`, the folder is a
    library for Arduino, PlatformIO, Zephyr, ESP-IDF and CMake, which has no such program. The
    `target` is "host" by default, and "generic" for a library.
    """
    check_is_model(model)
    check_switches(library=library)
    target = default_target(library) if target is None else target
    stem = Path(model.source.path).stem if model.source else ""
    name = c_text.name_from(stem, library) if name is None else c_text.checked_name(name, library)
    settings = resolve_settings(model, epochs=epochs, **checked_arguments(given))
    check_folder(path)
    for pair in (data, validation):
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise DataError("data and validation must each be a pair (x, y)")
    machine = export_target(target)
    spec = resolve(model, settings, data, machine)
    require_choice(spec)
    firmware = Firmware(spec, machine, name)
    fields = export_fields(firmware, target)
    if library:
        files = library_files(firmware, fields)
    else:
        files = project_files(firmware, fields) | data_files(firmware, data, validation)
    write_folder(path, files)
    return firmware.plan
