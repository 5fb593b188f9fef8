"""Bias correction: taking the mean effect of its rounded weights out of each dense layer.

A dense layer has one scale for all weights. Where its inputs lie far from zero and vary little,
rounding shifts its outputs by more than the data moves them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from circlet.ir import FLOAT32, Array, Graph, Model, Node, Tensor, constant
from circlet.ir.graph import Names
from circlet.ir.storage import real_values
from circlet.ops import traits_of
from circlet.ops.registry import layer_operands
from circlet.tools.quantize.calibration import Selection, activations

FEWEST_SAMPLES = 16
"""A correction by the mean of fewer would suit only those."""


def _dense_layers(graph: Graph) -> Iterator[tuple[Node, Tensor, Tensor, Tensor | None]]:
    for node in graph.nodes:
        if traits_of(node.op).linear == "product" and (layer := layer_operands(node)):
            yield node, *layer


def _mean_rows(
    model: Model, widths: dict[Tensor, int], samples: Selection, threads: int | None
) -> dict[Tensor, Array]:
    sums = {tensor: np.zeros(width) for tensor, width in widths.items()}
    counts = dict.fromkeys(widths, 0)
    for tensor, values in activations(model, list(widths), samples, threads):
        if tensor in widths:
            rows = values.reshape(-1, widths[tensor])
            sums[tensor] += rows.sum(0, np.float64)
            counts[tensor] += len(rows)
    return {tensor: sums[tensor] / count for tensor, count in counts.items() if count}


def can_be_corrected(rounded: Graph, samples: Selection) -> bool:
    has_layer = any(weights.quantization for _, _, weights, _ in _dense_layers(rounded))
    return has_layer and samples.count >= FEWEST_SAMPLES


def with_corrected_biases(
    model: Model, rounded: Graph, samples: Selection, threads: int | None
) -> Graph:
    """The float graph, for another rounding like the one that gave `rounded`."""
    graph, stored = model.graph, {}
    widths: dict[Tensor, int] = {}
    pairs = zip(_dense_layers(graph), _dense_layers(rounded), strict=True)
    for (node, x, weights, _), (_, _, codes, _) in pairs:
        if codes.quantization and widths.setdefault(x, weights.shape[-1]) == weights.shape[-1]:
            stored[node] = codes
    means = _mean_rows(model, widths, samples, threads)
    names, corrected = Names(graph.tensors), {}
    for node, x, weights, bias in _dense_layers(graph):
        if node not in stored or x not in means or not np.isfinite(means[x]).all():
            continue
        shift = (real_values(stored[node]) - real_values(weights)) @ means[x]
        values = (real_values(bias).ravel() if bias else 0) - shift
        is_own = bias is not None and len(graph.consumers[bias]) == 1
        name = bias.name if bias and is_own else names.claim(f"{node.output.name}/bias")
        new = replace(constant(values, FLOAT32, name), role=bias.role if bias else "bias")
        corrected[node] = replace(node, inputs=(x, weights, new))
    return replace(graph, nodes=tuple(corrected.get(node, node) for node in graph.nodes))
