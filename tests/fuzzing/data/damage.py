"""Damage that keeps a data file readable, and changes what it says."""

import contextlib
import io
import json
import math
import re
import struct
import warnings
import zlib

import h5py
import numpy as np
import soundfile
from PIL import Image

from circlet.data.front_ends.mel_settings import PARSERS
from circlet.data.readers.array_files import shape_in
from fuzzing.container_damage import damage_npy, zipped
from fuzzing.data.folders import NAMES, files_in
from fuzzing.mutation import (
    CELLS,
    LARGE,
    REALS,
    SMALL,
    damage_bytes,
    damage_json,
    edit_list,
    other_integer,
    other_values,
)

PATHS = ("../a.png", "/", "C:\\a\\0000.png", "images", "0001.png", "a/" * 3000, "train.txt")
WORDS = (*CELLS[:-1], *PATHS, *NAMES, "red", "RED", "0.5", "0.99", "33", "true")
MARKUP = ("<object/>", "<!DOCTYPE a>", "<![CDATA[", "&#0;", "&a;", "<a>" * 3000, "</size>")
YAML = ("&a [*a]", "*a", "{}", "[]", "[" * 3000, "!!python/none", "\n---\n", "\nkpt_shape: 1", "~")
JINJA = (
    *("{{ raise_exception('no') }}", "{{ bos_token }}", "{{ eos_token }}", "{{ tools|tojson }}"),
    *("{% break %}", "{% generation %}", "{% endgeneration %}", "{{ messages[9].a }}", "{#"),
    *("{{ ''.__class__ }}", "{% include 'a' %}", "{{ strftime_now('%Y') }}", "{{ '\\ud800' }}"),
    *("{% macro a() %}{{ a() }}{% endmacro %}{{ a() }}", "{{ 'a' * 10**10 }}", "loop.last"),
    *("messages[1:]", "messages|reverse", "|trim", "|upper", "[:1]", "<think>", " ", "(" * 300),
)
MEL_WORDS = (
    *("tf", "librosa", "torchaudio", "hann", "hamming-symmetric", "frame", "fft", "no", "yes"),
    *("zeros", "reflect", "htk", "slaney", "mel", "hz", "ln", "log10", "db", "none", "max"),
    *("ortho", "time", "bands", *map(str, (*SMALL, *LARGE, *REALS, 12, 15, 180, 1e-300, 1e29))),
)
KEYWORD_VALUES = {
    "window": (*SMALL, *LARGE, None),
    "hop": (*SMALL[:3], *SMALL[5:], *LARGE, 2**64, None),
    "channels": ("first", "last", None),
    "sample_rate": (*REALS, 1, 50, 1000, None),
    "label": ("none", "first", "last", "label", "x", "1", "2-3", None),
    "skip": (*NAMES, "time", "*.png", "*.txt", "[", "*"),
    "decimal": (",", "."),
    "scale": (*REALS, [1, 2, 3]),
}
SOUND_FORMATS = [
    (name, subtype)
    for name in ("WAV", "WAVEX", "W64", "RF64", "AIFF", "AU", "CAF", "FLAC", "OGG", "MP3")
    for subtype in soundfile.available_subtypes(name)
    if re.match("PCM|FLOAT|DOUBLE|ULAW|IMA|VORBIS|OPUS|MPEG_LAYER_III", subtype)
]
PICTURE_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "I", "I;16", "F")
PICTURE_FORMATS = ("PNG", "PNG", "TIFF", "TIFF", "JPEG", "BMP", "GIF", "WEBP", "PPM", "TGA")
ARRAY_TYPES = ("f2", "f8", ">f4", "i1", "u8", "i8", "?", "c8", "S3", "S300")
ARRAY_NAMES = ("x", "y", "x_test", "y_test", "val/x", "value/0", "class_names", "id", "x0", "a")


def _spliced(separators, words, content, rng):
    """Replaces what lies between the separators, or moves whole lines."""
    if rng.random() < 0.15:
        return damage_bytes(content, rng)
    pieces = re.split(rng.choice([rb"(\n)", separators, separators, separators]), content)
    texts = pieces[::2]
    edit_list(texts, rng, lambda _: rng.choice(words).encode(errors="replace"))
    marks = [*pieces[1::2], b"", b""]
    return b"".join(text + mark for text, mark in zip(texts, marks, strict=False))


def lines(content, rng):
    return _spliced(rb"([ ,:\n])", WORDS, content, rng)


def yaml(content, rng):
    return _spliced(rb"(: |, |\n)", rng.choice([WORDS, PATHS, YAML]), content, rng)


def template(content, rng):
    marks = list(re.finditer(rb"[%}]\}|\w+|$", content))
    if rng.random() < 0.6:
        at = rng.choice(marks).end()
        return content[:at] + rng.choice(JINJA).encode() + content[at:]
    return _spliced(rb"( )", JINJA, content, rng)


def xml(content, rng):
    """Mostly the text of an element, or the value of an attribute."""
    values = list(re.finditer(rb'(?<=>)[^<>]+(?=</)|(?<==")[^"]*(?=")', content))
    if not values or rng.random() < 0.25:
        return _spliced(rb"(?<=>)()(?=<)", MARKUP, content, rng)
    found, word = rng.choice(values), rng.choice([*WORDS, "A1", "XFD9", "s", "b", "d", "e", "str"])
    return content[: found.start()] + word.encode(errors="replace") + content[found.end() :]


def json_file(content, rng):
    """Also with other words, since those of `damage_json` are seldom valid."""
    texts = list(re.finditer(rb'(?<=:) ?"[^"]*"', content))
    if not texts or rng.random() < 0.75:
        return damage_json(content, rng)
    found = rng.choice(texts)
    word = rng.choice([json.dumps(rng.choice(WORDS)).encode(), rng.choice(texts)[0]])
    return content[: found.start()] + word + content[found.end() :]


def either(*damages):
    return lambda content, rng: rng.choice(damages)(content, rng)


def workbook(content, rng):
    with contextlib.suppress(Exception):  # it is damaged already
        members = files_in(content)
        sheets = [name for name in members if "sheets/" in name]
        name = rng.choice(rng.choice([sheets, sheets, list(members)]))
        if rng.random() < 0.9:
            return zipped(members | {name: xml(members[name], rng)})
    return damage_bytes(content, rng)


def keywords(content, rng):
    name = rng.choice(list(KEYWORD_VALUES))
    return json.dumps(json.loads(content) | {name: rng.choice(KEYWORD_VALUES[name])}).encode()


def front_end(content, rng):
    name, _, text = content.decode(errors="replace").partition(":")
    items = dict(item.partition("=")[::2] for item in text.split(",") if item)
    key = rng.choice([*items, *PARSERS, "scale"])
    if rng.random() < 0.1:
        items.pop(key, None)
    else:
        words = rng.sample(MEL_WORDS, len(MEL_WORDS))
        fitting = (word for word in words if _is_parsed(key, word))
        items[key] = next(fitting, words[0]) if rng.random() < 0.9 else words[0]
    spec = f"{name}:{','.join(map('='.join, items.items()))}".encode()
    return damage_bytes(spec, rng) if rng.random() < 0.05 else spec


def _is_parsed(key, word):
    try:
        PARSERS[key](word)
    except (KeyError, ValueError):
        return False
    return True


def _other_samples(rng):
    frames = rng.choice([0, 1, 2, 399, 4000, 4001, 9000, 30000])
    level = rng.choice([0, 1e-30, 1e-4, 0.3, 0.3, 1, 1.3, 7, 32768])
    bursts = np.arange(frames) % rng.choice([2, 700, 6000]) < rng.choice([1, 300, 2000])
    mono = level * bursts * np.cos(np.arange(frames) * rng.choice([0, 0.3, np.pi]))
    samples = np.outer(mono, rng.choice([[1], [1], [1, 1], [1, -1], [1, 0, 0.5]]))
    return other_values(samples, rng) if rng.random() < 0.1 else samples


def sound(content, rng):
    """Another recording in any format; or other bytes, most often in the header."""
    if rng.random() < 0.5:
        return damage_bytes(content, rng)
    file, (name, subtype) = io.BytesIO(), rng.choice(SOUND_FORMATS)
    rate = rng.choice([8000, 8000, 16000, 44100, 48000])
    with contextlib.suppress(soundfile.SoundFileError):  # the format lacks that rate
        samples = _other_samples(rng)
        if subtype not in ("FLOAT", "DOUBLE"):  # libsndfile's encoders crash on other values
            samples = np.nan_to_num(samples).clip(-1, 1)
        soundfile.write(file, samples, rate, subtype, format=name)
    written = file.getvalue()[:60_000]
    if name == "WAV" and rng.random() < 0.5:
        field = struct.pack("<I", other_integer(rate, rng) % 2**32)
        return written[:24] + field + written[28:]
    return damage_bytes(written, rng) if rng.random() < 0.3 else written


def _with_checksums(png):
    mended, at = bytearray(png), 8
    while at + 12 <= len(png) and (end := at + 8 + int.from_bytes(png[at : at + 4])) < len(png):
        mended[end : end + 4] = zlib.crc32(png[at + 4 : end]).to_bytes(4)
        at = end + 4
    return bytes(mended)


def _saved_anew(content, rng):
    image = Image.open(io.BytesIO(content))
    if image.width * image.height > 1 << 16:
        raise ValueError("its header was changed")
    if rng.random() < 0.3:
        image = image.resize([rng.choice([1, 2, side, 2 * side]) for side in image.size], 0)
    image = image.convert(rng.choice(PICTURE_MODES))
    if rng.random() < 0.3:
        image = Image.fromarray(other_values(np.asarray(image), rng))
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = rng.choice([1, 1, *range(10)])  # the orientation
    more = rng.choice([{}, {}, {"transparency": 0}, {"save_all": True, "append_images": [image]}])
    image.save(file, rng.choice(PICTURE_FORMATS), exif=exif, **more)
    return file.getvalue()


def picture(content, rng):
    """Another mode, size, turn or format; or other bytes."""
    if rng.random() < 0.7:
        # It may be damaged already, or the format may lack the mode.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            content = _saved_anew(content, rng)
            if rng.random() < 0.6:
                return content
    damaged = damage_bytes(content, rng)
    return _with_checksums(damaged) if damaged.startswith(b"\x89PNG") else damaged


def _other_array(array, rng):
    match rng.randrange(6):
        case 0:
            with warnings.catch_warnings(action="ignore"):
                return array.astype(rng.choice(ARRAY_TYPES))
        case 1:
            return rng.choice([array[:0], array[1:], array[0], array.T, array[..., None]])
        case 2:
            return np.eye(4, dtype=np.float32)[np.arange(len(array)) % 4]
    return other_values(array, rng)


def named_arrays(content, rng):
    """Of an .npz. It stays valid."""
    with contextlib.suppress(Exception):  # it is damaged already, or the change does not apply
        members = files_in(content).values()
        assert all(shape_in(io.BytesIO(each), len(each)) for each in members)  # none is huge
        arrays, file = dict(np.load(io.BytesIO(content))), io.BytesIO()
        name = rng.choice(list(arrays))
        if rng.random() < 0.4:
            arrays[rng.choice(ARRAY_NAMES)] = rng.choice([arrays.get, arrays.pop])(name)
        else:
            arrays[name] = _other_array(arrays[name], rng)
        np.savez(file, **arrays)
        return file.getvalue()
    return damage_npy(content, rng)


def _edit_hdf5(file, rng):
    names = []
    file.visit(names.append)
    name, other = rng.choice(names), rng.choice(ARRAY_NAMES)
    match rng.randrange(8):
        case 0:
            file.move(name, other)
        case 1:
            links = file[name], h5py.SoftLink(f"/{other}"), h5py.ExternalLink("gone.h5", "x")
            file[other] = rng.choice([*links, file["/"], np.dtype("f4"), h5py.Empty("f4")])
        case 2:
            shape = [other_integer(size, rng) % 2**40 for size in file.pop(name).shape]
            kinds = "f4", h5py.string_dtype(), h5py.enum_dtype({"up": 0, "down": 1})
            file.create_dataset(name, shape, rng.choice(kinds), chunks=(1,) * len(shape))
        case _ if math.prod(file[name].shape) < 1000:
            array = _other_array(file[name][()], rng)
            del file[name]
            file[name] = array


def hdf5(content, rng):
    if rng.random() < 0.2:
        return damage_bytes(content, rng)
    edited = io.BytesIO(content)
    with contextlib.suppress(Exception), h5py.File(edited, "r+") as file:  # it does not apply
        _edit_hdf5(file, rng)
    return edited.getvalue()
