"""What the sessions for inference and training share."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from circlet.compat.onert.native.libnnfw_api_pybind import nnfw_session, tensorinfo
from circlet.compat.onert.native.libnnfw_api_pybind.exception import as_onert_errors
from circlet.ir import Array
from circlet.runtime.arrays import as_numbers

__all__ = ["BaseSession", "tensorinfo"]

Native = TypeVar("Native", bound=nnfw_session)


@contextlib.contextmanager
def timed(results: dict[str, Any], key: str) -> Iterator[None]:
    """Store the block's duration in milliseconds."""
    start = time.perf_counter()
    yield
    results[key] = (time.perf_counter() - start) * 1000


class BaseSession(Generic[Native]):
    """Wraps a native session, `session`, whose methods can be called on the wrapper too."""

    def __init__(self, backend_session: Native) -> None:
        self.session = backend_session
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []

    def __getattr__(self, name: str) -> Any:
        native = vars(self).get("session")
        if name.startswith("_") or not hasattr(native, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(native, name)

    def get_inputs_tensorinfo(self) -> list[tensorinfo]:
        return [self.session.input_tensorinfo(i) for i in range(self.session.input_size())]

    def get_outputs_tensorinfo(self) -> list[tensorinfo]:
        return [self.session.output_tensorinfo(i) for i in range(self.session.output_size())]

    @as_onert_errors()
    def set_inputs(self, size: int, inputs_array: Sequence[Any] = ()) -> None:
        """Set the first `size` inputs to copies of the arrays, and to zeros past their end."""
        self.inputs = []
        for index in range(size):
            if index < len(inputs_array):
                array = as_numbers(inputs_array[index], f"input {index}").copy()
            else:
                warnings.warn(f"no array for input {index}, so it is all zeros", stacklevel=3)
                info = self.session.input_tensorinfo(index)
                array = np.zeros([max(length, 1) for length in info.dims], info.dtype)
            self.session.set_input(index, array)
            self.inputs.append(array)
