"""What a device has learned outlives a firmware update, and the host reads it alike."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.ir.storage import along_axis
from support import firmware as c
from support.command import run
from support.net import Net, cnn, labelled, mlp
from support.onnx_models import build, write
from support.oracles import assert_close, run_litert
from support.quantized import quantize

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "stored"
ROOM = 8192
MODEL = mlp(last="SOFTMAX")


def named(model, names):
    return replace(model, card=model.card.with_class_names(tuple(names) if names else None))


def grown(model, classes, names=None):
    return named(circlet.replace_head(model, classes, keep=True), names)


def fresh(names):
    return named(circlet.replace_head(MODEL, len(names)), names)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def build_library(model, **settings):
        return c.Library(model, tmp_path_factory.mktemp("c"), level="-O0", **settings)

    return build_library


def taught(library, flash=None, saves=2):
    """The host trains, and the device saves each step."""
    flash = flash or c.Flash(np.full((2, ROOM), 0xFF))
    device, trainer = library.started(), library.trainer()
    device.load(flash)
    x, y = labelled(library.model, 1 if library.macros["FUSED_UPDATE"] else 8)
    x = (40 * x.clip(-3, 3)).astype(np.int8) if library.model.inputs[0].quantization else x
    for _ in range(saves):
        trainer.step(x, y)
        device.take(trainer)
        assert device.save(flash) == c.OK
    return trainer, flash


def loaded(library, flash, folder, status=c.OK):
    """The weights that the device loads, once the host is seen to agree."""
    device, trainer = library.started(), library.trainer()
    first, dump = device.state(), folder / "dump.bin"
    getattr(flash, "chip", flash.slots).tofile(dump)
    assert device.load(flash) == status
    if status in (c.OTHER_MODEL, c.NEEDS_RESTORE):
        assert device.state() == first
        if status == c.NEEDS_RESTORE:
            held = dump.read_bytes()
            assert device.save(flash) == status
            assert getattr(flash, "chip", flash.slots).tobytes() == held
        cause = "another model's" if status == c.OTHER_MODEL else "be lost|cannot be told"
        with pytest.raises(circlet.CheckpointError, match=cause):
            trainer.load_checkpoint(dump)
        return None
    trainer.load_checkpoint(dump)
    like_host = library.started()
    like_host.take(trainer)
    assert device.state() == like_host.state()
    return trainer


def weights_of(trainer):
    return [tensor.data for tensor in trainer.model.parameters.values()]


def assert_moments_are_fresh(trainer):
    state = trainer.get_optimizer_state()
    assert state.pop("step") == 0
    assert not any(array.any() for moment in state.values() for array in moment.values())


OPTIMIZERS = {"adam": "adam", "sgd": "sgd", "momentum": circlet.SGD(0.1, momentum=0.9)}


@pytest.fixture(scope="module")
def by_optimizer(built):
    return {name: built(MODEL, optimizer=optimizer) for name, optimizer in OPTIMIZERS.items()}


@pytest.mark.parametrize("new", OPTIMIZERS)
@pytest.mark.parametrize("old", OPTIMIZERS)
def test_another_optimizer_keeps_the_weights(by_optimizer, tmp_path, old, new):
    before, flash = taught(by_optimizer[old])
    after = loaded(by_optimizer[new], flash, tmp_path)
    np.testing.assert_equal(after.get_weights(), before.get_weights())
    if old == new:
        np.testing.assert_equal(after.get_optimizer_state(), before.get_optimizer_state())
    elif new == "adam":
        assert_moments_are_fresh(after)


def back_to_back(library, sector, chip=None):
    """As the manual lays the slots out, so slot 1 moves when their size changes."""
    size = library.macros["CHECKPOINT_BYTES"]
    flash = c.SectorFlash(library, (0, size + -size % sector), sector, ROOM)
    flash.chip[:] = 0xFF if chip is None else chip
    return flash


@pytest.mark.parametrize("sector", [256, 1024])
@pytest.mark.parametrize("saves", [1, 2, 3])
@pytest.mark.parametrize(
    ("old", "new"), [("sgd", "adam"), ("momentum", "adam"), ("adam", "sgd"), ("adam", "momentum")]
)
def test_slots_that_move_with_their_size(by_optimizer, tmp_path, old, new, saves, sector):
    old, new = by_optimizer[old], by_optimizer[new]
    before, flash = taught(old, back_to_back(old, sector), saves)
    previous, _ = taught(old, None, saves - 1)
    moved = back_to_back(new, sector, flash.chip)
    np.testing.assert_equal(loaded(new, moved, tmp_path).get_weights(), before.get_weights())

    def weights_in(chip):
        device = new.started()
        assert device.load(back_to_back(new, sector, chip)) in (c.OK, c.NO_CHECKPOINT)
        return device.state()[1][:4]

    def as_bytes(trainer):
        return [array.tobytes() for array in trainer.get_weights().values()]

    # Only where the old slot 1 now lies in both slots can a cut fall back by one save.
    start, seam = flash.starts[1], moved.starts[1]
    straddles = saves == 2 and start < 2 * seam and start + 768 > seam
    allowed = [as_bytes(before), as_bytes(new.trainer())]
    for action, more in {"save": [as_bytes(previous)] * straddles, "erase": []}.items():
        for cut in range(1, 99):
            device, failing = new.started(), back_to_back(new, sector, flash.chip)
            assert device.load(failing) == device.reset_weights() == c.OK
            failing.cut, failing.tear = cut, lambda size: np.uint8(0xFF) * (np.arange(size) < 99)
            status = getattr(device, action)(failing)
            assert weights_in(failing.chip) in allowed + more
            if status == c.OK:
                break
        assert (status, weights_in(failing.chip)) == (c.OK, allowed[1])


def test_an_image_is_followed_from_one_slot_into_the_other(by_optimizer, tmp_path):
    old, new = by_optimizer["sgd"], by_optimizer["momentum"]
    before, flash = taught(old, back_to_back(old, 256))
    moved = back_to_back(new, 256, flash.chip)
    moved.unreadable = lambda _, offset: offset >= moved.starts[1]
    np.testing.assert_equal(loaded(new, moved, tmp_path).get_weights(), before.get_weights())
    device = new.started()
    assert device.load(moved) == c.OK
    assert device.save_as(moved, c.ON_TRIAL) == c.SLOTS_OVERLAP
    assert moved.changes == 0


@pytest.fixture(scope="module")
def pets(built):
    return taught(built(fresh(["cat", "dog", "fox"])))


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (["cat", "dog", "fox", "owl"], [0, 1, 2]),
        (["ant", "cat", "cow", "dog", "fox"], [1, 3, 4]),
        (["fox", "cat", "dog"], [1, 2, 0]),
        (["cat", "dog", "2"], [0, 1, 2]),
        (["cat", "dog", "owl"], None),
        (["cat", "dog"], None),
        (["dog", "cat", "2"], None),
    ],
)
def test_classes_go_by_their_names(built, pets, tmp_path, names, rows):
    before, flash = pets
    after = loaded(built(fresh(names)), flash, tmp_path, c.OK if rows else c.NEEDS_RESTORE)
    if rows:
        np.testing.assert_equal(weights_of(after)[:2], weights_of(before)[:2])
        for old, new in zip(weights_of(before)[2:], weights_of(after)[2:], strict=True):
            np.testing.assert_array_equal(new[rows], old)
            assert not np.delete(new, rows, 0).any()


def test_classes_without_names_keep_their_indices_only_on_the_same_head(built, tmp_path):
    before, flash = taught(built(MODEL))
    after = loaded(built(grown(MODEL, 6)), flash, tmp_path)
    for old, new in zip(weights_of(before), weights_of(after), strict=True):
        np.testing.assert_array_equal(new[: len(old)], old)
    assert_moments_are_fresh(after)
    loaded(built(circlet.replace_head(MODEL, 6)), flash, tmp_path, c.OTHER_MODEL)
    loaded(built(grown(MODEL, 5, "abcde")), flash, tmp_path, c.NEEDS_RESTORE)
    loaded(built(grown(mlp(last="SOFTMAX", seed=1), 6)), flash, tmp_path, c.OTHER_MODEL)


def test_only_the_host_can_name_a_new_head_s_classes_afterwards(built, tmp_path):
    before, flash = taught(built(circlet.replace_head(MODEL, 3)))
    device = built(fresh("abc")).started()
    assert device.load(flash) == device.save(flash) == c.NEEDS_RESTORE
    flash.slots.tofile(tmp_path / "dump.bin")
    restored = circlet.restore(fresh("abc"), tmp_path / "dump.bin")
    np.testing.assert_equal([t.data for t in restored.parameters.values()], weights_of(before))
    loaded(built(fresh("012")), flash, tmp_path)


def test_the_file_s_own_classes_may_be_named_in_an_update(built, tmp_path):
    before, flash = taught(built(MODEL))
    after = loaded(built(named(MODEL, "abcd")), flash, tmp_path)
    np.testing.assert_equal(weights_of(after), weights_of(before))


def test_the_same_weights_in_another_graph_are_refused(built, pets, tmp_path):
    net = Net()
    y = net.dense(net.dense(net.input(1, 6), 9, activation="RELU6"), 4)
    other = named(
        circlet.replace_head(net.model(net.op("SOFTMAX", y)), 4), ["cat", "dog", "fox", "a"]
    )
    loaded(built(other), pets[1], tmp_path, c.OTHER_MODEL)


def test_more_in_training_loads_and_less_is_refused(built, tmp_path):
    few, more = built(MODEL, trainable="layer:1@0.3-0.6,last:1@bias"), built(MODEL)
    before, flash = taught(few)
    np.testing.assert_equal(weights_of(loaded(more, flash, tmp_path)), weights_of(before))
    taught(more, flash, saves=1)
    loaded(few, flash, tmp_path, c.NEEDS_RESTORE)  # though its own older one is still there


def test_an_int8_head_grows_a_row_at_a_time(built, tmp_path):
    circlet.save(named(quantize(cnn()), "abcd"), tmp_path / "old.tflite")
    model, adam = circlet.load(tmp_path / "old.tflite"), circlet.Adam(0.01)
    old = built(grown(model, 5, "abcde"), trainable="last:1@0.8-1", optimizer=adam)
    before, flash = taught(old)
    new = built(grown(model, 6, "abcdfe"), trainable="layer:1@bias,last:1@0.67-1")
    after = loaded(new, flash, tmp_path)
    old_row, (zeros, new_row) = (
        next(a for name, a in each.get_weights().items() if "[" in name) for each in (before, after)
    )
    assert old_row.any() and not zeros.any()
    np.testing.assert_array_equal(new_row, old_row[0])

    flags = ["--add-classes", 2, "--class-names", "a,b,c,d,f,e", "--trainable", "last:1"]
    run("restore", "old.tflite", "dump.bin", *flags, "-o", "new.tflite", cwd=tmp_path)
    circlet.save(before.model, tmp_path / "before.tflite")
    x = [np.random.default_rng(0).integers(-99, 99, (1, 6, 5, 3)).astype(np.int8)]
    (expected,), (scores,) = (run_litert(tmp_path / f"{n}.tflite", x) for n in ("before", "new"))
    shares, expected = scores[0, [0, 1, 2, 3, 5]] + 128.0, expected[0] + 128.0
    np.testing.assert_allclose(shares / shares.sum(), expected / expected.sum(), atol=0.02)


def test_an_onnx_head_whose_classes_are_columns(built, tmp_path):
    text = "(float[N, 6] x) => (float[N, 3] y) { h = MatMul(x, a) \n r = Relu(h) \n"
    text += "s = MatMul(r, w) \n t = Add(s, b) \n y = Softmax(t) }"
    model = circlet.load(write(tmp_path, build(text, a=(6, 5), w=(5, 3), b=(3,))))
    before, flash = taught(built(named(model, "abc")))
    new = built(named(circlet.replace_head(model, 4), "cxab"))
    after = loaded(new, flash, tmp_path).get_weights()
    for name in ("w", "b"):
        np.testing.assert_array_equal(after[name][..., [2, 3, 0]], before.get_weights()[name])


def test_int8_masters_take_a_byte_each_and_load_both_ways(built, tmp_path):
    model = quantize(cnn())
    settings = {"optimizer": circlet.SGD(0.01), "fused_update": True}
    floats, codes = built(model, **settings), built(model, masters="int8", **settings)
    assert codes.macros["CHECKPOINT_BYTES"] < floats.macros["CHECKPOINT_BYTES"] / 2
    before, flash = taught(codes)
    for library in (codes, floats):
        np.testing.assert_equal(
            loaded(library, flash, tmp_path).get_weights(), before.get_weights()
        )
    before.save_checkpoint(tmp_path / "slot.bin", format="device")
    image = np.fromfile(tmp_path / "slot.bin", np.uint8)
    np.testing.assert_array_equal(image[68:-260], flash.slots[1, 68 : len(image) - 260])

    before, flash = taught(floats)
    for name, array in loaded(codes, flash, tmp_path).get_weights().items():
        tensor, learned = model.parameters[name], before.get_weights()[name]
        step = along_axis(tensor.quantization.scale, tensor.quantization.axis, tensor.rank)
        if tensor.dtype == np.int8:
            learned = np.clip(np.rint(learned / step), -127, 127) * step
        assert_close(array, learned)
    before.set_weights({name: 2 * array for name, array in before.get_weights().items()})
    device = floats.started()
    assert device.load(flash) == c.OK
    device.take(before)
    assert device.save(flash) == c.OK
    loaded(codes, flash, tmp_path, c.SATURATED)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_slots_of_an_int8_board(built, tmp_path, version, optimizer):
    """Those of version 1 are from the last firmware to write it, which kept inner ranges.

    The slots lay back to back, and have another size now in all cases but one."""
    model = circlet.load(STORED / "v1-kinds/int8.tflite")
    slots = np.fromfile(STORED / f"boards/{version}-int8.device", np.uint8).reshape(2, -1)
    library = built(model, optimizer=optimizer)
    chip = np.pad(slots.ravel(), (0, ROOM - slots.size), constant_values=0xFF)
    trainer = loaded(library, back_to_back(library, 256, chip), tmp_path)
    expected, state = np.load(STORED / f"boards/{version}-int8.npz"), trainer.get_optimizer_state()
    parts = [trainer.get_weights() | {"activation ranges": state["ranges"]}]
    for part, arrays in enumerate(parts + [state[kind] for kind in "mv" if kind in state]):
        for name, array in arrays.items():
            np.testing.assert_array_equal(array.ravel(), expected[f"{part}/{name}"])


def test_a_stored_slot_with_codes_and_names_loads_into_a_grown_model(built, tmp_path):
    """The other slot holds a state on trial."""
    model = circlet.load(STORED / "v1-kinds/int8.tflite")
    slots = np.fromfile(STORED / "boards/v2-codes.device", np.uint8).reshape(2, -1)
    trainer = loaded(built(grown(model, 4, "abcd")), c.Flash(slots), tmp_path)
    expected = np.load(STORED / "boards/v2-codes.npz")
    for name, array in trainer.get_weights().items():
        old = expected[f"0/{name}"]
        np.testing.assert_array_equal(array.ravel()[: old.size], old)


@pytest.mark.parametrize("damage", ["flipped", "cut", None])
def test_restore_says_when_it_passes_over_a_slot(damage, caplog, tmp_path):
    trainer, (x, y) = circlet.Trainer(MODEL), labelled(MODEL, 4)
    paths = [tmp_path / "slot0.bin", tmp_path / "slot1.bin"]
    for path in paths:
        trainer.step(x, y)
        trainer.save_checkpoint(path, format="device")
    content = bytearray(paths[1].read_bytes())
    content[200] ^= damage == "flipped"
    paths[1].write_bytes(content[:300] if damage == "cut" else content)
    circlet.restore(MODEL, paths)
    assert ("step 1, and left out" in caplog.text) == bool(damage)


def test_the_readme_s_command_restores_the_scaling_and_the_names(tmp_path):
    circlet.save(MODEL, tmp_path / "a.tflite")
    x = labelled(MODEL, 16)[0]
    rows = (",".join([*map(str, 100 * row), "abcd"[i % 4]]) for i, row in enumerate(x))
    (tmp_path / "a.csv").write_text("\n".join(rows))
    data = ("--data", tmp_path / "a.csv", "--scale", "0.01", "--mean=-0.5", "--lr", "0.01")
    run("export-c", tmp_path / "a.tflite", "-o", tmp_path / "c", "--class-names=a,b,c,d", *data)
    flags = (tmp_path / "c/README.md").read_text().split("slot1.bin")[-1].split()[:-2]
    circlet.Trainer(MODEL).save_checkpoint(tmp_path / "slot.bin", format="device")
    run(
        "restore", tmp_path / "a.tflite", tmp_path / "slot.bin", *flags, "-o", tmp_path / "b.tflite"
    )
    card = circlet.load(tmp_path / "b.tflite").card
    assert (card.input(0).scaling.scale, card.input(0).scaling.mean) == ((0.01,), (-0.5,))
    assert card.class_names == tuple("abcd")
