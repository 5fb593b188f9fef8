"""Computing what a frozen backbone makes of a sample once, instead of in every epoch.

Whether a task runs in halves follows from shapes and settings alone. If it does, features that are
in memory, on disk or computed again are the same bits, so the machine's room changes no result.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from circlet.compiler import Task
from circlet.data.spool import CHUNK_BYTES
from circlet.ir import FLOAT32, Array, run_time_bytes
from circlet.ir.blocks import disk_file
from circlet.runtime.engine import Engine
from circlet.support import limits
from circlet.training.step.feature_store import FeatureStore, FileStore, MemoryStore, arrays_like
from circlet.training.step.halves import Halves, Splitter, split_task
from circlet.training.step.objective import Batch, StepTasks
from circlet.training.streaming import Bucketed, Uniform

TRAINED_BYTES, SCORED_BYTES = 256 << 20, 4 << 20
"""The most that is held in memory. Scored data is read in order, which a file does well. Past these
sizes, a task whose features are too cheap to be worth a disk stays whole."""
MEMORY_SHARE = 1 / 8
"""Of the machine's, for one data set."""
MOST_BATCH_BYTES = 64 << 20
LEAST_BACKBONE_SHARE = 1 / 4

READ_BYTES = 4096
"""What asking the system for a row costs, beyond the row."""
FLOPS_PER_CACHED_BYTE, FLOPS_PER_DISK_BYTE = 6, 32
"""What each lane of each thread computes while a byte is read: from a file that fits in the
system's cache, and from one that does not."""
SPARE_DISK_BYTES, SPARE_STATES = 256 << 20, 4
"""Left free for checkpoints and the result."""

WINDOW_BYTES, WINDOW_FLOPS = 1 << 18, 1e9
"""About how much is got ready at a time. Callbacks and checkpoints wait meanwhile."""

log = logging.getLogger("circlet")


def _row_bytes(task: Task) -> int:
    return sum(map(run_time_bytes, task.graph.inputs))


class Features:
    """Data as the head takes it. A sample's features are computed when they are first needed."""

    def __init__(self, engine: Engine, data: Uniform, halves: Halves, tasks: StepTasks) -> None:
        self._engine, self.data, self.halves, self.tasks = engine, data, halves, tasks
        self.samples, self.all_tasks = data.samples, [tasks]
        self.store: FeatureStore | None = None
        self._is_stored = np.zeros(data.samples, bool)

        batch_size = engine.planner.batch_size
        self.program = program = engine.planner.program(halves.backbone, batch_size)
        self.flops = sum(call.flops for call in program.body) / program.micro_batch
        self.row_bytes = _row_bytes(halves.head)
        rows = min(WINDOW_BYTES / self.row_bytes, WINDOW_FLOPS / max(self.flops, 1))
        self.window_rows = batch_size * max(int(rows) // batch_size, 1)
        at_once = program.micro_batch * program.workers
        self._stride = at_once * max(WINDOW_BYTES // (at_once * _row_bytes(halves.backbone)), 1)
        self.room: int | None = None
        """Under a budget, what the arena may hold while a window of features lies beside it."""

    def pays_on_disk(self, flops_per_byte: float) -> bool:
        target = self.program.target
        cost = flops_per_byte * target.isa.lanes * target.threads
        return self.flops >= cost * (self.row_bytes + READ_BYTES)

    def take_over(self, other: "Features") -> None:
        """From those of the same data and frozen layers, in a step that is otherwise another."""
        if (other.program.options, other.row_bytes) == (self.program.options, self.row_bytes):
            self.store, self._is_stored = other.store, other._is_stored

    def _compute_few(self, rows: Array) -> list[Array]:
        batch, picked = self.data.pick(rows)
        if batch.tasks is not self.data.tasks:
            # Soft labels that happen to be one-hot became indices. The first sample's are not.
            batch = self.data.pick(np.append(rows, 0))[0].rows(0, len(rows))
        arrays = batch.arrays if batch is not self.data else [a[picked] for a in batch.arrays]
        backbone = self.halves.backbone
        features, _ = self._engine.run(backbone, arrays[: len(backbone.graph.inputs)])
        return [*features, *(arrays[index] for index in self.halves.passed_on)]

    def compute(self, rows: Array) -> list[Array] | None:
        """None if some are not finite, as behind a mask: a head would refuse them as bad data."""
        arrays: list[Array] = []
        for start in range(0, len(rows), self._stride):
            parts = self._compute_few(rows[start : start + self._stride])
            if not all(np.isfinite(part).all() for part in parts if part.dtype == FLOAT32):
                return None
            if len(rows) <= self._stride:
                return parts
            arrays = arrays or arrays_like(parts, len(rows))
            for array, part in zip(arrays, parts, strict=True):
                array[start : start + self._stride] = part
        return arrays

    def _through(self, store: FeatureStore, rows: Array) -> list[Array] | None:
        missing = rows[~self._is_stored[rows]]
        if len(missing):
            if (arrays := self.compute(missing)) is None:
                return None
            store.write(missing, arrays)
            self._is_stored[missing] = True
            if len(missing) == len(rows):
                return arrays
            del arrays
        return store.read(rows)

    def read(self, rows: Array) -> Batch | None:
        """None if the whole task has to run on these rows."""
        if self.room is not None and self._engine.held_bytes > self.room:
            self._engine.release_workspace()
        try:
            arrays = self._through(self.store, rows) if self.store else self.compute(rows)
        except OSError as error:
            if not isinstance(self.store, FileStore):
                raise
            log.warning("The file of features failed (%s), so they are computed anew", error)
            self.store = None
            arrays = self.compute(rows)
        return None if arrays is None else Batch(arrays, self.tasks)

    def chunks(self) -> Iterator[Batch]:
        for start in range(0, self.samples, self.window_rows):
            rows = np.arange(start, min(start + self.window_rows, self.samples))
            if batch := self.read(rows):
                yield batch
                continue
            for first in range(0, len(rows), self._stride):
                batch, picked = self.data.pick(rows[first : first + self._stride])
                yield batch.rows(picked[0], picked[-1] + 1)


class FeatureMaker:
    """It decides for an engine which data runs in halves, and where its features are kept."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._planner = engine, engine.planner
        self._splitter = Splitter(engine.planner)

    def for_buckets(self, data: Bucketed, step: Task | None, is_reused: bool) -> list[Features]:
        """For scoring beside that `step`, or else for training. All parts have them, or none."""
        if not (is_reused and self._has_costly_backbone(data.tasks.train, len(data.tasks.terms))):
            return []
        found = []
        for part in data.parts:
            if step:
                features = self.for_scoring(part, step, is_reused)
            else:
                features = self.for_training(part, is_reused)
            if features is None:
                return []
            found.append(features)
        return found

    @staticmethod
    def _has_costly_backbone(task: Task, targets: int) -> bool:
        """A mere look-up of the tokens is not worth two more Programs for each bucket."""
        halves = split_task(task, targets)
        if halves is None:
            return False
        return len(halves.backbone.graph.nodes) >= LEAST_BACKBONE_SHARE * len(task.graph.nodes)

    def for_training(self, data: Uniform, is_reused: bool) -> Features | None:
        halves = self._halves(data, data.tasks.train, data.tasks.train)
        if halves is None:
            return None
        tasks = replace(data.tasks, train=halves.head)
        return self._features(data, halves, tasks, TRAINED_BYTES, is_reused)

    def for_scoring(self, data: Uniform, step: Task, is_reused: bool) -> Features | None:
        halves = self._halves(data, data.tasks.evaluate, step)
        if halves is None:
            return None
        tasks = replace(data.tasks, evaluate=halves.head)
        return self._features(data, halves, tasks, SCORED_BYTES, is_reused)

    def _halves(self, data: Uniform, task: Task, step: Task) -> Halves | None:
        targets = len(data.tasks.terms)
        if len(data.all_tasks) > 1 or (targets > 1 and data.tasks.ignores):
            return None
        return self._splitter.halves(task, targets, step)

    def _features(
        self, data: Uniform, halves: Halves, tasks: StepTasks, most_held: int, is_reused: bool
    ) -> Features | None:
        features = Features(self._engine, data, halves, tasks)
        if not (self._is_worthwhile(features, most_held) and self._fits_budget(features)):
            return None
        examples = features.compute(np.arange(1))
        if examples is None:
            return None
        if is_reused:
            features.store = self._store(features, examples, most_held)
        return features

    def _is_worthwhile(self, features: Features, most_held: int) -> bool:
        if features.row_bytes * min(features.window_rows, features.samples) > MOST_BATCH_BYTES:
            return False
        is_small = features.row_bytes * features.samples <= most_held
        may_be_held = is_small and self._planner.memory is None
        return may_be_held or features.pays_on_disk(FLOPS_PER_CACHED_BYTE)

    def _fits_budget(self, features: Features) -> bool:
        """The halves take turns, so both must be bound at once."""
        planner = self._planner
        if planner.memory is None:
            return True
        # They are held twice while they are put together. Little counts as data that is read.
        window = 2 * features.window_rows * features.row_bytes
        room = planner.memory - planner.state_bytes - (window if window > CHUNK_BYTES else 0)
        programs = (features.program, self._splitter.program(features.halves.head))
        workspace = max(planner.planned_workspace or 0, *(p.workspace_bytes for p in programs))
        features.room = room
        return workspace + sum(program.prepared_bytes for program in programs) <= room

    def _store(
        self, features: Features, examples: Sequence[Array], most_held: int
    ) -> FeatureStore | None:
        size = features.samples * sum(example.nbytes for example in examples)
        machine = limits.machine_bytes()
        if self._planner.memory is None and size <= min(most_held, MEMORY_SHARE * machine):
            return MemoryStore(examples, features.samples)
        cost = FLOPS_PER_CACHED_BYTE if 2 * size <= machine else FLOPS_PER_DISK_BYTE
        if not features.pays_on_disk(cost):
            return None
        spare = SPARE_DISK_BYTES + SPARE_STATES * self._planner.state_bytes
        file = disk_file(size, spare=spare + features.program.constant_bytes)
        if file is None:
            log.info("No disk has room for the frozen layers' results, so each epoch runs them")
        return FileStore(examples, file) if file else None
