"""The smallest models that take text, each with a tokenizer beside it, and files for them."""

import json

import numpy as np

import circlet
from support import onnx_models
from support.tokenizers import VOCABULARY, spelled, write_tokenizer

WIDTH = 8


def language_model(folder, length="length", rows=VOCABULARY, **tokenizer):
    """Each token alone scores the next."""
    write_tokenizer(folder, **tokenizer)
    proto = onnx_models.build(
        f"""(int64[batch, {length}] input_ids) => (float[batch, {length}, {rows}] logits) {{
        x = Gather(table, input_ids)
        logits = MatMul(x, head)
        }}""",
        table=(rows, WIDTH),
        head=(WIDTH, rows),
    )
    return circlet.load(onnx_models.write(folder, proto))


def classifier(folder, classes=2, length="length", **tokenizer):
    """It sums its tokens. The inputs are in an unusual order."""
    write_tokenizer(folder, framed=True, **tokenizer)
    names = ("attention_mask", "token_type_ids", "input_ids")
    inputs = ", ".join(f"int64[batch, {length}] {name}" for name in names)
    proto = onnx_models.build(
        f"""({inputs}) => (float[batch, {classes}] logits) {{
        words = Gather(table, input_ids)
        segments = Gather(segment_table, token_type_ids)
        x = Add(words, segments)
        kept = Cast <to = 1> (attention_mask)
        column = Unsqueeze(kept, last)
        masked = Mul(x, column)
        summed = ReduceSum <keepdims = 0> (masked, second)
        logits = Gemm(summed, head, bias)
        }}""",
        table=(VOCABULARY, WIDTH),
        segment_table=(2, WIDTH),
        last=np.array([2]),
        second=np.array([1]),
        head=(WIDTH, classes),
        bias=(classes,),
    )
    return circlet.load(onnx_models.write(folder, proto))


def chat(*turns):
    """The user and the assistant take turns."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns)]}


def write_lines(path, *samples):
    """A sample that is a string is the line itself."""
    lines = (each if isinstance(each, str) else json.dumps(each) for each in samples)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def texts_of(ids, lengths):
    return [spelled(row[:length]) for row, length in zip(ids, lengths, strict=True)]
