"""An export's RAM and flash: what is stated, what a budget changes, and what the linker finds."""

import logging
import re
import subprocess

import numpy as np
import pytest

import circlet
from circlet.export.code_size import measured_sizes
from circlet.export.sources import DEFINITION
from circlet.kernels.boards import BOARDS
from circlet.kernels.library import C_SOURCES
from support import firmware as c
from support.command import run, run_json
from support.kernel_files import kernel_files_for
from support.net import Net, cnn, labelled, mlp, random_batch
from support.random_graphs import random_model

KIB = 1024
PLAIN = {"loss": "mse", "optimizer": "sgd"}


def dense(*widths):
    net = Net()
    x = net.input(1, widths[0])
    for width in widths[1:]:
        x = net.dense(x, width, activation="RELU")
    return net.model(net.dense(x, 4))


def deep(size, layers=6):
    """Few weights, and large activations."""
    net = Net()
    x = net.input(1, size, size, 1)
    for _ in range(layers):
        x = net.op("TANH", net.conv(x, 4))
    return net.model(net.dense(net.reshape(net.conv(x, 1), 1, size * size), 2))


def linked_sizes(folder):
    text = (folder / "Makefile").read_text()
    return [int(re.search(rf"{kind}_BYTES \?= (\d+)", text)[1]) for kind in ("RAM", "FLASH")]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_stated_sizes_are_those_of_the_files(tmp_path):
    plan = circlet.export_c(mlp(), tmp_path, target="cortex-m4", name="net", loss="mse")
    assert plan == circlet.plan(mlp(), target="cortex-m4", loss="mse")
    assert plan.flash_weight_bytes == (tmp_path / "net_weights.bin").stat().st_size
    assert 0 <= plan.slot_bytes - c.macros(tmp_path, "net")["CHECKPOINT_BYTES"] < 4 * KIB
    assert f"at most {plan.flash_bytes} " in (tmp_path / "README.md").read_text()
    assert linked_sizes(tmp_path) == [256 * KIB, 1024 * KIB]
    assert circlet.plan(mlp(), loss="mse").flash_bytes == 0


def test_a_refusal_names_the_flash_that_works_and_flags_that_help(tmp_path):
    model, settings = dense(64, 64), {"target": "cortex-m4", "loss": "mse"}
    with pytest.raises(circlet.BudgetError, match=r"flash.*would fit with optimizer='sgd'") as info:
        circlet.export_c(model, tmp_path / "out", flash="110KiB", **settings)
    assert not (tmp_path / "out").exists()
    assert circlet.plan(model, flash="110KiB", optimizer="sgd", **settings).flash_bytes <= 110 * KIB
    smallest = info.value.smallest_bytes
    assert circlet.plan(model, flash=smallest, **settings).flash_bytes == smallest


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"flash": "1MiB"}, "needs target"),
        ({"flash": "lots", "target": "rv32"}, "flash must be a number of bytes"),
        ({"flash": 0, "target": "rv32"}, "flash must be a number of bytes"),
        ({"trainable": "auto", "target": "generic"}, "needs memory"),
    ],
)
def test_a_bad_budget_is_refused(given, message):
    with pytest.raises(circlet.SettingsError, match=message):
        circlet.plan(mlp(), loss="mse", **given)


def test_a_board_keeps_to_its_own_ram(caplog):
    settings = PLAIN | {"target": "cortex-m3"}
    assert circlet.plan(deep(32), memory="1MiB", **settings).total_ram_bytes > 128 * KIB
    assert circlet.plan(deep(32), **settings).total_ram_bytes <= 128 * KIB
    assert not warnings_in(caplog)


def test_what_no_common_chip_holds_is_exported_with_a_warning(tmp_path, caplog):
    plan = circlet.export_c(dense(256, 128), tmp_path, target="cortex-m0plus", loss="mse")
    assert plan.arena_bytes == plan.smallest_bytes
    ram, flash = warnings_in(caplog)
    assert "128.0 KiB of RAM" in ram and f"{plan.total_ram_bytes:,} bytes" in ram
    assert "512.0 KiB of flash" in flash and f"{plan.flash_bytes:,} bytes" in flash
    assert "would fit with" in ram and "would fit with" in flash
    assert linked_sizes(tmp_path) == [1024 * KIB, 1024 * KIB]


@pytest.mark.slow
@pytest.mark.parametrize("is_int8", [False, True], ids=["float", "int8"])
def test_copies_that_are_only_faster_give_way_to_the_budget(tmp_path, is_int8):
    net = Net()
    x = net.conv(net.conv(net.input(1, 12, 12, 16), 32, activation="RELU"), 32, activation="RELU")
    model = net.model(net.dense(net.reshape(net.pool("MAX", x), 1, 36 * 32), 3))
    (x,), (y,) = random_batch(model.inputs, 6), random_batch(model.outputs, 6)
    model = circlet.quantize(model, x) if is_int8 else model
    settings = PLAIN | {"trainable": "last:1", "batch_size": 2, "target": "aarch64"}
    fast = circlet.plan(model, **settings)
    lean = circlet.plan(model, flash=fast.flash_bytes - 1, **settings)
    assert lean.flash_weight_bytes < 0.8 * fast.flash_weight_bytes
    settings |= {"flash": lean.flash_bytes}
    c.assert_follows_host(model, x, y, tmp_path, settings.pop("target"), "CFLAGS=-O0", **settings)
    assert (tmp_path / "net_weights.bin").stat().st_size == lean.flash_weight_bytes


@pytest.mark.slow
def test_the_choice_of_weights_respects_both_budgets():
    model = dense(32, 64, 64, 64)
    data = random_batch(model.inputs, 16), random_batch(model.outputs, 16)
    settings = {"target": "cortex-m4", "loss": "mse", "trainable": "auto", "data": data}
    whole = circlet.plan(model, **settings)
    assert whole.weight_count == circlet.plan(model, loss="mse").weight_count
    flash, memory = whole.flash_bytes - 100 * KIB, whole.arena_bytes // 4
    by_flash = circlet.plan(model, flash=flash, **settings)
    by_both = circlet.plan(model, flash=flash, memory=memory, **settings)
    assert max(by_flash.flash_bytes, by_both.flash_bytes) <= flash
    assert by_both.arena_bytes <= memory < by_flash.arena_bytes
    assert 1000 < by_both.weight_count < by_flash.weight_count < whole.weight_count


@pytest.mark.slow
def test_the_commands_take_the_budget_and_print_the_sizes(tmp_path):
    circlet.save(cnn(), model := tmp_path / "cnn.tflite")
    np.savez(data := tmp_path / "data.npz", **dict(zip("xy", labelled(cnn(), 40), strict=True)))
    flags = ["--target", "rv32", "--flash", "192KiB"]
    planned = run_json("plan", model, *flags)
    more = ["--trainable", "auto", "--lr", "0.01", "--data", data, "-o", tmp_path / "out"]
    for printed in (run("plan", model, *flags), run("export-c", model, *flags, *more)):
        assert re.search(rf"firmware's flash +{planned['flash_bytes']:,} B", printed.stdout)
        assert re.search(rf"firmware's RAM +{planned['total_ram_bytes']:,} B", printed.stdout)
    assert linked_sizes(tmp_path / "out") == [256 * KIB, 192 * KIB]


@pytest.mark.slow
def test_the_linker_counts_the_slots(tmp_path):
    c.require(*c.TOOLS["cortex-m4"])
    plan = circlet.export_c(dense(96, 96), tmp_path, target="cortex-m4", loss="mse")
    command = ["make", f"FLASH_BYTES={2 * plan.slot_bytes}"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "no room for the two slots" in built.stderr


@pytest.mark.slow
def test_every_kernel_has_been_measured():
    files = {name for board in BOARDS for name in kernel_files_for(board)}
    defined = {n for name in files for n in DEFINITION.findall((C_SOURCES / name).read_text())}
    assert measured_sizes().keys() == BOARDS.keys(), "run tools/measure_code.py"
    assert defined <= set().union(*measured_sizes().values()), "run tools/measure_code.py"


def sample_exports(index):
    int8 = circlet.quantize(cnn(), labelled(cnn(), 8)[0], format="tflite")
    masters = {"masters": "int8", "fused_update": True}
    return [
        (int8, masters if index % 2 else {}),
        (random_model(index), {"loss": "mse", "trainable": "all"}),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("index", "target"), list(enumerate(BOARDS)))
def test_the_stated_sizes_bound_those_that_are_linked(tmp_path, index, target):
    c.require(*c.TOOLS[target])
    for model, settings in sample_exports(index):
        plan = circlet.export_c(model, tmp_path, target=target, name="net", **settings)
        text, data, bss = map(int, re.findall(r"\d+", c.make(tmp_path, "size"))[:3])
        stated = plan.code_bytes + plan.table_bytes
        assert text + data <= stated <= 1.75 * (text + data), "run tools/measure_code.py"
        assert data + bss <= plan.library_bytes
