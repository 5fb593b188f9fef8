"""Bad replies, bad settings, lost devices and restarted servers."""

import contextlib
import shutil

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message
from flwr.serverapp import strategy as stock

import circlet
from circlet.fleet import make_server_app
from circlet.fleet.protocol import Failure
from support.fleet import FULL_BATCH, Fleet, assert_near, central_step, interrupt, weights_of
from support.net import labelled, mlp
from support.oracles import assert_same_weights
from support.paths import STORED
from support.quantized import quantize, random_steps


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path)


def spoil(record, name, value):
    """Sets an entry in the replies of device 2, or for None removes it."""

    def tamper(node, reply):
        if node == 2 and value is None:
            del reply.content[record][name]
        elif node == 2:
            reply.content[record][name] = Array(value) if isinstance(value, np.ndarray) else value
        return reply

    return tamper


BAD_REPLIES = [
    (spoil("arrays", "c1", None), "lacks 'c1'"),
    (spoil("arrays", "other", np.zeros(9, np.float32)), "holds 'other'"),
    (spoil("arrays", "c1", np.zeros(1, np.float32)), "shape (1,), not (9,)"),
    (spoil("arrays", "c1", np.zeros(9)), "float64, not float32"),
    (spoil("arrays", "c1", np.full(9, np.nan, np.float32)), "not finite"),
    (spoil("arrays", "c1", np.full(9, np.inf, np.float32)), "not finite"),
    (spoil("arrays", "c1", Array("float32", (9,), "numpy.ndarray", b"cut")), "not a readable"),
    (spoil("metrics", "num-examples", None), "lacks num-examples"),
    *(
        (spoil("metrics", "num-examples", count), f"num-examples is {count}")
        for count in (0, -3, 10**12, 2.5, [4])
    ),
    (spoil("metrics", "loss", float("nan")), "metric 'loss'"),
    (lambda node, reply: None if node == 2 else reply, "no reply within"),
]


@pytest.mark.parametrize(("tamper", "cause"), BAD_REPLIES, ids=[row[1] for row in BAD_REPLIES])
def test_a_bad_reply_is_left_out_and_logged(fleet, caplog, tamper, cause):
    good, _ = fleet.add_random(6, 9)
    fleet.tamper = tamper
    assert_near(fleet.run(**FULL_BATCH), central_step(weights_of(fleet.model), [good], 0.5))
    (line,) = [line for line in caplog.messages if line.startswith("Left out")]
    assert "device 2" in line and cause in line


def test_a_negative_range_is_left_out(tmp_path, caplog):
    fleet = Fleet(tmp_path, quantize(mlp()))
    for _ in range(2):
        fleet.add(random_steps(fleet.model.inputs, 4)[0], np.arange(4))
    fleet.tamper = spoil("ranges", "ranges", np.full((2, 2), -1, np.float32))
    fleet.run()
    assert "device 2: it holds a negative activation range" in caplog.text


def test_an_extra_metric_does_no_harm(fleet):
    parts = fleet.add_random(6, 9)
    fleet.tamper = spoil("metrics", "battery", 0.5)
    assert_near(fleet.run(**FULL_BATCH), central_step(weights_of(fleet.model), parts, 0.5))


def test_the_superlinks_word_on_a_dead_device_names_that_device(fleet, caplog):
    def dead(node, reply):
        if node == 2:
            reply = Message(Error(5, "Node Unavailable"), reply_to=fleet.sent[-1])
            reply.metadata.__dict__["_src_node_id"] = 1
            del fleet.devices[2]
        return reply

    parts, fleet.tamper = fleet.add_random(6, 9), dead
    expected = central_step(weights_of(fleet.model), parts[:1], 0.5)
    result = fleet.run(rounds=2, min_devices=2, **FULL_BATCH)
    assert_near(result, central_step(expected, parts[:1], 0.5))
    assert "Left out device 2: Node Unavailable" in caplog.text


def test_a_device_that_leaves_during_sampling_stalls_nothing(fleet, monkeypatch):
    parts, answers = fleet.add_random(6, 9), iter([[1, 2], [1, 2]])
    monkeypatch.setattr(fleet, "get_node_ids", lambda: next(answers, [1]))
    fleet.tamper = lambda node, reply: reply if node == 1 else None
    result = fleet.run(timeout=0.5, **FULL_BATCH)
    assert_near(result, central_step(weights_of(fleet.model), parts[:1], 0.5))


def test_rounds_without_replies_change_nothing_and_do_not_count(fleet):
    (part,) = fleet.add_random(6)
    fleet.tamper = lambda node, reply: reply if len(fleet.received) in (3, 6) else None
    expected = central_step(weights_of(fleet.model), [part], 0.5)
    assert_near(fleet.run(rounds=2, **FULL_BATCH), central_step(expected, [part], 0.5))


@pytest.mark.parametrize(
    ("node_config", "cause"),
    [
        ({"data": "missing.npz"}, "cannot read its data"),
        ({"data": ""}, "its node config needs a path"),
        ({"memory": 100}, "budget"),
        ({"memory": "plenty"}, "its own memory"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_devices_failure_reaches_the_server_in_words(fleet, node_config, cause):
    fleet.add(np.zeros((2, 6)), np.arange(2), **node_config)
    with pytest.raises(circlet.CircletError, match=f"3 times in a row; device 1: .*{cause}"):
        fleet.run()
    assert not fleet.output.exists() and not list(fleet.checkpoints.iterdir())


def bad_cell(fleet, monkeypatch):
    path = fleet.folder / "secret.csv"
    path.write_text("1,2,3,4,5,6,0\n" * 3 + "1,2,secret,4,5,6,1\n")
    fleet.devices[2].node_config["data"] = str(path)


def bad_labels(fleet, monkeypatch):
    np.savez(
        fleet.devices[2].node_config["data"], x=np.ones((4, 6)), y=[f"secret{i}" for i in "abcd"]
    )


def bad_index(fleet, monkeypatch):
    np.savez(fleet.devices[2].node_config["data"], x=np.ones((2, 6)), y=[0, 31337])


def bug_in(name):
    def plant(fleet, monkeypatch):
        def fail(*arguments, **options):
            raise KeyError("secret")

        monkeypatch.setattr(f"circlet.fleet.client.{name}", fail)

    return plant


@pytest.mark.parametrize(
    "plant",
    [bad_cell, bad_labels, bad_index]
    + [
        bug_in(name)
        for name in ("read_data", "_payload_for", "without_blanks", "Trainer", "count_of")
    ],
)
def test_the_server_gets_a_fixed_sentence_and_the_details_stay(fleet, monkeypatch, caplog, plant):
    fleet.add_random(4, 4)
    plant(fleet, monkeypatch)
    with contextlib.suppress(circlet.CircletError):
        fleet.run()
    (reason,) = {reply.error.reason for reply in fleet.received if reply.has_error()}
    assert reason.removesuffix(" (the device's log has the details)") in [f.value for f in Failure]
    on_device = "".join(each.getMessage() for each in caplog.records if each.module == "client")
    assert ("31337" if plant is bad_index else "secret") in on_device.replace(str(fleet.folder), "")


def test_too_few_devices_end_the_wait(fleet):
    fleet.add_random(4)
    with pytest.raises(circlet.CircletError, match="too few devices: 1 connected"):
        fleet.run(min_devices=2, timeout=0.05)


@pytest.mark.parametrize(
    ("is_int8", "strategy"),
    [
        *((False, {"strategy": name}) for name in ("FedAvg", "FedAdam", "FedAdagrad", "FedYogi")),
        (False, {"strategy": "FedAvgM", "strategy_options.server_momentum": 0.9}),
        (False, {"app": make_server_app(stock.FedYogi(fraction_evaluate=0.0))}),
        (True, {"strategy": "FedAdam", "trainable": "all"}),
    ],
)
def test_a_restarted_server_goes_on_to_the_same_bits(tmp_path, is_int8, strategy):
    fleet = Fleet(tmp_path, quantize(mlp()) if is_int8 else None)
    for seed in range(2):
        x, y = labelled(fleet.model, 10, seed)
        fleet.add(random_steps(fleet.model.inputs, 10, seed)[0] if is_int8 else x, y)
    config = {"rounds": 4, "optimizer": "sgd", "lr": 0.2, "batch_size": 4, "trainable": "lora:1"}
    interrupt(fleet, 4, **config | strategy)
    resumed = fleet.run(**config | strategy)
    assert len(fleet.sent) == 5 + 2 * 2
    whole = fleet.run(checkpoint=str(tmp_path / "other"), **config | strategy)
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("rounds", "change"), [(2, {}), (1, {}), (2, {"lr": 0.25}), (3, {"lr": 0.25})]
)
def test_a_second_run_to_the_same_output_trains_on_the_new_data(fleet, rounds, change):
    fleet.add_random(6)
    fleet.run(rounds=2, **FULL_BATCH)
    fleet.devices.clear()
    fleet.add(*(part := labelled(fleet.model, 9, seed=7)))
    expected, config = weights_of(fleet.model), FULL_BATCH | change
    for _ in range(rounds):
        expected = central_step(expected, [part], config["lr"])
    assert_near(fleet.run(rounds=rounds, **config), expected)


def test_a_second_run_may_start_from_the_firsts_output_and_resumes_as_itself(fleet):
    parts = fleet.add_random(6)
    first = fleet.run(rounds=3, **FULL_BATCH)
    shutil.copy(fleet.output, fleet.source)
    interrupt(fleet, 1, rounds=2, **FULL_BATCH)
    expected = central_step(central_step(first, parts, 0.5), parts, 0.5)
    assert_near(fleet.run(rounds=2, **FULL_BATCH), expected)
    assert len(fleet.sent) == 3 + 2 + 1


def test_more_rounds_extend_a_finished_run(fleet):
    parts = fleet.add_random(6)
    first = fleet.run(rounds=2, **FULL_BATCH)
    assert_near(fleet.run(rounds=3, **FULL_BATCH), central_step(first, parts, 0.5))
    assert len(fleet.sent) == 3


def test_an_unfinished_run_is_neither_dropped_nor_mixed_with_another(fleet):
    parts = fleet.add_random(6)
    interrupt(fleet, 1, rounds=3, **FULL_BATCH)
    with pytest.raises(circlet.CheckpointError, match=r"had another scale; .* give checkpoint="):
        fleet.run(rounds=3, scale=2, **FULL_BATCH)
    assert_near(
        fleet.run(rounds=1, **FULL_BATCH), central_step(weights_of(fleet.model), parts, 0.5)
    )
    assert len(fleet.sent) == 2


def test_a_named_run_that_is_finished_is_written_again_only_if_its_output_is_gone(fleet):
    fleet.add_random(6)
    named = {"checkpoint": str(fleet.folder / "run")}
    result = fleet.run(rounds=2, **named)
    with pytest.raises(circlet.CheckpointError, match="nothing would train"):
        fleet.run(rounds=2, **named)
    fleet.output.unlink()
    with pytest.raises(circlet.CheckpointError, match="nothing would train"):
        fleet.run(rounds=2, lr=0.3, **named)
    with pytest.raises(circlet.CheckpointError, match="has had 2 rounds"):
        fleet.run(rounds=1, **named)
    assert_same_weights(fleet.run(rounds=2, **named), result)
    trainer = circlet.Trainer(fleet.model, optimizer="sgd")
    trainer.load_checkpoint(named["checkpoint"])
    assert_same_weights(trainer.get_weights(), result)


def test_a_damaged_checkpoint_costs_one_round(fleet):
    fleet.add_random(6)
    config = {"rounds": 3, "strategy": "FedAdam", **FULL_BATCH}
    result = fleet.run(**config)
    interrupt(fleet, 2, **config)
    max(fleet.checkpoints.glob("checkpoint-*")).write_bytes(b"torn")
    assert_same_weights(fleet.run(**config), result)
    assert len(fleet.sent) == 3 + 3 + 2


@pytest.mark.parametrize("other", [mlp(last="SOFTMAX", seed=1), mlp(outputs=5)])
def test_another_models_checkpoint_is_refused(fleet, other):
    fleet.add_random(6)
    interrupt(fleet, 1, rounds=2)
    circlet.save(other, fleet.source)
    with pytest.raises(circlet.CheckpointError, match="another model"):
        fleet.run(rounds=2)


@pytest.mark.parametrize("name", ["cnn.onnx", "transformer.onnx", "lstm.tflite"])
def test_a_run_that_the_first_release_stored_goes_on_as_it_would_have(tmp_path, name):
    stored = STORED
    shutil.copy(stored / "v1-kinds" / name, tmp_path)
    fleet, run = Fleet(tmp_path, name=name), stored / "v1-fleet" / name
    shutil.copytree(run / "checkpoints", fleet.checkpoints)
    with np.load(run / "data.npz") as data:
        fleet.add(data["x"], data["y"])
    fleet.output.touch()
    config = {"optimizer": "sgd", "lr": 0.05, "keep_best": ""}
    with pytest.raises(circlet.CheckpointError, match="nothing would train"):
        fleet.run(rounds=2, **config)
    interrupt(fleet, 1, rounds=4, **config)
    fleet.run(rounds=4, **config)
    assert len(fleet.sent) == 3
    parameters = circlet.load(fleet.output).parameters
    with np.load(run / "after-4-rounds.npz") as expected:
        assert_near({key: parameters[key].data for key in expected}, dict(expected))


def test_a_stored_run_without_an_optimizer_keeps_plain_adam(tmp_path):
    results = []
    for config in ({"keep_best": ""}, {"optimizer": "adam"}):
        folder = tmp_path / str(len(results))
        shutil.copytree(STORED / "v1-fleet" / "lstm.tflite", folder)
        fleet = Fleet(folder, circlet.load(STORED / "v1-kinds" / "lstm.tflite"))
        with np.load(folder / "data.npz") as data:
            fleet.add(data["x"], data["y"])
        results.append(fleet.run(rounds=3, checkpoint=str(folder / "checkpoints"), **config))
    assert_same_weights(*results)


def test_a_strategy_that_diverges_saves_nothing(fleet):
    class Diverging(stock.FedAvg):
        def aggregate_train(self, server_round, replies):
            return ArrayRecord({"c1": Array(np.full(9, 1e300))}), None

    fleet.add_random(4, 4)
    with pytest.raises(circlet.NumericalError, match="'c1' is not finite"):
        fleet.run(make_server_app(Diverging()))
    assert not list(fleet.checkpoints.iterdir())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"trainable": "auto"}, "each device pick other tensors"),
        ({"trainable": "nothing*"}, "nothing"),
        ({"model": ""}, "needs a path"),
        ({"model": "missing.tflite"}, "cannot read the model"),
        ({"output": "missing/tuned.tflite"}, "there is no folder"),
        ({"output": "tuned.txt"}, "which format"),
        ({"output": "out.nnpackage", "checkpoint": "out.nnpackage/run"}, "outside the output"),
        ({"round": 3}, "did you mean rounds"),
        ({"memory": "1MiB"}, "--node-config"),
        ({"rounds": 0}, "rounds must be"),
        ({"local_epochs": 0}, "local-epochs must be"),
        ({"keep_best": "no"}, "keep-best"),
        ({"validation_split": 1, "keep_best": True}, "validation-split must be"),
        ({"validation_split": 0.2}, "nothing is held out"),
        ({"timeout": 0}, "timeout must be"),
        ({"lr": -1}, "lr must be"),
        ({"loss": "hinge"}, "hinge"),
        ({"classes": 3, "add_head": 3}, "only one of"),
        ({"keep_classes": True}, "needs classes"),
        ({"strategy": "FedBest"}, "unknown strategy"),
        ({"strategy_options.eta": 1}, "FedAvg has no option eta"),
        ({"strategy_options.fraction_train": "all"}, "must be a number"),
        ({"strategy_options.fraction_train": 2}, "at most 1"),
        ({"strategy": "FedTrimmedAvg", "strategy_options.beta": 0.5}, "beta"),
        ({"app": make_server_app(stock.FedAvg()), "strategy_options.eta": 1}, "not with an object"),
        ({"app": make_server_app(stock.FedProx(proximal_mu=1.0))}, "apply 'proximal-mu'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_sent(fleet, monkeypatch, config, cause):
    monkeypatch.chdir(fleet.folder)
    fleet.add_random(2, 2)
    with pytest.raises(circlet.CircletError, match=cause):
        fleet.run(**config)
    assert not fleet.sent
