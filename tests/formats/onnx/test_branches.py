"""If: on constants, on an input such as a sample rate, and on the data."""

import numpy as np
import onnx
import pytest

import circlet
from support.onnx_branches import HIGH, LOW, by_rate, two_frame_sizes
from support.onnx_flow import (
    assert_gradients_match,
    assert_runs_alike,
    trained_and_saved,
)
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close


def test_the_weights_of_a_fixed_side_train(tmp_path):
    model = circlet.load(path := write(tmp_path, by_rate("high", inputs="float[2, 4] x")))
    assert trained_and_saved(model, path, [normal(2, 4)]) == set(model.parameters) == {"w", "b"}


@pytest.mark.parametrize(("rate", "moved"), [(HIGH, {"w", "b"}), (LOW, {"w#2", "b#2"})])
def test_only_the_side_that_an_input_takes_trains(rate, moved, tmp_path):
    proto, x = by_rate(), normal(2, 4)
    model = circlet.load(path := write(tmp_path, proto))
    assert_runs_alike(model, proto, x, rate)
    assert_gradients_match(model, proto, x, rate)
    assert trained_and_saved(model, path, [x, rate]) == moved


def test_a_softmax_in_both_sides_stays_last(tmp_path):
    proto = by_rate(last="Softmax")
    model = circlet.load(write(tmp_path, proto))
    assert model.graph.nodes[-1].op == "SOFTMAX"
    assert_runs_alike(model, proto, normal(2, 4), LOW)


def test_each_sample_takes_its_side_and_the_other_leaks_nothing(tmp_path):
    proto = build(
        """(float[1, 2] x, int64[1] i) => (float[1, 2] y) {
            h = MatMul(x, w)
            least = ReduceMin <keepdims = 0> (h)
            is_positive = Greater(least, zero)
            y = If(is_positive) <
                then_branch = a () => (float[1, 2] z) {
                    l = Log(h) r = Sqrt(h) s = Mul(l, r) m = MatMul(s, u) g = Gather(table, i)
                    z = Add(m, g)
                },
                else_branch = b () => (float[1, 2] z) { n = Neg(h) e = Exp(n) z = MatMul(e, v) }>
        }""",
        w=np.float32([[1, 0.1], [0.2, 1]]),
        u=(2, 2),
        v=(2, 2),
        table=(3, 2),
        zero=np.float32(0),
    )
    model = circlet.load(write(tmp_path, proto))
    x, i = np.float32([[1, 2], [-1, -2], [0, 0]]), np.int64([1, 99, -99])
    samples = [(x[n : n + 1], i[n : n + 1]) for n in range(3)]
    expected = np.concatenate([run_onnxruntime(proto, *sample)[0] for sample in samples])
    assert_close(circlet.Session(model).run(x, i)[0], expected)
    for sample in samples:
        assert_gradients_match(model, proto, *sample)


def test_a_side_that_does_not_fit_stops_only_the_data_that_takes_it(tmp_path):
    proto, x = two_frame_sizes(), normal(1, 12)
    model = circlet.load(path := write(tmp_path, proto))
    assert set(model.parameters) == {"w", "v"}
    assert_runs_alike(model, proto, x, HIGH)
    assert_runs_alike(model, proto, normal(1, 32), LOW)
    assert trained_and_saved(model, path, [x, HIGH]) == {"w"}
    problem = "the value of 'rate' makes If 'y' take its second side, which cannot run"
    with pytest.raises(circlet.DataError, match=problem):
        circlet.Session(model).run(x, LOW)
    with pytest.raises(circlet.DataError, match=problem):
        circlet.Trainer(model, loss="mse").step([x, LOW], normal(1, 2))


def test_sides_of_different_shapes_are_refused(tmp_path):
    proto = build(
        """(float[2, 4] x, bool c) => (float[A, B] y) {
            y = If(c) <then_branch = a () => (float[2, 4] z) { z = Neg(x) },
                       else_branch = b () => (float[4, 2] z) { z = Transpose(x) }>
        }"""
    )
    with pytest.raises(circlet.UnsupportedError, match=r"\(2, 4\) and float32 \(4, 2\)"):
        circlet.Session(circlet.load(write(tmp_path, proto)))


def test_inner_weights_may_lie_in_a_data_file(tmp_path):
    proto, x, path = by_rate(), normal(2, 4), tmp_path / "model.onnx"
    for tensor in circlet.formats.onnx.protos.inner_weights(proto.graph).values():
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0, location="weights")
    assert trained_and_saved(circlet.load(path), path, [x, LOW]) == {"w#2", "b#2"}


def test_a_side_that_does_not_fit_still_stops_a_converted_model(tmp_path):
    proto, x = two_frame_sizes(), normal(1, 12)
    model = circlet.with_input_shapes(circlet.load(write(tmp_path, proto)), {"x": x.shape})
    circlet.save(model, path := tmp_path / "model.tflite")
    assert_runs_alike(converted := circlet.load(path), proto, x, HIGH)
    with pytest.raises(circlet.DataError, match="index outside"):
        circlet.Session(converted).run(x, LOW)


def test_a_recording_passes_a_side_that_alone_fits(tmp_path):
    proto = build(
        """(float[1, 4] x, float[1, 4] state, int64 rate)
            => (float[1, 4] y, float[1, 4] state_out) {
            is_high = Equal(rate, high)
            state_out = If(is_high) <
                then_branch = a () => (float[1, 4] z) { p = MatMul(x, w) z = Add(p, state) },
                else_branch = b () => (float[1, 4] z) { z = Reshape(x, three) }>
            y = Tanh(state_out)
        }""",
        high=HIGH,
        three=np.int64([3]),
        w=(4, 4),
    )
    model, x = circlet.load(write(tmp_path, proto)), normal(3, 5, 4)
    expected = np.tanh(np.cumsum(np.float64(x) @ model.parameters["w"].data, 1))
    loss = circlet.Trainer(model, loss="mse", threads=1).step({"x": x, "rate": HIGH}, 0 * x)
    assert_close(loss, np.square(expected).mean())


def repeated(name, first, nodes):
    """A loop of three steps, which make `{name}_next` from `{name}_last`."""
    return f"""{name} = Loop(three, yes, {first}) <body = body
        (int64 {name}_t, bool {name}_go, float[1, 2] {name}_last)
        => (bool {name}_on, float[1, 2] {name}_next)
        {{ {name}_on = Identity({name}_go) {nodes} }}>"""


STEPS = {
    "logarithm": "m = MatMul(z_last, u) l = Log(m) z_next = Add(z_last, l)",
    "division": "m = MatMul(h, u) z_next = Div(m, z_last)",
    "overflow": "m = Add(z_last, bias) s = MatMul(m, u) p = Pow(s, four) z_next = Mul(p, p)",
    "nested": repeated(
        "z_next", "z_last", "m = MatMul(z_next_last, u) r = Log(m) z_next_next = Softplus(r)"
    ),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_loop_in_the_other_side_leaks_nothing(step, tmp_path):
    proto = build(
        f"""(float[1, 2] x) => (float[1, 2] y) {{
            h = MatMul(x, w)
            least = ReduceMin <keepdims = 0> (h)
            is_positive = Greater(least, zero)
            y = If(is_positive) <
                then_branch = a () => (float[1, 2] z) {{ {repeated("z", "h", STEPS[step])} }},
                else_branch = b () => (float[1, 2] z) {{ z = MatMul(h, v) }}>
        }}""",
        w=np.float32([[1, 0.1], [0.2, 1]]),
        u=np.float32([[1, 0.3], [0.5, 1]]),
        v=(2, 2),
        bias=np.float32([3, 3]),
        zero=np.float32(0),
        four=np.float32(4),
        three=np.int64(3),
        yes=np.array(True),
    )
    model = circlet.load(write(tmp_path, proto))
    assert any(node.op == "SCAN" for node in model.graph.nodes)
    for x in np.float32([[[-1, -2]], [[1, 2]]])[: 1 if step == "overflow" else 2]:
        assert_runs_alike(model, proto, x)
        assert_gradients_match(model, proto, x)
