"""Seeds with a card in each of its forms, and data for the card to read."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from PIL import Image

import circlet
from circlet.formats.cards import metadata_tables
from circlet.ir import Card, InputCard, Scaling
from fuzzing.models import folders
from fuzzing.models.circle_damage import with_files
from support import detectors, logs, onnx_models, sounds
from support.circle_files import edited_file, record
from support.net import cnn, mlp

NAMES = ("high", "low", "middle")
PIXELS = Scaling(mean=(127.5,), std=(127.5,))


def _pictures(folder):
    for shade, name in enumerate(NAMES):
        (folder / "data" / name).mkdir(parents=True)
        Image.new("RGB", (9, 7), (90 * shade, 0, 50)).save(folder / "data" / name / "0.png")


def _table(folder):
    rows = ["u,v,w,x,y,z,kind", *(f"1,2,{n},4,{n},6,{name}" for n, name in enumerate(NAMES))]
    (folder / "data.csv").write_text("\n".join(rows))


def _log(folder):
    logs.write_log(folder / "data.csv", logs.counting(24), np.repeat(NAMES, 8))


def _sounds(folder):
    sounds.tones(folder / "data", 1)


OF_A_TABLE = InputCard(
    scaling=Scaling((0.1,), (1.0, 2.0, 3.0, 4.0, 5.0, 6.0), (2.0,)),
    columns=tuple("uvwxyz"),
    label_columns=("kind",),
    raw_mean=(1.0,) * 6,
    raw_std=(2.0,) * 6,
)
OF_A_LOG = InputCard(
    columns=tuple("xyz"),
    label_columns=("label",),
    window=4,
    hop=2,
    sample_rate=50.0,
    channels="last",
    raw_sizes=(130.0, 0.0),
)
OF_PICTURES = InputCard(pixels=PIXELS, colour="rgb", resize="stretch")
CARDS = [
    (partial(mlp, outputs=3), Card(NAMES, (OF_A_TABLE,)), _table),
    (partial(logs.window_model, 4, 3), Card(NAMES, (OF_A_LOG,)), _log),
    (partial(cnn, 3), Card(NAMES, (OF_PICTURES,)), _pictures),
    (sounds.listener, Card(NAMES, (InputCard(frontend=sounds.MEL),)), _sounds),
    (
        partial(mlp, outputs=6),
        Card(None, (replace(OF_A_TABLE, normal_labels=("low",)),), 0.5),
        _table,
    ),
]


def _with_card(make, card, write_data, folder):
    circlet.save(replace(make(), card=card), folder / "model.circle")
    write_data(folder)
    return folder / "model.circle"


def _onnx_classifier(x="x", y="y"):
    text = f"""(float[N, 3, H, W] {x}) => (float[N, 3] {y}) {{
        pooled = GlobalAveragePool({x}) flat = Flatten(pooled) {y} = Gemm(flat, w, b)
    }}"""
    return onnx_models.build(text, w=(3, 3), b=(3,))


def _with_open_size(folder):
    model = circlet.load(onnx_models.write(folder, _onnx_classifier(), "plain.onnx"))
    card = Card(NAMES, (replace(OF_PICTURES, size=(8, 6), resize="letterbox"),))
    circlet.save(replace(model, card=card), folder / "model.onnx")
    (folder / "plain.onnx").unlink()
    _pictures(folder)
    return folder / "model.onnx"


def own_entries():
    return [folders.seed(w) for w in (*(partial(_with_card, *c) for c in CARDS), _with_open_size)]


ULTRALYTICS = {"names": str(dict(enumerate(NAMES))), "imgsz": "[8, 6]", "channels": "3"}
PROPERTIES = [
    ULTRALYTICS | {"task": "classify"},
    {"id2label": json.dumps(dict(enumerate(NAMES))), "label2id": '{"high": 0, "low": 1, "x": 2}'},
    {"labels": ",".join(NAMES), "Image.BitmapPixelFormat": "Bgr8"},
    {"classes": "\n".join(NAMES), "Image.NominalPixelRange": "Normalized_1_1"},
    {"circlet_class_names": json.dumps(NAMES)},
]


def _with_properties(properties, folder):
    proto = _onnx_classifier()
    onnx.helper.set_model_props(proto, properties)
    _pictures(folder)
    return onnx_models.write(folder, proto)


def _described_detector(folder):
    proto = onnx.load(detectors.yolov8(folder / "model.onnx", classes=3, size=16))
    onnx.helper.set_model_props(proto, ULTRALYTICS | {"task": "detect", "stride": "16"})
    return onnx_models.write(folder, proto)


def _hugging_face_folder(folder):
    config = {"id2label": dict(enumerate(NAMES)), "label2id": {"high": 0}, "model_type": "vit"}
    processor = {"do_normalize": True, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2] * 3}
    processor |= {"do_rescale": True, "rescale_factor": 1 / 255, "do_flip_channel_order": False}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    _pictures(folder)
    return onnx_models.write(folder, _onnx_classifier("pixel_values", "logits"))


def properties():
    writes = [*(partial(_with_properties, each) for each in PROPERTIES), _described_detector]
    return [folders.seed(write) for write in (*writes, *[_hugging_face_folder] * 3)]


PICTURE = {
    "content": {"type": 2, "properties": {"color_space": 1}},
    "units": [{"type": 1, "options": {"mean": [127.5], "std": [127.5]}}],
    "stats": {"max": [1.0], "min": [-1.0]},
}
SOUND = {"content": {"type": 4, "properties": {"sample_rate": sounds.RATE, "channels": 1}}}
SCORES = {
    "description": "Of 3 kinds",
    "content": {"type": 1, "properties": {}},
    "units": [{"type": 2, "options": {"transformation": 1, "default_score": 0.2}}],
    "stats": {"max": [1.0], "min": [0.0]},
    "files": [
        {"name": "labels.txt", "type": 2, "locale": "en"},
        {"name": "fr.txt", "type": 2, "locale": "fr"},
        {"name": "calibration.txt", "type": 4},
    ],
}
BOXES = {"content": {"type": 3, "properties": {"index": [1, 0, 3, 2], "type": 1}}}
FILES = {
    "labels.txt": "\n".join(NAMES).encode(),
    "fr.txt": b"haut\nbas\nmoyen\n",
    "calibration.txt": b"1,1,0\n" * 3,
    "metadata.json": json.dumps(ULTRALYTICS | {"task": "classify"}).encode(),
}


def _with_metadata(make, given, outputs, write_data, folder):
    graph = {"inputs": [given], "outputs": outputs, "custom": [{"name": "x", "data": b"\1"}]}
    content = metadata_tables.pack({"name": "a", "subgraphs": [graph], "min_parser_version": "1"})

    def add(root):
        root.buffers.append(record("Buffer", data=list(content)))
        root.metadata = [record("Metadata", name="TFLITE_METADATA", buffer=len(root.buffers) - 1)]

    path = edited_file(make(folder), folder / "model.tflite", add)
    path.write_bytes(with_files(path.read_bytes(), FILES))
    write_data(folder)
    return path


def _detector(write, folder):
    return circlet.load(write(folder / "model.tflite", classes=3, size=16), mapped=False)


def model_metadata():
    forms = 3 * [
        (lambda folder: cnn(3), PICTURE, [SCORES], _pictures),
        (lambda folder: sounds.ear(), SOUND, [SCORES], _sounds),
    ]
    forms += [
        (partial(_detector, detectors.ssd), PICTURE, [SCORES, BOXES], str),
        (partial(_detector, detectors.ssd_with_tail), PICTURE, [BOXES, SCORES, {}, {}], str),
    ]
    return [folders.seed(partial(_with_metadata, *form)) for form in forms]
