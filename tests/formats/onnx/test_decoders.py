"""The operators of language models, with onnxruntime as the oracle."""

import numpy as np
import pytest

import circlet
from support.decoder_cases import (
    CASES,
    grouped,
    model_of,
    rotary,
)
from support.decoders import reference_logits, write_decoder
from support.onnx_models import assert_runs_trains_and_saves, run_onnxruntime, write
from support.oracles import assert_close


@pytest.mark.parametrize("name", CASES)
def test_it_runs_trains_and_saves_in_place(name, tmp_path):
    inputs, _, weights = CASES[name]
    path = write(tmp_path, model_of(*CASES[name]))
    trained = [name for name in weights if name.startswith("w")]
    assert_runs_trains_and_saves(path, list(inputs.values()), trained)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grouped(", smooth_softmax = 1"), "its attribute smooth_softmax"),
        (grouped(", kv_cache_bit_width = 8"), "its attribute kv_cache_bit_width"),
        (grouped(later=', "", "", x'), "its input head_sink"),
        (rotary("<is_packed_batching = 1>"), "its attribute is_packed_batching"),
    ],
)
def test_refusals_name_the_cause(case, message, tmp_path):
    with pytest.raises(circlet.UnsupportedError, match=message):
        circlet.Session(circlet.load(write(tmp_path, model_of(*case))))


def test_a_windowed_cache_changes_nothing_without_a_past(tmp_path):
    inputs = list(CASES["window"][0].values())
    windowed = model_of(*grouped(", local_window_size = 2, sliding_window_cache = 1"))
    (y,) = circlet.Session(circlet.load(write(tmp_path, windowed)), threads=1).run(*inputs)
    assert_close(y, run_onnxruntime(model_of(*CASES["window"]), *inputs)[0])


def test_padding_on_the_right_changes_no_token(tmp_path):
    path = write_decoder(tmp_path / "model.onnx")
    ids = np.random.default_rng(0).integers(0, 96, (2, 21))
    mask = np.int64(np.arange(21) < [[21], [13]])
    logits = circlet.Session(circlet.load(path), threads=1).run(ids, mask)[0]
    assert_close(logits[:1], reference_logits(path, ids[:1]))
    assert_close(logits[1:, :13], reference_logits(path, ids[1:, :13]))


def test_capped_logits_are_logits(tmp_path):
    path = write_decoder(tmp_path / "model.onnx", layers=1, logit_cap=2.0)
    ids = np.random.default_rng(0).integers(0, 96, (1, 9))
    logits = np.float64(reference_logits(path, ids)[0, :-1])
    losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(8), ids[0, 1:]]
    trainer = circlet.Trainer(circlet.load(path), loss="next_token", trainable="lora:2", threads=1)
    assert trainer.step(ids) == pytest.approx(losses.mean(), rel=1e-5)


def test_each_sample_goes_on_from_its_own_past(tmp_path):
    path = write_decoder(tmp_path / "model.onnx", layers=1)
    ids = np.random.default_rng(0).integers(0, 96, (2, 7))
    mask = np.int64(np.arange(7) < [[7], [4]])
    session = circlet.Session(circlet.load(path), threads=1)
    _, *past = session.run(ids[:, :6], mask[:, :6])
    inputs = ids[:, 6:], mask, *past
    for ours, theirs in zip(session.run(*inputs), run_onnxruntime(path, *inputs), strict=True):
        assert_close(ours[0], theirs[0])
        assert_close(ours[1, ..., :4, :], theirs[1, ..., :4, :])


def test_more_tokens_than_positions_are_refused(tmp_path):
    model = circlet.load(write_decoder(tmp_path / "model.onnx", layers=1, positions=16))
    ids = np.ones((1, 17), np.int64)
    with pytest.raises(circlet.DataError, match="has 16 positions, not 17"):
        circlet.Session(model, threads=1).run(ids, ids)
