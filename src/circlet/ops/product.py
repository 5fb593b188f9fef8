"""The strided matrix product that convolutions and dense layers become, and its blocking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import Axis, InstructionSet, KernelCall, Operand, Target, coalesce, constants
from circlet.ops import narrow
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, Fusion, MemoryPolicy, Primitive, primitive
from circlet.support.errors import UnsupportedError

BOARD_UNIT_TERMS = 32_000
"""Products in one unit. Firmware can feed its watchdog only between units."""
PANEL_BYTES = MemoryPolicy.panel_bytes
"""How much of a panel one pass over the rows uses."""
MAX_BLOCK_DEPTH = 512
FEW_TERMS = 8
"""So few rows of b stay in the first cache, however far apart they lie."""
ROWS_WORTH_PACKING = 48
"""With this many rows, a panel is read often enough to repay making it contiguous."""
ROWS_THAT_HIDE_PACKING = 192
"""With this many, packing costs too little to be worth keeping a packed copy."""
BOARD_PANEL_BYTES = 4096
"""For a packed or widened panel, where every byte of RAM counts."""
HELIUM_ROWS_WORTH_PACKING = 12
HELIUM_STEPS_WORTH_DOTS = 8


@dataclass(frozen=True)
class Loops:
    """out[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column].

    The output's columns are contiguous.
    """

    row: Sequence[Axis]
    depth: Sequence[Axis]
    columns: int
    b_column_stride: int
    batch: Sequence[Axis] = ()
    offsets: tuple[int, int, int] = (0, 0, 0)
    """Where a, b and the output start."""
    bias_batch_stride: int = 0
    b_panel_stride: int | None = None
    """Set when b is packed in panels already."""
    column_scale_stride: int = 0
    """For a narrow b. The scale strides of the depth are the `c` of its axes."""

    @property
    def rows(self) -> int:
        return _count(self.row)


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _kernel_axes(axes: Sequence[Axis]) -> list[Axis]:
    merged = coalesce(axes, at_least=constants.CIRCLET_PRODUCT_AXES)
    if len(merged) > constants.CIRCLET_PRODUCT_AXES:
        raise UnsupportedError("a matrix product broadcasts over too many separate axes")
    return merged


def visited(axes: Sequence[Axis], operand: str) -> Array:
    """Every offset that `axes` visit in one operand, in order."""
    offsets = np.zeros(1, np.intp)
    for axis in axes:
        offsets = np.add.outer(offsets, np.arange(axis.size) * getattr(axis, operand)).ravel()
    return offsets


def _even_part(total: int, limit: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts of `total` that keep within `limit`."""
    limit = max(limit // multiple, 1)
    total = math.ceil(total / multiple)
    return math.ceil(total / math.ceil(total / limit)) * multiple


def panel_width(columns: int, isa: InstructionSet) -> int:
    vectors = math.ceil(columns / isa.lanes)
    # With sixteen registers the widest tile is only four rows high, and reads b more often.
    widest = 2 if isa.tile_vectors == 3 and vectors != 3 else isa.tile_vectors
    return _even_part(vectors, widest) * isa.lanes


def _must_pack(loops: Loops, isa: InstructionSet) -> bool:
    """The kernel loads whole, contiguous vectors of b."""
    if loops.b_panel_stride is not None or isa.lanes == 1:
        return False
    return loops.b_column_stride != 1 or loops.columns % isa.lanes != 0


def _packs_for_helium(loops: Loops, last: Axis, isa: InstructionSet, panel_bytes: int) -> bool:
    """Its fastest tiles read a packed panel, and a lone row can take dot products without one."""
    is_dot = loops.b_column_stride != 1 and last.a == last.b == 1
    if is_dot and last.size >= HELIUM_STEPS_WORTH_DOTS * loops.rows**2:
        return False
    is_wide = loops.columns > isa.lanes and last.b != 2 * isa.lanes
    pays = is_wide and loops.rows >= HELIUM_ROWS_WORTH_PACKING and panel_bytes >= BOARD_PANEL_BYTES
    return _must_pack(loops, isa) or (pays and _count(loops.depth) > FEW_TERMS)


def emit_product(
    g: Builder,
    context: Context,
    a: Tensor,
    b: Tensor,
    pieces: Sequence[Loops],
    shape: Shape,
    takes_bias: bool = False,
) -> Tensor:
    """Emit a product whose `pieces` write an output of `shape` between them.

    `takes_bias` says that the columns are the output's last axis.
    """
    loops, isa = pieces[0], context.target.isa.suited_to(pieces[0].columns)
    # A constant `a` means a transform of the weights, whose result is the copy.
    if not a.is_constant and (weight := narrow.narrow_weight(g, b, context)):
        stored = [found for piece in pieces if (found := _over_stored(piece, weight))]
        if len(stored) == len(pieces) and not _prefers_copy(b, stored, context):
            attrs = {"pieces": tuple(stored), "shape": shape, "takes_bias": takes_bias}
            return g.emit("narrow_product", a, *weight.operands, **attrs)
    is_prepared = b in context.frozen and not context.target.spares_flash
    lasts = is_prepared or (b in context.reused and loops.rows < ROWS_THAT_HIDE_PACKING)
    is_one_matrix = len(pieces) == 1 and not any(axis.b for axis in coalesce(loops.batch))
    lasts = lasts and not isa.is_helium  # a copy would cost flash, and save little
    if lasts and is_one_matrix and _must_pack(loops, isa) and _count(loops.depth):
        b, loops = _prepack(g, b, loops, panel_width(loops.columns, isa))
        pieces = [loops]
    return g.emit("product", a, b, pieces=tuple(pieces), shape=shape, takes_bias=takes_bias)


def _over_stored(loops: Loops, weight: narrow.NarrowWeight) -> Loops | None:
    """The same product with the stored values as its b, if the kernel can walk them so."""
    across = Axis(loops.columns, b=loops.b_column_stride, c=1)
    found = weight.locate(loops.offsets[1], loops.batch, loops.depth, [across])
    if found is None:
        return None
    offset, (batch, depth, columns) = found
    *bands, (column, scale_stride) = columns or [narrow.Located(Axis(1, b=1), 0)]
    if bands and batch:
        return None
    stored = replace(
        loops,
        batch=coalesce(axis for axis, _ in (*batch, *bands)),
        depth=narrow.with_scale_strides(depth),
        columns=column.size,
        b_column_stride=column.b,
        column_scale_stride=scale_stride,
        offsets=(loops.offsets[0], offset, loops.offsets[2]),
        bias_batch_stride=column.size if bands else loops.bias_batch_stride,
    )
    fits = max(len(stored.batch), len(stored.depth)) <= constants.CIRCLET_PRODUCT_AXES
    return stored if fits and not (scale_stride and stored.depth[-1].c) else None


def _prefers_copy(b: Tensor, stored: Sequence[Loops], context: Context) -> bool:
    """Whether a float32 copy of a narrow b is faster, and the plan has room for it."""
    is_scattered = all(1 not in (each.b_column_stride, each.depth[-1].b) for each in stored)
    return narrow.may_copy(context) if is_scattered else narrow.prefers_copy(b, context)


def _prepack(g: Builder, b: Tensor, loops: Loops, width: int) -> tuple[Tensor, Loops]:
    panels = g.emit(
        "pack",
        b,
        depth=tuple(coalesce(Axis(axis.size, b=axis.b) for axis in loops.depth)),
        columns=loops.columns,
        panel_width=width,
        b_column_stride=loops.b_column_stride,
        offset=loops.offsets[1],
    )
    depth = [
        axis._replace(b=width * _count(loops.depth[i + 1 :])) for i, axis in enumerate(loops.depth)
    ]
    return panels, replace(
        loops,
        depth=depth,
        b_column_stride=1,
        b_panel_stride=width * _count(depth),
        offsets=(loops.offsets[0], 0, loops.offsets[2]),
    )


@primitive("pack")
class Pack(Primitive):
    """A product's b as [panel, depth, panel_width]."""

    def shape(self, node: Node) -> Shape:
        width = node.attrs["panel_width"]
        return (math.ceil(node.attrs["columns"] / width), _count(node.attrs["depth"]), width)

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        flat, attrs = arrays[0].ravel(), node.attrs
        depth = visited(attrs["depth"], "b") + attrs["offset"]
        panels = np.zeros(node.output.shape, flat.dtype)
        for index, panel in enumerate(panels):
            first = index * attrs["panel_width"]
            columns = np.arange(first, min(first + attrs["panel_width"], attrs["columns"]))
            panel[:, : len(columns)] = flat[np.add.outer(depth, columns * attrs["b_column_stride"])]
        return panels

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        params = {**node.attrs, "depth": _kernel_axes(node.attrs["depth"])}
        operands = {
            "x": Operand(node.operands[0], params.pop("offset")),
            "out": Operand(epilogue.output),
        }
        # It stores whole vectors, so they must be those that the panels were sized for.
        isa = context.target.isa.suited_to(node.attrs["columns"]).name
        return [KernelCall("pack", "circlet_pack", params, operands, node.output.shape[0], isa=isa)]


@primitive("product")
class Product(Primitive):
    def shape(self, node: Node) -> Shape:
        return tuple(node.attrs["shape"])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        a, b = (array.ravel() for array in arrays)
        out = np.empty(node.output.size, np.result_type(a, b))
        for loops in node.attrs["pieces"]:
            columns = np.arange(loops.columns)
            b_columns = columns * loops.b_column_stride
            if loops.b_panel_stride is not None:
                panel, within = np.divmod(columns, arrays[1].shape[-1])
                b_columns = panel * loops.b_panel_stride + within
            in_a = np.add.outer(visited(loops.row, "a"), visited(loops.depth, "a"))
            in_b = np.add.outer(visited(loops.depth, "b"), b_columns)
            in_out = np.add.outer(visited(loops.row, "c"), columns)
            starts = np.stack([visited(loops.batch, operand) for operand in "abc"], 1)
            for a_start, b_start, out_start in starts + loops.offsets:
                out[in_out + out_start] = a[in_a + a_start] @ b[in_b + b_start]
        return out.reshape(node.output.shape)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        always: frozenset[Fusion] = frozenset({"addend", "clamp", "gate", "accumulate"})
        return always | {"bias"} if node.attrs["takes_bias"] else always

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        pieces = [loops for loops in node.attrs["pieces"] if loops.rows]
        return [_call(node, loops, epilogue, context) for loops in pieces]


@primitive("narrow_product")
class NarrowProduct(Product):
    """(a, a weight as it is stored, its scales if it has any)."""

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        b = narrow.widened_flat(node.operands[1], *arrays)
        return super().evaluate(node, arrays[0], b)

    def fusions(self, node: Node) -> frozenset[Fusion]:
        return super().fusions(node) - {"accumulate"}

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        calls = []
        for loops in (loops for loops in node.attrs["pieces"] if loops.rows):
            call = _call(node, loops, epilogue, context, widens=True)
            strides = {"offset": loops.offsets[1], "column_scale_stride": loops.column_scale_stride}
            calls.append(narrow.reading_stored(call, node.operands[1:], strides))
        return calls


def _depth_block(
    depth: Sequence[Axis], width: int, isa: InstructionSet, panel_bytes: int | None
) -> tuple[int, int]:
    """How many runs, and how many steps of each, one pass over the rows takes."""
    runs, steps = max(_count(depth[:-1]), 1), depth[-1].size
    limit = runs * steps
    if panel_bytes is not None:
        limit = min(panel_bytes // (WORD_BYTES * width), MAX_BLOCK_DEPTH)
    if steps > limit:
        return 1, _even_part(steps, limit, isa.lanes if limit >= isa.lanes else 1)
    return _even_part(runs, min(limit // steps, isa.block_runs)), steps


def _rows_lead(loops: Loops) -> bool:
    """Whether threads divide the rows rather than the batch, as the kernels before and after do."""
    batch, rows = coalesce(loops.batch), coalesce(loops.row)
    lies_within_rows = bool(batch and rows) and batch[0].c < rows[0].c
    return lies_within_rows and 2 * loops.rows >= loops.columns


def _output_block(
    loops: Loops, width: int, block_depth: int, by_columns: bool, target: Target
) -> tuple[int, int]:
    """The rows and panels of a unit: its parts of a and of the output stay in the cache."""
    tile_rows = target.isa.tile_rows(width // target.isa.lanes)
    budget = target.cache_bytes // 16  # a quarter of the cache each, in floats
    panels = math.ceil(loops.columns / width)
    block_rows = _even_part(
        loops.rows, min(budget // block_depth, target.isa.block_rows), tile_rows
    )
    most_panels = budget // (block_rows * width)
    if target.streams_samples:
        terms = block_rows * width * max(_count(loops.depth), 1)
        most_panels = min(most_panels, max(BOARD_UNIT_TERMS // terms, 1))
    block_panels = _even_part(panels, most_panels)

    row_blocks, column_blocks = math.ceil(loops.rows / block_rows), math.ceil(panels / block_panels)
    units = row_blocks if _rows_lead(loops) else _count(loops.batch) * row_blocks * column_blocks
    if units % target.threads and units < 4 * target.threads:
        more = target.threads // math.gcd(units, target.threads)
        if block_panels % more == 0 and by_columns and not _rows_lead(loops):
            block_panels //= more
        else:
            block_rows = _even_part(
                block_rows, math.ceil(block_rows / more) + tile_rows - 1, tile_rows
            )
    return block_rows, block_panels


def _call(
    node: Node, loops: Loops, epilogue: Epilogue, context: Context, widens: bool = False
) -> KernelCall:
    isa, terms = context.target.isa.suited_to(loops.columns), _count(loops.depth)
    target, panel_bytes = replace(context.target, isa=isa), context.policy.panel_bytes
    width = panel_width(loops.columns, isa)
    depth = _kernel_axes(loops.depth) if terms else [Axis(0), Axis(1), Axis(1)]
    is_scattered = isa.lanes > 1 and abs(depth[-1].b) > 2 * width and terms > FEW_TERMS
    pays = is_scattered and loops.rows >= ROWS_WORTH_PACKING and panel_bytes >= PANEL_BYTES
    packs = _must_pack(loops, isa) or pays or widens
    if isa.is_helium and not widens:
        packs = _packs_for_helium(loops, depth[-1], isa, panel_bytes)
    if packs and WORD_BYTES * width * FEW_TERMS > panel_bytes:
        width = isa.lanes
    if widens:  # less than a square of vectors would be transposed value by value
        panel_bytes = max(panel_bytes, WORD_BYTES * isa.lanes**2)
    room: int | None = panel_bytes if packs else PANEL_BYTES
    if isa.lanes == 1 or isa.is_helium:
        room = min(panel_bytes, BOARD_PANEL_BYTES) if packs else None
    block_runs, block_steps = _depth_block(depth, width, isa, room)
    block_depth = block_runs * block_steps
    passes = max(math.ceil(_count(depth[:-1]) / block_runs), 1)
    passes *= math.ceil(depth[-1].size / block_steps)
    # Threads that divide the columns do not repeat each other's packing. A weight's gradient goes
    # by rows all the same: the thread that computes a row is then the one that updates it.
    by_columns = (packs or loops.rows < loops.columns) and not epilogue.accumulate
    block_rows, block_panels = _output_block(loops, width, block_depth, by_columns, target)
    if widens and isa.lanes == 1 and passes == 1 and loops.rows > block_rows:
        block_panels = 1  # so that a panel, once widened, serves all the blocks of rows
    params = {
        "batch": _kernel_axes(loops.batch),
        "row": _kernel_axes(loops.row),
        "depth": depth,
        "columns": loops.columns,
        "panel_width": width,
        "b_column_stride": loops.b_column_stride,
        "b_panel_stride": loops.b_panel_stride or width * loops.b_column_stride,
        "bias_batch_stride": loops.bias_batch_stride,
        "packs": int(packs),
        "streams": int(2 * node.output.nbytes > target.cache_bytes * target.threads),
        "rows_lead": int(target.threads > 1 and _rows_lead(loops)),
        "block_rows": block_rows,
        "block_panels": block_panels,
        "block_runs": block_runs,
        "block_steps": block_steps,
        "epilogue": epilogue.params(),
    }
    a, b = map(Operand, node.operands[:2], loops.offsets)
    batches = _count(loops.batch)
    blocks = math.ceil(loops.rows / block_rows) * math.ceil(loops.columns / (width * block_panels))
    return KernelCall(
        "product",
        "circlet_product",
        params,
        {"a": a, "b": b, **epilogue.operands(loops.offsets[2])},
        units=batches * blocks,
        flops=2 * batches * loops.rows * loops.columns * terms,
        scratch_bytes=WORD_BYTES * width * block_depth if packs else 0,
        isa=isa.name,
        passes=passes,
    )
