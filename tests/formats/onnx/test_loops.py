"""Loop and Scan, in the forms that tf2onnx and PyTorch write."""

import numpy as np
import pytest

import circlet
from support.onnx_flow import (
    assert_gradients_match,
    assert_runs_alike,
    trained_and_saved,
)
from support.onnx_loops import (
    CELL,
    NUMBERS,
    READ,
    SCANS,
    STATE,
    UNROLLED,
    counted,
    looping,
)
from support.onnx_models import build, normal, write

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
