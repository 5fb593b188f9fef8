"""The native session, as far as inference goes."""

import math
import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from circlet.compat.onert.native.libnnfw_api_pybind.exception import (
    OnertError,
    OnertInvalidStateError,
    OnertUnexpectedNullError,
    OnertValueError,
    as_onert_errors,
)
from circlet.compat.onert.native.libnnfw_api_pybind.records import prepare_config, tensorinfo
from circlet.formats import load
from circlet.ir import Array, Shape, Tensor
from circlet.runtime.arrays import as_numbers
from circlet.runtime.session import Session
from circlet.support.errors import SettingsError
from circlet.support.files import PathLike

CPU_BACKENDS = ("cpu", "train", "ruy", "xnnpack", "acl_neon")

UNKNOWN = -1
LAYOUTS = ("NONE", "NHWC", "NCHW")


def check_backends(backends: str) -> None:
    """onert falls back along the list, so one that means the CPU is enough."""
    if set(str(backends).split(";")).isdisjoint(CPU_BACKENDS):
        raise SettingsError(
            f"the backend {backends!r} is not supported: Circlet runs on the CPU only; name one of "
            f"{', '.join(CPU_BACKENDS)}"
        )


def thread_count() -> int | None:
    """NUM_THREADS, or None for every usable core."""
    text = os.environ.get("NUM_THREADS", "").strip()
    if text in ("", "-1", "0"):
        return None
    if not text.isdecimal():
        raise SettingsError(f"NUM_THREADS must be a number of threads, or -1 for all, not {text!r}")
    return int(text)


def check_index(index: Any, count: int, kind: str) -> None:
    if not isinstance(index, Integral) or not 0 <= int(index) < count:
        raise OnertValueError(f"there is no {kind} {index!r}: there are {count}, counted from 0")


def take_buffer(buffer: Any, shape: Sequence[int], label: str) -> Array:
    """The caller's array, not copied. A flat one of the right size gets `shape`."""
    if buffer is None:
        raise OnertUnexpectedNullError(f"{label} is None; pass an array")
    array = as_numbers(buffer, label)
    if array.ndim == 1 and UNKNOWN not in shape and array.size == math.prod(shape):
        return array.reshape(shape)
    return array


def _declared_shape(tensor: Tensor) -> Shape:
    return tuple(UNKNOWN if i in tensor.unknown_axes else n for i, n in enumerate(tensor.shape))


class InferenceSession:
    @as_onert_errors()
    def __init__(self, path: PathLike, backends: str = "cpu", signature: str | None = None) -> None:
        check_backends(backends)
        self.model = load(path, signature=signature)
        self._threads = thread_count()
        self._input_shapes = [_declared_shape(tensor) for tensor in self.model.inputs]
        self._output_shapes = [_declared_shape(tensor) for tensor in self.model.outputs]
        self._inputs: dict[int, Array] = {}
        self._channels_first: set[int] = set()
        self._outputs: list[Array] | None = None
        self._session: Session | None = None
        self._awaits_wait = False

    @property
    def is_prepared(self) -> bool:
        return self._session is not None

    def input_size(self) -> int:
        return len(self.model.inputs)

    def output_size(self) -> int:
        return len(self.model.outputs)

    def input_tensorinfo(self, index: int) -> tensorinfo:
        check_index(index, len(self.model.inputs), "input")
        return tensorinfo.of(self.model.inputs[index].dtype, self._input_shapes[index])

    def output_tensorinfo(self, index: int) -> tensorinfo:
        check_index(index, self.output_size(), "output")
        return tensorinfo.of(self.model.outputs[index].dtype, self._output_shapes[index])

    def set_input_tensorinfo(self, index: int, tensor_info: tensorinfo) -> None:
        declared = self.input_tensorinfo(index)
        dims = tuple(tensor_info.dims)
        if not all(isinstance(size, Integral) and size > 0 for size in dims):
            raise OnertValueError(f"the dims of input {index} must be above 0, not {list(dims)}")
        if tensor_info.dtype != declared.dtype:
            raise OnertValueError(f"input {index} is {declared.dtype}, not {tensor_info.dtype}")
        if dims != self._input_shapes[index]:
            self._input_shapes[index] = tuple(map(int, dims))
            self._inputs.pop(index, None)

    def set_input_layout(self, index: int, layout: str = "NONE") -> None:
        """With "NCHW", the arrays for this input are transposed to the model's NHWC."""
        rank = self.input_tensorinfo(index).rank
        if layout not in LAYOUTS:
            raise OnertValueError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
        if layout == "NCHW" and rank == 4:
            self._channels_first.add(index)
        else:
            self._channels_first.discard(index)

    @as_onert_errors()
    def set_input(self, index: int, buffer: Any) -> None:
        """The array is read at each run, and its shape becomes the input's."""
        check_index(index, len(self.model.inputs), "input")
        shape = self._input_shapes[index]
        if index in self._channels_first and len(shape) == 4:
            shape = (shape[0], shape[3], shape[1], shape[2])
        self._inputs[index] = take_buffer(buffer, shape, f"input {index}")
        self._input_shapes[index] = self._bound_input(index).shape

    def _bound_input(self, index: int) -> Array:
        if index not in self._inputs:
            raise OnertInvalidStateError(f"input {index} has no data; call set_input() first")
        array = self._inputs[index]
        if index in self._channels_first and array.ndim == 4:
            return array.transpose(0, 2, 3, 1)
        return array

    def set_prepare_config(self, config: prepare_config) -> None:
        # Outputs are always allocated by the session, so that option has nothing to change.
        if config != prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC:
            raise OnertError(f"{config} is not supported: Circlet has no profiling mode")

    def _check_unprepared(self, call: str) -> None:
        if self.is_prepared:
            raise OnertInvalidStateError(
                f"{call} is too late: the session is prepared already; make a new session"
            )

    @as_onert_errors()
    def prepare(self) -> None:
        self._check_unprepared("prepare()")
        session = Session(self.model, self._threads)
        if not any(UNKNOWN in shape for shape in self._input_shapes):
            # A trial run compiles for these shapes, checks them, and tells those of the outputs.
            pairs = zip(self._input_shapes, self.model.inputs, strict=True)
            outputs = session.run(*(np.zeros(shape, tensor.dtype) for shape, tensor in pairs))
            self._output_shapes = [output.shape for output in outputs]
        self._session = session

    @as_onert_errors()
    def run(self) -> None:
        if self._session is None:
            raise OnertInvalidStateError("call prepare() before run()")
        self._outputs = None  # after a failure, the last run's must not pass for this one's
        inputs = [self._bound_input(index) for index in range(len(self.model.inputs))]
        self._outputs = self._session.run(*inputs)
        self._output_shapes = [output.shape for output in self._outputs]

    def run_async(self) -> None:
        """Has finished when it returns."""
        self.run()
        self._awaits_wait = True

    def wait(self) -> None:
        if not self._awaits_wait:
            raise OnertInvalidStateError("call run_async() before wait()")
        self._awaits_wait = False

    def get_output(self, index: int) -> Array:
        check_index(index, self.output_size(), "output")
        if self._outputs is None:
            raise OnertInvalidStateError("there are no outputs until run() has succeeded")
        return self._outputs[index]
