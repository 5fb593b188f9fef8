"""What each input of a model for text holds, and whether the model scores tokens."""

import re
from typing import NamedTuple

from circlet.analysis.vocabulary import is_vocabulary, token_inputs
from circlet.ir import Graph
from circlet.ir.tensor import is_integer

# No graph says that a mask is one, but all exporters keep the names of these arguments.
NAMES = {
    "mask": re.compile("mask", re.IGNORECASE),
    "positions": re.compile("position|(^|_)pos($|[_:])", re.IGNORECASE),
    "segments": re.compile("type|segment", re.IGNORECASE),
}


class TextInputs(NamedTuple):
    """Places among the model's inputs, each of which is [batch, positions]."""

    ids: int
    vocabulary: int
    """The rows of the table that the ids pick from."""
    length: int | None
    """The number of positions, if the file fixes it."""
    mask: int | None = None
    """1 for a token, and 0 for padding."""
    positions: int | None = None
    segments: int | None = None


def text_inputs(graph: Graph) -> TextInputs | None:
    """None unless one input holds token ids, and all the others follow from those."""
    tables = token_inputs(graph)
    roles: dict[str, int] = {}
    for index, tensor in enumerate(graph.inputs):
        named = (role for role, pattern in NAMES.items() if pattern.search(tensor.name))
        role = next(named, "ids") if len(graph.inputs) > 1 else "ids"
        if role in roles:
            return None
        roles[role] = index
    ids = graph.inputs[roles["ids"]] if "ids" in roles else None
    if ids is None or ids not in tables or ids.rank != 2 or not is_integer(ids):
        return None
    if any(tensor.shape[-1:] != ids.shape[-1:] for tensor in graph.inputs):
        return None
    length = None if 1 in ids.unknown_axes else ids.shape[1]
    return TextInputs(vocabulary=tables[ids], length=length, **roles)


def scores_tokens(graph: Graph) -> bool:
    """Whether its first output is [batch, positions, vocabulary], as a language model's is."""
    inputs = text_inputs(graph)
    if inputs is None or graph.outputs[0].rank != 3:
        return False
    *leading, classes = graph.outputs[0].shape
    return tuple(leading) == graph.inputs[inputs.ids].shape and is_vocabulary(graph, classes)


def scores_last_token(graph: Graph) -> bool:
    """Whether its first output scores the vocabulary just once, which is enough to generate."""
    if text_inputs(graph) is None or scores_tokens(graph):
        return False
    shape = graph.outputs[0].shape
    return len(shape) > 1 and shape[1:-1] in ((), (1,)) and is_vocabulary(graph, shape[-1])
