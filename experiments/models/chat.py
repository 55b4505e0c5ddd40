"""Conversations as token ids, a turn at a time, through a model's own chat template.

A conversation is an opening, then the agent's turns with what comes between them. Each piece is
rendered alone and appended. So sampled ids are never decoded and tokenised again, and a template
that would rewrite earlier turns never gets to.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jinja2
from tokenizers import Tokenizer

from turnax.experiments.errors import UserError, describe

Message = dict[str, Any]  # OpenAI's shape, with text for content and a dict for arguments
Tools = Sequence[dict[str, Any]]
Render = Callable[[list[Message], Tools | None, bool], str]  # the last: add a generation prompt

_MARK = "turnaxmark5c1e"  # plain enough to pass through any template unchanged
_HIDDEN = re.compile(rf"{_MARK}(\d+)x")
_QUESTION = {"role": "user", "content": "?"}
_NO_PARAMETERS = [
    {"type": "object", "properties": {}},
    {"type": "object", "properties": {}, "required": []},
]


class Chat:
    def __init__(self, tokenizer: Tokenizer, render: Render, stop_ids: Collection[int]) -> None:
        self.tokenizer, self._render = tokenizer, render
        added = tokenizer.get_added_tokens_decoder()
        self.special = {i: token.content for i, token in added.items() if token.special}
        # In bytes, which is the most tokens that cutting through one of them can add.
        self._longest_added = max((len(t.content.encode()) for t in added.values()), default=0)
        self._special_ids = {text: i for i, text in self.special.items()}
        names = sorted(self._special_ids, key=len, reverse=True)
        self._specials = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

        tool = {"name": _MARK, "description": "", "parameters": _NO_PARAMETERS[-1]}
        tools = [{"type": "function", "function": tool}]
        self.knows_tools = _MARK in self._text([_QUESTION], tools, True)

        # A model's config may not list the token with which its template closes a turn.
        closing = self._encode(self._after_turn([], False))
        ends = [i for i in closing if i in self.special] or sorted(stop_ids)
        if not ends:
            raise UserError("the model has no end-of-turn token, in its template or its config")
        self.end_id, self.stop_ids = ends[0], frozenset({ends[0], *stop_ids})

    def opening(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        """Everything before the agent's first turn."""
        messages = [self._renderable(message) for message in messages]
        if tools and not self.knows_tools:
            has_system = bool(messages) and messages[0]["role"] == "system"
            system = messages.pop(0)["content"] if has_system else ""
            messages.insert(0, {"role": "system", "content": system_with_tools(system, tools)})
        return self._encode(self._text(messages, tools if self.knows_tools else (), True))

    def turn(self, message: Message) -> list[int]:
        """What the agent would sample to say this, the end-of-turn token included."""
        message = self._renderable(message)
        before = self._text([_QUESTION], (), True)
        whole = self._text([_QUESTION, message], (), False)
        if not whole.startswith(before):  # the template opens past turns differently
            return [*self._encode(self._hide(calls_as_text(message))), self.end_id]
        ids = self._encode(whole[len(before) :])
        return [*ids[: ids.index(self.end_id) if self.end_id in ids else None], self.end_id]

    def between(self, last: int, messages: Sequence[Message]) -> list[int]:
        """What follows a turn whose last token was `last`, up to the agent's next turn."""
        ids = self._encode(self._after_turn([self._renderable(m) for m in messages], True))
        if last == self.end_id and last in self.stop_ids and last in ids:
            return ids[ids.index(last) + 1 :]
        return ids

    def exchanges(
        self, messages: Sequence[Message], tools: Tools, last: int | None = None
    ) -> Iterator[tuple[list[int], list[int]]]:
        """What the agent reads and then says, at each of its messages. `last` is as above."""
        unread: list[Message] = []
        for message in messages:
            if message["role"] != "assistant":
                unread.append(message)
                continue
            read = self.opening(unread, tools) if last is None else self.between(last, unread)
            said, unread = self.turn(message), []
            last = said[-1]
            yield read, said

    def shared_start(self, messages: Sequence[Message], tools: Tools) -> Sequence[int]:
        """The tokens of these messages that no prompt after them changes."""

        def tokens(prompt: str) -> Iterator[int]:
            more = {"role": "user", "content": prompt}, {"role": "assistant", "content": ""}
            for read, said in self.exchanges([*messages, *more], tools):
                yield from read + said

        same = itertools.takewhile(lambda x: x[0] == x[1], zip(*map(tokens, "aZ"), strict=False))
        return self.up_to_control([token for token, _ in same])

    def up_to_control(self, ids: Sequence[int]) -> Sequence[int]:
        """Up to the last control token, which cannot merge with whatever follows."""
        return ids[
            : max((i + 1 for i, token in enumerate(ids) if token in self.special), default=0)
        ]

    def head(self, text: str, tokens: int) -> str:
        """The text, or if it is far longer than `tokens`, a start of it that is still too long.

        Tokenising takes some 200 bytes a character, so a text that cannot be used is not read.
        """
        size = 8 * tokens
        while size < len(text):
            if len(self._encode(self._hide(text[:size]))) > tokens + self._longest_added:
                return text[:size]
            size *= 2
        return text

    def decode(self, ids: Sequence[int]) -> str:
        """A turn as the environment gets it."""
        said = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return str(self.tokenizer.decode(said, skip_special_tokens=False))

    def _after_turn(self, messages: list[Message], prompt: bool) -> str:
        turn = {"role": "assistant", "content": f"{_MARK}turn"}
        return self._text([_QUESTION, turn, *messages], (), prompt).partition(turn["content"])[2]

    def _renderable(self, message: Message) -> Message:
        """Where the template would drop tool calls, they and their results become plain turns."""
        if self.knows_tools:
            return message
        role = "user" if message["role"] == "tool" else message["role"]
        return {"role": role, "content": calls_as_text(message)}

    def _text(self, messages: list[Message], tools: Tools | None, prompt: bool) -> str:
        try:
            return self._render(self._hide(messages), self._hide(tools) or None, prompt)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the model's chat template failed: {describe(error)}") from error

    def _hide(self, value: Any) -> Any:
        """Outside text must stay text, so any control token in it is swapped for a placeholder."""
        if isinstance(value, str):
            return self._specials.sub(lambda m: f"{_MARK}{self._special_ids[m[0]]}x", value)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # a lone surrogate is not text
        if not _HIDDEN.search(text):
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)
        ids = []
        for piece in self._specials.split(text):
            if piece in self._special_ids:
                ids.append(self._special_ids[piece])
            else:
                piece = _HIDDEN.sub(lambda m: self.special.get(int(m[1]), m[0]), piece)
                ids += self._literal.encode(piece, add_special_tokens=False).ids
        return ids

    @functools.cached_property
    def _literal(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer


def system_with_tools(system: str, tools: Tools) -> str:
    """The system message for a template that has no place for tools."""
    if not tools:
        return system
    functions = [dict(tool.get("function", tool)) for tool in tools]
    for function in functions:
        if function.get("parameters") in _NO_PARAMETERS:
            del function["parameters"]
    lines = [json.dumps(function, ensure_ascii=False) for function in functions]
    how = 'To call a tool, reply with only {"name": ..., "arguments": {...}}. The tools:'
    return "\n".join([system, how, *lines]).lstrip("\n")


def calls_as_text(message: Message) -> str:
    """A message's content, and then each of its tool calls as a line of JSON."""
    calls = [
        json.dumps(
            {key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False
        )
        for call in message.get("tool_calls", ())
    ]
    return "\n".join(filter(None, [message["content"], *calls]))
