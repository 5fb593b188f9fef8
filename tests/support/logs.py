"""Sensor logs, and small models that take their windows."""

import numpy as np

from support.net import Net

NAMES = ("idle", "run", "walk")


def window_model(*shape, classes=3, reshaped=None):
    net = Net()
    x = net.input(1, *shape)
    x = net.reshape(x, 1, *reshaped) if reshaped else x
    flat = net.reshape(x, 1, int(np.prod(shape))) if len(x.shape) > 2 else x
    return net.model(
        net.op("SOFTMAX", net.dense(net.dense(flat, 16, activation="RELU"), classes), beta=1.0)
    )


def counting(count, start=0):
    """Each value says where it is: ten times its row, and its channel."""
    return 10.0 * np.arange(start, start + count)[:, None] + np.arange(3)


def log_lines(values, labels="walk", times=None, header="time,x,y,z,label"):
    """At 50 rows a second, unless `times` are given."""
    times = [f"{row / 50:.2f}" for row in range(len(values))] if times is None else times
    labels = [labels] * len(values) if isinstance(labels, str) else labels
    rows = zip(times, values, labels, strict=True)
    cells = ([str(time), *(f"{v:g}" for v in row), label] for time, row, label in rows)
    return [header, *(",".join(filter(None, row)) for row in cells)]


def write_log(path, *arguments, **keywords):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(log_lines(*arguments, **keywords)) + "\n")
    return path


def activities(rows_each, seed=0):
    """Each of NAMES lifts one channel."""
    labels = np.repeat(np.arange(3), rows_each)
    values = np.random.default_rng(seed).normal(0, 1, (len(labels), 3)) + np.eye(3)[labels]
    return values, [NAMES[each] for each in labels]
