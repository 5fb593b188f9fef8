"""The tables of `train --profile`."""

from collections import defaultdict
from collections.abc import Sequence

from circlet.cli.output import show_table
from circlet.runtime.profile import KernelTime
from circlet.support.text import format_bytes, show

COSTLIEST_LAYERS = 12
HEADINGS = ("ms", "share", "GFLOP/s", "bytes", "calls")


def _cells(rows: Sequence[KernelTime], total: float) -> tuple[str, ...]:
    seconds = max(sum(row.seconds for row in rows), 1e-12)
    return (
        f"{1e3 * seconds:.3f}",
        f"{seconds / total:.1%}",
        f"{sum(row.flops for row in rows) / seconds / 1e9:.1f}",
        format_bytes(round(sum(row.bytes for row in rows))),
        f"{sum(row.calls for row in rows):.0f}",
    )


def show_profile(rows: Sequence[KernelTime]) -> None:
    total = sum(row.seconds for row in rows)
    by_kernel = defaultdict(list)
    for row in rows:
        by_kernel[row.kernel].append(row)
    kernels = sorted(by_kernel, key=lambda name: -sum(row.seconds for row in by_kernel[name]))
    show(f"A step spends {1e3 * total:.3f} ms in kernels:")
    show_table([(*HEADINGS, "kernel"), *((*_cells(by_kernel[k], total), k) for k in kernels)])
    show("The costliest, by layer:")
    layers = [(*_cells([row], total), row.kernel, row.layer) for row in rows[:COSTLIEST_LAYERS]]
    show_table([(*HEADINGS, "kernel", "layer"), *layers])
