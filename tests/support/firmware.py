"""Building and running exported C."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest

import circlet
from circlet.kernels.boards import BOARDS

STRICT = "-Wall -Wextra -pedantic -Werror"
SANITIZED = f"-O0 {STRICT} -fsanitize=address,undefined -fno-sanitize-recover=all"
PACKAGES = {
    "clang": "clang libclang-rt-dev",
    "g++": "g++",
    "arm-none-eabi-gcc": "gcc-arm-none-eabi libnewlib-arm-none-eabi",
    "qemu-system-arm": "qemu-system-arm",
    "riscv64-unknown-elf-gcc": "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf",
    "qemu-system-riscv32": "qemu-system-misc",
    "aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu libc6-dev-arm64-cross",
    "qemu-aarch64": "qemu-user",
}
TOOLS = {
    **{n: (f"{b.toolchain.prefix}gcc", b.toolchain.emulator) for n, b in BOARDS.items()},
    "aarch64": ("aarch64-linux-gnu-gcc", "qemu-aarch64"),
}
(
    OK,
    BAD_ARGUMENT,
    BAD_WEIGHTS,
    BAD_INPUT,
    BAD_TARGET,
    BAD_LOSS,
    BAD_GRADIENT,
    EMPTY_BATCH,
    NO_CHECKPOINT,
    OTHER_MODEL,
    FLASH_ERROR,
    SLOTS_OVERLAP,
    CANCELLED,
    NO_TRIAL,
    NEEDS_RESTORE,
    SATURATED,
    NOT_LOADED,
) = range(17)
ON_TRIAL, WITHOUT_MOMENTS = 1, 2
PAGE = 256


def require(*tools):
    if missing := [PACKAGES.get(tool, tool) for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"to test exported C, run: apt-get install {' '.join(missing)}")


def call(folder, *command):
    result = subprocess.run(
        list(map(str, command)), cwd=folder, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:4000]
    return result.stdout


def make(folder, *arguments, flags=f"-O2 {STRICT}"):
    return call(folder, "make", "-s", f"CFLAGS={flags}", *arguments)


def figure(output, label):
    return float(re.search(rf"{label}: ([\d.]+)", output)[1])


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE)]


def macros(folder, name):
    text = (folder / f"{name}.h").read_text()
    return {k: int(v) for k, v in re.findall(rf"#define {name.upper()}_(\w+) (\d+)\b", text)}


def host_losses(trainer, x, y, together=1):
    """Of the steps that the example program makes in its first epoch."""
    x, y = (arrays if isinstance(arrays, list) else [arrays] for arrays in (x, y))
    order, size = np.arange(len(x[0])), trainer.settings.batch_size
    if together == 1:
        np.random.default_rng(0).shuffle(order)
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    return [trainer.step([a[rows] for a in x], [a[rows] for a in y]) for rows in batches]


def assert_follows_host(model, x, y, folder, target, *arguments, flags=SANITIZED, **settings):
    """Returns what the example program printed."""
    require(*TOOLS.get(target, ()))
    if target in TOOLS:
        flags = f"-O2 {STRICT}"
    plan = circlet.export_c(model, folder, target=target, name="net", data=(x, y), **settings)
    stated = macros(folder, "net")
    assert stated["ARENA_BYTES"] == plan.arena_bytes
    output = make(folder, "run", "EPOCHS=1", *arguments, flags=flags)
    settings = {name: settings[name] for name in settings.keys() - {"memory", "flash"}}
    trainer = circlet.Trainer(model, threads=1, **settings)
    trainer.fit(x, y, epochs=0)
    expected = host_losses(trainer, x, y, stated["SAMPLES_PER_CALL"])
    assert 3 <= len(expected) <= 10
    np.testing.assert_allclose(losses_in(output), expected, rtol=1e-4, atol=1e-7)
    return output


def _argument(value):
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    if isinstance(value, float):
        return ctypes.c_float(value)
    return ctypes.c_ssize_t(int(value)) if isinstance(value, int | np.integer) else value


class Library:
    """An export as a shared library."""

    def __init__(self, model, folder, target="generic", level="-O1", **settings):
        self.model, self.folder, self.settings = model, folder, settings
        self.plan = circlet.export_c(model, folder, target=target, name="net", **settings)
        sources = sorted(path.name for path in folder.glob("net*.c"))
        flags = f"-std=c99 {level} -fno-strict-aliasing {STRICT} -shared -fPIC -o net.so".split()
        call(folder, "cc", *flags, *sources, "-lm")
        self.code, self.macros = ctypes.CDLL(str(folder / "net.so")), macros(folder, "net")
        self.code.net_tensor_name.restype = ctypes.c_char_p
        self.code.net_tensor_size.restype = ctypes.c_size_t

    def trainer(self):
        return circlet.Trainer(self.model, **self.settings)

    def started(self, weights=None):
        device = Device(self)
        weights = weights or self.folder / "net_weights.bin"
        device.block = np.fromfile(weights, np.uint32)
        assert device.init(device.block) == OK
        return device


class Device:
    """An arena. Its methods are the C functions."""

    def __init__(self, library):
        self.library = library
        self.arena = np.full(library.plan.arena_bytes, 0xFF, np.uint8)

    def __getattr__(self, name):
        function = getattr(self.library.code, f"net_{name}")
        return lambda *arguments: function(*map(_argument, (self.arena, *arguments)))

    def tensors(self, part=0):
        code, values = self.library.code, {}
        for index in range(self.library.macros["TENSORS"]):
            array = np.empty(code.net_tensor_size(index), np.float32)
            assert self.read(part, index, 0, array.size, array) == OK
            values[code.net_tensor_name(index).decode()] = array
        return values

    def state(self):
        parts = range(1 + self.library.macros["MOMENTS"])
        return self.step(), [a.tobytes() for part in parts for a in self.tensors(part).values()]

    def take(self, trainer):
        """The trainer's whole state."""
        state = trainer.get_optimizer_state()
        weights = trainer.get_weights() | {k: state.pop(k) for k in ["ranges"] if k in state}
        assert self.set_step(state.pop("step")) == OK
        for part, arrays in enumerate([weights, *state.values()]):
            for index, array in enumerate(arrays.values()):
                assert self.write(part, index, 0, array.size, np.ascontiguousarray(array)) == OK

    def learn(self, x, y):
        """One step; returns its mean loss."""
        losses = np.zeros((len(x), 1), np.float32)
        for sample, target, loss in zip(x, y, losses, strict=True):
            assert self.add_sample(sample, target, loss) == OK
        assert self.update() == OK
        return losses.mean()


TRANSFER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p
)
ERASE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)


class Callbacks(ctypes.Structure):
    _fields_ = (("read", TRANSFER), ("write", TRANSFER), ("erase", ERASE), ("c", ctypes.c_void_p))


class Flash:
    """NOR flash: a write only clears bits. The power fails within write or erase number `cut`."""

    def __init__(self, slots, cut=None, tear=None):
        self.slots, self.cut, self.tear, self.changes = np.array(slots, np.uint8), cut, tear, 0
        self.unreadable = lambda slot, offset: False
        self._callbacks = Callbacks(TRANSFER(self._read), TRANSFER(self._write), ERASE(self._erase))
        self._as_parameter_ = ctypes.pointer(self._callbacks)

    @classmethod
    def blank(cls, library):
        return cls(np.full((2, library.macros["CHECKPOINT_BYTES"]), 0xFF))

    @classmethod
    def holding(cls, library, path):
        """With that file in slot 0."""
        flash, image = cls.blank(library), np.fromfile(path, np.uint8)
        flash.slots[0, : image.size] = image
        return flash

    def _read(self, _, slot, offset, page):
        content = self._from_start(slot)[offset : offset + PAGE].tobytes()
        if self.unreadable(slot, offset) or len(content) < PAGE:
            return 1
        ctypes.memmove(page, content, PAGE)
        return 0

    def _from_start(self, slot):
        return self.slots[slot]

    def _change(self, part, result):
        self.changes += 1
        if self.cut is None or self.changes < self.cut:
            part[:] = result
            return 0
        if self.changes == self.cut:
            done = self.tear(part.size)
            part[:] = part & ~done | result & done
        return 1

    def _write(self, _, slot, offset, page):
        part = self.slots[slot][offset : offset + PAGE]
        return self._change(part, part & np.frombuffer(ctypes.string_at(page, PAGE), np.uint8))

    def _erase(self, _, slot):
        return self._change(self.slots[slot], np.uint8(0xFF))


class SectorFlash(Flash):
    """Slots at these addresses of one chip. An erase clears each sector that a slot touches."""

    def __init__(self, library, starts, sector, room=0):
        super().__init__([])
        self.starts, self.sector, size = starts, sector, library.macros["CHECKPOINT_BYTES"]
        self.chip = np.full(room or max(starts) + size + sector, 0xFF, np.uint8)
        self.slots = [self.chip[start : start + size] for start in starts]

    def _from_start(self, slot):
        return self.chip[self.starts[slot] :]

    def _erase(self, _, slot):
        start, end = self.starts[slot], self.starts[slot] + len(self.slots[slot])
        part = self.chip[start - start % self.sector : end + -end % self.sector]
        return self._change(part, np.uint8(0xFF))
