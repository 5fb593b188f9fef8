"""The scales of an LSTM on int8, most of which LiteRT's kernel implies."""

import math

import numpy as np

from circlet.ir import FLOAT32, INT8, INT16, INT32, Node, Quantization, Tensor
from circlet.ops import traits_of

INTERMEDIATES = "intermediates"
"""The attribute with a scale and a zero point for each gate's sum, and for the cells' output."""
WEIGHTS, RECURRENT, PEEPHOLES = range(1, 5), range(5, 9), range(9, 12)
BIASES, NORM_SCALES = range(12, 16), range(20, 24)
PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = range(16, 20)
GATE_SCALE, NORMALIZED_SCALE = 2**-12, 2**-10
CELL_POINTS = range(9, 16)
"""The numbers of bits after a cell's point for which the kernel has a tanh."""

TYPES = {
    **dict.fromkeys([0, *WEIGHTS, *RECURRENT, PROJECTION, OUTPUT_STATE], INT8),
    **dict.fromkeys([*PEEPHOLES, *NORM_SCALES, CELL_STATE], INT16),
    **dict.fromkeys([*BIASES, PROJECTION_BIAS], INT32),
}


def is_integer_lstm(node: Node) -> bool:
    """A "hybrid" one has only its weights quantized."""
    x = node.inputs[0] if node.inputs else None
    return traits_of(node.op).integer_form == "lstm" and bool(x and x.quantization)


def all_inputs(node: Node) -> list[Tensor | None]:
    return [*node.inputs, *[None] * (NORM_SCALES.stop - len(node.inputs))]


def on_grid(scale: float, zero_point: int = 0, dtype: np.dtype[np.generic] = INT16) -> Tensor:
    """Stands for values that exist only inside the kernel."""
    grid = Quantization(np.array([scale], FLOAT32), np.array([zero_point], np.int64))
    return Tensor("", (), dtype, quantization=grid)


def cell_output(node: Node) -> Tensor:
    scale, zero_point = node.attrs[INTERMEDIATES][-1]
    return on_grid(scale, zero_point, INT8)


def gate_scales(node: Node) -> list[float]:
    """Of the four sums, before any normalization."""
    if any(all_inputs(node)[index] for index in NORM_SCALES):
        return [scale for scale, _ in node.attrs[INTERMEDIATES][:-1]]
    return [GATE_SCALE] * 4


def cell_point(node: Node) -> float:
    cells = all_inputs(node)[CELL_STATE]
    assert cells and cells.quantization
    return -math.log2(cells.quantization.scale[0])


def biased_products(node: Node) -> dict[int, tuple[Tensor, Tensor]]:
    """By a bias's position, the data and the weights whose scales make its own."""
    inputs = all_inputs(node)
    pairs = {PROJECTION_BIAS: (cell_output(node), inputs[PROJECTION])}
    for bias, weights, norm in zip(BIASES, WEIGHTS, NORM_SCALES, strict=True):
        normalized = on_grid(NORMALIZED_SCALE), inputs[norm]
        pairs[bias] = normalized if inputs[norm] else (node.operands[0], inputs[weights])
    return {
        index: (x, weights) for index, (x, weights) in pairs.items() if weights and inputs[index]
    }


def _grid(tensor: Tensor | None) -> tuple[float, int] | None:
    scales = tensor.quantization if tensor else None
    if scales is None or scales.scale.size != 1 or not 0 < scales.scale[0] < math.inf:
        return None
    return float(scales.scale[0]), int(scales.zero_point[0])


def lstm_fault(node: Node) -> str | None:
    """How it departs from the form that LiteRT computes."""
    inputs = all_inputs(node)
    output_state, projection = inputs[OUTPUT_STATE], inputs[PROJECTION]
    if len(inputs) > NORM_SCALES.stop or not (output_state and inputs[CELL_STATE]):
        return "without its two states"
    for index, tensor in enumerate(inputs):
        if tensor and tensor.dtype != TYPES[index]:
            return f"with {tensor.dtype} for its input {index}"
        if tensor and tensor.dtype != INT32 and (grid := _grid(tensor)) is None:
            return f"without one scale for its input {index}"
        if tensor and tensor.dtype != INT32 and grid and grid[1] and index not in (0, OUTPUT_STATE):
            return f"with a zero point for its input {index}"
    if len(node.attrs.get(INTERMEDIATES, ())) != 5:
        return "without the five intermediate tensors of its int8 form"
    has_gates = [inputs[index] is not None for index in WEIGHTS]
    scales = [scale for scale, has in zip(gate_scales(node), has_gates, strict=True) if has]
    hidden = _grid(cell_output(node))
    if not (hidden and -128 <= hidden[1] <= 127 and all(0 < each < math.inf for each in scales)):
        return "with an impossible scale for an intermediate tensor"
    if cell_point(node) not in CELL_POINTS:
        return "with a scale for its cells that is no power of two from 2^-15 to 2^-9"
    handed_on = {_grid(output_state), _grid(node.output), *([] if projection else [hidden])}
    if len(handed_on) > 1 or node.output.dtype != INT8:
        return "whose output and state differ in their scales"
    if node.attrs.get("fused_activation_function") != "TANH":
        return "on int8 with an activation other than TANH, which LiteRT ignores"
    has_peepholes = any(inputs[index] for index in PEEPHOLES)
    if has_peepholes and projection and len(set(projection.shape)) > 1:
        return "on int8 with peepholes and a projection to another width, which LiteRT miscomputes"
    return None
