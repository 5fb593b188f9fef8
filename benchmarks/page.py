"""Puts a run's tables and chart into docs/reference/performance.md."""

from pathlib import Path

from benchmarks.chart import TITLE, speed_up_chart
from benchmarks.report import Run, markdown

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "performance.md"
BEGIN = "<!-- results: begin -->"
END = "<!-- results: end -->"


def update_page(run: Run, page: Path = PAGE) -> None:
    before, _, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} must hold {BEGIN} and then {END}")
    paragraphs = [markdown(run)]
    if run.generated:
        chart = page.with_suffix(".svg")
        chart.write_text(speed_up_chart(run.generated))
        paragraphs.insert(0, f"![{TITLE}]({chart.name})")
    page.write_text("\n\n".join([before + BEGIN, *paragraphs, END + after]))
