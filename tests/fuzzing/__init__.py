"""Feeding damaged files to every parser. docs/reference/limits.md says how to run it."""
