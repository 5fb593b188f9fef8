"""A Program with real addresses: the arena that it lies in, and running it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circlet.compiler import Address, Call, LoopCall, Port, Program
from circlet.ir import FLOAT32, Array
from circlet.kernels.call import aligned_bytes
from circlet.kernels.library import ffi, lib
from circlet.support import limits
from circlet.support.errors import DataError, NumericalError, SettingsError, setting

PORT_KINDS = {
    "floats": lib.CIRCLET_PORT_FLOATS,
    "indices": lib.CIRCLET_PORT_INDICES,
    "bytes": lib.CIRCLET_PORT_BYTES,
    "weights": lib.CIRCLET_PORT_WEIGHTS,
    "output": lib.CIRCLET_PORT_OUTPUT,
    "losses": lib.CIRCLET_PORT_LOSSES,
}

CONTIGUOUS_AND_ALIGNED = 0x101
"""In NumPy's `flags.num`."""


def memory_advice() -> str:
    return f"; set a budget with {setting('memory', ...)}, or train fewer weights or smaller inputs"


def allocate(size: int) -> Array:
    """`size` aligned bytes."""
    limits.check_memory(size, "the arena", SettingsError, memory_advice())
    try:
        return aligned_bytes(size)
    except MemoryError:
        raise SettingsError(f"this machine cannot provide the {size:,} bytes needed") from None


class Arena:
    """The state, which lasts, and one workspace that all Programs take turns in."""

    def __init__(self, state_bytes: int) -> None:
        self.state = allocate(state_bytes)
        self.state.fill(0)
        self.workspace = allocate(0)

    def resize(self, workspace_bytes: int) -> None:
        self.workspace = allocate(0)  # the old one goes first
        self.workspace = allocate(workspace_bytes)


def port_kind(port: Port, array: Array | None) -> int:
    """A port of bytes takes floats too, and quantizes them."""
    takes_reals = port.kind == "bytes" and array is not None and array.dtype == FLOAT32
    return int(lib.CIRCLET_PORT_REALS if takes_reals else PORT_KINDS[port.kind])


class Executable:
    def __init__(self, program: Program, arena: Arena, constants: Sequence[Array]) -> None:
        self.program = program
        self.workspace = arena.workspace
        self._bases = {
            ("state", 0): arena.state.ctypes.data,
            ("workspace", 0): arena.workspace.ctypes.data,
            **{("constant", index): array.ctypes.data for index, array in enumerate(constants)},
        }
        # C holds bare pointers into all of these.
        self._owned: list[Any] = [arena.state, constants]
        self._params: dict[int, Any] = {}

        workers = [
            {
                "body": self._entry(program.body, worker),
                "accumulate": self._pointer(program.accumulate, worker),
                "fault": self._pointer(program.fault, worker),
            }
            for worker in range(program.workers)
        ]
        ports = [
            {
                "kind": PORT_KINDS[port.kind],
                "lowest": port.bounds[0],
                "highest": port.bounds[1],
                "scale": port.scale,
                "zero_point": port.zero_point,
                "rounds_as_onnx": port.rounds_as_onnx,
                "sample_bytes": port.sample_bytes,
                "buffer": self._pointer(port.address),
                "worker_stride": port.address.worker_stride,
            }
            for port in program.ports
        ]
        fields = {
            "prepare": self._entry(program.prepare),
            "gather": self._entry(program.gather),
            "update": self._entry(program.update),
            "workers": self._new("circlet_worker[]", workers),
            "ports": self._new("circlet_port[]", ports),
            "worker_count": program.workers,
            "port_count": len(ports),
            "micro_batch": program.micro_batch,
            "threads": program.target.threads,
            "takes_turns": program.takes_turns,
            "gradient_squares": self._pointer(program.gradient_squares),
            "gradients": self._pointer(program.gradients),
            "scalars": self._pointer(program.scalars),
        }
        self.native = ffi.new("circlet_program *", fields)
        self._ports = [self.native.ports[index] for index in range(len(ports))]
        self._byte_ports = [(i, p) for i, p in enumerate(program.ports) if p.kind == "bytes"]

    def clip_gradients(self, count: int, norm: float) -> None:
        """From now on, the first `count` of them together."""
        self.native.gradient_count, self.native.clip_norm = count, norm

    def release(self) -> None:
        """Let go of the memory. It must not run afterwards."""
        self.native, self.workspace = ffi.NULL, self.workspace[:0].copy()
        self._owned.clear()

    def _new(self, c_type: str, value: Any) -> Any:
        self._owned.append(ffi.new(c_type, value))
        return self._owned[-1]

    def _pointer(self, address: Address | None, worker: int = 0) -> Any:
        if address is None:
            return ffi.NULL
        base = self._bases[address.region, address.constant]
        return ffi.cast("void *", base + address.offset + worker * address.worker_stride)

    def _entry(self, calls: Sequence[Call], worker: int = 0) -> dict[str, Any]:
        bound = [
            self._loop(call, calls[at + 1 :])
            if isinstance(call, LoopCall)
            else self._call(call, worker)
            for at, call in enumerate(calls)
        ]
        return {"calls": self._new("circlet_call[]", bound), "count": len(bound)}

    def _loop(self, loop: LoopCall, following: Sequence[Call]) -> dict[str, Any]:
        strides = self._new(f"int32_t[][{lib.CIRCLET_HOST_OPERANDS}]", loop.strides(following))
        return {"params": strides, "units": loop.kernel.units, "tasks": loop.length}

    def _call(self, call: Call, worker: int) -> dict[str, Any]:
        kernel = call.kernel
        if id(call) not in self._params:
            self._params[id(call)] = ffi.new(f"{kernel.struct} *", dict(kernel.params))
        isa = kernel.isa or self.program.target.isa.name
        function = lib.circlet_find_kernel(isa.encode(), kernel.kernel.encode())
        bounds = [bound for share in call.shares for bound in share]
        assert function, f"there is no {kernel.kernel} kernel for {isa}"
        return {
            "kernel": function,
            "params": self._params[id(call)],
            "operands": [self._pointer(address, worker) for address in call.operands],
            "scratch": self._pointer(call.scratch, worker),
            "scratch_stride": call.scratch_stride,
            "units": kernel.units,
            "tasks": len(call.shares) or call.tasks,
            "shares": self._new("int32_t[]", bounds) if bounds else ffi.NULL,
        }

    def run(
        self,
        arrays: Sequence[Array],
        samples: int,
        order: Array | None = None,
        scale: float = 1.0,
        learning_rate: float = 0.0,
        progress: Any = ffi.NULL,
    ) -> int:
        """Run a batch and return its status. `arrays` go to the first ports; they must be
        contiguous and of the ports' types and sizes, and `order` must index within them."""
        for port, array in zip(self._ports, arrays, strict=False):
            port.array = ffi.from_buffer(array)
        for index, port in self._byte_ports:
            self._ports[index].kind = port_kind(port, arrays[index])
        rows = ffi.NULL if order is None else ffi.from_buffer("int64_t[]", order)
        status: int = lib.circlet_run(self.native, samples, rows, scale, learning_rate, progress)
        return status

    def check(self, status: int, advice: str = "") -> None:
        """Raise the error that a run's status stands for."""
        if status == lib.CIRCLET_BAD_DATA:
            raise DataError("the data holds NaN, infinity or an index out of range")
        if status == lib.CIRCLET_FAULT:
            raise DataError(self._describe_fault())
        if status != lib.CIRCLET_OK:
            is_loss = status == lib.CIRCLET_BAD_LOSS
            raise NumericalError(
                f"{'the loss is' if is_loss else 'a gradient or its update is too large,'} NaN or "
                f"infinite{advice}; check that the data is scaled as the model expects"
            )

    def _describe_fault(self) -> str:
        workers = (self.native.workers[index] for index in range(self.program.workers))
        failed = next(worker for worker in workers if worker.status == lib.CIRCLET_FAULT)
        call = self.program.body[failed.faulty_call]
        if call.kernel.problem:
            return str(call.kernel.problem)
        params = call.kernel.params
        if "rows" in params:
            return f"the data leads to an index outside 0 to {params['rows'] - 1} in {call.layer!r}"
        return (
            f"the data leads to an integer outside {params['lowest']} to {params['highest']}, or "
            f"to a division by zero, in {call.layer!r}"
        )

    @property
    def loss(self) -> float:
        return float(self.native.loss)


class Shortcut:
    """An Executable, and the forms of the arrays that it reads as they are."""

    def __init__(self, executable: Executable, given: Sequence[Array], samples: int) -> None:
        self.executable, self.samples = executable, samples
        self._forms = [(array.shape, array.dtype) for array in given]

    @classmethod
    def find(
        cls, executable: Executable, given: Sequence[Any], taken: Sequence[Array]
    ) -> "Shortcut | None":
        """One exists if checking `given` made no copies."""
        if len(given) != len(taken):
            return None
        for ours, theirs in zip(taken, given, strict=True):
            if (
                type(theirs) is not np.ndarray
                or theirs.dtype != ours.dtype
                or not np.may_share_memory(ours, theirs)
            ):
                return None
        return cls(executable, given, len(taken[0]))

    def fits(self, given: Sequence[Any], arena: Arena) -> bool:
        if len(given) != len(self._forms) or self.executable.workspace is not arena.workspace:
            return False
        for array, (shape, dtype) in zip(given, self._forms, strict=False):
            if type(array) is not np.ndarray or array.shape != shape or array.dtype is not dtype:
                return False
            if array.flags.num & CONTIGUOUS_AND_ALIGNED != CONTIGUOUS_AND_ALIGNED:
                return False
        return True
