"""Memory budgets. Every run starts in a NaN-filled workspace between guards (conftest.py)."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import circlet
from circlet.training.settings import parse_size
from support.arm.marks import on_every_isa
from support.command import run, run_json
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import Float64Model, assert_close, assert_same_weights, held_bytes
from support.random_graphs import random_model


def deep_cnn(layers=8, size=12, channels=16):
    net = Net()
    x = net.input(1, size, size, 3)
    for _ in range(layers):
        x = net.conv(x, channels, activation="RELU")
    x = net.op("MEAN", net.pool("MAX", x), net.ints([1, 2]))
    return net.model(net.op("SOFTMAX", net.dense(x, 5)))


@pytest.mark.slow
@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**32),
    share=st.sampled_from([0, 0, 0.1, 0.4]),
    fused=st.booleans(),
    threads=st.integers(1, 3),
    data=st.data(),
)
def test_a_step_under_any_budget_matches_float64(seed, share, fused, threads, data):
    model = random_model(seed)
    fused = fused and model.inputs[0].shape[0] == 1
    names = list(model.parameters)
    trainable = [names[0], *data.draw(st.sets(st.sampled_from(names[1:])))]
    inputs = random_batch(model.inputs, 1 if fused else 5, seed)
    targets = random_batch(model.outputs, 1 if fused else 5, seed + 1)
    exact = Float64Model(model, trainable)
    errors = [output - target for output, target in zip(exact.run(inputs), targets, strict=True)]
    gradients = exact.vjp(inputs, [2 * error / error.size for error in errors])

    options = {"loss": "mse", "optimizer": circlet.SGD(1.0), "trainable": trainable}
    options |= {"batch_size": len(inputs[0]), "fused_update": fused, "threads": threads}
    free = circlet.plan(model, **options)
    memory = free.smallest_bytes + int(share * (free.ram_bytes - free.smallest_bytes))
    trainer = circlet.Trainer(model, memory=memory, **options)
    assert_close(trainer.step(inputs, targets), sum(np.mean(error**2) for error in errors))
    assert held_bytes(trainer) == trainer.plan.ram_bytes <= memory
    for name, weight in trainer.get_weights().items():
        assert_close(weight, exact.weights[name] - gradients[name], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", ["all", "bias", "last:1"])
def test_the_smallest_budget_is_a_threshold_and_holds_for_every_use(isa, trainable):
    model = deep_cnn(layers=4)
    x, y = labelled(model, 21)
    options = {"trainable": trainable, "batch_size": 8, "optimizer": circlet.SGD(0.1, 0.9)}
    free = circlet.Trainer(model, **options)
    smallest = free.plan.smallest_bytes
    with pytest.raises(circlet.BudgetError, match=f"smallest that works is {smallest:,}") as caught:
        circlet.Trainer(model, memory=smallest - 1, **options)
    assert caught.value.smallest_bytes == smallest

    tight = circlet.Trainer(model, memory=smallest, **options)
    for use in [
        lambda trainer: trainer.fit(x, y, 1, (x, y))["val_loss"],
        lambda trainer: trainer.step(x[:3], np.eye(5)[y[:3]]),
        lambda trainer: trainer.predict(x[:1])[0],
        lambda trainer: trainer.step(x, y),
        lambda trainer: trainer.predict(x[:1])[0],
    ]:
        assert_close(use(tight), use(free), 1e-4)
        assert held_bytes(tight) <= smallest
        assert tight._runner.engine.arena.workspace.size == tight.plan.workspace_bytes


@pytest.mark.slow
def test_less_memory_costs_more_work_only_when_it_must():
    model = deep_cnn()
    free = circlet.plan(model, batch_size=8, threads=2)
    assert circlet.plan(model, batch_size=8, threads=2, memory=free.ram_bytes) == free
    budgets = np.geomspace(free.smallest_bytes + 1, free.ram_bytes, 6).astype(int)
    plans = [circlet.plan(model, batch_size=8, threads=2, memory=size) for size in budgets]
    assert all(plan.ram_bytes <= size for plan, size in zip(plans, budgets, strict=True))
    assert plans[0].repeated_flops > 0 and plans[-2].repeated_flops == 0
    # Without recomputing, one sample's eight feature maps would all be alive.
    assert plans[0].activation_bytes < 5 * 12 * 12 * 16 * 4


def test_the_parts_of_a_plan_are_what_arithmetic_says():
    model = mlp(features=100, outputs=7)
    plan = circlet.plan(model, loss="mse", batch_size=1, threads=1)
    weights = 100 * 9 + 9 + 9 * 7 + 7
    assert (plan.weight_bytes, plan.optimizer_bytes) == (4 * weights, 8 * weights)
    assert plan.gradient_bytes == 4 * weights
    assert plan.activation_bytes >= 4 * 100
    assert plan.lower_bound_bytes <= plan.arena_bytes <= 1.05 * plan.lower_bound_bytes
    assert plan.layers[0].name in {"optimizer", "fully_connected0"}
    first = next(layer for layer in plan.layers if layer.name == "fully_connected0")
    assert first.flops == pytest.approx(2 * 2 * 100 * 9, rel=0.05)
    assert plan == circlet.Trainer(model, loss="mse", batch_size=1, threads=1).plan


def test_frozen_layers_keep_one_bit_per_activation_and_one_byte_per_pooled_value():
    plans = [
        circlet.plan(deep_cnn(layers, size=32), trainable="bias", batch_size=1, threads=1)
        for layers in (4, 8)
    ]
    per_layer = (plans[1].activation_bytes - plans[0].activation_bytes) / 4
    assert per_layer == 32 * 32 * 16 / 8
    x, y = labelled(deep_cnn(), 2)
    kernels = {row.kernel for row in circlet.Trainer(deep_cnn()).profile(x, y, steps=1)}
    assert {"max_pool_choice", "max_pool_route"} <= kernels and "max_pool_gradient" not in kernels


@pytest.mark.slow
@on_every_isa
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_narrow_frozen_weights_are_widened_when_wanted_and_not_kept(isa, dtype):
    net = Net()
    x = net.input(1, 6, 6, 24)
    for index in range(6):
        shape, axis = [((24, 3, 3, 24), 0), ((1, 3, 3, 24), 3)][index % 2]
        values = net.rng.normal(0, 0.1, shape)
        values.flat[:3] = [1e-6, -3e-7, 0]  # subnormal in float16
        stored = net.constant(values * (1 if dtype is np.float16 else 200), dtype)
        if dtype is np.int8:
            scales = net.rng.uniform(0.003, 0.006, 24).astype(np.float32)
            stored.quantization = circlet.ir.Quantization(scales, net.rng.integers(-3, 4, 24), axis)
        op = "DEPTHWISE_CONV_2D" if index % 2 else "CONV_2D"
        x = net.op(op, x, net.op("DEQUANTIZE", stored), net.weight(24), activation="RELU")
    model = net.model(x)
    options = {"loss": "mse", "trainable": "bias", "optimizer": circlet.SGD(1.0), "batch_size": 2}
    free = circlet.Trainer(model, **options)
    tight = circlet.Trainer(model, memory=free.plan.smallest_bytes, **options)
    assert tight.plan.prepared_bytes == 0 < free.plan.prepared_bytes
    x, y = random_batch([*model.inputs, *model.outputs], 2)
    assert_close(tight.step(x, y), np.mean((Float64Model(model).run([x])[0] - y) ** 2))
    free.step(x, y)
    for name, weight in tight.get_weights().items():
        assert_close(weight, free.get_weights()[name])


@on_every_isa
@pytest.mark.parametrize("optimizer", [circlet.SGD(0.05, 0.9), circlet.AdamW(1e-2)])
def test_a_fused_update_gives_the_same_training_without_holding_all_gradients(isa, optimizer):
    model = deep_cnn()
    x, y = labelled(model, 6)
    plain = circlet.Trainer(model, optimizer=optimizer, batch_size=1)
    fused = circlet.Trainer(model, optimizer=optimizer, fused_update=True)
    assert fused.plan.gradient_bytes < plain.plan.gradient_bytes / 4
    assert_close(fused.fit(x, y, 1)["loss"], plain.fit(x, y, 1)["loss"], 1e-4)
    assert fused.get_optimizer_state()["step"] == 6
    for name, weight in fused.get_weights().items():
        assert_close(weight, plain.get_weights()[name], 1e-3)


def test_a_fused_update_writes_nothing_after_bad_input_and_never_a_nan():
    net = Net()
    hidden = net.op("SQRT", net.dense(net.input(1, 4), 3, bias=False, activation="RELU"))
    model = net.model(net.dense(net.op("SQRT", net.op("SQUARE", hidden)), 2))
    trainer = circlet.Trainer(model, loss="mse", optimizer="sgd", fused_update=True)
    before, x, y = trainer.get_weights(), np.ones((1, 4), np.float32), np.ones((1, 2), np.float32)
    with pytest.raises(circlet.DataError, match="NaN"):
        trainer.step(x * np.nan, y)
    with pytest.raises(circlet.NumericalError, match=r"the loss is .* no weight was changed"):
        trainer.step(x, y * 1e30)
    with pytest.raises(circlet.DataError, match="one sample, not 2"):
        trainer.step(np.r_[x, x], np.r_[y, y])
    assert_same_weights(trainer.get_weights(), before)

    net = Net()
    model = net.model(net.dense(net.op("SQRT", net.dense(net.input(1, 4), 3, bias=False)), 2))
    trainer = circlet.Trainer(model, loss="mse", optimizer="sgd", fused_update=True)
    with pytest.raises(circlet.NumericalError, match="later layers may be updated already"):
        trainer.step(0 * x, y)  # the root's slope at 0 is infinite
    assert all(np.isfinite(weight).all() for weight in trainer.get_weights().values())
    with pytest.raises(circlet.SettingsError, match="batch size of 1, not 4"):
        circlet.Trainer(model, fused_update=True, batch_size=4)


@pytest.mark.slow
def test_the_advice_of_a_budget_error_is_true():
    model = deep_cnn()
    memory = int(0.7 * circlet.plan(model).smallest_bytes)
    with pytest.raises(circlet.BudgetError, match="optimizer='sgd', or with trainable='last:4"):
        circlet.Trainer(model, memory=memory)
    assert circlet.plan(model, memory=memory, optimizer="sgd").ram_bytes <= memory
    assert circlet.plan(model, memory=memory, trainable="last:4").ram_bytes <= memory
    with pytest.raises(circlet.BudgetError, match="Neither freezing"):
        circlet.Trainer(model, memory=100)


def test_labels_that_choose_the_loss_meet_the_budget_before_anything_changes():
    trainer = circlet.Trainer(mlp(), memory=500)
    with pytest.raises(circlet.BudgetError, match="smallest that works"):
        trainer.fit(*labelled(mlp(), 4))


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (7, 7),
        ("7", 7),
        ("256KiB", 1 << 18),
        ("256 kb", 1 << 18),
        ("1.75MiB", 7 << 18),
        ("1G", 1 << 30),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1", "0", "1,5MiB", "1TB", True, 0, np.nan, [1]])
def test_bad_sizes(text):
    with pytest.raises(circlet.SettingsError, match="memory must be"):
        circlet.Trainer(cnn(), memory=text)


@pytest.mark.slow
def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circlet.save(deep_cnn(), "a.tflite")
    np.savez("a.npz", **dict(zip("xy", labelled(deep_cnn(), 4), strict=True)))
    flags = ("--optimizer", "sgd", "--fused-update", "--classes", 7, "--memory", "128KiB")
    plan = run_json("plan", "a.tflite", *flags, "--plot", "a.svg")
    assert plan["smallest_bytes"] <= plan["arena_bytes"] <= 128 * 1024
    parts = ("weight", "optimizer", "gradient", "activation", "scratch")
    assert sum(plan[f"{part}_bytes"] for part in parts) == plan["arena_bytes"]
    assert f"An arena of {plan['arena_bytes']:,} bytes" in (tmp_path / "a.svg").read_text()
    assert f"{plan['arena_bytes']:,} B" in run("plan", "a.tflite", *flags).stdout
    trained = run("train", "a.tflite", "a.npz", "-o", "b.tflite", *flags).stdout
    assert f"an arena of {plan['arena_bytes'] / 1024:.1f} KiB" in trained
    assert "smallest that works" in run("plan", "a.tflite", "--memory", "9k", status=1).stderr


def test_the_smallest_budget_covers_outputs_that_training_never_holds_together():
    net = Net()
    x = net.input(1, 4)
    model = net.model(net.dense(x, 4), *(net.dense(x, 500) for _ in range(3)))
    options = {"loss": "mse", "trainable": "layer:1", "optimizer": "sgd"}
    trainer = circlet.Trainer(
        model, memory=circlet.plan(model, **options).smallest_bytes, **options
    )
    x, y = random_batch(model.inputs, 3), random_batch(model.outputs, 3)
    assert trainer.fit(x, y, 1, (x, y))["val_loss"] == [trainer.evaluate(x, y)["loss"]]
    assert len(trainer.predict(x)) == 4 and held_bytes(trainer) <= trainer.settings.memory


def of_any_length():
    net = Net()
    x = net.input(1, 1, 8, unknown_axes=(1,))
    for units in (32, 32, 3):
        x = net.dense(x, units, keep_num_dims=True, activation="TANH")
    return net.model(net.op("SOFTMAX", net.op("MEAN", x, net.ints([1]))))


@pytest.mark.slow
def test_a_plan_never_guesses_a_size_and_auto_plans_for_the_largest():
    model, y = of_any_length(), np.arange(3)
    short, long = np.ones((3, 2, 8)), np.ones((3, 200, 8))
    with pytest.raises(circlet.SettingsError, match="input_shapes="):
        circlet.plan(model)
    bounded = circlet.plan(model, input_shapes={"x0": (1, 200, 8)})
    assert circlet.plan(model, data=(long, y)) == bounded != circlet.plan(model, data=(short, y))
    options = {"input_shapes": {"x0": (1, 200, 8)}, "memory": bounded.smallest_bytes - 1}
    trainer = circlet.Trainer(model, trainable="auto", **options)
    with pytest.raises(circlet.DataError, match="validation"):
        trainer.fit(short, y, 1, (short, y + 9))
    assert trainer.settings.trainable == "auto"
    trainer.step(short, y)
    trainer.step(long, y)
    assert held_bytes(trainer) <= options["memory"]


@pytest.mark.slow
def test_auto_uses_a_tiny_budget_to_the_full():
    model = mlp(last="SOFTMAX")
    data = labelled(model, 16)
    for trainable in ("all", "last:1@bias"):
        expected = circlet.plan(model, trainable=trainable)
        chosen = circlet.plan(model, trainable="auto", memory=expected.smallest_bytes, data=data)
        assert chosen.weight_bytes == expected.weight_bytes
