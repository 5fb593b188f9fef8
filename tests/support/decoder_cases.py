"""The operators of language models: for each case its inputs, nodes and weights."""

import numpy as np

from support.onnx_models import build, normal

BATCH, LENGTH, DEPTH = 3, 5, 16
X = normal(BATCH, LENGTH, 8)

SCATTERED = np.int64([[3, 1, 4, 1, 5], [3, 2, 6, 5, 9], [3, 1, 2, 3, 4]])
PROJECTIONS = {"wq": (8, 4 * DEPTH), "wk": (8, 2 * DEPTH), "wv": (8, 2 * DEPTH)}
PACKED = {"w": (8, 8 * DEPTH)}
TYPES = {"float32": "float", "int32": "int32", "int64": "int64"}


def tables(pairs=DEPTH // 2):
    angles = normal(12, pairs)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def model_of(inputs, nodes, weights, outputs="float[] y", opset=22):
    declared = ", ".join(
        f"{TYPES[x.dtype.name]}[{', '.join(map(str, ['N', *x.shape[1:]]))}] {name}"
        for name, x in inputs.items()
    )
    body = nodes.replace("ms.", "com.microsoft.")
    return build(f"({declared}) => ({outputs}) {{ {body} }}", opset, **weights)


def grouped(options="", packed=False, rotary=None, later="", **more):
    project = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
    project, qkv = ("q = MatMul(x, w)", 'q, "", ""') if packed else (project, "q, k, v")
    rest = ", cos, sin" if rotary else ', "", ""'
    options += ", do_rotary = 1" if rotary else ""
    node = f"""{project} y, pk, pv = ms.GroupQueryAttention <num_heads = 4, kv_num_heads = 2
        {options}> ({qkv}, "", "", last, total{rest}{later})"""
    inputs = {"x": X, "last": np.full(BATCH, LENGTH - 1, np.int32), **more}
    weights = (PACKED if packed else PROJECTIONS) | {"total": np.int32(LENGTH)} | (rotary or {})
    return inputs, node, weights


def rotary(options="", positions=SCATTERED, pairs=DEPTH // 2):
    node = f"h = MatMul(x, w) y = ms.RotaryEmbedding {options} (h, at, cos, sin)"
    return {"x": X, "at": positions}, node, PACKED | tables(pairs)


CASES = {
    "separate": grouped(),
    "packed_rotary": grouped(packed=True, rotary=tables()),
    "interleaved": grouped(", rotary_interleaved = 1, scale = 0.1", rotary=tables()),
    "softcap": grouped(", softcap = 1.5"),
    "window": grouped(", local_window_size = 2"),
    "positions": grouped(rotary=tables(), later=", at", at=SCATTERED),
    "bias": grouped(later=', "", bias', bias=normal(BATCH, 4, LENGTH, LENGTH)),
    "shared_bias": grouped(later=', "", bias', bias=normal(BATCH, 1, LENGTH, LENGTH)),
    "rotary": rotary(),
    "rotary_interleaved": rotary("<interleaved = 1>"),
    "rotary_in_part": rotary("<num_heads = 8, rotary_embedding_dim = 8>", pairs=4),
    "rotary_by_head_from_an_offset": (
        {"x": normal(BATCH, 2, LENGTH, 8)},
        "h = MatMul(x, w) y = ms.RotaryEmbedding(h, first, cos, sin)",
        {"w": (8, DEPTH), "first": np.int64([3])} | tables(),
    ),
}
