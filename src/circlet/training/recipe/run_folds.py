"""Cross-validating a whole run, where that is cheap and the head alone shows no gain."""

import numpy as np

from circlet.data.splits import rows_of
from circlet.ir import Array
from circlet.training.labels import all_labels, has_one_label
from circlet.training.recipe import hold_out
from circlet.training.recipe.linear_fit import FOLDS
from circlet.training.recipe.merits import merits, paired_gain
from circlet.training.recipe.rates import brief_run
from circlet.training.recipe.tuner import Tuner
from circlet.training.streaming import take_data


def cross_validate_run(tuner: Tuner, distinct: Array, steps: int) -> dict[str, float]:
    """As `Recipe.cross_validation` has it, for samples with one label or with quantities."""
    runner, feed, kept_rows = tuner.runner, tuner.feed, tuner.feed.rows
    is_labelled, rate = has_one_label(tuner.data.tasks), tuner.learning_rate
    classes = all_labels(tuner.data)[distinct] if is_labelled else np.zeros_like(distinct)
    before, after, loss = [], [], 0.0
    groups = tuner.distinct_groups
    folds = hold_out.folds(classes, FOLDS, np.random.default_rng(tuner.settings.seed), groups)
    try:
        for fold in folds:
            unseen = take_data(runner.spec.objective, rows_of(tuner.samples, distinct[fold]))
            before.append(merits(runner, unseen))
            feed.rows = distinct[~fold]
            brief_run(runner, feed, steps, rate)
            after.append(merits(runner, unseen))
            loss += runner.evaluate(unseen)["loss"] * unseen.samples / len(distinct)
            runner.state.start_over()
    finally:
        feed.rows = kept_rows
        runner.state.start_over()
    old, new = (np.concatenate([m for m in each if m is not None]) for each in (before, after))
    in_order = None if groups is None else np.concatenate([groups[fold] for fold in folds])
    found = {"gain": paired_gain(old, new, in_order), "samples": len(distinct), "loss": loss}
    return found | ({"accuracy": float(new.mean())} if is_labelled else {})
