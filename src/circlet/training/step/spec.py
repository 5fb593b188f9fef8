"""A step as a frozen value. A Trainer, a plan and an export are each built from one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from circlet.analysis.obstacles import find_obstacles
from circlet.analysis.tail import without_tail
from circlet.compiler import StateLayout, Task, UpdateRule
from circlet.formats.checkpoints import CheckpointSpec
from circlet.ir import Array, Model
from circlet.runtime.interface import Interface, Shapes
from circlet.runtime.session import Predictor
from circlet.support.errors import SettingsError, setting
from circlet.training.optimizers import RelativeAdam
from circlet.training.select.masters import held_as_codes, with_current_codes
from circlet.training.select.selection import VERSION_1, Trained, least_trainable, select, terms_of
from circlet.training.settings import AUTO, Settings
from circlet.training.step.boxes import DETECTION
from circlet.training.step.losses import BALANCED, LOSSES, Weighting
from circlet.training.step.objective import LossTerm, Objective, StepTasks, TaskBuilder, ignoring
from circlet.training.step.origins import origins, range_rows
from circlet.training.step.outputs import for_kept_outputs, training_interface, unscored_state
from circlet.training.step.tokens import NEXT_TOKEN

NEEDS_DATA = {
    "trainable": "trainable='auto' chooses from the data, and has seen none yet; call "
    "prepare(x, y) first",
    "class_weights": "class_weights='balanced' counts the labels of whole arrays, and has seen "
    "none; call prepare(x, y) first, or list the weights",
}


@dataclass(frozen=True, eq=False)
class StepSpec:
    """It holds no state, needs no weights, and is the same for every target."""

    model: Model
    settings: Settings
    trained: Trained
    """The variables, and their layout in the state."""
    rule: UpdateRule
    objective: Objective
    predicted: Interface
    """What a prediction runs: the whole model if it can, or else its network."""
    predictor: Predictor
    checkpoint_spec: CheckpointSpec
    """What a checkpoint must fit."""
    example: tuple[Shapes, tuple[LossTerm, ...]] | None = None
    """The form of the latest training data, where nothing else bounds the shapes."""

    @property
    def interface(self) -> Interface:
        return self.objective.interface

    @property
    def network(self) -> Model:
        """The model without its tail."""
        return self.interface.model

    @cached_property
    def _board_predictions(self) -> dict[tuple[StepTasks, float], Task]:
        return {}

    def predict_within_batch(self, tasks: StepTasks, prepared_room: float = 0) -> Task:
        """A board may predict between two samples of a batch, whose gradients must survive it."""
        key = tasks, prepared_room
        if key not in self._board_predictions:
            forward, task = self.predictor.task_for(tasks.samples)
            self._board_predictions[key] = replace(
                task,
                graph=forward.with_real_outputs(),
                reserved_bytes=tasks.train.gradient_bytes,
                prepared_room=prepared_room,
            )
        return self._board_predictions[key]

    @property
    def layout(self) -> StateLayout:
        return self.trained.layout

    @cached_property
    def assumed(self) -> frozenset[str]:
        """The settings that only data can decide, if there was none. A spec is whole all the same:
        it trains the least that it can, weighs all classes alike, and takes the squared error."""
        is_assumed = {
            "trainable": self.settings.trainable == AUTO,
            "class_weights": self.settings.class_weights == BALANCED,
            "loss": None in self.objective.losses,
        }
        return frozenset(name for name in is_assumed if is_assumed[name])

    def require(self, name: str) -> None:
        """Refuse to go on with an assumption about that setting."""
        if name in self.assumed:
            raise SettingsError(NEEDS_DATA[name])

    @property
    def knows_shapes(self) -> bool:
        return self.interface.has_bounded_axes or self.example is not None

    def planned_tasks(self) -> StepTasks:
        """Those for the example; else for the largest shapes, with class indices as labels."""
        builder = self.objective.builder
        if self.example:
            return builder.tasks(*self.example)
        shapes = self.interface.planned_samples
        losses = builder.shaped(shapes).with_implied(self.objective.losses)
        if None in losses:
            raise SettingsError(
                "the model ends in neither a softmax nor a sigmoid, and there are no labels to go "
                f"by; name the loss ({setting('loss', ...)}): {', '.join(LOSSES)}"
            )
        terms = _index_terms(losses)
        return builder.tasks(shapes, ignoring(terms) if self.objective.expects_ignored else terms)

    def with_example(self, tasks: StepTasks) -> "StepSpec":
        is_recording = self.interface.chunks_in(tasks.samples) > 1
        is_bounded = self.interface.has_bounded_axes and not is_recording
        is_bounded &= tasks.terms[0].loss != DETECTION  # the data says how many boxes there are
        if is_bounded or self.example == (tasks.samples, tasks.terms):
            return self
        return replace(self, example=(tasks.samples, tasks.terms))

    def with_settings(self, settings: Settings, is_trial: bool = False) -> "StepSpec":
        return specify(self.model, settings, self, is_trial)

    def for_ranges(self, ranges: Mapping[str, Array]) -> "StepSpec":
        """For a state with these ranges, which come from outside."""
        trained = self.trained.for_ranges(next(iter(ranges.values()), None))
        if trained is self.trained:
            return self
        return specify(self.model, self.settings, self, trained=trained)

    def leaving_out(self, names: frozenset[str]) -> "StepSpec":
        """For data that has None for these outputs. The weights in training stay the same."""
        if names == self.interface.left_out:
            return self
        if getattr(self.settings.optimizer, "weight_decay", 0):
            kept = [each.name for each in self.interface.offered_outputs if each.name not in names]
            used = set(without_tail(self.model.graph, kept).tensors)
            if not used.issuperset(self.trained.variables.weights):
                raise SettingsError(
                    f"weight decay would shrink the weights that only {min(names)!r} needs, whose "
                    f"target is None; name the other outputs with {setting('outputs', ...)}"
                )
        return specify(self.model, self.settings, self, left_out=names)


def _index_terms(losses: Iterable[str | None]) -> tuple[LossTerm, ...]:
    return tuple(LossTerm(str(name), name in ("cross_entropy", NEXT_TOKEN)) for name in losses)


def _trained(model: Model, settings: Settings, like: StepSpec | None, is_trial: bool) -> Trained:
    trainable, outputs = settings.trainable, settings.outputs
    is_same_network = like and like.model is model and like.settings.outputs == outputs
    choice = (trainable, settings.masters)
    if like and is_same_network and (like.settings.trainable, like.settings.masters) == choice:
        return like.trained
    if trainable == AUTO:
        selection = select(model, least_trainable(model, outputs), False, outputs)
    else:
        selection = select(model, trainable, not is_trial, outputs)
    coded = held_as_codes(model, selection) if settings.masters == "int8" else ()
    trained = Trained(model, selection, coded)
    # Version 1 moved every range, and a board cannot compile again when it loads such a state.
    return trained.simulated() if terms_of(model, trainable)[:1] == [VERSION_1] else trained


def _predicting(model: Model, settings: Settings, network: Interface) -> Interface:
    """Predictions go through the tail, if it can run."""
    if network.model is model or find_obstacles(model.graph):
        return network
    whole = Interface(model, settings.input_shapes)
    return whole if whole.file_batch_size == network.file_batch_size else network


def specify(
    model: Model,
    settings: Settings,
    like: StepSpec | None = None,
    is_trial: bool = False,
    left_out: frozenset[str] | None = None,
    trained: Trained | None = None,
) -> StepSpec:
    """The spec, as far as the model and the settings decide it.

    It keeps what data has told `like`, and shares every part of that which is the same. A trial is
    only planned or measured, so its weights are not checked.
    """
    if settings.masters == "int8":
        model = with_current_codes(model)
    if like and like.settings.outputs != settings.outputs:
        like = None
    if left_out is None:
        left_out = like.interface.left_out if like else unscored_state(model, settings)
    interface = training_interface(model, settings.outputs, settings.input_shapes, left_out)
    trained = trained or _trained(model, settings, like, is_trial)
    averaged_over = settings.batch_size if settings.reduction == "mean" else 1
    rule = replace(settings.optimizer.rule(averaged_over), is_fused=settings.fused_update)
    if isinstance(settings.optimizer, RelativeAdam):
        rule = replace(rule, by_tensor=trained.channel_attrs(settings.optimizer.blank_size))
    weighting = Weighting(
        settings.label_smoothing,
        settings.class_weights,
        for_kept_outputs(interface, settings.loss_weights),
        settings.ignore_label,
    )

    if like and like.interface.left_out != left_out:
        like = None
    parts = (trained, rule, weighting)
    if like and parts == (like.trained, like.rule, like.objective.builder.weighting):
        builder, predicted, predictor = like.objective.builder, like.predicted, like.predictor
    else:
        builder = TaskBuilder(interface, trained.variables, trained.layout, rule, weighting)
        predicted = _predicting(model, settings, interface)
        predictor = Predictor(predicted, trained.variables, trained.layout)
    if like and settings.loss == like.settings.loss:
        objective, example = like.objective.on(builder), like.example
    else:
        objective, example = Objective.named(builder, settings.loss), None
    checkpoint_spec = CheckpointSpec(
        model,
        trained.tensors,
        settings.optimizer.name,
        rule.moments,
        averaged_over,
        ranges=trained.ranges,
        channels=trained.channels,
        origins=tuple(origins(trained)),
        range_rows=range_rows(trained),
        first_values=partial(trained.first_values, settings.seed),
    )
    return StepSpec(
        model, settings, trained, rule, objective, predicted, predictor, checkpoint_spec, example
    )
