"""A text's own tokens as targets, and the loss of a language model's logits."""

import numpy as np

from circlet.analysis.logits import Prediction
from circlet.analysis.tail import NEXT_TOKENS_NAME
from circlet.ir import Array, Model, Shape, Tensor
from circlet.ops import Builder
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
