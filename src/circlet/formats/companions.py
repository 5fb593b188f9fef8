"""Taking the tokenizer and the configuration along to where a model for text is saved."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from circlet.formats.class_names import names_of_scores
from circlet.formats.pieces import IDENTIFIERS
from circlet.formats.text_files import CONFIG, GENAI_CONFIG, OF_THE_TOKENIZER, text_files
from circlet.ir import Model
from circlet.support import limits
from circlet.support.errors import OutputError
from circlet.support.files import atomic_write, check_writable, is_same_file

MODEL_SUFFIXES = (".onnx", *(f".{name}" for name in IDENTIFIERS))
LABEL_KEYS = ("id2label", "label2id")

Content = Path | dict[str, Any]
"""A file to copy, or a configuration that had to change."""


def _configuration(content: Content) -> dict[str, Any]:
    """Empty if the file holds no JSON object."""
    if isinstance(content, dict):
        return content
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(limits.read_json_bytes(content)), dict):
            return found
    return {}


def _decoder_of(configuration: dict[str, Any]) -> dict[str, Any]:
    model = configuration.get("model")
    decoder = model.get("decoder") if isinstance(model, dict) else None
    return decoder if isinstance(decoder, dict) else {}


def decoder_in(folder: Path) -> Path | None:
    """The file of that folder which onnxruntime-genai would run."""
    if not (folder / GENAI_CONFIG).is_file():
        return None
    name = _decoder_of(_configuration(folder / GENAI_CONFIG)).get("filename")
    is_inside = (
        isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
    )
    return folder / str(name) if name and is_inside else None


def _has_new_classes(model: Model) -> bool:
    source = model.source
    return bool(source and (source.new_head or model.class_names != source.card.class_names))


def _for_saved_model(source: Path, model: Model, path: Path) -> Content:
    if source.name == GENAI_CONFIG:
        configuration = _configuration(source)
        if _decoder_of(configuration).get("filename", path.name) != path.name:
            _decoder_of(configuration)["filename"] = path.name
            return configuration
    if source.name == CONFIG and _has_new_classes(model) and (stated := _configuration(source)):
        names = names_of_scores(model)
        stated["id2label"] = {str(index): name for index, name in enumerate(names)}
        stated["label2id"] = {name: index for index, name in enumerate(names)}
        return stated
    return source


def _shared_part(content: Content) -> dict[str, Any]:
    """What the configurations of all models from one source have in common."""
    configuration = json.loads(json.dumps(_configuration(content)))
    _decoder_of(configuration).pop("filename", None)
    return {key: value for key, value in configuration.items() if key not in LABEL_KEYS}


def _holds(path: Path, content: Content) -> bool:
    if isinstance(content, dict):
        return _configuration(path) == content
    import filecmp

    return filecmp.cmp(path, content, shallow=False)


def _is_in_source_folder(model: Model, path: Path) -> bool:
    return model.source is not None and is_same_file(path.parent, Path(model.source.path).parent)


def _wanted(model: Model, path: Path) -> dict[str, Content]:
    files = text_files(model)
    if path.suffix.lower() != ".onnx":
        files.pop(GENAI_CONFIG, None)
    wanted = {name: _for_saved_model(file, model, path) for name, file in files.items()}
    if _is_in_source_folder(model, path):
        above = path.absolute().parent.parent  # where the source finds them too
        for name, file in files.items():
            if is_same_file(file.parent, above):
                if _holds(file, wanted[name]):
                    del wanted[name]
                else:
                    _check_is_alone(model, path, file)
    return wanted


def _check_is_alone(model: Model, path: Path, configuration: Path) -> None:
    """A folder has one configuration, which cannot be true of two models that differ in it."""
    is_beside_source = _is_in_source_folder(model, path) and not is_same_file(path, model.label)
    models = (each for each in path.parent.iterdir() if each.suffix.lower() in MODEL_SUFFIXES)
    if is_beside_source or any(each.name != path.name for each in models):
        raise OutputError(
            f"cannot write {path}: {configuration} describes another model in that folder, and "
            "runtimes would go by it; give this one a folder of its own"
        )


def _foreign(file: Path, path: Path) -> OutputError:
    return OutputError(
        f"cannot write {path}: {file} belongs to another model; choose another folder, or remove "
        "that file"
    )


def _to_write(model: Model, path: Path) -> dict[str, Content]:
    """The files that its folder lacks."""
    wanted = _wanted(model, path)
    if wanted and not _is_in_source_folder(model, path):
        # Such as a chat template, which would pass for this model's.
        for name in OF_THE_TOKENIZER:
            if name not in wanted and path.with_name(name).exists():
                raise _foreign(path.with_name(name), path)
    lacking = {}
    for name, content in wanted.items():
        file = path.with_name(name)
        if not file.exists():
            lacking[name] = content
        elif not _holds(file, content):
            shared = _shared_part(content) if name in (CONFIG, GENAI_CONFIG) else None
            if not shared or shared != _shared_part(file):
                raise _foreign(file, path)
            _check_is_alone(model, path, file)
            lacking[name] = content
    return lacking


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.filename}: {error.strerror}") from error


def check_can_carry(model: Model, path: Path) -> None:
    with _reading(path):
        lacking = _to_write(model, path)
    for name in lacking:
        check_writable(path.with_name(name))


def carry(model: Model, path: Path) -> None:
    """Put them beside `path`, unless they are there."""
    with _reading(path):
        lacking = _to_write(model, path)
    for name, content in lacking.items():
        with atomic_write(path.with_name(name)) as target:
            if isinstance(content, dict):
                target.write(json.dumps(content, indent=4).encode() + b"\n")
                continue
            with content.open("rb") as source:
                shutil.copyfileobj(source, target)
