"""Optimizing a model, and checking the result as it will be written."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from circlet import formats
from circlet.formats import circle
from circlet.formats.circle.document import document_of
from circlet.ir import Model
from circlet.passes import optimize as unchecked
from circlet.support.errors import OutputError, UnsupportedError
from circlet.support.files import PathLike, check_writable
from circlet.tools import comparison
from circlet.tools.comparison import Comparison

log = logging.getLogger("circlet")

Names = Sequence[str] | str | None


def optimize(
    model: Model,
    *,
    only: Names = None,
    skip: Names = None,
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
    format: str | None = None,
    compare: bool = True,
) -> Model:
    """A model with the same results and less work.

    `only` and `skip` name passes. With `nhwc_inputs` or `nhwc_outputs`, those of four axes change
    from NCHW to NHWC. `format` is the one that the model will be saved in; by default its own.
    With `compare`, both models run on random input, and a difference raises ComparisonError.
    """
    result = unchecked.optimize(
        model,
        only=only,
        skip=skip,
        nhwc_inputs=nhwc_inputs,
        nhwc_outputs=nhwc_outputs,
        format=format,
    )
    if compare and result is not model:
        is_circle = model.source and model.source.format == "circle"
        try:
            written, _ = as_written(result, format or ("circle" if is_circle else "tflite"))
        except (UnsupportedError, OutputError):
            written = result  # it cannot be saved so, but may well be run or trained
        found = comparison.compare(model, written, nhwc_inputs, nhwc_outputs)
        if found.reason:
            log.warning("%s", found.describe())
    return result


def as_written(model: Model, format_name: str) -> tuple[Model, bytes]:
    """The model encoded and read back, and the file's content."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)  # the real save says the same
    try:
        content = circle.encode(model, format_name)
    finally:
        log.removeFilter(drop)
    document = document_of(model)
    return circle.read(content, model.label, document.signature if document else None), content


@dataclass(frozen=True)
class Contents:
    operators: dict[str, int]
    bytes: int


@dataclass(frozen=True)
class Optimized:
    model: Model
    """As it was written."""
    before: Contents
    after: Contents
    comparison: Comparison

    def as_json(self) -> dict[str, Any]:
        found = {"compared": self.comparison.reason is None, **asdict(self.comparison)}
        return {"before": asdict(self.before), "after": asdict(self.after), "comparison": found}


def count_operators(model: Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op for node in model.graph.nodes).items()))


def source_bytes(model: Model) -> int:
    if document := document_of(model):
        return len(document.content)
    return os.path.getsize(model.source.path) if model.source else 0  # noqa: PTH202


def save_optimized(
    model: Model,
    path: PathLike,
    *,
    only: Names = None,
    skip: Names = None,
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
    compare: bool = True,
) -> Optimized:
    """Optimize for the format that the extension names, and write the result unless it differs."""
    format_name = formats.format_for(model, path)
    if format_name not in unchecked.FORMATS:
        raise OutputError(
            f"cannot write {path}: an optimized model consists of Circle's operators, so save it "
            "as .tflite or .circle"
        )
    if not os.path.isdir(path):  # noqa: PTH112
        check_writable(path)
    passes = unchecked.select_passes(only, skip)
    result = unchecked.rewrite(model, passes, nhwc_inputs, nhwc_outputs, format_name)
    written, content = as_written(result, format_name)
    found = Comparison(reason="the comparison was turned off")
    if compare:
        found = comparison.compare(model, written, nhwc_inputs, nhwc_outputs)
    before = Contents(count_operators(model), source_bytes(model))
    formats.save(result, path)
    return Optimized(written, before, Contents(count_operators(written), len(content)), found)
