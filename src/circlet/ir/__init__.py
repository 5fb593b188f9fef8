"""The graph that every other package reads and writes."""

from circlet.ir.graph import Graph, Node
from circlet.ir.model import Model, Source, StoredSettings
from circlet.ir.tensor import FLOAT32, INT32, Array, Quantization, Shape, Tensor, constant

__all__ = [
    "FLOAT32",
    "INT32",
    "Array",
    "Graph",
    "Model",
    "Node",
    "Quantization",
    "Shape",
    "Source",
    "StoredSettings",
    "Tensor",
    "constant",
]
