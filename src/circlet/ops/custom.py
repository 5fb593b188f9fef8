"""Operators that users define, as compositions of existing ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from circlet.ir import FLOAT32, Tensor
from circlet.ops.builder import Builder
from circlet.ops.registry import COMPOSITES, Composite
from circlet.support.errors import CircletError, ModelError, SettingsError


class Ops:
    """What a user's function builds with: `ops.mul(x, 2.0)`, `ops.softmax(x, beta=0.5)`.

    Each of Circle's operators is a method, in lower case. Numbers and arrays become constants.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """By default float32, int32 or bool, after the kind of the values."""
        array = np.asarray(values)
        default: Any = {"f": FLOAT32, "b": bool}.get(array.dtype.kind, np.int32)
        return self._builder.constant(array, dtype or default)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = next((key for key in (name.upper(), f"CUSTOM:{name}") if key in COMPOSITES), None)
        if op is None:
            raise AttributeError(f"there is no operator {name.upper()}")

        def emit(*inputs: Any, **attrs: Any) -> Tensor | tuple[Tensor, ...]:
            if unknown := op == name.upper() and attrs.keys() - COMPOSITES[op].defaults.keys():
                raise ModelError(f"{op} has no option {min(unknown)}")
            tensors = [
                x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs
            ]
            outputs = self._builder.emit_all(op, tensors, attrs)
            return outputs[0] if len(outputs) == 1 else outputs

        return emit


def call_users(
    function: Callable[..., Any], g: Builder, *inputs: Any, **attrs: Any
) -> tuple[Tensor, ...]:
    """Run a user's function, and check that it gives tensors."""
    name = getattr(function, "__name__", "the registered function")
    try:
        result = function(Ops(g), *inputs, **attrs)
    except CircletError:
        raise
    except Exception as error:
        raise SettingsError(f"{name} failed: {type(error).__name__}: {error}") from error
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise SettingsError(f"{name} must return tensors made with `ops`, not {result!r}")
    return outputs


@dataclass(frozen=True)
class UsersComposite(Composite):
    """It gets all of a node's attributes."""

    def apply(
        self, g: Builder, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        return call_users(self.decompose, g, *inputs, **attrs)


def register_op(name: str, function: Callable[..., Any], weights: Sequence[int] = ()) -> None:
    """Define a TFLite custom operator, or an ONNX one of another domain, before loading a model.

    `function(ops, *inputs, **attributes)` returns its outputs. The constant inputs at the positions
    `weights` count as parameters.
    """
    if not isinstance(name, str) or not name or not callable(function):
        raise SettingsError("register_op takes the operator's name and a function")
    COMPOSITES[f"CUSTOM:{name}"] = UsersComposite(function, roles=dict.fromkeys(weights, "weight"))
