"""Teach the 4-bit SmolLM2 to describe restaurants, and judge the saved file in its stock runtime.

python examples/language_model/restaurants.py devset.csv

The table is the E2E data set's, by Novikova, Dušek and Rieser: facts (mr) and a sentence (ref).
"""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
from deployed import built, logits_of
from transformers import AutoTokenizer

TRAINED, HELD_OUT, SHOWN = 300, 100, 3
MOST_TOKENS = 60
TUNED = Path("build/smollm2-restaurants/model.onnx")
Pair = tuple[str, str]


def read_pairs(path: str) -> list[Pair]:
    """One sentence for each set of facts, so that no held-out facts are trained on."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        pairs = sorted({row["mr"]: row["ref"] for row in csv.DictReader(file)}.items())
    random.Random(0).shuffle(pairs)
    return pairs


def prompt_ids(tokenizer: AutoTokenizer, facts: str) -> list[int]:
    chat = [{"role": "user", "content": facts}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text))


def perplexity(path: Path, pairs: list[Pair]) -> float:
    """Of the sentences, each with the token that ends it."""
    session, losses = onnxruntime.InferenceSession(path), []
    tokenizer = AutoTokenizer.from_pretrained(path.parent)
    for facts, sentence in pairs:
        prompt = prompt_ids(tokenizer, facts)
        answer = tokenizer.encode(sentence + tokenizer.eos_token)
        logits = logits_of(session, np.array(prompt + answer))[len(prompt) - 1 : -1]
        logits = logits.astype(np.float64)
        losses += list(np.logaddexp.reduce(logits, 1) - logits[np.arange(len(answer)), answer])
    return float(np.exp(np.mean(losses)))


def generated(path: Path, prompts: list[str]) -> list[str]:
    model, tokenizer = genai.Model(str(path.parent)), AutoTokenizer.from_pretrained(path.parent)
    answers = []
    for facts in prompts:
        prompt, options = prompt_ids(tokenizer, facts), genai.GeneratorParams(model)
        options.set_search_options(max_length=len(prompt) + MOST_TOKENS, do_sample=False)
        generator = genai.Generator(model, options)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        answer = generator.get_sequence(0)[len(prompt) :]
        answers.append(tokenizer.decode(answer, skip_special_tokens=True))
    return answers


def main() -> None:
    pairs, original = read_pairs(sys.argv[1]), built()
    training, held_out = pairs[:TRAINED], pairs[TRAINED : TRAINED + HELD_OUT]
    chats = Path("build/restaurants.jsonl")
    lines = (json.dumps({"prompt": facts, "completion": said}) for facts, said in training)
    chats.write_text("\n".join(lines))
    command = Path(sys.executable).with_name("circlet")
    flags = ["-o", TUNED, "--report", TUNED.with_suffix(".html")]
    subprocess.run([command, "train", original, chats, *flags], check=True)

    prompts = [facts for facts, _ in held_out[:SHOWN]]
    answers = (generated(path, prompts) for path in (original, TUNED))
    for facts, old, new in zip(prompts, *answers, strict=True):
        print(f"\n{facts}\n  before: {old!r}\n  after:  {new!r}")
    before, after = (perplexity(path, held_out) for path in (original, TUNED))
    print(f"\nPerplexity of the held-out answers in onnxruntime: {before:.2f} to {after:.2f}")
    if after > before / 2:
        sys.exit("fine-tuning should halve the perplexity")


if __name__ == "__main__":
    main()
