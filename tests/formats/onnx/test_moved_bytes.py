"""Data movement on bytes between QuantizeLinear and DequantizeLinear, against onnxruntime."""

import numpy as np
import onnx
import pytest

import circlet
from support.onnx_models import build, normal, run_onnxruntime, write

STEP = 0.02
CONSTANTS = {
    "s": np.float32(STEP),
    "other": np.float32(0.03),
    "z": np.int8(3),
    "token": np.arange(-8, 8, dtype=np.int8).reshape(1, 4, 2, 2),
    "twice": np.int64([1, 1, 2, 1]),
    "wider": np.int64([1, 3, 4, 2, 2]),
    "second": np.int64([1]),
    "picks": np.int64([3, 0, 0]),
    "places": np.int64([[0, 2], [0, 1]]),
    "elements": np.int64([1, 0, 3, 2] * 2).reshape(1, 2, 2, 2),
    "pads": np.int64([0, 0, 1, 0, 0, 0, 0, 1]),
}
MOVES = [
    "m = Concat<axis = 1>(a, b)",
    "m = Concat<axis = -1>(token, a, a)",
    "m = Concat<axis = 1>(a)",
    "t = Transpose<perm = [0, 2, 3, 1]>(a) u = Transpose<perm = [0, 2, 3, 1]>(b)"
    " c = Concat<axis = 1>(t, u) m = Flatten(c)",
    "c = Concat<axis = 1>(a, b) m = Pad(c, pads, z)",
    "m = Tile(a, twice)",
    "u = Unsqueeze(a, second) m = Expand(u, wider)",
    "m = Gather<axis = 1>(a, picks)",
    "m = GatherND(a, places)",
    "m = GatherElements<axis = 1>(a, elements)",
    "m = DepthToSpace<blocksize = 2>(a)",
]


def network(moves, second_scale="s"):
    text = f"""(float[1, 3, 2, 2] x) => (float[] y) {{
        xq = QuantizeLinear(x, other, z) xr = DequantizeLinear(xq, other, z)
        vr = DequantizeLinear(v, s) wr = DequantizeLinear(w, s)
        p = Conv(xr, vr) a = QuantizeLinear(p, s, z)
        q = Conv(xr, wr) b = QuantizeLinear(q, {second_scale}, z)
        {moves}
        y = DequantizeLinear(m, s, z)
    }}"""
    v, w = (np.int8(normal(4, 3, 1, 1, seed=seed) * 15) for seed in (1, 2))
    return build(text, v=v, w=w, **CONSTANTS)


def stock(model, x):
    return np.concatenate([run_onnxruntime(model, each[None])[0] for each in x])


@pytest.mark.parametrize(
    "moves", [MOVES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in MOVES[1:])]
)
def test_it_runs_trains_and_saves_in_its_own_form(tmp_path, moves):
    proto, x, out = network(moves), normal(16, 3, 2, 2), tmp_path / "out.onnx"
    model, before = circlet.load(write(tmp_path, proto)), stock(proto, x)
    assert np.abs(circlet.Session(model, threads=1).run(x)[0] - before).max() < 1.01 * STEP
    y = 4 * before  # beyond the range, which must then widen on both sides of the move
    if "token" in moves:  # a constant holds the range where it is
        y = stock(proto, -x)
    trainer = circlet.Trainer(model, loss="mse", optimizer=circlet.Adam(0.03), threads=1)
    for _ in range(100):
        trainer.step(x, y.reshape(len(x), -1, *y.shape[1:]) if len(y) > len(x) else y)
    circlet.save(trainer.model, out)
    after = stock(out, x)
    assert np.square(after - y).mean() < 0.3 * np.square(before - y).mean()
    step = np.diff(np.unique(after)).min()
    for tuned in (trainer.model, circlet.load(out)):
        assert np.abs(circlet.Session(tuned, threads=1).run(x)[0] - after).max() < 1.01 * step
    if "Pad" not in moves:  # the value that it fills in keeps its own scale
        saved = onnx.load(out).graph.node
        assert [node.op_type for node in saved] == [node.op_type for node in proto.graph.node]


def test_bytes_of_different_scales_are_not_joined(tmp_path):
    with pytest.raises(circlet.UnsupportedError, match="different scales"):
        circlet.Session(circlet.load(write(tmp_path, network(MOVES[0], "other"))))
