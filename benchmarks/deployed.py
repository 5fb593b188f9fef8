"""Turns an MLPerf Tiny file into a Workload: a layer list and float32 copies of the file.

SAME padding puts an odd row at the end of an image, which a layer list cannot express. It can
express an odd row at the start: both ends are padded, and the stride never reaches the last row.
So the list's images and filters are mirrored. That changes no loss, and saves PyTorch a copy of
the activations before most strided convolutions.
"""

from pathlib import Path

import circlet
from benchmarks.layers import Layer
from benchmarks.workload import CIRCLE_FILE, TFLITE_FILE, Array, Workload, channels_last
from circlet.analysis.layers import model_of
from circlet.ir import FLOAT32, Graph, Model, Node, constant
from circlet.ir.storage import real_values

MODEL_FILES = {
    "dscnn": "kws_dscnn_hybrid.tflite",
    "resnet8": "resnet8_f32.tflite",
    "mobilenet": "vww_mobilenet_f32.tflite",
    "autoencoder": "toycar_autoencoder_f32.tflite",
}
BATCH_SIZE = 16

# In these files the pooling covers the whole image, and a reshape only flattens its result.
PLAIN_OPS = {"ADD": "add", "AVERAGE_POOL_2D": "image_mean", "FULLY_CONNECTED": "dense"}
FILTER_AXES = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2)}
ACTIVATIONS = {"NONE": None, "RELU": "relu"}


def write_workload(model_file: Path, folder: Path) -> Workload:
    model = circlet.load(model_file)
    is_classifier = model.graph.producers[model.outputs[0]].op == "SOFTMAX"
    *image_size, width = model.inputs[0].shape[1:]
    workload = Workload(
        folder=folder,
        # Circlet would round int8 weights in each step, which the other frameworks do not.
        model_file=str((folder / TFLITE_FILE).absolute()),
        loss="cross_entropy" if is_classifier else "mse",
        batch_size=BATCH_SIZE,
        sample_shape=[width, *image_size],
        output_size=model.outputs[0].size,
    )
    graph = _with_float_weights(model)
    circlet.save(model_of(graph, model.source, restructured=True), folder / TFLITE_FILE)
    if is_classifier:
        graph = _without_softmax(graph)
    circlet.save(model_of(graph, model.source, restructured=True), folder / CIRCLE_FILE)
    workload.write(*_layers_and_weights(graph))
    workload.write_batches(lambda batch: channels_last(_mirrored(batch)))
    return workload


def _with_float_weights(model: Model) -> Graph:
    widened = {
        weight: constant(real_values(weight), name=name)
        for name, weight in model.parameters.items()
        if weight.dtype != FLOAT32
    }
    return model.graph.with_tensors(widened)


def _without_softmax(graph: Graph) -> Graph:
    logits = graph.producers[graph.outputs[0]].operands[0]
    return Graph(graph.inputs, (logits,), graph.nodes).pruned()


def _mirrored(array: Array) -> Array:
    return array[:, :, ::-1, ::-1].copy() if array.ndim == 4 else array


def _mirrored_padding(node: Node, axis: int, stride: int) -> int:
    """Rows to add before the image. A negative count drops rows that no window covers."""
    image, filters = node.operands[:2]
    covered = (node.output.shape[axis] - 1) * stride + filters.shape[axis]
    missing = covered - image.shape[axis]
    return missing - max(missing, 0) // 2


def _layers_and_weights(graph: Graph) -> tuple[list[Layer], dict[str, Array]]:
    layers: list[Layer] = []
    weights: dict[str, Array] = {}
    value_numbers = {graph.inputs[0]: 0}
    for node in graph.nodes:
        inputs = [value_numbers[tensor] for tensor in node.operands if not tensor.is_constant]
        if node.op == "RESHAPE":
            value_numbers[node.output] = inputs[0]
            continue
        arrays = [real_values(tensor) for tensor in node.operands if tensor.is_constant]
        names = [f"weight{len(weights) + index}" for index in range(len(arrays))]
        activation = ACTIVATIONS[node.attrs.get("fused_activation_function", "NONE")]
        if node.op in FILTER_AXES:
            arrays[0] = _mirrored(arrays[0].transpose(FILTER_AXES[node.op]))
            stride = [node.attrs["stride_h"], node.attrs["stride_w"]]
            before = [_mirrored_padding(node, axis + 1, stride[axis]) for axis in (0, 1)]
            if min(before) < 0:
                top, left = (max(-rows, 0) for rows in before)
                layers.append(Layer("crop", inputs, attrs={"top": top, "left": left}))
                inputs = [len(layers)]
            attrs = {
                "stride": stride,
                "padding": [max(rows, 0) for rows in before],
                "groups": node.operands[0].shape[3] // arrays[0].shape[1],
            }
            layers.append(Layer("conv", inputs, names, attrs, activation))
        else:
            layers.append(Layer(PLAIN_OPS[node.op], inputs, names, activation=activation))
        weights.update(zip(names, arrays, strict=True))
        value_numbers[node.output] = len(layers)
    return layers, weights
