"""Pictures with boxes, as labelling tools export them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import circlet
from circlet.ir import Card, InputCard, Scaling
from support.boxes import scenes, write_yolo
from support.net import Net
from support.oracles import assert_close

NAMES = ("cat", "dog", "owl")
WIDTH, HEIGHT, SIDE = 80, 40, 16
BOXES = {
    "a": [("dog", 10, 5, 30, 25), ("cat", 40, 0, 80, 40)],
    "b": [],
    "c": [("owl", 0, 20, 20, 30)],
    "d": [("cat", 60, 10, 70, 35)],
}
SHADES = {"a": 40, "b": 80, "c": 120, "d": 160}


def model(names=NAMES, resize=None):
    """Reading needs only its input, and a table with a column for each class."""
    net = Net()
    table = net.reshape(net.conv(net.input(1, SIDE, SIDE, 3), 3), 1, SIDE * SIDE, 3)
    card = Card(names).with_input(0, InputCard(pixels=Scaling(), resize=resize))
    return replace(net.model(table), card=card)


def voc(stem, boxes=None, size=(WIDTH, HEIGHT), extra=""):
    objects = "".join(
        f"<object><name>{name}</name>{extra}<bndbox><xmin>{left}</xmin><xmax>{right}</xmax>"
        f"<ymin>{top}</ymin><ymax>{bottom}</ymax></bndbox></object>\n"
        for name, left, top, right, bottom in (BOXES[stem] if boxes is None else boxes)
    )
    return (
        f"<annotation><filename>{stem}.png</filename><path>C:\\Users\\me\\{stem}.png</path><size>"
        f"<width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>"
    )


def coco(stems, folder="", above=(), ids=(1, 2, 3), parent="", **extra):
    boxes = [(number, box) for number, stem in enumerate(stems) for box in BOXES[stem]]
    size = {"width": WIDTH, "height": HEIGHT}
    classes = [
        {"id": i, "name": n, "supercategory": parent} for i, n in zip(ids, NAMES, strict=True)
    ]
    content = {
        "images": [{"id": i, "file_name": f"{folder}{s}.png", **size} for i, s in enumerate(stems)],
        "categories": [*above, *classes],
        "annotations": [
            {"id": i, "image_id": image, "category_id": ids[NAMES.index(name)]}
            | {"bbox": [left, top, right - left, bottom - top], "iscrowd": 0, **extra}
            for i, (image, (name, left, top, right, bottom)) in enumerate(boxes)
        ],
    }
    return json.dumps(content)


def yolo(stem):
    return "".join(
        f"{NAMES.index(name)} {(left + right) / 2 / WIDTH} {(top + bottom) / 2 / HEIGHT} "
        f"{(right - left) / WIDTH} {(bottom - top) / HEIGHT}\n"
        for name, left, top, right, bottom in BOXES[stem]
    )


def each(pattern, stems="abcd", content=lambda stem: Image.new("L", (WIDTH, HEIGHT), SHADES[stem])):
    return {pattern.format(stem): content(stem) for stem in stems}


def written(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content)
        else:
            content.save(root / name)
    return root


def assert_holds(split, stems):
    assert split.x[:, 0, 0, 0].tolist() == [SHADES[stem] for stem in stems]
    for rows, stem in zip(split.y, stems, strict=True):
        expected = np.full(rows.shape, -1.0)
        for row, (name, *corners) in enumerate(BOXES[stem]):
            expected[row] = NAMES.index(name), *np.divide(corners, (WIDTH, HEIGHT) * 2), 0
        assert_close(rows, expected)


LISTED = "cat\ndog\nowl\n"
ROBOFLOW = {"above": [{"id": 0, "name": "pets", "supercategory": "none"}], "parent": "pets"}
BACKGROUND = [{"id": 0, "name": "background"}]
WHOLE = {
    "labelImg, VOC": each("{}.png") | each("{}.xml", content=voc),
    "labelImg, YOLO": each("{}.png") | each("{}.txt", content=yolo) | {"classes.txt": LISTED},
    "Label Studio, VOC": each("images/{}.png") | each("Annotations/{}.xml", content=voc),
    "Label Studio, COCO": each("images/{}.png")
    | {"result.json": coco("abcd", "images\\", ids=(0, 1, 2))},
    "Label Studio, COCO with the server's paths": each("images/{}.png")
    | {"result.json": coco("abcd", "/label-studio/data/media/upload/1/")},
    "Label Studio, YOLO": each("images/{}.png")
    | each("labels/{}.txt", content=yolo)
    | {"classes.txt": LISTED, "notes.json": '{"categories": [{"id": 0, "name": "cat"}]}'},
    "CVAT, VOC": each("JPEGImages/{}.png")
    | each("Annotations/{}.xml", content=voc)
    | {"ImageSets/Main/default.txt": "a\nb\nc\nd\n", "labelmap.txt": "background:0,0,0::\n"},
    "CVAT, COCO": each("images/default/{}.png")
    | {"annotations/instances_default.json": coco("abcd", segmentation=[], attributes={"id": 1})},
    "CVAT, YOLO": each("obj_train_data/{}.png")
    | each("obj_train_data/{}.txt", content=yolo)
    | {"obj.names": LISTED, "obj.data": "classes = 3\ntrain = data/train.txt\n"}
    | {"train.txt": "".join(f"data/obj_train_data/{stem}.png\n" for stem in "abcd")},
    "CVAT, Ultralytics": each("images/train/{}.png")
    | each("labels/train/{}.txt", content=yolo)
    | {"data.yaml": "names:\n  0: cat\n  1: dog\n  2: owl\npath: .\ntrain: train.txt\n"}
    | {"train.txt": "".join(f"data/images/train/{stem}.png\n" for stem in "abcd")},
}
IN_PARTS = {
    "Pascal VOC": each("VOC2007/JPEGImages/{}.png")
    | each("VOC2007/Annotations/{}.xml", content=voc)
    | {"VOC2007/ImageSets/Main/train.txt": "a\nb\nc\n", "VOC2007/ImageSets/Main/val.txt": "d\n"}
    | {"VOC2007/ImageSets/Main/cat_train.txt": "a 1\nb -1\nc -1\n"},
    "COCO": each("train2017/{}.png", "abc")
    | each("val2017/{}.png", "d")
    | {"annotations/instances_train2017.json": coco("abc", ids=(1, 9, 18))}
    | {"annotations/instances_val2017.json": coco("d", ids=(1, 9, 18))}
    | {"annotations/person_keypoints_val2017.json": coco("d")},
    "Roboflow, VOC": each("train/{}.png", "abc")
    | each("train/{}.xml", "abc", voc)
    | each("valid/{}.png", "d")
    | each("valid/{}.xml", "d", voc)
    | {"README.roboflow.txt": "Pets - v1\n"},
    "Roboflow, COCO": each("train/{}.png", "abc")
    | each("valid/{}.png", "d")
    | {"train/_annotations.coco.json": coco("abc", **ROBOFLOW)}
    | {"valid/_annotations.coco.json": coco("d", **ROBOFLOW)},
    "Roboflow, YOLO": each("train/images/{}.png", "abc")
    | each("train/labels/{}.txt", "abc", yolo)
    | each("valid/images/{}.png", "d")
    | each("valid/labels/{}.txt", "d", yolo)
    | {
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n\nnc: 3\n"
        "names: ['cat', 'dog', 'owl']\n\nroboflow:\n  version: 1\n"
    },
    "Model Maker, COCO": each("train/images/{}.png", "abc")
    | each("validation/images/{}.png", "d")
    | {"train/labels.json": coco("abc", above=BACKGROUND)}
    | {"validation/labels.json": coco("d", above=BACKGROUND)},
    "Model Maker, VOC": each("train/images/{}.png", "abc")
    | each("train/Annotations/{}.xml", "abc", voc)
    | each("validation/images/{}.png", "d")
    | each("validation/Annotations/{}.xml", "d", voc),
    "Ultralytics": each("images/train/{}.png", "abc")
    | each("labels/train/{}.txt", "ac", yolo)
    | each("images/val/{}.png", "d")
    | each("labels/val/{}.txt", "d", yolo)
    | {
        "pets.yaml": "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest: # none\n"
        "names:\n  0: cat\n  1: dog\n  2: owl\n",
        "labels/train.cache": "",
    },
}
VOC, COCO, YOLO = (WHOLE[f"Label Studio, {name}"] for name in ("VOC", "COCO", "YOLO"))


@pytest.mark.parametrize("tool", WHOLE | IN_PARTS)
def test_every_tool_gives_the_same_targets(tool, tmp_path):
    data = circlet.load_data(written(tmp_path, (WHOLE | IN_PARTS)[tool]), model())
    assert data.class_names == NAMES
    if tool in WHOLE:
        assert_holds(data.train, "abcd")
        assert data.test is None
    else:
        assert_holds(data.train, "abc")
        assert_holds(data.for_validation(), "d")


@pytest.mark.parametrize("tool", [name for name in WHOLE | IN_PARTS if "VOC" not in name])
def test_a_list_of_classes_names_those_of_the_model(tool, tmp_path):
    data = circlet.load_data(written(tmp_path, (WHOLE | IN_PARTS)[tool]), model(names=None))
    assert data.class_names == NAMES


@pytest.mark.parametrize("files", [VOC, COCO, YOLO])
def test_classes_go_by_name_into_the_models_order(files, tmp_path):
    data = circlet.load_data(written(tmp_path, files), model(("Owl", "cat", "dog")))
    assert data.train.y[..., 0].tolist() == [[2, 1], [-1, -1], [0, -1], [1, -1]]


def test_a_list_of_a_part_may_end_in_capitals(tmp_path):
    lists = {"train.TXT": "images/a.png\nimages/b.png\nimages/c.png", "val.Txt": "images/d.png"}
    data = circlet.load_data(written(tmp_path, YOLO | lists), model())
    assert_holds(data.train, "abc")
    assert_holds(data.for_validation(), "d")


def test_one_file_settles_between_two_sets_of_annotations(tmp_path):
    written(tmp_path, VOC | {"result.json": coco("ac", "images/")})
    with pytest.raises(circlet.DataError, match=r"more than one set of annotations"):
        circlet.load_data(tmp_path, model())
    assert_holds(circlet.load_data(tmp_path / "result.json", model()).train, "ac")
    assert_holds(circlet.load_data(tmp_path, model(), skip="*.json").train, "abcd")


def test_crowds_and_difficult_objects_are_marked(tmp_path):
    hard = VOC | {"Annotations/c.xml": voc("c", extra="<difficult>1</difficult>")}
    crowds = COCO | {"result.json": coco("c", iscrowd=1)}
    data = circlet.load_data(written(tmp_path / "hard", hard), model())
    assert data.train.y[:, 0, 5].tolist() == [0, -1, 1, 0]
    assert circlet.load_data(written(tmp_path / "crowds", crowds), model()).train.y[0, 0, 5] == 1


def test_a_polygon_counts_as_the_box_around_it(tmp_path):
    files = YOLO | {"labels/c.txt": "2 0 0.6 0.1 0.5 0.25 0.7 0.2 0.75\n"}
    assert_holds(circlet.load_data(written(tmp_path, files), model()).train, "abcd")


def marked_picture(root, orientation=1):
    """Black, with a white patch where the box of "patch" is, as the file stores it."""
    image, exif = Image.new("L", (WIDTH, HEIGHT)), Image.Exif()
    image.paste(255, (10, 10, 40, 20))
    exif[0x0112] = orientation
    image.save(root / "a.png", exif=exif)


def assert_frames_the_patch(split):
    rows, columns = np.nonzero(split.x[0, ..., 0] > 127)
    patch = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert_close(split.y[0, 0, 1:5], patch / SIDE)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_before_an_exif_turn_are_turned_too(orientation, tmp_path):
    marked_picture(written(tmp_path, {"a.xml": voc("a", [("cat", 10, 10, 40, 20)])}), orientation)
    assert_frames_the_patch(circlet.load_data(tmp_path, model()).train)


def test_boxes_drawn_on_the_upright_picture_stay(tmp_path):
    upright = voc("a", [("cat", 20, 10, 30, 40)], (HEIGHT, WIDTH))
    marked_picture(written(tmp_path, {"a.xml": upright}), orientation=6)
    assert_frames_the_patch(circlet.load_data(tmp_path, model()).train)


def test_boxes_move_into_the_letterbox(tmp_path):
    marked_picture(written(tmp_path, {"a.xml": voc("a", [("cat", 10, 10, 40, 20)])}))
    data = circlet.load_data(tmp_path, model(resize="letterbox"))
    assert_frames_the_patch(data.train)
    assert (data.train.x[0, :4] == 114).all() and (data.train.x[0, 12:] == 114).all()
    assert data.card.input(0).resize == "letterbox"


def without(files, name):
    return {key: value for key, value in files.items() if key != name}


def with_box(*box, **options):
    return VOC | {"Annotations/c.xml": voc("c", [box], **options)}


FAULTS = {
    r"c\.xml, object 1: .* \(95, 30\) lies outside its picture, c\.png of 80x40": with_box(
        "owl", 0, 20, 95, 30
    ),
    r"c\.xml, object 1: .* is inverted": with_box("owl", 20, 20, 10, 30),
    r"c\.xml, object 1: .* is not finite": with_box("owl", 0, 20, "nan", 30),
    r"c\.xml, object 1: its <xmax> is 'wide'": with_box("owl", 0, 20, "wide", 30),
    r"c\.xml says that c\.png has 50x50 pixels": with_box("owl", 0, 2, 9, 9, size=(50, 50)),
    r"c\.xml, object 1 has the label 'fox'.* cat, dog, owl": with_box("fox", 0, 20, 20, 30),
    r"c\.xml is about the picture c\.png": without(VOC, "images/c.png"),
    r"c\.xml is broken XML": VOC | {"Annotations/c.xml": voc("c")[:-9]},
    r"c\.xml gives c\.png 1,001 boxes": VOC | {"Annotations/c.xml": voc("c", BOXES["c"] * 1001)},
    r"c\.xml has 4\.\d MiB": VOC | {"Annotations/c.xml": voc("c") + " " * (4 << 20)},
    r"train\.txt lists c, but .* has no c\.xml": without(
        IN_PARTS["Pascal VOC"], "VOC2007/Annotations/c.xml"
    ),
    r"cannot read the image .*c\.png": VOC | {"images/c.png": "cut off"},
    r"result\.json, annotation 0: .* lies outside": COCO
    | {"result.json": coco("c", bbox=[70, 0, 20, 9])},
    r"result\.json, annotation 0: its category_id 7 is not listed": COCO
    | {"result.json": coco("c", category_id=7)},
    r"result\.json, annotation 0: its bbox": COCO | {"result.json": coco("c", bbox=[])},
    r"result\.json is about the picture images.c\.png": without(COCO, "images/c.png"),
    r"result\.json is broken JSON": COCO | {"result.json": coco("abcd")[:-9]},
    r"c\.txt, line 2: .* lies outside": YOLO | {"labels/c.txt": "\n2 0.9 0.5 0.4 0.2"},
    r"c\.txt, line 1: there is no class 3": YOLO | {"labels/c.txt": "3 0.5 0.5 0.4 0.2"},
    r"c\.txt, line 1: 30 looks like pixels": YOLO | {"labels/c.txt": "2 30 20 10 10"},
    r"c\.txt, line 1: a class is followed by 5": YOLO | {"labels/c.txt": "2 .5 .5 .4 .2 .9"},
    r"names a training part, but that has no pictures": YOLO
    | {"train.txt": "", "val.txt": "images/a.png"},
    r"c\.txt has boxes, but its picture is missing": without(YOLO, "images/c.png"),
    r"no validation picture .* has a label file": without(
        IN_PARTS["Ultralytics"], "labels/val/d.txt"
    ),
    r"data\.yaml has 3 names, but 'nc' is 2": YOLO
    | {"data.yaml": "train: images\nnc: 2\nnames: [cat, dog, owl]"},
    r"annotations\.xml is in CVAT's own format": each("images/{}.png")
    | {"annotations.xml": '<annotations><version>1.1</version><image id="0"/></annotations>'},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_its_file_and_cause(message, tmp_path):
    with pytest.raises(circlet.DataError, match=message):
        circlet.load_data(written(tmp_path, FAULTS[message]), model())


def test_a_picture_without_an_xml_file_is_named_and_left_out(tmp_path, caplog):
    data = circlet.load_data(written(tmp_path, without(VOC, "Annotations/c.xml")), model())
    assert_holds(data.train, "abd")
    assert "1 picture(s) without an XML file: images/c.png" in caplog.text


def test_a_picture_that_coco_does_not_list_is_named_and_left_out(tmp_path, caplog):
    data = circlet.load_data(written(tmp_path, COCO | {"result.json": coco("abd")}), model())
    assert_holds(data.train, "abd")
    assert "1 picture(s) without an entry in result.json: images/c.png" in caplog.text


@pytest.mark.parametrize(
    ("above", "is_read"),
    [
        ({"data.yaml": "train: ../train/images\nnames: [cat, dog, owl]"}, True),
        (
            {
                "data.yaml": "train: list.txt\nnames: [cat, dog, owl]",
                "list.txt": "train/images/a.png",
            },
            True,
        ),
        ({"classes.txt": LISTED}, True),
        ({"data.yaml": "train: other\nnames: [cat, dog, owl]", "other/a.txt": ""}, False),
    ],
)
def test_a_part_of_an_export_has_the_names_that_lie_above_it(tmp_path, above, is_read):
    written(
        tmp_path, each("train/images/{}.png") | each("train/labels/{}.txt", content=yolo) | above
    )
    data = circlet.load_data(tmp_path / "train", model(NAMES[::-1]))
    assert data.train.y[0, :, 0].tolist() == ([1, 2] if is_read else [1, 0])


def test_a_yolo_set_that_is_mostly_not_labelled_is_refused(tmp_path):
    write_yolo(tmp_path, *scenes(5), names=NAMES)
    for path in sorted(tmp_path.glob("labels/**/*.txt"))[:3]:
        path.unlink()
    with pytest.raises(circlet.DataError, match=r"3 of the 5 train pictures.*skip="):
        circlet.load_data(tmp_path, model())


def test_a_first_accent_may_come_late_in_a_large_file(tmp_path):
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "a.png")
    content = json.loads(coco("a"))
    text = json.dumps(content | {"info": " " * 500_000 + "Zoë"}, ensure_ascii=False)
    (tmp_path / "boxes.json").write_text(text, "utf-8")
    assert circlet.load_data(tmp_path, model()).train.y[0, :, 0].tolist() == [1, 0]
