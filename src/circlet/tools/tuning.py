"""The course of a fine-tuning run: score, choose, train, judge, and deliver."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from circlet.data import Dataset, Split
from circlet.data.samples import with_provenance
from circlet.formats import is_adapter, load, path_to_reload, save
from circlet.formats.circle import signatures_of
from circlet.ir import Model
from circlet.quant.rounding import rounded_model
from circlet.report import JsonLog, Report
from circlet.runtime.profile import KernelTime as KernelTime
from circlet.support.errors import named_errors, setting
from circlet.support.files import write_or_rescue
from circlet.support.text import format_metric, format_metrics
from circlet.tools.inputs import network_for_data
from circlet.tools.run_files import RunFiles
from circlet.tools.thresholds import Calibration, has_fallen
from circlet.training.anomalies import Detection
from circlet.training.fit.callbacks import Callback
from circlet.training.fit.loop import History
from circlet.training.fit.run_folder import explaining_divergence, saved_setup
from circlet.training.overlaps import weakest_first
from circlet.training.recipe.absence import Absence
from circlet.training.recipe.augmenting import AskedChanges
from circlet.training.recipe.chance import is_plainly_worse
from circlet.training.recipe.choosing import Choosing
from circlet.training.recipe.found_boxes import has_boxes
from circlet.training.recipe.found_masks import has_masks
from circlet.training.recipe.guard import Objection, objection
from circlet.training.recipe.guard import class_names as class_names_of
from circlet.training.recipe.preparation import Preparation
from circlet.training.recipe.summary import Entries as Entries
from circlet.training.recipe.summary import entries_of, settings_among
from circlet.training.recipe.summary import notable_settings as notable_settings
from circlet.training.recipe.summary import sentences as sentences
from circlet.training.recipe.tuner import Tuner
from circlet.training.settings import Settings
from circlet.training.step.plan import Plan as Plan
from circlet.training.trainer import score_like

Scores = dict[str, Any]

logger = logging.getLogger("circlet")


@dataclass(frozen=True)
class Result:
    """What `finetune` gives."""

    model: Model
    """The original, unless it was `improved`."""
    before: dict[str, Any]
    after: dict[str, Any]
    """Of the weights as a file rounds them. After a refusal, what training had reached."""
    scored_on: str
    """Which part of the data: "test", "validation" or "training"."""
    history: History
    recipe: Entries
    refusal: str | None = None
    """Why the trained model was discarded."""
    profile: Sequence[KernelTime] = ()
    has_learned_held_out: bool = False
    """The samples that the recipe set aside were learned at the end. Scores on them are from just
    before that."""
    threshold_remark: str | None = None
    """How an anomaly detector got the threshold on its card."""
    iou: Sequence[tuple[str, float]] = ()
    """For a segmenter, each class's name and its intersection over union, as `after` is scored."""
    average_precision: Sequence[tuple[str, float]] = ()
    """Likewise, for a detector. The mean can hide a class that is never found."""

    @property
    def improved(self) -> bool:
        return self.refusal is None

    @property
    def remarks(self) -> list[str]:
        """What the scores do not say."""
        if self.refusal:
            return [f"{self.refusal}."]
        said = [self.threshold_remark] if self.threshold_remark else []
        if self.iou:
            said.append(weakest_first("IoU", self.iou))
        if self.average_precision:
            said.append(weakest_first("Average precision", self.average_precision))
        if self.history.best_epoch == 0:
            said.append("No epoch clearly beat the fitted last layer, so only that has changed.")
        if self.has_learned_held_out and self.scored_on == "validation":
            said.append("After that scoring, the model learned from the validation samples too.")
        return said


class Observer(Callback):
    """A callback that `finetune` also tells what it is about to do."""

    def on_search(self, stage: str) -> None:
        """A stage other than the epochs is next, such as one of choosing the recipe."""

    def on_start(
        self, recipe: Entries, plan: Plan, before: Mapping[str, float], scored_on: str
    ) -> None:
        """The data has been checked and scored, and the first step is next."""


@dataclass(frozen=True)
class _Scoring:
    """The scores that are shown. They decide nothing."""

    tuner: Tuner
    test: Split | None
    samples: tuple[Any, Any]
    part_name: str
    calibration: Calibration | None

    @classmethod
    def of(cls, tuner: Tuner, data: Dataset, calibration: Calibration | None) -> "_Scoring":
        if test := data.for_testing():
            samples = with_provenance(tuner.runner.spec.interface, test, data.test_provenance)
            return cls(tuner, test, samples, "test", calibration)
        name = "validation" if tuner.unseen else "training"
        return cls(tuner, None, (tuner.unseen or tuner.samples, None), name, calibration)

    def _with_detection(self, scores: Scores, model: Model) -> tuple[Scores, Detection | None]:
        detection = self.calibration.detection(model) if self.calibration else None
        return scores | (detection.metrics() if detection else {}), detection

    def before(self) -> tuple[Scores, Detection | None]:
        known = self.tuner.first_scores if self.part_name == "validation" else None
        scores, model = known or self.tuner.evaluate(*self.samples), self.tuner.first_model
        return self._with_detection(scores, rounded_model(model) if self.calibration else model)

    def after(self, model: Model) -> tuple[Scores, Detection | None]:
        """With the number of `samples`, and a segmenter's `iou` or a detector's
        `average_precision`."""
        metrics = "iou" if has_masks(self.tuner.data) else "samples"
        if has_boxes(self.tuner.data.tasks):
            metrics = "average_precision"
        return self._with_detection(
            score_like(self.tuner, model, *self.samples, metrics=metrics), model
        )

    def fall_on_test(
        self,
        before: Scores,
        after: Scores,
        count: int,
        old: Detection | None,
        new: Detection | None,
    ) -> str | None:
        if self.calibration and self.calibration.tested and old and new and has_fallen(old, new):
            first, last = (format_metric("auc", scores["auc"]) for scores in (before, after))
            return f"the AUC fell from {first} to {last}"
        if self.test and is_plainly_worse(after, before, count):
            return f"the model went from {format_metrics(before)} to {format_metrics(after)}"
        return None

    def threshold_remark(self, tuned: Model) -> str | None:
        if self.calibration and tuned.card.threshold is not None:
            return self.calibration.remark(tuned.card.threshold)
        return None


@dataclass(frozen=True)
class Tuning:
    """A run whose arguments and data have been checked."""

    preparation: Preparation
    files: RunFiles
    calibration: Calibration | None
    changes: AskedChanges
    has_named_outputs: bool
    callbacks: Sequence[Callback]
    checkpoint_seconds: float
    profile: bool

    @property
    def _observers(self) -> list[Observer]:
        return [each for each in self.callbacks if isinstance(each, Observer)]

    def run(self) -> Result:
        files, data = self.files, self.preparation.data
        if data.test and not data.scorable(data.test):
            logger.warning("The test data has no labels, so it is not scored")
        _announce(self._observers, "Preparing to train")
        tuner, absence = self.preparation.tuner()
        files.check_result(tuner.runner)
        scoring = _Scoring.of(tuner, data, self.calibration and self.calibration.holding(tuner))
        source = f"{files.data}, " if files.data else ""
        with named_errors(f"{source}{scoring.part_name} data"):
            before, first_detection = scoring.before()
        entries, page = self._begin(tuner, scoring, before)
        recorders = [each for each in (page, files.log and JsonLog(files.log)) if each]
        callbacks = [*self.callbacks, *recorders]
        history = tuner.follow(callbacks, scoring.test, files.checkpoint, self.checkpoint_seconds)

        _announce(self._observers, "Checking and saving the result")
        with explaining_divergence(files.checkpoint):
            if not (tuner.recipe.keeps_best and tuner.first_scores):  # those were scored
                tuner.evaluate(*scoring.samples)  # a last step that diverged must not be saved
            tuned, shown, refusal, has_gone_on = self._outcome(tuner, absence, scoring)
        after, detection = scoring.after(shown)
        samples, overlaps = after.pop("samples"), after.pop("iou", ())
        precisions = after.pop("average_precision", ())
        if refusal:
            logger.warning("%s", refusal)
        elif fall := scoring.fall_on_test(before, after, samples, first_detection, detection):
            logger.warning("On the test data, which has no say, %s", fall)
        network = network_for_data(self.preparation.start, self.preparation.settings.outputs)
        result = Result(
            tuned,
            before,
            after,
            scoring.part_name,
            history,
            entries,
            refusal,
            tuner.profile(tuner.samples) if self.profile and not refusal else [],
            has_gone_on,
            None if refusal else scoring.threshold_remark(tuned),
            _named(network, overlaps),
            _named(network, precisions),
        )
        # A run that had finished before has no curves to replace its report with.
        had_finished = tuner.recipe.epochs and not history["loss"]
        if page and files.report and not (had_finished and files.report.exists()):
            _announce(self._observers, "Writing the report")
            if first_detection and detection:
                page._add_detections(first_detection, detection)
            _write_report(page, result, shown, files, tuner.recipe.keeps_best)
        return result

    def _begin(
        self, tuner: Tuner, scoring: _Scoring, before: Mapping[str, float]
    ) -> tuple[Entries, Report | None]:
        """Completes the recipe, and tells those who watch."""
        folder, page = self.files.checkpoint, None
        observers = self._observers
        if not tuner.is_resumed:
            Choosing(tuner, folder, partial(_announce, observers), bool(self.calibration)).run()
        settings = _with_saved_seed(self.preparation.settings, folder)
        entries = entries_of(tuner, settings, self.changes)
        if not self.has_named_outputs and entries["outputs"]["from"] == "argument":
            entries["outputs"]["from"] = "chosen"  # the data picked them
        if self.files.report:
            scored_on = f"{scoring.part_name} data"
            text = self.preparation.data.text
            page = Report(
                self.files.report, tuner, *scoring.samples, scored_on=scored_on, text=text
            )
        for observer in observers:
            observer.on_start(entries, tuner.plan, before, scoring.part_name)
        return entries, page

    def _outcome(
        self, tuner: Tuner, absence: Absence | None, scoring: _Scoring
    ) -> tuple[Model, Model, str | None, bool]:
        """The model to give back and the one to score, any refusal, and whether the held-out
        samples were learned at the end."""
        original, calibration = self.preparation.original, scoring.calibration
        judged, reason = _judged(tuner, original, absence)
        if calibration and not reason:
            if tuner.wishes.keep_best is not False:
                reason = calibration.objection(original, judged)
            judged = calibration.with_threshold(judged)
        if reason:
            return original, rounded_model(judged), _refusal(reason, self.files), False
        has_gone_on = calibration is None and tuner.finish()
        tuner.runner.release_memory()  # saving has needs of its own
        tuned = _delivered(tuner.model if has_gone_on else judged, self.files)
        shown = rounded_model(judged) if has_gone_on and not scoring.test else tuned
        return tuned, shown, None, has_gone_on


def _named(network: Model, shares: Sequence[float]) -> tuple[tuple[str, float], ...]:
    names = class_names_of(network, range(len(shares)))
    return tuple(zip(names, map(float, shares), strict=True))


def _with_saved_seed(settings: Settings, folder: Path | None) -> Settings:
    saved = saved_setup(folder) if folder else None
    seed = saved.settings["seed"] if saved else settings.seed
    if seed == settings.seed:
        return settings
    return replace(settings, seed=seed, sources={**settings.sources, "seed": "checkpoint"})


def _judged(
    tuner: Tuner, original: Model, absence: Absence | None
) -> tuple[Model, Objection | None]:
    """The model that training has led to, and what speaks against it."""
    model = tuner.model
    if tuner.wishes.keep_best is False:
        return model, None
    if absence:
        return absence.judged(tuner, model, original)
    return model, objection(tuner, rounded_model(model), original)


def _announce(observers: Sequence[Observer], stage: str) -> None:
    for observer in observers:
        observer.on_search(stage)


def _refusal(reason: Objection, files: RunFiles) -> str:
    outcome = "nothing was written" if files.output else "the result is the original"
    return (
        f"{reason.cause}, so {outcome}. {reason.advice}; or take the last epoch all the same, "
        f"with {setting('keep_best', False)}"
    )


def _write_report(
    page: Report, result: Result, model: Model, files: RunFiles, keeps_best: bool
) -> None:
    values = {name: entry["value"] for name, entry in settings_among(result.recipe).items()}
    is_best_shown = keeps_best and not result.has_learned_held_out
    page.write(
        result.history,
        model=model,
        best_epoch=(result.history.best_epoch or None) if is_best_shown else None,
        settings=files.by_role() | values,
        remarks=[*sentences(result.recipe), *result.remarks],
    )


def _delivered(model: Model, files: RunFiles) -> Model:
    """A file may round the weights, so it is the file that gets scored and returned."""
    if files.output is None:
        return rounded_model(model)
    write_or_rescue(partial(save, model), files.output)
    if is_adapter(files.output):  # PEFT's cannot be loaded, and neither form rounds anything
        return rounded_model(model)
    return load(path_to_reload(model, files.output), signature=signatures_of(model)[1])
