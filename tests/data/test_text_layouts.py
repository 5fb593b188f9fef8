"""The ways in which public sets lay out chats, and text for a model that cannot learn it."""

import json
import logging

import numpy as np
import pytest

import circlet
from circlet.data.readers.tables.cells import SAMPLED_ROWS
from support import onnx_models
from support.command import run, run_json
from support.texts import WIDTH, chat, classifier, language_model, texts_of, write_lines
from support.tokenizers import VOCABULARY, spelled, write_tokenizer

PAIR = {"prompt": "a", "completion": "b"}
TASK = {"instruction": "a", "output": "b"}
SYSTEM = "<|im_start|>system\ns<|im_end|>\n"
SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
TURNS = chat(*"abcd")["messages"]
exchange = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n".format


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("model"))


def read(model, folder, *samples, **options):
    return circlet.load_data(write_lines(folder / "data.jsonl", *samples), model, **options)


def last(data):
    """The text of the last sample, and what is scored of it."""
    labels = data.train.y[-1]
    return texts_of(data.train.x, data.provenance.lengths)[-1], spelled(labels[labels >= 0])


@pytest.mark.parametrize(
    ("sample", "before"),
    [
        ({"conversations": SHAREGPT}, ""),
        ({"conversations": [{"from": "system", "value": "s"}, *SHAREGPT]}, SYSTEM),
        ({"system": "s", "conversations": SHAREGPT}, SYSTEM),
        ({"system": "s"} | PAIR, SYSTEM),
        ({"system": None} | PAIR, ""),
        ({"system_prompt": "s", "question": "a", "response": "b"}, SYSTEM),
        ({"system": "s", "user": "a", "assistant": "b"}, SYSTEM),
        ({"system": "s", "input": ""} | TASK, SYSTEM),
        ({"prompt": TURNS[:1], "completion": TURNS[1:2]}, ""),
        ({"prompt": TURNS[:1], "completion": "b"}, ""),
        ({"prompt": "a", "completion": TURNS[:2]}, ""),
    ],
)
def test_a_layout_gives_its_chat(model, tmp_path, sample, before):
    assert last(read(model, tmp_path, sample)) == (before + exchange("a", "b"), "b<|im_end|>")


def test_an_answer_within_the_prompt_is_not_scored(model, tmp_path):
    data = read(model, tmp_path, {"prompt": TURNS[:3], "completion": TURNS[3:]})
    assert last(data) == (exchange("a", "b") + exchange("c", "d"), "d<|im_end|>")


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        ({"prompt": TURNS[:2], "completion": TURNS[3:]}, "ends with the assistant's turn"),
        ({"prompt": TURNS[:1], "completion": TURNS[2:]}, "does not start with an answer"),
        ({"prompt": [], "completion": "b"}, "'prompt' is empty"),
        ({"prompt": ["a"], "completion": "b"}, "'prompt': message 1 is a text"),
        ({"system": "s", "messages": [{"role": "system", "content": "t"}, *TURNS]}, "another"),
    ],
)
def test_a_chat_that_makes_no_sense_is_refused(model, tmp_path, sample, reason):
    with pytest.raises(circlet.DataError, match=f"line 1: .*{reason}"):
        read(model, tmp_path, sample)


@pytest.mark.parametrize(
    "template", [None, "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"]
)
def test_a_system_prompt_that_has_no_place_is_refused(tmp_path, template):
    model, sample = language_model(tmp_path, template=template), {"system": "s"} | PAIR
    with pytest.raises(circlet.DataError, match="the system prompt"):
        read(model, tmp_path, sample)
    assert last(read(model, tmp_path, sample, skip=["system"]))[0] == "ab<|im_end|>"


def test_a_late_key_is_read_refused_or_noted(model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "circlet")
    early = [TASK] * SAMPLED_ROWS
    late = [TASK | {"input": "", "id": 7}, TASK | {"system": "s"}]
    data = read(model, tmp_path, *early, *late, TASK | {"input": "c", "system": "s"})
    assert last(data)[0] == SYSTEM + exchange("a\n\nc", "b")
    assert "Reading 'instruction' as the prompt" in caplog.text
    assert "Leaving out 'id'" in caplog.text
    passage = TASK | {"passage": "A long text"}
    with pytest.raises(circlet.DataError, match=f"line {SAMPLED_ROWS + 1}: it has 'passage'"):
        read(model, tmp_path, *early, passage)
    assert last(read(model, tmp_path, *early, passage, skip=["passage"]))[0] == exchange("a", "b")


def test_a_late_second_text_is_refused_for_an_encoder(tmp_path):
    sample = {"text": "a", "label": 0}
    with pytest.raises(circlet.DataError, match="'text_pair', which the first samples lack"):
        read(classifier(tmp_path), tmp_path, *[sample] * SAMPLED_ROWS, sample | {"text_pair": "b"})


@pytest.mark.parametrize(("position", "shape"), [([-1], "1, "), (-1, "")])
def test_a_model_that_scores_only_the_last_position_is_blamed(tmp_path, position, shape):
    write_tokenizer(tmp_path)
    proto = onnx_models.build(
        f"""(int64[batch, length] input_ids) => (float[batch, {shape}{VOCABULARY}] logits) {{
        x = Gather(table, input_ids)
        final = Gather <axis = 1> (x, position)
        logits = MatMul(final, head)
        }}""",
        table=(VOCABULARY, WIDTH),
        position=np.array(position),
        head=(WIDTH, VOCABULARY),
    )
    model = onnx_models.write(tmp_path, proto)
    for sample in (PAIR, chat("a", "b"), {"text": "a b"}):
        with pytest.raises(circlet.UnsupportedError, match=r"last position.*prune_lm_head"):
            circlet.finetune(model, write_lines(tmp_path / "data.jsonl", sample))


@pytest.mark.parametrize(
    "sample",
    [PAIR, chat("a", "b"), {"conversations": SHAREGPT}, {"prompt": TURNS, "completion": TURNS}],
)
def test_an_encoder_is_no_language_model(tmp_path, sample):
    with pytest.raises(circlet.DataError, match="is no language model"):
        circlet.finetune(classifier(tmp_path), write_lines(tmp_path / "data.jsonl", sample))


def test_a_folder_stands_for_the_decoder_that_it_names(tmp_path):
    path = language_model(tmp_path).source.path
    for name in (None, "../other.onnx", 3):
        configuration = {"model": {"decoder": {"filename": name}}}
        (tmp_path / "genai_config.json").write_text(json.dumps(configuration))
        with pytest.raises(circlet.ModelError, match=f"name a model file, such as '{path}"):
            circlet.load(tmp_path)
    configuration["model"]["decoder"]["filename"] = path.rpartition("/")[2]
    (tmp_path / "genai_config.json").write_text(json.dumps(configuration))
    assert circlet.load(tmp_path).source.path == path


def test_convert_and_quantize_make_the_folder_of_a_model_for_text(tmp_path):
    path = language_model(tmp_path).source.path
    listed = run_json("convert", path, "-o", tmp_path / "a" / "b" / "model.onnx")
    assert listed["inputs"][0]["shape"] == [-1, -1]
    fixed = ("--input-shape", "input_ids=1,32")
    run("convert", path, "-o", tmp_path / "c" / "model.tflite", *fixed)
    data = write_lines(tmp_path / "data.jsonl", PAIR)
    run("quantize", path, data, "-o", tmp_path / "q" / "model.tflite", "--no-compare", *fixed)
    assert all((tmp_path / name / "tokenizer.json").exists() for name in ("a/b", "c", "q"))
