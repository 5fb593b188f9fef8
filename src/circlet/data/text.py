"""What a data set of text keeps of its tokenizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from circlet.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Text:
    tokenizer: Path
    end_ids: tuple[int, ...]
    """The tokens that end an answer or a text."""

    @cached_property
    def _opened(self) -> Tokenizer:
        """Only when needed, as it may take more memory than training does."""
        return Tokenizer(self.tokenizer)

    def decode(self, ids: Iterable[int]) -> str:
        return self._opened.decode(list(ids))
