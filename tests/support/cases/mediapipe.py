"""Cases of MediaPipe's custom operators, which only LiteRT's default delegate runs."""

import tempfile
from pathlib import Path

import circlet
from circlet.ops.mediapipe import MAX_POOL_ARGMAX, MAX_UNPOOL, TRANSPOSE_CONV_BIAS
from support.cases.table import case
from support.oracles import run_litert


def in_delegate(model, inputs):
    with tempfile.TemporaryDirectory() as folder:
        circlet.save(model, path := Path(folder, "case.tflite"))
        return run_litert(path, inputs, reference=False)


def upsampled(net, x, taps=(2, 2), strides=(2, 2), channels=3, **attrs):
    weights = net.weight(channels, *taps, x.shape[-1]), net.weight(channels)
    attrs |= {"stride_h": strides[0], "stride_w": strides[1]}
    return net.op(TRANSPOSE_CONV_BIAS, x, *weights, **attrs)


def pooled_and_back(net, x, taps=(2, 2), **attrs):
    attrs |= {"filter_height": taps[0], "filter_width": taps[1]}
    attrs |= {"stride_h": taps[0], "stride_w": taps[1]}
    largest = net.op(MAX_POOL_ARGMAX, x, **attrs)
    places = net.nodes[-1].outputs[1]
    return net.op(MAX_UNPOOL, net.conv(largest, x.shape[-1]), places, **attrs)


for name, options in {
    "double": {},
    "overlapping": {"taps": (4, 3), "strides": (2, 1)},
    "valid": {"taps": (3, 2), "strides": (2, 3), "padding": "VALID"},
    "smaller": {"taps": (3, 4), "extra_h": -1},
    "larger": {"taps": (3, 3), "padding": "VALID", "extra_w": 1},
}.items():
    case(
        TRANSPOSE_CONV_BIAS,
        name,
        lambda net, options=options: upsampled(net, net.input(1, 3, 4, 5), **options),
        oracle=in_delegate,
    )

case(
    MAX_POOL_ARGMAX,
    "halves",
    lambda net: pooled_and_back(net, net.input(1, 4, 6, 5)),
    oracle=in_delegate,
)
case(
    MAX_UNPOOL,
    "oblong",
    lambda net: pooled_and_back(net, net.input(2, 6, 4, 3), (3, 2), padding="VALID"),
    oracle=in_delegate,
)
