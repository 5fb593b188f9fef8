"""Gathering a run for its page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from circlet.data.samples import Arrays
from circlet.ir import Model
from circlet.report.json_log import writable_path
from circlet.report.run import Evaluation, RunRecord, StepLog
from circlet.support.arguments import whole_number
from circlet.support.errors import SettingsError
from circlet.support.files import PathLike, atomic_write
from circlet.training.anomalies import Detection
from circlet.training.fit.callbacks import Callback
from circlet.training.metrics import ALL, checked_class_names, scores_by_output
from circlet.training.trainer import Trainer, interface_like, score_like

if TYPE_CHECKING:
    from circlet.data.tokenizer import Text
    from circlet.report.exhibits import Exhibit

History = Mapping[str, Sequence[float]]


class Report(Callback):
    """An HTML page about a run: make it first, give it to `fit` as a callback, then `write` it.

    Making it checks the path, and scores the trainer on `x` and `y` as it stands. With the
    `text` of their data set, the page quotes some samples.
    """

    def __init__(
        self,
        path: PathLike,
        trainer: Trainer,
        x: Any,
        y: Any = None,
        *,
        class_names: Sequence[str] | None = None,
        scored_on: str = "data",
        text: "Text | None" = None,
    ) -> None:
        self._path = writable_path(path)
        if not isinstance(trainer, Trainer):
            raise SettingsError(f"a report needs a Trainer, not a {type(trainer).__name__}")
        self._trainer, self._scored_on = trainer, str(scored_on)
        self._class_names = checked_class_names(class_names)
        self._first_model = trainer.model
        self._samples = trainer._samples(x, y).repeatable()
        self._before = self._score()
        self._steps = StepLog()
        self._detection: Detection | None = None
        self._text = text

    def _add_detections(self, before: Detection, after: Detection) -> None:
        """An anomaly detector's, on samples that a trainer never gets."""
        self._before, self._detection = _with_detection(self._before, before), after

    def on_step(self, done: int, total: int, loss: float) -> None:
        self._steps.on_step(done, total, loss)

    def on_epoch(self, epoch: int, metrics: Mapping[str, float]) -> None:
        self._steps.on_epoch(epoch, metrics)

    def write(
        self,
        history: History | None = None,
        *,
        model: Model | None = None,
        best_epoch: int | None = None,
        settings: Mapping[str, Any] | None = None,
        remarks: Sequence[str] = (),
    ) -> None:
        """Score the trainer again, or else `model`, and write the page atomically.

        `history` is what `fit` returned; by default, what this callback saw. `best_epoch` marks
        the epoch whose weights were kept, `settings` adds rows to the trainer's, and `remarks`
        are sentences for the top of the page.
        """
        from circlet.report.page import page

        trainer, source = self._trainer, self._first_model.source
        curves = _checked_history(self._steps.history if history is None else history)
        if settings is not None and not isinstance(settings, Mapping):
            raise SettingsError(f"settings must be a dict by name, not {settings!r}")
        run = RunRecord(
            title=Path(source.path).name if source else "Training report",
            scored_on=self._scored_on,
            settings=self._settings(settings or {}),
            before=self._before,
            after=_with_detection(self._score(model), self._detection),
            epochs=self._epochs(max(map(len, curves.values()), default=0)),
            history=curves,
            best_epoch=None if best_epoch is None else whole_number("best_epoch", best_epoch, 0),
            steps=self._steps,
            plan=trainer.plan,
            budget=trainer.settings.memory,
            threads=trainer.threads,
            remarks=[remarks] if isinstance(remarks, str) else list(map(str, remarks)),
        )
        if _classes_of(run.before) != _classes_of(run.after):
            raise SettingsError("the model to report on has other outputs than the trainer's")
        with atomic_write(self._path) as file:
            file.write(page(run, self._exhibits(run, model or trainer.model)).encode())

    def _exhibits(self, run: RunRecord, trained: Model) -> "list[Exhibit]":
        from circlet.report.exhibits import Showing, Stage
        from circlet.report.tasks import exhibits_of

        trainer = self._trainer
        if not isinstance(self._samples, Arrays):
            return []
        before, after = (
            Stage(interface_like(trainer, model).model, scores, trainer.threads)
            for model, scores in ((self._first_model, run.before), (trained, run.after))
        )
        ignored = trainer.settings.ignore_label
        return exhibits_of(
            Showing(self._samples, trainer.losses, before, after, ignored, self._text)
        )

    def _score(self, model: Model | None = None) -> Evaluation:
        trainer = self._trainer
        if model is None:
            scores = trainer.evaluate(self._samples, metrics=ALL)
        else:
            scores = score_like(trainer, model, self._samples, metrics=ALL)
        interface = interface_like(trainer, model or self._first_model)
        outputs = scores_by_output(interface, scores, self._class_names)
        return Evaluation(scores, outputs)

    def _settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        own = self._trainer.settings.as_dict() | {"loss": self._trainer.losses}
        del own["epochs"]  # only a default, which `fit` may not have used
        return dict(given) | {name: value for name, value in own.items() if name not in given}

    def _epochs(self, count: int) -> list[int]:
        """The numbers of the last `count` epochs. A resumed run does not start at 1."""
        seen = self._steps.epochs
        return seen[len(seen) - count :] if count <= len(seen) else list(range(1, count + 1))


def _with_detection(scored: Evaluation, found: Detection | None) -> Evaluation:
    if found is None:
        return scored
    return Evaluation(found.metrics() | scored.whole, scored.outputs, found)


def _classes_of(scored: Evaluation) -> list[tuple[int, list[str]]]:
    return [(len(output.class_names), list(output.metrics)) for output in scored.outputs]


def _checked_history(history: History) -> dict[str, list[float]]:
    try:
        return {str(name): [float(value) for value in values] for name, values in history.items()}
    except (AttributeError, TypeError, ValueError):
        raise SettingsError(
            "history must be what fit returns: a list of numbers for each metric"
        ) from None
