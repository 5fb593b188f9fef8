"""A model's tokenizer.json, what its configuration adds, and whether the two belong together."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from circlet.formats import text_files as files
from circlet.ir import Model
from circlet.support.errors import DataError, SettingsError, UnsupportedError, setting
from circlet.support.files import PathLike
from circlet.support.text import format_bytes

MOST_FILE_BYTES = 128 << 20
LARGEST_ID = 9_999_999
LONG_NUMBER = re.compile(r":\s*\d{8}")
SPARE_SHARE, SPARE_ROWS = 0.03, 128
"""A table may be padded to a round size. BERT's cased and uncased vocabularies are 5% apart."""
POSITION_KEYS = ("max_position_embeddings", "n_positions", "context_length", "model_max_length")
USUAL_PADDING = ("[PAD]", "<pad>")

Config = Mapping[str, Any]


def _text_of(path: Path) -> str:
    if path.stat().st_size > MOST_FILE_BYTES:
        raise DataError(f"{path} is above the limit of {format_bytes(MOST_FILE_BYTES)}")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 text") from None


def _config_in(path: Path) -> Config:
    try:
        content = json.loads(_text_of(path))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is no JSON: {error}") from None
    if path.name == files.GENAI_CONFIG and isinstance(content, dict):
        content = content.get("model", {})
    if not isinstance(content, dict):
        raise DataError(f"{path} holds no JSON object")
    return content


@contextlib.contextmanager
def _refusing(problem: str) -> Iterator[None]:
    """The library raises a bare Exception, or for a panic in Rust a class that has no module."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise DataError(f"{problem}: {error}") from None
        raise


def _check_ids(content: str, path: Path) -> None:
    """The library makes a table as long as the largest id, and aborts if memory lacks for it."""
    if not LONG_NUMBER.search(content):  # parsing the file twice would take much memory
        return
    parsed = _config_in(path)
    model, added = parsed.get("model"), parsed.get("added_tokens")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    ids = list(vocabulary.values()) if isinstance(vocabulary, dict) else []
    if isinstance(added, list):
        ids += [each.get("id") for each in added if isinstance(each, dict)]
    if (largest := max((n for n in ids if isinstance(n, int | float)), default=0)) > LARGEST_ID:
        raise DataError(f"{path} has the token id {largest:,}, above the limit of {LARGEST_ID:,}")


def _opened(path: Path) -> Any:
    """Without the padding and truncation that the file may ask for."""
    try:
        import tokenizers
    except ImportError:
        raise UnsupportedError(
            "text needs the tokenizers package: pip install 'circlet[text]'"
        ) from None
    content = _text_of(path)
    _check_ids(content, path)
    with _refusing(f"{path} is no tokenizer.json that can be read"):
        tokenizer: Any = tokenizers.Tokenizer.from_str(content)
        if hasattr(tokenizer, "compile"):  # from version 1 on
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def find_tokenizer(model: Model, given: PathLike | None) -> Path:
    if given is None:
        if path := files.tokenizer_of(model):
            return path
        raise DataError(
            f"text needs the model's tokenizer, but there is no {files.TOKENIZER} beside "
            f"{model.label} or in the folder above; name it with {setting('tokenizer', ...)}"
        )
    try:
        path = Path(given)
    except TypeError:
        raise SettingsError(f"{setting('tokenizer')} takes a path, not {given!r}") from None
    path = path / files.TOKENIZER if path.is_dir() else path
    if not path.is_file():
        raise SettingsError(f"there is no tokenizer {path}")
    return path.absolute()


class Tokenizer:
    def __init__(self, path: Path, model: Model | None = None) -> None:
        self.path, self._own = path, _opened(path)
        self._files = files.text_files(model, path) if model else {}
        names = (files.TOKENIZER_CONFIG, files.SPECIAL_TOKENS, *files.OF_THE_MODEL)
        self._configs = {n: _config_in(self._files[n]) for n in names if n in self._files}
        is_compiled = hasattr(self._own, "added_tokens")
        added = self._own.added_tokens if is_compiled else self._own.get_added_tokens_decoder()
        self._added = set(added)
        self.special: dict[str, int] = {t.content: n for n, t in added.items() if t.special}

    def _encoding(self, texts: Sequence[str], is_framed: bool) -> Any:
        is_compiled = hasattr(self._own, "added_tokens")
        arguments = [tuple(texts)] if is_compiled and len(texts) > 1 else texts
        with _refusing(f"{self.path} cannot divide the text"):
            return self._own.encode(*arguments, add_special_tokens=is_framed)

    def ids(self, text: str) -> list[int]:
        """Of the text alone."""
        return list(self._encoding([text], False).ids)

    def framed(self, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        """The ids and segments of one text or a pair, within tokens such as [CLS] and [SEP]."""
        encoding = self._encoding(texts, True)
        return list(encoding.ids), list(encoding.type_ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._own.decode(list(map(int, ids)), skip_special_tokens=True))

    def token(self, index: int) -> str | None:
        return self._own.id_to_token(index) if 0 <= index < 2**31 else None

    @cached_property
    def opening(self) -> list[int]:
        """What it puts before any text."""
        bare, (framed, _) = self.ids("a"), self.framed(["a"])
        starts = (n for n in range(len(framed)) if framed[n : n + len(bare)] == bare)
        return framed[: next(starts, 0)]

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Such as the bos_token."""
        named = {}
        for name in (files.SPECIAL_TOKENS, files.TOKENIZER_CONFIG):
            for key, value in self._configs.get(name, {}).items():
                token = value.get("content") if isinstance(value, dict) else value
                if key.endswith("_token") and isinstance(token, str):
                    named[key] = token
        return named

    def _id_of(self, *tokens: str | None) -> list[int]:
        ids = (self._own.token_to_id(each) for each in tokens if each and each.isprintable())
        return [each for each in ids if each is not None]

    def _stated(self, key: str, names: Sequence[str] = files.OF_THE_MODEL) -> Iterator[int]:
        for name in names:
            value = self._configs.get(name, {}).get(key)
            values = value if isinstance(value, list) else [value]
            yield from (each for each in values if type(each) is int and each >= 0)

    @cached_property
    def stop_ids(self) -> list[int]:
        """Where generation stops, if the configuration for it says."""
        return list(self._stated("eos_token_id", (files.GENAI_CONFIG, files.GENERATION_CONFIG)))

    @cached_property
    def end_ids(self) -> list[int]:
        """All that end a text. The first is the one to learn."""
        ids = [*self._id_of(self.named_tokens.get("eos_token")), *self._stated("eos_token_id")]
        known = [each for each in dict.fromkeys(ids) if self.token(each) is not None]
        return sorted(known, key=lambda each: each not in self.stop_ids)

    @property
    def padding_id(self) -> int:
        own = self._id_of(self.named_tokens.get("pad_token"))
        return next(iter([*own, *self._stated("pad_token_id"), *self._id_of(*USUAL_PADDING)]), 0)

    @property
    def positions(self) -> int | None:
        """How many tokens the model takes, if any configuration says."""
        stated = (size for key in POSITION_KEYS for size in self._stated(key, list(self._configs)))
        return min(filter(None, stated), default=None)

    def chat_template(self) -> tuple[str, Path] | None:
        """With its file."""
        if path := self._files.get(files.CHAT_TEMPLATE):
            return _text_of(path), path
        stored = self._configs.get(files.TOKENIZER_CONFIG, {}).get("chat_template")
        if isinstance(stored, list):
            named = (each for each in stored if isinstance(each, dict))
            stored = next((e.get("template") for e in named if e.get("name") == "default"), None)
        is_usable = isinstance(stored, str) and stored
        return (str(stored), self._files[files.TOKENIZER_CONFIG]) if is_usable else None

    @cached_property
    def _size(self) -> int:
        return int(self._own.get_vocab_size(with_added_tokens=True))

    @cached_property
    def fingerprint(self) -> str:
        """Of the vocabulary, so it outlasts another program's saving of the file."""
        digest = 0
        for index in range(self._size):
            digest = zlib.crc32(f"{self.token(index)}\0".encode(), digest)
        return f"{digest:08x}"

    def _contradiction(self, rows: int) -> str | None:
        for name in files.OF_THE_MODEL:
            key = "eos_token_id" if any(self._stated("eos_token_id", [name])) else "pad_token_id"
            ids = [each for each in self._stated(key, [name]) if each < rows]
            if ids and self._added and self._added.isdisjoint(ids):
                return (
                    f"{self._files[name]} gives {ids[0]} as the {key}, which is its ordinary "
                    f"token {self.token(ids[0])!r}"
                )
        return None

    def _misfit(self, rows: int, fingerprint: str | None) -> str | None:
        # Added tokens may lie beyond the table, as long as no text has them.
        beyond = self._size - rows - sum(each >= rows for each in self._added)
        if beyond > 0 or rows - self._size > max(SPARE_SHARE * rows, SPARE_ROWS):
            return f"it has {self._size:,} tokens, and the model {rows:,}"
        if fingerprint not in (None, self.fingerprint):
            return "the model was trained with another vocabulary"
        return self._contradiction(rows)

    def check_belongs(self, model: Model, rows: int) -> None:
        """`rows` are those of the model's table of tokens."""
        if reason := self._misfit(rows, model.card.input(0).tokenizer):
            raise DataError(
                f"{self.path} is not the tokenizer of {model.label}: {reason}; name the right one "
                f"with {setting('tokenizer', ...)}"
            )


@dataclass(frozen=True)
class Text:
    """What a data set of text keeps of its tokenizer."""

    tokenizer: Path
    end_ids: tuple[int, ...]
    """The tokens that end an answer or a text."""

    @cached_property
    def _opened(self) -> Tokenizer:
        """Only when needed, as it may take more memory than training does."""
        return Tokenizer(self.tokenizer)

    def decode(self, ids: Iterable[int]) -> str:
        return self._opened.decode(list(ids))
