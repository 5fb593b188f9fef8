"""Post-training quantization to int8."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from circlet.analysis.detector import find_detector
from circlet.analysis.layers import with_graph
from circlet.data.samples import as_arrays
from circlet.formats.circle import signatures_of
from circlet.formats.circle.adaptation import adapt, spelled_out
from circlet.formats.circle.card import has_model_metadata
from circlet.formats.circle.quantized_forms import with_onert_forms
from circlet.formats.circle.runtimes import RUNTIMES, SPELLINGS
from circlet.ir import FLOAT32, INT32, INT64, Graph, Model, Node, Tensor, constant
from circlet.ir.graph import Names
from circlet.ir.model import check_is_model, require_weights
from circlet.ir.state import state_in_variables
from circlet.ir.storage import holds_reals, real_values
from circlet.ops.tracing import make_node
from circlet.passes.deployment import with_outputs_apart, with_safe_sharing
from circlet.passes.driver import PASSES
from circlet.runtime.interface import Interface
from circlet.support.arguments import check_switches, whole_number
from circlet.support.errors import ModelError, UnsupportedError
from circlet.tools.optimize import rewrite, target_format
from circlet.tools.quantize.calibration import Bounds, Selection, calibrate
from circlet.tools.quantize.conversion import SharedScales, in_int8
from circlet.tools.quantize.coverage import (
    LEADS_TO_IDS,
    float_nodes,
    small_valued_tensors,
    unbounded_tensors,
)
from circlet.tools.quantize.damage import check_not_ruined, differences, largest_share
from circlet.tools.quantize.exactness import exact_part
from circlet.tools.quantize.offsets import can_be_corrected, with_corrected_biases
from circlet.tools.quantize.threshold import with_moved_threshold
from circlet.training.step.ignoring import normal_ignore_label

HYBRID_OPTION = "asymmetric_quantize_inputs"
SPELLED_LAST = frozenset({"GELU"})
"""Their parts would be too coarse in int8, so they stay whole until the rest is quantized."""
PROBED_SAMPLES, NOTABLE_DIFFERENCE, CLEARLY_LESS = 64, 0.05, 0.8
"""Biases are corrected if the outputs differ by that share, and then differ clearly less."""

log = logging.getLogger("circlet")


def check_quantizable(model: Model) -> None:
    check_is_model(model)
    require_weights(model)
    varying = model.graph.downstream_of(model.inputs)
    for tensor in model.graph.tensors:
        if tensor in varying and tensor.quantization and tensor.dtype.kind != "f":
            raise ModelError(
                f"{model.label} is quantized already ({tensor.name!r} is {tensor.dtype}); "
                "quantize the float model that it was made from"
            )
    if state_in_variables(model.graph):
        raise UnsupportedError(
            f"{model.label} keeps state in variables, which cannot be calibrated; quantize it with "
            "the converter that made it"
        )


def _widened(tensor: Tensor) -> Tensor:
    return replace(constant(real_values(tensor), FLOAT32, tensor.name), role=tensor.role)


def _without_hybrid_form(node: Node) -> Node:
    attrs = {name: value for name, value in node.attrs.items() if name != HYBRID_OPTION}
    return replace(node, attrs=attrs, origin=None)


def _with_float_weights(graph: Graph) -> Graph:
    narrow = [t for t in graph.tensors if t.is_constant and holds_reals(t) and t.dtype != FLOAT32]
    widened = {tensor: _widened(tensor) for tensor in narrow}
    nodes = []
    for node in graph.nodes:
        if widened.keys().isdisjoint(node.operands):
            nodes.append(node)
        elif node.op == "DEQUANTIZE":
            widened[node.output] = widened[node.operands[0]]
        else:
            nodes.append(_without_hybrid_form(node))
            # Whatever moves narrow weights about now moves float32.
            for output in node.outputs:
                if holds_reals(output) and output.dtype != FLOAT32:
                    widened[output] = replace(output, dtype=FLOAT32, quantization=None, origin=None)
    return replace(graph, nodes=tuple(nodes)).with_tensors(widened) if widened else graph


def _is_imported(model: Model) -> bool:
    return model.source is not None and model.source.format not in RUNTIMES


def operators_to_avoid(model: Model, format_name: str) -> frozenset[str]:
    """What the format's leanest runtime lacks, if the model ran there, or is imported and could."""
    runtime, graph = RUNTIMES[format_name], model.graph.pruned()
    can_be_spelled = _is_imported(model) and runtime.lacking_in(graph) <= SPELLINGS.keys()
    return runtime.lacking if can_be_spelled else runtime.to_avoid(graph)


def _with_int32_indices(graph: Graph) -> Graph:
    """ONNX counts in int64, which TFLite Micro's ARG_MAX, CAST and GATHER do not take."""
    wide = [tensor for tensor in graph.tensors if tensor.dtype == INT64]
    fit = all(t.data is None or np.array_equal(t.data, t.data.astype(INT32)) for t in wide)
    if not fit or any(tensor.dtype == INT64 for tensor in graph.inputs):
        return graph
    narrow = {
        t: replace(t, dtype=INT32, data=None if t.data is None else t.data.astype(INT32))
        for t in wide
    }
    nodes = []
    for node in graph.nodes:
        types = [name for name, value in node.attrs.items() if _is_int64(value)]
        nodes.append(replace(node, attrs={**node.attrs, **dict.fromkeys(types, INT32)}))
    return replace(graph, nodes=tuple(nodes)).with_tensors(narrow)


def _is_int64(option: object) -> bool:
    return isinstance(option, np.dtype | type) and np.dtype(option) == INT64


def _with_padding_apart(graph: Graph) -> Graph:
    """TFLite Micro never sets the value that SPACE_TO_BATCH_ND pads with."""
    names, nodes = Names(graph.tensors), []
    for node in graph.nodes:
        margins = node.operands[2].data if node.op == "SPACE_TO_BATCH_ND" else None
        if margins is None or not margins.any():
            nodes.append(node)
            continue
        x, block, _ = node.operands
        amounts = np.pad(margins, ((1, x.rank - 1 - len(margins)), (0, 0)))
        shape = tuple((x.shape + amounts.sum(1)).tolist())
        name = names.claim(f"{node.output.name}/padded")
        padded = Tensor(name, shape, x.dtype, unknown_axes=x.unknown_axes)
        listed = constant(amounts, INT32, names.claim(f"{name}/amounts"))
        none = constant(np.zeros_like(margins), INT32, names.claim(f"{name}/none"))
        nodes.append(make_node("PAD", (x, listed), (padded,), trains=node.trains))
        nodes.append(replace(node, inputs=(padded, block, none)))
    return replace(graph, nodes=tuple(nodes))


def prepared(model: Model, format_name: str, lacking: frozenset[str]) -> Model:
    """The float model that is calibrated: float32 weights, optimized, in its file's operators."""
    widened = with_graph(model, _with_float_weights(model.graph).pruned())
    optimized = rewrite(widened, PASSES, format_name=format_name, allowed=SPELLED_LAST)
    # Adapting may spell operators out, and the tensors between their parts need ranges too.
    adapted = adapt(optimized, format_name)
    graph = spelled_out(adapted.graph, format_name, lacking - SPELLED_LAST)
    if format_name == "tflite":
        graph = _with_padding_apart(graph)
        graph = _with_int32_indices(graph) if lacking and _is_imported(model) else graph
    return with_graph(adapted, graph)


def finished(graph: Graph, format_name: str, lacking: frozenset[str]) -> Graph:
    """The quantized graph as its file holds it."""
    graph = spelled_out(graph, format_name, lacking)
    if format_name == "tflite":
        return with_safe_sharing(graph)
    return with_onert_forms(with_outputs_apart(graph))


@dataclass(frozen=True)
class Options:
    float_io: bool = False
    samples: int = 500
    seed: int = 0
    threads: int | None = None
    ignore_label: int | None = None
    """For the scores before and after."""
    compare: bool = True
    """Whether a ruined model is refused."""

    def __post_init__(self) -> None:
        whole_number("samples", self.samples, 1)
        whole_number("seed", self.seed, 0)
        check_switches(compare=self.compare)
        if self.ignore_label is not None:
            normal_ignore_label(self.ignore_label)


class FloatOperator(NamedTuple):
    op: str
    nodes: int
    reason: str

    def describe(self) -> str:
        times = f" ({self.nodes} times)" if self.nodes > 1 else ""
        return f"{self.op}{times} stays float32: {self.reason}"


def _ends_that_stay_float(model: Model, bounds: Bounds) -> list[Tensor]:
    graph, ends = model.graph, [*model.inputs, *model.outputs]
    if has_model_metadata(model):
        log.warning("The inputs and outputs stay float32, as the file's Model Metadata describes")
        return ends
    small_valued = small_valued_tensors(graph, bounds).intersection(graph.inputs)
    reasons = dict.fromkeys(small_valued, "its small values must not round to zero")
    reasons |= dict.fromkeys(
        unbounded_tensors(graph, bounds), "its values are masked, or not finite"
    )
    reasons |= dict.fromkeys(exact_part(graph).tensors, LEADS_TO_IDS)
    if find_detector(graph):
        reasons |= dict.fromkeys(graph.outputs, "a detector's answers do not fit in bytes")
    kept = [tensor for tensor in ends if tensor in reasons]
    for tensor in kept:
        log.warning("%r stays float32: %s", tensor.name, reasons[tensor])
    return kept


def quantize_on(
    model: Model, samples: Selection, options: Options, format_name: str
) -> tuple[Model, list[FloatOperator]]:
    lacking = operators_to_avoid(model, format_name)
    ready = prepared(model, format_name, lacking)
    graph, bounds = ready.graph, calibrate(ready, samples, options.threads)
    floats = float_nodes(graph, bounds, RUNTIMES[format_name], lacking)
    ends = [*graph.inputs, *graph.outputs]
    float_ends = ends if options.float_io else _ends_that_stay_float(ready, bounds)
    keys, chosen = signatures_of(model)
    if others := [repr(key) for key in keys if key != chosen]:
        log.warning("The other signatures stay float32: %s", ", ".join(others))
    scales = SharedScales(graph, bounds, floats)
    rounded = in_int8(graph, scales, floats, float_ends)
    quantized = with_graph(ready, finished(rounded, format_name, lacking))

    def error_of(candidate: Model) -> float:
        some = samples.thinned(PROBED_SAMPLES)
        return largest_share(ready, differences(ready, candidate, some, options.threads))

    if can_be_corrected(rounded, samples) and (error := error_of(quantized)) > NOTABLE_DIFFERENCE:
        corrected = with_corrected_biases(ready, rounded, samples, options.threads)
        rounded = in_int8(corrected, scales, floats, float_ends)
        rival = with_graph(ready, finished(rounded, format_name, lacking))
        if error_of(rival) < CLEARLY_LESS * error:
            log.info("Corrected the dense layers' biases for the rounding of their weights")
            quantized = rival
    counts = Counter((node.op, reason) for node, reason in floats.items())
    left = [FloatOperator(op, count, reason) for (op, reason), count in counts.items()]
    return with_moved_threshold(model, quantized, samples.inputs[0], options.threads), left


def quantize(
    model: Model,
    x: Any,
    *,
    float_io: bool = Options.float_io,
    samples: int = Options.samples,
    seed: int = Options.seed,
    threads: int | None = None,
    format: str | None = None,
    compare: bool = Options.compare,
) -> Model:
    """An int8 model, with ranges from up to `samples` rows of `x` that `seed` chooses.

    With `float_io`, inputs and outputs stay float32. `format` is the one that the model will be
    saved in; by default its own, and "tflite" for ONNX. With `compare`, a model whose outputs are
    ruined on those samples raises ComparisonError.
    """
    options = Options(float_io, samples, seed, threads, compare=compare)
    check_quantizable(model)
    interface = Interface(model)
    chosen = Selection(interface, as_arrays(interface, x), samples, seed)
    result, left = quantize_on(model, chosen, options, target_format(model, format))
    if compare:
        found = differences(model, result, chosen.thinned(PROBED_SAMPLES), threads)
        check_not_ruined(model, {}, {}, chosen.count, None, found)
    for operator in left:
        log.warning("%s", operator.describe())
    return result
