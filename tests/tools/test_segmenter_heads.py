"""replace_head through the resizes that end a segmenter, checked in the stock runtimes."""

import numpy as np
import onnx
import pytest

import circlet
from support import qdq_models
from support.net import Net
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close, run_litert

X = normal(8, 2, 4, 4)
LINEAR = 'Resize <mode = "linear">'
TWICE = {"k": np.float32([1, 1, 2, 2])}
RESIZES = {
    "linear": (f"y = {LINEAR} (s, , k)", TWICE),
    "nearest": ("y = Resize(s, , k)", TWICE),
    "cubic": ('y = Resize <mode = "cubic"> (s, , k)', TWICE),
    "thrice_then_softmax": (
        "u = Resize(s, , k) y = Softmax <axis = 1> (u)",
        {"k": np.float32([1, 1, 3, 3])},
    ),
    "stored_sizes": (f"y = {LINEAR} (s, , , k)", {"k": [1, 3, 7, 9]}),
    "sizes_of_two_axes": ("y = Resize <axes = [2, 3]> (s, , , k)", {"k": [3, 3]}),
    "sizes_from_the_scores": (
        f"n = Shape <end = 2> (s) k = Concat <axis = 0> (n, sides) y = {LINEAR} (s, , , k)",
        {"sides": [8, 8]},
    ),
    "sizes_from_the_input": (
        "n = Shape <end = 1> (x) hw = Shape <start = 2> (x) sides = Add(hw, hw) "
        f"k = Concat <axis = 0> (n, three, sides) y = {LINEAR} (s, , , k)",
        {"three": [3]},
    ),
}


def segmenter(name, ending=None):
    nodes, constants = ending or RESIZES[name]
    batch = 1 if name == "stored_sizes" else "N"
    text = f"""(float[{batch}, 2, 4, 4] x) => (float[{batch}, 3, H, W] y)
        {{ c = Conv(x, filters) r = Relu(c) s = Conv(r, w, b) {nodes} }}"""
    proto = build(text, 18, filters=(6, 2, 1, 1), w=(3, 6, 1, 1), b=(3,), **constants)
    return onnx.shape_inference.infer_shapes(proto)


def in_stock_runtime(model, path, x):
    circlet.save(model, path)
    if path.suffix == ".tflite":
        return run_litert(path, [x])[0]
    onnx.checker.check_model(path, full_check=True)
    group = 2 if model.inputs[0].unknown_axes else 1
    return np.concatenate([run_onnxruntime(path, part)[0] for part in np.split(x, len(x) // group)])


@pytest.mark.parametrize("name", RESIZES)
def test_a_grown_head_keeps_the_old_masks_in_both_formats(name, tmp_path):
    model = circlet.load(write(tmp_path, segmenter(name)))
    old = in_stock_runtime(model, tmp_path / "old.onnx", X)
    new = in_stock_runtime(circlet.replace_head(model, 5, keep=True), tmp_path / "new.onnx", X)
    assert new.shape == (len(X), 5, *old.shape[2:])
    kept = new[:, :3]
    assert_close(kept / kept.sum(1, keepdims=True) if "softmax" in name else kept, old)
    for source in (model, circlet.optimize(model)):
        circlet.save(source, tmp_path / "old.tflite")
        converted = circlet.replace_head(circlet.load(tmp_path / "old.tflite"), 5, keep=True)
        assert_close(in_stock_runtime(converted, tmp_path / "new.tflite", X), new)


@pytest.mark.parametrize("form", ["float.onnx", "int8.onnx", "float.tflite", "int8.tflite"])
@pytest.mark.parametrize("name", ["linear", "nearest"])
def test_a_new_head_learns_masks(name, form, tmp_path):
    proto = segmenter(name)
    path = (
        qdq_models.quantized(tmp_path, proto, X) if form == "int8.onnx" else write(tmp_path, proto)
    )
    model = circlet.load(path)
    circlet.save(circlet.quantize(model, X) if form == "int8.tflite" else model, tmp_path / form)
    model = circlet.replace_head(circlet.load(tmp_path / form), 2)
    is_second = np.arange(len(X)) % 2
    x = (0.3 * X + is_second.reshape(-1, 1, 1, 1) - 0.5).astype(np.float32)
    masks = np.broadcast_to(is_second.reshape(-1, 1, 1), (len(X), 8, 8))
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.03), loss="cross_entropy")
    trainer.fit(x, masks, epochs=60)
    if model.inputs[0].quantization:
        grid = model.inputs[0].quantization
        x = np.rint(x / grid.scale + grid.zero_point).clip(-128, 127).astype(np.int8)
    scores = in_stock_runtime(trainer.model, tmp_path / f"tuned_{form}", x)
    assert scores.shape == (len(X), 2, 8, 8)
    assert (scores.argmax(1) == masks).mean() > 0.9


def test_a_size_that_is_computed_from_the_scores(tmp_path):
    net = Net()
    scores = net.conv(net.input(1, 4, 4, 2), 3, taps=(1, 1))
    sides = net.op("SLICE", net.op("SHAPE", scores), net.ints([1]), net.ints([2]))
    model = net.model(net.op("RESIZE_BILINEAR", scores, net.op("ADD", sides, sides)))
    x = normal(2, 4, 4, 2)
    old = in_stock_runtime(model, tmp_path / "old.tflite", x)
    grown = circlet.replace_head(circlet.load(tmp_path / "old.tflite"), 5, keep=True)
    new = in_stock_runtime(grown, tmp_path / "new.tflite", x)
    assert new.shape == (2, 8, 8, 5)
    assert_close(new[..., :3], old)


def test_classes_that_are_reordered_are_refused(tmp_path):
    proto = segmenter("", ("y = Gather <axis = 1> (s, k)", {"k": [2, 0, 1]}))
    with pytest.raises(circlet.UnsupportedError, match="GATHER"):
        circlet.replace_head(circlet.load(write(tmp_path, proto)), 5)
