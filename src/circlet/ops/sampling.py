"""The operators that draw random numbers.

None of them runs: no two runtimes draw alike. A network that ends in one trains all the same.
"""

_SAMPLERS = frozenset(
    (
        *("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL"),
        *("ONNX:RandomNormal", "ONNX:RandomNormalLike", "ONNX:Multinomial"),
        *("ONNX:RandomUniform", "ONNX:RandomUniformLike", "ONNX:Bernoulli"),
    )
)


def is_sampling(op: str) -> bool:
    """An importer may have put a reason after the name."""
    return op.partition(" ")[0] in _SAMPLERS
