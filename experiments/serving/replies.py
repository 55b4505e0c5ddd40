"""A policy's text as a reply: its tool calls, its log-probs, and where a stop sequence cuts it."""

import re
import secrets
from collections.abc import Sequence

from turnax.algos.policy.details import TOP_IDS, TOP_LOGP
from turnax.envs.turns import END_THINK, THINK, parse_turn, split_reasoning
from turnax.experiments.inference.engine import GenerationRequest
from turnax.experiments.models.chat import Chat
from turnax.experiments.models.template import Message, tool_call
from turnax.experiments.serving.protocol import ChatRequest, Json


def as_message(text: str, query: ChatRequest) -> tuple[Message, bool]:
    """The turn, and whether it holds all that was sampled.

    What is not a well-formed call of an offered tool stays text, for the harness to object to.
    """
    names = [tool["function"]["name"] for tool in query.tools] if query.may_call else []
    # `Chat.decode` has put back any `<think>`.
    turn = parse_turn(text, query.must_call or names, may_be_opened=False, schemas=query.tools)
    thought = split_reasoning(text, may_be_opened=False)[0]
    kept = turn.calls[: None if query.parallel_calls else 1]
    calls = [{"id": f"call_{secrets.token_hex(8)}"} | tool_call(*call[:2]) for call in kept]
    message: Message = {"role": "assistant", "content": thought + turn.content}
    return message | ({"tool_calls": calls} if calls else {}), kept == turn.calls


def logprobs(chat: Chat, turn: GenerationRequest, top: int) -> list[Json]:
    """Describes each sampled token as OpenAI does, apart from the one that ends the turn."""

    def entry(token: int, logp: float) -> Json:
        text = chat.pieces.decode([token])
        is_whole = "\ufffd" not in text  # a character may span tokens
        return {
            "token": text,
            "logprob": float(logp),
            "bytes": [*text.encode()] if is_whole else None,
        }

    def likeliest(i: int) -> list[Json]:
        return (
            [*map(entry, turn.details[TOP_IDS][i, :top], turn.details[TOP_LOGP][i])] if top else []
        )

    shown = range(len(turn.tokens) - chat.ends_turn(turn.tokens))
    return [entry(turn.tokens[i], turn.logp[i]) | {"top_logprobs": likeliest(i)} for i in shown]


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
