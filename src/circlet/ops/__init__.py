"""Operators, one file per family.

Circle's operators are composites: each is a function that spells it in primitives, from which its
shape, meaning, gradient and kernels follow, and the `Traits` that the rest of Circlet asks for.
A family's primitives lie in its file too. Importing this package registers them all.
"""

from circlet.ops import (
    activation,  # noqa: F401
    arithmetic,  # noqa: F401
    attention,  # noqa: F401
    candidates,  # noqa: F401
    checks,  # noqa: F401
    convolution,  # noqa: F401
    dense,  # noqa: F401
    depthwise,  # noqa: F401
    dynamic_range,  # noqa: F401
    indexing,  # noqa: F401
    logic,  # noqa: F401
    mediapipe,  # noqa: F401
    movement,  # noqa: F401
    normalization,  # noqa: F401
    pooling,  # noqa: F401
    product,  # noqa: F401
    quantized,  # noqa: F401
    recurrent,  # noqa: F401
    reduction,  # noqa: F401
    resize,  # noqa: F401
    rotation,  # noqa: F401
    row_norm,  # noqa: F401
    shortlists,  # noqa: F401
    slicing,  # noqa: F401
    smooth_relu,  # noqa: F401
    softmax,  # noqa: F401
    spectra,  # noqa: F401
    state,  # noqa: F401
    unary,  # noqa: F401
    update,  # noqa: F401
)
from circlet.ops.builder import Builder
from circlet.ops.registry import (
    COMPOSITES,
    PRIMITIVES,
    Context,
    Epilogue,
    MemoryPolicy,
    Primitive,
    operators_with,
    traits_of,
)

__all__ = [
    "COMPOSITES",
    "PRIMITIVES",
    "Builder",
    "Context",
    "Epilogue",
    "MemoryPolicy",
    "Primitive",
    "operators_with",
    "traits_of",
]
