"""What a step needs on a target, known before it runs, and whether that fits its budget."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from circlet.compiler import Program, Task
from circlet.compiler.memory.placement import Footprint
from circlet.compiler.pipeline import dump
from circlet.ir import Graph
from circlet.kernels import Target
from circlet.ops import PRIMITIVES
from circlet.runtime.engine import Planner
from circlet.support.errors import (
    BudgetError,
    SettingsError,
    UnsupportedError,
    named_errors,
    setting,
)
from circlet.support.files import PathLike
from circlet.training.settings import Settings
from circlet.training.step.advice import advice
from circlet.training.step.objective import StepTasks
from circlet.training.step.plan_picture import save_picture
from circlet.training.step.spec import StepSpec
from circlet.training.step.tokens import predicts_tokens


@dataclass(frozen=True)
class LayerCost:
    name: str
    flops: int
    """In one step, forward and backward."""
    bytes: int
    """What it holds in the workspace when that is fullest."""


@dataclass(frozen=True)
class Plan:
    """The first five sizes and `front_end_bytes` add up to `arena_bytes`."""

    weight_bytes: int
    """Of the weights in training."""
    optimizer_bytes: int
    gradient_bytes: int
    activation_bytes: int
    """With their gradients, the current samples, and any gaps between buffers."""
    scratch_bytes: int
    """The kernels' own, and copies of weights that last a step at most."""
    constant_bytes: int
    """Frozen weights, used as they lie."""
    prepared_bytes: int
    """Packed, widened or folded copies of frozen weights."""
    ram_bytes: int
    """What a budget bounds: the arena, and on a host the prepared copies."""
    lower_bound_bytes: int
    """The most of the arena that is in use at once."""
    micro_batch: int
    lanes: int
    """How many micro-batches run side by side."""
    flops: int
    """Of one step."""
    repeated_flops: int
    """The part of them that computes results again, to save memory."""
    weight_count: int
    """How many values train."""
    layers: tuple[LayerCost, ...] = field(repr=False, compare=False)
    """Those with the most work first."""
    _footprint: Footprint = field(repr=False, compare=False)
    _find_smallest: Callable[[], int] = field(repr=False, compare=False)
    _dump: Callable[[str], str] = field(repr=False, compare=False)
    stack_bytes: int = 0
    """An upper bound. This and the sizes below are an export's, and otherwise 0."""
    library_bytes: int = 0
    """The C library's own data."""
    flash_weight_bytes: int = 0
    """Frozen weights with their prepared copies, and the first values of the others."""
    table_bytes: int = 0
    code_bytes: int = 0
    """An upper bound."""
    slot_bytes: int = 0
    """Of each of the two checkpoint slots."""
    front_end_bytes: int = 0
    """The part of the arena that holds the latest second of sound."""

    @property
    def total_ram_bytes(self) -> int:
        return self.ram_bytes + self.stack_bytes + self.library_bytes

    @property
    def flash_bytes(self) -> int:
        """What a budget of flash bounds."""
        return self.flash_weight_bytes + self.table_bytes + self.code_bytes + 2 * self.slot_bytes

    @property
    def state_bytes(self) -> int:
        return self.front_end_bytes + self.weight_bytes + self.optimizer_bytes

    @property
    def workspace_bytes(self) -> int:
        return self.gradient_bytes + self.activation_bytes + self.scratch_bytes

    @property
    def arena_bytes(self) -> int:
        return self.state_bytes + self.workspace_bytes

    @property
    def smallest_bytes(self) -> int:
        """The smallest budget that works for these settings. Finding it takes a search."""
        return self._find_smallest()

    def as_dict(self) -> dict[str, Any]:
        totals = ["arena_bytes", "state_bytes", "workspace_bytes", "smallest_bytes"]
        totals += ["total_ram_bytes", "flash_bytes"]
        names = totals + [entry.name for entry in fields(self) if entry.repr]
        return {name: getattr(self, name) for name in names} | {
            "layers": [asdict(layer) for layer in self.layers]
        }

    def dump(self, stage: str) -> str:
        """The step's graph or Program after that stage of the compiler, as text."""
        return self._dump(stage)

    def plot(self, path: PathLike) -> None:
        """Draw the arena over the time of one micro-batch, as a .png, .svg or .pdf file."""

        save_picture(path, self, self._footprint)


def _layer_costs(program: Program, micro_batches: int) -> tuple[LayerCost, ...]:
    flops: Counter[str] = Counter()
    for call in (*program.prepare, *program.gather, *program.update):
        flops[call.layer] += call.flops
    for call in program.body:
        flops[call.layer] += micro_batches * call.flops
    held: Counter[str] = Counter()
    for block in program.footprint.fullest():
        held[block.layer] += program.workers * block.buffer.size
    return tuple(LayerCost(name, count, held[name]) for name, count in flops.most_common())


def plan_of(
    planner: Planner, task: Task, others: Sequence[Task], loaded: Graph, beside: Task | None = None
) -> Plan:
    """A budget has to fit the `others` too. A fixed arena has to hold the task `beside` it."""
    program = planner.program(task, planner.batch_size)
    micro_batches = math.ceil(planner.batch_size / program.micro_batch)
    layers, live = _layer_costs(program, micro_batches), program.footprint.at_peak()
    workspace_bytes, front_end_bytes = program.workspace_bytes, planner.target.front_end_bytes
    if beside:
        workspace_bytes = max(workspace_bytes, planner.program(beside, 1).workspace_bytes)
    return Plan(
        weight_bytes=task.state.vector_bytes,
        optimizer_bytes=planner.state_bytes - task.state.vector_bytes - front_end_bytes,
        front_end_bytes=front_end_bytes,
        gradient_bytes=live["gradients"],
        activation_bytes=workspace_bytes - live["gradients"] - live["scratch"],
        scratch_bytes=live["scratch"],
        constant_bytes=program.constant_bytes,
        prepared_bytes=program.prepared_bytes,
        ram_bytes=planner.state_bytes + max(program.ram_bytes, workspace_bytes),
        lower_bound_bytes=planner.state_bytes + sum(live.values()),
        micro_batch=program.micro_batch,
        lanes=program.workers,
        flops=sum(layer.flops for layer in layers),
        repeated_flops=micro_batches * program.repeated_flops,
        weight_count=task.state.count,
        layers=layers,
        _footprint=program.footprint,
        _find_smallest=functools.partial(planner.smallest_bytes, [task, *others]),
        _dump=functools.partial(dump, loaded, task, program.options),
    )


def planner_for(spec: StepSpec, target: Target) -> Planner:
    state_bytes = target.control_bytes + spec.layout.vector_bytes * (1 + len(spec.rule.moments))
    if target.has_fixed_arena:
        state_bytes += -state_bytes % target.alignment  # the workspace follows at once
    return Planner(target, spec.settings.batch_size, state_bytes, spec.settings.memory)


def _beside_training(spec: StepSpec, target: Target, tasks: StepTasks) -> list[Task]:
    """The other tasks that share the arena."""
    if target.streams_samples and predicts_tokens(spec.network):
        raise UnsupportedError(
            "an export does not take the loss next_token; give it arrays and cross_entropy, with "
            "each position's next token as its label"
        )
    if target.streams_samples:
        return [spec.predict_within_batch(tasks)]
    if predicts_tokens(spec.network):
        return [tasks.evaluate]  # no run needs all logits, which would outweigh the step
    return [tasks.evaluate, spec.predictor.task_for(tasks.samples)[1]]


def board_prediction(spec: StepSpec, planner: Planner, tasks: StepTasks) -> Task:
    """From call to call it keeps what it makes of the trained weights, or as much as fits."""
    plain, whole = spec.predict_within_batch(tasks), spec.predict_within_batch(tasks, math.inf)
    graph = plain.graph
    on_weights = graph.downstream_of(plain.state.tensors) - graph.downstream_of(graph.inputs)
    if all(PRIMITIVES[node.op].is_view for node in graph.nodes if node.output in on_weights):
        return plain
    if planner.memory is None or planner.fits_readily(whole):
        return whole
    spare = planner.memory - planner.state_bytes - planner.program(plain, 1).workspace_bytes
    for share in (1, 0.9):  # gaps between buffers may take a little of it
        partial = spec.predict_within_batch(tasks, share * spare)
        if spare and planner.fits(partial):
            return partial
    return plain


def plan_step(spec: StepSpec, planner: Planner) -> Plan:
    if not spec.knows_shapes:
        raise SettingsError(
            f"{spec.model.label} has inputs of unknown size, which a plan depends on; give "
            f"their largest shapes ({setting('input_shapes', ...)}), or some data"
        )
    tasks = spec.planned_tasks()
    check_batch_size(spec, tasks)
    reserve(spec, planner, tasks)
    others = _beside_training(spec, planner.target, tasks)
    if planner.target.streams_samples:
        chosen = board_prediction(spec, planner, tasks)
        return plan_of(planner, tasks.train, others, spec.model.graph, chosen)
    return plan_of(planner, tasks.train, others, spec.model.graph)


def check_batch_size(spec: StepSpec, tasks: StepTasks) -> None:
    with named_errors(f"the batch size ({setting('batch_size', ...)}) does not fit"):
        spec.interface.check_count(tasks.forward, spec.settings.batch_size)


def check_budget(spec: StepSpec, planner: Planner) -> None:
    """Fail now if it is too small, unless data has yet to have its say in the plan."""
    can_plan = spec.knows_shapes and spec.assumed.isdisjoint({"loss", "trainable"})
    if spec.settings.memory is not None and can_plan:
        reserve(spec, planner, spec.planned_tasks())


def reserve(spec: StepSpec, planner: Planner, tasks: StepTasks, *validation: StepTasks) -> None:
    """Check that training, evaluating and predicting all fit the budget."""
    if spec.settings.memory is None:
        return
    is_shorter = planner.is_shorter_bucket(tasks.train)
    others = [] if is_shorter else _beside_training(spec, planner.target, tasks)
    try:
        planner.reserve(tasks.train, [*others, *(each.evaluate for each in validation)])
    except BudgetError as error:
        would_fit = functools.partial(_would_fit, spec, planner.target, tasks)
        what_helps = advice(spec.model, spec.settings, would_fit)
        advised = BudgetError(f"{error}. {what_helps}")
        advised.smallest_bytes, advised.advice = error.smallest_bytes, what_helps
        raise advised from None


def fits_readily(spec: StepSpec, target: Target, like: StepTasks) -> bool:
    """For the shapes and losses of another spec's tasks, and for the largest shapes declared."""
    tasks = spec.objective.builder.tasks(like.samples, like.terms)
    planned = spec.with_example(tasks).planned_tasks()
    steps = dict.fromkeys([tasks.train, planned.train])
    fits = planner_for(spec, target).fits_readily
    return all(map(fits, [*steps, *_beside_training(spec, target, planned)]))


def _would_fit(spec: StepSpec, target: Target, like: StepTasks, settings: Settings) -> bool:
    if settings.masters != spec.settings.masters and not target.has_fixed_arena:
        return False  # `train` has no such flag
    return fits_readily(spec.with_settings(settings, is_trial=True), target, like)
