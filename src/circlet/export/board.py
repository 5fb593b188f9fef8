"""Putting the example program on an emulated board: its memory, and what fills its templates."""

import logging

from circlet.export.firmware import Firmware
from circlet.export.sizes import sized_plan
from circlet.ir import run_time_bytes
from circlet.ir.model import missing_weights
from circlet.kernels.boards import KIB, Board
from circlet.support.errors import setting
from circlet.support.text import format_bytes
from circlet.training.step.spec import StepSpec

EXAMPLE_RAM, EXAMPLE_FLASH = 16 * KIB, 56 * KIB
"""What the example program takes besides the model, with the stack, its heap and stdio."""

log = logging.getLogger("circlet")


def example_ram_bytes(spec: StepSpec) -> int:
    """Beside the arena. It holds a sample's targets, and a prediction."""
    tasks = spec.planned_tasks()
    targets = tasks.train.graph.inputs[len(spec.model.inputs) :]
    held = [*targets, *spec.predict_within_batch(tasks).graph.outputs]
    return EXAMPLE_RAM + sum(map(run_time_bytes, held))


def _linked_size(needed: int, asked: int | None, default: int, most: int) -> int:
    """The budget if the example fits in that; else the board's size, doubled until it does."""
    if asked and needed <= asked:
        return min(asked, max(most, needed))
    size = default
    while size < needed:
        size *= 2
    return size


def _memory_fields(
    firmware: Firmware, board: Board, memory: int | None, flash: int | None
) -> dict[str, object]:
    plan, machine = sized_plan(firmware), board.machine
    needed_ram = plan.arena_bytes + example_ram_bytes(firmware.spec)
    unbuffered = (a for a in firmware.signature.inputs if a.name not in firmware.buffers.by_name)
    needed_ram += sum(each.count * each.dtype.itemsize for each in unbuffered)
    if missing_weights(firmware.spec.model.graph):
        needed_ram += plan.flash_weight_bytes  # the example reads them from a file
    needed_flash = plan.flash_bytes + EXAMPLE_FLASH
    ram = _linked_size(needed_ram, memory, board.ram_bytes, machine.ram.size)
    flash = _linked_size(needed_flash, flash, board.flash_bytes, machine.flash.size)
    if needed_ram > machine.ram.size or needed_flash - 2 * plan.slot_bytes > machine.flash.size:
        log.warning(
            "The example needs more RAM or flash than QEMU's board has; %s or %s may make it fit",
            setting("memory", ...),
            setting("trainable", ...),
        )
    else:
        log.info(
            "The example, with stdio, links in %s of RAM and %s of flash",
            format_bytes(ram),
            format_bytes(flash),
        )
    return {"board_ram": ram, "board_flash": flash}


def board_fields(
    firmware: Firmware, board: Board, memory: int | None, flash: int | None
) -> dict[str, object]:
    """`memory` and `flash` are the budgets that were given."""
    tools, machine = board.toolchain, board.machine
    return _memory_fields(firmware, board, memory, flash) | {
        "core": board.core,
        "tool_prefix": tools.prefix,
        "core_flags": f"{board.flags} {tools.flags}",
        "semihosting": tools.semihosting,
        "emulator": f"{tools.emulator} -M {machine.name} {machine.options}".strip(),
        "machine": machine.name,
        "counter": f"{machine.counter:#x}",
        "counter_megahertz": machine.counter_megahertz,
        "boots_at": f"{machine.boots_at:#010x}",
        "boot_region": "FLASH" if machine.boots_at == machine.flash.start else "BOOT",
        "flash_start": f"{machine.flash.start:#010x}",
        "ram_start": f"{machine.ram.start:#010x}",
        "most_flash": machine.flash.size >> 20,
        "most_ram": machine.ram.size >> 20,
    }
