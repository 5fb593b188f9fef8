"""The files of kernels that an export for a target may hold."""

from circlet.export.sources import c_sources
from circlet.kernels.library import C_SOURCES
from circlet.kernels.target import export_target


def kernel_files_for(target):
    isa = export_target(target).isa
    names = sorted(path.name for path in C_SOURCES.glob("*.c"))
    if not isa.is_helium:
        names = [name for name in names if not name.startswith("helium_")]
    if not isa.is_application_core:
        names = [name for name in names if "isa/words.h" not in c_sources([name], isa)]
    if isa.lanes > 1:
        names = [name for name in names if "int8_core.h" not in c_sources([name], isa)]
    else:
        names.remove("int8_layer.c")
    return names
