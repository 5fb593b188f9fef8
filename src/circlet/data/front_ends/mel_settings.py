"""The parameters of `log-mel`: those given, a library's defaults, and what the input determines."""

import math
from dataclasses import dataclass, replace
from typing import Any

from circlet.data.front_ends.base import HIGHEST_RATE, LONGEST_CLIP, Misfit, long_axes
from circlet.data.front_ends.parameters import Parser, amount, one_of, parsed, whole
from circlet.ir import Tensor

LONGEST_FFT = 1 << 14
MOST_BANDS = 1024
MOST_SPECTRUM_VALUES = 1 << 25

PARSERS: dict[str, Parser] = {
    "like": one_of("tf", "librosa", "torchaudio"),
    "rate": whole(1, HIGHEST_RATE),
    "samples": whole(1, LONGEST_CLIP),
    "frame": whole(2, LONGEST_FFT),
    "hop": whole(1, LONGEST_CLIP),
    "fft": whole(2, LONGEST_FFT),
    "window": one_of("hann", "hamming", "hann-symmetric", "hamming-symmetric"),
    "span": one_of("frame", "fft"),
    "center": one_of("no", "zeros", "reflect"),
    "peak": one_of("no", "yes"),
    "power": whole(1, 2),
    "bands": whole(1, MOST_BANDS),
    "low": amount,
    "high": amount,
    "mel": one_of("htk", "slaney"),
    "triangles": one_of("mel", "hz"),
    "norm": one_of("no", "slaney"),
    "log": one_of("ln", "log10", "db", "none"),
    "offset": amount,
    "floor": amount,
    "range": amount,
    "ref": one_of("1", "max"),
    "mfcc": whole(0, MOST_BANDS),
    "dct": one_of("tf", "ortho"),
    "first": one_of("time", "bands"),
}

_DECIBELS = {"span": "fft", "power": 2, "triangles": "hz", "log": "db", "dct": "ortho"}
LIBRARIES: dict[str, dict[str, Any]] = {
    "tf": {},
    "librosa": _DECIBELS | {"center": "zeros", "mel": "slaney", "norm": "slaney", "range": 80.0},
    "torchaudio": _DECIBELS | {"center": "reflect"},
}


@dataclass(frozen=True, kw_only=True)
class MelSettings:
    """The defaults are those of tf.signal. docs/reference/front-ends.md says what each means."""

    rate: int
    samples: int = 0
    frame: int
    hop: int
    fft: int
    window: str = "hann"
    span: str = "frame"
    center: str = "no"
    peak: str = "no"
    power: int = 1
    bands: int = 0
    low: float = 0.0
    high: float
    mel: str = "htk"
    triangles: str = "mel"
    norm: str = "no"
    log: str = "ln"
    offset: float = 0.0
    floor: float = 0.0
    range: float = 0.0
    ref: str = "1"
    mfcc: int = 0
    dct: str = "tf"
    first: str = ""

    @property
    def reach(self) -> int:
        """How many samples one frame takes up."""
        return self.fft if self.span == "fft" else self.frame

    @property
    def margin(self) -> int:
        return 0 if self.center == "no" else self.reach // 2

    @property
    def frames(self) -> int:
        return max((self.samples + 2 * self.margin - self.reach) // self.hop + 1, 0)

    @property
    def width(self) -> int:
        return self.mfcc or self.bands


def _with_defaults(given: dict[str, Any]) -> MelSettings:
    if missing := [key for key in ("rate", "frame", "hop") if key not in given]:
        raise Misfit(f"it needs {', '.join(missing)}, as in log-mel:rate=16000,frame=400,hop=160")
    if given.get("mfcc") and "bands" not in given:
        raise Misfit("mfcc needs bands, the number of mel bands that it is made from")
    library = given.pop("like", "tf")
    values = LIBRARIES[library] | given
    values.setdefault("high", values["rate"] / 2)
    power_of_two = 1 << (values["frame"] - 1).bit_length()
    values.setdefault("fft", power_of_two if library == "tf" else values["frame"])
    if library == "torchaudio" and values.get("mfcc"):
        values.setdefault("range", 80.0)
    if values.get("log") != "db" and "range" not in given:
        values["range"] = 0.0
    if not given.keys() & {"offset", "floor"}:
        if values.get("log") == "db":
            values["floor"] = 1e-10 if values.get("power") == 2 else 1e-5
        elif values.get("log") != "none":
            values["offset"] = 1e-6
    return MelSettings(**values)


def _check(settings: MelSettings) -> None:
    if settings.fft < settings.frame:
        raise Misfit(f"fft={settings.fft} is shorter than frame={settings.frame}")
    if not settings.low + 1 <= settings.high <= settings.rate / 2:
        raise Misfit(f"high must be above low, and at most half the rate: {settings.rate / 2:g}")
    if settings.mfcc > settings.bands:
        raise Misfit(f"mfcc={settings.mfcc} is more than bands={settings.bands}")
    if settings.log != "none" and not (settings.offset or settings.floor):
        raise Misfit("silence has no logarithm unless offset or floor is more than 0")
    if settings.log == "none" and (
        settings.offset or settings.floor or settings.range or settings.ref != "1"
    ):
        raise Misfit("offset, floor, range and ref have no meaning with log=none")


def _samples_for(settings: MelSettings, frames: int) -> int:
    """Whole seconds if they make that many frames, and else the fewest samples that do."""
    fewest = max((frames - 1) * settings.hop + settings.reach - 2 * settings.margin, 1)
    seconds = math.ceil(fewest / settings.rate) * settings.rate
    return seconds if replace(settings, samples=seconds).frames == frames else fewest


def _readings(settings: MelSettings, axes: tuple[int, ...]) -> list[MelSettings]:
    """Each way to complete the settings so that they fill those axes."""
    size = math.prod(axes)
    if len(axes) == 2:
        layouts = [("time", axes[1]), ("bands", axes[0])]
    elif len(axes) == 1:
        widths = [width for width in range(1, MOST_BANDS + 1) if size % width == 0]
        layouts = [("time", width) for width in widths]
        layouts += [("bands", width) for width in widths if width < size or settings.first]
    else:
        layouts = []
    found = []
    for first, width in layouts:
        reading = replace(
            settings,
            first=settings.first or first,
            bands=settings.bands or width,
            samples=settings.samples or _samples_for(settings, size // width),
        )
        if (reading.first, reading.width, reading.frames) == (first, width, size // width):
            found.append(reading)
    return found


def settings_for(text: str, tensor: Tensor) -> MelSettings:
    settings = _with_defaults(parsed(text, PARSERS))
    _check(settings)
    readings = _readings(settings, long_axes(tensor))
    if not readings:
        frames = f"{settings.frames} frames" if settings.samples else "frames"
        values = f"{settings.width} values" if settings.width else "bands"
        order = f", with {settings.first} first" if settings.first else ""
        raise Misfit(f"it gives {frames} of {values}{order}")
    if len({reading.bands for reading in readings}) > 1:
        raise Misfit("the shape does not tell bands from frames; add bands=N")
    if len(readings) > 1:
        raise Misfit("the shape does not tell the order; add first=time or first=bands")
    (settings,) = readings
    if settings.samples > LONGEST_CLIP or settings.bands > MOST_BANDS:
        raise Misfit(f"it takes at most {LONGEST_CLIP} samples and {MOST_BANDS} bands")
    if settings.frames * settings.fft > MOST_SPECTRUM_VALUES:
        raise Misfit(f"its frames times fft may be at most {MOST_SPECTRUM_VALUES}")
    return settings
