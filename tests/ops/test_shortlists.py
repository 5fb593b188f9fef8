"""What the operator table cannot check of top-k and suppression, and the tails of TFLite files."""

from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.label_tables import looked_up_labels
from support.cases.shortlists import detector, suppression
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, run_litert


def saved(model, folder):
    circlet.save(model, path := folder / "m.tflite")
    return path


def test_soft_suppression(tmp_path):
    suppression("NON_MAX_SUPPRESSION_V5", 30, 0.4, 0.3, 0.05)(net := Net())
    model = net.model()
    inputs = random_batch(model.inputs, 1)
    expected = run_litert(saved(model, tmp_path), inputs)
    for found in (circlet.Session(model, threads=1).run(*inputs), Float64Model(model).run(inputs)):
        for actual, wanted in zip(found, expected, strict=True):
            assert_close(actual, wanted)
    with pytest.raises(circlet.UnsupportedError, match="no gradient"):
        circlet.vjp(model, inputs, expected[1], ["x1"])


def test_top_k_of_integers_with_ties(tmp_path):
    net = Net()
    net.op("TOPK_V2", net.integers(2, 50, values=range(2**30, 2**30 + 9)), net.ints(20))
    model = net.model()
    inputs = random_batch(model.inputs, 1)
    expected = run_litert(saved(model, tmp_path), inputs)
    for actual, wanted in zip(circlet.Session(model).run(*inputs), expected, strict=True):
        assert np.array_equal(actual, wanted)


def test_a_detector_trains_what_its_post_processing_reads():
    net = Net()
    x = net.input(1, 30, 5)
    offsets = net.dense(x, 4, keep_num_dims=True)
    detector(net, offsets, net.op("LOGISTIC", net.dense(x, 4, keep_num_dims=True)))
    trainer = circlet.Trainer(net.model(), loss=["huber", "binary_cross_entropy"], threads=1)
    (x,), y = random_batch([x], 2), [np.zeros((2, 30, 4)), np.ones((2, 30, 4))]
    assert trainer.step(x, y) > trainer.step(x, y)
    assert [each.shape for each in trainer.predict(x)] == [(2, 6, 4), (2, 6), (2, 6), (2,)]


def test_top_k_is_a_tail_unless_its_values_are_pooled():
    net = Net()
    best = net.op("TOPK_V2", net.dense(net.input(1, 4), 6), net.ints(2))
    (x,), top = random_batch(net.inputs, 3), net.model()
    assert "accuracy" in circlet.evaluate(top, x, np.arange(3))
    assert circlet.Session(circlet.replace_head(top, 3)).run(x)[1].shape == (3, 2)
    with pytest.raises(circlet.UnsupportedError, match="TOPK_V2"):
        circlet.replace_head(top, 1)
    pooled = net.model(net.op("MEAN", best, net.ints([1])))
    expected = np.mean(circlet.Session(pooled).run(x)[0] ** 2)
    assert_close(circlet.Trainer(pooled, loss="mse").step(x, np.zeros(3)), expected)


def test_a_table_after_an_arg_max_names_the_classes(tmp_path):
    net = Net()
    best = net.op("ARG_MAX", net.dense(net.input(1, 4), 3), net.ints(1))
    plain, labelled = net.model(best), net.model(net.op("GATHER", net.ints([2, 0, 1]), best))
    (x,) = random_batch(net.inputs, 30)
    path = saved(circlet.with_class_names(labelled, ["2", "0", "1"]), tmp_path)
    model = circlet.load(path)
    assert looked_up_labels(model.graph, 3) == ("2", "0", "1")
    (given,) = run_litert(path, [x])
    np.savez(tmp_path / "d.npz", x=x, y=given)
    assert (
        circlet.evaluate(model, *circlet.load_data(tmp_path / "d.npz", model).train)["accuracy"]
        == 1
    )
    with pytest.raises(circlet.UnsupportedError, match="GATHER"):
        circlet.replace_head(model, 5)
    grown = circlet.replace_head(replace(plain, graph=plain.graph.pruned()), 5, keep=True)
    scores = circlet.Session(grown).run(x)[0]
    assert np.array_equal(run_litert(saved(grown, tmp_path), [x])[0], scores)
