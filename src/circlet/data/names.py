"""What the names of arrays, columns and folders say about them."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from circlet.formats.class_names import name_key
from circlet.support.errors import SettingsError, setting

TRAIN, VALIDATION, TEST = "train", "validation", "test"
PARTS = {
    **dict.fromkeys(("train", "training", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing", "tst", "holdout"), TEST),
}
SHORT_PARTS = {"tr": TRAIN, "va": VALIDATION, "te": TEST}
"""They count only beside x or y."""
_PART = "|".join([*PARTS, *SHORT_PARTS])
GLUED = re.compile(rf"([xy])({_PART})|({_PART})([xy]|set|data|images|labels)")
FILLERS = ("set", "dataset", "split", "orig")
BOOKKEEPING = re.compile(
    r"(.*_)?(ids?|uuid|idx|indices|date|datetime|time_?stamps?|(file_?)?paths?|file_?names?)"
    r"|(elapsed_)?(time|timestamp|elapsed)(_([mun]?s|secs?|seconds|min|utc|step))?|unnamed.*"
    r"|(sample|row|frame)(_(no|nr|number|index))?|index"
    r"|no|nr|seconds?|secs?|millis|ms|files?|names?|notes|comments?|remarks?|"
)
CONTENT = {"class", "label", "target", "category", "y", "input", "token"}
"""As in class_id."""
NAMES_SHOWN = 12
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


class Name(NamedTuple):
    part: str | None
    stem: str
    """The rest, in lower case with underscores: x_0 for X0_train."""


def words_of(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return re.findall(r"[^\W\d_]+|\d+", name_key(spaced))


def parsed(name: str) -> Name:
    words: list[str] = []
    for word in words_of(name):
        glued = GLUED.fullmatch(word)
        words += filter(None, glued.groups()) if glued else [word]
    known = PARTS | SHORT_PARTS if {"x", "y"} & set(words) else PARTS
    parts = {known[word] for word in words if word in known}
    if len(parts) != 1:
        return Name(None, "_".join(words))
    rest = [word for word in words if word not in known and word not in FILLERS]
    return Name(parts.pop(), "_".join(rest))


def is_bookkeeping(name: str) -> bool:
    """Whether it tells which sample this is, or when it was taken, rather than what it holds."""
    words = words_of(name)
    return not CONTENT.intersection(words) and BOOKKEEPING.fullmatch("_".join(words)) is not None


def listed(names: Iterable[object]) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:NAMES_SHOWN]) + (", ..." if len(texts) > NAMES_SHOWN else "")


class Skipped:
    """What the user asked to leave out: names, or patterns with wildcards."""

    def __init__(self, given: str | Sequence[str] | None) -> None:
        patterns = given.split(",") if isinstance(given, str) else given or ()
        if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
            raise SettingsError(f"{setting('skip')} takes a list of names, not {given!r}")
        self._patterns = {name_key(pattern).rstrip("/"): pattern for pattern in patterns}
        self._unmet = dict(self._patterns)

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def has_number(self, number: int) -> bool:
        """No wildcard stands for a column's number."""
        return str(number) in self._patterns and self.has(str(number))

    def has(self, *spellings: str) -> bool:
        met = [
            pattern
            for pattern in self._patterns
            for key in map(name_key, spellings)
            if key == pattern or fnmatchcase(key, pattern)
        ]
        for pattern in met:
            self._unmet.pop(pattern, None)
        return bool(met)

    def check_all_met(self, path: object) -> None:
        if self._unmet:
            raise SettingsError(f"{path} has no {listed(map(repr, self._unmet.values()))} to skip")
