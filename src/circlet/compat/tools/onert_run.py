"""onert_run: run a model on given or random inputs, and time it."""

import math
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from circlet.compat.onert.native.libnnfw_api_pybind import nnfw_session, tensorinfo
from circlet.compat.tools import UsageError, hdf5_files, raw_files, run_flags, run_report
from circlet.compat.tools.arguments import announce_model
from circlet.compat.tools.measure import Measurements, memory_kb, milliseconds_since
from circlet.errors import DataError, SettingsError
from circlet.files import check_spares, check_writable
from circlet.ir import FLOAT32, Array, Model, Shape, Tensor
from circlet.ir.model import files_of
from circlet.text import show


def main(arguments: Sequence[str]) -> None:
    options = run_flags.parse(arguments)
    path = announce_model(options)
    _check_dumps(options)
    backend = os.environ.get("BACKENDS") or "cpu"
    peak_before = memory_kb("HWM") if options.mem_poll else 0
    measured = Measurements(options.mem_poll)
    with measured.phase("MODEL_LOAD"):
        session = nnfw_session(path, backend, signature=options.signature)
    _check_indices(options, session.model)
    _check_spared(options, session.model)

    inputs = _Inputs(options, session.model)
    for index, tensor in enumerate(inputs.when_prepared):
        session.set_input_tensorinfo(index, tensorinfo.of(tensor.dtype, tensor.shape))
    with measured.phase("PREPARE"):
        session.prepare()

    inputs.bind(session)
    for number in range(1, options.warmup_runs + 1):
        _timed_run(session, f"warmup {number}", options)
    measured.record_memory("EXECUTE")
    run_times = []
    for number in range(1, options.num_runs + 1):
        if number > 1 and _input_varies(options):
            inputs.bind(session)
        run_times.append(_timed_run(session, f"run {number}", options))
    measured.milliseconds["EXECUTE"] = statistics.fmean(run_times)

    outputs = [session.get_output(index) for index in range(session.output_size())]
    _check_sizes(outputs, options.output_sizes)
    _dump(options, inputs.arrays, outputs)
    run_report.show_times(measured, run_times)
    if options.mem_poll:
        run_report.show_memory(measured, peak_before)
    if options.write_report:
        run_report.write_csv(path, backend, measured, run_times)


class _Inputs:
    """The model's inputs, in the shapes and with the values that the flags ask for."""

    def __init__(self, options: Namespace, model: Model) -> None:
        declared = model.inputs
        if options.force_float:
            declared = [replace(tensor, dtype=FLOAT32) for tensor in declared]
        self._loaded: list[Array] = []
        if options.load is not None:
            self._loaded = hdf5_files.read_tensors(options.load, declared)
        self.when_prepared = self._reshaped(declared, options.shape_prepare)
        self._when_run = self._reshaped(self.when_prepared, options.shape_run)
        if options.load is not None:
            self._fit_loaded(options.load)
        if options.load_raw is not None:
            self._loaded = raw_files.read_tensors(options.load_raw, self._when_run)
        if not options.shape_prepare:
            # The file's own shapes may be mere placeholders, which nothing can be compiled for.
            self.when_prepared = self._when_run
        self._random = np.random.default_rng(0)
        self.arrays: list[Array] = []

    def _reshaped(self, tensors: list[Tensor], shapes: Mapping[int, Shape] | str) -> list[Tensor]:
        if isinstance(shapes, str):
            shapes = {index: array.shape for index, array in enumerate(self._loaded)}
        return [replace(t, shape=shapes.get(index, t.shape)) for index, t in enumerate(tensors)]

    def _fit_loaded(self, path: str) -> None:
        for index, tensor in enumerate(self._when_run):
            array = self._loaded[index]
            if array.size != tensor.size:
                raise DataError(
                    f"input {index} in {path} has shape {list(array.shape)}, but the run takes "
                    f"{list(tensor.shape)}; use --shape_run h5 for the file's shapes"
                )
            self._loaded[index] = array.reshape(tensor.shape)

    def bind(self, session: nnfw_session) -> None:
        """Give the session the loaded values, or else new random ones."""
        self.arrays = self._loaded or [
            self._random.standard_normal(t.shape).astype(t.dtype) for t in self._when_run
        ]
        for index, array in enumerate(self.arrays):
            session.set_input_tensorinfo(index, tensorinfo.of(array.dtype, array.shape))
            session.set_input(index, array)


def _input_varies(options: Namespace) -> bool:
    is_random = options.load is None and options.load_raw is None
    return is_random and options.num_runs > 1 and not options.fixed_input


def _check_dumps(options: Namespace) -> None:
    """Fail before the runs, which may be long."""
    prefixes = (options.dump_raw, options.dump_input_raw)
    paths = [f"{prefix}.0" for prefix in prefixes if prefix is not None]
    if options.dump is not None:
        hdf5_files.require_h5py()
        paths.append(options.dump)
    if paths and _input_varies(options):
        raise SettingsError(
            "cannot dump, since each run gets another random input; add --fixed_input"
        )
    for path in paths:
        check_writable(path)


def _check_spared(options: Namespace, model: Model) -> None:
    """Dumping the inputs onto their own files changes nothing."""
    loaded = [*filter(None, [options.load]), *_numbered(options.load_raw, model.inputs)]
    for path in (*filter(None, [options.dump]), *_numbered(options.dump_raw, model.outputs)):
        check_spares(path, {"input": loaded, **files_of(model)})
    for path in _numbered(options.dump_input_raw, model.inputs):
        check_spares(path, {"input": filter(None, [options.load]), **files_of(model)})


def _numbered(prefix: str | None, tensors: Sequence[Tensor]) -> list[str]:
    return [] if prefix is None else [f"{prefix}.{index}" for index in range(len(tensors))]


def _check_indices(options: Namespace, model: Model) -> None:
    for flag, kind, count in (
        ("shape_prepare", "input", len(model.inputs)),
        ("shape_run", "input", len(model.inputs)),
        ("output_shape", "output", len(model.outputs)),
        ("output_sizes", "output", len(model.outputs)),
    ):
        by_index = getattr(options, flag)
        if by_index != run_flags.FROM_HDF5 and max(by_index, default=-1) >= count:
            raise UsageError(
                f"--{flag} names {kind} {max(by_index)}, but the model has {count}, counted from 0"
            )


def _timed_run(session: nnfw_session, label: str, options: Namespace) -> float:
    start = time.perf_counter()
    session.run()
    milliseconds = milliseconds_since(start)
    if options.verbose_level:
        show(f"... {label} takes {milliseconds:.3f} ms")
    if options.run_delay > 0:
        time.sleep(options.run_delay / 1e6)
    return milliseconds


def _check_sizes(outputs: Sequence[Array], limits: Mapping[int, int]) -> None:
    for index, limit in limits.items():
        if outputs[index].nbytes > limit:
            raise DataError(
                f"output {index} has {outputs[index].nbytes} bytes, but --output_sizes gives it "
                f"{limit}; the flag can be left out"
            )


def _dump(options: Namespace, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    if options.dump is not None:
        shaped = list(outputs)
        for index, shape in options.output_shape.items():
            if math.prod(shape) != outputs[index].size:
                raise DataError(
                    f"output {index} has shape {list(outputs[index].shape)}, which cannot become "
                    f"the {list(shape)} of --output_shape"
                )
            shaped[index] = outputs[index].reshape(shape)
        hdf5_files.write_tensors(options.dump, shaped)
    if options.dump_input_raw is not None:
        raw_files.write_tensors(options.dump_input_raw, inputs)
    if options.dump_raw is not None:
        raw_files.write_tensors(options.dump_raw, outputs)
