"""Results as Markdown tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median

from benchmarks.page import table
from benchmarks.peers import PEERS
from benchmarks.results import Comparison, HeadTraining, Result

NOISY_MEDIAN_TO_MINIMUM = 1.5
NOISE_WARNING = (
    f"Some medians exceed {NOISY_MEDIAN_TO_MINIMUM} times their minimum: the machine was probably "
    "busy, and the time ratios are not reliable."
)

Figure = Callable[[Result], str]


@dataclass
class Run:
    cpu: str
    instruction_set: str
    threads: int
    rounds: int
    generated: list[Comparison] = field(default_factory=list)
    deployed: list[Comparison] = field(default_factory=list)
    inference: list[Comparison] = field(default_factory=list)
    int8_inference: list[Comparison] = field(default_factory=list)
    heads: list[HeadTraining] = field(default_factory=list)

    @property
    def results(self) -> list[Result]:
        comparisons = [*self.generated, *self.deployed, *self.inference, *self.int8_inference]
        compared = [result for comparison in comparisons for result in comparison.results]
        return compared + [result for head in self.heads for result in head.results]


def markdown(run: Run) -> str:
    paragraphs = [_caption(run)]
    if run.generated:
        paragraphs += ["### Generated workloads", *_training_section(run.generated)]
    if run.deployed:
        paragraphs += ["### MLPerf Tiny files", *_training_section(run.deployed)]
    if run.inference:
        paragraphs += ["### Inference on the MLPerf Tiny files", *_speed_section(run.inference)]
    if run.int8_inference:
        paragraphs += ["### Inference on the int8 files", *_speed_section(run.int8_inference)]
    if run.heads:
        paragraphs += ["### Training the last layer, in float and int8", *_head_section(run.heads)]
    finished = [result for result in run.results if not result.error]
    if any(r.median_step > NOISY_MEDIAN_TO_MINIMUM * r.fastest_step for r in finished):
        paragraphs.append(NOISE_WARNING)
    return "\n\n".join(paragraphs)


def _caption(run: Run) -> str:
    versions = {PEERS[r.peer].title: r.version for r in run.results if r.version}
    frameworks = ", ".join(f"{title} {version}" for title, version in versions.items())
    return (
        f"{run.cpu} ({run.instruction_set}); threads: {run.threads}; rounds: {run.rounds}.\n"
        f"{frameworks}."
    )


def _training_section(comparisons: Sequence[Comparison]) -> list[str]:
    def peak_rss(result: Result) -> str:
        return _number(median(result.peak_rss_bytes) / 2**20)

    def first_step(result: Result) -> str:
        return _number(min(result.first_step_seconds))

    return [
        *_speed_section(comparisons),
        "Peak RSS in MiB:",
        _figure_table(comparisons, peak_rss),
        "Seconds from process start to the end of the first step:",
        _figure_table(comparisons, first_step),
    ]


def _step_time(result: Result) -> str:
    return f"{_number(1000 * result.fastest_step)} ({_number(1000 * result.median_step)})"


def _head_section(heads: Sequence[HeadTraining]) -> list[str]:
    header = ["Model", "Batch", "Float step", "int8 step", "Speed-up", "Float RAM", "int8 RAM"]
    rows, failures = [], []
    for head in heads:
        in_float, in_int8 = head.results
        errors = [result.error for result in head.results if result.error]
        failures += [f"- Circlet on `{head.model}`: **failed**: {error}." for error in errors]
        times = ["-" if result.error else _step_time(result) for result in head.results]
        speed_up = None if errors else in_float.fastest_step / in_int8.fastest_step
        sizes = [_number(size / 1024) for size in head.ram_bytes]
        rows.append([head.model, str(head.batch_size), *times, _ratio(speed_up), *sizes])
    caption = "Milliseconds, as minimum (median), and the plan's RAM in KiB:"
    return [caption, table([header, *rows]), *(["\n".join(failures)] if failures else [])]


def _speed_section(comparisons: Sequence[Comparison]) -> list[str]:
    header = ["Model", "Batch", *_titles(comparisons), "Speed-up"]
    rows = [
        [c.model, str(c.batch_size), *_cells(c, _step_time), _ratio(c.speed_up)]
        for c in comparisons
    ]
    speed_ups = [comparison.speed_up for comparison in comparisons]
    # A mean that left out a failed workload would not be the mean of the table.
    mean = None if None in speed_ups else geometric_mean(filter(None, speed_ups))
    summary = ["**Geometric mean**", *[""] * (len(header) - 2), f"**{_ratio(mean)}**"]
    if comparisons[0].one_thread:
        header.append(f"Circlet, {comparisons[0].circlet.threads} threads over 1")
        summary.append("")
        for row, comparison in zip(rows, comparisons, strict=True):
            row.append(_ratio(comparison.gain_from_threads))
    is_int8 = comparisons[0].reference_steps is not None
    return [
        "Milliseconds, as minimum (median). The speed-up is over the fastest other framework:",
        table([header, *rows, summary]),
        _int8_verdict(comparisons) if is_int8 else _verdict(comparisons),
    ]


def _int8_verdict(comparisons: Sequence[Comparison]) -> str:
    """XNNPACK rounds in its own way, so both are held against the reference kernels."""
    lines = ["The outputs' largest distance from LiteRT's reference kernels, in int8 steps:", ""]
    for comparison in comparisons:
        parts = []
        for result in comparison.results:
            steps = comparison.steps_from_reference(result)
            found = f"**failed**: {result.error}" if result.error else f"{steps:g}"
            parts.append(f"{PEERS[result.peer].title} {found}")
        warning = " **Circlet's outputs are wrong.**" if comparison.is_circlet_wrong else ""
        lines.append(f"- `{comparison.model}`: {', '.join(parts)}.{warning}")
    return "\n".join(lines)


def _verdict(comparisons: Sequence[Comparison]) -> str:
    checked = "losses" if comparisons[0].is_training else "outputs"
    notes = [
        f"- {PEERS[result.peer].title} on `{comparison.model}`: {problem}."
        for comparison in comparisons
        for result in comparison.results
        if (problem := _problem(comparison, result))
    ]
    if not notes:
        return f"All {checked} agree with Circlet's."
    return "\n".join([f"The {checked} agree with Circlet's, except as follows.", "", *notes])


def _problem(comparison: Comparison, result: Result) -> str | None:
    if result.error:
        return result.error if result.is_expected else f"**failed**: {result.error}"
    wrong = comparison.disagreement(result)
    if wrong is None:
        return None
    if not comparison.is_training:
        return "**the outputs differ**"
    expected = comparison.circlet.checks[0]
    return f"**the losses differ**: {_listed(wrong)}, against {_listed(expected)}"


def _titles(comparisons: Sequence[Comparison]) -> list[str]:
    return [PEERS[r.peer].title for r in (comparisons[0].circlet, *comparisons[0].peers)]


def _cells(comparison: Comparison, figure: Figure) -> list[str]:
    results = (comparison.circlet, *comparison.peers)
    return ["-" if result.error else figure(result) for result in results]


def _figure_table(comparisons: Sequence[Comparison], figure: Figure) -> str:
    rows = [[comparison.model, *_cells(comparison, figure)] for comparison in comparisons]
    return table([["Model", *_titles(comparisons)], *rows])


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _listed(losses: list[float]) -> str:
    return ", ".join(f"{loss:#.6g}" for loss in losses)
