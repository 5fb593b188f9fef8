"""What an export's checkpoints know of its tensors and classes: C tables, and digests in flash."""

import textwrap
from collections.abc import Iterable

import numpy as np

from circlet.export.c_text import LINE_WIDTH, plain
from circlet.export.flash import FINGERPRINTS_AT, WeightsBlock
from circlet.formats.checkpoints import CheckpointSpec, device_image
from circlet.formats.checkpoints.device_catalog import OF_CODES, Catalog
from circlet.ir import WORD_BYTES, Array
from circlet.support.arguments import whole_number
from circlet.support.errors import SettingsError, setting

PAGE_BYTES = device_image.PAGE_BYTES
BASE_BYTES = 8
MAX_PAGE_BYTES = 16 * 1024


def checked_page_bytes(given: object) -> int:
    size = whole_number("page_bytes", given, 1)
    if size > MAX_PAGE_BYTES:
        raise SettingsError(
            f"{setting('page_bytes', size)} is too large: a page lies on the stack, and may have "
            f"up to {MAX_PAGE_BYTES:,} bytes"
        )
    return size


def _words(values: Iterable[int]) -> str:
    """C has no empty arrays."""
    text = ", ".join(f"{value:#x}u" for value in values) or "0"
    return "\n    ".join(textwrap.wrap(text, LINE_WIDTH - 4))


class Slots:
    def __init__(self, spec: CheckpointSpec, block: WeightsBlock, page_bytes: int) -> None:
        """It adds to the `block`, where all that depends on the weights' values belongs."""
        self._catalog, self.page_bytes = Catalog(spec), page_bytes
        self._digests_at = block.reserve(BASE_BYTES + WORD_BYTES * len(self._catalog.class_keys))
        assert self._digests_at % WORD_BYTES == 0
        self.slot_bytes = device_image.slot_bytes(self._catalog, page_bytes)

    @property
    def table_bytes(self) -> int:
        catalog = self._catalog
        keys = len(catalog.class_keys) + len(catalog.range_keys)
        return device_image.RECORD.size * len(catalog.records) + WORD_BYTES * keys

    def digests(self) -> tuple[int, Array]:
        """With their offset in the block."""
        base = np.frombuffer(self._catalog.base, "<u4")
        return self._digests_at, np.array([*base, *self._catalog.class_digests], "<u4")

    def fields(self) -> dict[str, object]:
        catalog, names = self._catalog, self._catalog.spec.model.class_names or ()
        rows = (
            f"    {record.key:#x}u, {', '.join(map(str, record[1:]))}, /* {plain(tensor.name)} */"
            for tensor, record in zip(catalog.spec.stored, catalog.records, strict=True)
        )
        return {
            "checkpoint_bytes": self.slot_bytes,
            "page_bytes": self.page_bytes,
            "slot_records": "\n".join(rows),
            "slot_record_bytes": device_image.record_bytes(catalog),
            "digests_at": (self._digests_at - FINGERPRINTS_AT) // WORD_BYTES,
            "whole_head_flag": device_image.WHOLE_HEAD * catalog.trains_whole_head,
            "writes_codes": int(any(record.type & OF_CODES for record in catalog.records)),
            "class_count": len(catalog.class_keys),
            "names_are_indices": int(all(name == str(i) for i, name in enumerate(names))),
            "class_keys": _words(catalog.class_keys),
            "range_count": len(catalog.range_keys),
            "range_keys": _words(catalog.range_keys),
        }
