"""Keeps outside text as text, where it spells one of a model's control tokens."""

import functools
import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

MARK = "turnaxmark5c1e"  # plain enough to pass through any template unchanged
_ESCAPED = re.compile(rf"{MARK}(\d+)x")


class ControlTokens:
    """The tokenizer's special tokens, and `tags` such as `<tool_call>` that are one token to it."""

    def __init__(self, tokenizer: Tokenizer, tags: Collection[str]) -> None:
        self._tokenizer, added = tokenizer, tokenizer.get_added_tokens_decoder()
        self.special = {i: token.content for i, token in added.items() if token.special}
        self._texts = self.special | {i: t.content for i, t in added.items() if t.content in tags}
        self._ids = {text: i for i, text in self._texts.items()}
        self._any = _any_of(self._ids)
        self._not_written = _any_of(set(self.special.values()) - set(tags))

    def escape(self, value: Any, *, keep_tags: bool = False) -> Any:
        """Swaps each control token for a placeholder, which `encode` spells out as plain text."""
        if isinstance(value, str):
            pattern = self._not_written if keep_tags else self._any
            return pattern.sub(lambda match: f"{MARK}{self._ids[match[0]]}x", value)
        escape = functools.partial(self.escape, keep_tags=keep_tags)
        if isinstance(value, dict):
            return {escape(key): escape(item) for key, item in value.items()}
        return list(map(escape, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a lone surrogate is not text
        if not _ESCAPED.search(text):
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        ids = []
        for piece in self._any.split(text):
            if piece in self._ids:
                ids.append(self._ids[piece])
            else:
                piece = _ESCAPED.sub(lambda m: self._texts.get(int(m[1]), m[0]), piece)
                ids += self._literal.encode(piece, add_special_tokens=False).ids
        return ids

    @functools.cached_property
    def _literal(self) -> Tokenizer:
        """A copy that knows no control token."""
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["id"] in self._texts
        tokenizer = Tokenizer.from_str(json.dumps(description))
        tokenizer.encode_special_tokens = True
        return tokenizer


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
