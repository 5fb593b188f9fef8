"""Whether constant masks only hide the future, and perhaps the distant past."""

import numpy as np

from circlet.ir import Array, Tensor
from circlet.ops import Builder, traits_of
from circlet.ops.reference import evaluate_node

HIDING_BIAS = -1e4
"""The mildest that exporters use. It leaves a weight of exactly 0."""
BAND_VALUES = 1 << 16
"""A mask is evaluated so much at a time, since all of it would grow with the square."""


class _Unknown(Exception):
    """It depends on the data, on a variable or on an offline weight."""


class CausalMasks:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self._digests: dict[Tensor, bytes] = {}
        self._windows: dict[tuple[bytes, bytes, int, int], int | None] = {}

    def window(self, bias: Tensor, keep: Tensor | None, queries: int, keys: int) -> int | None:
        """How many keys a query sees, up to its own. None for any other masks."""
        if keys < queries:
            return None
        try:
            key = self._digest(bias), self._digest(keep) if keep else b"", queries, keys
            if key not in self._windows:  # each layer has its own spelling of the same mask
                self._windows[key] = self._found(bias, keep, queries, keys)
        except (_Unknown, RecursionError):
            return None
        return self._windows[key]

    def _digest(self, tensor: Tensor) -> bytes:
        import hashlib

        if tensor not in self._digests:
            digest = hashlib.sha256(f"{tensor.shape} {tensor.dtype}".encode())
            if tensor.data is not None:
                digest.update(tensor.data.tobytes())
            elif node := self._g.producer(tensor):
                digest.update(f"{node.op} {node.attrs}".encode())
                digest.update(b"".join(map(self._digest, node.operands)))
            else:
                raise _Unknown
            self._digests[tensor] = digest.digest()
        return self._digests[tensor]

    def _found(self, bias: Tensor, keep: Tensor | None, queries: int, keys: int) -> int | None:
        height, window = max(BAND_VALUES // keys, 1), 0
        for stop in range(queries, 0, -height):
            band = range(max(stop - height, 0), stop)
            added = self._rows(bias, band, {})
            is_seen = (added == 0) & (self._rows(keep, band, {}) != 0 if keep else True)
            if not (is_seen | (added <= HIDING_BIAS)).all():
                return None
            window = window or int(is_seen[..., -1, :].sum(-1).max())
            ages = np.array(band)[:, None] + (keys - queries) - np.arange(keys)
            if not window or (is_seen != ((ages >= 0) & (ages < window))).any():
                return None
        return window

    def _rows(self, tensor: Tensor, band: range, known: dict[Tensor, Array]) -> Array:
        """Those rows of it, or all of it if it broadcasts along them."""
        if tensor not in known:
            known[tensor] = self._computed_rows(tensor, band, known)
        return known[tensor]

    def _computed_rows(self, tensor: Tensor, band: range, known: dict[Tensor, Array]) -> Array:
        has_rows = tensor.rank >= 2 and tensor.shape[-2] > 1
        node = self._g.producer(tensor) if has_rows and tensor.size > BAND_VALUES else None
        if node:
            shape = (*tensor.shape[:-2], len(band), tensor.shape[-1])
            if node.op == "broadcast":
                return np.broadcast_to(self._rows(node.operands[0], band, known), shape)
            if node.op == "reshape" and node.operands[0].shape[-2:] == tensor.shape[-2:]:
                return self._rows(node.operands[0], band, known).reshape(shape)
            if traits_of(node.op).is_elementwise or node.op == "retype":
                arrays = [self._rows(operand, band, known) for operand in node.operands]
                return np.asarray(evaluate_node(node, arrays), tensor.dtype)
        values = self._g.value(tensor)
        if values is None:
            raise _Unknown
        return values[..., band.start : band.stop, :] if has_rows else values
