"""How a window of rows fills a model's input: its length, and whether channels come first."""

import math
from typing import Literal, NamedTuple

from circlet.ir import Array, Model, Tensor
from circlet.ops import traits_of
from circlet.support.errors import DataError, SettingsError, setting

Order = Literal["first", "last"]
OPEN = -1
"""A side whose size the data decides."""


class Frame(NamedTuple):
    rows: int
    order: Order
    """Of the channels."""
    shape: tuple[int, ...]
    """Of a sample."""

    def filled(self, windows: Array) -> Array:
        """From [window, row, channel]."""
        ordered = windows.transpose(0, 2, 1) if self.order == "first" else windows
        return ordered.reshape(len(windows), *self.shape)


def _shape(tensor: Tensor) -> list[int]:
    sizes = [OPEN if axis in tensor.unknown_axes else n for axis, n in enumerate(tensor.shape)]
    return sizes[1:] or sizes


def sides_of(tensor: Tensor) -> list[int]:
    return [size for size in _shape(tensor) if size != 1]


def _inner_sides(model: Model, channels: int) -> list[int]:
    """A flat input that is reshaped at once shows its rows there."""
    sides, readers = sides_of(model.inputs[0]), model.graph.consumers.get(model.inputs[0], [])
    if len(sides) == 1 and len(readers) == 1 and readers[0].outputs:
        inner = sides_of(readers[0].outputs[0])
        is_reshaped = traits_of(readers[0].op).movement == "reshape"
        if is_reshaped and len(inner) == 2 and math.prod(inner) == sides[0] and channels in inner:
            return inner
    return sides


def _fitting(model: Model, channels: int) -> dict[Order, int]:
    """The rows of a window, for each order in which the input can hold so many channels."""
    sides = _inner_sides(model, channels)
    if channels < 1 or len(sides) > 2:
        return {}
    if len(sides) == 2:
        pairs: dict[Order, list[int]] = {"last": sides, "first": sides[::-1]}
        return {order: rows for order, (rows, width) in pairs.items() if width == channels}
    (size,) = sides or [1]
    if channels == 1:
        return {"last": size}
    if size == OPEN or size % channels:
        return {}
    return {"last": 1} if size == channels else dict.fromkeys(("last", "first"), size // channels)


def takes(model: Model | None, channels: int, window: int | None) -> bool:
    if model is None:
        return channels > 0
    return any(
        window is None or rows in (window, OPEN) for rows in _fitting(model, channels).values()
    )


def described_input(model: Model) -> str:
    sizes = ", ".join("any" if size == OPEN else str(size) for size in _shape(model.inputs[0]))
    return f"{model.label} takes samples of the shape [{sizes}]"


def frame_for(model: Model | None, channels: int, window: int | None, order: Order | None) -> Frame:
    """For a number of channels that the model `takes`."""
    fitting = _fitting(model, channels) if model else {order or "last": OPEN}
    if order is None and len(fitting) > 1:
        assert model
        raise DataError(
            f"{described_input(model)}, which does not show the order of {fitting['last']} rows of "
            f"{channels} channels. Give {setting('channels', 'last')} if your application feeds it "
            f"row by row (x, y, z, x, y, z), or {setting('channels', 'first')} if channel by "
            "channel. If it feeds features, such as a spectrum, save those in place of the log"
        )
    if model and order is None and window is None and len(_inner_sides(model, channels)) == 1:
        (rows_held,) = fitting.values()
        if rows_held > 1:
            raise DataError(
                f"{described_input(model)}. If those are raw rows of the log, give "
                f"{setting('window', rows_held)}. If they are features, such as a spectrum, save "
                "those in place of the log"
            )
    if order not in fitting and order is not None and channels > 1 and fitting != {"last": 1}:
        assert model
        raise SettingsError(f"{described_input(model)}, so its channels do not come {order}")
    order = order if order in fitting else next(iter(fitting))
    rows = window if fitting[order] == OPEN else fitting[order]
    if rows is None:
        raise SettingsError(
            f"say how many rows of the log make a sample, with {setting('window', ...)}"
        )
    shape = _shape(model.inputs[0]) if model else [OPEN, channels][:: 1 if order == "last" else -1]
    return Frame(rows, order, tuple(rows if size == OPEN else size for size in shape))
