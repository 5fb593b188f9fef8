"""A Trainer that holds its data, sets some of it aside, and follows a recipe."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from circlet.analysis.language import text_inputs
from circlet.data import Split
from circlet.data.samples import Arrays, Part, as_arrays
from circlet.data.sound_augmentation import Augmentation
from circlet.data.splits import rows_of
from circlet.ir import Array
from circlet.ir.blocks import stored_copies
from circlet.support.errors import NumericalError, named_errors
from circlet.training.fit.callbacks import Callback
from circlet.training.fit.feeds import ArrayFeed, scored_often
from circlet.training.fit.loop import BestWeights, History, is_better
from circlet.training.fit.resumption import with_run_ranges
from circlet.training.labels import all_labels
from circlet.training.optimizers import RateSchedule, RelativeAdam
from circlet.training.recipe import coverage, head_fit, head_start, hold_out, language, rates
from circlet.training.recipe.augmenting import changes_of
from circlet.training.recipe.effort import Effort
from circlet.training.recipe.found_boxes import has_boxes
from circlet.training.recipe.head_start import LinearHead, Values
from circlet.training.recipe.linear_fit import Penalty
from circlet.training.recipe.main_run import MainRun, Starts, WaryBest
from circlet.training.recipe.merits import merits
from circlet.training.recipe.recipe import Recipe
from circlet.training.step.features import Features
from circlet.training.step.runner import Runner
from circlet.training.step.tokens import predicts_tokens
from circlet.training.streaming import Bucketed, Data, Scored, take_data
from circlet.training.trainer import Trainer


@dataclass(frozen=True)
class Wishes:
    """What the caller has settled about the run. None leaves a thing open."""

    schedule: str | None
    warmup: float | None
    patience: int | None
    keep_best: bool | None
    augment: Augmentation | None
    validation_split: float | None


class Tuner(Trainer):
    """Call `take` and `hold_out`, let `Choosing` fill in the recipe, `follow` it, and `finish`."""

    recipe: Recipe
    held_out: Arrays | None = None
    validation: Data | None = None
    """The same samples, as the loss takes them."""
    scored: Scored | None = None
    """And as they are scored, behind any frozen backbone."""
    first_merits: Array | None = None
    """The original's on each of them."""
    starts: Starts | None = None
    _rewinds_to: int | None = None

    def expect_run_in(self, folder: Path) -> None:
        self._held = with_run_ranges(self._runner, folder)

    def take(
        self, training: Part, wishes: Wishes, epochs: int | None, searches: bool, is_resumed: bool
    ) -> None:
        """It `searches` for a rate unless it is given one."""
        self.wishes, self.given_epochs, self.searches = wishes, epochs, searches
        self.is_resumed = is_resumed
        self.first_model = self._runner.spec.model
        self.samples = as_arrays(self._runner.spec.interface, *training)
        spec = self._decide(self.samples).spec
        is_text = predicts_tokens(spec.network)
        head = None if is_text else head_start.head_of(spec.model, spec.settings.outputs)
        self.head = head if head and head_start.trains_whole(head, spec) else None
        self.blank_classes = head_start.blank_classes(head)
        self.has_new_head = bool(self.blank_classes.all())
        self._take_training()
        self.effort = self._effort()

    def _effort(self) -> Effort:
        data, size = self.data, self.settings.batch_size
        share = data.share_of_tokens if isinstance(data, Bucketed) else 1.0
        effort = Effort.of(self.plan, size, data.samples, share)
        if language.has_tokens(data):
            epochs = language.epochs_for((1 - hold_out.SHARE) * data.samples / size)
            return effort._replace(epochs=epochs)
        if has_boxes(data.tasks) and self.has_new_head:
            return effort.for_new_objects(data.samples / size)
        is_encoder = text_inputs(self._runner.spec.network.graph) and not self.is_language_model
        is_relative = isinstance(self.settings.optimizer, RelativeAdam)
        return effort.for_encoder(data.samples / size, is_relative) if is_encoder else effort

    @property
    def runner(self) -> Runner:
        return self._runner

    @property
    def trains_whole_head(self) -> bool:
        return self.head is not None

    @cached_property
    def token_outputs(self) -> list[int]:
        return coverage.token_outputs(self._runner.spec.network, self.data)

    @property
    def is_language_model(self) -> bool:
        """It is judged by its loss, since text is sampled from all of its scores."""
        return len(self.token_outputs) == len(self.data.tasks.terms)

    @cached_property
    def unseen_tokens(self) -> int:
        """How many tokens that the model knows are no label in the data."""
        outputs = [] if self.has_new_head else self.token_outputs
        return max((coverage.unseen_tokens(self.data, output) for output in outputs), default=0)

    @cached_property
    def holding(self) -> hold_out.Holding:
        return hold_out.choose_holding(self.samples, self.data, self.settings.seed)

    def _take_training(self) -> None:
        runner = self._runner
        self.data = take_data(runner.spec.objective, self.samples)
        runner.prepare(self.data, None)
        self.linear = self.head and LinearHead.of(runner, self.head, self.data.tasks)
        self.linear = self.linear and self.linear._replace(groups=self.samples.groups)
        self.feed = ArrayFeed(runner, self.data, self.samples, True, self.wishes.augment)

    def _take_held_out(self) -> None:
        left_out = np.array([*self.recipe.held_rows, *self.recipe.twin_rows], np.int64)
        self.feed.rows = np.setdiff1d(self.feed.rows, left_out)
        if self.held_out:
            with named_errors("the validation data"):
                self.validation = take_data(self._runner.spec.objective, self.held_out)
            self._runner.prepare(self.data, self.validation)
            self.scored = scored_often(self._runner, self.validation, self.data)

    def hold_out(self, validation: Part | None, recipe: Recipe | None, is_a_share: bool) -> None:
        """Without `validation` or a `recipe`, a search sets some of the training samples aside."""
        runner, wishes = self._runner, self.wishes
        if recipe:
            self._adopt(recipe, is_a_share)
        else:
            epochs = self.effort.epochs if self.given_epochs is None else self.given_epochs
            warmup, keeps_best = wishes.warmup or 0.0, wishes.keep_best is not False
            self.recipe = Recipe(epochs, wishes.schedule, warmup, keeps_best, is_a_share)
            if self.searches and not validation:
                _, held, twins = self.holding
                self.recipe = replace(
                    self.recipe, held_rows=held.tolist(), twin_rows=twins.tolist()
                )
        self.recipe = replace(self.recipe, changes=changes_of(wishes.augment))
        RateSchedule(self.recipe.schedule, self.recipe.warmup, self.recipe.epochs)  # checks them
        if validation:
            self.held_out = as_arrays(runner.spec.interface, *validation)
        elif rows := self.recipe.held_rows:
            self.held_out = rows_of(self.samples, np.array(rows))
        self._take_held_out()
        self.first_merits = self.held_out_merits()

    @property
    def first_scores(self) -> dict[str, float] | None:
        """The original's on held-out text. Its merits tell them, which spares a long scoring."""
        if not (self.scored and language.has_tokens(self.data)):
            return None
        assert self.first_merits is not None
        return language.scores_of(self._runner, self.scored, self.first_merits)

    @property
    def unseen(self) -> Arrays | None:
        """The held-out samples, unless the weights that `follow` ends on may have learned them."""
        recipe = self.recipe
        may_learn = recipe.held_rows and not (recipe.keeps_best or self.wishes.patience)
        return None if may_learn else self.held_out

    @property
    def is_head_only(self) -> bool:
        """After `follow`, whether the weights are those of the head start."""
        keeper = self._run.keeper
        return bool(self.recipe.keeps_best and keeper and keeper.best and keeper.best.epoch == 0)

    def held_out_merits(self) -> Array | None:
        return merits(self._runner, self.scored) if self.scored else None

    def _adopt(self, recipe: Recipe, is_a_share: bool) -> None:
        wishes = self.wishes
        if recipe.all_data_after == 0:
            recipe = replace(recipe, held_rows=[], twin_rows=[])
        elif self.given_epochs not in (None, recipe.epochs):
            self._rewinds_to, recipe = recipe.all_data_after, replace(recipe, all_data_after=None)
        self.recipe = replace(
            recipe,
            epochs=recipe.epochs if self.given_epochs is None else self.given_epochs,
            schedule=wishes.schedule or recipe.schedule,
            warmup=recipe.warmup if wishes.warmup is None else wishes.warmup,
            keeps_best=recipe.keeps_best if wishes.keep_best is None else wishes.keep_best,
            sets_share_aside=is_a_share,
        )

    @property
    def distinct_groups(self) -> Array | None:
        groups = self.samples.groups
        return None if groups is None else groups[self.holding.distinct]

    def distinct_labels(self) -> Array:
        return np.asarray(all_labels(self.data)[self.holding.distinct])

    def rare_classes(self, factor: int) -> list[int]:
        return coverage.rare_classes(self.data, self.validation, self.blank_classes, factor)

    def _kept_features(self) -> list[Scored | None]:
        scored = self.scored.scored_parts if isinstance(self.scored, Bucketed) else [self.scored]
        return [self.feed.features, *self.feed.bucket_features, *scored]

    def set_blank_size(self, size: float) -> None:
        """It is part of the step, so the data has to be taken anew."""
        assert isinstance(self.settings.optimizer, RelativeAdam)
        optimizer = replace(self.settings.optimizer, blank_size=size)
        known = self._kept_features()
        self._go_on_with(
            self._runner.spec.with_settings(replace(self.settings, optimizer=optimizer))
        )
        self._take_training()
        self._take_held_out()
        for new, old in zip(self._kept_features(), known, strict=False):
            if isinstance(new, Features) and isinstance(old, Features):
                new.take_over(old)

    @property
    def _is_regularized(self) -> bool:
        """Whether the caller asked for something that a solved head knows nothing of."""
        decays = getattr(self.settings.optimizer, "weight_decay", 0)
        return bool(self.wishes.augment or self.settings.label_smoothing or decays)

    def _keeper(self) -> BestWeights | None:
        recipe, wishes = self.recipe, self.wishes
        is_ranked = recipe.keeps_best or wishes.patience or recipe.all_data_after
        if not (self.scored and is_ranked):
            return None
        by_loss, first = self.is_language_model, self.first_scores
        # A detector's score varies by chance from epoch to epoch, on any validation data.
        if (
            recipe.held_rows
            or recipe.rare_classes
            or (recipe.trials and has_boxes(self.data.tasks))
        ):
            return WaryBest(self._runner, self.scored, recipe, self._is_regularized, by_loss, first)
        return BestWeights(self._runner, self.scored, by_loss, first)

    def follow(
        self, callbacks: Sequence[Callback], test: Split | None, folder: Path | None, seconds: float
    ) -> History:
        """If it keeps the best, it ends on those that the held-out samples have not trained.

        The `test` data is scored after each epoch if nothing else is, and nothing is chosen.
        """
        recipe, wishes, runner = self.recipe, self.wishes, self._runner
        watched = None if recipe.all_data_after == 0 else self.scored
        if test and not watched:
            tested = take_data(runner.spec.objective, as_arrays(runner.spec.interface, *test))
            runner.prepare(self.data, tested)
            watched = scored_often(runner, tested, self.data)
        is_scheduled = recipe.schedule is not None or recipe.warmup
        self._run = MainRun(
            runner,
            self.feed,
            watched,
            recipe.epochs,
            True,
            callbacks,
            RateSchedule(recipe.schedule, recipe.warmup, recipe.epochs) if is_scheduled else None,
            wishes.patience if self.validation else None,
            recipe.keeps_best,
            self._keeper(),
            recipe,
            self.starts,
            self._rewinds_to,
        )
        if folder is None:
            return self._run.run()
        history = self._run.run_in_folder(folder, seconds, self._resumption)
        (folder / rates.JOURNAL).unlink(missing_ok=True)
        return history

    def finish(self) -> bool:
        """Go on to weights that have also learned from the held-out samples, if there are any."""
        runner, keeper = self._runner, self._run.keeper
        if not self.recipe.keeps_best:
            return False
        final = keeper.last if isinstance(keeper, WaryBest) and self._run.is_finishing else None
        is_head_only = self.is_head_only and self.recipe.penalty and self.recipe.held_rows
        if not (final or is_head_only) or not self.scored:
            return False
        judged, scores = stored_copies(runner.state.model_values), runner.evaluate(self.scored)
        runner.state.hold(final or self._head_for_all_data())
        with contextlib.suppress(NumericalError):
            after = runner.evaluate(self.scored)
            if after["loss"] <= scores["loss"] or not is_better(scores, after):
                return True
        runner.state.hold(judged)
        return False

    def _head_for_all_data(self) -> Values:
        assert self.linear and self.recipe.penalty
        self._runner.state.start_over()
        penalty = Penalty(*self.recipe.penalty)
        linear = self.linear.sharing(self.feed)
        return head_fit.solve_for_all(
            linear, self.data, self.holding.distinct, penalty, self.effort.head_flops
        )
