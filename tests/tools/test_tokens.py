"""Models of tokens: their labels, their vocabulary, their lengths, and ids that are floats."""

import numpy as np
import pytest

import circlet
from circlet.analysis.vocabulary import is_vocabulary
from circlet.tools.inputs import Reading
from circlet.tools.scoring import score
from support.net import Net
from support.onnx_models import build, run_onnxruntime, write
from support.oracles import assert_close, run_litert
from support.written import Written, relative_error

TOKENS, LENGTH = 40, 6
FOLLOWER = np.random.default_rng(0).permutation(np.arange(20))
"""The other half of the vocabulary never occurs."""


def language_model(folder, is_causal=True, classes=TOKENS):
    reach = np.ones((LENGTH, LENGTH), np.float32) / LENGTH
    proto = build(
        f"""(int64[N, {LENGTH}] ids) => (float[N, {LENGTH}, {classes}] logits) {{
            e = Gather(table, ids)
            context = MatMul(reach, e)
            mixed = Add(e, context)
            logits = MatMul(mixed, head)
        }}""",
        table=(TOKENS, 16),
        head=(16, classes),
        reach=np.tril(reach) if is_causal else reach,
    )
    return write(folder, proto)


def text(count, seed=0):
    """Padded ids, and the token that follows each."""
    rng = np.random.default_rng(seed)
    tokens = [rng.integers(len(FOLLOWER), size=count)]
    for _ in range(LENGTH):
        tokens.append(FOLLOWER[tokens[-1]])
    tokens = np.stack(tokens, 1)
    is_real = np.arange(LENGTH) < rng.integers(3, LENGTH + 1, (count, 1))
    return tokens[:, :-1] * is_real, np.where(is_real, tokens[:, 1:], -100)


def unshifted(count):
    ids, labels = text(count)
    return ids, np.where(labels == -100, -100, ids)


@pytest.mark.parametrize("keep_best", [None, False])
def test_a_decoder_refuses_labels_that_are_not_shifted(tmp_path, keep_best):
    with pytest.raises(circlet.DataError, match=r"equal the input 'ids'.*np\.roll"):
        circlet.finetune(language_model(tmp_path), unshifted(40), keep_best=keep_best)


def test_eval_refuses_them_too(tmp_path):
    model, (ids, labels) = circlet.load(language_model(tmp_path)), unshifted(40)
    np.savez(tmp_path / "data.npz", x=ids, y=np.where(labels == -100, 39, labels))
    with pytest.raises(circlet.DataError, match="next token"):
        score(model, tmp_path / "data.npz", Reading(), ignore_label=39)


@pytest.mark.parametrize("loss", [None, "cross_entropy"])
def test_so_does_a_trainer_before_it_learns_to_copy(tmp_path, loss):
    model, copies = circlet.load(language_model(tmp_path)), unshifted(8)
    trainer = circlet.Trainer(model, loss=loss, threads=1)
    for call in (trainer.step, trainer.fit, trainer.evaluate):
        with pytest.raises(circlet.DataError, match="loss='next_token'"):
            call(*copies)
    for call in (trainer.fit, trainer.evaluate):
        with pytest.raises(circlet.DataError, match="loss='next_token'"):
            call([copies])
    with pytest.raises(circlet.DataError, match="loss='next_token'"):
        circlet.evaluate(model, *copies, loss)
    assert trainer.get_optimizer_state()["step"] == 0
    trainer.fit([text(8), copies], epochs=1)  # as a corrector's batch without mistakes is
    assert trainer.get_optimizer_state()["step"] == 2


def test_an_encoder_copies_only_when_asked_to(tmp_path, caplog):
    path = language_model(tmp_path, is_causal=False)
    with pytest.raises(circlet.DataError, match="hide the labelled tokens"):
        circlet.finetune(path, unshifted(40))
    circlet.finetune(path, unshifted(40), keep_best=False, lr=0.01, epochs=1, threads=1)
    assert "only to copy" in caplog.text


def test_masked_tokens_are_no_copies(tmp_path, caplog):
    ids, labels = unshifted(40)
    labels[:, 1:] = -100
    ids[4:, 0] = TOKENS - 1  # as in BERT's recipe, a tenth stays as it is
    path = language_model(tmp_path, is_causal=False)
    result = circlet.finetune(path, (ids, labels), lr=0.01, epochs=2, threads=1)
    assert len(result.history["loss"]) == 2
    assert "copy" not in caplog.text


def loss_in_onnxruntime(path, ids, labels):
    logits = run_onnxruntime(path, ids)[0].astype(np.float64)[labels != -100]
    own = logits[np.arange(len(logits)), labels[labels != -100]]
    return np.mean(np.logaddexp.reduce(logits, 1) - own)


def test_text_need_not_hold_every_token(tmp_path, caplog):
    path, tuned = language_model(tmp_path), tmp_path / "tuned.onnx"
    result = circlet.finetune(path, text(200), output=tuned, threads=1)
    assert result.improved
    assert "20 of the model's tokens" in caplog.text
    assert "may get worse at text unlike the data" in caplog.text
    before, after = (loss_in_onnxruntime(each, *text(100, seed=1)) for each in (path, tuned))
    assert after < before / 2


def test_a_tagger_still_needs_every_class(tmp_path):
    ids, labels = text(40)
    tags = np.where(labels == -100, -100, ids % 4)
    result = circlet.finetune(language_model(tmp_path, classes=5), (ids, tags), threads=1)
    assert "lacks the classes '4'" in result.refusal


def test_token_types_are_no_vocabulary():
    net = Net()
    ids, types = net.integers(1, 6, values=50), net.integers(1, 6, values=2)
    rows = net.op("GATHER", net.weight(50, 4), ids), net.op("GATHER", net.weight(2, 4), types)
    graph = net.model(net.op("ADD", *rows)).graph
    assert [is_vocabulary(graph, classes) for classes in (2, 9, 50)] == [False, False, True]


def test_samples_of_several_lengths_are_told_to_pad(tmp_path):
    path, (ids, labels) = language_model(tmp_path), text(9)
    x, y = ([row[: 2 + index % 4] for index, row in enumerate(each)] for each in (ids, labels))
    objects = np.array(x, object), np.array(y, object)
    np.savez(tmp_path / "ragged.npz", x=objects[0], y=objects[1])
    for data in ((x, y), (ids, y), objects, tmp_path / "ragged.npz"):
        with pytest.raises(circlet.DataError, match=r"need one length, so pad .* -100"):
            circlet.finetune(path, data)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_finetune_says_what_to_do_with_batches(tmp_path, count):
    with pytest.raises(circlet.DataError, match=r"join them into one pair .*Trainer\.fit"):
        circlet.finetune(language_model(tmp_path), [text(4)] * count)


@pytest.mark.parametrize("batch", ["N", "other"])
def test_inputs_that_share_a_symbol_follow(tmp_path, batch):
    proto = build(
        f"""(float[N, T] x, float[{batch}, T] mask) => (float[N, T] y) {{ y = Mul(x, mask) }}"""
    )
    path = write(tmp_path, proto)
    fixed = circlet.with_input_shapes(circlet.load(path), {"x": (2, 12)})
    circlet.save(fixed, tmp_path / "fixed.tflite")
    inputs = list(np.random.default_rng(0).random((2, 2, 12), np.float32))
    (actual,) = run_litert(tmp_path / "fixed.tflite", inputs)
    assert_close(actual, run_onnxruntime(path, *inputs)[0])


def test_an_input_with_a_symbol_of_its_own_stays_open(tmp_path):
    proto = build(
        "(float[N, T] a, float[N, S] b) => (float[N, U] y) { y = Concat <axis = 1> (a, b) }"
    )
    fixed = circlet.with_input_shapes(circlet.load(write(tmp_path, proto)), {"a": (2, 12)})
    assert fixed.inputs[1].shape[0] == 2
    assert 1 in fixed.inputs[1].unknown_axes


def embedded(net, ids):
    rows = net.op("GATHER", net.weight(3000, 8), net.op("CAST", ids, out_data_type=np.int32))
    return net.reshape(rows, 1, rows.size)


def with_arithmetic(net, x):
    return embedded(net, net.op("ADD", net.reshape(x, 1, 2, 2), net.constant([1])))


def beside_quantities(net, x):
    ids = net.op("SLICE", x, net.ints([0, 0]), net.ints([1, 2]))
    scaled = net.op("MUL", x, net.constant([1e-4]))
    return net.op("CONCATENATION", embedded(net, ids), scaled, axis=1)


def in_a_loop(net, x):
    def step(carries, slices):
        return [net.op("ADD", carries[0], embedded(net, slices[0]))], []

    (total,), _ = net.scan(step, [net.constant(np.zeros((1, 8)))], [net.reshape(x, 4, 1)], 4)
    return total


def compared(net, x):
    return net.op("CAST", net.op("EQUAL", x, net.constant([7])), out_data_type=np.float32)


@pytest.mark.parametrize("float_io", [False, True])
@pytest.mark.parametrize(
    "features", [embedded, with_arithmetic, beside_quantities, in_a_loop, compared]
)
def test_quantizing_keeps_ids_that_are_floats(tmp_path, features, float_io):
    net = Net()
    model = net.model(net.dense(features(net, net.input(1, 4)), 3))
    x = np.random.default_rng(0).integers(2999, size=(30, 4)).astype(np.float32)
    x[::2, 0], x[1::2, 0] = 7, 8
    circlet.save(model, tmp_path / "float.tflite")
    written = Written(model, [x], tmp_path, float_io=float_io)
    assert written.model.inputs[0].dtype == np.float32
    (expected,) = run_litert(tmp_path / "float.tflite", [x])
    assert relative_error(written.real_outputs()[0], expected) < 0.05
    (layer,) = (node for node in written.model.graph.nodes if node.op == "FULLY_CONNECTED")
    assert layer.inputs[1].dtype == np.int8


def test_eval_takes_the_whole_numbers_that_quantizing_took(tmp_path):
    net, rng = Net(), np.random.default_rng(0)
    model = net.model(net.op("SOFTMAX", net.dense(net.input(1, 4), 3)))
    x, y = rng.integers(-900, 900, (50, 4)), rng.integers(3, size=50)
    written = Written(model, [x.astype(np.float32)], tmp_path)
    np.savez(tmp_path / "counts.npz", x=x, y=y)
    found = score(written.model, tmp_path / "counts.npz", Reading())
    assert found.scores["accuracy"] == pytest.approx(np.mean(written.litert()[0].argmax(1) == y))
    np.savez(tmp_path / "unclear.npz", x=x // 10, y=y)
    with pytest.raises(circlet.DataError, match="say which"):
        score(written.model, tmp_path / "unclear.npz", Reading())
