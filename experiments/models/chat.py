"""Conversations as token ids, a turn at a time, through a model's own chat template.

A conversation is an opening, then the agent's turns with what comes between them. Each piece is
rendered alone and appended. So sampled ids are never decoded and tokenised again, and a template
that would rewrite earlier turns never gets to.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence

from tokenizers import Tokenizer

from turnax.envs.turns import END_OF_MESSAGE
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.control_tokens import ControlTokens
from turnax.experiments.models.template import Message, Render, Template, Tools

_LONGEST_HEADER = 16  # tokens between a control token and a message's text


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        render: Render,
        stop_ids: Collection[int],
        tags: Collection[str] = (),
    ) -> None:
        """`tags` are markup such as `<tool_call>`, where the tokenizer has a token for it."""
        self.tokenizer, self.template = tokenizer, Template(render)
        self._control = ControlTokens(tokenizer, tags)
        self.special, self._encode = self._control.special, self._control.encode
        # In bytes, which is the most tokens that cutting through one of them can add.
        added = tokenizer.get_added_tokens_decoder()
        self._longest_added = max((len(t.content.encode()) for t in added.values()), default=0)

        # A model's config may not list the token with which its template closes a turn.
        closing = self._encode(self.template.after_turn([], False))
        ends = [i for i in closing if i in self.special] or sorted(stop_ids)
        if not ends:
            raise UserError("the model has no end-of-turn token, in its template or its config")
        self.end_id = ends[0]
        self._ends = {self.end_id, *(i for i in added if added[i].content == END_OF_MESSAGE)}
        self.stop_ids = frozenset({*self._ends, *stop_ids})

    def opening(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        """Everything before the agent's first turn."""
        escaped = list(map(self._escaped, messages))
        return self._encode(self.template.text(escaped, self._control.escape(tools), True))

    def turn(self, message: Message, tools: Tools = ()) -> list[int]:
        """What the agent would sample to say this, the end-of-turn token included."""
        message = self._escaped(self.template.with_calls_read(message, tools))
        ends = [self.special[i] for i in self._ends if i in self.special]
        ids = self._encode(self.template.turn(message, ends))
        end = next((i for i, token in enumerate(ids) if token in self._ends), None)
        return [*ids, self.end_id] if end is None else ids[: end + 1]

    def between(self, last: int, messages: Sequence[Message]) -> list[int]:
        """What follows a turn whose last token was `last`, up to the agent's next turn."""
        ids = self._encode(self.template.after_turn(list(map(self._escaped, messages)), True))
        closes = (i for i, token in enumerate(ids) if token in self._ends)
        return ids[next(closes, -1) + 1 :] if last in self._ends & self.stop_ids else ids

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
            said, unread = self.turn(message, tools), []
            last = said[-1]
            yield read, said

    def shared_start(self, messages: Sequence[Message], tools: Tools) -> Sequence[int]:
        """The tokens of these messages that no prompt after them changes."""

        def tokens(prompt: str) -> Iterator[int]:
            more = {"role": "user", "content": prompt}, {"role": "assistant", "content": ""}
            for read, said in self.exchanges([*messages, *more], tools):
                yield from read + said

        same = itertools.takewhile(lambda x: x[0] == x[1], zip(*map(tokens, "aZ"), strict=False))
        return self.stable_start([token for token, _ in same])

    def stable_start(self, ids: Sequence[int]) -> Sequence[int]:
        """A start of the tokens that cannot merge with whatever follows them.

        It ends with the last control token. Where a long text comes after that, as Llama's tool
        schemas do, it ends with the last word that punctuation has closed.
        """
        control = max((i + 1 for i, token in enumerate(ids) if token in self.special), default=0)
        for end in range(len(ids) - 1, control + _LONGEST_HEADER, -1):
            last, following = self.tokenizer.decode_batch([[ids[end - 1]], [ids[end]]])
            if last[-1:].isalnum() and following[:1] in tuple('".,:;]}'):
                return ids[:end]
        return ids[:control]

    def head(self, text: str, tokens: int) -> str:
        """The text, or if it is far longer than `tokens`, a start of it that is still too long.

        Tokenising takes some 200 bytes a character, so a text that cannot be used is not read.
        """
        size = 8 * tokens
        while size < len(text):
            if len(self._encode(self._control.escape(text[:size]))) > tokens + self._longest_added:
                return text[:size]
            size *= 2
        return text

    def ends_turn(self, ids: Sequence[int]) -> bool:
        return ids[-1] in self.stop_ids

    def decode(self, ids: Sequence[int]) -> str:
        """A turn as the environment gets it, with the `<think>` that its template wrote for it."""
        said = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text = self.tokenizer.decode(said, skip_special_tokens=False)
        return f"{self.template.reasoning_start}{text}"

    def _escaped(self, message: Message) -> Message:
        """A model writes its own tags, and a system prompt may show them. Other text is text."""
        keep_tags = message["role"] in ("assistant", "system")
        escaped: Message = self._control.escape(message, keep_tags=keep_tags)
        return escaped
