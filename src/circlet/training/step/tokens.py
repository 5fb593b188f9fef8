"""A text's own tokens as targets, and the loss of a language model's logits."""

from dataclasses import replace

import numpy as np

from circlet.analysis.logits import Prediction
from circlet.analysis.tail import NEXT_TOKENS_NAME
from circlet.ir import FLOAT32, Array, Graph, Model, Shape, Tensor
from circlet.ops import Builder
from circlet.ops.dynamic_range import ROUND_TO_OWN_RANGE
from circlet.ops.reduction import fold
from circlet.runtime import arrays
from circlet.support.errors import DataError, SettingsError
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.targets import Targets

NEXT_TOKEN = "next_token"


def predicts_tokens(network: Model) -> bool:
    return network.outputs[0].name == NEXT_TOKENS_NAME


class TokenTargets(Targets):
    """They are given as the tokens themselves, and taken as the token after each position."""

    def __init__(self, sample: Shape, ignore_label: int | None) -> None:
        super().__init__("the labels", sample, sample[-1], -1, True, ignore_label)

    def take(self, array: Array, loss: str) -> Array:
        if loss != NEXT_TOKEN:
            raise SettingsError(f"a text's own tokens take the loss {NEXT_TOKEN}, not {loss}")
        if array.shape[1:] != self.sample[:1]:
            raise DataError(
                f"the labels have shape {array.shape}, but {NEXT_TOKEN} takes one for each id, "
                f"{arrays.describe_batch(self.sample[:1])}: the id again, or {IGNORED} to skip it"
            )
        following = np.full(array.shape, IGNORED, np.int64)
        following[:, :-1] = self._take_indices(array)[:, 1:]
        return following

    def check_range(self, indices: Array, may_ignore: bool = True) -> None:
        is_outside = ((indices < 0) | (indices >= self.classes)) & (indices != IGNORED)
        reason = f"the model has {self.classes:,} tokens, and {IGNORED} skips a position"
        self._refuse(indices, is_outside, reason)


def next_token(g: Builder, prediction: Prediction, target: Tensor) -> Tensor:
    logits = prediction.output
    return g.emit("token_loss", logits, g.reshape(target, (*logits.shape[:-1], 1)))


def _before_padding(g: Builder, labels: Tensor, texts: int) -> Tensor:
    """[text, position]: 1 up to the last token that is scored, and 0 after it."""
    rows = g.cast(g.reshape(labels, (texts, labels.size // texts)), FLOAT32)
    places = np.arange(rows.shape[1])
    # A label is the token of the position after its own.
    counts = g.mul(g.clamp(g.affine(rows, 1, 1), 0, 1), g.constant(places + 2))
    return g.clamp(g.sub(fold(g, counts, [-1], "maximum"), g.constant(places)), 0, 1)


def with_padding_out_of_ranges(graph: Graph, texts: int) -> Graph:
    """Dynamic quantization rounds all positions by one range, which padding would widen. Zeros
    do not. The graph's last input is the labels of that many `texts`."""
    if not any(node.op == ROUND_TO_OWN_RANGE for node in graph.nodes):
        return graph
    g, labels = Builder(), graph.inputs[-1]
    is_text = _before_padding(g, labels, texts)
    by_position = (is_text.shape, (labels.size,))
    for node in graph.nodes:
        x = node.operands[0] if node.op == ROUND_TO_OWN_RANGE else None
        # In a square, nothing shows which axis has the positions.
        if x is not None and x.shape[:-1] in by_position and x.shape[-1] != is_text.shape[1]:
            g.scope = node.output.name
            kept = g.keep(x, g.reshape(is_text, (*x.shape[:-1], 1)))
            g.nodes.append(replace(node, inputs=(kept,)))
        else:
            g.nodes.append(node)
    return g.graph(graph.inputs, graph.outputs)
