"""Planning without the weights, and giving them to a Trainer later."""

import os
import resource

import numpy as np
import pytest

import circlet
from support.command import run, run_json
from support.corpus import FLOAT_MODELS
from support.net import cnn, labelled
from support.oracles import assert_same_weights
from support.skeletons import write_dense_skeleton


def test_a_trainer_takes_its_weights_one_at_a_time():
    model = cnn()
    x, y = labelled(model, 8)
    whole = circlet.Trainer(model, trainable="last:1")
    trainer = circlet.Trainer(circlet.strip(model), trainable="last:1")
    assert trainer.plan == whole.plan
    with pytest.raises(circlet.DataError, match="shape"):
        trainer.set_weights({"c0": np.zeros(3, np.float32)})
    for name, tensor in model.parameters.items():
        with pytest.raises(circlet.ModelError, match=f"offline weights '{name}'"):
            trainer.step(x, y)
        trainer.set_weights({name: tensor.data})
    assert trainer.fit(x, y, 2) == whole.fit(x, y, 2)
    assert_same_weights(trainer.get_weights(), whole.get_weights())


def test_nothing_runs_on_a_skeleton():
    skeleton, (x, y) = circlet.strip(cnn()), labelled(cnn(), 1)
    for action in [
        lambda: circlet.Session(skeleton).run(x),
        lambda: circlet.evaluate(skeleton, x, y),
        lambda: circlet.vjp(skeleton, x, np.ones((1, 4))),
        lambda: circlet.Trainer(skeleton).fit(x, y),
        lambda: circlet.Trainer(skeleton).get_weights(),
    ]:
        with pytest.raises(circlet.ModelError, match="offline weights 'c0', 'c1', 'c2' and 3 more"):
            action()


def test_four_gigabytes_are_planned_under_a_memory_cap(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (500_000_000, 500_000_000))

    path = write_dense_skeleton(tmp_path / "large.tflite")
    capped = {"preexec_fn": cap, "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}}
    assert (
        '"weight_bytes": 4295491584'
        in run("plan", path, "--loss", "mse", "--json", **capped).stdout
    )
    flags = ("--loss", "mse", "--trainable", "lora:8", "--memory", "64MiB")
    plan = run_json("plan", path, *flags)
    assert (plan["constant_bytes"], plan["prepared_bytes"]) == (4295491584, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FLOAT_MODELS, "mnist_cnn.onnx", "ultraface_slim.onnx"])
@pytest.mark.parametrize("trainable", ["all", "last:2@0.5,bias"])
def test_a_skeleton_has_its_models_plan(corpus, name, trainable):
    model = circlet.load(corpus / "models" / name)
    plans = [
        circlet.plan(m, loss="mse", trainable=trainable) for m in (model, circlet.strip(model))
    ]
    assert plans[0].as_dict() == plans[1].as_dict()


def test_a_skeleton_knows_that_its_head_is_new():
    model = circlet.replace_head(cnn(), 30)
    plans = [circlet.plan(m, trainable="lora:2") for m in (model, circlet.strip(model))]
    assert plans[0] == plans[1]
