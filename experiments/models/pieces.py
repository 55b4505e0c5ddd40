"""Tokenises a piece of a conversation as the tokenizer would within the whole of it.

A tokenizer treats the edges of a text specially. SentencePiece's add a space at the start, or after
every special token, and remove one when they decode. An added token may swallow the white space
beside it. So each piece is read after a little of what precedes it, whose tokens are then dropped.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

from tokenizers import Tokenizer

from turnax.experiments.models.control_tokens import ControlTokens

ANY_TEXT = "\0"  # stands for ordinary text before a piece, since it merges with nothing
_LOOK_BACK = 64  # characters before a piece


class Pieces:
    def __init__(self, tokenizer: Tokenizer, control: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._encode = control.encode
        self._encode_short = functools.lru_cache(256)(control.encode)
        # In bytes, which is the most tokens that cutting through one of them can add.
        added = tokenizer.get_added_tokens_decoder().values()
        self._longest_added = max((len(token.content.encode()) for token in added), default=0)
        self._letter = control.encode("a")[-1:]
        self._letter_size = len(tokenizer.decode(self._letter, skip_special_tokens=False))

    def encode(self, text: str, after: str = "") -> list[int]:
        """Returns the tokens of `text`, where it follows tokens that spell `after`."""
        if not after:
            return self._encode(text)
        for before in (after, ANY_TEXT):
            if (ids := self._following(before, text)) is not None:
                return ids
        return self._encode(text)

    def split(self, first: str, second: str, after: str = "") -> tuple[list[int], list[int]]:
        """Returns the tokens of two texts in a row. A token that spans both goes to the second.

        Where none does, the first keeps the tokens that it has alone, as a prompt must.
        """
        ids = self.encode(first, after)
        if (rest := self._following(after + first, second)) is not None:
            return ids, rest
        whole = self.encode(first + second, after)
        rest = self.encode(second, ANY_TEXT)
        if self.decode(whole[: len(whole) - len(rest)]) == self.decode(ids):
            return ids, whole[len(whole) - len(rest) :]
        size = common_length(ids, whole)
        return whole[:size], whole[size:]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text that these tokens add to a conversation, with any leading space."""
        text = self._tokenizer.decode([*self._letter, *map(int, ids)], skip_special_tokens=False)
        return str(text[self._letter_size :])

    def head(self, text: str, tokens: int | None, escape: Callable[[str], str] = str) -> str:
        """Returns the text, or if it is far longer than `tokens`, a start that is still too long.

        Tokenising takes some 200 bytes a character, so a text that cannot be used is not read.
        """
        if tokens is None:
            return text
        size = 8 * max(tokens, 1)
        while size < len(text):
            if len(self._encode(escape(text[:size]))) > tokens + self._longest_added:
                return text[:size]
            size *= 2
        return text

    def _following(self, before: str, text: str) -> list[int] | None:
        """Returns None if a token would span the two."""
        before = before[-_LOOK_BACK:]
        start, both = self._encode_short(before), self._encode(before + text)
        return both[len(start) :] if both[: len(start)] == start else None


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns how many items the two begin with alike."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
