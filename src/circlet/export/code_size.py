"""An upper bound on an export's code, from the sizes that tools/measure_code.py found."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

from circlet.export.firmware import Firmware
from circlet.kernels.boards import BOARDS

SIZES_FILE = Path(__file__).with_name("code_sizes.json")
RUNTIMES = {False: "(float runtime)", True: "(int8 runtime)"}
"""The API, the checkpoints, and the library routines that nearly every export needs, by whether
the model has quantized tensors."""
MARGIN = 1.05
"""A compiler inlines a little differently when it sees the kernels together."""
ARGUMENT_BYTES = 384
"""To check an input or a target in each function that takes it, or to hand out an output."""
VECTOR_CODE_BYTES = 512 * 1024
"""All kernels together for a processor with wide vectors, whose libm is shared."""


@functools.cache
def measured_sizes() -> dict[str, dict[str, int]]:
    """By board, and then by kernel."""
    return dict(json.loads(SIZES_FILE.read_bytes()))


def function_key(function: int) -> str:
    """The map kernel has code only for the functions in use."""
    return f"map {function}"


def _bound(firmware: Firmware, sizes: Mapping[str, int]) -> int:
    tables, signature = firmware.tables, firmware.signature
    bits = tables.function_bits
    is_quantized = any(tensor.quantization for tensor in firmware.spec.model.graph.tensors)
    parts = {
        RUNTIMES[is_quantized],
        *(call.kernel.kernel for call in tables.calls if call.kernel.struct),
    }
    parts |= {function_key(bit) for bit in range(bits.bit_length()) if bits >> bit & 1}
    parts |= {each.name for each in firmware.additions}
    # A kernel that has not been measured yet counts as the largest.
    measured = sum(sizes.get(part, max(sizes.values())) for part in parts)
    arguments = len(signature.inputs) + len(signature.targets) + len(signature.outputs)
    arguments += bool(firmware.listening)  # it may have to quantize
    return math.ceil(MARGIN * measured) + ARGUMENT_BYTES * arguments


def code_bytes(firmware: Firmware) -> int:
    """As GCC builds it at -O2. Plain C counts as on the board where it is longest."""
    target = firmware.target
    if target.board:
        return _bound(firmware, measured_sizes()[target.board.name])
    alike = [name for name, board in BOARDS.items() if board.isa == target.isa.name]
    bounds = (_bound(firmware, measured_sizes()[name]) for name in alike)
    return max(bounds, default=VECTOR_CODE_BYTES)
