"""Choosing how a quantized operator runs: in integers, through float32, or simulated.

Results stay bytes whatever trains, and `stand_ins` lead the gradients past them. The exceptions are
simulated: they are float32, with values that lie on their grid. Those are the results of the last
layers and all after them, whose ranges may widen; what learns inside a loop; and all int16 results.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from circlet.analysis.quantized import biased_products, quantized_operands
from circlet.analysis.quantized_lstm import is_integer_lstm
from circlet.ir import FLOAT32, Graph, Node, Quantization, Tensor, has_grid, is_byte, is_wide
from circlet.ops import traits_of
from circlet.ops.builder import Builder
from circlet.ops.quantized import dequantize
from circlet.ops.registry import pole_of
from circlet.ops.tracing import float_twin
from circlet.quant.fixed_point import LARGEST_VALUE, Grid
from circlet.quant.integer.elementwise import as_signed
from circlet.quant.integer.operators import integer_form
from circlet.quant.learning_layer import LearningLayer, takes_integers
from circlet.quant.rounding import bias_scale
from circlet.quant.simulated_lstm import SimulatedLstm
from circlet.quant.simulation import on_own_grid
from circlet.quant.stand_ins import with_stand_in, without_clamp


def _around_pole(
    g: Builder, op: str, reals: Sequence[Tensor | None], attrs: Mapping[str, Any], pole: int
) -> Tensor:
    """A small divisor or variance can round to 0. The result then saturates, and has no slope."""
    x = reals[pole]
    assert x is not None
    is_zero = g.cast(g.emit("EQUAL", x, g.scalar(0)), FLOAT32)
    exact = g.emit(op, *reals, **attrs)
    is_number = g.cast(g.emit("EQUAL", exact, exact), FLOAT32)
    finite = g.clamp(g.keep(exact, is_number), -LARGEST_VALUE, LARGEST_VALUE)
    smooth = g.emit(op, *reals[:pole], g.add(x, is_zero), *reals[pole + 1 :], **attrs)
    return g.emit("straight_through", finite, g.mul(smooth, g.affine(is_zero, -1, 1)))


def _float_attrs(node: Node) -> Mapping[str, Any]:
    return {} if node.op == "QUANTIZE" else node.attrs


@dataclass(frozen=True, eq=False)
class Simulation:
    """The ranges in the state. Any other tensor has the one that its file gives it."""

    ranges: Tensor | None = None
    rows: Mapping[str, int] = field(default_factory=dict)
    """By the name of a tensor."""
    owners: frozenset[str] = frozenset()
    """The tensors with rows of their own. The others share the scale of one of these."""
    widening: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """For each row that training may widen, all the rows that must widen with it."""
    reads_all_rows: bool = False
    """Integer kernels have the file's ranges built in, so with others everything is simulated."""
    changing: frozenset[str] = frozenset()
    """All that depend on a weight in training, so that gradients must pass through them."""
    in_integers: frozenset[str] = frozenset()
    """Those of them that are computed in integers where they can be."""
    inner: frozenset[str] = frozenset()
    """Those of these whose values reach a layer. They stay bytes."""


class Translator:
    def __init__(self, g: Builder, simulation: Simulation) -> None:
        self._g, self._simulation = g, simulation
        self._signed: dict[Tensor, Tensor] = {}
        self._real: dict[Tensor, Tensor] = {}
        self._rearranged: set[Tensor] = set()
        self._learning: dict[Tensor, Tensor] = {}
        """For bytes that depend on a weight in training, the real values that have a gradient."""

    def for_body(self) -> "Translator":
        """What it works out in a loop's body is not there after the loop."""
        simulation = replace(self._simulation, in_integers=frozenset(), inner=frozenset())
        inner = Translator(self._g, simulation)
        inner._signed, inner._real = dict(self._signed), dict(self._real)
        inner._rearranged, inner._learning = set(self._rearranged), dict(self._learning)
        return inner

    def signed(self, x: Tensor) -> Tensor:
        if x not in self._signed:
            self._signed[x] = as_signed(self._g, x) if is_byte(x) else x
        return self._signed[x]

    def with_gradient(self, x: Tensor) -> Tensor:
        """Bytes that need one are given as real values."""
        return self._learning.get(x, x)

    def real(self, x: Tensor) -> Tensor:
        if x.quantization is None or x in self._learning:
            return self.with_gradient(x)
        if x not in self._real:
            # A uint8 weight that an integer kernel reads is kept only in its signed form.
            as_stored = x.is_constant and (x not in self._signed or x.quantization.scale.size > 1)
            self._real[x] = dequantize(self._g, x if as_stored else self.signed(x))
        return self._real[x]

    def _is_frozen(self, x: Tensor | None) -> bool:
        return x is not None and is_byte(x) and (x.is_constant or x in self._rearranged)

    def _rearrange_frozen(self, node: Node, inputs: Sequence[Tensor | None]) -> Tensor:
        """Primitives do not move the axis of scales, so the reals are rearranged on their own."""
        x, *rest = inputs
        assert x is not None
        result = self._g.emit(node.op, x, *rest, **node.attrs)
        self._real[result] = self._g.emit(node.op, self.real(x), *rest, **node.attrs)
        self._rearranged.add(result)
        return result

    def needs_gradient(self, declared: Tensor) -> bool:
        return declared.name in self._simulation.changing

    def _is_simulated(self, x: Tensor, declared: Tensor) -> bool:
        if is_wide(declared) and not declared.is_constant:  # it is float32 in any case
            return self.needs_gradient(declared)
        is_real = self.with_gradient(x).dtype == FLOAT32
        return declared.quantization is not None and is_real and not declared.is_state

    def emit(self, node: Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        if traits_of(node.op).changes_layout and self._is_frozen(inputs[0]):
            return (self._rearrange_frozen(node, inputs),)
        read = [each for each in node.outputs if each.name in self._simulation.inner]
        if read and all(map(is_byte, node.outputs)) and not is_integer_lstm(node):
            return self._in_bytes(node, inputs)
        pairs = [
            (x, declared) for x, declared in zip(inputs, node.inputs, strict=True) if x and declared
        ]
        is_simulated = any(self._is_simulated(x, declared) for x, declared in pairs)
        if not is_simulated and (exact := self._in_integers(node, inputs)):
            return exact
        reals = self._reals(node, inputs)
        results = self.in_float(node, reals, _float_attrs(node))
        if layer := self._learning_layer(node, inputs, reals):
            results = (layer.in_reals(),)
        if is_integer_lstm(node):  # the float operator has served to check the shapes
            results = SimulatedLstm(self._g, node, reals).run()
        if node.op == "QUANTIZE" and node.output.name in self._simulation.changing:
            is_simulated = True
        finished = list(results)
        for index, (result, declared) in enumerate(zip(results, node.outputs, strict=False)):
            if is_byte(declared) and not is_simulated:
                finished[index] = self._g.emit("quantize", result, grid=Grid.of(declared))
            elif has_grid(declared):
                finished[index] = self._simulated(node, result, declared)
        return tuple(finished)

    def _as_bytes(self, x: Tensor | None, declared: Tensor | None) -> Tensor | None:
        """A simulated activation goes back to bytes. Any other input stays as it is."""
        if not (x and declared and x.dtype == FLOAT32 and is_byte(declared)):
            return x
        if declared.name not in self._simulation.inner:
            return x
        steps = self._g.emit("quantize", x, grid=Grid.of(declared))
        self._learning[steps] = x
        return steps

    def _learning_layer(
        self, node: Node, inputs: Sequence[Tensor | None], reals: Sequence[Tensor | None]
    ) -> LearningLayer | None:
        if node.output.name not in self._simulation.in_integers or not takes_integers(node):
            return None
        x = self._as_bytes(inputs[0], node.inputs[0])
        if x is None or not is_byte(x):
            return None
        is_last = node.output.name not in self._simulation.inner
        return LearningLayer.of(self._g, node, self.signed(x), reals, is_last)

    def _in_bytes(self, node: Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        g, inputs = self._g, list(map(self._as_bytes, inputs, node.inputs))
        pairs = zip(inputs, node.inputs, strict=True)
        trains = any(x and own and own.quantization and x.dtype == FLOAT32 for x, own in pairs)
        exact = () if trains else self._in_integers(node, inputs)
        reals, attrs = self._reals(node, inputs), _float_attrs(node)
        # This also checks the operands' shapes, which a layer's own stand-in relies on.
        stand_ins = self.in_float(node, reals, without_clamp(attrs))
        if not exact and (layer := self._learning_layer(node, inputs, reals)):
            exact, stand_ins = (layer.in_bytes(),), (layer.stand_in(),)
        if not exact:
            # Widened apart from the stand-in's inputs, so that the backward pass saves no floats.
            pairs = zip(inputs, reals, strict=True)
            apart = [dequantize(g, x) if x in self._learning and x else real for x, real in pairs]
            results = zip(self.in_float(node, apart, attrs), node.outputs, strict=True)
            exact = tuple(g.emit("quantize", x, grid=Grid.of(declared)) for x, declared in results)
        # A result may be its input, which needs a gradient of its own.
        exact = tuple(g.emit("reshape", x, shape=x.shape) if x in inputs else x for x in exact)
        for declared, steps, stand_in in zip(node.outputs, exact, stand_ins, strict=True):
            self._learning[steps] = with_stand_in(g, node, declared, steps, stand_in)
        return exact

    def in_float(
        self, node: Node, reals: Sequence[Tensor | None], attrs: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        pole = pole_of(node)
        if pole is None or not (
            is_wide(node.output) or node.output.name in self._simulation.changing
        ):
            return self._g.emit_all(node.op, reals, attrs)
        return (_around_pole(self._g, node.op, reals, attrs, pole),)

    def _in_integers(self, node: Node, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        reals = [t for t in (*node.operands, *node.outputs) if t.dtype == FLOAT32]
        form = integer_form(node.op)
        if form is None or reals or not all(map(is_byte, node.outputs)):
            return ()
        # The float operator has the checks.
        twins = [float_twin(x) if x and x.quantization else x for x in inputs]
        if quantized_operands(node):
            twins = [x and Tensor(x.name, x.shape) for x in inputs]
        shadow = Builder(self._g.nodes if any(x and self._g.producer(x) for x in twins) else ())
        shadow.emit_all(node.op, twins, node.attrs)
        is_data = [x is not None and is_byte(x) for x in inputs]
        if not any(is_data[:2]) or (is_integer_lstm(node) and not is_data[0]):
            return ()
        if quantized_operands(node) and not (is_data[0] and self._is_frozen(inputs[1])):
            return ()
        result = form(self._g, node, [x and self.signed(x) for x in inputs])
        return (result,) if isinstance(result, Tensor) else tuple(result or ())

    def _reals(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        products, reals = biased_products(node), []
        for index, given in enumerate(inputs):
            if index in products and given and given is node.inputs[index] and given.is_constant:
                given = replace(given, quantization=bias_scale(*products[index]))
            reals.append(given and self.real(given))
        return reals

    def _simulated(self, node: Node, result: Tensor, declared: Tensor) -> Tensor:
        simulation, name, traits = self._simulation, declared.name, traits_of(node.op)
        if traits.keeps_values and name not in simulation.owners:
            return result
        row = simulation.rows.get(name)
        if row is None:
            return on_own_grid(self._g, result, declared, is_clamp=not traits.output_grid)
        widens = simulation.widening.get(row, ())
        is_clamp = not widens and not traits.output_grid
        attrs = {"row": row, "widens": widens, "is_clamp": is_clamp, "is_wide": is_wide(declared)}
        return self._g.emit("fake_quantize", result, simulation.ranges, **attrs)


def _with_unique_names(graph: Graph) -> Graph:
    taken, renamed = set(), {}
    for number, tensor in enumerate(graph.producers):
        if tensor.name in taken:
            renamed[tensor] = replace(tensor, name=f"{tensor.name}#{number}")
        taken.add(tensor.name)
    return graph.with_tensors(renamed)


def rewritten_with_ranges(
    graph: Graph, simulation: Simulation, rewrite: Callable[[Graph], Graph]
) -> tuple[Graph, Simulation]:
    """Passes rename tensors but hand their `quantization` on, so that object marks each range."""
    marked = {
        tensor: replace(tensor, quantization=replace(tensor.quantization))
        for tensor in graph.producers
        if tensor.quantization and tensor.name in simulation.rows
    }
    names: dict[Quantization | None, str] = {t.quantization: t.name for t in marked.values()}
    graph = rewrite(graph.with_tensors(marked))
    graph = _with_unique_names(graph)
    rows, owners = {}, set()
    for tensor, node in graph.producers.items():
        if name := names.get(tensor.quantization):
            rows[tensor.name] = simulation.rows[name]
            is_first = all(x.quantization is not tensor.quantization for x in node.operands)
            if is_first and name in simulation.owners:
                owners.add(tensor.name)
    return graph, replace(simulation, rows=rows, owners=frozenset(owners))
