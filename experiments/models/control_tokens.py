"""Keeps outside text as text, where it spells one of a model's control tokens."""

import functools
import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer, normalizers

from turnax.experiments.core.errors import UserError

MARK = "turnaxmark5c1e"  # plain enough to pass through any template unchanged
_ESCAPED = re.compile(rf"{MARK}\d+x")


class ControlTokens:
    """The tokenizer's special tokens, and `tags` such as `<tool_call>` that are one token to it.

    An added token with no row among the model's `embeddings` is kept out of all text likewise.
    """

    def __init__(self, tokenizer: Tokenizer, tags: Collection[str], embeddings: int) -> None:
        self._tokenizer = tokenizer
        self._embeddings = embeddings
        added = tokenizer.get_added_tokens_decoder()
        self.special = {i: token.content for i, token in added.items() if token.special}
        spare = {token.content for i, token in added.items() if i >= embeddings}
        not_written = (set(self.special.values()) - set(tags)) | spare
        self._texts = not_written | {t.content for t in added.values() if t.content in tags}
        self._ids = {i for i, token in added.items() if token.content in self._texts}
        self._any = _first_character(self._texts)
        self._not_written = _first_character(not_written)

    def escape(self, value: Any, *, keep_tags: bool = False) -> Any:
        """Hides the first character of each control token, which `encode` then reads as text."""
        if isinstance(value, str):
            pattern = self._not_written if keep_tags else self._any
            return pattern.sub(lambda match: _hidden(match[0]), value)
        escape = functools.partial(self.escape, keep_tags=keep_tags)
        if isinstance(value, dict):
            return {escape(key): escape(item) for key, item in value.items()}
        return list(map(escape, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a lone surrogate is not text
        if _ESCAPED.search(text):
            ids = self._encode_escaped(text)
        else:
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if (highest := max(ids, default=0)) >= self._embeddings:
            raise UserError(
                f"the chat template or a templated prompt has the token "
                f"{self._tokenizer.id_to_token(highest)}, for which the model has no embedding"
            )
        return ids

    def _encode_escaped(self, text: str) -> list[int]:
        """A vocabulary such as a Unigram's may have a control token as a word. That is spelled."""
        encoding, ids = self._literal.encode(text, add_special_tokens=False), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            word = self._tokenizer.id_to_token(token) if token in self._ids else ""
            if word and word not in text[start:end] and word[1:] in text[start:end]:
                ids += [own.id for letter in word for own in self._literal.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    @functools.cached_property
    def _literal(self) -> Tokenizer:
        """A copy that restores the hidden characters after it has found the control tokens.

        It reads a text in one pass, so the spaces that a tokenizer adds or strips around control
        tokens are those that the original would.
        """
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            token["normalized"] &= token["content"] not in self._texts
        tokenizer = Tokenizer.from_str(json.dumps(description))
        letters = sorted({text[0] for text in self._texts})
        steps = [normalizers.Replace(_hidden(letter), letter) for letter in letters]
        if self._tokenizer.normalizer is not None:
            steps.append(self._tokenizer.normalizer)
        tokenizer.normalizer = normalizers.Sequence(steps)
        return tokenizer


def _hidden(letter: str) -> str:
    return f"{MARK}{ord(letter)}x"


def _first_character(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each of these texts, even where they overlap."""
    by_letter: dict[str, list[str]] = {}
    for text in sorted(texts):
        by_letter.setdefault(re.escape(text[0]), []).append(re.escape(text[1:]))
    choices = [f"{letter}(?={'|'.join(rests)})" for letter, rests in by_letter.items()]
    return re.compile("|".join(choices) or "(?!)")
