"""The graph that every other package reads and writes."""

from circlet.ir.card import Card, InputCard, Scaling
from circlet.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    WORD_BYTES,
    Array,
    DType,
)
from circlet.ir.graph import Graph, Node
from circlet.ir.model import Model, Source, StoredSettings
from circlet.ir.tensor import (
    Quantization,
    Shape,
    Tensor,
    constant,
    has_grid,
    is_byte,
    is_integer,
    is_wide,
    run_time_bytes,
)

__all__ = [
    "BOOL",
    "FLOAT16",
    "FLOAT32",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "UINT8",
    "WORD_BYTES",
    "Array",
    "Card",
    "DType",
    "Graph",
    "InputCard",
    "Model",
    "Node",
    "Quantization",
    "Scaling",
    "Shape",
    "Source",
    "StoredSettings",
    "Tensor",
    "constant",
    "has_grid",
    "is_byte",
    "is_integer",
    "is_wide",
    "run_time_bytes",
]
