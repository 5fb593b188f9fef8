"""What version 1 stored for each kind of model opens whole, and goes on as it would have.

The expected values were computed by the release that wrote the files.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import circlet
from circlet.ir import Node, Tensor
from support import firmware as c
from support.command import run
from support.onnx_models import initializers, with_initializers, write
from support.oracles import assert_close, run_litert

STORED = Path(__file__).with_name("stored") / "v1-kinds"
KINDS = {
    "onnx-cnn": ("cnn.onnx", None),
    "onnx-lstm": ("lstm.onnx", None),
    "tflite-lstm": ("lstm.tflite", None),
    "transformer": ("transformer.onnx", None),
    "spectrum": ("spectrum.onnx", None),
    "int8": ("int8.tflite", None),
    "qdq": ("qdq.onnx", None),
    "lora": ("transformer.onnx", "lora:2"),
    "shares": ("cnn.onnx", "bias,last:2@0.5"),
}
QUANTIZED = ("int8", "qdq")


def trainer_for(kind, model=None):
    file, trainable = KINDS[kind]
    model = model or circlet.load(STORED / file)
    return circlet.Trainer(model, trainable=trainable, optimizer=circlet.Adam(0.01), threads=1)


def state_of(trainer):
    state = trainer.get_optimizer_state()
    groups = {"weight": trainer.get_weights(), "m": state["m"], "v": state["v"]}
    arrays = {f"{kind}/{name}": a for kind, group in groups.items() for name, a in group.items()}
    return arrays | ({"ranges": state["ranges"]} if "ranges" in state else {})


def assert_holds_stored_state(trainer, kind):
    expected, state = np.load(STORED / f"{kind}.npz"), state_of(trainer)
    stored = [key for key in expected if key.split("/")[0] in ("weight", "m", "v", "ranges")]
    assert list(state) == stored
    for key, array in state.items():
        np.testing.assert_array_equal(array, expected[key])
    assert trainer.get_optimizer_state()["step"] == 3


@pytest.mark.parametrize("suffix", ["safetensors", "device"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_loads_whole_and_goes_on(kind, suffix):
    trainer, expected = trainer_for(kind), np.load(STORED / f"{kind}.npz")
    trainer.load_checkpoint(STORED / f"{kind}.{suffix}")
    assert_holds_stored_state(trainer, kind)

    batches = zip(np.split(expected["x"], 3), np.split(expected["y"], 3), strict=True)
    losses = [trainer.step(x, y) for x, y in batches]
    # The release moved ranges and grids at every step, so there the rounding differs.
    assert_close(losses, expected["next_losses"], 1e-2 if kind in QUANTIZED else 1e-5)
    if kind not in QUANTIZED:
        for name, weights in trainer.get_weights().items():
            assert_close(weights, expected[f"next/{name}"], 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_slot_restores_the_model_that_the_release_saved(kind):
    (file, trainable), expected = KINDS[kind], np.load(STORED / f"{kind}.npz")
    model = circlet.restore(circlet.load(STORED / file), STORED / f"{kind}.device", trainable)
    (outputs,) = circlet.Session(model).run(expected["x"])
    if kind in QUANTIZED:
        step = 1 if kind == "int8" else np.ptp(expected["outputs"]) / 100
        assert np.abs(outputs - expected["outputs"].astype(float)).mean() < step
    else:
        assert_close(outputs, expected["outputs"])


@pytest.mark.parametrize("row", [(-1.0, 2.0), (3e38, 3e38)])
def test_a_checkpoint_with_impossible_ranges_is_refused(row, tmp_path):
    trainer = trainer_for("int8")
    trainer.load_checkpoint(STORED / "int8.safetensors")
    (table,) = trainer._runner.state.ranges.values()
    table[-1] = row
    trainer.save_checkpoint(tmp_path / "slot", "device")
    with pytest.raises(circlet.CheckpointError, match="ranges have impossible values"):
        circlet.restore(circlet.load(STORED / "int8.tflite"), tmp_path / "slot")


@pytest.mark.slow
def test_the_slots_of_an_int8_board_that_moved_inner_ranges_go_through_the_host(tmp_path):
    library = c.Library(circlet.load(STORED / "int8.tflite"), tmp_path / "old", level="-O0")
    slots, expected = STORED / "int8-board.device", np.load(STORED / "int8-board.npz")
    device, flash = library.started(), c.Flash(np.fromfile(slots, np.uint8).reshape(2, -1))
    assert device.load(flash) == c.NEEDS_RESTORE
    assert device.state() == library.started().state()

    trainer = library.trainer()
    trainer.load_checkpoint(slots)
    for name, array in trainer.get_weights().items():
        np.testing.assert_array_equal(array.ravel(), expected[f"0/{name}"])
    run("restore", STORED / "int8.tflite", slots, "-o", tmp_path / "new.tflite")
    library = c.Library(circlet.load(tmp_path / "new.tflite"), tmp_path / "new", level="-O0")
    device, scores = library.started(), np.zeros(3, np.float32)
    for name, array in device.tensors().items():
        assert_close(array, expected[f"0/{name}"], 0.01)
    for x in np.random.default_rng(0).integers(-99, 99, (8, 6, 6, 2), np.int8):
        assert device.predict(x, scores) == c.OK
        (stock,) = run_litert(tmp_path / "new.tflite", [x[None]])
        np.testing.assert_allclose(scores, (stock[0] + 128.0) / 256, atol=2 / 256)
    assert device.load(flash) == c.OK


def test_firmware_for_the_releases_selection_goes_on_with_its_moved_ranges(tmp_path):
    model, slots = circlet.load(STORED / "int8.tflite"), STORED / "int8-board.device"
    library = c.Library(model, tmp_path, level="-O0", trainable="release:0.1,all")
    device, expected = library.started(), np.load(STORED / "int8-board.npz")
    assert device.load(c.Flash(np.fromfile(slots, np.uint8).reshape(2, -1))) == c.OK
    held = {f"{part}/{n}": a for part in range(3) for n, a in device.tensors(part).items()}
    np.testing.assert_equal(held, dict(expected))
    circlet.save(circlet.restore(model, slots), tmp_path / "new.tflite")
    scores = np.zeros(3, np.float32)
    for x in np.random.default_rng(0).integers(-99, 99, (8, 6, 6, 2), np.int8):
        assert device.predict(x, scores) == c.OK
        (stock,) = run_litert(tmp_path / "new.tflite", [x[None]])
        np.testing.assert_allclose(scores, (stock[0] + 128.0) / 256, atol=2 / 256)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "trainable"),
    [("onnx-cnn", None), ("onnx-lstm", None), ("spectrum", "release:0.1,all")],
)
def test_new_firmware_loads_the_slot_of_an_onnx_model(kind, trainable, tmp_path):
    model = circlet.load(STORED / KINDS[kind][0])
    library = c.Library(model, tmp_path, loss="cross_entropy", trainable=trainable)
    device, flash = library.started(), c.Flash.holding(library, STORED / f"{kind}.device")
    assert device.load(flash) == c.OK
    for name, array in device.tensors().items():
        np.testing.assert_array_equal(
            array, np.load(STORED / f"{kind}.npz")[f"weight/{name}"].ravel()
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "spectrum"])
def test_a_half_finished_run_ends_as_it_would_have(name, tmp_path):
    """Today's defaults would train other weights of both, and the first on another loss."""
    folder, out = shutil.copytree(STORED / f"run-{name}", tmp_path / "run"), tmp_path / "a.onnx"
    files = (STORED / f"{name}.onnx", STORED / f"run-{name}-data.npz")
    run("train", *files, "-o", out, "--threads", 1, "--checkpoint", folder)
    expected = initializers(onnx.load(STORED / f"run-{name}-finished.onnx"))
    for key, array in initializers(onnx.load(out)).items():
        assert_close(array, expected[key], 1e-5)


@pytest.mark.parametrize("name", ["transformer", "spectrum"])
def test_so_does_one_that_python_resumes_an_epoch_at_a_time(name, tmp_path):
    folder = shutil.copytree(STORED / f"run-{name}", tmp_path / "run")
    data = np.load(STORED / f"run-{name}-data.npz")
    for epochs in (3, 4, 5):
        trainer = circlet.Trainer(circlet.load(STORED / f"{name}.onnx"), threads=1)
        trainer.fit(data["x"], data["y"], epochs, checkpoint=folder)
    expected = initializers(onnx.load(STORED / f"run-{name}-finished.onnx"))
    for key, array in trainer.get_weights().items():
        assert_close(array, expected[key], 1e-5)


def translated_otherwise(model):
    """As another importer might give it: with one more operator, which changes nothing."""
    graph, old = model.graph, model.outputs[0]
    new = Tensor("same", old.shape, unknown_axes=old.unknown_axes)
    nodes = (*graph.nodes, Node("MAXIMUM", (old, old), (new,)))
    return replace(model, graph=replace(graph, nodes=nodes, outputs=(new,)))


@pytest.mark.parametrize("kind", ["onnx-cnn", "onnx-lstm", "lora", "shares"])
@pytest.mark.parametrize("format_name", ["circlet", "device"])
def test_a_new_checkpoint_belongs_to_the_file_and_not_its_translation(kind, format_name, tmp_path):
    first = trainer_for(kind)
    first.load_checkpoint(STORED / f"{kind}.safetensors")
    first.save_checkpoint(tmp_path / "new", format_name)
    second = trainer_for(kind, translated_otherwise(circlet.load(STORED / KINDS[kind][0])))
    second.load_checkpoint(tmp_path / "new")
    assert_holds_stored_state(second, kind)


@pytest.mark.parametrize("kind", ["onnx-cnn", "transformer"])
def test_an_old_checkpoint_outlives_the_translation_but_fits_no_other_weights(kind, tmp_path):
    path = STORED / KINDS[kind][0]
    trainer = trainer_for(kind, translated_otherwise(circlet.load(path)))
    trainer.load_checkpoint(STORED / f"{kind}.safetensors")
    assert_holds_stored_state(trainer, kind)

    proto = onnx.load(path)
    flipped = {name: a[..., ::-1] for name, a in initializers(proto).items() if a.ndim > 1}
    other = circlet.load(write(tmp_path, with_initializers(proto, flipped)))
    with pytest.raises(circlet.CheckpointError, match="another model's"):
        trainer_for(kind, translated_otherwise(other)).load_checkpoint(
            STORED / f"{kind}.safetensors"
        )


def test_a_new_checkpoint_fits_no_other_onnx_file(tmp_path):
    trainer_for("shares").save_checkpoint(tmp_path / "new")
    proto = onnx.load(STORED / "cnn.onnx")
    other_weights = with_initializers(proto, {"stem": initializers(proto)["stem"] * 2})
    next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Tanh"
    for other, cause in ((other_weights, "frozen weights"), (proto, "operators or shapes")):
        trainer = trainer_for("shares", circlet.load(write(tmp_path, other)))
        with pytest.raises(circlet.CheckpointError, match=cause):
            trainer.load_checkpoint(tmp_path / "new")
