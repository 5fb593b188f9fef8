"""Folders of photos as data sets come, and photos as cameras write them."""

import struct
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import circlet
from circlet.ir import Card, InputCard, Scaling
from support.net import Net
from support.oracles import assert_close

GREY = np.random.default_rng(0).integers(256, size=(6, 4), dtype=np.uint8)


@pytest.fixture(scope="module")
def model():
    net = Net()
    model = net.model(net.dense(net.reshape(net.input(1, 6, 4, 1), 1, 24), 2))
    card = Card().with_input(0, InputCard(pixels=Scaling((1 / 255,))))
    return replace(circlet.replace_head(model, 2), card=card)


def filled(root, folders):
    """Each folder gets a photo whose shade is its place in the list."""
    for shade, folder in enumerate(folders.split()):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 6), shade).save(root / folder / f"{shade}.png")
    return root


def contents(data):
    """For training, validation and test: each photo's shade, and the initial of its class."""

    def described(split):
        names = [""] * len(split.x) if split.y is None else np.take(data.class_names, split.y)
        shades = np.rint(split.x[:, 0, 0, 0] * 255).astype(int)
        return " ".join(sorted(f"{s}{name[:1]}" for s, name in zip(shades, names, strict=True)))

    return "|".join(described(p) if p else "" for p in (data.train, data.validation, data.test))


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("training_set/cat training_set/dog test_set/cat", "0c 1d||2c"),
        ("pets/v1/cat pets/v1/dog", "0c 1d||"),
        ("pets/Train/cat pets/Train/dog pets/Dev/dog", "0c 1d||2d"),
        ("train/cat train/dog valid/cat test/dog", "0c 1d|2c|3d"),
        ("train2017/cat train2017/dog val2017/cat", "0c 1d||2c"),
        ("seg_train/seg_train/cat seg_train/seg_train/dog seg_pred/seg_pred", "0c 1d||2"),
        ("seg_train/cat seg_train/dog seg_test/seg_test/cat seg_pred/seg_pred", "0c 1d||2c"),
        ("asl_train/cat asl_train/dog asl_test", "0c 1d||2"),
        ("train/cat train/dog val/dog test/unknown", "0c 1d|2d|3"),
        ("train/cat/images train/dog/images test/images", "0c 1d||2"),
        ("train/cat train/unknown test/unknown", "0c 1u||2u"),
        ("train/cat train/dog test/cat/monday", "0c 1d||2c"),
        ("cat/train cat/test dog/train dog/test", "0c 2d||1c 3d"),
        ("bus train", "0b 1t||"),
        ("train/bus train/train test/train", "0b 1t||2t"),
        ("invalid valid", "0i 1v||"),
        ("test_tube train_station", "0t 1t||"),
        ("images", "0||"),
        ("train test", "0||1"),
    ],
)
def test_layouts(tmp_path, model, folders, expected):
    assert contents(circlet.load_data(filled(tmp_path, folders), model)) == expected


PETS = {"class_names": ["cat", "dog"]}


@pytest.mark.parametrize(
    ("folders", "message", "options", "expected"),
    [
        ("train/cat train/dog extra/cat", "extra lies beside", {"skip": "extra"}, "0c 1d||"),
        ("train/cat train/dog val/cat dev/dog", "dev, val", {"skip": "dev/"}, "0c 1d||2c"),
        ("cat dog .", r"2\.png lie", {"skip": "2.png"}, "0c 1d||"),
        ("a/cat a/dog b/cat b/dog", "class_names=", PETS, "0c 1d 2c 3d||"),
        ("cat/a cat/b dog/a dog/b", "class_names=", PETS, "0c 1c 2d 3d||"),
        ("pets/cat pets/dog samples", "could hold them", {"skip": "samples"}, "0c 1d||"),
        ("images masks", "hardly classes", {"skip": "masks"}, "0||"),
        ("cat dog all/cat all/dog", "repeats the folders", {"skip": "all"}, "0c 1d||"),
        (
            "a/train/cat a/train/dog a/test/cat b/train/cat b/test/cat",
            "a, b",
            {"skip": "b"},
            "0c 1d||2c",
        ),
        ("bus/a train/a", "bus lies beside", {"class_names": ["bus", "train"]}, "0b 1t||"),
    ],
)
def test_a_doubt_stops_until_a_flag_settles_it(
    tmp_path, model, folders, message, options, expected
):
    with pytest.raises(circlet.DataError, match=message):
        circlet.load_data(filled(tmp_path, folders), model)
    assert contents(circlet.load_data(tmp_path, model, **options)) == expected


def test_a_copy_of_everything_counts_once(tmp_path, model):
    for root in (tmp_path, tmp_path / "chest_xray"):
        filled(root, "train/cat train/dog test/cat")
    (tmp_path / "train/cat/up").symlink_to(tmp_path)
    assert contents(circlet.load_data(tmp_path, model)) == "0c 1d||2c"


@pytest.mark.parametrize("name", ["a.jxl", "a.jpg", "clip.mp4", "../bird/a.npy"])
def test_what_may_be_a_sample_is_no_stray(tmp_path, model, name):
    (filled(tmp_path, "cat dog") / "bird").mkdir()
    (path := tmp_path / "cat" / name).write_bytes(b"\xff\x0a\0\0" * 9)
    with pytest.raises(circlet.DataError, match=path.name):
        circlet.load_data(tmp_path, model)
    assert contents(circlet.load_data(tmp_path, model, skip=path.name)) == "0c 1d||"


@pytest.mark.parametrize("name", ["a.avif", "a.HEIC", "a.pgm", "a.jp2", "a.tga"])
def test_more_formats_alone_and_without_a_suffix(tmp_path, model, name):
    pillow_heif.register_heif_opener()
    Image.fromarray(GREY).save(tmp_path / name, quality=100)
    np.testing.assert_allclose(
        circlet.load_data(tmp_path / name, model).train.x[0, ..., 0], GREY / 255, atol=2 / 255
    )
    (tmp_path / name).rename(tmp_path / "a")
    assert len(circlet.load_data(tmp_path, model).train.x) == 1


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(tmp_path, model, suffix, orientation):
    stored = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1], GREY.T, np.rot90(GREY)]
    stored += [GREY[::-1, ::-1].T, np.rot90(GREY, -1)]
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored[orientation - 1]).save(
        tmp_path / f"a.{suffix}", exif=exif, lossless=True
    )
    assert_close(circlet.load_data(tmp_path, model).train.x[0, ..., 0], GREY / 255)


def test_a_mistyped_exif_tag_does_not_hide_the_orientation(tmp_path, model):
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(GREY).save(tmp_path / "b.png", exif=b"Exif\0\0nonsense")
    assert_close(circlet.load_data(tmp_path, model).train.x[..., 0], np.array([GREY, GREY]) / 255)


@pytest.mark.parametrize(
    ("name", "dtype", "white", "scale"),
    [
        ("a.tiff", "i4", 255, None),
        ("a.tiff", "f4", 1, None),
        ("a.tiff", ">u2", 65535, None),
        ("a.pgm", "u2", 65535, None),
        ("a.tiff", "f4", 255, 1 / 255),
        ("a.tiff", "i4", 255 << 16, 1 / (255 << 16)),
        ("a.png", "u2", 4080, 257 / 4080),
        ("a.tiff", "u2", 255, 257 / 255),
    ],
)
def test_deep_pixels(tmp_path, model, name, dtype, white, scale):
    Image.fromarray((GREY * float(white) / 255).astype(dtype)).save(tmp_path / name)
    if scale:
        with pytest.raises(circlet.DataError, match=r"scale=\d+/WHITE"):
            circlet.load_data(tmp_path, model)
    assert_close(circlet.load_data(tmp_path, model, scale=scale).train.x[0, ..., 0], GREY / 255)


def test_the_pages_of_a_tiff_are_not_dropped(tmp_path, model):
    page = Image.fromarray(GREY)
    page.save(tmp_path / "a.tiff", save_all=True, append_images=[page])
    with pytest.raises(circlet.DataError, match="2 pages"):
        circlet.load_data(tmp_path, model)
