"""A language model from a file of chats to a saved file, judged in onnxruntime."""

import html
import json
import logging

import numpy as np
import pytest

import circlet
from circlet.analysis.tail import NEXT_TOKENS_NAME, network_of
from circlet.training.answers import Answerer
from support.decoders import reference_logits, write_decoder
from support.tokenizers import END, TOKENS, VOCABULARY, write_tokenizer

ANSWER = "<b>ok</b>"


def deployed(folder, **settings):
    path = write_decoder(folder / "model.onnx", vocabulary=VOCABULARY, external=True, **settings)
    write_tokenizer(folder)
    return path


def write_chats(path, count):
    rng = np.random.default_rng(0)
    prompts = ("".join(rng.choice(list("abcdefgh"), rng.integers(3, 9))) for _ in range(count))
    rows = ({"prompt": prompt, "completion": ANSWER} for prompt in prompts)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tokens(*pieces):
    return [
        TOKENS.index(each) for piece in pieces for each in ([piece] if piece in TOKENS else piece)
    ]


PROMPT = tokens("<|im_start|>", "user\nxyz", "<|im_end|>", "\n", "<|im_start|>", "assistant\n")


def perplexity(path):
    ids = np.array([[*PROMPT, *tokens(ANSWER), END]])
    logits = reference_logits(path, ids)[0, len(PROMPT) - 1 : -1].astype(np.float64)
    own = logits[np.arange(len(logits)), ids[0, len(PROMPT) :]]
    return np.exp((np.logaddexp.reduce(logits, 1) - own).mean())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    model, data = deployed(folder / "base", int4=True), write_chats(folder / "chats.jsonl", 100)
    output = folder / "tuned" / "model.onnx"
    result = circlet.finetune(model, data, output=output, report=folder / "page.html", threads=1)
    return folder, result


def test_the_saved_file_has_learned_the_answers(tuned):
    folder, result = tuned
    assert result.improved
    before, after = (perplexity(folder / name / "model.onnx") for name in ("base", "tuned"))
    assert after < before / 4
    assert result.after["perplexity"] < result.before["perplexity"] / 4


def test_the_recipe_is_lora_without_trials(tuned):
    recipe = {name: entry["value"] for name, entry in tuned[1].recipe.items()}
    assert (recipe["trainable"], recipe["loss"], recipe["trials"]) == ("lora:8", "next_token", [])
    assert tuned[1].recipe["lr"]["from"] == "chosen"


def test_the_report_shows_answers_as_text(tuned):
    page = (tuned[0] / "page.html").read_text()
    assert "<h2>Answers</h2>" in page
    assert html.escape(ANSWER) in page
    assert ANSWER not in page


def test_a_tuned_file_goes_on_at_its_own_rank(tmp_path):
    model, data = deployed(tmp_path, int4=True), write_chats(tmp_path / "chats.jsonl", 30)
    first = circlet.finetune(model, data, trainable="lora:2", epochs=1, threads=1)
    second = circlet.finetune(first.model, data, epochs=1, threads=1)
    assert second.recipe["trainable"]["value"] == "lora:2"
    assert second.before["loss"] == pytest.approx(first.after["loss"], rel=1e-5)


def test_giving_the_usual_rate_changes_nothing(tmp_path):
    model, data = deployed(tmp_path), write_chats(tmp_path / "chats.jsonl", 30)
    chosen, given = (
        circlet.finetune(model, data, lr=lr, epochs=2, threads=1) for lr in (None, 1e-3)
    )
    assert (given.before, given.after) == (chosen.before, chosen.after)


def test_one_held_out_text_can_show_a_gain(tmp_path):
    texts = tmp_path / "texts.jsonl"
    rows = ({"text": "".join(f"item {number}{n} " for n in range(30))} for number in range(5))
    texts.write_text("\n".join(map(json.dumps, rows)))
    model = deployed(tmp_path / "base")
    assert circlet.finetune(model, texts, max_tokens=24, epochs=3, threads=1).improved


def test_copies_of_one_held_out_chat_count_once(tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", 5)
    chats.write_text(chats.read_text() * 8)
    result = circlet.finetune(deployed(tmp_path / "base"), chats, epochs=1, threads=1)
    assert "may be chance" in result.refusal
    assert "different prompts" in result.refusal


def test_a_run_that_learns_nothing_writes_nothing(tmp_path, caplog):
    model, data = deployed(tmp_path), write_chats(tmp_path / "chats.jsonl", 30)
    output = tmp_path / "tuned" / "model.onnx"
    with caplog.at_level(logging.WARNING):
        result = circlet.finetune(model, data, output=output, lr=0, epochs=1, threads=1)
    assert "No epoch beat" in result.refusal
    assert not output.exists()


def test_padding_and_prompts_never_become_labels(tmp_path):
    model, data = deployed(tmp_path), write_chats(tmp_path / "chats.jsonl", 30)
    for given in (data, circlet.load_data(data, circlet.load(model))):
        with pytest.raises(circlet.SettingsError, match="learn its prompts and the padding"):
            circlet.finetune(model, given, label="none")


@pytest.mark.parametrize("role", ["report", "log"])
def test_a_run_spares_the_tokenizer(tmp_path, role):
    model, data = deployed(tmp_path), write_chats(tmp_path / "chats.jsonl", 30)
    with pytest.raises(circlet.OutputError, match=r"replace the tokenizer\.json of the model"):
        circlet.finetune(model, data, **{role: tmp_path / "tokenizer.json"})


def test_refusals_speak_of_text_and_of_tied_weights(tmp_path):
    model, data = deployed(tmp_path, int4=True), write_chats(tmp_path / "chats.jsonl", 1)
    assert "different prompts" in circlet.finetune(model, data, epochs=1, threads=1).refusal
    with pytest.raises(circlet.SettingsError, match="tied to the embedding takes no LoRA"):
        circlet.finetune(model, data, trainable="lora:8,lm_head*@lora:8")


def test_ids_alone_are_enough(tmp_path):
    ids = np.tile(np.arange(5, 17), (40, 1)) + np.arange(40)[:, None]
    result = circlet.finetune(deployed(tmp_path), (ids, None), loss="next_token", threads=1)
    assert result.after["perplexity"] < result.before["perplexity"]


@pytest.mark.parametrize("ends", [(), range(0, VOCABULARY, 5)])
def test_answers_are_those_of_greedy_decoding(tmp_path, ends):
    path, stop = deployed(tmp_path), len(PROMPT) + 20
    expected = list(PROMPT)
    while len(expected) < stop and (expected == PROMPT or expected[-1] not in ends):
        expected.append(int(reference_logits(path, [expected])[0, -1].argmax()))
    answerer = Answerer(network_of(circlet.load(path), [NEXT_TOKENS_NAME]), 70, threads=1)
    text = np.pad(PROMPT, (0, 70 - len(PROMPT)))
    assert answerer.answer(text, len(PROMPT), stop, ends) == expected[len(PROMPT) :]
