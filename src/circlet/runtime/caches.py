"""Data that is given as a decoder's file takes it, with a past and with targets for the present."""

import logging
from collections.abc import Mapping, Sequence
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
            f"{used[0]!r} is not empty, but only a Session takes a past; give whole sequences, or "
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
