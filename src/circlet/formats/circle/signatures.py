"""A file's named entry points, each of which runs one subgraph."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from circlet.errors import SettingsError
from circlet.formats.circle.document import Document, document_of, indices, text
from circlet.ir import Model

log = logging.getLogger("circlet")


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
            "%s has the signatures %s; using %s. Choose with --signature, or signature= in Python",
            path,
            listed,
            "its first subgraph" if key is None else repr(key),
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
