"""Labels that repeat the model's own input ids, and so would teach it to copy them.

Hugging Face's decoders take such labels and shift them inside their loss, which no export holds.
"""

import logging

import numpy as np

from circlet.analysis.vocabulary import token_inputs
from circlet.data import Dataset
from circlet.data.dataset import IGNORED
from circlet.data.samples import Arrays, as_arrays
from circlet.data.spool import read_rows
from circlet.ir import Array, Model
from circlet.runtime.interface import Interface
from circlet.support.errors import DataError, setting
from circlet.training.step.causality import is_causal
from circlet.training.step.tokens import predicts_tokens

ROWS_AT_ONCE = 16
FEWEST_TOKENS = 3
"""Labels of two values may well agree with a mask, or with token types."""

log = logging.getLogger("circlet")


def _as_indices(labels: Array, ids: Array) -> Array | None:
    """In the shape of the ids, if there is a label or a one-hot row for each."""
    if labels.size == ids.size:
        return labels.reshape(ids.shape)
    if labels.shape[:-1] != ids.shape:
        return None
    return np.where(labels.max(-1) > 0, labels.argmax(-1), IGNORED)


def _are_copies(labels: Array, ids: Array, ignore_label: int | None) -> bool:
    if ids.size < 2 * len(ids) or len(labels) != len(ids):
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


def _copied_input(
    data: Dataset, network: Model, ignore_label: int | None
) -> tuple[Arrays, int] | None:
    """The first part whose labels repeat an input, and which input that is."""
    embedded = token_inputs(network.graph)
    candidates = [
        index
        for index, tensor in enumerate(network.inputs)
        if tensor in embedded or (tensor.dtype.kind in "iu" and not tensor.quantization)
    ]
    for part in data.parts if candidates else ():
        try:
            samples = as_arrays(Interface(network), *part)
        except DataError:
            continue  # whoever takes the data will say what is wrong with it
        for index in candidates:
            ids = samples.inputs[index]
            if any(_are_copies(labels, ids, ignore_label) for labels in samples.targets):
                return samples, index
    return None


def check_not_copied(
    data: Dataset, network: Model, ignore_label: int | None, is_guarded: bool = False
) -> None:
    """A model that sees all positions may be an autoencoder, so only a guarded run refuses it."""
    if predicts_tokens(network):
        return  # that loss shifts them
    found = _copied_input(data, network, ignore_label)
    if found is None:
        return
    samples, index = found
    name = network.inputs[index].name
    cause = f"{data.path}: the labels equal the input {name!r} at the same positions"
    if is_causal(network, samples.read(slice(ROWS_AT_ONCE // 4)).inputs, index):
        raise DataError(
            f"{cause}, but a decoder's label is the next token. Give only the ids and those labels "
            f"with {setting('loss', 'next_token')}, which shifts them as Hugging Face does; or use "
            "labels = np.roll(labels, -1, axis=1); labels[:, -1] = -100"
        )
    if not is_guarded:
        log.warning("%s, so they ask the model only to copy it", cause)
        return
    raise DataError(
        f"{cause}, which teaches the model to copy it. For a masked language model, hide the "
        "labelled tokens in the input; for a decoder, shift the labels left by one; for an "
        f"autoencoder, use {setting('keep_best', False)}"
    )
