"""ONNX: translated into Circle's operators on load, and saved by patching the user's own graph.

Importing this package needs `onnx`, so others do it only when they meet such a file.
"""

from circlet.formats.onnx.card import with_stored_card
from circlet.formats.onnx.reader import read
from circlet.formats.onnx.writer import check_savable, save

__all__ = ["check_savable", "read", "save", "with_stored_card"]
