"""ONNX models with If, and decoders with a cache of keys and values."""

import numpy as np

from support.onnx_flow import (
    held,
    literal,
)
from support.onnx_models import build

HIGH, LOW = np.array(16000), np.array(8000)


def by_rate(rate="rate", last="Identity", inputs="float[2, 4] x, int64 rate"):
    """Both sides call their weights w and b, and hold them in both ways."""
    return build(
        f"""({inputs}) => (float[2, 3] y) {{
            is_high = Equal({rate}, high)
            y = If(is_high) <
                then_branch = a () => (float[2, 3] z) <{literal("w", 4, 3, seed=1)}> {{
                    {held("b", 3, seed=2)} p = MatMul(x, w) s = Add(p, b) z = {last}(s)
                }},
                else_branch = b () => (float[2, 3] z) <{literal("b", 3, seed=3)}> {{
                    {held("w", 4, 3, seed=4)} p = MatMul(x, w) s = Add(p, b) z = {last}(s)
                }}>
        }}""",
        high=HIGH,
    )


def two_frame_sizes():
    """As in Silero's detector, one side fits fewer lengths than the other."""
    return build(
        f"""(float[1, T] x, int64 rate) => (float[1, 2] y) {{
            is_high = Equal(rate, high)
            y = If(is_high) <
                then_branch = a () => (float[1, 2] z) <{literal("w", 4, 2)}> {{
                    frames = Reshape(x, fours) p = MatMul(frames, w) z = ReduceMean <axes = [0]> (p)
                }},
                else_branch = b () => (float[1, 2] z) <{literal("v", 32, 2)}> {{
                    z = MatMul(x, v)
                }}>
        }}""",
        high=HIGH,
        fours=np.int64([-1, 4]),
    )


def attention(keys, y="y", present="present", weights=("q", "k")):
    return f"""
        e = Gather(table, ids) queries = MatMul(e, {weights[0]}) new = MatMul(e, {weights[1]})
        {present} = {keys}
        turned = Transpose <perm = [0, 2, 1]> ({present})
        scores = MatMul(queries, turned)
        row = Unsqueeze(attention_mask, second) real = Cast <to = 1> (row) penalty = Log(real)
        masked = Add(scores, penalty) p = Softmax(masked) {y} = MatMul(p, {present})"""


def with_symbols(proto, **symbols):
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in symbols:
                dim.dim_param = symbols[dim.dim_param]
    return proto


def decoder(length="S", total="T", past="past"):
    proto = build(
        f"""(int64[N, {length}] ids, float[N, P, 4] {past}, int64[N, T] attention_mask)
            => (float[N, {length}, 4] y, float[N, T, 4] present) {{
            {attention(f"Concat <axis = 1> ({past}, new)")}
        }}""",
        table=(9, 4),
        q=(4, 4),
        k=(4, 4),
        second=np.int64([1]),
    )
    return with_symbols(proto, T=total)


def merged(with_cache="", without=""):
    """As Optimum joins the two decoders. Each side may hold weights of its own."""
    outputs = "(float[N, S, 4] z, float[N, T, 4] all)"
    shared = {} if without else {"q": (4, 4)}
    return build(
        f"""(int64[N, S] ids, float[N, P, 4] past, int64[N, T] attention_mask,
             bool[1] use_cache_branch) => (float[N, S, 4] y, float[N, T, 4] present) {{
            y, present = If(use_cache_branch) <
                then_branch = a () => {outputs} {with_cache} {{
                    {attention("Concat <axis = 1> (past, new)", "z", "all")}
                }},
                else_branch = b () => {outputs} {without} {{
                    {attention("Identity(new)", "z", "all")}
                }}>
        }}""",
        table=(9, 4),
        k=(4, 4),
        second=np.int64([1]),
        **shared,
    )
