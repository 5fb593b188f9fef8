"""Data sets: read from files, taken from the caller, split and augmented."""

from circlet.data.dataset import Dataset, Split
from circlet.data.loader import load_data

__all__ = ["Dataset", "Split", "load_data"]
