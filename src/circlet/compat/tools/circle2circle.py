"""circle2circle: rewrite a model, with one flag for each rewrite."""

import argparse
import logging
from collections.abc import Sequence
from typing import Any, NoReturn

from circlet import __version__
from circlet.compat.luci import layout
from circlet.compat.luci.flags import (
    LAST_REWRITES,
    REFUSED,
    RESOLVERS,
    REWRITES,
    SETTINGS,
    apply_flags,
)
from circlet.formats import load
from circlet.formats.circle.document import document_of
from circlet.ir import Model
from circlet.ir.model import files_of
from circlet.support.errors import ComparisonError, SettingsError
from circlet.support.files import atomic_write, check_spares, check_writable
from circlet.support.text import note
from circlet.tools.comparison import compare
from circlet.tools.optimize import as_written, count_operators

log = logging.getLogger("circlet")

NHWC_BORDERS = ("nchw_to_nhwc_input_shape", "nchw_to_nhwc_output_shape")


class _Parser(argparse.ArgumentParser):
    """Unlike onert's tools, this one exits with 255 on bad arguments, as on any other error."""

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}; see {self.prog} --help")


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        raise SettingsError(f"{flag} is not supported: {REFUSED[self.dest]}")


def _parser() -> _Parser:
    parser = _Parser(
        prog="circlet compat circle2circle",
        usage="%(prog)s [flags] INPUT OUTPUT",
        description="Rewrite a model. With no flag, only dead operators are removed.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", metavar="INPUT", help="the model to read")
    add("output", metavar="OUTPUT", help="the Circle file to write; TFLite if named .tflite")
    add("--version", action="version", version=f"circle2circle, provided by circlet {__version__}")
    add("--verbose", "-V", action="store_true", help="report the operators and the comparison")
    add("--change_outputs", metavar="A,B", help="the tensors that become the outputs")
    for flag in (*sorted([*RESOLVERS, *REWRITES, *LAST_REWRITES]), *SETTINGS):
        add(f"--{flag}", action="append_const", dest="flags", const=flag, help=SETTINGS.get(flag))
    for flag in REFUSED:
        add(f"--{flag}", action=_Refuse, nargs="?", help=argparse.SUPPRESS)
    return parser


def main(arguments: Sequence[str]) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    flags = set(options.flags or ())
    for flag in NHWC_BORDERS:
        if flag in flags and "convert_nchw_to_nhwc" not in flags:
            parser.error(f"--{flag} needs --convert_nchw_to_nhwc")
    level = log.level
    if "mute_warnings" in flags:
        log.setLevel(logging.ERROR)
    try:
        _rewrite_file(options, flags)
    finally:
        log.setLevel(level)


def _rewrite_file(options: argparse.Namespace, flags: set[str]) -> None:
    model = load(options.input)
    check_writable(options.output)
    check_spares(options.output, files_of(model, is_replaced=True))
    document = document_of(model)
    if document and len(document.root.subgraphs) > len(document.loaded):
        log.warning("Only the first subgraph is rewritten; the others are copied")
    if "dynamic_batch_to_single_batch" in flags:
        model = layout.with_single_batch(model)
    if options.change_outputs is not None:
        model = layout.with_outputs(model, options.change_outputs.split(","))

    format_name = "tflite" if options.output.lower().endswith(".tflite") else "circle"
    written, content = as_written(apply_flags(model, flags, format_name), format_name)
    if options.verbose:
        before, after = count_operators(model), count_operators(written)
        for op in sorted({*before, *after}):
            note(f"{op}: {before.get(op, 0)} -> {after.get(op, 0)}")
    if "fuse_rope" in flags and _has_rope_for_several_positions(written):
        log.warning("onert computes ROPE wrongly where its tables have more than one row")
    _validate(model, written, flags, options.verbose)
    with atomic_write(options.output) as file:
        file.write(content)


def _has_rope_for_several_positions(model: Model) -> bool:
    tables = [t for node in model.graph.nodes if node.op == "ROPE" for t in node.operands[1:]]
    return any(table.shape[-1:] != (table.size,) for table in tables)


def _validate(original: Model, written: Model, flags: set[str], verbose: bool) -> None:
    nhwc_inputs, nhwc_outputs = (flag in flags for flag in NHWC_BORDERS)
    try:
        found = compare(original, written, nhwc_inputs, nhwc_outputs)
    except ComparisonError as error:
        if "disable_validation" not in flags:
            raise
        log.warning("Written only because of --disable_validation: %s", error)
        return
    if found.reason:
        log.warning("%s", found.describe())
    elif verbose:
        note(found.describe())
