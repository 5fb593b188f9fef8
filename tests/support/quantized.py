"""Small quantized models for tests, made from float ones by rules of their own."""

from dataclasses import replace

import numpy as np

from circlet.analysis.layers import model_of
from circlet.ir import Quantization
from support.net import random_batch
from support.oracles import Float64Model

LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}
SAME_SCALE = (
    *("RESHAPE", "TRANSPOSE", "PAD", "MAX_POOL_2D", "AVERAGE_POOL_2D", "CONCATENATION", "SPLIT"),
    *("STRIDED_SLICE", "RESIZE_NEAREST_NEIGHBOR", "MAXIMUM", "TILE", "REVERSE_V2"),
)
FIXED = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}


def _grid(values, dtype):
    if dtype == np.int16:
        return max(np.abs(values).max(), 1e-3) / 32767, 0
    low, high = min(values.min(), 0), max(values.max(), 1e-3)
    scale = (high - low) / 255
    return scale, round(-128 - low / scale)


def _on_grid(tensor, grid, dtype):
    scale, zero_point = np.float32([grid[0]]), np.int64([grid[1] + 128 * (dtype == np.uint8)])
    data = tensor.data
    if data is not None:
        limits = np.iinfo(dtype)
        data = np.clip(np.rint(data / scale[0]) + zero_point[0], limits.min, limits.max).astype(
            dtype
        )
    return replace(tensor, dtype=dtype, data=data, quantization=Quantization(scale, zero_point))


def _symmetric(tensor, axis):
    across = tuple(i for i in range(tensor.rank) if i != axis)
    scale = (np.abs(tensor.data).max(across, keepdims=True) / 127).astype(np.float32)
    scales = Quantization(scale.ravel(), np.zeros(scale.size, np.int64), axis or 0)
    data = np.rint(tensor.data / scale).astype(np.int8)
    return replace(tensor, dtype=data.dtype, data=data, quantization=scales)


def quantize(model, dtype=np.int8, per_channel=True, bias_type=np.int32):
    """With ranges that suit standard normal inputs."""
    graph, dtype = model.graph, np.dtype(dtype)
    varying = [t for t in graph.tensors if not t.is_constant]
    every = replace(model, graph=replace(graph, outputs=tuple(varying)))
    values = Float64Model(every, []).run(random_batch(model.inputs, 16))
    grids = {tensor: _grid(array, dtype) for tensor, array in zip(varying, values, strict=True)}
    for node in graph.nodes:
        if node.op in FIXED:
            grids[node.output] = (2**-15, 0) if dtype == np.int16 else FIXED[node.op]
    for node in [*graph.nodes, *graph.nodes]:
        if node.op in SAME_SCALE:
            tied = [t for t in (*node.operands, *node.outputs) if t in grids]
            grids |= dict.fromkeys(tied, grids[tied[0]])
    changes = {tensor: _on_grid(tensor, grid, dtype) for tensor, grid in grids.items()}
    for node in graph.nodes:
        reals = [t for t in node.operands if t.is_constant and t.dtype == np.float32]
        if node.op not in LAYERS:
            changes |= {t: _on_grid(t, _grid(t.data, dtype), dtype) for t in reals}
            continue
        weights, *bias = reals
        if dtype == np.uint8:
            changes[weights] = _on_grid(weights, _grid(weights.data, dtype), dtype)
        else:
            changes[weights] = _symmetric(weights, LAYERS[node.op] if per_channel else None)
        scale = changes[weights].quantization.scale * changes[node.inputs[0]].quantization.scale
        for tensor in bias:
            data = np.rint(tensor.data / scale).astype(bias_type)
            scales = Quantization(scale, np.zeros(scale.size, np.int64))
            changes[tensor] = replace(tensor, dtype=data.dtype, data=data, quantization=scales)
    return model_of(graph.with_tensors(changes))


def random_steps(tensors, groups, seed=0):
    """Every value of the inputs' types, equally often."""
    rng = np.random.default_rng(seed)
    shapes = [(groups * t.shape[0], *t.shape[1:]) for t in tensors]
    return [
        rng.integers(256, size=s, dtype="u1").view(t.dtype)
        for t, s in zip(tensors, shapes, strict=True)
    ]


def reals_of(steps, tensor):
    return (
        steps.astype(np.float64) - tensor.quantization.zero_point[0]
    ) * tensor.quantization.scale[0]


def steps_of(x, tensor):
    scales, limits = tensor.quantization, np.iinfo(tensor.dtype)
    steps = np.rint(x / scales.scale[0]) + scales.zero_point[0]
    return np.clip(steps, limits.min, limits.max).astype(tensor.dtype)


FORMS = [(np.int8, True), (np.int8, False), (np.uint8, False)]
