"""What an exported step keeps in flash: one block of weights, and its kernel calls as C tables."""

import struct
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from circlet.compiler import Address, Call, LoopCall, Program
from circlet.compiler.constants import ConstantFolder, recipes_of
from circlet.compiler.graph.phases import lies_in_file, stretch_of
from circlet.export.c_text import plain, struct_initializer, wrapped
from circlet.ir import WORD_BYTES, Array, Graph, Tensor, run_time_bytes
from circlet.ir.storage import bytes_of, stored_values
from circlet.kernels import align, constants
from circlet.support.errors import UnsupportedError

HEADER = struct.Struct("<4sI8s8s")
FINGERPRINTS_AT = 8
MAGIC = b"CLTW"
WORDS_PER_LINE = 8
MAX_BYTES = 1 << 30
WORK_PER_SLICE = 64_000
"""In flops and bytes touched, between two calls of the hook."""


def _identities(graph: Graph) -> list[Hashable]:
    """Equal for two constants only if their values are, whatever weights are bound."""
    # Each Program has tables of its own, such as a layer's multipliers. No file can bind those.
    tables = [t for t in graph.tensors if t.origin is None and t.quantization is None]
    values = {t: (t.dtype, t.shape, t.data.tobytes()) for t in tables if t.data is not None}
    recipes = recipes_of(graph, values)
    return [recipes.get(tensor, tensor) for tensor in graph.outputs]


def _identity(constant: Tensor) -> Hashable:
    return _identities(Graph((), (constant,), ()))[0]


class WeightsBlock:
    """The layout follows from shapes, so a skeleton has the same one.

    | magic | the code's tag | the model's two fingerprints | constants | first weights |
    | the features' tag |
    """

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs, self._alignment = programs, programs[0].target.alignment
        self.size = HEADER.size
        self._offsets: dict[Program, list[int]] = {}
        self._placed: dict[Hashable, int] = {}
        self._included: dict[int, Tensor] = {}
        identities = {program: _identities(program.constants) for program in programs}
        wanted = [
            (program.constants, tensor, identity)
            for program in programs
            for tensor, identity in zip(program.constants.outputs, identities[program], strict=True)
        ]
        # Whole weights go first, so that their stretches can lie within them.
        for graph, tensor, identity in sorted(wanted, key=lambda w: w[1] in w[0].producers):
            if identity not in self._placed:
                self._placed[identity] = self._offset_for(graph, tensor)
        for program, own in identities.items():
            self._offsets[program] = [self._placed[identity] for identity in own]

    def _offset_for(self, graph: Graph, tensor: Tensor) -> int:
        whole, start = stretch_of(graph, tensor)
        distance = tensor.storage.run_time_bytes(start)
        if lies_in_file(graph, tensor) and self.holds(whole) and distance % WORD_BYTES == 0:
            return self.include(whole) + distance
        return self.reserve(run_time_bytes(tensor))

    def reserve(self, size: int) -> int:
        start = align(self.size, self._alignment) if size % self._alignment == 0 else self.size
        self.size = start + size
        if self.size > MAX_BYTES:
            raise UnsupportedError(f"an export holds up to 1 GiB of weights, not {self.size:,} B")
        return start

    def holds(self, constant: Tensor) -> bool:
        return _identity(constant) in self._placed

    def include(self, constant: Tensor) -> int:
        """Its offset. One that a Program reads takes no more room."""
        if not self.holds(constant):
            offset = self._placed[_identity(constant)] = self.reserve(run_time_bytes(constant))
            self._included[offset] = constant
        return self._placed[_identity(constant)]

    def offset(self, program: Program, constant: int) -> int:
        return self._offsets[program][constant]

    def content(
        self, code_tag: int, fingerprints: Sequence[bytes], reserved: Iterable[tuple[int, Array]]
    ) -> Array:
        block, folder = np.zeros(self.size, np.uint8), ConstantFolder()
        packed = HEADER.pack(MAGIC, code_tag, fingerprints[0], fingerprints[-1])
        header = np.frombuffer(packed, np.uint8)
        parts = [(0, header), *reserved]
        parts += ((offset, stored_values(tensor)) for offset, tensor in self._included.items())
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


def _slice(call: Call) -> int:
    units, work = call.kernel.units, call.kernel.flops + call.bytes_touched
    return max(min(units * WORK_PER_SLICE // max(work, 1), units), 1)


class Tables:
    def __init__(self, block: WeightsBlock, state_start: int, workspace_start: int) -> None:
        self._block = block
        self._starts = {"state": state_start, "workspace": workspace_start}
        self._params: dict[tuple[str, str], str] = {}
        self._tables: list[str] = []
        self._strides: list[str] = []
        self.calls: list[Call] = []
        self.stride_rows = 0

    def place(self, program: Program, address: Address | None) -> str:
        if address is None:
            return "NONE"
        if address.region == "constant":
            return f"FLASH({self._block.offset(program, address.constant) + address.offset})"
        return f"ARENA({self._starts[address.region] + address.offset})"

    def _row(self, program: Program, call: Call) -> str:
        kernel = call.kernel
        key = (kernel.struct, struct_initializer(kernel.struct, kernel.params))
        params = self._params.setdefault(key, f"{kernel.kernel}_{len(self._params)}")
        operands = [self.place(program, address) for address in call.operands]
        scratch = self.place(program, call.scratch)
        fields = f"kernel_{kernel.kernel}, &{params}, {kernel.units}, {_slice(call)}, {scratch}"
        return wrapped(f"{{{fields}, {{{', '.join(operands)}}}}},", "    ")

    def _loop_row(self, loop: LoopCall, following: Sequence[Call]) -> str:
        name = f"strides_{len(self._strides)}"
        rows = [", ".join(map(str, row or [0])) for row in loop.strides(following) or [[]]]
        values = ", ".join(f"{{{{{row}}}}}" for row in rows)
        self._strides.append(wrapped(f"static const circlet_strides {name}[] = {{{values}}};"))
        self.stride_rows += len(rows)
        fields = f"NULL, {name}, {loop.kernel.units}, 0, {loop.length}"
        return f"    {{{fields}, {{NONE}}}}, /* a loop */"

    def add(self, name: str, purpose: str, program: Program, calls: Sequence[Call]) -> None:
        lines = [f"/* {purpose} */", f"static const kernel_call {name}[] = {{"]
        for at, call in enumerate(calls):
            if at == 0 or call.layer != calls[at - 1].layer:
                lines.append(f"    /* {plain(call.layer)} */")
            if isinstance(call, LoopCall):
                lines.append(self._loop_row(call, calls[at + 1 :]))
            else:
                lines.append(self._row(program, call))
        self._tables.append("\n".join([*lines, "    {NULL, NULL, 0, 0, NONE, {NONE}},", "};"]))
        self.calls += calls

    @property
    def count(self) -> int:
        return len(self._tables)

    @property
    def struct_names(self) -> list[str]:
        return [struct for struct, _ in self._params]

    @property
    def function_bits(self) -> int:
        """One for each function of the map kernel that is used."""
        used = {
            call.kernel.params["function"] for call in self.calls if call.kernel.kernel == "map"
        }
        assert all(function <= constants.CIRCLET_FLOOR_MOD for function in used)
        return sum(1 << function for function in used)

    def text(self) -> str:
        params = [
            wrapped(f"static const {struct} {name} = {values};")
            for (struct, values), name in self._params.items()
        ]
        return "\n\n".join(
            [
                f"#define HAS_LOOPS {int(bool(self._strides))}",
                "\n".join([*params, *self._strides]),
                *self._tables,
            ]
        )
