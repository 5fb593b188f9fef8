"""The accuracy of the vector mathematics."""

import numpy as np
import pytest

import circlet
from support.arm.marks import on_every_isa
from support.net import Net

MAGNITUDES = np.geomspace(1e-30, 80, 4000)


@on_every_isa
@pytest.mark.parametrize(
    ("op", "function", "x"),
    [
        ("EXP", np.exp, np.r_[MAGNITUDES, -MAGNITUDES, 88.7]),
        ("TANH", np.tanh, np.r_[MAGNITUDES, -MAGNITUDES, 1e38, -1e38]),
        ("LOGISTIC", lambda x: 1 / (1 + np.exp(-x)), np.r_[MAGNITUDES, -MAGNITUDES, 1e38]),
        ("LOG", np.log, np.r_[np.geomspace(1e-37, 3e38, 4000), np.linspace(0.5, 2, 4000)]),
    ],
)
def test_functions_are_accurate_over_their_whole_range(isa, op, function, x):
    x = x.astype(np.float32)[None]
    net = Net()
    actual = circlet.Session(net.model(net.op(op, net.input(*x.shape)))).run(x)[0]
    np.testing.assert_allclose(actual, function(x.astype(np.float64)), rtol=5e-7)


@on_every_isa
def test_functions_at_their_limits(isa):
    for op, x, expected in [
        ("EXP", [89, 1e30, -110, -1e30], [np.inf, np.inf, 0, 0]),
        ("LOG", [0, -1, 1, -0.0], [-np.inf, np.nan, 0, -np.inf]),
        ("LOGISTIC", [-200, 200, 0, -1e38], [0, 1, 0.5, 0]),
    ]:
        net = Net()
        actual = circlet.Session(net.model(net.op(op, net.input(1, 4)))).run([x])[0]
        np.testing.assert_array_equal(actual, [expected])
