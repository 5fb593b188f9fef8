"""Raw data gets the scaling that the model was made for, once."""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import circlet
from circlet.ir import Card, InputCard, Scaling
from support.command import run
from support.logs import window_model
from support.net import Net, mlp
from support.oracles import assert_close

RNG = np.random.default_rng(0)
LEVELS = RNG.integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
RANGES = {
    "0..1": lambda x: x / 255,
    "-1..1": lambda x: x / 127.5 - 1,
    "0..255": lambda x: x * 1.0,
    "imagenet": lambda x: (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
}
SIGNED = Scaling(mean=(127.5,), std=(127.5,))
BRIEFLY = {"epochs": 1, "lr": 0.01, "keep_best": False, "threads": 1}


def viewer(first=lambda net, x: x, **card):
    net = Net()
    model = net.model(net.dense(net.reshape(first(net, net.input(1, 8, 8, 3)), 1, 192), 2))
    return replace(model, card=Card().with_input(0, InputCard(**card)))


def folder(root, pictures, labels=None):
    for index, picture in enumerate(pictures):
        inner = root / "pictures" / str(index // 2 % 2 if labels is None else labels[index])
        inner.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(inner / f"{index:03}.png")
    return root / "pictures"


def archive(root, x):
    np.savez(root / "a.npz", x=x, y=np.arange(len(x)) % 2)
    return root / "a.npz"


def read(path, model, **flags):
    return circlet.load_data(path, model, **flags).train.x


@pytest.mark.parametrize("name", RANGES)
def test_a_range_is_asked_for_once(tmp_path, name):
    pictures = folder(tmp_path, LEVELS)
    with pytest.raises(circlet.DataError, match="pixels="):
        read(pictures, viewer())
    output = tmp_path / "a.tflite"
    circlet.finetune(viewer(), pictures, output=output, pixels=name, **BRIEFLY)
    assert_close(read(pictures, circlet.load(output)), RANGES[name](LEVELS))


@pytest.mark.parametrize("flags", [{"pixels": "0..2"}, {"pixels": "0..1", "scale": 2}])
def test_wrong_ranges(tmp_path, flags):
    with pytest.raises(circlet.SettingsError, match="pixels"):
        read(folder(tmp_path, LEVELS), viewer(), **flags)


def test_flags_override_the_card_which_gives_the_colours(tmp_path, caplog):
    model, pictures = viewer(pixels=SIGNED, colour="bgr"), folder(tmp_path, LEVELS)
    assert_close(read(pictures, model), LEVELS[..., ::-1] / 127.5 - 1)
    assert_close(read(pictures, model, pixels="0..1"), LEVELS[..., ::-1] / 255)
    assert "although the model's card says -1..1" in caplog.text


@pytest.mark.parametrize("flags", [{}, {"pixels": "-1..1"}])
@pytest.mark.parametrize("x", [LEVELS, np.float32(LEVELS), np.float32(LEVELS / 127.5 - 1)])
def test_pictures_in_arrays_are_scaled_once(tmp_path, x, flags):
    model = viewer() if flags else viewer(pixels=SIGNED)
    assert_close(read(archive(tmp_path, x), model, **flags), LEVELS / 127.5 - 1)


def test_pictures_in_another_range_than_the_cards_are_refused(tmp_path):
    model, bright = viewer(pixels=SIGNED), np.float32((LEVELS | 128) / 127.5 - 1)
    assert_close(read(archive(tmp_path, bright), model), bright)
    path = archive(tmp_path, np.float32(LEVELS / 255))
    with pytest.raises(circlet.DataError, match="pixels="):
        read(path, model)
    assert_close(read(path, model, scale=2, mean=1), LEVELS / 127.5 - 1)
    assert_close(read(path, model, pixels="0..1"), LEVELS / 255)


def test_floats_are_inputs_and_bytes_need_a_range(tmp_path):
    assert_close(read(archive(tmp_path, np.float32(LEVELS)), viewer()), np.float32(LEVELS))
    with pytest.raises(circlet.DataError, match="pixels="):
        read(archive(tmp_path, LEVELS), viewer())


@pytest.mark.parametrize(
    ("factor", "offset", "name"),
    [(1 / 255, 0, "0..255"), (1 / 127.5, -1, "0..255"), (2, -1, "0..1"), (4.4, -2.1, "0..1")],
)
def test_a_graph_that_normalizes_shows_its_range(tmp_path, factor, offset, name):
    def normalized(net, x):
        return net.op("ADD", net.op("MUL", x, net.constant([factor])), net.constant([offset]))

    assert_close(read(folder(tmp_path, LEVELS), viewer(normalized)), RANGES[name](LEVELS))


@pytest.mark.parametrize("name", RANGES)
def test_a_kept_head_shows_its_range_and_order(tmp_path, caplog, name):
    """The model names the nearest of four shades."""
    shades, names = np.array([20, 90, 160, 230]), ["night", "dusk", "day", "snow"]
    flat = np.broadcast_to(np.uint8(shades)[:, None, None, None], (4, 8, 8, 3))
    centres, net = RANGES[name](flat).reshape(4, -1), Net()
    weights, biases = net.constant(2 * centres), net.constant(-np.square(centres).sum(1))
    net.op("FULLY_CONNECTED", net.reshape(net.input(1, 8, 8, 3), 1, 192), weights, biases)
    pictures = folder(tmp_path, np.repeat(flat, 12, 0), np.repeat(names, 12))
    with caplog.at_level(logging.INFO, "circlet"):
        data = circlet.load_data(pictures, net.model())
    assert data.class_names == tuple(names)
    assert_close(data.train.x, RANGES[name](flat)[data.train.y])
    assert f"Reading pixels as {name}, since the model then gets 100%" in caplog.text


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    """A model that was trained with a scaling, its raw data, and that data after the scaling."""
    mean, std = [1000, 20, 0], [10, 5, 100]
    raw, root = RNG.normal(mean, std, (60, 3)), tmp_path_factory.mktemp("weather")
    output = root / "a.tflite"
    circlet.finetune(mlp(3, 2), archive(root, raw), output=output, mean=mean, std=std, **BRIEFLY)
    return circlet.load(output), raw, (raw - mean) / std


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
def test_a_stored_scaling_is_applied_once(tmp_path, weather, rows):
    model, raw, inputs = weather
    assert_close(read(archive(tmp_path, raw[rows]), model), inputs[rows])
    assert_close(read(archive(tmp_path, inputs[rows]), model), inputs[rows])


def test_doubt_about_a_stored_scaling_stops(tmp_path, weather):
    model, _, inputs = weather
    np.savetxt(table := tmp_path / "a.csv", inputs, delimiter=",")
    for path, values in ((table, inputs), (archive(tmp_path, inputs * 9), inputs * 9)):
        with pytest.raises(circlet.DataError, match="scale=1"):
            read(path, model)
        assert_close(read(path, model, scale=1), values)


def test_training_on_scaled_data_keeps_the_scaling(tmp_path, weather):
    model, raw, inputs = weather
    for flags in ({}, {"scale": 1}):
        tuned = circlet.finetune(model, archive(tmp_path, inputs), **flags, **BRIEFLY).model
        assert_close(read(archive(tmp_path, raw), tuned), inputs)


@pytest.mark.slow
def test_quantize_and_export_store_the_flags(tmp_path):
    circlet.save(viewer(), model := tmp_path / "a.tflite")
    pictures = folder(tmp_path, LEVELS)
    run("quantize", model, pictures, "-o", tmp_path / "b.tflite", "--pixels", "-1..1")
    assert SIGNED.is_like(circlet.load(tmp_path / "b.tflite").card.input(0).pixels)
    run("export-c", model, "-o", tmp_path / "c", "--scale", "1/128", "--loss", "mse")
    headers = "".join(path.read_text() for path in (tmp_path / "c").rglob("*.h"))
    scale = re.search(r"INPUT_PIXEL_SCALE[\s\\{]*([\w.+-]+)f", headers)[1]
    assert float(scale) == 1 / 128


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("wild/mobilenet_float.tflite", (-1, 1)),
        ("wild/mobilenet_uint8.tflite", (-1, 1)),
        ("models/resnet8_f32.tflite", (0, 255)),
        ("models/resnet8_int8.tflite", (0, 255)),
        ("models/vww_mobilenet_int8.tflite", (0, 1)),
        ("models/person_detect_int8.tflite", (-1, 1)),
    ],
)
def test_real_models_with_a_new_head(tmp_path, corpus, name, limits):
    """The limits are those of the code that each model was published with."""
    model = circlet.replace_head(circlet.load(corpus / name), 2)
    x = read(folder(tmp_path, np.uint8([0, 0, 255, 255]).reshape(4, 1, 1)), model)
    np.testing.assert_allclose((x.min(), x.max()), limits, atol=0.01)


@pytest.mark.parametrize("shape", [(50, 3), (3, 50), (48, 6)])
def test_flat_rows_in_the_other_order_are_refused(tmp_path, shape):
    channels, length = sorted(shape)
    rng = np.random.default_rng(0)
    walks = rng.normal(0, 1, (20, channels, 1)) + rng.normal(0, 0.1, (20, channels, length)).cumsum(
        2
    )
    right = np.float32(walks if shape[0] == channels else walks.swapaxes(1, 2))
    model = window_model(*shape)
    assert np.array_equal(read(archive(tmp_path, right.reshape(20, -1)), model), right)
    with pytest.raises(circlet.DataError, match=f"seem to hold {shape[1]} groups of {shape[0]}"):
        read(archive(tmp_path, right.swapaxes(1, 2).reshape(20, -1)), model)


@pytest.mark.parametrize("factor", [100, 0.001])
def test_data_that_a_quantized_input_would_lose_is_refused(tmp_path, factor):
    x = np.random.default_rng(0).normal(0, 1, (32, 6)).astype(np.float32)
    model, path = circlet.quantize(mlp(), x), archive(tmp_path, x * factor)
    with pytest.raises(circlet.DataError, match=r"quantized input.*give scale=1"):
        read(path, model)
    assert_close(read(path, model, scale=1 / factor), x)
    assert_close(read(path, model, scale=1), x * factor)


def test_resized_pictures_in_another_range_than_the_cards_are_refused(tmp_path):
    x = np.random.default_rng(0).random((4, 8, 8, 3), np.float32)
    model, path = viewer(pixels=SIGNED), archive(tmp_path, x)
    with pytest.raises(circlet.DataError, match="scale=1 takes it as it is"):
        read(path, model)
    assert np.array_equal(read(path, model, scale=1), x)
