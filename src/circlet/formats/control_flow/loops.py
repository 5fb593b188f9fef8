"""Loops whose number of steps follows from constants and shapes.

A loop becomes one scan if its steps are all alike. Otherwise it is unrolled, and each step then
has the values of its counters, and may have shapes of its own.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from circlet.formats.control_flow.body import AnyStep, Step, TracedBody
from circlet.formats.control_flow.schedule import Schedule
from circlet.ir import Tensor
from circlet.ops.registry import require
from circlet.ops.tracing import Tracer
from circlet.support import limits
from circlet.support.errors import ModelError, UnsupportedError

MAX_UNROLLED_STEPS = 1_000

Body = Callable[[list[Tensor], AnyStep | None], Step]
"""Emits one step from the carries. It is called once with an `AnyStep`, and then, if the loop is
unrolled after all, for each step with None. What it emits and nothing needs is pruned later."""


class _TooLongError(UnsupportedError):
    """Unrolling would not help."""


def counted_loop(
    t: Tracer,
    body: Body,
    initial: Sequence[Tensor],
    most: Tensor | None = None,
    enters: Tensor | None = None,
    kept: Collection[int] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries, and the results of all steps along a new first axis.

    The loop ends after `most` steps, or after one that does not go on. It takes none unless
    `enters` holds. `kept` lists the carries that the body passes on as they are, such as weights;
    the body always gets those themselves.
    """
    bound = None if most is None else max(int(_known(t, most)), 0)
    if enters is not None and not _known(t, enters):
        bound = 0
    limits.check_count(t.loop_depth + 1, limits.MAX_LOOP_DEPTH, "or more loops within each other")
    t.loop_depth += 1
    try:
        return _scanned_or_unrolled(t, body, initial, bound, kept)
    finally:
        t.loop_depth -= 1


def _scanned_or_unrolled(
    t: Tracer, body: Body, initial: Sequence[Tensor], bound: int | None, kept: Collection[int]
) -> tuple[list[Tensor], list[Tensor]]:
    if bound == 0:
        return list(initial), _no_results(t, body, initial, kept)
    steps, reason = None, "what it carries is not a tensor"
    try:
        if not any(x.packed for i, x in enumerate(initial) if i not in kept):
            step, any_step = _traced(t, body, initial, kept)
            traced = TracedBody(any_step, step)
            steps = _count(traced.schedule, step.goes_on, bound)
            # Layers are found by their weights, so each needs nodes of its own.
            if steps > MAX_UNROLLED_STEPS or (steps > 1 and not traced.picks_weights()):
                return traced.scan(initial, steps)
    except _TooLongError as error:
        raise UnsupportedError(str(error)) from None
    except ModelError as error:
        reason = str(error)
    return _unrolled(t, body, initial, bound, steps, reason)


def _known(t: Tracer, tensor: Tensor) -> float:
    require(tensor.size == 1, f"its count or condition has the shape {tensor.shape}")
    value = t.value(tensor)
    if value is None:
        t.check_not_offline(tensor)
        raise UnsupportedError(
            "its number of steps depends on the data; it must follow from constants and shapes"
        )
    number: float = value.item()
    return number


def _traced(
    t: Tracer, body: Body, initial: Sequence[Tensor], kept: Collection[int]
) -> tuple[Step, AnyStep]:
    any_step = AnyStep(t, initial, kept)
    carries = [any_step.placeholders.get(i, x) for i, x in enumerate(initial)]
    return body(carries, any_step), any_step


def _no_results(
    t: Tracer, body: Body, initial: Sequence[Tensor], kept: Collection[int]
) -> list[Tensor]:
    step, _ = _traced(t, body, initial, kept)
    return [t.constant(np.zeros((0, *x.shape), x.dtype)) for x in step.results]


def _count(schedule: Schedule, goes_on: Tensor | None, bound: int | None) -> int:
    if goes_on is not None:
        if goes_on.size != 1 or not schedule.knows(goes_on):
            raise UnsupportedError("its condition does not follow from plain counters")
        for horizon in (MAX_UNROLLED_STEPS, limits.MAX_STEPS):
            looked_at = horizon if bound is None else min(bound, horizon)
            stops = np.flatnonzero(np.logical_not(schedule.table(goes_on, looked_at)))
            if stops.size:
                return int(stops[0]) + 1
    if bound is None or bound > limits.MAX_STEPS:
        raise _TooLongError(f"it takes more steps than the limit of {limits.MAX_STEPS:,}")
    return bound


def _unrolled(
    t: Tracer,
    body: Body,
    carries: Sequence[Tensor],
    bound: int | None,
    steps: int | None,
    reason: str,
) -> tuple[list[Tensor], list[Tensor]]:
    """`steps` is the count, if it has been found, and `reason` says why the loop is no scan."""
    rows, before = [], len(t.nodes)
    while True:
        carries, results, goes_on = body(list(carries), None)
        rows.append(results)
        if len(rows) == bound or (goes_on is not None and not _known(t, goes_on)):
            break
        if max(len(rows) + 1, steps or 0) > MAX_UNROLLED_STEPS:
            raise UnsupportedError(
                f"it must be unrolled, because {reason}, and it takes more steps than the limit "
                f"of {MAX_UNROLLED_STEPS:,} for that"
            )
        expected = before + (len(t.nodes) - before) // len(rows) * (steps or len(rows))
        limits.check_count(expected, limits.MAX_OPERATORS, "operators or more")
    columns = zip(*rows, strict=True)
    return list(carries), [t.op("PACK", *each, values_count=len(each), axis=0) for each in columns]
