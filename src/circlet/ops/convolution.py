"""Convolution of NHWC images with OHWI filters, in groups, its two gradients, and its 3-D form."""

import functools
import itertools
import math

import numpy as np

from circlet.ir import Array, Node, Shape, Tensor
from circlet.kernels import Axis, InstructionSet
from circlet.ops import narrow, winograd
from circlet.ops.builder import Builder
from circlet.ops.dense import finish_layer, matmul
from circlet.ops.product import emit_product
from circlet.ops.product_loops import Loops
from circlet.ops.quantized import layer_weights
from circlet.ops.registry import Context, Primitive, composite, primitive, require
from circlet.ops.traits import Traits
from circlet.ops.window import EachImage, OnImages, Phase, Window


def _in_groups(images: Array, groups: int) -> Array:
    """[group, pixel, channel of the group]."""
    return images.reshape(-1, groups, images.shape[-1] // groups).swapaxes(0, 1)


def _from_groups(grouped: Array, shape: Shape) -> Array:
    return grouped.swapaxes(0, 1).reshape(shape)


def _tap_in_groups(filters: Array, y: int, x: int, groups: int) -> Array:
    """[group, output channel, input channel]."""
    return filters[:, y, x].reshape(groups, -1, filters.shape[-1])


def _patch_steps(window: Window, padded: Tensor) -> tuple[list[Axis], list[Axis]]:
    """How `a` moves through padded images: from patch to patch, and from tap to tap."""
    down, across = window
    height, width, channels = padded.shape[-3:]
    patches = [
        Axis(math.prod(padded.shape[:-3]), a=height * width * channels),
        Axis(down.outputs, a=down.stride * width * channels),
        Axis(across.outputs, a=across.stride * channels),
    ]
    taps = [
        Axis(down.taps, a=down.dilation * width * channels),
        Axis(across.taps, a=across.dilation * channels),
    ]
    return patches, taps


def _dense(axes: list[Axis], operand: str, innermost: int) -> list[Axis]:
    """The same loops, also stepping through an operand that they cover in row-major order."""
    stepped = []
    for axis in reversed(axes):
        stepped.append(axis._replace(**{operand: innermost}))
        innermost *= axis.size
    return stepped[::-1]


def _by_winograd(g: Builder, node: Node, context: Context, backward: bool) -> Tensor | None:
    (x, filters), shape = node.operands, node.output.shape
    if context.target.has_flash and narrow.narrow_weight(g, filters, context):
        return None  # transformed, the filters would take up to sixteen times the flash
    if context.target.spares_flash and filters in context.frozen:
        return None
    reuse = math.inf if filters in context.frozen else context.rounds
    size = winograd.choose_tile(node, shape, filters.shape, reuse, context)
    if size is None:
        return None
    return winograd.convolve(g, context, x, filters, node.attrs["window"], shape, size, backward)


@primitive("conv")
class Conv(OnImages):
    """(images, filters), with `window` and `groups`."""

    traits = Traits(linear="convolution")
    pads_a_copy = True

    def shape(self, node: Node) -> Shape:
        x, filters = node.operands
        window: Window = node.attrs["window"]
        return window.output_shape(x.shape, filters.shape[0])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        (x, filters), window, groups = arrays, node.attrs["window"], node.attrs["groups"]
        total = sum(
            _in_groups(view, groups) @ _tap_in_groups(filters, ky, kx, groups).swapaxes(1, 2)
            for ky, kx, view in window.views(window.padded(x))
        )
        return _from_groups(np.asarray(total), node.output.shape)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        x, filters = node.operands
        if index == 0:
            return g.emit("conv_input_gradient", dy, filters, **node.attrs)
        return g.emit("conv_filter_gradient", x, dy, **node.attrs)

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor:
        (x, filters), window, groups = node.operands, node.attrs["window"], node.attrs["groups"]
        if fast := _by_winograd(g, node, context, backward=False):
            return fast
        outputs, inputs = filters.shape[0] // groups, filters.shape[3]
        filter_size = math.prod(filters.shape[1:])
        padded = g.pad(x, window.margins)
        patches, taps = _patch_steps(window, padded)
        loops = Loops(
            batch=[Axis(groups, a=inputs, b=outputs * filter_size, c=outputs)],
            row=_dense(patches, "c", filters.shape[0]),
            depth=_dense([*taps, Axis(inputs, a=1)], "b", 1),
            columns=outputs,
            b_column_stride=filter_size,
            bias_batch_stride=outputs,
        )
        return emit_product(g, context, padded, filters, [loops], node.output.shape, True)


def _margin(phases: list[Phase], size: int) -> tuple[int, int]:
    """The padding of the output's gradient that keeps all the phases' reads inside it."""
    reading = [phase for phase in phases if phase.taps]
    first = min((phase.origin for phase in reading), default=0)
    end = max((p.origin + p.positions + (p.taps - 1) * p.spacing for p in reading), default=0)
    return max(-first, 0), max(end - size, 0)


@primitive("conv_input_gradient")
class ConvInputGradient(EachImage):
    """(the output's gradient, filters). It is also the transposed convolution."""

    traits = Traits(linear="convolution")

    def shape(self, node: Node) -> Shape:
        dy, filters = node.operands
        window: Window = node.attrs["window"]
        return window.input_shape(dy.shape, filters.shape[3] * node.attrs["groups"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        (dy, filters), groups = arrays, node.attrs["groups"]
        window: Window = node.attrs["window"]
        padded = window.padded(np.zeros(node.output.shape, dy.dtype))
        for ky, kx, view in window.views(padded):
            share = _in_groups(dy, groups) @ _tap_in_groups(filters, ky, kx, groups)
            view += _from_groups(share, view.shape)
        return window.unpadded(padded)

    def gradient(self, g: Builder, node: Node, index: int, dy: Tensor) -> Tensor:
        x, filters = node.operands
        if index == 0:
            return g.emit("conv", dy, filters, **node.attrs)
        return g.emit("conv_filter_gradient", dy, x, **node.attrs)

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor:
        (dy, filters), groups = node.operands, node.attrs["groups"]
        if fast := _by_winograd(g, node, context, backward=True):
            return fast
        down, across = node.attrs["window"]
        outputs, inputs = filters.shape[0] // groups, filters.shape[3]
        filter_size, filter_row = math.prod(filters.shape[1:]), across.taps * inputs
        top, bottom = _margin(down.phases(), down.outputs)
        left, right = _margin(across.phases(), across.outputs)
        padded = g.pad(dy, [(top, bottom), (left, right), (0, 0)])
        dy_pixel, dx_pixel = dy.shape[-1], inputs * groups
        dy_row, dx_row = padded.shape[-2] * dy_pixel, across.size * dx_pixel

        pieces = [
            Loops(
                batch=[Axis(groups, a=outputs, b=outputs * filter_size, c=inputs)],
                row=[
                    Axis(math.prod(dy.shape[:-3]), padded.shape[-3] * dy_row, c=down.size * dx_row),
                    Axis(y.positions, a=dy_row, c=down.stride * dx_row),
                    Axis(x.positions, a=dy_pixel, c=across.stride * dx_pixel),
                ],
                depth=[
                    Axis(y.taps, a=y.spacing * dy_row, b=y.tap_step * filter_row),
                    Axis(x.taps, a=x.spacing * dy_pixel, b=x.tap_step * inputs),
                    Axis(outputs, a=1, b=filter_size),
                ],
                columns=inputs,
                b_column_stride=1,
                offsets=(
                    (y.origin + top) * dy_row + (x.origin + left) * dy_pixel,
                    y.first_tap * filter_row + x.first_tap * inputs,
                    y.start * dx_row + x.start * dx_pixel,
                ),
                bias_batch_stride=inputs,
            )
            for y, x in itertools.product(down.phases(), across.phases())
        ]
        return emit_product(g, context, padded, filters, pieces, node.output.shape, True)


def _vector_use(columns: int, isa: InstructionSet) -> float:
    lanes = isa.suited_to(columns).lanes
    return columns / (math.ceil(columns / lanes) * lanes)


@primitive("conv_filter_gradient")
class ConvFilterGradient(Primitive):
    """(images, the output's gradient)."""

    def shape(self, node: Node) -> Shape:
        (x, dy), (down, across) = node.operands, node.attrs["window"]
        return (dy.shape[-1], down.taps, across.taps, x.shape[-1] // node.attrs["groups"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        (x, dy), window, groups = arrays, node.attrs["window"], node.attrs["groups"]
        gradient = np.empty(node.output.shape, dy.dtype)
        for ky, kx, view in window.views(window.padded(x)):
            tap = _in_groups(dy, groups).swapaxes(1, 2) @ _in_groups(view, groups)
            gradient[:, ky, kx] = tap.reshape(-1, tap.shape[-1])
        return gradient

    def legalize(self, g: Builder, node: Node, context: Context) -> Tensor:
        (x, dy), window, groups = node.operands, node.attrs["window"], node.attrs["groups"]
        shape, isa = node.output.shape, context.target.isa
        if size := winograd.choose_tile(node, dy.shape, shape, 1, context):
            return winograd.filter_gradient(g, context, x, dy, window, size)
        outputs, inputs, filter_size = shape[0] // groups, shape[3], math.prod(shape[1:])
        padded = g.pad(x, window.margins)
        patches, taps = _patch_steps(window, padded)
        # Where a row of taps reads neighbouring values, it makes one longer vector axis.
        outer_taps, run = (
            (taps[:1], inputs * taps[1].size) if taps[1].a == inputs else (taps, inputs)
        )

        # A run that is not whole vectors would also have to be packed.
        margin = 1.0 if isa.is_application_core and run < outputs else 0.8
        if _vector_use(run, isa) < margin * _vector_use(outputs, isa):
            # With few input channels, vectors run along the outputs, and the result is transposed.
            loops = Loops(
                batch=[Axis(groups, a=inputs, b=outputs, c=outputs)],
                row=_dense([*taps, Axis(inputs, a=1)], "c", shape[0]),
                depth=_dense(patches, "b", shape[0]),
                columns=outputs,
                b_column_stride=1,
            )
            flipped = emit_product(g, context, padded, dy, [loops], (filter_size, shape[0]))
            return g.reshape(g.transpose(flipped, (1, 0)), shape)

        def reading_b(axes: list[Axis]) -> list[Axis]:
            return [Axis(axis.size, b=axis.a) for axis in axes]

        group = Axis(groups, a=outputs, b=inputs, c=outputs * filter_size)
        loops = Loops(
            batch=[group, *_dense(reading_b(outer_taps), "c", run)],
            row=[Axis(outputs, a=1, c=filter_size)],
            depth=_dense(reading_b(patches), "a", shape[0]),
            columns=run,
            b_column_stride=1,
        )
        return emit_product(g, context, dy, padded, [loops], shape)


@composite(
    "CONV_2D",
    roles={1: "weight", 2: "bias"},
    linear="convolution",
    channel_axis=0,
    works_along=(1, 2, 3),
    applies_activation=True,
    integer_form="layer",
)
def conv_2d(
    g: Builder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 1,
    stride_w: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
) -> Tensor:
    require(filters.rank == 4 and filters.size, f"filters {filters.shape} are not OHWI")
    outputs, *taps, inputs = filters.shape
    dilations = (dilation_h_factor, dilation_w_factor)
    window = Window.over(x.shape, taps, (stride_h, stride_w), padding, dilations)
    groups, rest = divmod(x.shape[3], inputs)
    fits = groups and not rest and outputs % groups == 0
    require(fits, f"filters {filters.shape} do not fit input {x.shape}")
    filters = layer_weights(g, filters)
    if taps == [1, 1] and stride_h == stride_w == groups == 1:
        y = matmul(g, x, g.reshape(filters, (outputs, inputs)), transpose_b=True)
    else:
        x, window = window.absorbing_pad(g, x)
        y = g.emit("conv", x, filters, window=window, groups=groups)
    return finish_layer(g, y, bias, fused_activation_function)


@composite(
    "TRANSPOSE_CONV",
    roles={1: "weight", 3: "bias"},
    data_input=2,
    linear="convolution",
    channel_axis=0,
    works_along=(1, 2, 3),
)
def transpose_conv(
    g: Builder,
    output_shape: Tensor,
    filters: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 1,
    stride_w: int = 1,
    fused_activation_function: str = "NONE",
) -> Tensor:
    """The input's own batch size replaces the one in the output shape."""
    shape = g.shape_from(output_shape)
    fits = filters.rank == x.rank == len(shape) == 4 and filters.size
    require(
        fits and filters.shape[3] == x.shape[3], f"filters {filters.shape} do not fit {x.shape}"
    )
    window = Window.over(shape, filters.shape[1:3], (stride_h, stride_w), padding)
    # A file may ask for an output of another size than the convolution's input would have.
    for axis, slide in zip((-3, -2), window, strict=True):
        missing = max(slide.outputs - x.shape[axis], 0)
        x = g.pad(x, [(0, missing), *[(0, 0)] * (-axis - 1)])
    window = Window(*(s.with_outputs(n) for s, n in zip(window, x.shape[1:3], strict=True)))
    swapped = g.transpose(layer_weights(g, filters), (3, 1, 2, 0))
    y = g.emit("conv_input_gradient", x, swapped, window=window, groups=1)
    return finish_layer(g, y, bias, fused_activation_function)


@composite(
    "CONV_3D", roles={1: "weight", 2: "bias"}, linear="convolution", works_along=(1, 2, 3, 4)
)
def conv_3d(
    g: Builder,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_d: int = 1,
    stride_h: int = 1,
    stride_w: int = 1,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
) -> Tensor:
    require(x.rank == 5 and x.size, f"input {x.shape} is not a batch of NDHWC volumes")
    require(filters.rank == 5 and filters.size, f"filters {filters.shape} are not DHWIO")
    require(filters.shape[3] == x.shape[4], f"filters {filters.shape} do not fit input {x.shape}")
    volumes, planes, *image = x.shape
    column, taps = (1, planes, 1, 1), (filters.shape[0], 1)
    depth = Window.over(column, taps, (stride_d, 1), padding, (dilation_d_factor, 1)).down
    padded = g.pad(x, [(depth.before, depth.after), *[(0, 0)] * 3])
    stacked_ohwi = g.transpose(layer_weights(g, filters), (0, 4, 1, 2, 3))

    def convolve_planes(tap: int) -> Tensor:
        under = depth.under_tap(tap)
        images = g.slice(padded, 1, under.start, under.stop, under.step)
        return conv_2d(
            g,
            g.reshape(images, (volumes * depth.outputs, *image)),
            g.reshape(g.slice(stacked_ohwi, 0, tap, tap + 1), stacked_ohwi.shape[1:]),
            padding=padding,
            stride_h=stride_h,
            stride_w=stride_w,
            dilation_h_factor=dilation_h_factor,
            dilation_w_factor=dilation_w_factor,
        )

    y = functools.reduce(g.add, map(convolve_planes, range(depth.taps)))
    y = finish_layer(g, y, bias, fused_activation_function)
    return g.reshape(y, (volumes, depth.outputs, *y.shape[1:]))
