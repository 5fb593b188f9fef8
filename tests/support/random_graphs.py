"""Seeded random models with branches, shared weights and odd sizes."""

import random

import numpy as np

from circlet.formats.control_flow.branches import either
from support.net import Net

ACTIVATIONS = ["NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
CHANNELS = [1, 2, 3, 5, 8, 16, 17, 24, 33]


class RandomNet(Net):
    """Grows by operators on any earlier NHWC tensor, so most tensors get several readers."""

    def __init__(self, seed):
        super().__init__(seed)
        self.random = random.Random(seed)
        self.pick = self.random.choice
        shape = (self.pick([1, 1, 1, 2]), self.size(9), self.size(9), self.pick(CHANNELS))
        self.values = [self.input(*shape) for _ in range(self.pick([1, 1, 2]))]

    def size(self, largest):
        return self.random.randint(1, largest)

    def grow(self, count, first):
        growers = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        self.values.append(first)
        for _ in range(count or self.size(16)):
            small = [value for value in self.values if value.size <= 4000] or self.values[:1]
            self.values.append(self.pick(growers)(self.pick([small[-1], self.pick(small)])))

    def window(self):
        return {
            "taps": (self.size(3), self.size(3)),
            "stride": self.pick([(1, 1), (1, 1), (1, 1), (2, 2), (1, 3)]),
            "activation": self.pick(ACTIVATIONS),
        }

    def add_conv(self, x):
        channels = self.pick([x.shape[3], self.pick(CHANNELS)])
        return self.conv(x, channels, dilation=(self.size(2), self.size(2)), **self.window())

    def add_depthwise(self, x):
        return self.depthwise(x, self.pick([1, 1, 1, 2]), **self.window())

    def add_pool(self, x):
        return self.pool(self.pick(["MAX", "AVERAGE"]), x, **self.window())

    def add_dense(self, x):
        units = self.pick([x.shape[3], self.pick(CHANNELS)])
        bias, activation = self.pick([True, False]), self.pick(ACTIVATIONS)
        return self.dense(x, units, bias, keep_num_dims=True, activation=activation)

    def add_shared_layer(self, x):
        layers = [
            n for n in self.nodes if n.op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        ]
        fitting = [node for node in layers if node.inputs[0].shape[3] == x.shape[3]]
        if not fitting:
            return self.add_conv(x)
        twin = self.pick(fitting)
        return self.op(twin.op, x, *twin.inputs[1:], **twin.attrs)

    def add_join(self, x):
        fitting = [
            other
            for other in self.values
            if all(a == b or 1 in (a, b) for a, b in zip(x.shape, other.shape, strict=True))
        ]
        other = self.pick(fitting)
        op = self.pick(["ADD", "ADD", "MUL"] + ["SUB"] * (other is not x))
        return self.op(op, *self.random.sample([x, other], 2), activation=self.pick(ACTIVATIONS))

    add_another_join = add_join

    def add_scale_or_shift(self, x):
        return self.op(self.pick(["ADD", "MUL"]), x, self.weight(x.shape[3]))

    def add_divide(self, x):
        return self.op("DIV", x, self.op("ADD", self.op("LOGISTIC", x), self.constant(1.0)))

    def add_unary(self, x):
        return self.op(self.pick(["RELU", "RELU", "RELU6", "TANH", "LOGISTIC"]), x)

    def add_softmax(self, x):
        return self.op("SOFTMAX", x, beta=0.5)

    def add_concatenation(self, x):
        other = self.pick([t for t in self.values if t.shape[:3] == x.shape[:3]])
        return self.op("CONCATENATION", x, other, axis=3)

    def add_mean(self, x):
        return self.op("MEAN", x, self.ints(self.pick([[1], [1, 2], [3]])), keep_dims=True)

    def add_pad(self, x):
        amounts = [[0, 0], *([self.size(2) - 1, self.size(2) - 1] for _ in range(3))]
        return self.op("PAD", x, self.ints(amounts))

    def add_transpose(self, x):
        return self.op("TRANSPOSE", x, self.ints([0, *self.random.sample([1, 2, 3], 3)]))

    def add_reshape(self, x):
        n, h, w, c = x.shape
        return self.reshape(x, *self.pick([(n, w, h, c), (n, 1, h * w, c), (n, h, c, w)]))


class LoopingNet(RandomNet):
    """Also grows by loops over an axis and by branches, whose insides grow in the same way."""

    depth = 0

    def add_loop(self, x):
        if self.depth == 2 or x.size > 600:
            return self.add_unary(x)
        steps, axis = self.pick([1, 2, 3, 5, 13, 18]), self.pick([0, 1, 4])
        shape = [*x.shape[:axis], 1, *x.shape[axis:]]
        pace = self.weight(*[1] * axis, steps, *[1] * (4 - axis))
        sequence = self.op("MUL", self.reshape(x, *shape), pace)
        firsts = [self.pick([x, self.constant(np.zeros(x.shape))]) for _ in range(self.size(3))]
        outer = self.values

        def step(carries, parts):
            self.values = [x, *carries, *parts]
            self.depth += 1
            self.grow(self.size(5), self.add_dense(parts[0]))
            self.depth -= 1
            mixed = [self.mixed(carry, self.pick(self.values[-2:])) for carry in carries]
            # Carries may also stay, or change places.
            afters = [mixed[0], *(self.pick([each, each, *carries]) for each in mixed[1:])]
            return afters, [self.pick(afters), self.pick([self.values[-1], *carries, *parts])]

        backward = self.pick([False, True])
        lasts, stacks = self.scan(step, firsts, [sequence], steps, backward, axis)
        self.values = outer
        spread = self.pick(stacks)
        weighted = self.op("MUL", spread, self.weight(*pace.shape))
        summed = self.op("MEAN", weighted, self.ints([axis]))
        return self.pick([lasts[0], self.mixed(lasts[0], summed), self.mixed(lasts[-1], summed)])

    def add_branch(self, x):
        outer = self.values
        mean = self.op("MEAN", x, self.ints([0, 1, 2, 3]))
        # No mean comes so close to this that rounding could choose the side.
        holds = self.op("GREATER", mean, self.constant(0.0123))

        def side():
            self.values = [x]
            self.grow(self.size(3), self.add_dense(x))
            return [self.mixed(x, self.values[-1])]

        (result,), _ = either(self._tracer, holds, side, side, "a choice")
        self.values, result.name = outer, f"choice{len(self.nodes)}"
        return result

    def mixed(self, kept, news):
        """Of the first one's shape, and bounded, so that no loop blows rounding up."""
        if news.shape != kept.shape:
            news = self.op("MEAN", news, self.ints([1, 2, 3]), keep_dims=True)
        halved = self.op("MUL", kept, self.constant(0.5))
        return self.op("TANH", self.op("ADD", halved, self.op("MUL", news, self.constant(0.3))))


def random_streaming_model(seed):
    """Its second input and output are state."""
    net = LoopingNet(seed)
    net.inputs.clear()
    x, state = net.input(1, 2, 3, 4), net.input(1, 2, 3, 5)
    net.values = [x, state]
    joined = net.op("ADD", net.dense(x, 5, keep_num_dims=True), net.conv(state, 5))
    net.grow(net.size(6), joined)
    after = net.mixed(joined, net.values[-1])
    y = net.dense(net.reshape(net.mixed(after, state), 1, 30), 3)
    state.name, after.name = "state_in", "state_out"
    return net.model(y, after)


def random_model(seed, loops=False):
    net = LoopingNet(seed) if loops else RandomNet(seed)
    first = net.add_conv(net.values[0])
    if loops:
        first = net.add_loop(net.pool("AVERAGE", net.dense(first, 5, keep_num_dims=True)))
    net.grow(None, first)
    read = {tensor for node in net.nodes for tensor in node.inputs}
    ends = [value for value in net.values[len(net.inputs) :] if value not in read]
    return net.model(*ends, *net.random.sample(net.values, net.pick([0, 0, 1])))
