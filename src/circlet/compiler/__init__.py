"""From a graph of primitives to a Program. Start reading at pipeline.py."""

from circlet.compiler.batching import choose_batching
from circlet.compiler.options import Batching, CompileOptions
from circlet.compiler.pipeline import compile_task
from circlet.compiler.program import Address, Call, LoopCall, Port, Program
from circlet.compiler.task import StateLayout, Task, UpdateRule

__all__ = [
    "Address",
    "Batching",
    "Call",
    "CompileOptions",
    "LoopCall",
    "Port",
    "Program",
    "StateLayout",
    "Task",
    "UpdateRule",
    "choose_batching",
    "compile_task",
]
