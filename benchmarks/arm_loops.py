"""Finding a function's inner loops in Arm assembly, and counting what is in them."""

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass

BRANCH = re.compile(r"(b|b\.?(eq|ne|cs|cc|hs|lo|mi|pl|hi|ls|ge|lt|gt|le)|cbn?z|tbn?z)(\.w)?\s")
LEAVES = re.compile(r"(ret|br|bx)\b|pop.*pc")
ARITHMETIC = re.compile(r"f(ml[as]|mul|add|sub)\s+v\d+\.4s|v(ml[as]|mul|add|sub)\.f32\s+q")
VECTOR_ON_STACK = re.compile(r"(ld|st)\w+\s+[qd]\d.*\[sp|v(ld|st)\S+\s+\{?[qd]\d.*\[sp")


@dataclass(frozen=True)
class Loop:
    lines: tuple[str, ...]

    def count(self, pattern: str | re.Pattern[str]) -> int:
        return sum(1 for line in self.lines if re.match(pattern, line))

    @property
    def arithmetic(self) -> int:
        """Multiply-adds of whole vectors, and the sums and products that take their place."""
        return self.count(ARITHMETIC)

    @property
    def loads(self) -> int:
        return self.count("v?ld")

    @property
    def spills(self) -> int:
        """Loads and stores of vector registers on the stack."""
        return self.count(VECTOR_ON_STACK)


def function_lines(assembly: str, name: str) -> list[str]:
    """Its labels and instructions."""
    body = re.search(rf"^{name}:.*?^\s*\.size\s+{name},", assembly, re.M | re.S)
    if body is None:
        raise LookupError(f"the assembly has no function {name}")
    lines = (re.split(r"//|@", line)[0].strip() for line in body[0].splitlines()[1:])
    return [line for line in lines if line.endswith(":") or line[:1].isalpha()]


def loops_in(lines: list[str]) -> Iterator[Loop]:
    """For each label, the way back to it that has the fewest instructions."""
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.endswith(":")}
    for start in labels.values():
        paths: list[tuple[int, int, tuple[str, ...]]] = [(0, start + 1, ())]
        seen = set()
        while paths:
            _, at, path = heapq.heappop(paths)
            if at == start:
                yield Loop(path)
                break
            if at in seen or at == len(lines):
                continue
            seen.add(at)
            line = lines[at]
            if not line.endswith(":"):
                path += (line,)
            if BRANCH.match(line) and (target := labels.get(line.split()[-1])) is not None:
                heapq.heappush(paths, (len(path), target, path))
            if not (re.match(r"b(\.w)?\s", line) or LEAVES.match(line)):
                heapq.heappush(paths, (len(path), at + 1, path))
