"""The operators that draw random numbers.

They have no gradient and no kernel, so training and exports end before them. `passes.noise` spells
them for a Session.
"""

from typing import Literal, NamedTuple

from circlet.ir import Node

Distribution = Literal["normal", "uniform", "gumbel"]
SIZE_IS_UNKNOWN = "size_is_unknown"
"""An importer's note on a node whose outputs have placeholders for their shapes and types."""


class Sampler(NamedTuple):
    noise: Distribution
    shaped_by: Literal["operand", "sizes", "attribute"]
    """Its first input has the shape, or lists it; or else it is fixed."""
    result: Literal["real", "flag", "class"] = "real"
    """The noise itself, whether it is below a probability, or the best of the noisy logits."""


_SAMPLERS = {
    "RANDOM_STANDARD_NORMAL": Sampler("normal", "sizes"),
    "RANDOM_UNIFORM": Sampler("uniform", "sizes"),
    "MULTINOMIAL": Sampler("gumbel", "operand", "class"),
    "ONNX:RandomNormal": Sampler("normal", "attribute"),
    "ONNX:RandomNormalLike": Sampler("normal", "operand"),
    "ONNX:RandomUniform": Sampler("uniform", "attribute"),
    "ONNX:RandomUniformLike": Sampler("uniform", "operand"),
    "ONNX:Bernoulli": Sampler("uniform", "operand", "flag"),
    "ONNX:Multinomial": Sampler("gumbel", "operand", "class"),
}


def is_sampling(op: str) -> bool:
    """An importer may have put a reason after the name."""
    return op.partition(" ")[0] in _SAMPLERS


def sampler_of(node: Node) -> Sampler | None:
    return None if node.attrs.get(SIZE_IS_UNKNOWN) else _SAMPLERS.get(node.op.partition(" ")[0])
