"""A detector's network as training sees it, whatever its layout: ending in its candidates."""

from circlet.analysis.decoding import in_float, unsquashed
from circlet.analysis.detector import require_detector
from circlet.analysis.tail import CANDIDATES_NAME
from circlet.ir import Graph, Tensor
from circlet.ops.candidates import CANDIDATES
from circlet.ops.tracing import make_node


def with_candidates(graph: Graph) -> Graph:
    """It shares the graph's tensors, and is never saved."""
    detector = require_detector(graph)
    boxes, scores = detector.box_table, detector.score_table
    logits, nodes, _ = unsquashed(graph, scores.tensor)
    inputs = [in_float(boxes.tensor, nodes), logits]
    if detector.anchors:
        inputs.append(in_float(detector.anchors, nodes))
    samples, *sizes = logits.shape
    count, columns = sizes[::-1] if scores.is_transposed else sizes
    table = Tensor(CANDIDATES_NAME, (samples, count, 4 + columns - detector.first_score))
    attrs = {
        "are_transposed": (boxes.is_transposed, scores.is_transposed),
        "form": detector.form,
        "is_y_first": detector.is_y_first,
        "divisors": detector.divisors,
        "first_logit": detector.first_score,
        "scores": detector.scores,
    }
    nodes.append(make_node(CANDIDATES, inputs, [table], attrs))
    return Graph(graph.inputs, (table,), (*graph.nodes, *nodes)).pruned()
