"""The example program's view of a sample, and the data files that it reads."""

from collections.abc import Iterator, Sequence

import numpy as np

from circlet.export.signature import Argument, Signature
from circlet.ir import Array
from circlet.ops.int8.fixed_point import quantized_like
from circlet.training.streaming import Data

NOISE_CALLS = 8
CALLS_AT_ONCE = 64


def _record_type(arguments: Sequence[Argument]) -> np.dtype[np.void]:
    """As C lays out the example's `sample`."""
    fields = [(each.name, each.dtype, (each.count,)) for each in arguments]
    return np.dtype(fields, align=True)


def _records(arguments: Sequence[Argument], arrays: Sequence[Array], calls: int) -> bytes:
    records = np.zeros(calls, _record_type(arguments))
    for argument, array in zip(arguments, arrays, strict=True):
        if argument.dtype.itemsize == 1 and array.dtype.kind == "f":
            array = quantized_like(array, argument.tensor)
        records[argument.name] = array.reshape(calls, -1)
    return records.tobytes()


def data_records(signature: Signature, data: Data, order: Array) -> Iterator[bytes]:
    arguments, stride = [*signature.inputs, *signature.targets], CALLS_AT_ONCE * signature.samples
    for start in range(0, len(order), stride):
        batch, rows = data.pick(order[start : start + stride])
        arrays = [array[rows] for array in batch.arrays]
        yield _records(arguments, arrays, len(rows) // signature.samples)


def noise_records(signature: Signature) -> Iterator[bytes]:
    """Integers and flags are 0, which any table or classifier has."""
    rng, arguments = np.random.default_rng(0), [*signature.inputs, *signature.targets]
    arrays = [
        rng.uniform(size=(NOISE_CALLS, each.count)) * (each.dtype != np.int32 and not each.is_flag)
        for each in arguments
    ]
    yield _records(arguments, arrays, NOISE_CALLS)


def example_fields(signature: Signature, prefix: str) -> dict[str, object]:
    arguments = [*signature.inputs, *signature.targets]
    members = [f"    {a.c_type} {a.name}[{prefix}_{a.name.upper()}_COUNT];" for a in arguments]
    passed = [f"sample.{a.name}{'[0]' if a.is_by_value else ''}" for a in arguments]
    is_classifier = len(signature.outputs) == 1 and signature.targets[0].is_by_value
    return {
        "sample_members": "\n".join(members),
        "sample_bytes": _record_type(arguments).itemsize,
        "sample_inputs": ", ".join(passed[: len(signature.inputs)]),
        "sample_arguments": ", ".join(passed),
        "is_classifier": int(is_classifier),
    }
