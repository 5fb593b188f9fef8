"""What the tools do about a data set whose labels repeat the model's input ids."""

import logging

from circlet.data import Dataset
from circlet.data.samples import as_arrays
from circlet.ir import Model
from circlet.runtime.interface import Interface
from circlet.support.errors import DataError, named_errors, setting
from circlet.training.step.copied_labels import check_is_no_decoder, copied_input, describe_copy

log = logging.getLogger("circlet")


def check_not_copied(
    data: Dataset, network: Model, ignore_label: int | None, is_guarded: bool = False
) -> None:
    """A model that sees all positions may be an autoencoder, so only a guarded run refuses it."""
    for part in data.parts:
        try:
            samples = as_arrays(Interface(network), *part)
        except DataError:
            continue  # whoever takes the data will say what is wrong with it
        if (index := copied_input(network, samples, ignore_label)) is None:
            continue
        with named_errors(data.path):
            check_is_no_decoder(network, samples, index)
        cause = f"{data.path}: {describe_copy(network, index)}"
        if is_guarded:
            raise DataError(
                f"{cause}, which teaches the model to copy it. For a masked language model, hide "
                "the labelled tokens in the input; for a decoder, shift the labels left by one; "
                f"for an autoencoder, use {setting('keep_best', False)}"
            )
        log.warning("%s, so they ask the model only to copy it", cause)
        return
