"""Loop and Scan, in the forms that tf2onnx and PyTorch write."""

import numpy as np
import pytest

import circlet
from support.onnx_flow import (
    assert_gradients_match,
    assert_runs_alike,
    held,
    literal,
    trained_and_saved,
)
from support.onnx_models import build, normal, write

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
QUICK = ("weights in the body", "sequences", "writes", "a growing carry")


def each(cases):
    marked = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in cases]
    return pytest.mark.parametrize("name", marked)


@each(SCANS | UNROLLED)
def test_a_loop_runs_trains_and_saves(name, tmp_path):
    proto, x = (SCANS | UNROLLED)[name], normal(2, 5, 3)
    model = circlet.load(path := write(tmp_path, proto))
    assert_runs_alike(model, proto, x)
    assert_gradients_match(model, proto, x)
    recurrence = "layers" if name == "a weight for each step" else "r"
    assert trained_and_saved(model, path, [x]) == {"v", "w", recurrence}


@each(SCANS)
def test_a_graph_does_not_grow_with_the_steps(name, tmp_path):
    model = circlet.load(write(tmp_path, SCANS[name]))
    short, long = (circlet.with_input_shapes(model, {"x": (1, n, 3)}) for n in (10, 1200))
    assert len(short.graph.nodes) == len(long.graph.nodes)
    if name == "writes":
        assert_runs_alike(long, SCANS[name], normal(1, 1200, 3))


@pytest.mark.parametrize("name", ["a trip count", "sequences", "writes"])
def test_reads_and_writes_at_the_counter_leave_the_body(name, tmp_path):
    model = circlet.with_input_shapes(circlet.load(write(tmp_path, SCANS[name])), {"x": (1, 99, 3)})
    (loop,) = [node for node in model.graph.nodes if node.op == "SCAN"]
    assert max(tensor.size for tensor in loop.attrs["body"].tensors) < 99


@pytest.mark.parametrize("count", [0, 1])
def test_a_loop_of_one_step_or_none(count, tmp_path):
    proto = looping(
        f"""y = Loop({("zero", "one")[count]}, yes, start) <body = body (int64 t, bool go, {STATE})
            => (bool on, float[N, 4] next) {{ on = Identity(go) {READ} {CELL} }}>""",
        output="N, 4",
    )
    assert_runs_alike(circlet.load(write(tmp_path, proto)), proto, normal(2, 5, 3))


@pytest.mark.parametrize(
    ("limit", "nodes", "message"),
    [
        ("ten", "s = ReduceSum <keepdims = 0> (next) on = Less(s, bound)", "depends on the data"),
        ("n", "on = Identity(go)", "depends on the data"),
        ("huge", "on = Identity(go)", "more steps than the limit of 1,000,000"),
        ('""', "on = Less(t, huge)", "more steps than the limit of 1,000,000"),
        (
            "many",
            "on = Identity(go) r = Range(t, many, ten)",
            "must be unrolled, because.*limit of 1,000 ",
        ),
    ],
)
def test_other_loops_are_refused(limit, nodes, message, tmp_path):
    proto = build(
        f"""(float[1, 4] x, int64 n) => (float[1, 4] y) {{
            y = Loop({limit}, "", x) <body = body (int64 t, bool go, float[1, 4] h)
                => (bool on, float[1, 4] next) {{ next = MatMul(h, w) {nodes} }}>
        }}""",
        w=(4, 4),
        ten=np.int64(10),
        many=np.int64(5000),
        huge=np.int64(2**62),
        bound=np.float32(1),
    )
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.Session(circlet.load(write(tmp_path, proto)))


def test_a_read_past_the_end_is_an_error(tmp_path):
    proto = counted(READ, "more = Add(length, one)", "more")
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 5
    with pytest.raises(circlet.ModelError, match="index is out of range"):
        circlet.load(write(tmp_path, proto))


@pytest.mark.parametrize(
    ("axis", "mixing"), [(0, "Identity(part)"), (1, "Softmax <axis = 0> (part)")]
)
def test_a_first_axis_that_a_loop_mixes_is_no_batch(axis, mixing, tmp_path):
    proto = build(
        f"""(float[N, 4, 4] x) => (float[N, 4, 4] y) {{
            shape = Shape(x) length = Gather(shape, axis) start = Gather <axis = {axis}> (x, zero)
            last, all = Loop(length, "", start) <body = body (int64 t, bool go, float[A, 4] h)
                => (bool on, float[A, 4] next, float[A, 4] result) {{
                on = Identity(go) part = Gather <axis = {axis}> (x, t) mixed = {mixing}
                next = Add(h, mixed) result = Identity(next)
            }}>
            y = Transpose <perm = [{axis}, {1 - axis}, 2]> (all)
        }}""",
        axis=np.int64(axis),
        zero=np.int64(0),
    )
    with pytest.raises(circlet.UnsupportedError, match="not a batch of independent samples"):
        circlet.load(write(tmp_path, proto))


def along_first_axis(nodes, steps="three", more=""):
    return build(
        f"""(float[N, 4] x) => (float[N, 4] y) {{
            shape = Shape(x) rows = Gather(shape, zero) start = MatMul(x, r) {more}
            y = Loop({steps}, yes, start) <body = body (int64 t, bool go, {STATE})
                => (bool on, float[N, 4] next) {{ on = Identity(go) {nodes} }}>
        }}""",
        **NUMBERS,
        three=np.int64(3),
        r=(4, 4),
    )


MIXING = {
    "a softmax": along_first_axis("next = Softmax <axis = 0> (h)"),
    "a mean": along_first_axis("m = ReduceMean <axes = [0]> (h) next = Mul(h, m)"),
    "a running sum": along_first_axis("next = CumSum(h, zero)"),
    "a row for each step": along_first_axis("row = Gather(x, t) next = Add(h, row)", "rows"),
    "a step for each row": along_first_axis("next = Tanh(h)", "rows"),
    "a step less": along_first_axis("next = Tanh(h)", "fewer", "fewer = Sub(rows, one)"),
    "a step more": along_first_axis("next = Tanh(h)", "extra", "extra = Add(rows, one)"),
    "an inner loop": along_first_axis(
        """next = Loop(two, yes, h) <body = inner (int64 i, bool g, float[N, 4] a)
            => (bool o, float[N, 4] b) { o = Identity(g) b = CumSum(a, zero) }>"""
    ),
    "a scan over the rows": build(
        """(float[N, 4] x) => (float[N, 4] y) {
            last, y = Scan(start, x) <num_scan_inputs = 1, body = body (float[4] h, float[4] row)
                => (float[4] next, float[4] out) { next = Add(h, row) out = Mul(next, w) }>
        }""",
        start=(4,),
        w=(4,),
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_first_axis_that_a_loop_works_along_is_no_batch(name, tmp_path):
    with pytest.raises(circlet.UnsupportedError, match="not a batch of independent samples"):
        circlet.load(write(tmp_path, MIXING[name]))


@pytest.mark.parametrize(
    "nodes",
    [
        "m = MatMul(h, r) next = Softmax <axis = 1> (m)",
        "a = Concat <axis = 1> (h, h, h, h, h) m = ReduceMax <axes = [1]> (a) next = Sub(h, m)",
    ],
)
def test_one_that_it_leaves_alone_is(nodes, tmp_path):
    """Neither the count of steps nor a size in the body may be taken for the samples."""
    proto = along_first_axis(nodes)
    assert_runs_alike(circlet.load(write(tmp_path, proto)), proto, normal(5, 4))
