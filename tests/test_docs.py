"""Generated pages say what the code does."""

import runpy
from pathlib import Path

import pytest

import circlet
from support.net import Net

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def generated():
    return runpy.run_path(str(ROOT / "tools" / "generate_operator_docs.py"))["render"]()


def test_the_operator_page_is_current(generated):
    page = (ROOT / "docs" / "reference" / "operators.md").read_text(encoding="utf-8")
    assert page == generated, "run tools/generate_operator_docs.py"


@pytest.mark.parametrize(
    "row",
    [
        "| `CONV_2D` | filters (1), bias (2) | yes |",
        "| `GRU` | inputs 1 to 4 | yes | Circle only.",
        "| `FLOOR` |  | stops |",
        "| `LESS` |  | stops |",
    ],
)
def test_the_operator_page_tells_parameters_and_stops(generated, row):
    assert row in generated


def two_layer_plan():
    net = Net()
    hidden = net.dense(net.input(1, 4), 8, bias=False, activation="RELU")
    model = net.model(net.dense(hidden, 2, bias=False))
    for tensor, name in zip(model.graph.tensors, ("x", "w1", "hidden", "w2", "y"), strict=True):
        tensor.name = name
    return circlet.plan(net.model(), loss="mse", optimizer="sgd", target="cortex-m4")


@pytest.mark.parametrize("stage", ["loaded", "primitives", "autodiff", "order", "place"])
def test_the_architecture_page_shows_real_dumps(stage):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert f"```text\n{two_layer_plan().dump(stage).rstrip()}\n```" in page
