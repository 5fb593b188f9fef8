import json
from dataclasses import replace

import onnx
import pytest

import circlet
from circlet.ir import Card, InputCard, Scaling
from support import onnx_models
from support.circle_files import edited_file, trained
from support.command import run, run_json
from support.firmware import STRICT, call, require
from support.net import mlp, random_batch
from support.signatures import add_features_signature

NAMES = ("cat", "it's a dog", "éland")
SCALING = Scaling((0.1,), (1.0, 2.0, 3.0, 4.0, 5.0, 6.0), (2.0,))
CARD = Card((*NAMES, "d"), (InputCard(scaling=SCALING, columns=tuple("uvwxyz")),))


def reloaded(model, path, **options):
    circlet.save(model, path)
    return circlet.load(path, **options)


def onnx_file(folder, properties, x="x", y="y", name="model.onnx"):
    text = f"""(float[1, 3, 2, 5] {x}) => (float[1, 3] {y}) {{
        flat = Flatten({x})
        {y} = Gemm <transB = 1> (flat, w, b)
    }}"""
    proto = onnx_models.build(text, w=(3, 30), b=(3,))
    onnx.helper.set_model_props(proto, properties)
    return onnx_models.write(folder, proto, name)


def properties_in(path):
    return {each.key: each.value for each in onnx.load(path).metadata_props}


@pytest.mark.parametrize("suffix", ["tflite", "circle", "nnpackage", "zip"])
@pytest.mark.parametrize(
    "tool",
    [
        lambda model: trained(model).model,
        circlet.optimize,
        lambda model: circlet.quantize(model, random_batch(model.inputs, 4)),
        lambda model: circlet.replace_head(model, 4, keep=True),
    ],
)
def test_the_card_survives_tools_and_files(tool, suffix, tmp_path):
    model = reloaded(replace(mlp(), card=CARD), tmp_path / "a.tflite")
    assert reloaded(tool(model), tmp_path / f"b.{suffix}").card == CARD


def test_the_card_survives_a_skeleton(tmp_path):
    circlet.save(replace(mlp(), card=CARD), tmp_path / "a.tflite")
    run("strip", "a.tflite", "-o", "b.tflite", "--weights", "w.safetensors", cwd=tmp_path)
    bound = circlet.load(tmp_path / "b.tflite", tmp_path / "w.safetensors")
    assert reloaded(bound, tmp_path / "c.tflite").card == CARD


def test_each_signature_has_its_own_card(tmp_path):
    path = edited_file(mlp(), tmp_path / "a.tflite", add_features_signature)
    other = Card(inputs=(InputCard(scaling=Scaling((2.0,))),))
    for signature, card in (("scores", CARD), ("features", other)):
        circlet.save(replace(circlet.load(path, signature=signature), card=card), path)
    assert circlet.load(path, signature="scores").card == CARD
    assert circlet.load(path, signature="features").card == other


def test_the_names_of_the_release_are_read_and_move_into_the_card(tmp_path):
    model = circlet.load(onnx_file(tmp_path, {"circlet_class_names": json.dumps(NAMES)}))
    assert model.class_names == NAMES
    assert reloaded(model, tmp_path / "a.tflite").class_names == NAMES
    model = replace(model, card=model.card.with_input(0, InputCard(pixels=Scaling())))
    assert reloaded(model, tmp_path / "a.onnx").card == model.card
    assert list(properties_in(tmp_path / "a.onnx")) == ["circlet_card"]


def test_long_lists_of_names_are_read_as_json_and_else_refused(tmp_path):
    names = tuple(letter * (1 << 20) for letter in "abc")
    assert circlet.load(onnx_file(tmp_path, {"names": json.dumps(names)})).class_names == names
    with pytest.raises(circlet.UnsupportedError, match="not JSON; the limit"):
        circlet.load(onnx_file(tmp_path, {"names": str(names)}))


def test_a_newer_card_is_refused(tmp_path):
    with pytest.raises(circlet.UnsupportedError, match="version 2"):
        circlet.load(onnx_file(tmp_path, {"circlet_card": '{"version": 2}'}))


@pytest.mark.parametrize(
    ("old", "new"),
    [("}]", "]"), ('"std":[2.0]', '"std":[0]'), ("0.1", "NaN"), ('"cat"', "1"), ("scaling", "s")]
    + [("0.1", number) for number in ("0", "1e-320", "1e308", '"1"')]
    + [('"scaling"', f'{size},"scaling"') for size in ('"hop":-1', '"sample_rate":0.0')],
)
def test_a_damaged_card_is_left_aside_whole(old, new, tmp_path, caplog):
    model = circlet.load(onnx_file(tmp_path, {}))
    circlet.save(replace(model, card=CARD.with_class_names(NAMES)), tmp_path / "a.onnx")
    text = properties_in(tmp_path / "a.onnx")["circlet_card"].replace(old, new)
    assert circlet.load(onnx_file(tmp_path, {"circlet_card": text})).card == Card()
    assert "its card, which is damaged" in caplog.text


@pytest.mark.parametrize(
    ("key", "spell"),
    [
        ("names", lambda names: str(dict(enumerate(names)))),
        ("id2label", lambda names: json.dumps(dict(enumerate(names)))),
        ("label2id", lambda names: json.dumps({name: i for i, name in enumerate(names)})),
        ("labels", json.dumps),
        ("classes", lambda names: str(list(names))),
        ("labels", ",".join),
        ("class_names", "\n".join),
    ],
)
def test_names_in_properties_are_read_and_rewritten_alike(key, spell, tmp_path):
    path = onnx_file(tmp_path, {key: spell(NAMES), "licence": "MIT"})
    model, out = circlet.load(path), tmp_path / "out.onnx"
    assert model.class_names == NAMES
    circlet.save(model, out)
    assert out.read_bytes() == path.read_bytes()

    assert reloaded(circlet.replace_head(model, 3), out).class_names is None
    assert properties_in(out)[key] == spell(["0", "1", "2"])
    new = circlet.with_class_names(circlet.add_head(model, 2), ["a", "b"])
    assert reloaded(new, out).class_names == ("a", "b")
    assert (properties_in(out)[key], properties_in(out)["licence"]) == (spell(["a", "b"]), "MIT")

    converted = reloaded(model, tmp_path / "a.tflite")
    renamed = reloaded(circlet.with_class_names(converted, list("xyz")), tmp_path / "b.tflite")
    assert renamed.class_names == tuple("xyz")
    assert spell(list("xyz")).encode() in (tmp_path / "b.tflite").read_bytes()
    assert b"cat" not in (tmp_path / "b.tflite").read_bytes()


def test_whichever_form_was_edited_counts(tmp_path):
    model = circlet.load(onnx_file(tmp_path, {"labels": "a,b,c"}))
    circlet.save(circlet.with_class_names(model, ["cat", "y", "z"]), tmp_path / "a.onnx")
    stored = properties_in(tmp_path / "a.onnx")
    for key in stored:
        edited = stored | {key: stored[key].replace("cat", "lion")}
        assert circlet.load(onnx_file(tmp_path, edited)).class_names == ("lion", "y", "z")


def test_the_names_of_a_detectors_boxes_are_not_those_of_its_output(tmp_path, caplog):
    properties = {"task": "detect", "imgsz": "[2, 5]", "names": "{0: 'a', 1: 'b', 2: 'c'}"}
    card = circlet.load(onnx_file(tmp_path, properties)).card
    picture = InputCard(pixels=Scaling(std=(255.0,)), colour="rgb", resize="letterbox")
    assert card == Card(inputs=(picture,))
    assert not caplog.text


def test_an_input_of_any_size_gets_pictures_of_the_stated_one(tmp_path):
    from PIL import Image

    text = """(float[1, 3, h, w] x) => (float[1, 3] y) {
        pooled = GlobalAveragePool(x) y = Flatten(pooled) }"""
    proto = onnx_models.build(text)
    onnx.helper.set_model_props(proto, {"task": "classify", "imgsz": "[12, 20]"})
    model = circlet.load(onnx_models.write(tmp_path, proto))
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (50, 70), "red").save(tmp_path / "photos/a.png")
    data = circlet.load_data(tmp_path / "photos", model, label="none")
    assert data.parts[0].x.shape == (1, 3, 12, 20)


def test_the_image_properties_of_onnx(tmp_path):
    properties = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "Normalized_1_1"}
    model, out = circlet.load(onnx_file(tmp_path, properties)), tmp_path / "out.onnx"
    assert model.card.input(0) == InputCard(Scaling(mean=(127.5,), std=(127.5,)), colour="bgr")
    for scale, stated in ((1 / 255, "Normalized_0_1"), (0.5, None)):
        card = Card(inputs=(InputCard(Scaling((scale,)), colour="bgr"),))
        assert reloaded(replace(model, card=card), out).card == card
        assert properties_in(out).get("Image.NominalPixelRange") == stated


def test_the_files_beside_a_hugging_face_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {2: "c", 0: "a", 1: "b"}}))
    settings = {"do_normalize": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.2, 0.3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert circlet.load(onnx_file(tmp_path, {})).card == Card()

    (tmp_path / "onnx").mkdir()
    (tmp_path / "elsewhere").mkdir()
    model = circlet.load(onnx_file(tmp_path / "onnx", {}, "pixel_values", "logits"))
    pixels = Scaling((1 / 255,), (0.4, 0.5, 0.6), (0.2, 0.2, 0.3))
    assert model.card == Card(("a", "b", "c"), (InputCard(pixels),))
    assert reloaded(model, tmp_path / "elsewhere/copy.onnx").card == model.card
    new = reloaded(circlet.replace_head(model, 3), tmp_path / "new.onnx")
    assert new.card == model.card.with_class_names(None)


@pytest.mark.parametrize(("count", "is_kept"), [(1, True), (3, True), (5, False)])
def test_a_new_input_layout_changes_the_card(count, is_kept, tmp_path):
    scaling = Scaling(mean=(1.0,) * count)
    columns = tuple(f"{c}{h}{w}" for c in "rgb" for h in range(2) for w in range(5))
    model = circlet.load(onnx_file(tmp_path, {}))
    model = replace(model, card=Card(inputs=(InputCard(scaling=scaling, columns=columns),)))
    if not is_kept:
        with pytest.raises(circlet.SettingsError, match="leave out nhwc_inputs"):
            circlet.optimize(model, nhwc_inputs=True)
        return
    card = circlet.optimize(model, nhwc_inputs=True).card.input(0)
    assert card.columns[:4] == ("r00", "g00", "b00", "r01")
    assert card.scaling == scaling


@pytest.mark.slow
def test_inspect_shows_the_card(tmp_path):
    circlet.save(replace(mlp(), card=CARD), tmp_path / "a.tflite")
    shown = run("inspect", tmp_path / "a.tflite").stdout
    assert "Scaling of x0: scale 0.1; mean 1, 2, 3, 4, 5, 6; std 2" in shown
    assert "Columns of x0: u, v, w, x, y, z" in shown
    scaling = {"scale": [0.1], "mean": [1, 2, 3, 4, 5, 6], "std": [2]}
    inputs = [{"scaling": scaling, "columns": list("uvwxyz")}]
    assert run_json("inspect", tmp_path / "a.tflite")["card"]["inputs"] == inputs


def test_the_exported_header_holds_the_card_as_text(tmp_path):
    require("cc")
    names = ('"}; */ \\', "%s ??/ @name", "two\nlines", "é1")
    model = replace(mlp(last="SOFTMAX"), card=CARD.with_class_names(names))
    circlet.export_c(model, tmp_path, name="net")
    (tmp_path / "show.c").write_text(r"""
        #include <stdio.h>
        #include "net.h"
        const char *names[] = NET_CLASS_NAMES, *columns[] = NET_INPUT_COLUMN_NAMES;
        const float scale[] = NET_INPUT_RAW_SCALE, mean[] = NET_INPUT_RAW_MEAN,
            std[] = NET_INPUT_RAW_STD;
        int main(void) {
            int last = NET_INPUT_RAW_COUNT - 1;
            for (int i = 0; i < NET_CLASS_COUNT; i++) printf("%s|", names[i]);
            printf("%s|%g", columns[last], (double)((100 * scale[last] - mean[last]) / std[last]));
            return 0;
        }
    """)
    call(tmp_path, "cc", *STRICT.split(), "show.c", "-o", "show")
    assert call(tmp_path, "./show").split("|") == [*names, "z", "2"]
