"""Power cuts in every checkpoint function, on the mock flash of power_cuts.c, under sanitizers."""

import shutil
from pathlib import Path

import pytest

import circlet
from support import firmware as c
from support.net import Net

pytestmark = pytest.mark.slow

PROGRAM = Path(c.__file__).with_name("power_cuts.c")
FLAGS = ["-std=c99", "-I.", *c.SANITIZED.split(), "-O1"]


def export(folder, page_bytes):
    net = Net()
    model = net.model(net.op("SOFTMAX", net.dense(net.input(1, 2), 2)))
    circlet.export_c(model, folder, target="generic", name="net", page_bytes=page_bytes)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """The model's own code, which is the same for any size of page."""
    folder = tmp_path_factory.mktemp("cuts")
    export(folder, 64)
    c.call(folder, "cc", *FLAGS, "-O0", "-c", "net.c", "net_weights.c", PROGRAM)
    return folder


def cuts_made(folder, objects, *arguments, program=PROGRAM):
    files = [objects / "net.o", objects / "net_weights.o", "net_checkpoint.c", program]
    c.call(folder, "cc", *FLAGS, *files, "-lm")
    return c.figure(c.call(folder, "./a.out", *arguments), "cuts")


@pytest.mark.parametrize(
    ("page_bytes", "sector", "erased", "depth"),
    [
        (1, 256, "zeros", 1),
        (8, 64, "fault", 1),
        (24, 96, "noise", 1),
        (128, 128, "ones", 2),
        (2048, 4096, "fault", 1),
    ],
)
def test_a_cut_leaves_the_old_state_or_the_new(
    objects, tmp_path, page_bytes, sector, erased, depth
):
    export(tmp_path, page_bytes)
    assert cuts_made(tmp_path, objects, sector, erased, depth) > 300  # the largest pages take 368


FAULTS = {
    "a save hits the newest": ("slot_save.h", "slot = !kept->slot;", "slot = kept->slot;"),
    "the newest is erased first": ("checkpoint.c", "last = v.kept->slot;", "last = !v.kept->slot;"),
    "no CRC counts": ("slot_stream.h", "!= ~crc && !s->fault", "!= ~crc && 0"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_program_finds_a_planted_fault(objects, tmp_path, fault):
    folder, (file, right, wrong) = shutil.copytree(objects, tmp_path / "c"), FAULTS[fault]
    path = folder / "kernels/board" / file
    path.write_text(path.read_text().replace(right, wrong))
    with pytest.raises(AssertionError, match="broken at line"):
        cuts_made(folder, objects, 128, "ones", 1, program="power_cuts.o")
