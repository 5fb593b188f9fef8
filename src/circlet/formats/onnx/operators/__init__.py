"""ONNX's operators in terms of Circle's, one file per family. Importing registers them all.

An operator without a translation is imported through its standard function body, if it has one.
"""

from circlet.formats.onnx.operators import (
    activation,  # noqa: F401
    arithmetic,  # noqa: F401
    convolution,  # noqa: F401
    dense,  # noqa: F401
    indexing,  # noqa: F401
    layout,  # noqa: F401
    normalization,  # noqa: F401
    pooling,  # noqa: F401
    recurrent,  # noqa: F401
    reduction,  # noqa: F401
    resize,  # noqa: F401
)
from circlet.formats.onnx.operators.table import TRANSLATIONS

__all__ = ["TRANSLATIONS"]
