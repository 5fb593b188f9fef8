"""The translation of release 0.1.0, by which its checkpoints know a model and count its layers.

It unrolled recurrent layers, folded the arrays in branches as it does any constant, took a
decoder's past as an input, and ignored `keepdims` where a SplitToSequence has a size.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import GraphProto

MOST_UNROLLED = 10_000
_IS_IN_EFFECT = ContextVar("is_version_1", default=False)


@contextlib.contextmanager
def as_in_version_1() -> Iterator[None]:
    token = _IS_IN_EFFECT.set(True)
    try:
        yield
    finally:
        _IS_IN_EFFECT.reset(token)


def is_version_1() -> bool:
    return _IS_IN_EFFECT.get()


def has_changed_operators(graph: GraphProto) -> bool:
    nodes = protos.nested_nodes(graph.node)
    splits = any(protos.is_standard(node, "SplitToSequence") for node in nodes)
    return splits or bool(protos.inner_weights(graph))
