"""Printing a Program as a C project that trains."""

from circlet.export.planning import plan
from circlet.export.project import export_c

__all__ = ["export_c", "plan"]
