"""Markdown tables, and putting them between their marks on a page of the manual."""

from collections.abc import Iterable, Sequence
from pathlib import Path

PAGES = Path(__file__).parent.parent / "docs" / "reference"

Row = Sequence[str | int]


def table(rows: Iterable[Row], text_columns: int = 1) -> str:
    """The first row is the header. The columns after `text_columns` are aligned as numbers."""
    header, *body = rows
    alignment = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    lines = []
    for row in (header, alignment, *body):
        cells = (cell if isinstance(cell, str) else f"{cell:,}" for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def marks(section: str) -> tuple[str, str]:
    return f"<!-- {section}: begin -->", f"<!-- {section}: end -->"


def write_section(page: Path, section: str, text: str) -> None:
    begin, end = marks(section)
    before, _, rest = page.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} must hold {begin} and then {end}")
    page.write_text("\n\n".join([before + begin, text, end + after]))
