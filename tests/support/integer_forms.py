"""ONNX models in the QOperator and dynamic forms, as onnxruntime's quantizer writes them."""

import logging

import onnx
import onnxruntime
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

from support.onnx_models import build, write
from support.qdq_models import quantized

UNSIGNED = {"weight_type": QuantType.QUInt8}
DYNAMIC = {
    "dynamic": {},
    "dynamic_7_bit_columns": {"per_channel": True, "reduce_range": True},
    "dynamic_uint8_columns": {"per_channel": True, **UNSIGNED},
    "dynamic_both_sides": {"extra_options": {"MatMulConstBOnly": False}},
    "dynamic_fused": {"per_channel": True},
}
STATIC = {
    "static": {},
    "static_channels": {"per_channel": True, "activation_type": QuantType.QUInt8},
    "static_uint8": {"activation_type": QuantType.QUInt8, **UNSIGNED},
}


def transformer():
    return build(
        """(int64[N,T] ids) => (float[N,4] y) {
            e = Gather(table, ids)  q = MatMul(e, query)  h = Tanh(e)
            k = MatMul(h, key)  v = MatMul(h, value)  t = Transpose<perm=[0,2,1]>(k)
            s = MatMul(q, t)  p = Softmax<axis=-1>(s)  a = MatMul(p, v)  r = Add(a, e)
            m = ReduceMean<axes=[1], keepdims=0>(r)  g = MatMul(m, head)  y = Add(g, head_bias)
        }""",
        table=(24, 8),
        query=(8, 8),
        key=(8, 8),
        value=(8, 8),
        head=(8, 4),
        head_bias=(4,),
    )


def in_form(folder, proto, x, form):
    if form in STATIC:
        return quantized(folder, proto, x[:16], QuantFormat.QOperator, **STATIC[form])
    path = folder / "dynamic.onnx"
    logging.disable(logging.WARNING)
    try:
        options = {"extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}} | DYNAMIC[form]
        quantize_dynamic(write(folder, proto), path, **options)
    finally:
        logging.disable(logging.NOTSET)
    if form != "dynamic_fused":
        return path
    session = onnxruntime.SessionOptions()
    session.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    session.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(path, session)
    return folder / "fused.onnx"
