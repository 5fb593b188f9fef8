"""The schema's names and numbers, and operator options as plain attributes."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from circlet.ir.dtypes import dtype_named, numpy_types
from circlet.support.lazy import LazyMapping, importing

VERSIONS = {"circle": 0, "tflite": 3}

EXTENDED_CODE = 127
"""In the one-byte operator code: the real one is in the four-byte field."""


@functools.cache
def generated(name: str) -> Any:
    """The module for a table or an enumeration. There are hundreds, and they load together."""
    with importing():
        from circle_schema import circle

    return getattr(circle, name)


def _names(enumeration: str) -> Mapping[int, str]:
    def read() -> dict[int, str]:
        members = vars(getattr(generated(enumeration), enumeration))
        return {value: name for name, value in members.items() if name[0] != "_"}

    return LazyMapping(read)


def _numbers(names: Mapping[int, str]) -> Mapping[str, int]:
    return LazyMapping(lambda: {name: number for number, name in names.items()})


OPERATOR_NAMES = _names("BuiltinOperator")
OPERATOR_CODES = _numbers(OPERATOR_NAMES)
TYPE_NAMES = _names("TensorType")
OPTIONS_NAMES = _names("BuiltinOptions")
OPTIONS_TAGS = _numbers(OPTIONS_NAMES)
OPTIONS2_NAMES = _names("BuiltinOptions2")

DTYPES = numpy_types("circle")
TYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
SPARSE = dtype_named("sparse")

# The options table of each operator that Circlet can create and that has one.
OPTIONS = {
    "ADD": "AddOptions",
    "ARG_MAX": "ArgMaxOptions",
    "ARG_MIN": "ArgMinOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "BidirectionalSequenceLSTMOptions",
    "BIDIRECTIONAL_SEQUENCE_RNN": "BidirectionalSequenceRNNOptions",
    "CAST": "CastOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "CONV_3D": "Conv3DOptions",
    "CUMSUM": "CumsumOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "DEPTH_TO_SPACE": "DepthToSpaceOptions",
    "DIV": "DivOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "GATHER": "GatherOptions",
    "GELU": "GeluOptions",
    "GRU": "GRUOptions",
    "INSTANCE_NORM": "InstanceNormOptions",
    "L2_NORMALIZATION": "L2NormOptions",
    "L2_POOL_2D": "Pool2DOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "LOCAL_RESPONSE_NORMALIZATION": "LocalResponseNormalizationOptions",
    "LSTM": "LSTMOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "MIRROR_PAD": "MirrorPadOptions",
    "MUL": "MulOptions",
    "ONE_HOT": "OneHotOptions",
    "PACK": "PackOptions",
    "REDUCE_ALL": "ReducerOptions",
    "REDUCE_ANY": "ReducerOptions",
    "REDUCE_MAX": "ReducerOptions",
    "REDUCE_MIN": "ReducerOptions",
    "REDUCE_PROD": "ReducerOptions",
    "RESHAPE": "ReshapeOptions",
    "RESIZE_BILINEAR": "ResizeBilinearOptions",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighborOptions",
    "REVERSE_SEQUENCE": "ReverseSequenceOptions",
    "RMS_NORM": "RmsNormOptions",
    "RNN": "RNNOptions",
    "ROPE": "RoPEOptions",
    "SHAPE": "ShapeOptions",
    "SOFTMAX": "SoftmaxOptions",
    "SPACE_TO_DEPTH": "SpaceToDepthOptions",
    "SPLIT": "SplitOptions",
    "SPLIT_V": "SplitVOptions",
    "SQUEEZE": "SqueezeOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
    "SUB": "SubOptions",
    "SUM": "ReducerOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTMOptions",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNNOptions",
    "UNPACK": "UnpackOptions",
}

# Attributes that hold a name in the graph and a number in the file.
ENUMERATIONS = {
    "padding": _names("Padding"),
    "fused_activation_function": _names("ActivationFunctionType"),
}

# Attributes that hold a NumPy type, by the operator whose output has it.
OUTPUT_TYPE_OPTIONS = {
    "ARG_MAX": "output_type",
    "ARG_MIN": "output_type",
    "CAST": "out_data_type",
    "SHAPE": "out_type",
}
TYPE_OPTIONS = {*OUTPUT_TYPE_OPTIONS.values(), "in_data_type"}


def operator_code(record: Any) -> int:
    """TFLite takes the larger of the two fields, which would misread Circle's negative codes."""
    short, extended = int(record.deprecatedBuiltinCode), int(record.builtinCode)
    return extended if short in (0, EXTENDED_CODE) else short


def new_record(table: str) -> Any:
    return getattr(generated(table), f"{table}T")()


@functools.cache
def _attribute_name(field: str) -> str:
    return re.sub("([A-Z])", r"_\1", field).lower()


def attributes_of(options: Any) -> dict[str, Any]:
    attrs = {}
    for field, value in vars(options).items():
        name = _attribute_name(field)
        if isinstance(value, np.ndarray):
            value = tuple(value.tolist())
        elif name in ENUMERATIONS and isinstance(value, int):
            value = ENUMERATIONS[name].get(value, value)
        attrs[name] = value
    return attrs


def options_from(table: str, attrs: Mapping[str, Any]) -> Any:
    options = new_record(table)
    for field in vars(options):
        name = _attribute_name(field)
        value = attrs.get(name, getattr(options, field))
        if name in ENUMERATIONS and isinstance(value, str):
            value = next(code for code, known in ENUMERATIONS[name].items() if known == value)
        elif name in TYPE_OPTIONS and not isinstance(value, int):
            value = TYPE_CODES[np.dtype(value)]
        setattr(options, field, value)
    return options
