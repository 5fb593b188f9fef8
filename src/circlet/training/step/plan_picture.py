"""A picture of a plan's arena over the time of one micro-batch."""

import importlib.util
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from circlet.compiler.memory.placement import Footprint
from circlet.support.errors import OutputError
from circlet.support.files import PathLike, atomic_write

if TYPE_CHECKING:
    from circlet.training.step.plan import Plan


FORMATS = ("png", "svg", "pdf")
COLOURS = {
    "front end": "#9467bd",
    "weights": "#3b5b92",
    "optimizer state": "#8fa9d6",
    "gradients": "#d9822b",
    "activations": "#4a9c6d",
    "scratch": "#b0b0b0",
}
UNITS = (("MiB", 1 << 20), ("KiB", 1 << 10), ("bytes", 1))
Box = tuple[int, int, int, int]
"""The first time, the time after the last, the offset and the size."""


def _boxes(plan: "Plan", footprint: Footprint) -> dict[str, list[Box]]:
    end = max(block.buffer.last for block in footprint.blocks) + 1
    workspace, gradient_bytes = plan.state_bytes, footprint.gradient_bytes
    boxes = defaultdict(list)
    for kind, offset, size in [
        ("front end", 0, plan.front_end_bytes),
        ("weights", plan.front_end_bytes, plan.weight_bytes),
        ("optimizer state", workspace - plan.optimizer_bytes, plan.optimizer_bytes),
        ("gradients", workspace, gradient_bytes),
        ("scratch", workspace + gradient_bytes, footprint.first_worker - gradient_bytes),
    ]:
        if size:
            boxes[kind].append((0, end, offset, size))
    for worker in range(footprint.workers):
        base = workspace + footprint.first_worker + worker * footprint.worker_stride
        for kind, _, buffer in footprint.blocks:
            box = (max(buffer.first, 0), buffer.last + 1, base + buffer.offset, buffer.size)
            boxes[kind].append(box)
    return boxes


def save_picture(path: PathLike, plan: "Plan", footprint: Footprint) -> None:
    extension = Path(path).suffix.lower()[1:]
    if extension not in FORMATS:
        raise OutputError(f"cannot tell which picture to write to {path}: use .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise OutputError(f"{path} needs the matplotlib package: pip install 'circlet[report]'")
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    boxes = _boxes(plan, footprint)
    total = max(offset + size for group in boxes.values() for _, _, offset, size in group)
    unit, divisor = next((name, size) for name, size in UNITS if total >= 4 * size)
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for kind in (kind for kind in reversed(COLOURS) if kind in boxes):
        corners = []
        for start, end, offset, size in boxes[kind]:
            low, high = offset / divisor, (offset + size) / divisor
            corners.append([(start, low), (end, low), (end, high), (start, high)])
        axes.add_collection(
            PolyCollection(
                corners, facecolor=COLOURS[kind], edgecolor="white", linewidth=0.3, label=kind
            )
        )
    axes.set(xlim=(0, boxes["weights"][0][1]), ylim=(0, total / divisor))
    axes.set(xlabel="Operations of one micro-batch, forward and then backward")
    axes.set(ylabel=f"Offset, {unit}", title=f"An arena of {total:,} bytes")
    figure.legend(loc="outside right upper", frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format=extension, dpi=120)
