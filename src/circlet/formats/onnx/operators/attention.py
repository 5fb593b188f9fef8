"""onnxruntime's fused attention."""

from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, translates
from circlet.formats.onnx.operators.decoder import SWAP_HEADS, causal_bias, heads_apart
from circlet.formats.onnx.operators.dense import dense
from circlet.formats.onnx.operators.fused import biased
from circlet.ir import Tensor
from circlet.support.errors import UnsupportedError


def _by_head(e: Emitter, x: Tensor, heads: int) -> Tensor:
    """[batch, heads, positions, depth], from [batch, positions, heads * depth]."""
    return e.transpose(heads_apart(e, x, heads), SWAP_HEADS)


def _is_visible(e: Emitter, mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """Whether a key may be read, shaped to broadcast against the scores."""
    if mask.shape in ((batch, keys), (batch, queries, keys)):
        rows = queries if mask.rank == 3 else 1
        return e.binary("GREATER", e.reshape(mask, (batch, 1, rows, keys)), 0)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"a mask of shape {mask.shape} is not supported")
    positions = e.constant(np.arange(keys), mask.dtype)
    ends, *starts = e.split_evenly(e.reshape(mask, (mask.size, 1, 1, 1)), mask.size // batch, 0)
    is_visible = e.binary("LESS", positions, ends)
    if starts:
        return e.op("LOGICAL_AND", is_visible, e.binary("GREATER_EQUAL", positions, starts[0]))
    return is_visible


def _attend(
    e: Emitter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    score_bias: Tensor | None,
    scale: float,
    penalty: float,
    is_causal: bool,
    past: int = 0,
) -> Tensor:
    """The operands are by head, and the result has its heads joined. `past` keys are old ones."""
    batch, heads, queries, depth = query.shape
    keys = key.shape[2]
    scores = e.op("BATCH_MATMUL", query, e.move_axis(key, -2, -1))
    scores = e.scaled(scores, scale or depth**-0.5)
    if score_bias:
        scores = e.add(scores, score_bias)
    if mask:
        scores = e.add(scores, e.select(_is_visible(e, mask, batch, queries, keys), 0, penalty))
    if is_causal and queries > 1:
        if keys != past + queries:
            raise UnsupportedError("it is unidirectional, with more or fewer keys than queries")
        scores = e.add(scores, e.shared(causal_bias, range(past, keys), keys, 0))
    mixed = e.op("BATCH_MATMUL", e.op("SOFTMAX", scores, beta=1.0), value)
    return e.reshape(e.transpose(mixed, SWAP_HEADS), (batch, queries, heads * value.shape[-1]))


def _refuse_shared_buffer(*inputs: Tensor | None) -> None:
    if any(inputs):
        raise UnsupportedError("its past and present share a buffer of a fixed length")


@translates("com.microsoft.Attention")
def attention(
    e: Emitter,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Tensor]:
    _refuse_shared_buffer(past_length)
    if do_rotary:
        raise UnsupportedError("its attribute do_rotary is not supported")
    joined = dense(e, x, e.transpose(weights, (1, 0)), bias)
    parts = e.split(joined, qkv_hidden_sizes or [joined.shape[-1] // 3] * 3, 2)
    query, key, value = (_by_head(e, part, num_heads) for part in parts)
    if past and past.size:
        key, value = (
            e.concatenate(pair, 2) for pair in zip(e.unstack(past), (key, value), strict=True)
        )
    is_causal, old = unidirectional == 1, key.shape[2] - query.shape[2]
    y = _attend(e, query, key, value, mask, score_bias, scale, mask_filter_value, is_causal, old)
    return [y] if e.output_count == 1 else [y, e.stack([key, value], 0)]


@translates("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    e: Emitter,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *buffering: Tensor | None,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Tensor]:
    _refuse_shared_buffer(*buffering)
    if key is None or value is None:
        raise UnsupportedError("its queries, keys and values are packed, as only GPUs take them")
    if e.output_count > 3:
        raise UnsupportedError("its output qk is not supported")
    biases: Sequence[Tensor | None] = [None] * 3
    if bias:
        width = query.shape[-1]
        e.mark(bias, "bias")
        biases = e.split(bias, [width, width, bias.size - 2 * width], 0)
    # Keys and values that come by head have their biases already.
    query, key, value = (
        x if x.rank == 4 else _by_head(e, biased(e, x, shift), num_heads)
        for x, shift in zip((query, key, value), biases, strict=True)
    )
    is_causal, old = unidirectional == 1, past_key.shape[2] if past_key else 0
    if past_key and past_value:
        key, value = e.concatenate([past_key, key], 2), e.concatenate([past_value, value], 2)
    y = _attend(e, query, key, value, mask, score_bias, scale, mask_filter_value, is_causal, old)
    return y, key, value
