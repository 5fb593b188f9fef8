"""Models that score each pixel, or each cell of a grid over the picture."""

from circlet.analysis.logits import class_axes
from circlet.analysis.tail import without_tail
from circlet.ir import Graph, Shape


def grid_of(sample: Shape, class_axis: int | None) -> tuple[int, int] | None:
    """The rows and columns, if a sample's scores have just those beside their classes."""
    if len(sample) != 3 or class_axis == -2:
        return None
    rows, columns = sample[1:] if class_axis == -3 else sample[:2]
    return (rows, columns) if min(rows, columns) > 1 else None


def map_size(graph: Graph, shape: Shape | None = None) -> tuple[int, int] | None:
    """Of a segmenter's scores. `shape` is theirs, where the file leaves it open."""
    graph = without_tail(graph)
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        return None
    scores = graph.outputs[0]
    return grid_of((shape or scores.shape)[1:], class_axes(graph).get(scores))
