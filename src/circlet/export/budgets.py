"""Fitting an export into its RAM and flash: those that were given, or else its board's."""

import contextlib
import logging
from dataclasses import replace
from typing import Any

from circlet.compiler.memory.budget import BAND_SLOWDOWN, banded_bytes
from circlet.data.front_ends import front_end_in_c
from circlet.export.additions import warn_of_left_out
from circlet.export.board import EXAMPLE_FLASH, example_ram_bytes
from circlet.export.firmware import Firmware
from circlet.export.sizes import LIBRARY_RAM_BYTES, sized_plan, stack_bytes
from circlet.export.slots import PAGE_BYTES
from circlet.ir import Model
from circlet.kernels.boards import Board
from circlet.kernels.target import export_target
from circlet.support.errors import BudgetError, setting
from circlet.support.text import format_bytes
from circlet.training.resolution import require_choice, resolve
from circlet.training.select.selection import least_trainable
from circlet.training.settings import Settings, parse_size, resolve_settings
from circlet.training.step.advice import advice
from circlet.training.step.objective import StepTasks
from circlet.training.step.plan import fits_readily
from circlet.training.step.spec import StepSpec

UNDECIDED_BYTES = 2048
"""Of flash, for what the data settles only after the choice of weights, such as class weights."""
WHOLE_SHARE = 1 / 4
"""Of a board's RAM. Frozen layers that would take more run in bands, even if they fit."""

log = logging.getLogger("circlet")


def _flash_bytes(firmware: Firmware) -> int:
    return sized_plan(firmware).flash_bytes


def _with_memory(spec: StepSpec, memory: int) -> StepSpec:
    return spec.with_settings(replace(spec.settings, memory=memory))


def _amount(size: int) -> str:
    return f"{size:,} bytes ({format_bytes(size, up=True)})"


class Budgets:
    """A budget that was given is kept, or the export is refused. A board's own is kept if it can
    be, with room for the example program; otherwise the plan is the smallest, with a warning."""

    def __init__(
        self,
        model: Model,
        target: str,
        flash: int | str | None,
        name: str = "model",
        page_bytes: int = PAGE_BYTES,
    ) -> None:
        front_end = front_end_in_c(model)
        front_end_bytes = front_end.state_bytes if front_end else 0
        self.target = replace(export_target(target), front_end_bytes=front_end_bytes)
        self._name, self._page_bytes = name, page_bytes
        self._board = board = self.target.board
        self.flash = None if flash is None else parse_size(flash, "flash")
        self._flash_limit = self.flash or (board.flash_bytes - EXAMPLE_FLASH if board else None)
        self._least_fits: bool | None = None

    def settings(self, model: Model, **given: Any) -> Settings:
        return resolve_settings(model, has_budget=self._flash_limit is not None, **given)

    def spec(self, model: Model, settings: Settings, data: tuple[Any, Any] | None) -> StepSpec:
        spec = resolve(model, settings, data, self.target, self._may_train)
        require_choice(spec)
        return spec

    def firmware(self, spec: StepSpec) -> Firmware:
        board = self._board
        if board and spec.settings.memory is None:
            firmware = self._in_cheap_bands(board, self._within_boards_ram(board, spec))
        else:
            firmware = self._within_flash(spec)
        needed = _flash_bytes(firmware)
        if self.flash and needed > self.flash:
            error = BudgetError(
                f"the flash budget of {self.flash:,} bytes is too small: the smallest that works "
                f"is {self._flash_advice(firmware, self.flash)}"
            )
            error.smallest_bytes = needed
            raise error
        warn_of_left_out(firmware)
        if board:
            self._tell_defaults(board, spec.settings)
        if board and not self.flash and needed > board.flash_bytes:
            log.warning(
                "A common %s has %s of flash, and this needs %s. If your chip has more, give %s",
                board.core,
                format_bytes(board.flash_bytes),
                self._flash_advice(firmware, board.flash_bytes),
                setting("flash", ...),
            )
        return firmware

    def _tell_defaults(self, board: Board, settings: Settings) -> None:
        defaults = {}
        if settings.memory is None:
            defaults[setting("memory")] = f"{format_bytes(board.ram_bytes)} of RAM"
        if self.flash is None:
            defaults[setting("flash")] = f"{format_bytes(board.flash_bytes)} of flash"
        if defaults:
            sizes, flags = " and ".join(defaults.values()), " and ".join(defaults)
            log.info("Planned for a common %s with %s; see %s", board.core, sizes, flags)

    def _with_default_memory(self, board: Board, spec: StepSpec) -> StepSpec:
        if not spec.knows_shapes:
            return spec  # planning will ask for them
        return _with_memory(spec, max(board.ram_bytes - example_ram_bytes(spec), 1))

    def _within_boards_ram(self, board: Board, spec: StepSpec) -> Firmware:
        try:
            return self._within_flash(self._with_default_memory(board, spec))
        except BudgetError as error:
            smallest, what_helps = error.smallest_bytes, error.advice
        assert smallest is not None
        beside = stack_bytes(self.target, self._page_bytes) + LIBRARY_RAM_BYTES
        firmware = self._within_flash(_with_memory(spec, max(smallest, board.ram_bytes - beside)))
        if (needed := firmware.plan.arena_bytes + beside) > board.ram_bytes:
            log.warning(
                "A common %s has %s of RAM, and even the smallest plan, which this is, needs %s. "
                "%s. If your chip has more, give %s for a faster plan",
                board.core,
                format_bytes(board.ram_bytes),
                _amount(needed),
                what_helps,
                setting("memory", ...),
            )
        return firmware

    def _in_cheap_bands(self, board: Board, whole: Firmware) -> Firmware:
        """The rest of the firmware wants the board's RAM too, and bands are nearly free."""
        spec, room = whole.spec, int(WHOLE_SHARE * board.ram_bytes)
        tasks = spec.planned_tasks()
        training = banded_bytes(tasks.train, whole.target, room)
        predicting = training and banded_bytes(spec.predict_within_batch(tasks), whole.target, 0)
        if not (training and predicting):
            return whole
        memory = whole.plan.state_bytes + max(training, predicting)
        if memory >= whole.plan.arena_bytes:
            return whole
        try:
            banded = self._within_flash(_with_memory(spec, memory))
        except BudgetError:
            return whole
        pairs = (banded.train, whole.train), (banded.predict, whole.predict)
        is_quick = all(new.cycles <= BAND_SLOWDOWN * old.cycles for new, old in pairs)
        return banded if is_quick and _flash_bytes(banded) <= (self._flash_limit or 0) else whole

    def _within_flash(self, spec: StepSpec) -> Firmware:
        """The fastest if that fits, and otherwise the one that takes least."""
        fastest = Firmware(spec, self.target, self._name, self._page_bytes)
        has_copies = fastest.train.prepared_bytes or fastest.predict.prepared_bytes
        if has_copies and self._flash_limit and _flash_bytes(fastest) > self._flash_limit:
            sparing = replace(self.target, spares_flash=True)
            with contextlib.suppress(BudgetError):  # what is not prepared needs scratch
                smaller = Firmware(spec, sparing, self._name, self._page_bytes)
                return min(fastest, smaller, key=_flash_bytes)
        return fastest

    def _flash_advice(self, firmware: Firmware, limit: int) -> str:
        spec, plan = firmware.spec, sized_plan(firmware)

        def fits(settings: Settings) -> bool:
            trial = spec.with_settings(settings, is_trial=True)
            fits_ram = fits_readily(trial, self.target, spec.planned_tasks())
            return fits_ram and _flash_bytes(self._within_flash(trial)) <= limit

        return (
            f"{_amount(plan.flash_bytes)}, with {plan.flash_weight_bytes:,} for weights and "
            f"{2 * plan.slot_bytes:,} for two checkpoint slots. "
            f"{advice(spec.model, spec.settings, fits)}"
        )

    def _may_train(self, spec: StepSpec, like: StepTasks) -> bool:
        """For `trainable="auto"`: whether a selection fits both budgets."""
        spec = spec.with_example(spec.objective.builder.tasks(like.samples, like.terms))
        if self._board and spec.settings.memory is None:
            spec = self._with_default_memory(self._board, spec)
        if not fits_readily(spec, self.target, like):
            return False
        if self._flash_limit is None or not (self.flash or self._is_boards_flash_in_reach(spec)):
            return True
        return _flash_bytes(self._within_flash(spec)) + UNDECIDED_BYTES <= self._flash_limit

    def _is_boards_flash_in_reach(self, spec: StepSpec) -> bool:
        """If the frozen weights alone are too many, the chip must be another."""
        if self._least_fits is None:
            least = least_trainable(spec.model, spec.settings.outputs)
            settings = replace(spec.settings, trainable=least, memory=None)
            needed = _flash_bytes(self._within_flash(spec.with_settings(settings, is_trial=True)))
            self._least_fits = needed + UNDECIDED_BYTES <= (self._flash_limit or 0)
        return self._least_fits
