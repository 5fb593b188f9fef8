"""What a model's graph does not say: how raw data becomes its inputs, and what its classes are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

Colour = Literal["rgb", "bgr", "grey"]


def can_scale(numbers: Sequence[float], is_factor: bool) -> bool:
    """Whether float32 holds them, as exported C must. A scale or a std is not 0 there either."""
    with np.errstate(over="ignore"):
        held = np.array(numbers, np.float64).astype(np.float32)
    return bool(held.size and np.isfinite(held).all() and (held.all() or not is_factor))


@dataclass(frozen=True)
class Scaling:
    """A value becomes (value * scale - mean) / std.

    Each holds one number, or one for each channel or column.
    """

    scale: tuple[float, ...] = (1.0,)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def is_like(self, other: "Scaling | None", steps: float = 0.01) -> bool:
        """Whether both make the same of any pixel, to within that many of its 255 steps."""
        if other is None:
            return False
        ends = np.array([[0.0], [255.0]])
        mine, theirs = ((ends * each.scale - each.mean) / each.std for each in (self, other))
        if 1 not in (mine.shape[1], theirs.shape[1]) and mine.shape != theirs.shape:
            return False
        return bool(np.all(abs(mine - theirs) <= steps * abs(mine[1] - mine[0]) / 255))


@dataclass(frozen=True)
class InputCard:
    """What is not known is None. A quantized input's real values are meant, never its codes."""

    pixels: Scaling | None = None
    """From a decoded picture's 0 to 255."""
    scaling: Scaling | None = None
    """From the numbers of a table or an array."""
    colour: Colour | None = None
    columns: tuple[str, ...] | None = None
    """The headers of a table's columns, in the order of the input's values."""
    label_columns: tuple[str, ...] | None = None
    """The label's header, or the targets' in the order of the outputs. Or else their numbers."""
    raw_mean: tuple[float, ...] | None = None
    raw_std: tuple[float, ...] | None = None
    """Of the numbers that `scaling` was given for. They tell raw data from scaled data."""
    window: int | None = None
    hop: int | None = None
    """The rows of a log that make a sample, and those from one sample's start to the next's."""
    sample_rate: float | None = None
    """The rows of that log in a second."""
    channels: Literal["first", "last"] | None = None
    """Whether a window's values go channel by channel, or row by row. `columns` then has one
    header for each channel."""
    raw_sizes: tuple[float, ...] | None = None
    """The root mean square of that log's raw values, and that of its quietest windows. They
    tell a log in another unit."""
    normal_labels: tuple[str, ...] | None = None
    """For an autoencoder. Samples with other labels are anomalous."""
    size: tuple[int, ...] | None = None
    """The height and width of pictures, if the input leaves them open."""
    resize: Literal["stretch", "letterbox"] | None = None
    """How a picture gets the input's size. A letterbox keeps its proportions, between grey bars."""
    frontend: str | None = None
    """From a clip of sound: the `spec` of one of `data.front_ends`."""
    tokenizer: str | None = None
    """The fingerprint of its vocabulary. The file itself lies beside the model."""
    text_columns: tuple[str, ...] | None = None
    """The fields that hold the text, or the two of a pair."""
    max_tokens: int | None = None
    truncate: bool | None = None
    """Whether a sample that is too long is cut, and not refused."""


@dataclass(frozen=True)
class Card:
    class_names: tuple[str, ...] | None = None
    """Those of the first output. A class without a name has its index."""
    inputs: tuple[InputCard, ...] = ()
    """By position, up to the last input of which anything is known."""
    threshold: float | None = None
    """A sample is anomalous if the mean of its squared differences from the output is higher."""

    def input(self, index: int) -> InputCard:
        return self.inputs[index] if index < len(self.inputs) else InputCard()

    def with_input(self, index: int, card: InputCard) -> "Card":
        inputs = [self.input(each) for each in range(max(index + 1, len(self.inputs)))]
        inputs[index] = card
        while inputs and inputs[-1] == InputCard():
            inputs.pop()
        return replace(self, inputs=tuple(inputs))

    def with_class_names(self, names: tuple[str, ...] | None) -> "Card":
        return replace(self, class_names=names)
