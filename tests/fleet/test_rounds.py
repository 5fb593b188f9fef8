"""What a fleet computes, and what travels."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp import strategy as stock
from safetensors import safe_open

import circlet
from circlet.fleet import make_server_app
from support.fleet import FULL_BATCH, Fleet, assert_near, central_step, weights_of
from support.net import labelled, mlp
from support.onnx_models import build, run_onnxruntime
from support.oracles import assert_same_weights, litert, run_litert
from support.quantized import quantize, random_steps


def arrays_of(message, record="arrays"):
    return {name: array.numpy() for name, array in message.content[record].items()}


def carries_model(message):
    return "circlet.files" in message.content


def test_a_round_of_full_batch_sgd_is_one_central_step(tmp_path):
    fleet = Fleet(tmp_path)
    parts, first = fleet.add_random(5, 40, 17), weights_of(fleet.model)
    result = fleet.run(**FULL_BATCH)
    assert_near(result, central_step(first, parts, FULL_BATCH["lr"]))
    assert all(np.abs(result[name] - first[name]).max() > 1e-2 for name in first)


def test_an_ignored_label_counts_for_nothing(tmp_path):
    fleet = Fleet(tmp_path)
    parts = [labelled(fleet.model, size, size) for size in (9, 20)]
    for x, y in parts:
        fleet.add(np.concatenate([x, x[:4]]), np.concatenate([y, np.full(4, 255)]))
    expected = central_step(weights_of(fleet.model), parts, FULL_BATCH["lr"])
    assert_near(fleet.run(ignore_label=255, **FULL_BATCH), expected)


def test_the_model_travels_once_and_then_only_what_trains(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.add_random(8, 8)
    result = fleet.run(rounds=2, trainable="last:1", classes=7)
    assert list(map(carries_model, fleet.sent)) == [True, True, False, False]
    for message in fleet.sent + fleet.received:
        assert [array.shape for array in arrays_of(message).values()] == [(7, 9), (7,)]
    np.testing.assert_array_equal(result["c0"], weights_of(fleet.model)["c0"])
    assert run_litert(fleet.output, [np.ones((1, 6))])[0].shape == (1, 7)


@pytest.mark.parametrize("head", [{"classes": 6, "keep_classes": True}, {"add_head": 6}])
def test_other_new_heads(tmp_path, head):
    fleet = Fleet(tmp_path, mlp())
    x, _ = labelled(fleet.model, 8)
    fleet.add(x, np.full(8, 5))
    fleet.run(trainable="last:1", lr=0.3, local_epochs=20, **head)
    assert run_litert(fleet.output, [x])[0].argmax(1).tolist() == [5] * 8


def named_tables(fleet, names):
    """Two devices with tables in other forms and other classes. Returns the samples, as indices."""
    x, _ = labelled(fleet.model, 12)
    parts = [(x[:6], np.array([0, 1] * 3)), (x[6:], np.array([1, 2, 3] * 2))]
    for (rows, labels), mark in zip(parts, ",;", strict=True):
        fleet.add(rows, labels, label="first")
        path = fleet.folder / f"{len(fleet.devices)}.csv"
        lines = [[names[y], *map(str, 4 * row)] for row, y in zip(rows, labels, strict=True)]
        path.write_text("\n".join(map(mark.join, lines)))
        fleet.devices[len(fleet.devices)].node_config["data"] = str(path)
    return parts


def test_devices_share_the_order_of_classes_and_the_scaling(tmp_path):
    fleet, names = Fleet(tmp_path), ["up", "down", "left", "right"]
    parts = named_tables(fleet, names)
    result = fleet.run(class_names=",".join(names), scale="1/4", **FULL_BATCH)
    assert_near(result, central_step(weights_of(fleet.model), parts, 0.5))
    card = circlet.load(fleet.output).card
    assert (card.class_names, card.input(0).scaling.scale) == (tuple(names), (0.25,))


def test_devices_do_not_guess_the_order_of_classes(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.add(labelled(fleet.model, 4)[0], np.array(["up", "down", "left", "right"]))
    with pytest.raises(circlet.CircletError, match="list all classes in the run config"):
        fleet.run()


def test_devices_that_restart_or_join_late_get_the_model_within_the_round(tmp_path):
    fleet = Fleet(tmp_path)
    early, late = fleet.add_random(9), labelled(fleet.model, 20, seed=5)

    def after_first_reply(node, reply):
        if len(fleet.devices) == 1:
            fleet.devices[1].state.clear()
            fleet.add(*late)
        return reply

    fleet.tamper = after_first_reply
    expected = central_step(weights_of(fleet.model), early, 0.5)
    assert_near(fleet.run(rounds=2, **FULL_BATCH), central_step(expected, [*early, late], 0.5))


def test_a_device_keeps_its_moments_until_a_new_run_starts(tmp_path):
    fleet = Fleet(tmp_path)
    ((x, y),) = fleet.add_random(12)
    alone = circlet.Trainer(fleet.model, optimizer=circlet.Adam(0.05))
    alone.fit(x, y, epochs=2)
    for run in ("first", "second"):
        result = fleet.run(rounds=2, lr=0.05, checkpoint=str(tmp_path / run))
        assert_near(result, alone.get_weights())


def test_a_run_knows_its_start_by_the_onnx_files_own_tensors(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "v1-kinds" / "cnn.onnx"
    fleet = Fleet(tmp_path, circlet.load(stored), "model.onnx")
    fleet.add_random(4)
    fleet.run(loss="cross_entropy")
    with safe_open(next(fleet.checkpoints.glob("checkpoint-*")), "numpy") as file:
        record = json.loads(file.metadata()["circlet_checkpoint"])
    tensors = sorted(onnx.load(stored).graph.initializer, key=lambda tensor: tensor.name)
    values = b"".join(onnx.numpy_helper.to_array(tensor).tobytes() for tensor in tensors)
    assert record["settings"]["fleet_start"] == hashlib.sha256(values).hexdigest()


def test_a_resumed_run_may_change_the_optimizer(tmp_path):
    fleet = Fleet(tmp_path)
    parts = fleet.add_random(12)
    after_adam = fleet.run()
    result = fleet.run(rounds=2, checkpoint=str(fleet.checkpoints), **FULL_BATCH)
    assert_near(result, central_step(after_adam, parts, 0.5))


def test_shuffling_differs_by_round_and_seed_but_repeats(tmp_path):
    def two_replies(name, **config):
        """Round 1 is made to change nothing, so round 2 differs from it only in its order."""

        def undo(node, reply):
            reply.content["arrays"] = fleet.sent[0].content["arrays"]
            return reply

        fleet.tamper = undo
        fleet.run(rounds=2, optimizer="sgd", batch_size=2, lr=0.3, checkpoint=name, **config)
        return [arrays_of(reply)["c0"] for reply in fleet.received[-2:]]

    fleet = Fleet(tmp_path)
    fleet.add_random(16)
    first, second = two_replies(str(tmp_path / "a"))
    assert np.abs(first - second).max() > 1e-3
    np.testing.assert_array_equal(two_replies(str(tmp_path / "b")), [first, second])
    assert np.abs(two_replies(str(tmp_path / "c"), seed=1)[0] - first).max() > 1e-3


def test_the_order_of_devices_does_not_change_a_bit(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.add_random(5, 11, 23)
    forward = fleet.run()
    fleet.devices = dict(zip(fleet.devices, reversed(fleet.devices.values()), strict=True))
    assert_same_weights(fleet.run(checkpoint=str(tmp_path / "again")), forward)


def test_lora_averages_each_factor_and_merges_them(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.add_random(10, 30)
    result = fleet.run(trainable="lora:1", lr=0.1, local_epochs=3)
    one, two = map(arrays_of, fleet.received)
    a, b = (0.25 * one[name] + 0.75 * two[name] for name in ("c0/lora_a", "c0/lora_b"))
    change = result["c0"] - weights_of(fleet.model)["c0"]
    assert np.abs(change).max() > 1e-2
    np.testing.assert_allclose(change, b.reshape(9, 1) @ a.reshape(1, 6), atol=1e-6)


def test_int8_ranges_travel_and_the_file_gets_their_median(tmp_path):
    fleet = Fleet(tmp_path, quantize(mlp()))
    for seed in range(3):
        fleet.add(random_steps(fleet.model.inputs, 16, seed)[0], np.full(16, seed))
    fleet.run(rounds=2, lr=0.1, local_epochs=4, strategy="FedAdam")
    sent = [arrays_of(message, "ranges")["ranges"] for message in fleet.sent]
    back = [arrays_of(message, "ranges")["ranges"] for message in fleet.received]
    np.testing.assert_array_equal(sent[3], np.sort(back[:3], axis=0)[1])
    assert {array.dtype for array in arrays_of(fleet.sent[3]).values()} == {np.dtype("float32")}

    before, after = (litert(path).get_output_details()[0] for path in (fleet.source, fleet.output))
    assert after["dtype"] == np.int8
    span = np.sort(back[3:], axis=0)[1][-1].sum()
    assert after["quantization"][0] == pytest.approx(span / 255, rel=1e-2)
    assert after["quantization"][0] > 1.1 * before["quantization"][0]


def test_a_device_starts_from_the_servers_ranges(tmp_path):
    fleet = Fleet(tmp_path, quantize(mlp()))
    fleet.add(random_steps(fleet.model.inputs, 4)[0], np.arange(4))

    def widen(node, reply):
        reply.content["ranges"]["ranges"] = Array(wide)
        return reply

    wide, fleet.tamper = np.full((2, 2), 1000, np.float32), widen
    fleet.run(rounds=2)
    np.testing.assert_array_equal(arrays_of(fleet.received[1], "ranges")["ranges"], wide)


@pytest.mark.parametrize("is_external", [False, True])
def test_an_onnx_model_comes_back_as_onnx(tmp_path, is_external):
    text = "(float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }"
    proto = build(text, w=np.zeros((3, 2), np.float32))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=is_external, size_threshold=0)
    fleet = Fleet(tmp_path, name="model.onnx")
    x, y = np.eye(3, dtype=np.float32), np.float32([[1, 2], [3, 4], [5, 6]])
    fleet.add(x[:1], y[:1])
    fleet.add(x[1:], y[1:])
    fleet.run(optimizer="sgd", lr=3.0)  # the gradient is -2y / 6, so this lands on y
    np.testing.assert_allclose(run_onnxruntime(fleet.output, x)[0], y, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "start", "magic"), [("model.circle", 4, b"CIR0"), ("model.zip", 0, b"PK\3\4")]
)
def test_other_containers_keep_their_format(tmp_path, name, start, magic):
    fleet = Fleet(tmp_path, name=name)
    parts = fleet.add_random(6)
    assert_near(fleet.run(**FULL_BATCH), central_step(weights_of(fleet.model), parts, 0.5))
    assert fleet.output.read_bytes()[start : start + 4] == magic


@pytest.mark.parametrize(
    ("app", "config"),
    [
        (make_server_app(), {"strategy": "fedmedian"}),
        (make_server_app(), {"strategy": "FedTrimmedAvg", "strategy_options.beta": 0.4}),
        (make_server_app("FedMedian"), {"strategy": "FedAvg"}),
        (make_server_app(stock.FedMedian(arrayrecord_key="own", fraction_evaluate=0.0)), {}),
    ],
)
def test_a_median_by_name_or_as_an_object(tmp_path, app, config):
    fleet = Fleet(tmp_path)
    first = weights_of(fleet.model)
    steps = [central_step(first, [part], 0.5) for part in fleet.add_random(4, 9, 30)]
    expected = {name: np.median([step[name] for step in steps], axis=0) for name in first}
    assert_near(fleet.run(app, **FULL_BATCH, **config), expected)


def test_a_server_rate_pairs_tensors_by_name_whatever_their_order(tmp_path):
    def reverse(node, reply):
        arrays = reply.content["arrays"]
        reply.content["arrays"] = ArrayRecord(dict(reversed(list(arrays.items()))))
        return reply

    fleet = Fleet(tmp_path)
    parts, fleet.tamper = fleet.add_random(7), reverse
    options = {"strategy": "FedAvgM", "strategy_options.server_learning_rate": 2}
    assert_near(fleet.run(**FULL_BATCH, **options), central_step(weights_of(fleet.model), parts, 1))


@pytest.mark.parametrize("rate", [1e-3, 0.5])
@pytest.mark.parametrize("strategy", ["FedAdam", "FedAdagrad", "FedYogi"])
def test_an_adaptive_step_is_about_as_long_as_the_devices_own(tmp_path, strategy, rate):
    fleet = Fleet(tmp_path)
    parts, first = fleet.add_random(20, 30), weights_of(fleet.model)
    result = fleet.run(strategy=strategy, **FULL_BATCH | {"lr": rate})
    ours, plain = (
        np.concatenate([np.ravel(weights[name] - first[name]) for name in first])
        for weights in (result, central_step(first, parts, rate))
    )
    assert 0.5 < np.linalg.norm(ours) / np.linalg.norm(plain) < 2
    assert np.corrcoef(ours, plain)[0, 1] > 0.8


def test_a_given_server_rate_keeps_flowers_other_defaults(tmp_path):
    fleet = Fleet(tmp_path)
    fleet.add_random(9, 9)
    by_name = fleet.run(rounds=2, strategy="FedAdam", **{"strategy_options.eta": 0.02})
    assert_same_weights(fleet.run(make_server_app(stock.FedAdam(eta=0.02)), rounds=2), by_name)


def test_multikrum_drops_only_as_many_as_may_be_malicious(tmp_path):
    def spoil(node, reply):
        if node == 4:
            reply.content["arrays"]["c1"] = Array(np.full(9, 50, np.float32))
        return reply

    fleet = Fleet(tmp_path)
    parts, fleet.tamper = fleet.add_random(5, 6, 7, 8), spoil
    options = {"strategy": "MultiKrum", "strategy_options.num_malicious_nodes": 1}
    expected = central_step(weights_of(fleet.model), parts[:3], 0.5)
    assert_near(fleet.run(**options, **FULL_BATCH), expected)


def test_devices_score_the_new_model_if_asked(tmp_path):
    scores = []

    class Recording(stock.FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            scores.append(super().aggregate_evaluate(server_round, replies))

    fleet = Fleet(tmp_path)
    x, y = map(np.concatenate, zip(*fleet.add_random(10, 30), strict=True))
    fleet.run(make_server_app(Recording()), **FULL_BATCH)
    (odds,) = run_litert(fleet.output, [x])
    expected = {
        "loss": -np.log(odds[range(40), y]).mean(),
        "accuracy": np.mean(odds.argmax(1) == y),
    }
    assert [dict(each) for each in scores] == [pytest.approx(expected, abs=1e-5)]


def test_flower_is_needed_only_by_the_fleet():
    code = (
        "import sys; sys.modules['flwr'] = None; import circlet; print('ok'); import circlet.fleet"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "ok\n"
    assert "pip install 'circlet[fleet]'" in result.stderr
