"""Data that is too large to hold is read a batch at a time, with the same results."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.data import spool
from circlet.data.readers import array_files
from circlet.training import streaming
from circlet.training.fit import read_ahead
from support.net import Net, cnn, labelled
from support.oracles import assert_same_weights


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(array_files, "MAPPED_BYTES", 1000)
    monkeypatch.setattr("circlet.data.samples.STREAMED_BYTES", 1000)
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 5000)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("trainable", ["all", "last:1"])
def test_streamed_data_trains_to_the_same_bits(everything_is_large, save, trainable, tmp_path):
    x, y = labelled(cnn(), 70)
    x = np.asfortranarray(x.astype(np.float16))
    save(tmp_path / "a.npz", x=x, y=y)
    mapped = circlet.load_data(tmp_path / "a.npz").train
    assert isinstance(mapped.x, np.memmap)
    np.testing.assert_array_equal(mapped.x, x)

    held, streamed = (circlet.Trainer(cnn(), trainable=trainable, threads=1) for _ in range(2))
    whole = (x.astype(np.float32), y)
    expected = held.fit(*whole, 2, whole)
    circlet.Trainer(cnn(), trainable=trainable, threads=1).fit(*whole, 1, checkpoint=tmp_path / "c")
    history = streamed.fit(*mapped, 2, mapped, checkpoint=tmp_path / "c")
    assert history == {name: pytest.approx(values[1:]) for name, values in expected.items()}
    assert_same_weights(streamed.get_weights(), held.get_weights())


def test_a_bad_value_far_into_a_stream_is_found_first_and_by_its_true_row(everything_is_large):
    x, y = labelled(cnn(), 70)
    x = x.astype(np.float64)
    trainer = circlet.Trainer(cnn())
    with pytest.raises(circlet.DataError, match="holds 9 in row 60"):
        trainer.fit(x, np.where(np.arange(70) == 60, 9, y))
    with pytest.raises(circlet.DataError, match="different numbers of samples"):
        trainer.fit(x, y[:-1])
    x[65, 1, 2, 0] = np.nan
    with pytest.raises(circlet.DataError, match=r"NaN in row 65, at index \(65, 1, 2, 0\)"):
        trainer.fit(x, y)
    assert trainer.get_optimizer_state()["step"] == 0


def test_a_damaged_mapped_array_is_refused(everything_is_large, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(5000))
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[20000] = 1
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(circlet.DataError, match="damaged"):
        circlet.load_data(tmp_path / "a.npz")


PEAK_AFTER_FIT = """
import re, sys, circlet
circlet.Trainer(circlet.load("a.tflite"), memory="1MiB").fit(*circlet.load_data("a.npz").train, 1)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
def test_the_process_never_holds_a_large_data_set(tmp_path):
    net = Net()
    circlet.save(net.model(net.dense(net.input(1, 4096), 3)), tmp_path / "a.tflite")
    x = np.ones((100_000, 4096), np.uint8)  # 1.6 GB as float32
    np.savez(tmp_path / "a.npz", x=x, y=np.zeros(len(x), int))
    command = [sys.executable, "-c", PEAK_AFTER_FIT]
    peak = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert int(peak) * 1024 < x.nbytes / 3


def test_one_soft_label_far_into_a_stream_meets_the_budget_first(everything_is_large):
    net = Net()
    model = net.model(net.op("SOFTMAX", net.dense(net.input(1, 2), 300)))
    trainer = circlet.Trainer(model, memory=circlet.plan(model).smallest_bytes)
    x, y = np.ones((70, 2)), np.eye(300)[:70]
    y[65] = 1 / 300
    with pytest.raises(circlet.BudgetError):
        trainer.fit(x, y, shuffle=False)
    assert trainer.get_optimizer_state()["step"] == 0


def test_labels_for_streamed_inputs_may_be_a_list(everything_is_large):
    x, y = labelled(cnn(), 70)
    assert circlet.evaluate(cnn(), x.astype(float), list(y)) == pytest.approx(
        circlet.evaluate(cnn(), x, y)
    )
    with pytest.raises(circlet.DataError, match="not an array of numbers"):
        circlet.evaluate(cnn(), x.astype(float), [[1], [1, 2]])


@pytest.mark.parametrize("order", ["C", "F"])
def test_rows_of_a_mapped_array_come_in_the_order_asked_for(order, monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "BYTES_PER_RELEASE", 500)
    values = np.arange(3000, dtype=np.float32).reshape(1000, 3)
    np.save(tmp_path / "a.npy", np.asarray(values, order=order))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for count in (1, 20, 2000):
        rows = np.random.default_rng(count).integers(1000, size=count)
        np.testing.assert_array_equal(spool.read_rows(mapped, rows), values[rows])
        np.testing.assert_array_equal(spool.read_rows(mapped[::-1], rows), values[::-1][rows])


@pytest.mark.parametrize("augment", [None, circlet.Augment(noise=0.1)])
def test_many_steps_share_one_read(everything_is_large, augment, monkeypatch):
    x, y = labelled(cnn(), 70)
    reads, read_rows = [], spool.read_rows

    def counting(array, rows):
        if array.dtype == np.float64 and len(array) == 70 and not isinstance(rows, slice):
            reads.append(len(rows))
        return read_rows(array, rows)

    def fit(inputs):
        trainer = circlet.Trainer(cnn(), batch_size=4, threads=1)
        trainer.fit(inputs, y, 1, augment=augment)
        return trainer.get_weights()

    monkeypatch.setattr("circlet.data.samples.read_rows", counting)
    monkeypatch.setattr(read_ahead, "AHEAD_BYTES", 33 * x[0].nbytes)
    assert_same_weights(fit(x.astype(np.float64)), fit(x))
    assert reads[1:] == [32, 32, 6]  # after the look that tags the data


def test_data_is_spooled_past_a_temporary_folder_that_is_memory(monkeypatch, tmp_path):
    folders = [tmp_path / name for name in ("tmpfs", "ext4")]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setattr(spool, "temporary_folders", lambda: folders)
    monkeypatch.setattr(spool, "file_system_of", lambda folder: folder.name)
    array = spool.spooled([np.ones(1 << 19, np.float32)])
    assert array.all() and str(folders[1]) in Path("/proc/self/maps").read_text()
