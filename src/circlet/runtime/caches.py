"""Data that is given as a decoder's file takes it, with a past and with targets for the present."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache as once
from typing import Any

import numpy as np

from circlet.ir import Model
from circlet.ir.model import Cache
from circlet.runtime.arrays import as_numbers
from circlet.support.errors import DataError, SettingsError, setting

log = logging.getLogger("circlet")


def _cache_of(model: Model) -> Cache | None:
    return model.source.cache if model.source else None


def _by_name(names: Sequence[str], values: Any) -> dict[str, Any] | None:
    """None unless there is a value for each name."""
    if isinstance(values, Mapping):
        return dict(values) if set(values) == set(names) else None
    if not isinstance(values, list | tuple) or len(values) != len(names):
        return None
    return dict(zip(names, values, strict=True))


def _file_inputs(model: Model, values: Any) -> dict[str, Any] | None:
    """The values by name, if they are for a file that has more inputs than the model."""
    cache = _cache_of(model)
    if cache is None or len(cache.file_inputs) == len(model.inputs):
        return None
    given = _by_name(cache.file_inputs, values)
    # A lone input may come as a list of its samples.
    is_past = given and all(as_numbers(given[name], name).ndim >= 3 for name in cache.pasts)
    return given if is_past else None


def _pasts_in_use(cache: Cache, given: Mapping[str, Any]) -> list[str]:
    if cache.switch:
        flags = as_numbers(given[cache.switch], cache.switch)
        if flags.any() != flags.all():
            raise DataError(f"{cache.switch!r} must be the same for all samples")
        if not flags.any():
            return []
    return [name for name in cache.file_inputs if name in cache.pasts and np.size(given[name])]


def has_unexpected_past(model: Model, values: Any) -> bool:
    """Whether the values hold a past, for which the model has no inputs."""
    cache, given = _cache_of(model), _file_inputs(model, values)
    if cache is None or given is None or cache.pasts <= {tensor.name for tensor in model.inputs}:
        return False
    return bool(_pasts_in_use(cache, given))


def own_inputs(model: Model, values: Any) -> Any:
    """The values, without those for the file's inputs that the model leaves out."""
    cache, given = _cache_of(model), _file_inputs(model, values)
    if cache is None or given is None:
        return values
    names, used = [tensor.name for tensor in model.inputs], _pasts_in_use(cache, given)
    if used and used[0] not in names:
        raise DataError(
            f"{used[0]!r} is not empty, but no past is taken here; give whole sequences, or "
            "fix the past's shape with with_input_shapes"
        )
    if not used and not cache.pasts.isdisjoint(names):
        raise DataError("the shapes of this model's past were fixed, so it must be given one")
    return {name: given[name] for name in names}


@once
def _say_ignored(label: str) -> None:
    log.warning(
        "The targets for the keys and values of %s are ignored; %s can name those outputs",
        label,
        setting("outputs"),
    )


def own_targets(model: Model, offered: Sequence[str], values: Any) -> Any:
    """The targets, without those for a present that training leaves out."""
    cache = _cache_of(model)
    if cache is None or not cache.presents or not cache.presents.isdisjoint(offered):
        return values
    given = _by_name(cache.file_outputs, values)
    if given is None or not set(offered) <= set(given):
        return values
    presents = [given[name] for name in cache.presents if given[name] is not None]
    if any(as_numbers(target, "y").ndim < 3 for target in presents):
        return values
    if presents:
        _say_ignored(model.label)
    return {name: given[name] for name in offered}


def check_has_no_past(model: Model) -> None:
    cache = _cache_of(model) if isinstance(model, Model) else None
    if cache and cache.pasts:
        raise SettingsError(
            f"a stateful Session does not keep the keys and values of {model.label}; give each "
            "run the last run's as its past"
        )


def with_past(model: Model) -> Model:
    cache = _cache_of(model)
    assert cache is not None
    assert cache.with_past is not None
    return cache.with_past(model)


def _scores_present(model: Model) -> bool:
    return all(tensor.role != "cache" for tensor in model.outputs)


def _with_scored_present(model: Model) -> Model:
    plain = {t: replace(t, role=None) for t in model.outputs if t.role == "cache"}
    return replace(model, graph=model.graph.with_tensors(plain)) if plain else model


def with_whole_cache(model: Model) -> Model:
    """The decoder with its past among the inputs, and a loss for its present."""
    cache = _cache_of(model)
    lacks_past = cache and not cache.pasts <= {tensor.name for tensor in model.inputs}
    return _with_scored_present(with_past(model) if lacks_past else model)


def with_cache_like(model: Model, other: Model) -> Model:
    """With the past as an input, and a loss for the present, where the other decoder has those."""
    cache = _cache_of(model)
    if cache is None or _cache_of(other) is None:
        return model
    if cache.pasts & ({x.name for x in other.inputs} - {x.name for x in model.inputs}):
        model = with_past(model)
    return _with_scored_present(model) if _scores_present(other) else model


def as_names_ask(model: Model, names: Collection[str]) -> Model:
    """With a loss for the present if all of it is named, and then with the past if that is too."""
    cache = _cache_of(model)
    if cache is None or not cache.presents or not cache.presents.issubset(names):
        return model
    return with_whole_cache(model) if cache.pasts.issubset(names) else _with_scored_present(model)


def as_settings_ask(model: Model, *settings: Any) -> Model:
    """A setting with an entry for each of the file's outputs gives the present a loss."""
    counts = {len(each) for each in settings if isinstance(each, list | tuple)}
    return _with_scored_present(model) if len(model.outputs) in counts else model


def as_data_asks(model: Model, x: Any, y: Any) -> Model:
    """The decoder that takes the past in `x`, and has a loss for the present's targets in `y`."""
    cache = _cache_of(model)
    if cache is None:
        return model
    is_scored = _scores_present(model)
    given = _by_name(cache.file_outputs, y) or {}
    targets = [given.get(name) for name in cache.presents]
    # A lone output's targets may come as a list of samples.
    has_targets = all(t is not None and as_numbers(t, "y").ndim >= 3 for t in targets)
    if has_unexpected_past(model, x):
        model = with_past(model)
    return _with_scored_present(model) if is_scored or has_targets else model
