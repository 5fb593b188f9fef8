"""The example program's samples: their struct, and the files that hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from circlet.data.samples import as_arrays
from circlet.data.spool import read_rows
from circlet.export.clips import Pair, as_features, clips_in, microphone_samples
from circlet.export.firmware import Firmware
from circlet.export.folder import Files
from circlet.export.signature import Argument
from circlet.ir import INT16, Array
from circlet.kernels import constants
from circlet.quant.fixed_point import quantized_like
from circlet.runtime.arrays import check_finite
from circlet.support.errors import DataError, named_errors, setting
from circlet.training.step.ignoring import IGNORED
from circlet.training.streaming import Data, take_data

NOISE_CALLS = 8
CALLS_AT_ONCE = 64
NOISE_PEAK = 1000
"""Of a microphone's samples."""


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


class Example:
    """With a front end it `hears` clips, unless its data holds what is made of them."""

    def __init__(self, firmware: Firmware, data: Pair | None, validation: Pair | None) -> None:
        self.firmware, self._signature = firmware, firmware.signature
        self._buffers = firmware.buffers.by_name
        named = {"train.bin": data, "test.bin": validation}
        self._pairs = {name: pair for name, pair in named.items() if pair is not None}
        are_clips = {clips_in(firmware.spec.model, p) is not None for p in self._pairs.values()}
        if len(are_clips) > 1:
            raise DataError("either both data and validation hold clips of sound, or neither does")
        self.hears = bool(firmware.listening) and False not in are_clips
        self._stored = self._stored_arguments()

    def _stored_arguments(self) -> list[Argument]:
        """What a data file holds of a sample: the inputs as their buffers do, and the targets."""
        buffers, signature = self._buffers, self._signature
        inputs = [buffers[a.name].argument if a.name in buffers else a for a in signature.inputs]
        if self.hears:
            inputs[0] = replace(inputs[0], dtype=INT16, shape=(constants.CIRCLET_SOUND_CLIP,))
        return [*inputs, *signature.targets]

    def _is_heard(self, argument: Argument) -> bool:
        return self.hears and argument.name == self._signature.inputs[0].name

    def _data_records(self, data: Data, clips: Array | None, order: Array) -> Iterator[bytes]:
        samples = self._signature.samples
        stride = CALLS_AT_ONCE * samples
        for start in range(0, len(order), stride):
            picked = order[start : start + stride]
            batch, rows = data.pick(picked)
            arrays = [array[rows] for array in batch.arrays]
            if self.hears:
                arrays[0] = microphone_samples(read_rows(clips, picked))
            yield _records(self._stored, arrays, len(rows) // samples)

    def _noise_records(self) -> Iterator[bytes]:
        """Integers and flags are 0, which any table or classifier has; an ignored 0 becomes 1."""
        rng = np.random.default_rng(0)
        arrays = [
            rng.uniform(size=(NOISE_CALLS, a.count)) * (a.dtype != np.int32 and not a.is_flag)
            + (a.ignored == 0)
            for a in self._stored
        ]
        if self.hears:
            arrays[0] = (2 * arrays[0] - 1) * NOISE_PEAK
        yield _records(self._stored, arrays, NOISE_CALLS)

    def _place(self, argument: Argument) -> str:
        if argument.name in self._buffers:
            return f"{self.firmware.name}_{argument.name}_buffer(arena)"
        return f"sample.{argument.name}"

    def _passed(self, argument: Argument) -> str:
        if self._is_heard(argument):
            return f"{self.firmware.name}_sound_input(arena)"
        place, buffer = self._place(argument), self._buffers.get(argument.name)
        if buffer and buffer.argument.dtype != argument.dtype:
            return f"(const {argument.c_type} *)(void *){place}"
        return f"{place}[0]" if argument.is_by_value else place

    def _reading_lines(self) -> str:
        arguments, lines = self._stored, []
        record = _record_type(arguments)
        assert record.fields
        ends = [*(record.fields[each.name][1] for each in arguments[1:]), record.itemsize]
        for argument, end in zip(arguments, ends, strict=True):
            size = argument.count * argument.dtype.itemsize
            padding = end - record.fields[argument.name][1] - size
            if self._is_heard(argument):
                lines.append("    hear_clip(file);")
            else:
                lines.append(f"    read_part(file, {self._place(argument)}, {size}, {padding});")
        return "\n".join(lines)

    def fields(self) -> dict[str, object]:
        signature, prefix, stored = self._signature, self.firmware.prefix, self._stored
        held = [each for each in stored if each.name not in self._buffers]
        members = [f"    {a.c_type} {a.name}[{prefix}_{a.name.upper()}_COUNT];" for a in held]
        passed = [self._passed(each) for each in (*signature.inputs, *signature.targets)]
        outputs = [
            f"    float {a.name}[{prefix}_{a.name.upper()}_COUNT];" for a in signature.outputs
        ]
        target = signature.targets[0]
        is_classifier = len(signature.outputs) == 1 and target.is_by_value
        return {
            "hears": int(self.hears),
            "sample_members": "\n".join(members),
            "record_bytes": _record_type(stored).itemsize,
            "record_members": " ".join(f"{a.c_type} {a.name}[{a.count}];" for a in stored),
            "clear_buffers": "\n".join(
                f"    memset({self._place(each.argument)}, 0, {each.size});"
                for each in self._buffers.values()
                if not self._is_heard(each.argument)
            ),
            "read_sample": self._reading_lines(),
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

    def data_files(self) -> Files:
        signature, spec = self._signature, self.firmware.spec
        files: Files = {"train.bin": self._noise_records()}
        for name, pair in self._pairs.items():
            with named_errors(f"the data for {name}"):
                x, y = as_features(spec.model, pair)
                taken = take_data(spec.objective, as_arrays(spec.interface, x, y))
                if taken.tasks.ignores and not spec.planned_tasks().ignores:
                    raise DataError(
                        f"it has labels of {IGNORED}, and the training data has none; to export "
                        f"a step that takes them, give {setting('ignore_label', IGNORED)}"
                    )
                if taken.all_tasks != [spec.planned_tasks()]:
                    raise DataError(
                        "an export takes class indices, and samples of the planned shapes"
                    )
            order = np.arange(taken.samples)
            if name == "train.bin" and signature.samples == 1:
                np.random.default_rng(spec.settings.seed).shuffle(order)
            files[name] = self._data_records(taken, clips_in(spec.model, pair), order)
        return files
