"""ONNX models with Loop and Scan, in the forms that tf2onnx and PyTorch write."""

import numpy as np

from support.onnx_flow import (
    held,
    literal,
)
from support.onnx_models import build

NUMBERS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "yes": np.array(True),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "third": np.int64([2]),
}
CELL = "a = MatMul(part, w) b = MatMul(h, r) sum = Add(a, b) next = Tanh(sum)"
STATE = "float[N, 4] h"


def looping(nodes, output="N, T, 4", inner=""):
    """`nodes` have the sequence x, its `length`, and a first state `start`."""
    return build(
        f"""(float[N, T, 3] x) => (float[{output}] y) {{
            shape = Shape(x)
            length = Gather(shape, one)
            opening = Gather <axis = 1> (x, zero)
            start = MatMul(opening, v)
            {nodes}
        }}""",
        **NUMBERS,
        v=(3, 4),
        **({} if inner else {"w": (3, 4), "r": (4, 4)}),
    )


def counted(read, more="", limit="length", inner=""):
    return looping(
        f"""{more}
        last, all = Loop({limit}, yes, start) <body = body (int64 t, bool go, {STATE})
            => (bool on, float[N, 4] next, float[N, 4] result) {inner} {{
            on = Identity(go) {read} {CELL} result = Identity(next)
        }}>
        y = Transpose <perm = [1, 0, 2]> (all)""",
        output="N, S, 4",
        inner=inner,
    )


def written(position="t", also=""):
    """As PyTorch spells ys[:, t] = h."""
    return looping(
        f"""
        batch = Gather(shape, zero)
        rows = Range(zero, batch, one)
        column = Unsqueeze(rows, second)
        width = Constant <value = int64[1] {{4}}> ()
        leading = Slice(shape, first, third)
        whole = Concat <axis = 0> (leading, width)
        empty = ConstantOfShape <value = float[1] {{0.25}}> (whole)
        last, y = Loop(length, yes, start, empty) <body = body
            (int64 t, bool go, {STATE}, float[N, T, 4] ys)
            => (bool on, float[N, 4] out, float[N, T, 4] filled) {{
            on = Identity(go) part = Gather <axis = 1> (x, t) {CELL}
            {also or "out = Identity(next)"}
            half = Div(t, two)
            nothing = Mul(column, zero)
            times = Add(nothing, {position})
            places = Concat <axis = 1> (column, times)
            filled = ScatterND(ys, places, next)
        }}>"""
    )


READ = "part = Gather <axis = 1> (x, t)"
SCANS = {
    "a trip count": counted(READ),
    "weights in the body": counted(
        f"{READ} {held('r', 4, 4)}", inner=f"<{literal('w', 3, 4, seed=1)}>"
    ),
    "negative indices": counted("up = Add(t, one) back = Neg(up) part = Gather <axis=1> (x, back)"),
    "every other step": counted(
        "at = Mul(t, two) part = Gather <axis = 1> (x, at)", "half = Div(length, two)", "half"
    ),
    "windows": counted(
        """from = Unsqueeze(t, first) to = Add(from, two) window = Slice(x, from, to, second)
        part = ReduceMean <axes = [1], keepdims = 0> (window)""",
        "fewer = Sub(length, one)",
        "fewer",
    ),
    "the counter as a number": counted(
        "row = Gather <axis = 1> (x, t) f = Cast <to = 1> (t) c = Cos(f) part = Mul(row, c)"
    ),
    "a branch on the counter": counted(
        """row = Gather <axis = 1> (x, t) early = Less(t, two)
        part = If(early) <then_branch = p () => (float[N, 3] s) { s = Sin(row) },
                          else_branch = q () => (float[N, 3] s) { s = Neg(row) }>"""
    ),
    "a count down, with carried weights": looping(
        f"""top = Sub(length, one)
        y, end, same = Loop("", yes, start, top, r0) <body = body
            (int64 i, bool go, {STATE}, int64 t, float[4, 4] r)
            => (bool on, float[N, 4] next, int64 down, float[4, 4] kept) {{
            {READ} {CELL} kept = Identity(r) down = Sub(t, one)
            real = Cast <to = 1> (down) bound = Constant <value = float {{-0.5}}> ()
            on = Greater(real, bound)
        }}>""".replace("top = Sub", "r0 = Identity(r) top = Sub"),
        output="N, 4",
    ),
    "sequences": looping(
        f"""parts = SplitToSequence <axis = 1, keepdims = 0> (x)
        count = SequenceLength(parts)
        begun = SequenceConstruct(start)
        last, all = Loop(count, yes, start, begun) <body = body
            (int64 t, bool go, {STATE}, seq(float[N, 4]) before)
            => (bool on, float[N, 4] next, seq(float[N, 4]) after) {{
            on = Identity(go) part = SequenceAt(parts, t) {CELL}
            after = SequenceInsert(before, next)
        }}>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (all)""",
        output="N, S, 4",
    ),
    "writes": written(),
    "writes that repeat and leave gaps": written("half"),
    "writes that are read again": written(
        also="mean = ReduceMean <axes = [1], keepdims = 0> (ys) out = Add(next, mean)"
    ),
    "a loop in a loop": counted(
        """row = Gather <axis = 1> (x, t)
        part = Loop(two, yes, row) <body = inner (int64 j, bool g, float[N, 3] p)
            => (bool o, float[N, 3] q) { o = Identity(g) s = Sin(p) q = Add(s, row) }>"""
    ),
    "Scan, backward": looping(
        f"""last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-2], scan_output_directions = [1],
            body = body ({STATE}, float[N, 3] part) => (float[N, 4] next, float[N, 4] result) {{
            {CELL} result = Identity(next)
        }}>"""
    ),
}
UNROLLED = {
    "a growing window": counted(
        """from = Unsqueeze(t, first) to = Add(from, one) window = Slice(x, first, to, second)
        part = ReduceMean <axes = [1], keepdims = 0> (window)"""
    ),
    "a growing carry": looping(
        f"""begun = Unsqueeze(start, second)
        y = Loop(length, yes, begun) <body = body (int64 t, bool go, float[N, A, 4] before)
            => (bool on, float[N, B, 4] after) {{
            on = Identity(go) h = ReduceMean <axes = [1], keepdims = 0> (before) {READ} {CELL}
            new = Unsqueeze(next, second) after = Concat <axis = 1> (before, new)
        }}>""",
        output="N, S, 4",
    ),
    "a counter that doubles": looping(
        f"""y, end = Loop("", yes, start, one) <body = body (int64 i, bool go, {STATE}, int64 t)
            => (bool on, float[N, 4] next, int64 twice) {{
            {READ} {CELL} twice = Mul(t, two) on = Less(twice, length)
        }}>""",
        output="N, 4",
    ),
    "a weight for each step": counted(
        f"{READ} r = Gather(layers, t)",
        limit="two",
        inner=f"<{literal('w', 3, 4)}, {literal('layers', 2, 4, 4)}>",
    ),
}
