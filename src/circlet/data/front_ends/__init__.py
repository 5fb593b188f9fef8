"""Front ends: how a clip of sound becomes the values of a model's input."""

from collections.abc import Callable
from dataclasses import replace

from circlet.data.front_ends import log_mel, micro_speech, mlperf_kws, waveform
from circlet.data.front_ends.base import FrontEnd, Misfit
from circlet.data.front_ends.in_c import FrontEndInC
from circlet.ir import Model, Tensor
from circlet.support.errors import SettingsError, setting

__all__ = ["CHOICES", "FrontEnd", "front_end", "front_end_in_c", "front_end_of", "with_front_end"]

MAKERS: dict[str, Callable[[str, Tensor], FrontEnd]] = {
    module.NAME: module.make for module in (mlperf_kws, micro_speech, log_mel, waveform)
}
CHOICES = (
    "mlperf-kws (49 frames of 10 values), micro-speech (49 of 40), "
    "log-mel:rate=N,frame=N,hop=N,bands=N,... (other spectrograms and MFCCs) "
    "and waveform:rate=N (the samples themselves)"
)


def _split(spec: str) -> tuple[str, str]:
    if not isinstance(spec, str):
        raise SettingsError(f"{setting('frontend')} must be a text, not {spec!r}")
    name, _, text = spec.lower().partition(":")
    return name.strip(), text


def front_end(spec: str, model_input: Tensor) -> FrontEnd:
    name, text = _split(spec)
    if name not in MAKERS:
        raise SettingsError(f"there is no front end {spec!r}. The choices are {CHOICES}")
    try:
        return MAKERS[name](text, model_input)
    except Misfit as misfit:
        raise SettingsError(
            f"the front end {spec!r} cannot feed the input {model_input.name!r} of shape "
            f"{list(model_input.shape)}: {misfit}. The choices are {CHOICES}"
        ) from None


def front_end_of(model: Model, spec: str | None = None) -> FrontEnd:
    """For the first input: the one named, or else the card's. A bare name takes the card's rest."""
    stored = model.card.input(0).frontend
    if spec is None or (stored and _split(spec) == (_split(stored)[0], "")):
        spec = stored
    if spec is None:
        raise SettingsError(
            f"{model.label} does not say how sound becomes its input; give "
            f"{setting('frontend', ...)}. The choices are {CHOICES}"
        )
    return front_end(spec, model.inputs[0])


def with_front_end(model: Model, spec: str | None) -> Model:
    """With that one on its card, if one is named."""
    if spec is None:
        return model
    card = replace(model.card.input(0), frontend=front_end_of(model, spec).spec)
    return replace(model, card=model.card.with_input(0, card))


def front_end_in_c(model: Model) -> FrontEndInC | None:
    """The card's, if an export can hold it."""
    if _split(model.card.input(0).frontend or "")[0] not in (mlperf_kws.NAME, micro_speech.NAME):
        return None
    found = front_end_of(model)
    assert isinstance(found, FrontEndInC)
    return found
