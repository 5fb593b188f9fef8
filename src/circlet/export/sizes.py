"""All the RAM and flash that an export needs."""

from dataclasses import replace

from circlet.export.code_size import code_bytes
from circlet.export.firmware import Firmware
from circlet.export.slots import PAGE_BYTES
from circlet.kernels import Target, align
from circlet.training.step.plan import Plan

STACK_BYTES = {"microcontroller": 2048, "helium": 2560, "wide vectors": 24 * 1024}
"""The most that any function of the API takes, also in a debug build."""
LIBRARY_RAM_BYTES = 1152
"""libm sets errno, which in newlib brings a block of the C library's data with it."""
SECTOR_BYTES = 4096
"""A common unit of erasing. Each checkpoint slot takes whole ones."""


def stack_bytes(target: Target, page_bytes: int = PAGE_BYTES) -> int:
    """A checkpoint's page lies on the stack."""
    return _usual_stack_bytes(target) + max(page_bytes - PAGE_BYTES, 0)


def _usual_stack_bytes(target: Target) -> int:
    if target.isa.is_helium:
        return STACK_BYTES["helium"]
    is_small = target.board or target.isa.lanes == 1
    return STACK_BYTES["microcontroller" if is_small else "wide vectors"]


def sized_plan(firmware: Firmware) -> Plan:
    return replace(
        firmware.plan,
        stack_bytes=stack_bytes(firmware.target, firmware.slots.page_bytes),
        library_bytes=LIBRARY_RAM_BYTES,
        flash_weight_bytes=firmware.block.size,
        table_bytes=firmware.table_bytes,
        code_bytes=code_bytes(firmware),
        slot_bytes=align(firmware.checkpoint_bytes, SECTOR_BYTES),
    )
