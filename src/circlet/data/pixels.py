"""The range that a model wants a picture's pixels in, and the evidence for it."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from circlet.analysis.layers import stored_weight
from circlet.data.answers import (
    PROBED,
    Probe,
    best_places,
    confusion,
    is_far_better,
    share_right,
    shows_skill,
)
from circlet.data.dataset import Dataset
from circlet.data.preprocessing import applied, on_grid, scaling_of, spelled
from circlet.formats.class_names import class_count
from circlet.ir import Array, Graph, Model, Node, Scaling, Tensor
from circlet.ir.model import missing_weights
from circlet.ir.storage import real_pieces, real_values
from circlet.ops.reference import evaluate
from circlet.ops.registry import layer_operands, traits_of
from circlet.passes.expansion import expand
from circlet.quant.fixed_point import real_limits
from circlet.support.errors import DataError, SettingsError, setting

WHITE = 255
RANGES = {
    "0..1": scaling_of(1 / WHITE),
    "-1..1": scaling_of(2 / WHITE, 1),
    "0..255": Scaling(),
    "imagenet": scaling_of(1 / WHITE, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
CHANNELS = (1, 3, 4)
USUAL_LIMITS = ((0, 1), (-1, 1), (0, 255), (-128, 127))
RANGE_SLACK = 0.02
LEAST_SPAN = 16
"""Of pixels that count in whole numbers. Less is taken for normalized ones."""
LEAST_LEAD = 0.2
"""The share of the samples that one range must be ahead by."""
FAINT_FILTERS, FEWEST_FILTERS, STANDARD_ERRORS = 0.05, 8, 2.5

log = logging.getLogger("circlet")


class Layout(NamedTuple):
    height: int
    width: int
    channels: int
    is_channels_first: bool


class PixelRange(NamedTuple):
    scaling: Scaling
    reason: str

    def announce(self) -> None:
        log.info("Reading pixels as %s, %s", range_name(self.scaling), self.reason)


def picture_layout(tensor: Tensor) -> Layout | None:
    shape = tensor.shape[1:] if tensor.rank != 3 else (*tensor.shape[1:], 1)
    is_series = (
        tensor.rank == 3 and not any(tensor.unknown_axes) and min(shape[:2]) <= max(CHANNELS)
    )
    if len(shape) != 3 or is_series or not {shape[0], shape[2]}.intersection(CHANNELS):
        return None
    if shape[2] not in CHANNELS or 3 in tensor.unknown_axes:
        return Layout(shape[1], shape[2], shape[0], True)
    return Layout(shape[0], shape[1], shape[2], False)


def named_range(name: object) -> Scaling:
    key = "".join(str(name).lower().replace("\N{MINUS SIGN}", "-").split())
    if key not in RANGES:
        raise SettingsError(f"{setting('pixels')} takes {', '.join(RANGES)}, not {name!r}")
    return RANGES[key]


def black_and_white(scaling: Scaling) -> Array:
    """[2, channel]"""
    channels = max(map(len, vars(scaling).values()))
    return applied(scaling, np.repeat([[0], [WHITE]], channels, 1))


def is_same_range(one: Scaling, other: Scaling) -> bool:
    """Within a level or two, as dividing by 255 and by 256 are."""
    return one.is_like(other, steps=2.5)


def range_name(scaling: Scaling) -> str:
    names = (name for name, usual in RANGES.items() if is_same_range(scaling, usual))
    return next(names, spelled(scaling))


def _of_grid(tensor: Tensor, channels: int) -> Scaling:
    low, high = (float(limits[0]) for limits in real_limits(tensor))
    ends = black_and_white(RANGES["imagenet"])
    slack = RANGE_SLACK * (high - low)
    if channels == 3 and abs(low - ends.min()) < slack and abs(high - ends.max()) < slack:
        return RANGES["imagenet"]
    for black, white in USUAL_LIMITS:
        slack = RANGE_SLACK * (white - black)
        if low >= black - slack and high <= white + slack and high - low > LEAST_SPAN * (white > 1):
            if low > black + slack or high < white - slack:  # it was calibrated on dull images
                low, high = black, white
            break
    return scaling_of((high - low) / WHITE, -low)


def _first_steps(graph: Graph) -> Iterator[tuple[Node, Tensor]]:
    """The nodes that the input passes through alone, with what each reads, but for mere moves."""
    tensor = graph.inputs[0]
    while (node := graph.sole_consumer(tensor)) and len(node.outputs) == 1:
        traits = traits_of(node.op)
        if not (traits.movement or traits.widens):
            yield node, tensor
        tensor = node.output


def _of_normalization(graph: Graph) -> Scaling | None:
    """The one range that the graph's first shifts and scales turn into a usual one."""
    names = ("0..1", "0..255")
    ends = np.concatenate([black_and_white(RANGES[name]) for name in names])
    given = ends
    for node, x in _first_steps(graph):
        constants = [stored_weight(graph, each) for each in node.operands if each is not x]
        is_affine = traits_of(node.op).arithmetic in ("shift", "scale") and len(constants) == 1
        if not is_affine or not constants[0] or constants[0].size not in CHANNELS:
            break
        values = real_values(constants[0]).reshape(1, -1)
        if len({values.size, ends.shape[1]} - {1}) > 1:
            break
        ends = _after(node, x, ends, values)
    for name, before, (black, white) in zip(
        names, given.reshape(2, 2), ends.reshape(2, 2, -1), strict=True
    ):
        span = white - black
        with np.errstate(all="ignore"):
            zero = -black / span
        is_centred = ((zero > 0.1) & (zero < 0.6)).all()
        is_usual_span = ((span > 0.98) & (span < 8)).all() or np.allclose(span, WHITE, rtol=0.01)
        is_rescaled = not black.any() and np.allclose(span, WHITE / before[1], rtol=0.01)
        if (is_centred and is_usual_span) or is_rescaled:
            return RANGES[name]
    return None


def _after(node: Node, x: Tensor, values: Array, constant: Array) -> Array:
    arrays = np.broadcast_arrays(*(values if each is x else constant for each in node.operands))
    operands = tuple(Tensor(each.name, arrays[0].shape) for each in node.operands)
    plain = Node(node.op, operands, (Tensor("ends", arrays[0].shape),), node.attrs)
    graph = expand(Graph(operands, plain.outputs, (plain,)))
    return evaluate(graph, dict(zip(graph.inputs, arrays, strict=True)))[0]


def _has_filters_for_bytes(graph: Graph) -> bool:
    """A normalization that is folded into the first layer leaves its mark there.

    For pixels up to 255, the filters are a hundred times fainter than usual, and the biases take
    away their response to a middling grey. Nothing as clear tells the other ranges apart.
    """
    node, x = next(_first_steps(graph), (None, None))
    operands = layer_operands(node) if node else None
    if not node or not operands or operands[0] is not x:
        return False
    weight, bias = (stored_weight(graph, each) for each in operands[1:])
    if not weight or not bias or weight.shape != operands[1].shape or bias.size < FEWEST_FILTERS:
        return False
    biases = real_values(bias).ravel().astype(np.float64)
    filters = np.moveaxis(real_values(weight), traits_of(node.op).channel_axis or 0, 0)
    if len(filters) != len(biases):
        return False
    filters = filters.reshape(len(biases), -1).astype(np.float64)
    sums = filters.sum(1)
    if not sums.any() or not np.median(np.linalg.norm(filters, axis=1)) < FAINT_FILTERS:
        return False
    grey = -(sums @ biases) / (sums @ sums)
    error = np.linalg.norm(biases + grey * sums) / np.sqrt((len(sums) - 1) * (sums @ sums))
    return bool(max(WHITE / 5, STANDARD_ERRORS * error) < grey < WHITE * 4 / 5)


def stated_range(model: Model, channels: int) -> PixelRange | None:
    """What the model's card or its graph says."""
    tensor = on_grid(model.inputs[0], model.graph)
    if stored := model.card.input(0).pixels:
        return PixelRange(stored, "as the model's card says")
    if tensor.quantization:
        return PixelRange(_of_grid(tensor, channels), "to suit the quantized input")
    if tensor.dtype.kind != "f":
        return PixelRange(RANGES["0..255"], "since the input takes whole numbers")
    if not missing_weights(model.graph) and (scaling := _of_normalization(model.graph)):
        return PixelRange(scaling, "since the model normalizes them itself")
    return None


def _by_answers(data: Dataset, model: Model, layout: Layout) -> PixelRange | None:
    probe = Probe.of(data, model, most=PROBED)
    if probe is None:
        return None
    axis, is_right = -3 if layout.is_channels_first else -1, {}
    for name, scaling in RANGES.items():
        if len(scaling.mean) not in (1, layout.channels):
            continue
        answers, labels = probe.answers(partial(applied, scaling, channel_axis=axis)), probe.labels
        if answers is None:
            return None
        if data.is_order_assumed:
            labels = best_places(confusion(labels, answers, class_count(model)))[labels]
        is_right[name] = labels == answers
    shares = {name: share_right(probe.labels, each) for name, each in is_right.items()}
    best, *others = sorted(shares, key=lambda name: -shares[name])
    lead = shares[best] - shares[others[0]]
    if lead < LEAST_LEAD or not shows_skill(probe.labels, is_right[best]):
        return None
    if not all(is_far_better(is_right[best], is_right[other]) for other in others):
        return None
    reason = f"since the model then gets {shares[best]:.0%} right, and else {shares[others[0]]:.0%}"
    return PixelRange(RANGES[best], f"{reason} at most")


def _has_learned_nothing(model: Model) -> bool:
    pieces = (piece for weight in model.parameters.values() for piece in real_pieces(weight))
    return bool(model.parameters) and not any(piece.any() for piece in pieces)


def evident_range(data: Dataset, model: Model, layout: Layout) -> PixelRange:
    """For data whose pixels still run from 0 to 255, and whose labels are indices."""
    if found := stated_range(model, layout.channels):
        return found
    if not missing_weights(model.graph):
        if _has_learned_nothing(model):
            return PixelRange(RANGES["0..1"], "since the model has learned no other range")
        if found := _by_answers(data, model, layout):
            return found
        if _has_filters_for_bytes(model.graph):
            return PixelRange(RANGES["0..255"], "since the first layer's weights are made for that")
    raise DataError(
        f"{data.path} holds pictures, and nothing tells which range of pixels {model.label} takes; "
        f"give the one that your application uses with {setting('pixels', ...)} "
        f"({', '.join(RANGES)}), or with {setting('scale')}, {setting('mean')} and {setting('std')}"
    )
