"""Writes formats/onnx/signatures.json from the schemas of the installed `onnx` package.

Usage: python tools/generate_onnx_signatures.py
"""

import json
from collections import defaultdict
from typing import Any

import onnx

from circlet.formats.onnx.signatures import TABLE, Signature

MOST_OUTPUTS_TRIED = 8


def most_outputs(schema: onnx.defs.OpSchema) -> int:
    """Some operators allow only certain counts, which only the checker tells."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": schema.since_version}
    for count in range(schema.min_output, min(schema.max_output, MOST_OUTPUTS_TRIED) + 1):
        node = onnx.helper.make_node(schema.name, ["x"] * schema.min_input, ["y"] * count)
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            if "output size" in str(error):
                return count - 1
    return schema.max_output


def signature_of(schema: onnx.defs.OpSchema) -> Signature | None:
    if schema.deprecated:
        return None
    attributes = sorted(schema.attributes.items())
    return Signature(
        inputs=(schema.min_input, schema.max_input),
        outputs=(schema.min_output, most_outputs(schema)),
        attributes={name: each.type.name for name, each in attributes},
        required=[name for name, each in attributes if each.required],
    )


def table_text() -> str:
    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    operators: dict[str, list[Any]] = defaultdict(list)
    for schema in sorted(schemas, key=lambda each: (each.name, each.since_version)):
        versions, signature = operators[schema.name], signature_of(schema)
        if not versions or versions[-1][1] != signature:
            versions.append((schema.since_version, signature))
    lines = ",\n".join(f'"{name}": {json.dumps(each)}' for name, each in operators.items())
    return f'{{"newest": {onnx.defs.onnx_opset_version()}, "operators": {{\n{lines}\n}}}}\n'


if __name__ == "__main__":
    TABLE.write_text(table_text())
