"""The model's own C and its README, which a project and a library share."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Template

from circlet.export.firmware import Firmware
from circlet.export.flash import as_c_lines
from circlet.export.folder import Files
from circlet.export.own_names import undefining_lines
from circlet.ir.model import missing_weights


class _CTemplate(Template):
    delimiter = "@"  # Makefiles need the dollar sign


def filled_text(template: str, fields: Mapping[str, object]) -> str:
    text = (Path(__file__).with_name("templates") / f"{template}.in").read_text("utf-8")
    return _CTemplate(text).substitute(fields)


def filled(template: str, fields: Mapping[str, object]) -> Iterable[bytes]:
    return [filled_text(template, fields).encode()]


def readme(use: str, fields: Mapping[str, object]) -> Iterable[bytes]:
    """`use` is the template of the part that says how to build."""
    return filled("README.md", {**fields, "use": filled_text(use, fields)})


def _added_parts(firmware: Firmware, fields: Mapping[str, object]) -> dict[str, str]:
    def joined(suffix: str) -> str:
        return "".join(
            filled_text(f"{each.template}.{suffix}", {**fields, **each.fields})
            for each in firmware.additions
        )

    return {"added_declarations": joined("h"), "added_definitions": joined("c")}


def code_texts(firmware: Firmware, fields: Mapping[str, object]) -> dict[str, str]:
    """By path. The .c files at the top include those in kernels/."""
    name = firmware.name
    fields = {**fields, **_added_parts(firmware, fields)}
    templates = {f"{name}.c": "model.c", f"{name}_checkpoint.c": "checkpoint.c"}
    texts = {file: filled_text(template, fields) for file, template in templates.items()}
    texts |= {f"kernels/{file}": text for file, text in firmware.sources.items()}
    own_names = undefining_lines(texts.values())
    texts[f"{name}_internal.h"] = filled_text("internal.h", {**fields, "own_names": own_names})
    texts[f"{name}.h"] = filled_text("model.h", fields)
    return texts


def weights_files(firmware: Firmware, fields: Mapping[str, object]) -> Files:
    """A skeleton has none."""
    if missing_weights(firmware.spec.model.graph):
        return {}
    name, content = firmware.name, firmware.weights()
    lines = (line.encode() for line in as_c_lines(content))
    return {
        f"{name}_weights.c": itertools.chain(filled("weights.c", fields), lines, [b"};\n"]),
        f"{name}_weights.bin": [content.tobytes()],
    }
