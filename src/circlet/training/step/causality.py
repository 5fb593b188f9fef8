"""Whether a model's positions see the tokens after them."""

import weakref
from collections.abc import Sequence

import numpy as np

from circlet.ir import Array, Graph, Model
from circlet.ir.model import missing_weights
from circlet.ops.dynamic_range import DYNAMIC_QUANTIZE
from circlet.runtime.session import Session
from circlet.support.errors import SettingsError

PROBED_LENGTH = 8
ROUNDING = 1e-5
"""As a share of the largest score, what rounding may let through a causal mask."""
SHARED_RANGES = 0.25
"""Dynamic quantization rounds all positions by one range, so each does affect the others."""

_CAUSAL: weakref.WeakSet[Graph] = weakref.WeakSet()


def is_causal(network: Model, inputs: Sequence[Array], index: int) -> bool:
    """Whether later ids have no effect on the first half of any output with a row for each id."""
    session = Session(network, threads=1)
    ids = inputs[index].reshape(len(inputs[index]), -1)
    (count, length), half = ids.shape, ids.shape[1] // 2
    changed = ids.copy()
    changed[:, half:] = np.where(ids[:, half:] == ids.max(), ids.min(), ids.max())
    others = [*inputs[:index], changed.reshape(inputs[index].shape), *inputs[index + 1 :]]
    shares_ranges = any(node.op == DYNAMIC_QUANTIZE for node in network.graph.nodes)
    for before, after in zip(session.run(inputs), session.run(others), strict=True):
        if before.shape[:2] == (count, length):
            change = np.abs(np.subtract(before, after, dtype=np.float32))
            late = change[:, half:].max()
            allowed = SHARED_RANGES * late if shares_ranges else ROUNDING * np.abs(before).max()
            if change[:, :half].max(initial=0) <= allowed < late:
                return True
    return False


def check_is_causal(network: Model) -> None:
    """For one that takes only token ids. A cache of past keys is proof enough."""
    graph, cache = network.graph, network.source and network.source.cache
    if graph in _CAUSAL or (cache and cache.pasts) or missing_weights(graph):
        return
    (ids,), (logits,) = network.inputs, network.outputs
    shape = ids.shape[0], PROBED_LENGTH if 1 in ids.unknown_axes else ids.shape[1]
    tokens = np.random.default_rng(0).integers(logits.shape[-1] // 2, size=shape)
    if not is_causal(network, [tokens], 0):
        raise SettingsError(
            "the loss next_token needs scores that depend on earlier tokens alone, unlike those "
            f"of {network.label}; if each position sees the tokens after it, as in BERT, use "
            "cross_entropy with labels for masked tokens"
        )
    _CAUSAL.add(graph)
