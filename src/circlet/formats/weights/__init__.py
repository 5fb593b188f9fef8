"""Splitting a model into a skeleton and a weights file, and joining them again."""
