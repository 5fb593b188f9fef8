"""A Program's kernel calls as constant C tables."""

import itertools
import textwrap
from collections.abc import Sequence

from circlet.compiler import Address, Call, Program
from circlet.export.c_text import plain, struct_initializer
from circlet.export.weights_block import WeightsBlock
from circlet.kernels import constants

LINE_WIDTH = 100


def wrapped(text: str, indent: str = "") -> str:
    lines = textwrap.wrap(text.replace(" = ", "\0=\0"), LINE_WIDTH, subsequent_indent="    ")
    return "\n".join(indent + line.replace("\0", " ") for line in lines)


class Tables:
    def __init__(self, block: WeightsBlock, state_start: int, workspace_start: int) -> None:
        self._block = block
        self._starts = {"state": state_start, "workspace": workspace_start}
        self._params: dict[tuple[str, str], str] = {}
        self._tables: list[str] = []
        self.calls: list[Call] = []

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
        fields = f"kernel_{kernel.kernel}, &{params}, {kernel.units}, {scratch}"
        return wrapped(f"{{{fields}, {{{', '.join(operands)}}}}},", "    ")

    def add(self, name: str, purpose: str, program: Program, calls: Sequence[Call]) -> None:
        lines = [f"/* {purpose} */", f"static const kernel_call {name}[] = {{"]
        for layer, group in itertools.groupby(calls, lambda call: call.layer):
            lines.append(f"    /* {plain(layer)} */")
            lines += [self._row(program, call) for call in group]
        self._tables.append("\n".join([*lines, "    {NULL, NULL, 0, NONE, {NONE}},", "};"]))
        self.calls += calls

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
        return "\n\n".join(["\n".join(params), *self._tables])
