"""What a device checkpoint says of its tensors and classes, so that other firmware can load it."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from circlet.analysis.head import Head, find_head
from circlet.analysis.tail import without_tail
from circlet.formats.checkpoints.snapshot import CheckpointSpec, Origin, fingerprint_of, structure
from circlet.ir import Quantization, Tensor
from circlet.ir.storage import holds_reals, real_part
from circlet.ops import traits_of
from circlet.ops.activation import activation_of
from circlet.support.errors import UnsupportedError

OF_CODES, OF_CLASSES, OF_RANGES = 1, 2, 4
UNNAMED = 0
RANGE_WIDENS = 1
WORD = 2**32


class Record(NamedTuple):
    """A tensor as [outer, rows, inner]. Its first row is the weight's channel `first`."""

    key: int
    type: int
    first: int
    rows: int
    width: int
    inner: int


def keys_of(names: Iterable[str]) -> list[int]:
    """Even, above 0 and all different, also where names repeat."""
    keys, repeats = dict[int, None](), Counter[str]()
    for name in names:
        key = UNNAMED
        while key == UNNAMED or key in keys:
            text = f"{name}\0{repeats[name]}" if repeats[name] else name
            key = zlib.crc32(text.encode(errors="backslashreplace")) & ~1
            repeats[name] += 1
        keys[key] = None
    return list(keys)


def head_digest(class_digests: Iterable[int]) -> int:
    total = 0
    for digest in class_digests:
        total = (total * 31 + digest) % WORD
    return total


def _class_keys(names: Sequence[str]) -> list[int]:
    """Among real names, a class's own index only stands in for the name that it lacks."""
    is_index = [name == str(index) for index, name in enumerate(names)]
    keys = keys_of(names)
    if all(name.isdecimal() for name in names):
        return keys
    return [UNNAMED if stands_in else key for key, stands_in in zip(keys, is_index, strict=True)]


class Catalog:
    """Only the digests need the model's weights."""

    def __init__(self, spec: CheckpointSpec) -> None:
        self.spec = spec
        self._head = self._usable_head()
        constants = self._head.constants if self._head else []
        self._class_axes = {
            each.weight: each.forms[each.weight] % each.weight.rank
            for each in constants
            if each.role != "filler"
        }
        names = spec.model.class_names or ()
        count = self._head.classes if self._head else len(names)
        self.class_keys = _class_keys(names) if len(names) == count else [UNNAMED] * count
        whole = {origin.weight for origin in spec.origins if origin.is_whole}
        self.trains_whole_head = bool(self._head) and whole.issuperset(self._class_axes)

        range_keys = zip(keys_of(spec.range_rows), spec.range_rows.values(), strict=True)
        self.range_keys = [key | RANGE_WIDENS * widens for key, widens in range_keys]
        labels = [origin.label for origin in spec.origins]
        *keys, ranges_key = keys_of([*labels, "activation ranges"])
        self.records = list(map(self._record, keys, spec.trained, spec.origins))
        if spec.ranges:
            self.records.append(Record(ranges_key, OF_RANGES, 0, spec.ranges.shape[0], 2, 2))

    def _usable_head(self) -> Head | None:
        """If each of its weights has one axis of classes, which any share of it is cut along."""
        try:
            head = find_head(self.spec.model, self.spec.model.graph)
        except UnsupportedError:
            return None
        shares = {o.weight: o.axis for o in self.spec.origins if o.is_share}
        for _, weight, forms in head.constants:
            if weight not in forms or not weight.rank:
                return None
            if weight in shares and shares[weight] != forms[weight] % weight.rank:
                return None
        return head

    def _record(self, key: int, tensor: Tensor, origin: Origin) -> Record:
        axis, kind = origin.axis, 0
        if origin.weight in self._class_axes and (origin.is_whole or axis is not None):
            axis, kind = self._class_axes[origin.weight] if origin.is_whole else axis, OF_CLASSES
        if grid := origin.grid:
            axis = grid.axis if axis is None and grid.scale.size > 1 else axis
            kind |= OF_CODES if _has_one_scale_a_row(grid, axis) else 0
        if axis is None:
            return Record(key, kind, 0, 1, tensor.size, tensor.size)
        rows, inner = tensor.shape[axis], math.prod(tensor.shape[axis + 1 :])
        return Record(key, kind, origin.first, rows, tensor.size // rows, inner)

    @cached_property
    def base(self) -> bytes:
        """Of all but the head's weights and size, whatever trains."""
        import hashlib

        graph, head = self.spec.model.graph, self._head
        trunk, ending, others = graph, [], []
        if head:
            trunk = replace(graph, outputs=(head.layer.operands[0],)).pruned()
            nodes = (graph.producers.get(tensor) for tensor in head.axes)
            steps = (node for node in nodes if node and not traits_of(node.op).changes_layout)
            ending = [[node.op, activation_of(node)] for node in steps]
            known = {*trunk.tensors, *(each.weight for each in head.constants)}
            others = [t for t in without_tail(graph).tensors if t not in known and holds_reals(t)]
        constants = (tensor for tensor in (*trunk.tensors, *others) if tensor.is_constant)
        digests = fingerprint_of([structure(trunk), ending], constants)
        return hashlib.sha256("".join(digests).encode()).digest()[:8]

    @cached_property
    def class_digests(self) -> list[int]:
        """Of each class's first values. Without a head, a class can only keep its index."""
        if not self._head:
            return list(range(len(self.class_keys)))
        digests = [0] * self._head.classes
        for weight, axis in self._class_axes.items():
            index = [slice(0, size) for size in weight.shape]
            for row, digest in enumerate(digests):
                index[axis] = slice(row, row + 1)
                digests[row] = zlib.crc32(real_part(weight, (*index, ...)).tobytes(), digest)
        return digests


def _has_one_scale_a_row(grid: Quantization, axis: int | None) -> bool:
    return grid.scale.size == 1 or grid.axis == axis
