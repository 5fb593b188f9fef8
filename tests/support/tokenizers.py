"""A tiny tokenizer of characters with a chat template, written as Hugging Face lays them out."""

import json
from pathlib import Path

PAD, START, END = 0, 1, 2
SPECIAL = ("<|pad|>", "<|im_start|>", "<|im_end|>")
ALPHABET = "\n" + "".join(map(chr, range(32, 127)))
UNKNOWN = len(SPECIAL)
FIRST_LETTER = UNKNOWN + 1
MERGES = ((" ", "y"), ("e", "s"), (" y", "es"))
"""So " yes" is one token, and text that is divided after the space has other tokens."""
TOKENS = (*SPECIAL, "<unk>", *ALPHABET, *map("".join, MERGES))
VOCABULARY = len(TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def spelled(ids):
    """The text of some ids, without any tokenizer's help."""
    return "".join(TOKENS[each] for each in ids)


def _framing():
    """As BERT's, with START for [CLS] and END for [SEP]."""

    def piece(kind, name, segment):
        return {kind: {"id": name, "type_id": segment}}

    start, end = SPECIAL[START], SPECIAL[END]
    first = [piece("SpecialToken", start, 0), piece("Sequence", "A", 0)]
    first.append(piece("SpecialToken", end, 0))
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": [*first, piece("Sequence", "B", 1), piece("SpecialToken", end, 1)],
        "special_tokens": {
            name: {"id": name, "ids": [TOKENS.index(name)], "tokens": [name]}
            for name in (start, end)
        },
    }


def write_tokenizer(folder, vocabulary=VOCABULARY, template=CHAT_TEMPLATE, framed=False, **fields):
    """Each ASCII character is a token. Unused ones fill it up to `vocabulary`, which is at least
    VOCABULARY. An encoder's is `framed`. `fields` go into tokenizer.json, whose path is returned.
    """
    assert vocabulary >= VOCABULARY
    tokens = [*TOKENS, *(f"<unused{n}>" for n in range(vocabulary - VOCABULARY))]
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    content = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": index, "content": name, "special": True, **switches}
            for index, name in enumerate(TOKENS[:FIRST_LETTER])
        ],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": _framing() if framed else None,
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": MERGES,
        },
    }
    config = {"bos_token": SPECIAL[START], "eos_token": SPECIAL[END], "pad_token": SPECIAL[PAD]}
    if template:
        config["chat_template"] = template
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(content | fields))
    return folder / "tokenizer.json"
