"""What exporters say in ONNX properties, in Ultralytics' files and beside a Hugging Face model."""

import ast
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from circlet.analysis.detector import find_detector
from circlet.formats.cards.entry import DAMAGE, checked_scaling
from circlet.formats.class_names import background_in, fitting_names, names_of_scores
from circlet.ir import Card, InputCard, Model, Scaling
from circlet.ir.card import Colour
from circlet.support import limits
from circlet.support.errors import UnsupportedError

LONGEST_LITERAL = 2 << 20
"""Python's parser takes some hundred times a text's size."""

NAME_KEYS = ("names", "id2label", "class_names", "labels", "classes", "label2id")
BOX_TASKS = ("detect", "segment", "pose", "obb")
"""Ultralytics' names then belong to boxes, and not to the scores of the first output."""
ULTRALYTICS_FILES = (
    "metadata.json",
    "TFLITE_ULTRALYTICS_METADATA.json",
    "temp_meta.txt",
    "meta.txt",
)

FORMAT_KEY, RANGE_KEY = "image.bitmappixelformat", "image.nominalpixelrange"
PIXEL_FORMATS: dict[str, Colour] = {"Rgb8": "rgb", "Bgr8": "bgr", "Gray8": "grey"}
PIXEL_RANGES = {
    "NominalRange_0_255": Scaling(),
    "Normalized_0_1": Scaling(std=(255.0,)),
    "Normalized_1_1": Scaling(mean=(127.5,), std=(127.5,)),
}
KEYS = (*NAME_KEYS, FORMAT_KEY, RANGE_KEY, "task", "imgsz", "channels", "stride")
"""All that matter here, in lower case."""

HUGGING_FACE_INPUTS = ("pixel_values", "input_ids", "input_values", "input_features")

Properties = Mapping[str, Any]
"""Texts in ONNX, and any plain data in a file of their own."""
Spelling = Callable[[Any], Any]


def parsed(text: str) -> tuple[Any, Spelling]:
    """The value of JSON or of Python's `str`, else None; and how to write another alike."""
    try:
        return json.loads(text), json.dumps
    except DAMAGE:
        pass
    if len(text) > LONGEST_LITERAL:
        raise UnsupportedError(
            f"the model lists its classes in {len(text):,} characters that are not JSON; the limit "
            f"for those is {LONGEST_LITERAL:,}"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip()), str
    except (*DAMAGE, SyntaxError, MemoryError):
        return None, str


def _collection(value: Any) -> tuple[Any, Spelling]:
    """A property's list or dictionary, however it is spelled."""
    if not isinstance(value, str):
        return value, lambda new: new
    if value.lstrip().startswith(("[", "{", "(")):
        return parsed(value)
    separator = "\n" if "\n" in value.strip() else ","
    if separator not in value:
        return None, str

    def joined(names: list[str]) -> str:
        return json.dumps(names) if separator in "".join(names) else separator.join(names)

    return value.strip().split(separator), joined


def _listed(key: str, collection: Any) -> list[str] | None:
    """The names in the order of their indices."""
    try:
        if isinstance(collection, dict):
            pairs = [pair[::-1] if key == "label2id" else pair for pair in collection.items()]
            by_index = {int(index): name for index, name in pairs}
            collection = [by_index[index] for index in range(len(by_index))]
    except DAMAGE:
        return None
    is_list = isinstance(collection, list | tuple) and collection
    if not is_list or not all(isinstance(name, str | int) for name in collection):
        return None
    return list(map(str, collection))


def _names_other_classes(model: Model, properties: Properties) -> bool:
    return properties.get("task") in BOX_TASKS and not find_detector(model.graph)


def _stated_names(
    model: Model, properties: Properties, problems: list[str]
) -> tuple[str, ...] | None:
    if _names_other_classes(model, properties):
        return None
    for key in NAME_KEYS:
        listed = _listed(key, _collection(properties.get(key))[0])
        if listed and (names := fitting_names(model, listed, repr(key), problems)):
            return names
    return None


def _choice(options: Mapping[str, Any], properties: Properties, key: str) -> Any:
    """ONNX defines these keys and values without regard to letter case."""
    values = [str(value).lower() for name, value in properties.items() if str(name).lower() == key]
    return next((meant for name, meant in options.items() if name.lower() in values), None)


def _stated_size(properties: Properties) -> tuple[int, ...] | None:
    sides = _collection(properties["imgsz"])[0]
    is_pair = isinstance(sides, list | tuple) and list(map(type, sides)) == [int, int]
    return tuple(sides) if is_pair else None


def _stated_picture(properties: Properties, is_open: bool = False) -> InputCard:
    if "task" in properties and "imgsz" in properties:  # Ultralytics
        is_grey = str(properties.get("channels")) == "1"
        return InputCard(
            pixels=PIXEL_RANGES["Normalized_0_1"],
            colour="grey" if is_grey else "rgb",
            size=_stated_size(properties) if is_open else None,
            resize="letterbox" if properties["task"] in BOX_TASKS else None,
        )
    return InputCard(
        pixels=_choice(PIXEL_RANGES, properties, RANGE_KEY),
        colour=_choice(PIXEL_FORMATS, properties, FORMAT_KEY),
    )


def _first_picture(model: Model) -> int | None:
    return next((index for index, each in enumerate(model.inputs) if each.rank == 4), None)


def read(model: Model, properties: Properties, problems: list[str]) -> Card:
    card, index = Card(_stated_names(model, properties, problems)), _first_picture(model)
    if "stride" in properties and "names" in properties and find_detector(model.graph):
        properties = {"task": "detect", "imgsz": None, **properties}  # YOLOv5 states no more
    if index is None:
        return card
    is_open = any(model.inputs[index].unknown_axes)
    return card.with_input(index, _stated_picture(properties, is_open))


def _with_names(model: Model, key: str, old: Any) -> Any:
    collection, spelled = _collection(old)
    if (listed := _listed(key, collection)) is None:
        return old
    names, detector = names_of_scores(model), find_detector(model.graph)
    if detector and detector.has_background:
        names = [*background_in(listed), *names]
    if not isinstance(collection, dict):
        return spelled(names)
    if key == "label2id":
        return spelled({name: index for index, name in enumerate(names)})
    index_type = str if isinstance(next(iter(collection)), str) else int
    return spelled({index_type(index): name for index, name in enumerate(names)})


def _with_picture(properties: Properties, picture: InputCard) -> dict[str, Any]:
    """Without a key whose values cannot say it."""
    stated, new = _stated_picture(properties), dict(properties)
    for key in properties:
        if str(key).lower() == RANGE_KEY and picture.pixels not in (None, stated.pixels):
            fits = [name for name, each in PIXEL_RANGES.items() if each.is_like(picture.pixels)]
        elif str(key).lower() == FORMAT_KEY and picture.colour not in (None, stated.colour):
            fits = [name for name, each in PIXEL_FORMATS.items() if each == picture.colour]
        else:
            continue
        if fits:
            new[key] = fits[0]
        else:
            del new[key]
    return new


def updated(model: Model, properties: Properties) -> dict[str, Any]:
    """The properties, true to the model's card, each in the spelling that it had."""
    index, new_head = _first_picture(model), model.source and model.source.new_head
    new = _with_picture(properties, InputCard() if index is None else model.card.input(index))
    if new.get("task") in BOX_TASKS and new_head == "added":
        new["task"] = "classify"
    if _names_other_classes(model, new):
        return new
    if new_head or model.class_names != _stated_names(model, properties, []):
        new |= {key: _with_names(model, key, new[key]) for key in NAME_KEYS if key in new}
    return new


def _json_beside(model: Model, name: str, problems: list[str]) -> Properties:
    """Repositories keep their ONNX files at the top, or in a folder `onnx`."""
    folder = Path(model.label).absolute().parent
    places = [folder / name, *([folder.parent / name] if folder.name == "onnx" else [])]
    try:
        if (path := next(filter(Path.is_file, places), None)) is None:
            return {}
        return dict(json.loads(limits.read_json_bytes(path)).items())
    except (OSError, *DAMAGE):
        problems.append(f"the {name} beside it, which cannot be read")
        return {}


def _processed_picture(config: Properties) -> InputCard:
    """As an image processor of `transformers` makes it, where its settings tell all."""
    is_normalized = config.get("do_normalize", "image_mean" in config)
    is_unusual = config.get("rescale_offset") or config.get("include_top")
    if not config or is_unusual or (is_normalized and "image_mean" not in config):
        return InputCard()
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = (config["image_mean"], config["image_std"]) if is_normalized else (0, 1)
    parts = [each if isinstance(each, list) else [each] for each in (scale, mean, std)]
    colour: Colour | None = "bgr" if config.get("do_flip_channel_order") else None
    return InputCard(pixels=checked_scaling(*parts), colour=colour)


def has_hugging_face_ends(model: Model) -> bool:
    """A folder may hold other models too, of which its files say nothing."""
    return any(tensor.name in HUGGING_FACE_INPUTS for tensor in model.inputs)


def read_beside(model: Model, problems: list[str]) -> Card:
    card, inputs = Card(), [tensor.name for tensor in model.inputs]
    if not has_hugging_face_ends(model):
        return card
    if [tensor.name for tensor in model.outputs[:1]] == ["logits"]:
        listed = _listed("id2label", _json_beside(model, "config.json", problems).get("id2label"))
        if listed and listed != [f"LABEL_{index}" for index in range(len(listed))]:
            card = Card(fitting_names(model, listed, "the config.json beside it", problems))
    if "pixel_values" in inputs:
        try:
            picture = _processed_picture(_json_beside(model, "preprocessor_config.json", problems))
            card = card.with_input(inputs.index("pixel_values"), picture)
        except DAMAGE:
            problems.append("the preprocessor_config.json beside it, whose numbers are unusable")
    return card
