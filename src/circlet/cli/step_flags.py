"""The flags that decide a training step, shared by train, plan and export-c."""

from dataclasses import dataclass
from typing import Annotated, Any

import circlet
from circlet.cli import options
from circlet.cli.groups import flags_under, numbers_of
from circlet.training.optimizers import OPTIMIZERS, Optimizer
from circlet.training.settings import SettingArguments, Settings, resolve_settings
from circlet.training.step.loss_weights import BALANCED

_flag = flags_under("The step")


TRAINABLE_HELP = (
    "all, bias, last:N, layer:N, lora:RANK, auto, or weight names with * and ?; several with "
    "commas. Add @bias, @frozen or a share of the channels, as in last:4@0.25."
)


@dataclass(frozen=True)
class StepFlags:
    batch_size: Annotated[int | None, _flag("Samples per update.", default=Settings.batch_size)] = (
        None
    )
    lr: Annotated[float | None, _flag("The learning rate.", default=Optimizer.lr)] = None
    optimizer: Annotated[
        str | None, _flag(f"One of {', '.join(OPTIMIZERS)}.", default=Settings().optimizer.name)
    ] = None
    momentum: Annotated[float | None, _flag("For sgd.")] = None
    weight_decay: Annotated[float | None, _flag("Shrinks the weights; adam becomes adamw.")] = None
    clip_norm: Annotated[float | None, _flag("The largest norm of all gradients together.")] = None
    loss: options.Loss = None
    label_smoothing: Annotated[float | None, _flag("The share spread over all classes.")] = None
    class_weights: Annotated[
        str | None, _flag(f"{BALANCED}, or one for each class.", metavar="1,2.5")
    ] = None
    loss_weights: Annotated[str | None, _flag("One for each output.", metavar="1,0.1")] = None
    trainable: Annotated[str | None, _flag(TRAINABLE_HELP, default=Settings.trainable)] = None
    memory: Annotated[
        str | None, _flag("The most RAM that a step may use, as in 256KiB.", metavar="SIZE")
    ] = None
    fused_update: Annotated[
        bool, _flag("At batch size 1, update each layer at once, to save RAM.", "--fused-update")
    ] = False
    seed: Annotated[int | None, _flag("For all that is random.", default=Settings.seed)] = None

    def _given(self) -> SettingArguments:
        is_balanced = self.class_weights == BALANCED
        return SettingArguments(
            loss=options.loss_setting(self.loss),
            batch_size=self.batch_size,
            trainable=self.trainable,
            memory=self.memory,
            fused_update=self.fused_update or None,
            clip_norm=self.clip_norm,
            label_smoothing=self.label_smoothing,
            class_weights=BALANCED
            if is_balanced
            else numbers_of("--class-weights", self.class_weights),
            loss_weights=numbers_of("--loss-weights", self.loss_weights),
            seed=self.seed,
        )

    def keywords(self) -> dict[str, Any]:
        names = ("optimizer", "lr", "momentum", "weight_decay")
        return {name: getattr(self, name) for name in names} | dict(self._given())

    def arguments(self, model: circlet.Model) -> SettingArguments:
        optimizer = resolve_settings(model, **self.keywords()).optimizer
        return self._given() | SettingArguments(optimizer=optimizer)
