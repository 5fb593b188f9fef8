"""What was measured on one model, and which of it can be trusted."""

from dataclasses import dataclass, field
from statistics import median

ROUNDING_TOLERANCE = 2e-5
"""As a share of the loss, or of an inference's largest output."""
UPDATE_TOLERANCE = 0.02
"""As a share of what the updates did to the loss. Adam magnifies rounding in tiny gradients."""
SOFTMAX_STEPS = 1
"""How far Circlet's int8 softmax may be from that of LiteRT's reference kernels."""


@dataclass
class Result:
    peer: str
    threads: int
    version: str | None = None
    error: str | None = None
    is_expected: bool = False
    """Whether the error is a known limit of the peer, or says why it was left out."""
    step_seconds: dict[str, list[float]] = field(default_factory=dict)
    """For each setting, every timed step of every round."""
    checks: list[list[float]] = field(default_factory=list)
    """The first losses, or outputs, of every setting in every round."""
    peak_rss_bytes: list[int] = field(default_factory=list)
    first_step_seconds: list[float] = field(default_factory=list)

    @property
    def best_setting(self) -> str:
        return min(self.step_seconds, key=lambda setting: min(self.step_seconds[setting]))

    @property
    def fastest_step(self) -> float:
        return min(self.step_seconds[self.best_setting])

    @property
    def median_step(self) -> float:
        return median(self.step_seconds[self.best_setting])


@dataclass
class Comparison:
    model: str
    batch_size: int
    is_training: bool
    circlet: Result
    peers: list[Result]
    one_thread: Result | None = None
    """Circlet again."""
    reference_steps: list[float] | None = None
    """For an int8 model, the outputs of LiteRT's reference kernels."""

    @property
    def results(self) -> list[Result]:
        return [self.circlet, *self.peers, *filter(None, [self.one_thread])]

    def _tolerance(self, expected: list[float]) -> float:
        if not self.is_training:
            return ROUNDING_TOLERANCE * max(map(abs, expected))
        # The first and last checked steps see the same batch. A tolerance tied to their difference
        # catches a peer that trains only some of the weights, however small the learning rate.
        effect_of_updates = abs(expected[-1] - expected[0])
        return ROUNDING_TOLERANCE * abs(expected[0]) + UPDATE_TOLERANCE * effect_of_updates

    def disagreement(self, result: Result) -> list[float] | None:
        """The first of a result's checks that departs from Circlet's, if any does."""
        if not self.circlet.checks:
            return None
        expected = self.circlet.checks[0]
        tolerance = self._tolerance(expected)
        for checks in result.checks:
            pairs = zip(checks, expected, strict=True)
            if not all(abs(actual - wanted) <= tolerance for actual, wanted in pairs):
                return checks
        return None

    def steps_from_reference(self, result: Result) -> float | None:
        if self.reference_steps is None or not result.checks:
            return None
        return max(
            abs(actual - wanted)
            for checks in result.checks
            for actual, wanted in zip(checks, self.reference_steps, strict=True)
        )

    @property
    def is_circlet_wrong(self) -> bool:
        return (self.steps_from_reference(self.circlet) or 0) > SOFTMAX_STEPS

    @property
    def fastest_peer(self) -> Result | None:
        """Also one whose losses differ: leaving it out could only flatter Circlet."""
        finished = [result for result in self.peers if not result.error]
        return min(finished, key=lambda result: result.fastest_step, default=None)

    @property
    def speed_up(self) -> float | None:
        if self.circlet.error or self.fastest_peer is None:
            return None
        return self.fastest_peer.fastest_step / self.circlet.fastest_step

    @property
    def gain_from_threads(self) -> float | None:
        if self.circlet.error or self.one_thread is None or self.one_thread.error:
            return None
        return self.one_thread.fastest_step / self.circlet.fastest_step


@dataclass
class HeadTraining:
    """The last layer of one architecture, trained in its float file and in its int8 file."""

    model: str
    batch_size: int
    results: tuple[Result, Result]
    ram_bytes: tuple[int, int]
    """Of each one's plan."""
