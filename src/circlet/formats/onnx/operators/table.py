"""The table of translations."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from circlet.formats.onnx.emitter import Emitter
from circlet.ir import Tensor
from circlet.support.errors import UnsupportedError

Function = Callable[..., Tensor | Sequence[Tensor]]
_Function = TypeVar("_Function", bound=Function)


@dataclass(frozen=True)
class Translation:
    """An operator given as `function(emitter, *inputs, **attributes)`."""

    function: Function

    @cached_property
    def _attributes(self) -> set[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    def apply(
        self, e: Emitter, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        # A later opset may add an attribute, and ignoring it would change the numbers.
        if unknown := sorted(set(attributes) - self._attributes):
            raise UnsupportedError(f"its attribute {unknown[0]} is not supported")
        result = self.function(e, *inputs, **attributes)
        return [result] if isinstance(result, Tensor) else result


TRANSLATIONS: dict[str, Translation] = {}


def translates(*op_types: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        TRANSLATIONS.update(dict.fromkeys(op_types, Translation(function)))
        return function

    return register
