"""A Workload's layers as a Circle model, of the operators that onert can train."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.layers import Layer
from benchmarks.workload import Array, Workload, channels_last
from circlet.analysis.layers import model_of
from circlet.ir import Graph, Model, Tensor, constant
from circlet.ops.tracing import Tracer

ACTIVATIONS = {None: "NONE", "relu": "RELU", "relu6": "RELU6"}


class UntrainableError(Exception):
    pass


class Writer:
    def __init__(self, weights: dict[str, Array]) -> None:
        self.tracer = Tracer()
        self._weights = weights

    def _op(self, op: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        name = f"{op.lower()}{len(self.tracer.nodes)}"
        return self.tracer.op_all(op, *inputs, name=name, **attrs)[0]

    def _integers(self, values: ArrayLike) -> Tensor:
        return constant(values, np.int32, f"integers{len(self.tracer.nodes)}")

    def _padded(self, x: Tensor, rows: int, columns: int) -> Tensor:
        if rows == columns == 0:
            return x
        return self._op("PAD", x, self._integers([[0, 0], [rows] * 2, [columns] * 2, [0, 0]]))

    def add_layer(self, layer: Layer, inputs: list[Tensor]) -> Tensor:
        fused = {"fused_activation_function": ACTIVATIONS[layer.activation]}
        if layer.op == "conv":
            return self._conv(layer, inputs[0], fused)
        if layer.op == "dense":
            weights = [constant(self._weights[name], name=name) for name in layer.weights]
            return self._op("FULLY_CONNECTED", *inputs, *weights, **fused)
        if layer.op == "add":
            return self._op("ADD", *inputs, **fused)
        if layer.op == "max_pool":
            kernel, stride, padding = (layer.attrs[key] for key in ("kernel", "stride", "padding"))
            # It follows a ReLU, so zeros at the border change no maximum.
            padded = self._padded(inputs[0], padding, padding)
            return self._pool("MAX_POOL_2D", padded, kernel, kernel, stride)
        if layer.op == "image_mean":
            _, height, width, channels = inputs[0].shape
            pixel = self._pool("AVERAGE_POOL_2D", inputs[0], height, width, 1)
            return self._op("RESHAPE", pixel, self._integers([-1, channels]))
        raise UntrainableError(layer.op)

    def _pool(self, op: str, x: Tensor, height: int, width: int, stride: int) -> Tensor:
        window = {"filter_height": height, "filter_width": width, "padding": "VALID"}
        return self._op(op, x, stride_h=stride, stride_w=stride, **window)

    def _conv(self, layer: Layer, x: Tensor, fused: dict[str, Any]) -> Tensor:
        stride_h, stride_w = layer.attrs["stride"]
        attrs = {"stride_h": stride_h, "stride_w": stride_w, "padding": "SAME", **fused}
        if (stride_h, stride_w) != (1, 1):
            # With a stride, SAME padding would shift the windows.
            x = self._padded(x, *layer.attrs["padding"])
            attrs["padding"] = "VALID"
        filters_name, bias_name = layer.weights
        op, filters = "CONV_2D", self._weights[filters_name]
        if layer.attrs["groups"] > 1:
            op, filters = "DEPTHWISE_CONV_2D", filters.swapaxes(0, 1)
            attrs["depth_multiplier"] = 1
        bias = constant(self._weights[bias_name], name=bias_name)
        return self._op(op, x, constant(channels_last(filters), name=filters_name), bias, **attrs)


def circle_model(workload: Workload) -> Model:
    writer = Writer(dict(workload.weights()))
    sample = channels_last(np.empty((1, *workload.sample_shape)))
    values = [Tensor("input", sample.shape)]
    for layer in workload.layers():
        values.append(writer.add_layer(layer, [values[number] for number in layer.inputs]))
    return model_of(Graph((values[0],), (values[-1],), tuple(writer.tracer.nodes)))
