"""A fleet in one process: Circlet's real apps, with a Grid that just calls the client."""

import copy
import uuid

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.supercore.task_identity import TaskIdentity

import circlet
from circlet.fleet import client_app, server_app
from support.net import labelled, mlp

FULL_BATCH = {"optimizer": "sgd", "lr": 0.5, "batch_size": 64}


class Fleet:
    """Devices are numbered from 1. `tamper(node, reply)` gives another reply, or None for none."""

    def __init__(self, folder, model=None, name="model.tflite"):
        self.folder, self.source = folder, folder / name
        self.output = folder / f"tuned{self.source.suffix}"
        self.checkpoints = folder / f"{self.output.name}.checkpoints"
        if not self.source.exists():
            circlet.save(model or mlp(last="SOFTMAX"), self.source)
        self.model = circlet.load(self.source)
        self.devices, self.sent, self.received = {}, [], []
        self.tamper = lambda node, reply: reply

    def add(self, x, y, **node_config):
        node = len(self.devices) + 1
        path = self.folder / f"device{node}.npz"
        np.savez(path, x=x, y=y)
        node_config = {"data": str(path), "threads": 1} | node_config
        self.devices[node] = Context(1, node, node_config, RecordDict(), {})

    def add_random(self, *sizes):
        parts = [labelled(self.model, size, seed) for seed, size in enumerate(sizes)]
        for x, y in parts:
            self.add(x, y)
        return parts

    def run(self, app=server_app, **config):
        """Returns the weights in the file that the server wrote.

        Random labels teach nothing, so it takes `keep_best=""` to get the server's own default.
        """
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        base = {"model": str(self.source), "output": str(self.output), "rounds": 1}
        config = base | {"min_devices": 1, "timeout": 60, "keep_best": False} | config
        config = {key.replace("_", "-"): value for key, value in config.items()}
        app(self, Context(1, 0, {}, RecordDict(), config))
        return weights_of(circlet.load(config["output"]))

    def get_node_ids(self):
        return list(self.devices)

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in sorted(messages, key=lambda each: each.metadata.dst_node_id):
            message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            node = message.metadata.dst_node_id
            self.sent.append(message)
            reply = client_app(copy.deepcopy(message), self.devices[node])
            self.received.append(copy.deepcopy(reply))
            replies.append(self.tamper(node, reply))
        return [reply for reply in replies if reply is not None]


def interrupt(fleet, after, **config):
    """Stops the server once that many more messages have been answered."""
    limit = len(fleet.sent) + after

    def crash(node, reply):
        if len(fleet.sent) == limit + 1:
            raise KeyboardInterrupt
        return reply

    fleet.tamper = crash
    with pytest.raises(KeyboardInterrupt):
        fleet.run(**config)


def weights_of(model):
    return circlet.Trainer(model, threads=1).get_weights()


def central_step(weights, parts, rate):
    """One SGD step of `mlp(last="SOFTMAX")` on all the parts together, by hand in float64."""
    x, y = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    w1, b1, w2, b2 = (array.astype(np.float64) for array in weights.values())
    hidden = np.maximum(x @ w1.T + b1, 0)
    odds = np.exp(hidden @ w2.T + b2)
    error = (odds / odds.sum(1, keepdims=True) - np.eye(len(b2))[y]) / len(y)
    back = (error @ w2) * (hidden > 0)
    gradients = (back.T @ x, back.sum(0), error.T @ hidden, error.sum(0))
    return {
        name: array - rate * gradient
        for (name, array), gradient in zip(weights.items(), gradients, strict=True)
    }


def assert_near(actual, expected, bound=1e-5):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=bound)
