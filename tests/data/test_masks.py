"""Pictures with masks, as people save them."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import circlet
from support.masks import SIDE, saved, segmenter, squares

PICTURES, MASKS = squares(3)
OBJECTS = (MASKS == 1).astype(np.uint8)
COLOURS = np.uint8([[0, 0, 0], [250, 50, 83], [51, 221, 255]])
LABEL_MAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\ndog:51,221,255::"


def laid_out(root, picture, mask, parts=("", "", "")):
    for index, part in enumerate(parts):
        for pattern, arrays in ((picture, PICTURES), (mask, MASKS)):
            path = root / pattern.format(part=part, name=f"p{index}")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(arrays[index]).save(path)
    return root


def with_masks(root, images, suffix="png", **options):
    saved(root, PICTURES, [])
    for index, image in enumerate(images):
        image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        image.save(root / "masks" / f"{index:02}.{suffix}", **options)
    return root


def paletted(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.uint8(colours).tobytes())
    return image


def masks_of(root, model=None, **options):
    return circlet.load_data(root, model or segmenter(), **options).train.y


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{part}/images/{name}.png", "{part}/masks/{name}.png"),
        ("images/{part}/{name}.bmp", "masks/{part}/{name}_mask.png"),
        ("images/{part}/{name}.png", "masks/{name}.png"),
        ("{part}_images/{name}.png", "{part}_labels/{name}.tif"),
        ("segmentation/img_dir/{part}/{name}.png", "segmentation/ann_dir/{part}/{name}.png"),
        ("{part}/{name}.png", "{part}/{name}_mask.png"),
        ("masks/{part}/{name}.png", "masks/{part}/{name}_mask.png"),
    ],
)
def test_layouts(picture, mask, tmp_path):
    laid_out(tmp_path, picture, mask, ("train", "val", "test"))
    data = circlet.load_data(tmp_path, segmenter())
    for index, part in enumerate((data.train, data.validation, data.test)):
        assert np.array_equal(np.rint(part.x * 255), PICTURES[[index]])
        assert np.array_equal(part.y, MASKS[[index]])


def test_pascal_voc_lists_its_parts_and_has_other_labels_too(tmp_path):
    laid_out(tmp_path, "JPEGImages/{name}.png", "SegmentationObject/{name}.png")
    laid_out(tmp_path, "JPEGImages/{name}.png", "SegmentationClass/{name}.png")
    (tmp_path / "SegmentationClass/p1.png").unlink()
    (tmp_path / "p0.xml").write_text("<annotation></annotation>")
    (lists := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (lists / "train.txt").write_text("p2\n")
    (lists / "val.txt").write_text("p0\n")
    data = circlet.load_data(tmp_path, segmenter())
    assert np.array_equal([data.train.y[0], data.test.y[0]], MASKS[[2, 0]])


@pytest.mark.parametrize(
    "encoded",
    [
        lambda mask: paletted(mask, COLOURS),
        lambda mask: paletted(mask, [[0] * 3, [255] * 3, [128] * 3]),
        lambda mask: paletted(2 - mask, [[2] * 3, [1] * 3, [0] * 3]),
        lambda mask: np.dstack([mask] * 3),
        lambda mask: mask.astype(np.uint16),
        lambda mask: mask.repeat(3, 0).repeat(3, 1),
    ],
    ids=["palette", "grey palette", "optimized", "grey RGB", "16 bits", "larger"],
)
def test_encodings_of_indices(encoded, tmp_path):
    assert np.array_equal(masks_of(with_masks(tmp_path, map(encoded, MASKS))), MASKS)


@pytest.mark.parametrize("model", [segmenter(2), segmenter(1, last="LOGISTIC")])
@pytest.mark.parametrize(
    ("encoded", "suffix"),
    [
        (lambda mask: mask, "png"),
        (lambda mask: mask * 255, "png"),
        (lambda mask: mask > 0, "png"),
        (lambda mask: paletted(1 - mask, [[255] * 3, [0] * 3]), "png"),
        (lambda mask: mask * 255, "jpg"),
    ],
    ids=["indices", "white", "one bit", "optimized", "JPEG"],
)
def test_encodings_of_two_classes(model, encoded, suffix, tmp_path):
    assert np.array_equal(
        masks_of(with_masks(tmp_path, map(encoded, OBJECTS), suffix), model), OBJECTS
    )


@pytest.mark.parametrize(("masks", "classes"), [(MASKS, 3), (OBJECTS, 2)])
def test_255_is_ignored(masks, classes, tmp_path):
    marked, expected = masks.copy(), masks.astype(int)
    marked[:, 0], expected[:, 0] = 255, -100
    assert np.array_equal(masks_of(with_masks(tmp_path, marked), segmenter(classes)), expected)


def test_many_classes_are_not_taken_for_soft_edges(tmp_path):
    masks = MASKS.copy()
    masks[:, 0], masks[:, 1, 0] = np.arange(SIDE) * 9, 255
    found = masks_of(with_masks(tmp_path, masks), segmenter(150))
    assert np.array_equal(found, np.where(masks == 255, -100, masks.astype(int)))


def test_colours_go_by_a_label_map_and_their_names(tmp_path):
    (with_masks(tmp_path, COLOURS[MASKS]) / "labelmap.txt").write_text(LABEL_MAP)
    data = circlet.load_data(tmp_path, segmenter())
    assert data.class_names == ("background", "cat", "dog")
    assert np.array_equal(data.train.y, MASKS)
    model = segmenter(4, names=("background", "dog", "owl", "cat"))
    assert np.array_equal(masks_of(tmp_path, model), np.array([0, 3, 1])[MASKS])
    with pytest.raises(circlet.DataError, match=r"00\.png has the label 'cat'"):
        masks_of(tmp_path, segmenter(names=("background", "dog", "owl")))


@pytest.mark.parametrize("stride", [1, 2])
def test_masks_are_resized_to_the_output_as_pillow_does(stride, tmp_path):
    mask = np.random.default_rng(0).integers(3, size=(37, 53), dtype=np.uint8)
    expected = Image.fromarray(mask).resize((SIDE // stride,) * 2, Image.Resampling.NEAREST)
    assert np.array_equal(
        masks_of(saved(tmp_path, [mask], [mask]), segmenter(3, stride)), [expected]
    )


def test_the_bars_of_a_letterbox_are_ignored(tmp_path):
    model = segmenter()
    card = model.card.with_input(0, replace(model.card.input(0), resize="letterbox"))
    found = masks_of(saved(tmp_path, PICTURES[:, :8], MASKS[:, :8]), replace(model, card=card))
    assert np.array_equal(
        found, np.pad(MASKS[:, :8].astype(int), [(0, 0), (4, 4), (0, 0)], constant_values=-100)
    )


@pytest.mark.parametrize("is_upright", [True, False])
def test_a_mask_follows_the_exif_turn_of_its_picture(is_upright, tmp_path):
    stored, exif = MASKS[0].repeat(2, 1), Image.Exif()
    exif[0x0112] = 6
    saved(tmp_path, [], [np.rot90(stored, -1) if is_upright else stored])
    Image.fromarray(stored * 100).save(tmp_path / "images/00.png", exif=exif)
    data = circlet.load_data(tmp_path, segmenter())
    assert np.array_equal(data.train.y[0], np.rot90(MASKS[0], -1))
    assert np.mean(np.rint(data.train.x[..., 0] * 2.55) == data.train.y) > 0.98


FAULTS = {
    r"no mask for images.02\.png": (MASKS[:2], 3),
    r"01\.png has 9x16 pixels, but its picture has 16x16": (
        [MASKS[0], MASKS[1, :, :9], MASKS[2]],
        3,
    ),
    r"01\.png has the class 14, but the model's classes are 0 to 2": (
        MASKS * np.uint8([[[1]], [[7]], [[1]]]),
        3,
    ),
    r"00\.png has the class 254, but .* 0 to 1": (MASKS * 127, 2),
    r"00\.png has the colour \(\d+, \d+, \d+\), which no labelmap": (COLOURS[MASKS], 3),
    r"00\.png is partly transparent": (np.uint8([[0, 0, 0, 0], [0, 0, 0, 255]])[OBJECTS], 2),
    r"black and white, .* classes=2": (OBJECTS * 255, 3),
    r"00\.png marks its object with 1, and .*02\.png": ([*OBJECTS[:2], OBJECTS[2] * 255], 2),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_its_file_and_cause(message, tmp_path):
    masks, classes = FAULTS[message]
    with pytest.raises(circlet.DataError, match=message):
        masks_of(with_masks(tmp_path, masks), segmenter(classes))


def test_files_that_cannot_be_masks_are_refused(tmp_path):
    with pytest.raises(circlet.DataError, match=r"00\.jpg is a JPEG"):
        masks_of(with_masks(tmp_path, MASKS, "jpg"))
    with pytest.raises(circlet.DataError, match=r"00\.png has several masks"):
        masks_of(with_masks(tmp_path, MASKS))
    (tmp_path / "masks/01.png").write_bytes((tmp_path / "masks/01.png").read_bytes()[:50])
    with pytest.raises(circlet.DataError, match=r"cannot read the mask .*01\.png"):
        masks_of(tmp_path, skip="*.jpg")
    assert np.array_equal(masks_of(tmp_path, skip="*.jpg,01.*"), MASKS[[0, 2]])
