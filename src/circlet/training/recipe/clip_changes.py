"""How recordings are augmented: as the caller says, as a saved run did, or as serves most."""

import os
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from circlet.data import Dataset
from circlet.data.sound_augmentation import NO_BACKGROUND, SYNTHETIC, ClipAugment, ClipChanges
from circlet.support.arguments import finite_number, whole_number
from circlet.support.errors import DamagedCheckpointError, SettingsError, setting
from circlet.support.files import PathLike
from circlet.training.fit.run_folder import saved_setup
from circlet.training.recipe.recipe import Recipe
from circlet.training.recipe.summary import CHOSEN, Entries
from circlet.training.settings import DEFAULT, Settings

SHIFT, GAIN, SNR = 300, 6.0, 10.0
"""A deployed model hears a word anywhere in its window, at any level, and never in pure silence."""
MOST_DECIBELS = 100
ONLY_FOR_SOUND = ("gain", "background", "snr")


@dataclass(frozen=True)
class AskedChanges:
    """The flags for augmentation. None leaves a thing open."""

    flip: str | None
    shift: int | None
    noise: float
    gain: float | None
    background: PathLike | None
    snr: float | None

    def __post_init__(self) -> None:
        if self.shift is not None:
            whole_number("shift", self.shift, 0)
        finite_number("noise", self.noise)
        for name, lowest in (("gain", 0), ("snr", -MOST_DECIBELS)):
            value = getattr(self, name)
            is_valid = isinstance(value, Real) and lowest <= float(value) <= MOST_DECIBELS
            if value is not None and not is_valid:
                raise SettingsError(
                    f"{setting(name)} takes {lowest} to {MOST_DECIBELS} decibels, not {value!r}"
                )
        if self.background == "" or not isinstance(self.background, str | os.PathLike | None):
            raise SettingsError(
                f"{setting('background')} takes the path of some recordings, {SYNTHETIC} or "
                f"{NO_BACKGROUND}, not {self.background!r}"
            )

    @property
    def given(self) -> dict[str, Any]:
        values = {
            "shift": None if self.shift is None else int(self.shift),
            "gain": None if self.gain is None else float(self.gain),
            "background": self.background and os.fspath(self.background),
            "snr": None if self.snr is None else float(self.snr),
            "noise": float(self.noise) or None,
        }
        return {name: value for name, value in values.items() if value is not None}

    def entries(self, augment: object, is_resumed: bool) -> Entries:
        """For the recipe that is shown."""
        if not isinstance(augment, ClipAugment):
            return {}
        ours = "checkpoint" if is_resumed else CHOSEN
        return {
            name: {"value": value, "from": "argument" if name in self.given else ours}
            for name, value in asdict(augment.changes).items()
            if name in self.given or value not in (0, None, NO_BACKGROUND)
        }

    def check_not_for_sound(self, data: Dataset) -> None:
        for name in ONLY_FOR_SOUND:
            if name in self.given:
                raise SettingsError(f"{setting(name)} is for recordings, and {data.path} is none")


def _saved_changes(folder: Path | None, settings: Settings) -> ClipChanges | None:
    if not folder or not (saved := saved_setup(folder)):
        return None
    try:
        values = Recipe.of_run(saved, settings.epochs).clip_changes or {}
        return ClipChanges(**AskedChanges(None, **asdict(ClipChanges()) | values).given)
    except (TypeError, SettingsError):
        raise DamagedCheckpointError("the saved run's recipe is damaged") from None


def clip_augment(
    asked: AskedChanges, data: Dataset, settings: Settings, folder: Path | None
) -> ClipAugment | None:
    """Nothing is added to a run at a given rate, nor to one that learns what sounds normal."""
    assert data.sound
    if asked.flip is not None:
        raise SettingsError(f"{setting('flip')} is for pictures, and {data.path} is recordings")
    own_noise = str(data.sound.background or SYNTHETIC)
    changes = _saved_changes(folder, settings)
    if changes is None:
        is_chosen = settings.sources.get("lr", DEFAULT) == DEFAULT
        is_chosen = is_chosen and data.for_training().y is not None
        changes = ClipChanges(SHIFT, GAIN, own_noise) if is_chosen else ClipChanges()
    if asked.snr is not None and changes.background == NO_BACKGROUND:
        changes = replace(changes, background=own_noise)
    changes = replace(changes, **asked.given)
    if changes.background != NO_BACKGROUND and changes.snr is None:
        changes = replace(changes, snr=SNR)
    return ClipAugment.of(changes, data.sound.hearing) if changes else None
