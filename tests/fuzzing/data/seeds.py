"""Sound data files to start from. Each seed takes a scratch folder and gives bytes."""

import io
import json
from functools import partial

import h5py
import numpy as np
import openpyxl

from circlet.formats.weights import safetensors_file
from support import sounds, texts, tokenizers
from support.net import labelled, mlp


def npz(folder):
    x, y = labelled(mlp(), 4)
    content = io.BytesIO()
    np.savez(content, x=x, y=y)
    return content.getvalue()


def npy(folder):
    content = io.BytesIO()
    np.save(content, labelled(mlp(), 4)[0])
    return content.getvalue()


def _hdf5(names, folder):
    with h5py.File(folder / "seed.h5", "w") as file:
        for name, array in zip(names, labelled(mlp(), 4), strict=False):
            file[name] = array
    return (folder / "seed.h5").read_bytes()


def hdf5():
    layouts = [("x", "y"), ("train/data", "train/labels"), ("value/0",), ("value/0/0",)]
    return [partial(_hdf5, names) for names in layouts]


def safetensors(folder):
    x, y = labelled(mlp(), 4)
    header, arrays = safetensors_file.encode({"x": x, "y": y}, {})
    return header + b"".join(array.tobytes() for array in arrays)


def workbook(folder):
    book = openpyxl.Workbook()
    book.active.append(["label", *"abcdef"])
    for label, sample in zip(["up", "down", "left", "right"], labelled(mlp(), 4)[0], strict=True):
        book.active.append([label, *sample.tolist()])
    book.create_sheet("notes").append(["Measured in", 2024])
    book.save(folder / "seed.xlsx")
    return (folder / "seed.xlsx").read_bytes()


def _encoded(text, folder):
    return text.encode()


def front_ends():
    like = "log-mel:like=librosa,rate=8000,frame=64,hop=100"
    specs = (sounds.MEL, f"{like},bands=15", f"{like},bands=20,mfcc=12", sounds.WAVEFORM)
    return [partial(_encoded, spec) for spec in specs]


def chat_templates():
    strict = (
        "{{ bos_token }}{% for message in messages %}"
        "{% if message.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ message.role }}] {{ message.content | trim }}"
        "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant] {% endif %}"
    )
    return [partial(_encoded, source) for source in (tokenizers.CHAT_TEMPLATE, strict)]


def _table(separator, point, encoding, labels, folder):
    rows = [["label", *"abcdef"]]
    for label, sample in zip(labels * 2, labelled(mlp(), 8)[0], strict=True):
        rows.append([label, *(f"{value:.2f}".replace(".", point) for value in sample)])
    # Tables of numbers alone go without their header.
    lines = map(separator.join, rows[labels[0].isdigit() :])
    return "\r\n".join(lines).encode(encoding)


def tables():
    styles = [(",", ".", "utf-8"), (";", ",", "cp1252"), ("\t", ".", "utf-16"), (" ", ".", "ascii")]
    kinds = [["0", "1", "2", "3"], ["up", "down", '"left"', "right"]]
    return [partial(_table, *style, labels) for style in styles for labels in kinds]


def _as_json(value, folder):
    return json.dumps(value).encode()


def text_samples():
    chat = texts.chat("Is it?", "It is", "Sure?", "yes")
    samples = [{"text": "It is"}, {"prompt": "Is it?", "completion": " yes"}, chat]
    turns = [{"from": "human", "value": "Is it?"}, {"from": "gpt", "value": "It is"}]
    samples += [
        {"conversations": turns, "system": "Be brief"},
        {"prompt": chat["messages"][:1], "completion": chat["messages"][1:2]},
        [{"instruction": "Say", "input": "it", "output": "It is"}] * 2,
    ]
    return [partial(_as_json, sample) for sample in samples]


def prose(folder):
    return b"It is a line.\r\n\r\nAnd so, yes, is this.\n" * 4


def _text_table(separator, encoding, folder):
    rows = [("text", "label"), ("It is", "yes"), ('"No, it\nis not"', "no"), ("Sure", "yes")]
    return "\r\n".join(map(separator.join, rows)).encode(encoding)


def text_tables():
    styles = [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")]
    return [partial(_text_table, *style) for style in styles]


def tokenizer_config(folder):
    content = {"eos_token": {"content": "<|im_end|>"}, "pad_token": "<|pad|>"}
    templates = [{"name": "default", "template": tokenizers.CHAT_TEMPLATE}]
    return _as_json(content | {"model_max_length": 128, "chat_template": templates}, folder)
