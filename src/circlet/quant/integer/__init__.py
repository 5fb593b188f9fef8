"""Operators on int8, in integer primitives that round as the stock runtimes do."""
