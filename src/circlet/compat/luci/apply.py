"""Running the rewrites of a set of flags until none applies."""

from collections.abc import Collection, Mapping

from circlet.compat.luci import opaque
from circlet.compat.luci.flags import LAST_REWRITES, RESOLVERS, REWRITES, Rewrite
from circlet.ir import Model
from circlet.ops import COMPOSITES
from circlet.ops.layers import with_graph
from circlet.passes.editor import Editor
from circlet.passes.optimize import rewrite
from circlet.passes.registry import Pass

DEAD_CODE = Pass("dead-code", "", Editor.remove_dead_nodes)


def _passes(rewrites: Mapping[str, Rewrite], flags: Collection[str]) -> list[Pass]:
    return [Pass(flag, "", run) for flag, run in rewrites.items() if flag in flags]


def _resolved(model: Model, flags: Collection[str]) -> Model:
    graph = opaque.resolve(model.graph, [how for flag, how in RESOLVERS.items() if flag in flags])
    return model if graph is model.graph else with_graph(model, graph)


def apply_flags(model: Model, flags: Collection[str], format_name: str) -> Model:
    """The order of the flags makes no difference, as in ONE."""
    passes = [DEAD_CODE, *_passes(REWRITES, flags)]
    nhwc = ("nchw_to_nhwc_input_shape" in flags, "nchw_to_nhwc_output_shape" in flags)
    model = rewrite(
        _resolved(model, flags), passes, *nhwc, format_name=format_name, allowed=COMPOSITES
    )
    # Folding may give an opaque operator the constant inputs that it needs.
    while (resolved := _resolved(model, flags)) is not model:
        model = rewrite(resolved, passes, format_name=format_name, allowed=COMPOSITES)
    if last := _passes(LAST_REWRITES, flags):
        model = rewrite(model, last, format_name=format_name, allowed=COMPOSITES)
    return model
