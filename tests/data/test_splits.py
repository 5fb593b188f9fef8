"""Setting a share of the data aside."""

import tracemalloc

import numpy as np
import pytest

import circlet


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_a_split_is_stratified_seeded_and_whole(is_one_hot):
    labels = np.repeat([0, 1, 2, 3], [80, 15, 4, 1])
    x, y = np.arange(100), np.eye(4)[labels] if is_one_hot else labels
    training, held_out = circlet.split({"a": x}, y, 0.2, seed=3)
    assert list(np.bincount(labels[held_out.x["a"]], minlength=4)) == [16, 3, 1, 0]
    assert sorted([*training.x["a"], *held_out.x["a"]]) == list(x)
    assert np.array_equal(held_out.y, y[held_out.x["a"]])
    assert np.array_equal(circlet.split(x, y, 0.2, seed=3)[1].x, held_out.x["a"])
    assert not np.array_equal(circlet.split(x, y, 0.2, seed=4)[1].x, held_out.x["a"])


def test_whole_numbers_that_are_quantities_can_be_split():
    x = np.arange(50)
    assert len(circlet.split(x, x * 7, 0.2)[1].x) == 10


def test_a_split_of_mapped_data_takes_no_memory(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1100, 8192))
    x[:, 0] = y = np.arange(1100) % 5
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    training, _ = circlet.split(x, y, 0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8
    assert np.array_equal(training.x[:, 0], training.y)
