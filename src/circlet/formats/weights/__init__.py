"""Splitting a model into a skeleton and a weights file, and joining them again."""

from circlet.formats.weights.skeleton import bind, strip

__all__ = ["bind", "strip"]
