"""Which files an export has, and their text."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Template

from circlet.export.board import board_fields
from circlet.export.example import example_fields
from circlet.export.fields import project_fields
from circlet.export.firmware import Firmware
from circlet.export.flash import as_c_lines
from circlet.export.folder import Files
from circlet.ir.model import missing_weights


class _CTemplate(Template):
    delimiter = "@"  # Makefiles need the dollar sign


def _filled(template: str, fields: Mapping[str, object]) -> Iterable[bytes]:
    text = (Path(__file__).with_name("templates") / f"{template}.in").read_text("utf-8")
    return [_CTemplate(text).substitute(fields).encode()]


def project_files(firmware: Firmware, target: str) -> Files:
    name, fields = firmware.name, firmware.fields()
    fields |= example_fields(firmware.signature, firmware.prefix)
    fields |= project_fields(firmware, target, int(str(fields["sample_bytes"])))
    if board := firmware.target.board:
        fields |= board_fields(board)
    templates = {
        f"{name}.h": "model.h",
        f"{name}.c": "model.c",
        f"{name}_checkpoint.c": "checkpoint.c",
        "Makefile": "Makefile.board" if board else "Makefile",
        **{file: file for file in ("main.c", "CMakeLists.txt", "README.md")},
        **({file: file for file in ("board.c", "board.ld")} if board else {}),
    }
    files = {file: _filled(template, fields) for file, template in templates.items()}
    files |= {f"kernels/{file}": [text.encode()] for file, text in firmware.sources.items()}
    if not missing_weights(firmware.spec.model.graph):
        content = firmware.weights()
        lines = (line.encode() for line in as_c_lines(content))
        files[f"{name}_weights.c"] = itertools.chain(_filled("weights.c", fields), lines, [b"};\n"])
        files[f"{name}_weights.bin"] = [content.tobytes()]
    return files
