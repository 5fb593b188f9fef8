"""Oversized and absurd input is refused at once."""

import io
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from fuzzing.container_damage import zipped
from fuzzing.models import seeds

import circlet
from circlet.ops.window import Slide
from circlet.support import limits
from support.circle_files import with_tensor
from support.net import Net
from support.onnx_models import build, write

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
import numpy as np, circlet
for path in sys.argv[1:]:
    try:
        model = circlet.load(path)
        circlet.Session(model, threads=1).run(np.ones((1, 4, 4, 1), np.float32))
    except circlet.CircletError as error:
        print(error)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def tiled(path, side):
    net = Net()
    large = net.op("TILE", net.input(1, 4, 4, 1), net.ints([1, side // 4, side // 4, 1]))
    circlet.save(net.model(net.op("MEAN", net.op("TANH", large), net.ints([1, 2]))), path)
    return path


def test_refusals_come_before_the_memory_is_taken(tmp_path):
    eye = build("(float[40000, 40000] x) => (float[] y) { y = EyeLike(x) }")
    expected = {
        tiled(tmp_path / "plan.tflite", 40_000): "the plan needs",
        write(tmp_path, eye): "but this machine allows 2.0 GiB",
        with_tensor(tmp_path / "rank.tflite", 0, shape=[1] * 70): "70 axes, above the limit of 16",
        with_tensor(tmp_path / "bytes.tflite", 0, shape=[0, 2**30, 2**30]): "1,099,511,627,776",
        with_tensor(tmp_path / "values.tflite", 0, shape=[1, 2**30, 6]): "2,147,418,112 values",
    }
    command = [sys.executable, "-c", CAPPED, *expected]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    *messages, peak_kib = result.stdout.splitlines()
    for message, part in zip(messages, expected.values(), strict=True):
        assert part in message
    assert int(peak_kib) < 300_000


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/gone", "memory/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(line, file, tmp_path):
    contents = {"proc/self/cgroup": line, "sys/fs/cgroup/a/b/memory.max": "max"}
    for name, text in {**contents, f"sys/fs/cgroup/{file}": "123456"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.installed_bytes(tmp_path) == 123456


@pytest.mark.parametrize("slide", [Slide(7, 3, 2, 1, 1, 1), Slide(4, 3, 1, 3, 5, 6), Slide(2, 1)])
def test_the_taps_inside_a_window_are_counted_without_visiting_them(slide):
    inside = np.pad(np.ones(slide.size), (slide.before, slide.after))
    expected = sum(inside[slide.under_tap(tap)] for tap in range(slide.taps))
    np.testing.assert_array_equal(slide.taps_inside(), expected)


@pytest.mark.parametrize("in_archive", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("<f4", "(9999999999,)"), ("<f4", "(-4,)"), ("<U0", "(1, 2147483648)"), ("<f4", "((")],
)
def test_an_impossible_array_header_is_refused(dtype, shape, in_archive, tmp_path):
    header = f"{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    content = b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(64)
    (tmp_path / "data").write_bytes(zipped({"x.npy": content}) if in_archive else content)
    with pytest.raises(circlet.DataError, match="damaged"):
        circlet.load_data(tmp_path / "data")


def test_archives_that_could_unpack_without_bound_are_refused(tmp_path):
    members, path = seeds.package_members(tmp_path), tmp_path / "a.zip"
    path.write_bytes(zipped(members, zipfile.ZIP_LZMA))
    with pytest.raises(circlet.ModelError, match="neither stored nor deflated"):
        circlet.load(path)
    for size, message in [(2**29, "size that it declares"), (2**33, "above the limit")]:
        content = io.BytesIO(zipped(members))
        with zipfile.ZipFile(content, "a") as archive:
            archive.writestr("large", b"0")
            archive.getinfo("large").file_size = size
        path.write_bytes(content.getvalue())
        with pytest.raises(circlet.ModelError, match=message):
            circlet.load(path)
