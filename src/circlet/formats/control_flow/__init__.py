"""Loops and branches in Circle's operators, for any format that has them.

A format supplies functions that emit a body or a side into a `Tracer`. `loops.counted_loop` and
`branches.either` do the rest.
"""
