"""Conversations as token ids, a turn at a time, through a model's own chat template.

A conversation is an opening, then the agent's turns with what comes between them. Each piece is
rendered alone and appended. So sampled ids are never decoded and tokenised again, and a template
that would rewrite earlier turns never gets to.

A piece may depend on the conversation's `tools`, and on its `history`: the messages before the
agent's turn. Where a method takes `most`, text far beyond that many tokens is not tokenised.
"""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from turnax.envs.turns import END_OF_MESSAGE
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.control_tokens import MARK, ControlTokens
from turnax.experiments.models.pieces import ANY_TEXT, Pieces, common_length
from turnax.experiments.models.template import (
    QUESTION,
    SOME_TOOLS,
    Message,
    Render,
    Template,
    Tools,
    is_trained,
    tool_call,
)
from turnax.experiments.models.turn_format import (
    TurnFormat,
    looks_back,
    reasoning_start,
    system_messages,
    unfinished_text,
)

Ids = Sequence[int] | np.ndarray

_LONGEST_HEADER = 16  # tokens between a control token and a message's text


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        render: Render,
        stop_ids: Collection[int],
        tags: Collection[str] = (),
        phrases: Collection[str] = (),
        embeddings: int | None = None,
    ) -> None:
        """`tags` are markup such as `<tool_call>`, where the tokenizer has a token for it.

        `phrases` are those that the template's source quotes, and may look for in a message.
        """
        self.tokenizer = tokenizer
        self.template = Template(render)
        self.phrases = phrases
        self._control = ControlTokens(tokenizer, tags, embeddings or tokenizer.get_vocab_size())
        self.special = self._control.special
        self.pieces = Pieces(tokenizer, self._control)
        self._formats = functools.lru_cache(256)(self._new_format)
        self._plain = TurnFormat(self.template, [QUESTION], ())

        # A model's config may not list the tokens with which its templates close a turn.
        closing = self._closing_token(self._plain, stop_ids)
        if self.template.knows_tools:
            closing += self._closing_token(self.format(SOME_TOOLS), stop_ids)
        if not (closing or stop_ids):
            raise UserError("the model has no end-of-turn token, in its template or its config")
        self.end_id = closing[0] if closing else min(stop_ids)
        ends = {self.end_id, *closing, tokenizer.token_to_id(END_OF_MESSAGE)}
        self._ends = {i: str(tokenizer.id_to_token(i)) for i in ends if i is not None}
        self._closes_turns = bool(closing)
        self._end = re.compile("|".join(map(re.escape, self._ends.values())))
        self.stop_ids = frozenset({*self._ends, *stop_ids})

    def format(self, tools: Tools = (), history: Sequence[Message] = ()) -> TurnFormat:
        """Returns the format of the turn that follows `history`."""
        return self._formats(json.dumps([self.relevant(history), tools], default=str))

    def relevant(self, history: Sequence[Message]) -> Sequence[Message]:
        """Returns a history with the same effect on later pieces. For most, that is a short one."""
        if history and self._looks_back:
            return history
        return [*system_messages(history), QUESTION]

    def opening(
        self, messages: Sequence[Message], tools: Tools, most: int | None = None
    ) -> list[int]:
        """Returns what precedes the agent's first token. A last turn of its own is left open."""
        *earlier, last = messages
        if last["role"] != "assistant":
            return self.prompt(messages, tools, most)
        own = self.format(tools, earlier)
        if self._can_render_whole(earlier, tools) and not own.drops_reasoning_of(last):
            escaped = list(map(self._escaped, messages))
            text = unfinished_text(self.template, escaped, self._control.escape(tools))
            return self.pieces.encode(self.pieces.head(text, most))
        text = self.pieces.head(own.unfinished(self._escaped(last)), most)
        return self.prompt(earlier, tools, most) + self.pieces.encode(text, own.prompt)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Tools,
        most: int | None = None,
        done: int = 0,
        last: int | None = None,
    ) -> list[int]:
        """Returns what the agent reads before it answers these messages.

        The first `done` are left out. They end with a sampled turn, whose last token is `last`.
        """
        ids: list[int] = []
        if done or not self._can_render_whole(messages, tools):
            for i, read, said in self._turns(messages, tools, most, done, last):
                ids += read + said
                done, last = i + 1, said[-1]
                if most is not None and len(ids) > most:
                    return ids
        text, after = self._text_to_read(messages, tools, done, last)
        return ids + self.pieces.encode(self.pieces.head(text, most), after)

    def turn(
        self, message: Message, tools: Tools = (), history: Sequence[Message] = ()
    ) -> list[int]:
        """Returns what the agent would sample to say this, the end-of-turn token included."""
        own = self.format(tools, history)
        return self._ended(self.pieces.encode(self._text_to_say(own, message, tools), own.prompt))

    def call_start(
        self, names: Sequence[str], tools: Tools, history: Sequence[Message]
    ) -> list[int]:
        """Returns the tokens with which every turn begins that only calls one of these tools."""
        arguments: list[dict[str, int]] = [{}, {"a": 1}, {"Z": 1}]
        calls = [tool_call(names[0], own) for own in arguments]
        calls += [tool_call(name, {}) for name in names[1:]]
        said = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls)
        first, *others = (self.turn(message, tools, history) for message in said)
        return first[: min(common_length(first, other) for other in others)]

    def between(
        self,
        last: int,
        messages: Sequence[Message],
        tools: Tools = (),
        history: Sequence[Message] = (),
    ) -> list[int]:
        """Returns what follows a turn whose last token was `last`, up to the agent's next turn."""
        own = self.format(tools, history)
        own = own if self._looks_back else own.for_replies
        return self.pieces.encode(*self._text_between(own, last, messages))

    def exchanges(
        self, messages: Sequence[Message], tools: Tools, most: int | None = None
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yields what the agent reads and then says, at each of its turns that has a weight."""
        first = next((i for i, message in enumerate(messages) if is_trained(message)), 0)
        opening = list(messages[:first])
        if any(message["role"] == "assistant" for message in opening):
            own = self.format(tools, opening)
            opening = [own.with_calls_read(message, tools) for message in opening]
        shown = first if self._can_render_whole(opening, tools) else 0
        context: list[int] = []
        for i, read, said in self._turns([*opening, *messages[first:]], tools, most, shown=shown):
            if is_trained(messages[i]):
                yield context + read, said
                context = []
            else:
                context += read + said

    def shared_start(
        self, messages: Sequence[Message], tools: Tools, most: int | None = None
    ) -> Sequence[int]:
        """Returns the tokens of these messages that no prompt after them changes."""
        both = [self.prompt([*messages, QUESTION | {"content": x}], tools, most) for x in "aZ"]
        return self.stable_start(both[0][: common_length(*both)])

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
        """Returns a message's text, or if it is far too long, a start that is still too long."""
        return self.pieces.head(text, tokens, self._control.escape)

    def ends_turn(self, ids: Sequence[int]) -> bool:
        return ids[-1] in self.stop_ids

    def decode(self, ids: Sequence[int], context: Ids | None = None) -> str:
        """Returns a turn's content, with any `<think>` that its `context` wrote for it."""
        start, text = self.reasoning_start(context), self.decode_part(ids)
        before, after = self._padding
        if ids and self.ends_turn(ids):
            text = text.removesuffix(after)
        return start + text if start else text.removeprefix(before)

    def decode_part(self, ids: Sequence[int]) -> str:
        """Returns the text of sampled tokens, and nothing that was written for the model."""
        return self.pieces.decode(ids[:-1] if ids and self.ends_turn(ids) else ids)

    def reasoning_start(self, context: Ids | None) -> str:
        if context is None:
            return self._plain.reasoning_start
        return reasoning_start(self.pieces.decode(context[-_LONGEST_HEADER:]))

    def _turns(
        self,
        messages: Sequence[Message],
        tools: Tools,
        most: int | None,
        done: int = 0,
        last: int | None = None,
        shown: int = 0,
    ) -> Iterator[tuple[int, list[int], list[int]]]:
        """Yields each turn's place, what is read before it, and its tokens as if it were sampled.

        Turns among the first `shown` messages are left to the template, as part of the opening.
        """
        for i in range(max(done, shown), len(messages)):
            if messages[i]["role"] == "assistant":
                history = messages[:i]
                to_read, after = self._text_to_read(history, tools, done, last)
                to_say = self._text_to_say(self.format(tools, history), messages[i], tools)
                texts = self.pieces.head(to_read, most), self.pieces.head(to_say, most)
                read, said = self.pieces.split(*texts, after)
                said = self._ended(said)
                done, last = i + 1, said[-1]
                yield i, read, said

    def _text_to_read(
        self, messages: Sequence[Message], tools: Tools, done: int, last: int | None
    ) -> tuple[str, str]:
        """Returns the text of the messages after the first `done`, and the text that it follows."""
        if last is not None:
            own = self.format(tools, messages[: done - 1])
            return self._text_between(own, last, messages[done:])
        escaped = list(map(self._escaped, messages))
        return self.template.text(escaped, self._control.escape(tools), True), ""

    def _text_between(
        self, own: TurnFormat, last: int, messages: Sequence[Message]
    ) -> tuple[str, str]:
        """A turn that did not end with the template's token is closed first."""
        text = own.after_turn(list(map(self._escaped, messages)), True)
        if last not in self._ends.keys() & self.stop_ids:
            return text, self.special.get(last, ANY_TEXT)
        end = self._end.search(text) if self._closes_turns else self._end.match(text)
        return text[end.end() :] if end else text, self._ends[last]

    def _text_to_say(self, own: TurnFormat, message: Message, tools: Tools) -> str:
        return own.turn(self._escaped(own.with_calls_read(message, tools)), self._ends.values())

    def _ended(self, ids: list[int]) -> list[int]:
        end = next((i for i, token in enumerate(ids) if token in self._ends), None)
        return [*ids, self.end_id] if end is None else ids[: end + 1]

    def _can_render_whole(self, messages: Sequence[Message], tools: Tools) -> bool:
        """Whether the template accepts these messages' turns, and loses or moves nothing."""
        turns = [message for message in messages if message["role"] == "assistant"]
        if self.template.moves_system or self.template.moves_tools:
            return False
        if not turns:
            return True
        with contextlib.suppress(UserError):
            self.template.text(messages, tools, True)
            return all(map(self.format(tools, messages).shows, turns))
        return False

    def _closing_token(self, own: TurnFormat, stop_ids: Collection[int]) -> list[int]:
        """Returns the first special token or stop token after a turn's text, if there is one."""
        ids = self.pieces.encode(own.after_turn([], False), ANY_TEXT)
        return [token for token in ids if token in self.special or token in stop_ids][:1]

    def _new_format(self, key: str) -> TurnFormat:
        history, tools = json.loads(key)
        escaped = list(map(self._escaped, history))
        return TurnFormat(self.template, escaped, self._control.escape(tools))

    @functools.cached_property
    def _looks_back(self) -> bool:
        return looks_back(self.template, map(self._control.escape, self.phrases))

    @functools.cached_property
    def _padding(self) -> tuple[str, str]:
        """The white space that the template and the tokenizer put before and after a content."""
        text = self.decode_part(self.turn({"role": "assistant", "content": MARK}))
        before, _, after = text.partition(MARK)
        return before if before.isspace() else "", after if after.isspace() else ""

    def _escaped(self, message: Message) -> Message:
        """A model writes its own tags, and a system prompt may show them. Other text is text."""
        keep_tags = message["role"] in ("assistant", "system")
        escaped: Message = self._control.escape(message, keep_tags=keep_tags)
        return escaped
