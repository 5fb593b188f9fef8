"""The label look-ups that follow scikit-learn's classifiers."""

from collections.abc import Sequence

import numpy as np

from circlet.formats.onnx.emitter import Emitter, translates
from circlet.ir import FLOAT32, INT32, INT64, Tensor
from circlet.ops.registry import require
from circlet.support.errors import UnsupportedError


@translates("ai.onnx.ml.ZipMap")
def zip_map(
    e: Emitter,
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Tensor:
    """It gives the values of its maps, in the order of its labels."""
    count = len(classlabels_int64s or classlabels_strings)
    require(x.shape[-1:] == (count,), f"its {count} labels do not fit the scores {x.shape}")
    return x


def _encoded(e: Emitter, x: Tensor, keys: Sequence[float], table: Tensor) -> Tensor:
    """The table's last entry is for all that is no key."""
    require(table.size == len(keys) + 1, "it does not have a value for each key")
    is_key = e.binary("EQUAL", e.unsqueeze(x, x.rank), e.constant(keys, x.dtype))
    marks = e.pad(e.cast(is_key, FLOAT32), [*[(0, 0)] * x.rank, (0, 1)], 0.5)
    place = e.op("ARG_MAX", marks, e.indices(x.rank), output_type=INT32)
    return e.op("GATHER", table, place, axis=0)


@translates("ai.onnx.ml.LabelEncoder")
def label_encoder(
    e: Emitter,
    x: Tensor,
    *,
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_float: float = -0.0,
    default_string: str = "",
) -> Tensor:
    """A text is given as its place in the list, and the default one as -1."""
    keys = keys_int64s or keys_floats
    if not keys or np.isnan(keys).any():
        raise UnsupportedError("its keys are not numbers")
    if values_floats:
        return _encoded(e, x, keys, e.constant([*values_floats, default_float], FLOAT32))
    values = [*values_int64s, default_int64] if values_int64s else [*range(len(values_strings)), -1]
    return _encoded(e, x, keys, e.constant(values, INT64))


@translates("ai.onnx.ml.CategoryMapper")
def category_mapper(
    e: Emitter,
    x: Tensor,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "",
) -> Tensor:
    return label_encoder(e, x, keys_int64s=cats_int64s, values_strings=cats_strings)
