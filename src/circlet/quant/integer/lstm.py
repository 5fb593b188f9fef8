"""The plain LSTM on int8, with or without an input gate. int8_lstm.c explains the arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.analysis import quantized_lstm as form
from circlet.ir import FLOAT32, WORD_BYTES, Array, Node, Shape, Tensor
from circlet.kernels import KernelCall
from circlet.ops.builder import Builder
from circlet.ops.registry import Context, Epilogue, primitive
from circlet.quant.fixed_point import (
    WIDE_HIGHEST,
    WIDE_LOWEST,
    Grid,
    Int8Primitive,
    factor,
    rescale,
)

ONE, GATE_POINT = WIDE_HIGHEST, 12


def _as_short(values: Array) -> Array:
    return np.asarray(np.clip(values, WIDE_LOWEST, WIDE_HIGHEST))


def _shifted_down(values: Array, bits: int) -> Array:
    return np.asarray(np.sign(values) * ((np.abs(values) + (1 << bits >> 1)) >> bits))


def _times(a: Array, b: Array | float) -> Array:
    """`b` is a fraction: in steps, or as a real number."""
    steps: Any = round(b * 2**15) if isinstance(b, float) else b
    return np.asarray((a * steps + 2**14) >> 15)


def _decay(x: Array, point: int) -> Array:
    quarters = (x - 1) >> (point - 2)
    t = 2**12 - ((x - (quarters << (point - 2))) << (15 - point))
    square, centre = _times(t, t), math.exp(-1 / 8)
    tail = _shifted_down(_times(square, square), 2) + _times(square, t)
    series = t + _shifted_down(_times(tail, 1 / 3) + square, 1)
    result = _as_short(round(centre * 2**15) + _times(series, centre))
    for bit in range(8):
        result = np.where(quarters >> bit & 1, _times(result, math.exp(-(2**bit) / 4)), result)
    return np.where(x == 0, ONE, result)


def _reciprocal(fraction: Array) -> Array:
    half = (fraction + ONE + 1) >> 1
    x = round(48 / 17 * 2**13) + _times(half, -8 / 17)
    for _ in range(3):
        x = x + 4 * _times(x, 2**13 - _times(half, x))
    return x


def _logistic(x: Array) -> Array:
    upper = _as_short(2 * _reciprocal(_decay(np.abs(x), GATE_POINT)))
    return np.select([x > 0, x < 0], [upper, ONE - upper], 2**14)


def _tanh(x: Array, point: int) -> Array:
    size = _as_short(4 * (_reciprocal(_decay(np.abs(x), point - 1)) - 2**13))
    return np.asarray(np.sign(x) * size)


@primitive("int8_lstm")
class Int8Lstm(Int8Primitive):
    """(x[..., step, feature], weights, recurrent weights, biases), from a state of zeros.

    The last three have the gates from `first_gate` on, one below the other.
    """

    def shape(self, node: Node) -> Shape:
        return (*node.operands[0].shape[:-1], node.operands[2].shape[1])

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        x, weights, recurrent, biases = (array.astype(np.int64) for array in arrays)
        attrs, grid, width = node.attrs, node.attrs["grid"], recurrent.shape[1]
        input_factors, state_factors = (
            np.repeat(attrs[name][attrs["first_gate"] :], width, 0).T
            for name in ("input_factors", "state_factors")
        )
        products = (x - Grid.of(node.operands[0]).zero_point) @ weights.T + biases
        cells = last = np.zeros((*x.shape[:-2], width), np.int64)
        outputs, point = [], attrs["cell_point"]
        for fresh in np.moveaxis(_as_short(rescale(products, *input_factors)), -2, 0):
            sums = _as_short(fresh + rescale(last @ recurrent.T, *state_factors))
            *entry, kept, news, shown = np.split(sums, len(biases) // width, -1)
            kept, shown, news = _logistic(kept), _logistic(shown), _tanh(news, GATE_POINT)
            admitted = _logistic(entry[0]) if entry else ONE - kept
            cells = _shifted_down(kept * cells, 15) + _shifted_down(admitted * news, 30 - point)
            cells = np.clip(cells, attrs["lowest_cell"], attrs["highest_cell"])
            outputs.append(grid.requantize(shown * _tanh(cells, point), *attrs["output_factor"]))
            last = outputs[-1].astype(np.int64) - grid.zero_point
        return np.stack(outputs, -2)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        return not any(varies[1:]) and math.prod(node.output.shape[:-2]) % samples == 0

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        (x, weights, recurrent, _), params = node.operands, dict(node.attrs)
        *sequences, steps, features = x.shape
        cells, units = recurrent.shape[1], math.prod(sequences)
        params |= {"steps": steps, "features": features, "cells": cells}
        params["input_zero_point"] = Grid.of(x).zero_point
        params["zero_point"] = params.pop("grid").zero_point
        operands = epilogue.plain_operands(node, "x", "weights", "recurrent", "biases")
        flops = 16 * units * steps * (weights.size + recurrent.size)  # it has no vectors
        struct, scratch = "circlet_int8_lstm", WORD_BYTES * cells
        return [KernelCall(node.op, struct, params, operands, units, flops, scratch)]


def cell_limits(node: Node) -> tuple[int, int]:
    """In steps."""
    clip = int(min(node.attrs.get("cell_clip", 0) * 2 ** form.cell_point(node), WIDE_HIGHEST))
    return (-clip, clip) if clip else (WIDE_LOWEST, WIDE_HIGHEST)


def _factor(real: Any) -> tuple[int, int]:
    """LiteRT forms it in float32."""
    multiplier, exponent = factor(FLOAT32.type(real))
    return int(multiplier), int(exponent)


def _gate_factors(x: Tensor, weights: Sequence[Tensor | None]) -> tuple[tuple[int, int], ...]:
    scales = (Grid.of(each).scale if each else 0 for each in weights)
    return tuple(_factor(scale * Grid.of(x).scale / form.GATE_SCALE) for scale in scales)


@np.errstate(over="ignore", invalid="ignore")  # a file's scales may be anything
def integer_lstm(g: Builder, node: Node, given: Sequence[Tensor | None]) -> Tensor | None:
    inputs, x = [*given, *[None] * form.NORM_SCALES.stop], given[0]
    extras = (*form.PEEPHOLES, *form.NORM_SCALES, form.PROJECTION)
    states = [g.value(each) for each in inputs[form.OUTPUT_STATE : form.CELL_STATE + 1] if each]
    if any(inputs[index] for index in extras) or any(s is None or s.any() for s in states):
        return None
    assert x is not None
    weights, recurrent, biases = (
        [inputs[index] for index in group] for group in (form.WEIGHTS, form.RECURRENT, form.BIASES)
    )
    first, grid, limits = int(weights[0] is None), Grid.of(node.output), cell_limits(node)
    attrs = {
        "grid": grid,
        "first_gate": first,
        "input_factors": _gate_factors(x, weights),
        "state_factors": _gate_factors(node.output, recurrent),
        "output_factor": _factor(2**-30 / grid.scale),
        "cell_point": int(form.cell_point(node)),
        "lowest_cell": limits[0],
        "highest_cell": limits[1],
    }
    joined = [
        g.concatenate([*filter(None, each[first:])], 0) for each in (weights, recurrent, biases)
    ]
    if x.rank == 2:
        y = g.emit("int8_lstm", g.reshape(x, (x.shape[0], 1, x.shape[1])), *joined, **attrs)
        return g.reshape(y, (x.shape[0], y.shape[-1]))
    order = (1, 0, 2) if node.attrs.get("time_major") else (0, 1, 2)
    return g.transpose(g.emit("int8_lstm", g.transpose(x, order), *joined, **attrs), order)
