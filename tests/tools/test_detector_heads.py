"""New classes for detectors, judged by the saved file in its own runtime."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper

import circlet
from circlet.analysis.detector import find_detector
from circlet.analysis.layers import with_graph
from circlet.ir import Quantization, Tensor, constant
from circlet.ops.shortlists import DETECTION
from circlet.ops.tracing import make_node
from circlet.quant.fixed_point import real_limits
from circlet.tools.inputs import Head
from support import detectors, qdq_models
from support.boxes import scenes
from support.onnx_models import normal, run_onnxruntime
from support.oracles import assert_close, run_litert
from support.quantized import reals_of, steps_of

RARE = 0.005
LATE_YOLOV8 = partial(detectors.yolov8, joins_early=False)
LAYOUTS = {
    "ssd": detectors.ssd,
    "yolov5": detectors.yolov5,
    "yolov8": detectors.yolov8,
    "late yolov8": LATE_YOLOV8,
}


def picture_for(model):
    (image,) = model.inputs
    x = np.random.default_rng(1).normal(size=image.shape).astype(np.float32)
    return steps_of(x, image) if image.quantization else x


def stock(path, x, reference=True):
    """The outputs, as real numbers."""
    if path.suffix == ".onnx":
        onnx.checker.check_model(path, full_check=True)
        return run_onnxruntime(path, x)
    pairs = zip(run_litert(path, [x], reference), circlet.load(path).outputs, strict=True)
    return [reals_of(y, tensor) if tensor.quantization else y for y, tensor in pairs]


def columns(outputs):
    """Boxes and scores, a row for each candidate. YOLOv8 has 20 candidates here."""
    if len(outputs) == 2:
        return outputs[1][0], outputs[0][0]
    table = outputs[0][0].T if outputs[0].shape[2] == 20 else outputs[0][0]
    return table[:, :4], table[:, 4:]


def saved(model, path):
    path = path.with_stem("resized")
    circlet.save(model, path)
    return path


def rewritten(path, change):
    """`change` makes a list of nodes of each."""
    model = circlet.load(path)
    nodes = tuple(new for node in model.graph.nodes for new in change(node))
    path = path.with_stem("rewritten")
    circlet.save(with_graph(model, replace(model.graph, nodes=nodes).pruned()), path)
    return path


def assert_resizes(path, kind, tolerance=2e-5, step=0.0, reference=True):
    """`step` is that of the file's scores."""
    model = circlet.load(path)
    x, count = picture_for(model), find_detector(model.graph).classes
    old_boxes, old_scores = columns(stock(path, x, reference))
    before = int(kind in ("ssd", "yolov5"))  # a background or an objectness
    for classes, keep in ((3, False), (1, False), (count + 2, True)):
        result = saved(circlet.replace_head(model, classes, keep), path)
        boxes, scores = columns(stock(result, x, reference))
        assert scores.shape == (len(old_scores), before + classes)
        assert_close(boxes, old_boxes, tolerance)
        kept = before + count if keep else int(kind == "yolov5")
        fall = RARE * 1.01 if kind == "ssd" else 1e-6
        np.testing.assert_allclose(scores[:, :kept], old_scores[:, :kept], atol=fall + step)
        new = scores[:, before + count if keep else before :]
        if kind == "ssd":
            background = scores[:, 0] if keep else 1
            np.testing.assert_allclose(new.sum(1), RARE * background, 0.02, classes * step)
        else:
            first = 1 / (classes + 1) if kind == "yolov5" and not keep else RARE
            np.testing.assert_allclose(new, first, 0.01, 2 * step)
        assert find_detector(circlet.load(result).graph).classes == classes


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.parametrize("count", [1, 2])
def test_boxes_stay_and_new_classes_are_rare(tmp_path, kind, suffix, count):
    assert_resizes(LAYOUTS[kind](tmp_path / f"m{suffix}", count), kind, reference=count == 1)


def with_marked_classes(model):
    """Each new class gets a bias of its own, to show where its scores come to lie."""
    blank = [w for w in model.parameters.values() if w.rank == 1 and (w.data < -5).all()]
    filters = [w for w in model.parameters.values() if w.rank == 4 and not w.data.any()]
    assert len(blank) == len(filters) == 2
    return model.with_weights({w: np.arange(w.size, dtype=np.float32) for w in blank})


def test_a_reshape_that_served_one_class_as_a_transpose_gets_one(tmp_path):
    def as_converted(node):
        if node.op != "TRANSPOSE" or node.operands[0].shape[-1] != 1:
            return [node]
        return [
            make_node(
                "RESHAPE", [node.inputs[0], constant(node.output.shape, np.int32)], node.outputs
            )
        ]

    path = rewritten(LATE_YOLOV8(tmp_path / "m.tflite", 1), as_converted)
    assert_resizes(path, "yolov8")
    model = with_marked_classes(circlet.replace_head(circlet.load(path), 3))
    _, scores = columns(stock(saved(model, path), picture_for(model)))
    assert_close(scores, np.tile(1 / (1 + np.exp(-np.arange(3.0))), (20, 1)))


def as_float16(node):
    if node.op != "CONV_2D":
        return [node]
    x, *weights = node.inputs
    widened = [Tensor(f"{each.name}/real", each.shape) for each in weights]
    halves = [constant(each.data, np.float16, each.name) for each in weights]
    nodes = [make_node("DEQUANTIZE", [a], [b]) for a, b in zip(halves, widened, strict=True)]
    return [*nodes, replace(node, inputs=(x, *widened))]


def as_hybrid(node):
    if node.op != "CONV_2D" or len(node.inputs[1].data) == 1:
        return [node]
    x, filters, bias = node.inputs
    scale = np.abs(filters.data).max((1, 2, 3), keepdims=True) / 127
    codes = constant(np.rint(filters.data / scale), np.int8, filters.name)
    codes.quantization = Quantization(scale.ravel(), np.zeros(scale.size, np.int64))
    return [replace(node, inputs=(x, codes, bias))]


@pytest.mark.parametrize("change", [as_float16, as_hybrid])
@pytest.mark.parametrize("kind", ["ssd", "yolov5"])
def test_narrow_weights_keep_their_type(tmp_path, kind, change):
    path = rewritten(LAYOUTS[kind](tmp_path / "m.tflite"), change)
    assert_resizes(path, kind, reference=False)
    types = [[w.dtype for w in circlet.load(p).parameters.values()] for p in tmp_path.glob("re*")]
    assert types[0] == types[1]


def as_int8(path):
    """Throughout, as other converters do it. A further output hides that it is a detector."""

    def with_outputs(model, outputs):
        return with_graph(model, replace(model.graph, outputs=tuple(outputs)).pruned())

    model = circlet.load(path)
    hidden = with_outputs(model, [*model.outputs, model.graph.nodes[0].output])
    samples = np.random.default_rng(0).normal(size=(8, 32, 32, 3)).astype(np.float32)
    whole = circlet.quantize(hidden, samples)
    circlet.save(with_outputs(whole, whole.outputs[:-1]), path := path.with_stem("int8"))
    return path


def assert_resizes_quantized(path, shares_range, reference=True):
    """These untrained logits reach only to about -3. A range of their own must grow, which moves
    a logit by up to 0.04, and so a score by 0.02. One that boxes share must stay."""
    model = circlet.load(path)
    x = picture_for(model)
    old_boxes, old_scores = columns(stock(path, x, reference))
    step = find_detector(model.graph).scores.step
    for classes, keep in ((4, True), (3, False)):
        new = circlet.replace_head(model, classes, keep)
        boxes, scores = columns(stock(saved(new, path), x, reference))
        np.testing.assert_array_equal(boxes, old_boxes)
        if keep:
            np.testing.assert_allclose(
                scores[:, :-2], old_scores, atol=0 if shares_range else 0.02 + step
            )
        assert scores[:, -2:].max() < (0.3 if shares_range else 0.01)
        np.testing.assert_allclose(own_scores(new, x)[:, -2:], scores[:, -2:], atol=0.01)


def own_scores(model, x):
    pairs = zip(circlet.Session(model).run(x), model.outputs, strict=True)
    return columns([y if y.dtype.kind == "f" else reals_of(y, tensor) for y, tensor in pairs])[1]


@pytest.mark.parametrize("kind", LAYOUTS)
def test_int8_files_stay_valid_and_keep_their_boxes(tmp_path, kind):
    path = as_int8(LAYOUTS[kind](tmp_path / "m.tflite"))
    for reference in (True, False):
        assert_resizes_quantized(path, kind in ("yolov5", "yolov8"), reference)


def test_logits_that_share_no_range_with_boxes_get_room(tmp_path):
    model = circlet.load(as_int8(detectors.ssd(tmp_path / "m.tflite")))

    def reach(each):
        (softmax,) = (node for node in each.graph.nodes if node.op == "SOFTMAX")
        return np.abs(real_limits(softmax.inputs[0])).ravel()

    assert reach(model).max() < 5
    assert (
        reach(circlet.load(saved(circlet.replace_head(model, 3), tmp_path / "m.tflite"))).min()
        > 7.9
    )


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("ssd", "per_channel"),
        ("ssd", "float_weights"),
        ("yolov5", "per_channel"),
        ("yolov8", "uint8"),
    ],
)
def test_qdq_files_stay_valid_and_keep_their_boxes(tmp_path, kind, scheme):
    proto = onnx.load(LAYOUTS[kind](tmp_path / "m.onnx"))
    options = qdq_models.SCHEMES[scheme] | {"op_types_to_quantize": ["Conv", "Relu"]}
    path = qdq_models.quantized(tmp_path, proto, normal(8, 3, 32, 32), **options)
    assert_resizes_quantized(path, kind == "yolov5")


@pytest.mark.parametrize("background", [True, False])
def test_post_processing_counts_the_new_classes(tmp_path, background):
    path = detectors.ssd_with_tail(tmp_path / "m.tflite", background=background)
    model = circlet.load(path)
    x = picture_for(model)
    widened = saved(Head(add_classes=3).applied(model), path)
    for new, old in zip(stock(widened, x), stock(path, x), strict=True):
        assert_close(new, old)
    tail = circlet.load(widened).graph.nodes[-1]
    assert (tail.op, tail.attrs) == (DETECTION, {**model.graph.nodes[-1].attrs, "num_classes": 5})
    _, classes, scores, _ = stock(
        saved(with_marked_classes(circlet.replace_head(model, 3)), path), x
    )
    assert (classes == 2).all()
    assert_close(scores.max(), 1 / (1 + np.exp(1.0 - 2 * (3 + background))))


def test_new_classes_beside_trained_channels_learn_at_their_pace(tmp_path):
    """Adam's first step is the rate, times a channel's size. Centring leaves a quarter or more."""
    model = circlet.replace_head(circlet.load(detectors.yolov5(tmp_path / "m.tflite")), 3)
    trainer = circlet.Trainer(model, loss="detection", optimizer=circlet.RelativeAdam(0.01))
    trainer.step(*scenes(8))
    name, old = next((k, w) for k, w in model.parameters.items() if w.shape == (16, 1, 1, 16))
    is_new = ~old.data.any((1, 2, 3))
    moved = trainer.model.parameters[name].data[is_new]
    assert np.sqrt(np.square(moved).mean((1, 2, 3))).max() > 0.002 * np.median(
        abs(old.data[~is_new])
    )


def test_scales_may_share_their_class_layer(tmp_path):
    first = []

    def shared(node):
        if node.op == "CONV_2D" and node.output.shape[-1] == 6:
            first.append(node)
            return [replace(node, inputs=(node.inputs[0], *first[0].inputs[1:]))]
        return [node]

    path = rewritten(detectors.ssd(tmp_path / "m.tflite"), shared)
    assert len(first) == 2
    assert_resizes(path, "ssd")
    assert len(circlet.load(path.with_stem("resized")).parameters) == len(
        circlet.load(path).parameters
    )


@pytest.mark.parametrize("op", ["SLICE", "SPLIT_V", "SPLIT"])
def test_each_way_to_part_boxes_from_scores(tmp_path, op):
    cuts = []

    def respelled(node):
        if node.op != "STRIDED_SLICE" or node.inputs[0].shape[1] != 128:
            return [node]
        x, integers = node.inputs[0], partial(constant, dtype=np.int32)
        if op == "SLICE":
            return [make_node(op, [x, node.inputs[1], integers(node.output.shape)], node.outputs)]
        cuts.append(node.output)
        inputs = [integers(1), x] if op == "SPLIT" else [x, integers([64, -1]), integers(1)]
        return [make_node(op, inputs, cuts, {"num_splits": 2})] if len(cuts) == 2 else []

    assert_resizes(rewritten(detectors.yolov8(tmp_path / "m.tflite", 64), respelled), "yolov8")


@pytest.mark.parametrize("kind", ["ssd", "yolov5", "yolov8"])
def test_an_open_batch_stays_open(tmp_path, kind):
    path = LAYOUTS[kind](tmp_path / "m.onnx", batch="N")
    x = normal(3, 3, 32, 32)
    outputs = stock(saved(circlet.replace_head(circlet.load(path), 4, True), path), x)
    for sample in range(3):
        boxes, scores = columns([each[sample:] for each in outputs])
        old_boxes, old_scores = columns([each[sample:] for each in stock(path, x)])
        assert_close(boxes, old_boxes)
        assert_close(scores[:, :-2], old_scores, 0.01)
    fixed = circlet.with_input_shapes(circlet.load(path), {"image": x.shape})
    assert circlet.replace_head(fixed, 3).inputs[0].shape == x.shape


def test_onnx_slices_follow(tmp_path):
    proto = onnx.load(path := detectors.yolov5(tmp_path / "m.onnx"))
    bounds = {"s0": 0, "s1": 2, "s2": 4, "s3": 7, "axis": -1}
    proto.graph.initializer.extend(helper.make_tensor(k, 7, [1], [v]) for k, v in bounds.items())
    nodes = []
    for node in proto.graph.node:
        parts = enumerate(node.output if node.op_type == "Split" else ())
        cuts = [([node.input[0], f"s{i}", f"s{i + 1}", "axis"], [name]) for i, name in parts]
        nodes += [helper.make_node("Slice", *ends) for ends in cuts] or [node]
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    onnx.save(proto, path)
    assert_resizes(path, "yolov5")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda n: replace(n, inputs=n.inputs[:2]), "has no bias"),
        (lambda n: replace(n, attrs={**n.attrs, "fused_activation_function": "RELU"}), "no plain"),
    ],
)
def test_a_class_layer_that_cannot_start_rare_is_refused(tmp_path, change, message):
    model = circlet.load(detectors.ssd(tmp_path / "m.tflite"))
    is_class_layer = lambda n: n.op == "CONV_2D" and n.output.shape[-1] == 6  # noqa: E731
    nodes = tuple(change(n) if is_class_layer(n) else n for n in model.graph.nodes)
    with pytest.raises(circlet.UnsupportedError, match=f"m.tflite cannot get.*CONV_2D.*{message}"):
        circlet.replace_head(with_graph(model, replace(model.graph, nodes=nodes)), 3)


def test_what_is_no_detector_or_too_small_says_so(tmp_path):
    model = circlet.load(detectors.ssd(tmp_path / "m.tflite"))
    with pytest.raises(circlet.SettingsError, match="cannot keep all 2 old classes"):
        circlet.replace_head(model, 1, keep=True)
    raw = tuple(n.output for n in model.graph.nodes if n.op == "CONCATENATION")[:2]
    undecoded = with_graph(model, replace(model.graph, outputs=raw).pruned())
    with pytest.raises(circlet.UnsupportedError, match=r"Nor can it learn as a detector: .*boxes"):
        circlet.replace_head(undecoded, 3)


@pytest.mark.slow
@pytest.mark.parametrize("reference", [True, False])
def test_a_real_ssd_finds_the_same_with_added_classes(corpus, tmp_path, reference):
    path = corpus / "wild" / "ssd_uint8.tflite"
    model = circlet.load(path)
    assert model.class_names[:2] == ("person", "bicycle")
    x = picture_for(model)
    result = saved(circlet.replace_head(model, 92, keep=True), tmp_path / path.name)
    for new, old in zip(stock(result, x, reference), stock(path, x, reference), strict=True):
        np.testing.assert_array_equal(new, old)
    assert circlet.load(result).class_names[-3:] == ("toothbrush", "90", "91")


@pytest.mark.slow
def test_a_real_face_detector_keeps_its_boxes(corpus, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes((corpus / "models" / "ultraface_slim.onnx").read_bytes())
    assert_resizes(path, "ssd")
