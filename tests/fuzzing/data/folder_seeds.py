"""Sound folders to start from. Each seed takes a scratch folder and gives a `packed` one."""

import json
from functools import partial

import numpy as np
from PIL import Image

from fuzzing.data.folders import packed
from support import boxes, logs, masks, sounds, texts, tokenizers
from support.net import labelled, mlp

COLOURS = ("red", "green")
SIDE = 32
VOC_OBJECT = (
    "<object><name>{}</name><difficult>0</difficult><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
    "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>\n"
)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _recordings(suffix, has_lists, scratch):
    folder = scratch / "seed"
    for name, hertz in sounds.PITCHES.items():
        for take in range(2):
            sounds.record(folder / name / f"{take}.{suffix}", sounds.tone(hertz, 0.1))
    if has_lists:
        _write(folder / "validation_list.txt", f"high/0.{suffix}\nlow/0.{suffix}\n")
        _write(folder / "testing_list.txt", f"middle/0.{suffix}\n")
        sounds.record(folder / "_background_noise_/hum.wav", sounds.tone(50, 0.2))
    return packed(folder)


def recordings():
    kinds = [("wav", False), ("wav", True), ("flac", False), ("ogg", False), ("mp3", False)]
    return [partial(_recordings, *kind) for kind in kinds]


def _pictures(parts, scratch):
    folder, pictures = scratch / "seed", iter(masks.squares(12)[0])
    for part in parts:
        for name in COLOURS:
            (folder / part / name).mkdir(parents=True)
            for file in ("0.png", "1.jpg", "2.tif"):
                Image.fromarray(next(pictures)).save(folder / part / name / file)
    return packed(folder)


def pictures():
    return [partial(_pictures, parts) for parts in ([""], ["train", "test"])]


def _scenes(folder):
    """Saves pictures in images/. For each, the names and corners of its boxes, in pixels."""
    x, y = boxes.scenes(4)
    boxes.write_yolo(folder, x // 0.5 / 2, y)  # without the noise, they are small
    for path in folder.rglob("*.txt"):
        path.unlink()
    rows = (each[each[:, 0] >= 0] for each in y)
    return [[(COLOURS[int(r[0])], *(SIDE * r[1:]).tolist()) for r in each] for each in rows]


def _voc(has_lists, scratch):
    folder = scratch / "seed"
    for number, found in enumerate(_scenes(folder)):
        size = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>\n"
        objects = "".join(VOC_OBJECT.format(*box) for box in found)
        text = f"<annotation><filename>{number:04}.png</filename>{size}{objects}</annotation>"
        _write(folder / f"Annotations/{number:04}.xml", text)
    if has_lists:
        _write(folder / "ImageSets/Main/trainval.txt", "0000\n0001\n0002\n")
        _write(folder / "ImageSets/Main/val.txt", "0002\n")
        _write(folder / "ImageSets/Main/test.txt", "0003\n")
    return packed(folder)


def voc():
    return [partial(_voc, has_lists) for has_lists in (False, True)]


def _coco(name, scratch):
    folder, images, annotations = scratch / "seed", [], []
    for number, found in enumerate(_scenes(folder)):
        size = {"width": SIDE, "height": SIDE}
        images.append({"id": number, "file_name": f"images/{number:04}.png", **size})
        for colour, left, top, right, bottom in found:
            box = {"bbox": [left, top, right - left, bottom - top], "iscrowd": 0}
            annotations.append({"image_id": number, "category_id": COLOURS.index(colour), **box})
    categories = [{"id": n, "name": c, "supercategory": "box"} for n, c in enumerate(COLOURS)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    _write(folder / name, json.dumps(content))
    return packed(folder)


def coco():
    return [partial(_coco, name) for name in ("boxes.json", "annotations/instances_train.json")]


def _yolo(files, scratch):
    x, y = boxes.scenes(4)
    folder = boxes.write_yolo(scratch / "seed", x // 0.5 / 2, y)
    for name, text in files.items():
        _write(folder / name, text)
    return packed(folder)


def yolo():
    lists = {"train.txt": "images/0000.png\n./images/0001.png\n", "val.txt": "images/0002.png\n"}
    listing = "path: .\ntrain: train.txt\nval: [val.txt]\nnames:\n  0: red\n  1: green\n"
    layouts = [
        {},
        lists,
        {"data.yaml": "train: ../images\nval: valid\nnc: 2\nnames: [red, green]\n"},
        lists | {"data.yaml": listing},
    ]
    return [partial(_yolo, files) for files in layouts]


def _masks(is_coloured, scratch):
    pictures, classes = masks.squares(4)
    palette = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0]])
    folder = masks.saved(scratch / "seed", pictures, palette[classes] if is_coloured else classes)
    if is_coloured:
        _write(folder / "labelmap.txt", "background:0,0,0::\nred:255,0,0::\ngreen:0,255,0::\n")
        _write(folder / "ImageSets/Segmentation/train.txt", "00\n01\n02\n")
        _write(folder / "ImageSets/Segmentation/val.txt", "03\n")
    return packed(folder)


def segmented():
    return [partial(_masks, is_coloured) for is_coloured in (False, True)]


def _logs(header, clock, is_by_name, scratch):
    folder, (values, labels) = scratch / "seed", logs.activities(24)
    times = [clock.format(20 * row, 20 * row / 1000) for row in range(len(values))]
    if is_by_name:
        for name, rows in zip(logs.NAMES, np.split(values, 3), strict=True):
            logs.write_log(folder / f"{name}_01.csv", rows, "", times[: len(rows)], header)
    else:
        logs.write_log(folder / "log.csv", values, labels, times, header)
    return packed(folder)


def sensor_logs():
    kinds = [
        ("time,x,y,z,label", "{1}", False),
        ("time_ms,z,y,x", "{0}", True),
        ("timestamp,x,y,z,activity", "2024-03-01 14:05:{1:06.3f}", False),
        ("subject,time,x,y,z", "ann,59:{1:06.3f}", True),
        ("date,time,x,y,z,class", "2024-03-01,14:05:{1:06.3f}", False),
        ("t,a,b,c,y", "17000000{0:05}", False),
    ]
    return [partial(_logs, *kind) for kind in kinds]


def _arrays(is_raw, scratch):
    folder, (x, y) = scratch / "seed", labelled(mlp(), 4)
    folder.mkdir()
    if is_raw:
        x.tofile(folder / "train.input.4.bin")
        np.eye(4, dtype=np.float32)[y].tofile(folder / "train.output.4.bin")
    else:
        np.save(folder / "x.npy", x)
        np.save(folder / "y.npy", y)
    return packed(folder)


def arrays():
    return [partial(_arrays, is_raw) for is_raw in (False, True)]


def _tokenizer(fields, scratch):
    return packed(tokenizers.write_tokenizer(scratch / "seed", framed=True, **fields).parent)


def tokenizer():
    pieces = {"type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": "##"}
    pieces["max_input_chars_per_word"] = 100
    pieces["vocab"] = {token: index for index, token in enumerate(tokenizers.TOKENS)}
    splitting = {"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated"}
    splitting["invert"] = False
    by_words = {"model": pieces, "normalizer": {"type": "Lowercase"}, "pre_tokenizer": splitting}
    return [partial(_tokenizer, fields) for fields in ({}, by_words)]


def _texts(files, scratch):
    for name, text in files.items():
        _write(scratch / "seed" / name, text)
    return packed(scratch / "seed")


def text_folders():
    chat = json.dumps(texts.chat("Is it?", "It is"))
    layouts = [
        {"a.txt": "It is a line.\n", "more/b.md": "And so is this.\n"},
        {"train.jsonl": f"{chat}\n" * 2, "valid.json": f"[{chat}]"},
        {f"{name}/{n}.txt": f"{name} {n}" for name in ("no", "yes") for n in range(2)},
    ]
    return [partial(_texts, files) for files in layouts]
