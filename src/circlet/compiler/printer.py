"""What the compiler's stages give, as text in the manner of a graph's."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from circlet.compiler.graph.phases import FusedNode, Phases, lies_in_file
from circlet.compiler.graph.step import StepGraph
from circlet.compiler.memory.placement import Lifetimes, live_bytes
from circlet.compiler.program import Address, Call, LoopCall, Program
from circlet.compiler.schedule.loops import LoopOp
from circlet.compiler.schedule.lowering import Schedule
from circlet.ir import Tensor
from circlet.ir.printer import Printer, graph_text, type_text, value_text
from circlet.kernels.call import operand_names


def stage_text(value: StepGraph | Phases | Schedule | Program) -> str:
    if isinstance(value, StepGraph):
        return graph_text(value.graph)
    if isinstance(value, Phases):
        return _phases_text(value)
    return _schedule_text(value) if isinstance(value, Schedule) else _program_text(value)


def _print_fused(printer: Printer, fused: FusedNode) -> None:
    node, e = fused
    printer.layer(node.output.name)
    printer.read_all(node.inputs)  # so that they are numbered before the epilogue's operands
    read = {"bias": e.bias, "add": e.addend, "gate": e.gate}
    parts = [f"+{name}({printer.read(tensor)})" for name, tensor in read.items() if tensor]
    if e.bounds:
        parts.append(f"+{'between' if e.gate else 'clamp'}{value_text(e.bounds)}")
    if e.accumulate and node.op != "accumulate":
        parts.append("+accumulate")
    printer.node(replace(node, outputs=fused.outputs), *parts, layer=node.output.name)


def _phases_text(phases: Phases) -> str:
    printer = Printer()
    printer.inputs(phases.step.graph.inputs)
    printer.section("once")
    for node in phases.on_constants:
        printer.node(node)
    for title, nodes in (("each step", phases.on_weights), ("each micro-batch", phases.on_data)):
        printer.section(title)
        for fused in nodes:
            _print_fused(printer, fused)
    printer.outputs(phases.step.graph.outputs)
    return printer.text()


def _print_ops(printer: Printer, lifetimes: Lifetimes) -> None:
    """Each with the bytes that are held while it runs, and the results that it lets go of."""
    live = live_bytes(lifetimes.buffers)
    freed: dict[int, list[Tensor]] = defaultdict(list)
    for buffer, tensor in lifetimes.contents.items():
        if tensor and buffer.size:
            freed[buffer.last].append(tensor)
    holds = {buffer: tensor for tensor, buffer in lifetimes.given.items()}
    done = set()
    for time, op in enumerate(lifetimes.ops):
        printer.layer(op.layer)
        call = f"{op.name}({printer.read_all(op.reads)})"
        result = f"update {printer.read(op.updates)}" if op.updates else ""
        result = result or ", ".join(map(printer.write, op.outputs))
        remarks = ["again"] if op in done else []
        done.add(op)
        for tensor, buffer in lifetimes.outputs[time].items():
            if buffer in holds:
                remarks.append(f"overwrites {printer.read(holds[buffer])}")
            holds[buffer] = tensor
        remarks.append(f"{live[min(time + 1, len(live) - 1)]} B live")
        if freed[time]:
            remarks.append(f"frees {printer.read_all(freed[time])}")
        printer.line("; ".join([f"{result} = {call}", *remarks]))
        if isinstance(op, LoopOp):
            with printer.indented(f"{op.steps} times"):
                for tensor, placement in op.placements.items():
                    printer.line(f"{printer.write(tensor)} lies in {printer.read(placement.whole)}")
                _print_ops(printer, op.body)


def _schedule_text(schedule: Schedule) -> str:
    printer = Printer()
    printer.inputs(schedule.given)
    printer.section("once")
    for node in schedule.on_constants:
        printer.node(node)
    printer.section("each step")
    _print_ops(printer, schedule.prepared_lifetimes())
    printer.section("each micro-batch")
    _print_ops(printer, schedule.lifetimes())
    printer.outputs(map(schedule.root, schedule.step.graph.outputs))
    return printer.text()


def _address_text(address: Address) -> str:
    moves = "".join(f"{stride:+}*i{at}" for at, stride in enumerate(address.strides) if stride)
    if address.region == "constant":
        return f"constant{address.constant}+{address.offset}{moves}"
    return f"{address.region}+{address.offset}{moves}{'*' if address.worker_stride else ''}"


def _print_calls(printer: Printer, calls: Sequence[Call]) -> None:
    remaining = iter(calls)
    for call in remaining:
        printer.layer(call.layer)
        if isinstance(call, LoopCall):
            with printer.indented(f"for i{call.depth} in {call.kernel.units}"):
                _print_calls(printer, list(itertools.islice(remaining, call.length)))
            continue
        named = [
            *zip(operand_names(call.kernel.kernel), call.operands, strict=False),
            ("scratch", call.scratch),
        ]
        operands = ", ".join(f"{name}={_address_text(at)}" for name, at in named if at)
        tasks = f" tasks={call.tasks}" if call.tasks > 1 else ""
        printer.line(f"{call.kernel.kernel}({operands}) units={call.kernel.units}{tasks}")


def _program_text(program: Program) -> str:
    printer = Printer()
    printer.section("program")
    printer.line(f"micro_batch={program.micro_batch} workers={program.workers}")
    printer.line(f"workspace_bytes={program.workspace_bytes}")
    printer.section("constants")
    for index, tensor in enumerate(program.constants.outputs):
        kind = "as stored" if lies_in_file(program.constants, tensor) else "prepared"
        printer.line(f"constant{index}: {type_text(tensor)} {tensor.name!r}, {kind}")
    printer.section("ports")
    for port in program.ports:
        printer.line(f"{port.kind} at {_address_text(port.address)}, {port.sample_bytes} B each")
    entries = {
        "each step": program.prepare,
        "each micro-batch": program.body,
        "gather": program.gather,
        "update": program.update,
    }
    for title, calls in entries.items():
        printer.section(title)
        _print_calls(printer, calls)
    return printer.text()
