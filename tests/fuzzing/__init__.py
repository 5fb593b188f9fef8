"""Feeding damaged files to every parser. docs/limits.md says how to run it."""
