"""The files of an exported project, and its folder, which is written whole or not at all."""

import contextlib
import itertools
import json
import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any, Unpack

import numpy as np

from circlet.data.samples import as_arrays
from circlet.export import c_text
from circlet.export.firmware import Firmware
from circlet.export.flash import as_c_lines
from circlet.export.signature import Argument, Signature
from circlet.ir import WORD_BYTES, Array, Model
from circlet.ir.model import check_is_model, missing_weights
from circlet.kernels.target import export_target
from circlet.quant.fixed_point import quantized_like
from circlet.support.errors import DataError, OutputError, named_errors, setting
from circlet.support.files import PathLike, atomic_folder, atomic_write
from circlet.training.resolution import require_choice, resolve
from circlet.training.settings import (
    SettingArguments,
    checked_arguments,
    resolve_settings,
    shows_settings,
)
from circlet.training.step.ignoring import IGNORED
from circlet.training.step.plan import Plan
from circlet.training.streaming import Data, take_data

NOISE_CALLS = 8
CALLS_AT_ONCE = 64

MANIFEST = ".circlet-export"
"""The digest of each file that the last export wrote."""

Pair = tuple[Any, Any]
Files = dict[str, Iterable[bytes]]

STACK_BYTES = {"one lane": 1536, "vectors": 24 * 1024}
"""The most that any function of the API takes, also in a debug build."""
KERNEL_CODE_BYTES = 40 * 1024
"""All kernels together on a Cortex-M4, with the parts of libm that they use."""
BOARD_RAM, BOARD_FLASH = 256 * 1024, 1024 * 1024
LARGEST_BOARD_MEMORY = 4 << 20
EXAMPLE_RAM, EXAMPLE_FLASH = 16 * 1024, 64 * 1024
"""What the example program takes besides the model, with its stack, heap and stdio."""

log = logging.getLogger("circlet")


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
    """Integers and flags are 0, which any table or classifier has; an ignored 0 becomes 1."""
    rng, arguments = np.random.default_rng(0), [*signature.inputs, *signature.targets]
    arrays = [
        rng.uniform(size=(NOISE_CALLS, each.count)) * (each.dtype != np.int32 and not each.is_flag)
        + (each.ignored == 0)
        for each in arguments
    ]
    yield _records(arguments, arrays, NOISE_CALLS)


def example_fields(signature: Signature, prefix: str) -> dict[str, object]:
    arguments = [*signature.inputs, *signature.targets]
    members = [f"    {a.c_type} {a.name}[{prefix}_{a.name.upper()}_COUNT];" for a in arguments]
    passed = [f"sample.{a.name}{'[0]' if a.is_by_value else ''}" for a in arguments]
    target = signature.targets[0]
    is_classifier = len(signature.outputs) == 1 and target.is_by_value
    return {
        "sample_members": "\n".join(members),
        "sample_bytes": _record_type(arguments).itemsize,
        "sample_inputs": ", ".join(passed[: len(signature.inputs)]),
        "sample_arguments": ", ".join(passed),
        "is_classifier": int(is_classifier),
        "ignores": int(target.ignored is not None),
        "ignored_label": IGNORED if target.ignored is None else target.ignored,
        "target_name": target.name,
        "target_count": target.count,
    }


def _digest(path: Path) -> str:
    import hashlib

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _untouched(folder: Path) -> set[str]:
    """The files of an earlier export that are as it left them."""
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return set()
    present = [*folder.glob("*"), *folder.glob("kernels/*"), *folder.glob("kernels/*/*")]
    names = {path.relative_to(folder).as_posix(): path for path in present if path.is_file()}
    known = listed if isinstance(listed, dict) else {}
    return {name for name, path in names.items() if name in known and known[name] == _digest(path)}


def exported_files(folder: Path) -> list[Path]:
    """Those that the next export will replace or remove."""
    return [folder / name for name in _untouched(folder)]


def check_folder(path: PathLike) -> None:
    if Path(path).exists() and not Path(path).is_dir():
        raise OutputError(f"cannot write {path}: it is a file, and an export is a folder")


def write_folder(path: PathLike, files: Mapping[str, Iterable[bytes]]) -> None:
    """It replaces an earlier export's files, and leaves all others alone."""
    import hashlib

    with atomic_folder(path) as folder:
        ours = _untouched(folder)
        if theirs := [name for name in files if (folder / name).exists() and name not in ours]:
            raise OutputError(
                f"cannot write {path}: {', '.join(theirs)} would be lost, having been changed or "
                "not written by Circlet; move that away, or choose another folder"
            )
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Nothing is replaced until every file is complete.
        with contextlib.ExitStack() as pending:
            manifest, digests = pending.enter_context(atomic_write(folder / MANIFEST)), {}
            for name, parts in files.items():
                file, digest = pending.enter_context(atomic_write(folder / name)), hashlib.sha256()
                for part in parts:
                    file.write(part)
                    digest.update(part)
                file.flush()
                digests[name] = digest.hexdigest()
            manifest.write(json.dumps(digests, indent=1).encode())
        for stale in ours - files.keys():
            (folder / stale).unlink()


class _CTemplate(Template):
    delimiter = "@"  # Makefiles need the dollar sign


def _filled(template: str, fields: Mapping[str, object]) -> Iterable[bytes]:
    text = (Path(__file__).with_name("templates") / f"{template}.in").read_text("utf-8")
    return [_CTemplate(text).substitute(fields).encode()]


def _doubled_to_hold(size: int, needed: int) -> int:
    return size if needed <= size else 1 << (needed - 1).bit_length()


def _shell_word(text: str) -> str:
    return shlex.quote("".join(c if c.isprintable() else "?" for c in text))


def _project_fields(firmware: Firmware, target: str, sample_bytes: int) -> dict[str, object]:
    plan, settings = firmware.plan, firmware.spec.settings
    outputs = WORD_BYTES * firmware.signature.outputs[0].count
    ram = plan.arena_bytes + sample_bytes + outputs + EXAMPLE_RAM
    if missing_weights(firmware.spec.model.graph):
        ram += firmware.block.size  # the example reads them from a file
    flash = firmware.block.size + firmware.table_bytes + KERNEL_CODE_BYTES + EXAMPLE_FLASH
    if target == "cortex-m4" and max(ram, flash) > LARGEST_BOARD_MEMORY:
        log.warning(
            "The example needs more than the 4 MiB of RAM or flash that QEMU's board has; "
            "%s or %s may make it fit",
            setting("memory", ...),
            setting("trainable", ...),
        )
    terms = (
        [settings.trainable]
        if isinstance(settings.trainable, str)
        else settings.as_dict()["trainable"]
    )
    trainable = ",".join(term if isinstance(term, str) else f"op:{term}" for term in terms)
    model = firmware.spec.model
    # The file's own names need no flag, which could not take those with commas.
    stored = model.source.card.class_names if model.source and not model.source.new_head else None
    classes = "" if model.class_names == stored else ",".join(model.class_names or ())
    return {
        "target": target,
        "epochs": settings.epochs,
        "optimizer": settings.optimizer.name,
        "losses_named": c_text.plain(", ".join(map(str, firmware.spec.objective.losses))),
        "weight_count": f"{plan.weight_bytes // WORD_BYTES:,}",
        "table_bytes": firmware.table_bytes,
        "kernel_code_bytes": KERNEL_CODE_BYTES,
        "stack_bytes": STACK_BYTES["one lane" if firmware.target.isa.lanes == 1 else "vectors"],
        "board_ram": _doubled_to_hold(BOARD_RAM, ram),
        "board_flash": _doubled_to_hold(BOARD_FLASH, flash),
        "trainable": _shell_word(trainable),
        "class_names_flag": f" --class-names {_shell_word(classes)}" if classes else "",
    }


def _data_files(firmware: Firmware, data: Pair | None, validation: Pair | None) -> Files:
    signature, spec = firmware.signature, firmware.spec
    files: Files = {"train.bin": noise_records(signature)}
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
        files[name] = data_records(signature, taken, order)
    return files


def _files(firmware: Firmware, target: str) -> Files:
    name, fields = firmware.name, firmware.fields()
    fields |= example_fields(firmware.signature, firmware.prefix)
    fields |= _project_fields(firmware, target, int(str(fields["sample_bytes"])))
    is_board = target == "cortex-m4"
    templates = {
        f"{name}.h": "model.h",
        f"{name}.c": "model.c",
        f"{name}_checkpoint.c": "checkpoint.c",
        "Makefile": "Makefile.board" if is_board else "Makefile",
        **{file: file for file in ("main.c", "CMakeLists.txt", "README.md")},
        **({file: file for file in ("board.c", "board.ld")} if is_board else {}),
    }
    files = {file: _filled(template, fields) for file, template in templates.items()}
    files |= {f"kernels/{file}": [text.encode()] for file, text in firmware.sources.items()}
    if not missing_weights(firmware.spec.model.graph):
        content = firmware.weights()
        lines = (line.encode() for line in as_c_lines(content))
        files[f"{name}_weights.c"] = itertools.chain(_filled("weights.c", fields), lines, [b"};\n"])
        files[f"{name}_weights.bin"] = [content.tobytes()]
    return files


@shows_settings
def export_c(
    model: Model,
    path: PathLike,
    *,
    target: str = "host",
    name: str | None = None,
    epochs: int | None = None,
    data: Pair | None = None,
    validation: Pair | None = None,
    **given: Unpack[SettingArguments],
) -> Plan:
    """Write a C project that trains the model, and return its plan. The settings are the Trainer's.

    `data`, `validation` and `epochs` are for the example program.
    """
    check_is_model(model)
    stem = Path(model.source.path).stem if model.source else ""
    name = c_text.name_from(stem) if name is None else c_text.checked_name(name)
    settings = resolve_settings(model, epochs=epochs, **checked_arguments(given))
    check_folder(path)
    for pair in (data, validation):
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise DataError("data and validation must each be a pair (x, y)")
    machine = export_target(target)
    spec = resolve(model, settings, data, machine)
    require_choice(spec)
    firmware = Firmware(spec, machine, name)
    write_folder(path, _files(firmware, target) | _data_files(firmware, data, validation))
    return firmware.plan
