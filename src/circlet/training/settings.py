"""A Trainer's settings: from the arguments, else the model's Circle+ entry, else the defaults."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict, cast

from circlet.formats.one.circle_plus import stored_settings
from circlet.formats.one.training_config import read_training_config
from circlet.ir import Model, StoredSettings
from circlet.support.arguments import finite_number, whole_number
from circlet.support.errors import SettingsError
from circlet.training.optimizers import Adam, AdamW, Optimizer, optimizer_class
from circlet.training.step.loss_weights import ClassWeights, normal_class_weights, weight_list

REDUCTIONS = ("mean", "sum")
Trainable = str | Sequence[str | int] | Mapping[str | int, str | float] | os.PathLike[str]
AUTO = "auto"
SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])i?)?(?:b|bytes?)?\s*", re.IGNORECASE)

ARGUMENT, MODEL, DEFAULT, CHECKPOINT = "argument", "model", "default", "checkpoint"
# The optimizer's settings by their names in a Circle+ entry.
STORED_NAMES = {"lr": "learning_rate", "beta1": "beta1", "beta2": "beta2", "eps": "epsilon"}


def parse_size(value: Any) -> int:
    """Bytes, from a number or a text such as "256KiB". KB means 1,024 too."""
    size: Any = value
    if isinstance(value, str) and len(value) < 40 and (match := SIZE.fullmatch(value)):
        size = Fraction(match[1]) * 1024 ** " kmg".index((match[2] or " ").lower())
    if not isinstance(size, Real) or isinstance(size, bool) or not 1 <= float(size) < 2**62:
        raise SettingsError(f"memory must be a number of bytes, or like '256KiB', not {value!r}")
    return int(float(size))


@dataclass(frozen=True)
class Settings:
    loss: str | Sequence[str] | None = None
    """None leaves it to the model and the labels."""
    optimizer: Optimizer = field(default_factory=Adam)
    batch_size: int = 32
    reduction: str = "mean"
    trainable: Trainable = "all"
    seed: int = 0
    epochs: int = 5
    memory: int | None = None
    fused_update: bool = False
    clip_norm: float | None = None
    label_smoothing: float = 0.0
    class_weights: Any = None
    """"balanced", a tuple, or a dict by the index as text, which is how JSON has it."""
    loss_weights: tuple[float, ...] | None = None
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Where each entry of `as_dict` came from: "argument", "model", "checkpoint" or "default"."""

    def as_dict(self) -> dict[str, Any]:
        """Plain data, with the optimizer's settings beside the others."""
        plain: dict[str, Any] = {}
        for name in (entry.name for entry in fields(self) if entry.name != "sources"):
            value = getattr(self, name)
            if isinstance(value, Optimizer):
                plain |= {name: value.name, **asdict(value)}
            else:
                plain[name] = list(value) if isinstance(value, tuple) else value
        return plain


class SettingArguments(TypedDict, total=False):
    """The Trainer's, for the functions that take the same."""

    loss: str | Sequence[str] | None
    optimizer: Optimizer | str | None
    batch_size: int | None
    reduction: str | None
    trainable: Trainable | None
    memory: int | str | None
    fused_update: bool | None
    clip_norm: float | None
    label_smoothing: float | None
    class_weights: ClassWeights | None
    loss_weights: Sequence[float] | None
    seed: int | None


def checked_arguments(given: SettingArguments) -> SettingArguments:
    if unknown := given.keys() - SettingArguments.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    return given


def _from_file(stored: StoredSettings | None) -> dict[str, Any]:
    if stored is None:
        return {}
    return {
        "loss": stored.loss.removeprefix("sparse_"),  # the labels' shape tells the two apart
        "optimizer": stored.optimizer,
        **{ours: getattr(stored, theirs) for ours, theirs in STORED_NAMES.items()},
        "batch_size": stored.batch_size,
        "reduction": stored.reduction,
        "trainable": stored.trainable_ops,
        "epochs": stored.epochs,
    }


def _trainable_term(term: Any) -> str | int:
    return term if isinstance(term, str) else whole_number("an operator's index", term, 0)


def _normal_trainable(given: Any) -> Any:
    """A text, or a tuple of terms."""
    is_file = isinstance(given, str) and ("/" in given or "." in given) and os.path.isfile(given)  # noqa: PTH113 (Path.is_file raises on some errors)
    if is_file or isinstance(given, os.PathLike):
        return read_training_config(Path(given))
    if isinstance(given, Mapping):
        layers = (key if isinstance(key, str) else f"op:{_trainable_term(key)}" for key in given)
        return tuple(f"{key}@{share}" for key, share in zip(layers, given.values(), strict=True))
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(map(_trainable_term, given))
    return given


def _clip_norm(given: Any) -> float:
    if not finite_number("clip_norm", given):
        raise SettingsError("clip_norm must be above 0")
    return float(given)


NORMAL_FORMS: dict[str, Callable[[Any], Any]] = {
    "trainable": _normal_trainable,
    "memory": parse_size,
    "clip_norm": _clip_norm,
    "label_smoothing": partial(finite_number, "label_smoothing", below=1),
    "class_weights": normal_class_weights,
    "loss_weights": partial(weight_list, "loss_weights"),
}


def _check_fused(chosen: dict[str, Any], given: Mapping[str, Any]) -> None:
    if not isinstance(chosen.get("fused_update", False), bool):
        raise SettingsError(f"fused_update must be True or False, not {chosen['fused_update']!r}")
    if chosen.get("fused_update") and "clip_norm" in chosen:
        raise SettingsError("clip_norm needs all gradients at once, which fused_update never has")
    if chosen.get("fused_update") and chosen.setdefault("batch_size", 1) != 1:
        origin = "" if "batch_size" in given else ", which the model's Circle+ settings give"
        raise SettingsError(
            "fused_update updates after every sample, so it needs a batch size of 1, not "
            f"{chosen['batch_size']}{origin}"
        )


def resolve_settings(model: Model, **given: Any) -> Settings:
    """`given` may hold single settings of the optimizer, such as lr, beside its name."""
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(optimizer := given.get("optimizer"), Optimizer):
        given = asdict(optimizer) | given | {"optimizer": optimizer.name}
    stored = {k: v for k, v in _from_file(stored_settings(model)).items() if v is not None}
    chosen = stored | given

    kind = optimizer_class(chosen.pop("optimizer", Settings().optimizer.name))
    if kind is Adam and "weight_decay" in given:
        kind = AdamW
    general, own = ({entry.name for entry in fields(record)} for record in (Settings, kind))
    if unknown := given.keys() - general - own:
        raise SettingsError(f"the {kind.name} optimizer has no {' or '.join(sorted(unknown))}")
    for name, lowest in (("batch_size", 1), ("seed", 0), ("epochs", 0)):
        if name in chosen:
            chosen[name] = whole_number(name, chosen[name], lowest)
    for name, normal in NORMAL_FORMS.items():
        if name in chosen:
            chosen[name] = normal(chosen[name])
    _check_fused(chosen, given)
    settings = Settings(
        optimizer=kind(**{name: value for name, value in chosen.items() if name in own}),
        **{name: value for name, value in chosen.items() if name in general},
    )
    if settings.reduction not in REDUCTIONS:
        raise SettingsError(f"reduction must be 'mean' or 'sum', not {settings.reduction!r}")
    if settings.trainable == AUTO and settings.memory is None:
        raise SettingsError("trainable='auto' picks what fits a budget, so it needs memory")

    origins = dict.fromkeys(stored, MODEL) | dict.fromkeys(given, ARGUMENT)
    return replace(
        settings, sources={name: origins.get(name, DEFAULT) for name in settings.as_dict()}
    )


def with_saved_settings(model: Model, settings: Settings, saved: Mapping[str, Any]) -> Settings:
    """A run's settings in the place of those that the caller left open."""
    ours = settings.as_dict()
    is_given = {name: source == ARGUMENT for name, source in settings.sources.items()}
    # A budget belongs to the machine, and the number of epochs to the call.
    is_given |= {"memory": True, "epochs": True}
    is_given["trainable"] &= settings.trainable != AUTO
    given = {name: value for name, value in ours.items() if is_given[name]}
    kind = optimizer_class(given.get("optimizer", saved.get("optimizer", ours["optimizer"])))
    known = {entry.name for record in (Settings, kind) for entry in fields(record)} - {"sources"}
    taken = {name: saved[name] for name in saved.keys() & known - given.keys()}
    chosen = taken | given
    if isinstance(weights := chosen.get("class_weights"), dict):  # JSON has only text for keys
        chosen["class_weights"] = {int(index): weight for index, weight in weights.items()}
    resolved = resolve_settings(model, **chosen)
    sources = {
        name: settings.sources[name] if ours.get(name, ...) == value else CHECKPOINT
        for name, value in resolved.as_dict().items()
    }
    return replace(resolved, sources=sources)


def arguments_of(settings: Settings) -> SettingArguments:
    """Those that make a Trainer with these settings."""
    names = SettingArguments.__optional_keys__
    return cast(SettingArguments, {name: getattr(settings, name) for name in names})
