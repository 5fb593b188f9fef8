"""QuantizeLinear and DequantizeLinear around float operators, and their fusion into quantized ones.

Quantizers drop a ReLU where the range after it starts at zero. After a layer or arithmetic the
range alone stands for it, since it may as well be a quantity that was never negative.
Elsewhere the ReLU is put back.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlet.analysis.axes import producer_before_layout
from circlet.formats.onnx import protos
from circlet.formats.onnx.document import Document
from circlet.formats.onnx.emitter import Emitter
from circlet.formats.onnx.integer.forms import DYNAMIC
from circlet.formats.onnx.messages import NodeProto
from circlet.formats.onnx.qdq.dynamic import DynamicRanges
from circlet.formats.onnx.qdq.scales import (
    COPYING_STEPS,
    KEEPING_STEPS,
    QUANTIZE,
    SCALE_TOLERANCE,
    ScaleReader,
    add_scale_users,
    check_is_byte,
    is_qdq,
    same_scales,
    scale_users,
    steps_of,
)
from circlet.ir import FLOAT32, INT32, UINT8, Graph, Node, Quantization, Tensor, constant, is_byte
from circlet.ir.tensor import is_made_by_importer, is_stored
from circlet.ops import traits_of
from circlet.ops.activation import ACTIVATION, CLAMPS, FUSABLE_ACTIVATIONS, activation_of
from circlet.ops.registry import require
from circlet.ops.tracing import make_node
from circlet.quant.fixed_point import real_limits
from circlet.quant.ranges import IMPLIED
from circlet.quant.rounding import bias_scale, carried_scales
from circlet.support.errors import UnsupportedError

Inputs = list[Tensor | None]
Results = Sequence[Tensor | None]
ON_INTEGERS = "it computes on quantized integers without DequantizeLinear"


class QdqTranslator:
    def __init__(self, e: Emitter, document: Document, moved: Mapping[str, Quantization]) -> None:
        """`moved` has the scales that training gave, by the outputs of their nodes."""
        self._e, self._document, self._moved = e, document, moved
        self._scales = ScaleReader(document.proto.graph, document.stored)
        self._in_file: dict[Tensor, Quantization] = {}
        self._reals: dict[Tensor, Tensor] = {}
        self._dynamic = DynamicRanges(e)

    def _real(self, x: Tensor) -> Tensor:
        if x not in self._reals:
            self._reals[x] = self._e.op("DEQUANTIZE", x)
        return self._reals[x]

    def translate(
        self, node: NodeProto, given: Inputs, in_float: Callable[[Inputs], Results]
    ) -> Results:
        """Any node of the main graph. `in_float` translates those of other kinds."""
        if self._dynamic.is_among(given):
            return [self._dynamic.read(node, given)]
        if protos.is_standard(node, "Gather") and self._is_table(given[0]):
            return in_float(given)  # it stays as it lies, and only the rows picked get wider
        inputs = [self._real(x) if x and x.quantization and is_stored(x) else x for x in given]
        x = inputs[0] if inputs else None
        if protos.is_standard(node, DYNAMIC) and x:
            return self._dynamic.quantize(self._e.widened(x))
        if is_qdq(node) and x:
            if node.output[0] in self._document.scale_owners:
                return [x]
            is_quantize = node.op_type == QUANTIZE
            return [self._quantize(node, x) if is_quantize else self._dequantize(node, x)]
        if not any(each and each.quantization for each in inputs):
            return in_float(inputs)
        if x and x.quantization and protos.is_standard(node, "Shape", "Size"):
            return in_float([self._real(x)])
        if protos.is_standard(node, *COPYING_STEPS):
            return [self._copied(node, inputs, in_float)]
        if not (x and x in self._in_file and _may_read_steps(node, x)):
            raise UnsupportedError(ON_INTEGERS)
        is_copy = node.op_type == "Cast"
        results = [self._real(x)] if is_copy else in_float([self._real(x), *inputs[1:]])
        return [result and self._quantized_like(result, x) for result in results]

    def _on_grid_of(self, part: Tensor | None, like: Tensor) -> Tensor:
        """Plain bytes that are constant mean what those beside them do."""
        require(part and part.dtype == like.dtype, "its inputs differ in type")
        assert part
        grid = self._in_file[like]
        if part not in self._in_file and part not in self._e.varying:
            return self._constant(self._e.known(part, "input"), grid)
        if part not in self._in_file or not same_scales(self._in_file[part], grid):
            raise UnsupportedError("it joins quantized integers that have different scales")
        return part

    def _copied(
        self, node: NodeProto, inputs: Inputs, in_float: Callable[[Inputs], Results]
    ) -> Tensor:
        """The result shares its inputs' scale, so training cannot set them apart."""
        count = len(inputs) if node.op_type == "Concat" else 1
        like = next((x for x in inputs[:count] if x in self._in_file), None)
        if like is None or self._in_file[like].scale.size > 1:
            raise UnsupportedError(ON_INTEGERS)
        parts = [self._on_grid_of(part, like) for part in inputs[:count]]
        steps = {self._real(part): part for part in parts}
        start = len(self._e.nodes)
        (result,) = in_float([*map(self._real, parts), *inputs[count:]])
        for each in self._e.nodes[start:]:
            if not steps.keys().isdisjoint(each.inputs):
                if not traits_of(each.op).keeps_values:
                    raise UnsupportedError(ON_INTEGERS)
                steps[each.output] = self._e.repeat_on_steps(each, steps, like)
        if result not in steps:
            raise UnsupportedError(ON_INTEGERS)
        self._in_file[steps[result]] = self._in_file[like]
        return steps[result]

    def _is_table(self, x: Tensor | None) -> bool:
        return x is not None and is_byte(x) and is_stored(x)

    def _quantized_like(self, real: Tensor, model: Tensor) -> Tensor:
        assert model.quantization is not None
        result = self._e.quantize(real, model.dtype, model.quantization)
        self._in_file[result] = self._in_file[model]
        return result

    def _constant(self, values: Any, quantization: Quantization) -> Tensor:
        tensor = self._e.constant(values)
        tensor.quantization = self._in_file[tensor] = quantization
        return tensor

    def _quantize(self, node: NodeProto, x: Tensor) -> Tensor:
        scales = self._scales.read(node)
        assert scales.dtype is not None
        if x.dtype != FLOAT32:
            raise UnsupportedError(f"it quantizes {x.dtype}")
        quantization = scales.for_shape(x.shape)
        if x.data is not None and not is_stored(x):
            return self._constant(steps_of(x.data, quantization, scales.dtype), quantization)
        _check_per_tensor(quantization)
        result = self._e.quantize(x, scales.dtype, self._moved.get(node.output[0], quantization))
        self._in_file[result] = quantization
        add_scale_users(result, node.output[0])
        return result

    def _dequantize(self, node: NodeProto, x: Tensor) -> Tensor:
        scales = self._scales.read(node)
        quantization = scales.for_shape(x.shape)
        is_right_type = scales.dtype is None or scales.dtype == x.dtype
        require(is_right_type, f"its zero point is {scales.dtype}, but its input {x.dtype}")
        if not (x.dtype == INT32 and x.is_constant):
            check_is_byte(x.storage)
        if x.is_constant or (x not in self._in_file and x not in self._e.varying):
            return self._real(self._constant(self._e.known(x, "input"), quantization))
        _check_per_tensor(quantization)
        if x not in self._in_file:
            if not self._is_quantized_input(x):
                raise UnsupportedError("its integers do not come from QuantizeLinear")
            x.quantization = self._in_file[x] = quantization
        if not same_scales(self._in_file[x], quantization):
            raise UnsupportedError("its scale is not the one that its input was quantized with")
        add_scale_users(x, node.output[0])
        return self._e.op("DEQUANTIZE", x)

    def _is_quantized_input(self, x: Tensor) -> bool:
        nodes = self._document.proto.graph.node
        readers = [node for node in nodes if x.name in protos.names_read(node)]
        return x not in self._e.producers and all(map(is_qdq, readers))

    def opaque_output(self, node: NodeProto, x: Tensor) -> Tensor:
        """ONNX infers nothing for onnxruntime's own domain, but these nodes keep the shape."""
        storage = self._scales.output_type(node)
        if storage.numpy is None:
            return Tensor(node.output[0], x.shape, UINT8, packed=storage)
        return Tensor(node.output[0], x.shape, storage.numpy)


def _may_read_steps(node: NodeProto, x: Tensor) -> bool:
    if x.quantization and x.quantization.scale.size > 1:
        return False
    if protos.is_standard(node, "Cast"):
        return bool(protos.attribute(node, "to", 0) == protos.TYPE_CODES[x.dtype])
    return protos.is_standard(node, *KEEPING_STEPS)


def _check_per_tensor(quantization: Quantization) -> None:
    if quantization.scale.size > 1:
        raise UnsupportedError("only weights may have a scale for each channel")


def _same_grid(a: Tensor, b: Tensor) -> bool:
    assert a.quantization and b.quantization
    return a.dtype == b.dtype and same_scales(a.quantization, b.quantization)


def _starts_at_zero(tensor: Tensor) -> bool:
    return not real_limits(tensor)[0].any()


def _implied_activation(tensor: Tensor) -> str:
    if not _starts_at_zero(tensor):
        return "NONE"
    ends_at_six = math.isclose(real_limits(tensor)[1].item(), 6, rel_tol=SCALE_TOLERANCE)
    return "RELU6" if ends_at_six else "RELU"


def _needs_no(activation: str, source: Node) -> bool:
    """Whether the implied activation would add nothing to what `source` does."""
    if source.op in FUSABLE_ACTIVATIONS:
        return source.op == activation
    return traits_of(source.op).is_never_negative


def _keeps_steps(node: Node) -> bool:
    """Whether it can run on the integers of its first input, which alone is real."""
    traits = traits_of(node.op)
    if traits.copies:
        return traits.movement not in ("join", "repeat")
    has_fill_value = len(node.operands) > 2
    return traits.keeps_values and traits.integer_form is not None and not has_fill_value


def _without_repeats(graph: Graph) -> Graph:
    """A quantizer may give each reader of a value a pair of nodes of its own."""
    repeats: dict[Tensor, Tensor] = {}
    for readers in graph.consumers.values():
        results = [n.output for n in readers if n.op == "QUANTIZE"]
        for result in results:
            first = next(other for other in results if _same_grid(other, result))
            if first is not result and result not in graph.outputs:
                repeats[result] = first
                add_scale_users(first, *scale_users(result))
    nodes = tuple(node for node in graph.nodes if node.output not in repeats)
    return replace(graph, nodes=nodes).with_tensors(repeats)


class _Fuser:
    """Adds quantized nodes beside the float ones, of which those that nothing reads go later."""

    def __init__(self, graph: Graph, unique_name: Callable[[str], str]) -> None:
        self._graph, self._unique_name = graph, unique_name
        self._varying = graph.downstream_of(graph.inputs)
        self._steps: dict[Tensor, Tensor] = {}
        """For a float tensor, the quantized one that holds exactly its values."""
        self._results: dict[Tensor, Tensor] = {}
        """What stands for the output of a QUANTIZE."""
        self.nodes: list[Node] = []

    def visit(self, node: Node) -> None:
        if node.op == "QUANTIZE":
            self._visit_quantize(node)
            return
        inputs = tuple(x and self._results.get(x, x) for x in node.inputs)
        self.nodes.append(replace(node, inputs=inputs))
        if node.op == "DEQUANTIZE" and inputs[0] and inputs[0].quantization:
            self._steps[node.output] = inputs[0]
        elif inputs and inputs[0] in self._steps:
            self._move_steps(node, self._steps[node.operands[0]])

    def _tensor(self, name: str, real: Tensor, grid: Tensor) -> Tensor:
        unique = self._unique_name(name)
        return Tensor(unique, real.shape, grid.dtype, quantization=grid.quantization)

    def _add(self, op: str, inputs: Sequence[Tensor | None], out: Tensor, **attrs: object) -> None:
        self.nodes.append(make_node(op, inputs, [out], attrs))

    def _is_padding_for_maxima(self, node: Node, x: Tensor) -> bool:
        """Whether zeros do as well as its minus infinity."""
        if node.op != "PADV2" or node.operands[2].data != -math.inf:
            return False
        reader = self._graph.sole_consumer(node.output)
        return reader is not None and reader.op == "MAX_POOL_2D" and _starts_at_zero(x)

    def _move_steps(self, node: Node, x: Tensor) -> None:
        is_weight = node.output not in self._varying
        if not is_byte(x) or (is_weight and not traits_of(node.op).changes_layout):
            return
        if self._is_padding_for_maxima(node, x):
            node = replace(node, op="PAD", inputs=node.inputs[:2], attrs={})
        if not _keeps_steps(node):
            return
        outputs = tuple(self._tensor(f"{t.name}/quantized", t, x) for t in node.outputs)
        moved = replace(node, inputs=(x, *node.inputs[1:]), outputs=outputs)
        if is_weight:
            moved.output.quantization = carried_scales(moved, x.quantization)
        if moved.output.quantization:
            self.nodes.append(moved)
            self._steps.update(zip(node.outputs, outputs, strict=True))

    def _visit_quantize(self, node: Node) -> None:
        real, wanted = node.operands[0], node.output
        steps, is_output = self._steps.get(real), wanted in self._graph.outputs
        result = None
        if real in self._varying:
            result = steps if steps and _same_grid(steps, wanted) else self._fused(real, wanted)
        if result is None:
            self._keep_in_float(node)
            return
        if is_output:  # it needs a tensor of its own
            shape = constant(wanted.shape, INT32, self._unique_name(f"{wanted.name}/shape"))
            self._add("RESHAPE", [result, shape], wanted, new_shape=wanted.shape)
        else:
            self._results[wanted] = result
            add_scale_users(result, *scale_users(wanted))

    def _keep_in_float(self, node: Node) -> None:
        real, activation = node.operands[0], _implied_activation(node.output)
        source = producer_before_layout(self._graph, real)
        if source and not _needs_no(activation, source) and activation != "NONE":
            clamped = Tensor(self._unique_name(f"{node.output.name}/{activation}"), real.shape)
            self._add(activation, [real], clamped)
            real = clamped
        self.nodes.append(replace(node, inputs=(real,)))

    def _private_producer(self, real: Tensor) -> Node | None:
        return self._graph.producers.get(real) if self._graph.sole_consumer(real) else None

    def _fused(self, real: Tensor, grid: Tensor) -> Tensor | None:
        """The values on that grid, computed in integers from quantized tensors."""
        moves: list[Node] = []
        clamp = None
        while real not in self._steps and (node := self._private_producer(real)):
            if traits_of(node.op).changes_layout or node.op == "MAX_POOL_2D":
                # They commute with rounding and clamps.
                moves.append(node)
            elif node.op in CLAMPS and clamp is None:
                clamp = node.op
            else:
                break
            real = node.operands[0]
        # Ranges go by this name, which does not depend on the input's shape as reshapes do.
        result = self._tensor(f"{grid.name}/steps", real, grid)
        if not self._compute(real, result, clamp):
            return None
        for node in reversed(moves):
            x, result = result, self._tensor(f"{node.output.name}/quantized", node.output, grid)
            self._add(node.op, [x, *node.inputs[1:]], result, **node.attrs)
        return result

    def _requantize(self, x: Tensor, out: Tensor, clamp: str | None = None) -> None:
        implied = "NONE" if _starts_at_zero(x) else _implied_activation(out)
        self._add(clamp or ("QUANTIZE" if implied == "NONE" else implied), [x], out)

    def _compute(self, real: Tensor, out: Tensor, clamp: str | None) -> bool:
        if real in self._steps:
            self._requantize(self._steps[real], out, clamp)
            return True
        node = self._private_producer(real)
        if node is None or not node.operands or activation_of(node) != "NONE":
            return False
        if (form := traits_of(node.op).integer_form) in ("layer", "arithmetic"):
            is_layer = form == "layer"
            inputs = self._layer_inputs(node) if is_layer else self._plain_steps(node.operands)
            if not inputs or clamp not in (None, *FUSABLE_ACTIVATIONS):
                return False
            attrs = {ACTIVATION: clamp} if clamp else {IMPLIED: _implied_activation(out)}
            self._add(node.op, inputs, out, **{**node.attrs, **attrs})
            return True
        if node.op == "CONCATENATION":
            return self._concatenate(node, out, clamp)
        data = self._plain_steps(node.operands[:1])
        if clamp or not data or not _has_integer_form(node, data[0], out):
            return False
        self._add(node.op, [*data, *node.inputs[1:]], out, **node.attrs)
        return True

    def _plain_steps(self, reals: Sequence[Tensor]) -> list[Tensor]:
        """Empty, unless each is bytes with one scale."""
        found = [self._steps[real] for real in reals if real in self._steps]
        plain = [
            t for t in found if is_byte(t) and t.quantization and t.quantization.scale.size < 2
        ]
        return plain if len(plain) == len(reals) else []

    def _layer_inputs(self, node: Node) -> list[Tensor]:
        data, filters, *rest = node.operands
        found, weights = self._plain_steps([data]), self._steps.get(filters)
        if not found or weights is None or not is_byte(weights) or filters in self._varying:
            return []
        scales, axis = weights.quantization, traits_of(node.op).channel_axis
        if scales is None or (scales.scale.size > 1 and scales.axis != axis):
            return []
        if not rest or (is_made_by_importer(rest[0]) and not np.any(rest[0].data)):
            return [*found, weights]
        bias = self._steps.get(rest[0])
        if bias is None or not self._is_bias_for(bias, rest[0], found[0], weights):
            return []
        return [*found, weights, bias]

    def _is_bias_for(self, bias: Tensor, real: Tensor, x: Tensor, weights: Tensor) -> bool:
        own, needed = bias.quantization, bias_scale(x, weights).scale
        is_private = self._graph.sole_consumer(bias) and self._graph.sole_consumer(real)
        if not own or bias.dtype != INT32 or own.zero_point.any() or not is_private:
            return False
        return own.scale.size == needed.size and np.allclose(own.scale, needed, SCALE_TOLERANCE, 0)

    def _concatenate(self, node: Node, out: Tensor, clamp: str | None) -> bool:
        """Runtimes join only bytes that have the scale of the result."""
        parts = self._plain_steps(node.operands)
        if not parts or not self._varying.issuperset(node.operands):
            return False
        for index, part in enumerate(parts):
            if clamp or not _same_grid(part, out):
                parts[index] = self._tensor(f"{out.name}/{index}", part, out)
                self._requantize(part, parts[index], clamp)
        self._add(node.op, parts, out, **node.attrs)
        return True


def _has_integer_form(node: Node, x: Tensor, out: Tensor) -> bool:
    if node.op == "AVERAGE_POOL_2D":
        return _same_grid(x, out)
    traits = traits_of(node.op)
    if traits.integer_form not in ("table", "mean"):
        return False
    # These have no fused activation to hold a dropped ReLU.
    keeps_sign = traits.keeps_nonnegative and _starts_at_zero(x)
    return not _starts_at_zero(out) or traits.is_never_negative or keeps_sign


def fuse_quantized(graph: Graph, unique_name: Callable[[str], str]) -> Graph:
    if not any(node.op == "QUANTIZE" for node in graph.nodes):
        return graph
    graph = _without_repeats(graph)
    fuser = _Fuser(graph, unique_name)
    for node in graph.nodes:
        fuser.visit(node)
    return replace(graph, nodes=tuple(fuser.nodes)).pruned()
