"""Models in QDQ form, as onnxruntime's quantizer writes them."""

import logging

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from support.onnx_models import build, initializers, normal, run_onnxruntime, write

SCHEMES = {
    "int8": {},
    "per_channel": {"per_channel": True},
    "uint8_activations": {"activation_type": QuantType.QUInt8, "per_channel": True},
    "uint8": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    "symmetric": {"extra_options": {"ActivationSymmetric": True}, "per_channel": True},
    "asymmetric_weights": {"extra_options": {"WeightSymmetric": False}, "per_channel": True},
    "dedicated_pairs": {"extra_options": {"DedicatedQDQPair": True}},
    "float_weights": {
        "extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False},
        "per_channel": True,
    },
    "float_output": {"extra_options": {"OpTypesToExcludeOutputQuantization": ["Gemm"]}},
}


def branching_cnn():
    return build(
        """(float[N,3,8,8] x) => (float[N,4] y) {
            a = Conv<pads=[1,1,1,1]>(x, stem, stem_bias)  b = Relu(a)
            c = Conv<pads=[1,1,1,1], group=6>(b, depthwise, depthwise_bias)
            d = Add(b, c)  e = Relu(d)
            f = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(e)
            g = Conv<strides=[2,2], pads=[1,1,1,1]>(b, side)  h = Sigmoid(g)
            i = Concat<axis=1>(f, h)
            j = AveragePool<kernel_shape=[2,2]>(i)
            k = GlobalAveragePool(j)  l = Flatten(k)
            y = Gemm<transB=1>(l, head, head_bias)
        }""",
        stem=(6, 3, 3, 3),
        stem_bias=(6,),
        depthwise=(6, 1, 3, 3),
        depthwise_bias=(6,),
        side=normal(5, 6, 3, 3) / 8,
        head=(4, 11),
        head_bias=(4,),
    )


def mlp():
    return build(
        """(float[N,3,8,8] x) => (float[N,4] y) {
            t = Transpose<perm=[0,2,3,1]>(x)  r = Reshape(t, flat)
            a = MatMul(r, first)  b = Add(a, first_bias)  c = Relu(b)
            d = Gemm(c, head, head_bias)  y = Softmax(d)
        }""",
        flat=np.array([-1, 192]),
        first=normal(192, 16) / 14,
        first_bias=(16,),
        head=(16, 4),
        head_bias=(4,),
    )


def samples(count=64):
    """Images whose class shows in the means of their channels."""
    labels = np.arange(count) % 4
    return normal(count, 3, 8, 8) / 2 + normal(4, 3, 1, 1)[labels], labels


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, name, x):
        self._feeds = ({name: sample[None]} for sample in x)

    def get_next(self):
        return next(self._feeds, None)


def quantized(folder, proto, x, quant_format=QuantFormat.QDQ, **options):
    source, path = write(folder, proto, "float.onnx"), folder / "quantized.onnx"
    stored = initializers(proto)
    name = next(value.name for value in proto.graph.input if value.name not in stored)
    logging.disable(logging.WARNING)
    try:
        reader = _Calibration(name, x)
        quantization.quantize_static(source, path, reader, quant_format=quant_format, **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def output_step(path):
    """The scale of the last DequantizeLinear of an activation."""
    proto = onnx.load(path)
    last = [node for node in proto.graph.node if node.op_type == "QuantizeLinear"][-1]
    return initializers(proto)[last.input[1]].item()


def steps_from_onnxruntime(path, x, result):
    return np.abs(result - run_onnxruntime(path, x)[0]).max() / output_step(path)
