"""TensorFlow's tensor lists, which Flex files keep. Here a list is its items on a first axis."""

from collections.abc import Sequence

import numpy as np

from circlet.formats.circle.copier import Copier
from circlet.formats.circle.positions import with_block
from circlet.formats.control_flow.body import AnyStep
from circlet.ir import INT32, Node, Shape, Tensor
from circlet.ir.dtypes import dtype_named
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

PREFIXES = ("CUSTOM:FlexTensorList", "CUSTOM:TensorList")
OPERANDS = {
    "Reserve": 2,
    "FromTensor": 2,
    "GetItem": 3,
    "SetItem": 3,
    "Stack": 2,
    "Gather": 3,
    "Length": 1,
    "ElementShape": 1,
}


def list_operation(node: Node) -> str | None:
    names = (node.op.removeprefix(prefix) for prefix in PREFIXES if node.op.startswith(prefix))
    return next(names, None)


def is_blank(x: Tensor) -> bool:
    """A list that was only reserved. Its first item will decide the shape and type of all."""
    return x.packed is not None and x.origin is None


def zeros(t: Copier, shape: Shape, like: Tensor) -> Tensor:
    return t.op("FILL", t.constant(shape, INT32), t.constant(0, like.dtype))


def _integers(t: Copier, x: Tensor, meaning: str) -> list[int]:
    values = t.value(x)
    if values is None or values.dtype.kind != "i":
        raise UnsupportedError(f"the {meaning} of a tensor list depends on the data")
    return [int(value) for value in values.ravel()]


def _readable(t: Copier, items: Tensor, item_shape: Tensor, result: Tensor) -> Tensor:
    if not is_blank(items):
        return items
    sizes = _integers(t, item_shape, "shape")
    if min(sizes, default=0) < 0:
        raise UnsupportedError("it reads a tensor list whose items have no shape yet")
    return zeros(t, (*items.shape, *sizes), result)


def _set_item(t: Copier, step: AnyStep | None, items: Tensor, index: Tensor, x: Tensor) -> Tensor:
    if is_blank(items):
        items = zeros(t, (*items.shape, *x.shape), x)
    if (items.shape[1:], items.dtype) != (x.shape, x.dtype):
        raise UnsupportedError("the items of a tensor list differ in shape or type")
    require(index.size == 1, f"a tensor list has the index {index.shape}")
    if step and (t.value(index) is not None or step.counts(index)):
        return step.write(items, x, index)
    (position,) = _integers(t, index, "index")
    if not 0 <= position < items.shape[0]:
        raise UnsupportedError("it writes past the end of a tensor list")
    row = t.op("EXPAND_DIMS", x, t.constant(0, INT32))
    return with_block(t, items, row, [position, *[0] * x.rank])


def emit(t: Copier, step: AnyStep | None, node: Node, inputs: Sequence[Tensor]) -> Tensor:
    operation = list_operation(node) or ""
    if operation not in OPERANDS:
        raise UnsupportedError(f"it contains {node.op}")
    fits = len(inputs) == OPERANDS[operation] and len(node.outputs) == 1
    require(fits, f"{node.describe()} has the wrong number of tensors")
    if operation == "Reserve":
        count = _integers(t, inputs[1], "length")
        require(len(count) == 1 and count[0] >= 0, f"a tensor list has the length {count}")
        return Tensor(node.output.name, (count[0],), packed=dtype_named("VARIANT"))
    items = inputs[0]
    if not items.rank or (items.packed and not is_blank(items)):
        raise UnsupportedError("it reads a tensor list that is made elsewhere")
    if operation == "FromTensor":
        return items
    if operation == "Length":
        return t.constant(items.shape[0], INT32)
    if operation == "ElementShape":
        if is_blank(items):
            raise UnsupportedError("it reads a tensor list whose items have no shape yet")
        return t.constant(np.array(items.shape[1:]), node.output.dtype)
    if operation == "SetItem":
        return _set_item(t, step, *inputs)
    items = _readable(t, items, inputs[-1], node.output)
    return items if operation == "Stack" else t.op("GATHER", items, inputs[1], axis=0)
