"""`circlet.compat.onert`, against the real package and against float64 maths."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import circlet
from circlet.compat import onert
from circlet.compat.onert.experimental.train import DataLoader, losses, metrics, optimizer, session
from circlet.compat.onert.native.libnnfw_api_pybind import exception, prepare_config, trainable_ops
from support.net import Net, cnn, labelled, mlp
from support.oracles import assert_close

# Written for onert. Its paths are short, since the wheel corrupts those of 16 characters or more.
SCRIPT = """
import json
import numpy as np
import onert
from onert.experimental.train import session, traininfo, DataLoader, optimizer, losses, metrics
from onert.native.libnnfw_api_pybind.exception import OnertInvalidStateError

def describe(infos):
    return [(info.dtype, info.rank, info.dims) for info in infos]

def settings(info):
    loss = info.loss_info
    print(round(info.learning_rate, 6), info.batch_size, info.opt, info.num_of_trainable_ops)
    print(loss.loss, loss.reduction_type.name)

x, y = np.load("x.npy"), np.load("y.npy")
numbers = []
settings(traininfo())
print(describe(onert.infer.session("free.circle").get_inputs_tensorinfo()))

s = session("m.circle")
settings(s.train_info)
print(describe(s.get_inputs_tensorinfo()), describe(s.get_outputs_tensorinfo()))
adam = optimizer.Adam(learning_rate=0.01)
adam.nums_trainable_ops = 3
s.compile(adam, losses.CategoricalCrossentropy("sum"), batch_size=4)
print(describe(s.get_inputs_tensorinfo()), describe(s.get_outputs_tensorinfo()))
times = s.train(DataLoader("x.npy", "y.npy", 4), 2, validation_split=0.25, checkpoint_path="ckpt")
print(sorted(times), len(times["EPOCH_TIMES"]))
for step in (s.train_step, s.eval_step):
    result = step([x[:4]], [y[:4]])
    print(sorted(result))
    numbers += result["loss"]
s.train_import_checkpoint("ckpt")
s.train_export_circle("out.circle")

native = session("plus.circle").session
settings(native.train_get_traininfo())
native.train_prepare()
batch, expected = x[:2].copy(), y[:2].copy()
native.train_set_input(0, batch)
native.train_set_expected(0, expected)
for start in (2, 4, 6):
    batch[:], expected[:] = x[start:start + 2], y[start:start + 2]
    native.train(True)
    numbers.append(native.train_get_loss(0))

s = onert.infer.session("out.circle")
try:
    s.run()
except OnertInvalidStateError:
    print("not prepared")
outputs, times = s.infer([x[:1]], measure=True)
print(sorted(times), outputs[0].shape, outputs[0].dtype)
numbers += outputs[0].ravel().tolist() + s.infer([x[1:2]])[0].ravel().tolist()
print(json.dumps(numbers))
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, name="m.circle"):
    circlet.save(model, name)
    return name


def run_script(text):
    result = subprocess.run(
        [sys.executable, "-c", text],
        capture_output=True,
        text=True,
        env=os.environ | {"CPU_MEMORY_PLANNER": "Bump"},
        check=False,
    )
    assert result.returncode == 0, result.stderr
    *lines, numbers = re.sub(r"\d+\.\d{3}ms", "#ms", result.stdout).splitlines()
    text = "\n".join(lines)
    printed_loss = r"(?<=Loss: )\d+\.\d{4}"
    printed_losses = list(map(float, re.findall(printed_loss, text)))
    return re.sub(printed_loss, "#", text), printed_losses + json.loads(numbers)


def test_one_script_gives_the_same_on_both_packages():
    if importlib.util.find_spec("onert") is None:
        pytest.skip("onert has no wheel for this platform")
    model = cnn()
    saved(model)
    plus = circlet.configure(model, optimizer=circlet.SGD(0.02), batch_size=2, trainable=[5, 6])
    saved(plus, "plus.circle")
    net = Net()
    saved(net.model(net.op("RELU", net.input(1, 2, 3, unknown_axes=(0, 1)))), "free.circle")
    x, labels = labelled(model, 16)
    np.save("x.npy", x)
    np.save("y.npy", np.eye(4, dtype=np.float32)[labels])

    expected_text, expected_numbers = run_script(SCRIPT)
    ported = SCRIPT.replace("import onert\n", "from circlet.compat import onert\n")
    text, numbers = run_script(ported.replace("from onert.", "from circlet.compat.onert."))
    assert text == expected_text
    np.testing.assert_allclose(numbers, expected_numbers, rtol=1e-4, atol=1e-4)


class Linear:
    """One dense layer under MSE: a model file, and the same in float64."""

    def __init__(self, **settings):
        net = Net()
        model = net.model(net.dense(net.input(1, 5), 3, bias=False))
        self.path = saved(circlet.configure(model, loss="mse", **settings) if settings else model)
        self.w = net.constants[0].data.astype(np.float64)
        rng = np.random.default_rng(1)
        self.x, self.y = rng.normal(size=(10, 5)), rng.normal(size=(10, 3))

    def loss(self, rows=slice(None)):
        return ((self.x[rows] @ self.w.T - self.y[rows]) ** 2).mean()

    def gradient(self, rows=slice(None)):
        error = self.x[rows] @ self.w.T - self.y[rows]
        return 2 * error.T @ self.x[rows] / error.size

    def assert_trained_alike(self, training):
        path = "a name of far more than sixteen characters"
        training.train_export_circle(path)
        (weights,) = circlet.load(path).parameters.values()
        assert_close(weights.data, self.w)


@pytest.mark.parametrize("source", ["caller", "file", "both"])
def test_adam_honours_betas_and_epsilon(source):
    stored, given = {
        "caller": ({}, optimizer.Adam(0.05, 0.5, 0.7, 0.1)),
        "file": ({"optimizer": circlet.Adam(0.05, 0.5, 0.7, 0.1)}, "adam"),
        "both": ({"optimizer": circlet.Adam(0.05, 0.8, 0.7, 0.1)}, optimizer.Adam(beta1=0.5)),
    }[source]
    linear = Linear(**stored)
    training = session(linear.path)
    training.compile(given, "mean_squared_error")
    m = v = 0
    for t in (1, 2, 3):
        result = training.train_step([linear.x], [linear.y])
        assert result["loss"] == pytest.approx([linear.loss()], rel=1e-5)
        g = linear.gradient()
        m, v = 0.5 * m + 0.5 * g, 0.7 * v + 0.3 * g * g
        linear.w -= 0.05 * np.sqrt(1 - 0.7**t) / (1 - 0.5**t) * m / (np.sqrt(v) + 0.1)
    linear.assert_trained_alike(training)


def test_momentum_is_honoured_also_across_a_checkpoint():
    linear, velocity = Linear(), 0
    path = Path("a checkpoint with a rather long name")
    for _ in range(3):
        training = session(linear.path)
        training.compile(optimizer.SGD(0.1, momentum=0.9), losses.MeanSquaredError())
        if path.exists():
            training.train_import_checkpoint(path)
        training.train(DataLoader(linear.x, linear.y, 10), 1, checkpoint_path=path)
        velocity = 0.9 * velocity + linear.gradient()
        linear.w -= 0.1 * velocity
    linear.assert_trained_alike(training)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_short_last_batch_counts_each_sample_once(capsys, reduction):
    linear = Linear()
    training = session(linear.path)
    training.compile(optimizer.SGD(0.02), losses.MeanSquaredError(reduction), batch_size=4)
    training.train(DataLoader([linear.x], [linear.y], 4), epochs=1)
    total = 0
    for rows in np.split(np.arange(10), [4, 8]):
        total += linear.loss(rows) * len(rows)
        linear.w -= 0.02 * linear.gradient(rows) * (len(rows) if reduction == "sum" else 1)
    linear.assert_trained_alike(training)
    printed = float(capsys.readouterr().out.split("Train Loss: ")[1])
    assert printed == pytest.approx(total / 10 * (4 if reduction == "sum" else 1), abs=1e-4)


def test_metrics_and_the_output_buffer_get_real_predictions(capsys):
    linear = Linear()
    predictions = linear.x @ linear.w.T
    labels = predictions.argmax(1)
    labels[-3:] = (labels[-3:] + 1) % 3
    one_hot = np.eye(3)[labels]
    training = session(linear.path)
    training.compile(optimizer.SGD(1e-9), "categorical_crossentropy", ["categorical_accuracy"])
    for expected in (one_hot, labels):
        result = training.eval_step([linear.x], [expected])
        assert result["metrics"] == {"CategoricalAccuracy": 0.7}
    training.train(DataLoader(linear.x, one_hot, 4), 1, validation_split=0.5)
    assert capsys.readouterr().out.endswith("CategoricalAccuracy: 0.4000\n")

    buffer = np.zeros((10, 3), np.float32)
    training.train_set_output(0, buffer)
    training.train_step([linear.x], [one_hot])
    assert_close(buffer, predictions)
    training.train_set_output(0, buffer[:2])
    with pytest.raises(exception.OnertInsufficientOutputError):
        training.train_step([linear.x], [one_hot])


def test_a_metric_of_ones_own_sees_the_outputs_from_before_the_update():
    class SquaredError(metrics.Metric):
        def reset_state(self):
            self.value = None

        def update_state(self, outputs, expecteds):
            self.value = ((outputs[0] - expecteds[0]) ** 2).mean()

        def result(self):
            return self.value

    linear = Linear()
    training = session(linear.path)
    training.compile(optimizer.SGD(0.5), "mean_squared_error", [SquaredError()])
    result = training.train_step([linear.x], [linear.y])
    assert result["metrics"]["SquaredError"] == pytest.approx(linear.loss(), rel=1e-5)


def test_compile_keeps_the_stored_settings_that_the_caller_left_open():
    stored = {"optimizer": circlet.SGD(0.25), "batch_size": 6, "reduction": "sum", "trainable": [0]}
    model = mlp(last="SOFTMAX")
    path = saved(circlet.configure(model, **stored))

    def compiled(*arguments, **keywords):
        training = session(path)
        training.compile(*arguments, **keywords)
        x, labels = labelled(model, 2)
        training.train_step([x], [labels])
        training.train_export_circle("out.circle")
        trained = circlet.load("out.circle").parameters
        changed = sum((t.data != trained[name].data).any() for name, t in model.parameters.items())
        info = training.train_info
        reduction = info.loss_info.reduction_type.name
        return info.opt.name, info.learning_rate, info.batch_size, reduction, changed

    assert compiled() == ("SGD", 0.25, 6, "SUM", 2)
    assert compiled("adam", losses.CategoricalCrossentropy()) == ("ADAM", 0.25, 6, "SUM", 2)
    sgd = optimizer.SGD(0.001)
    sgd.nums_trainable_ops = trainable_ops.ALL
    overridden = compiled(sgd, losses.CategoricalCrossentropy("mean"), batch_size=16)
    assert overridden == ("SGD", 0.001, 16, "SUM_OVER_BATCH_SIZE", 4)


def test_inference_takes_other_batch_sizes_and_layouts():
    linear = Linear()
    inference = onert.infer.session(linear.path)
    for count in (3, 10, 1):
        assert_close(inference.infer([linear.x[:count]])[0], linear.x[:count] @ linear.w.T)
        assert inference.output_tensorinfo(0).dims == [count, 3]

    net = Net()
    inference = onert.infer.session(saved(net.model(net.op("RELU", net.input(1, 4, 5, 3)))))
    inference.set_input_layout(0, "NCHW")
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    assert_close(inference.infer([x])[0], np.maximum(x, 0).transpose(0, 2, 3, 1))


def test_the_native_inference_calls():
    linear = Linear()
    inference = onert.infer.session(linear.path)
    info = onert.tensorinfo()
    info.rank, info.dims = 2, [10, 5]
    inference.set_input_tensorinfo(0, info)
    inference.prepare()
    assert inference.output_tensorinfo(0).dims == [10, 3]
    inference.set_input(0, linear.x.ravel())
    inference.run_async()
    inference.wait()
    assert_close(inference.get_output(0), linear.x @ linear.w.T)
    with pytest.warns(UserWarning, match="all zeros"):
        inference.set_inputs(1)
    inference.run()
    assert not inference.get_output(0).any()


def test_data_loader_reads_files_and_splits():
    x, y = np.arange(20, dtype=np.int16).reshape(10, 2), np.arange(10)
    x.tofile("x.raw")
    np.save("y.npy", y)
    loader = DataLoader("x.raw", Path("y.npy"), 4, input_shape=(10, 2), dtype=np.int16)
    training, validation = loader.split(0.3)
    assert [expected.tolist() for _, (expected,) in training] == [[0, 1, 2, 3], [4, 5, 6]]
    (inputs,), _ = next(validation)
    np.testing.assert_array_equal(inputs, x[7:], strict=True)


def compiled(**keywords):
    training = session("m.circle")
    training.compile(**{"optimizer": "sgd", "loss": "mean_squared_error"} | keywords)
    return training


def with_operators(count):
    sgd = optimizer.SGD()
    sgd.nums_trainable_ops = count
    return compiled(optimizer=sgd)


def inference(path="m.circle", backends="cpu"):
    return onert.infer.session(path, backends)


X, Y = np.ones((2, 6), np.float32), np.ones((2, 4), np.float32)
STATE, OTHER = exception.OnertInvalidStateError, RuntimeError
MISTAKES = [
    (lambda: inference("absent.circle"), OTHER, "absent.circle"),
    (lambda: inference("cut.circle"), OTHER, "cut.circle"),
    (lambda: inference(backends="acl_cl"), OTHER, "'acl_cl' is not supported"),
    (lambda: inference().infer([X, X]), ValueError, "but got 2"),
    (lambda: inference().infer([Y]), ValueError, "has shape"),
    (lambda: inference().get_output(0), STATE, "until run"),
    (lambda: inference().wait(), STATE, "run_async"),
    (lambda: inference().input_tensorinfo(1), OTHER, "no input 1"),
    (lambda: inference().set_input(0, None), exception.OnertUnexpectedNullError, "is None"),
    (lambda: inference().set_prepare_config(prepare_config(0)), OTHER, "PROFILE"),
    (lambda: session("m.circle").train_step([X], [Y]), STATE, "compile"),
    (lambda: session("m.circle").train_prepare(), ValueError, "learning_rate, batch_size"),
    (lambda: session("m.circle").compile(), ValueError, "needs an optimizer"),
    (lambda: session("two.circle").compile("sgd", "mean_squared_error"), OTHER, "2 outputs"),
    (lambda: compiled(optimizer="lion"), ValueError, "sgd, adam"),
    (lambda: compiled(optimizer=optimizer.SGD(-1)), ValueError, "above 0"),
    (lambda: compiled(optimizer=optimizer.Adam(beta1=2)), ValueError, "beta1"),
    (lambda: compiled(metrics=[len]), TypeError, "Metric"),
    (lambda: compiled(batch_size=-1), ValueError, "batch_size"),
    (lambda: with_operators(1), ValueError, "nothing"),
    (lambda: with_operators(trainable_ops.NONE), ValueError, "nothing would train"),
    (lambda: with_operators(4), ValueError, "1 to 3"),
    (lambda: compiled().compile("sgd", "mean_squared_error"), STATE, "prepared already"),
    (lambda: compiled().run(), STATE, "train_set_output"),
    (lambda: compiled().train_get_loss(0), STATE, "no loss"),
    (lambda: compiled().session.train(), STATE, "train_set_input"),
    (lambda: compiled(batch_size=1).train_step([X], [Y]), ValueError, "batch size of 1"),
    (lambda: compiled().train_step([X[:, :5]], [Y]), ValueError, "has shape"),
    (lambda: compiled().train_step([X * np.nan], [Y]), ValueError, "NaN in row 0"),
    (lambda: compiled().train(DataLoader(X, Y, 2), 1, 1.0), ValueError, "no samples"),
    (lambda: compiled().train_export_circle("absent/m.circle"), OTHER, "no folder"),
    (lambda: compiled().train_import_checkpoint("cut.circle"), OTHER, "cut.circle"),
    (lambda: losses.MeanSquaredError("max"), ValueError, "'max'"),
    (lambda: DataLoader([X], [Y[:1]], 2), ValueError, "equally many"),
    (lambda: DataLoader([[1.0]], [Y], 2), ValueError, "NumPy array"),
    (lambda: DataLoader(X, Y, 0), ValueError, "batch_size"),
    (lambda: DataLoader("cut.raw", Y, 2), ValueError, "needs input_shape"),
    (lambda: DataLoader("cut.raw", Y, 2, (2, 6)), ValueError, "takes 48"),
    (lambda: DataLoader("cut.npy", Y, 2), ValueError, "cut.npy"),
    (lambda: DataLoader(X, Y, 2).split(2), ValueError, "from 0 to 1"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_errors_name_the_cause(mistake, kind, message):
    content = Path(saved(mlp(last="SOFTMAX"))).read_bytes()
    for name in ("cut.circle", "cut.raw", "cut.npy"):
        Path(name).write_bytes(content[: len(content) // 2])
    net = Net()
    x = net.input(1, 6)
    saved(net.model(net.dense(x, 2), net.dense(x, 3)), "two.circle")
    with pytest.raises(kind, match=message) as caught:
        mistake()
    assert isinstance(caught.value, exception.OnertError)
    assert isinstance(caught.value, circlet.CircletError)
