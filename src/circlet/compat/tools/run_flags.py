"""The command line of onert_run."""

import argparse
from collections.abc import Sequence

from circlet.compat.tools.arguments import (
    ToolParser,
    shapes_by_index,
    sizes_by_index,
    whole_number,
)
from circlet.ir import Shape

FROM_HDF5 = "h5"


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
