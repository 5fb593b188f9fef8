"""The choices that come before a Trainer can exist: its optimizer, batch size, weights and data."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path

from circlet.data import Dataset, Split
from circlet.data.samples import as_arrays
from circlet.data.splits import split
from circlet.ir import Model
from circlet.runtime.interface import Interface
from circlet.support.errors import BudgetError, DataError, named_errors
from circlet.training.fit.run_folder import saved_setup
from circlet.training.optimizers import RelativeAdam
from circlet.training.recipe.effort import batch_size_for
from circlet.training.recipe.hold_out import SHARE
from circlet.training.recipe.recipe import Recipe
from circlet.training.recipe.tuner import Tuner, Wishes
from circlet.training.settings import AUTO, DEFAULT, Settings, arguments_of

log = logging.getLogger("circlet")


def _is_open(settings: Settings, *names: str) -> bool:
    return all(settings.sources.get(name, DEFAULT) == DEFAULT for name in names)


def _for_a_search(settings: Settings, interface: Interface, samples: int) -> Settings:
    if _is_open(settings, "optimizer", "weight_decay"):
        settings = replace(settings, optimizer=RelativeAdam())
    if _is_open(settings, "batch_size") and not settings.fused_update:
        settings = replace(settings, batch_size=batch_size_for(samples, interface.file_batch_size))
    return settings


def _parts(
    data: Dataset, share: float | None, wants_share: bool, seed: int
) -> tuple[Split, Split | None]:
    training, validation = data.for_training(), data.for_validation()
    if share is not None:
        return split(*training, share, seed)
    if wants_share and not validation:
        with contextlib.suppress(DataError):  # too few, which the guard will say
            training, validation = split(*training, SHARE, seed)
            log.info("Setting %.0f%% of the data aside for validation", 100 * SHARE)
    return training, validation


def prepared_tuner(
    model: Model,
    settings: Settings,
    data: Dataset,
    wishes: Wishes,
    folder: Path | None,
    threads: int | None,
    source: Path | None,
) -> Tuner:
    """One that has checked the data and set some aside. A saved run's choices stand."""
    saved = saved_setup(folder) if folder else None
    recipe = Recipe.of_run(saved, settings.epochs) if saved else None
    searches = saved is None and _is_open(settings, "lr")
    if recipe is None:
        wants_share = not searches and (wishes.keep_best is not False or bool(wishes.patience))
    elif recipe.sets_share_aside is None:  # the run had no recipe, and took a share only if asked
        wants_share = bool(wishes.keep_best or wishes.patience) and not data.scorable(data.test)
    else:
        wants_share = recipe.sets_share_aside
    seed = saved.settings["seed"] if saved else settings.seed
    training, validation = _parts(data, wishes.validation_split, wants_share, seed)
    epochs = None if _is_open(settings, "epochs") else settings.epochs
    where = f"{source}, training data" if source else "training data"
    if searches:
        interface = Interface(model)
        with named_errors(where):
            count = as_arrays(interface, *training).count
        settings = _for_a_search(settings, interface, count)

    def taking(settings: Settings) -> Tuner:
        tuner = Tuner(model, threads=threads, **arguments_of(settings))
        with named_errors(where):
            tuner.take(training, wishes, epochs, searches)
        return tuner

    try:
        tuner = taking(settings)
    except BudgetError:
        if not (searches and _is_open(settings, "trainable")):
            raise
        tuner = taking(replace(settings, trainable=AUTO))
    tuner.hold_out(validation, recipe, wants_share)
    return tuner
