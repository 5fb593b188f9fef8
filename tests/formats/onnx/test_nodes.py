"""ONNX's own node tests: each passes or is refused."""

import pytest

from circlet.formats.onnx.operators import TRANSLATIONS
from support.onnx_conformance import run_all
from support.paths import DOCS


@pytest.fixture(scope="module")
def outcomes():
    return run_all()


@pytest.mark.slow
def test_no_case_gives_a_wrong_answer_or_a_raw_exception(outcomes):
    assert [(each.name, each.detail) for each in outcomes if each.verdict == "wrong"] == []


@pytest.mark.slow
def test_most_cases_pass(outcomes):
    assert sum(each.verdict == "passed" for each in outcomes) >= 1350


@pytest.mark.slow
def test_nine_in_ten_of_the_claimed_cases_pass(outcomes):
    claimed = [each.verdict for each in outcomes if each.claimed]
    assert claimed.count("passed") >= 0.9 * len(claimed)


def test_the_manual_names_every_operator():
    manual = (DOCS / "onnx.md").read_text()
    assert [name for name in TRANSLATIONS if f"`{name}`" not in manual] == []
