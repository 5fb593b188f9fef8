"""The version that TFLite asks of each operator, and the release that first ran it.

A runtime refuses a version that it does not know, where it might otherwise ignore the feature and
compute something else.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from circlet.formats.circle import schema
from circlet.formats.circle.document import indices

_INT8 = {"INT8": 2}
_INT8_INT16 = {"INT8": 2, "INT16": 3}

METADATA_NAME = b"min_runtime_version"
FIELD_BYTES = 16

# For each release, the operator versions that it added. An operator without a number is version 1,
# and "ADD:3" also stands for any unlisted versions between it and the one listed before.
ADDED = {
    "1.5.0": """ADD AVERAGE_POOL_2D CAST CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED
        L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION MAX_POOL_2D MUL PAD RELU RELU6
        RELU_N1_TO_1 RESHAPE RNN SOFTMAX SPACE_TO_DEPTH SPLIT SVDF""",
    "1.6.0": """BATCH_TO_SPACE_ND DIV GATHER MEAN SPACE_TO_BATCH_ND SQUEEZE STRIDED_SLICE SUB
        TRANSPOSE""",
    "1.7.0": "EXP LSTM RESIZE_BILINEAR TOPK_V2",
    "1.8.0": "PRELU",
    "1.9.0": "ARG_MAX ARG_MIN FLOOR NEG PADV2 SIN TRANSPOSE_CONV",
    "1.10.0": "EXPAND_DIMS FULLY_CONNECTED:2 LSTM:2 POW RSQRT SHAPE SQRT SUM",
    "1.10.1": "TILE",
    "1.11.0": """LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT PACK REDUCE_ANY REDUCE_MAX REDUCE_MIN
        REDUCE_PROD UNPACK""",
    "1.12.0": "DEPTHWISE_CONV_2D:2 SQUARE ZEROS_LIKE",
    "1.13.0": "ABS EMBEDDING_LOOKUP FILL FLOOR_MOD RANGE",
    "1.13.1": """DEQUANTIZE LEAKY_RELU MIRROR_PAD RESIZE_NEAREST_NEIGHBOR SPLIT_V
        SQUARED_DIFFERENCE UNIDIRECTIONAL_SEQUENCE_LSTM""",
    "1.14.0": """ADD:2 ADD_N ARG_MAX:2 ARG_MIN:2 AVERAGE_POOL_2D:2 BATCH_TO_SPACE_ND:2
        BIDIRECTIONAL_SEQUENCE_LSTM:3 BIDIRECTIONAL_SEQUENCE_RNN:2 CEIL CONCATENATION:2 CONV_2D:3
        COS DEPTHWISE_CONV_2D:3 DEQUANTIZE:2 ELU EMBEDDING_LOOKUP:3 EQUAL:2 FLOOR_DIV:2
        FULLY_CONNECTED:4 GATHER:2 GATHER_ND GREATER:2 GREATER_EQUAL:2 L2_NORMALIZATION:2 LESS:2
        LESS_EQUAL:2 LOG LOGISTIC:2 LOG_SOFTMAX:2 LSTM:3 MAXIMUM:2 MAX_POOL_2D:2 MEAN:2 MINIMUM:2
        MUL:2 NOT_EQUAL:2 PACK:2 PAD:2 PADV2:2 QUANTIZE RANK REDUCE_MAX:2 REDUCE_MIN:2
        RELU6:2 RESIZE_BILINEAR:2 RESIZE_NEAREST_NEIGHBOR:2 REVERSE_SEQUENCE REVERSE_V2 RNN:2 ROUND
        SELECT:2 SLICE:3 SOFTMAX:2 SPACE_TO_BATCH_ND:2 SPACE_TO_DEPTH:2 SPLIT:3 STRIDED_SLICE:2
        SUB:2 SVDF:2 TANH:2 TOPK_V2:2 TRANSPOSE:2 UNIDIRECTIONAL_SEQUENCE_LSTM:2
        UNIDIRECTIONAL_SEQUENCE_RNN:2 UNPACK:2 WHERE""",
    "1.15.0": "DEQUANTIZE:3 GATHER:3 HARD_SWISH IF MUL:3 QUANTIZE:2 SUM:2 TRANSPOSE:3 WHILE",
    "2.0.0": "FULLY_CONNECTED:5",
    "2.1.0": "DEPTH_TO_SPACE FULLY_CONNECTED:6 RELU:2 SCATTER_ND STRIDED_SLICE:3",
    "2.2.0": """DENSIFY DEPTHWISE_CONV_2D:4 DEQUANTIZE:4 RESIZE_BILINEAR:3 REVERSE_V2:2 SELECT_V2
        STRIDED_SLICE:4 TILE:2 TRANSPOSE_CONV:2 UNPACK:3""",
    "2.3.0": """AVERAGE_POOL_2D:3 BATCH_MATMUL:2 BATCH_TO_SPACE_ND:3 BIDIRECTIONAL_SEQUENCE_RNN:3
        CONCATENATION:3 CONV_2D:4 DEPTHWISE_CONV_2D:6 DIV:2 EQUAL:3 FILL:2 FULLY_CONNECTED:9
        GATHER_ND:2 LEAKY_RELU:2 LOGISTIC:3 LSTM:4 MAXIMUM:4 MAX_POOL_2D:3 MINIMUM:4 MIRROR_PAD:2
        MUL:4 NOT_EQUAL:3 PACK:3 RESIZE_NEAREST_NEIGHBOR:3 RNN:3 SOFTMAX:3 SPACE_TO_BATCH_ND:3
        SPLIT:4 SPLIT_V:2 SUB:3 TANH:3 TRANSPOSE:4 TRANSPOSE_CONV:3 UNIDIRECTIONAL_SEQUENCE_LSTM:3
        UNIDIRECTIONAL_SEQUENCE_RNN:3 UNPACK:4""",
    "2.4.0": """ABS:2 ADD:3 BATCH_MATMUL:3 CONV_2D:5 CUMSUM GATHER:4 MEAN:3 PAD:3 PADV2:3
        RESIZE_NEAREST_NEIGHBOR:4 SLICE:4 SUB:5 TRANSPOSE:5""",
    "2.5.0": """ABS:3 BATCH_MATMUL:4 BROADCAST_TO:3 CALL_ONCE COMPLEX_ABS CONV_3D DEPTH_TO_SPACE:2
        FILL:3 GATHER:5 GATHER_ND:3 IMAG REAL REDUCE_MAX:3 REDUCE_MIN:3 RELU:3 RELU6:3
        RESIZE_BILINEAR:4 REVERSE_V2:3 RFFT2D RSQRT:2 SLICE:5 SQUARED_DIFFERENCE:2 SQUEEZE:2
        STRIDED_SLICE:5""",
    "2.6.0": """ABS:4 ADD:4 ASSIGN_VARIABLE BROADCAST_ARGS CONV_3D_TRANSPOSE MUL:5 PAD:4 PADV2:4
        READ_VARIABLE REDUCE_ALL REDUCE_PROD:2 STRIDED_SLICE:6 VAR_HANDLE""",
    "2.7.0": "CAST:2 DEQUANTIZE:5 QUANTIZE:3",
    "2.8.0": "CAST:3 TILE:3 WHERE:2",
    "2.9.0": "ARG_MAX:3 ARG_MIN:3 CAST:4 CONV_2D:6 DYNAMIC_UPDATE_SLICE GELU:2",
    "2.10.0": "ATAN2 RELU_0_TO_1",
    "2.11.0": "CONV_2D:7 DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10 MUL:6 SIGN",
    "2.12.0": """ABS:5 BATCH_TO_SPACE_ND:4 CAST:5 EXP:2 FILL:4 MIRROR_PAD:3 SELECT:4 SELECT_V2:2
        SIGN:2 SPACE_TO_BATCH_ND:4 TRANSPOSE:6 UNIDIRECTIONAL_SEQUENCE_LSTM:4""",
    "2.13.0": """ADD:5 EQUAL:4 FLOOR_DIV:3 FLOOR_MOD:2 GATHER:6 GATHER_ND:4 GREATER_EQUAL:3 LESS:3
        MUL:7 PACK:4 TOPK_V2:3 TRANSPOSE_CONV:4""",
    "2.14.0": "CONCATENATION:4 RANGE:2 SLICE:6 STRIDED_SLICE:8",
    "2.14.4": "TRANSPOSE:7",
    "2.15.0": "CAST:6 CONV_2D:8 FULLY_CONNECTED:11 GATHER:7 LOG:2 RSQRT:3 TRANSPOSE_CONV:5",
    "2.16.0": "GATHER_ND:5",
    "2.17.0": "CAST:7 FULLY_CONNECTED:12 STABLEHLO_COMPOSITE",
    "2.18.0": "DEQUANTIZE:6 EMBEDDING_LOOKUP:4 FULLY_CONNECTED:13",
    "2.20.0": "PAD:5 PADV2:5",
    "2.21.0": """CAST:8 CONCATENATION:5 DEQUANTIZE:7 EMBEDDING_LOOKUP:5 EQUAL:5 FULLY_CONNECTED:14
        NOT_EQUAL:4 QUANTIZE:6 SLICE:7 SQRT:2""",
    "2.22.0": "DEQUANTIZE:8 UNPACK:5",
}


def _each(versions: dict[str, int], *ops: str) -> dict[str, dict[str, int]]:
    return dict.fromkeys(ops, versions)


# By the type of the data input.
BY_TYPE: dict[str, dict[str, int]] = {
    **_each(_INT8, "SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "SPLIT_V", "SUM", "LOG_SOFTMAX"),
    **_each(_INT8, "GREATER", "LESS_EQUAL", "SQUARED_DIFFERENCE", "L2_NORMALIZATION"),
    **_each(_INT8_INT16, "MAX_POOL_2D", "AVERAGE_POOL_2D", "TANH", "LOGISTIC", "RELU6"),
    **_each(_INT8_INT16, "SOFTMAX", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "RSQRT"),
    **_each(_INT8_INT16, "MIRROR_PAD", "LESS", "GREATER_EQUAL", "TOPK_V2"),
    **_each({"INT8": 2, "INT16": 2}, "EXP", "LOG", "SQRT", "REDUCE_PROD", "FLOOR_MOD"),
    **_each({"INT8": 2, "INT16": 4}, "MAXIMUM", "MINIMUM"),
    **_each({"INT8": 2, "INT16": 4}, "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
    **_each({"INT8": 2, "INT16": 4}, "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
    **_each({"INT8": 2, "BOOL": 3}, "ARG_MAX", "ARG_MIN"),
    **_each({"INT8": 2, "INT16": 3, "BOOL": 5}, "PAD", "PADV2"),
    "ABS": {"INT8": 2, "UINT8": 2, "INT16": 3, "INT32": 5},
    "ADD": {"INT8": 2, "INT64": 4, "FLOAT16": 6},
    "BATCH_MATMUL": _INT8_INT16,
    "BROADCAST_TO": {"INT8": 3, "INT16": 3},
    "CONCATENATION": {"INT8": 2, "INT16": 3, "UINT32": 4, "INT4": 5},
    "CONV_2D": {"INT8": 3, "INT16": 4},
    "DEPTHWISE_CONV_2D": {"INT8": 3, "INT16": 5},
    "DEQUANTIZE": {"INT8": 2, "INT16": 3, "FLOAT16": 3, "INT4": 6},
    "EMBEDDING_LOOKUP": {"INT4": 4},
    "EQUAL": {"INT8": 2, "STRING": 3, "INT16": 5},
    "FILL": {"BOOL": 2, "STRING": 2, "INT8": 3, "INT16": 3, "FLOAT16": 4},
    "FLOOR_DIV": {"FLOAT32": 2, "INT8": 3, "INT16": 3},
    "FULLY_CONNECTED": {"INT8": 4, "INT16": 7},
    "GATHER": {"INT8": 2, "BOOL": 3, "INT16": 4, "INT4": 7},
    "GATHER_ND": {"STRING": 2, "INT16": 3, "BOOL": 5},
    "GELU": {"INT8": 2, "UINT8": 2},
    "LEAKY_RELU": {"INT16": 2},
    "LSTM": {"INT16": 5},
    "MUL": {"INT8": 2, "INT16": 4, "INT64": 5, "COMPLEX64": 6, "UINT32": 7, "FLOAT16": 8},
    "NOT_EQUAL": {"INT8": 2, "STRING": 3, "INT16": 4},
    "PACK": {"INT8": 2, "INT16": 3, "UINT32": 4},
    "RANGE": {"INT64": 2},
    "RELU": {"INT8": 2, "UINT8": 2, "INT16": 3},
    "REVERSE_V2": {"BOOL": 2, "INT8": 3},
    "SELECT": {"INT8": 2, "UINT32": 4},
    "SELECT_V2": {"UINT32": 2},
    "SIGN": {"INT32": 2},
    "SLICE": {"INT8": 2, "STRING": 3, "INT16": 4, "UINT32": 6, "INT4": 7},
    "SPLIT": {"INT8": 2, "INT32": 3, "INT16": 4},
    "SQUEEZE": {"STRING": 2},
    "STRIDED_SLICE": {"INT8": 2, "BOOL": 3, "STRING": 5, "UINT32": 7},
    "SUB": {"INT8": 2, "INT64": 4},
    "SVDF": {"INT8": 3},
    "TILE": {"STRING": 2, "INT8": 3},
    "TRANSPOSE": {"INT8": 2, "BOOL": 3, "INT16": 5, "INT4": 7, "BFLOAT16": 8},
    "TRANSPOSE_CONV": _INT8,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"INT16": 5},
    "UNPACK": {"INT8": 2, "UINT8": 2, "BOOL": 3, "INT16": 4, "FLOAT16": 5, "BFLOAT16": 5},
}
# Where the data is the second input.
DATA_SECOND = {"SPLIT", "FILL", "EMBEDDING_LOOKUP", "TRANSPOSE_CONV", "SELECT", "SELECT_V2"}

BY_SECOND_TYPE = {
    ("CONV_2D", "INT4"): 7,
    ("DEPTHWISE_CONV_2D", "INT4"): 7,
    ("FULLY_CONNECTED", "INT4"): 10,
    ("GATHER", "INT16"): 6,
    ("GATHER_ND", "INT16"): 4,
}
CAST_BY_EITHER_TYPE = {
    "UINT32": 2,
    "INT8": 3,
    "UINT16": 4,
    "FLOAT16": 5,
    "FLOAT64": 5,
    "INT4": 6,
    "BFLOAT16": 7,
}
FROM_RANK = {
    "TRANSPOSE": {5: 4, 6: 6, 7: 8},
    "SLICE": {5: 5},
    "STRIDED_SLICE": {5: 4},
    "PAD": {5: 4},
    "PADV2": {5: 4},
    "SELECT": {5: 3},
}
BROADCAST_IN_5D = {"SUB": 3, "DIV": 2, "MAXIMUM": 3, "MINIMUM": 3}
PLAIN_INT16 = {"ABS": 4, "ADD": 5, "MUL": 7}
ANY_SCALE_INT16 = {"ADD": 3, "SUB": 5}

# Options that count when they are not zero.
BY_OPTION = {
    "CONV_2D": {"quantized_bias_type": 8},
    "FAKE_QUANT": {"narrow_range": 2},
    "FULLY_CONNECTED": {"weights_format": 2, "keep_num_dims": 5, "quantized_bias_type": 11},
    "GATHER": {"batch_dims": 5},
    "LSTM": {"kernel_type": 2},
    "RESIZE_BILINEAR": {"half_pixel_centers": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"half_pixel_centers": 3, "align_corners": 3},
    "STRIDED_SLICE": {"ellipsis_mask": 6, "new_axis_mask": 6, "offset": 8},
    "TRANSPOSE_CONV": {"quantized_bias_type": 5},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"diagonal_recurrent_tensors": 4},
}

# Float operators with int8 weights: the weights' input, and the versions for the plain form, for
# asymmetric inputs and for a scale per channel.
HYBRID = {
    "BATCH_MATMUL": (1, 1, 4, 1),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (2, 2, 3, 2),
    "BIDIRECTIONAL_SEQUENCE_RNN": (1, 2, 3, 2),
    "CONV_2D": (1, 2, 2, 5),
    "DEPTHWISE_CONV_2D": (1, 4, 4, 6),
    "FULLY_CONNECTED": (1, 3, 9, 12),
    "LSTM": (2, 3, 4, 3),
    "RNN": (1, 2, 3, 2),
    "SVDF": (1, 2, 4, 2),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (2, 2, 3, 2),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (1, 2, 3, 2),
}


class _Operand:
    """What versions depend on, of a Tensor table or of an operand that is left out."""

    def __init__(self, record: Any = None) -> None:
        self.type = schema.TYPE_NAMES.get(record.type, "") if record else ""
        self.shape = indices(record.shape) if record else []
        self.is_sparse = bool(record and record.sparsity)
        scale = record.quantization.scale if record and record.quantization else None
        self.scales = [] if scale is None else [float(value) for value in scale]


class _Use:
    def __init__(self, op: str, operator: Any, tensors: list[Any]) -> None:
        self.op = op
        self.inputs = [_Operand(tensors[i] if i >= 0 else None) for i in indices(operator.inputs)]
        self.output = _Operand(next((tensors[i] for i in indices(operator.outputs)), None))
        options = operator.builtinOptions
        self.options = schema.attributes_of(options) if options else {}
        self.data = self.input(1 if op in DATA_SECOND else 0)

    def input(self, index: int) -> _Operand:
        return self.inputs[index] if index < len(self.inputs) else _Operand()


def _from_tables(use: _Use) -> Iterator[int]:
    op, first, second = use.op, use.input(0), use.input(1)
    yield BY_TYPE.get(op, {}).get(use.data.type, 1)
    yield BY_SECOND_TYPE.get((op, second.type), 1)
    for rank, version in FROM_RANK.get(op, {}).items():
        if len(use.data.shape) >= rank:
            yield version
    for option, version in BY_OPTION.get(op, {}).items():
        if use.options.get(option):
            yield version
    if first.shape != second.shape and max(len(first.shape), len(second.shape)) > 4:
        yield BROADCAST_IN_5D.get(op, 1)
    if first.type == "INT16" and not first.scales:
        yield PLAIN_INT16.get(op, 1)
    if first.type == "INT16" and not use.options.get("pot_scale_int16", True):
        yield ANY_SCALE_INT16.get(op, 1)
    if op in HYBRID and first.type == "FLOAT32":
        index, plain, asymmetric, per_channel = HYBRID[op]
        if use.input(index).type == "INT8":
            yield asymmetric if use.options.get("asymmetric_quantize_inputs") else plain
            yield per_channel if len(use.input(index).scales) > 1 else plain


def _particular(use: _Use) -> int:
    first, second, output, options = use.input(0), use.input(1), use.output, use.options
    match use.op:
        case "BROADCAST_TO":  # version 1 was withdrawn
            return 2
        case "CAST":
            return max(CAST_BY_EITHER_TYPE.get(end.type, 1) for end in (first, output))
        case "CONV_2D" if first.shape[3:] and first.shape[3:] != second.shape[3:]:  # in groups
            return 6
        case "DEPTHWISE_CONV_2D":
            dilations = {options.get(f"dilation_{axis}_factor", 1) for axis in "hw"}
            return 1 if dilations == {1} else 2
        case "FULLY_CONNECTED" if (first.type, second.type) == ("INT16", "INT4"):
            return 13
        case "FULLY_CONNECTED" if second.is_sparse:
            return 8
        case "FULLY_CONNECTED" if len(use.inputs) == 2:
            return 6
        case "TRANSPOSE_CONV" if options.get("fused_activation_function", "NONE") != "NONE":
            return 4
        case "TRANSPOSE_CONV" if use.input(3).type:
            return 3
        case "SPACE_TO_BATCH_ND" | "BATCH_TO_SPACE_ND" if len(first.shape) != 4:
            return 3
        case "DEQUANTIZE" if first.type == "INT8" and len(first.scales) > 1:
            return 5
        case "EMBEDDING_LOOKUP" if len(second.scales) > 1:
            return 4
        case "QUANTIZE" if "INT4" in (first.type, output.type):
            return 4
        case "QUANTIZE" if len(output.scales) > 1:
            return 3
        case "QUANTIZE" if output.type == "INT16":
            return 2
        case "MUL" if first.scales and second.scales and output.scales:
            return 3 if first.scales[0] * second.scales[0] >= output.scales[0] > 0 else 1
        case "WHERE" if first.type != "BOOL":
            return 2
    return 1


def required_version(op: str, operator: Any, tensors: list[Any]) -> int:
    """For an Operator table and the Tensor tables of its subgraph."""
    use = _Use(op, operator, tensors)
    return max(_particular(use), *_from_tables(use))


def _first_releases() -> dict[tuple[str, int], str]:
    first: dict[tuple[str, int], str] = {}
    for release, added in ADDED.items():
        for entry in added.split():
            op, _, highest = entry.partition(":")
            for version in range(1, int(highest or 1) + 1):
                first.setdefault((op, version), release)
    return first


FIRST_RELEASES = _first_releases()


def _numbers(release: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", release)]


def oldest_release(operators: Iterable[tuple[str, int]], stated: bytes) -> bytes:
    """The metadata's value for operators of these versions.

    It stays at least what the file `stated` if one of them is not listed."""
    old = stated.partition(b"\0")[0].decode("latin-1")
    needed = [FIRST_RELEASES.get(each, old) for each in operators if each[0] != "CUSTOM"]
    return max(needed, key=_numbers, default=old).encode("latin-1").ljust(FIELD_BYTES, b"\0")
