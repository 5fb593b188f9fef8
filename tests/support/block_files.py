"""Files with block-quantized weights, and in float64 the real weights that those stand for."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
import pytest
from circle_schema import circle
from onnx import TensorProto, helper, numpy_helper

import circlet
from support.circle_files import edited_file
from support.net import Net

MICROSOFT = "com.microsoft"


def packed(codes, bits):
    """Along the last axis, lowest first, filled up to whole bytes."""
    in_byte = 8 // bits
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % in_byte)])
    groups = (padded & (1 << bits) - 1).reshape(*codes.shape[:-1], -1, in_byte)
    return (groups << bits * np.arange(in_byte)).sum(-1).astype(np.uint8)


def spread(per_block, block, size, axis=-1):
    return np.repeat(np.float64(per_block), block, axis).take(range(size), axis)


def onnx_model(nodes, inputs, initializers, rank=2, output_type=TensorProto.FLOAT):
    """`inputs` has a type and a shape for each name. The output is y."""
    tensors = [
        each if isinstance(each, TensorProto) else numpy_helper.from_array(each, name)
        for name, each in initializers.items()
    ]
    given = [helper.make_tensor_value_info(name, *form) for name, form in inputs.items()]
    output = helper.make_tensor_value_info("y", output_type, [None] * rank)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph(nodes, "blocks", given, [output], tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@dataclass(frozen=True)
class NBits:
    """The weight of a MatMulNBits."""

    units: int = 43
    features: int = 160
    bits: int = 4
    block: int = 32
    zeros: str | None = None
    """None, "packed" or "float"."""
    dtype: type = np.float32
    flat: bool = False
    bias: bool = False

    def parts(self):
        """The initializers, and the real weights."""
        rng, count = np.random.default_rng(0), -(-self.features // self.block)
        codes = rng.integers(0, 1 << self.bits, (self.units, count * self.block))
        scales = self.dtype(rng.normal(0, 0.3 / (1 << self.bits), (self.units, count)))
        zeros = np.full(scales.shape, 1 << self.bits - 1)
        listed = {"scales": scales}
        if self.zeros == "packed":
            zeros = rng.integers(0, 1 << self.bits, scales.shape)
            listed["zeros"] = packed(zeros, self.bits)
        elif self.zeros == "float":
            zeros = listed["zeros"] = self.dtype(rng.uniform(0, 1 << self.bits, scales.shape))
        tensors = {name: each.ravel() if self.flat else each for name, each in listed.items()}
        tensors["w"] = packed(codes.reshape(self.units, count, -1), self.bits)
        if self.bias:
            tensors["bias"] = self.dtype(rng.normal(size=self.units))
        steps = codes[:, : self.features] - spread(zeros, self.block, self.features)
        return tensors, steps * spread(scales, self.block, self.features)

    def node(self, x="x", y="y", **attributes):
        inputs = [x, "w", "scales", "zeros" if self.zeros else "", "", "bias" if self.bias else ""]
        sizes = {"K": self.features, "N": self.units, "bits": self.bits, "block_size": self.block}
        return helper.make_node("MatMulNBits", inputs, [y], domain=MICROSOFT, **sizes | attributes)

    def model(self, rows=5, **attributes):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = {"x": (code, [rows, self.features])}
        return onnx_model([self.node(**attributes)], inputs, self.parts()[0], output_type=code)


def typed_parts(shape, axis, block, code=TensorProto.INT4, has_zeros=False, raw=True):
    """Initializers whose codes have a type of their own, and the real weights."""
    rng, bits = np.random.default_rng(0), 8 if code == TensorProto.INT8 else 4
    low = 0 if code == TensorProto.UINT4 else -(1 << bits - 1)
    counts = [-(-size // block) if i == axis else size for i, size in enumerate(shape)]
    codes, zeros = (rng.integers(low, low + (1 << bits), each) for each in (shape, counts))
    scales = np.float32(rng.uniform(0.1, 0.5, counts) / (1 << bits))

    def tensor(name, values):
        data = packed(values.ravel(), bits).tobytes() if raw else values.ravel()
        return helper.make_tensor(name, code, values.shape, data, raw)

    tensors = {"w": tensor("w", codes), "scales": scales}
    if has_zeros:
        tensors["zeros"] = tensor("zeros", zeros)
        codes = codes - spread(zeros, block, shape[axis], axis)
    return tensors, codes * spread(scales, block, shape[axis], axis)


def qdq_layer(features=160, units=48, block=32, rows=5, **form):
    """As onnxruntime's quantizer writes it. Gives the real weights as [units, features] too."""
    tensors, reals = typed_parts((features, units), 0, block, **form)
    nodes = [
        helper.make_node("DequantizeLinear", list(tensors), ["wide"], axis=0, block_size=block),
        helper.make_node("MatMul", ["x", "wide"], ["y"]),
    ]
    return onnx_model(nodes, {"x": (TensorProto.FLOAT, [rows, features])}, tensors), reals.T


def _net(op, units, features, rows):
    """Its matrix is c0. A small layer comes first, or a bias after the look-up."""
    net = Net()
    matrix = net.weight(units, features)
    if op == "FULLY_CONNECTED":
        return net.model(net.op(op, net.input(rows, features), matrix, None))
    indices = net.integers(rows, values=range(units))
    return net.model(net.op(op, *((matrix, indices) if op == "GATHER" else (indices, matrix))))


def _matrix_of(root):
    return next(each for each in root.subgraphs[0].tensors if each.name == b"c0")


def ggml_file(path, bits, op="FULLY_CONNECTED", units=43, features=160, rows=5):
    """Writes a Circle file, and gives the real weights."""
    rng, shape = np.random.default_rng(0), (units, features // 32)
    steps = rng.integers(-(1 << bits - 1), 1 << bits - 1, (*shape, 32))
    scales = np.float16(rng.normal(0, 0.3 / (1 << bits), (*shape, 1)))
    codes = steps if bits == 8 else steps[..., :16] + 8 | steps[..., 16:] + 8 << 4
    data = np.concatenate([scales.view(np.uint8), codes.astype(np.uint8)], -1).ravel()

    def edit(root):
        matrix = _matrix_of(root)
        matrix.type = getattr(circle.TensorType.TensorType, f"GGML_Q{bits}_0")
        root.buffers[matrix.buffer].data = data

    edited_file(_net(op, units, features, rows), path, edit)
    return (steps * np.float64(scales)).reshape(units, features)


def litert_file(path, op="FULLY_CONNECTED", block=32, units=48, features=160, rows=5, **details):
    """Writes int4 through LiteRT's own schema; by channel without a `block`. Gives the reals."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    rng = np.random.default_rng(0)
    steps = rng.integers(-8, 8, (units, features))
    scales = np.float16(rng.uniform(0.005, 0.03, (units, features // (block or features))))
    circlet.save(_net(op, units, features, rows), path)
    root = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    matrix, tensors = _matrix_of(root), root.subgraphs[0].tensors
    matrix.type, matrix.quantization = schema.TensorType.INT4, schema.QuantizationParametersT()
    root.buffers[matrix.buffer].data = packed(steps.ravel(), 4)
    if block:
        root.buffers.append(schema.BufferT(scales.view(np.uint8).ravel()))
        half, buffer = schema.TensorType.FLOAT16, len(root.buffers) - 1
        tensors.append(schema.TensorT(list(scales.shape), half, buffer, "scales"))
        fields = {"scales": len(tensors) - 1, "zeroPoints": -1, "blockSize": block} | details
        matrix.quantization.details = schema.BlockwiseQuantizationT(**fields)
        matrix.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    else:
        matrix.quantization.scale = np.float32(scales).ravel()
        matrix.quantization.zeroPoint = np.zeros(units, np.int64)
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return steps * spread(scales, block or features, features)
