"""The record of one episode, whoever acted in it, in an environment or in a harness."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from turnax.algos.policy.details import Details, last_entries
from turnax.algos.trajectory import End
from turnax.experiments.data.conversations import Conversation
from turnax.experiments.models.model import Model
from turnax.experiments.models.template import Message

PROMPT_TOO_LONG = "a prompt that does not fit "  # an episode's error, followed by the limit
NO_REWARD = "a task to which no reward function applies"


class Start(NamedTuple):
    """Where an episode begins. The members of a group share it."""

    split: str
    task: int
    seed: int  # the environment's
    step: int = 0  # of RL, for rewards that follow a schedule
    history: tuple[tuple[int, ...], ...] = ()  # turns to replay first
    task_override: Any = None  # an evolved task, in place of the one at `task`


class Sample(NamedTuple):
    """The tasks of an evaluation."""

    tasks: np.ndarray
    members: dict[str, np.ndarray]  # of a mixture, each with the places of its own among those


class Action(NamedTuple):
    """One turn of the agent's. A script has only its text, and an endpoint adds the counts."""

    text: str
    input_tokens: float = math.nan
    output_tokens: float = math.nan
    truncated: bool = False  # by a token limit
    tokens: Sequence[int] = ()
    logp: Sequence[float] = ()
    out_of_room: bool = False  # it reached the limit on its context, and not only that on a turn
    opened: str = ""  # the `<think>` that `text` begins with, where the task's prompt wrote it
    details: Details | None = None  # as in a `GenerationRequest`


@dataclasses.dataclass
class EpisodeRow:
    """One context, as messages. For a local model it has the tokens too, the prefix among them."""

    conversation: Conversation
    tokens: list[int] = dataclasses.field(default_factory=list)
    logp: list[float] = dataclasses.field(default_factory=list)
    turn: list[int] = dataclasses.field(default_factory=list)  # −1 where a token is not trained
    # What the sampler reported, by the length of the row after the last token that it describes.
    details: dict[int, Details] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    def append(
        self,
        tokens: Sequence[int],
        logp: Sequence[float] = (),
        turn: int = -1,
        details: Details | None = None,
    ) -> None:
        self.tokens += tokens
        self.logp += logp or [0.0] * len(tokens)
        self.turn += [turn] * len(tokens)
        if details:
            new = len(self.tokens) - max(self.details, default=0)
            self.details[len(self.tokens)] = last_entries(details, new)

    def tokens_of(self, turn: int) -> tuple[int, ...]:
        return tuple(token for token, t in zip(self.tokens, self.turn, strict=True) if t == turn)


@dataclasses.dataclass
class Episode:
    """It has one row, unless its history was cut or rewritten, or it was lost before its prompt."""

    rows: list[EpisodeRow] = dataclasses.field(default_factory=list)
    # In an environment: the prompt, and then each turn and the observation after it.
    texts: list[str] = dataclasses.field(default_factory=list)
    states: list[Hashable] = dataclasses.field(default_factory=list)  # in which each turn began
    rewards: list[float] = dataclasses.field(default_factory=list)  # one for each turn
    tool_messages: list[list[Message]] = dataclasses.field(default_factory=list)  # a dataset's
    # Of a local model: the tokens of each turn and of the observation after it, and that model.
    turn_tokens: list[list[int]] = dataclasses.field(default_factory=list)
    model: Model | None = dataclasses.field(default=None, repr=False, compare=False)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    verdict: bool | None = None  # the verifier's, if it gave one
    end: End | None = None
    error: str | None = None  # why it was lost
    hung: bool = False  # it was lost to a time limit
    is_outage: bool = False  # the environment has said that the agent is not to blame
    is_templated: bool = False  # its prompt was read as it is, and so is no user's message
    truncated_turns: int = 0
    out_of_room_turns: int = 0  # those of them that the limit on a context cut short
    input_tokens: float = 0  # the whole context of each turn, as an API would count it
    output_tokens: float = 0
    seconds: float = 0.0

    @property
    def success(self) -> bool:
        return bool(self.verdict)

    @property
    def has_verdict(self) -> bool:
        return self.verdict is not None

    @property
    def total_reward(self) -> float:
        return round(math.fsum(self.rewards), 6)  # so that float32 rewards meet a threshold of 2.1

    @property
    def messages(self) -> list[Message]:
        """Of its last row, which is what the agent sees."""
        return self.rows[-1].conversation.messages if self.rows else []

    def lose(self, why: str) -> None:
        """Ends the episode for a fault that is not the agent's, which keeps it out of training."""
        if self.end != End.AGENT_ERROR:
            self.end, self.error = End.ENV_ERROR, why

    def spoil(self, why: str) -> None:
        """Ends the episode because what the agent wrote broke the environment or the reward."""
        self.end, self.error = End.AGENT_ERROR, why
