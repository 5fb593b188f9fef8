"""What to change when a step does not fit its budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from circlet.analysis.layers import find_layers
from circlet.ir import Model
from circlet.support.errors import CircletError, setting
from circlet.training.optimizers import SGD
from circlet.training.select.selection import lora_rank
from circlet.training.settings import Settings

Fits = Callable[[Settings], bool]


def _other_optimizers(settings: Settings) -> Iterator[tuple[str, Settings]]:
    plain = replace(settings, optimizer=SGD())
    has_moments = bool(settings.optimizer.rule(1).moments)
    sgd, fused = setting("optimizer", "sgd"), setting("fused_update", True)
    if has_moments:
        yield sgd, plain
    if not settings.fused_update:
        yield fused, replace(settings, fused_update=True, batch_size=1)
        if has_moments:
            yield f"{sgd} {fused}", replace(plain, fused_update=True, batch_size=1)
    if settings.masters != "int8":
        flags = [sgd] * has_moments + [fused] * (not settings.fused_update)
        in_place = replace(plain, fused_update=True, batch_size=1, masters="int8")
        yield " ".join([*flags, setting("masters", "int8")]), in_place


def _fewer_weights(model: Model, settings: Settings) -> Iterator[tuple[str, Settings]]:
    count = len(find_layers(model.graph))
    for halvings in range(1, count.bit_length()):
        trainable = f"last:{count >> halvings}"
        yield setting("trainable", trainable), replace(settings, trainable=trainable)
    yield setting("trainable", "last:1@bias"), replace(settings, trainable="last:1@bias")


def _fewer_adapters(model: Model, settings: Settings) -> Iterator[tuple[str, Settings]]:
    """For LoRA alone. Without its rank, `last:N` would train those layers' own weights."""
    rank, count = lora_rank(model, settings.trainable), len(find_layers(model.graph))
    for halvings in range(1, count.bit_length()) if rank else ():
        trainable = f"last:{count >> halvings}@lora:{rank}"
        yield setting("trainable", trainable), replace(settings, trainable=trainable)


def _first_that_fits(options: Iterator[tuple[str, Settings]], fits: Fits) -> str | None:
    for flags, settings in options:
        try:
            if fits(settings):
                return flags
        except CircletError:
            continue  # the model has no such weights, or cannot take that batch size
    return None


def advice(model: Model, settings: Settings, fits: Fits) -> str:
    """A sentence that names settings which were planned and found to fit."""
    if flags := _first_that_fits(_fewer_adapters(model, settings), fits):
        return f"It would fit with {flags}"
    kinds = (_other_optimizers(settings), _fewer_weights(model, settings))
    found = [flags for options in kinds if (flags := _first_that_fits(options, fits))]
    if not found:
        plain = _fewer_weights(model, replace(settings, optimizer=SGD()))
        flags = _first_that_fits(plain, fits)
        found = [f"{setting('optimizer', 'sgd')} {flags}"] if flags else []
    if found:
        return f"It would fit with {', or with '.join(found)}"
    return (
        f"Neither freezing layers ({setting('trainable', ...)}) nor "
        f"{setting('optimizer', 'sgd')} saves enough"
    )
