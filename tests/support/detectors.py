"""Small untrained detectors in the usual layouts, written as files.

Each builder takes a path that ends in .onnx, .tflite or .circle, and gives it back. An ONNX model
takes NCHW pictures, and the others NHWC. There are two scales, at strides 8 and 16.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import circlet
from circlet.ops.shortlists import DETECTION
from support.net import Net

STRIDES = (8, 16)
ANCHORS = {8: [(8, 8), (12, 14)], 16: [(18, 16), (26, 26)]}
"""Widths and heights in pixels."""
BINS = 16


class _Circle:
    """Its pictures have their channels last."""

    is_onnx, channel_axis = False, 3

    def __init__(self, size, seed):
        self.net = Net(seed)
        self.image = self.net.input(1, size, size, 3)

    def conv(self, x, channels, taps=3, stride=1, relu=False):
        shapes = {"taps": (taps, taps), "stride": (stride, stride)}
        activation = "RELU" if relu else None
        return self.net.conv(x, channels, **shapes, padding="SAME", activation=activation)

    def expectation(self, x):
        """Over the bins, which are the last axis."""
        bins = self.net.constant(np.arange(BINS).reshape(1, 1, 1, BINS))
        return self.net.op("CONV_2D", x, bins, self.net.constant([0]), stride_h=1, stride_w=1)

    def channels_last(self, x):
        return x

    def channels_first(self, x):
        return self.transpose(x, 0, 3, 1, 2)

    def reshape(self, x, *shape):
        return self.net.reshape(x, 1, *shape)

    def transpose(self, x, *order):
        return self.net.op("TRANSPOSE", x, self.net.ints(order))

    def join(self, parts, axis):
        return self.net.op("CONCATENATION", *parts, axis=axis)

    def split(self, x, sizes, axis):
        parts, axis = [], axis % x.rank
        for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
            begin, end = [0] * x.rank, list(x.shape)
            begin[axis], end[axis] = start, start + size
            bounds = map(self.net.ints, (begin, end, [1] * x.rank))
            parts.append(self.net.op("STRIDED_SLICE", x, *bounds))
        return parts

    def op(self, name, *inputs):
        operands = [x if hasattr(x, "rank") else self.net.constant(x) for x in inputs]
        return self.net.op({"Sigmoid": "LOGISTIC"}.get(name, name.upper()), *operands)

    def save(self, path, *outputs):
        circlet.save(self.net.model(*outputs), path)
        return path


class _Onnx:
    is_onnx, channel_axis = True, 1

    def __init__(self, size, seed, batch):
        self.rng, self.nodes, self.weights = np.random.default_rng(seed), [], []
        self.image, self.channels = "image", {"image": 3}
        shape = [batch, 3, size, size]
        self.input = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, shape)

    def constant(self, values, dtype=np.float32):
        name = f"c{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def op(self, name, *inputs, outputs=None, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"{name.lower()}{len(self.nodes)}_{i}" for i in range(outputs or 1)]
        self.nodes.append(helper.make_node(name, names, results, **attributes))
        return results if outputs else results[0]

    def conv(self, x, channels, taps=3, stride=1, relu=False):
        shape = (channels, self.channels[x], taps, taps)
        filters = self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        bias = self.rng.normal(0, 0.5, channels)
        y = self.op("Conv", x, filters, bias, strides=[stride] * 2, pads=[taps // 2] * 4)
        y = self.op("Relu", y) if relu else y
        self.channels[y] = channels
        return y

    def expectation(self, x):
        bins = np.arange(BINS).reshape(1, BINS, 1, 1)
        return self.op("Conv", self.transpose(x, 0, 3, 1, 2), bins)

    def channels_last(self, x):
        return self.transpose(x, 0, 2, 3, 1)

    def channels_first(self, x):
        return x

    def reshape(self, x, *shape):
        """The batch size is computed, as PyTorch exports it."""
        batch = self.op("Gather", self.op("Shape", x), self.constant([0], np.int64))
        return self.op("Reshape", x, self.join([batch, self.constant(shape, np.int64)], 0))

    def transpose(self, x, *order):
        return self.op("Transpose", x, perm=order)

    def join(self, parts, axis):
        return self.op("Concat", *parts, axis=axis)

    def split(self, x, sizes, axis):
        return self.op("Split", x, self.constant(sizes, np.int64), axis=axis, outputs=len(sizes))

    def save(self, path, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "detector", [self.input], declared, self.weights)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(onnx.shape_inference.infer_shapes(proto, data_prop=True), path)
        return path


def _start(path, size, seed, batch=1):
    """A builder, and the features at each stride."""
    b = _Onnx(size, seed, batch) if path.suffix == ".onnx" else _Circle(size, seed)
    x = b.image
    for channels in (8, 12, 16):
        x = b.conv(x, channels, stride=2, relu=True)
    return b, dict(zip(STRIDES, (x, b.conv(x, 16, stride=2, relu=True)), strict=True))


def _cells(size, stride):
    """The column and row of each cell."""
    rows, columns = np.mgrid[: size // stride, : size // stride]
    return np.stack([columns, rows], -1).reshape(-1, 2).astype(np.float32)


def priors(size):
    """An SSD's centres x and y, widths and heights, as fractions."""
    rows = [
        [*(cell + 0.5) * stride, *anchor]
        for stride in STRIDES
        for cell in _cells(size, stride)
        for anchor in ANCHORS[stride]
    ]
    return np.float32(rows) / size


def _ssd_rows(b, features, width):
    layers = [b.conv(x, len(ANCHORS[stride]) * width) for stride, x in features.items()]
    return b.join([b.reshape(b.channels_last(y), -1, width) for y in layers], 1)


def ssd(path, classes=2, size=32, seed=0, batch=1):
    """As UltraFace: a softmax whose first column is the background, and corners as fractions."""
    b, features = _start(path, size, seed, batch)
    scores, prior = b.op("Softmax", _ssd_rows(b, features, 1 + classes)), priors(size)[None]
    shifts, growths = b.split(_ssd_rows(b, features, 4), [2, 2], 2)
    centres = b.op("Add", b.op("Mul", shifts, 0.1 * prior[..., 2:]), prior[..., :2])
    halves = b.op("Mul", b.op("Exp", b.op("Mul", growths, 0.2)), prior[..., 2:] / 2)
    corners = b.join([b.op("Sub", centres, halves), b.op("Add", centres, halves)], 2)
    return b.save(path, scores, corners)


def ssd_with_tail(path, classes=2, size=32, seed=0, background=True):
    """Sigmoids and TFLite_Detection_PostProcess, so not for ONNX."""
    b, features = _start(path, size, seed)
    offsets = _ssd_rows(b, features, 4)
    scores = b.op("Sigmoid", _ssd_rows(b, features, background + classes))
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": classes}
    options |= {"nms_score_threshold": 1e-8, "nms_iou_threshold": 0.6}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    b.net.op(DETECTION, offsets, scores, b.net.constant(priors(size)[:, [1, 0, 3, 2]]), **options)
    return b.save(path)


def yolov5(path, classes=2, size=32, seed=0, batch=1):
    """[1, candidates, 5 + classes]: centre, size, objectness and scores.

    As Ultralytics exports it, boxes are pixels in ONNX, and else fractions."""
    b, features = _start(path, size, seed, batch)
    width, unit, scales = 5 + classes, 1 if b.is_onnx else 1 / size, []
    for stride, x in features.items():
        cells, anchors = _cells(size, stride), np.float32(ANCHORS[stride])
        y = b.conv(x, len(anchors) * width, taps=1)
        if b.is_onnx:
            y = b.transpose(b.reshape(y, len(anchors), width, len(cells)), 0, 1, 3, 2)
            cells, anchors = cells[None, None], anchors[None, :, None]
        else:
            y = b.reshape(y, len(cells), len(anchors), width)
            cells, anchors = cells[None, :, None], anchors[None, None]
        centres, sizes, scores = b.split(b.op("Sigmoid", y), [2, 2, 1 + classes], 3)
        centres = b.op("Mul", b.op("Add", b.op("Mul", centres, 2.0), cells - 0.5), stride * unit)
        sizes = b.op("Mul", b.op("Mul", sizes, sizes), 4 * anchors * unit)
        scales.append(b.reshape(b.join([centres, sizes, scores], 3), -1, width))
    return b.save(path, b.join(scales, 1))


def yolov8(path, classes=2, size=32, seed=0, batch=1, joins_early=True):
    """[1, 4 + classes, candidates]: centre, size and scores, in the units of `yolov5`.

    Newer exports do not join a scale's sides and scores before they flatten them."""
    b, features = _start(path, size, seed, batch)
    widths = [4 * BINS, classes]
    layers = [[b.conv(x, width, taps=1) for width in widths] for x in features.values()]

    def flat(maps, width):
        return b.join([b.reshape(b.channels_first(y), width, -1) for y in maps], 2)

    if joins_early:
        joined = flat([b.join(pair, b.channel_axis) for pair in layers], sum(widths))
        sides, logits = b.split(joined, widths, 1)
    else:
        sides, logits = map(flat, zip(*layers, strict=True), widths)
    shares = b.op("Softmax", b.transpose(b.reshape(sides, 4, BINS, -1), 0, 1, 3, 2))
    before, after = b.split(b.reshape(b.expectation(shares), 4, -1), [2, 2], 1)
    points = np.concatenate([_cells(size, stride) + 0.5 for stride in STRIDES]).T[None]
    strides = np.concatenate([np.full((size // stride) ** 2, stride) for stride in STRIDES])
    low, high = b.op("Sub", points, before), b.op("Add", points, after)
    boxes = b.join([b.op("Mul", b.op("Add", low, high), 0.5), b.op("Sub", high, low)], 1)
    boxes = b.op("Mul", boxes, strides[None, None] * (1 if b.is_onnx else 1 / size))
    return b.save(path, b.join([boxes, b.op("Sigmoid", logits)], 1))
