"""Every form of data becomes the same Samples, without a copy and without being used up."""

import numpy as np
import pytest

import circlet
from circlet.data.samples import Arrays, Batches, as_arrays, as_samples, as_validation
from circlet.data.splits import with_validation
from circlet.runtime.interface import Interface
from support.net import Net, labelled, mlp

MODEL = mlp(6, 3, "SOFTMAX")
X, Y = labelled(MODEL, 12)
FORMS = {
    "arrays": (X, Y),
    "lists of arrays": ([X], [Y]),
    "dicts": ({MODEL.inputs[0].name: X}, {MODEL.outputs[0].name: Y}),
    "lists of numbers": (X.tolist(), Y.tolist()),
    "lists of rows": (list(X), list(Y)),
    "an axis of 1": (X[:, None], Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_arrays(form):
    samples = as_samples(Interface(MODEL), *FORMS[form])
    assert isinstance(samples, Arrays) and samples.count == 12
    np.testing.assert_array_equal(samples.inputs, [X])
    np.testing.assert_array_equal(samples.targets, [Y])


def test_a_mapped_file_is_neither_copied_nor_converted(tmp_path):
    np.save(tmp_path / "x.npy", X[:, None].astype(np.float16))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    (array,) = as_arrays(Interface(MODEL), mapped).inputs
    assert isinstance(array, np.memmap) and np.shares_memory(array, mapped)


def test_a_look_at_a_generator_loses_no_batch():
    batches = as_samples(Interface(MODEL), ((X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)))
    assert isinstance(batches, Batches)
    np.testing.assert_array_equal(batches.first().inputs[0], X[:4])
    np.testing.assert_array_equal(np.concatenate([batch.inputs[0] for batch in batches]), X)


def test_a_share_is_what_split_sets_aside_in_whatever_order_the_targets_are_named():
    net = Net()
    x = net.input(1, 6)
    model = net.model(net.dense(x, 1), net.dense(x, 3))
    first, second = (output.name for output in model.outputs)
    y, interface = {second: Y, first: X[:, 0]}, Interface(model)
    _, held_out = with_validation(interface, as_samples(interface, X, y), 0.25, seed=1)
    np.testing.assert_array_equal(held_out.inputs[0], circlet.split(X, y, 0.25, seed=1)[1].x)


def test_a_report_scores_a_generator_before_and_after(tmp_path):
    trainer = circlet.Trainer(MODEL, threads=1)
    reports = [
        circlet.Report(tmp_path / "arrays.html", trainer, X, Y),
        circlet.Report(tmp_path / "batches.html", trainer, iter([(X, Y)])),
    ]
    for report in reports:
        report.write(model=trainer.model)
    assert (tmp_path / "batches.html").read_text() == (tmp_path / "arrays.html").read_text()


@pytest.mark.parametrize("count", [2, 12])
@pytest.mark.parametrize("y", [Y, np.eye(3)[Y]], ids=["indices", "one-hot"])
@pytest.mark.parametrize("form", [np.ndarray.tolist, list, tuple, lambda array: (array,)])
def test_validation_in_lists_is_a_pair(form, y, count):
    samples = as_validation(Interface(MODEL), (form(X[:count]), form(y[:count])))
    assert isinstance(samples, Arrays)
    np.testing.assert_array_equal(samples.inputs, [X[:count]])
    np.testing.assert_array_equal(samples.targets, [y[:count]])


@pytest.mark.parametrize("form", [tuple, list, lambda batch: [each.tolist() for each in batch]])
def test_two_validation_batches_stay_batches(form):
    samples = as_validation(Interface(MODEL), (form((X[:6], Y[:6])), form((X[6:], Y[6:]))))
    np.testing.assert_array_equal([batch.targets[0] for batch in samples], [Y[:6], Y[6:]])


def test_validation_that_reads_both_ways_is_refused():
    with pytest.raises(circlet.DataError, match="or two batches"):
        as_validation(Interface(mlp(1, 1)), ([[1.0], [2.0]], [[3.0], [4.0]]))
