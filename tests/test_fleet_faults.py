"""Bad replies, bad settings, lost devices and restarted servers."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message
from flwr.serverapp import strategy as stock

import circlet
from circlet.fleet import make_server_app
from support.fleet import FULL_BATCH, Fleet, assert_near, central_step, weights_of
from support.net import mlp
from support.oracles import assert_same_weights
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
        ({"data": "missing.npz"}, "cannot read the data missing.npz"),
        ({"data": ""}, "the node config needs a path"),
        ({"memory": 100}, "budget"),
        ({"memory": "plenty"}, "memory must be"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_devices_failure_reaches_the_server_in_words(fleet, node_config, cause):
    fleet.add(np.zeros((2, 6)), np.arange(2), **node_config)
    with pytest.raises(circlet.CircletError, match=f"3 times in a row; device 1: .*{cause}"):
        fleet.run()
    assert not fleet.output.exists() and not list(fleet.checkpoints.iterdir())


def test_too_few_devices_end_the_wait(fleet):
    fleet.add_random(4)
    with pytest.raises(circlet.CircletError, match="too few devices: 1 connected"):
        fleet.run(min_devices=2, timeout=0.05)


def test_a_restarted_server_goes_on_to_the_same_bits(fleet, tmp_path):
    def crash(node, reply):
        if len(fleet.sent) == 5:
            raise KeyboardInterrupt
        return reply

    config = {"rounds": 4, "optimizer": "sgd", "lr": 0.2, "batch_size": 4, "trainable": "lora:1"}
    fleet.add_random(10, 14)
    fleet.tamper = crash
    with pytest.raises(KeyboardInterrupt):
        fleet.run(**config)
    resumed = fleet.run(**config)
    assert len(fleet.sent) == 5 + 2 * 2
    assert_same_weights(resumed, fleet.run(checkpoint=str(tmp_path / "other"), **config))


def test_a_finished_run_is_written_again_but_never_rewound(fleet):
    fleet.add_random(6)
    result = fleet.run(rounds=2)
    fleet.output.unlink()
    fleet.devices.clear()
    assert_same_weights(fleet.run(rounds=2), result)
    with pytest.raises(circlet.CheckpointError, match="has had 2 rounds"):
        fleet.run(rounds=1)
    trainer = circlet.Trainer(fleet.model, optimizer="sgd")
    trainer.load_checkpoint(fleet.checkpoints)
    assert_same_weights(trainer.get_weights(), result)


def test_a_damaged_checkpoint_costs_one_round(fleet):
    fleet.add_random(6)
    result = fleet.run(rounds=2, **FULL_BATCH)
    max(fleet.checkpoints.iterdir()).write_bytes(b"torn")
    assert_same_weights(fleet.run(rounds=2, **FULL_BATCH), result)
    assert len(fleet.sent) == 3


@pytest.mark.parametrize("other", [mlp(last="SOFTMAX", seed=1), mlp(outputs=5)])
def test_another_models_checkpoint_is_refused(fleet, other):
    fleet.add_random(6)
    fleet.run()
    circlet.save(other, fleet.source)
    with pytest.raises(circlet.CheckpointError, match="another model"):
        fleet.run(rounds=2)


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
