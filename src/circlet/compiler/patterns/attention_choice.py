"""Whether attention is faster fused, and how its gradient is shared among threads."""

import math
from typing import NamedTuple

from circlet.compiler.options import CompileOptions
from circlet.ops import Context
from circlet.ops.attention import gradient_scratch

LARGE_SQUARE = 512 * 512
"""From so many scores for each head, memory decides."""
FAST_DEPTH = 64
DEEPEST = 128
"""The deeper the heads, the less the softmax matters beside the products, of which the fused form
has seven with its gradient and the other six."""
FEW_QUERIES = 64
KEYS_PER_QUERY = 4
"""With few queries and more keys than this for each, the gradient mostly moves keys about."""
LEAST_PART = 64
BUSY_ENOUGH = 0.8


class AttentionShape(NamedTuple):
    heads: int
    """Of a file batch."""
    queries: int
    keys: int
    depth: int


def _busy_share(units: int, threads: int) -> float:
    return units / (threads * math.ceil(units / threads))


def query_parts(shape: AttentionShape, learns: bool, options: CompileOptions) -> int | None:
    """Into how many parts each head's queries are cut; or None to leave it spelled out.

    The gradient gives a thread whole heads, so with few of them each part counts as one.
    """
    heads, queries, keys, depth = shape
    saves_memory = queries * keys >= LARGE_SQUARE
    if not options.policy.keeps_copies:
        scratch = gradient_scratch(queries, keys, depth, Context(options.target, options.policy))
        # Spelled out, a gradient holds the scores twice.
        saves_memory |= options.worker_target.threads * scratch < 2 * heads * queries * keys
    if not learns:
        return 1 if saves_memory or depth <= DEEPEST else None
    units, threads = heads * options.batching.file_batches, options.worker_target.threads
    most = min(max(queries // LEAST_PART, 1), 2 * threads)
    shares = {n: _busy_share(n * units, threads) for n in range(1, most + 1) if queries % n == 0}
    parts = max(shares, key=lambda n: min(shares[n], BUSY_ENOUGH))
    is_shallow = depth <= FAST_DEPTH or depth <= min(DEEPEST, queries)
    has_queries = queries > FEW_QUERIES or keys <= KEYS_PER_QUERY * queries
    is_shared = shares[parts] >= BUSY_ENOUGH or queries <= FEW_QUERIES
    return parts if saves_memory or (is_shallow and has_queries and is_shared) else None
