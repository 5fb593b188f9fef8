"""The compiler, as a list of named stages. Each is a function from one value to the next.

A task and its options decide every value, so any of them can be made again to be printed.
"""

from collections.abc import Callable, Mapping
from typing import Any

from circlet.compiler.graph.fusion import fuse
from circlet.compiler.graph.legalize import legalize
from circlet.compiler.graph.phases import split_phases
from circlet.compiler.graph.repeats import repeat_cheap_results
from circlet.compiler.graph.saved_activations import compact_saved_activations
from circlet.compiler.graph.step import (
    StepGraph,
    append_backward_pass,
    arrange_loops,
    run_in_bands,
    stack_micro_batch,
)
from circlet.compiler.graph.strides import absorb_moves
from circlet.compiler.memory.layout import lay_out
from circlet.compiler.options import CompileOptions
from circlet.compiler.patterns.rewrite import recognize_patterns
from circlet.compiler.printer import stage_text
from circlet.compiler.program import Program
from circlet.compiler.schedule.lowering import lower
from circlet.compiler.schedule.order import order
from circlet.compiler.schedule.recomputation import recompute
from circlet.compiler.task import Task
from circlet.ir import Graph
from circlet.ir.printer import graph_text
from circlet.support.errors import SettingsError

STAGES: Mapping[str, Callable[[Any], Any]] = {
    "patterns": recognize_patterns,  # StepGraph to StepGraph, as are the next eight
    "vmap": stack_micro_batch,
    "loops": arrange_loops,
    "autodiff": append_backward_pass,
    "save": compact_saved_activations,
    "bands": run_in_bands,
    "strides": absorb_moves,
    "repeat": repeat_cheap_results,
    "legalize": legalize,
    "split": split_phases,  # StepGraph to Phases
    "fuse": fuse,
    "lower": lower,  # Phases to Schedule
    "order": order,
    "recompute": recompute,
    "place": lay_out,  # Schedule to Program
}
DUMPS = ("loaded", "primitives", *STAGES)


def run_stages(task: Task, options: CompileOptions, until: str) -> Any:
    """The value after the stage of that name."""
    value = StepGraph(task, options, task.graph)
    for name, stage in STAGES.items():
        value = stage(value)
        if name == until:
            return value
    raise KeyError(until)


def compile_task(task: Task, options: CompileOptions) -> Program:
    program: Program = run_stages(task, options, until="place")
    return program


def dump(loaded: Graph, task: Task, options: CompileOptions, stage: str) -> str:
    """The text of what a stage gives; or of the graph that the task was made from, or its own."""
    if stage not in DUMPS:
        raise SettingsError(f"unknown stage {stage!r}; choose from {', '.join(DUMPS)}")
    if stage in STAGES:
        return stage_text(run_stages(task, options, until=stage))
    return graph_text(loaded if stage == "loaded" else task.graph)
