"""Circle+ settings and nnpackages."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import circlet
from circlet.analysis.layers import with_graph
from circlet.formats.one import circle_plus
from circlet.formats.one.circle_plus import stored_settings
from circlet.ir import StoredSettings, Tensor
from circlet.ops.tracing import make_node
from support.command import run, run_json
from support.net import cnn, labelled

EXPORTED_BY_ONERT = bytes.fromhex(
    "24000000 43545230 00001a00 1c000000 07000800 0c000900 0a001000 00001400"
    "0b001800 1a000000 00000001 02010201 28000000 18000000 04000000 04000000"
    "01000000 01000000 04000600 04000000 00000600 08000400 06000000 0ad7233c"
)
SETTINGS = {
    "optimizer": {
        "type": "adam",
        "args": {"learningRate": 0.02, "beta1": 0.8, "beta2": 0.99, "epsilon": 1e-05},
    },
    "loss": {
        "type": "sparse categorical crossentropy",
        "args": {"fromLogits": False, "reduction": "sum"},
        "reduction": "sum",
    },
    "batchSize": 5,
    "fineTuning": 3,
}


def through_a_file(model, path):
    circlet.save(model, path)
    return circlet.load(path)


def test_reads_onerts_payload_and_refuses_it_cut_short():
    assert circle_plus.decode_table(EXPORTED_BY_ONERT) == StoredSettings(
        "adam", "cross_entropy", 0.01, reduction="sum", batch_size=4, trainable_ops=(1,)
    )
    for length in range(len(EXPORTED_BY_ONERT)):
        with pytest.raises(circlet.ModelError, match=r"Circle\+"):
            circle_plus.decode_table(EXPORTED_BY_ONERT[:length])


def test_stored_settings_apply_and_arguments_override_them_one_by_one(tmp_path):
    model = through_a_file(circlet.configure(cnn(), SETTINGS), tmp_path / "a.circle")
    assert circlet.configuration(model) == SETTINGS
    stored = circlet.Trainer(model)
    explicit = circlet.Trainer(
        cnn(),
        optimizer=circlet.Adam(0.02, 0.8, 0.99, 1e-5),
        batch_size=5,
        reduction="sum",
        trainable="last:1",
    )
    assert stored.fit(*labelled(model, 12), 2) == explicit.fit(*labelled(model, 12), 2)

    settings = circlet.Trainer(model, batch_size=9, optimizer="sgd").settings
    assert settings == replace(stored.settings, batch_size=9, optimizer=circlet.SGD(0.02))
    assert [settings.sources[k] for k in ("batch_size", "lr", "seed")] == [
        "argument",
        "model",
        "default",
    ]
    assert circlet.configuration(through_a_file(stored.model, tmp_path / "b.tflite")) == SETTINGS


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (
            {"optimizer": {"type": "StocasticGradientDescent", "args": {"learning_rate": 1}}},
            {"optimizer": "sgd", "learning_rate": 1},
        ),
        (
            {"optimizer": {"type": "ADAM", "args": {"beta_1": 0.5, "beta_2": 0}}},
            {"beta1": 0.5, "beta2": 0.999},
        ),
        (
            {"loss": {"type": "SparseCCE", "args": {"from_logits": True}}},
            {"loss": "sparse_cross_entropy", "from_logits": True},
        ),
        (
            {
                "loss": {
                    "type": "CategoricalCrossentropy",
                    "args": {"reduction": "SumOverBatchSize"},
                }
            },
            {"loss": "cross_entropy", "reduction": "mean"},
        ),
        (
            {"loss": {"type": "Mean Squared Error", "args": {"reduction": "sum"}}},
            {"loss": "mse", "reduction": "sum"},
        ),
        (
            {
                "loss": {
                    "type": "cce",
                    "reduction": "sum",
                    "args": {"reduction": "sum over batch size"},
                }
            },
            {"reduction": "sum"},
        ),
        ({"fineTuning": 0}, {"trainable_ops": tuple(range(7))}),
        ({"fineTuning": -1}, {"trainable_ops": ()}),
        ({"fineTuning": None, "train": "last2"}, {"trainable_ops": (5, 6)}),
        ({"fineTuning": None, "trainable": "all"}, {"trainable_ops": tuple(range(7))}),
        ({"fineTuning": None, "trainableOps": [5, 0]}, {"trainable_ops": (0, 5)}),
        ({"epochs": 7}, {"epochs": 7}),
    ],
)
def test_spellings(change, expected, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(SETTINGS | change), encoding="utf-8-sig")
    model = through_a_file(circlet.configure(cnn(), tmp_path / "a.json"), tmp_path / "a.circle")
    assert {name: getattr(stored_settings(model), name) for name in expected} == expected
    assert stored_settings(
        circlet.configure(cnn(), circlet.configuration(model))
    ) == stored_settings(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": {"type": "adam", "args": {"learningRat": 1}}}, "no key 'learningRat'"),
        ({"optimizer": {"type": "adam", "args": {"beta1": 1.5}}}, "beta1 must be"),
        ({"optimizer": {"type": "rmsprop"}}, "choose from 'sgd'"),
        ({"loss": "mse"}, "must be an object"),
        ({"loss": None}, "'loss' is missing"),
        ({"batchSize": "8"}, "whole number"),
        ({"fineTuning": 8}, "from -1 to 7"),
        ({"train": "all"}, "give one"),
    ],
)
def test_bad_json(change, message):
    with pytest.raises(circlet.SettingsError, match=message):
        circlet.configure(cnn(), SETTINGS | change)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw"},
        {"optimizer": circlet.SGD(1, 0.5)},
        {"loss": "mae"},
        {"trainable": "bias"},
    ],
)
def test_what_circle_plus_cannot_hold_is_refused(settings):
    with pytest.raises(circlet.SettingsError, match=r"Circle\+"):
        circlet.configure(cnn(), **settings)


def test_a_stored_list_that_trains_nothing_must_be_overridden():
    model = circlet.configure(cnn(), SETTINGS | {"fineTuning": -1})
    with pytest.raises(circlet.SettingsError, match="nothing would train"):
        circlet.Trainer(model)
    assert len(circlet.Trainer(model, trainable="all").get_weights()) == 6


@pytest.mark.parametrize(
    ("listed", "expected"), [([0, 5], (1, 7)), ([3, 4, 5, 6], (4, 5, 6, 7, 8))]
)
def test_the_list_follows_renumbered_operators(listed, expected, tmp_path):
    model = through_a_file(circlet.configure(cnn(), trainable=listed), tmp_path / "a.circle")
    nodes = list(model.graph.nodes)
    for position in (5, 0):
        x, *rest = nodes[position].inputs
        added = make_node("RELU", [x], [Tensor(f"added{position}", x.shape)])
        nodes[position : position + 1] = (
            added,
            replace(nodes[position], inputs=(added.output, *rest)),
        )
    rewritten = with_graph(model, replace(model.graph, nodes=tuple(nodes)))
    saved = through_a_file(circlet.replace_head(rewritten, 3), tmp_path / "b.circle")
    assert stored_settings(saved).trainable_ops == expected
    assert list(circlet.Trainer(saved).get_weights()) == list(circlet.Trainer(model).get_weights())


@pytest.mark.slow
def test_the_commands_store_show_and_use_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circlet.save(cnn(), "plain.circle")
    (tmp_path / "a.json").write_text(json.dumps(SETTINGS | {"epochs": 2}))
    assert "no training settings" in run("config", "plain.circle").stdout
    run("config", "plain.circle", "a.json", status=2)
    run("config", "plain.circle", "a.json", "-o", "plus.circle")
    assert run_json("config", "plus.circle") == SETTINGS | {"epochs": 2}

    x, y = labelled(cnn(), 10)
    np.savez("data.npz", x=x, y=y)
    report = run_json(
        "train", "plus.circle", "data.npz", "-o", "out.circle", "--lr", 0.5, "--no-keep-best"
    )
    assert len(report["history"]["loss"]) == 2
    assert report["settings"]["lr"] == {"value": 0.5, "from": "argument"}
    assert report["settings"]["beta1"] == {"value": 0.8, "from": "model"}


def package_members(tmp_path, **manifest):
    circlet.save(cnn(), tmp_path / "inner.tflite")
    manifest = {
        "models": ["m/a.tflite"],
        "model-types": ["tflite"],
        "configs": ["c.cfg"],
    } | manifest
    return {
        "metadata/MANIFEST": json.dumps(manifest).encode(),
        "metadata/c.cfg": b"BACKENDS=cpu",
        "m/a.tflite": (tmp_path / "inner.tflite").read_bytes(),
    }


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("top", ["", "package/"])
def test_an_nnpackage_keeps_its_other_files(top, tmp_path):
    members = package_members(tmp_path)
    model = circlet.load(zipped(tmp_path / "a.zip", {top + k: v for k, v in members.items()}))
    circlet.save(model, tmp_path / "b.nnpackage")
    circlet.save(circlet.replace_head(model, 9), tmp_path / "b.nnpackage")
    assert through_a_file(circlet.load(tmp_path / "b.nnpackage"), tmp_path / "c.zip").outputs[
        0
    ].shape == (1, 9)
    with zipfile.ZipFile(tmp_path / "c.zip") as archive:
        assert set(archive.namelist()) == set(members)
        assert archive.read("metadata/c.cfg") == b"BACKENDS=cpu"
        assert json.loads(archive.read("metadata/MANIFEST")) == json.loads(
            members["metadata/MANIFEST"]
        )


@pytest.mark.parametrize(
    ("manifest", "extra", "message"),
    [
        ({}, {"../evil": b""}, "outside the package"),
        ({}, {"/tmp/evil": b""}, "outside the package"),
        ({}, {"a\\..\\..\\evil": b""}, "outside the package"),
        ({"models": ["../inner.tflite"]}, {}, "outside the package"),
        ({"models": ["absent.circle"]}, {}, "lacks the model"),
        ({"models": []}, {}, "lists no models"),
        ({"model-connect": [{}]}, {}, "several models"),
        ({}, {"metadata/MANIFEST": b"{"}, "not valid JSON"),
    ],
)
def test_bad_packages(manifest, extra, message, tmp_path):
    with pytest.raises(circlet.ModelError, match=message):
        circlet.load(zipped(tmp_path / "a.zip", package_members(tmp_path, **manifest) | extra))


def test_a_link_may_not_leave_a_package(tmp_path):
    circlet.save(cnn(), tmp_path / "a.nnpackage")
    inner = tmp_path / "a.nnpackage/model.circle"
    inner.symlink_to(inner.rename(tmp_path / "outside.circle"))
    with pytest.raises(circlet.ModelError, match="outside the package"):
        circlet.load(tmp_path / "a.nnpackage")


@pytest.mark.parametrize("size", [0, None])
def test_a_batch_size_of_0_or_none_gets_the_default(size):
    model = circlet.configure(cnn(), SETTINGS | {"batchSize": size})
    assert circlet.Trainer(model).settings.batch_size == 32


@pytest.mark.parametrize("adam", [circlet.Adam(beta2=0.99999999), circlet.Adam(lr=1e-50)])
def test_numbers_are_checked_as_float32(adam):
    with pytest.raises(circlet.SettingsError, match=r"float32, and then beta2|rate of 0"):
        circlet.configure(cnn(), optimizer=adam, loss="mse")


def test_a_loop_of_links_in_a_package_is_named(tmp_path):
    circlet.save(cnn(), tmp_path / "a.nnpackage")
    (tmp_path / "a.nnpackage/loop").symlink_to("loop")
    with pytest.raises(circlet.ModelError, match="'loop' is a loop of links"):
        circlet.load(tmp_path / "a.nnpackage")


def test_leftovers_of_interrupted_writes_are_not_carried_over(tmp_path):
    circlet.save(cnn(), tmp_path / "a.nnpackage")
    for name in (".model.circle.0a1b2c3d.partial", "metadata/.MANIFEST.0a1b2c3d.partial", ".keep"):
        (tmp_path / "a.nnpackage" / name).write_text("x")
    circlet.save(circlet.load(tmp_path / "a.nnpackage"), tmp_path / "b.zip")
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        assert sorted(archive.namelist()) == [".keep", "metadata/MANIFEST", "model.circle"]
