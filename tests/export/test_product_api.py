"""Features, the forward-only loss, the hook, inputs in the arena and prepared weights, in C."""

import ctypes
import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import circlet
from support import firmware as c
from support.net import Net, cnn, labelled, mlp, random_batch
from support.oracles import Float64Model, assert_close
from support.quantized import quantize
from support.random_graphs import random_model

WAYS = Path(c.__file__).with_name("ways_to_train.c")
HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
FUSED = {"optimizer": circlet.SGD(0.1), "fused_update": True}


def float_ends():
    return circlet.quantize(cnn(), labelled(cnn(), 16)[0], float_io=True, threads=1)


def shortcut():
    """A frozen layer's result is added to a trained one's, which its kernel could have done."""
    net = Net()
    x = net.dense(net.input(1, 6), 7, activation="RELU")
    trained = net.dense(x, 3)
    return net.model(net.op("SOFTMAX", net.op("ADD", trained, net.dense(x, 3))))


def check_all_ways(model, folder, target="generic", flags=c.SANITIZED, **settings):
    circlet.export_c(model, folder, target=target, name="net", **settings)
    shutil.copy(WAYS, folder / "main.c")
    output = c.make(folder, "run", flags=flags)
    assert "all agree" in output
    return output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "settings", "size"),
    [
        (cnn, {"trainable": "last:1@bias", **FUSED}, 4 * 4),
        (shortcut, {"trainable": "layer:2"}, 4 * (7 + 3)),
        (lambda: mlp(last="SOFTMAX", batch=3), {"trainable": "last:1"}, 4 * 9),
        (lambda: quantize(cnn()), {"trainable": "last:2", **FUSED}, 240),
        (float_ends, {"trainable": "all"}, 92),
    ],
)
def test_every_way_to_train_gives_the_same_bits(tmp_path, make, settings, size):
    settings = {"optimizer": circlet.Adam(0.05)} | settings
    check_all_ways(make(), tmp_path, **settings)
    assert c.macros(tmp_path, "net")["FEATURES_BYTES"] == size


@pytest.mark.slow
def test_a_budget_keeps_as_many_prepared_weights_as_fit(tmp_path):
    net = Net()
    x = net.conv(net.input(1, 24, 24, 3), 8, taps=(1, 1), activation="RELU")
    x = net.op("MEAN", x, net.ints([1, 2]))
    for units in (24, 24, 24, 2):
        x = net.dense(x, units)
    model, counts = quantize(net.model(net.op("SOFTMAX", x))), []
    settings = {"trainable": "last:4", "target": "generic", "name": "net", **FUSED}
    least = circlet.export_c(model, tmp_path, **settings).smallest_bytes
    for memory in (least, least + 900, 2 * least):
        assert circlet.export_c(model, tmp_path, memory=memory, **settings).arena_bytes <= memory
        table = (tmp_path / "net.c").read_text().split("prepare_calls[]")[1].split("};")[0]
        counts.append(table.count("kernel_"))
    assert counts[0] < counts[1] < counts[2]
    check_all_ways(
        model,
        tmp_path,
        flags=f"{c.SANITIZED} -DBRIEFLY",
        memory=least + 900,
        trainable="last:4",
        **FUSED,
    )


@pytest.mark.slow
def test_a_real_backbone_runs_once_on_the_board(corpus, tmp_path):
    c.require(*c.TOOLS["cortex-m4"])
    model = circlet.replace_head(circlet.load(corpus / "models/vww_mobilenet_int8.tflite"), 3)
    flags = f"-O2 {c.STRICT} -DBRIEFLY"
    output = check_all_ways(model, tmp_path, "cortex-m4", flags, trainable="last:1")
    assert c.macros(tmp_path, "net")["FEATURES_BYTES"] == 256
    # Only `features` is left, of the more than five runs of the backbone for each sample.
    assert c.figure(output, "calls in way 2") < c.figure(output, "calls in way 0") / 5
    assert c.figure(output, "gap in way 1") < 500_000


def _train_on(device, samples, targets, outputs, how):
    """The bits of what it predicts and learns."""
    record, found = np.zeros(device.library.macros["FEATURES_BYTES"], np.uint8), []

    def given(sample):
        if how == "features":
            assert device.features(*sample, record) == c.OK
            return [record]
        if how == "copied":
            return sample
        places = []
        for index, array in enumerate(sample):
            name = f"net_input_{index}_buffer" if len(sample) > 1 else "net_input_buffer"
            function = getattr(device.library.code, name)
            function.restype = ctypes.c_void_p
            places.append(ctypes.c_void_p(function(ctypes.c_void_p(device.arena.ctypes.data))))
            ctypes.memmove(places[-1], array.ctypes.data, array.nbytes)
        return places

    add = device.add_features if how == "features" else device.add_sample
    predict = device.predict_features if how == "features" else device.predict
    for sample, target in zip(samples, targets, strict=True):
        loss, results = np.zeros(1, np.float32), [np.zeros(t.shape, np.float32) for t in outputs]
        assert add(*given(sample), *target, loss) == predict(*given(sample), *results) == c.OK
        found.append(np.concatenate([loss, *(each.ravel() for each in results)]))
    assert device.update() == c.OK
    return np.array(found), device.state()


def assert_all_ways_agree(model, folder, is_tight=False, **settings):
    settings |= {"loss": "mse", "optimizer": "sgd"}
    if is_tight:
        settings["memory"] = circlet.plan(model, target="generic", **settings).smallest_bytes
    library = c.Library(model, folder, **settings)
    samples, targets = (
        [random_batch(tensors, 1, seed) for seed in range(2)]
        for tensors in (model.inputs, model.outputs)
    )
    (results, state), *others = (
        _train_on(library.started(), samples, targets, model.outputs, how)
        for how in ("copied", "in the arena", "features")
    )
    for other_results, other_state in others:
        assert other_state == state
        np.testing.assert_array_equal(other_results[:, 0], results[:, 0])
        if is_tight:  # the frozen part may then round differently in the two Programs
            assert_close(other_results, results)
        else:
            np.testing.assert_array_equal(other_results, results)
    return library


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(tmp_path, seed):
    model = random_model(seed, loops=seed % 3 == 0)
    assert_all_ways_agree(model, tmp_path, seed % 2 == 1, trainable="last:1")


@pytest.mark.slow
def test_several_inputs_reach_their_places_for_training(tmp_path):
    net = Net()
    wide = [net.dense(net.input(1, size), units) for size, units in [(11, 25), (30, 2), (5, 40)]]
    joined = net.op("CONCATENATION", *wide, net.op("TANH", net.inputs[0]), axis=1)
    assert_all_ways_agree(net.model(net.dense(joined, 2)), tmp_path, trainable="layer:2,last:1")
    assert "swap_words(arena" in (tmp_path / "net.c").read_text()


@pytest.mark.slow
def test_a_feature_that_a_budget_drops_is_read_from_the_record_again(tmp_path):
    net = Net()
    x = net.conv(net.input(1, 12, 12, 1), 16, activation="RELU")
    for _ in range(3):
        x = net.conv(x, 16, taps=(1, 1), activation="TANH")
    model = net.model(net.op("MEAN", x, net.ints([1, 2])))
    assert_all_ways_agree(model, tmp_path, True, trainable="last:3")
    backward = (tmp_path / "net.c").read_text().split("backward_route[]")[1].split("};")[0]
    assert "ARENA" in backward


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c.Library(cnn(), tmp_path_factory.mktemp("head"), trainable="last:1")


def test_the_loss_and_predictions_from_features_match_float64(library):
    device, ((x,), (y,)) = library.started(), labelled(library.model, 1)
    record, scores, losses = (np.zeros(size, np.float32) for size in (72, 4, (2, 1)))
    assert device.features(x, record) == device.predict_features(record, scores) == c.OK
    assert device.loss(x, y, losses[0]) == device.loss_features(record, y, losses[1]) == c.OK
    expected = Float64Model(library.model).run([x[None]])[0][0]
    assert_close(scores, expected)
    assert_close(losses.ravel(), -np.log(expected[[y, y]]))
    assert device.update() == c.EMPTY_BATCH


def test_bad_records_and_arguments_are_refused(library):
    device, ((x,), _) = library.started(), labelled(library.model, 1)
    erased, loss = np.full(4 * 72, 0xFF, np.uint8), np.zeros(1, np.float32)
    for record in (erased, None):
        assert device.add_features(record, 0, None) == c.BAD_INPUT
        assert device.predict_features(record, None) == c.BAD_INPUT
    assert device.add_features(0 * erased, 4, None) == device.loss(x, 4, loss) == c.BAD_TARGET
    assert device.features(x * np.nan, erased) == c.BAD_INPUT
    assert device.features(x, None) == device.loss(x, 0, None) == c.BAD_ARGUMENT
    assert device.update() == c.EMPTY_BATCH
    blank = c.Device(library)
    assert blank.features(x, erased) == blank.add_features(erased, 0, None) == c.BAD_ARGUMENT
    assert blank.features_tag() == blank.input_buffer() == 0


def test_a_cancelled_update_keeps_its_batch(library):
    device, plain, (x, y) = library.started(), library.started(), labelled(library.model, 1)
    plain.learn(x, y)
    before, hook = device.state(), HOOK(lambda context, can_cancel: context == 7)
    assert device.add_sample(x[0], y[0], None) == device.set_hook(hook, 7) == c.OK
    assert device.update() == device.predict(x[0], None) == c.CANCELLED
    assert device.state() == before
    assert device.set_hook(None, None) == device.update() == c.OK
    assert device.state() == plain.state()


@pytest.mark.slow
def test_the_tag_stands_for_the_backbone_alone(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def tag(model, trainable="last:1", **settings):
        circlet.export_c(
            model, folder := next(folders), name="net", trainable=trainable, **settings
        )
        place = re.search(r"FEATURES_TAG FLASH\((\d+)", (folder / "net.c").read_text())[1]
        return (folder / "net_weights.bin").read_bytes()[int(place) :][:4]

    model = quantize(cnn())
    first = tag(model)
    assert first == tag(circlet.replace_head(model, 7), target="cortex-m4", **FUSED)
    assert len({first, tag(quantize(cnn(seed=1))), tag(model, "last:2"), tag(model, "all")}) == 4
    device = c.Library(model, next(folders), trainable="last:1").started()
    assert device.features_tag() == int.from_bytes(first, "little", signed=True)


@pytest.mark.slow
def test_weights_are_prepared_once_for_many_predictions(tmp_path):
    library, calls = c.Library(quantize(cnn()), tmp_path, trainable="all"), []
    device, hook = library.started(), HOOK(lambda *_: calls.append(1) or 0)
    x, flash = np.arange(90, dtype=np.int8), c.Flash.blank(library)

    def predicted():
        scores = np.zeros(4, np.float32)
        calls.clear()
        assert device.predict(x, scores) == c.OK
        return len(calls), list(scores)

    assert device.set_hook(hook, None) == device.save(flash) == device.set_learning_rate(0.1) == 0
    (first, scores), (second, again) = predicted(), predicted()
    assert second < first and again == scores
    device.learn([x], [1])
    assert predicted()[1] != scores
    assert device.load(flash) == c.OK
    assert predicted() == (first, scores)
