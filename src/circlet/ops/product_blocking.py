"""How a product is cut into blocks for registers, caches and threads, and what is packed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from circlet.ir import WORD_BYTES
from circlet.kernels import (
    Axis,
    InstructionSet,
    Target,
    align,
    coalesce,
    constants,
    even_part,
)
from circlet.ops.product_loops import Loops, iterations
from circlet.ops.registry import Context, MemoryPolicy

BOARD_UNIT_TERMS = 32_000
"""Products in one unit. Firmware can feed its watchdog only between units."""
PANEL_BYTES = MemoryPolicy.panel_bytes
"""How much of a panel one pass over the rows uses."""
MAX_BLOCK_DEPTH = 384
FEW_ROWS = 4
"""They are one tile."""
FEW_TERMS = 8
"""So few rows of b stay in the first cache, however far apart they lie."""
ROWS_WORTH_PACKING = 48
"""With this many rows, a panel is read often enough to repay making it contiguous."""
COLD_ROWS_WORTH_PACKING = 12
"""The same for a b from beyond the cache, whose rows would also crowd into a few of its sets."""
BOARD_PANEL_BYTES = 4096
"""For a packed or widened panel, where every byte of RAM counts."""
HELIUM_ROWS_WORTH_PACKING = 12
HELIUM_STEPS_WORTH_DOTS = 8
COLUMNS_WORTH_PACKING = 128
TERMS_WORTH_PACKING = 32
CACHED_TERMS_WORTH_PACKING = 192
"""Of a transposed a."""
TRANSPOSING_COST = 1.2
"""For each value, in multiply-adds of one vector."""
NARROW_TILE_COST = 1.6
"""A tile of one vector waits for its loads."""
WORTHWHILE = 0.95
WORTHWHILE_SHARE = 0.99
STRIP_ROWS = 48
"""As in product_passes.h."""
MAX_UNIT_ROWS = 1056
"""Enough to hide the packing of b."""
WIDENED_STEPS = 32
"""Codes in blocks are fastest to widen so many at a time."""
DEEP_PANELS = 4
"""So many must share each strip of a, however deep they are."""
DEEP_LANES = 8
"""With AVX2, the second cache feeds a tile as fast as the first does."""
A, B, OUT = 1 << constants.CIRCLET_A, 1 << constants.CIRCLET_B, 1 << constants.CIRCLET_OUT
"""The operands' bits in `packs` and `streams`."""


@dataclass(frozen=True)
class Blocking:
    """These are fields of circlet_product in params/layers.h."""

    panel_width: int
    packs: int
    streams: int
    rows_lead: int
    block_rows: int
    block_panels: int
    block_runs: int
    block_steps: int

    def units(self, loops: Loops) -> int:
        across = math.ceil(loops.columns / (self.panel_width * self.block_panels))
        return iterations(loops.batch) * math.ceil(loops.rows / self.block_rows) * across

    def scratch_bytes(self, isa: InstructionSet) -> int:
        has_strips = isa.is_application_core and (self.streams or self.packs & A)
        panels = self.block_panels if has_strips and self.block_rows > STRIP_ROWS else 1
        across = panels * self.panel_width if self.packs & B else 0
        down = STRIP_ROWS if self.packs & A else 0
        return WORD_BYTES * (across + down) * self.block_runs * self.block_steps

    def passes(self, depth: Sequence[Axis]) -> int:
        over_runs = max(math.ceil(iterations(depth[:-1]) / self.block_runs), 1)
        return over_runs * math.ceil(depth[-1].size / self.block_steps)


def panel_width(columns: int, isa: InstructionSet) -> int:
    vectors = math.ceil(columns / isa.lanes)
    # With sixteen registers the widest tile is only four rows high, and reads b more often.
    widest = 2 if isa.tile_vectors == 3 and vectors != 3 else isa.tile_vectors
    return even_part(vectors, widest) * isa.lanes


def must_pack(loops: Loops, isa: InstructionSet) -> bool:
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
    return must_pack(loops, isa) or (pays and iterations(loops.depth) > FEW_TERMS)


def _depth_block(
    depth: Sequence[Axis],
    width: int,
    isa: InstructionSet,
    panel_bytes: int | None,
    most: int,
    multiple: int,
) -> tuple[int, int]:
    """How many runs, and how many steps of each, one pass over the rows takes."""
    runs, steps = max(iterations(depth[:-1]), 1), depth[-1].size
    limit = runs * steps
    if panel_bytes is not None:
        limit = min(panel_bytes // (WORD_BYTES * width), most)
    if steps > limit:
        fitting = next(each for each in (multiple, isa.lanes, 1) if limit >= each or each == 1)
        return 1, even_part(steps, limit, fitting)
    return even_part(runs, min(limit // steps, isa.block_runs)), steps


def _rows_lead(loops: Loops) -> bool:
    """Whether threads divide the rows rather than the batch, as the kernels before and after do."""
    batch, rows = coalesce(loops.batch), coalesce(loops.row)
    lies_within_rows = bool(batch and rows) and batch[0].c < rows[0].c
    return lies_within_rows and 2 * loops.rows >= loops.columns


def _cached_block(
    loops: Loops, width: int, block_depth: int, in_strips: bool, target: Target
) -> tuple[int, int]:
    """The most rows and panels that a unit should have."""
    tile_rows, floats = target.isa.tile_rows(width // target.isa.lanes), target.cache_bytes // 4
    if in_strips:  # the panels stay in the cache, beside the next ones
        rows = even_part(loops.rows, MAX_UNIT_ROWS, tile_rows)
        return rows, floats // 3 // (block_depth * width)
    # The rows of a stay in a quarter of it, and those of the output in another.
    rows = even_part(loops.rows, min(floats // 4 // block_depth, target.isa.block_rows), tile_rows)
    panels = floats // 4 // (rows * width)
    if target.streams_samples:
        terms = rows * width * max(iterations(loops.depth), 1)
        panels = min(panels, max(BOARD_UNIT_TERMS // terms, 1))
    return rows, panels


def _shared_block(
    loops: Loops, width: int, most: tuple[int, int], by_columns: bool, target: Target
) -> tuple[int, int]:
    """A unit's rows and panels, such that the threads get equally many units."""
    tile_rows, threads = target.isa.tile_rows(width // target.isa.lanes), target.threads
    panels = math.ceil(loops.columns / width)
    block_rows, block_panels = most[0], even_part(panels, most[1])
    row_blocks, column_blocks = math.ceil(loops.rows / block_rows), math.ceil(panels / block_panels)
    others = iterations(loops.batch) * row_blocks
    units = row_blocks if _rows_lead(loops) else others * column_blocks
    if units % threads == 0 or units >= 4 * threads:
        return block_rows, block_panels
    if by_columns and not _rows_lead(loops):
        for fewer in range(block_panels, 0, -1):
            if panels % fewer == 0 and others * panels // fewer % threads == 0:
                return block_rows, fewer
    more = threads // math.gcd(units, threads)
    limit = math.ceil(block_rows / more) + tile_rows - 1
    return even_part(block_rows, limit, tile_rows), block_panels


def _widened_depth(loops: Loops, width: int, target: Target) -> int:
    """No float b passes through the cache, so there may be room to do the whole sum in one pass."""
    terms = iterations(loops.depth)
    fits = WORD_BYTES * DEEP_PANELS * width * terms <= target.cache_bytes // 2
    pays = target.isa.lanes == DEEP_LANES and loops.rows > 2 * STRIP_ROWS
    return max(terms, MAX_BLOCK_DEPTH) if fits and pays else MAX_BLOCK_DEPTH


def _widened_panels(loops: Loops, width: int, block_depth: int, target: Target) -> int:
    """As many as fill half of the cache; or a few less, if the threads then end together."""
    panels = math.ceil(loops.columns / width)
    most = even_part(panels, target.cache_bytes // WORD_BYTES // 2 // (block_depth * width))

    def longest_share(each: int) -> int:
        return math.ceil(math.ceil(panels / each) / target.threads) * each

    sizes = range(most, most // 2, -1)
    least = min(map(longest_share, sizes))
    return next(each for each in sizes if WORTHWHILE_SHARE * longest_share(each) <= least)


def _packs_rows(loops: Loops, last: Axis, streams: bool) -> bool:
    """A transposed a is read a few values to a cache line, and perhaps to a page."""
    rows = coalesce(loops.row)
    is_transposed = len(rows) == 1 and rows[0].a == 1 and abs(last.a) > STRIP_ROWS
    is_reread = loops.columns >= COLUMNS_WORTH_PACKING
    least = TERMS_WORTH_PACKING if streams else CACHED_TERMS_WORTH_PACKING
    return is_transposed and is_reread and iterations(loops.depth) >= least


def _fills_cache(loops: Loops, target: Target) -> bool:
    """A window's taps read the same values again, so only the innermost of the depth count."""
    terms, distinct = iterations(loops.depth), iterations(coalesce(loops.depth)[-1:])
    is_transposed = any(axis.a == 1 for axis in loops.row)
    a = loops.rows * (terms if is_transposed else distinct)
    values = iterations(loops.batch) * (a + loops.columns * (terms + loops.rows))
    return WORD_BYTES * values > 2 * target.cache_bytes * target.threads


def _is_in_order(loops: Loops, depth: Sequence[Axis], width: int, block_depth: int) -> bool:
    """Whether each operand is read from its start to its end, which the core itself sees coming."""
    if loops.rows <= FEW_ROWS:
        return loops.b_panel_stride is not None or loops.columns <= width
    is_one_panel = loops.columns <= width and iterations(loops.batch) == 1
    return is_one_panel and depth[-1].a == 1 and iterations(depth) <= block_depth


def choose_blocking(
    loops: Loops, depth: Sequence[Axis], context: Context, accumulates: bool, widens: bool
) -> Blocking:
    """`depth` is that of the loops, as the kernel gets it. With `widens`, b is narrow."""
    isa, terms = context.target.isa.suited_to(loops.columns), iterations(loops.depth)
    target, panel_bytes = replace(context.target, isa=isa), context.policy.panel_bytes
    width, has_room = panel_width(loops.columns, isa), panel_bytes >= PANEL_BYTES
    is_scattered = isa.lanes > 1 and abs(depth[-1].b) > 2 * width and terms > FEW_TERMS
    is_cold = target.runs_here and (context.outgrows_cache or _fills_cache(loops, target))
    least_rows = COLD_ROWS_WORTH_PACKING if is_cold else ROWS_WORTH_PACKING
    pays = is_scattered and loops.rows >= least_rows and has_room
    packs = must_pack(loops, isa) or pays or widens
    if isa.is_helium and not widens:
        packs = _packs_for_helium(loops, depth[-1], isa, panel_bytes)
    if packs and WORD_BYTES * width * FEW_TERMS > panel_bytes:
        width = isa.lanes
    if widens:  # less than a square of vectors would be transposed value by value
        panel_bytes = max(panel_bytes, WORD_BYTES * isa.lanes**2)
    room: int | None = panel_bytes if packs else PANEL_BYTES
    if not isa.is_application_core:
        room = min(panel_bytes, BOARD_PANEL_BYTES) if packs else None
    deepest, multiple = MAX_BLOCK_DEPTH, isa.lanes
    if widens_in_cache := widens and is_cold and isa.is_application_core:
        deepest, multiple = _widened_depth(loops, width, target), WIDENED_STEPS
    block_runs, block_steps = _depth_block(depth, width, isa, room, deepest, multiple)
    block_depth = block_runs * block_steps
    may_stream = isa.is_application_core and target.runs_here and (has_room or not packs)
    streams = may_stream and is_cold and not _is_in_order(loops, depth, width, block_depth)
    packs_rows = may_stream and has_room and _packs_rows(loops, depth[-1], streams)
    in_strips = streams or packs_rows
    most = _cached_block(loops, width, block_depth, in_strips, target)
    if widens_in_cache and in_strips:
        most = most[0], _widened_panels(loops, width, block_depth, target)
    # Threads that divide the columns do not repeat each other's packing. A weight's gradient goes
    # by rows all the same: the thread that computes a row is then the one that updates it.
    by_columns = (packs or loops.rows < loops.columns) and (streams or not accumulates)
    if packs_rows and loops.rows >= loops.columns:
        by_columns = False  # of two packed operands, they divide the larger
    block_rows, block_panels = _shared_block(loops, width, most, by_columns, target)
    if widens and isa.lanes == 1 and block_depth >= terms and loops.rows > block_rows:
        block_panels = 1  # so that a panel, once widened, serves all the blocks of rows
    return Blocking(
        panel_width=width,
        packs=(B if packs else 0) | (A if packs_rows else 0),
        streams=A | OUT | (0 if widens else B) if streams else 0,
        rows_lead=int(target.threads > 1 and _rows_lead(loops)),
        block_rows=block_rows,
        block_panels=block_panels,
        block_runs=block_runs,
        block_steps=block_steps,
    )


def is_better_turned(loops: Loops, context: Context) -> bool:
    """Whether packing a few rows, and turning the result, costs less than packing all of b."""
    isa, rows, depth = context.target.isa, coalesce(loops.row, at_least=1), coalesce(loops.depth)
    has_room = context.policy.panel_bytes >= PANEL_BYTES and context.target.runs_here
    is_plain = len(rows) == len(depth) == 1 and not coalesce(loops.batch)
    if not (isa.is_application_core and has_room and is_plain and depth[0].a == depth[0].b == 1):
        return False
    if loops.b_panel_stride is not None or loops.b_column_stride == 1 or loops.rows == 1:
        return False
    # In multiply-adds of one vector, for each vector of b.
    packing, width = TRANSPOSING_COST * isa.lanes, align(loops.rows, isa.lanes)
    moved = width * (context.target.threads / loops.columns + 1 / depth[0].size)
    turned = width * (NARROW_TILE_COST if width == isa.lanes else 1) + packing * moved
    return turned < WORTHWHILE * (loops.rows + packing)


def turned_blocking(turned: Loops, context: Context) -> Blocking:
    """A unit has all the columns, so the threads divide the rows, in whole vectors."""
    target, isa = context.target, replace(context.target.isa, narrower=None)
    alone = replace(context, target=replace(target, threads=1, isa=isa))
    blocking = choose_blocking(turned, turned.depth, alone, accumulates=False, widens=False)
    units = align(math.ceil(turned.rows / isa.block_rows), target.threads)
    return replace(
        blocking,
        streams=blocking.streams & ~OUT,  # it is in the scratch
        block_rows=align(math.ceil(turned.rows / units), isa.lanes),
        block_panels=math.ceil(turned.columns / blocking.panel_width),
    )
