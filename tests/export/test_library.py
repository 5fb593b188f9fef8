"""`--library`: one tree for Arduino, PlatformIO, Zephyr, ESP-IDF and CMake."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import model_of
from circlet.data.front_ends import front_end
from support import firmware as c
from support.command import run_json
from support.net import cnn, labelled, mlp
from support.sound_clips import listener

ARDUINO = """
#include <cstdio>
static struct {
    void begin(long) {}
    void print(const char *text) { std::printf("%s", text); }
    void println(double value, int digits = 0) { std::printf("%.*f\\n", digits, value); }
} Serial;
static void delay(int) {}
void setup(), loop();
int main() {
    setup();
    for (int i = 0; i < 3; i++) loop();
}
"""
BOTH = """
#include <cstdio>
#include <first.h>
#include <second.h>
static float a[FIRST_ARENA_BYTES / 4], b[SECOND_ARENA_BYTES / 4], x[6] = {1, 2}, y[8];
int main() {
    if (first_init(a, first_weights) || second_init(b, second_weights)) return 1;
    if (first_predict(a, x, y) || second_predict(b, x, y + 4)) return 1;
    for (float value : y) std::printf("%.8g ", value);
}
"""


def tree(folder):
    """With its folders, which have no content."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {name: path.read_bytes() if path.is_file() else None for name, path in paths.items()}


def export(folder, name="net", model=None, **settings):
    return circlet.export_c(model or mlp(), folder, name=name, loss="mse", **settings)


def test_all_that_a_framework_compiles_or_finds_has_the_models_name(tmp_path):
    model, folder = tmp_path / "net.tflite", tmp_path / "out"
    circlet.save(mlp(), model)
    assert (
        run_json("export-c", model, "-o", folder, "--library", "--loss", "mse")["target"]
        == "generic"
    )
    compiled = sorted(name for name in tree(folder) if name.endswith((".c", ".cpp")))
    assert compiled == ["src/net.c", "src/net_checkpoint.c", "src/net_weights.c"]
    assert all(path.name.startswith("net") for path in (folder / "src").iterdir())
    for listing in ("CMakeLists.txt", "zephyr/CMakeLists.txt"):
        listed = re.findall(r"/(\w+\.c)\b", (folder / listing).read_text())
        assert sorted({f"src/{name}" for name in listed}) == compiled
    lines = (folder / "library.properties").read_text().splitlines()
    properties = dict(line.split("=", 1) for line in lines)
    assert properties.keys() >= {"version", "author", "maintainer", "sentence", "paragraph", "url"}
    assert properties["name"] == json.loads((folder / "library.json").read_text())["name"] == "net"


def test_a_folder_switches_between_the_two_forms(tmp_path):
    for library in (False, True, False):
        export(tmp_path / "both", target="generic", library=library)
        export(tmp_path / str(library), target="generic", library=library)
        assert tree(tmp_path / "both") == tree(tmp_path / str(library))


def test_a_new_library_replaces_the_old_one_but_never_the_users_work(tmp_path):
    export(tmp_path, "old", library=True)
    (tmp_path / "examples/old_learn/mine.h").write_text("mine")
    export(tmp_path, "new", library=True)
    left = {name for name in tree(tmp_path) if "old_" in name or "old." in name}
    assert left == {"examples/old_learn", "examples/old_learn/mine.h"}
    (tmp_path / "examples/new_learn/new_learn.ino").write_text("mine too")
    before = tree(tmp_path)
    with pytest.raises(circlet.OutputError, match=r"new_learn\.ino would be lost"):
        export(tmp_path, "new", library=True)
    assert tree(tmp_path) == before


def test_a_changed_manifest_removes_nothing_outside_the_folder(tmp_path):
    export(tmp_path / "out", library=True)
    (tmp_path / "mine.h").write_bytes((tmp_path / "out/src/net.h").read_bytes())
    manifest = tmp_path / "out/.circlet-export"
    digest = json.loads(manifest.read_text())["src/net.h"]
    strays = dict.fromkeys(["../mine.h", "src/../../mine.h", str(tmp_path / "mine.h")], digest)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | strays))
    export(tmp_path / "out", library=True)
    assert (tmp_path / "mine.h").exists()


def test_the_users_text_reaches_no_manifest(tmp_path):
    text = '"\n${x} $(y) */ #error \\ é: ['
    graph = cnn().graph
    renamed = {t: replace(t, name=f"{text}{i}") for i, t in enumerate(graph.tensors)}
    path = tmp_path / 'Arduino "${x}".tflite'
    circlet.save(model_of(graph.with_tensors(renamed)), path)
    model = circlet.with_class_names(circlet.load(path), [f"{text}{i}" for i in range(4)])
    circlet.export_c(model, tmp_path / "odd", library=True)
    circlet.export_c(cnn(), tmp_path / "plain", library=True, name="model_arduino_x")
    odd, plain = tree(tmp_path / "odd"), tree(tmp_path / "plain")
    assert odd.keys() == plain.keys()
    differing = {name for name in odd if odd[name] != plain[name]}
    assert all(name.startswith(("src/", "extras/", "README", ".circlet")) for name in differing)
    c.call(tmp_path / "odd/src", "cc", "-fsyntax-only", *c.STRICT.split(), "model_arduino_x.c")


@pytest.mark.parametrize("name", ["esp", "arduino_net", "zephyr", "wire"])
def test_a_frameworks_name_is_refused(tmp_path, name):
    with pytest.raises(circlet.SettingsError, match="nothing else in the project uses"):
        export(tmp_path, name, library=True)


def sketch_losses(folder):
    """Built as Arduino does: each .c file on its own, with only src/ on the include path."""
    c.require("g++")
    c.call(folder, "cc", *c.STRICT.split(), "-c", *folder.glob("src/**/*.c"))
    (folder / "Arduino.h").write_text(ARDUINO)
    sketch = ["-include", "Arduino.h", "-x", "c++", "examples/net_learn/net_learn.ino"]
    flags = ["-std=gnu++11", *c.STRICT.split(), "-Isrc"]
    c.call(folder, "g++", *flags, *folder.glob("*.o"), *sketch)
    return np.array(re.findall(r"loss: (\S+)", c.call(folder, "./a.out")), float)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_the_sketch_trains_as_the_host_does(tmp_path, fused):
    settings = {"optimizer": circlet.SGD(0.1), "batch_size": 1, "fused_update": fused}
    circlet.export_c(cnn(), tmp_path, name="net", library=True, **settings)
    printed = sketch_losses(tmp_path)
    trainer, (x, y) = circlet.Trainer(cnn(), **settings), labelled(cnn(), 1)
    expected = [trainer.step(0 * x, 0 * y) for _ in range(3)]
    np.testing.assert_allclose(printed, expected, atol=2e-6)


@pytest.mark.slow
def test_the_sketch_listens_if_there_is_a_front_end(tmp_path):
    model, settings = listener(49, 10), {"optimizer": circlet.SGD(1e-5), "loss": "cross_entropy"}
    circlet.export_c(model, tmp_path, name="net", library=True, frontend="mlperf-kws", **settings)
    silence = front_end("mlperf-kws", model.inputs[0]).features(np.zeros((1, 16000)))
    trainer = circlet.Trainer(model, **settings)
    expected = [trainer.step(silence, np.array([0])) for _ in range(3)]
    np.testing.assert_allclose(sketch_losses(tmp_path), expected, rtol=1e-4, atol=2e-6)


@pytest.mark.slow
def test_two_libraries_link_into_one_cpp_program_by_cmake(tmp_path):
    c.require("g++")
    export(tmp_path / "a b", "first", mlp(), library=True)
    export(tmp_path / "c", "second", mlp(seed=1), library=True)
    (tmp_path / "both.cpp").write_text(BOTH)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(both C CXX)\n"
        f'add_compile_options({c.STRICT})\nadd_subdirectory("a b")\nadd_subdirectory(c)\n'
        "add_executable(both both.cpp)\ntarget_link_libraries(both first second)"
    )
    cmake = Path(sys.executable).with_name("cmake")
    c.call(tmp_path, cmake, "-B", "build", "-G", "Unix Makefiles")
    c.call(tmp_path, cmake, "--build", "build")
    x = np.array([[1, 2, 0, 0, 0, 0]], np.float32)
    expected = [circlet.Session(mlp(seed=seed)).run(x)[0] for seed in (0, 1)]
    printed = np.array(c.call(tmp_path, "build/both").split(), float)
    np.testing.assert_allclose(printed, np.ravel(expected), atol=1e-6)
