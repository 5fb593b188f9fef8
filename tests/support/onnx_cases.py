"""Small ONNX models, one for each way in which a layer is imported."""

from typing import NamedTuple

import numpy as np

from support.onnx_models import (
    build,
)


class Case(NamedTuple):
    shape: tuple
    nodes: str
    trained: dict = {}  # noqa: RUF012
    fixed: dict = {}  # noqa: RUF012
    opset: int = 17

    def proto(self):
        text = f"(float{list(self.shape)} x) => (float[] y) {{ {self.nodes} }}"
        return build(text, self.opset, **self.trained, **self.fixed)


def floats(*values):
    return np.array(values, np.float32)


def recurrent(op, gates, options, directions=1, inputs="", trained=(), fixed=()):
    rows = 4 * gates
    weights = {"w": (directions, rows, 3), "r": (directions, rows, 4), "b": (directions, 2 * rows)}
    nodes = f"s, h = {op} <hidden_size = 4, {options}> (x, w, r, b{inputs}) y = Add(s, h)"
    return Case((5, 2, 3), nodes, weights | dict(trained), dict(fixed))


def resize(options, scales, opset=18):
    nodes = f'y = Resize <{options}> (x, "", scales)'
    return Case((1, 2, 5, 6), nodes, {}, {"scales": floats(1, 1, *scales)}, opset)


IMAGE = (1, 4, 7, 6)


LENGTHS = {"lengths": np.array([3, 5], np.int32)}


SCALE_AND_SHIFT = {"scale": (4,), "shift": (4,)}


GELU_NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}


GATE = "d = Div(x, root) e = Erf(d) gate = Add(e, one)"


CASES = {
    "conv": Case(
        IMAGE,
        "y = Conv <pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]> (x, w, b)",
        {"w": (5, 4, 3, 2), "b": (5,)},
    ),
    "conv_same_lower": Case(
        IMAGE, 'y = Conv <auto_pad = "SAME_LOWER"> (x, w)', {"w": (3, 4, 2, 2)}
    ),
    "conv_grouped": Case(
        IMAGE, "y = Conv <group = 2, pads = [1, 1, 1, 1]> (x, w)", {"w": (6, 2, 3, 3)}
    ),
    "conv_depthwise": Case(
        IMAGE,
        "y = Conv <group = 4, pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)",
        {"w": (8, 1, 3, 3), "b": (8,)},
    ),
    "conv_1d": Case((1, 3, 9), "y = Conv <pads = [2, 0]> (x, w, b)", {"w": (4, 3, 3), "b": (4,)}),
    "conv_3d": Case(
        (1, 2, 5, 4, 4),
        "y = Conv <pads = [1, 0, 1, 1, 0, 1], strides = [2, 1, 1]> (x, w, b)",
        {"w": (3, 2, 3, 2, 3), "b": (3,)},
    ),
    "conv_transpose": Case(
        IMAGE,
        "y = ConvTranspose <group = 2, strides = [2, 3], dilations = [2, 1], pads = [1, 0, 0, 2], "
        "output_padding = [1, 1]> (x, w, b)",
        {"w": (4, 3, 3, 2), "b": (6,)},
    ),
    "max_pool": Case(
        IMAGE,
        "y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
        "ceil_mode = 1> (x)",
    ),
    "average_pool_with_overhang": Case(
        IMAGE,
        "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
        "ceil_mode = 1, count_include_pad = 1> (x)",
        opset=19,
    ),
    "batch_norm": Case(
        IMAGE,
        "c = Conv(x, w) y = BatchNormalization <epsilon = 0.01> (c, scale, shift, mean, variance)",
        {"w": (4, 4, 1, 1), **SCALE_AND_SHIFT},
        {"mean": (4,), "variance": floats(0.5, 1, 2, 3)},
    ),
    "layer_norm": Case((1, 3, 4), "y = LayerNormalization(x, scale, shift)", SCALE_AND_SHIFT),
    "instance_norm": Case(IMAGE, "y = InstanceNormalization(x, scale, shift)", SCALE_AND_SHIFT),
    "group_norm": Case(
        IMAGE, "y = GroupNormalization <num_groups = 2> (x, scale, shift)", SCALE_AND_SHIFT, {}, 21
    ),
    "gemm": Case(
        (1, 5), "y = Gemm <alpha = 0.5, beta = 2.0> (x, w, b)", {"w": (5, 3), "b": (1, 3)}
    ),
    "one_unit": Case((1, 5), "p = MatMul(x, w) y = Add(p, b)", {"w": (5, 1), "b": (1,)}),
    "einsum": Case((1, 3, 4), 'y = Einsum <equation = "btd,dhk->bhtk"> (x, w)', {"w": (4, 2, 5)}),
    "einsum_diagonal": Case((1, 3, 3), 'y = Einsum <equation = "...ii,...ij"> (x, x)'),
    "prelu": Case(IMAGE, "y = PRelu(x, slope)", {"slope": (4, 1, 1)}),
    "old_softmax": Case((1, 3, 4), "y = Softmax <axis = 1> (x)", opset=11),
    "log_softmax": Case((1, 3, 4), "y = LogSoftmax <axis = 1> (x)"),
    "gelu": Case((1, 9), f"{GATE} p = Mul(x, gate) y = Mul(p, half)", {}, GELU_NUMBERS),
    "gelu_regrouped": Case((1, 9), f"{GATE} p = Mul(half, x) y = Mul(gate, p)", {}, GELU_NUMBERS),
    "rnn": recurrent("RNN", 1, 'direction = "reverse"'),
    "gru": recurrent("GRU", 3, 'direction = "bidirectional"', 2),
    "gru_as_pytorch": recurrent(
        "GRU", 3, "linear_before_reset = 1", 1, ", lengths, h0", fixed={**LENGTHS, "h0": (1, 2, 4)}
    ),
    "lstm": recurrent(
        "LSTM", 4, 'direction = "bidirectional"', 2, ', lengths, "", "", p', {"p": (2, 12)}, LENGTHS
    ),
    "lstm_coupled_and_clipped": recurrent("LSTM", 4, "input_forget = 1, clip = 0.8"),
    "lstm_activations": recurrent(
        "LSTM",
        4,
        'activations = ["HardSigmoid", "Softsign", "Tanh"], activation_alpha = [0.3], '
        "activation_beta = [0.4]",
    ),
    "resize_nearest": resize('nearest_mode = "floor"', (2, 1.5)),
    "resize_doubled": resize('mode = "nearest"', (2, 2)),
    "resize_bilinear": resize('mode = "linear"', (2, 0.5)),
    "resize_corners": resize(
        'mode = "linear", coordinate_transformation_mode = "align_corners"', (2, 1.5)
    ),
    "resize_cubic": resize('mode = "cubic"', (1.3, 0.7)),
    "old_resize": Case(IMAGE, "y = Resize(x, s)", {}, {"s": floats(1, 1, 0.6, 1.5)}, 10),
    "old_upsample": Case(
        IMAGE, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]> (x)', opset=7
    ),
    "old_attributes": Case(
        IMAGE,
        'p = Pad <mode = "reflect", pads = [0, 0, 1, 2, 0, 0, 2, 0]> (x) '
        "s = Slice <starts = [1, -5], ends = [3, 99], axes = [1, 2]> (p) "
        "a, b = Split <axis = 3, split = [3, 5]> (s) c = Clip <min = -0.5, max = 0.7> (b) "
        "u = Unsqueeze <axes = [1]> (c) y = ReduceMean <axes = [3], keepdims = 0> (u)",
        opset=9,
    ),
}
