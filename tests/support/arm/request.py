"""A Program and its batch, in the order in which driver.c reads them."""

import struct

import numpy as np

from circlet.compiler import LoopCall
from circlet.kernels.library import ffi, lib
from circlet.runtime.executable import port_kind
from support.arm.image import Image

NULL = -1
STRIDES = f"int32_t[][{lib.CIRCLET_HOST_OPERANDS}]"


class Request:
    def __init__(self, program, state, workspace, constants):
        self.image = Image()
        self._program = program
        self._fields = bytearray()
        self._bases = {
            ("state", 0): self.image.add_writable(state),
            ("workspace", 0): self.image.add_writable(workspace),
            **{("constant", index): self.image.add(array) for index, array in enumerate(constants)},
        }

    def encode(self, arrays, samples, order, scale, learning_rate, progress):
        self._add_program(arrays)
        self._add(samples, NULL if order is None else self.image.add(order))
        self._fields += struct.pack("<dd", scale, learning_rate)
        if progress == ffi.NULL:
            self._add(NULL)
        else:
            self._add(self.image.add_writable(np.frombuffer(ffi.buffer(progress), np.uint8)))
        return struct.pack("<q", len(self.image.content)) + self.image.content + self._fields

    def _add(self, *integers):
        self._fields += struct.pack(f"<{len(integers)}q", *integers)

    def _offset(self, address, worker=0):
        if address is None:
            return NULL
        base = self._bases[address.region, address.constant]
        return base + address.offset + worker * address.worker_stride

    def _add_program(self, arrays):
        program = self._program
        for calls in (program.prepare, program.gather, program.update):
            self._add_entry(calls)
        self._add(program.workers)
        for worker in range(program.workers):
            self._add_entry(program.body, worker)
            self._add(self._offset(program.accumulate, worker), self._offset(program.fault, worker))
        self._add(len(program.ports))
        for index, port in enumerate(program.ports):
            self._add_port(port, arrays[index] if index < len(arrays) else None)
        self._add(program.micro_batch, program.target.threads, int(program.takes_turns))
        self._add(self._offset(program.gradient_squares), self._offset(program.scalars))

    def _add_entry(self, calls, worker=0):
        self._add(len(calls))
        for at, call in enumerate(calls):
            kernel = call.kernel
            if isinstance(call, LoopCall):
                strides = ffi.new(STRIDES, call.strides(calls[at + 1 :]))
                self._add(NULL, NULL, self.image.add(ffi.buffer(strides)), 0, NULL, 0)
                self._add(kernel.units, call.length)
                continue
            for name in (kernel.isa or self._program.target.isa.name, kernel.kernel):
                self._add(self.image.add(name.encode() + b"\0"))
            # Their fields are all 32 bits wide, so this machine's bytes are also Arm's.
            params = ffi.new(f"{kernel.struct} *", dict(kernel.params))
            self._add(self.image.add(ffi.buffer(params)), len(call.operands))
            self._add(*(self._offset(address, worker) for address in call.operands))
            self._add(self._offset(call.scratch, worker), call.scratch_stride)
            self._add(kernel.units, call.tasks)

    def _add_port(self, port, array):
        self._add(port_kind(port, array), *port.bounds, port.zero_point)
        self._fields += struct.pack("<d", port.scale)
        self._add(port.sample_bytes)
        self._add(self._offset(port.address), port.address.worker_stride)
        if array is None:
            self._add(NULL)
        elif port.kind == "output":
            self._add(self.image.add_writable(array))
        else:
            self._add(self.image.add(array))
