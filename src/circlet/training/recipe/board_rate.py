"""The rate for firmware, which has no head start and no schedule."""

import logging
import math
from dataclasses import replace

import numpy as np

from circlet.data import Split
from circlet.data.samples import as_arrays
from circlet.data.splits import rows_of
from circlet.kernels import host_target
from circlet.training.fit.feeds import ArrayFeed, scored_often
from circlet.training.optimizers import SGD
from circlet.training.recipe import hold_out, rates
from circlet.training.recipe.coverage import absent_classes
from circlet.training.recipe.effort import MOST_TRIAL_STEPS
from circlet.training.recipe.head_start import blank_classes, head_of
from circlet.training.step.runner import Runner
from circlet.training.step.spec import StepSpec
from circlet.training.streaming import take_data

MOST_TRIALS = 7
"""The best absolute rates lie further apart than relative ones do."""
SAMPLES_PER_STEP = 16
"""Smaller batches get more steps, so that a trial sees as many samples."""
CLEAR_GAIN = 0.02
"""A share of the loss."""

log = logging.getLogger("circlet")


def _lively(found: rates.Found) -> rates.Found:
    """Data that the model knows already favours a rate at which the board would learn nothing.
    Such data can only tell the highest rate that does it little harm."""
    least, at_lowest_rate = min(loss for _, loss in found.trials), found.trials[0][1]
    if not (1 - CLEAR_GAIN) * at_lowest_rate <= least < math.inf:
        return found
    harmless = (rate for rate, loss in found.trials if loss <= rates.CLIFF * least)
    return found._replace(rate=max(harmless, default=found.rate))


def board_rate(spec: StepSpec, training: Split, validation: Split | None) -> rates.Found | None:
    """Each trial is the start of the example program's run, on this machine. None if the data
    cannot tell."""
    settings = replace(spec.settings, memory=None)  # the budget is the board's
    runner = Runner.start(spec.with_settings(settings), host_target())
    objective, samples = runner.spec.objective, as_arrays(spec.interface, *training)
    data = take_data(objective, samples)
    blank = blank_classes(head_of(spec.model, settings.outputs))
    if samples.targets and (absent := absent_classes(data, blank)):
        log.warning("The data lacks %d of the model's classes, so no rate is tried", len(absent))
        return None  # the best for the others would be the one that forgets most
    feed = ArrayFeed(runner, data, samples, True, None)
    if validation:
        held_out = as_arrays(spec.interface, *validation)
    elif len((holding := hold_out.choose_holding(samples, data, settings.seed)).held):
        held_out = rows_of(samples, holding.held)
        feed.rows = np.setdiff1d(feed.rows, [*holding.held, *holding.twins])
    else:
        return None
    scored = scored_often(runner, take_data(objective, held_out), data)
    most_steps = MOST_TRIAL_STEPS * max(SAMPLES_PER_STEP // settings.batch_size, 1)
    run_steps = settings.epochs * math.ceil(feed.total / settings.batch_size)
    steps = min(run_steps, most_steps)
    trials = rates.Trials(runner, feed, scored, {}, steps, is_scheduled=False)
    found = _lively(rates.search(settings.optimizer, trials.loss_at, most_trials=MOST_TRIALS))
    if isinstance(settings.optimizer, SGD) and steps < run_steps:
        # A constant rate leaves noise in the weights, so the best falls as the root of the steps.
        return found._replace(rate=float(f"{found.rate * math.sqrt(steps / run_steps):.2g}"))
    return found
