"""Where tests find the repository's other files."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
STORED = TESTS / "stored"
DOCS = TESTS.parent / "docs"
EXAMPLES = TESTS.parent / "examples"
