"""Small models for tests."""

import numpy as np

from circlet.analysis.layers import model_of
from circlet.ir import Graph, Tensor, constant
from circlet.ops.tracing import Tracer


class Net:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self._tracer = Tracer()
        self.inputs, self.nodes, self.constants = [], self._tracer.nodes, []

    def input(self, *shape, unknown_axes=()):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", shape, unknown_axes=unknown_axes))
        return self.inputs[-1]

    def integers(self, *shape, values, dtype=np.int32):
        """An integer or bool input, which `random_batch` fills from the range `values`."""
        self.inputs.append(Tensor(f"x{len(self.inputs)}", shape, np.dtype(dtype), origin=values))
        return self.inputs[-1]

    def flags(self, *shape):
        return self.integers(*shape, values=range(2), dtype=bool)

    def state(self, *shape):
        self.constants.append(Tensor(f"c{len(self.constants)}", shape, is_state=True))
        return self.constants[-1]

    def constant(self, values, dtype=np.float32):
        self.constants.append(constant(values, dtype, f"c{len(self.constants)}"))
        return self.constants[-1]

    def ints(self, values, dtype=np.int32):
        return self.constant(values, dtype)

    def weight(self, *shape, fan_in=None):
        fan_in = fan_in or (np.prod(shape[1:]) if len(shape) > 1 else 4)
        return self.constant(self.rng.normal(0, fan_in**-0.5, shape))

    def op(self, op, *inputs, activation=None, **attrs):
        if activation:
            attrs["fused_activation_function"] = activation
        name = f"{op.lower()}{len(self.nodes)}"
        outputs = self._tracer.op_all(op, *inputs, name=name, **attrs)
        for index, output in enumerate(outputs[1:], 1):
            output.name = f"{name}:{index}"
        return outputs[0]

    def scan(self, *arguments, **keywords):
        lasts, stacks = self._tracer.scan(*arguments, **keywords)
        for index, output in enumerate([*lasts, *stacks]):
            output.name = f"scan{len(self.nodes)}.{len(self.constants)}:{index}"
        return lasts, stacks

    def dense(self, x, units, bias=True, **attrs):
        weights = self.weight(units, x.shape[-1])
        return self.op("FULLY_CONNECTED", x, weights, self.weight(units) if bias else None, **attrs)

    def conv(self, x, channels, taps=(3, 3), stride=(1, 1), dilation=(1, 1), groups=1, **attrs):
        filters = self.weight(channels, *taps, x.shape[-1] // groups)
        attrs |= _window(stride, dilation)
        return self.op("CONV_2D", x, filters, self.weight(channels), **attrs)

    def depthwise(self, x, multiplier=1, taps=(3, 3), stride=(1, 1), dilation=(1, 1), **attrs):
        channels = x.shape[-1] * multiplier
        filters = self.weight(1, *taps, channels, fan_in=np.prod(taps))
        attrs |= _window(stride, dilation) | {"depth_multiplier": multiplier}
        return self.op("DEPTHWISE_CONV_2D", x, filters, self.weight(channels), **attrs)

    def pool(self, kind, x, taps=(2, 2), stride=(2, 2), **attrs):
        attrs |= {"stride_h": stride[0], "stride_w": stride[1]}
        return self.op(f"{kind}_POOL_2D", x, filter_height=taps[0], filter_width=taps[1], **attrs)

    def reshape(self, x, *shape):
        return self.op("RESHAPE", x, self.ints(shape))

    def model(self, *outputs):
        outputs = outputs or self.nodes[-1].outputs
        return model_of(Graph(tuple(self.inputs), tuple(outputs), tuple(self.nodes)))


def _window(stride, dilation):
    return {
        "stride_h": stride[0],
        "stride_w": stride[1],
        "dilation_h_factor": dilation[0],
        "dilation_w_factor": dilation[1],
    }


def mlp(features=6, outputs=4, last=None, batch=1, seed=0):
    net = Net(seed)
    y = net.dense(net.dense(net.input(batch, features), 9, activation="RELU"), outputs)
    return net.model(net.op(last, y) if last else y)


def cnn(classes=4, seed=0):
    """Takes 6x5 images of 3 channels, with the batch size 1 baked into a reshape."""
    net = Net(seed)
    x = net.conv(net.input(1, 6, 5, 3), 8, activation="RELU")
    x = net.op("ADD", x, net.depthwise(x), activation="RELU6")
    x = net.reshape(net.pool("MAX", x), 1, 72)
    return net.model(net.op("SOFTMAX", net.dense(x, classes)))


def random_batch(tensors, groups, seed=0):
    """Arrays for `groups` runs of a model, joined along the first axis."""
    rng = np.random.default_rng(seed)
    shapes = [(groups * t.shape[0], *t.shape[1:]) if t.shape else (groups,) for t in tensors]
    return [
        (rng.normal(size=shape) if t.dtype.kind == "f" else rng.choice(t.origin, shape)).astype(
            t.dtype
        )
        for t, shape in zip(tensors, shapes, strict=True)
    ]


def labelled(model, samples, seed=0):
    """Inputs and class indices for a classifier with one input."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(samples, *model.inputs[0].shape[1:])).astype(np.float32)
    return x, rng.integers(model.outputs[0].shape[-1], size=samples)
