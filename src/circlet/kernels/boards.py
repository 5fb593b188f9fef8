"""The microcontrollers that an export can be for, and the emulated boards that stand for them."""

from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Toolchain:
    prefix: str
    emulator: str
    flags: str
    """For every compilation."""
    semihosting: str
    """For the linker: the C library reaches the host's files."""


@dataclass(frozen=True)
class Region:
    start: int
    size: int


@dataclass(frozen=True)
class Machine:
    """A board of QEMU's."""

    name: str
    flash: Region
    ram: Region
    counter: int = 0
    """The address of a register that counts up through 32 bits. RISC-V has its own."""
    counter_megahertz: int = 1000
    boots_at: int = 0
    options: str = ""


@dataclass(frozen=True)
class Board:
    name: str
    core: str
    toolchain: Toolchain
    flags: str
    machine: Machine
    ram_bytes: int
    flash_bytes: int
    """What a common chip with this core has: the default budgets."""
    has_fpu: bool = False
    isa: str = "generic"
    """A record of c/isa/sets.json."""


ARM = Toolchain("arm-none-eabi-", "qemu-system-arm", "-mthumb", "--specs=rdimon.specs")
RISCV = Toolchain(
    "riscv64-unknown-elf-", "qemu-system-riscv32", "--specs=picolibc.specs", "--oslib=semihost"
)


def _mps2(image: str) -> Machine:
    return Machine(f"mps2-{image}", Region(0, 4 * MIB), Region(0x20000000, 4 * MIB), 0x40028018, 25)


# It has only 512 KiB at 0, so the program lies in its serial flash.
_MPS3 = Machine(
    "mps3-an547", Region(0x28000000, 8 * MIB), Region(0x21000000, 4 * MIB), 0x49302018, 20
)
_VIRT = Machine(
    "virt",
    Region(0x80000000, 64 * MIB),
    Region(0x84000000, 64 * MIB),
    boots_at=0x80000000,
    options="-bios none",
)

_BOARDS = (
    # QEMU's only ARMv6-M board has 16 KiB of RAM, and an M3 runs the same code.
    Board(
        "cortex-m0plus",
        "Cortex-M0+",
        ARM,
        "-mcpu=cortex-m0plus",
        _mps2("an385"),
        ram_bytes=128 * KIB,
        flash_bytes=512 * KIB,
    ),
    Board(
        "cortex-m3",
        "Cortex-M3",
        ARM,
        "-mcpu=cortex-m3",
        _mps2("an385"),
        ram_bytes=128 * KIB,
        flash_bytes=MIB,
    ),
    Board(
        "cortex-m4",
        "Cortex-M4",
        ARM,
        "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16",
        _mps2("an386"),
        ram_bytes=256 * KIB,
        flash_bytes=MIB,
        has_fpu=True,
    ),
    Board(
        "cortex-m7",
        "Cortex-M7",
        ARM,
        "-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-d16",
        _mps2("an500"),
        ram_bytes=512 * KIB,
        flash_bytes=2 * MIB,
        has_fpu=True,
    ),
    Board(
        "cortex-m55",
        "Cortex-M55",
        ARM,
        "-mcpu=cortex-m55 -mfloat-abi=hard",
        _MPS3,
        ram_bytes=MIB,
        flash_bytes=2 * MIB,
        has_fpu=True,
        isa="helium",
    ),
    Board(
        "rv32",
        "RV32IMAC",
        RISCV,
        "-march=rv32imac -mabi=ilp32",
        _VIRT,
        ram_bytes=256 * KIB,
        flash_bytes=2 * MIB,
    ),
)
BOARDS = {board.name: board for board in _BOARDS}
