"""The choices that come before a Trainer can exist: its optimizer, batch size, weights and data."""

import contextlib
import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from circlet.analysis.class_layers import ClassLayers
from circlet.analysis.detector import candidate_scores
from circlet.analysis.tail import network_of
from circlet.data import Dataset
from circlet.data.mask_classes import pixel_counts
from circlet.data.samples import Part, as_arrays, with_provenance
from circlet.data.splits import divisible, split_part
from circlet.formats.checkpoints import Setup
from circlet.formats.class_names import class_count
from circlet.ir import Model
from circlet.runtime.interface import Interface
from circlet.support.errors import BudgetError, DataError, named_errors
from circlet.training.fit.run_folder import saved_setup
from circlet.training.labels import has_one_label
from circlet.training.optimizers import SGD, RelativeAdam
from circlet.training.recipe.absence import RATE, Absence, epochs_for
from circlet.training.recipe.coverage import absent_classes
from circlet.training.recipe.effort import batch_size_for, batch_size_for_boxes
from circlet.training.recipe.head_start import blank_classes, head_of, weight_names
from circlet.training.recipe.hold_out import SHARE
from circlet.training.recipe.language import has_tokens, usual_rate, with_usual_settings
from circlet.training.recipe.pixel_weights import pixel_weights
from circlet.training.recipe.recipe import Recipe
from circlet.training.recipe.tuner import Tuner, Wishes
from circlet.training.settings import AUTO, Settings, Trainable, arguments_of
from circlet.training.step.outputs import training_interface
from circlet.training.step.tokens import predicts_tokens

log = logging.getLogger("circlet")


def _for_a_search(
    settings: Settings, interface: Interface, samples: int, has_masks: bool
) -> Settings:
    if settings.leaves_open("optimizer", "weight_decay"):
        settings = replace(settings, optimizer=RelativeAdam())
    if settings.leaves_open("batch_size") and not settings.fused_update:
        if candidate_scores(interface.model.graph):
            size = batch_size_for_boxes(samples, interface.file_batch_size)
        else:
            size = batch_size_for(samples, interface.file_batch_size, has_masks)
        settings = replace(settings, batch_size=size)
    return settings


@dataclass(frozen=True)
class Preparation:
    original: Model
    start: Model
    """With the head that is to train."""
    settings: Settings
    data: Dataset
    wishes: Wishes
    folder: Path | None
    threads: int | None
    source: Path | None
    """Of the data, for messages."""

    @cached_property
    def _saved(self) -> Setup | None:
        return saved_setup(self.folder) if self.folder else None

    @property
    def _seed(self) -> int:
        return int(self._saved.settings["seed"]) if self._saved else self.settings.seed

    @property
    def _chooses_rate(self) -> bool:
        return self._saved is None and self.settings.leaves_open("lr")

    @property
    def _searches(self) -> bool:
        """A language model's run has one shape, so that runs at several rates can be compared."""
        is_text = predicts_tokens(network_of(self.start, self.settings.outputs))
        return self._chooses_rate or (is_text and self._saved is None)

    @property
    def _epochs(self) -> int | None:
        return None if self.settings.leaves_open("epochs") else self.settings.epochs

    def tuner(self) -> tuple[Tuner, Absence | None]:
        """One that has checked the data and set some aside. A saved run's choices stand."""
        recipe = Recipe.of_run(self._saved, self.settings.epochs) if self._saved else None
        wants_share = self._wants_share(recipe)
        training, validation = self._parts(wants_share)
        tuner = self._first_tuner(training)
        absent = recipe.absent_classes if recipe else self._absent(tuner)
        if not absent:
            tuner.hold_out(validation, recipe, wants_share)
            return tuner, None

        if not wants_share:
            training, validation = self._parts(wants_share=True)
        labelled = training if has_one_label(tuner.data.tasks) else None
        del tuner  # its arena would count against the budget
        options = {"seed": self._seed, "threads": self.threads, "memory": self.settings.memory}
        original, start = (
            network_of(m, self.settings.outputs) for m in (self.original, self.start)
        )
        absence = Absence.of(absent, original, start, labelled, **options)
        absence = absence.kept_in(self.folder, bool(recipe)) if self.folder else absence
        if absence.rehearsal:
            training = absence.rehearsal.joined(*training)
        tuner = self._rehearsing_tuner(training)
        tuner.hold_out(validation, recipe or self._rehearsal_recipe(tuner, absent), True)
        if absence.rehearsal is None:
            tuner.recipe = replace(tuner.recipe, epochs=0, absent_classes=[])
        return tuner, absence

    def _wants_share(self, recipe: Recipe | None) -> bool:
        """A search sets its own samples aside."""
        keep_best, patience = self.wishes.keep_best, self.wishes.patience
        if recipe is None:
            return not self._searches and (keep_best is not False or bool(patience))
        if recipe.sets_share_aside is None:  # it had no recipe, and took a share only if asked
            return bool(keep_best or patience) and not self.data.scorable(self.data.test)
        return recipe.sets_share_aside

    def _parts(self, wants_share: bool) -> tuple[Part, Part | None]:
        data, interface = self.data, training_interface(self.start, self.settings.outputs)
        whole, given = data.for_training(), data.for_validation()
        with self._naming_data():
            training = divisible(with_provenance(interface, whole, data.provenance))
        with named_errors("the validation data"):
            validation = given and with_provenance(interface, given, data.validation_provenance)
        if self.wishes.validation_split is not None:
            return split_part(training, self.wishes.validation_split, self._seed)
        if wants_share and not validation:
            with contextlib.suppress(DataError):  # too few, which the guard will say
                training, validation = split_part(training, SHARE, self._seed)
                log.info("Setting %.0f%% of the data aside for validation", 100 * SHARE)
        return training, validation

    def _naming_data(self) -> AbstractContextManager[None]:
        return named_errors(f"{self.source}, training data" if self.source else "training data")

    def _taking(self, settings: Settings, training: Part, searches: bool) -> Tuner:
        tuner = Tuner(self.start, threads=self.threads, **arguments_of(settings))
        if self.folder:
            tuner.expect_run_in(self.folder)
        with self._naming_data():
            tuner.take(training, self.wishes, self._epochs, searches, self._saved is not None)
        return tuner

    def _first_tuner(self, training: Part) -> Tuner:
        settings, interface = self.settings, training_interface(self.start, self.settings.outputs)
        if predicts_tokens(interface.model):
            return self._text_tuner(training, interface)
        if not self._chooses_rate:
            return self._taking(settings, training, searches=False)
        with self._naming_data():
            count = as_arrays(interface, *training).count
        has_masks = self.data.source == "masks"
        settings = _for_a_search(settings, interface, count, has_masks)
        if has_masks and settings.leaves_open("class_weights", "loss"):
            settings = self._with_pixel_weights(settings)
        try:
            return self._taking(settings, training, searches=True)
        except BudgetError:
            if not settings.leaves_open("trainable"):
                raise
        return self._with_fewer_weights(settings, training)

    def _text_tuner(self, training: Part, interface: Interface) -> Tuner:
        settings = with_usual_settings(self.start, self.settings, interface.file_batch_size)
        rate = usual_rate(self.start, settings) if self._chooses_rate else settings.optimizer.lr
        if rate is None and settings.leaves_open("optimizer", "weight_decay"):
            settings = replace(settings, optimizer=RelativeAdam())
        tuner = self._taking(settings, training, self._searches)
        if rate is not None:
            tuner.learning_rate = rate
            tuner.effort = tuner.effort._replace(tries_rates=False)
        return tuner

    def _with_pixel_weights(self, settings: Settings) -> Settings:
        network = network_of(self.start, settings.outputs)
        counts = pixel_counts([self.data.for_training()], class_count(network))
        if not (blank_classes(head_of(self.start, settings.outputs)).all() and counts.any()):
            return settings
        return replace(settings, class_weights=pixel_weights(counts))

    def _with_fewer_weights(self, settings: Settings, training: Part) -> Tuner:
        def taking(trainable: Trainable) -> Tuner:
            return self._taking(replace(settings, trainable=trainable), training, searches=True)

        head = head_of(self.start, settings.outputs)
        if not blank_classes(head).any():
            return taking(AUTO)
        # A new head has to train whole, or some classes would never be answered.
        least = weight_names(head) if isinstance(head, ClassLayers) else "last:1"
        try:
            taking(least)
        except BudgetError:
            if not settings.leaves_open("optimizer", "weight_decay"):
                raise
            settings = replace(settings, optimizer=SGD())
            taking(least)
        tuner = taking(AUTO)
        return tuner if tuner.trains_whole_head else taking(least)

    def _absent(self, tuner: Tuner) -> list[int]:
        if not tuner.samples.targets or has_tokens(tuner.data):
            return []
        if tuner.unseen_tokens:
            log.warning(
                "%s of the model's tokens are never a label in the data, so it may get worse at "
                "text unlike the data",
                f"{tuner.unseen_tokens:,}",
            )
        absent = absent_classes(tuner.data, tuner.blank_classes, tuner.token_outputs)
        if absent and self.wishes.keep_best is False:
            log.warning(
                "The data lacks %d of the model's classes, so it may forget them", len(absent)
            )
            return []
        return absent

    def _rehearsing_tuner(self, training: Part) -> Tuner:
        settings = self.settings
        if self._chooses_rate:
            settings = settings.with_learning_rate(RATE)
            if settings.leaves_open("trainable"):
                settings = replace(settings, trainable="last:1")
        return self._taking(settings, training, searches=False)

    def _rehearsal_recipe(self, tuner: Tuner, absent: list[int]) -> Recipe:
        epochs = epochs_for(tuner.data.samples, tuner.settings.batch_size)
        schedule = "cosine" if self._chooses_rate else None
        return Recipe(epochs, schedule, keeps_best=True, absent_classes=absent)
