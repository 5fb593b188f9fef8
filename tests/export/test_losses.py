"""Exported C follows the host's losses: under the sanitizers, and on emulated Arm processors."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.export.sizes import STACK_BYTES
from support import firmware as c
from support.corpus import recorded_models
from support.net import Net, cnn, labelled, random_batch
from support.paths import EXAMPLES
from support.quantized import quantize
from support.random_graphs import random_model

GENTLE = {"optimizer": circlet.SGD(1e-3, momentum=0.9), "loss": "mse"}
TARGETS = ["aarch64", *["generic", "host", "generic", "cortex-m4"] * 3]


def real_models():
    """Without the copies that onert has trained."""
    names = recorded_models(".circle", ".tflite", ".onnx")
    return [name for name in names if not Path(name).name.startswith("trained")]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["generic", "cortex-m4"])
def test_a_small_classifier_in_a_debug_build(tmp_path, target):
    data, settings = labelled(cnn(), 11), {"batch_size": 3, "reduction": "sum"}
    flags = ["CFLAGS=-O0"] * (target == "cortex-m4")
    output = c.assert_follows_host(cnn(), *data, tmp_path, target, *flags, **settings)
    assert target == "generic" or c.figure(output, "stack") <= STACK_BYTES["microcontroller"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["generic", "host"])
@pytest.mark.parametrize("name", real_models())
def test_every_real_model(corpus, tmp_path, monkeypatch, name, target):
    model, rng = circlet.load(corpus / name), np.random.default_rng(0)
    group = model.inputs[0].shape[0]
    x = [rng.uniform(size=(3 * group, *t.shape[1:])).astype(np.float32) for t in model.inputs]
    y = [rng.uniform(size=(3 * group, *t.shape[1:])) for t in model.outputs]
    settings = GENTLE | {
        "batch_size": group,
        "trainable": "all",
        "clip_norm": 1,
        "reduction": "mean",
    }
    if "int8" in name and target == "generic":
        # Simulated rounding turns a last bit into a whole step, so the kernels must be the same.
        monkeypatch.setenv("CIRCLET_ISA", target)
    flags = c.SANITIZED + (" -O1" if target == "generic" else "")
    c.assert_follows_host(model, x, y, tmp_path, target, flags=flags, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mcunet_vww_int8", "person_detect_int8", "resnet8_int8"])
def test_an_int8_backbone_gives_the_hosts_losses_on_the_board(corpus, tmp_path, name):
    model = circlet.load(corpus / f"models/{name}.tflite")
    settings = {"batch_size": 2, "trainable": "last:1", "loss": "cross_entropy"}
    c.assert_follows_host(model, *labelled(model, 6), tmp_path, "cortex-m4", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(tmp_path, seed):
    model, target = random_model(seed), TARGETS[seed % len(TARGETS)]
    x, y = random_batch(model.inputs, 6, seed), random_batch(model.outputs, 6, seed + 1)
    settings = GENTLE | {"batch_size": len(x[0]) // 3}
    if seed % 4 == 0:
        settings["memory"] = circlet.plan(model, target=target, **settings).smallest_bytes
    c.assert_follows_host(model, x, y, tmp_path, target, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"fused_update": True},
        {"fused_update": True, "optimizer": circlet.SGD(0.01, momentum=0.9), "trainable": "lora:2"},
        {"optimizer": circlet.AdamW(0.01), "batch_size": 2, "trainable": "all@0.5"},
        {"optimizer": "sgd", "batch_size": 2, "trainable": "bias"},
        {"optimizer": "relative-adam", "batch_size": 2},
        {"optimizer": "relative-adam", "fused_update": True, "trainable": "all@0.5"},
        {"optimizer": "relative-adam", "batch_size": 2, "trainable": "lora:2"},
        {"optimizer": circlet.SGD(0.1, weight_decay=0.1), "batch_size": 2, "clip_norm": 0.5},
        {"batch_size": 2, "class_weights": "balanced", "label_smoothing": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_int8", [False, True])
def test_settings_with_clang(tmp_path, settings, is_int8):
    c.require("clang")
    model = quantize(cnn()) if is_int8 else cnn()
    c.assert_follows_host(model, *labelled(model, 6), tmp_path, "generic", "CC=clang", **settings)


@pytest.mark.slow
def test_a_model_that_mixes_its_own_batch_takes_it_whole(tmp_path):
    net = Net()
    y = net.dense(net.input(3, 4), 2)
    model = net.model(net.op("SUB", y, net.op("MEAN", y, net.ints([0]), keep_dims=True)))
    x, y = random_batch(model.inputs, 3), random_batch(model.outputs, 3)
    c.assert_follows_host(model, x, y, tmp_path, "generic", batch_size=3, **GENTLE)
    assert c.macros(tmp_path, "net")["SAMPLES_PER_CALL"] == 3


@pytest.mark.slow
def test_the_float_keyword_model_trains_whole_on_the_board(corpus, tmp_path):
    model = circlet.replace_head(circlet.load(corpus / "models/kws_dscnn_hybrid.tflite"), 10)
    x, y = (
        a[:: len(a) // 8][:8]
        for a in circlet.load_data(corpus / "datasets/fsdd_mfcc.npz").for_training()
    )
    settings = {"optimizer": "sgd", "fused_update": True, "memory": "232KiB"}
    limits = ("RAM_BYTES=256K", "FLASH_BYTES=1M")
    output = c.assert_follows_host(model, x, y, tmp_path, "cortex-m4", *limits, **settings)
    assert c.figure(output, "stack") <= STACK_BYTES["microcontroller"]


@pytest.mark.slow
def test_the_keyword_example_in_short(corpus, tmp_path):
    c.require(*c.TOOLS["cortex-m4"])
    example = runpy.run_path(str(EXAMPLES / "keywords_on_cortex_m4.py"))
    files = corpus / "models/kws_dscnn_int8.tflite", corpus / "datasets/fsdd_mfcc.npz"
    scores = example["learn_digits"](*files, tmp_path, epochs=1, every=6)
    assert scores.on_board >= 0.3  # guessing gives 0.1
    assert scores.restored == pytest.approx(scores.on_board, abs=0.05)


def test_the_code_that_trains_boston_is_under_10_kb(corpus, tmp_path):
    c.require("arm-none-eabi-gcc")
    model = circlet.load(corpus / "onert-micro/boston.circle")
    circlet.export_c(model, tmp_path, target="cortex-m4", name="net", loss="mse")
    called = "CALLED=init predict add_sample update"
    assert int(re.search(r"\d+", c.make(tmp_path, "size", called))[0]) < 10_000


def test_training_and_prediction_share_their_tables(tmp_path):
    model = cnn()
    quantized = circlet.quantize(model, labelled(model, 8)[0])
    circlet.export_c(quantized, tmp_path, target="cortex-m4", name="net", trainable="last:1")
    text = (tmp_path / "net.c").read_text()
    names = ("prepare", "predict", "forward")
    tables = [re.search(rf"{name}_calls\[\] = {{(.*?)^}};", text, re.S | re.M)[1] for name in names]
    preparing, predicting, training = (set(re.findall(r"FLASH\(\d+\)", table)) for table in tables)
    assert len(training) > 5 and training <= preparing | predicting
