"""Budgets on real models."""

import numpy as np
import pytest

import circlet
from support.corpus import FLOAT_MODELS, load_with_io
from support.oracles import assert_close, held_bytes


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["all", "bias,last:1"])
@pytest.mark.parametrize(
    "name", [*FLOAT_MODELS, "mnist_lstm_f32.tflite", "mnist_cnn.onnx", "ultraface_slim.onnx"]
)
def test_every_budget_gives_the_same_training_inside_its_arena(corpus, name, trainable):
    model, stored = load_with_io(corpus, name)
    sample = stored["input_0"]
    x = (sample * np.random.default_rng(0).uniform(0.5, 1, (4, *sample.shape[1:]))).astype("f")
    y = [out.argmin(1) if "logits" in stored else out / 2 for out in circlet.Session(model).run(x)]
    options = {"loss": None if "logits" in stored else "mse", "trainable": trainable}
    options |= {"optimizer": circlet.Adam(1e-5), "batch_size": 4}
    free = circlet.Trainer(model, **options)
    first = free.get_weights()
    smallest, losses = free.plan.smallest_bytes, [free.step(x, y) for _ in range(3)]
    for memory in (None, (smallest + free.plan.ram_bytes) // 2, smallest):
        trainer = circlet.Trainer(model, memory=memory, **options)
        plan = trainer.plan
        assert_close([trainer.step(x, y) for _ in range(3)], losses, 1e-4)
        assert held_bytes(trainer) == plan.ram_bytes <= (memory or plan.ram_bytes)
        assert plan.arena_bytes <= 1.05 * plan.lower_bound_bytes
        weights, states = trainer.get_weights(), [t.get_optimizer_state() for t in (trainer, free)]
        for key, weight in free.get_weights().items():
            # Sums in another order can turn a gradient that is all but 0, and Adam then moves
            # that one value the other way. So whole tensors are compared, by how far they moved.
            assert np.linalg.norm(weights[key] - weight) <= 0.02 * np.linalg.norm(
                weight - first[key]
            )
            # Adam's steps do not show the size of the gradients, but its first moment does.
            moments = [state["m"][key] for state in states]
            assert_close(*moments, 1e-2, scale=max(np.abs(moments[1]).max(), 1e-6))


@pytest.mark.parametrize(
    ("path", "options", "limit"),
    [
        ("models/kws_dscnn_hybrid.tflite", {"optimizer": "sgd", "fused_update": True}, 224 << 10),
        ("models/resnet8_f32.tflite", {"optimizer": "adam", "batch_size": 32}, 1792 << 10),
        # onert-micro's own peaks, which leave out the weights: 1,792 and 216 bytes.
        ("onert-micro/boston.circle", {"optimizer": "adam", "loss": "mse"}, 7476 + 1792),
        ("onert-micro/numbers.circle", {"optimizer": "sgd", "batch_size": 1}, 2644 + 216),
    ],
)
def test_small_devices(isa, corpus, path, options, limit):
    model = circlet.load(corpus / path)
    trainer = circlet.Trainer(model, memory=limit - 1, **options)
    x = np.ones((trainer.settings.batch_size, *model.inputs[0].shape[1:]))
    y = np.zeros(len(x), float if "loss" in options else int)
    assert_close(trainer.step(x, y), circlet.Trainer(model, **options).step(x, y))
    assert held_bytes(trainer) < limit
