"""ONNX: translated into Circle's operators on load, and saved by patching the user's own graph.

Importing this package needs `onnx`, so others do it only when they meet such a file.
"""

from circlet.formats.onnx.card import with_stored_card
from circlet.formats.onnx.reader import read

__all__ = ["read", "with_stored_card"]
