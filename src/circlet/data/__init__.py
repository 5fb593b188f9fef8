"""Data sets: read from files, taken from the caller, split and augmented."""

from circlet.data.dataset import Dataset, Split

__all__ = ["Dataset", "Split"]
