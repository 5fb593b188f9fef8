"""A detector's class names, in the forms of other tools."""

import ast
import json
import zipfile

import onnx
import pytest

import circlet
from circlet.formats.cards import metadata_tables
from support import detectors
from support.circle_files import edited_file, record, unpack

AXIS_LABELS, VALUE_LABELS, CALIBRATION_FILE = 2, 3, 4
OLD, NEW = ("cat", "dog"), ("red", "white", "platelet")
ULTRALYTICS = {"task": "detect", "imgsz": [32, 32], "stride": 16, "names": dict(enumerate(OLD))}


def described(path, outputs, files):
    def add(root):
        payload = metadata_tables.pack({"subgraphs": [{"outputs": outputs}]})
        root.buffers.append(record("Buffer", data=list(payload)))
        root.metadata = [record("Metadata", name="TFLITE_METADATA", buffer=len(root.buffers) - 1)]

    path = edited_file(circlet.load(path), path.with_stem("described"), add)
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def labelled(name, kind, **more):
    return {"files": [{"name": name, "type": kind}], **more}


def renamed(path, names=NEW):
    model = circlet.with_class_names(circlet.replace_head(circlet.load(path), 3), names)
    circlet.save(model, path := path.with_stem("renamed"))
    assert circlet.load(path).class_names == names
    return path


def files_in(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def outputs_in(path):
    root = unpack(path)
    (entry,) = (each for each in root.metadata if each.name == b"TFLITE_METADATA")
    return metadata_tables.unpack(bytes(root.buffers[entry.buffer].data))["subgraphs"][0]["outputs"]


@pytest.mark.parametrize("first", ["", "???\n"])
def test_post_processed_classes_are_values_without_a_background(tmp_path, first):
    classes = labelled("map.txt", VALUE_LABELS, description="One of 90", stats={"max": [89.0]})
    classes["files"].append({"name": "fr.txt", "type": VALUE_LABELS, "locale": "fr"})
    boxes = {"content": {"type": 3, "properties": {"type": 1}}, "description": "Out of 32 pixels"}
    outputs = [boxes, classes, labelled("calibration.txt", CALIBRATION_FILE), {}]
    files = {"map.txt": f"{first}cat\ndog\n", "fr.txt": "chat\nchien\n", "calibration.txt": "1,1,0"}
    path = described(detectors.ssd_with_tail(tmp_path / "m.tflite"), outputs, files)
    assert circlet.load(path).class_names == OLD
    circlet.save(circlet.load(path), tmp_path / "copy.tflite")
    assert (tmp_path / "copy.tflite").read_bytes() == path.read_bytes()
    result = renamed(path)
    assert files_in(result) == {"map.txt": "red\nwhite\nplatelet\n"}
    assert outputs_in(result)[:2] == [boxes, labelled("map.txt", VALUE_LABELS)]
    assert files_in(renamed(path, None)) == {"map.txt": "0\n1\n2\n"}


def test_a_new_label_file_goes_to_the_output_of_classes(tmp_path):
    result = renamed(described(detectors.ssd_with_tail(tmp_path / "m.tflite"), [{}] * 4, {}))
    assert outputs_in(result) == [{}, labelled("labels.txt", VALUE_LABELS), {}, {}]
    assert files_in(result) == {"labels.txt": "red\nwhite\nplatelet\n"}


@pytest.mark.parametrize(("old", "new"), [("BACKGROUND", "BACKGROUND"), ("none", "background")])
def test_labels_of_an_axis_count_the_background(tmp_path, old, new):
    outputs, files = [labelled("l.txt", AXIS_LABELS), {}], {"l.txt": f"{old}\ncat\ndog\n"}
    path = described(detectors.ssd(tmp_path / "m.tflite"), outputs, files)
    assert circlet.load(path).class_names == OLD
    assert files_in(renamed(path)) == {"l.txt": f"{new}\nred\nwhite\nplatelet\n"}


def test_a_list_with_one_object_too_many_is_left_aside(tmp_path, caplog):
    outputs, files = [{}, labelled("l.txt", VALUE_LABELS)], {"l.txt": "cat\ndog\nemu\n"}
    path = described(detectors.ssd_with_tail(tmp_path / "m.tflite"), outputs, files)
    assert circlet.load(path).class_names is None
    assert "3 names in 'l.txt', which do not fit its 2 classes" in caplog.text


@pytest.mark.parametrize(
    ("name", "spelled", "parsed"),
    [("metadata.json", json.dumps, json.loads), ("temp_meta.txt", str, ast.literal_eval)],
)
def test_ultralytics_files_get_the_names_and_no_label_file(tmp_path, name, spelled, parsed):
    files = {name: spelled(ULTRALYTICS)}
    path = described(detectors.yolov8(tmp_path / "m.tflite"), [labelled(name, AXIS_LABELS)], files)
    assert circlet.load(path).class_names == OLD
    expected = parsed(spelled(ULTRALYTICS | {"names": dict(enumerate(NEW))}))
    assert {key: parsed(text) for key, text in files_in(renamed(path)).items()} == {name: expected}


@pytest.mark.parametrize(
    ("build", "keys"), [(detectors.yolov8, ULTRALYTICS), (detectors.yolov5, ("stride", "names"))]
)
def test_ultralytics_properties_get_the_names(tmp_path, build, keys):
    proto = onnx.load(path := build(tmp_path / "m.onnx"))
    onnx.helper.set_model_props(proto, {key: str(ULTRALYTICS[key]) for key in keys})
    onnx.save(proto, path)
    card = circlet.load(path).card
    assert (card.class_names, card.input(0).resize) == (OLD, "letterbox")
    assert card.input(0).pixels.std == (255,)
    found = {each.key: each.value for each in onnx.load(renamed(path)).metadata_props}
    assert ast.literal_eval(found["names"]) == dict(enumerate(NEW))


def test_a_property_that_lists_the_background_keeps_it(tmp_path):
    proto = onnx.load(path := detectors.ssd(tmp_path / "m.onnx"))
    onnx.helper.set_model_props(proto, {"labels": "__background__,cat,dog"})
    onnx.save(proto, path)
    assert circlet.load(path).class_names == OLD
    assert onnx.load(renamed(path)).metadata_props[0].value == "__background__,red,white,platelet"
