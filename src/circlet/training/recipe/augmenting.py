"""How samples are augmented: as the caller says, as a saved run did, or as serves most."""

import os
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from circlet.analysis.detector import candidate_scores
from circlet.data import Dataset
from circlet.data.augmentation import Augment
from circlet.data.samples import as_arrays
from circlet.data.sound_augmentation import (
    NO_BACKGROUND,
    SYNTHETIC,
    Augmentation,
    ClipAugment,
    ClipChanges,
)
from circlet.runtime.interface import Interface
from circlet.support.arguments import finite_number, whole_number
from circlet.support.errors import DamagedCheckpointError, SettingsError, setting
from circlet.support.files import PathLike
from circlet.training.fit.run_folder import saved_setup
from circlet.training.recipe.recipe import Recipe
from circlet.training.settings import Settings

SHIFT, GAIN, SNR = 300, 6.0, 10.0
"""A deployed model hears a word anywhere in its window, at any level, and never in pure silence."""
BOX_SHIFT = 0.1
"""Of a picture's shorter side. A detector that sees few pictures learns their places by heart."""
MOST_DECIBELS = 100
ONLY_FOR_SOUND = ("gain", "background", "snr")


@dataclass(frozen=True)
class AskedChanges:
    """The flags for augmentation. None leaves a thing open."""

    flip: str | None = None
    shift: int | None = None
    noise: float = 0.0
    gain: float | None = None
    background: PathLike | None = None
    snr: float | None = None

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


def changes_of(augment: Augmentation | None) -> dict[str, Any] | None:
    """What a recipe keeps of it."""
    if isinstance(augment, ClipAugment):
        return asdict(augment.changes)
    return {"shift": augment.shift} if isinstance(augment, Augment) else None


def _saved_changes(folder: Path | None, settings: Settings) -> dict[str, Any] | None:
    if not folder or not (saved := saved_setup(folder)):
        return None
    try:
        return AskedChanges(**Recipe.of_run(saved, settings.epochs).changes or {}).given
    except (TypeError, SettingsError):
        raise DamagedCheckpointError("the saved run's recipe is damaged") from None


def _for_clips(
    asked: AskedChanges, data: Dataset, settings: Settings, saved: dict[str, Any] | None
) -> ClipAugment | None:
    """Nothing is added to a run that learns what sounds normal."""
    assert data.sound
    if asked.flip is not None:
        raise SettingsError(f"{setting('flip')} is for pictures, and {data.path} is recordings")
    own_noise = str(data.sound.background or SYNTHETIC)
    changes = ClipChanges(**saved or {})
    if saved is None and settings.leaves_open("lr") and data.for_training().y is not None:
        changes = ClipChanges(SHIFT, GAIN, own_noise)
    if asked.snr is not None and changes.background == NO_BACKGROUND:
        changes = replace(changes, background=own_noise)
    changes = replace(changes, **asked.given)
    if changes.background != NO_BACKGROUND and changes.snr is None:
        changes = replace(changes, snr=SNR)
    return ClipAugment.of(changes, data.sound.hearing) if changes else None


def _box_shift(
    interface: Interface, data: Dataset, settings: Settings, saved: dict[str, Any] | None
) -> int:
    """Frozen layers are computed only once, unless their pictures move."""
    if saved is not None:
        return int(saved.get("shift", 0))
    if not settings.leaves_open("lr", "trainable"):
        return 0
    pictures = as_arrays(interface, *data.for_training()).inputs[0]
    _, shorter_side, _ = sorted(pictures.shape[1:])
    return round(BOX_SHIFT * int(shorter_side))


def chosen_augment(
    asked: AskedChanges,
    interface: Interface,
    data: Dataset,
    settings: Settings,
    folder: Path | None,
) -> Augmentation | None:
    """Nothing is added to a run at a given rate."""
    saved, shift = _saved_changes(folder, settings), asked.shift
    if data.sound:
        return _for_clips(asked, data, settings, saved)
    for name in ONLY_FOR_SOUND:
        if name in asked.given:
            raise SettingsError(f"{setting(name)} is for recordings, and {data.path} is none")
    if shift is None and candidate_scores(interface.model.graph):
        shift = _box_shift(interface, data, settings, saved)
    is_wanted = asked.flip is not None or shift or asked.noise
    return Augment(asked.flip, shift or 0, asked.noise) if is_wanted else None
