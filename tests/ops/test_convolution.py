"""The quicker forms of convolutions give what the plain ones do."""

import numpy as np
import pytest

import circlet
from support.arm.marks import on_every_isa_and_helium
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, kernels_of


@pytest.mark.parametrize(("size", "channels"), [(32, 16), (14, 96), (7, 64)])
def test_winograd_is_used_where_it_pays_and_stays_accurate(isa, size, channels):
    net = Net()
    model = net.model(net.conv(net.conv(net.input(1, size, size, channels), channels), channels))
    x, y = random_batch([*model.inputs, *model.outputs], 8)
    x = np.abs(x)  # as after a ReLU: a large mean is the hard case
    kernels = kernels_of(circlet.Trainer(model, batch_size=8, threads=1), x, y)
    is_used = not kernels.isdisjoint({"winograd_join", "winograd_convolve"})
    assert is_used == (isa != "generic")
    expected = Float64Model(model).vjp([x], [y])
    for name, gradient in circlet.vjp(model, [x], [y], list(expected), threads=1).items():
        assert_close(gradient, expected[name], 1e-5)


@on_every_isa_and_helium
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (1, 2), (2, 1)])
def test_sliding_depthwise_filters_at_every_kind_of_border(isa, padding, stride):
    for height, width in [(2, 2), (3, 3), (4, 5), (5, 4), (3, 140)][padding == "VALID" :]:
        net = Net()
        x = net.op("RELU6", net.input(1, height, width, 19))
        model = net.model(net.depthwise(x, stride=stride, padding=padding, activation="RELU"))
        x, y = random_batch([*model.inputs, *model.outputs], 3)
        exact = Float64Model(model)
        assert_close(circlet.Session(model).run(x)[0], exact.run([x])[0])
        expected = exact.vjp([x], [y])
        for name, gradient in circlet.vjp(model, [x], [y], list(expected)).items():
            assert_close(gradient, expected[name])
