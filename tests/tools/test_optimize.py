"""`circlet optimize`, and the comparison that guards what it writes."""

import re

import numpy as np
import pytest

import circlet
from circlet.ir import Node, Tensor
from circlet.passes import driver
from circlet.passes.editor import Pass, sweeping
from circlet.tools.comparison import compare
from circlet.tools.optimize import save_optimized
from support.command import run, run_json
from support.net import Net, random_batch
from support.oracles import Float64Model, assert_close, run_litert
from support.paths import DOCS


def nchw_model(last=None):
    """A convolution and its BatchNorm, as a converter from PyTorch leaves them."""
    net = Net()
    x = net.op("TRANSPOSE", net.input(1, 3, 5, 4), net.ints([0, 2, 3, 1]))
    x = net.op("TRANSPOSE", net.conv(x, 6), net.ints([0, 3, 1, 2]))
    x = net.op("ADD", net.op("MUL", x, net.weight(6, 1, 1)), net.weight(6, 1, 1))
    return net.model(net.op(last, x) if last else x)


@pytest.fixture
def source(tmp_path):
    circlet.save(nchw_model("RELU"), tmp_path / "in.circle")
    return tmp_path / "in.circle"


@pytest.fixture
def sabotage(monkeypatch):
    """Adds a rule to the passes, where Session would run it too."""

    def install(op, rule):
        wrong = Pass("wrong", "", sweeping(([op], rule)))
        passes = [wrong, *driver.PASSES]
        monkeypatch.setattr("circlet.passes.driver.PASSES", passes)
        monkeypatch.setattr("circlet.tools.optimize.PASSES", passes)

    return install


def drop(e, node):
    return node.operands[0]


@pytest.mark.slow
def test_the_table_and_the_file(source):
    target = source.with_name("out.tflite")
    lines = run("optimize", source, "-o", target, "--nhwc-inputs", "--nhwc-outputs").stdout
    table = {row[0]: row[1:] for row in map(str.split, lines.splitlines())}
    assert table["TRANSPOSE"] == ["2", "0"]
    assert table["operators"] == ["6", "1"]
    assert table["bytes"] == [f"{path.stat().st_size:,}" for path in (source, target)]
    assert "Same results" in lines

    model = circlet.load(source)
    (x,) = random_batch(model.inputs, 2)
    (actual,) = run_litert(target, [x.transpose(0, 2, 3, 1)])
    assert_close(actual, Float64Model(model).run([x])[0].transpose(0, 2, 3, 1))


@pytest.mark.slow
def test_only_skip_and_no_compare(source):
    chosen = ["--only", "push-transposes,fold-scale-shift", "--only", "fuse-activations"]
    chosen += ["--skip", "fuse-activations", "--no-compare", "--nhwc-outputs"]
    report = run_json("optimize", source, "-o", source.with_name("out.nnpackage"), *chosen)
    assert report["after"]["operators"] == {"CONV_2D": 1, "RELU": 1, "TRANSPOSE": 1}
    assert report["comparison"]["compared"] is False


def test_the_list_and_the_docs_have_every_pass():
    listed = run_json("optimize", "--list")
    assert listed == {one.name: one.summary for one in driver.PASSES}
    text = (DOCS / "reference" / "optimizer.md").read_text()
    section = text.split("## Passes")[1].split("\n## ")[0]
    assert re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE) == list(listed)


def test_mistakes_are_explained(source):
    run("optimize", source, status=2)
    with pytest.raises(circlet.SettingsError, match="no pass 'fold'"):
        save_optimized(circlet.load(source), source.with_name("out.circle"), only="fold")
    with pytest.raises(circlet.OutputError, match=r"\.tflite or \.circle"):
        save_optimized(circlet.load(source), source.with_name("out.onnx"))
    assert list(source.parent.iterdir()) == [source]


@pytest.mark.slow
def test_convert_optimizes_unless_told_not_to(source):
    target = source.with_name("out.tflite")
    report = run_json("convert", source, "-o", target, "--nhwc-inputs", "--nhwc-outputs")
    assert report["inputs"][0]["shape"] == [1, 5, 4, 3]
    assert report["comparison"]["compared"]
    assert len(circlet.load(target).graph.nodes) == 1
    run("convert", source, "-o", target, "--no-optimize")
    assert len(circlet.load(target).graph.nodes) == 6


def test_the_extension_decides_which_operators_may_appear(tmp_path):
    net = Net()
    x = net.input(1, 2, 6)
    power = net.op("MEAN", net.op("MUL", x, x), net.ints([2]), keep_dims=True)
    net.op("MUL", x, net.op("RSQRT", net.op("ADD", power, net.constant(1e-3))))
    assert save_optimized(net.model(), tmp_path / "a.circle").after.operators == {"RMS_NORM": 1}
    assert "RSQRT" in save_optimized(net.model(), tmp_path / "a.tflite").after.operators


@pytest.mark.parametrize("last", ["SOFTMAX", "LOGISTIC", "ARG_MAX"])
def test_a_wrong_pass_is_caught_behind_saturation(last, sabotage, tmp_path):
    net = Net()
    logits = net.op(
        "ADD", net.op("MUL", net.input(1, 3), net.weight(3)), net.constant([99, -99, -99])
    )
    y = net.op(last, logits, *([net.ints(1)] if last == "ARG_MAX" else []))
    model = net.model(y if last == "ARG_MAX" else net.reshape(y, 1, 3, 1))
    sabotage("MUL", drop)

    wrong, inputs = circlet.optimize(model, compare=False), random_batch(model.inputs, 4)
    assert_close(Float64Model(wrong).run(inputs)[0], Float64Model(model).run(inputs)[0], 1e-12)
    with pytest.raises(circlet.ComparisonError, match="logits"):
        circlet.optimize(model)
    target = tmp_path / "out.circle"
    target.write_bytes(b"earlier")
    with pytest.raises(circlet.ComparisonError):
        save_optimized(model, target)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(("factor", "is_caught"), [(1.00001, False), (1.001, True)])
def test_the_tolerance_holds_beside_a_mask(factor, is_caught, sabotage):
    net = Net()
    scaled = net.op("MUL", net.input(1, 3), net.constant(factor))
    net.op("ADD", scaled, net.constant([0, 0, -1e9]))
    sabotage("MUL", drop)
    if is_caught:
        with pytest.raises(circlet.ComparisonError, match=r"by 0\.001 "):
            circlet.optimize(net.model())
    else:
        assert len(circlet.optimize(net.model()).graph.nodes) == 1


def test_a_pass_that_is_right_only_for_one_sample_is_caught(sabotage):
    net = Net()
    x = net.input(1, 3, unknown_axes=(0,))
    net.op("TANH", net.op("CUMSUM", x, net.ints(0)))
    sabotage("CUMSUM", drop)
    with pytest.raises(circlet.ComparisonError):
        circlet.optimize(net.model())


def test_logits_are_found_on_either_side_of_a_transpose(tmp_path):
    model = nchw_model("LOGISTIC")
    for nhwc in (False, True):
        report = save_optimized(model, tmp_path / "a.circle", nhwc_inputs=nhwc, nhwc_outputs=nhwc)
        assert report.comparison.at_logits
        assert "MUL" not in report.after.operators


def lookup(table, offset=0):
    net = Net()
    ids = net.op("ADD", net.integers(1, 40, values=range(1)), net.ints(offset))
    return net.model(net.op("GATHER", net.constant(table), ids))


def test_integer_inputs_reach_the_whole_table_and_no_further():
    table = np.arange(14.0).reshape(7, 2)
    assert compare(lookup(table), lookup(table)).difference == 0
    assert compare(lookup(table, 5), lookup(table, 5)).difference == 0
    assert "rejects random input" in compare(lookup(table, 7), lookup(table, 7)).reason
    with pytest.raises(circlet.ComparisonError):
        compare(lookup(table), lookup(np.minimum(table, 11)))


def test_positive_noise_is_tried_before_giving_up():
    def root_of(sign):
        net = Net()
        return net.model(net.op("SQRT", net.op("MUL", net.input(1, 9), net.constant(sign))))

    assert compare(root_of(1), root_of(1)).difference == 0
    assert "NaN" in compare(root_of(-1), root_of(-1)).reason


def test_a_model_that_cannot_run_is_written_with_the_reason(tmp_path, caplog):
    net = Net()
    x = net.op("MUL", net.input(1, 4), net.constant(1))
    net.nodes.append(Node("MATRIX_DIAG", (x,), (Tensor("y", (1, 4, 4)),)))
    report = save_optimized(net.model(), tmp_path / "a.tflite")
    assert report.after.operators == {"MATRIX_DIAG": 1}
    assert re.match("Not compared.*MATRIX_DIAG", report.comparison.describe())
    circlet.optimize(net.model())
    assert "Not compared" in caplog.text


def test_real_models(corpus, tmp_path):
    def optimized(name):
        return save_optimized(circlet.load(corpus / "models" / name), tmp_path / "a.tflite")

    assert optimized("resnet8_int8.tflite").comparison.difference == 0
    assert optimized("resnet8_f32.tflite").comparison.at_logits
    assert optimized("mnist_cnn.onnx").comparison.difference < 1e-5
