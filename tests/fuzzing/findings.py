"""Running one input, and keeping a sample of each kind of fault."""

import resource
import shutil
import signal
import traceback
import warnings
from pathlib import Path

RESULTS = Path("build/fuzz")
HANG_SECONDS = 10
RUNAWAY_BYTES = 512 << 20


class Hang(BaseException):
    """Not an Exception, so that nothing on its way can take it for a refusal."""


def _raise_hang(number, frame):
    raise Hang


def _peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _kind(error):
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if "/src/circlet/" in frame.filename][-1:] or frames[-1:]
    return f"{type(error).__name__}-{Path(last[0].filename).stem}-{last[0].lineno}"


def emptied_folder(name):
    shutil.rmtree(RESULTS / name, ignore_errors=True)
    (RESULTS / name).mkdir(parents=True)
    return RESULTS / name


def report(folder, outcome):
    """Prints a line of results, and returns whether the folder is free of faults."""
    faults = sorted(path for path in folder.iterdir() if path.suffix != ".txt")
    print(outcome)
    print("".join(f"    {path}\n" for path in faults), end="", flush=True)
    return not faults


class Findings:
    """Goes on after a fault, so that one run shows them all."""

    def __init__(self, target, scratch, folder):
        self._target, self._scratch, self._folder = target, scratch, folder
        self.runs = self.accepted = 0
        signal.signal(signal.SIGPROF, _raise_hang)

    def run(self, content):
        """Returns whether the input was accepted."""
        self.runs += 1
        accepted, peak = False, _peak_bytes()
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", RuntimeWarning)
                accepted = self._target.accepts(content, self._scratch)
        except (Exception, Hang) as error:
            self._keep(_kind(error), content, traceback.format_exc())
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if _peak_bytes() - peak > RUNAWAY_BYTES:
            self._keep(f"memory-{self.runs}", content, f"It took {_peak_bytes() - peak:,} bytes.\n")
        self.accepted += accepted
        return accepted

    def _keep(self, kind, content, explanation):
        sample = self._folder / f"{kind}.input"
        if not sample.exists():
            sample.write_bytes(content)
            sample.with_suffix(".txt").write_text(explanation, errors="backslashreplace")
