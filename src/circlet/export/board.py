"""What fills the templates that put the example program on an emulated board."""

from circlet.kernels.boards import Board


def board_fields(board: Board) -> dict[str, object]:
    tools, machine = board.toolchain, board.machine
    return {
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
