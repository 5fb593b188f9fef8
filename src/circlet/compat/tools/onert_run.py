"""onert_run: run a model on given or random inputs, and time it."""

import argparse
import csv
import io
import math
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from circlet.compat.onert.native.libnnfw_api_pybind import nnfw_session, tensorinfo
from circlet.compat.tools import UsageError
from circlet.compat.tools.arguments import (
    ToolParser,
    announce_model,
    shapes_by_index,
    sizes_by_index,
    whole_number,
)
from circlet.compat.tools.measurements import RULE, Measurements, memory_kb, milliseconds_since
from circlet.compat.tools.tensor_files import (
    read_hdf5,
    read_raw,
    require_h5py,
    write_hdf5,
    write_raw,
)
from circlet.ir import FLOAT32, Array, Model, Shape, Tensor
from circlet.ir.model import files_of
from circlet.support.errors import DataError, SettingsError
from circlet.support.files import atomic_write, check_spares, check_writable
from circlet.support.text import show

FROM_HDF5 = "h5"

CSV_PHASES = {"MODEL_LOAD": "ModelLoad", "PREPARE": "Prepare", "EXECUTE": "Execute"}


def _input_shapes(text: str) -> dict[int, Shape] | str:
    return FROM_HDF5 if text.lower() == FROM_HDF5 else shapes_by_index(text)


def _parser() -> ToolParser:
    parser = ToolParser("onert_run", "Run a model, and time it.")
    parser.add_model()
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--load", "-l", metavar="FILE", help="HDF5 inputs; random if left out")
    source.add_argument("--load:raw", dest="load_raw", metavar="P", help="inputs in P.0, P.1, ...")
    add = parser.add_argument
    add("--dump", "-d", metavar="FILE", help="write the outputs as HDF5")
    add("--dump:raw", dest="dump_raw", metavar="P", help="write the outputs to P.0, P.1, ...")
    add("--dump_input:raw", dest="dump_input_raw", metavar="P", help="write the inputs likewise")
    add("--num_runs", "-r", type=whole_number(1), default=1, metavar="N", help="timed runs")
    add("--warmup_runs", "-w", type=whole_number(0), default=0, metavar="N", help="runs before")
    add("--run_delay", "--t", type=whole_number(-1), default=-1, metavar="US", help="pause")
    add("--signature", metavar="KEY", help="the signature to run; by default the first subgraph")
    add("--fixed_input", action="store_true", help="keep one random input for all runs")
    add("--force_float", action="store_true", help="take inputs as float32")
    for flag, moment in (("--shape_prepare", "before"), ("--shape_run", "after")):
        text = f"input shapes {moment} compiling: '[0, [1, 2], 2, []]', or h5"
        add(flag, type=_input_shapes, default={}, metavar="JSON", help=text)
    add("--output_shape", type=shapes_by_index, default={}, metavar="JSON", help="for --dump")
    add("--output_sizes", type=sizes_by_index, default={}, metavar="JSON", help="limits in bytes")
    add("--mem_poll", "-m", action="store_true", help="report memory")
    add("--write_report", "-p", action="store_true", help="write onert_run-MODEL-BACKEND.csv")
    add("--verbose_level", "-v", type=whole_number(0), default=0, metavar="N", help="1: each run")

    for flags in (("--quantize", "-q"), ("--qpath",), ("--minmax_runs",)):
        parser.add_lacking(*flags, reason="quantize the model first, with `circlet quantize`")
    for flags in (("--codegen", "-c"), ("--cpath",)):
        parser.add_lacking(*flags, reason="Circlet has no code-generator plug-ins")
    parser.add_lacking("--gpumem_poll", "-g", reason="Circlet runs on the CPU only")
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.load is None and FROM_HDF5 in (options.shape_prepare, options.shape_run):
        parser.error("the shape h5 takes the shapes from the file of --load, which is missing")
    if options.output_shape and options.dump is None:
        parser.error("--output_shape shapes the file of --dump, which is missing")
    if options.load is not None and not options.shape_prepare and not options.shape_run:
        options.shape_run = FROM_HDF5
    if options.mem_poll:  # memory is measured in the warm-up
        options.warmup_runs = max(options.warmup_runs, 1)
    return options


def show_times(measured: Measurements, run_times: Sequence[float]) -> None:
    figures = {
        "MEAN": statistics.fmean(run_times),
        "MAX": max(run_times),
        "MIN": min(run_times),
        "GEOMEAN": statistics.geometric_mean(run_times),
    }
    show(RULE)
    measured.show_times(decimals=3)
    for name, milliseconds in figures.items():
        show(f"- {name:<9}:  {milliseconds:.3f} ms")
    show(RULE)


def show_memory(measured: Measurements, peak_before: int) -> None:
    measured.show_memory(with_peak=True)
    peak_after = memory_kb("HWM")
    show(f"Used Peak Memory : {max(peak_after - peak_before, 0)} kb")
    show(f"- HWM after run  : {peak_after} kb")
    show(f"- HWM before init: {peak_before} kb")
    show(RULE)


def write_csv(path: str, backend: str, measured: Measurements, run_times: Sequence[float]) -> None:
    """Into the working directory. `path` is the model's."""
    model = Path(path).resolve().name
    row = {
        "Model": model,
        "Backend": backend,
        "ModelLoad_Time": f"{measured.milliseconds['MODEL_LOAD']:g}",
        "Prepare_Time": f"{measured.milliseconds['PREPARE']:g}",
        "Execute_Time_Min": f"{min(run_times):g}",
        "Execute_Time_Max": f"{max(run_times):g}",
        "Execute_Time_Mean": f"{statistics.fmean(run_times):g}",
    }
    for kind, by_phase in measured.kilobytes.items():
        for phase, size in by_phase.items():
            row[f"{CSV_PHASES[phase]}_{kind}"] = str(size)
        row[f"Peak_{kind}"] = str(max(by_phase.values()))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([row.keys(), row.values()])
    with atomic_write(f"onert_run-{model}-{backend}.csv") as file:
        file.write(text.getvalue().encode(errors="surrogateescape"))


def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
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
    show_times(measured, run_times)
    if options.mem_poll:
        show_memory(measured, peak_before)
    if options.write_report:
        write_csv(path, backend, measured, run_times)


class _Inputs:
    """The model's inputs, in the shapes and with the values that the flags ask for."""

    def __init__(self, options: Namespace, model: Model) -> None:
        declared = model.inputs
        if options.force_float:
            declared = [replace(tensor, dtype=FLOAT32) for tensor in declared]
        self._loaded: list[Array] = []
        if options.load is not None:
            self._loaded = read_hdf5(options.load, declared)
        self.when_prepared = self._reshaped(declared, options.shape_prepare)
        self._when_run = self._reshaped(self.when_prepared, options.shape_run)
        if options.load is not None:
            self._fit_loaded(options.load)
        if options.load_raw is not None:
            self._loaded = read_raw(options.load_raw, self._when_run)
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
        require_h5py()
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
        if by_index != FROM_HDF5 and max(by_index, default=-1) >= count:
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
        write_hdf5(options.dump, shaped)
    if options.dump_input_raw is not None:
        write_raw(options.dump_input_raw, inputs)
    if options.dump_raw is not None:
        write_raw(options.dump_raw, outputs)
