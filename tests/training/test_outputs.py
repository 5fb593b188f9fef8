"""Training against other tensors than the model's outputs, or against only some of those."""

import numpy as np
import pytest

import circlet
from circlet.ir import Node, Tensor
from support.command import run, run_json
from support.net import Net
from support.onnx_models import build, normal, run_onnxruntime, write
from support.oracles import assert_close, assert_same_weights, run_litert

X, LABELS = normal(12, 4), np.arange(12) % 3


def two_heads(*kept):
    net = Net()
    hidden = net.dense(net.input(1, 4), 5, activation="RELU")
    heads = [net.op("SOFTMAX", net.dense(hidden, 3)), net.dense(hidden, 2)]
    return net.model(*(heads[index] for index in kept or (0, 1)))


def classifier(tail=None):
    net = Net()
    scores = net.dense(net.dense(net.input(1, 4), 5, activation="RELU"), 3)
    return net.model(net.op(tail, scores, net.ints(1)) if tail else scores)


def stepped(model, y, **settings):
    trainer = circlet.Trainer(model, threads=1, **settings)
    losses = [trainer.step(X, y) for _ in range(3)]
    return trainer, losses


def test_an_arg_max_is_left_out_of_training_and_kept_in_the_file(tmp_path):
    trainer, losses = stepped(classifier("ARG_MAX"), LABELS)
    plain, expected = stepped(classifier(), LABELS)
    assert losses == expected
    circlet.save(trainer.model, tmp_path / "m.tflite")
    best = plain.predict(X)[0].argmax(1)
    assert np.array_equal(run_litert(tmp_path / "m.tflite", [X])[0], best)
    assert np.array_equal(trainer.predict(X)[0], best)


def test_the_lowest_score_is_not_trained_as_the_highest():
    with pytest.raises(circlet.UnsupportedError, match=r"takes the lowest.*outputs="):
        circlet.Trainer(classifier("ARG_MIN"))


def test_a_named_tensor_trains_only_the_layers_before_it():
    model, y = classifier(), normal(12, 5)
    first = list(model.parameters)[:2]
    settings = {"outputs": ["fully_connected0"], "optimizer": circlet.AdamW(0.1)}
    trainer, losses = stepped(model, y, trainable="last:1", **settings)
    assert list(trainer.get_weights()) == first
    weights, bias = (model.parameters[name].data.astype(np.float64) for name in first)
    assert_close(losses[0], np.mean((np.maximum(X @ weights.T + bias, 0) - y) ** 2))
    assert_close(circlet.evaluate(model, X, y, outputs=settings["outputs"])["loss"], losses[0])
    assert list(stepped(model, y, **settings)[0].get_weights()) == first


@pytest.mark.parametrize("outputs", [["nothing"], [], ["arg_max2"], 3, ["x0"]])
def test_bad_names_are_refused(outputs):
    with pytest.raises(circlet.SettingsError, match="outputs"):
        circlet.Trainer(classifier("ARG_MAX"), outputs=outputs)


def test_none_leaves_an_output_out():
    model, losses = two_heads(), ["cross_entropy", "mae"]
    alone, expected = stepped(two_heads(0), LABELS)
    trainer, found = stepped(model, [LABELS, None], loss=losses, loss_weights=[1, 5])
    assert_close(np.array(found), np.array(expected))
    for name, values in trainer.get_weights().items():
        assert_close(values, alone.get_weights().get(name, model.parameters[name].data))
    by_name = dict(zip((each.name for each in model.outputs), (LABELS, None), strict=True))
    assert_close(circlet.evaluate(model, X, by_name)["loss"], expected[0])

    y = normal(12, 2)
    assert_close(np.abs(trainer.predict(X)[1] - y).mean() * 5, trainer.step(X, [None, y]))
    assert len(trainer.fit([(X, [LABELS, None])] * 2, epochs=1)["loss"]) == 1
    assert "val_accuracy" in trainer.fit(X, [LABELS, None], 1, validation=0.25)
    with pytest.raises(circlet.DataError, match="None in all of the data"):
        trainer.fit(X, [LABELS, None], 1, validation=(X, [None, y]))
    with pytest.raises(circlet.DataError, match="every target is None"):
        trainer.step(X, [None, None])
    with pytest.raises(circlet.SettingsError, match="weight decay would shrink"):
        stepped(model, [LABELS, None], optimizer=circlet.AdamW())


def test_checkpoints_remember_the_outputs(tmp_path):
    model, settings = two_heads(), {"outputs": ["softmax2"], "batch_size": 4, "threads": 1}
    whole = circlet.Trainer(model, **settings)
    whole.fit(X, LABELS, 2)
    circlet.Trainer(model, **settings).fit(X, LABELS, 1, checkpoint=tmp_path)
    resumed, loaded = circlet.Trainer(model, threads=1), circlet.Trainer(model)
    resumed.fit(X, LABELS, 2, checkpoint=tmp_path)
    assert_same_weights(resumed.get_weights(), whole.get_weights())
    loaded.load_checkpoint(tmp_path)
    assert loaded.settings.outputs == ("softmax2",)
    other = circlet.Trainer(model, outputs=["fully_connected1"])
    with pytest.raises(circlet.CheckpointError, match="other outputs"):
        other.fit(X, LABELS, 3, checkpoint=tmp_path)


def unknown_after(net, x, shape, *tables):
    net.nodes.append(Node("CUSTOM:Decode", (x, *tables), (Tensor("decoded", shape),)))
    return net.nodes[-1].output


def test_an_unknown_operator_is_a_tail_unless_it_may_be_a_layer():
    net = Net()
    scores = net.dense(net.input(1, 4), 3)
    assert stepped(net.model(unknown_after(net, scores, (1, 7))), LABELS)[1][-1] > 0
    for shape, tables in [((1, 3), ()), ((1, 7), (net.weight(7, 3),))]:
        model = net.model(unknown_after(net, scores, shape, *tables))
        with pytest.raises(circlet.UnsupportedError, match="may be part of the network"):
            circlet.Trainer(model)
        circlet.Trainer(model, outputs=[scores.name])
    middle = net.model(net.dense(unknown_after(net, scores, (1, 7)), 2))
    with pytest.raises(circlet.UnsupportedError, match="cannot run: these operators"):
        circlet.Trainer(middle)


def test_a_sampled_action_trains_its_mean_for_any_length(tmp_path):
    text = """(float[N, T, 4] x) => (float[N, T, 3] action) {
        mean = MatMul(x, w)
        noise = RandomNormalLike<scale = 0.001>(mean)
        action = Add(mean, noise)
    }"""
    x, y = normal(6, 5, 4), normal(6, 5, 4) @ normal(4, 3)
    model = circlet.load(write(tmp_path, build(text, w=(4, 3))))
    trainer = circlet.Trainer(model, optimizer=circlet.SGD(0.5), threads=1)
    trainer.fit(x, y, 100)
    circlet.save(trainer.model, tmp_path / "out.onnx")
    assert np.abs(run_onnxruntime(tmp_path / "out.onnx", x)[0] - y).max() < 0.02


@pytest.mark.slow
def test_commands_take_outputs(tmp_path):
    x = normal(300, 4)
    y = (x @ normal(4, 3)).argmax(1)
    model, data, out = (tmp_path / name for name in ("m.tflite", "d.npz", "out.tflite"))
    circlet.save(two_heads(), model)
    np.savez(data, x=x, y=y)
    named = ("--outputs", "softmax2")
    run("train", model, data, "-o", out, "--report", tmp_path / "r.html", *named)
    accuracy = np.mean(run_litert(out, [x])[0].argmax(1) == y)
    assert accuracy > 0.9
    assert_close(run_json("eval", out, data, *named)["accuracy"], accuracy)
    run("plan", model, "--data", data, *named)
    run("export-c", model, "-o", tmp_path / "c", "--data", data, *named)
    assert circlet.finetune(model, (x, [y, None]), threads=1).after["accuracy"] > 0.9


def test_batches_without_a_label_to_keep_are_refused():
    trainer = circlet.Trainer(classifier(), threads=1)
    with pytest.raises(circlet.DataError, match="every label of every batch"):
        trainer.fit([(X, np.full(12, -100))] * 2, epochs=1)


@pytest.mark.slow
def test_quantize_scores_without_an_ignored_label(tmp_path):
    labels = np.where(np.arange(12) % 4, LABELS, 255)
    model, data, out = (tmp_path / name for name in ("m.tflite", "d.npz", "out.tflite"))
    circlet.save(classifier(), model)
    np.savez(data, x=X, y=labels)
    report = run_json("quantize", model, data, "-o", out, "--float-io", "--ignore-label", 255)
    for path, when in ((model, "before"), (out, "after")):
        is_right = run_litert(path, [X])[0].argmax(1) == labels
        assert_close(report[when]["accuracy"], is_right[labels != 255].mean())
