"""Marks that run a test again on NEON or Helium, under QEMU. See `isa` in conftest.py."""

import pytest

from circlet.kernels import INSTRUCTION_SETS, host_target
from circlet.kernels.library import usable_instruction_sets
from support.arm.cortex_m55 import CortexM55
from support.arm.toolchains import TOOLCHAINS, WITH_DOTS

_USABLE = [INSTRUCTION_SETS[name] for name in usable_instruction_sets()]
HOST_SETS = [isa.name for isa in _USABLE if all(other.base != isa.name for other in _USABLE)]
"""Another set runs all of a base's kernels, but for those in tests/kernels/test_host_int8.py."""
EMULATED = [pytest.param(toolchain, id=f"emulated_{toolchain.isa}") for toolchain in TOOLCHAINS]
HELIUM = pytest.param(CortexM55(), id="emulated_helium")

on_every_isa = pytest.mark.parametrize("isa", [*HOST_SETS, *EMULATED], indirect=True)
on_every_isa_and_helium = pytest.mark.parametrize(
    "isa", [*HOST_SETS, *EMULATED, HELIUM], indirect=True
)
"""For the kernels of which Helium has its own."""
on_every_isa_and_neondot = pytest.mark.parametrize(
    "isa", [*HOST_SETS, *EMULATED, pytest.param(WITH_DOTS, id="emulated_neondot")], indirect=True
)
"""For int8 layers."""


def on_host_and_arm(test):
    """For a test that needs only the best of the host's instruction sets."""
    on_each = pytest.mark.parametrize("isa", [host_target(1).isa.name, *EMULATED], indirect=True)
    return on_each(pytest.mark.usefixtures("isa")(test))
