"""ONNX's operators in terms of Circle's, one file per family. Importing registers them all.

An operator without a translation is imported through its standard function body, if it has one.
"""

from circlet.formats.onnx.emitter import TRANSLATIONS
from circlet.formats.onnx.operators import (  # noqa: F401
    attention,
    block_quantized,
    classical,
    decoder,
    dense,
    elementwise,
    fused,
    lookups,
    movement,
    recurrent,
    reduction,
    resize,
    sampling,
    shortlists,
    spectra,
    windows,
)

__all__ = ["TRANSLATIONS"]
