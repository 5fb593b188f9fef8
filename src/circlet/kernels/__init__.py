"""The C kernels, and the plain data that describes calls to them."""

from circlet.kernels.call import (
    Axis,
    KernelCall,
    Operand,
    Operands,
    coalesce,
    pieces,
    strides_of,
)
from circlet.kernels.library import lib as constants
from circlet.kernels.parts import align, even_part, most_that_fit
from circlet.kernels.target import INSTRUCTION_SETS, InstructionSet, Target, host_target

__all__ = [
    "INSTRUCTION_SETS",
    "Axis",
    "InstructionSet",
    "KernelCall",
    "Operand",
    "Operands",
    "Target",
    "align",
    "coalesce",
    "constants",
    "even_part",
    "host_target",
    "most_that_fit",
    "pieces",
    "strides_of",
]
