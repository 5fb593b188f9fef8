"""ONNX's own node tests: each passes or is refused."""

from pathlib import Path

import onnx
import pytest

from circlet.formats.onnx.integer.forms import ROUNDING_LSTM
from circlet.formats.onnx.operators import TRANSLATIONS
from support.onnx_conformance import run_all
from support.paths import DOCS

PASSING = Path(__file__).with_name("passing_nodes.txt")
LISTED_FOR = "1.24."


@pytest.fixture(scope="module")
def outcomes():
    return run_all()


@pytest.mark.slow
def test_no_case_gives_a_wrong_answer_or_a_raw_exception(outcomes):
    assert [(each.name, each.detail) for each in outcomes if each.verdict == "wrong"] == []


@pytest.mark.slow
def test_the_listed_cases_pass(outcomes):
    """Another release of onnx has other cases, so only that of the list must match it whole."""
    listed = {f"test_{name}" for name in PASSING.read_text().split()}
    passed = {each.name for each in outcomes if each.verdict == "passed"}
    assert [(each.name, each.detail) for each in outcomes if each.name in listed - passed] == []
    if onnx.__version__.startswith(LISTED_FOR):
        assert passed == listed
    else:
        assert len(passed & listed) > len(listed) / 2, "the cases were renamed; list them anew"


def test_the_manual_names_every_operator():
    manual = "".join(page.read_text() for page in (DOCS / "reference").glob("onnx*.md"))
    names = [name.rpartition(".")[2] for name in TRANSLATIONS if ROUNDING_LSTM not in name]
    assert [name for name in names if f"`{name}`" not in manual] == []
