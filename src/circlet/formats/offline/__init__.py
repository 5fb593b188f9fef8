"""Splitting a model into a skeleton and a weights file, and joining them again."""

from circlet.formats.offline.binding import bind
from circlet.formats.offline.stripping import strip

__all__ = ["bind", "strip"]
