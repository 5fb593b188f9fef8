"""Firmware whose quantized weights begin as the file's codes, and may stay codes."""

import numpy as np
import pytest

import circlet
from circlet.ir.storage import real_values
from support import firmware as c
from support import qdq_models
from support.command import run, run_json
from support.net import Net, cnn, labelled
from support.oracles import assert_same_weights
from support.quantized import quantize, steps_of

pytestmark = pytest.mark.slow


def flat(weights):
    return {name: values.ravel() for name, values in weights.items()}


def learned(device, trainer):
    return {name: device.tensors()[name] for name in trainer.get_weights()}


@pytest.mark.parametrize("masters", ["float32", "int8"])
@pytest.mark.parametrize("trainable", ["all", "all@0.25-0.5"])
def test_flash_holds_a_byte_for_each_weight(masters, trainable, tmp_path):
    net = Net()
    model = quantize(net.model(net.dense(net.dense(net.input(1, 400), 200), 100)))
    settings = {"masters": masters, "trainable": trainable, "loss": "mse"}
    circlet.export_c(model, tmp_path, target="generic", name="net", **settings)
    assert c.macros(tmp_path, "net")["WEIGHTS_BYTES"] < 1.1 * (400 + 100) * 200


@pytest.mark.parametrize("kind", ["uint8", "onnx", "onnx codes"])
def test_the_first_values_are_the_files(kind, tmp_path):
    if kind == "uint8":
        model = quantize(cnn(), np.uint8)
    else:
        proto, scheme = qdq_models.branching_cnn(), qdq_models.SCHEMES["asymmetric_weights"]
        model = circlet.load(
            qdq_models.quantized(tmp_path, proto, qdq_models.samples()[0], **scheme)
        )
    settings = {"trainable": "all@0.5-1,layer:1", "masters": "int8" if "codes" in kind else None}
    library = c.Library(model, tmp_path / "code", loss="cross_entropy", **settings)
    floats = circlet.Trainer(model, trainable=settings["trainable"])
    assert_same_weights(learned(library.started(), floats), flat(floats.get_weights()))


def test_codes_follow_the_host_through_writes_checkpoints_and_a_reset(tmp_path):
    circlet.save(quantize(cnn()), tmp_path / "a.tflite")
    model, (x, y) = circlet.load(tmp_path / "a.tflite"), labelled(cnn(), 4)
    x, trainable = steps_of(x, model.inputs[0]), "all@0.5-1,last:1"
    optimizer = circlet.SGD(0.02, weight_decay=0.1)
    settings = {
        "masters": "int8",
        "optimizer": optimizer,
        "seed": 2**40 + 5,
        "trainable": trainable,
    }
    library = c.Library(model, tmp_path / "code", **settings)
    device, trainer, flash = library.started(), library.trainer(), c.Flash.blank(library)
    first = device.state()

    given = trainer.get_weights()
    name = next(iter(given))
    values = (1.3 * given[name]).astype(np.float32)
    assert device.write(0, 0, 0, values.size, np.ascontiguousarray(values)) == c.OK
    trainer.set_weights({name: values})
    for _ in range(3):
        assert device.learn(x, y) == pytest.approx(trainer.step(x, y), rel=1e-4)
    for key, expected in flat(trainer.get_weights()).items():
        np.testing.assert_allclose(device.tensors()[key], expected, atol=1e-6)

    assert device.save(flash) == c.OK
    other = library.started()
    assert other.load(flash) == c.OK
    for each in (device, other):
        each.learn(x, y)
    assert other.state() == device.state()

    assert device.save(flash) == c.OK
    flash.slots.tofile(tmp_path / "slots.bin")
    restored = circlet.restore(model, tmp_path / "slots.bin", trainable)
    head = real_values(restored.parameters["c5"])
    np.testing.assert_array_equal(head.ravel(), device.tensors()["c5"])
    assert device.reset_weights() == c.OK
    assert device.state() == first


@pytest.mark.parametrize("target", ["generic", "cortex-m4"])
def test_a_fused_update_follows_the_host(target, tmp_path):
    settings = {"masters": "int8", "fused_update": True, "optimizer": circlet.SGD(0.02)}
    c.assert_follows_host(quantize(cnn()), *labelled(cnn(), 8), tmp_path, target, **settings)


def test_a_skeleton_takes_its_codes_at_init(tmp_path):
    circlet.save(quantize(cnn()), tmp_path / "a.tflite")
    whole = circlet.load(tmp_path / "a.tflite")
    settings = {"masters": "int8", "trainable": "all@0.5,last:1"}
    skeleton = circlet.strip(whole, tmp_path / "weights.safetensors")
    library = c.Library(skeleton, tmp_path / "code", **settings)
    circlet.export_c(whole, tmp_path / "whole", target="generic", name="net", **settings)
    device, floats = (
        library.started(tmp_path / "whole/net_weights.bin"),
        circlet.Trainer(whole, **settings),
    )
    assert_same_weights(learned(device, floats), flat(floats.get_weights()))


def test_the_commands(tmp_path):
    circlet.save(quantize(cnn()), path := tmp_path / "a.tflite")
    flags = (path, "--masters", "int8", "--target", "cortex-m4")
    planned = run_json("plan", *flags)
    assert planned["weight_bytes"] < 1.25 * planned["weight_count"]
    assert (
        run_json("export-c", *flags, "-o", tmp_path / "code")["arena_bytes"]
        == planned["arena_bytes"]
    )
    assert "--optimizer sgd" in run("plan", *flags, "--optimizer", "adam", status=1).stderr
