"""Checking that a rewritten model computes what the original does, on seeded random inputs.

Both run from their plain decompositions. A Session would optimize them first, and a wrong pass
would then agree with itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlet.analysis.logits import with_logits
from circlet.analysis.obstacles import describe_obstacles, find_obstacles
from circlet.compiler import Task
from circlet.formats.circle.quantized_forms import with_litert_rounding
from circlet.ir import FLOAT32, Array, Graph, Model, Shape, Tensor, is_byte, is_integer
from circlet.ir.dtypes import from_words, integer_bounds
from circlet.ir.model import missing_weights
from circlet.kernels import host_target
from circlet.ops.dynamic_range import DYNAMIC_QUANTIZE
from circlet.passes.deployment import TO_NHWC
from circlet.passes.expansion import expand
from circlet.quant.rounding import rounded_graph
from circlet.runtime.engine import Engine, Planner
from circlet.support.errors import ComparisonError, DataError, ModelError, UnsupportedError

SAMPLES = 3
SEED = 0

TOLERANCE = 1e-4
"""Of an output's largest magnitude. Reordering float32 arithmetic costs about 1e-6."""
MASK_MAGNITUDE = 1e8
"""Values this large are masks, and would hide any error if they set the scale for the others."""
UNKNOWN_SIZE = 3
"""Tried for unknown axes besides their placeholder, since a size of 1 hides mistakes."""


def noise_for(graph: Graph) -> Iterator[list[Array]]:
    """Ever tamer inputs, each [sample, ...], for a model that cannot digest the ones before."""
    rng = np.random.default_rng(SEED)

    def draw(tensor: Tensor, is_signed: bool, integers: range) -> Array:
        shape = (SAMPLES, *tensor.shape)
        if is_byte(tensor):
            return rng.integers(0, 256, shape, np.uint8).view(tensor.dtype)
        if is_integer(tensor):
            return rng.integers(integers.start, integers.stop, shape, np.int64)
        if tensor.dtype != FLOAT32:
            return rng.integers(0, 2, shape).astype(FLOAT32)
        values = rng.normal(size=shape) if is_signed else rng.uniform(0.1, 1, shape)
        return values.astype(FLOAT32)

    for is_signed in (True, False):  # roots and logarithms need positive numbers
        yield [draw(t, is_signed, _valid_integers(graph, t)) for t in graph.inputs]
    if any(map(is_integer, graph.inputs)):
        for integers in (range(2), range(1, 2), range(1)):
            yield [draw(tensor, False, integers) for tensor in graph.inputs]


def _valid_integers(graph: Graph, tensor: Tensor) -> range:
    """Indices into the smallest table that the input looks up; else 0 and 1, as in a mask."""
    if not is_integer(tensor):
        return range(2)
    reached = graph.downstream_of([tensor])
    lookups = [node for node in graph.nodes if node.op == "gather" and node.operands[1] in reached]
    rows = min((node.operands[0].shape[-2] for node in lookups), default=2)
    return range(max(min(rows, integer_bounds(tensor.dtype)[1] + 1), 1))


@dataclass(frozen=True)
class Comparison:
    difference: float | None = None
    """The largest one found, relative to its output's magnitude; None if nothing was compared."""
    at_logits: bool = False
    reason: str | None = None
    """Why nothing was compared."""

    def describe(self) -> str:
        if self.difference is None:
            return f"Not compared with the original: {self.reason}"
        where = ", also at the logits" if self.at_logits else ""
        return (
            f"Same results as the original on random input{where}: the largest relative "
            f"difference is {self.difference:.1e}"
        )


def _without_dynamic_rounding(graph: Graph) -> Graph:
    """As Circle and TFLite files hold it. DEQUANTIZE leaves float32 as it is."""
    nodes = (replace(n, op="DEQUANTIZE") if n.op == DYNAMIC_QUANTIZE else n for n in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


class _Runner:
    """A graph compiled for one set of input shapes, with its logits as further outputs."""

    def __init__(self, graph: Graph, shapes: Sequence[Shape]) -> None:
        if obstacles := find_obstacles(graph):
            raise UnsupportedError(describe_obstacles(obstacles))
        if not graph.inputs:
            raise UnsupportedError("it has no inputs")
        # Another format's way of rounding is no fault of a rewrite.
        graph, self.logits = with_logits(with_litert_rounding(_without_dynamic_rounding(graph)))
        pairs = zip(graph.inputs, shapes, strict=True)
        self.graph = expand(graph, {t: replace(t, shape=s, unknown_axes=()) for t, s in pairs})
        for tensor in (*self.graph.inputs, *self.graph.outputs):
            if not (tensor.storage.is_word or is_byte(tensor)):
                raise UnsupportedError(f"{tensor.name!r} is {tensor.dtype}")
        self._task, self._engine = Task(self.graph), Engine(Planner(host_target(1), batch_size=1))

    def run(self, inputs: Sequence[Array]) -> tuple[list[Array], dict[int, Array]]:
        """The outputs, each [sample, ...], and the logits of those that have any."""
        words, _ = self._engine.run(self._task, [np.ascontiguousarray(x) for x in inputs])
        results = [
            from_words(values, tensor.dtype).reshape(len(values), *tensor.shape)
            for values, tensor in zip(words, self.graph.outputs, strict=True)
        ]
        count = len(results) - len(self.logits)
        return results[:count], dict(zip(self.logits, results[count:], strict=True))


def compare(
    original: Model, result: Model, nhwc_inputs: bool = False, nhwc_outputs: bool = False
) -> Comparison:
    """Raises ComparisonError if they differ, beyond the layouts that were asked for."""
    if missing_weights(original.graph):
        return Comparison(reason="it cannot run while its weights are offline")
    # Saving rounds trained weights to their storage type, which is no fault of a rewrite.
    graph = rounded_graph(original.graph)
    attempts = [[tensor.shape for tensor in graph.inputs]]
    if any(tensor.unknown_axes for tensor in result.inputs):
        attempts.append([_enlarged(tensor.shape, tensor.unknown_axes) for tensor in graph.inputs])
    try:
        found = [
            _compare_at(graph, result.graph, shapes, nhwc_inputs, nhwc_outputs)
            for shapes in attempts
        ]
    except ComparisonError as error:
        raise ComparisonError(
            f"rewriting {original.label} would change its results: {error}. Unless the model "
            "magnifies rounding errors, this is a fault in Circlet: please report it, and leave "
            "out the pass that causes it"
        ) from None
    return max(found, key=lambda one: -1 if one.difference is None else one.difference)


def _enlarged(shape: Shape, unknown_axes: Sequence[int]) -> Shape:
    return tuple(
        UNKNOWN_SIZE if axis in unknown_axes and size == 1 else size
        for axis, size in enumerate(shape)
    )


def _in_nhwc(batch: Array) -> Array:
    """Only tensors of four axes change; here the samples add a fifth."""
    return batch.transpose(0, *(axis + 1 for axis in TO_NHWC)) if batch.ndim == 5 else batch


def _first_sound_run(runner: _Runner) -> tuple[list[Array], list[Array], dict[int, Array]]:
    """Inputs on which the model works, with its outputs and logits."""
    problem = ""
    for inputs in noise_for(runner.graph):
        try:
            outputs, logits = runner.run(inputs)
        except DataError as error:
            problem = f"it rejects random input: {error}"
            continue
        if all(np.isfinite(output).all() for output in outputs):
            return inputs, outputs, logits
        problem = "it gives infinities or NaN on random input"
    raise DataError(problem)


def _compare_at(
    original: Graph, result: Graph, shapes: Sequence[Shape], nhwc_inputs: bool, nhwc_outputs: bool
) -> Comparison:
    try:
        before = _Runner(original, shapes)
        inputs, expected, expected_logits = _first_sound_run(before)
    except ModelError as error:
        return Comparison(reason=f"it cannot run: {error}")
    except DataError as error:
        return Comparison(reason=str(error))
    except MemoryError:
        return Comparison(reason="running it takes more memory than there is")

    inputs = [_in_nhwc(batch) if nhwc_inputs else batch for batch in inputs]
    if (len(result.inputs), len(result.outputs)) != (len(inputs), len(expected)):
        raise ComparisonError("the number of its inputs or outputs would change")
    try:
        after = _Runner(result, [batch.shape[1:] for batch in inputs])
        actual, actual_logits = after.run(inputs)
    except (ModelError, DataError) as error:
        raise ComparisonError(f"it would no longer run ({error})") from None

    largest, at_logits = 0.0, False
    for index, tensor in enumerate(original.outputs):
        is_turned = nhwc_outputs and tensor.rank == 4 and tensor in original.producers
        turn = _in_nhwc if is_turned else np.asarray
        label, least_scale = f"output {tensor.name!r}", 0.0
        old, new = before.logits.get(index), after.logits.get(index)
        if old and new and old.skipped == new.skipped:
            logits, at_logits = turn(expected_logits[index]), True
            largest = max(largest, _check(f"the logits of {label}", actual_logits[index], logits))
            # Rounding in the logits reaches the probabilities at about its own size.
            least_scale = _magnitude(logits)
        largest = max(largest, _check(label, actual[index], turn(expected[index]), least_scale))
    return Comparison(largest, at_logits)


def _magnitude(values: Array) -> float:
    sizes = np.abs(values.astype(np.float64))
    return float(sizes[sizes < MASK_MAGNITUDE].max(initial=0))


def _check(label: str, actual: Array, expected: Array, least_scale: float = 0.0) -> float:
    """The largest relative difference, if it is tolerable. Integers must be equal."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ComparisonError(
            f"{label} would be {actual.dtype}{list(actual.shape[1:])} instead of "
            f"{expected.dtype}{list(expected.shape[1:])}"
        )
    differs = actual != expected
    if not differs.any():
        return 0.0
    if expected.dtype.kind != "f":
        raise ComparisonError(f"{label} would differ in {differs.sum()} of {differs.size} values")
    old, new = expected[differs].astype(np.float64), actual[differs].astype(np.float64)
    scale = np.maximum(np.abs(old), max(_magnitude(expected), least_scale))
    with np.errstate(all="ignore"):
        difference = float((np.abs(new - old) / scale).max())
    if not difference <= TOLERANCE:  # NaN fails too
        raise ComparisonError(
            f"{label} would differ on random input by {difference:.2g} of the largest value, "
            f"where {TOLERANCE:g} is allowed"
        )
    return difference
