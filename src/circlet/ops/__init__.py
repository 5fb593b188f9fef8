"""Operators, one file per family.

Circle's operators are composites: each is a function that spells it in primitives, from which its
shape, meaning, gradient and kernels follow. Importing this package registers them all.
"""

from circlet.ops import (  # noqa: F401
    activation,
    arithmetic,
    blocks,
    convolution,
    dense,
    depthwise,
    indexing,
    logic,
    masks,
    movement,
    normalization,
    pooling,
    product,
    quantized,
    recurrent,
    reduction,
    reshape,
    resize,
    shapes,
    slicing,
    softmax,
    unary,
    update,
    volumes,
)
from circlet.ops.builder import Builder
from circlet.ops.registry import COMPOSITES, PRIMITIVES, Context, Economy, Epilogue, Primitive

__all__ = ["COMPOSITES", "PRIMITIVES", "Builder", "Context", "Economy", "Epilogue", "Primitive"]
