"""A policy's text as a reply: its tool calls, and where a stop sequence cuts it."""

import re
import secrets
from collections.abc import Sequence

from turnax.envs.turns import END_THINK, THINK, parse_turn, split_reasoning
from turnax.experiments.models.template import Message, tool_call
from turnax.experiments.serving.protocol import ChatRequest


def as_message(text: str, query: ChatRequest) -> tuple[Message, bool]:
    """The turn, and whether it holds all that was sampled.

    What is not a well-formed call of an offered tool stays text, for the harness to object to.
    """
    names = [tool["function"]["name"] for tool in query.tools] if query.may_call else []
    turn = parse_turn(text, names, may_be_opened=False)  # `Chat.decode` has put back any `<think>`
    thought = split_reasoning(text, may_be_opened=False)[0]
    kept = turn.calls[: None if query.parallel_calls else 1]
    calls = [{"id": f"call_{secrets.token_hex(8)}"} | tool_call(*call[:2]) for call in kept]
    message: Message = {"role": "assistant", "content": thought + turn.content}
    return message | ({"tool_calls": calls} if calls else {}), kept == turn.calls


def cut_at_stop(text: str, stops: Sequence[str]) -> tuple[str, str | None]:
    """A stop sequence is meant for the answer, so one inside the reasoning does not count."""
    start = len(split_reasoning(text, may_be_opened=False)[0].rstrip())
    found = ((text.find(stop, start), stop) for stop in stops if stop in text[start:])
    place, stop = min(found, default=(len(text), None))
    return text[:place], stop


def is_reasoning(text: str) -> bool:
    """Whether an unfinished text has not yet closed its reasoning."""
    return text.lstrip().startswith(THINK) and END_THINK not in text


def settled(text: str, query: ChatRequest) -> tuple[str, str]:
    """The starts of an unfinished text's reasoning and content, however it goes on."""
    text = cut_at_stop(text.rstrip("\ufffd"), query.stop)[0]  # a character may span tokens
    if THINK.startswith(text.lstrip()):
        return "", ""
    for ending in [END_THINK] if is_reasoning(text) else query.stop:
        begun = max(size for size in range(len(ending)) if text.endswith(ending[:size]))
        text = text[: len(text) - begun]
    thought, content = split_reasoning(text, may_be_opened=False)
    if query.tools:  # beside a call, the content loses the space around it
        content = "" if content[:1].isspace() else re.split(r"[{<\[]", content)[0]
    return parse_turn(thought).reasoning or "", content.rstrip()
