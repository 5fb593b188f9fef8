"""onert.infer"""

from collections.abc import Sequence
from typing import Any

from circlet.compat.onert.common import BaseSession, timed
from circlet.compat.onert.native.libnnfw_api_pybind import nnfw_session
from circlet.compat.onert.native.libnnfw_api_pybind.exception import OnertValueError
from circlet.ir import Array
from circlet.support.files import PathLike

__all__ = ["session"]


class session(BaseSession[nnfw_session]):
    """Runs a model file or an nnpackage."""

    def __init__(self, path: PathLike, backends: str = "cpu") -> None:
        super().__init__(nnfw_session(path, backends))

    def infer(
        self, inputs_array: Sequence[Any], *, measure: bool = False
    ) -> list[Array] | tuple[list[Array], dict[str, float]]:
        """An array per output, given a list with one per input; with `measure`, also the times."""
        native = self.session
        if len(inputs_array) != native.input_size():
            raise OnertValueError(
                f"the model takes a list of {native.input_size()} input array(s), but got "
                f"{len(inputs_array)}"
            )
        times: dict[str, float] = {}
        with timed(times, "input_time_ms"):
            self.set_inputs(native.input_size(), inputs_array)
        if not native.is_prepared:
            with timed(times, "prepare_time_ms"):
                native.prepare()
        with timed(times, "run_time_ms"):
            native.run()
        with timed(times, "output_time_ms"):
            self.outputs = [native.get_output(index) for index in range(native.output_size())]
        return (self.outputs, times) if measure else self.outputs
