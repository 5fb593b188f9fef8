"""The layers, activations and normalizations that onnxruntime's optimizers fuse."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from circlet.formats.onnx.emitter import TRANSLATIONS, Emitter, translates
from circlet.formats.onnx.operators.dense import gemm, matmul
from circlet.formats.onnx.operators.movement import gather
from circlet.formats.onnx.operators.reduction import layer_normalization, rms_normalization
from circlet.formats.onnx.operators.windows import conv
from circlet.ir import FLOAT32, INT32, Tensor
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError

ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Each with its attributes, in the order in which FusedConv lists their values."""

translates("SimplifiedLayerNormalization")(rms_normalization)


def _activated(e: Emitter, x: Tensor, activation: str, options: Mapping[str, float]) -> Tensor:
    if not activation:
        return x
    if activation not in ACTIVATIONS:
        raise UnsupportedError(f"its activation {activation} is not supported")
    y = TRANSLATIONS[activation].function(e, x, **options)
    assert isinstance(y, Tensor)
    return y


def biased(e: Emitter, x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    require(bias.shape == x.shape[-1:], f"its bias {bias.shape} does not fit {x.shape}")
    e.mark(bias, "bias")
    return e.add(x, bias)


@translates("com.microsoft.FusedConv")
def fused_conv(
    e: Emitter,
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    y = conv(
        e,
        x,
        filters,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    names = ACTIVATIONS.get(activation, ())
    require(len(activation_params) >= len(names), f"{activation} lacks its activation_params")
    options = dict(zip(names, activation_params, strict=False))
    return _activated(e, e.add(y, residual) if residual else y, activation, options)


@translates("com.microsoft.FusedGemm")
def fused_gemm(
    e: Emitter,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(e, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    names = ACTIVATIONS.get(activation, ())
    options = {name: value for name in names if (value := given.get(name)) is not None}
    return _activated(e, y, activation, options)


def _as_factor(e: Emitter, x: Tensor, transposes: int, starts_with_rows: int) -> Tensor:
    if starts_with_rows:
        x = e.move_axis(x, 0, -2)
    return e.move_axis(x, -2, -1) if transposes and x.rank > 1 else x


@translates("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    e: Emitter,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = _as_factor(e, a, transA, transBatchA), _as_factor(e, b, transB, transBatchB)
    return e.scaled(matmul(e, a, b), alpha)


def _gelu(approximate: bool, e: Emitter, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return e.op("GELU", biased(e, x, bias), approximate=approximate)


translates("com.microsoft.Gelu", "com.microsoft.BiasGelu")(functools.partial(_gelu, False))
translates("com.microsoft.FastGelu")(functools.partial(_gelu, True))


@translates("com.microsoft.QuickGelu")
def quick_gelu(e: Emitter, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return e.mul(x, e.op("LOGISTIC", e.scaled(x, alpha)))


@translates("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    e: Emitter,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Tensor]:
    total = e.add(biased(e, x, bias), skip)
    return *layer_normalization(e, total, scale, shift, epsilon=epsilon), total


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    e: Emitter,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Tensor | None]:
    total = e.add(biased(e, x, bias), skip)
    return rms_normalization(e, total, scale, epsilon=epsilon), None, None, total


@translates("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    e: Emitter,
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Tensor]:
    """The result, each sample's length, and the sum of the embeddings."""
    batch, length = ids.shape
    positions = positions or e.indices(np.arange(length))
    total = e.add(gather(e, word_table, ids), gather(e, position_table, positions))
    if segments and segment_table:
        total = e.add(total, gather(e, segment_table, segments))
    if mask:
        is_token = e.cast(e.binary("EQUAL", mask, 1), FLOAT32)
        lengths = e.cast(e.reduce("SUM", is_token, [1], keep=False), INT32)
    else:
        lengths = e.indices(np.zeros(batch))
    return layer_normalization(e, total, scale, shift, epsilon=epsilon)[0], lengths, total
