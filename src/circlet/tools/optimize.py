"""Optimizing a model, and checking the result as it will be written."""

import logging
import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np

from circlet import formats
from circlet.analysis.layers import with_graph
from circlet.data.preprocessing import MOST_COLOURS
from circlet.formats import circle
from circlet.formats.circle.document import document_of
from circlet.ir import Card, Model
from circlet.ir.model import check_is_model
from circlet.passes import deployment
from circlet.passes.driver import PASSES
from circlet.passes.editor import Pass
from circlet.support.errors import OutputError, SettingsError, UnsupportedError, setting
from circlet.support.files import PathLike
from circlet.tools import comparison
from circlet.tools.comparison import Comparison

log = logging.getLogger("circlet")

FORMATS = ("circle", "tflite")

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
    check_is_model(model)
    result = rewrite(model, select_passes(only, skip), nhwc_inputs, nhwc_outputs, format)
    if compare and result is not model:
        try:
            written, _ = as_written(result, target_format(model, format))
        except (UnsupportedError, OutputError):
            written = result  # it cannot be saved so, but may well be run or trained
        found = comparison.compare(model, written, nhwc_inputs, nhwc_outputs)
        if found.reason:
            log.warning("%s", found.describe())
    return result


def target_format(model: Model, given: str | None) -> str:
    if given is None:
        return "circle" if model.source and model.source.format == "circle" else "tflite"
    if given not in FORMATS:
        raise SettingsError(f"format must be 'circle' or 'tflite', not {given!r}")
    return given


def select_passes(only: Names, skip: Names) -> list[Pass]:
    known = [one.name for one in PASSES]

    def names(given: Sequence[str] | str) -> list[str]:
        listed = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
        if unknown := [name for name in listed if name not in known]:
            raise SettingsError(f"there is no pass {unknown[0]!r}; they are {', '.join(known)}")
        return list(listed)

    chosen = set(known if only is None else names(only)) - set(names(skip or ()))
    return [one for one in PASSES if one.name in chosen]


def rewrite(
    model: Model,
    passes: Sequence[Pass],
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
    format_name: str | None = None,
    allowed: Collection[str] = (),
) -> Model:
    """The model after the passes, unchecked. It may gain the `allowed` operators in any case."""
    format_name = target_format(model, format_name)
    graph = deployment.with_nhwc_inputs(model.graph) if nhwc_inputs else model.graph
    graph = deployment.with_nhwc_outputs(graph) if nhwc_outputs else graph
    graph = deployment.for_deployment(graph, passes, format_name, allowed)
    if graph is model.graph:
        return model
    if nhwc_inputs:
        model = replace(model, card=_card_in_nhwc(model))
    if format_name == "tflite":
        return with_graph(model, deployment.with_safe_sharing(graph))
    read_before = {tensor.name for tensor in deployment.read_outputs(model.graph)}
    return with_graph(model, deployment.with_outputs_apart(graph, except_for=read_before))


def _card_in_nhwc(model: Model) -> Card:
    """Columns follow their values. A scaling stays true if it is uniform, or goes by colour."""
    card = model.card
    for index, (tensor, each) in enumerate(zip(model.inputs, card.inputs, strict=False)):
        if tensor.rank != 4:
            continue
        if each.channels:  # a log's columns and scaling go by its channels, wherever those lie
            card = card.with_input(index, replace(each, channels=None))
            continue
        if each.columns and len(each.columns) == math.prod(tensor.shape[1:]):
            columns = np.array(each.columns, object).reshape(tensor.shape[1:])
            each = replace(each, columns=tuple(np.moveaxis(columns, 0, -1).flat))
        count = max(map(len, astuple(each.scaling))) if each.scaling else 1
        if count > 1 and not count == tensor.shape[1] <= MOST_COLOURS < tensor.shape[3]:
            raise SettingsError(
                f"the model remembers a scaling along an axis of {tensor.name!r} that NHWC would "
                f"move, so its data would be read wrongly; leave out {setting('nhwc_inputs')}"
            )
        card = card.with_input(index, each)
    return card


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
    written = circle.read(content, model.label, document.signature if document else None)
    return replace(written, card=model.card), content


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
        return len(document.content) + sum(document.data_files.values())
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
    if format_name not in FORMATS:
        raise OutputError(
            f"cannot write {path}: an optimized model consists of Circle's operators, so save it "
            "as .tflite or .circle"
        )
    formats.check_place(model, path)
    passes = select_passes(only, skip)
    result = rewrite(model, passes, nhwc_inputs, nhwc_outputs, format_name)
    written, content = as_written(result, format_name)
    found = Comparison(reason="the comparison was turned off")
    if compare:
        found = comparison.compare(model, written, nhwc_inputs, nhwc_outputs)
    before = Contents(count_operators(model), source_bytes(model))
    formats.save(result, path)
    return Optimized(written, before, Contents(count_operators(written), len(content)), found)
