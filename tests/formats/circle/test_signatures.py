"""Files with several subgraphs: signatures and StableHLO composites."""

import numpy as np
import pytest

import circlet
from circlet.formats.circle import schema
from circlet.ir import constant
from circlet.ir.storage import real_values
from support.cases.basic import behind_dequantize, quantized
from support.circle_files import edited_file, record, trained, unpack
from support.command import run, run_json
from support.net import Net, mlp, random_batch
from support.oracles import assert_close, assert_same_weights, run_litert
from support.signatures import (
    X,
    add_code,
    add_features_signature,
    caller,
    expected_outputs,
    nest,
    run_signature,
    signature,
)


@pytest.fixture
def two_signatures(tmp_path):
    return edited_file(mlp(), tmp_path / "two.tflite", add_features_signature)


def test_a_signature_is_chosen_by_its_key(two_signatures, caplog):
    for key in ("scores", "features"):
        model = circlet.load(two_signatures, signature=key)
        assert_close(circlet.Session(model).run(X)[0], run_signature(two_signatures, key))
    assert not caplog.messages
    assert circlet.load(two_signatures).outputs[0].shape == (1, 4)
    assert "using 'scores'" in caplog.text
    with pytest.raises(
        circlet.SettingsError, match="no signature 'x'; it has 'scores', 'features'"
    ):
        circlet.load(two_signatures, signature="x")


@pytest.mark.parametrize("key", ["scores", "features"])
@pytest.mark.parametrize("rewritten", [False, True])
def test_training_one_signature_updates_the_others(two_signatures, key, rewritten, tmp_path):
    trainer = trained(circlet.load(two_signatures, signature=key))
    weights = list(trainer.get_weights().values())
    weights += [tensor.data for tensor in mlp().parameters.values()][len(weights) :]
    path = tmp_path / "out.tflite"
    if rewritten:
        circlet.save(trainer.model, tmp_path / "out.circle")
        circlet.save(circlet.load(tmp_path / "out.circle", signature=key), path)
    else:
        circlet.save(trainer.model, path)
        patched = two_signatures.read_bytes()
        for old, new in zip(mlp().parameters.values(), weights, strict=True):
            patched = patched.replace(old.data.tobytes(), new.tobytes())
        assert path.read_bytes() == patched
    for other, expected in expected_outputs(weights).items():
        assert_close(run_signature(path, other), expected)


@pytest.mark.parametrize("suffix", [".tflite", ".circle"])
def test_shared_int8_weights_get_their_new_scales_too(suffix, tmp_path):
    net = Net()
    weights = behind_dequantize(net, quantized(net, (5, 6)))
    model = net.model(net.dense(net.op("FULLY_CONNECTED", net.input(1, 6), weights, None), 2))
    path = edited_file(model, tmp_path / "a.tflite", add_features_signature)
    trainer = trained(circlet.load(path, signature="scores"), lr=1.0)
    circlet.save(trainer.model, tmp_path / f"b{suffix}")
    circlet.save(circlet.load(tmp_path / f"b{suffix}"), path)
    stored = real_values(next(iter(circlet.load(path).parameters.values())))
    assert_close(stored, next(iter(trainer.get_weights().values())), 1.01 / 254)
    assert_close(run_signature(path, "features"), X @ stored.T)


def test_a_new_head_leaves_the_other_signature_its_own(two_signatures, tmp_path):
    trainer = trained(circlet.replace_head(circlet.load(two_signatures, signature="scores"), 7))
    circlet.save(trainer.model, tmp_path / "a.tflite")
    for key, expected in expected_outputs(trainer.get_weights().values()).items():
        assert_close(run_signature(tmp_path / "a.tflite", key), expected)


@pytest.mark.parametrize("same_names", [True, False])
def test_merged_biases_are_told_apart_by_their_layers(same_names, tmp_path):
    def edit(root):
        biases = [t for t in root.subgraphs[0].tensors if t.name in (b"c1", b"c3")]
        biases[1].buffer = biases[0].buffer
        add_features_signature(root)
        for tensor in root.subgraphs[1].tensors if same_names else ():
            tensor.name = tensor.name.removeprefix(b"features/")

    path = edited_file(mlp(outputs=9), tmp_path / "a.tflite", edit)
    trainer = trained(circlet.load(path, signature="scores"))
    circlet.save(trainer.model, path)
    for key, expected in expected_outputs(trainer.get_weights().values()).items():
        assert_close(run_signature(path, key), expected)


def with_merged_gains(path, layers_between):
    """Three equal gains in one buffer, and a second signature in which they have other names."""
    net = Net()
    x, gain = net.dense(net.input(1, 6), 6), np.linspace(0.5, 1.5, 6, dtype=np.float32)
    for number in range(3):
        x = net.op("MUL", x, constant(gain, name=f"gain{number}"))
        x = net.dense(x, 6) if layers_between else net.op("TANH", x)

    def edit(root):
        gains = [t for t in root.subgraphs[0].tensors if t.name.startswith(b"gain")]
        gains[1].buffer = gains[2].buffer = gains[0].buffer
        add_features_signature(root)
        root.subgraphs[1].operators = root.subgraphs[0].operators
        root.subgraphs[1].outputs = root.subgraphs[0].outputs
        root.signatureDefs[1] = signature("features", root, 1)

    model = circlet.load(edited_file(net.model(x), path, edit), signature="scores")
    trainer = circlet.Trainer(model, trainable="gain*", loss="mse", optimizer=circlet.SGD(0.1))
    trainer.step(X, X)
    return trainer.model


def test_merged_gains_are_told_apart_by_the_layers_around_them(tmp_path):
    model = with_merged_gains(tmp_path / "a.tflite", layers_between=True)
    circlet.save(model, tmp_path / "b.tflite")
    scores = run_signature(tmp_path / "b.tflite", "scores")
    assert not np.allclose(scores, run_signature(tmp_path / "a.tflite", "scores"))
    assert_close(run_signature(tmp_path / "b.tflite", "features"), scores)


def test_merged_gains_that_nothing_tells_apart_are_not_saved_stale(tmp_path):
    model = with_merged_gains(tmp_path / "a.tflite", layers_between=False)
    with pytest.raises(circlet.UnsupportedError, match="nothing tells which of them it is"):
        circlet.save(model, tmp_path / "b.tflite")


def test_the_zero_bias_of_an_unrelated_layer_stays(tmp_path):
    def edit(root):
        weights, bias = (t for t in root.subgraphs[0].tensors if t.name in (b"c0", b"c1"))
        root.buffers[bias.buffer].data = np.zeros(9 * 4, np.uint8)
        add_features_signature(root)
        root.buffers.append(record("Buffer", data=np.tile(X[0], 9).view(np.uint8)))
        own = next(t for t in root.subgraphs[1].tensors if t.buffer == weights.buffer)
        own.buffer = len(root.buffers) - 1

    path = edited_file(mlp(), tmp_path / "a.tflite", edit)
    before = run_signature(path, "features")
    circlet.save(trained(circlet.load(path, signature="features")).model, tmp_path / "b.tflite")
    assert_close(run_signature(tmp_path / "b.tflite", "scores"), run_signature(path, "scores"))
    assert not np.allclose(run_signature(tmp_path / "b.tflite", "features"), before)


@pytest.mark.slow
def test_the_commands_take_a_signature(two_signatures, tmp_path):
    data, chosen = tmp_path / "data.npz", ("--signature", "features")
    features = run_signature(two_signatures, "features")
    np.savez(data, x=X, y=features + 1)
    assert "Signatures: scores, features (shown)" in run("inspect", two_signatures, *chosen).stdout
    run("run", two_signatures, data, "-o", tmp_path / "out.npz", *chosen)
    assert_close(np.load(tmp_path / "out.npz")["output_0"], features)
    assert run_json("eval", two_signatures, data, *chosen)["loss"] == pytest.approx(1)

    report = run_json(
        "train", two_signatures, data, "-o", tmp_path / "out.tflite", *chosen, "--no-keep-best"
    )
    loss = np.mean((run_signature(tmp_path / "out.tflite", "features") - features - 1) ** 2)
    assert report["after"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < 1

    run("convert", two_signatures, "-o", tmp_path / "a.circle", *chosen)
    X.tofile(tmp_path / "in.0")
    files = ("--load:raw", tmp_path / "in", "--dump:raw", tmp_path / "out")
    run("compat", "onert_run", tmp_path / "a.circle", *files, *chosen)
    assert_close(np.fromfile(tmp_path / "out.0", np.float32), features[0])


@pytest.fixture
def composite_file(tmp_path):
    return edited_file(mlp(outputs=6), tmp_path / "composite.tflite", nest)


def applied_twice():
    net, first = Net(), mlp(outputs=6)
    w0, b0, w1, b1 = first.parameters.values()
    x = net.input(1, 6)
    for _ in range(2):
        x = net.op(
            "FULLY_CONNECTED", net.op("FULLY_CONNECTED", x, w0, b0, activation="RELU"), w1, b1
        )
    return net.model(x)


def test_composites_run_and_train_as_their_decomposition(composite_file):
    model = circlet.load(composite_file)
    assert_close(circlet.Session(model).run(X)[0], run_litert(composite_file, [X])[0])
    assert_same_weights(trained(model).get_weights(), trained(applied_twice()).get_weights())


def test_new_weights_keep_the_composites(composite_file, tmp_path):
    model = circlet.load(composite_file)
    trainer = trained(model)
    circlet.save(trainer.model, tmp_path / "out.tflite")
    expected = composite_file.read_bytes()
    for name, values in trainer.get_weights().items():
        expected = expected.replace(model.parameters[name].data.tobytes(), values.tobytes())
    assert (tmp_path / "out.tflite").read_bytes() == expected != composite_file.read_bytes()
    assert_close(run_litert(tmp_path / "out.tflite", [X])[0], trainer.predict(X)[0])


def test_a_rewrite_writes_the_decompositions_in_place(composite_file, tmp_path):
    trainer = trained(circlet.load(composite_file))
    circlet.save(trainer.model, tmp_path / "a.circle")
    assert len(unpack(tmp_path / "a.circle").subgraphs) == 1
    model = circlet.load(tmp_path / "a.circle")
    assert_same_weights({n: t.data for n, t in model.parameters.items()}, trainer.get_weights())
    circlet.save(model, tmp_path / "a.tflite")
    assert_close(run_litert(tmp_path / "a.tflite", [X])[0], trainer.predict(X)[0])


def test_a_decomposition_that_another_signature_calls_is_updated_in_a_rewrite(tmp_path):
    def edit(root):
        nest(root)
        root.signatureDefs = [signature("twice", root, 0), signature("once", root, 1)]

    path = edited_file(mlp(outputs=6), tmp_path / "a.tflite", edit)
    trainer = trained(circlet.load(path, signature="twice"))
    circlet.save(trainer.model, tmp_path / "a.circle")
    circlet.save(circlet.load(tmp_path / "a.circle", signature="twice"), path)
    expected = expected_outputs(trainer.get_weights().values())["scores"]
    assert_close(run_signature(path, "once"), expected)


def test_a_decomposition_may_return_its_input(tmp_path):
    def edit(root):
        root.subgraphs = [caller(root, 1, 2), caller(root), root.subgraphs[0]]

    model = circlet.load(edited_file(mlp(outputs=6), tmp_path / "a.tflite", edit))
    expected = expected_outputs(t.data for t in mlp(outputs=6).parameters.values())["scores"]
    assert_close(circlet.Session(model).run(X)[0], expected)


def mistype(root):
    nest(root)
    root.subgraphs[1].tensors[0].type = schema.TYPE_CODES[np.dtype(np.int32)]


def calling(*calls):
    return lambda root: setattr(root, "subgraphs", [caller(root, each) for each in calls])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (calling(0), "its own decomposition"),
        (calling(1, 2, 1), "its own decomposition"),
        (calling(5), "subgraph 5"),
        (calling(*range(1, 100)), "nest more than"),
        (mistype, "do not fit its decomposition"),
    ],
)
def test_an_inconsistent_composite_is_refused(edit, message, tmp_path):
    with pytest.raises(circlet.ModelError, match=message):
        circlet.load(edited_file(mlp(outputs=6), tmp_path / "a.tflite", edit))


def test_one_message_names_all_that_cannot_run_inside_composites_too(tmp_path):
    def edit(root):
        nest(root)
        first, second = root.subgraphs[2].operators
        first.opcodeIndex = add_code(root, "CUSTOM", "FlexErf")
        second.opcodeIndex = add_code(root, "WHILE")
        root.subgraphs[0].operators[1].opcodeIndex = add_code(root, "IF")

    model = circlet.load(edited_file(mlp(outputs=6), tmp_path / "a.tflite", edit))
    with pytest.raises(circlet.UnsupportedError, match=r"CUSTOM:FlexErf, WHILE \(.*\), IF"):
        circlet.Session(model).run(*random_batch(model.inputs, 1))
