"""Rehearsal is judged by real samples of the absent classes, which it never sees."""

import functools

import numpy as np
import pytest

import circlet
from circlet.data.samples import as_arrays
from circlet.ir.storage import real_values
from circlet.training import rehearsal as package
from circlet.training.recipe import coverage, head_start
from circlet.training.rehearsal import CannotRehearse, retreat
from circlet.training.rehearsal.scorer import Scorer
from circlet.training.resolution import resolve
from circlet.training.settings import resolve_settings
from circlet.training.streaming import take_data
from support.net import Net, cnn, labelled, mlp
from support.oracles import assert_close, run_litert
from support.quantized import reals_of, steps_of

FEATURES = 16


def absent_classes(start, x, y):
    spec = resolve(start, resolve_settings(start), (x, y))
    data = take_data(spec.objective, as_arrays(spec.interface, x, y))
    blank = head_start.blank_classes(head_start.head_of(start, None))
    return tuple(coverage.absent_classes(data, blank))


def rehearse(original, start, x, y, **options):
    return package.rehearse(original, start, x, y, absent_classes(start, x, y), **options)


def clusters(classes, each, seed=0):
    centres = np.random.default_rng(7).normal(size=(8, FEATURES))
    y = np.repeat(classes, each)
    noise = np.random.default_rng(seed).normal(0, 0.4, (len(y), FEATURES))
    return (centres[y] + noise).astype(np.float32), y


def trained(model, x, y, epochs=20, lr=1e-2, trainable="all"):
    trainer = circlet.Trainer(model, optimizer=circlet.Adam(lr), trainable=trainable, threads=1)
    trainer.fit(x, y, epochs=epochs, schedule="cosine")
    return trainer.model


def accuracy(model, x, y):
    return 100 * circlet.evaluate(model, x, y, threads=1)["accuracy"]


@functools.cache
def three_classes():
    return trained(mlp(FEATURES, 3, "SOFTMAX"), *clusters([0, 1, 2], 100))


@functools.cache
def one_more_class():
    original = three_classes()
    start = circlet.replace_head(original, 4, keep=True)
    return start, rehearse(original, start, *clusters([3], 40), threads=1)


def test_absent_classes_are_the_old_ones_without_a_sample():
    model = mlp(FEATURES, 4, "SOFTMAX")
    grown = circlet.replace_head(model, 6, keep=True)
    x, y = clusters([1, 3], 5)
    assert absent_classes(model, x, y) == (0, 2)
    assert absent_classes(model, x, np.eye(4)[y] * 0.8 + 0.05) == (0, 2)
    assert absent_classes(grown, *clusters([1, 4], 5)) == (0, 2, 3)
    assert absent_classes(grown, *clusters([0, 1, 2, 3], 1)) == ()


def test_yes_and_no_are_two_classes():
    model, (x, y) = mlp(FEATURES, 1, "LOGISTIC"), clusters([0, 1], 5)
    assert absent_classes(model, x, y) == ()
    assert absent_classes(model, x, np.ones(10)) == (0,)
    assert absent_classes(model, x, np.zeros(10)) == (1,)


def test_only_a_classifier_has_absent_classes():
    x, _ = clusters([0], 6)
    quantities, tags = mlp(FEATURES, 3), mlp(FEATURES, 3, "LOGISTIC")
    assert absent_classes(quantities, x, x[:, :3]) == ()
    assert absent_classes(tags, x, np.tile([1.0, 1.0, 0.0], (6, 1))) == (2,)
    autoencoder = mlp(FEATURES, FEATURES)
    assert absent_classes(autoencoder, x, None) == ()


def test_the_samples_are_of_the_absent_classes_by_the_stock_runtime(tmp_path):
    _, rehearsal = one_more_class()
    circlet.save(three_classes(), tmp_path / "model.tflite")
    (answers,) = run_litert(tmp_path / "model.tflite", [rehearsal.x])
    assert_close(rehearsal.y[:, :3], answers)
    assert not rehearsal.y[:, 3].any()
    assert set(answers.argmax(1)) == {0, 1, 2}
    taught = {row.tobytes() for row in rehearsal.x}
    assert taught.isdisjoint(row.tobytes() for row in rehearsal.gauge.probes.x)


def test_forgetting_is_seen_and_rehearsal_prevents_it():
    start, rehearsal = one_more_class()
    new, old = clusters([3], 40), clusters([0, 1, 2], 200, seed=1)
    before = accuracy(three_classes(), *old)
    assert rehearsal.forgotten(three_classes()) == pytest.approx(0, abs=1e-6)

    plain = trained(start, *new, epochs=40)
    assert rehearsal.forgotten(plain) >= before - accuracy(plain, *old) > 20

    rehearsed = trained(start, *rehearsal.joined(*new))
    assert before - accuracy(rehearsed, *old) <= 3
    assert accuracy(rehearsed, *clusters([3], 200, seed=1)) > 80
    kept = retreat(rehearsal, rehearsed, *new)
    assert rehearsal.forgotten(kept) <= 3
    assert before - accuracy(kept, *old) <= 3


def test_a_model_that_diverged_has_forgotten_everything():
    start, rehearsal = one_more_class()
    broken = start.with_weights({w: real_values(w) * np.nan for w in start.parameters.values()})
    assert rehearsal.forgotten(broken) == 100
    assert retreat(rehearsal, broken, *clusters([3], 40)) is None


def test_a_seed_decides_the_samples_and_a_budget_only_their_rounding():
    start, first = one_more_class()
    again = functools.partial(rehearse, three_classes(), start, *clusters([3], 40), threads=1)
    assert np.array_equal(again().x, first.x)
    assert not np.array_equal(again(seed=1).x[:10], first.x[:10])
    assert np.median(np.abs(again(memory=100_000).x[:50] - first.x[:50])) < 1e-4
    with pytest.raises(CannotRehearse, match="budget of 100 bytes is too small"):
        again(memory=100)


def test_a_quantized_model_is_rehearsed_from_bytes(tmp_path):
    x, y = clusters([0, 1, 2], 100)
    model = circlet.quantize(three_classes(), x, threads=1)
    steps = steps_of(x[y == 0], model.inputs[0])
    rehearsal = rehearse(model, model, steps, y[y == 0], threads=1)
    circlet.save(model, tmp_path / "model.tflite")
    (answers,) = run_litert(tmp_path / "model.tflite", [steps_of(rehearsal.x, model.inputs[0])])
    assert np.mean(answers.argmax(1) == rehearsal.y.argmax(1)) > 0.98
    assert set(rehearsal.y.argmax(1)) == {1, 2}
    joined, _ = rehearsal.joined(steps, y[y == 0])
    assert_close(joined[:100], reals_of(steps, model.inputs[0]))


def test_a_detector_that_sees_only_yes_keeps_its_no():
    x, y = clusters([0, 1], 100)
    model = trained(mlp(FEATURES, 1, "LOGISTIC"), x, y)
    near, yes = 0.3 * x[y == 1] + 0.7 * x[y == 0].mean(0), np.ones(100)
    rehearsal = rehearse(model, model, near, yes, threads=1)
    assert_close(rehearsal.y, circlet.Session(model).run(rehearsal.x)[0])
    assert rehearsal.y.max() < 0.5
    assert rehearsal.joined(near, yes)[1][:100].tolist() == [[1]] * 100
    plain = trained(model, near, yes)
    assert accuracy(plain, x[y == 0], y[y == 0]) < 90
    assert rehearsal.forgotten(plain) > 10


def test_slopes_agree_with_differences():
    model = cnn()
    x, _ = labelled(model, 4)
    scorer, weights = Scorer(model, x.shape[1:], 1, None), np.tile([1.0, -1, 0, 0], (4, 1))
    _, slopes = scorer.slopes(x, weights)
    step = 1e-3 * slopes

    def odds(x):
        (shares,) = circlet.Session(model).run(x)
        return np.log(shares[:, 0] / shares[:, 1])

    expected = (odds(x + step) - odds(x - step)) / 2
    np.testing.assert_allclose((slopes * step).sum((1, 2, 3)), expected, rtol=0.02)


def test_tokens_cannot_be_rehearsed():
    net = Net()
    words = net.op("GATHER", net.weight(20, 4), net.integers(1, 3, values=range(20)), axis=0)
    model = net.model(net.op("SOFTMAX", net.dense(net.reshape(words, 1, 12), 3)))
    x, y = np.arange(18).reshape(6, 3), np.zeros(6, int)
    assert absent_classes(model, x, y) == (1, 2)
    with pytest.raises(CannotRehearse, match="whole numbers"):
        rehearse(model, model, x, y)


def test_a_class_that_cannot_be_reached_is_not_vouched_for():
    model = three_classes()
    bias = list(model.parameters.values())[-1]
    model = model.with_weights({bias: real_values(bias) - np.float32([0, 0, 1e4])})
    with pytest.raises(CannotRehearse, match="takes for class 2"):
        rehearse(model, model, *clusters([0], 20), threads=1)


@pytest.mark.slow
@pytest.mark.parametrize(("trainable", "lr"), [("last:1", 1e-2), ("all", 2e-4), ("all", 2e-3)])
def test_real_hand_signs_survive_a_new_one(corpus, trainable, lr):
    data = np.load(corpus / "datasets/hand_keypoints.npz")
    is_new, is_old = data["y_train"] == 3, data["y_test"] < 3
    new = data["x_train"][is_new], data["y_train"][is_new]
    old = data["x_test"][is_old], data["y_test"][is_old]
    original = circlet.load(corpus / "models/hand_keypoint_f32.tflite")
    start = circlet.replace_head(original, 4, keep=True)
    rehearsal = rehearse(original, start, *new, threads=1)
    tuned = trained(start, *rehearsal.joined(*new), 10, lr, trainable)
    before = accuracy(original, *old)
    assert rehearsal.forgotten(tuned) >= before - accuracy(tuned, *old)
    assert before - accuracy(retreat(rehearsal, tuned, *new), *old) <= 3


def test_winning_samples_from_an_overlapping_class_counts_as_a_loss():
    def overlapping(seed):
        x, y = clusters([0, 1, 2], 300, seed)
        x[y == 1] += 0.9 * (x[y == 0].mean(0) - x[y == 1].mean(0))
        return x, y

    (x, y), (x_test, y_test) = overlapping(0), overlapping(1)
    model = trained(mlp(FEATURES, 3, "SOFTMAX"), x, y, epochs=5)
    rehearsal = rehearse(model, model, x[y != 1], y[y != 1], threads=1)
    bias = list(model.parameters.values())[-1]
    leaning = model.with_weights({bias: real_values(bias) + np.float32([0.3, 0, 0])})
    absent = x_test[y_test == 1], y_test[y_test == 1]
    assert rehearsal.forgotten(leaning) >= accuracy(model, *absent) - accuracy(leaning, *absent) > 3


@pytest.mark.filterwarnings("error")
def test_data_without_variety_gives_too_little_to_start_from():
    model, blank = three_classes(), (np.zeros((5, FEATURES)), np.zeros(5, int))
    for x, y in (blank, clusters([0], 1)):
        with pytest.raises(CannotRehearse, match="found that the model takes for"):
            rehearse(model, model, x, y, threads=1)


def test_a_thousand_classes_are_too_many():
    model, (x, y) = mlp(FEATURES, 1000, "SOFTMAX"), clusters([0, 1, 2], 5)
    assert absent_classes(model, x, y) == tuple(range(3, 1000))
    with pytest.raises(CannotRehearse, match="at most 100 classes"):
        rehearse(model, model, x, y)


def test_a_file_may_have_a_batch_size_of_its_own():
    model = trained(mlp(FEATURES, 3, "SOFTMAX", batch=4), *clusters([0, 1, 2], 100))
    rehearsal = rehearse(model, model, *clusters([0], 21), threads=1)
    assert_close(rehearsal.y, circlet.Session(model).run(rehearsal.x)[0])


def test_too_much_work_is_refused_at_once():
    net = Net()
    x = net.conv(net.input(1, 512, 512, 3), 4, padding="SAME")
    pooled = net.op("MEAN", x, net.ints([1, 2]), keep_dims=False)
    model = net.model(net.op("SOFTMAX", net.dense(pooled, 3)))
    with pytest.raises(CannotRehearse, match="far longer than training"):
        rehearse(model, model, np.ones((2, 512, 512, 3), np.float32), np.zeros(2, int))


def test_retreat_undoes_a_bias_that_is_too_eager():
    original = three_classes()
    x, y = clusters([4], 40)
    new, old = (x, y - 1), clusters([0, 1, 2], 200, seed=1)
    start = circlet.replace_head(original, 4, keep=True)
    rehearsal = rehearse(original, start, *new, threads=1)
    tuned = trained(start, *rehearsal.joined(*new))
    bias = list(tuned.parameters.values())[-1]
    eager = tuned.with_weights({bias: real_values(bias) + np.float32([0, 0, 0, 20])})
    assert accuracy(eager, *old) < 50
    kept = retreat(rehearsal, eager, *new, limit=rehearsal.forgotten(tuned))
    assert accuracy(original, *old) - accuracy(kept, *old) <= 3
    assert accuracy(kept, clusters([4], 200, seed=1)[0], np.full(200, 3)) > 50
