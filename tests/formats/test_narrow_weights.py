"""Files whose frozen weights are narrow train as their float32 twins do, and hold no copy."""

import numpy as np
import onnx
import pytest

import circlet
from circlet.ir.dtypes import dtype_named
from support.net import Net
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close

WORDS, WIDTH = 1100, 64
TIED = f"""(int32[1, 5] ids) => (float[1, 5, {WORDS}] y) {{
    %s
    rows = Gather(wide, ids)
    shifted = Add(rows, shift)
    turned = Transpose(wide)
    y = MatMul(shifted, turned)
}}"""


def upper_halves(values):
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def tied_model(form):
    table = normal(WORDS, WIDTH)
    if form == "uint8":
        text = TIED % "wide = DequantizeLinear <axis = 0> (table, scales, zeros)"
        steps = np.uint8(np.clip(table * 30 + 128, 0, 255))
        scales, zeros = np.abs(normal(WORDS)) / 30, np.uint8(120 + np.arange(WORDS) % 16)
        return build(text, table=steps, scales=scales, zeros=zeros, shift=(WIDTH,))
    stored = np.float16(table) if form == "float16" else upper_halves(table)
    proto = build(TIED % "wide = Cast <to = 1> (table)", table=stored, shift=(WIDTH,))
    if form == "bfloat16":
        proto.graph.initializer[0].data_type = onnx.TensorProto.BFLOAT16
    return proto


@pytest.mark.parametrize("form", ["float16", "bfloat16", "uint8"])
def test_an_onnx_table_that_is_also_a_layer(form, tmp_path):
    proto, ids = tied_model(form), np.int32([[0, 7, WORDS - 1, 7, 512]])
    model, (before,) = circlet.load(write(tmp_path, proto)), run_onnxruntime(proto, ids)
    assert_close(circlet.Session(model, threads=1).run(ids)[0], before)

    settings = {"loss": "mse", "trainable": "shift", "batch_size": 1, "threads": 1}
    plan = circlet.plan(model, **settings)
    assert plan.prepared_bytes == 0
    assert plan.smallest_bytes < WORDS * WIDTH * 2

    trainer = circlet.Trainer(model, optimizer=circlet.SGD(0.1), **settings)
    first = trainer.step(ids, before + 1)
    circlet.save(trainer.model, tmp_path / "trained.onnx")
    assert onnx.load(tmp_path / "trained.onnx").graph.initializer[0] == proto.graph.initializer[0]
    (after,) = run_onnxruntime(tmp_path / "trained.onnx", ids)
    assert np.square(after - before - 1).mean() < first
    assert_close(circlet.Session(trainer.model, threads=1).run(ids)[0], after)


def test_bfloat16_behind_a_cast():
    net, weights = Net(), normal(40, 24)
    stored = net.constant(upper_halves(weights).view(np.uint8).ravel(), np.uint8)
    stored.shape, stored.packed = weights.shape, dtype_named("BFLOAT16")
    model = net.model(net.op("FULLY_CONNECTED", net.input(1, 24), net.op("CAST", stored), None))
    x, cut = normal(3, 24), (weights.view(np.uint32) & 0xFFFF0000).view(np.float32)
    assert_close(circlet.Session(model, threads=1).run(x)[0], np.float64(x) @ cut.T)


def test_a_bfloat16_weight_that_lacks_bytes_is_refused(tmp_path):
    proto = tied_model("bfloat16")
    proto.graph.initializer[0].raw_data = proto.graph.initializer[0].raw_data[:-2]
    with pytest.raises(circlet.CircletError, match="bfloat16"):
        circlet.Session(circlet.load(write(tmp_path, proto)))


@pytest.mark.parametrize("target", [None, "cortex-m4"])
def test_lora_keeps_no_float32_copy_of_its_weight(target, tmp_path):
    text = "(float[1, 300] x) => (float[1, 256] y) { w = Cast <to = 1> (h)  y = MatMul(x, w) }"
    model = circlet.load(write(tmp_path, build(text, h=np.float16(normal(300, 256)))))
    plan = circlet.plan(model, loss="mse", trainable="lora:2", target=target)
    assert plan.prepared_bytes < 1024
    assert plan.constant_bytes >= 300 * 256 * 2
