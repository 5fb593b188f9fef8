"""An export as one tree that Arduino, PlatformIO, Zephyr, ESP-IDF and CMake all take.

Arduino and PlatformIO compile every .c file under src/, and put src/ on every file's include path.
So all that lies there starts with the model's name, and a .c file that is included becomes .inc.
"""

import re
from collections.abc import Mapping

from circlet.export.firmware import Firmware
from circlet.export.folder import Files
from circlet.export.model_files import code_texts, filled, readme, weights_files
from circlet.export.sources import INCLUDE

MANIFESTS = (
    "library.properties",
    "library.json",
    "idf_component.yml",
    "CMakeLists.txt",
    "zephyr/module.yml",
    "zephyr/CMakeLists.txt",
    "zephyr/Kconfig",
)
"""Of the user's text they hold only the name, which is a checked identifier."""


def default_target(library: bool) -> str:
    """A library is built elsewhere, for a processor that is not this one."""
    return "generic" if library else "host"


def _included_path(path: str, name: str) -> str:
    return re.sub(r"\.c$", ".inc", re.sub(r"^kernels/", f"{name}_kernels/", path))


def library_files(firmware: Firmware, fields: Mapping[str, object]) -> Files:
    name = firmware.name
    files = {file: filled(f"library/{file}", fields) for file in MANIFESTS}
    files["README.md"] = readme("library/README.use.md", fields)
    files[f"examples/{name}_learn/{name}_learn.ino"] = filled("library/sketch.ino", fields)
    for path, text in code_texts(firmware, fields).items():
        place = _included_path(path, name) if path.startswith("kernels/") else path
        moved = INCLUDE.sub(lambda found: _included_path(found[0], name), text)
        files[f"src/{place}"] = [moved.encode()]
    for path, parts in weights_files(firmware, fields).items():
        files[f"src/{path}" if path.endswith(".c") else f"extras/{path}"] = parts
    return files
