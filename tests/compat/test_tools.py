"""`circlet compat onert_run` and `onert_train`."""

import csv
import json
import re
import sys

import h5py
import numpy as np
import pytest

import circlet
from circlet.compat.tools import run_tool
from circlet.compat.tools.onert_train import split_counts
from circlet.formats.one.circle_plus import stored_settings
from support.command import run
from support.net import Net, mlp
from support.oracles import assert_close

RULE = "=" * 35
SETTINGS = "--batch_size 4 --learning_rate 0.1 --loss 1 --loss_reduction_type 1 --optimizer 1"
DATA = "--load_input:raw x.bin --load_expected:raw y.bin"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BACKENDS", raising=False)
    monkeypatch.delenv("NUM_THREADS", raising=False)


@pytest.fixture
def tool(capsys):
    """Runs a command line in this process. Arguments with spaces go separately."""

    def call(line, *more, status=0):
        name, *arguments = line.split()
        code = run_tool(name, [*arguments, *map(str, more)])
        printed = capsys.readouterr()
        assert code == status, printed.err
        return printed

    return call


def without_numbers(text):
    """Each number's decimals as #, so that the formats can be compared."""
    text = re.sub(r"\d+\.(\d+)", lambda match: "#." + "#" * len(match[1]), text)
    return re.sub(r"\d+ kb", "# kb", text).splitlines()


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.fixture
def pair():
    """pair.circle gives a + b and a * b. Their second axis is free."""
    net = Net()
    a, b = net.input(1, 2, 3, unknown_axes=(1,)), net.input(1, 2, 3, unknown_axes=(1,))
    circlet.save(net.model(net.op("ADD", a, b), net.op("MUL", a, b)), "pair.circle")


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for index, array in enumerate(arrays):
            file[f"value/{index}"] = array


def read_raw(prefix):
    return [np.fromfile(f"{prefix}.{index}", np.float32) for index in range(2)]


def test_run_raw_files(tool, pair):
    a, b = floats(2, 6)
    a.tofile("in.0")
    b.tofile("in.1")
    tool("onert_run pair.circle --load:raw in --dump:raw out --dump_input:raw seen -r 2")
    np.testing.assert_array_equal(read_raw("out"), [a + b, a * b])
    np.testing.assert_array_equal(read_raw("seen"), [a, b])


@pytest.mark.parametrize("flags", ["", "--shape_prepare h5", "--shape_run h5 --force_float"])
def test_run_hdf5_in_the_files_shapes_and_either_byte_order(tool, pair, flags):
    a, b = floats(2, 4, 5, 3)
    write_hdf5("in.h5", [a.astype(">f4"), b.astype("<f4")])
    tool(f"onert_run -l in.h5 -d out.h5 {flags} pair.circle --output_shape", "[1, [20, 3]]")
    with h5py.File("out.h5") as file:
        assert file["value/0"].dtype == np.dtype(">f4")
        np.testing.assert_array_equal(file["value/0"], a + b)
        np.testing.assert_array_equal(file["value/1"], (a * b).reshape(20, 3))


@pytest.mark.parametrize("flag", ["--shape_prepare", "--shape_run"])
def test_run_random_inputs_of_given_shapes(tool, pair, flag):
    dumps = "--dump:raw out --dump_input:raw in --output_sizes [0,168]"
    tool(f"onert_run pair.circle -r 3 --fixed_input {dumps} {flag} [0,[2,7,3],1,[2,7,3]]")
    a, b = read_raw("in")
    assert a.size == 42
    assert a.std() > 0.1
    np.testing.assert_array_equal(read_raw("out"), [a + b, a * b])


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_run_prints_and_reports_as_one_does(tool, pair, tmp_path, monkeypatch):
    monkeypatch.setenv("BACKENDS", "ruy")
    printed = tool("onert_run pair.circle -r 2 -v 1 -m -p --t 10").out
    phases = ["MODEL_LOAD  ", "PREPARE     ", "EXECUTE     ", "PEAK        "]
    block = [*(f"- {phase} takes # kb" for phase in phases), RULE]
    assert without_numbers(printed) == [
        "Model Filename pair.circle",
        *(f"... {label} takes #.### ms" for label in ("warmup 1", "run 1", "run 2")),
        RULE,
        *(f"{phase} takes #.### ms" for phase in phases[:3]),
        *(f"- {name}:  #.### ms" for name in ("MEAN     ", "MAX      ", "MIN      ", "GEOMEAN  ")),
        RULE,
        *("RSS", *block, "HWM", *block, "PSS", *block),
        *("Used Peak Memory : # kb", "- HWM after run  : # kb", "- HWM before init: # kb", RULE),
    ]
    (row,) = csv.DictReader((tmp_path / "onert_run-pair.circle-ruy.csv").read_text().splitlines())
    assert ",".join(row) == (
        "Model,Backend,ModelLoad_Time,Prepare_Time,Execute_Time_Min,Execute_Time_Max,"
        "Execute_Time_Mean,ModelLoad_RSS,Prepare_RSS,Execute_RSS,Peak_RSS,ModelLoad_HWM,"
        "Prepare_HWM,Execute_HWM,Peak_HWM,ModelLoad_PSS,Prepare_PSS,Execute_PSS,Peak_PSS"
    )
    assert (row["Model"], row["Backend"]) == ("pair.circle", "ruy")
    times = [float(row[f"Execute_Time_{figure}"]) for figure in ("Min", "Mean", "Max")]
    assert times == sorted(times)
    assert int(row["Peak_RSS"]) > 1000


def test_run_takes_an_nnpackage(tool):
    circlet.save(mlp(), "m.nnpackage")
    assert tool("onert_run --nnpackage m.nnpackage").out.startswith("Package Filename m.nnpackage")


@pytest.mark.parametrize(
    "flag",
    [
        "--quantize",
        "-q",
        "--qpath",
        "--minmax_runs",
        "--codegen",
        "-c",
        "--cpath",
        "-g",
    ],
)
def test_run_names_a_flag_that_circlet_lacks(tool, pair, flag):
    assert f"{flag} is not supported" in tool(f"onert_run pair.circle {flag} x", status=1).err


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--bogus", 1, "--bogus"),
        ("--num 2", 1, "--num"),
        ("-r 0", 1, "whole number from 1"),
        ("--shape_run [0,", 1, "expected JSON"),
        ("--shape_run [0,[1,-2]]", 1, "expected JSON"),
        ("--shape_run [0,[99999,99999,99999]]", 1, "expected JSON"),
        ("--shape_run [0,[1],0,[1]]", 1, "twice"),
        ("--shape_run [2,[1]]", 1, "names input 2"),
        ("--shape_run h5", 1, "--load"),
        ("--output_shape [0,[6]]", 1, "--dump"),
        ("-l good.h5 --load:raw short", 1, "not allowed"),
        ("--shape_run [0,[1,2,4]]", 255, "has shape (1, 2, 4)"),
        ("--load:raw absent", 255, "cannot read absent.0"),
        ("--load:raw short", 255, "short.0 has 20 bytes"),
        ("-l short.0", 255, "as HDF5"),
        ("-l double.h5", 255, "holds float64"),
        ("-l single.h5", 255, "no dataset 'value/1'"),
        ("-l good.h5 --shape_run [0,[2,2,3]]", 255, "--shape_run h5"),
        ("-r 2 --dump:raw out", 255, "--fixed_input"),
        ("--dump:raw absent/out", 255, "there is no folder"),
        ("--output_sizes [1,8]", 255, "output 1 has 24 bytes"),
        ("-d out.h5 --output_shape [0,[5]]", 255, "cannot become"),
    ],
)
def test_run_refuses(tool, pair, flags, status, message):
    floats(5).tofile("short.0")
    write_hdf5("good.h5", floats(2, 1, 2, 3))
    write_hdf5("single.h5", floats(1, 1, 2, 3))
    write_hdf5("double.h5", np.zeros((2, 1, 2, 3)))
    assert message in tool(f"onert_run pair.circle {flags}", status=status).err


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("NUM_THREADS", "2", 0),
        ("NUM_THREADS", "-1", 0),
        ("NUM_THREADS", "many", 255),
        ("BACKENDS", "acl_cl;cpu", 0),
        ("BACKENDS", "trix", 255),
    ],
)
def test_environment(tool, pair, monkeypatch, name, value, status):
    monkeypatch.setenv(name, value)
    assert (value in tool("onert_run pair.circle", status=status).err) == bool(status)


def test_hdf5_without_h5py_says_what_to_install(tool, pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "circlet[data]" in tool("onert_run pair.circle -d out.h5", status=255).err
    tool("onert_run pair.circle --dump:raw out")


def test_a_name_cannot_steer_the_terminal(tool, tmp_path):
    (tmp_path / "a\x1b[2J.circle").write_bytes(b"not a model")
    printed = tool("onert_run", "a\x1b[2J.circle", status=255)
    assert "\\x1b" in printed.out
    assert "\x1b" not in printed.out + printed.err


@pytest.fixture
def problem():
    """m.circle is dense(a + b), with 22 samples in x.bin and y.bin."""
    net = Net()
    model = net.model(net.dense(net.op("ADD", net.input(1, 5), net.input(1, 5)), 3))
    circlet.save(model, "m.circle")
    x, y = floats(2, 22, 5), floats(22, 3, seed=1)
    x.tofile("x.bin")
    y.tofile("y.bin")
    return [t.data.astype(np.float64) for t in model.parameters.values()], x.sum(0, np.float64), y


def epoch_values(printed):
    """Per epoch, its losses and accuracies."""
    lines = [line for line in printed.splitlines() if line.startswith("Epoch")]
    return [list(map(float, re.findall(r"\[0\] (\S+)", line))) for line in lines]


def weights_of(path):
    return [tensor.data for tensor in circlet.load(path).parameters.values()]


def test_train_follows_float64_sgd(tool, problem):
    (w, b), x, y = problem
    flags = "--epoch 2 --metric 0 --validation_split 0.25 --export_circle out"
    printed = tool(f"onert_train m.circle {DATA} {SETTINGS} {flags}")

    def score(rows):
        output = x[rows] @ w.T + b
        return ((output - y[rows]) ** 2).mean(), (output.argmax(1) == y[rows].argmax(1)).mean()

    expected = []
    for _ in range(2):
        scores = []
        for rows in np.arange(16).reshape(4, 4):
            scores.append(score(rows))
            gradient = 2 * (x[rows] @ w.T + b - y[rows]) / 12
            w, b = w - 0.1 * gradient.T @ x[rows], b - 0.1 * gradient.sum(0)
        expected.append([*np.mean(scores, 0), *score(np.arange(16, 20))])
    np.testing.assert_allclose(epoch_values(printed.out), expected, atol=1e-4)
    for actual, wanted in zip(weights_of("out"), (w, b), strict=True):
        assert_close(actual, wanted)
    assert "last 1 samples for validation" in printed.err

    figures = "loss: [0] #.#### - categorical_accuracy: [0] #.####"
    line = f"time: #.###ms/step - {figures} - val_{figures.replace('- ', '- val_')}"
    assert without_numbers(printed.out) == [
        "Model Filename m.circle",
        "== training parameter ==",
        "- learning_rate        = #.#",
        "- batch_size           = 4",
        "- loss_info            = {loss = mean squared error, reduction = sum over batch size}",
        "- optimizer            = sgd",
        "- num_of_trainable_ops = -1",
        "========================",
        f"Epoch 1/2 - {line}",
        f"Epoch 2/2 - {line}",
        RULE,
        "MODEL_LOAD   takes #.#### ms",
        "PREPARE      takes #.#### ms",
        "EXECUTE      takes #.#### ms",
        "- Epoch 1      takes #.#### ms",
        "- Epoch 2      takes #.#### ms",
        RULE,
    ]


def test_train_resumes_from_its_exports(tool, problem):
    adam = f"onert_train m.circle {DATA} {SETTINGS} --optimizer 2"
    whole = tool(f"{adam} --epoch 3 --export_circle whole.circle")
    tool(f"{adam} --epoch 1 --export_checkpoint ckpt --export_circleplus plus.circle")
    rest = tool(f"onert_train plus.circle {DATA} --epoch 2 --checkpoint ckpt --export_circle rest")
    assert epoch_values(rest.out) == epoch_values(whole.out)[1:]
    for actual, wanted in zip(weights_of("rest"), weights_of("whole.circle"), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)


def test_train_can_only_validate(tool, problem):
    (w, b), x, y = problem
    printed = tool(f"onert_train m.circle {DATA} {SETTINGS} --epoch 1 --validation_split 1")
    loss = ((x @ w.T + b - y)[:20] ** 2).mean()
    np.testing.assert_allclose(epoch_values(printed.out), [[np.nan, loss]], atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "shown", "changed"),
    [
        ("", "[0]", [True, True, False, False]),
        ("--num_of_trainable_ops 2", "2", [False, False, True, True]),
        ("--num_of_trainable_ops -1", "-1", [True] * 4),
    ],
)
def test_train_takes_the_stored_operators_unless_told(tool, flags, shown, changed):
    model = circlet.configure(mlp(last="SOFTMAX"), batch_size=4, trainable=[0])
    circlet.save(model, "m.circle")
    floats(8, 6).tofile("x.bin")
    np.eye(4, dtype=np.float32)[[0, 1, 2, 3] * 2].tofile("y.bin")
    printed = tool(f"onert_train m.circle {DATA} {flags} --export_circle out").out
    assert f"- num_of_trainable_ops = {shown}\n" in printed
    pairs = zip(weights_of("m.circle"), weights_of("out"), strict=True)
    assert [bool((before != after).any()) for before, after in pairs] == changed


def test_train_reads_class_indices_for_a_stored_sparse_loss(tool):
    settings = {
        "optimizer": {"type": "sgd", "args": {"learningRate": 0.1}},
        "loss": {"type": "sparse categorical crossentropy", "args": {"fromLogits": False}},
        "batchSize": 4,
    }
    circlet.save(circlet.configure(mlp(last="SOFTMAX"), settings), "m.circle")
    labels = np.array([0, 3, 1, 2, 2, 1, 0, 0], np.int32)
    floats(8, 6).tofile("x.bin")
    labels.tofile("y.bin")
    line = f"onert_train m.circle {DATA} --metric 0 --num_of_trainable_ops -1"
    sparse = tool(f"{line} --export_circleplus out").out
    assert stored_settings(circlet.load("out")).loss == "sparse_cross_entropy"
    np.eye(4, dtype=np.float32)[labels].tofile("y.bin")
    one_hot = tool(f"{line} --loss 2").out
    np.testing.assert_allclose(epoch_values(sparse), epoch_values(one_hot), atol=1e-4)


@pytest.mark.parametrize(
    ("count", "split", "expected"),
    [(10, 0.0, (10, 0)), (10, 1.0, (0, 10)), (22, 0.25, (16, 5)), (100, 0.2, (80, 19))],
)
def test_split_rounds_as_float32_does(count, split, expected):
    assert split_counts(count, split) == expected


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--loss 0", 1, "--loss"),
        ("--learning_rate nan", 1, "above 0"),
        ("--validation_split 1.5", 1, "from 0 to 1"),
        ("--num_of_trainable_ops -2", 1, "from -1"),
        ("--num_of_trainable_ops 3", 255, "1 to 2"),
        ("--num_of_trainable_ops 0", 255, "nothing would train"),
        ("--batch_size 23", 255, "do not fill one batch"),
        ("--validation_split 0.1", 255, "for validation do not fill"),
        ("--load_input:raw y.bin", 255, "whole samples of 40 bytes"),
        ("--load_input:raw empty.bin", 255, "has 0 bytes"),
        ("--load_expected:raw few.bin", 255, "x.bin has 22 samples, but few.bin has 2"),
        ("--load_expected:raw nan.bin", 255, "nan.bin holds NaN in row 21"),
        ("--checkpoint y.bin", 255, "y.bin"),
        ("--export_circle absent/out", 255, "there is no folder"),
    ],
)
def test_train_refuses_before_the_first_step(tool, problem, flags, status, message):
    floats(0).tofile("empty.bin")
    floats(2, 3).tofile("few.bin")
    np.float32([*floats(65), np.nan]).tofile("nan.bin")
    printed = tool(f"onert_train m.circle {DATA} {SETTINGS} {flags}", status=status)
    assert message in printed.err
    assert "Epoch" not in printed.out


def test_train_names_the_missing_settings(tool, problem):
    printed = tool(f"onert_train m.circle {DATA} --loss 1 --batch_size 2", status=255)
    assert "learning_rate, loss_reduction_type, optimizer" in printed.err


@pytest.mark.slow
def test_the_real_command_passes_everything_on(problem):
    assert "--load_input:raw" in run("compat", "onert_train", "--help").stdout
    assert run("compat", "onert_run", "--version").stdout.startswith("onert_run (nnfw runtime: v")
    assert "nothing.circle" in run("compat", "onert_run", "nothing.circle", status=1).stderr
    run("compat", "onert_run", "y.bin", status=255)
    assert "onert_run" in run("compat", "onert_fly", status=2).stderr
    line = f"{DATA} {SETTINGS} --num_of_trainable_ops -1 --epoch=2 m.circle"
    assert len(epoch_values(run("compat", "onert_train", *line.split()).stdout)) == 2


def test_train_reproduces_onerts_recorded_runs(tool, corpus, tmp_path):
    folders = [path.parent for path in sorted((corpus / "onert").glob("*/case.json"))]
    assert len(folders) == 9
    for folder in folders:
        case = json.loads((folder / "case.json").read_text())
        flags = {
            "batch_size": case["batch_size"],
            "learning_rate": case["learning_rate"],
            "loss": 1 if case["loss"] == "mse" else 2,
            "loss_reduction_type": 2 if case["reduction"] == "sum" else 1,
            "optimizer": 1 if case["optimizer"] == "sgd" else 2,
            "num_of_trainable_ops": case["num_trainable_ops"],
            "checkpoint": folder / "step5.ckpt",
        }
        with np.load(folder / "data.npz") as data:
            data["inputs"][5:].tofile("x.bin")
            data["targets"][5:].tofile("y.bin")
        printed = tool(
            f"onert_train {DATA} --epoch 1 --export_circle out --export_checkpoint ckpt",
            folder / "model.circle",
            *(f"--{name}={value}" for name, value in flags.items()),
        )
        loss = np.mean(case["losses"][5:])
        np.testing.assert_allclose(epoch_values(printed.out), [[loss]], rtol=1e-4, atol=1e-4)
        trained = weights_of(folder / "trained.circle")
        for actual, wanted in zip(weights_of("out"), trained, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=2e-5)
        written, recorded = (tmp_path / "ckpt").read_bytes(), (folder / "step10.ckpt").read_bytes()
        assert (len(written), written[:20], written[-8:]) == (
            len(recorded),
            recorded[:20],
            recorded[-8:],
        )
