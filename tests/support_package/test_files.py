"""No save, and no other program's write, may cost the user a file or a result."""

import errno
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

import circlet
from circlet.cli.main import app
from circlet.compat.tools import onert_run, onert_train
from circlet.data.readers import array_files
from circlet.ir import blocks
from circlet.support import files, limits
from support.net import cnn, labelled
from support.onnx_models import build, normal, run_onnxruntime
from support.oracles import assert_close

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line):
    CliRunner().invoke(app, line.split(), catch_exceptions=False)


def write(path, content):
    with files.atomic_write(path) as file:
        file.write(content)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def names():
    return sorted(path.name for path in Path().iterdir())


def fail_with(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def external_model():
    proto = build("(float[N, 80] x) => (float[N, 80] y) { y = MatMul(x, w) }", w=(80, 80))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data")
    return circlet.load("m.onnx")


def test_a_copy_of_an_onnx_model_keeps_its_data():
    model, x = external_model(), normal(2, 80)
    circlet.save(model, "tuned.onnx")
    shutil.copy("tuned.onnx", "backup.onnx")
    circlet.save(circlet.bind(model, {"w": np.eye(80, dtype="f")}), "tuned.onnx")
    assert_close(run_onnxruntime(Path("backup.onnx"), x)[0], run_onnxruntime(Path("m.onnx"), x)[0])
    assert_close(run_onnxruntime(Path("tuned.onnx"), x)[0], x)


def test_a_data_file_is_shared_if_equal_and_else_left_alone():
    model, x = external_model(), normal(2, 80)
    for _ in range(2):
        circlet.save(model, "out.onnx")
    (data,) = Path().glob("out.onnx.*.data")
    data.write_bytes(b"edited for another model")
    circlet.save(model, "out.onnx")
    assert data.read_bytes() == b"edited for another model"
    assert_close(run_onnxruntime(Path("out.onnx"), x)[0], run_onnxruntime(Path("m.onnx"), x)[0])


@pytest.mark.parametrize("name", ["d.npy", "d.npz", "train.input.bin"])
def test_data_outlasts_whatever_is_written_to_its_file(name, monkeypatch):
    monkeypatch.setattr(array_files, "MAPPED_BYTES", 1000)
    x, _ = labelled(cnn(), 40)
    np.save("d.npy", x)
    np.savez("d.npz", x=x)
    x.tofile("train.input.bin")
    data = circlet.load_data(name, cnn())
    assert isinstance(data.train.x, np.memmap)
    for other in (Path(name).read_bytes()[::-1], b""):
        Path(name).write_bytes(other)
        np.testing.assert_array_equal(data.train.x, x)


@pytest.mark.parametrize("size", [0, 100_000])
def test_a_file_that_changes_while_it_is_copied_is_refused(size, monkeypatch):
    circlet.save(cnn(), "m.tflite")
    scratch_file = blocks.scratch_file

    def deploy_first(*arguments):
        Path("m.tflite").write_bytes(bytes(size))
        return scratch_file(*arguments)

    monkeypatch.setattr(blocks, "scratch_file", deploy_first)
    with pytest.raises(circlet.ModelError, match="changed while it was being read"):
        circlet.load("m.tflite", mapped=True)


def test_a_working_copy_avoids_folders_that_are_memory(tmp_path, monkeypatch):
    def file_system_of(path):
        return "ext4" if path == tmp_path else "tmpfs"

    monkeypatch.setattr(blocks, "file_system_of", file_system_of)
    with blocks.scratch_file(10, tmp_path / "m.tflite") as file:
        assert Path(f"/proc/self/fd/{file.fileno()}").readlink().parent == tmp_path
    assert not names()


def test_without_room_on_any_disk_a_working_copy_is_in_memory_if_it_fits(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", fail_with(errno.ENOSPC))
    assert blocks.content_of(io.BytesIO(b"abc"), 3, True, "m.tflite")[:] == b"abc"
    with pytest.raises(circlet.OutputError, match="set TMPDIR"):
        blocks.scratch_file(limits.machine_bytes() + 1, "m.tflite")


@as_root
def test_a_save_keeps_owner_group_and_mode_and_gives_them_to_the_data_file():
    path = Path("out.onnx")
    path.touch()
    os.chown(path, 1234, 4321)
    path.chmod(0o640)
    circlet.save(external_model(), path)
    found = [each.stat() for each in Path().glob("out.onnx*")]
    assert [(s.st_uid, s.st_gid, s.st_mode & 0o7777) for s in found] == [(1234, 4321, 0o640)] * 2


@as_root
def test_a_user_who_cannot_give_files_away_leaves_the_owner_too(monkeypatch):
    write("a", b"old and long")
    os.chown("a", 1234, 4321)
    monkeypatch.setattr(os, "fchown", fail_with(errno.EPERM))
    write("a", b"new")
    assert contents() == {Path("a"): b"new"} and Path("a").stat().st_uid == 1234


@pytest.mark.parametrize("size", [0, 3, 5000])
def test_a_file_that_is_a_mount_point_is_overwritten(size, monkeypatch):
    write("a", bytes(1000))
    monkeypatch.setattr(Path, "replace", fail_with(errno.EBUSY))
    write("a", content := os.urandom(size))
    assert contents() == {Path("a"): content}


def test_an_overwrite_that_fails_leaves_no_mix_and_a_whole_spare(monkeypatch):
    circlet.save(cnn(), "m.tflite")
    before = contents()
    monkeypatch.setattr(Path, "replace", fail_with(errno.EBUSY))
    with monkeypatch.context() as patch, pytest.raises(circlet.OutputError, match="No space"):
        patch.setattr(os, "posix_fallocate", fail_with(errno.ENOSPC))
        circlet.save(cnn(), "m.tflite")
    assert contents() == before

    monkeypatch.setattr(shutil, "copyfileobj", fail_with(errno.EIO))
    with pytest.raises(circlet.OutputError, match=r"m\.rescued-\w+\.tflite is complete"):
        circlet.save(cnn(), "m.tflite")
    assert next(Path().glob("m.rescued-*")).read_bytes() == before[Path("m.tflite")]
    with pytest.raises(circlet.ModelError):
        circlet.load("m.tflite")


def test_a_mounted_onnx_file_that_needs_a_data_file_is_refused(tmp_path, monkeypatch):
    mount = ["1", "1", "0:0", "/", f"{tmp_path}/my\\040model.onnx", "rw", "-", "ext4"]
    monkeypatch.setattr(files, "_mounts", lambda: [mount])
    with pytest.raises(circlet.OutputError, match="mount its folder"):
        circlet.formats.check_savable(external_model(), "my model.onnx")


def test_a_trained_model_that_cannot_be_saved_goes_elsewhere(tmp_path, monkeypatch):
    x, y = labelled(cnn(), 8)
    np.savez("d.npz", x=x, y=y)
    circlet.save(cnn(), "m.tflite")
    command("train m.tflite d.npz -o expected.tflite --threads 1 --no-keep-best")
    Path("stick").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(circlet.Callback, "on_step", lambda *_: shutil.rmtree("stick", True))
    with pytest.raises(circlet.OutputError, match="there is no folder") as caught:
        command("train m.tflite d.npz -o stick/out.tflite --threads 1 --no-keep-best")
    spare = re.search(r"The result is in (\S+)", str(caught.value))[1]
    assert Path(spare).read_bytes() == Path("expected.tflite").read_bytes()


def test_a_save_removes_what_killed_ones_left_and_spares_live_ones():
    script = """
import os
from circlet.support import files
with files.atomic_write("a"), files.atomic_folder("b") as folder, files.atomic_write(folder / "c"):
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert len(names()) == 2
    Path(".notes.partial").touch()
    with files.atomic_write("live") as file, files.atomic_folder("folder") as folder:
        file.write(b"first")
        write("live", b"second")
        write(folder / "inner", b"third")
    assert names() == [".notes.partial", "folder", "live"]
    assert Path("live").read_bytes() == b"first" and Path("folder/inner").read_bytes() == b"third"


@pytest.fixture
def inputs():
    external_model()
    circlet.save(cnn(), "m.tflite")
    circlet.save(cnn(), "p.nnpackage")
    command("strip m.tflite -o s.tflite --weights w.zip")
    x, y = labelled(cnn(), 8)
    with Path("d.zip").open("wb") as file:
        np.savez(file, x=x, y=y)
    for name in ("d.npz", "slot.tflite", "x.input.bin", "x.output.bin", "in.0", "m.bin"):
        shutil.copy("m.tflite" if name == "m.bin" else "d.zip", name)
    Path("link.tflite").symlink_to("d.npz")
    Path("hard.log").hardlink_to("d.npz")
    Path("photos/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save("photos/cat/1.png")
    return contents()


@pytest.mark.parametrize(
    "line",
    [
        "train m.tflite d.zip -o d.zip",
        "train m.tflite d.npz -o link.tflite",
        "train m.tflite d.npz -o o.tflite --log hard.log",
        "train m.tflite photos -o o.tflite --log photos/cat/1.png",
        "train m.tflite x.input.bin -o o.tflite --report x.output.bin",
        "train m.onnx d.npz -o o.onnx --report m.data",
        "train m.onnx d.npz -o o.onnx --classes 3 --log m.data",
        "train p.nnpackage d.npz -o o.circle --log p.nnpackage/model.circle",
        "train p.nnpackage d.npz -o o.circle --log p.nnpackage/metadata/MANIFEST",
        "train m.tflite d.npz -o o.tflite --checkpoint r --log r/checkpoint-1.safetensors",
        "run m.tflite d.npz -o d.npz",
        "quantize m.tflite d.zip -o d.zip",
        "plan m.tflite --data photos --plot photos/cat/1.png",
        "strip m.onnx -o s.onnx --weights m.data",
        "strip m.bin -o o.tflite --weights m.bin",
        "bind s.tflite --weights w.zip -o w.zip",
        "restore m.tflite slot.tflite -o slot.tflite",
        "config m.tflite slot.tflite -o slot.tflite",
        "onert_train m.tflite --load_input:raw d.npz --load_expected:raw in.0 --export_circle in.0",
        "onert_train m.bin --load_input:raw in.0 --load_expected:raw y --export_checkpoint m.bin",
        "onert_run m.tflite --load:raw in --dump:raw in",
    ],
)
def test_no_output_replaces_an_input(line, inputs):
    name, *arguments = line.split()
    tool = {"onert_train": onert_train, "onert_run": onert_run}.get(name)
    with pytest.raises(circlet.OutputError, match="would replace"):
        tool.main(arguments) if tool else command(line)
    assert contents() == inputs
