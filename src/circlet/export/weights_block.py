"""The constants and first weights of an exported step, as one block of bytes for flash.

| magic | the code's tag | the model's two fingerprints | first weights | constants |
"""

import struct
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from circlet.compiler import Program
from circlet.compiler.constants import ConstantFolder, recipes_of
from circlet.ir import Array, Graph, Tensor, run_time_bytes
from circlet.ir.storage import bytes_of
from circlet.kernels import align
from circlet.support.errors import UnsupportedError

HEADER = struct.Struct("<4sI8s8s")
MAGIC = b"CLTW"
WORDS_PER_LINE = 8
MAX_BYTES = 1 << 30


def _identities(constants: Graph) -> list[Hashable]:
    """Equal for two constants only if their values are, whatever weights are bound."""
    recipes = recipes_of(constants)
    return [recipes.get(tensor, tensor) for tensor in constants.outputs]


class WeightsBlock:
    """The layout follows from shapes, so a skeleton has the same one."""

    def __init__(self, programs: Sequence[Program], weight_bytes: int) -> None:
        self._programs = programs
        self.first_weights = align(HEADER.size, programs[0].target.alignment)
        self.size = self.first_weights + weight_bytes
        self._offsets: dict[Program, list[int]] = {}
        placed: dict[Hashable, int] = {}
        for program in programs:
            identities = _identities(program.constants)
            for identity, tensor in zip(identities, program.constants.outputs, strict=True):
                if identity not in placed:
                    placed[identity] = self._add(tensor, program.target.alignment)
            self._offsets[program] = [placed[identity] for identity in identities]
        if self.size > MAX_BYTES:
            raise UnsupportedError(f"an export holds up to 1 GiB of weights, not {self.size:,} B")

    def _add(self, tensor: Tensor, alignment: int) -> int:
        size = run_time_bytes(tensor)
        start = align(self.size, alignment) if size % alignment == 0 else self.size
        self.size = start + size
        return start

    def offset(self, program: Program, constant: int) -> int:
        return self._offsets[program][constant]

    def content(self, code_tag: int, fingerprints: Sequence[bytes], first_weights: Array) -> Array:
        block, folder = np.zeros(self.size, np.uint8), ConstantFolder()
        packed = HEADER.pack(MAGIC, code_tag, fingerprints[0], fingerprints[-1])
        header = np.frombuffer(packed, np.uint8)
        parts = [(0, header), (self.first_weights, first_weights)]
        for program in self._programs:
            parts += zip(self._offsets[program], folder.fold(program.constants), strict=True)
        for offset, values in parts:
            block[offset : offset + values.nbytes] = bytes_of(values)
        return block


def as_c_lines(content: Array) -> Iterator[str]:
    words = content.view("<u4")
    for start in range(0, len(words), WORDS_PER_LINE):
        yield (
            "".join(map("0x{:08x},".format, words[start : start + WORDS_PER_LINE].tolist())) + "\n"
        )
