"""Damage to the forms of a card that leaves the model, and mostly the form itself, well-formed."""

import io
import json
import re
import zipfile
from dataclasses import fields

import numpy as np
import onnx

from circlet.formats.cards import entry, metadata_tables
from circlet.ir import InputCard
from fuzzing.container_damage import METHODS
from fuzzing.models import circle_damage
from fuzzing.mutation import (
    CELLS,
    HUGE,
    LARGE,
    REALS,
    SMALL,
    damage_bytes,
    damage_json,
    damage_table,
    edit_list,
    other_integer,
    other_json,
)

FIELDS = [field.name for field in fields(InputCard)]
WORDS = ("bgr", "grey", "first", "letterbox", "mlperf-kws", "micro-speech", "waveform:rate=8000")


def _places(value):
    """Every container in it, with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _other_number_in(text, rng):
    pieces = re.split(r"(\d+)", text)
    place = rng.randrange(1, len(pieces), 2)
    pieces[place] = str(other_integer(int(pieces[place][:18]), rng))
    return "".join(pieces)


def _change_anywhere(root, rng):
    """Keeps the type, mostly, and reaches deep members as often as shallow ones."""
    owner, key = rng.choice(list(_places(root)))
    value = owner[key]
    if rng.random() < 0.1:
        del owner[key]
    elif isinstance(value, float):
        owner[key] = rng.choice([*REALS, 1e300, 1e-300])
    elif isinstance(value, str) and re.search(r"\d", value) and rng.random() < 0.8:
        owner[key] = _other_number_in(value, rng)
    elif isinstance(value, str):
        owner[key] = rng.choice([*CELLS[:-1], *WORDS])
    else:
        owner[key] = other_json(value, rng)


def _add_field(root, rng):
    number, real = rng.choice([*SMALL, *LARGE, *HUGE]), rng.choice(REALS)
    values = [number, real, True, rng.choice(WORDS), [number] * 2, [real], [], ["x"], {}]
    values.append({"scale": [real], "mean": [1.0] * rng.choice([1, 2, 3]), "std": [2.0]})
    root["subgraphs"]["0"]["inputs"][0][rng.choice(FIELDS)] = rng.choice(values)


def configuration(content, rng):
    """Of any JSON."""
    try:
        root = json.loads(content)
        is_card = root.get("version") == entry.VERSION
        rng.choice([_change_anywhere, *[_change_anywhere, _add_field] * is_card])(root, rng)
    except (*entry.DAMAGE, IndexError):
        return damage_json(content, rng)
    return damage_json(content, rng) if rng.random() < 0.1 else json.dumps(root).encode()


def _change_entry(change):
    def edit(root, graph, rng):
        buffer = root.buffers[rng.choice(root.metadata).buffer]
        buffer.data = np.frombuffer(change(bytes(buffer.data), rng), np.uint8)

    return edit


def own_entry(content, rng):
    return circle_damage.damage(content, rng, [_change_entry(configuration)], raw_share=0)


def properties(content, rng):
    model = onnx.ModelProto.FromString(content)
    if not model.metadata_props or rng.random() < 0.1:
        key = rng.choice(["names", "labels", "label2id", "task", "imgsz", "stride", entry.KEY])
        model.metadata_props.add(key=key, value=rng.choice(["detect", "[4, 4]", "a,b,c", "{}"]))
        return model.SerializeToString()
    chosen = rng.choice(model.metadata_props)
    change = configuration if chosen.value[:2] in ('{"', '["', "[8") else damage_table
    chosen.value = change(chosen.value.encode(), rng).decode(errors="replace")
    return model.SerializeToString()


def _metadata(content, rng):
    if rng.random() < 0.3:
        return damage_bytes(content, rng)
    root = metadata_tables.unpack(content)
    _change_anywhere(root, rng)
    return metadata_tables.pack(root)


def _change_files(files, rng):
    name = rng.choice(list(files))
    if rng.random() < 0.2:
        names = list(files)
        edit_list(names, rng, lambda _: rng.choice(["meta.txt", "a/", "../b", "é", "labels.txt"]))
        return dict(zip(names, files.values(), strict=False))
    change = configuration if name.endswith(".json") else damage_table
    return files | {name: change(files[name], rng)}


def model_metadata(content, rng):
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
            model = content[: archive.infolist()[0].header_offset]
    except Exception:  # it is damaged already
        return damage_bytes(content, rng)
    choice = rng.random()
    if choice < 0.6:
        model = circle_damage.damage(model, rng, [_change_entry(_metadata)], raw_share=0)
    elif choice < 0.8:
        files = _change_files(files, rng)
    else:
        archive = circle_damage.with_files(model, files, rng.choice(METHODS))[len(model) :]
        return model + damage_bytes(archive, rng)
    return circle_damage.with_files(model, files)
