"""The driver for an emulated Cortex-M55. It stands where a Toolchain does."""

import fcntl
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from circlet.kernels import INSTRUCTION_SETS
from circlet.kernels.boards import BOARDS
from circlet.kernels.library import C_SOURCES

HERE, HOST = Path(__file__).parent, C_SOURCES / "host"
BOARD = BOARDS["cortex-m55"]
GCC = "arm-none-eabi-gcc"
LAYOUT = "-Wl,--section-start=.boot=0,-Ttext=0x60001000,-e,reset"


def _run(folder, *command):
    process = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


@dataclass(frozen=True)
class CortexM55:
    compiler: str = GCC
    """For the kernels."""
    optimization: str = "-O2"
    isa: str = "helium"

    def missing_packages(self):
        packages = {
            self.compiler: self.compiler,
            GCC: "gcc-arm-none-eabi libnewlib-arm-none-eabi",
            "qemu-system-arm": "qemu-system-arm",
        }
        return [name for tool, name in packages.items() if not shutil.which(tool)]

    def _compile_kernels(self, folder):
        isa = INSTRUCTION_SETS[self.isa]
        flags = [*BOARD.flags.split(), self.optimization, "-std=c99", "-fno-math-errno"]
        flags += ["-Wall", "-Wextra", "-pedantic", "-Wshadow", "-Werror", f"-I{HOST}"]
        flags += [f'-DCIRCLET_ISA="isa/{isa.name}.h"', f"-DKERNEL_SET={isa.name}"]
        flags += [f"-DCIRCLET_LANES={isa.lanes}", f"-DCIRCLET_REGISTERS={isa.registers}"]
        if self.compiler != GCC:
            newlib = Path(_run(folder, GCC, "-print-file-name=libc.a")).resolve().parent.parent
            flags += [
                "--target=arm-none-eabi",
                "-fshort-enums",
                "-Wno-pass-failed",
                "-isystem",
                newlib / "include",
            ]
        tables = [*HOST.glob("tables/*.c"), HERE / "helium_kernels.c"]
        _run(folder, self.compiler, *flags, "-c", *tables)

    def build_driver(self, folder):
        """Returns the command that starts it. Test processes may share the folder."""
        folder.mkdir(exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "driver").exists():
                self._compile_kernels(folder)
                parts = [HERE / "cortex_m55.c", HERE / "driver.c", *folder.glob("*.o")]
                flags = [*BOARD.flags.split(), "-O1", f"-I{HOST}", "--specs=rdimon.specs", LAYOUT]
                _run(folder, GCC, *flags, "-nostartfiles", *parts, "-lm", "-o", "driver")
        options = "-display none -monitor none -serial none -nic none -semihosting -kernel"
        return ["qemu-system-arm", "-M", BOARD.machine.name, *options.split(), folder / "driver"]
