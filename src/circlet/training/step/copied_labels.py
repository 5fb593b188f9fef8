"""Labels that repeat the model's own input ids, and so would teach it to copy them.

Hugging Face's decoders take such labels and shift them inside their loss, which no export holds.
"""

import numpy as np

from circlet.analysis.vocabulary import token_inputs
from circlet.data.samples import Arrays
from circlet.data.spool import read_rows
from circlet.ir import Array, Model
from circlet.ir.model import missing_weights
from circlet.support.errors import DataError, setting
from circlet.training.step.causality import is_causal
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.tokens import predicts_tokens

ROWS_AT_ONCE, PROBED_ROWS = 16, 4
FEWEST_TOKENS = 3
"""Labels of two values may well agree with a mask, or with token types."""


def _as_indices(labels: Array, ids: Array) -> Array | None:
    """In the shape of the ids, if there is a label or a one-hot row for each."""
    if labels.size == ids.size:
        return labels.reshape(ids.shape)
    if labels.shape[:-1] != ids.shape:
        return None
    return np.where(labels.max(-1) > 0, labels.argmax(-1), IGNORED)


def _are_copies(labels: Array, ids: Array, ignore_label: int | None) -> bool:
    if ids.size < 2 * len(ids) or labels.shape[:1] != ids.shape[:1]:
        return False
    tokens: set[float] = set()
    for start in range(0, len(ids), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        given = read_rows(ids, rows)
        wanted = _as_indices(read_rows(labels, rows), given)
        if wanted is None:
            return False
        is_kept = (wanted != IGNORED) & (wanted != ignore_label)
        if (wanted != given)[is_kept].any():
            return False
        tokens.update(np.unique(wanted[is_kept]).tolist())
    return len(tokens) >= FEWEST_TOKENS


def copied_input(network: Model, samples: Arrays, ignore_label: int | None) -> int | None:
    """The input that some labels repeat. The loss next_token shifts them itself."""
    if predicts_tokens(network):
        return None
    embedded = token_inputs(network.graph)
    for index, (tensor, ids) in enumerate(zip(network.inputs, samples.inputs, strict=True)):
        holds_ids = tensor in embedded or (tensor.dtype.kind in "iu" and not tensor.quantization)
        if holds_ids and any(_are_copies(labels, ids, ignore_label) for labels in samples.targets):
            return index
    return None


def describe_copy(network: Model, index: int) -> str:
    return f"the labels equal the input {network.inputs[index].name!r} at the same positions"


def check_is_no_decoder(network: Model, samples: Arrays, index: int) -> None:
    """For labels that repeat that input. A model that sees all positions may be an autoencoder."""
    if missing_weights(network.graph):
        return
    if is_causal(network, samples.read(slice(PROBED_ROWS)).inputs, index):
        raise DataError(
            f"{describe_copy(network, index)}, but a decoder's label is the next token. Give only "
            f"the ids and those labels with {setting('loss', 'next_token')}, which shifts them as "
            "Hugging Face does; or use labels = np.roll(labels, -1, axis=1); labels[:, -1] = -100"
        )
