"""Exchanging files with the real onert."""

import numpy as np
import pytest

import circlet
from circlet.formats.one.checkpoints import checkpoint_order
from support.net import Net, random_batch
from support.onert import run_onert, train_onert
from support.oracles import assert_close

BATCH = 4


def chain(layers):
    net = Net()
    x = net.input(1, 5)
    for index in range(layers):
        x = net.dense(x, 3 + index % 4, bias=index % 5 != 4, activation="RELU6")
    return net.model(net.op("SOFTMAX", net.dense(x, 3)))


def convolutional():
    net = Net()
    x = net.conv(net.input(1, 6, 6, 2), 4, activation="RELU")
    x = net.pool("MAX", net.op("ADD", x, net.depthwise(x)))
    return net.model(net.op("SOFTMAX", net.dense(net.reshape(x, -1, 36), 3)))


def two_inputs():
    net = Net()
    joined = net.op("ADD", net.dense(net.input(1, 5), 4), net.dense(net.input(1, 2), 4))
    return net.model(net.op("SOFTMAX", net.dense(joined, 3)))


MODELS = {
    "short": lambda: chain(1),
    "long": lambda: chain(45),
    "convolutional": convolutional,
    "two inputs": two_inputs,
    "new head": lambda: circlet.replace_head(circlet.replace_head(convolutional(), 2), 3),
}


def batches_for(model, count):
    labels = np.random.default_rng(0).integers(3, size=(count, BATCH))
    one_hot = np.eye(3, dtype=np.float32)[labels]
    return [(random_batch(model.inputs, BATCH, seed), one_hot[seed]) for seed in range(count)]


@pytest.mark.parametrize("optimizer", [circlet.SGD(0.1), circlet.Adam(0.01)], ids=["sgd", "adam"])
@pytest.mark.parametrize("name", MODELS)
def test_checkpoints_go_to_onert_and_back(name, optimizer, tmp_path):
    model, path = MODELS[name](), tmp_path / "model.circle"
    circlet.save(model, path)
    batches = batches_for(model, 9)
    trainer = circlet.Trainer(model, optimizer=optimizer, batch_size=BATCH)
    for batch in batches[:3]:
        trainer.step(*batch)
    trainer.save_checkpoint(tmp_path / "ours", format="onert")
    expected = [trainer.step(*batch) for batch in batches[3:]]

    settings = (optimizer.lr, BATCH, 2, 1, 1 + (optimizer.name == "adam"), -1)
    losses = train_onert(path, batches[3:6], settings, tmp_path / "ours", tmp_path / "theirs")
    resumed = circlet.Trainer(circlet.load(path), optimizer=optimizer, batch_size=BATCH)
    resumed.load_checkpoint(tmp_path / "theirs")
    losses += [resumed.step(*batch) for batch in batches[6:]]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": circlet.Adam(0.02)},
        {"optimizer": circlet.SGD(0.05), "loss": "mse", "reduction": "sum", "trainable": "last:2"},
        {"optimizer": circlet.SGD(0.3), "trainable": [0, 5]},
    ],
    ids=["all", "tail", "scattered"],
)
def test_onert_trains_a_circle_plus_file_with_no_settings(settings, tmp_path):
    circlet.save(
        circlet.configure(convolutional(), batch_size=BATCH, **settings), tmp_path / "a.circle"
    )
    batches = batches_for(convolutional(), 6)
    losses = train_onert(tmp_path / "a.circle", batches)
    for trainer in (
        circlet.Trainer(convolutional(), **settings),
        circlet.Trainer(circlet.load(tmp_path / "a.circle")),
    ):
        np.testing.assert_allclose([trainer.step(*batch) for batch in batches], losses, rtol=1e-4)


def test_onert_runs_an_nnpackage(tmp_path):
    model = convolutional()
    circlet.save(model, tmp_path / "a.nnpackage")
    x = random_batch(model.inputs, 1)
    assert_close(
        run_onert(tmp_path / "a.nnpackage", x, [(1, 3)])[0], circlet.Session(model).run(x)[0]
    )


@pytest.mark.parametrize(
    "expected",
    [
        [1, 2, 4, 5],
        [8, 7, 5, 4, 2, 1],
        [8, 5, 7, 2, 14, 1, 13, 4, 11, 10],
        [14, 13, 1, 29, 28, 2, 5, 17, 4, 16, 26, 25, 11, 23, 10, 19, 20, 7, 22, 8],
    ],
)
def test_tensor_order_of_dense_chains_as_observed_in_onert(expected):
    count = 3 * len(expected) // 2 + 1
    assert checkpoint_order(count, range(count), set(expected), [0], count - 1) == expected
