"""onnxruntime's fused operators: for each case its inputs, nodes and weights."""

import numpy as np

from support.onnx_models import normal

IMAGES, ROWS, TOKENS = {"x": normal(3, 2, 5, 5)}, {"x": normal(3, 8)}, {"x": normal(3, 5, 8)}
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 0]])
LENGTHS = np.int32([5, 2, 3])
IDS = np.arange(15, dtype=np.int32).reshape(3, 5) % 7

FILTERS = {"w": (2, 2, 3, 3), "b": (2,)}
DENSE = {"w": (8, 8), "b": (8,)}
NORM = {"w": (8, 8), "g": (8,), "b": (8,)}
QKV = {"w": (8, 24), "b": (24,)}
PROJECTIONS = {"wq": (8, 8), "wk": (8, 8), "wv": (8, 8)}
TABLES = {"words": (7, 8), "places": (9, 8), "g": (8,), "beta": (8,)}
PROJECT = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"


def conv(activation, numbers=None, residual=""):
    params = f", activation_params = {numbers}" if numbers else ""
    options = f'pads = [1, 1, 1, 1], activation = "{activation}"{params}'
    return IMAGES, f"y = ms.FusedConv <{options}> (x, w, b{residual})", FILTERS


def gemm(activation, options):
    return ROWS, f'y = ms.FusedGemm <activation = "{activation}", {options}> (x, w, b)', DENSE


def attention(options="", **more):
    node = f"y = ms.Attention <num_heads = 2{options}> ({', '.join(['x', 'w', 'b', *more])})"
    return TOKENS | more, node, QKV


def multi_head(options="", **more):
    names = ", ".join(["q", "k", "v", "b", *more])
    node = f"{PROJECT} y = ms.MultiHeadAttention <num_heads = 2{options}> ({names})"
    return TOKENS | more, node, PROJECTIONS | {"b": (24,)}


CASES = {
    "conv_relu_residual": conv("Relu", residual=", x"),
    "conv_clip": conv("Clip", [-0.5, 2.0]),
    "conv_leaky": conv("LeakyRelu", [0.3]),
    "conv_hard_sigmoid": conv("HardSigmoid", [0.3, 0.4]),
    "gemm_tanh": gemm("Tanh", "transB = 1, alpha = 0.5"),
    "gemm_leaky": gemm("LeakyRelu", "activation_alpha = 0.2"),
    "gemm_selu": gemm("Selu", "activation_alpha = 1.2, activation_gamma = 0.7"),
    "matmul": (TOKENS, "y = ms.FusedMatMul <alpha = 0.5, transB = 1> (x, w)", {"w": (3, 8)}),
    "matmul_batch_moved": (
        TOKENS,
        """h = MatMul(x, w) t = Transpose <perm = [1, 0, 2]> (h)
        y = ms.FusedMatMul <transA = 1, transBatchA = 1, transBatchB = 1> (t, t)""",
        {"w": (8, 4)},
    ),
    "gelus": (
        TOKENS,
        "h = MatMul(x, w) a = ms.Gelu(h) c = ms.QuickGelu <alpha = 1.5> (a) y = ms.FastGelu(c)",
        {"w": (8, 8)},
    ),
    "bias_gelu": (TOKENS, "h = MatMul(x, w) y = ms.BiasGelu(h, b)", DENSE),
    "fast_gelu": (TOKENS, "h = MatMul(x, w) y = ms.FastGelu(h, b)", DENSE),
    "old_norms": (
        TOKENS,
        "h = MatMul(x, w) n = LayerNormalization(h, g, b) y = SimplifiedLayerNormalization(n, r)",
        NORM | {"r": (8,)},
    ),
    "skip_norm": (
        TOKENS,
        """h = MatMul(x, w) n, "", "", sum = ms.SkipLayerNormalization(h, x, g, beta, b)
        y = Mul(n, sum)""",
        NORM | {"beta": (8,)},
    ),
    "skip_rms_norm": (
        TOKENS,
        """h = MatMul(x, w)
        n, "", "", sum = ms.SkipSimplifiedLayerNormalization <epsilon = 0.1> (h, x, g, b)
        y = Mul(n, sum)""",
        NORM,
    ),
    "embeddings_and_attention": (
        {"ids": IDS, "segments": IDS % 2, "mask": MASK},
        """h, ends = ms.EmbedLayerNormalization(ids, segments, words, places, kinds, g, beta, mask)
        y = ms.Attention <num_heads = 2> (h, w, b, ends)""",
        TABLES | QKV | {"kinds": (2, 8)},
    ),
    "embeddings_at_positions": (
        {"ids": IDS, "at": IDS[::-1].copy()},
        """h, lengths, sum = ms.EmbedLayerNormalization(ids, "", words, places, "", g, beta, "", at)
        y = Add(h, sum)""",
        TABLES,
    ),
    "attention": attention(", scale = 0.2"),
    "attention_mask": attention(mask=MASK),
    "attention_soft_mask": attention(", mask_filter_value = -2.0", mask=MASK),
    "attention_mask_by_query": attention(mask=np.int32(normal(3, 5, 5) > 0) | np.eye(5, dtype="i")),
    "attention_ends_and_starts": (
        TOKENS | {"ends": LENGTHS, "starts": np.int32([2, 0, 1])},
        "both = Concat <axis = 0> (ends, starts) y = ms.Attention <num_heads = 2> (x, w, b, both)",
        QKV,
    ),
    "attention_causal": attention(", unidirectional = 1"),
    "attention_causal_mask": attention(", unidirectional = 1, mask_filter_value = -2.0", mask=MASK),
    "attention_unequal": attention(", qkv_hidden_sizes = [6, 6, 12]"),
    "attention_score_bias": (
        TOKENS | {"bias": normal(3, 2, 5, 5)},
        'y = ms.Attention <num_heads = 2> (x, w, b, "", "", bias)',
        QKV,
    ),
    "multi_head": multi_head(),
    "multi_head_lengths": multi_head(lengths=LENGTHS),
    "multi_head_mask_and_bias": multi_head(mask=MASK, bias=normal(3, 1, 5, 5)),
    "multi_head_causal": multi_head(", unidirectional = 1"),
    "multi_head_causal_mask": multi_head(
        ", unidirectional = 1, mask_filter_value = -2.0", mask=MASK
    ),
    "multi_head_across": (
        TOKENS | {"k": normal(3, 2, 7, 4), "v": normal(3, 2, 7, 4, seed=1)},
        "q = MatMul(x, w) y = ms.MultiHeadAttention <num_heads = 2> (q, k, v, b)",
        {"w": (8, 8), "b": (24,)},
    ),
}
