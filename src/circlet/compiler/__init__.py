"""From a graph of primitives to a Program: batching, autodiff, fusion, lowering and placement."""

from circlet.compiler.memory.layout import compile_task
from circlet.compiler.program import Address, Call, Port, Program
from circlet.compiler.schedule.batching import Batching, choose_batching
from circlet.compiler.task import StateLayout, Task, UpdateRule

__all__ = [
    "Address",
    "Batching",
    "Call",
    "Port",
    "Program",
    "StateLayout",
    "Task",
    "UpdateRule",
    "choose_batching",
    "compile_task",
]
