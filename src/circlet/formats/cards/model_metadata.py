"""What TFLite Model Metadata says of labels, pictures and sound, as MediaPipe acts on it."""

import copy
import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from circlet.analysis.detector import find_detector
from circlet.formats.cards.entry import DAMAGE, checked_scaling
from circlet.formats.cards.metadata_tables import Table, file_names
from circlet.formats.cards.properties import ULTRALYTICS_FILES
from circlet.formats.class_names import (
    BACKGROUNDS,
    background_in,
    class_count,
    fitting_names,
    names_of_scores,
)
from circlet.ir import FLOAT32, UINT8, Card, InputCard, Model, Scaling, Tensor
from circlet.ir.card import Colour
from circlet.ops.shortlists import DETECTION
from circlet.quant.fixed_point import real_limits

KEY = "TFLITE_METADATA"
OWN_DESCRIPTION = "Described by Circlet from the model's card."

FEATURE, IMAGE, BOX, AUDIO = 1, 2, 3, 4
AUDIO_VERSION = "1.3.0"
WAVEFORM = "waveform:rate="
NORMALIZATION, CALIBRATION = 1, 2
AXIS_LABELS, VALUE_LABELS, CALIBRATION_FILE = 2, 3, 4
COLOURS: dict[int, Colour] = {1: "rgb", 2: "grey"}

BRIGHTEST = 255
GRID_MISFIT = 1.01
"""In steps. The usual grid for -1 to 1 ends one step short."""
RANGE_MISFIT = 4
"""A calibrated range is never that many times wider or narrower than the pictures'."""

Files = Mapping[str, bytes]


def _ends(root: Table, subgraph: int, side: str) -> list[Table]:
    subgraphs = root.get("subgraphs", ())
    return list(subgraphs[subgraph].get(side, ())) if subgraph < len(subgraphs) else []


class _Labelled(NamedTuple):
    """The output whose metadata names the classes."""

    place: int = 0
    kind: int = AXIS_LABELS
    has_background: bool = False


def _labelled(model: Model) -> _Labelled:
    """Post-processing gives each box's class as a number, and counts no background."""
    if (detector := find_detector(model.graph)) is None:
        return _Labelled()
    scores = detector.score_table.tensor
    if scores in model.outputs:
        return _Labelled(model.outputs.index(scores), AXIS_LABELS, detector.has_background)
    classes = [node.outputs[1] for node in model.graph.nodes if node.op == DETECTION]
    places = (place for place, output in enumerate(model.outputs) if output in classes)
    return _Labelled(next(places, 0), VALUE_LABELS)


def _label_files(output: Table, kinds: Collection[int] = (AXIS_LABELS,)) -> list[Table]:
    """The first has the names, and the others translate them."""
    files = [file for file in output.get("files", ()) if file.get("type") in kinds]
    return [file for file in files if file.get("name") not in ULTRALYTICS_FILES]


def _label_files_of(model: Model, outputs: list[Table]) -> list[tuple[Table, list[Table]]]:
    """With their outputs. Detectors' makers attach them to any, and as either kind."""
    if outputs and find_detector(model.graph):
        found = [(each, _label_files(each, (AXIS_LABELS, VALUE_LABELS))) for each in outputs]
    else:
        found = [(each, _label_files(each)) for each in outputs[:1]]
    return [(output, files) for output, files in found if files]


def label_file(model: Model, root: Table, subgraph: int) -> str | None:
    """The name of the file that names the classes."""
    found = _label_files_of(model, _ends(root, subgraph, "outputs"))
    return str(found[0][1][0].get("name", "")) if found else None


def _labels(content: bytes) -> list[str]:
    """Blank lines at the end are no classes, or a list that lacks its first would seem to fit."""
    lines = content.decode("utf-8-sig").rstrip()
    return re.split(r"\r\n?|\n", lines) if lines else []


def _stated_names(
    model: Model, name: str | None, files: Files, problems: list[str]
) -> tuple[str, ...] | None:
    if name is None:
        return None
    try:
        listed = _labels(files[name])
        if len(listed) == class_count(model) + 1 and _labelled(model).has_background:
            listed = listed[1:]
        return fitting_names(model, listed, repr(name), problems)
    except KeyError:
        problems.append(f"the labels in {name!r}, which it does not hold")
    except UnicodeDecodeError:
        problems.append(f"the labels in {name!r}, which are not UTF-8")
    return None


def _normalization(described: Table) -> Table | None:
    units = (unit for unit in described.get("units", ()) if unit.get("type") == NORMALIZATION)
    return next(units, None)


def _is_picture(described: Table, tensor: Tensor) -> bool:
    content = described.get("content", {}).get("type")
    return content == IMAGE or (not content and tensor.rank == 4 and tensor.shape[-1] in (1, 3))


def _as_codes(tensor: Tensor) -> Scaling:
    """The real values that a uint8 input makes of a picture's own bytes."""
    if (grid := tensor.quantization) is None:
        return Scaling()
    return Scaling(mean=(float(grid.zero_point[0]),), std=(1 / float(grid.scale[0]),))


def _fits_range(pixels: Scaling, tensor: Tensor) -> bool:
    if tensor.quantization is None:
        return True
    low, high = real_limits(tensor)
    share = np.max(high - low) * abs(pixels.std[0] / pixels.scale[0]) / BRIGHTEST
    return bool(1 / RANGE_MISFIT < share < RANGE_MISFIT)


def _stated_pixels(described: Table, tensor: Tensor) -> Scaling | None:
    """Both runtimes copy the bytes into a uint8 input, whatever the mean and std say."""
    if tensor.dtype == UINT8:
        return _as_codes(tensor)
    if (unit := _normalization(described)) is None:
        return None
    pixels = checked_scaling([1], unit["options"]["mean"], unit["options"]["std"])
    if max(len(pixels.mean), len(pixels.std)) not in (1, *tensor.shape):
        raise ValueError(pixels)
    if not _fits_range(pixels, tensor):
        raise ValueError(pixels)
    return pixels


def _stated_picture(described: Table, tensor: Tensor, problems: list[str]) -> InputCard:
    if not _is_picture(described, tensor):
        return InputCard()
    colour = COLOURS.get(described.get("content", {}).get("properties", {}).get("color_space"))
    try:
        return InputCard(pixels=_stated_pixels(described, tensor), colour=colour)
    except (*DAMAGE, ZeroDivisionError):
        problems.append(f"the mean and std of {tensor.name!r}, which do not fit that input")
        return InputCard(colour=colour)


def _stated_front_end(described: Table, tensor: Tensor) -> str | None:
    """Only for one row of mono samples. Several channels lie interleaved in the same shape."""
    content = described.get("content", {})
    sound = content.get("properties", {}) if content.get("type") == AUDIO else {}
    is_mono = sound.get("channels", 1) <= 1 and sum(size > 1 for size in tensor.shape[1:]) <= 1
    return f"{WAVEFORM}{sound['sample_rate']}" if is_mono and sound.get("sample_rate") else None


def _describe_sound(root: Table, described: Table, tensor: Tensor, spec: str | None) -> None:
    rate = re.fullmatch(WAVEFORM + "([0-9]{1,9})", spec or "")
    if rate is None or spec == _stated_front_end(described, tensor):
        return
    sound = {"sample_rate": int(rate[1]), "channels": 1}
    described["content"] = {"type": AUDIO, "properties": sound}
    described.pop("description", None)  # it tends to state the rate
    root["min_parser_version"] = max(root.get("min_parser_version", ""), AUDIO_VERSION)


def read(model: Model, root: Table, subgraph: int, files: Files, problems: list[str]) -> Card:
    card = Card(_stated_names(model, label_file(model, root, subgraph), files, problems))
    inputs = zip(_ends(root, subgraph, "inputs"), model.inputs, strict=False)
    for index, (described, tensor) in enumerate(inputs):
        picture = _stated_picture(described, tensor, problems)
        stated = replace(picture, frontend=_stated_front_end(described, tensor))
        card = card.with_input(index, stated)
    return card


def _mean_and_std(pixels: Scaling) -> Table:
    """For 0 to 255, and with one number where all channels agree."""
    scale, mean, std = np.broadcast_arrays(pixels.scale, pixels.mean, pixels.std)
    with np.errstate(all="ignore"):
        pairs = np.array([mean / scale, std / scale], FLOAT32)
    means, stds = (pairs[:, :1] if (pairs == pairs[:, :1]).all() else pairs).tolist()
    return {"mean": means, "std": stds}


def obstacle(tensor: Tensor, picture: InputCard) -> str | None:
    """Why MediaPipe would not give the input the values that its card asks for."""
    if picture.colour == "bgr":
        return "gives pictures as RGB, not BGR"
    if picture.pixels is None:
        return None
    if tensor.dtype == UINT8:
        is_same = picture.pixels.is_like(_as_codes(tensor), GRID_MISFIT)
        return None if is_same else "gives a uint8 input the picture's own bytes, unscaled"
    if len(_mean_and_std(picture.pixels)["mean"]) > 1:
        return "takes only one mean and std for all channels"
    return None


def _describe_pixels(described: Table, tensor: Tensor, pixels: Scaling) -> None:
    options = _mean_and_std(pixels)
    if (unit := _normalization(described)) is None:
        unit = {"type": NORMALIZATION}
        described["units"] = [*described.get("units", ()), unit]
    if unit.get("options") == options:
        return
    unit["options"] = options
    described.pop("description", None)  # it tends to state the range
    if tensor.quantization is None and tensor.dtype != UINT8:
        with np.errstate(all="ignore"):
            ends = (np.array([[0], [BRIGHTEST]]) - options["mean"]) / options["std"]
            ends = ends.astype(FLOAT32)
        described["stats"] = {"max": ends.max(0).tolist(), "min": ends.min(0).tolist()}


def _forget_old_head(graph: Table, model: Model) -> None:
    assert model.source is not None
    output = graph["outputs"][0]
    if model.source.new_head == "added":
        kept = [file for file in output.get("files", ()) if file.get("name") in ULTRALYTICS_FILES]
        labels = _label_files(output)[:1]
        graph["outputs"] = [_scores_table() | {"files": [*kept, *labels]}]
        for about_outputs in ("output_units", "output_groups", "custom"):
            graph.pop(about_outputs, None)
        return
    if find_detector(model.graph):
        for each in graph["outputs"]:
            _forget_old_detections(each)
        return
    output.pop("description", None)  # it tends to count the classes
    if any(len(ends) > 1 for ends in output.get("stats", {}).values()):
        del output["stats"]
    _drop(output, units=(CALIBRATION,), files=(CALIBRATION_FILE, VALUE_LABELS))


def _forget_old_detections(output: Table) -> None:
    """What it says of boxes stays true."""
    if output.get("content", {}).get("type") == BOX:
        return
    if re.search("[0-9]{2}", output.get("description", "")):  # it may count the classes
        del output["description"]
    if any(ends not in ([0], [1]) for ends in output.get("stats", {}).values()):
        del output["stats"]
    _drop(output, units=(CALIBRATION,), files=(CALIBRATION_FILE,))


def _drop(output: Table, **kinds: tuple[int, ...]) -> None:
    for field in kinds.keys() & output.keys():
        output[field] = [each for each in output[field] if each.get("type") not in kinds[field]]


def _scores_table() -> Table:
    return {"name": "scores", "content": {"type": FEATURE, "properties": {}}}


def _lines(names: list[str]) -> list[str]:
    return [" ".join(name.splitlines()).strip() for name in names]


def _describe_labels(
    model: Model, root: Table, outputs: list[Table], files: dict[str, bytes]
) -> None:
    """Classes without names get their indices, so that a program still finds its label file."""
    place, kind, has_background = _labelled(model)
    described, detector = _label_files_of(model, outputs), find_detector(model.graph)
    if not described:
        # YOLO's axis holds boxes too, so no list could label it.
        if model.class_names is None or place >= len(outputs) or (detector and detector.is_yolo):
            return
        described = [(outputs[place], [{"type": kind}])]
    lines = _lines(names_of_scores(model))
    for output, labels in described:
        old = files.get(labels[0].get("name", ""), b"").decode("utf-8-sig", "replace").splitlines()
        background = [(background_in(old) or BACKGROUNDS)[0]] if has_background else []
        _write_labels(root, output, labels, [*background, *lines], files)


def _write_labels(
    root: Table, output: Table, labels: list[Table], lines: list[str], files: dict[str, bytes]
) -> None:
    """In the place of the first of the output's `labels`. The others are its translations."""
    first = labels[0]
    others = [file for file in output.get("files", ()) if file not in labels]
    output["files"] = others
    # Another tensor may use the same file.
    taken = file_names(root) | (files.keys() - {first.get("name")})
    if not first.get("name") or not first["name"].isprintable() or first["name"] in taken:
        numbered = (f"labels_{number}.txt" for number in itertools.count(2))
        choices = itertools.chain(["labels.txt"], numbered)
        first["name"] = next(name for name in choices if name not in taken)
    output["files"] = [first, *others]
    files[first["name"]] = "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _has_true_labels(model: Model, name: str | None, files: Files) -> bool:
    stated = _stated_names(model, name, files, [])
    if stated is None or model.class_names is None:
        is_new = model.source is not None and model.source.new_head is not None
        return stated == model.class_names and not is_new
    lines = _lines(names_of_scores(model))
    return list(stated[-len(lines) :]) == lines


def updated(
    model: Model, old: Table, subgraph: int, old_files: Files
) -> tuple[Table, dict[str, bytes]]:
    """The metadata and the archive's files, true to the model's card. All else in them stays."""
    root, files = copy.deepcopy(old), dict(old_files)
    if subgraph >= len(root.get("subgraphs", ())):
        return root, files
    graph = root["subgraphs"][subgraph]
    loaded = model.source.card if model.source else Card()
    inputs = zip(graph.get("inputs", ()), model.inputs, strict=False)
    for index, (described, tensor) in enumerate(inputs):
        _describe_sound(root, described, tensor, model.card.input(index).frontend)
        pixels, stated = model.card.input(index).pixels, _stated_picture(described, tensor, [])
        if pixels is None or not _is_picture(described, tensor):
            continue
        is_as_loaded = pixels.is_like(loaded.input(index).pixels)
        if is_as_loaded and stated.pixels is None and not _fits_range(pixels, tensor):
            continue  # another form says so, and this one would not be believed
        if not (is_as_loaded and pixels.is_like(stated.pixels)):
            _describe_pixels(described, tensor, pixels)
    if not graph.get("outputs") and model.class_names and not find_detector(model.graph):
        graph["outputs"] = [_scores_table(), *({} for _ in model.outputs[1:])]
    if graph.get("outputs"):
        if model.source and model.source.new_head:
            _forget_old_head(graph, model)
        if not _has_true_labels(model, label_file(model, root, subgraph), files):
            _describe_labels(model, root, graph["outputs"], files)
    for name in file_names(old) - file_names(root):
        files.pop(name, None)
    return root, files


def suits_mediapipe(model: Model) -> bool:
    """Whether its ImageClassifier can use the model, given Model Metadata."""
    picture = model.card.input(0)
    if not (model.class_names and picture.pixels and len(model.inputs) == len(model.outputs) == 1):
        return False
    (image,), (scores,) = model.inputs, model.outputs
    return (
        all(tensor.dtype in (FLOAT32, UINT8) for tensor in (image, scores))
        and image.rank == 4
        and (image.shape[0], image.shape[3]) == (1, 3)
        and min(image.shape[1:3]) > 1
        and scores.shape[:-1] in ((1,), (1, 1, 1))
        and obstacle(image, picture) is None
    )


def for_image_classifier() -> Table:
    """What `updated` completes."""
    image = {"name": "image", "content": {"type": IMAGE, "properties": {"color_space": 1}}}
    return {
        "name": "ImageClassifier",
        "description": OWN_DESCRIPTION,
        "subgraphs": [{"inputs": [image], "outputs": [_scores_table()]}],
        "min_parser_version": "1.0.0",
    }


def is_own(root: Table) -> bool:
    """Whether Circlet added it, unasked, so that it may also take it away."""
    return root.get("description") == OWN_DESCRIPTION
