"""Which files an exported project has, and their text."""

from collections.abc import Mapping

from circlet.export.example import Example
from circlet.export.fields import project_fields
from circlet.export.firmware import Firmware
from circlet.export.folder import Files
from circlet.export.model_files import code_texts, filled, readme, weights_files


def export_fields(example: Example, target: str) -> dict[str, object]:
    firmware = example.firmware
    # Unlike a union, this fails if two fields have one name.
    return dict(**firmware.fields(), **example.fields(), **project_fields(firmware, target))


def project_files(firmware: Firmware, fields: Mapping[str, object]) -> Files:
    templates = {file: file for file in ("Makefile", "main.c", "CMakeLists.txt")}
    if firmware.target.board:
        templates |= {"Makefile": "Makefile.board", "board.c": "board.c", "board.ld": "board.ld"}
    files = {file: filled(template, fields) for file, template in templates.items()}
    files["README.md"] = readme("README.use.md", fields)
    files |= {file: [text.encode()] for file, text in code_texts(firmware, fields).items()}
    return files | weights_files(firmware, fields)
