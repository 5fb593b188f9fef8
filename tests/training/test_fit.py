"""What `fit` does around the steps: validation, schedules, batches and the best epoch."""

import math

import numpy as np
import pytest

import circlet
from support.net import Net, cnn, labelled, mlp
from support.oracles import Float64Model, assert_close
from support.quantized import quantize

MODEL = mlp(last="SOFTMAX")


def weights_of(trainer):
    return {name: array.tobytes() for name, array in trainer.get_weights().items()}


def learnable(samples, seed=0):
    x = labelled(MODEL, samples, seed)[0]
    return x, x[:, :4].argmax(1)


class Interrupt(circlet.Callback):
    def __init__(self, steps):
        self.left = steps

    def on_step(self, done, total, loss):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def test_fit_sets_a_share_aside():
    x, y = learnable(50)
    training, held_out = circlet.split(x, y, 0.2)
    given = circlet.Trainer(MODEL).fit(*training, 2, held_out)
    assert circlet.Trainer(MODEL).fit(x, y, 2, validation=0.2) == given


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"schedule": "cosine"}, [(1 + math.cos(math.pi * i / 8)) / 2 for i in range(8)]),
        ({"schedule": "step"}, [1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01]),
        ({"schedule": "step:1:0.5", "warmup": 1}, [0.5, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]),
        ({"warmup": 2}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"schedule": lambda done, epochs: done / epochs}, [i / 8 for i in range(8)]),
    ],
)
def test_schedules(options, factors):
    x, y = learnable(8)
    scheduled, by_hand = (
        circlet.Trainer(MODEL, optimizer=circlet.SGD(0.5), batch_size=4) for _ in "ab"
    )
    history = scheduled.fit(x, y, 4, shuffle=False, **options)
    for step, factor in enumerate(factors):
        by_hand.learning_rate = 0.5 * factor
        by_hand.step(x[step % 2 * 4 :][:4], y[step % 2 * 4 :][:4])
    assert_close(history["lr"], 0.5 * np.array(factors[1::2]))
    by_hand.learning_rate = 0.5
    assert_close(scheduled.step(x, y), by_hand.step(x, y))
    assert_close(scheduled.step(x, y), by_hand.step(x, y))


@pytest.mark.parametrize("stop_at", [2, 7, 17])
def test_a_run_with_everything_resumes_bit_for_bit(tmp_path, stop_at):
    x, y = labelled(cnn(), 20)
    settings = {"batch_size": 4, "optimizer": circlet.Adam(0.02), "class_weights": "balanced"}
    options = {"schedule": "cosine", "warmup": 0.5, "augment": circlet.Augment("both", 1, 0.1)}
    options |= {"validation": 0.2, "keep_best": True, "epochs": 6, "checkpoint_seconds": 0}
    whole, resumed = (circlet.Trainer(cnn(), **settings) for _ in "ab")
    history = whole.fit(x, y, **options)
    assert history.best_epoch < 4  # so the last of the stops has to remember it
    with pytest.raises(KeyboardInterrupt):
        stopped = circlet.Trainer(cnn(), **settings)
        stopped.fit(x, y, checkpoint=tmp_path, callbacks=[Interrupt(stop_at)], **options)
    for _ in range(2):
        assert resumed.fit(x, y, checkpoint=tmp_path, **options).best_epoch == history.best_epoch
        assert weights_of(resumed) == weights_of(whole)


def test_patience_stops_and_keep_best_goes_back():
    x, y = learnable(24)
    validation = learnable(200, 1)
    trainer = circlet.Trainer(MODEL, optimizer=circlet.Adam(0.1), batch_size=8)
    history = trainer.fit(x, y, 200, validation, patience=5, keep_best=True)
    scores = list(zip(history["val_accuracy"], -np.array(history["val_loss"]), strict=True))
    assert history.best_epoch == 1 + scores.index(max(scores)) == len(scores) - 5
    assert trainer.evaluate(*validation)["loss"] == history["val_loss"][-6]


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_a_ruinous_rate_leaves_the_first_weights(rate):
    x, y = learnable(100)
    good = circlet.Trainer(MODEL, optimizer=circlet.Adam(0.05))
    good.fit(x, y, 30)
    trainer = circlet.Trainer(good.model, optimizer=circlet.SGD(rate))
    assert trainer.fit(x, y, 3, 0.3, keep_best=True).best_epoch is None
    assert weights_of(trainer) == weights_of(good)


class Loader:
    """Like PyTorch's: it has a length, and gives lists."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return math.ceil(len(self.x) / 4)

    def __iter__(self):
        return ([self.x[i : i + 4], self.y[i : i + 4]] for i in range(0, len(self.x), 4))


@pytest.mark.parametrize("form", [lambda loader: loader, list], ids=["loader", "list"])
def test_batches_train_as_arrays_do(form):
    data, held_out = learnable(10), learnable(7, 1)
    options = {"epochs": 2, "schedule": "constant", "shuffle": False}
    expected = circlet.Trainer(MODEL, batch_size=4).fit(*data, validation=held_out, **options)
    history = circlet.Trainer(MODEL).fit(
        form(Loader(*data)), validation=form(Loader(*held_out)), **options
    )
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        assert_close(history[name], values)


def test_a_generator_lasts_one_epoch_and_loses_no_batch():
    data = learnable(10)
    trainer = circlet.Trainer(MODEL, trainable="auto", memory="1MiB")
    with pytest.raises(circlet.SettingsError, match="one epoch"):
        trainer.fit(iter(Loader(*data)), epochs=2)
    trainer.fit(iter(Loader(*data)), epochs=1)
    assert trainer.get_optimizer_state()["step"] == 3
    data[0][5, 0] = np.nan
    with pytest.raises(circlet.DataError, match=r"batch 1.*NaN in row 1"):
        trainer.fit(Loader(*data))


def test_an_autoencoder_needs_no_labels():
    model = mlp(6, 6)
    x = labelled(model, 20)[0]
    loss = np.mean((Float64Model(model).run([x])[0] - x) ** 2)
    assert_close(circlet.Trainer(model).step(x), loss)
    assert_close(circlet.evaluate(model, x, None)["loss"], loss)
    options = {"epochs": 2, "validation": 0.2, "augment": circlet.Augment(noise=0.1)}
    assert circlet.Trainer(model).fit(x, **options) == circlet.Trainer(model).fit(x, x, **options)
    for classifier in (mlp(), mlp(6, 6, last="SOFTMAX")):
        with pytest.raises(circlet.DataError, match="no labels"):
            circlet.Trainer(classifier).fit(x)


def test_an_int8_autoencoder_reconstructs_real_values():
    net = Net()
    model = quantize(net.model(net.dense(net.input(1, 4), 4)))
    steps, scales = np.arange(-20, 20, dtype=np.int8).reshape(10, 4), model.inputs[0].quantization
    reals = (steps - scales.zero_point[0]) * scales.scale[0]
    assert_close(circlet.Trainer(model).step(steps), circlet.Trainer(model).step(reals, reals))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "linear"}, "unknown schedule"),
        ({"schedule": "step:0"}, "unknown schedule"),
        ({"schedule": lambda done, epochs: -1}, "factor"),
        ({"warmup": 5}, "in epochs"),
        ({"keep_best": True}, "need validation"),
        ({"patience": 0, "validation": 0.2}, "at least 1"),
        ({"validation": 1}, "below 1"),
        ({"validation": 0.0}, "above 0"),
        ({"augment": "flip"}, "must be a circlet.Augment"),
        ({"augment": circlet.Augment(shift=1)}, "name the axes"),
        ({"augment": lambda x, y, rng: x}, "pair"),
        ({"augment": lambda x, y, rng: (x[:1], y[:1])}, "1 samples"),
    ],
)
def test_bad_options_change_nothing(options, message):
    trainer = circlet.Trainer(MODEL)
    with pytest.raises(circlet.CircletError, match=message):
        trainer.fit(*learnable(10), **options)
    assert weights_of(trainer) == weights_of(circlet.Trainer(MODEL))
