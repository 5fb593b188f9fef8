"""All the memory of one run as a single block, in which an offset stands for a pointer."""

import numpy as np

from circlet.kernels.call import LINE_BYTES

NAN_BYTE = b"\xff"
GUARD = 4 * LINE_BYTES * NAN_BYTE


class Image:
    def __init__(self):
        self.content = bytearray(GUARD)
        self._writable = []

    def add(self, buffer):
        """Copies in what the run may only read, and returns its offset."""
        offset = len(self.content)
        self.content += buffer.tobytes() if isinstance(buffer, np.ndarray) else bytes(buffer)
        self.content += GUARD + NAN_BYTE * (-len(self.content) % LINE_BYTES)
        return offset

    def add_writable(self, array):
        offset = self.add(array)
        self._writable.append((offset, array))
        return offset

    def write_back(self, after_run):
        """Updates the writable arrays, and checks that no other byte changed."""
        expected = self.content.copy()
        for offset, array in self._writable:
            written = after_run[offset : offset + array.nbytes]
            array[...] = np.frombuffer(written, array.dtype).reshape(array.shape)
            expected[offset : offset + array.nbytes] = written
        is_intact = expected == after_run
        assert is_intact, "a kernel wrote outside the arena and the outputs"
