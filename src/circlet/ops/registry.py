"""The two kinds of operator record, and the tables that hold them."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np

from circlet.ir import FLOAT32, Array, Node, Quantization, Shape, Tensor
from circlet.kernels import KernelCall, Operand, Operands, Target
from circlet.ops.rows import Band, RowsRead, same_rows
from circlet.ops.traits import Traits
from circlet.ops.views import View
from circlet.support.errors import ModelError, UnsupportedError

if TYPE_CHECKING:
    from circlet.ops.builder import Builder

Fusion = Literal["bias", "addend", "clamp", "gate", "accumulate"]
Roots = Mapping[Tensor, Tensor]


@dataclass(frozen=True)
class MemoryPolicy:
    """How much memory may be spent on speed. The default spares none."""

    keeps_copies: bool = True
    """Of weights in the form that kernels like. Else each is made when it is wanted."""
    uses_winograd: bool = True
    panel_bytes: int = 96 * 1024
    """How much of a matrix a product packs at a time."""
    shares_kernels: bool = True
    """Among threads, each of which needs scratch."""
    shares_gradients: bool = False
    """Workers take turns at adding to one set, and so wait for each other."""
    packs_for_loops: bool = True
    """A loop's matrices are packed once before it, and not in each step."""
    fuses_patterns: bool = True
    """Attention and norms have kernels of their own, which take more than they save if tiny."""
    cuts_loops: bool = False
    """Into segments, of which the backward pass computes one at a time again."""
    band_limit: int | None = None
    """The bytes that layers without a gradient should keep to, by running in bands of rows."""


@dataclass(frozen=True)
class Context:
    """What an operator may ask when it chooses kernels."""

    target: Target
    """Its `threads` are those that share this one node."""
    policy: MemoryPolicy = MemoryPolicy()
    frozen: frozenset[Tensor] = frozenset()
    """Tensors that never change: work on them is done once, when weights are bound."""
    reused: frozenset[Tensor] = frozenset()
    """Tensors that several micro-batches read unchanged: work on them is done once per step."""
    steady: frozenset[Tensor] = frozenset()
    """All that do not depend on the data: weights, and what is computed from them alone."""
    rounds: int = 1
    """How many micro-batches each worker runs in a step."""
    outgrows_cache: bool = False
    """A step touches so much that a kernel's operands come from beyond the core's own caches."""
    spares_weights: bool = False
    """The frozen weights are so many that no matrix is copied into a better form."""
    fault: Tensor | None = None
    """The flag that a kernel raises when it meets an impossible integer."""
    shared_calls: dict[Hashable, KernelCall] = field(default_factory=dict, compare=False)
    """Calls without their operands, which layers of one shape need to choose only once."""


@dataclass(frozen=True)
class Epilogue:
    """Where a node's result goes, and the following nodes that its kernel performs on the way."""

    output: Tensor
    bias: Tensor | None = None
    addend: Tensor | None = None
    bounds: tuple[float, float] | None = None
    """Clamp to these; or, with a gate, zero the result where the gate is outside them."""
    gate: Tensor | None = None
    accumulate: Tensor | None = None
    """The run-time flag that makes the kernel add to the output's content."""

    def params(self) -> dict[str, Any]:
        low, high = self.bounds or (0.0, 0.0)
        return {"clamps": int(self.bounds is not None), "low": low, "high": high}

    def plain_operands(self, node: Node, *names: str) -> Operands:
        """For a kernel without an epilogue: the node's inputs under these names, and the output."""
        return dict(zip(names, node.operands, strict=True), out=self.output)

    def operands(self, offset: int = 0) -> Operands:
        """The output and the epilogue's own operands, for a piece that starts at `offset`."""
        out, addend, gate = (
            Operand(tensor, offset) if tensor else None
            for tensor in (self.output, self.addend, self.gate)
        )
        return {
            "out": out,
            "bias": self.bias,
            "addend": addend,
            "gate": gate,
            "accumulate": self.accumulate,
        }


class Primitive:
    """An operator that the compiler knows all about. Nearly all have one output.

    Axes in attributes count from the end, and leading axes are a batch, so that most primitives
    run on a stack of samples as they stand.
    """

    is_view: ClassVar[bool] = False
    """The output is the input's bytes under another shape."""
    in_place: ClassVar[bool] = False
    """The first output may overwrite an input of its size."""
    reads_views: ClassVar[bool] = False
    """Its kernel takes strides, and `takes_views` says which."""
    is_cheap: ClassVar[bool] = False
    """Computing its one output again takes about as long as fetching that from memory."""
    traits: Traits = Traits()
    """Those that analyses of a graph of primitives ask for."""

    def shape(self, node: Node) -> Shape:
        """Check the inputs and give the output's shape. `node.outputs` is still empty."""
        return node.operands[0].shape

    def further_shapes(self, node: Node) -> Sequence[Shape]:
        """Of the outputs after the first. They have its type, and only gradients read them."""
        return ()

    def dtype(self, node: Node) -> np.dtype[Any]:
        for tensor in node.operands:
            if tensor.dtype != FLOAT32:
                raise UnsupportedError(f"{tensor.name!r} is {tensor.dtype}; only float32 runs here")
        return FLOAT32

    def quantization(self, node: Node) -> Quantization | None:
        """The output's. By default, bytes that are only moved keep that of the first input."""
        first = node.operands[0]
        return (
            first.quantization if first.quantization and self.dtype(node) == first.dtype else None
        )

    def evaluate(self, node: Node, *arrays: Array) -> Array:
        """The meaning in NumPy, in the precision of the arrays."""
        raise NotImplementedError

    def evaluate_all(self, node: Node, *arrays: Array) -> Sequence[Array]:
        """For a primitive with further outputs."""
        return [self.evaluate(node, *arrays)]

    def gradient(self, g: "Builder", node: Node, index: int, dy: Tensor) -> Tensor | None:
        """Emit the gradient of input `index` from that of the output. None is a declared stop."""
        raise UnsupportedError(f"{node.describe()} has no gradient")

    def gradients(
        self, g: "Builder", node: Node, indices: Sequence[int], dy: Tensor
    ) -> Iterator[tuple[int, Tensor]]:
        """Each of those inputs that has a gradient, with it. One kernel may give several."""
        for index in indices:
            if (share := self.gradient(g, node, index, dy)) is not None:
                yield index, share

    def vmap(
        self, g: "Builder", node: Node, inputs: Sequence[Tensor], stacked: Sequence[bool]
    ) -> Tensor | None:
        """Emit the node for inputs that, where `stacked`, have a new first axis of samples.

        None means that it cannot be done, and the graph then runs on one sample at a time.
        """
        return None if any(stacked[1:]) else g.emit(node.op, *inputs, **node.attrs)

    def keeps_samples_apart(self, node: Node, samples: int, varies: Sequence[bool]) -> bool:
        """Whether block i of the output depends on block i alone of each input that `varies`,
        when their elements are cut into `samples` equal blocks."""
        return False

    def rows_read(self, node: Node, axis: int) -> RowsRead | None:
        """What a band of the output's rows needs, if they run along that axis from the end.

        None means that it cannot be computed in such bands.
        """
        return same_rows(node, axis) if self.traits.is_elementwise else None

    def band_attrs(self, node: Node, band: Band) -> Mapping[str, Any]:
        """The attributes of the node that computes one band."""
        return node.attrs

    def only_rounds(self, node: Node) -> bool:
        """Whether the output is the first input, on a grid or taken from one."""
        return False

    def can_fault(self, node: Node) -> bool:
        """Whether its kernel needs `Context.fault`."""
        return False

    def takes_views(self, node: Node, views: Sequence[View]) -> bool:
        """Whether its kernel can find its inputs, and then put its outputs, in these places."""
        return False

    def legalize(self, g: "Builder", node: Node, context: Context) -> Tensor | None:
        """Emit the node as others that kernels can run. None keeps it as it is."""
        return None

    def fusions(self, node: Node) -> frozenset[Fusion]:
        """What the node's kernel can do to its result on the way out."""
        return frozenset()

    def lower(self, node: Node, epilogue: Epilogue, context: Context) -> list[KernelCall]:
        raise UnsupportedError(f"{node.describe()} works on constants only")


Decomposition = Callable[..., Tensor | Sequence[Tensor]]


@dataclass(frozen=True)
class Composite(Traits):
    """An operator given as `decompose(builder, *inputs, **attributes)`."""

    decompose: Decomposition

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.decompose).parameters.values())[1:]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The attributes that it reads, with the values that they have when left out."""
        return {p.name: p.default for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    def apply(
        self, g: "Builder", inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        self._check_inputs(inputs)
        # Files carry options that mean nothing to a float computation.
        read = {name: value for name, value in attrs.items() if name in self.defaults}
        result = self.decompose(g, *inputs, **read)
        return (result,) if isinstance(result, Tensor) else tuple(result)

    @cached_property
    def _slots(self) -> list[inspect.Parameter]:
        return [p for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def missing_input(self, inputs: Sequence[Tensor | None]) -> int | None:
        """The place of the first that it needs and lacks."""
        for index, slot in enumerate(self._slots):
            if slot.default is slot.empty and (index >= len(inputs) or inputs[index] is None):
                return index
        return None

    def _check_inputs(self, inputs: Sequence[Tensor | None]) -> None:
        if (index := self.missing_input(inputs)) is not None:
            raise ModelError(f"its input {index} is missing")
        slots = self._slots
        takes_more = any(p.kind is p.VAR_POSITIONAL for p in self._parameters)
        if len(inputs) > len(slots) and not takes_more:
            raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(slots)}")
        more_are_optional = any(
            p.kind is p.VAR_POSITIONAL and p.annotation == Tensor | None for p in self._parameters
        )
        if None in inputs[len(slots) :] and not more_are_optional:
            raise ModelError("one of its inputs is missing")


PRIMITIVES: dict[str, Primitive] = {}
COMPOSITES: dict[str, Composite] = {}
_NO_TRAITS = Traits()

_Class = TypeVar("_Class", bound=type[Primitive])
_Function = TypeVar("_Function", bound=Decomposition)


def primitive(name: str) -> Callable[[_Class], _Class]:
    def register(record: _Class) -> _Class:
        PRIMITIVES[name] = record()
        return record

    return register


def composite(name: str, **traits: Any) -> Callable[[_Function], _Function]:
    """Register an operator. The keywords are the fields of `Traits`."""

    def register(decompose: _Function) -> _Function:
        COMPOSITES[name] = Composite(decompose, **traits)
        return decompose

    return register


def traits_of(op: str) -> Traits:
    """An operator that Circlet does not know has none."""
    return PRIMITIVES[op].traits if op in PRIMITIVES else COMPOSITES.get(op, _NO_TRAITS)


def find_roots(nodes: Iterable[Node]) -> dict[Tensor, Tensor]:
    """For each view, the tensor that owns its bytes."""
    roots: dict[Tensor, Tensor] = {}
    for node in nodes:
        if PRIMITIVES[node.op].is_view:
            roots[node.output] = roots.get(node.operands[0], node.operands[0])
    return roots


def keeps_batch_apart(node: Node, samples: int, varies: Sequence[bool], own_axes: int) -> bool:
    """`keeps_samples_apart`, where the axes before the last `own_axes` broadcast."""
    return all(
        x.rank == node.output.rank > own_axes and x.shape[0] % samples == 0
        for x, is_varying in zip(node.operands, varies, strict=True)
        if is_varying
    )


def operators_with(test: Callable[[Traits], object]) -> tuple[str, ...]:
    return tuple(name for name, record in COMPOSITES.items() if test(record))


def pole_of(node: Node) -> int | None:
    """The index of the real input that must not be 0, or round to it."""
    index = traits_of(node.op).pole
    x = node.inputs[index] if index is not None and index < len(node.inputs) else None
    if x is None or x.is_constant or not (x.dtype.kind == "f" or x.quantization):
        return None
    exponent = node.operands[-1].data if node.op == "POW" else None
    return None if exponent is not None and (exponent >= 1).all() else index


def layer_operands(node: Node) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The data, weights and bias, if the node is a layer with a channel axis and has weights."""
    positions = traits_of(node.op).layer_inputs
    if positions is None:
        return None
    x, weights, bias = (node.inputs[i] if i < len(node.inputs) else None for i in positions)
    return (x, weights, bias if bias and bias.size else None) if x and weights else None


def require(condition: object, problem: str) -> None:
    """Check something that a model file promises."""
    if not condition:
        raise ModelError(problem)


def all_present(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    require(None not in inputs, "one of its inputs is missing")
    return [x for x in inputs if x]
