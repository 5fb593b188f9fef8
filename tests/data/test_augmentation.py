"""Flips, shifts, and the caller's own function."""

import numpy as np
import pytest

import circlet
from support.net import cnn, labelled
from support.oracles import assert_close


def test_flips_and_shifts_move_a_mask_along():
    x = np.random.default_rng(0).normal(size=(200, 2, 5, 6)).astype(np.float32)  # channels first
    rng = np.random.default_rng(1)
    moved, mask = circlet.Augment(flip="horizontal", shift=1)(x, x[:, 0] > 0, rng)
    assert np.array_equal(mask, moved[:, 0] > 0)
    found = set()
    for before, after in zip(x, moved, strict=True):
        for flip in (1, -1):
            padded = np.pad(before[..., ::flip], ((0, 0), (1, 1), (1, 1)), "edge")
            windows = {(flip, i, j): padded[:, i : i + 5, j : j + 6] for i, j in np.ndindex(3, 3)}
            found |= {key for key, window in windows.items() if np.array_equal(window, after)}
    assert len(found) == 18

    noisy, labels = circlet.Augment(noise=0.5)(x, np.arange(200), rng)
    assert (noisy - x).std() == pytest.approx(0.5, rel=0.03)
    assert list(labels) == list(range(200))
    with pytest.raises(circlet.DataError, match="along with the input"):
        circlet.Augment(shift=1)(x, np.zeros((200, 7, 4)), rng)


@pytest.mark.parametrize("trainable", ["all", "last:1"])
def test_the_hooks_result_is_what_trains_and_the_data_stays(trainable):
    def negate(x, y, rng):
        x *= -1
        return x, 3 - y

    x, y = labelled(cnn(), 10)
    kept = x.copy()
    history = circlet.Trainer(cnn(), trainable=trainable).fit(x, y, 2, augment=negate)
    assert np.array_equal(x, kept)
    assert_close(
        history["loss"], circlet.Trainer(cnn(), trainable=trainable).fit(-x, 3 - y, 2)["loss"]
    )
