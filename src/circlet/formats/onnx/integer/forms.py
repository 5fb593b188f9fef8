"""For each operator on integers, the float one that it stands for, and where its scales are."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from circlet.formats.onnx import protos
from circlet.formats.onnx.messages import NodeProto

MICROSOFT = "com.microsoft"
DYNAMIC = "DynamicQuantizeLinear"
ROUNDING_LSTM = "LSTM that rounds its state"
"""No file has it."""


class Steps(NamedTuple):
    """Integers with their scale and zero point, as positions among the operator's inputs."""

    values: int
    scale: int
    zero_point: int
    axis: int | Literal["columns of B"] = -1
    """Along which a weight may have several scales."""

    @property
    def positions(self) -> tuple[int, int, int]:
        return self.values, self.scale, self.zero_point


class Gates(Steps):
    """An LSTM's transposed weights, with a scale for each direction or each column of those."""


class Rounded(NamedTuple):
    """Floats, which the operator itself quantizes on their own range."""

    values: int


class Sums(NamedTuple):
    """An int32 bias, whose scale is the product of those of the first two operands."""

    values: int


Operand = int | Steps | Rounded | Sums
"""A number is an input that the float operator takes as it is."""


@dataclass(frozen=True)
class Form:
    op_type: str
    operands: tuple[Operand, ...]
    result: tuple[int, int] | None = None
    """The output's scale and zero point. Without them the output is float."""
    added: int | None = None
    """A float bias, for which the float operator has no input."""
    domain: str = ""
    scaled_later: bool = False
    """It gives int32 sums. The scales of the Muls that follow count as its inputs 4 and 5."""
    keeps_scale: bool = False
    """An ordinary operator on bytes. Their scale and zero point count as its inputs -2 and -1."""


def _unary(op_type: str) -> Form:
    return Form(op_type, (Steps(0, 1, 2),), (3, 4))


def _binary(op_type: str) -> Form:
    return Form(op_type, (Steps(0, 1, 2), Steps(3, 4, 5)), (6, 7))


_QLINEAR_CONV = Form("Conv", (Steps(0, 1, 2), Steps(3, 4, 5, axis=0), Sums(8)), (6, 7))
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_EMBEDDINGS = tuple(Steps(2 + index, 8 + index, 13 + index) for index in range(5))
_KEPT = Steps(0, -2, -1)

STANDARD_FORMS = {
    "QLinearConv": _QLINEAR_CONV,
    "QLinearMatMul": _binary("MatMul"),
    "MatMulInteger": Form("MatMul", (Steps(0, 4, 2), Steps(1, 5, 3)), scaled_later=True),
    "ConvInteger": Form("Conv", (Steps(0, 4, 2), Steps(1, 5, 3, axis=0)), scaled_later=True),
    "Pad": Form("Pad", (_KEPT, 1, Steps(2, -2, -1), 3), (-2, -1), keeps_scale=True),
    "Resize": Form("Resize", (_KEPT, 1, 2, 3), (-2, -1), keeps_scale=True),
    "ArgMax": Form("ArgMax", (_KEPT,), keeps_scale=True),
}
MICROSOFT_FORMS = {
    **{f"QLinear{op_type}": _unary(op_type) for op_type in _UNARY},
    "QLinearAdd": _binary("Add"),
    "QLinearMul": _binary("Mul"),
    "QLinearConv": _QLINEAR_CONV,
    "QLinearWhere": Form("Where", (0, Steps(1, 2, 3), Steps(4, 5, 6)), (7, 8)),
    "QGemm": Form("Gemm", (Steps(0, 1, 2), Steps(3, 4, 5, "columns of B"), Sums(6)), (7, 8)),
    "DynamicQuantizeMatMul": Form("MatMul", (Rounded(0), Steps(1, 2, 3)), added=4),
    "MatMulIntegerToFloat": Form("MatMul", (Steps(0, 2, 4), Steps(1, 3, 5)), added=6),
    "DynamicQuantizeLSTM": Form(
        ROUNDING_LSTM,
        (Rounded(0), Gates(1, 8, 9), Gates(2, 10, 11), 3, 4, 5, 6, 7),
        domain=MICROSOFT,
    ),
    "QAttention": Form("Attention", (Steps(0, 3, 6), Steps(1, 4, 7), 2, 5, 8), domain=MICROSOFT),
    "QEmbedLayerNormalization": Form(
        "EmbedLayerNormalization", (0, 1, *_EMBEDDINGS, 7), domain=MICROSOFT
    ),
}


def form_of(node: NodeProto) -> Form | None:
    if node.domain in protos.STANDARD_DOMAINS:
        return STANDARD_FORMS.get(node.op_type)
    if node.domain != MICROSOFT:
        return None
    if node.op_type == "QLinearConcat":
        parts = (Steps(first, first + 1, first + 2) for first in range(2, len(node.input), 3))
        return Form("Concat", tuple(parts), (0, 1))
    return MICROSOFT_FORMS.get(node.op_type)


def channel_axis(node: NodeProto, steps: Steps) -> int:
    if isinstance(steps.axis, int):
        return steps.axis
    return 0 if protos.attribute(node, "transB", 0) else 1


def why_it_cannot_run(node: NodeProto) -> str | None:
    """Of a node on integers that could not be put in QDQ form."""
    form = form_of(node)
    if form is None or form.keeps_scale:
        return None
    if protos.attribute(node, "channels_last", 0):
        return "it was optimized for one kind of CPU; optimize with ORT_ENABLE_EXTENDED"
    if form.scaled_later:
        return "its sums must go through a Cast to float32, and then be multiplied by its scales"
    return "it runs only in the main graph, with the inputs that onnxruntime's quantizer gives it"
