"""Text for a language model. With a token for each character, the right ids can be spelled."""

import json
import re
import sys

import numpy as np
import pytest

import circlet
from circlet.data.chat_template import ChatTemplate
from circlet.data.readers.texts import rows, windows
from circlet.data.samples import Arrays
from circlet.data.splits import split_part
from circlet.formats.text_files import text_files
from support.net import mlp
from support.texts import chat, language_model, texts_of, write_lines
from support.tokenizers import CHAT_TEMPLATE, END, START, VOCABULARY, spelled, write_tokenizer

PAIR = {"prompt": "Is it? ", "completion": "yes"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("model"))


def read(model, folder, *samples, **options):
    return circlet.load_data(write_lines(folder / "data.jsonl", *samples), model, **options)


def texts(data):
    return texts_of(data.train.x, data.provenance.lengths)


def scored(data):
    x, y = data.train
    assert ((y == x) | (y == -100)).all()
    return [spelled(row[row >= 0]) for row in y]


def test_every_answer_of_a_chat_is_scored_with_its_end_token(model, tmp_path):
    data = read(model, tmp_path, chat("a", "b", "c", "d"), chat("a", "a<|im_end|>"))
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n".format
    assert texts(data) == [turn("a", "b") + turn("c", "d"), turn("a", "a")]
    assert scored(data) == ["b<|im_end|>d<|im_end|>", "a<|im_end|>"]
    assert (data.source, data.train.x.shape, data.text.end_ids) == ("text", (2, 48), (END,))
    assert data.text.decode(data.train.x[1]) == "user\na\nassistant\na\n"


def test_padding_is_not_scored_although_it_is_the_end_token(tmp_path):
    model = language_model(tmp_path, template=None)
    ends = dict.fromkeys(("eos_token", "pad_token"), "<|im_end|>")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(ends))
    data = read(model, tmp_path, PAIR)
    assert (data.train.x[0, 7:] == END).all()
    # Divided apart, the space would be the prompt's, and " yes" no token.
    assert scored(data) == [" yes<|im_end|>"]


def test_a_pair_becomes_a_chat_only_for_a_model_that_ends_turns(tmp_path):
    model = language_model(tmp_path)
    assert texts(read(model, tmp_path, PAIR)) == texts(read(model, tmp_path, chat(*PAIR.values())))
    rendered = {"prompt": "<|im_start|>a", "completion": "b"}
    assert texts(read(model, tmp_path, rendered)) == ["<|im_start|>ab<|im_end|>"]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    assert texts(read(model, tmp_path, PAIR)) == ["Is it? yes<|pad|>"]


def test_a_template_that_writes_earlier_turns_anew_gives_a_sample_for_each_answer(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{% if loop.revindex < 3 %}!{% endif %}[{{ m.content }}]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    data = read(language_model(tmp_path, template=template), tmp_path, chat(*"abcd"))
    assert texts(data) == ["![a]b<|im_end|>", "[a]b<|im_end|>![c]d<|im_end|>"]
    assert scored(data) == ["b<|im_end|>", "d<|im_end|>"]


def test_a_template_without_an_end_token_gets_one(tmp_path):
    template = "{% for m in messages %}{{ m.content }}:{% endfor %}"
    data = read(language_model(tmp_path, template=template), tmp_path, chat("a", "b"))
    assert (texts(data), scored(data)) == (["a:b<|im_end|>"], ["b<|im_end|>"])


def test_a_run_that_resumes_on_another_day_gets_the_same_text(tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE
    data = read(language_model(tmp_path, template=template), tmp_path, chat("a", "b"))
    assert texts(data)[0].startswith("01 Jan 2025<|im_start|>")


def test_an_answer_of_weight_zero_is_not_learned(model, tmp_path):
    sample = chat("a", "bad", "no", "good")
    sample["messages"][1]["weight"], sample["messages"][3]["weight"] = 0, 1
    data = read(model, tmp_path, sample)
    assert "bad" in texts(data)[0]
    assert scored(data) == ["good<|im_end|>"]


def test_a_text_that_the_first_sample_lacks_is_not_lost(model, tmp_path):
    plain = {"instruction": "Greet me", "output": "Hello"}
    with_input = {"instruction": "Shorten it", "input": "A long text", "output": "Text"}
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n".format
    expected = [turn("Greet me", "Hello"), turn("Shorten it\n\nA long text", "Text")]
    assert texts(read(model, tmp_path, plain, with_input)) == expected
    assert texts(read(model, tmp_path, with_input, plain | {"input": ""})) == expected[::-1]
    with pytest.raises(circlet.DataError, match=r"'passage'.* needs one prompt for each answer"):
        read(model, tmp_path, plain, plain | {"passage": "A long text"})


def test_templates_have_what_those_of_hugging_face_expect(tmp_path):
    source = (
        "{{ bos_token }}{{ strftime_now('%%') }}\n  {% for m in messages %}\n"
        "{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}\n  {% endfor %}\n"
    )
    template = ChatTemplate(source, tmp_path, {"bos_token": "<s>"})
    assert (
        template.render([{"z": "<é>", "a": "{{ 1 }}"}, {}]) == '<s>%\n{"z": "<é>", "a": "{{ 1 }}"}'
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "line 1: .* Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% for %}", "cannot be read"),
        ("Hello", "leaves out what the user says"),
        (None, "has no chat template"),
    ],
)
def test_a_template_that_fails_is_named(template, message, tmp_path):
    with pytest.raises(circlet.CircletError, match=message):
        read(language_model(tmp_path, template=template), tmp_path, chat("a", "b"))


def test_a_template_file_comes_before_the_configuration(tmp_path):
    model = language_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("!" + CHAT_TEMPLATE)
    assert texts(read(model, tmp_path, chat("a", "b")))[0].startswith("!<|im_start|>")


@pytest.mark.parametrize("framed", [False, True])
def test_windows_score_each_token_once(framed, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "PIECE_CHARACTERS", 20)
    # As SentencePiece's do, it marks the start of every text that it is given.
    marking = {"type": "Prepend", "prepend": "^"}
    model = language_model(tmp_path, framed=framed, normalizer=marking)
    text = "".join(f"Line {n} says yes\n" for n in range(30))
    data = read(model, tmp_path, {"text": text}, {"text": "ab"}, max_tokens=16)
    assert "".join(scored(data)[:-1]) == "^" * framed + text + "<|im_end|>"
    assert (data.train.y[:-1] >= 0).sum() == len(text) - 3 * 30 + 1 + framed
    assert (data.train.x[:, 0] == START).all() == framed
    assert len(set(data.provenance.recordings)) == 2


def test_a_folder_of_plain_text_is_divided_into_windows_that_can_be_split(model, tmp_path):
    (tmp_path / "training day.txt").write_bytes("0123456789\r\nab cd ef".encode("utf-16"))
    (tmp_path / "z.md").write_text("the end \n\n")
    (tmp_path / "README.md").write_text("About")
    data = circlet.load_data(tmp_path, model, max_tokens=12)
    assert texts(data) == ["0123456789\na", "ab cd ef\n<|im_end|>", "the end\n<|im_end|>"]
    assert data.provenance.groups is None


def test_parts_share_one_length_and_keep_their_own_counts(model, tmp_path):
    for name, text in (("train", "ab"), ("valid", "abc"), ("test", "a" * 20)):
        write_lines(tmp_path / f"{name}.jsonl", {"text": text})
    data = circlet.load_data(tmp_path, model)
    assert [part.x.shape for part in data.parts] == [(1, 24)] * 3
    sources = data.provenance, data.validation_provenance, data.test_provenance
    assert [each.lengths.tolist() for each in sources] == [[3], [4], [21]]
    write_lines(tmp_path / "more.jsonl", {"text": "a"})
    with pytest.raises(circlet.CircletError, match=r"more\.jsonl belongs to none"):
        circlet.load_data(tmp_path, model)


def test_no_prompt_is_on_both_sides_of_a_split(model, tmp_path):
    samples = [chat(f"q{n % 10}", "a" * (n + 1)) for n in range(40)]
    data = read(model, tmp_path, *samples)
    whole = Arrays([data.train.x], [data.train.y], provenance=data.provenance)
    sides = [part for part, _ in split_part((whole, None), 0.2, 0)]
    shown = [texts_of(side.inputs[0], side.provenance.lengths) for side in sides]
    kept, held_out = ({re.search(r"q\d", text)[0] for text in side} for side in shown)
    assert (len(kept), len(held_out), kept & held_out) == (8, 2, set())
    assert sorted(shown[0] + shown[1]) == sorted(texts(data))
    assert read(model, tmp_path, chat("q", "a"), chat("q", "b")).provenance.groups is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b'mr,ref\n"a, b",c d\n'),
        ("a.csv", b'target,source\nc d,"a, b"\n'),
        ("a.tsv", b"id\tcompletion\tprompt\n7\tc d\ta, b\n"),
        ("a.json", b'[\n {"prompt": "a, b",\n  "completion": "c d"}\n]'),
        ("a.jsonl", '\r\n{"answer": "c d", "question": "a, b"}\r\n\r\n'.encode("utf-16")),
        ("a.txt", b'\xef\xbb\xbf{"prompt": "a, b", "completion": "c d", "source": "a book"}'),
    ],
)
def test_each_form_of_a_pair_gives_the_same(name, content, model, tmp_path):
    (tmp_path / name).write_bytes(content)
    expected = read(model, tmp_path, chat("a, b", "c d")).train
    np.testing.assert_array_equal(circlet.load_data(tmp_path / name, model).train, expected)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ('{"messages": [}', "is no JSON"),
        ("[1]", "is a list, not an object"),
        ("[" * 100_000, "is nested too deeply"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "unknown role 'bot'"),
        ({"messages": [{"role": "user"}]}, "message 1 has no 'content'"),
        (chat("a"), "no answer"),
        (chat("a", " \n"), "the answer in message 2 is empty"),
        (chat("a", [{"type": "text", "text": "b"}]), "is a list, not a text"),
        (chat("a", None), "is null, not a text"),
        (chat("a", "\ud800"), "surrogate"),
        (chat("a<|im_end|>", "b"), "message 1 holds <|im_end|>"),
        (chat("a", "b" * 2048), "2,070 tokens, above the limit of 2,048"),
        (chat("a", "b" * 600_000), "characters, above the limit"),
        (chat(*"ab" * 129), "258 messages"),
        (PAIR, "it is a prompt and a completion, but the first sample is a chat"),
        ({"other": 1}, "it has no 'messages'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_sample_is_refused_with_its_line(sample, message, model, tmp_path):
    with pytest.raises(circlet.CircletError, match=rf"data\.jsonl, line 3\b.*{re.escape(message)}"):
        read(model, tmp_path, chat("a", "b"), "", sample)


def test_an_accent_is_one_with_its_letter_and_a_role_has_any_case(model, tmp_path):
    apart = chat("a", "e\u0301")
    apart["messages"][1]["role"] = "Assistant"
    assert scored(read(model, tmp_path, apart)) == ["<unk><|im_end|>"]


def test_prompts_whose_answers_are_all_missing_are_no_plain_text(model, tmp_path):
    (tmp_path / "data.csv").write_text("facts,sentences\na b,\nc d,\n")
    with pytest.raises(circlet.CircletError, match="a completion for each prompt"):
        circlet.load_data(tmp_path / "data.csv", model)


def test_the_model_bounds_the_length(tmp_path):
    fixed = language_model(tmp_path / "fixed", length=30)
    assert read(fixed, tmp_path, chat("a", "b")).train.x.shape == (1, 30)
    stated = language_model(tmp_path / "stated")
    (tmp_path / "stated/config.json").write_text('{"max_position_embeddings": 30}')
    for model in (fixed, stated):
        with pytest.raises(circlet.CircletError, match="31 tokens, but the model takes 30"):
            read(model, tmp_path, chat("a", "b" * 9))
        with pytest.raises(circlet.CircletError, match="at most 30"):
            read(model, tmp_path, chat("a", "b"), max_tokens=31)


def test_a_sample_is_cut_only_when_asked_and_never_down_to_its_prompt(model, tmp_path, caplog):
    samples = chat("a", "b"), chat("a", "0123456789")
    with pytest.raises(circlet.CircletError, match=r"line 2: .* the limit of 24"):
        read(model, tmp_path, *samples, max_tokens=24)
    data = read(model, tmp_path, *samples, max_tokens=24, truncate=True)
    assert scored(data) == ["b<|im_end|>", "0123"]
    assert re.search(r"1 sample\(s\) were cut.*line 2", caplog.text)
    with pytest.raises(circlet.CircletError, match="line 1: none of its answer"):
        read(model, tmp_path, *samples, max_tokens=20, truncate=True)


def test_one_long_sample_cannot_pad_all_without_bound(model, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MOST_PADDED_TOKENS", 100)
    with pytest.raises(circlet.CircletError, match="line 3: 3 samples padded to 41 tokens"):
        read(model, tmp_path, {"text": "a" * 40}, *[{"text": "a"}] * 5)


def test_the_tokenizer_is_found_one_folder_up_or_where_it_is_said_to_be(tmp_path):
    model = language_model(tmp_path / "hub/onnx")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "hub/onnx" / name).rename(tmp_path / "hub" / name)
    (tmp_path / "hub/config.json").write_text("{}")
    assert set(text_files(model)) == {"tokenizer.json", "tokenizer_config.json", "config.json"}
    assert scored(read(model, tmp_path, PAIR)) == ["yes<|im_end|>"]
    (tmp_path / "hub/tokenizer.json").unlink()
    assert text_files(model) == {}
    with pytest.raises(circlet.CircletError, match=r"no tokenizer\.json beside"):
        read(model, tmp_path, PAIR)
    path = write_tokenizer(tmp_path / "elsewhere")
    for given in (path, path.parent):
        assert scored(read(model, tmp_path, PAIR, tokenizer=given)) == ["yes<|im_end|>"]


@pytest.mark.parametrize(
    ("size", "config", "message"),
    [
        (401, {}, "it has 401 tokens, and the model 400"),
        (VOCABULARY, {}, "it has 103 tokens, and the model 400"),
        (390, {"model": {"eos_token_id": [70]}}, "gives 70 as the eos_token_id.* 'a'"),
    ],
)
def test_a_foreign_tokenizer_is_refused(size, config, message, tmp_path):
    model = language_model(tmp_path, rows=400, vocabulary=size)
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(circlet.CircletError, match=f"is not the tokenizer of .*{message}"):
        read(model, tmp_path, PAIR)


def test_text_without_what_it_needs_is_refused(model, tmp_path, monkeypatch):
    with pytest.raises(circlet.CircletError, match="only for a model that takes token ids"):
        read(mlp(), tmp_path, PAIR)
    with pytest.raises(circlet.CircletError, match="scale is not for text"):
        read(model, tmp_path, PAIR, scale=2)
    with pytest.raises(circlet.CircletError, match="has no samples"):
        read(model, tmp_path, "")
    (tmp_path / "broken.json").write_text("{}")
    with pytest.raises(circlet.CircletError, match=r"is no tokenizer\.json"):
        read(model, tmp_path, PAIR, tokenizer=tmp_path / "broken.json")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(circlet.CircletError, match=re.escape("circlet[text]")):
        read(model, tmp_path, PAIR)
