"""A graph, together with its parameters and the file it came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from circlet.ir.card import Card
from circlet.ir.dtypes import Array
from circlet.ir.graph import Graph
from circlet.ir.storage import HOW_TO_BIND, with_values
from circlet.ir.tensor import Imported, Shape, Tensor, is_stored
from circlet.support.errors import ModelError
from circlet.support.text import first_few


@dataclass(frozen=True)
class StoredSettings:
    """A number that the file leaves at 0 is None."""

    optimizer: str
    """One of sgd and adam."""
    loss: str
    """One of sparse_cross_entropy, cross_entropy and mse."""
    learning_rate: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    epsilon: float | None = None
    from_logits: bool = False
    reduction: str = "mean"
    batch_size: int | None = None
    epochs: int | None = None
    trainable_ops: tuple[int, ...] | None = None
    version: int = 0


@dataclass(frozen=True)
class Cache:
    """A decoder's keys and values, by their names in the file.

    The model has an empty past, and leaves out the inputs that are about it.
    """

    file_inputs: tuple[str, ...]
    file_outputs: tuple[str, ...]
    pasts: frozenset[str]
    switch: str | None
    """The input that says whether there is a past."""
    presents: frozenset[str]
    """The outputs that are the next run's past."""
    with_past: "Callable[[Model], Model] | None" = None
    """Gives the model that takes the pasts as inputs."""


@dataclass(frozen=True, eq=False)
class Source:
    path: str
    format: str
    document: Any
    """The format's own view of the file, from which a save takes all that the graph lacks."""
    package: Any = None
    """The nnpackage that held it."""
    specialize: "Callable[[Model, tuple[Shape, ...]], Graph] | None" = None
    """Gives the graph for other input shapes, where the import itself depends on them."""
    companions: tuple[str, ...] = ()
    """The other files that it was read from: external data, or the members of a package folder."""
    card: Card = field(default_factory=Card)
    """As it was loaded."""
    new_head: Literal["replaced", "added"] | None = None
    """Set once all that the file says of its classes is about another head."""
    kept_classes: int = 0
    """How many of the file's classes a new head begins with."""
    bundle: Any = None
    """The MediaPipe bundle that held it."""
    cache: Cache | None = None
    gives_labels: bool = False
    """Whether its tail looks up a label for each class, such as 3, 7 and 9."""
    tokenizer: str | None = None
    """The tokenizer.json that its data was read with, which may lie anywhere."""


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A loaded model. It never changes: training and rewriting give a new one."""

    graph: Graph
    parameters: Mapping[str, Tensor]
    """The weights that train by default, by name, in the order of their layers."""
    source: Source | None = None
    restructured: bool = False
    """Whether more than the values of weights differs from the source."""
    settings: StoredSettings | None = None
    """Read them through `circle_plus.stored_settings`, which renumbers the operators."""
    card: Card = field(default_factory=Card)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.card.class_names

    @property
    def inputs(self) -> list[Tensor]:
        return list(self.graph.inputs)

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.graph.outputs)

    @property
    def label(self) -> str:
        """How messages refer to the model."""
        return self.source.path if self.source else "the model"

    def with_weights(self, weights: Mapping[Tensor, Array]) -> "Model":
        """An anomaly detector's threshold held only for the old ones."""
        changed = {tensor: with_values(tensor, values) for tensor, values in weights.items()}
        return replace(self.with_tensors(changed), card=replace(self.card, threshold=None))

    def with_tensors(self, changed: Mapping[Tensor, Tensor]) -> "Model":
        """For constants that keep their names, shapes and roles."""
        parameters = {name: changed.get(old, old) for name, old in self.parameters.items()}
        return replace(self, graph=self.graph.with_tensors(changed), parameters=parameters)

    def __repr__(self) -> str:
        count = sum(tensor.size for tensor in self.parameters.values())
        return f"Model({self.inputs} -> {self.outputs}, {count:,} parameters)"


def companions_of(model: Model) -> tuple[str, ...]:
    return model.source.companions if model.source else ()


def files_of(model: Model, is_replaced: bool = False) -> dict[str, tuple[str, ...]]:
    """For `files.check_spares`. Even an output that replaces the model must spare its data."""
    files = {f"data of {model.label}": companions_of(model)}
    if model.source and not is_replaced:
        path, package = model.source.path, model.source.package
        path = model.source.bundle.path if model.source.bundle else path
        files["model"] = (path, f"{path}/{package.model_name}") if package else (path,)
    return files


def check_is_model(value: object) -> None:
    if not isinstance(value, Model):
        raise ModelError(
            f"expected a model, from circlet.load or trainer.model, not a {type(value).__name__}"
        )


def missing_weights(graph: Graph) -> list[Tensor]:
    return [tensor for tensor in graph.tensors if tensor.is_offline]


def require_weights(model: Model) -> None:
    if missing := [tensor.name for tensor in missing_weights(model.graph)]:
        raise ModelError(
            f"{model.label} has no data for its offline weights {first_few(missing)}; {HOW_TO_BIND}"
        )


def taken_offline(tensor: Tensor) -> Tensor:
    origin = Imported(None, stored=True) if is_stored(tensor) else tensor.origin
    return replace(tensor, data=None, master=None, is_offline=True, origin=origin)


def learned_scalars(model: Model) -> frozenset[Tensor]:
    """Parameters and statistics of one element. Unlike other scalars, they can go offline."""
    statistics = [t for t in model.graph.tensors if t.role == "fixed" and is_stored(t)]
    return frozenset(t for t in (*model.parameters.values(), *statistics) if t.size == 1)
