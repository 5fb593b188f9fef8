"""Training some channels, LoRA, and choosing what to train."""

import struct

import numpy as np
import pytest

import circlet
from circlet.ir.storage import real_values
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import Float64Model, assert_close, assert_same_weights, run_litert


def mixed():
    """A strided, a depthwise, a strided pointwise and a dense layer; two store their weights
    transposed, as ONNX does."""
    net = Net()
    x = net.conv(net.input(1, 8, 8, 3), 12, stride=(2, 2), activation="RELU")
    filters = net.op("TRANSPOSE", net.weight(12, 1, 3, 3), net.ints([1, 2, 3, 0]))
    x = net.op("DEPTHWISE_CONV_2D", x, filters, net.weight(12), activation="RELU6")
    x = net.conv(x, 20, taps=(1, 1), stride=(2, 1), activation="RELU")
    weights = net.op("TRANSPOSE", net.weight(160, 9, fan_in=160), net.ints([1, 0]))
    return net.model(net.op("FULLY_CONNECTED", x, weights, net.weight(9)))


def exact_gradients(model, x, y):
    exact = Float64Model(model)
    error = exact.run([x])[0] - y
    return exact.vjp([x], [2 * error / error.size])


@pytest.mark.parametrize(("share", "start", "stop"), [("0.5", 0, 0.5), ("0.25-0.75", 0.25, 0.75)])
def test_a_share_of_the_channels_gets_its_part_of_the_true_gradient(isa, share, start, stop):
    model = mixed()
    x, y = random_batch([*model.inputs, *model.outputs], 3)
    gradients = exact_gradients(model, x, y)
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(1.0), trainable=f"all@{share}")
    trainer.step(x, y)
    for name, tensor in model.parameters.items():
        moved = gradients[name].copy()
        if tensor.rank > 1:
            channels = np.moveaxis(moved, 1 if tensor.rank == 2 else 0, 0)
            channels[: int(start * len(channels))] = channels[int(stop * len(channels)) :] = 0
        trained = trainer.model.parameters[name].data
        assert_close(trained, tensor.data - moved)
        np.testing.assert_array_equal(trained[moved == 0], tensor.data[moved == 0])


def test_what_is_not_trained_costs_no_gradient_or_state_or_copy():
    net = Net()
    model = net.model(net.dense(net.input(1, 512), 256))
    options = {"loss": "mse", "batch_size": 1, "threads": 1}
    plan = circlet.plan(model, trainable="all@0.25", **options)
    assert plan.weight_bytes == plan.gradient_bytes == 4 * (64 * 512 + 256)
    assert plan.constant_bytes + plan.prepared_bytes == pytest.approx(4 * 192 * 512, rel=0.01)
    assert plan.smallest_bytes < 4 * plan.weight_bytes + 8192
    assert plan.flops < 0.4 * circlet.plan(model, **options).flops


def test_lora_follows_the_chain_rule_and_is_merged_into_the_file(tmp_path):
    model = mixed()
    x, y = random_batch([*model.inputs, *model.outputs], 3)
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(0.5), trainable="lora:2")
    assert_close(trainer.predict(x)[0], Float64Model(model).run([x])[0])
    trainer.step(x, y)
    before, gradients = trainer.get_weights(), exact_gradients(trainer.model, x, y)
    trainer.step(x, y)
    after = trainer.get_weights()
    assert len(after) == 4
    for name in {key.rpartition("/")[0] for key in after}:
        a, b = before[f"{name}/lora_a"], before[f"{name}/lora_b"]
        whole = gradients[name].T if gradients[name].ndim == 2 else gradients[name][:, 0, 0]
        assert_close(a - after[f"{name}/lora_a"], 0.5 * b.T @ whole, 1e-3)
        assert_close(b - after[f"{name}/lora_b"], 0.5 * whole @ a.T, 1e-4)

    circlet.save(model, tmp_path / "a.tflite")
    circlet.save(trainer.model, tmp_path / "b.tflite")
    assert (tmp_path / "a.tflite").stat().st_size == (tmp_path / "b.tflite").stat().st_size
    assert_close(run_litert(tmp_path / "b.tflite", [x])[0], trainer.predict(x)[0])


def test_lora_trains_a_new_head_whole():
    model = circlet.replace_head(mlp(features=40), 30)
    names = list(circlet.Trainer(model, trainable="lora:2").get_weights())
    assert names == ["c0/lora_a", "c0/lora_b", "c2", "c3"]


@pytest.mark.parametrize("trainable", ["all@0.5-1", "lora:2,bias"])
def test_checkpoints_resume_to_the_same_bits(trainable, tmp_path):
    x, y = labelled(mixed(), 8)
    first, second = (circlet.Trainer(mixed(), trainable=trainable) for _ in range(2))
    first.step(x, y)
    first.save_checkpoint(tmp_path / "a")
    second.load_checkpoint(tmp_path / "a")
    assert first.step(x, y) == second.step(x, y)
    assert_same_weights(first.get_weights(), second.get_weights())
    with pytest.raises(circlet.CheckpointError, match="whole weights"):
        first.save_checkpoint(tmp_path / "b", "onert-micro")


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        ("layer:2", ["c2", "c3"]),
        ("all,layer:1@frozen,last:1@bias", ["c2", "c3", "c6"]),
        ("c0@0.25", ["c0[0:2]", "c1"]),
        ({"last:1": 0.5, 0: "bias"}, ["c1", "c5[0:2]", "c6"]),
        ("last:1,lora:1", ["c5", "c6"]),
        ("layer:1@0.01", ["c0[0:1]", "c1"]),
    ],
)
def test_terms(trainable, expected):
    assert list(circlet.Trainer(cnn(), trainable=trainable).get_weights()) == expected


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        ("all@2", "after @ comes"),
        ("all@0.5-0.5", "after @ comes"),
        ("all@half", "after @ comes"),
        ("all@frozen", "would train nothing"),
        ("lora:0", "rank of at least 1"),
        ("layer:1@lora:2", "no dense or 1x1"),
        ("layer:9", "from 1 to 3"),
        ("op:99@bias", "operator 99"),
        ("auto", "needs memory"),
    ],
)
def test_bad_terms(trainable, message):
    with pytest.raises(circlet.SettingsError, match=message):
        circlet.Trainer(cnn(), trainable=trainable)


def test_onert_micros_training_config(tmp_path):
    path, content = (
        tmp_path / "config.bin",
        struct.pack("<HBBI4H4B", 29, 1, 0, 4, 5, 0, 1, 2, 3, 2, 1, 0),
    )
    path.write_bytes(content)
    for trainable in (path, str(path)):
        names = list(circlet.Trainer(cnn(), trainable=trainable).get_weights())
        assert names == ["c0[0:4]", "c1", "c3", "c5[2:4]", "c6"]
    for damaged in (b"", content[:-1], content + b"\0", b"\1" + content[1:], content[:-1] + b"\4"):
        path.write_bytes(damaged)
        with pytest.raises(circlet.SettingsError, match=r"config\.bin"):
            circlet.Trainer(cnn(), trainable=path)


def shifted_task():
    """A model, and data that it would get right but for the last quarter of its second layer."""
    net = Net()
    x = net.input(1, 48)
    for _ in range(3):
        x = net.op("TANH", net.dense(x, 48))
    teacher = net.model(net.op("ADD", net.op("SQUARE", x), x))
    second = list(teacher.parameters.values())[2]
    spoilt = real_values(second).copy()
    spoilt[36:] = 0
    (x,) = random_batch(teacher.inputs, 512)
    return teacher.with_weights({second: spoilt}), x, circlet.Session(teacher).run(x)[0]


def test_auto_finds_the_weights_that_matter_and_keeps_its_choice(tmp_path, caplog):
    model, x, y = shifted_task()
    options = {"loss": "mse", "trainable": "auto", "optimizer": circlet.SGD(0.1, 0.9)}
    trainer = circlet.Trainer(model, **options | {"memory": "56KiB"})
    with pytest.raises(circlet.SettingsError, match="has seen none yet"):
        _ = trainer.plan
    with caplog.at_level("INFO"):
        trainer.fit(x, y, 1, checkpoint=tmp_path)
    spoilt, head = (term for term in trainer.settings.trainable if "@bias" not in term)
    assert spoilt.startswith("layer:2@0.") and spoilt.endswith("-1") and head == "layer:3"
    assert spoilt in caplog.text
    assert trainer.plan.ram_bytes <= 56 * 1024
    assert trainer.plan == circlet.plan(model, data=(x, y), **options | {"memory": "56KiB"})

    resumed = circlet.Trainer(model, **options | {"memory": "1MiB"})
    resumed.load_checkpoint(tmp_path)
    assert_same_weights(resumed.get_weights(), trainer.get_weights())
    roomy = circlet.Trainer(model, **options | {"memory": "1MiB"})
    roomy.step(x, y)
    assert list(roomy.get_weights()) == list(model.parameters)
    with pytest.raises(circlet.BudgetError):
        circlet.Trainer(model, **options | {"memory": 300}).step(x, y)
