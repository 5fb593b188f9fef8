"""The server's settings, from Flower's run config."""

import difflib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from circlet.ir import Model
from circlet.support.arguments import check_switches, finite_number, proper_fraction, whole_number
from circlet.support.errors import SettingsError
from circlet.support.text import parse_numbers
from circlet.tools.added_head import add_head
from circlet.tools.heads import replace_head
from circlet.tools.inputs import Reading
from circlet.training.fit.run_folder import folder_path
from circlet.training.settings import AUTO

DEFAULTS = {"rounds": 10, "min-devices": 2, "timeout": 600, "max-examples": 10_000_000}
LOCAL_EPOCHS = 1
HELD_OUT_SHARE = 0.15
RUN_KEYS = (
    *("model", "signature", "output", "checkpoint", "strategy", "local-epochs"),
    *("keep-best", "validation-split", *DEFAULTS),
)
HEAD_KEYS = ("classes", "keep-classes", "add-head", "class-names")
TRAINING_KEYS = (
    *("loss", "batch-size", "reduction", "trainable", "seed"),
    *("optimizer", "lr", "momentum", "beta1", "beta2", "eps", "weight-decay"),
    *("fused-update", "clip-norm", "label-smoothing", "class-weights", "ignore-label"),
)
SCALING_KEYS = ("scale", "mean", "std")
READING_KEYS = (
    *(*SCALING_KEYS, "pixels", "frontend"),
    *("window", "hop", "channels", "sample-rate", "normal"),
)
TABLE_KEYS = ("label", "skip", "decimal", "encoding")
DEVICE_KEYS = ("data", *TABLE_KEYS, "memory", "threads")
KEYS_BY_KEYWORD = {"epochs": "local-epochs", "add_classes": "keep-classes"}
STRATEGY_OPTIONS = "strategy-options."


@dataclass(frozen=True)
class RunConfig:
    model: Path
    signature: str | None
    with_head: Callable[[Model], Model]
    has_new_head: bool
    keeps_classes: bool
    class_names: list[str] | None
    reading: dict[str, Any]
    """For `load_data`, on each device."""
    output: Path
    checkpoint: Path
    is_checkpoint_given: bool
    rounds: int
    has_open_epochs: bool
    keep_best: bool | None
    validation_split: float | None
    min_devices: int
    timeout: float
    max_examples: int
    strategy: str | None
    strategy_options: dict[str, Any]
    training: dict[str, Any]
    """For `resolve_settings`."""


def as_key(name: str, value: object) -> str | None:
    """A keyword as the run config or the node config has it, for messages."""
    key = KEYS_BY_KEYWORD.get(name, name.replace("_", "-"))
    if key not in (*RUN_KEYS, *HEAD_KEYS, *READING_KEYS, *TRAINING_KEYS, *DEVICE_KEYS):
        return None
    if value is None:
        return key
    return f"{key}={'...' if value is ... else json.dumps(value, ensure_ascii=False)}"


def without_blanks(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flower overrides only the keys that an app declares, and TOML has no null, so "" is unset."""
    return {key: value for key, value in config.items() if value != ""}


def path_setting(config: Mapping[str, Any], key: str, where: str) -> Path:
    if key not in config:
        raise SettingsError(f'the {where} config needs a path, as in {key}="/path/to/{key}"')
    if not isinstance(config[key], str) or "\0" in config[key]:
        raise SettingsError(f"{key} must be a path in quotes, not {config[key]!r}")
    return Path(config[key])


def _check_keys(config: Mapping[str, Any]) -> None:
    known = (*RUN_KEYS, *HEAD_KEYS, *READING_KEYS, *TRAINING_KEYS)
    for key in config:
        if key in DEVICE_KEYS:
            raise SettingsError(f"{key} is each device's own: give it in --node-config")
        if key not in known and not key.startswith(STRATEGY_OPTIONS):
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
            raise SettingsError(f"the run config has no setting {key!r}; {advice}")


def _head_change(config: Mapping[str, Any]) -> Callable[[Model], Model]:
    keep = config.get("keep-classes", False)
    if not isinstance(keep, bool) or (keep and "classes" not in config):
        raise SettingsError("keep-classes is true or false, and needs classes, the new total")
    if "classes" in config and "add-head" in config:
        raise SettingsError("give only one of classes and add-head")
    if "classes" in config:
        return partial(replace_head, classes=config["classes"], keep=keep)
    if "add-head" in config:
        return partial(add_head, classes=config["add-head"])
    return lambda model: model


def _names(config: Mapping[str, Any], key: str) -> list[str] | None:
    return [name.strip() for name in str(config[key]).split(",")] if key in config else None


def _reading(config: Mapping[str, Any]) -> dict[str, Any]:
    reading = {key.replace("-", "_"): config[key] for key in READING_KEYS if key in config}
    for key in SCALING_KEYS:
        try:
            if key in config:
                reading[key] = parse_numbers(str(config[key]))
        except ValueError as error:
            raise SettingsError(f"{key}: {error}") from None
    if normal := _names(config, "normal"):
        reading["normal"] = normal
    Reading(**reading).scaling()  # refused here, rather than by every device
    return reading


def _training(config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("trainable") == AUTO:
        raise SettingsError(
            "trainable='auto' would let each device pick other tensors, which cannot be averaged; "
            "name them, as in 'last:2' or 'lora:8'"
        )
    settings = {key.replace("-", "_"): config[key] for key in TRAINING_KEYS if key in config}
    if isinstance(loss := settings.get("loss"), str) and "," in loss:
        settings["loss"] = [name.strip() for name in loss.split(",")]
    settings["epochs"] = whole_number("local-epochs", config.get("local-epochs", LOCAL_EPOCHS), 1)
    return settings


def read_run_config(given: Mapping[str, Any]) -> RunConfig:
    config: dict[str, Any] = DEFAULTS | without_blanks(given)
    _check_keys(config)
    model, output = path_setting(config, "model", "run"), path_setting(config, "output", "run")
    checkpoint = folder_path(config.get("checkpoint", f"{output}.checkpoints"))
    if checkpoint.resolve().is_relative_to(output.resolve()):
        raise SettingsError(f"checkpoint {checkpoint} must lie outside the output, {output}")
    if not finite_number("timeout", config["timeout"]):
        raise SettingsError("timeout must be above 0")
    options = {
        key.removeprefix(STRATEGY_OPTIONS).replace("-", "_"): value
        for key, value in config.items()
        if key.startswith(STRATEGY_OPTIONS)
    }
    keep_best, share = config.get("keep-best"), config.get("validation-split")
    check_switches(keep_best=keep_best)
    if share is not None and keep_best is False:
        raise SettingsError("with keep-best=false nothing is held out, so drop validation-split")
    has_new_head = "classes" in config or "add-head" in config
    return RunConfig(
        model=model,
        signature=config.get("signature"),
        with_head=_head_change(config),
        has_new_head=has_new_head,
        keeps_classes=not has_new_head or config.get("keep-classes", False),
        class_names=_names(config, "class-names"),
        reading=_reading(config),
        output=output,
        checkpoint=checkpoint,
        is_checkpoint_given="checkpoint" in config,
        rounds=whole_number("rounds", config["rounds"], 1),
        has_open_epochs="local-epochs" not in config,
        keep_best=keep_best,
        validation_split=None if share is None else proper_fraction("validation-split", share),
        min_devices=whole_number("min-devices", config["min-devices"], 1),
        timeout=float(config["timeout"]),
        max_examples=whole_number("max-examples", config["max-examples"], 1),
        strategy=config.get("strategy"),
        strategy_options=options,
        training=_training(config),
    )
