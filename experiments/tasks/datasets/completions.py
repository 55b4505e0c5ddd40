"""An episode as TRL and verl show it to a reward function: as messages, as text and as ids.

In each form it ends with the agent's last turn. If a limit cut the episode after a tool call, the
agent never read the result, and no function sees it.
"""

import functools
import itertools
import json
from typing import NamedTuple

from turnax.experiments.models.model import Model
from turnax.experiments.models.template import Message, tool_call
from turnax.experiments.tasks.datasets.rows import Row
from turnax.experiments.tasks.datasets.tools import Interfaces, read_turn
from turnax.experiments.tasks.episode import Episode

TRIAL = "I do not know."  # the completion on which each function is tried before training


class Completion(NamedTuple):
    row: Row
    text: str  # only what the agent wrote
    messages: list[Message]  # its turns, and a message for each tool result between them
    ids: list[int]  # the same exchange, as the model read and sampled it
    decoded: str  # those ids without the special tokens, which is verl's `solution_str`
    has_tools: bool


def trial_completion(row: Row, tools: Interfaces) -> Completion:
    messages = [{"role": "assistant", "content": TRIAL}]
    return Completion(row, TRIAL, messages, [0] * len(TRIAL.split()), TRIAL, bool(tools))


def completion_of(row: Row, episode: Episode, tools: Interfaces) -> Completion:
    turns, model = episode.texts[1::2], episode.model
    if model:
        sampled = _sampled(episode)
        ids = [*itertools.chain(*episode.turn_tokens[:-1]), *sampled[-1]]
        written = [_decoded(model, tokens) for tokens in sampled]
        decoded = _decoded(model, ids)
    else:
        ids = [0] * _token_count(episode)
        written = turns
        decoded = "\n".join(episode.texts[1:-1])

    if tools or (model and _declares_parser(model.files.get("tokenizer_config.json", b"{}"))):
        said = [_parsed(text, tools) for text in turns]
    else:  # TRL then leaves the reasoning in the content, where format rewards look for its tags
        said = [{"role": "assistant", "content": text} for text in written]
    messages = said[:1]
    for results, message in zip(episode.tool_messages[:-1], said[1:], strict=True):
        messages += [*results, message]
    return Completion(row, "\n".join(written), messages, ids, decoded, bool(tools))


def _sampled(episode: Episode) -> list[list[int]]:
    """Returns the tokens of each of the agent's turns."""
    sampled: list[list[int]] = [[] for _ in episode.rewards]
    for row in episode.rows:
        for token, turn in zip(row.tokens, row.turn, strict=True):
            if turn >= 0:
                sampled[turn].append(token)
    return sampled


def _decoded(model: Model, ids: list[int]) -> str:
    return str(model.chat.tokenizer.decode(ids, skip_special_tokens=True))


def _token_count(episode: Episode) -> int:
    """An endpoint reports how many tokens it wrote. For a script, its words are counted."""
    if episode.output_tokens >= 0:
        return int(episode.output_tokens)
    return len(" ".join(episode.texts[1::2]).split())


@functools.cache
def _declares_parser(tokenizer_config: bytes) -> bool:
    """Whether the tokenizer says how to parse a response, so that TRL does so without tools."""
    config = json.loads(tokenizer_config)
    return bool(config.get("response_template") or config.get("response_schema"))


def _parsed(text: str, tools: Interfaces) -> Message:
    turn = read_turn(text, tools)
    message: Message = {"role": "assistant", "content": turn.content}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [tool_call(call.name, call.arguments) for call in turn.calls]
    return message
