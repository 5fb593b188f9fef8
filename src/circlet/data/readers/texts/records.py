"""The samples in a file of JSON or a table, each as its fields by name."""

import itertools
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from circlet.data.names import JSON_LINES_SUFFIXES
from circlet.data.readers.encodings import MOST_LINE_CHARACTERS
from circlet.data.readers.tables.cells import SAMPLED_ROWS, encoding_of
from circlet.support.errors import DataError, setting

JSON_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")
PIECE_CHARACTERS = 1 << 14
SAMPLED_CHARACTERS = 1 << 20


class Record(NamedTuple):
    place: str
    """Its file and line, for messages."""
    fields: dict[str, Any]
    is_row: bool = False
    """Of a table, whose cells have lost the spaces around them."""


def _encoding_for(path: Path, given: str | None) -> str:
    """JSON is always Unicode, and telling other encodings apart takes 25 MiB for good."""
    if given is not None or path.suffix.lower() not in JSON_SUFFIXES:
        return encoding_of(path, given)
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _reading(path: Path, encoding: str | None, size: int, by_lines: bool) -> Iterator[str]:
    unreadable = DataError(
        f"{path} cannot be read as text; name its encoding with {setting('encoding', ...)}"
    )
    try:
        encoding = _encoding_for(path, encoding)
    except DataError:  # its message is about tables of numbers
        raise unreadable from None
    try:
        with path.open(encoding=encoding) as file:
            read = file.readline if by_lines else file.read
            while piece := read(size):
                if "\0" in piece:
                    raise DataError(f"{path} has a NUL character, so it is no text")
                yield piece.removeprefix("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise unreadable from None


def pieces_of(path: Path, encoding: str | None) -> Iterator[str]:
    return _reading(path, encoding, PIECE_CHARACTERS, by_lines=False)


def lines_of(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """The place and text of each that is not blank."""
    lines = _reading(path, encoding, MOST_LINE_CHARACTERS + 1, by_lines=True)
    for number, line in enumerate(lines, 1):
        place = f"{path}, line {number}"
        if len(line) > MOST_LINE_CHARACTERS:
            raise DataError(f"{place} has more than {MOST_LINE_CHARACTERS:,} characters")
        if text := line.strip():
            yield place, text


def whole_text(path: Path, encoding: str | None) -> str:
    most = MOST_LINE_CHARACTERS // PIECE_CHARACTERS
    pieces = list(itertools.islice(pieces_of(path, encoding), most + 1))
    if len(pieces) > most:
        raise DataError(
            f"{path} has more than {MOST_LINE_CHARACTERS:,} characters; save it as JSON Lines, "
            "with a sample in each line"
        )
    return "".join(pieces)


def _start_of(path: Path, encoding: str | None) -> str:
    return "".join(next(pieces_of(path, encoding), "")[:256].split())


def is_json(path: Path, encoding: str | None) -> bool:
    if path.suffix.lower() in JSON_SUFFIXES:
        return True
    return _start_of(path, encoding).startswith(('{"', '[{"'))


def _parsed(text: str, place: str, is_file: bool = False) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        place = f"{place}, line {error.lineno}" if is_file else place
        advice = "; each line must be a whole sample" if text == "{" else ""
        raise DataError(
            f"{place} is no JSON: {error.msg.removesuffix(' at')} at column {error.colno}{advice}"
        ) from None
    except (ValueError, RecursionError):
        raise DataError(f"{place} is nested too deeply, or has too long a number") from None


def _items(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    for number, item in enumerate(_parsed(whole_text(path, encoding), str(path), is_file=True), 1):
        yield f"{path}, item {number}", item


def json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    if _start_of(path, encoding).startswith("[{"):
        values = _items(path, encoding)
    else:
        values = ((place, _parsed(line, place)) for place, line in lines_of(path, encoding))
    for place, value in values:
        if not isinstance(value, dict):
            raise DataError(f'{place} is {kind_of(value)}, not an object such as {{"text": ...}}')
        yield Record(place, value)


def first_records(records: Iterator[Record]) -> list[Record]:
    """Enough to tell the fields apart, in little memory."""
    sample, size = [], 0
    for record in itertools.islice(records, SAMPLED_ROWS):
        sample.append(record)
        size += len(repr(record.fields))
        if size > SAMPLED_CHARACTERS:
            break
    return sample


def kind_of(value: object) -> str:
    """In JSON's words."""
    kinds = {dict: "an object", list: "a list", str: "a text", int: "a number", float: "a number"}
    return kinds.get(type(value)) or json.dumps(value)


def composed(text: str) -> str:
    """Some systems save an accent apart from its letter, which makes other tokens."""
    return unicodedata.normalize("NFC", text)


def checked_text(value: object, what: str, may_be_empty: bool = False) -> str:
    if not isinstance(value, str):
        raise DataError(f"{what} is {kind_of(value)}, not a text")
    if not (may_be_empty or value.strip()):
        raise DataError(f"{what} is empty")
    try:
        value.encode()
    except UnicodeError:
        raise DataError(f"{what} has half of a surrogate pair, which is no character") from None
    return composed(value)
