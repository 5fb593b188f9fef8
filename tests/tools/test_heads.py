import numpy as np
import pytest

import circlet
from support.cases.basic import behind_dequantize, quantized
from support.net import Net, cnn, labelled
from support.oracles import assert_close, run_litert


def dense(net, x):
    return net.dense(net.reshape(x, 1, 48), 4)


def dense_without_bias(net, x):
    return net.dense(net.reshape(x, 1, 48), 4, bias=False)


def dense_then_add(net, x):
    return net.op("ADD", dense_without_bias(net, x), net.weight(4))


def float16_dense(net, x):
    weights, bias = (
        behind_dequantize(net, net.constant(net.weight(*shape).data, np.float16))
        for shape in ((4, 48), (4,))
    )
    return net.op("FULLY_CONNECTED", x, weights, bias)


def int8_dense(net, x):
    weights = behind_dequantize(net, quantized(net, (4, 48), per_channel=True))
    return net.op("FULLY_CONNECTED", x, weights, net.weight(4))


def matrix_product(net, x):
    return net.op("BATCH_MATMUL", net.reshape(x, 1, 48), net.weight(4, 48), adjoint_rhs=True)


def transposed_weights(net, x):
    return net.op("FULLY_CONNECTED", x, net.op("TRANSPOSE", net.weight(48, 4), net.ints([1, 0])))


def pointwise_then_reshape(net, x):
    return net.reshape(net.conv(net.pool("MAX", x, padding="VALID"), 4, taps=(1, 1)), 1, 4)


def pointwise_relu_then_mean(net, x):
    return net.op("MEAN", net.conv(x, 4, taps=(1, 1), activation="RELU"), net.ints([1, 2]))


HEADS = [
    dense,
    dense_without_bias,
    dense_then_add,
    float16_dense,
    int8_dense,
    matrix_product,
    transposed_weights,
    pointwise_then_reshape,
    pointwise_relu_then_mean,
]


def with_head(head):
    net = Net()
    return net.model(head(net, net.conv(net.input(1, 2, 2, 30), 12)))


@pytest.mark.parametrize("head", HEADS)
def test_a_new_head_learns_and_runs_in_litert(head, tmp_path):
    circlet.save(with_head(head), tmp_path / "old.tflite")
    model = circlet.replace_head(circlet.load(tmp_path / "old.tflite"), classes=7)
    assert model.outputs[0].shape == (1, 7)
    x, y = labelled(model, 12)
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(0.01))
    assert trainer.evaluate(x, y)["loss"] == pytest.approx(np.log(7))
    trainer.fit(x, y, epochs=60)
    circlet.save(trainer.model, tmp_path / "new.tflite")
    np.testing.assert_array_equal(run_litert(tmp_path / "new.tflite", [x])[0].argmax(1), y)


@pytest.mark.parametrize("head", HEADS)
def test_widening_keeps_the_old_logits(head):
    model = with_head(head)
    x, _ = labelled(model, 3)
    widened = circlet.Session(circlet.replace_head(model, 6, keep=True)).run(x)[0]
    assert widened.shape == (3, 6)
    assert_close(widened[:, :4], circlet.Session(model).run(x)[0])


def test_what_cannot_be_replaced():
    for classes, keep in ((0, False), (2.5, False), (3, True)):
        with pytest.raises(circlet.SettingsError, match="classes"):
            circlet.replace_head(cnn(), classes, keep)
    with pytest.raises(circlet.UnsupportedError, match="does not end in a dense or 1x1"):
        circlet.replace_head(with_head(lambda net, x: net.conv(x, 4)), 3)

    net = Net()
    hidden = net.dense(net.input(1, 4), 4)
    with pytest.raises(circlet.UnsupportedError, match="2 outputs"):
        circlet.replace_head(net.model(hidden, net.dense(hidden, 2)), 3)
    tied = net.op("FULLY_CONNECTED", hidden, *net.nodes[0].inputs[1:])
    with pytest.raises(circlet.UnsupportedError, match="shares its weight"):
        circlet.replace_head(net.model(tied), 3)
