"""The real onert, in a process of its own because it can crash."""

import ctypes
import importlib.util
import os
import pickle
import struct
import sys
from pathlib import Path

import numpy as np


def _in_subprocess(function, **arguments):
    import pytest

    from support.launcher import launch

    if importlib.util.find_spec("onert") is None:
        pytest.skip("onert has no wheel for this platform")
    result = launch([__file__], "numpy", stdin=pickle.dumps((function.__name__, arguments)))
    assert result.returncode == 0, result.stderr.decode()
    return pickle.loads(result.stdout)


def run_onert(path, inputs, output_shapes):
    return _in_subprocess(_infer, path=str(path), inputs=inputs, output_shapes=output_shapes)


def train_onert(path, batches, settings=None, resume_from=None, export_to=None):
    """The losses of one step per (inputs, targets). `settings` is (learning rate, batch size, loss,
    reduction, optimizer, trainable operators) in the C API's numbers; or None for the file's."""
    paths = {"path": path, "resume_from": resume_from, "export_to": export_to}
    paths = {name: value and str(value) for name, value in paths.items()}
    return _in_subprocess(_train, batches=batches, settings=settings, **paths)


class _Session:
    def __init__(self, path, backend):
        package = Path(importlib.util.find_spec("onert").origin).parent
        self._library = ctypes.CDLL(str(package / "native" / "libonert.so"))
        self._handle = ctypes.c_void_p()
        assert self._library.nnfw_create_session(ctypes.byref(self._handle)) == 0
        self.call("load_model_from_file", path.encode())
        self.call("set_available_backends", backend)

    def call(self, name, *arguments):
        assert getattr(self._library, f"nnfw_{name}")(self._handle, *arguments) == 0, name


def _pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


def _infer(path, inputs, output_shapes):
    session = _Session(path, b"cpu")
    session.call("prepare")
    outputs = [np.empty(shape, np.float32) for shape in output_shapes]
    for name, arrays in (("set_input", inputs), ("set_output", outputs)):
        for index, array in enumerate(arrays):
            session.call(name, index, 0, _pointer(array), ctypes.c_size_t(array.nbytes))
    session.call("run")
    return outputs


def _train(path, batches, settings, resume_from, export_to):
    session = _Session(path, b"train")
    if settings:
        session.call("train_set_traininfo", struct.pack("<f5i", *settings))
    session.call("train_prepare")
    if resume_from:
        session.call("train_import_checkpoint", resume_from.encode())
    losses, loss = [], ctypes.c_float()
    for inputs, targets in batches:
        for index, array in enumerate(inputs):
            session.call("train_set_input", index, _pointer(array), None)
        session.call("train_set_expected", 0, _pointer(targets), None)
        session.call("train", True)
        session.call("train_get_loss", 0, ctypes.byref(loss))
        losses.append(loss.value)
    if export_to:
        session.call("train_export_checkpoint", export_to.encode())
    return losses


if __name__ == "__main__":
    # Its default planner gives wrong results on some branching graphs.
    os.environ["CPU_MEMORY_PLANNER"] = "Bump"
    function_name, keywords = pickle.load(sys.stdin.buffer)
    pickle.dump(globals()[function_name](**keywords), sys.stdout.buffer)
