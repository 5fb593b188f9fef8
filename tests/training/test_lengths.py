"""Text runs in a few buckets of length, and learns what it would at one length."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.compiler import Batching, pipeline
from circlet.runtime import engine
from circlet.training import lengths
from circlet.training.recipe.merits import merits
from circlet.training.streaming import Bucketed, take_data
from support import onnx_models
from support.decoders import reference_logits, write_decoder
from support.encoders import WIDTH, padded_samples, without_lengths, write_encoder

LENGTHS = np.random.default_rng(0).permutation([5] * 14 + [4] * 9 + [11] * 12 + [30] * 6)


@pytest.fixture(autouse=True)
def free_compiling(monkeypatch):
    """So small a model would never repay a second Program."""
    monkeypatch.setattr(lengths, "FLOPS_PER_NODE", 0)


@pytest.fixture
def encoder(tmp_path):
    return circlet.load(write_encoder(tmp_path))


@pytest.fixture
def classifier(encoder):
    model = circlet.add_head(encoder, 3)
    return model.with_weights({model.parameters["head/weights"]: onnx_models.normal(3, WIDTH)})


def trainer_for(model, **settings):
    settings = {"loss": "cross_entropy", "batch_size": 4, "threads": 1} | settings
    return circlet.Trainer(model, **settings)


def taken(trainer, samples):
    trainer.prepare(samples)
    return take_data(trainer._runner.spec.objective, samples)


def tagged(samples):
    """With a label for each token."""
    ids, mask = samples.inputs
    return replace(samples, targets=[np.where(mask, ids % WIDTH, -100)])


def test_the_lengths_are_those_with_the_least_padding():
    given = np.random.default_rng(1).integers(4, 18, 60)
    for count, (tokens, chosen) in enumerate(lengths.least_padded(given, 4), 1):
        shorter = itertools.combinations(range(4, given.max()), count - 1)
        options = (np.array([*some, given.max()]) for some in shorter)
        assert tokens == min(each[np.searchsorted(each, given)].sum() for each in options)
        assert tokens == np.array(chosen)[np.searchsorted(chosen, given)].sum()


def test_a_bucket_has_to_repay_its_program(classifier, monkeypatch):
    graph = classifier.graph
    assert lengths.choose_lengths(graph, LENGTHS, 1) == (5, 11, 30)
    assert lengths.choose_lengths(graph, np.array([99, 100] * 50), 1) == (100,)
    monkeypatch.setattr(lengths, "FLOPS_PER_NODE", 1e8)
    assert lengths.choose_lengths(graph, LENGTHS, 1) == (30,)


def test_steps_are_full_shuffled_and_mostly_of_one_bucket():
    rng = np.random.default_rng(0)
    buckets, order = rng.integers(3, size=403), rng.permutation(403)
    found = lengths.grouped(order, buckets, 4)
    assert sorted(found) == list(range(403))
    steps = buckets[found[:400]].reshape(-1, 4)
    assert np.count_nonzero(np.ptp(steps, axis=1)) <= 2
    assert abs(np.corrcoef(steps[:, 0], np.arange(100))[0, 1]) < 0.3


def test_scores_are_those_of_unpadded_samples_in_onnxruntime(classifier, tmp_path):
    samples, trainer = padded_samples(LENGTHS), trainer_for(classifier)
    data = taken(trainer, samples)
    assert [part.tasks.samples[0] for part in data.parts] == [(5,), (11,), (30,)]
    circlet.save(classifier, path := tmp_path / "classifier.onnx")
    ids, mask = samples.inputs
    alone = (([ids[row, :n]], [mask[row, :n]]) for row, n in enumerate(LENGTHS))
    shares = np.concatenate([onnx_models.run_onnxruntime(path, *each)[0] for each in alone])
    labels = samples.targets[0]
    expected = -np.log(shares[np.arange(len(labels)), labels]).mean()
    assert trainer.evaluate(samples)["loss"] == pytest.approx(expected, rel=1e-5)
    assert (merits(trainer._runner, data) == (shares.argmax(1) == labels)).all()


def test_other_data_shares_the_lengths_of_training(encoder):
    trainer = trainer_for(encoder)
    trainer.prepare(tagged(padded_samples(LENGTHS)))
    for given, expected in [([4, 7, 9], [5, 11]), ([3, 33, 40], [5, 40])]:
        samples = tagged(padded_samples(given))
        data = take_data(trainer._runner.spec.objective, samples)
        assert [part.tasks.samples[0][0] for part in data.parts] == expected
        plain = trainer.evaluate(without_lengths(samples))
        assert trainer.evaluate(samples) == pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize("trainable", ["all", "last:2"])
def test_in_a_given_order_the_steps_are_those_at_one_length(classifier, trainable):
    samples, found = padded_samples(np.sort(LENGTHS)), []
    for given in (samples, without_lengths(samples)):
        trainer = trainer_for(classifier, optimizer=circlet.SGD(0.1), trainable=trainable)
        trainer.fit(given, epochs=2, shuffle=False)
        found.append(trainer.get_weights())
    for name, values in found[0].items():
        np.testing.assert_allclose(values, found[1][name], atol=1e-5)


@pytest.mark.parametrize("trainable", ["all", "last:1"])
def test_every_token_counts_alike_in_an_epoch(encoder, trainable):
    """At a small rate, an epoch of SGD moves as the gradient of the mean over all tokens does."""
    samples, rate = tagged(padded_samples(LENGTHS[:40])), 1e-3
    whole = trainer_for(encoder, optimizer=circlet.SGD(10 * rate), trainable=trainable)
    first = whole.get_weights()["wo"]
    loss = whole.step(samples.inputs, samples.targets[0])
    trainer = trainer_for(encoder, optimizer=circlet.SGD(rate), trainable=trainable)
    assert isinstance(taken(trainer, samples), Bucketed)
    history = trainer.fit(samples, epochs=1)
    assert history["loss"][0] == pytest.approx(loss, rel=2e-3)
    expected, moved = (each.get_weights()["wo"] - first for each in (whole, trainer))
    assert np.linalg.norm(moved - expected) < 0.02 * np.linalg.norm(expected)


def test_summed_losses_are_those_at_one_length(encoder):
    samples, found = tagged(padded_samples(np.sort(LENGTHS))), []
    for given in (samples, without_lengths(samples)):
        trainer = trainer_for(encoder, optimizer=circlet.SGD(0.1), reduction="sum")
        trainer.fit(given, epochs=1, shuffle=False)
        found.append(trainer.get_weights()["wo"])
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.fixture
def decoder(tmp_path):
    return write_decoder(tmp_path / "decoder.onnx", layers=1, positions=37)


def idle_trainer(path):
    model = circlet.load(path)
    return trainer_for(model, loss="next_token", trainable="lora:2", optimizer=circlet.SGD(0))


def losses_in_onnxruntime(path, ids):
    logits = reference_logits(path, ids[None])[0, :-1].astype(np.float64)
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), ids[1:]]


def test_a_language_model_s_labels_are_cut_with_its_ids(decoder):
    given = [5] * 6 + [30] * 2
    ids, mask = (samples := padded_samples(given)).inputs
    samples = replace(samples, inputs=[ids], targets=[np.where(mask, ids, -100)])
    trainer = idle_trainer(decoder)
    assert [part.tasks.samples for part in taken(trainer, samples).parts] == [((5,),), ((30,),)]
    alone = [losses_in_onnxruntime(decoder, row[:n]) for row, n in zip(ids, given, strict=True)]
    expected = np.concatenate(alone).mean()
    assert trainer.evaluate(samples)["loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.fit(samples, epochs=1)["loss"][0] == pytest.approx(expected, rel=1e-5)


def test_steps_of_any_length_share_a_few_programs(decoder):
    trainer = idle_trainer(decoder)
    ids = np.random.default_rng(0).integers(96, size=37)
    for length in (9, 12, 16, 37):  # the last could not be padded
        expected = losses_in_onnxruntime(decoder, ids[:length]).mean()
        assert trainer.step(ids[None, :length]) == pytest.approx(expected, rel=1e-5)
    assert trainer._runner.engine.planner._compile.cache_info().misses == 2


def test_what_padding_could_change_keeps_its_length(encoder, tmp_path):
    unmasked = circlet.add_head(circlet.load(write_encoder(tmp_path, has_mask=False)), 3)
    samples = padded_samples(LENGTHS)
    scored_padding = replace(samples, targets=[samples.inputs[0] % WIDTH])
    seen_padding = tagged(samples)
    seen_padding = replace(seen_padding, inputs=[samples.inputs[0], samples.inputs[1] * 0 + 1])
    for model, given in [
        (unmasked, padded_samples(LENGTHS, has_mask=False)),
        (encoder, scored_padding),
        (encoder, seen_padding),
    ]:
        assert [t.samples[0] for t in taken(trainer_for(model), given).all_tasks] == [(30,)]


def test_a_shorter_bucket_keeps_to_the_plan_of_the_longest(classifier, monkeypatch):
    def eager_when_short(task, file_batches, *_):
        is_short = task.graph.inputs[0].size < 30
        return Batching(file_batches, 1, 1) if is_short else Batching(1, 1, file_batches)

    monkeypatch.setattr(engine, "choose_batching", eager_when_short)
    trainer = trainer_for(classifier, batch_size=16)
    trainer.fit(padded_samples([20] * 32 + [30] * 16), epochs=1)
    assert trainer._runner.engine.arena.workspace.size == trainer.plan.workspace_bytes


class Stop(Exception):
    pass


class AfterSteps(circlet.Callback):
    def __init__(self, count, action):
        self.left, self.action = count, action

    def on_step(self, done, total, loss):
        self.left -= 1
        if self.left == 0:
            self.action()


def stop():
    raise Stop


@pytest.mark.parametrize("trainable", ["all", "last:1"])
def test_a_stopped_run_resumes_to_the_same_bits(classifier, tmp_path, trainable):
    samples = padded_samples(LENGTHS)
    unbroken, stopped, resumed = (trainer_for(classifier, trainable=trainable) for _ in range(3))
    unbroken.fit(samples, epochs=3)
    saving = {"epochs": 3, "checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with pytest.raises(Stop):
        stopped.fit(samples, callbacks=[AfterSteps(15, stop)], **saving)
    assert len(resumed.fit(samples, **saving)["loss"]) == 2
    for name, values in unbroken.get_weights().items():
        assert (resumed.get_weights()[name] == values).all()


@pytest.mark.parametrize("trainable", ["all", "last:1"])
@pytest.mark.parametrize("has_budget", [False, True])
def test_nothing_compiles_after_the_first_step(classifier, monkeypatch, trainable, has_budget):
    samples, compiled, memory = padded_samples(LENGTHS), [], None
    if has_budget:
        probe = trainer_for(classifier, trainable=trainable)
        probe.prepare(samples)
        memory = probe.plan.smallest_bytes + 2048
    trainer = trainer_for(classifier, trainable=trainable, memory=memory)

    def watch():
        first = pipeline.STAGES["patterns"]
        monkeypatch.setitem(pipeline.STAGES, "patterns", lambda s: compiled.append(s) or first(s))

    trainer.fit(samples, epochs=2, validation=0.3, callbacks=[AfterSteps(1, watch)])
    assert not compiled
    assert trainer._runner.spec.planned_tasks().samples[0] == (30,)
    assert not memory or trainer._runner.engine.held_bytes + trainer.plan.state_bytes <= memory
