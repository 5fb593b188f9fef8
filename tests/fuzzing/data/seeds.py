"""Sound data files to start from. Each seed takes a scratch folder and gives bytes."""

import io
import json
from functools import partial

import numpy as np

from support import texts, tokenizers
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
