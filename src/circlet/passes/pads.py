"""Merging pads into the windows that follow them, and into each other."""

from typing import NamedTuple

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Tensor
from circlet.ops import traits_of
from circlet.ops.activation import activation_of
from circlet.ops.window import Window
from circlet.passes.editor import Editor, Pass, only_moves, sweeping
from circlet.support.errors import ModelError

PADS = ("PAD", "PADV2")
# AVERAGE_POOL_2D is absent: it divides by the number of values that are not padding.
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
LOWEST_FLOAT = float(np.finfo(np.float32).min)

LOOK_BACK = 8


class _Padding(NamedTuple):
    x: Tensor
    amounts: Array
    """Before and after, for each axis."""
    fill: float


def _as_padding(e: Editor, node: Node | None) -> _Padding | None:
    if node is None or node.op not in PADS or len(node.operands) < 2 or not only_moves(node):
        return None
    x, amounts = node.operands[0], e.value(node.operands[1])
    fill = e.scalar(node.operands[2]) if len(node.operands) > 2 else 0.0
    if amounts is None or amounts.shape != (x.rank, 2) or (amounts < 0).any() or fill is None:
        return None
    return _Padding(x, amounts, fill)


def _padding_before(e: Editor, node: Node) -> _Padding | None:
    if not node.inputs or len(node.outputs) != 1:
        return None
    return _as_padding(e, e.producer(node.inputs[0]))


def _is_never_negative(e: Editor, x: Tensor) -> bool:
    for _ in range(LOOK_BACK):
        node = e.producer(x)
        if node is None or not node.operands:
            return False
        traits, activation = traits_of(node.op), traits_of(activation_of(node))
        if traits.is_never_negative or (traits.applies_activation and activation.is_never_negative):
            return True
        if not traits.keeps_nonnegative:
            return False
        x = node.operands[0]
    return False


def _taps(node: Node) -> tuple[int, ...]:
    if node.op in CONVOLUTIONS:
        return node.operands[1].shape[1:3]
    return node.attrs.get("filter_height", 1), node.attrs.get("filter_width", 1)


def _is_same_padding(e: Editor, node: Node, padding: _Padding) -> bool:
    """Whether a VALID window over the padded input is a SAME one over the input itself."""
    x, attrs = padding.x, node.attrs
    if attrs.get("padding") != "VALID" or x.rank != 4 or len(_taps(node)) != 2:
        return False
    strides = [attrs.get("stride_h", 1), attrs.get("stride_w", 1)]
    dilations = [attrs.get("dilation_h_factor", 1), attrs.get("dilation_w_factor", 1)]
    # Only at stride 1 is SAME padding the same for every size.
    has_fixed_sides = e.sizes.are_known(x) and not any(map(e.sizes.follows_batch, x.shape[1:3]))
    if padding.amounts[[0, 3]].any() or not (has_fixed_sides or strides == [1, 1]):
        return False
    try:
        window = Window.over(x.shape, _taps(node), strides, "SAME", dilations)
    except ModelError:
        return False
    for same, (before, after) in zip(window, padding.amounts[1:3].tolist(), strict=True):
        # Padding at the end that no window reaches makes no difference.
        if before != same.before or same._replace(after=after).outputs != same.outputs:
            return False
    return True


def pad_into_convolution(e: Editor, node: Node) -> Tensor | None:
    padding = _padding_before(e, node) if len(node.operands) >= 2 else None
    if padding is None or padding.fill != 0 or not _is_same_padding(e, node, padding):
        return None
    return e.redo(node, [padding.x, *node.inputs[1:]], padding="SAME")[0]


def _fill_never_wins(e: Editor, padding: _Padding) -> bool:
    """Whether no value of the data is smaller."""
    if padding.x.dtype != FLOAT32:
        return False
    # In training, a fill that ties with the data would take its gradient.
    may_tie = bool(e.goal.format) and padding.fill <= 0 and _is_never_negative(e, padding.x)
    return may_tie or padding.fill <= LOWEST_FLOAT


def pad_into_max_pool(e: Editor, node: Node) -> Tensor | None:
    padding = _padding_before(e, node)
    if padding is None or not _fill_never_wins(e, padding):
        return None
    if not _is_same_padding(e, node, padding):
        return None
    return e.redo(node, [padding.x], padding="SAME")[0]


def zero_pad_before_max_pool(e: Editor, node: Node) -> Tensor | None:
    """PADV2 becomes PAD, which more runtimes have and onert can train through."""
    padding = _padding_before(e, node)
    if padding is None or not e.goal.format or padding.fill >= 0:
        return None
    padded = node.operands[0]
    if padded.rank != 4 or padded.dtype != FLOAT32 or not e.has_one_reader(padded):
        return None
    # A window that lay wholly in the padding would give the fill.
    reaches_data = (padding.amounts.max(axis=1) < [1, *_taps(node), 1]).all()
    if node.attrs.get("padding") != "VALID" or not reaches_data:
        return None
    if not _is_never_negative(e, padding.x):
        return None
    zero_padded = e.op("PAD", padding.x, e.constant(padding.amounts), out=e.like(padded))
    return e.redo(node, [zero_padded])[0]


def zero_fill_to_pad(e: Editor, node: Node) -> Tensor | None:
    padding = _as_padding(e, node) if node.op == "PADV2" else None
    if padding is None or padding.fill != 0:
        return None
    return e.op("PAD", padding.x, e.constant(padding.amounts), out=e.like(node.output))


def merge_pads(e: Editor, node: Node) -> Tensor | None:
    outer = _as_padding(e, node)
    inner = outer and _as_padding(e, e.private_producer(outer.x))
    if outer is None or inner is None or inner.fill != outer.fill:
        return None
    amounts = e.constant(inner.amounts + outer.amounts)
    return e.redo(node, [inner.x, amounts, *node.inputs[2:]])[0]


PASS = Pass(
    "fuse-pads",
    "Merges pads with each other, and into convolutions and max pools as SAME padding",
    sweeping(
        (PADS, merge_pads),
        (["PADV2"], zero_fill_to_pad),
        (CONVOLUTIONS, pad_into_convolution),
        (["MAX_POOL_2D"], pad_into_max_pool),
        (["MAX_POOL_2D"], zero_pad_before_max_pool),
    ),
)
