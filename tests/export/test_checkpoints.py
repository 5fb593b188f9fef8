"""Checkpoints of exported C: power cuts on a simulated flash, and the way to and from the host."""

import struct
import zlib

import numpy as np
import pytest

import circlet
from support import firmware as c
from support.command import run
from support.net import cnn, labelled, mlp
from support.oracles import assert_close, run_litert
from support.quantized import quantize

TEARS = {
    "nothing": lambda size: np.zeros(size, np.uint8),
    "first half": lambda size: np.uint8(0xFF) * (np.arange(size) < size // 2),
    "second half": lambda size: np.uint8(0xFF) * (np.arange(size) >= size // 2),
    "some bits": lambda size: np.random.default_rng(0).integers(256, size=size, dtype=np.uint8),
    "everything": lambda size: np.full(size, 0xFF, np.uint8),
}


# The header, the classes, four records with the head's keys, two moments, and three CRCs.
USED = 64 + 4 * 4 + 4 * 24 + 8 * 4 + 4 * 103 + 2 * 4 * 103 + 3 * 4


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c.Library(mlp(last="SOFTMAX"), tmp_path_factory.mktemp("mlp"))


def after_saves(library, count):
    device, flash = library.started(), c.Flash.blank(library)
    for seed in range(count):
        device.learn(*labelled(library.model, 2, seed))
        assert device.save(flash) == c.OK
    return device, flash


def rewritten(image, *offsets):
    """With all ones in these words of its header, and with CRCs that match."""
    for offset in offsets:
        image[offset : offset + 4] = 0xFF
    start = checksum = 0
    for end in (64, USED - 2 * 4 * 103 - 8, USED - 4):
        checksum, start = zlib.crc32(image[start:end].tobytes(), checksum), end + 4
        image[end:start] = list(struct.pack("<I", checksum))
    return image


def restarted(library, slots, status=c.OK):
    device = library.started()
    assert device.load(c.Flash(slots)) == status
    return device.state()


@pytest.mark.parametrize("tear", TEARS)
@pytest.mark.parametrize("earlier_saves", range(4))
def test_a_power_cut_at_every_write_and_erase(library, earlier_saves, tear):
    device, flash = after_saves(library, earlier_saves)
    old, changes = device.state(), 1 + library.macros["CHECKPOINT_BYTES"] // c.PAGE
    whole_from = changes
    changes += 0 if earlier_saves else changes + 1  # the first save tries both slots
    device.learn(*labelled(library.model, 2, 99))
    for cut in range(1, changes + 2):
        failing, next_start = c.Flash(flash.slots, cut, TEARS[tear]), library.started()
        assert device.save(failing) == (c.OK if cut > changes else c.FLASH_ERROR)
        status = next_start.load(c.Flash(failing.slots))
        assert status == c.OK or not earlier_saves
        allowed = [old] * (cut <= whole_from) + [device.state()] * (cut >= whole_from)
        assert next_start.state() in allowed

        # A second cut, in the save that follows, loses nothing either.
        found, again = next_start.state(), c.Flash(failing.slots, 2, TEARS["first half"])
        next_start.learn(*labelled(library.model, 2, 100))
        assert next_start.save(again) == c.FLASH_ERROR
        assert restarted(library, again.slots, c.NO_CHECKPOINT if status else c.OK) == found


def test_a_flipped_bit_falls_back_to_the_older_slot(library):
    older = after_saves(library, 1)[0].state()
    _, flash = after_saves(library, 2)
    for offset in [*range(120), *range(120, USED, 37), USED - 1]:
        slots = flash.slots.copy()
        slots[1, offset] ^= 0x10
        assert restarted(library, slots) == older


def test_a_slot_that_cannot_be_read_is_not_the_first_to_be_erased(library):
    device, flash = after_saves(library, 1)
    old, failing = device.state(), c.Flash(flash.slots, 2, TEARS["first half"])
    failing.unreadable = lambda slot, offset: slot == 0
    assert library.started().load(failing) == c.NO_CHECKPOINT
    assert device.save(failing) == c.FLASH_ERROR
    assert restarted(library, failing.slots) == old


# The image takes 1536 bytes.
OVERLAPS = {
    "back to back": ((0, 1536), 1024),
    "the other way round": ((1536, 0), 1024),
    "with a gap": ((0, 1792), 1024),
    "in one sector": ((0, 2048), 4096),
    "one page in both": ((0, 1280), 256),
    "at one address": ((0, 0), 256),
}


@pytest.mark.parametrize("layout", OVERLAPS)
def test_an_overlap_shows_before_there_is_anything_to_lose(library, layout):
    device, flash = library.started(), c.SectorFlash(library, *OVERLAPS[layout])
    assert [device.save(flash) for _ in range(3)] == [c.SLOTS_OVERLAP] * 3


@pytest.mark.parametrize("greedy", [0, 1])
def test_an_erase_that_reaches_too_far_in_one_direction_only(library, greedy):
    class Greedy(c.Flash):
        def _erase(self, _, slot):
            if slot == greedy:
                self.slots[1 - slot, -c.PAGE :] = 0xFF
            return super()._erase(_, slot)

    assert library.started().save(Greedy.blank(library)) == c.SLOTS_OVERLAP


def test_an_overlap_in_memory_that_needs_no_erase(library):
    class Ram(c.SectorFlash):
        def _erase(self, _, slot):
            return 0

        def _write(self, _, slot, offset, page):
            self.slots[slot][offset : offset + c.PAGE] = 0xFF
            return super()._write(_, slot, offset, page)

    device, flash = library.started(), Ram(library, (0, 1280), 1)
    assert [device.save(flash) for _ in range(3)] == [c.SLOTS_OVERLAP] * 3


@pytest.mark.parametrize("is_readable", [True, False])
@pytest.mark.parametrize("slot", [0, 1])
@pytest.mark.parametrize("layout", OVERLAPS)
def test_a_checkpoint_that_an_overlap_hits_is_replaced_and_then_kept(
    library, layout, slot, is_readable
):
    device, sound = after_saves(library, 1)
    flash, next_start = c.SectorFlash(library, *OVERLAPS[layout]), library.started()
    flash.slots[slot][:] = sound.slots[0]
    flash.unreadable = lambda which, _: which == slot and not is_readable and not flash.changes
    device.learn(*labelled(library.model, 2))
    assert device.save(flash) == c.SLOTS_OVERLAP
    assert next_start.load(flash) == c.OK
    assert next_start.state() == device.state()

    changes = flash.changes
    assert device.save(flash) == c.SLOTS_OVERLAP
    if layout not in ("one page in both", "at one address"):  # no room for a mark
        assert flash.changes == changes


def test_an_overlap_that_hits_another_exports_checkpoint_is_reported(library):
    flash = c.SectorFlash(library, *OVERLAPS["back to back"])
    flash.slots[0][:] = rewritten(after_saves(library, 1)[1].slots[0], 16, 36)  # both digests
    assert library.started().save(flash) == c.SLOTS_OVERLAP


@pytest.mark.parametrize(("sector", "size"), [(256, 1536), (1024, 2048), (4096, 4096), (528, 1584)])
@pytest.mark.parametrize("slot", [0, 1])
def test_slots_rounded_by_the_macro_work_also_after_an_overlap(
    library, tmp_path, sector, size, slot
):
    check = (
        f'#include "net.h"\ntypedef char a[NET_SLOT_BYTES({sector - 1} + 1) == {size} ? 1 : -1];'
    )
    (tmp_path / "a.c").write_text(check)
    c.call(tmp_path, "cc", "-fsyntax-only", "-I", library.folder, "a.c")

    device, sound = after_saves(library, 1)
    old = c.SectorFlash(library, *OVERLAPS["back to back"])
    old.slots[slot][:] = sound.slots[0]
    device.learn(*labelled(library.model, 2))
    assert device.save(old) == c.SLOTS_OVERLAP
    flash = c.SectorFlash(library, (0, size), sector)
    if size > 1584:
        flash.chip[:3072] = old.chip[:3072]
    for seed in range(3):
        device.learn(*labelled(library.model, 2, seed))
        assert device.save(flash) == c.OK
        assert restarted(library, flash.slots) == device.state()


def test_sequence_numbers_wrap_around(library, tmp_path):
    device, flash = after_saves(library, 1)
    rewritten(flash.slots[0], 8)
    assert restarted(library, flash.slots) == device.state()
    device.learn(*labelled(library.model, 2))
    assert device.save(flash) == c.OK
    assert restarted(library, flash.slots) == device.state()
    flash.slots.tofile(tmp_path / "dump.bin")
    trainer = library.trainer()
    trainer.load_checkpoint(tmp_path / "dump.bin")
    assert trainer.get_optimizer_state()["step"] == 2


def test_the_host_and_the_device_go_on_from_each_other(library, tmp_path):
    device, flash = after_saves(library, 3)
    flash.slots.tofile(tmp_path / "dump.bin")
    trainer, (x, y) = library.trainer(), labelled(library.model, 4)
    trainer.load_checkpoint(tmp_path / "dump.bin")
    for _ in range(2):
        assert_close(trainer.step(x, y), device.learn(x, y))

    trainer.save_checkpoint(tmp_path / "image.bin", format="device")
    flash, device = c.Flash.blank(library), library.started()
    flash.slots[1] = np.fromfile(tmp_path / "image.bin", np.uint8)
    assert device.load(flash) == c.OK
    assert device.step() == 5
    for _ in range(2):
        assert_close(trainer.step(x, y), device.learn(x, y))


def test_another_models_checkpoint_is_refused_on_both_sides(tmp_path):
    ours, theirs = (mlp(last="SOFTMAX", seed=seed) for seed in (0, 1))
    library = c.Library(ours, tmp_path / "c", trainable="last:1")
    circlet.Trainer(theirs, trainable="last:1").save_checkpoint(tmp_path / "a.bin", format="device")
    flash = c.Flash.blank(library)
    flash.slots[0] = np.fromfile(tmp_path / "a.bin", np.uint8)
    assert restarted(library, flash.slots, c.OTHER_MODEL) == library.started().state()
    with pytest.raises(circlet.CheckpointError, match="another model's"):
        circlet.restore(ours, tmp_path / "a.bin", "last:1")
    (tmp_path / "a.bin").write_bytes(flash.slots[0, :100].tobytes())
    with pytest.raises(circlet.CheckpointError, match="no whole device checkpoint"):
        circlet.restore(theirs, tmp_path / "a.bin", "last:1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_int8", "trainable"), [(False, "all"), (False, "lora:2"), (False, "all@0.5"), (True, "all")]
)
def test_restore_gives_a_file_that_predicts_as_the_device_does(tmp_path, is_int8, trainable):
    circlet.save(quantize(cnn()) if is_int8 else cnn(), tmp_path / "old.tflite")
    model = circlet.load(tmp_path / "old.tflite")
    library = c.Library(model, tmp_path / "c", trainable=trainable, optimizer=circlet.Adam(0.01))
    device, flash, (x, y) = library.started(), c.Flash.blank(library), labelled(model, 4)
    x = (40 * x.clip(-3, 3)).astype(np.int8) if is_int8 else x
    before, after = np.zeros((2, 1, 4), np.float32)
    device.predict(x[0], before)
    for _ in range(8):
        device.learn(x, y)
        assert device.save(flash) == c.OK
    device.predict(x[0], after)
    for slot in (0, 1):
        flash.slots[slot].tofile(tmp_path / f"{slot}.bin")
    arguments = ("old.tflite", "0.bin", "1.bin", "--trainable", trainable, "-o", "new.tflite")
    run("restore", *arguments, cwd=tmp_path)
    (scores,) = run_litert(tmp_path / "new.tflite", [x[:1]])
    assert np.abs(after - before).max() > 0.1
    if is_int8:
        np.testing.assert_allclose((scores + 128.0) / 256, after, atol=4 / 256)
    else:
        assert_close(scores, after)


@pytest.mark.parametrize("trainable", ["all", "last:1"])
def test_restore_after_a_firmware_with_other_settings(library, tmp_path, trainable):
    _, flash = after_saves(library, 4)
    updated = c.Library(library.model, tmp_path / "c", optimizer="sgd", trainable=trainable)
    device = updated.started()
    if trainable == "all":
        assert device.load(flash) == c.OK
    else:  # the old checkpoint has learned more than this firmware can hold
        assert device.save(flash) == c.NEEDS_RESTORE
        assert device.erase(flash) == c.OK
    device.learn(*labelled(library.model, 2))
    assert device.save(flash) == c.OK
    flash.slots.tofile(tmp_path / "dump.bin")
    restored = circlet.restore(library.model, tmp_path / "dump.bin", trainable)
    for name, values in device.tensors().items():
        np.testing.assert_array_equal(restored.parameters[name].data.ravel(), values)


def test_a_save_that_would_change_nothing_only_reads(library):
    device, flash = after_saves(library, 2)
    for options in (0, c.WITHOUT_MOMENTS):
        assert device.save_as(flash, options) == c.OK
        flash.changes, again = 0, library.started()
        assert again.load(flash) == c.OK
        for each in (device, again):
            assert each.save_as(flash, options) == each.save_as(flash, options | c.ON_TRIAL) == c.OK
        assert flash.changes == 0
    assert again.state() == (0, device.state()[1][:4] + library.started().state()[1][4:])

    changes = (lambda: device.set_step(9), lambda: device.write(2, 3, 3, 1, np.float32([7])))
    for change in changes:
        assert device.save(flash) == change() == device.save(flash) == c.OK
        assert restarted(library, flash.slots) == device.state()
    assert device.save_as(flash, 4) == c.BAD_ARGUMENT


def test_the_host_leaves_a_trial_out_as_the_device_does(library, tmp_path, caplog):
    (device, flash), dump = after_saves(library, 2), tmp_path / "dump.bin"

    def restored(**keywords):
        flash.slots.tofile(dump)
        tensors = circlet.restore(library.model, dump, **keywords).parameters.values()
        return [tensor.data.tobytes() for tensor in tensors]

    old = device.state()
    with pytest.raises(circlet.CheckpointError, match="no state on trial"):
        restored(trial=True)
    device.learn(*labelled(library.model, 2, 7))
    assert device.save_as(flash, c.ON_TRIAL) == c.OK
    assert restarted(library, flash.slots) == old
    assert (restored(), restored(trial=True)) == (old[1][:4], device.state()[1][:4])
    assert "never confirmed" in caplog.text
    assert device.confirm(flash) == c.OK
    assert restored() == device.state()[1][:4]

    assert device.erase(flash) == c.OK
    assert (flash.slots == 0xFF).all() and device.state() == library.started().state()
    assert device.save_as(flash, c.ON_TRIAL) == c.OK
    with pytest.raises(circlet.CheckpointError, match="only a state on trial"):
        restored()


def test_a_read_that_fails_twice_is_tried_again(library):
    (device, flash), again = after_saves(library, 2), library.started()
    failures = iter([True, True])
    flash.unreadable = lambda slot, offset: (slot, offset) == (1, 256) and next(failures, False)
    assert (again.load(flash), again.state()) == (c.OK, device.state())


def test_a_checkpoint_that_a_load_missed_is_not_saved_over(library):
    (device, flash), again = after_saves(library, 1), library.started()
    flash.unreadable, flash.changes = lambda slot, offset: True, 0
    assert again.load(flash) == c.NO_CHECKPOINT
    flash.unreadable = lambda slot, offset: False
    assert (again.save(flash), flash.changes) == (c.NOT_LOADED, 0)
    assert (again.load(flash), again.state()) == (c.OK, device.state())
    assert again.save(flash) == c.OK


@pytest.mark.parametrize("saves", [1, 2])
@pytest.mark.parametrize("action", ["save", "roll_back"])
def test_the_good_slot_is_spared_while_nothing_can_be_read(library, saves, action):
    device, flash = after_saves(library, saves)
    old, flash.unreadable = device.state(), lambda slot, offset: True
    device.learn(*labelled(library.model, 2))
    assert getattr(device, action)(flash) == c.FLASH_ERROR
    device.save_as(flash, c.ON_TRIAL)
    assert restarted(library, flash.slots) == old


def test_memory_that_an_erase_leaves_as_it_is_does_not_count_as_erased(library):
    class Lazy(c.Flash):
        def _erase(self, _, slot):
            return 0

    device, flash = after_saves(library, 1)
    assert device.erase(Lazy(flash.slots)) == c.FLASH_ERROR


@pytest.mark.parametrize("page_bytes", [0, 1.5, 1 << 20])
def test_an_impossible_page_is_refused(tmp_path, page_bytes):
    with pytest.raises(circlet.SettingsError, match="page_bytes"):
        circlet.export_c(mlp(), tmp_path, loss="mse", page_bytes=page_bytes)


@pytest.mark.parametrize("options", [0, c.ON_TRIAL])
def test_a_checkpoint_that_was_never_loaded_is_not_saved_over(library, options):
    (device, flash), again = after_saves(library, 2), library.started()
    flash.changes = 0
    assert (again.save_as(flash, options), flash.changes) == (c.NOT_LOADED, 0)
    assert restarted(library, flash.slots) == device.state()
    assert again.erase(flash) == again.save_as(flash, options) == c.OK


def test_a_loaded_trial_counts_as_loaded(library):
    (device, flash), again = after_saves(library, 1), library.started()
    device.learn(*labelled(library.model, 2, 7))
    assert device.save_as(flash, c.ON_TRIAL) == c.OK
    assert again.load_trial(flash) == again.confirm(flash) == c.OK
    assert restarted(library, flash.slots) == device.state()


def test_a_first_save_that_failed_can_be_tried_again(library):
    blank = c.Flash.blank(library).slots
    changes = 2 * (1 + blank.shape[1] // c.PAGE)
    for cut in range(1, changes + 1):
        device, failing = library.started(), c.Flash(blank, cut, TEARS["everything"])
        assert device.save(failing) == c.FLASH_ERROR
        assert device.save(c.Flash(failing.slots)) == c.OK


@pytest.mark.parametrize("tear", ["nothing", "first half", "some bits"])
def test_restore_passes_over_a_save_that_a_power_cut_ended(library, tear, tmp_path, caplog):
    device, flash = after_saves(library, 2)
    old, failing = device.state()[1][:4], c.Flash(flash.slots, 4, TEARS[tear])
    device.learn(*labelled(library.model, 2, 7))
    assert device.save(failing) == c.FLASH_ERROR
    failing.slots.tofile(tmp_path / "dump.bin")
    tensors = circlet.restore(library.model, tmp_path / "dump.bin").parameters.values()
    assert [tensor.data.tobytes() for tensor in tensors] == old
    assert "step 2, and left out" in caplog.text


@pytest.mark.parametrize("damage", ["flipped", "cut in the weights", "cut in the moments"])
def test_restore_does_not_pass_over_a_newer_save_that_finished(library, damage, tmp_path):
    slots, dump = after_saves(library, 2)[1].slots, tmp_path / "dump.bin"
    slots[1, 200] ^= damage == "flipped"
    kept = {"cut in the weights": 300, "cut in the moments": 1024}.get(damage)
    dump.write_bytes(slots[0].tobytes() + slots[1, :kept].tobytes())
    with pytest.raises(circlet.CheckpointError, match=r"of step 2, is damaged.*back to step 1"):
        circlet.restore(library.model, dump)
    slots[0].tofile(dump)
    circlet.restore(library.model, dump)
