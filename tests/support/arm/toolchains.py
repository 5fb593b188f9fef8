"""The Arm machines, and cross-compiling the driver for them."""

import fcntl
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

# `make` puts CMake and Ninja beside the tests' Python.
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def _output_of(*command):
    environment = os.environ | {"PATH": SEARCH_PATH}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


@dataclass(frozen=True)
class Toolchain:
    isa: str
    processor: str
    triple: str
    debian_architecture: str
    emulator: str
    cpu: str
    """An early core of its kind, so that an instruction which only later ones have is an error."""

    @property
    def compiler(self):
        return f"{self.triple}-gcc"

    def missing_packages(self):
        packages = {
            self.compiler: f"gcc-{self.triple} libc6-dev-{self.debian_architecture}-cross",
            self.emulator: "qemu-user",
            "cmake": "cmake",
            "ninja": "ninja-build",
        }
        return [name for tool, name in packages.items() if not shutil.which(tool, path=SEARCH_PATH)]

    def build_driver(self, folder):
        """Returns the command that starts it. Test processes may share the folder."""
        settings = {
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": self.processor,
            "CMAKE_C_COMPILER": self.compiler,
            "CMAKE_BUILD_TYPE": "Release",
            "CIRCLET_WERROR": "ON",
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        folder.mkdir(exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _output_of("cmake", "-GNinja", "-S", Path(__file__).parent, "-B", folder, *definitions)
            _output_of("cmake", "--build", folder)
        c_library = Path(_output_of(self.compiler, "-print-file-name=libc.so.6"))
        system_root = c_library.resolve().parent.parent
        return [self.emulator, "-cpu", self.cpu, "-L", system_root, folder / "driver"]


TOOLCHAINS = [
    Toolchain("neon", "aarch64", "aarch64-linux-gnu", "arm64", "qemu-aarch64", "cortex-a53"),
    Toolchain("neon32", "armv7l", "arm-linux-gnueabihf", "armhf", "qemu-arm", "cortex-a9"),
]
WITH_DOTS = replace(TOOLCHAINS[0], isa="neondot", cpu="cortex-a76")
"""Only int8 kernels differ there, so few tests need it."""
