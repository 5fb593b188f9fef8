"""A Trainer's settings: from the arguments, else the model's Circle+ entry, else the defaults."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict, TypeVar, cast

from circlet.formats.one.circle_plus import stored_settings
from circlet.formats.one.training_config import read_training_config
from circlet.ir import Model, StoredSettings
from circlet.support.arguments import finite_number, whole_number
from circlet.support.errors import SettingsError, setting
from circlet.training.optimizers import OPTIMIZERS, SGD, Adam, AdamW, Optimizer, optimizer_class
from circlet.training.step.ignoring import IGNORED, normal_ignore_label
from circlet.training.step.losses import BALANCED, ClassWeights, normal_class_weights, weight_list
from circlet.training.step.outputs import normal_outputs, outputs_for

REDUCTIONS = ("mean", "sum")
MASTERS = ("float32", "int8")
Trainable = str | Sequence[str | int] | Mapping[str | int, str | float] | os.PathLike[str]
AUTO = "auto"
Function = TypeVar("Function", bound=Callable[..., Any])
SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmg])i?)?(?:b|bytes?)?\s*", re.IGNORECASE)

ARGUMENT, MODEL, DEFAULT, CHECKPOINT = "argument", "model", "default", "checkpoint"
# The optimizer's settings by their names in a Circle+ entry.
STORED_NAMES = {"lr": "learning_rate", "beta1": "beta1", "beta2": "beta2", "eps": "epsilon"}


def parse_size(value: Any, name: str = "memory") -> int:
    """Bytes, from a number or a text such as "256KiB". KB means 1,024 too."""
    size: Any = value
    if isinstance(value, str) and len(value) < 40 and (match := SIZE.fullmatch(value)):
        size = Fraction(match[1]) * 1024 ** " kmg".index((match[2] or " ").lower())
    if not isinstance(size, Real) or isinstance(size, bool) or not 1 <= float(size) < 2**62:
        raise SettingsError(
            f"{setting(name)} must be a number of bytes, or like '256KiB', not {value!r}"
        )
    return int(float(size))


def _trainable_term(term: Any) -> str | int:
    return term if isinstance(term, str) else whole_number("an operator's index", term, 0)


def _trainable(given: Any) -> Any:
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


def _reduction(given: Any) -> Any:
    if given not in REDUCTIONS:
        raise SettingsError(f"reduction must be 'mean' or 'sum', not {given!r}")
    return given


def _fused_update(given: Any) -> bool:
    if not isinstance(given, bool):
        raise SettingsError(f"{setting('fused_update')} must be True or False, not {given!r}")
    return given


def _masters(given: Any) -> Any:
    if not isinstance(given, str) or given not in MASTERS:
        raise SettingsError(f"{setting('masters')} must be 'float32' or 'int8', not {given!r}")
    return given


def _clip_norm(given: Any) -> float:
    if not finite_number("clip_norm", given):
        raise SettingsError(f"{setting('clip_norm')} must be above 0")
    return float(given)


def _setting(default: Any, help: str, normal: Callable[[Any], Any] = lambda given: given) -> Any:
    """`normal` checks what a caller gave, and gives the form in which it is kept."""
    return field(default=default, metadata={"help": help, "normal": normal})


@dataclass(frozen=True)
class Settings:
    loss: str | Sequence[str] | None = _setting(
        None, "A name, or one for each output. By default the model and the labels decide."
    )
    optimizer: Optimizer = _setting(Adam(), f"One of {', '.join(OPTIMIZERS)}.")
    batch_size: int = _setting(
        32, "Samples per update.", partial(whole_number, "batch_size", lowest=1)
    )
    reduction: str = _setting("mean", "Or sum, over the samples of a batch.", _reduction)
    trainable: Trainable = _setting(
        "all",
        "all, bias, last:N, layer:N, lora:RANK, auto, or weight names with * and ?; several with "
        "commas. Add @bias, @frozen or a share of the channels, as in last:4@0.25.",
        _trainable,
    )
    seed: int = _setting(0, "For all that is random.", partial(whole_number, "seed", lowest=0))
    epochs: int = _setting(5, "Passes over the data.", partial(whole_number, "epochs", lowest=0))
    memory: int | None = _setting(
        None, "The most RAM that a step may use, as in 256KiB.", parse_size
    )
    fused_update: bool = _setting(
        False, "At batch size 1, update each layer at once, to save RAM.", _fused_update
    )
    clip_norm: float | None = _setting(
        None, "The largest norm of all gradients together.", _clip_norm
    )
    label_smoothing: float = _setting(
        0.0,
        "The share spread over all classes.",
        partial(finite_number, "label_smoothing", below=1),
    )
    class_weights: Any = _setting(None, f"{BALANCED}, or one for each class.", normal_class_weights)
    """"balanced", a tuple, or a dict by the index as text, which is how JSON has it."""
    loss_weights: tuple[float, ...] | None = _setting(
        None, "One for each output.", partial(weight_list, "loss_weights")
    )
    ignore_label: int | None = _setting(
        None,
        f"A label to leave out of the loss and the metrics, as {IGNORED} always is.",
        normal_ignore_label,
    )
    outputs: tuple[str, ...] | None = _setting(
        None,
        "The tensors that the targets are for. By default, the model's outputs, or what its tail "
        "reads.",
        normal_outputs,
    )
    input_shapes: Mapping[str, Sequence[int]] | None = _setting(
        None, "The largest shapes of inputs with unknown sizes, by name."
    )
    masters: str = _setting(
        "float32",
        "With int8, SGD updates a quantized model's weights in place, in a byte each.",
        _masters,
    )
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    """Where each entry of `as_dict` came from: "argument", "model", "checkpoint" or "default"."""

    def leaves_open(self, *names: str) -> bool:
        """Whether neither the caller, the model nor a checkpoint has set any of those."""
        return all(self.sources.get(name, DEFAULT) == DEFAULT for name in names)

    def as_dict(self) -> dict[str, Any]:
        """What checkpoints and reports record: plain data, with the optimizer's settings beside
        the others, and without the bounds on shapes."""
        plain: dict[str, Any] = {}
        for name in (name for name in DECLARED if name != "input_shapes"):
            value = getattr(self, name)
            if isinstance(value, Optimizer):
                plain |= {name: value.name, **asdict(value)}
            else:
                plain[name] = list(value) if isinstance(value, tuple) else value
        return plain

    def with_learning_rate(self, rate: float) -> "Settings":
        optimizer = replace(self.optimizer, lr=rate)
        return replace(self, optimizer=optimizer, sources={**self.sources, "lr": ARGUMENT})


DECLARED = {entry.name: entry for entry in fields(Settings) if entry.metadata}


class SettingArguments(TypedDict, total=False):
    """For type checkers, the forms in which a caller may give the settings. None leaves one out."""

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
    ignore_label: int | None
    outputs: Sequence[str] | None
    input_shapes: Mapping[str, Sequence[int]] | None
    seed: int | None
    masters: str | None


def shows_settings(function: Function) -> Function:
    """Makes `inspect.signature` and `help` list the keywords that its `**given` stands for."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in SettingArguments.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])
    return function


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


def _check_fused(chosen: dict[str, Any], given: Mapping[str, Any]) -> None:
    if chosen.get("fused_update") and "clip_norm" in chosen:
        raise SettingsError(
            f"{setting('clip_norm')} needs all gradients at once, which {setting('fused_update')} "
            "never has"
        )
    if chosen.get("fused_update") and chosen.setdefault("batch_size", 1) != 1:
        origin = "" if "batch_size" in given else ", which the model's Circle+ settings give"
        raise SettingsError(
            f"{setting('fused_update')} updates after every sample, so it needs a batch size of 1, "
            f"not {chosen['batch_size']}{origin}"
        )


def _check_has_no_moments(optimizer: Optimizer, given: Mapping[str, Any]) -> None:
    if optimizer.rule(1).moments:
        has = "momentum" if isinstance(optimizer, SGD) else optimizer.name
        origin = "" if given.keys() & {"optimizer", "momentum"} else " (set by Circle+)"
        raise SettingsError(
            f"{setting('masters', 'int8')} needs {setting('optimizer', 'sgd')} without momentum: "
            f"the float moments of {has}{origin} would take more RAM than it saves"
        )


def resolve_settings(model: Model, has_budget: bool = False, **given: Any) -> Settings:
    """`given` may hold single settings of the optimizer, such as lr, beside its name. An export
    may have a budget that is none of the settings."""
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(optimizer := given.get("optimizer"), Optimizer):
        given = asdict(optimizer) | given | {"optimizer": optimizer.name}
    stored = {k: v for k, v in _from_file(stored_settings(model)).items() if v is not None}
    chosen = stored | given
    if outputs := outputs_for(chosen.get("loss"), chosen.get("outputs")):
        chosen["outputs"] = outputs

    has_codes = _masters(chosen.get("masters", Settings.masters)) == "int8"
    kind = optimizer_class(chosen.pop("optimizer", (SGD if has_codes else Settings.optimizer).name))
    if kind is Adam and "weight_decay" in given:
        kind = AdamW
    own = {entry.name for entry in fields(kind)}
    if unknown := given.keys() - DECLARED.keys() - own:
        advice = f"; use {setting('optimizer', 'sgd')}" if unknown == {"momentum"} else ""
        missing = " or ".join(sorted(unknown))
        raise SettingsError(f"the {kind.name} optimizer has no {missing}{advice}")
    normal = {
        name: entry.metadata["normal"](chosen[name])
        for name, entry in DECLARED.items()
        if name in chosen
    }
    _check_fused(normal, given)
    optimizer = kind(**{name: value for name, value in chosen.items() if name in own})
    if has_codes:
        _check_has_no_moments(optimizer, given)
    settings = Settings(optimizer=optimizer, **normal)
    if settings.trainable == AUTO and settings.memory is None and not has_budget:
        raise SettingsError(
            f"{setting('trainable', 'auto')} picks what fits a budget, so it needs "
            f"{setting('memory')}"
        )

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
    known = DECLARED.keys() | {entry.name for entry in fields(kind)}
    taken = {name: saved[name] for name in saved.keys() & known - given.keys()}
    chosen: dict[str, Any] = taken | given | {"input_shapes": settings.input_shapes}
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
