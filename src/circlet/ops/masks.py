"""What an activation's gradient needs of the forward pass, in one bit per value."""

import math
from typing import Any

import numpy as np

from circlet.ir import FLOAT32, INT32, Array, Node, Shape
from circlet.kernels import KernelCall, pieces
from circlet.ops.registry import Context, Epilogue, Primitive, primitive

WORD_BITS = 32


def _call(node: Node, epilogue: Epilogue) -> KernelCall:
    count, operands = node.operands[0].size, [*node.operands, epilogue.output]
    params = {"count": count, **node.attrs}
    return KernelCall(node.op, "circlet_mask", params, operands, pieces(count), count)


def bits_between(values: Array, low: float, high: float) -> Array:
    passes = ((low < values) & (values < high)).ravel()
    whole_words = np.pad(passes, (0, -values.size % WORD_BITS))
    return np.packbits(whole_words, bitorder="little").view(INT32)


@primitive("mask")
class Mask(Primitive):
    """A bit for each value, set if it lies strictly between `low` and `high`."""

    def shape(self, node: Node) -> Shape:
        return (math.ceil(node.operands[0].size / WORD_BITS),)

    def dtype(self, node: Node) -> np.dtype[Any]:
        return INT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        return bits_between(arrays[0], node.attrs["low"], node.attrs["high"])

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_call(node, epilogue)]


@primitive("pass_masked")
class PassMasked(Primitive):
    """(values, mask): the values whose bit is set, and 0 for the others."""

    in_place = True

    def dtype(self, node: Node) -> np.dtype[Any]:
        return FLOAT32

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        values, words = arrays
        bits = np.unpackbits(words.view(np.uint8), count=values.size, bitorder="little")
        return np.where(bits.reshape(values.shape), values, 0)

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        return [_call(node, epilogue)]
