"""Frozen weights of a narrow type are read where they lie, and give what their float32 twins do."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import circlet
from circlet.export.sizes import STACK_BYTES
from circlet.ir import FLOAT16, Quantization, Tensor, constant
from circlet.kernels import Axis, host_target
from circlet.ops import Builder, Context, narrow
from circlet.ops.product_loops import visited
from support.arm.marks import on_every_isa_and_helium
from support.firmware import assert_follows_host, figure
from support.net import Net
from support.oracles import Float64Model, assert_close

FORMS = ("float16", "int8", "int8 by first axis", "int8 by last axis", "uint8 by first axis")


class NarrowNet(Net):
    """Its weights are stored in a `form`; or, for the `twin`, as the same numbers in float32."""

    def __init__(self, form, twin=False, order=None):
        super().__init__()
        self.form, self.twin, self.order = form, twin, order

    def _stored(self, values):
        if self.form == "float16":
            return values.astype(FLOAT16), None, values.astype(FLOAT16).astype(np.float32)
        dtype = np.dtype(self.form.split()[0])
        axis = values.ndim - 1 if "last" in self.form else 0
        count = values.shape[axis] if "axis" in self.form else 1
        scale = np.float32(values.std() / self.rng.uniform(40, 90, count))
        zero = np.zeros(count, np.int64)
        if self.form != "int8 by first axis":
            zero = self.rng.integers(-9, 9, count) + 128 * (dtype == np.uint8)
        steps = self.rng.integers(0, 256, values.shape).astype(np.uint8).view(dtype)
        shape = [-1 if each == axis else 1 for each in range(values.ndim)]
        reals = np.float32(steps - zero.reshape(shape)) * scale.reshape(shape)
        return steps, Quantization(scale, zero, axis), reals

    def weight(self, *shape, fan_in=None):
        if len(shape) == 1:
            return super().weight(*shape)
        order = self.order if self.order and len(self.order) == len(shape) else range(len(shape))
        values = self.rng.normal(0, (fan_in or np.prod(shape[1:])) ** -0.5, shape)
        steps, grid, reals = self._stored(values.transpose(order))
        weight = self.constant(reals) if self.twin else self.constant(steps, steps.dtype)
        if not self.twin:
            weight.quantization = grid
            weight = self._tracer.add_node("DEQUANTIZE", [weight], [Tensor("wide", weight.shape)])
            weight.name = f"wide{len(self.nodes)}"
        if list(order) == sorted(order):
            return weight
        return self.op("TRANSPOSE", weight, self.ints(np.argsort(order)))


def sliced(net):
    whole = net.weight(90, 50)
    part = net.op("SLICE", whole, net.ints([7, 3]), net.ints([70, 41]))
    return net.op("FULLY_CONNECTED", net.input(2, 41), part, None)


def heads_joined(net):
    """The columns are two axes of the stored weight."""
    turned = net.op("TRANSPOSE", net.weight(3, 20, 18), net.ints([1, 0, 2]))
    joined = net.op("RESHAPE", turned, net.ints([20, 54]))
    return net.op("ADD", net.op("BATCH_MATMUL", net.input(5, 20), joined), net.weight(54))


def look_up(net, axis):
    table = net.weight(23, 37)
    indices = net.integers(1, 6, values=range(table.shape[axis]))
    rows = net.op("GATHER", table, indices, axis=axis)
    return net.op("MUL", rows, net.input(*rows.shape))


def transposed_conv(net):
    shape, filters = net.ints([1, 8, 8, 18]), net.weight(18, 3, 3, 5)
    return net.op("TRANSPOSE_CONV", shape, filters, net.input(1, 4, 4, 5), stride_h=2, stride_w=2)


OIHW, C1HW = (0, 3, 1, 2), (3, 0, 1, 2)
LAYERS = {
    "dense": (lambda net: net.dense(net.input(1, 83), 70, activation="RELU"), None),
    "deep dense": (lambda net: net.dense(net.input(19, 600), 16), None),
    "dense, turned": (lambda net: net.dense(net.input(3, 64), 133), (1, 0)),
    "dense, sliced": (sliced, None),
    "heads joined": (heads_joined, None),
    "matrices": (lambda n: n.op("BATCH_MATMUL", n.input(3, 4, 21), n.weight(3, 21, 35)), None),
    "conv": (lambda net: net.conv(net.input(1, 7, 6, 19), 21, stride=(2, 2)), None),
    "conv, OIHW": (lambda net: net.conv(net.input(1, 6, 6, 18), 34, stride=(1, 2)), OIHW),
    "conv, groups": (lambda net: net.conv(net.input(1, 5, 5, 12), 20, (2, 3), groups=2), None),
    "conv, skipping": (lambda net: net.conv(net.input(1, 6, 6, 17), 9, (1, 1), (2, 2)), None),
    "transposed conv": (transposed_conv, None),
    "depthwise": (lambda net: net.depthwise(net.input(1, 9, 17, 133), activation="RELU"), None),
    "depthwise, C1HW": (lambda n: n.depthwise(n.input(1, 7, 7, 45), 1, (5, 5), (2, 2)), C1HW),
    "rows": (lambda net: look_up(net, 0), None),
    "rows, turned": (lambda net: look_up(net, 0), (1, 0)),
    "columns": (lambda net: look_up(net, 1), None),
}


def model_and_twin(build, form, order=None):
    nets = [NarrowNet(form, twin, order) for twin in (False, True)]
    return [net.model(build(net)) for net in nets]


def batch_for(model, groups):
    rng, arrays = np.random.default_rng(0), []
    for tensor in model.inputs:
        shape = (groups * tensor.shape[0], *tensor.shape[1:])
        is_real = tensor.dtype == np.float32
        values = rng.normal(size=shape) if is_real else rng.integers(0, 23, shape)
        arrays.append(values.astype(tensor.dtype))
    return arrays


@pytest.fixture
def read_as_stored(monkeypatch):
    """The weights that kernels read as they lie, in plans that have no room for copies."""
    read, located = [], narrow.NarrowWeight.operands.fget
    monkeypatch.setattr(narrow, "may_copy", lambda context: False)
    spy = property(lambda weight: read.append(weight.stored) or located(weight))
    monkeypatch.setattr(narrow.NarrowWeight, "operands", spy)
    return read


def assert_matches_its_twin(layer, form, read):
    model, twin = model_and_twin(LAYERS[layer][0], form, LAYERS[layer][1])
    exact, inputs = Float64Model(twin, []), batch_for(model, 2)
    (expected,) = exact.run(inputs)
    assert_close(circlet.Session(model, threads=2).run(*inputs)[0], expected)
    assert read
    cotangents = [np.random.default_rng(1).normal(size=expected.shape).astype(np.float32)]
    gradients = exact.vjp(inputs, cotangents)
    for name, actual in circlet.vjp(model, inputs, cotangents, list(gradients), 2).items():
        assert_close(actual, gradients[name])


@pytest.mark.parametrize(("number", "layer"), list(enumerate(LAYERS)))
def test_a_layer_and_its_gradient_match_float32(number, layer, read_as_stored):
    assert_matches_its_twin(layer, FORMS[number % len(FORMS)], read_as_stored)


@pytest.mark.slow
@on_every_isa_and_helium
@pytest.mark.parametrize("form", FORMS)
def test_every_form_on_every_instruction_set(isa, form, read_as_stored):
    for layer in LAYERS:
        read_as_stored.clear()
        assert_matches_its_twin(layer, form, read_as_stored)


@on_every_isa_and_helium
def test_every_float16_is_widened_exactly(isa):
    net, halves = Net(), np.arange(1 << 16, dtype=np.uint16).view(FLOAT16).reshape(-1, 64)
    indices = net.integers(len(halves), values=range(len(halves)))
    wide = net.op("DEQUANTIZE", net.constant(halves, FLOAT16))
    session = circlet.Session(net.model(net.op("GATHER", wide, indices)), threads=1)
    (rows,) = session.run(np.arange(len(halves), dtype=np.int32))
    np.testing.assert_array_equal(rows, halves.astype(np.float32))
    np.testing.assert_array_equal(np.signbit(rows), np.signbit(halves))


@pytest.mark.slow
@given(st.data())
def test_a_located_walk_visits_the_same_values(data):
    shape = data.draw(st.permutations([2, 4, 3, 6]))
    stored = constant(np.arange(144).reshape(shape), FLOAT16)
    g = Builder()
    tensor = g.emit("dequantize", stored)
    for _ in range(data.draw(st.integers(0, 2))):
        tensor = g.reshape(tensor, data.draw(st.permutations([2, 4, 3, 6])))
        tensor = g.transpose(tensor, data.draw(st.permutations(range(4))))
    if data.draw(st.booleans()):
        tensor = g.slice(tensor, data.draw(st.integers(0, 3)), 1, 2)
    if weight := narrow.narrow_weight(g, tensor, Context(host_target(1))):
        offset, (loops,) = weight.locate(0, [Axis(tensor.size, b=1)])
        places = offset + visited([axis for axis, _ in loops], "b")
        np.testing.assert_array_equal(places, g.value(tensor).ravel())


def language_model(net, words=3000, width=96):
    """The table is also the last layer, and a small bias trains before that."""
    table, indices = net.weight(words, width), net.integers(1, 4, values=range(words))
    rows = net.op("ADD", net.op("GATHER", table, indices), net.weight(width))
    return net.op("FULLY_CONNECTED", rows, table, None, keep_num_dims=True)


def bias_of(model):
    return next(name for name, values in model.parameters.items() if len(values.shape) == 1)


@pytest.mark.parametrize("form", ["float16", "uint8 by first axis"])
def test_a_large_weight_is_never_widened_whole(form):
    model, twin = model_and_twin(language_model, form)
    ours, theirs = (
        circlet.plan(each, loss="mse", trainable=bias_of(each), batch_size=1, threads=1)
        for each in (model, twin)
    )
    assert ours.prepared_bytes == 0
    assert ours.smallest_bytes <= theirs.smallest_bytes + 1024
    assert ours.constant_bytes < 0.51 * theirs.constant_bytes


def test_an_index_outside_a_narrow_table_is_an_error():
    net = NarrowNet("int8")
    moved = net.op("ADD", net.integers(1, 2, values=range(9)), net.ints([1]))
    session = circlet.Session(net.model(net.op("GATHER", net.weight(9, 16), moved)))
    with pytest.raises(circlet.DataError):
        session.run(np.array([[0, 8]], np.int32))


def backbone(net):
    x = net.conv(net.input(1, 9, 9, 3), 24, activation="RELU")
    x = net.conv(net.depthwise(x, taps=(5, 5), stride=(2, 2), activation="RELU"), 40, (1, 1))
    x = net.conv(x, 36, activation="RELU")
    return net.dense(net.op("RESHAPE", x, net.ints([1, x.size])), 5)


def data_for(model):
    return batch_for(model, 6)[0], np.arange(6) % 5


@pytest.mark.slow
def test_the_smallest_budget_trains_as_float32_does():
    model, twin = model_and_twin(backbone, "int8 by first axis")
    settings = {"loss": "cross_entropy", "batch_size": 6, "optimizer": circlet.SGD(0.1)}
    losses = []
    for each in (model, twin):
        settings["trainable"] = bias_of(each)
        memory = circlet.plan(each, **settings).smallest_bytes if each is model else None
        trainer = circlet.Trainer(each, memory=memory, **settings)
        losses.append([trainer.step(*data_for(model)) for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert losses[0][2] < losses[0][0]


def test_flash_holds_narrow_weights_and_only_then_the_code_for_them(tmp_path):
    sizes = []
    for name, model in zip("ab", model_and_twin(backbone, "int8 by first axis"), strict=True):
        settings = {"loss": "cross_entropy", "trainable": bias_of(model)}
        circlet.export_c(model, tmp_path / name, target="cortex-m4", name="net", **settings)
        sizes.append((tmp_path / name / "net_weights.bin").stat().st_size)
    assert sizes[0] < 0.27 * sizes[1]
    assert list((tmp_path / "a/kernels").glob("narrow*"))
    assert not list((tmp_path / "b/kernels").glob("narrow*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "form"),
    [("generic", "uint8 by first axis"), ("cortex-m4", "int8 by first axis"), ("host", "float16")],
)
def test_an_export_follows_the_host(target, form, tmp_path):
    model, _ = model_and_twin(backbone, form)
    settings = {"loss": "cross_entropy", "trainable": bias_of(model), "batch_size": 2}
    flags = ["CFLAGS=-O0"] * (target == "cortex-m4")
    output = assert_follows_host(model, *data_for(model), tmp_path, target, *flags, **settings)
    assert target != "cortex-m4" or figure(output, "stack") <= STACK_BYTES["microcontroller"]


def test_a_loop_reads_a_narrow_weight_from_outside(read_as_stored):
    def recurrent(net):
        weight, first = net.weight(20, 20), net.input(1, 20)

        def step(carries, slices):
            return [net.op("TANH", net.op("FULLY_CONNECTED", carries[0], weight, None))], []

        return net._tracer.scan(step, [first], [], 3)[0][0]

    model, twin = model_and_twin(recurrent, "int8 by first axis")
    exact, inputs = Float64Model(twin, []), batch_for(model, 2)
    assert_close(circlet.Session(model, threads=1).run(*inputs)[0], exact.run(inputs)[0])
    assert read_as_stored
    gradients = exact.vjp(inputs, inputs)
    for name, actual in circlet.vjp(model, inputs, inputs, list(gradients), 1).items():
        assert_close(actual, gradients[name])
