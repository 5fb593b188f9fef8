"""Finding spelled-out attention, norms and activations among primitives, for a host's kernels.

By then every format has one spelling for each operator, and whatever rounds is a node of its own,
which no pattern passes through. Weights and settings stay operands, so no value of theirs matters.
"""
