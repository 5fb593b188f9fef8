"""Spelling the operators that draw random numbers as arithmetic on noise, which a caller supplies.

Noise is a tensor that nothing computes and that has no values, like a variable. So no pass folds
it, or merges two draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from circlet.ir import FLOAT32, INT32, Graph, Node, Shape, Tensor, constant
from circlet.ir.tensor import Origin
from circlet.ops.registry import require
from circlet.ops.sampling import Distribution, Sampler, sampler_of
from circlet.ops.tracing import Tracer, infer_shapes, make_node


@dataclass(frozen=True)
class Noise(Origin):
    distribution: Distribution


def noise_in(graph: Graph) -> dict[Tensor, Noise]:
    return {t: t.origin for t in graph.tensors if isinstance(t.origin, Noise)}


def _shape_like(node: Node, sampler: Sampler, before: Graph) -> Shape:
    """Declared shapes may be stale, so it is inferred from the nodes before."""
    if sampler.shaped_by == "attribute":
        return node.output.shape
    like, nodes = node.operands[0], before.nodes
    if sampler.shaped_by == "sizes":
        like = Tensor(node.output.name, node.output.shape)
        nodes = (*nodes, make_node("FILL", [node.operands[0], constant(0, FLOAT32)], [like]))
    needed = Graph(before.inputs, (like,), nodes).pruned()
    shapes, failures = infer_shapes(needed, [tensor.shape for tensor in before.inputs])
    for failed, error in failures.items():
        culprit = node if failed.output is like and sampler.shaped_by == "sizes" else failed
        raise type(error)(f"{culprit.describe()}: {error}")
    return shapes.get(like, like.shape)


def _draws(node: Node) -> int:
    """Of a multinomial, for each row."""
    if len(node.operands) < 2:
        return int(node.attrs.get("sample_size", 1))
    count = node.operands[1].data
    is_known = count is not None and count.size == 1
    require(is_known, f"{node.describe()} needs a constant number of samples")
    assert count is not None
    return int(count.item())


def _spelled(node: Node, sampler: Sampler, shape: Shape) -> Sequence[Node]:
    t, name, attrs = Tracer(), node.output.name, node.attrs

    def noise(*sizes: int) -> Tensor:
        return Tensor(f"{name}/noise", sizes, origin=Noise(sampler.noise))

    # It stands for the operand while shapes are traced.
    given = Tensor(name, shape)
    if sampler.result == "class":
        require(len(shape) == 2, f"{node.describe()} needs rows of logits, not {shape}")
        require(_draws(node) > 0, f"{node.describe()} draws no samples")
        rows = t.op("EXPAND_DIMS", given, t.constant(1, INT32))
        scores = t.op("ADD", rows, noise(shape[0], _draws(node), shape[1]))
        result = t.op("ARG_MAX", scores, t.constant(2, INT32), output_type=INT32)
    elif sampler.result == "flag":
        result = t.op("LESS", noise(*shape), given)
    else:
        shift = attrs.get("mean", attrs.get("low", 0.0))
        scale = (
            attrs.get("scale", 1.0) if sampler.noise == "normal" else attrs.get("high", 1.0) - shift
        )
        scaled = t.op("MUL", noise(*shape), t.constant(scale, FLOAT32))
        result = t.op("ADD", scaled, t.constant(shift, FLOAT32))
    t.add_node("CAST", [result], [node.output], out_data_type=node.output.dtype)
    operands = dict(zip([given], node.operands, strict=False))
    return Graph((), (), tuple(t.nodes)).with_tensors(operands).nodes


def _can_draw(node: Node, sampler: Sampler) -> bool:
    if len(node.outputs) != 1 or not (node.operands or sampler.shaped_by == "attribute"):
        return False
    if sampler.result == "real":
        return node.output.dtype == FLOAT32
    return node.operands[0].dtype == FLOAT32 and node.output.storage.is_word


def with_noise(graph: Graph) -> Graph:
    """The graph itself if it draws nothing. A draw that cannot be spelled stays as it is."""
    if not any(map(sampler_of, graph.nodes)):
        return graph
    nodes: list[Node] = []
    for node in graph.pruned().nodes:
        sampler = sampler_of(node)
        if sampler and _can_draw(node, sampler):
            shape = _shape_like(node, sampler, replace(graph, nodes=tuple(nodes)))
            nodes += _spelled(node, sampler, shape)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
