"""Long text as windows of tokens, in little memory and with nothing dropped."""

import re
from collections.abc import Iterable, Iterator

from circlet.data.readers.texts.records import PIECE_CHARACTERS, composed
from circlet.data.tokenizer import Tokenizer

# No token reaches from a word across the space after it, and few do from a line into the next.
SAFE_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S\n(?=\S)"))
CONTEXT_CHARACTERS = 32


def in_pieces(text: str) -> Iterator[str]:
    return (text[n : n + PIECE_CHARACTERS] for n in range(0, len(text), PIECE_CHARACTERS))


def with_one_last_newline(pieces: Iterable[str]) -> Iterator[str]:
    """Editors end a file with none, or with several."""
    blanks: list[str] = []
    for piece in pieces:
        if text := piece.rstrip():
            yield from (*blanks, text)
            blanks = []
        blanks.append(piece[len(text) :])
    yield "\n"


def _cut_safely(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        if len(rest) >= PIECE_CHARACTERS:
            found = next(filter(None, (pattern.match(rest) for pattern in SAFE_CUTS)), None)
            cut = found.end() if found else len(rest)
            yield rest[:cut]
            rest = rest[cut:]
        rest += piece
    yield rest


def _tokens(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Some tokenizers mark the start of a text, so each piece is divided behind the last's end."""
    context = ""
    for piece in map(composed, _cut_safely(pieces)):
        known, ids = tokenizer.ids(context), tokenizer.ids(context + piece)
        yield ids[len(known) :] if ids[: len(known)] == known else tokenizer.ids(piece)
        context = piece[-CONTEXT_CHARACTERS:]


def windows_of(
    pieces: Iterable[str], tokenizer: Tokenizer, size: int
) -> Iterator[tuple[list[int], int]]:
    """Each with the number of its first tokens that are not scored.

    A window repeats the last token of the one before, so that every token is predicted once.
    """
    opening, ending = tokenizer.opening, tokenizer.end_ids[:1]
    held: list[int] = []
    unscored, is_first = max(len(opening), 1), True

    def full_windows() -> Iterator[tuple[list[int], int]]:
        nonlocal unscored
        while len(held) > size:
            yield held[:size], unscored
            held[: size - 1], unscored = opening, len(opening) + 1

    for ids in filter(None, _tokens(pieces, tokenizer)):
        held += opening + ids if is_first and ids[: len(opening)] != opening else ids
        is_first = False
        yield from full_windows()
    if held and not set(tokenizer.end_ids).intersection(held[-2:]):
        held += ending
    yield from full_windows()
    if len(held) > unscored:
        yield held, unscored
