"""The example program's samples: their struct, and the files that hold them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from circlet.data.samples import as_arrays
from circlet.export.firmware import Firmware
from circlet.export.folder import Files
from circlet.export.signature import Argument
from circlet.ir import Array
from circlet.quant.fixed_point import quantized_like
from circlet.runtime.arrays import check_finite
from circlet.support.errors import DataError, named_errors, setting
from circlet.training.step.ignoring import IGNORED
from circlet.training.streaming import Data, take_data

NOISE_CALLS = 8
CALLS_AT_ONCE = 64


Pair = tuple[Any, Any]


def _stored(firmware: Firmware) -> list[Argument]:
    """What a data file holds of a sample: each input as its buffer takes it, and the targets."""
    signature, buffers = firmware.signature, firmware.buffers.by_name
    inputs = [buffers[a.name].argument if a.name in buffers else a for a in signature.inputs]
    return [*inputs, *signature.targets]


def _record_type(arguments: Sequence[Argument]) -> np.dtype[np.void]:
    """As C would lay them out in a struct."""
    fields = [(each.name, each.dtype, (each.count,)) for each in arguments]
    return np.dtype(fields, align=True)


def _records(arguments: Sequence[Argument], arrays: Sequence[Array], calls: int) -> bytes:
    records = np.zeros(calls, _record_type(arguments))
    for argument, array in zip(arguments, arrays, strict=True):
        if argument.dtype.itemsize == 1 and array.dtype.kind == "f":
            check_finite(array, argument.name)
            array = quantized_like(array, argument.tensor)
        records[argument.name] = array.reshape(calls, -1)
    return records.tobytes()


def data_records(firmware: Firmware, data: Data, order: Array) -> Iterator[bytes]:
    arguments, samples = _stored(firmware), firmware.signature.samples
    stride = CALLS_AT_ONCE * samples
    for start in range(0, len(order), stride):
        batch, rows = data.pick(order[start : start + stride])
        arrays = [array[rows] for array in batch.arrays]
        yield _records(arguments, arrays, len(rows) // samples)


def noise_records(firmware: Firmware) -> Iterator[bytes]:
    """Integers and flags are 0, which any table or classifier has; an ignored 0 becomes 1."""
    rng, arguments = np.random.default_rng(0), _stored(firmware)
    arrays = [
        rng.uniform(size=(NOISE_CALLS, each.count)) * (each.dtype != np.int32 and not each.is_flag)
        + (each.ignored == 0)
        for each in arguments
    ]
    yield _records(arguments, arrays, NOISE_CALLS)


def _place(firmware: Firmware, argument: Argument) -> str:
    if argument.name in firmware.buffers.by_name:
        return f"{firmware.name}_{argument.name}_buffer(arena)"
    return f"sample.{argument.name}"


def _passed(firmware: Firmware, argument: Argument) -> str:
    place, buffer = _place(firmware, argument), firmware.buffers.by_name.get(argument.name)
    if buffer and buffer.argument.dtype != argument.dtype:
        return f"(const {argument.c_type} *)(void *){place}"
    return f"{place}[0]" if argument.is_by_value else place


def _reading_lines(firmware: Firmware) -> str:
    arguments, lines = _stored(firmware), []
    record = _record_type(arguments)
    assert record.fields
    ends = [*(record.fields[each.name][1] for each in arguments[1:]), record.itemsize]
    for argument, end in zip(arguments, ends, strict=True):
        size = argument.count * argument.dtype.itemsize
        padding = end - record.fields[argument.name][1] - size
        lines.append(f"    read_part(file, {_place(firmware, argument)}, {size}, {padding});")
    return "\n".join(lines)


def example_fields(firmware: Firmware) -> dict[str, object]:
    signature, prefix, stored = firmware.signature, firmware.prefix, _stored(firmware)
    held = [each for each in stored if each.name not in firmware.buffers.by_name]
    members = [f"    {a.c_type} {a.name}[{prefix}_{a.name.upper()}_COUNT];" for a in held]
    passed = [_passed(firmware, each) for each in (*signature.inputs, *signature.targets)]
    outputs = [f"    float {a.name}[{prefix}_{a.name.upper()}_COUNT];" for a in signature.outputs]
    target = signature.targets[0]
    is_classifier = len(signature.outputs) == 1 and target.is_by_value
    return {
        "sample_members": "\n".join(members),
        "record_bytes": _record_type(stored).itemsize,
        "record_members": " ".join(f"{a.c_type} {a.name}[{a.count}];" for a in stored),
        "clear_buffers": "\n".join(
            f"    memset({_place(firmware, each.argument)}, 0, {each.size});"
            for each in firmware.buffers.by_name.values()
        ),
        "read_sample": _reading_lines(firmware),
        "sample_inputs": ", ".join(passed[: len(signature.inputs)]),
        "sample_arguments": ", ".join(passed),
        "predicted_members": "\n".join(outputs),
        "predicted_outputs": ", ".join(f"predicted.{a.name}" for a in signature.outputs),
        "is_classifier": int(is_classifier),
        "ignores": int(target.ignored is not None),
        "ignored_label": IGNORED if target.ignored is None else target.ignored,
        "target_name": target.name,
        "target_count": target.count,
    }


def data_files(firmware: Firmware, data: Pair | None, validation: Pair | None) -> Files:
    signature, spec = firmware.signature, firmware.spec
    files: Files = {"train.bin": noise_records(firmware)}
    for name, pair in (("train.bin", data), ("test.bin", validation)):
        if pair is None:
            continue
        with named_errors(f"the data for {name}"):
            taken = take_data(spec.objective, as_arrays(spec.interface, *pair))
            if taken.tasks.ignores and not spec.planned_tasks().ignores:
                raise DataError(
                    f"it has labels of {IGNORED}, and the training data has none; to export a step "
                    f"that takes them, give {setting('ignore_label', IGNORED)}"
                )
            if taken.all_tasks != [spec.planned_tasks()]:
                raise DataError("an export takes class indices, and samples of the planned shapes")
        order = np.arange(taken.samples)
        if name == "train.bin" and signature.samples == 1:
            np.random.default_rng(spec.settings.seed).shuffle(order)
        files[name] = data_records(firmware, taken, order)
    return files
