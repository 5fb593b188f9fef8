"""What the rest of Circlet may know about an operator.

Each operator states its traits where it is registered. Analyses, rewrites and quantization ask for
a trait, so that they take in a new operator without naming it. Every default claims nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Role = Literal["weight", "bias"]

Movement = Literal[
    "reshape",  # the same values in the same order
    "transpose",  # whole axes change places
    "reorder",  # values change places along their axes
    "cut",  # parts of one input
    "join",  # all its inputs, side by side
    "regroup",  # blocks of values go from one axis to another
    "repeat",
    "pad",
    "gather",  # values that indices pick
]
Linear = Literal["product", "convolution", "depthwise", "lookup"]
Scaling = Literal[
    "same",  # runtimes take its real inputs and outputs to have one scale and zero point
    "own",  # its output may have any
    "either",  # as "own", but where a file gives it its input's, a runtime may count on that
]
IntegerForm = Literal["layer", "arithmetic", "pool", "mean", "rescale", "table", "pad", "lstm"]

NONNEGATIVE = (0.0, math.inf)


class LayerInputs(NamedTuple):
    """Positions among an operator's inputs."""

    data: int
    weights: int
    bias: int


@dataclass(frozen=True, kw_only=True)
class Traits:
    # Its inputs.
    data_input: int = 0
    """The input that it works on, if the others only say how."""
    roles: Mapping[int, Role] = field(default_factory=dict)
    """The inputs that are a layer's parameters."""
    linear: Linear | None = None
    """How it applies a matrix, filter or table, which may be a fixed transform and not learned."""
    channel_axis: int | None = None
    """The axis of its one weight that makes the output's last axis, to which its bias is added.
    Such a layer takes in scales and shifts, and is quantized with a scale for each channel."""
    learned_operands: Literal["first", "all"] | None = None
    """Where it computes a weight, which operands hold learned values and not their norms."""
    pole: int | None = None
    """The input at whose zero it may have no finite value or slope."""
    has_mild_pole: bool = False
    """Near that zero its values stay moderate, as a logarithm's do and an inverse's do not."""
    reads_shape: bool = False
    """Only its input's shape matters."""
    reads_complex: bool = False
    """It makes real numbers of complex ones."""

    # Its axes.
    movement: Movement | None = None
    """How it moves data, if it computes nothing."""
    is_elementwise: bool = False
    ignores_order: bool = False
    """It is elementwise but for statistics of the whole tensor, which no transpose changes."""
    reduces: bool = False
    """It combines the values along the axes that an input names."""
    sums: bool = False
    """It reduces by a sum or a mean, as the statistics of a normalization do."""
    pools: bool = False
    """It gives the mean or the largest of each channel's values under a window."""
    resizes: bool = False
    """It gives each channel of an image at another height and width."""
    axis_inputs: tuple[int, ...] = ()
    """The constant inputs that name the axes it works along. It treats all others alike."""
    per_axis_inputs: tuple[int, ...] = ()
    """The constant inputs with an entry for each axis."""
    works_along: tuple[int, ...] = ()
    """The axes along which it always mixes values."""

    # Its values.
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """Of its output, whatever the input."""
    keeps_nonnegative: bool = False
    """Data that is never negative stays so."""
    unbounds: bool = False
    """It turns probabilities or other bounded values into scores of any sign."""
    selects: bool = False
    """Each value that it gives is the largest or nearest of some of its input's."""
    gives_complex: bool = False
    """It makes complex numbers of real ones."""
    widens: bool = False
    """It gives its input's values in a wider type."""
    rounds: bool = False
    """It gives its input's values on the grid of its output."""
    casts: bool = False
    """It gives its input's values as another kind of number, such as integers for floats."""
    arithmetic: Literal["shift", "scale", "bound"] | None = None
    """What it does to its data, where its other input is a constant."""
    takes_root: bool = False
    """It can turn a variance into a deviation, or into the inverse of one."""
    has_slope_at_zero: bool = False
    """A finite one that is not zero, so a layer before it can learn from zero weights.
    Arithmetic, pools, softmaxes and moves need not say so."""
    is_softmax: bool = False
    """It normalizes scores along the last axis."""
    squashes: bool = False
    """It turns logits into probabilities."""
    chooses: bool = False
    """It gives the index of the best score."""
    seeks_least: bool = False
    """To it, the lowest score is the best."""
    shortlists: bool = False
    """It keeps a few of its candidates, by their scores."""
    fills_up: bool = False
    """In its file the data decides how many rows it gives. Here rows of -1 follow those."""
    applies_activation: bool = False
    """Every runtime applies a clamp that is fused into it."""

    # In int8.
    scaling: Scaling | None = None
    """None where runtimes have no int8 kernel, unless the other traits imply one."""
    output_grid: tuple[float, int] | None = None
    """The scale and zero point that runtimes prescribe for its int8 output."""
    integer_form: IntegerForm | None = None
    """How `quant.integer` computes it exactly. What `copies` needs none. Without one, any other
    operator runs through float32."""
    stays_float: str | None = None
    """Why quantizing a model leaves it in float32, although LiteRT has an int8 kernel."""

    @property
    def layer_inputs(self) -> LayerInputs | None:
        """For a layer with a `channel_axis`."""
        if self.channel_axis is None:
            return None
        positions = {role: index for index, role in self.roles.items()}
        return LayerInputs(self.data_input, positions["weight"], positions["bias"])

    @property
    def role_per_channel(self) -> Role | None:
        """What a constant with a value for each channel is, in a spelled-out normalization."""
        if self.arithmetic == "shift":
            return "bias"
        return "weight" if self.arithmetic == "scale" and self.pole is None else None

    @property
    def changes_layout(self) -> bool:
        """It gives all of its input under other axes, which can be followed through it."""
        return self.movement in ("reshape", "transpose")

    @property
    def rearranges(self) -> bool:
        """Its outputs are its data or parts of it, so a weight is still a weight after it."""
        return self.widens or self.changes_layout or self.movement in ("reorder", "cut")

    @property
    def changes_precision(self) -> bool:
        """It gives its input's real values, but for rounding."""
        return self.widens or self.rounds

    @property
    def copies(self) -> bool:
        """Every value that it gives is a copy, from a place that constants decide."""
        return self.movement not in (None, "pad", "gather")

    @property
    def keeps_values(self) -> bool:
        """It makes no new values, so what lies on a grid stays on it."""
        return self.movement is not None or self.selects

    @property
    def is_never_negative(self) -> bool:
        return self.bounds[0] >= 0

    @property
    def shares_scale(self) -> bool:
        return self.scaling == "same" or self.keeps_values

    @property
    def rescales(self) -> bool:
        """The scale of its output is never tied to that of an input."""
        return self.scaling == "own" or self.channel_axis is not None or bool(self.output_grid)

    @property
    def has_int8_kernel(self) -> bool:
        return self.scaling is not None or self.shares_scale or self.rescales
