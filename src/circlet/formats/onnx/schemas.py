"""What the compiled part of the `onnx` package knows: operators' schemas, checks and shapes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from circlet.formats.onnx import package
from circlet.formats.onnx.messages import (
    IR_VERSION,
    AttributeProto,
    ModelProto,
    NodeProto,
    make_node,
)

Schema = Any
"""An OpSchema."""

OPSET_OF_OLDEST_PACKAGE = 21


@functools.cache
def _compiled() -> Any:
    return package.part(package.COMPILED)


@contextlib.contextmanager
def value_errors() -> Iterator[None]:
    """ONNX's own errors become ValueErrors, which can be caught without loading their module."""
    try:
        yield
    except (
        _compiled().checker.ValidationError,
        _compiled().shape_inference.InferenceError,
    ) as error:
        raise ValueError(str(error)) from None


def newest_opset() -> int:
    return int(_compiled().defs.schema_version_map()[""][1])


def knows_opset(opset: int) -> bool:
    return opset <= OPSET_OF_OLDEST_PACKAGE or opset <= newest_opset()


def find_schema(op_type: str, opset: int, domain: str) -> Schema | None:
    try:
        return _compiled().defs.get_schema(op_type, opset, domain)
    except _compiled().defs.SchemaError:
        return None


def default_attributes(schema: Schema) -> list[AttributeProto]:
    attributes = schema.attributes.values()
    if all(hasattr(each, "_default_value") for each in attributes):
        defaults = [AttributeProto.FromString(each._default_value) for each in attributes]
    else:
        import onnx.defs  # noqa: F401  # it gives the compiled class its public property

        defaults = [each.default_value for each in attributes]
    return [each for each in defaults if each.name]


def _context(opsets: Mapping[str, int]) -> Any:
    context = _compiled().checker.CheckerContext()
    context.ir_version = IR_VERSION
    context.opset_imports = {**opsets}
    return context


def _check_directly(node: NodeProto, context: Any) -> None:
    checker = _compiled().checker
    checker.check_node(node.SerializeToString(), context, checker.LexicalScopeContext())


@functools.cache
def _checker() -> Callable[[NodeProto, Any], None]:
    """The compiled function's arguments are not promised, so a sound node tries them first."""
    try:
        _check_directly(make_node("Relu", ["x"], ["y"]), _context({"": newest_opset()}))
    except (AttributeError, TypeError):
        import onnx.checker

        return onnx.checker.check_node
    return _check_directly


def check_node(node: NodeProto, opsets: Mapping[str, int]) -> None:
    with value_errors():
        _checker()(node, _context(opsets))


def with_inferred_shapes(model: ModelProto) -> ModelProto:
    import onnx  # only a node that cannot be translated needs it

    with value_errors():
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
