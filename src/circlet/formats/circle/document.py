"""What a load keeps of the file, with its signatures, so that none is lost."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from circlet.formats.pieces import IDENTIFIERS
from circlet.ir import Array, Graph, Model, Node, StoredSettings, Tensor
from circlet.ir.blocks import Content
from circlet.ir.tensor import Origin
from circlet.support.errors import SettingsError, setting

Place = tuple[int, int]
"""The index of a subgraph, and of a tensor in it."""

log = logging.getLogger("circlet")


class Variable(NamedTuple):
    """A resource variable's nodes, as the file has them."""

    handle: Node
    read: Node | None
    assign: Node | None
    weight: Place | None
    """For one that is never assigned: where the initializing subgraph has its values."""


class Resources(NamedTuple):
    """What a load took out of a graph with resource variables."""

    calls: tuple[Node, ...]
    initializers: tuple[int, ...]
    """The subgraphs that those call once."""
    variables: Mapping[tuple[str, str], Variable]


class Flow(NamedTuple):
    """What a load took out of a graph with loops or branches."""

    graph: Graph
    """With its WHILE and IF."""
    subgraphs: Mapping[int, Graph]
    """Those that they call."""
    numbers: frozenset[int]
    """Of those, and of the decompositions in them."""
    places: tuple[int, ...]
    """For each node of the translation, that of `graph` which it came from."""
    fits_any_shapes: bool
    """Whether the translation holds for all the inputs that the file takes."""


@dataclass(frozen=True, eq=False)
class Document:
    content: Content
    root: Any
    """The unpacked Model table. Its arrays are views of `content`."""
    buffers: list[Array | None]
    """Each buffer's bytes, wherever in the file they lie."""
    main: int
    """The subgraph that the model's graph was read from."""
    loaded: Mapping[int, list[Tensor]]
    """The tensors, as loaded, of that subgraph and of those that were inlined into it."""
    signature: str | None = None
    settings: StoredSettings | None = None
    """Its Circle+ settings, with the operators in order and any that do not exist left out."""
    rebound: Mapping[Place, Tensor] = field(default_factory=dict)
    """Constants that were taken offline or bound since. They count as if loaded so."""
    data_files: Mapping[str, int] = field(default_factory=dict)
    """The size of each file that holds external buffers, by its path."""
    resources: Resources | None = None
    flow: Flow | None = None

    @property
    def initializers(self) -> tuple[int, ...]:
        """They are among the loaded subgraphs, but stay in the file."""
        return self.resources.initializers if self.resources else ()

    def tensor_at(self, place: Place) -> Tensor:
        """Of a loaded subgraph."""
        return self.rebound.get(place) or self.loaded[place[0]][place[1]]

    def main_tensors(self) -> list[Tensor]:
        return [self.tensor_at((self.main, i)) for i in range(len(self.loaded[self.main]))]

    @property
    def has_other_subgraphs(self) -> bool:
        """Whether any is still needed once composites, loops and branches are inlined."""
        entry_points = {0, *(entry.subgraphIndex for entry in self.root.signatureDefs or ())}
        absorbed = len(self.loaded) - len(self.initializers)
        return absorbed < len(self.root.subgraphs) or entry_points != {self.main}

    @property
    def has_inlined(self) -> bool:
        """Of composites."""
        called = len(self.flow.numbers) if self.flow else 0
        return len(self.loaded) > 1 + len(self.initializers) + called

    @property
    def is_circle(self) -> bool:
        return self.content[4:8] == IDENTIFIERS["circle"]


@dataclass(frozen=True, eq=False)
class TensorOrigin(Origin):
    subgraph: int
    index: int
    record: Any
    given_name: str
    """The unique name that the load gave it, which the file's may not have been."""

    @property
    def place(self) -> Place:
        return self.subgraph, self.index


@dataclass(frozen=True, eq=False)
class NodeOrigin(Origin):
    subgraph: int
    record: Any
    op: str
    attrs: dict[str, Any]


def document_of(model: Model) -> Document | None:
    document = model.source.document if model.source else None
    return document if isinstance(document, Document) else None


def origin_of(tensor: Tensor) -> TensorOrigin:
    """Of a tensor that is known to come from the file."""
    assert isinstance(tensor.origin, TensorOrigin)
    return tensor.origin


def place_of(tensor: Tensor) -> Place | None:
    return tensor.origin.place if isinstance(tensor.origin, TensorOrigin) else None


def indices(vector: Any) -> list[int]:
    """A vector field of the schema, which may be absent."""
    return [] if vector is None else [int(index) for index in vector]


def text(string: bytes | None) -> str:
    """A string field of the schema, which may be absent or not be UTF-8."""
    return (string or b"").decode(errors="backslashreplace")


def address(array: Array) -> int:
    """Equal for two views of the same place in the file."""
    return int(array.ctypes.data)


def _subgraphs_by_key(root: Any) -> dict[str, int]:
    return {text(entry.signatureKey): entry.subgraphIndex for entry in root.signatureDefs or ()}


def choose_subgraph(root: Any, key: str | None, path: str) -> tuple[int, str | None]:
    """The subgraph to load, and its signature's key if it has one."""
    subgraphs = _subgraphs_by_key(root)
    listed = ", ".join(map(repr, subgraphs)) or "none"
    if key is not None:
        if key not in subgraphs:
            raise SettingsError(f"{path} has no signature {key!r}; it has {listed}")
        return subgraphs[key], key
    key = next((name for name, index in subgraphs.items() if index == 0), None)
    if len(subgraphs) > 1:
        log.warning(
            "%s has the signatures %s; using %s. Choose with %s",
            path,
            listed,
            "its first subgraph" if key is None else repr(key),
            setting("signature", ...),
        )
    return 0, key


def signatures_of(model: Model) -> tuple[list[str], str | None]:
    """The keys in the model's file, and the one that was loaded."""
    document = document_of(model)
    return (list(_subgraphs_by_key(document.root)), document.signature) if document else ([], None)


def renumbered_signatures(document: Document, main: Any, kept: Mapping[int, int]) -> list[Any]:
    """The source's signatures, pointing into the rewritten subgraph `main`.

    `kept` gives the new index of each tensor that is still there.
    """
    old = document.root.subgraphs[document.main]
    signatures = copy.deepcopy(document.root.signatureDefs or [])
    for signature in (s for s in signatures if s.subgraphIndex == document.main):
        for end in ("inputs", "outputs"):
            # A new head may leave fewer outputs.
            before, after = indices(getattr(old, end)), getattr(main, end)
            moved = {index: new for index, new in kept.items() if index not in before[len(after) :]}
            moved.update(zip(before, after, strict=False))
            entries = [
                entry for entry in getattr(signature, end) or () if entry.tensorIndex in moved
            ]
            for entry in entries:
                entry.tensorIndex = moved[entry.tensorIndex]
            setattr(signature, end, entries)
    return signatures
