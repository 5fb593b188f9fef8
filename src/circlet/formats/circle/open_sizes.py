"""Fixing a graph's open sizes for a file, where its translation has put them into constants."""

import logging
from dataclasses import replace

from circlet.formats.circle.document import document_of
from circlet.ir import Graph, Model
from circlet.ir.loop import has_loops
from circlet.support.errors import UnsupportedError, setting

log = logging.getLogger("circlet")


def _may_be_time(model: Model) -> bool:
    """An open first axis may count a loop's steps, whose one step was then unrolled."""
    document = document_of(model)
    called = (node.op for node in document.flow.graph.nodes) if document and document.flow else ()
    return "WHILE" in called and not has_loops(model.graph)


def with_fixed_sizes(model: Model) -> Graph:
    """A batch was translated with the size 1, and any other axis with an arbitrary one."""
    open_inputs = [tensor for tensor in model.inputs if tensor.unknown_axes]
    is_conversion = document_of(model) is None
    for tensor in open_inputs:
        if (tensor.unknown_axes, tensor.shape[0]) != ((0,), 1) or _may_be_time(model):
            sizes = ("N" if i in tensor.unknown_axes else n for i, n in enumerate(tensor.shape))
            shape = f"{tensor.name}={','.join(map(str, sizes))}"
            problem = (
                f"cannot convert {model.label}: input {tensor.name!r} has axes of unknown size"
                if is_conversion
                else f"cannot rewrite {model.label}: its loops or branches depend on the unknown "
                f"sizes of input {tensor.name!r}"
            )
            means = setting("input_shapes", shape, "circlet.with_input_shapes")
            raise UnsupportedError(f"{problem}; fix them with {means}")
    for tensor in open_inputs:
        level = logging.INFO if is_conversion else logging.WARNING
        log.log(level, "The first axis of input %r is now fixed at 1", tensor.name)
    open_tensors = [tensor for tensor in model.graph.tensors if tensor.unknown_axes]
    return model.graph.with_tensors({t: replace(t, unknown_axes=()) for t in open_tensors})
