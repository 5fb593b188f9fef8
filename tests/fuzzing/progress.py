"""How far a target has got, over this run and the earlier ones on the same corpus."""

import json
import re
import time
from dataclasses import asdict, dataclass

HEADING = (
    "| Target | Inputs | Accepted | Edges | Last grew at input | Levelled off | CPU seconds |\n"
    "|---|---:|---:|---:|---:|---|---:|"
)
STATUS_LINE = re.compile(rb"^#\d+\s+(\w+)\s+cov: (\d+)", re.MULTILINE)


@dataclass
class Progress:
    inputs: int = 0
    accepted: int = 0
    edges: int = 0
    last_growth: int = 0
    seconds: float = 0

    @classmethod
    def read(cls, path):
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def write(self, path):
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    def has_levelled_off(self, stall):
        return self.inputs - self.last_growth >= stall

    def row(self, name, stall):
        counts = (self.inputs, self.accepted, self.edges, self.last_growth)
        cells = [f"`{name}`", *(f"{count:,}" for count in counts)]
        cells += ["yes" if self.has_levelled_off(stall) else "no", f"{self.seconds:,.0f}"]
        return f"| {' | '.join(cells)} |"


class Tracker:
    """Follows libFuzzer's log, since atheris has no other way to tell its coverage."""

    def __init__(self, log, path):
        self.progress = Progress.read(path)
        self.seconds = 0.0
        self.replaying = True
        self._log, self._path, self._clock = log.open("rb"), path, time.process_time()

    def read_log(self):
        for event, edges in STATUS_LINE.findall(self._log.read()):
            if event == b"INITED":
                self.replaying, self.progress.edges = False, int(edges)
            elif not self.replaying and int(edges) > self.progress.edges:
                self.progress.edges, self.progress.last_growth = int(edges), self.progress.inputs

    def count(self, accepted):
        """The inputs of the corpus were counted in the run that found them."""
        before, self._clock = self._clock, time.process_time()
        if not self.replaying:
            self.progress.inputs += 1
            self.progress.accepted += accepted
            self.progress.seconds += self._clock - before
            self.seconds += self._clock - before
            self.progress.write(self._path)
