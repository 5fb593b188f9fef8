"""Which of a Program's calls make some results, and which are left once those are known.

A route runs stretches of the Program's own tables, so it costs no second Program.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from circlet.compiler import Address, Program
from circlet.compiler.program import Effect
from circlet.ir import Tensor


class Step(NamedTuple):
    """Its calls run, and then its results go into the record or come out of it."""

    calls: range
    results: Sequence[tuple[Tensor, Address]] = ()


def _step(effect: Effect, runs: bool, moved: Iterable[Tensor]) -> Step:
    calls = effect.calls if runs else range(effect.calls.stop, effect.calls.stop)
    return Step(calls, [(tensor, effect.writes[tensor]) for tensor in moved])


def route_to(program: Program, results: Collection[Tensor]) -> list[Step] | None:
    """Each is taken as soon as it is there. None if one never lies whole in memory."""
    timed = reversed(list(enumerate(program.effects)))
    first = {tensor: time for time, effect in timed for tensor in effect.writes}
    if not all(tensor in first for tensor in results):
        return None
    wanted: set[Tensor] = set()
    route = []
    for time, effect in reversed(list(enumerate(program.effects))):
        taken = [tensor for tensor in effect.writes if tensor in results and first[tensor] == time]
        if taken or not wanted.isdisjoint(effect.writes):
            wanted.difference_update(effect.writes)
            wanted.update(effect.reads)
            route.append(_step(effect, True, taken))
    return route[::-1]


def route_from(program: Program, results: Collection[Tensor], inputs: int) -> list[Step] | None:
    """Each is put in wherever the Program would compute it, which a budget may make it do twice.

    None if it needs one of its first `inputs` all the same.
    """
    given, *effects = program.effects
    leading, wanted = set(results), set[Tensor]()
    for effect in reversed(effects):
        if not leading.isdisjoint(effect.writes):
            leading.update(effect.reads)
    route = []
    for effect in reversed(effects):
        needed = [tensor for tensor in effect.writes if tensor in wanted]
        wanted.difference_update(needed)
        if leading.isdisjoint(effect.writes) or not all(tensor in results for tensor in needed):
            wanted.update(effect.reads)
            route.append(_step(effect, True, ()))
        elif needed:
            route.append(_step(effect, False, needed))
    needed = [tensor for tensor in list(given.writes)[:inputs] if tensor in wanted]
    if not all(tensor in results for tensor in needed):
        return None
    return [_step(given, False, needed), *reversed(route)]


def joined(route: Iterable[Step]) -> list[Step]:
    """The same in as few steps as may be, each with one result at most."""
    steps: list[Step] = []
    for calls, results in route:
        if steps and not steps[-1].results and (not calls or steps[-1].calls.stop == calls.start):
            earlier = steps.pop().calls
            calls = range(earlier.start, calls.stop) if calls else earlier
        if calls or results:
            steps.append(Step(calls, results[:1]))
            steps += [Step(range(calls.stop, calls.stop), [each]) for each in results[1:]]
    return steps
