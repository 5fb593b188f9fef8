"""What a new process imports, and that it still shares the `onnx` package with its user."""

import ast
import gc
import subprocess
import sys
from pathlib import Path

import pytest

import circlet
from circlet.support.lazy import importing
from support.onnx_models import build, write

TRAIN = """
import sys
import numpy as np
import circlet
trainer = circlet.Trainer(circlet.load(sys.argv[1]), loss="mse", batch_size=2, threads=1)
trainer.step(np.ones((2, 4), np.float32), np.zeros((2, 3), np.float32))
circlet.save(trainer.model, sys.argv[1])
"""
USE_ONNX = """
import pickle
import onnx.onnx_cpp2py_export.checker as compiled
import onnx
from circlet.formats.onnx import messages, schemas
proto = onnx.load(sys.argv[1])
onnx.checker.check_model(proto, full_check=True)
assert onnx.onnx_ml_pb2.ModelProto is onnx.ModelProto is messages.ModelProto
assert onnx.onnx_cpp2py_export.checker is compiled
assert type(onnx.defs.get_schema("Relu")) is type(schemas.find_schema("Relu", 17, ""))
assert pickle.loads(pickle.dumps(proto)) == proto
assert onnx.defs.get_schema("Gemm").attributes["alpha"].default_value.f == 1
circlet.load(sys.argv[1])
"""


def python(script, *arguments):
    command = [sys.executable, "-W", "error::ImportWarning", "-c", script, *arguments]
    return subprocess.check_output(command, text=True)


@pytest.fixture
def path(tmp_path):
    # ONNX defines the last operator by a function, with defaults for its attributes.
    nodes = "{ h = MatMul(x, w) y = Shrink(h) }"
    return write(tmp_path, build(f"(float[N,4] x) => (float[N,3] y) {nodes}", w=(4, 3)))


def test_training_an_onnx_model_imports_only_what_it_needs(path):
    loaded = set(python(TRAIN + "print(*sys.modules)", path).split())
    assert "circlet.formats.onnx.writer" in loaded
    assert not {name.split(".")[0] for name in loaded} & {"onnx", "ml_dtypes", "circle_schema"}
    assert "circlet.formats.circle" not in loaded
    assert not loaded & {"circlet.export", "circlet.tools", "circlet.data.loader"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ordinary_operators_need_no_compiled_part_of_onnx(tmp_path):
    text = "(float[N,4] x) => (float[N,3] y) { y = Gemm<transB=1>(x, w) }"
    script = TRAIN + "print(open('/proc/self/maps').read())"
    maps = python(script, write(tmp_path, build(text, w=(3, 4))))
    assert "libcirclet" in maps
    assert "onnx_cpp2py_export" not in maps


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import onnx"])
def test_the_onnx_package_works_whoever_imports_it_first(path, first):
    assert python(first + TRAIN + USE_ONNX + "print('done')", path) == "done\n"


@pytest.mark.slow
def test_threads_may_be_the_first_to_need_a_module(path):
    script = """
import importlib, sys
from concurrent.futures import ThreadPoolExecutor
import circlet
sys.setswitchinterval(1e-5)
circlet.load
with ThreadPoolExecutor(8) as pool:
    jobs = [pool.submit(circlet.load, sys.argv[1]), pool.submit(importlib.import_module, "onnx")]
    jobs += [pool.submit(getattr, circlet, name) for name in ("Trainer", "bind", "plan", "Session")]
model, onnx, *_ = (job.result() for job in jobs)
print(isinstance(model.source.document.proto, onnx.ModelProto))
"""
    assert python(script, path) == "True\n"


def test_the_names_that_type_checkers_see_are_those_that_load():
    tree = ast.parse(Path(circlet.__file__).read_text())
    block = next(node for node in tree.body if isinstance(node, ast.If))
    seen = {each.module: [name.name for name in each.names] for each in block.body}
    assert seen == {f"circlet.{home}": names for home, names in circlet._NAMES_BY_MODULE.items()}
    assert all(getattr(circlet, name).__name__ == name for name in circlet.__all__)
    assert set(circlet.__all__) <= set(dir(circlet))
    assert not hasattr(circlet, "Trainee")


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_collector_is_left_as_it_was(switch):
    switch()
    try:
        before = gc.isenabled(), gc.get_freeze_count()
        with pytest.raises(ImportError), importing():
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count()) == before
    finally:
        gc.enable()
