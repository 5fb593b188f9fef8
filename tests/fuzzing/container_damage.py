"""Damage inside archives and behind checksums, which are then made to match again."""

import hashlib
import io
import zipfile
import zlib

from circlet.formats.checkpoints import device_image, native
from fuzzing.mutation import damage_bytes, damage_json, other_integers

METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
NPY_TYPES = ("<f4", ">f8", "<f2", "<i8", "|u1", "|b1", "<c8", "|O", "<U0", "|V0", "<M8[s]", "(", 4)
NAMES = ("", ".", "a/..", "metadata", "metadata/MANIFEST/a", "a" * 300, "xmetadata/MANIFEST", "y")


def zipped(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return content.getvalue()


def damage_npy(content, rng):
    if rng.random() < 0.4:
        return damage_bytes(content, rng)
    header = {
        "descr": rng.choice([*NPY_TYPES, "<f4", "<f4", [("a", "<f4")]]),
        "fortran_order": rng.random() < 0.3,
        "shape": tuple(other_integers(rng.choice([[4], [4, 6]]), rng)),
    }
    text = repr(header).encode() + b"\n"
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + content[128:]


def damage_archive(content, rng):
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        name = rng.choice(list(members))
    except Exception:  # it is damaged already
        return damage_bytes(content, rng)
    choice = rng.random()
    if choice < 0.4:
        return damage_bytes(zipped(members, rng.choice(METHODS)), rng)
    if choice < 0.55:
        members[rng.choice(NAMES)] = members[name] if rng.random() < 0.5 else members.pop(name)
    else:
        damage = damage_npy if name.endswith(".npy") else damage_json
        members[name] = damage(members[name], rng)
    return zipped(members)


def damage_safetensors(content, rng):
    if rng.random() < 0.3:
        return damage_bytes(content, rng)
    end = 8 + int.from_bytes(content[:8], "little")
    header = damage_json(content[8:end], rng)
    return len(header).to_bytes(8, "little") + header + content[end:]


def damage_checkpoint(content, rng):
    damaged = damage_safetensors(content, rng)
    field = native.DIGEST.search(damaged)
    if field is None:
        return damaged
    before, after = damaged[: field.start(1)], damaged[field.end(1) :]
    digest = hashlib.sha256(before + native.BLANK_DIGEST + after).hexdigest()
    return before + digest.encode() + after


def damage_device_image(content, rng):
    damaged = bytearray(damage_bytes(content, rng).ljust(device_image.RECORDS_START, b"\xff"))
    first = device_image.HEADER.unpack_from(damaged)
    more = device_image.MORE_HEADER.unpack_from(damaged, device_image.HEADER.size)
    header, start, checksum = device_image.Header(*first, *more), 0, 0
    header_bytes = device_image.RECORDS_START - 4
    for size in (header_bytes, header.record_bytes, 4 * header.values * header.moments):
        checksum, start = zlib.crc32(damaged[start : start + size], checksum), start + size + 4
        damaged[start - 4 : start] = device_image.CRC.pack(checksum)
    return bytes(damaged)
