"""Runs and files recorded from the real onert and onert-micro."""

import json
import struct

import numpy as np
import pytest

import circlet
from support.oracles import assert_close, assert_same_weights

ONERT_RUNS = [
    "cnn_cce_adam",
    "cnn_cce_adam_sum_last6",
    "cnn_cce_sgd",
    "gated_cnn_mse_sgd_sum",
    "mlp_cce_adam",
    "mlp_cce_sgd_sum_last2",
    "mlp_logits_cce_sgd",
    "mlp_mse_adam_sum",
    "mlp_mse_sgd",
]

each_run = pytest.mark.parametrize("name", ONERT_RUNS)


class Recorded:
    def __init__(self, corpus, name):
        self.folder = corpus / "onert" / name
        self.case = json.loads((self.folder / "case.json").read_text())
        with np.load(self.folder / "data.npz") as data:
            self.inputs, self.targets = data["inputs"], data["targets"]

    def trainer(self):
        case = self.case
        kind = {"sgd": circlet.SGD, "adam": circlet.Adam}[case["optimizer"]]
        return circlet.Trainer(
            circlet.load(self.folder / "model.circle"),
            loss={"cce": "cross_entropy", "mse": "mse"}[case["loss"]],
            optimizer=kind(case["learning_rate"]),
            batch_size=case["batch_size"],
            reduction="sum" if case["reduction"] == "sum" else "mean",
            trainable=case["trainable_operators"],
        )

    def check_steps(self, trainer, first):
        losses = list(map(trainer.step, self.inputs[first:], self.targets[first:]))
        np.testing.assert_allclose(losses, self.case["losses"][first:], rtol=1e-4)


def assert_same_state(trainer, expected):
    state, wanted = trainer.get_optimizer_state(), expected.get_optimizer_state()
    assert state.pop("step") == wanted["step"]
    for name, weight in expected.get_weights().items():
        np.testing.assert_allclose(trainer.get_weights()[name], weight, rtol=0, atol=2e-5)
        for moment in state:
            assert_close(state[moment][name], wanted[moment][name], 1e-4)


@each_run
def test_follows_onert_for_ten_steps(corpus, name, isa):
    run = Recorded(corpus, name)
    trainer = run.trainer()
    run.check_steps(trainer, first=0)
    for key, tensor in circlet.load(run.folder / "trained.circle").parameters.items():
        np.testing.assert_allclose(
            trainer.model.parameters[key].data, tensor.data, rtol=0, atol=2e-5
        )


@each_run
def test_resumes_from_onerts_checkpoint(corpus, name):
    run = Recorded(corpus, name)
    trainer, expected = run.trainer(), run.trainer()
    trainer.load_checkpoint(run.folder / "step5.ckpt")
    run.check_steps(trainer, first=5)
    expected.load_checkpoint(run.folder / "step10.ckpt")
    assert_same_state(trainer, expected)
    exported = circlet.load(run.folder / "trained.circle").parameters
    assert_same_weights(
        expected.get_weights(), {k: exported[k].data for k in expected.get_weights()}
    )


@each_run
@pytest.mark.parametrize("file", ["step5.ckpt", "step10.ckpt"])
def test_onerts_checkpoint_is_written_back_byte_for_byte(corpus, name, file, tmp_path):
    run = Recorded(corpus, name)
    trainer = run.trainer()
    trainer.load_checkpoint(run.folder / file)
    trainer.save_checkpoint(tmp_path / file, format="onert")
    assert (tmp_path / file).read_bytes() == (run.folder / file).read_bytes()


@each_run
def test_onerts_circle_plus_holds_the_settings_of_the_run(corpus, name):
    run = Recorded(corpus, name)
    assert (
        circlet.Trainer(circlet.load(run.folder / "trained_plus.circle")).settings
        == run.trainer().settings
    )


def floats(corpus, name, *shape):
    return np.fromfile(corpus / "onert-micro" / f"{name}.f32", "<f4").reshape(-1, *shape)


def run_in_order(trainer, x, y, epochs):
    whole = len(x) - len(x) % trainer.settings.batch_size
    trainer.fit(x[:whole], y[:whole], epochs, shuffle=False)


def check_against_micro(make_trainer, trainer, recorded, tmp_path):
    """Reading the recorded file gives the trainer's state; writing either gives that file."""
    expected = make_trainer()
    expected.load_checkpoint(recorded)
    assert_same_state(trainer, expected)
    expected.save_checkpoint(tmp_path / "same.ckpt", format="onert-micro")
    assert (tmp_path / "same.ckpt").read_bytes() == recorded.read_bytes()
    trainer.save_checkpoint(tmp_path / "ours.ckpt", format="onert-micro")
    ours, theirs = (tmp_path / "ours.ckpt").read_bytes(), recorded.read_bytes()
    header = 20 + 4 * struct.unpack_from("<I", theirs, 16)[0]
    assert (ours[:header], ours[-8:]) == (theirs[:header], theirs[-8:])


def test_onert_micros_boston_run(corpus, tmp_path):
    model = circlet.load(corpus / "onert-micro/boston.circle")
    x, y = floats(corpus, "boston_train_input", 13), floats(corpus, "boston_train_target", 1)
    test = floats(corpus, "boston_test_input", 13), floats(corpus, "boston_test_target", 1)

    def make_trainer():
        return circlet.Trainer(model, loss="mse", optimizer=circlet.OnertMicroAdam(0.1))

    trainer = make_trainer()
    assert circlet.evaluate(model, *test, loss="mae")["loss"] == pytest.approx(201.0762, rel=1e-5)
    for epochs, step, mae in ((1, 12, 14.73922), (29, 360, 5.797179)):
        run_in_order(trainer, x, y, epochs)
        assert circlet.evaluate(trainer.model, *test, loss="mae")["loss"] == pytest.approx(
            mae, rel=1e-4
        )
        recorded = corpus / f"onert-micro/boston_adam_step{step}.ckpt"
        check_against_micro(make_trainer, trainer, recorded, tmp_path)


def test_onert_micros_numbers_run(corpus, tmp_path):
    model = circlet.load(corpus / "onert-micro/numbers.circle")
    x, y = floats(corpus, "numbers_input", 11, 11, 1), floats(corpus, "numbers_target", 2)

    def make_trainer():
        return circlet.Trainer(model, optimizer=circlet.SGD(0.1), batch_size=1)

    trainer = make_trainer()
    assert trainer.evaluate(x, y) == pytest.approx({"loss": 0.8103177, "accuracy": 0.25}, rel=1e-5)
    run_in_order(trainer, x, y, epochs=10)
    assert trainer.evaluate(x, y) == pytest.approx({"loss": 0.04231337, "accuracy": 1}, rel=1e-4)
    recorded = corpus / "onert-micro/numbers_sgd_step200.ckpt"
    check_against_micro(make_trainer, trainer, recorded, tmp_path)


def test_onert_micros_example_checkpoint(corpus, tmp_path):
    example = corpus / "onert-micro/checkpoint_example.ckpt"
    trainer = circlet.Trainer(circlet.load(example.with_suffix(".circle")))
    trainer.save_checkpoint(tmp_path / "a.ckpt", format="onert-micro")
    assert (tmp_path / "a.ckpt").read_bytes() == example.read_bytes()
    weights = trainer.get_weights()
    trainer.set_weights({name: value + 1 for name, value in weights.items()})
    trainer.load_checkpoint(example)
    assert_same_weights(trainer.get_weights(), weights)
