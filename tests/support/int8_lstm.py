"""Files with an LSTM on int8, in each form that LiteRT has a kernel for."""

from dataclasses import replace

import numpy as np

from circlet.analysis.layers import model_of
from circlet.formats.circle import schema
from circlet.ir import Quantization
from support.circle_files import edited_file, record
from support.net import Net

STEPS, FEATURES, CELLS = 7, 5, 12
INPUT, HIDDEN, PROJECTED, GATE_SUMS = (0.03, 4), (0.007, -3), (0.012, 5), (2.5e-4, 0)
BIASES, NORM_SCALES = range(12, 16), range(20, 24)


def _stored(tensor, dtype, scale, zero_point=0):
    data = None if tensor.data is None else np.rint(tensor.data / scale).astype(dtype)
    grid = Quantization(np.float32([scale]), np.int64([zero_point]))
    return replace(tensor, dtype=np.dtype(dtype), data=data, quantization=grid)


def _symmetric(tensor, dtype):
    return _stored(tensor, dtype, np.abs(tensor.data).max() / np.iinfo(dtype).max)


def _float_lstm(shape, coupled, peepholes, width, norm, **attrs):
    net, batch = Net(), shape[1 if attrs.get("time_major") else 0]
    x = net.input(*shape)

    def gates(*sizes, count=4):
        return [None if coupled and not gate else net.weight(*sizes) for gate in range(count)]

    inputs = [x, *gates(CELLS, FEATURES), *gates(CELLS, width or CELLS)]
    inputs += [*(gates(CELLS, count=3) if peepholes else [None] * 3), *gates(CELLS)]
    inputs += [net.weight(width, CELLS), net.weight(width)] if width else [None] * 2
    inputs += [net.state(batch, width or CELLS), net.state(batch, CELLS)]
    inputs += gates(CELLS) if norm else [None] * 4
    op = "UNIDIRECTIONAL_SEQUENCE_LSTM" if len(shape) == 3 else "LSTM"
    return net.model(net.op(op, *inputs, **{"fused_activation_function": "TANH", **attrs}))


def int8_lstm_file(
    path,
    shape=(1, STEPS, FEATURES),
    coupled=False,
    peepholes=False,
    width=0,
    norm=False,
    cell_scale=2**-12,
    **attrs,
):
    """A `width` asks for a projection."""
    graph = _float_lstm(shape, coupled, peepholes, width, norm, **attrs).graph
    (node,), output = graph.nodes, PROJECTED if width else HIDDEN
    old = {index: tensor for index, tensor in enumerate(node.inputs) if tensor}
    new = {
        index: _symmetric(tensor, np.int8 if tensor.rank == 2 else np.int16)
        for index, tensor in old.items()
        if tensor.is_constant
    }
    new[0], new[18] = _stored(old[0], np.int8, *INPUT), _stored(old[18], np.int8, *output)
    new[19] = _stored(old[19], np.int16, cell_scale)
    products = {bias: (2**-10, bias + 8) if norm else (INPUT[0], bias - 11) for bias in BIASES}
    for bias, (scale, weights) in {**products, 17: (HIDDEN[0], 16)}.items():
        if bias in old:
            new[bias] = _stored(old[bias], np.int32, scale * new[weights].quantization.scale[0])
    changes = {old[index]: tensor for index, tensor in new.items()}
    changes[node.output] = _stored(node.output, np.int8, *output)

    def add_intermediates(root):
        main = root.subgraphs[0]
        main.operators[0].intermediates = list(range(len(main.tensors), len(main.tensors) + 5))
        for number, (scale, zero_point) in enumerate([*[GATE_SUMS] * 4, HIDDEN]):
            grid = record("QuantizationParameters", scale=[scale], zeroPoint=[zero_point])
            code = schema.TYPE_CODES[np.dtype(np.int8 if number == 4 else np.int16)]
            fields = {"name": f"intermediate {number}", "shape": [0], "type": code}
            main.tensors.append(record("Tensor", quantization=grid, **fields))

    return edited_file(model_of(graph.with_tensors(changes)), path, add_intermediates)
