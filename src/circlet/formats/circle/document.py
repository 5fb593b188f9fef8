"""What a load keeps of the file, so that a save loses nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from circlet.formats.circle import schema
from circlet.ir import Array, Model, StoredSettings, Tensor
from circlet.ir.mapped_file import Content

Place = tuple[int, int]
"""The index of a subgraph, and of a tensor in it."""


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
    """The tensors, as loaded, of that subgraph and of the decompositions inlined into it."""
    signature: str | None = None
    settings: StoredSettings | None = None
    """Its Circle+ settings, with the operators in order and any that do not exist left out."""
    rebound: Mapping[Place, Tensor] = field(default_factory=dict)
    """Constants that were taken offline or bound since. They count as if loaded so."""

    def tensor_at(self, place: Place) -> Tensor:
        """Of a loaded subgraph."""
        return self.rebound.get(place) or self.loaded[place[0]][place[1]]

    def main_tensors(self) -> list[Tensor]:
        return [self.tensor_at((self.main, i)) for i in range(len(self.loaded[self.main]))]

    @property
    def has_other_subgraphs(self) -> bool:
        """Whether any is still needed once composites are inlined."""
        entry_points = {0, *(entry.subgraphIndex for entry in self.root.signatureDefs or ())}
        return len(self.loaded) < len(self.root.subgraphs) or entry_points != {self.main}

    @property
    def has_inlined(self) -> bool:
        return len(self.loaded) > 1

    @property
    def is_circle(self) -> bool:
        return self.content[4:8] == schema.IDENTIFIERS["circle"]


@dataclass(frozen=True, eq=False)
class TensorOrigin:
    subgraph: int
    index: int
    record: Any
    given_name: str
    """The unique name that the load gave it, which the file's may not have been."""


@dataclass(frozen=True, eq=False)
class NodeOrigin:
    subgraph: int
    record: Any
    op: str
    attrs: dict[str, Any]


def document_of(model: Model) -> Document | None:
    document = model.source.document if model.source else None
    return document if isinstance(document, Document) else None


def has_model_metadata(model: Model) -> bool:
    """Whether the file describes its ends for MediaPipe and the Task Library."""
    document = document_of(model)
    entries = (document.root.metadata if document else None) or ()
    return any(entry.name == b"TFLITE_METADATA" for entry in entries)


def place_of(tensor: Tensor) -> Place | None:
    origin = tensor.origin
    return (origin.subgraph, origin.index) if isinstance(origin, TensorOrigin) else None


def indices(vector: Any) -> list[int]:
    """A vector field of the schema, which may be absent."""
    return [] if vector is None else [int(index) for index in vector]


def text(string: bytes | None) -> str:
    """A string field of the schema, which may be absent or not be UTF-8."""
    return (string or b"").decode(errors="backslashreplace")


def address(array: Array) -> int:
    """Equal for two views of the same place in the file."""
    return int(array.ctypes.data)
