"""onnxruntime's operators for language models: grouped attention and the rotary embedding."""

from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, translates
from circlet.ir import INT32, Tensor
from circlet.ops.normalization import GPT_J, GPT_NEOX
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

Positions = range | Tensor
"""The same for all samples, or [batch, positions]."""

LATER_INPUTS = (
    "head_sink",
    "k_scale",
    "v_scale",
    "q_norm_weight",
    "k_norm_weight",
    "query_seqlens",
)
LOWEST = float(np.finfo(np.float32).min)
SWAP_HEADS = (0, 2, 1, 3)


def _refuse(**is_unusual: bool) -> None:
    for name in filter(is_unusual.get, is_unusual):
        raise UnsupportedError(f"its attribute {name} is not supported")


def heads_apart(e: Emitter, x: Tensor, heads: int) -> Tensor:
    """[batch, positions, heads, depth], from [batch, positions, heads * depth]."""
    require(x.rank == 3, f"its input {x.shape} does not have three axes")
    batch, length, width = x.shape
    require(heads > 0 and width % heads == 0, f"{width} channels make no {heads} heads")
    return e.reshape(x, (batch, length, heads, width // heads))


def _angles(e: Emitter, table: Tensor, positions: Positions, interleaved: int) -> Tensor:
    """[batch or 1, positions, 1, turned values], from a table with a column for each pair."""
    require(table.rank == 2, f"its table {table.shape} is not a matrix")
    e.mark(table, "fixed")
    if isinstance(positions, range):
        fits = positions.start >= 0 and positions.stop <= table.shape[0]
        require(fits, f"the model has {table.shape[0]} positions, not {positions.stop}")
        rows = e.unsqueeze(e.take(table, {0: positions}), 0)
    else:
        rows = e.op("GATHER", table, positions, axis=0)
    *leading, pairs = rows.shape
    rows = e.reshape(rows, (*leading, pairs, 1) if interleaved else (*leading, 1, pairs))
    return e.reshape(e.concatenate([rows, rows], 3 if interleaved else 2), (*leading, 1, 2 * pairs))


def _rotated(e: Emitter, x: Tensor, sines: Tensor, cosines: Tensor, interleaved: int) -> Tensor:
    """Values beyond the tables' width stay as they are."""
    turned, depth = sines.shape[-1], x.shape[-1]
    require(turned <= depth, f"its tables turn {turned} values, but a head has {depth}")
    first, rest = e.take(x, {3: range(turned)}), e.take(x, {3: range(turned, depth)})
    mode = GPT_J if interleaved else GPT_NEOX
    return e.concatenate([e.op("ROPE", first, sines, cosines, mode=mode), rest], 3)


@translates("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    e: Emitter,
    x: Tensor,
    position_ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching != 0, scale=scale != 1)
    require(x.rank in (3, 4) and cosines.rank == 2, f"{x.shape} does not fit {cosines.shape}")
    turned = 2 * cosines.shape[1]
    if rotary_embedding_dim not in (0, turned):
        raise UnsupportedError("its tables are wider than its rotary_embedding_dim needs")
    if x.rank == 4:
        apart = e.transpose(x, SWAP_HEADS)
    else:
        apart = heads_apart(e, x, num_heads or x.shape[-1] // turned)
    batch, length = apart.shape[:2]
    positions = e.cast(position_ids, INT32)
    if positions.rank < 2 and positions.size == 1:  # the first position
        positions = e.add(e.reshape(positions, (1, 1)), e.indices([range(length)]))
    fits = positions.shape in ((batch, length), (1, length))
    require(fits, f"its positions {positions.shape} do not fit {x.shape}")
    tables = (e.shared(_angles, table, positions, interleaved) for table in (sines, cosines))
    y = _rotated(e, apart, next(tables), next(tables), interleaved)
    return e.transpose(y, SWAP_HEADS) if x.rank == 4 else e.reshape(y, x.shape)


def _appended(e: Emitter, past: Tensor, new: Tensor, starts: Tensor, slots: int) -> Tensor:
    """Each sample's new positions follow its own old ones, and zeros follow those."""
    old, length = past.shape[2], new.shape[2]
    fits = past.shape[:2] == new.shape[:2] and past.shape[3:] == new.shape[3:]
    require(fits, f"its past {past.shape} does not fit {new.shape}")
    joined = e.pad(e.concatenate([past, new], 2), [(0, 0), (0, 0), (0, 1), (0, 0)])
    places = e.indices([range(slots)])
    later = e.binary("MINIMUM", e.add(e.sub(places, starts), old), old + length)
    sources = e.select(e.binary("LESS", places, starts), places, later)
    return e.op("GATHER", joined, sources, axis=2, batch_dims=1)


def causal_bias(e: Emitter, positions: Positions, keys: int, window: int) -> Tensor:
    """[batch or 1, 1, queries, keys]. It is computed and not stored, since it grows with the
    square, and the compiler's causal flag mostly takes its place."""
    own = e.indices([positions]) if isinstance(positions, range) else positions
    own = e.reshape(own, (own.shape[0], 1, own.shape[1], 1))
    places = e.indices(np.arange(keys))
    is_hidden = e.binary("GREATER", places, own)
    if 0 < window < keys:
        is_too_old = e.binary("LESS_EQUAL", places, e.sub(own, window))
        is_hidden = e.op("LOGICAL_OR", is_hidden, is_too_old)
    return e.select(is_hidden, LOWEST, 0)


def _in_groups(e: Emitter, x: Tensor, groups: int) -> Tensor:
    """The heads that share their keys get an axis of their own, along which those broadcast."""
    batch, heads, *matrix = x.shape
    return e.reshape(x, (batch, min(groups, heads), max(heads // groups, 1), *matrix))


@translates("com.microsoft.GroupQueryAttention")
def group_query_attention(
    e: Emitter,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    score_bias: Tensor | None = None,
    *later: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
) -> Sequence[Tensor]:
    """Padding is on the right, where no token sees it. So without a past, no length matters."""
    require(len(later) <= len(LATER_INPUTS), "it has too many inputs")
    for name, tensor in zip(LATER_INPUTS, later, strict=False):
        if tensor:
            raise UnsupportedError(f"its input {name} is not supported")
    _refuse(causal=not causal, qk_output=qk_output != 0, smooth_softmax=smooth_softmax == 1)
    fits = kv_num_heads > 0 and num_heads % kv_num_heads == 0
    require(fits, f"{num_heads} heads of queries cannot share {kv_num_heads} of keys")
    counts = (num_heads, kv_num_heads, kv_num_heads)
    if key and value:
        q, k, v = map(heads_apart, (e, e, e), (query, key, value), counts)
    else:
        require(not (key or value), "it has only one of keys and values")
        q, k, v = e.split(heads_apart(e, query, sum(counts)), counts, 2)
    batch, length, _, depth = q.shape
    require(k.shape == v.shape == (batch, length, kv_num_heads, depth), "its keys do not fit")

    old = past_key.shape[2] if past_key else 0
    if old and sliding_window_cache:
        raise UnsupportedError("with sliding_window_cache, it runs only without a past")
    total = e.integers(total_length, "total_sequence_length")[0] if old else length
    starts = e.indices(np.zeros((batch, 1)))
    positions: Positions = range(length)
    if total > length:
        starts = e.sub(e.reshape(e.cast(last_positions, INT32), (batch, 1)), length - 1)
        positions = e.add(starts, e.indices([range(length)]))
    if do_rotary:
        if cosines is None or sines is None:
            raise UnsupportedError("it has do_rotary, but no cos_cache and sin_cache")
        places = position_ids or positions
        if position_ids and total == length:  # onnxruntime counts a prompt on from its first
            first = e.cast(e.take(position_ids, {1: range(1)}), INT32)
            places = e.add(first, e.indices([range(length)]))
        tables = [
            e.shared(_angles, table, places, rotary_interleaved) for table in (sines, cosines)
        ]
        q, k = (_rotated(e, x, tables[0], tables[1], rotary_interleaved) for x in (q, k))
    q, k, v = (e.transpose(x, SWAP_HEADS) for x in (q, k, v))
    if old and past_key and past_value:
        k = _appended(e, past_key, k, starts, max(total, old))
        v = _appended(e, past_value, v, starts, max(total, old))

    queries, keys, values = (
        _in_groups(e, e.take(x, {2: range(min(total, x.shape[2]))}), kv_num_heads)
        for x in (q, k, v)
    )
    scores = e.op("BATCH_MATMUL", queries, keys, adjoint_rhs=True)
    scores = e.scaled(scores, (scale or depth**-0.5) / (softcap if softcap > 0 else 1))
    if softcap > 0:
        scores = e.scaled(e.op("TANH", scores), softcap)
    if score_bias:
        scores = e.add(scores, _in_groups(e, score_bias, kv_num_heads))
    future = e.shared(causal_bias, positions, total, local_window_size)
    scores = e.add(scores, e.shared(_in_groups, future, kv_num_heads))
    mixed = e.op("BATCH_MATMUL", e.op("SOFTMAX", scores, beta=1.0), values)
    mixed = e.transpose(e.reshape(mixed, q.shape), SWAP_HEADS)
    return e.reshape(mixed, (batch, length, num_heads * depth)), k, v
