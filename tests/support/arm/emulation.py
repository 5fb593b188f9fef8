"""A stand-in for Executable that has its runs made by the emulated driver."""

import contextlib
import struct
import subprocess

from circlet.kernels.library import ffi
from circlet.runtime.executable import Executable
from support.arm.image import NAN_BYTE
from support.arm.request import Request


class Driver:
    """One process serves many runs, since qemu translates the code anew at every start."""

    def __init__(self, isa, command):
        self.isa = isa
        self.requests = 0
        self._command = command
        self._process = None

    def send(self, request):
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
        self.requests += 1
        # If the driver has died, `receive` reports it.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()

    def receive(self, size):
        answer = self._process.stdout.read(size)
        if len(answer) < size:
            raise AssertionError(f"the {self.isa} driver ended with status {self.stop()}")
        return answer

    def receive_numbers(self, layout):
        return struct.unpack(layout, self.receive(struct.calcsize(layout)))

    def stop(self):
        """Returns the exit status. The next request starts a new process."""
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode


class EmulatedExecutable(Executable):
    def __init__(self, driver, program, arena, constants):
        self.program = program
        self.workspace = arena.workspace
        self._owned = []
        self._driver, self._state, self._constants = driver, arena.state, constants
        # Only for the outcome of a run, which `check` and `loss` read from here.
        self._workers = ffi.new("circlet_worker[]", program.workers)
        self.native = ffi.new("circlet_program *", {"workers": self._workers})

    def run(self, arrays, samples, order=None, scale=1.0, learning_rate=0.0, progress=ffi.NULL):
        self.workspace.fill(ord(NAN_BYTE))
        request = Request(self.program, self._state, self.workspace, self._constants)
        self._driver.send(request.encode(arrays, samples, order, scale, learning_rate, progress))

        status, self.native.loss = self._driver.receive_numbers("<qd")
        for worker in self._workers:
            worker.status, worker.faulty_call = self._driver.receive_numbers("<qq")
        request.image.write_back(self._driver.receive(len(request.image.content)))
        return status
