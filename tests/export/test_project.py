"""The exported project: its files, its compilers and its names."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from support import firmware as c
from support.command import run, run_json
from support.kernel_files import kernel_files_for
from support.net import cnn, labelled, mlp
from support.quantized import quantize

HOSTILE = '*/ #error "\\\n??/\n\0 é`|<b>$(touch x)%s\\'


@pytest.mark.slow
def test_the_command_plans_as_plan_does_and_the_example_resumes(tmp_path):
    circlet.save(cnn(), tmp_path / "My Model-2.tflite")
    x, y = labelled(cnn(), 12)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    flags = ["--target", "generic", "--classes", "5", "--lr", "0.01", "--memory", "20KiB"]
    model, folder = tmp_path / "My Model-2.tflite", tmp_path / "out"
    run("export-c", model, "-o", folder, "--data", tmp_path / "data.npz", *flags)
    planned = run_json("plan", model, *flags)["arena_bytes"]
    assert c.macros(folder, "my_model_2")["ARENA_BYTES"] == planned <= 20 * 1024
    assert f"| {planned} |" in (folder / "README.md").read_text()
    assert not (folder / "kernels/int8_layer.c").exists()
    c.make(folder, "run", "EPOCHS=20", flags="-O0")
    output = c.make(folder, "run", "EPOCHS=20", flags="-O0")
    assert "resumed at step 20" in output
    assert c.figure(output, "test accuracy") == 100


def test_an_arena_that_is_too_small_is_noticed(tmp_path):
    """So the sanitizers do watch its end."""
    circlet.export_c(mlp(), tmp_path, target="generic", name="net", loss="mse")
    header, size = tmp_path / "net.h", c.macros(tmp_path, "net")["ARENA_BYTES"]
    header.write_text(header.read_text().replace(f"BYTES {size}\n", f"BYTES {size - 16}\n", 1))
    with pytest.raises(AssertionError, match="global-buffer-overflow"):
        c.make(tmp_path, "run", flags=c.SANITIZED)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    ("target", "level"), [*(("generic", f"-O{level}") for level in "023s"), ("host", "-O2")]
)
def test_each_compiler_is_content_with_every_kernel(compiler, target, level, tmp_path):
    c.require(compiler)
    circlet.export_c(mlp(), tmp_path, target=target, name="net", loss="mse")
    kernels = Path(circlet.__file__).parent / "kernels/c"
    paths = [kernels / name for name in kernel_files_for(target)]
    everything = [f'#include "{path}"\n' for path in paths]
    text = (tmp_path / "net.c").read_text()
    names = [n for path in paths for n in re.findall(r"KERNEL\((\w+)\)", path.read_text())]
    text = re.sub(r'(#include "kernels/\w+\.[ch]"\n)+', "".join(everything), text, count=1)
    text = re.sub(r"#define CIRCLET_FUNCTIONS_USED.*", "", text)
    text += f"const circlet_kernel all[] = {{{', '.join(f'kernel_{n}' for n in names)}}};\n"
    (tmp_path / "net.c").write_text(text.replace('#include "kernels/', f'#include "{kernels}/'))
    files = ["net.c", "net_checkpoint.c", "net_weights.c", "main.c"]
    c.call(tmp_path, compiler, "-std=c99", level, *c.STRICT.split(), "-c", *files)


def test_it_has_no_mutable_globals_and_needs_only_libm(tmp_path):
    circlet.export_c(quantize(cnn()), tmp_path, target="generic", name="net", trainable="last:2")
    flags = ["-std=c99", "-O0", "-fno-pic", "-fno-stack-protector", "-r", "-o", "all.o"]
    c.call(tmp_path, "cc", *flags, "net.c", "net_checkpoint.c", "net_weights.c")
    symbols = [line.split()[-2:] for line in c.call(tmp_path, "nm", "all.o").splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtRrU")
    assert all(name.startswith("net_") for kind, name in symbols if kind in "TR")
    needed = {name for kind, name in symbols if kind == "U"} - {"memcpy", "memset"}
    assert all(re.fullmatch(r"[a-z0-9]+f", name) and "print" not in name for name in needed), needed


@pytest.mark.slow
def test_two_models_link_into_one_cpp_program_by_cmake(tmp_path):
    c.require("g++")
    circlet.export_c(mlp(), tmp_path / "a", target="generic", name="first", loss="mse")
    circlet.export_c(mlp(seed=1), tmp_path / "b", target="generic", name="second", loss="mse")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(both C CXX)\n"
        "add_subdirectory(a)\nadd_subdirectory(b)\nadd_executable(both both.cpp)\n"
        f"target_compile_options(both PRIVATE {c.STRICT})\ntarget_link_libraries(both first second)"
    )
    (tmp_path / "both.cpp").write_text(
        """#include <cstdio>
        #include "first.h"
        #include "second.h"
        static float a[FIRST_ARENA_BYTES / 4], b[SECOND_ARENA_BYTES / 4], x[6] = {1, 2}, y[8];
        int main() {
            if (first_init(a, first_weights) || second_init(b, second_weights)) return 1;
            if (first_predict(a, x, y) || second_predict(b, x, y + 4)) return 1;
            for (float value : y) std::printf("%.8g ", value);
        }"""
    )
    cmake = Path(sys.executable).with_name("cmake")
    c.call(tmp_path, cmake, "-B", "build", "-G", "Unix Makefiles")
    c.call(tmp_path, cmake, "--build", "build")
    x = np.array([[1, 2, 0, 0, 0, 0]], np.float32)
    expected = [circlet.Session(mlp(seed=seed)).run(x)[0] for seed in (0, 1)]
    printed = np.array(c.call(tmp_path, "build/both").split(), float)
    np.testing.assert_allclose(printed, np.ravel(expected), atol=1e-6)


def test_names_from_the_model_stay_text(tmp_path):
    graph = mlp().graph
    renamed = {
        t: replace(t, name=f"{HOSTILE}{i}".replace("\0", "")) for i, t in enumerate(graph.tensors)
    }
    model = model_of(graph.with_tensors(renamed))
    library = c.Library(model, tmp_path, loss="mse")
    assert list(library.started().tensors()) == list(model.parameters)
    for path in [*tmp_path.glob("*.[ch]"), tmp_path / "README.md", tmp_path / "Makefile"]:
        assert path.read_bytes().isascii()
        assert '#error "\\' not in path.read_text()


@pytest.mark.parametrize(
    "name", ["9lives", "Net", "a b", "main", "stdio", "m", "a__b", HOSTILE, "", 3]
)
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(circlet.SettingsError, match="C identifier"):
        circlet.export_c(mlp(), tmp_path / "out", name=name, loss="mse")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"target": "z80"}, circlet.SettingsError, "unknown target"),
        ({"memory": 100}, circlet.BudgetError, "100"),
        ({"data": (np.ones((2, 5)), np.ones((2, 4)))}, circlet.DataError, "shape"),
        ({"data": 7}, circlet.DataError, "pair"),
    ],
)
def test_a_failed_export_writes_nothing(tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        circlet.export_c(mlp(), tmp_path / "out", loss="mse", **settings)
    assert not list(tmp_path.iterdir())


def test_a_new_export_replaces_the_old_one_but_never_the_users_work(tmp_path):
    circlet.export_c(cnn(), tmp_path, name="old")
    (tmp_path / "notes.txt").write_text("mine")
    circlet.export_c(mlp(), tmp_path, name="new", loss="mse")
    assert not list(tmp_path.glob("old*")) + list(tmp_path.glob("kernels/depthwise*"))
    (tmp_path / "main.c").write_text("mine too")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(circlet.OutputError, match=r"main\.c would be lost"):
        circlet.export_c(cnn(), tmp_path, name="new")
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert before[tmp_path / "notes.txt"] == b"mine"


def test_a_board_that_is_too_small_does_not_link(tmp_path):
    c.require(*c.TOOLS["cortex-m4"])
    circlet.export_c(mlp(), tmp_path, target="cortex-m4", loss="mse")
    built = subprocess.run(
        ["make", "RAM_BYTES=8192"], cwd=tmp_path, capture_output=True, check=False
    )
    assert b"no room" in built.stderr


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("trainable", ["layer:1", "all@bias"])
def test_new_classes_that_could_never_learn_are_refused(keep, trainable, tmp_path):
    model = circlet.replace_head(mlp(last="SOFTMAX"), 6, keep=keep)
    with pytest.raises(circlet.SettingsError, match="could never learn them; add last:1"):
        circlet.export_c(model, tmp_path / "c", trainable=trainable)
    assert not (tmp_path / "c").exists()
    circlet.export_c(model, tmp_path / "c", trainable=f"{trainable},last:1")
