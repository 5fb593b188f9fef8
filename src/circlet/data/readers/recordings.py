"""One sound file's samples, as one channel at the rate that a model hears."""

import itertools
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.data.front_ends.base import HIGHEST_RATE
from circlet.data.readers import photos
from circlet.data.readers.folder_layout import Medium
from circlet.data.spool import spooled
from circlet.ir import Array
from circlet.support.errors import UnsupportedError

READABLE_SUFFIX = re.compile(r"\.(wave?|bwf|w64|rf64|flac|og[ga]|opus|mp3|aif[fc]?|au|caf|sph)")
FOREIGN_SUFFIX = re.compile(r"\.(m4[ab]|aac|wma|amr|3gp|3ga|web[am]|mka|ape|wv|ac3|mp4)")
"""Of sound that libsndfile cannot decode."""
READABLE_START = re.compile(rb"(RIF[FX]|RF64)....WAVE|fLaC|OggS\0|FORM....AIF[FC]", re.DOTALL)
SIDECAR_SUFFIXES = (".asd", ".pkf", ".pk", ".sfk", ".reapeaks", ".cue", ".m3u")
HOLDERS = ("audio", "wav", "wavs", "flac", "recordings", "clips", "sounds", "samples", "data")
DAMAGE = (OSError, ValueError)
BLOCK_VALUES = 1 << 17
LOWEST_RATE = 1000
"""A damaged header could otherwise make hours of sound of a small file."""
MOST_DECIMATION = 4096
"""Making the resampler's filter takes time in proportion."""
MOST_HOURS = 100
"""Compressed, that much silence takes only a few megabytes."""
UNKNOWN_LENGTH = 1 << 62
OPEN_ENDED = 0x7FFF0000
"""A recorder that writes to a pipe promises bytes from here up, as it cannot come back."""
LENGTH_IN_LOG = re.compile(
    r"^\s*(?:RIF[FX]|riff|Riff size|data|SSND|Data Size)\s*: (\d+)(?: \(should be (\d+)\))?",
    re.MULTILINE,
)
NO_END_IN_LOG = "lacks an end-of-stream bit"
MP3_LENGTH_TAG, MP3_TAG_BYTES = re.compile(rb"\0{8}(Xing|Info)"), 1 << 18
"""Without that tag, which a cover may push back so far, an MP3's length is only an estimate."""
LONGEST_HEADER = 8192
OVERSHOOT, LOUDEST = 1.25, 8
"""Lossy formats go a little beyond full scale. Floats far beyond it are in another unit."""
CANCELLED = 1e-3
"""The share of the channels' energy below which their mean holds nothing of them."""


class Recording(NamedTuple):
    samples: Array
    """In -1 to 1. A long recording's are spooled."""
    own_rate: int
    peak: float
    """Of the file's samples."""


def require_extra() -> None:
    if not (find_spec("soundfile") and find_spec("soxr")):
        raise UnsupportedError("recordings need soundfile and soxr: pip install 'circlet[audio]'")
    try:
        import soundfile  # noqa: F401
    except OSError as error:
        raise UnsupportedError(f"recordings need the system's libsndfile: {error}") from None


def is_recording_by_name(path: Path) -> bool:
    suffix = path.suffix.lower()
    return bool(READABLE_SUFFIX.fullmatch(suffix) or FOREIGN_SUFFIX.fullmatch(suffix))


def is_recording(path: Path) -> bool:
    """By its name, or failing that its content. It may still be unreadable."""
    if is_recording_by_name(path):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return READABLE_START.match(file.read(12)) is not None


def is_stray(path: Path) -> bool:
    """Whether it surely holds no sound, as notes, covers and an editor's own files do."""
    if is_recording(path):
        return False
    suffix = path.suffix.lower()
    if photos.is_photo_by_name(path) or photos.OTHER_SUFFIX.fullmatch(suffix):
        return True
    if suffix in SIDECAR_SUFFIXES or (path.exists() and not path.is_file()):
        return True
    with path.open("rb") as file:
        return b"\0" not in file.read(1024)


RECORDINGS = Medium("recording", HOLDERS, is_recording, is_stray)


def _check_length(frames: int, rate: int) -> None:
    if frames > MOST_HOURS * 3600 * rate:
        raise ValueError(f"it is longer than the limit of {MOST_HOURS} hours, or says so")


class _Decoder:
    def __init__(self, sound: Any) -> None:
        self._sound = sound
        self.frames, self.peak = 0, 0.0
        self._energy = self._mixed_energy = 0.0

    def _mono(self, rate: int) -> Iterator[Array]:
        """In blocks that are small at `rate` too."""
        sound = self._sound
        length = max(BLOCK_VALUES // max(sound.channels, rate // sound.samplerate), 1)
        if sound.frames < UNKNOWN_LENGTH:
            _check_length(sound.frames, sound.samplerate)
        while len(block := sound.read(length, "float32", always_2d=True)):
            peak = float(np.abs(block).max())
            if not np.isfinite(peak):
                frame = self.frames + int(np.isfinite(block).all(1).argmin())
                raise ValueError(f"its sample at {frame / sound.samplerate:.3f} s is not finite")
            if peak > LOUDEST:
                raise ValueError(f"its samples reach {peak:.6g}, where full scale is 1")
            self.frames, self.peak = self.frames + len(block), max(self.peak, peak)
            _check_length(self.frames, sound.samplerate)
            mixed = block.mean(1)
            self._energy += float(np.square(block).sum()) / sound.channels
            self._mixed_energy += float(np.square(mixed).sum())
            yield mixed
        if self._mixed_energy < CANCELLED * self._energy / sound.channels:
            raise ValueError("its channels cancel each other when mixed; keep one of them")

    def blocks(self, rate: int) -> Iterator[Array]:
        import soxr

        own_rate = self._sound.samplerate
        if own_rate == rate:
            yield from self._mono(rate)
            return
        if own_rate < min(LOWEST_RATE, rate):
            raise ValueError(f"its header gives a rate of only {own_rate} Hz")
        if own_rate > (highest := min(HIGHEST_RATE, MOST_DECIMATION * rate)):
            raise ValueError(f"its header gives {own_rate:,} Hz, and the limit is {highest:,}")
        stream = soxr.ResampleStream(own_rate, rate, 1, "float32")
        yield from map(stream.resample_chunk, self._mono(rate))
        yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def _joined(blocks: Iterator[Array]) -> Array:
    """Most recordings are short, and not worth a spool."""
    first = list(itertools.islice(blocks, 3))
    if len(first) < 3:
        return np.concatenate([np.empty(0, np.float32), *first])
    return spooled(itertools.chain(first, blocks))


def _opened(path: Path) -> Any:
    import soundfile

    class Forwards(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """soundfile would seek after each read, which fails if the length is unknown."""
            return False

    if path.exists() and not path.is_file():
        raise ValueError("it is a pipe or a device")
    with path.open("rb") as file:  # libsndfile would not say why it cannot
        if not file.read(1):
            raise ValueError("it is empty")
    try:
        return Forwards(os.fsencode(path))
    except (soundfile.LibsndfileError, TypeError):
        raise ValueError(
            "it is damaged, or in a format that has to be converted first (WAV, FLAC, OGG, MP3 and "
            "AIFF are read)"
        ) from None


def _check_whole(sound: Any, frames: int) -> None:
    """libsndfile reads what there is of a cut-off file, and only notes the rest in its log."""
    if NO_END_IN_LOG in sound.extra_info:
        raise ValueError("it is cut off: its last page is missing")
    # The whole file's length comes first. That of the samples, if checked, is more reliable.
    lengths = LENGTH_IN_LOG.findall(sound.extra_info)
    for promised, held in lengths[:1] if sound.format in ("W64", "RF64") else lengths[-1:]:
        if held and int(held) + 1 < int(promised) < OPEN_ENDED:  # a last byte may be padding
            raise ValueError(
                f"it is cut off: its header promises {int(promised):,} bytes, and it has "
                f"{int(held):,}"
            )
    is_estimate = sound.format == "MP3" and not _has_length_tag(Path(os.fsdecode(sound.name)))
    if frames < sound.frames < UNKNOWN_LENGTH and not is_estimate:
        promised, held = sound.frames / sound.samplerate, frames / sound.samplerate
        raise ValueError(
            f"it is cut off: its header promises {promised:.3g} s, and it has {held:.3g} s"
        )


def _has_length_tag(mp3: Path) -> bool:
    with mp3.open("rb") as file:
        return MP3_LENGTH_TAG.search(file.read(MP3_TAG_BYTES)) is not None


def read_recording(path: Path, rate: int) -> Recording:
    """Raises one of DAMAGE."""
    import soundfile

    with _opened(path) as sound:
        decoder, own_rate = _Decoder(sound), sound.samplerate
        try:
            samples = _joined(block.clip(-1, 1) for block in decoder.blocks(rate))
        except soundfile.LibsndfileError as error:
            raise ValueError(f"it is cut off or damaged ({error.error_string})") from None
        _check_whole(sound, decoder.frames)
    if not len(samples) and (size := path.stat().st_size) > LONGEST_HEADER:
        raise ValueError(
            f"its header counts no samples in {size:,} bytes, as if its recorder had been cut off"
        )
    if not len(samples):
        raise ValueError("it is empty: it has a header, but no samples")
    return Recording(samples, own_rate, decoder.peak)
