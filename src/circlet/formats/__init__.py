"""Model files: loading by content and saving by extension.

The code for a format is imported when such a file is met.
"""

import errno
import importlib.util
import os
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from circlet.analysis.language import text_inputs
from circlet.formats import task_bundle
from circlet.formats.one import nnpackage
from circlet.formats.pieces import IDENTIFIERS, Pieces
from circlet.formats.text_files import GENAI_CONFIG
from circlet.ir import Model
from circlet.ir.blocks import Content, check_mapped_setting, read_or_map, release
from circlet.ir.model import check_is_model, files_of, require_weights
from circlet.support.errors import ModelError, OutputError, SettingsError, UnsupportedError
from circlet.support.files import (
    PathLike,
    atomic_write,
    check_spares,
    check_writable,
    new_folder,
    trial_folder,
)
from circlet.support.lazy import importing
from circlet.support.text import first_few

if TYPE_CHECKING:
    from circlet.formats.weights.skeleton import Weights

__all__ = ["check_savable", "format_for", "load", "path_to_reload", "save", "save_stripped"]

ZIP = b"PK\x03\x04"
PEFT_STEM = "adapter_model"
ADAPTER_BASE = "base.onnx"
ADAPTER_IDENTIFIER = b"TORT"
ORT_IDENTIFIER = b"ORTM"
ONNX_WRITERS = {"onnx": "writer", "onnx_adapter": "adapter_file", "peft": "peft"}
# Protobuf has no magic number. ONNX starts with its IR version, then a later field of the model.
ONNX_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
OTHER_FILES = {
    ZIP: "a zip archive (a .keras, .pt or .npz file?)",
    b"\x89HDF": "an HDF5 file (a Keras model?)",
    b"\x93NUMPY": "a NumPy array",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"<": "a web page, or a server's error message; download the model again",
}


def load(
    path: PathLike,
    weights: "Weights | None" = None,
    *,
    signature: str | None = None,
    mapped: bool | None = None,
) -> Model:
    """Load a Circle, TFLite or ONNX model, or an nnpackage. The content decides, not the name.

    A model in a MediaPipe bundle has a path such as `hands.task/hand_detector.tflite`. A folder
    of onnxruntime-genai stands for its decoder.
    `weights` must complete a skeleton. `mapped` says whether files are mapped or read; by default
    the large ones are mapped.
    """
    check_mapped_setting(mapped)
    model = _load(path, signature, mapped)
    if weights is not None:
        with importing():
            from circlet.formats.weights.skeleton import bind

        model = bind(model, weights, mapped=mapped)
        require_weights(model)
    return model


def _load(path: PathLike, signature: str | None, mapped: bool | None) -> Model:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"expected the path of a model, not a {type(path).__name__}")
    try:
        if Path(path).is_dir() and not nnpackage.is_package_folder(path):
            path = _model_in(Path(path))
        content, package, bundle = _read_model(Path(path), mapped)
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from error
    if content[4:8] == ORT_IDENTIFIER:
        raise UnsupportedError(
            f"{path} is in onnxruntime's own .ort format; use the .onnx file that it was made "
            "from, and convert the result with "
            "`python -m onnxruntime.tools.convert_onnx_models_to_ort`"
        )
    if content[4:8] not in IDENTIFIERS.values():
        if ONNX_START.match(content) or content[4:8] == ADAPTER_IDENTIFIER:
            if signature is not None:
                raise SettingsError(f"{path} has no signature {signature!r}; ONNX files have none")
            return _load_onnx(content, path, mapped)
        raise ModelError(f"{path} is not a Circle or TFLite model, nor ONNX{_guess(content)}")
    with importing():
        from circlet.formats import circle

    folder = None if package or bundle else Path(path).parent
    model = circle.with_stored_card(circle.read(content, str(path), signature, folder, mapped))
    assert model.source is not None
    release(content)
    companions = package.paths if package else model.source.companions
    source = replace(model.source, package=package, bundle=bundle, companions=companions)
    return replace(model, source=source)


def _model_in(folder: Path) -> Path:
    from circlet.formats import companions

    if (decoder := companions.decoder_in(folder)) and not decoder.is_dir():
        return decoder
    files = sorted([*folder.glob("*"), *folder.glob("onnx/*")])
    models = [str(file) for file in files if file.suffix.lower() in companions.MODEL_SUFFIXES]
    advice = f"name a model file, such as {first_few(models)}" if models else "name a model file"
    raise ModelError(
        f"{folder} is a folder without {nnpackage.MANIFEST}, or a {GENAI_CONFIG} that names "
        f"its decoder; {advice}"
    )


def _load_onnx(content: Content, path: PathLike, mapped: bool | None) -> Model:
    _require_onnx(path)
    with importing():
        from circlet.formats import onnx

    if content[4:8] != ADAPTER_IDENTIFIER:
        return onnx.with_stored_card(onnx.read(content, str(path), mapped))
    from circlet.formats.onnx import adapter_file

    return onnx.with_stored_card(adapter_file.read(content, str(path), mapped))


def base_of(adapter: PathLike) -> Path:
    return Path(adapter).with_name(ADAPTER_BASE)


def _require_onnx(path: PathLike) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise UnsupportedError(f"{path} needs the onnx package: pip install 'circlet[onnx]'")


def _read_model(
    path: Path, mapped: bool | None
) -> tuple[Content, nnpackage.Package | None, task_bundle.Bundle | None]:
    """The model's bytes, and what held them. The path may lead on into a bundle."""
    file = next((parent for parent in path.parents if parent.is_file()), path)
    member = "/".join(path.relative_to(file).parts)
    try:
        content, package = _read(file, mapped)
    except ModelError as error:
        raise type(error)(f"cannot read the nnpackage {file}: {error}") from None
    if not package and (found := task_bundle.read(content, file, member, mapped)):
        return found[0], None, found[1]
    if member:
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    return content, package, None


def _read(path: Path, mapped: bool | None) -> tuple[Content, nnpackage.Package | None]:
    if nnpackage.is_package_folder(path):
        return nnpackage.read_folder(path, mapped)
    content = read_or_map(path, mapped)
    if content[: len(ZIP)] == ZIP and (found := nnpackage.read_archive(content, path, mapped)):
        return found
    return content, None


def _guess(content: Content) -> str:
    if not content:
        return ": it is empty"
    for start, kind in OTHER_FILES.items():
        if content[: len(start)] == start:
            return f": it looks like {kind}"
    return ""


def is_adapter(path: PathLike) -> bool:
    """Whether the name asks for a model's side branches alone."""
    name = Path(path).name.lower()
    is_peft = name.startswith(f"{PEFT_STEM}.") and name.endswith(".safetensors")
    return is_peft or name.endswith(".onnx_adapter")


def _container_for(path: PathLike) -> str:
    """For an nnpackage "folder" or "zip", for a bundle "task", for an adapter "onnx_adapter" or
    "peft"; else the model's format."""
    suffix = Path(path).suffix.lower()
    if suffix in nnpackage.FOLDER_SUFFIXES or nnpackage.is_package_folder(path):
        if Path(path).exists() and not nnpackage.is_package_folder(path):
            raise OutputError(f"cannot write {path}: it exists, and is not an nnpackage folder")
        return "folder"
    if is_adapter(path):
        _require_onnx(path)
        return "onnx_adapter" if suffix == ".onnx_adapter" else "peft"
    if suffix == ".onnx":
        _require_onnx(path)
    elif suffix[1:] not in (*IDENTIFIERS, "zip", "task"):
        raise OutputError(
            f"cannot tell which format to write to {path}: use .tflite, .circle, .onnx, for "
            "an nnpackage .nnpackage (a folder) or .zip, or for LoRA's side branches "
            f".onnx_adapter or {PEFT_STEM}.safetensors"
        )
    return suffix[1:]


def _package_of(model: Model) -> tuple[nnpackage.Package, str]:
    """The package to put the model in, and the format that it has there."""
    if model.source and model.source.package:
        return model.source.package, model.source.format
    return nnpackage.NEW_PACKAGE, "circle"


def format_for(model: Model, path: PathLike) -> str:
    """The format in which `save` would write the model there: circle, tflite or onnx."""
    container = _container_for(path)
    if container == "task":
        return "tflite"
    if is_adapter(path):
        return "onnx"
    return _package_of(model)[1] if container in ("folder", "zip") else container


def _bundle_of(model: Model, path: PathLike) -> task_bundle.Bundle:
    bundle: task_bundle.Bundle | None = model.source.bundle if model.source else None
    if bundle is None:
        raise OutputError(
            f"cannot write {path}: {model.label} was not loaded from a bundle; use .tflite"
        )
    return bundle


def _encode(model: Model, path: PathLike) -> Pieces:
    with importing():
        from circlet.formats import circle

    return circle.encode_in_pieces(model, format_for(model, path))


def gets_own_folder(model: Model, path: PathLike) -> bool:
    """Whether `save` makes a missing folder, as it does for what consists of several files."""
    return not Path(path).parent.exists() and (is_adapter(path) or _is_for_text(model))


def check_place(model: Model, path: PathLike) -> None:
    """The part of `check_savable` that also holds for what will be made of the model."""
    if gets_own_folder(model, path):
        with trial_folder(Path(path).parent) as folder:
            check_writable(folder / Path(path).name)
    elif not Path(path).is_dir():
        check_writable(path)


def base_written_with(path: PathLike) -> Path | None:
    """The model that `save` puts beside an .onnx_adapter."""
    return base_of(path) if _container_for(path) == "onnx_adapter" else None


def _is_for_text(model: Model) -> bool:
    return text_inputs(model.graph) is not None


def _tokenizer_place(model: Model, path: Path) -> Path | None:
    """The model file that the tokenizer and the configuration go beside, if they go along."""
    container = _container_for(path)
    if container not in ("onnx", "onnx_adapter", *IDENTIFIERS) or not _is_for_text(model):
        return None
    return base_of(path) if container == "onnx_adapter" else path


def save(model: Model, path: PathLike) -> None:
    """Write a model, atomically, in the format that the extension names.

    A model for text takes its tokenizer and its configuration along.
    """
    check_is_model(model)
    if gets_own_folder(model, path):
        with new_folder(Path(path).parent) as folder:
            save(model, folder / Path(path).name)
        return
    check_spares(path, files_of(model, is_replaced=True))
    place = _tokenizer_place(model, Path(path))
    if place is None:
        _write(model, path)
        return
    from circlet.formats import companions

    companions.check_can_carry(model, place)
    _write(model, path)
    companions.carry(model, place)


def _onnx_writer(container: str) -> ModuleType | None:
    """The module that has its `save` and `check_savable`, if the container takes an ONNX model."""
    if container not in ONNX_WRITERS:
        return None
    with importing():
        return importlib.import_module(f"circlet.formats.onnx.{ONNX_WRITERS[container]}")


def _write(model: Model, path: PathLike) -> None:
    container = _container_for(path)
    if writer := _onnx_writer(container):
        writer.save(model, Path(path))
        return
    if container == "task":
        task_bundle.write(path, _bundle_of(model, path), _encode(model, path))
        return
    content = _encode(model, path)
    if container in ("folder", "zip"):
        package, kind = _package_of(model)
        write = nnpackage.write_folder if container == "folder" else nnpackage.write_archive
        write(path, package, content, kind)
        return
    with atomic_write(path) as file:
        content.write_to(file)


def path_to_reload(model: Model, path: PathLike) -> Path:
    """What `load` takes to find the model that was saved there. A bundle holds others too."""
    route = _bundle_of(model, path).route if _container_for(path) == "task" else ()
    return Path(path, *route)


def save_stripped(model: Model, path: PathLike, weights_path: PathLike) -> list[str]:
    """Write the model's skeleton and its weights, or neither. Returns the weights' names."""
    with importing():
        from circlet.formats.weights.skeleton import Stripped

    if os.path.realpath(path) == os.path.realpath(weights_path):
        raise OutputError(f"cannot write both the skeleton and the weights to {path}")
    stripped = Stripped(model)
    check_savable(stripped.skeleton, path)
    with stripped.writing_weights(weights_path, format_for(model, path)):
        save(stripped.skeleton, path)
    return list(stripped.weights)


def check_savable(model: Model, path: PathLike) -> None:
    """Fail now, before any long work, if `save` would."""
    container = _container_for(path)
    if gets_own_folder(model, path):
        with trial_folder(Path(path).parent) as folder:
            check_savable(model, folder / Path(path).name)
        return
    check_spares(path, files_of(model, is_replaced=True))
    if place := _tokenizer_place(model, Path(path)):
        from circlet.formats import companions

        companions.check_can_carry(model, place)
    if writer := _onnx_writer(container):
        writer.check_savable(model, Path(path))
        return
    check_writable(Path(path) / nnpackage.MANIFEST if nnpackage.is_package_folder(path) else path)
    if container == "task":
        _bundle_of(model, path)
    _encode(model, path)
