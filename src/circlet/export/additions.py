"""Functions that only some exports have, as the model's card says: a front end, and a score."""

import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from circlet.data.anomalies import is_autoencoder
from circlet.data.front_ends import front_end_in_c
from circlet.data.sound import Hearing
from circlet.export.c_text import float_literal, struct_initializer, wrapped
from circlet.ir import FLOAT32
from circlet.kernels import constants

if TYPE_CHECKING:
    from circlet.export.firmware import Firmware

SCORE = "anomaly score"

log = logging.getLogger("circlet")


class Addition(NamedTuple):
    name: str
    """Under which the size of its code was measured."""
    template: str
    """The stem of its parts of NAME.h and NAME.c."""
    files: tuple[str, ...]
    fields: dict[str, object]
    table_bytes: int = 0


def listening(firmware: "Firmware") -> Addition | None:
    model, signature = firmware.spec.model, firmware.signature
    front_end, first = front_end_in_c(model), signature.inputs[0]
    if front_end is None or signature.samples > 1 or first.name not in firmware.buffers.by_name:
        return None
    scaling = model.card.input(0).scaling
    Hearing(front_end, scaling).inputs(np.zeros((1, front_end.samples)))  # it must fit
    file = f"sound/{front_end.c_name}.h"
    tables = struct_initializer(front_end.tables_struct, front_end.tables)
    fields = {
        "front_end": front_end.spec,
        "sound_rate": front_end.rate,
        "sound_samples": front_end.samples,
        "sound_hop": constants.CIRCLET_SOUND_HOP,
        "sound_file": file,
        "sound_constants": wrapped(f"static const sound_tables sound_constants = {tables};"),
        "put_input": firmware.buffers.putting_lines(firmware.tables),
        "sound_input_type": first.c_type,
        "sound_input_macro": f"{firmware.prefix}_{first.name.upper()}",
        "sound_is_scaled": int(scaling is not None),
    }
    scaling_bytes = 3 * FLOAT32.itemsize * max(map(len, vars(scaling).values())) if scaling else 0
    table_bytes = front_end.table_bytes + scaling_bytes
    return Addition(front_end.name, "listening", (file, "board/listening.h"), fields, table_bytes)


def anomaly_score(firmware: "Firmware") -> Addition | None:
    model, signature = firmware.spec.model, firmware.signature
    threshold, taken = model.card.threshold, signature.inputs[0]
    if threshold is None or signature.samples > 1 or not is_autoencoder(model):
        return None
    output = next(port for port in firmware.predict.ports if port.kind == "output")
    fields = {
        "threshold": float_literal(threshold),
        "rebuilt": firmware.tables.place(firmware.predict, output.address),
        "scored_type": taken.c_type,
        "takes_codes": int(taken.dtype.itemsize == 1),
    }
    return Addition(SCORE, "anomaly", ("board/anomaly.h",), fields)


def warn_of_left_out(firmware: "Firmware") -> None:
    """Of what the card has, and firmware must do by itself."""
    card = firmware.spec.model.card
    spec = card.input(0).frontend
    if spec and not firmware.listening:
        log.warning(
            "The export has no front end, so firmware must pass what %s makes of the sound. Only "
            "mlperf-kws and micro-speech exist in C, for an input with a buffer, a clip a call",
            spec,
        )
    if card.threshold is not None and not firmware.anomaly_score:
        log.warning(
            "The export has no anomaly score, which needs an autoencoder that takes a sample a call"
        )
