"""Damage that needs no schema: to bytes, numbers, lists and JSON."""

import copy
import json
import math
import re

import numpy as np

SMALL = (-2, -1, 0, 1, 2, 3, 4, 5, 7, 8, 16, 17)
LARGE = (127, 128, 255, 256, 4097, 65535, 10**6, 2**24, 2**30, 2**31 - 1, -(2**31))
HUGE = (2**31, 2**32 - 1, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
REALS = (0.0, -0.0, -1.0, 0.5, 2.0, 1e-45, 1e-30, 1e9, 3e38, -3e38, math.inf, -math.inf, math.nan)
TEXTS = ("", ".", "..", "a/b", "\0", "\ud800", "é", "9" * 5000, "x" * 300, "-1", "nan", "all")
CELLS = (
    *(*TEXTS, *map(str, (*SMALL, *LARGE, *HUGE, *REALS))),
    *(*',;|"\t\r\n#²٣\ufeff', "1e999", "1e39", "1,000", "1_0", "label", "sep=;", "x" * 140_000),
)
JSON_VALUES = (None, True, [], {}, [[]], {"": 0}, 10**400, 1e300, 2**64, *REALS, *TEXTS)


def other_integer(value, rng, wide=True):
    """Mostly a plausible one, since a wild one is refused early."""
    near = (value - 1, value + 1, 2 * value, -value)
    return rng.choice(rng.choice([near, SMALL, SMALL, LARGE, HUGE if wide else LARGE]))


def edit_list(items, rng, other):
    """Changes, drops, repeats or swaps members in place. `other` makes one from an old one."""
    if not items:
        return
    here, there = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.randrange(12):
        case 0:
            del items[here]
        case 1:
            del items[here:]
        case 2:
            items.insert(there, copy.deepcopy(items[here]))
        case 3:
            items[here], items[there] = items[there], items[here]
        case _:
            items[here] = other(items[here])


def other_integers(values, rng, wide=True):
    values = [int(value) for value in values] or [1]
    if rng.random() < 0.05:
        return [1] * rng.choice([1, 2, 4, 12, 70]) + values
    edit_list(values, rng, lambda value: other_integer(value, rng, wide))
    return values


def wrapped(integers, dtype):
    return np.array([value % 2**64 for value in integers], np.uint64).astype(dtype)


def other_values(array, rng):
    """A copy of the same shape and type, with one value or all of them changed."""
    changed = np.array(array)
    flat = changed.reshape(-1)
    if flat.size:
        index = rng.randrange(flat.size)
        where = slice(None) if rng.random() < 0.2 else index
        if flat.dtype.kind in "iub":
            flat[where] = wrapped([other_integer(int(flat[index]), rng)], flat.dtype)[0]
        else:
            with np.errstate(over="ignore"):
                flat[where] = rng.choice(REALS)
    return changed


def damage_bytes(content, rng):
    damaged = bytearray(content or b"\0")
    # Headers come first, and the directory of a zip archive last.
    reach = min(len(damaged), rng.choice([32, 160, len(damaged), len(damaged)]))
    at = rng.randrange(reach) if rng.random() < 0.7 else len(damaged) - 1 - rng.randrange(reach)
    match rng.randrange(10):
        case 0:
            del damaged[at:]
        case 1:
            del damaged[at : at + rng.randint(1, 8)]
        case 2:
            source = rng.randrange(len(damaged))
            damaged[at:at] = damaged[source : source + rng.randint(1, 16)]
        case 3 | 4 | 5:
            width = rng.choice([2, 4, 4, 8])
            at -= at % width
            old = int.from_bytes(damaged[at : at + width], "little")
            damaged[at : at + width] = wrapped([other_integer(old, rng)], f"<u{width}").tobytes()
        case 6:
            damaged[at] ^= 1 << rng.randrange(8)
        case _:
            damaged[at] = rng.choice([0, 1, 2, 3, 127, 128, 255, rng.randrange(256)])
    return bytes(damaged)


def other_json(value, rng):
    if rng.random() < 0.1:
        return copy.deepcopy(rng.choice(JSON_VALUES))
    if isinstance(value, dict) and value:
        key = rng.choice(list(value))
        if rng.random() < 0.85:
            value[key] = other_json(value[key], rng)
        else:
            value[rng.choice([*TEXTS, *value])] = value.pop(key)
        return value
    if isinstance(value, list) and value:
        edit_list(value, rng, lambda item: other_json(item, rng))
        return value
    if isinstance(value, str) and value.startswith("{"):
        return damage_json(value.encode(errors="replace"), rng).decode(errors="replace")
    if isinstance(value, int) and rng.random() < 0.8:
        return other_integer(value, rng)
    return copy.deepcopy(rng.choice(JSON_VALUES))


def damage_json(content, rng):
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return damage_bytes(content, rng)
    if rng.random() < 0.01:
        return b'{"a":' * 5000 + content + b"}" * 5000
    return json.dumps(other_json(value, rng), separators=(",", ":")).encode()


def damage_table(content, rng):
    if rng.random() < 0.3:
        return damage_bytes(content, rng)
    pieces = re.split(rng.choice([rb"(\n)", rb"([,;\t \n])", rb"([,;\t \n])"]), content)
    for _ in range(rng.choice([1, 1, 3])):
        edit_list(pieces, rng, lambda _: rng.choice(CELLS).encode(errors="replace"))
    return b"".join(pieces)
