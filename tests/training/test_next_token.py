"""The next-token loss, against onnxruntime's logits and against the plain cross-entropy."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

import circlet
from circlet.support.errors import DataError, SettingsError, UnsupportedError
from support import onnx_models
from support.decoders import reference_logits, write_decoder

VOCABULARY = 96


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder") / "model.onnx")


@pytest.fixture(scope="module")
def model(path):
    return circlet.load(path)


def texts(count, length, seed=0):
    """Ids, and labels for an answer that begins and ends anywhere."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(VOCABULARY, size=(count, length))
    starts, ends = rng.integers(1, length // 2, count), rng.integers(length // 2, length, count)
    places = np.arange(length)
    return ids, np.where((places >= starts[:, None]) & (places <= ends[:, None]), ids, -100)


def expected_loss(logits, labels):
    logits, labels = logits[:, :-1].astype(np.float64), labels[:, 1:]
    own = np.take_along_axis(logits, labels.clip(min=0)[..., None], -1)[..., 0]
    return (np.logaddexp.reduce(logits, -1) - own)[labels != -100].mean()


@pytest.mark.parametrize("length", [5, 33, 130])
def test_perplexity_is_that_of_the_stock_runtime(path, model, length):
    ids, labels = texts(3, length)
    logits = reference_logits(path, ids)
    for given, scored in ((labels, labels), (None, ids)):
        scores = circlet.evaluate(model, ids, given, loss="next_token")
        assert scores["loss"] == pytest.approx(expected_loss(logits, scored), rel=1e-5)
        assert scores["perplexity"] == pytest.approx(np.exp(scores["loss"]), rel=1e-5)


@pytest.mark.parametrize("trainable", ["lora:4", "all"])
@pytest.mark.parametrize(("count", "length", "threads"), [(1, 20, 1), (3, 130, 1), (4, 70, 2)])
def test_steps_are_those_of_the_whole_logits(model, trainable, count, length, threads):
    settings = {"trainable": trainable, "optimizer": circlet.SGD(0.3), "batch_size": count}
    chunked = circlet.Trainer(model, loss="next_token", threads=threads, **settings)
    whole = circlet.Trainer(model, loss="cross_entropy", threads=1, **settings)
    first = chunked.get_weights()
    for seed in range(3):
        ids, labels = texts(count, length, seed)
        shifted = np.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
        expected = whole.step([ids, np.ones_like(ids)], shifted)
        assert chunked.step(ids, labels) == pytest.approx(expected, rel=1e-5)
    for name, weight in whole.get_weights().items():
        change = np.abs(weight - first[name]).max()
        assert np.abs(chunked.get_weights()[name] - weight).max() <= 1e-3 * change


def test_chunks_without_labels_are_skipped(model):
    trainer = circlet.Trainer(model, loss="next_token", trainable="lora:4", batch_size=1)
    ids = texts(1, 128)[0]

    def chunks_run(scored):
        labels = np.where(np.arange(128) % (128 // scored) == 1, ids, -100)
        times = trainer.profile(ids, labels, steps=1)
        return sum(each.calls for each in times if each.kernel == "cross_entropy")

    assert (chunks_run(8), chunks_run(64)) == (1, 2)


def test_a_step_never_holds_all_logits(tmp_path):
    vocabulary, length = 40_000, 256
    model = circlet.load(write_decoder(tmp_path / "model.onnx", vocabulary=vocabulary, layers=1))
    trainer = circlet.Trainer(
        model,
        loss="next_token",
        trainable="lora:4",
        batch_size=1,
        threads=1,
        input_shapes={"input_ids": (1, length), "attention_mask": (1, length)},
    )
    assert trainer.plan.arena_bytes < 0.4 * 4 * vocabulary * length


def test_predictions_are_the_whole_model_s(path, model):
    ids = texts(2, 9)[0]
    trainer = circlet.Trainer(model, loss="next_token", trainable="lora:4")
    logits = trainer.predict(ids, np.ones_like(ids))[0]
    np.testing.assert_allclose(logits, reference_logits(path, ids), atol=1e-4)


def test_labels_that_do_not_fit_are_refused(model):
    trainer = circlet.Trainer(model, loss="next_token", trainable="lora:4")
    ids, labels = texts(2, 8)
    with pytest.raises(DataError, match="one for each id"):
        trainer.step(ids, labels[:, 1:])
    with pytest.raises(DataError, match="the model has 96 tokens"):
        trainer.step(ids, np.full_like(ids, VOCABULARY))
    with pytest.raises(SettingsError, match="finds a language model's logits itself"):
        circlet.Trainer(model, loss="next_token", outputs=["logits"])


def mixer(folder, is_causal, ending=None):
    """No cache: each position is a mean of embeddings, with its own position's added."""
    rng, length = np.random.default_rng(0), 6
    mixing = np.tri(length) if is_causal else np.ones((length, length))
    shapes = {"table": (VOCABULARY, 8), "places": (length, 8), "head": (8, VOCABULARY)}
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    weights |= {"mixing": mixing / length, "dense": rng.normal(size=(8, 8))}
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["words"]),
        helper.make_node("Gather", ["places", "position_ids"], ["where"]),
        helper.make_node("MatMul", ["mixing", "words"], ["mixed"]),
        helper.make_node("Add", ["mixed", "where"], ["summed"]),
        helper.make_node("MatMul", ["summed", "dense"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "head"], ["scores"]),
        helper.make_node(ending or "Identity", ["scores"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "mixer",
        [
            helper.make_tensor_value_info(name, TensorProto.INT64, [1, length])
            for name in ("ids", "position_ids")
        ],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, length, VOCABULARY])],
        [numpy_helper.from_array(np.float32(each), name) for name, each in weights.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "m.onnx"
    )
    return circlet.load(folder / "m.onnx"), weights


def test_positions_count_from_zero(tmp_path):
    model, weights = mixer(tmp_path, is_causal=True)
    ids = texts(3, 6)[0]
    summed = weights["mixing"] @ weights["table"][ids] + weights["places"]
    logits = summed @ weights["dense"] @ weights["head"]
    loss = circlet.evaluate(model, ids, loss="next_token")["loss"]
    assert loss == pytest.approx(expected_loss(logits, ids), rel=1e-5)


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="sees the tokens after it"):
        circlet.Trainer(mixer(tmp_path, is_causal=False)[0], loss="next_token")


def test_probabilities_are_refused(tmp_path):
    with pytest.raises(SettingsError, match="needs logits"):
        circlet.Trainer(mixer(tmp_path, True, "Softmax")[0], loss="next_token")


def test_a_checkpoint_with_lora_on_the_output_layer_still_loads(tmp_path):
    """Release 0.1.0 gave every dense layer an adapter."""
    model = mixer(tmp_path, is_causal=True)[0]
    earlier = circlet.Trainer(model, loss="cross_entropy", trainable="lora:2,head@lora:2")
    ids = texts(2, 6)[0]
    earlier.step([ids, np.tile(np.arange(6), (2, 1))], ids[::-1])
    earlier.save_checkpoint(tmp_path / "state.ckpt")
    trainer = circlet.Trainer(model, loss="cross_entropy", trainable="lora:2")
    assert "head/lora_b" not in trainer.get_weights()
    trainer.load_checkpoint(tmp_path / "state.ckpt")
    np.testing.assert_equal(trainer.get_weights(), earlier.get_weights())


def test_an_export_refuses_the_loss(tmp_path):
    model = mixer(tmp_path, is_causal=True)[0]
    with pytest.raises(UnsupportedError, match="does not take the loss next_token"):
        circlet.export_c(model, tmp_path / "c", loss="next_token")


@pytest.mark.parametrize("trainable", ["lora:2", "last:2"])
def test_padding_does_not_coarsen_dynamic_int8(tmp_path, trainable):
    rng = np.random.default_rng(0)
    table = np.float32(rng.normal(size=(VOCABULARY, 12)))
    table[0] *= 300  # as a special token's activations may be
    proto = onnx_models.build(
        f"""(int64[N, T] ids) => (float[N, T, {VOCABULARY}] logits) {{
            e = Gather(table, ids)
            a = MatMul(e, first)
            b = MatMul(a, second)
            logits = MatMul(b, head)
        }}""",
        table=table,
        first=(12, 12),
        second=(12, 12),
        head=(12, VOCABULARY),
    )
    path = tmp_path / "int8.onnx"
    source = onnx_models.write(tmp_path, proto)
    quantize_dynamic(source, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    ids = rng.integers(1, VOCABULARY, size=(4, 13))
    logits = np.concatenate([onnx_models.run_onnxruntime(path, row[None])[0] for row in ids])
    expected = pytest.approx(expected_loss(logits, ids), rel=1e-4)

    padded = np.pad(ids, [(0, 0), (0, 7)]), np.pad(ids, [(0, 0), (0, 7)], constant_values=-100)
    settings = {"loss": "next_token", "trainable": trainable, "optimizer": circlet.SGD(0)}
    trainer = circlet.Trainer(circlet.load(path), threads=1, **settings)
    history = trainer.fit(*padded, epochs=2, validation=padded)
    assert [trainer.step(ids), history["loss"][1], history["val_loss"][1]] == [expected] * 3
