import base64
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.formats.cards import metadata_tables
from circlet.formats.circle.card import source_records
from circlet.ir import InputCard, Scaling
from support.circle_files import edited_file, modernize, record, trained, unpack
from support.net import Net, cnn, random_batch
from support.oracles import assert_close, run_litert

# Packed by MediaPipe's own bindings: a picture with mean and std 127.5, and scores with labels in
# two languages, a calibration and a threshold; also a custom entry and a file of notes.
METADATA = base64.b64decode(
    "HAAAAE0wMDEUABwAGAAAAAAAFAAQAAwACAAEABQAAAAYAAAAIAAAAEAAAABEAAAATAAAAHwCAAAFAAAAMS41LjAAAAAB"
    "AAAABAAAADb///8AAAABBAAAAAkAAABub3Rlcy50eHQAAAADAAAATUlUAAcAAABzb21lb25lAAEAAAAcAAAAGAAQAAAA"
    "AAAMAAgAAAAAAAAAAAAAAAQAGAAAAAwAAAAwAAAAUAEAAAEAAAAEAAAAJP7//wgAAAAMAAAAAwAAAAECAwAFAAAAZXh0"
    "cmEAAAABAAAAGAAAAAAAEgAUABAADAAAAAAACAAAAAQAEgAAABAAAACgAAAA4AAAAOwAAAADAAAAaAAAADQAAAAQAAAA"
    "AAAKAAwACAAAAAcACgAAAAAAAAQEAAAADwAAAGNhbGlicmF0aW9uLnR4dADc////DAAAAAAAAAIMAAAAAgAAAGZyAAAG"
    "AAAAZnIudHh0AAAMABAADAAAAAsABAAMAAAADAAAAAAAAAIMAAAAAgAAAGVuAAAKAAAAbGFiZWxzLnR4dAAAAgAAACgA"
    "AAAMAAAACAAKAAkABAAIAAAADAAAAAADBgAIAAQABgAAAAAAAD5I////CAAAAAAAAAJU////AACAPgAAAAEJAAAAT2Yg"
    "NCBwZXRzAAAABgAAAHNjb3JlcwAAAQAAABQAAAAQABQAEAAAAAAADAAIAAQAEAAAABAAAAAoAAAAVAAAAIQAAACU////"
    "CAAAAAwAAAABAAAAAACAvwEAAAAAAIA/AQAAAAQAAADM////CAAAAAAAAAHE////CAAAAAwAAAABAAAAAAD/QgEAAAAA"
    "AP9C9P///xAAAAAAAAACCAAMAAsABAAIAAAAEAAAAAAAAAEIAAwACAAEAAgAAAAGAAAABQAAAAUAAABpbWFnZQAAAAQA"
    "AABwZXRzAAAAAA=="
)
PETS = ("cat", "dog", "guinea pig", "éland")
FILES = {
    "labels.txt": "\n".join(PETS).encode() + b"\n",
    "fr.txt": b"chat\nchien\ncobaye\neland\n",
    "calibration.txt": b"1,1,0\n" * 4,
    "notes.txt": b"notes",
    "unlisted.bin": b"\0\1",
}
SIGNED = Scaling(mean=(127.5,), std=(127.5,))


def described(folder, model=None, files=FILES, method=zipfile.ZIP_STORED, edit=None, **entries):
    def add(root):
        if edit:
            edit(root)
        root.metadata = []
        for name, payload in ({"TFLITE_METADATA": METADATA} | entries).items():
            root.buffers.append(record("Buffer", data=list(payload)))
            root.metadata.append(record("Metadata", name=name, buffer=len(root.buffers) - 1))

    path = edited_file(model or cnn(), folder / "model.tflite", add)
    with zipfile.ZipFile(path, "a", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def saved(model, folder, name="out.tflite"):
    circlet.save(model, folder / name)
    return folder / name


def files_in(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def entries_in(path):
    root = unpack(path)
    return {e.name.decode(): bytes(root.buffers[e.buffer].data) for e in root.metadata or ()}


def tables_in(path):
    return metadata_tables.unpack(entries_in(path)["TFLITE_METADATA"])


def with_pixels(model, pixels):
    return replace(model, card=model.card.with_input(0, InputCard(pixels=pixels, colour="rgb")))


def with_byte_input(dtype, scale, zero_point):
    net = Net()
    x = net.input(1, 6, 5, 3)
    x.dtype = np.dtype(dtype)
    x.quantization = circlet.ir.Quantization(np.float32([scale]), np.int64([zero_point]))
    return net.model(net.dense(net.reshape(net.op("DEQUANTIZE", x), 1, 90), 4))


def test_labels_and_pixels_are_read_and_a_plain_save_changes_nothing(tmp_path):
    path = described(tmp_path)
    model = circlet.load(path)
    assert model.class_names == PETS
    assert model.card.inputs == (InputCard(pixels=SIGNED, colour="rgb"),)
    assert saved(model, tmp_path).read_bytes() == path.read_bytes()
    tuned = saved(trained(model).model, tmp_path)
    assert (files_in(tuned), entries_in(tuned)) == (FILES, {"TFLITE_METADATA": METADATA})


def test_a_uint8_input_gets_the_pictures_own_bytes_whatever_the_mean_says(tmp_path):
    pixels = (
        circlet.load(described(tmp_path, with_byte_input("uint8", 0.02, 7))).card.input(0).pixels
    )
    real = (np.arange(256) * pixels.scale[0] - pixels.mean[0]) / pixels.std[0]
    assert np.array_equal(np.rint(real / 0.02) + 7, np.arange(256))


@pytest.mark.parametrize(("scale", "pixels"), [(1 / 127.5, SIGNED), (1.0, None)])
def test_an_int8_input_is_normalized_if_its_range_agrees(scale, pixels, tmp_path):
    model = circlet.load(described(tmp_path, with_byte_input("int8", scale, 0)))
    assert model.card.input(0).pixels == pixels


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\nc d\r\ne\r\n\r\n \r\n", ("a", "b", "c d", "e")),
        (b"a \rb\r\tc\rd", ("a", "b", "c", "d")),
        (b"crane\nb\ncrane\nd, e\n", ("crane", "b", "crane", "d, e")),
        (b"\nb\n\nd\n", ("0", "b", "2", "d")),
        (b"0\n1\n2\n3\n", None),
    ],
)
def test_label_files_as_people_save_them(content, names, tmp_path, caplog):
    assert circlet.load(described(tmp_path, files={"labels.txt": content})).class_names == names
    assert not caplog.text


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"labels.txt": b"a\nb\nc\n\n"}, "3 names in 'labels.txt', which do not fit its 4"),
        ({"labels.txt": "é\nb\nc\nd".encode("cp1252")}, "not UTF-8"),
        ({"other.txt": b""}, "does not hold"),
        ({"labels.txt": b"\n" * (20 << 20)}, "too large"),
    ],
)
def test_unusable_labels_are_left_aside(files, cause, tmp_path, caplog):
    model = circlet.load(described(tmp_path, files=files, method=zipfile.ZIP_DEFLATED))
    assert (model.class_names, model.card.input(0).pixels) == (None, SIGNED)
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("method", "size"), [(zipfile.ZIP_BZIP2, 100), (zipfile.ZIP_DEFLATED, 20 << 20)]
)
def test_a_rewrite_keeps_the_appended_files_that_it_does_not_read(method, size, tmp_path):
    path = described(tmp_path)
    with zipfile.ZipFile(path, "a", method) as archive:
        archive.writestr("first.bin", b"1" * size)
        archive.writestr("between.txt", b"between", zipfile.ZIP_STORED)
        archive.writestr("last.bin", b"2" * size)
    model = circlet.with_class_names(circlet.load(path), list("abcd"))
    expected = files_in(path) | {"labels.txt": b"a\nb\nc\nd\n"}
    del expected["fr.txt"]
    assert files_in(saved(model, tmp_path)) == expected


def test_a_file_that_is_too_new_to_rewrite_still_gets_its_card(tmp_path):
    path = described(tmp_path, edit=modernize, note=b"kept")
    x = random_batch(circlet.load(path).inputs, 2)
    for names in ("abcd", "wxyz"):
        model = circlet.with_class_names(trained(circlet.load(path)).model, list(names))
        model = with_pixels(model, Scaling(std=(255.0,)))
        path = saved(model, tmp_path)
        assert circlet.load(path).card == model.card
        assert files_in(path)["labels.txt"].decode().split() == list(names)
        assert sorted(entries_in(path)) == ["TFLITE_METADATA", "circlet_card", "note"]
        assert (len(unpack(path).metadata), entries_in(path)["note"]) == (3, b"kept")
        assert_close(run_litert(path, x)[0], circlet.Session(model).run(*x)[0])
    with pytest.raises(circlet.UnsupportedError, match="SoftmaxOptions"):
        saved(circlet.replace_head(circlet.load(path), 3), tmp_path)


def test_metadata_that_cannot_be_kept_true_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(
            metadata_tables.SCHEMA, "Model", metadata_tables.SCHEMA["Model"] | {"new": "I"}
        )
        newer = metadata_tables.pack(metadata_tables.unpack(METADATA) | {"new": 1})
    path = described(tmp_path, TFLITE_METADATA=newer)
    assert (
        entries_in(saved(trained(circlet.load(path)).model, tmp_path))["TFLITE_METADATA"] == newer
    )
    with pytest.raises(circlet.UnsupportedError, match="newer than Circlet knows"):
        saved(circlet.replace_head(circlet.load(path), 3), tmp_path)
    monkeypatch.setattr("circlet.formats.circle.card.LARGEST_METADATA", len(newer) - 1)
    with pytest.raises(circlet.UnsupportedError, match="the limit is"):
        circlet.load(path)


def test_a_repeated_name_may_stay_but_labels_no_data(tmp_path):
    model = circlet.load(described(tmp_path, files={"labels.txt": b"crane\nb\ncrane\nd\n"}))
    grown = circlet.replace_head(model, 5, keep=True)
    named = circlet.with_class_names(grown, [*model.class_names, "e"])
    assert circlet.load(saved(named, tmp_path)).class_names == ("crane", "b", "crane", "d", "e")
    with pytest.raises(circlet.SettingsError, match="not all different"):
        circlet.with_class_names(grown, [*model.class_names, "b"])
    np.savez(tmp_path / "data.npz", x=np.zeros((2, 6, 5, 3), "f"), y=["b", "crane"])
    with pytest.raises(circlet.DataError, match="any of the model's classes 0, 2"):
        circlet.load_data(tmp_path / "data.npz", model)


@pytest.mark.parametrize(
    ("change", "names", "lines"),
    [
        (lambda model: circlet.replace_head(model, 2), ("ä", "b"), "ä\nb\n"),
        (lambda model: circlet.replace_head(model, 4), None, "0\n1\n2\n3\n"),
        (lambda model: circlet.replace_head(model, 1), ("no", "yes"), "yes\n"),
        (lambda model: circlet.replace_head(model, 2), ("a\nb", "c"), "a b\nc\n"),
        (
            lambda model: circlet.replace_head(model, 5, True),
            (*PETS, "4"),
            "\n".join(PETS) + "\n4\n",
        ),
        (lambda model: circlet.add_head(model, 3), ("a", "b", "c"), "a\nb\nc\n"),
    ],
)
def test_a_new_head_leaves_nothing_stale(change, names, lines, tmp_path):
    model = circlet.with_class_names(change(circlet.load(described(tmp_path))), names)
    path = saved(model, tmp_path)
    kept = {name: FILES[name] for name in ("notes.txt", "unlisted.bin")}
    assert files_in(path) == {"labels.txt": lines.encode(), **kept}
    tables, old = tables_in(path), metadata_tables.unpack(METADATA)
    (output,) = tables["subgraphs"][0]["outputs"]
    assert output["files"] == [{"name": "labels.txt", "type": 2, "locale": "en"}]
    assert 2 not in [unit["type"] for unit in output.get("units", ())]
    assert tables["subgraphs"][0]["inputs"] == old["subgraphs"][0]["inputs"]
    assert tables | {"subgraphs": None} == old | {"subgraphs": None}
    assert circlet.load(path).card == model.card


def test_a_new_head_for_the_same_classes_loses_only_the_calibration(tmp_path):
    model = circlet.replace_head(circlet.load(described(tmp_path)), 4)
    path = saved(circlet.with_class_names(model, PETS), tmp_path)
    assert FILES.keys() - files_in(path).keys() == {"calibration.txt"}
    (graph,) = tables_in(path)["subgraphs"]
    assert graph["outputs"][0]["units"] == [{"type": 3, "options": {"threshold": 0.125}}]
    assert graph["custom"] == [{"name": "extra", "data": b"\1\2\3"}]


def test_new_names_lose_only_the_translations(tmp_path):
    path = saved(
        circlet.with_class_names(circlet.load(described(tmp_path)), list("abcd")), tmp_path
    )
    assert FILES.keys() - files_in(path).keys() == {"fr.txt"}
    assert files_in(path)["labels.txt"] == b"a\nb\nc\nd\n"


@pytest.mark.parametrize(
    ("pixels", "options", "stats", "warns"),
    [
        (Scaling(scale=(1 / 255,)), ([0], [255]), ([1], [0]), False),
        (
            Scaling((0.5,), (0, 5, 10), (2.5,)),
            ([0, 10, 20], [5] * 3),
            ([51, 49, 47], [0, -2, -4]),
            True,
        ),
    ],
)
def test_new_pixels_are_written_back(pixels, options, stats, warns, tmp_path, caplog):
    path = saved(with_pixels(circlet.load(described(tmp_path)), pixels), tmp_path)
    (image,) = tables_in(path)["subgraphs"][0]["inputs"]
    assert [tuple(unit["options"].values()) for unit in image["units"]] == [options]
    assert (image["stats"]["max"], image["stats"]["min"]) == stats
    assert ("MediaPipe cannot feed" in caplog.text) == warns
    assert (circlet.load(path).card.input(0).pixels, files_in(path)) == (pixels, FILES)


def test_quantizing_and_converting_keep_it_all(tmp_path):
    model = circlet.load(described(tmp_path))
    small = circlet.quantize(model, random_batch(model.inputs, 8))
    path = saved(circlet.load(saved(small, tmp_path, "between.circle")), tmp_path)
    assert (files_in(path), entries_in(path)["TFLITE_METADATA"]) == (FILES, METADATA)
    assert circlet.load(path).card == model.card


def test_labels_that_another_tool_changed_count(tmp_path):
    model = circlet.with_class_names(circlet.load(described(tmp_path)), list("abcd"))
    entries = entries_in(saved(with_pixels(model, Scaling(scale=(0.5,))), tmp_path))
    card = circlet.load(described(tmp_path, files={"labels.txt": b"w\nx\ny\nz"}, **entries)).card
    assert (card.class_names, card.input(0).pixels) == (tuple("wxyz"), Scaling(scale=(0.5,)))


def test_labels_that_the_release_left_stale_yield_and_are_mended_by_training(tmp_path):
    path = described(tmp_path, circlet_class_names=b'["a", "b", "c", "d"]')
    model = circlet.load(path)
    assert model.class_names == tuple("abcd")
    assert saved(model, tmp_path).read_bytes() == path.read_bytes()
    tuned = saved(trained(model).model, tmp_path)
    assert files_in(tuned)["labels.txt"] == b"a\nb\nc\nd\n"
    assert "circlet_class_names" not in entries_in(tuned)
    assert circlet.load(tuned).card == model.card


def test_a_picture_classifier_gains_metadata_while_mediapipe_can_use_it(tmp_path):
    model = with_pixels(circlet.with_class_names(cnn(), PETS), SIGNED)
    path, x = saved(model, tmp_path, "float.tflite"), random_batch(model.inputs, 8)
    assert files_in(path) == {"labels.txt": FILES["labels.txt"]}
    (image,) = tables_in(path)["subgraphs"][0]["inputs"]
    assert image["units"] == [{"type": 1, "options": {"mean": [127.5], "std": [127.5]}}]
    assert_close(run_litert(path, x)[0], circlet.Session(model).run(*x)[0])

    assert tables_in(saved(circlet.quantize(circlet.load(path), x, float_io=True), tmp_path))
    small = saved(circlet.quantize(circlet.load(path), x), tmp_path)
    assert circlet.load(small).inputs[0].dtype == np.int8
    assert (list(entries_in(small)), zipfile.is_zipfile(small)) == (["circlet_card"], False)
    assert circlet.load(small).card == model.card

    by_channel = with_pixels(model, Scaling(mean=(1.0, 2.0, 3.0)))
    assert list(entries_in(saved(by_channel, tmp_path))) == ["circlet_card"]


@pytest.mark.parametrize(("name", "spell"), [("metadata.json", json.dumps), ("temp_meta.txt", str)])
def test_the_file_of_ultralytics(name, spell, tmp_path):
    values = {"task": "classify", "imgsz": [6, 5], "names": dict(enumerate(PETS)), "stride": 1}
    path = saved(cnn(), tmp_path, "yolo.tflite")
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, spell(values))
    model = circlet.load(path)
    assert (model.class_names, model.card.input(0).pixels) == (PETS, Scaling(std=(255.0,)))
    new = saved(circlet.with_class_names(circlet.replace_head(model, 2), ["a", "b"]), tmp_path)
    first = next(iter(files_in(new).items()))
    assert first == (name, spell(values | {"names": {0: "a", 1: "b"}}).encode())


@pytest.mark.slow
def test_damage_anywhere_in_the_metadata_or_archive_is_survived(tmp_path, caplog):
    path = described(tmp_path)
    content, rng = path.read_bytes(), np.random.default_rng(0)
    start = content.index(METADATA)
    places = [*range(start, start + len(METADATA)), *range(content.index(b"PK\3\4"), len(content))]
    for _ in range(150):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.choice(places, 2)] = rng.integers(256, size=2)
        path.write_bytes(damaged.tobytes())
        model = circlet.with_class_names(circlet.load(path), list("abcd"))
        if metadata_tables.NEWER not in (source_records(model).metadata([]) or {}):
            assert circlet.load(saved(model, tmp_path)).class_names == tuple("abcd")
    assert "Model Metadata, which is damaged" in caplog.text


@pytest.mark.parametrize(
    ("name", "count", "last", "middle"),
    [
        ("mobilenet_float", 1001, "toilet tissue", 127.5),
        ("mobilenet_uint8", 1001, "toilet tissue", 128),
        ("deeplab_float", 21, "tv", 127.5),
    ],
)
def test_published_models(name, count, last, middle, corpus):
    card = circlet.load(corpus / "wild" / f"{name}.tflite").card
    assert (len(card.class_names), card.class_names[-1]) == (count, last)
    assert card.input(0).pixels == Scaling(mean=(middle,), std=(middle,))
