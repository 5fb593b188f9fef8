"""Models that give the optimizer work, and the checks that every rewrite must pass."""

from collections import Counter
from dataclasses import replace

import numpy as np

import circlet
from circlet.analysis.layers import with_graph
from circlet.ir import Graph
from circlet.ops.tracing import Tracer
from circlet.passes.driver import PASSES, run_passes
from circlet.passes.editor import Goal
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, litert
from support.random_graphs import RandomNet

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Algebra(Net):
    """Takes plain numbers as operands."""

    def __call__(self, op, *operands, **attrs):
        tensors = [self.constant(x) if isinstance(x, int | float) else x for x in operands]
        return self.op(op, *tensors, **attrs)

    def transpose(self, x, order, dtype=np.int32):
        return self.op("TRANSPOSE", x, self.ints(order, dtype))

    def mean(self, x, *axes, keep_dims=True):
        return self.op("MEAN", x, self.ints(axes), keep_dims=keep_dims)

    def pad(self, x, amounts, fill=None):
        if fill is None:
            return self.op("PAD", x, self.ints(amounts))
        return self.op("PADV2", x, self.ints(amounts), self.constant(fill))

    def cut(self, x, starts, stops, steps=None, **attrs):
        bounds = (starts, stops, steps or [1] * len(starts))
        return self.op("STRIDED_SLICE", x, *map(self.ints, bounds), **attrs)


def operators(model):
    return [node.op for node in model.graph.nodes]


def counts(model):
    return Counter(operators(model))


def transposes_of_data(graph):
    varying = graph.downstream_of(graph.inputs)
    return sum(node.op == "TRANSPOSE" and node.output in varying for node in graph.nodes)


def optimize(model):
    """Without the comparison, which the tests make themselves."""
    return circlet.optimize(model, compare=False)


def assert_well_formed(graph: Graph):
    graph.verify()
    for node in graph.nodes:
        inferred = Tracer().op_all(node.op, *node.inputs, **node.attrs)
        assert [(t.shape, t.dtype) for t in node.outputs] == [(t.shape, t.dtype) for t in inferred]


def assert_same_results(model, original, seed=0):
    inputs = random_batch(original.inputs, 1, seed)
    results = (Float64Model(one, []).run(inputs) for one in (model, original))
    for actual, wanted in zip(*results, strict=True):
        assert_close(actual, wanted, scale=max(np.abs(wanted).max(initial=0), 1))


def optimized(model, passes=PASSES, format="tflite"):
    """Checks the graph after each pass, the results, the ends, and that it is a fixed point."""
    graph, _ = run_passes(model.graph, passes, Goal(format), lambda _, g: assert_well_formed(g))
    result = with_graph(model, graph)
    assert_same_results(result, model)
    for end in ("inputs", "outputs"):
        described = [[(t.name, t.shape) for t in getattr(m, end)] for m in (result, model)]
        assert described[0] == described[1]
    names = [tensor.name for tensor in graph.tensors]
    assert len(set(names)) == len(names)
    assert not run_passes(graph, passes, Goal(format))[1]
    return result


def with_open_axes(model):
    """As a converter marks them: on everything computed, here each axis that could be a batch."""
    computed = [tensor for node in model.graph.nodes for tensor in node.outputs]
    opened = {t: replace(t, unknown_axes=tuple(range(t.rank))) for t in computed}
    return replace(model, graph=model.graph.with_tensors(opened))


def run_resized(path, *inputs):
    interpreter = litert(path)
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.resize_tensor_input(detail["index"], array.shape, strict=True)
    interpreter.allocate_tensors()
    for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


class ConvertedNet(RandomNet, Algebra):
    """Adds what converters leave behind. Every value still has four axes."""

    def order(self):
        return self.pick([TO_NCHW, TO_NCHW, TO_NHWC, tuple(self.random.sample(range(4), 4))])

    def turned(self, x, order):
        return self.transpose(x, order, self.pick([np.int32, np.int32, np.int64]))

    def add_in_other_layout(self, x):
        order = self.order()
        y = self.turned(x, order)
        steps = [self.add_unary, self.add_pad, self.add_slice, self.add_split, self.add_reduction]
        steps += [self.add_broadcast, self.add_identity, self.add_join, self.add_any_concatenation]
        for _ in range(self.size(4)):
            if self.pick([True, False, False]):
                self.values.append(y)
            y = self.pick(steps)(y)
        return self.turned(y, np.argsort(order))

    add_in_second_layout = add_in_third_layout = add_in_other_layout

    def add_join(self, x):
        self.values.append(x)
        try:
            return super().add_join(x)
        finally:
            self.values.pop()

    add_another_join = add_join

    def add_residual_in_other_layout(self, x):
        order = self.order()
        branches = [self.turned(y, order) for y in (x, self.conv(x, x.shape[3]))]
        return self.turned(self.op("ADD", *branches), np.argsort(order))

    def add_batch_norm(self, x):
        layer = self.pick([self.add_conv, self.add_depthwise, self.add_dense, self.add_upsampling])
        y = self.turned(layer(x), TO_NCHW)
        shape = self.pick([(1, y.shape[1], 1, 1), (y.shape[1], 1, 1), ()])
        scale = self.constant(self.rng.uniform(0.5, 2, shape))
        y = self.op(self.pick(["MUL", "MUL", "DIV"]), y, scale)
        shifted = self.random.sample([y, self.constant(self.rng.normal(size=shape))], 2)
        y = self.op(self.pick(["ADD", "SUB"]), *shifted, activation=self.pick(["NONE", "RELU"]))
        return self.turned(y, TO_NHWC)

    add_second_batch_norm = add_batch_norm

    def add_upsampling(self, x):
        n, h, w, c = x.shape
        inputs = [self.ints([n, 2 * h, w, 3]), self.weight(3, 2, 3, c), x]
        inputs += self.pick([[], [self.weight(3)]])
        return self.op("TRANSPOSE_CONV", *inputs, stride_h=2, stride_w=1, padding="SAME")

    def add_padded_window(self, x):
        window = self.window() | {"padding": "VALID"}
        amounts = [[0, 0], [0, 0], [0, 0], [0, 0]]
        for axis, taps in enumerate(window["taps"], 1):
            before = self.pick([(taps - 1) // 2, (taps - 1) // 2, 0])
            amounts[axis] = [before, taps - 1 - before]
        kind = self.pick(["CONV", "DEPTHWISE", "MAX", "MAX", "AVERAGE"])
        y = self.pad(
            x, amounts, self.pick([None, 0, -np.inf, -1] if kind == "MAX" else [None, 0, 1])
        )
        if kind == "CONV":
            return self.conv(y, 3, **window)
        return self.depthwise(y, **window) if kind == "DEPTHWISE" else self.pool(kind, y, **window)

    def add_slice(self, x):
        starts = [self.pick([0, 0, size // 2]) for size in x.shape]
        if self.pick([True, False]):
            return self.op("SLICE", x, self.ints(starts), self.ints([-1] * 4))
        steps = [self.pick([1, 1, 2]) for _ in x.shape]
        stops = [self.random.randint(a + 1, b) for a, b in zip(starts, x.shape, strict=True)]
        masks = {mask: self.random.randrange(16) for mask in ("begin_mask", "end_mask")}
        return self.cut(x, starts, stops, steps, **masks)

    def add_split(self, x):
        axis = self.random.randrange(-4, 4)
        size = x.shape[axis]
        if size % 2 == 0 or size == 1:
            self.op("SPLIT", self.ints(axis), x, num_splits=min(size, 2))
        else:
            self.op("SPLIT_V", x, self.ints([1, -1]), self.ints(axis), num_splits=2)
        pieces = self.nodes[-1].outputs
        return self.pick([*pieces, None]) or self.op("CONCATENATION", *pieces[::-1], axis=axis)

    def add_any_concatenation(self, x):
        return self.op("CONCATENATION", x, self.add_unary(x), axis=self.random.randrange(-4, 4))

    def add_reduction(self, x):
        op = self.pick(["MEAN", "MEAN", "SUM"])
        axes = self.random.sample(range(-2, 2), self.size(2))
        y = self.op(op, x, self.ints(axes), keep_dims=self.pick([True, False]))
        if y.rank < 4 and x.shape[-y.rank :] == y.shape:
            return self.op("ADD", x, y)
        if y.rank < 4:
            y = self.op("TANH", self.transpose(y, self.random.sample(range(y.rank), y.rank)))
            return self.reshape(y, *[1] * (4 - y.rank), *y.shape)
        return y

    def add_broadcast(self, x):
        shape = [self.pick([1, size]) for size in x.shape][self.random.randrange(4) :]
        return self.op(self.pick(["ADD", "MUL", "SUB"]), x, self.weight(*shape, fan_in=1))

    def add_identity(self, x):
        kind = self.random.randrange(6)
        if kind < 2:
            return self("ADD", x, 0) if kind else self("MUL", 1, x, activation="RELU")
        if kind < 4:
            return self.reshape(x, *x.shape) if kind == 2 else self.pad(x, [[0, 0]] * 4)
        return self.cut(x, [0] * 4, x.shape) if kind == 4 else self.op("CONCATENATION", x, axis=1)

    def add_duplicate(self, x):
        twin = self.pick([node for node in self.nodes if node.output in self.values])
        return self.op(twin.op, *twin.inputs, **twin.attrs)

    def add_constant_work(self, x):
        scale = self("ADD", self.op("TANH", self.weight(x.shape[3])), 2)
        return self.op("MUL", x, scale)

    def add_spelled_function(self, x):
        kind = self.random.randrange(4)
        if kind == 0:
            gate = self("ADD", self("ERF", self("DIV", x, 2**0.5)), 1)
            return self("MUL", self("MUL", x, 0.5), gate)
        if kind == 1:
            spread = self("ADD", self.mean(self("MUL", x, x), 3), 0.1)
            return self("DIV", x, self("SQRT", spread))
        if kind == 2:
            return self("MINIMUM", self("MAXIMUM", x, 0), 6)
        negative = self("MUL", self("RELU", self("NEG", x)), self.weight(x.shape[3]))
        return self("ADD", self("RELU", x), negative)


def converted_model(seed):
    net = ConvertedNet(seed)
    growers = [getattr(net, name) for name in dir(net) if name.startswith("add_")]
    net.values.append(net.add_conv(net.values[0]))
    for _ in range(net.size(10)):
        small = [value for value in net.values if value.size <= 1500] or net.values[:1]
        net.values.append(net.pick(growers)(net.pick([small[-1], net.pick(small)])))
    read = {tensor for node in net.nodes for tensor in node.inputs}
    ends = [value for value in net.values[len(net.inputs) :] if value not in read]
    return net.model(*ends, *net.random.sample(net.values, net.pick([0, 0, 1])))
