"""One image file's pixels, upright."""

import contextlib
import functools
import re
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circlet.support.errors import DataError
from circlet.support.limits import check_memory

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF", "JPEG2000", "TGA")
"""Pillow has more, but some of those start other programs."""
PHOTO_SUFFIX = re.compile(
    r"\.(a?png|jpe?g|jpe|jfif|mpo|bmp|dib|gif|tiff?|webp|p[bgpnf]m|avif|hei[cf]|hif|jp[2x]|j2k|tga"
    # These are known only so as not to be taken for stray files.
    r"|jxl|svg|psd|ico|pcx|qoi|exr|hdr|dcm|dng|cr[23]|nef|arw|orf|raf|rw2)"
)
OTHER_SUFFIX = re.compile(
    r"\.(txt|md|[ct]sv|json|xml|ya?ml|db|ini|xmp|aae|xlsx|docx|cache|lnk"
    r"|tflite|circle|onnx|safetensors|keras|pth?)"
)
"""Of notes, indexes and models, which hold no photos."""
PIXEL_BYTES = 16
"""While a photo is turned and converted, there are up to four copies of it."""
ORIENTATION = 0x0112
TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
QUARTER_TURNS = tuple(TURNS[tag] for tag in range(5, 9))
"""Those that swap the width and the height."""
DAMAGE = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    TypeError,
    RuntimeError,
    LookupError,
    ArithmeticError,
    struct.error,
)
"""Pillow and its plug-ins report a damaged file as any of these."""
BYTES, SHORTS, INTEGERS, FLOATS = "8 bits", "16 bits", "signed or 32-bit integers", "floats"


class Photo(NamedTuple):
    image: Any
    """In the mode asked for; or if it has more than 8 bits, in Pillow's grey mode F."""
    depth: str
    turn: str | None = None
    """Which of TURNS made it upright."""


@functools.cache
def _formats() -> tuple[str, ...]:
    from PIL import Image

    with contextlib.suppress(ImportError):  # a HEIC photo then says what to install
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.init()
    return tuple(name for name in FORMATS if name in Image.OPEN)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    # Given a path, Pillow maps a plain TIFF, and scrambles one that is stored on its side.
    with path.open("rb") as file, Image.open(file, formats=_formats()) as image:
        yield image


def is_photo_by_name(path: Path) -> bool:
    return PHOTO_SUFFIX.fullmatch(path.suffix.lower()) is not None


def is_photo(path: Path) -> bool:
    """By its name, or failing that its content. It may still be unreadable."""
    from PIL import Image

    if is_photo_by_name(path):
        return True
    if OTHER_SUFFIX.fullmatch(path.suffix.lower()) or not path.is_file():
        return False
    try:
        with warnings.catch_warnings(action="ignore"), _opened(path):
            return True
    except (*DAMAGE, Image.DecompressionBombError):
        return False


def is_stray(path: Path) -> bool:
    """Whether it surely holds no sample: it is empty, or notes. A video or an archive may."""
    if path.exists() and not (path.is_file() and path.stat().st_size):
        return True
    if OTHER_SUFFIX.fullmatch(path.suffix.lower()):
        return True
    if is_photo(path):
        return False
    with path.open("rb") as file:
        return b"\0" not in file.read(1024)


def _upright(file: Any) -> tuple[Any, str | None]:
    """ImageOps.exif_transpose writes all tags anew, and fails on any of an odd type."""
    from PIL import Image

    file.load()  # which turns a TIFF, and drops its tag
    try:
        turn = TURNS.get(int(file.getexif().get(ORIENTATION, 1)))
    except DAMAGE:  # viewers show such a photo as it is stored
        turn = None
    return file.transpose(Image.Transpose[turn]) if turn else file, turn


def _check_one_page(file: Any) -> None:
    """A TIFF's further pages are photos too, unless they are smaller previews."""
    if file.format == "TIFF" and file.n_frames > 1:
        size = file.size
        file.seek(1)
        if file.size >= size:
            raise ValueError(f"it has {file.n_frames} pages; save each as a file")
        file.seek(0)


@contextlib.contextmanager
def opened_upright(path: Path) -> Iterator[tuple[Any, Any, str | None]]:
    """The file, its upright image, and which of TURNS made that. Raises one of DAMAGE."""
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), _opened(path) as file:
            subject = f"{path}, with {file.width:,}x{file.height:,} pixels,"
            check_memory(file.width * file.height * PIXEL_BYTES, subject, DataError)
            _check_one_page(file)
            yield file, *_upright(file)
    except Image.DecompressionBombError as error:
        raise ValueError(error) from error
    except UnidentifiedImageError:
        needed = {".avif": "AVIF", ".heic": "HEIF", ".heif": "HEIF"}.get(path.suffix.lower())
        if needed and needed not in _formats():
            raise ValueError("its format needs: pip install -U pillow pillow-heif") from None
        raise ValueError("it is damaged, or in a format that must be converted first") from None


def read_photo(path: Path, mode: str) -> Photo:
    """Raises one of DAMAGE."""
    from PIL import Image

    with opened_upright(path) as (file, image, turn):
        if image.mode[0] in "IF":  # converting would cut the values off at 255
            is_short = image.mode.startswith("I;16") or file.format in ("PNG", "PPM")
            depth = FLOATS if image.mode == "F" else SHORTS if is_short else INTEGERS
            return Photo(Image.fromarray(np.asarray(image, np.float32)), depth, turn)
        if mode != "RGBA" and (image.mode[-1] in "Aa" or "transparency" in image.info):
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return Photo(image.convert(mode), BYTES, turn)
