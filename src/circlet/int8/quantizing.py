"""Post-training quantization to int8."""

import logging
from collections import Counter
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from circlet.errors import SettingsError
from circlet.formats.circle import signatures_of
from circlet.formats.circle.document import has_model_metadata
from circlet.formats.circle.runtimes import RUNTIMES
from circlet.int8.calibration import Bounds, calibrate
from circlet.int8.coverage import float_nodes, small_valued_tensors, unbounded_tensors
from circlet.int8.preparing import check_quantizable, finished, operators_to_avoid, prepared
from circlet.int8.rewriting import in_int8
from circlet.int8.samples import Samples
from circlet.int8.scales import Scales
from circlet.ir import Model, Tensor
from circlet.ops.layers import with_graph
from circlet.passes.optimize import target_format
from circlet.runtime.interface import Interface

log = logging.getLogger("circlet")


@dataclass(frozen=True)
class Options:
    float_io: bool = False
    samples: int = 500
    seed: int = 0
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, value, lowest in (("samples", self.samples, 1), ("seed", self.seed, 0)):
            if not isinstance(value, Integral) or isinstance(value, bool) or value < lowest:
                raise SettingsError(f"{name} must be a whole number from {lowest}, not {value!r}")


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
    kept = [tensor for tensor in ends if tensor in reasons]
    for tensor in kept:
        log.warning("%r stays float32: %s", tensor.name, reasons[tensor])
    return kept


def quantize_on(
    model: Model, samples: Samples, options: Options, format_name: str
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
    result = in_int8(graph, Scales(graph, bounds, floats), floats, float_ends)
    counts = Counter((node.op, reason) for node, reason in floats.items())
    left = [FloatOperator(op, count, reason) for (op, reason), count in counts.items()]
    return with_graph(ready, finished(result, format_name, lacking)), left


def quantize(
    model: Model,
    x: Any,
    *,
    float_io: bool = Options.float_io,
    samples: int = Options.samples,
    seed: int = Options.seed,
    threads: int | None = None,
    format: str | None = None,
) -> Model:
    """An int8 model, with ranges from up to `samples` rows of `x` that `seed` chooses.

    With `float_io`, inputs and outputs stay float32. `format` is the one that the model will be
    saved in; by default its own, and "tflite" for ONNX.
    """
    options = Options(float_io, samples, seed, threads)
    check_quantizable(model)
    chosen = Samples(Interface(model), x, samples, seed)
    result, left = quantize_on(model, chosen, options, target_format(model, format))
    for operator in left:
        log.warning("%s", operator.describe())
    return result
