"""The README's and the tutorial's examples run, and the manual's links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import circlet
from support.net import Net
from support.sounds import tones

ROOT = Path(__file__).parent.parent
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")]
)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_examples(page, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shells = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}
    for language, code in BLOCK.findall((ROOT / page).read_text()):
        is_output = language == "text"
        if not is_output and not code.startswith(
            "make demo"
        ):  # that is how these tests came to run
            command = [*shells[language], code]
            subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, check=True)


def test_the_readme(tmp_path):
    net = Net()
    frames = net.pool("AVERAGE", net.input(1, 49, 10, 1), (49, 1), (49, 1))
    circlet.save(net.model(net.dense(net.reshape(frames, 1, 10), 12)), tmp_path / "keywords.tflite")
    tones(tmp_path / "recordings", 3, pitches={f"word{n}": 150 * 1.4**n for n in range(10)})
    run_examples("README.md", tmp_path)
    assert circlet.load(tmp_path / "digits.tflite").outputs[0].shape == (1, 10)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    run_examples("docs/tutorial.md", tmp_path)
    test = circlet.load_data(tmp_path / "turned.npz").test
    for name, low, high in (("deployed", 0, 0.4), ("tuned", 0.9, 1), ("learned", 0.8, 1)):
        model = circlet.load(tmp_path / f"{name}.tflite")
        assert low <= circlet.evaluate(model, *test)["accuracy"] <= high


def sections_of(page):
    """The text under each heading, by its anchor."""
    parts = re.split(r"^#+ (.*)", BLOCK.sub("", page.read_text()), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in parts[1::2]]
    return dict(zip(anchors, parts[2::2], strict=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in sections_of(target), link


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    links = re.findall(r"\]\(([^)#]+)", index.read_text())
    linked = {(index.parent / link).resolve() for link in links}
    pages = [page for page in ROOT.glob("docs/**/*.md") if page != index]
    assert pages
    assert [page for page in pages if page.resolve() not in linked] == []


def test_every_public_name_is_in_the_reference():
    text = "".join((ROOT / f"docs/reference/{page}.md").read_text() for page in ("api", "training"))
    assert [name for name in circlet.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


def test_the_readmes_figures_stand_where_their_links_lead():
    links = re.findall(
        r"\[(\d[\d,.]*) [^]]*\]\(([^)#]+)#?(.*?)\)", (ROOT / "README.md").read_text()
    )
    assert len(links) >= 6
    for figure, file, anchor in links:
        text = sections_of(ROOT / file)[anchor] if anchor else (ROOT / file).read_text()
        assert figure in re.findall(r"\d[\d,.]*\d", text), (figure, file)
