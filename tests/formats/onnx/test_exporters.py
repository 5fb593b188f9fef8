"""The ways in which PyTorch's exporters spell things."""

import numpy as np
import pytest

import circlet
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close


def group_norm(groups, inner_scale=1.0):
    return build(
        """(float[N, 4, 5] x) => (float[N, 4, 5] y) {
            grouped = Reshape(x, by_group)
            normalized = InstanceNormalization(grouped, ones, zeros)
            shape = Shape(x)
            restored = Reshape(normalized, shape)
            scaled = Mul(restored, gamma)
            y = Add(scaled, beta)
        }""",
        by_group=np.int64([0, groups, -1]),
        ones=np.full(groups, inner_scale, np.float32),
        zeros=np.zeros(groups, np.float32),
        gamma=(4, 1),
        beta=(4, 1),
    )


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_group_norm_trains_its_own_scale_and_shift(tmp_path, groups):
    x = normal(3, 4, 5)
    trainer = circlet.Trainer(circlet.load(write(tmp_path, group_norm(groups))))
    assert list(trainer.get_weights()) == ["gamma", "beta"]
    trainer.step(x, normal(3, 4, 5, seed=1))
    circlet.save(trainer.model, tmp_path / "tuned.onnx")
    assert_close(trainer.predict(x)[0], run_onnxruntime(tmp_path / "tuned.onnx", x)[0])


def test_group_norm_is_found_without_its_second_reshape(tmp_path):
    proto = group_norm(4)
    proto.graph.node[4].input[0] = "normalized"
    assert list(circlet.load(write(tmp_path, proto)).parameters) == ["gamma", "beta"]


def test_a_learned_instance_norm_between_reshapes_still_trains(tmp_path):
    model = circlet.load(write(tmp_path, group_norm(2, inner_scale=1.5)))
    assert {"ones", "zeros"} <= set(model.parameters)


@pytest.mark.parametrize(
    "split",
    [
        "SplitToSequence <axis = 1> (x, each)",
        "SplitToSequence <axis = -2> (x, sizes)",
        "SplitToSequence <axis = 1> (x)",
        "SplitToSequence <axis = 1, keepdims = 0> (x)",
        "SplitToSequence <axis = 1, keepdims = 0> (x, one)",
    ],
)
@pytest.mark.parametrize("position", [1, -1])
def test_a_split_through_a_sequence_matches_onnxruntime(tmp_path, split, position):
    axes = "N, B" if "keepdims" in split else "N, A, B"
    proto = build(
        f"(float[N, 5, 2] x) => (float[{axes}] y) {{ parts = {split} y = SequenceAt(parts, at) }}",
        each=np.int64(2),
        one=np.int64(1),
        sizes=np.int64([1, 3, 1]),
        at=np.int64(position),
    )
    x = normal(3, 5, 2)
    (output,) = circlet.Session(circlet.load(write(tmp_path, proto))).run(x)
    np.testing.assert_array_equal(output, run_onnxruntime(proto, x)[0], strict=True)


@pytest.mark.parametrize("split", ["(x)", "(x, each)"])
def test_a_sequence_can_be_edited_and_joined(tmp_path, split):
    proto = build(
        f"""(float[3, 2] x) => (float[A, B] y) {{
            parts = SplitToSequence {split} first = SequenceAt(parts, zero)
            twice = Add(first, first)
            more = SequenceInsert(parts, twice, last) fewer = SequenceErase(more, zero)
            y = ConcatFromSequence <axis = 0> (fewer)
        }}""",
        each=np.int64(2),
        zero=np.int64(0),
        last=np.int64(-1),
    )
    (output,) = circlet.Session(circlet.load(write(tmp_path, proto))).run(x := normal(3, 2))
    np.testing.assert_array_equal(output, run_onnxruntime(proto, x)[0], strict=True)
