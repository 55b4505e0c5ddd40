"""An environment in one model's tokens: how its text becomes tokens, and the limits on those."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Self

import numpy as np

from turnax.envs.text import longest_call
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.core.errors import UserError
from turnax.experiments.data.examples import common_start
from turnax.experiments.models.model import Model
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.episode import Action, Start
from turnax.experiments.tasks.guard import EnvError, GuardedEnv
from turnax.experiments.tasks.protocol import attribute
from turnax.experiments.tasks.runner import EnvRunner

TURN_TOKENS, EPISODE_TOKENS = 128, 1024  # by default


@dataclasses.dataclass(frozen=True)
class Limits:
    max_turns: int
    turn_tokens: int  # sampled in one turn
    max_tokens: int  # in a context, after the shared prefix
    history: int | None = None  # the most earlier turns that a context shows


def text_limits(env: EnvSpec, config: RolloutConfig) -> Limits:
    """For a model that reads words, on this machine or behind an endpoint."""
    max_tokens = config.max_tokens or EPISODE_TOKENS
    turn_tokens = min(config.turn_tokens or TURN_TOKENS, max_tokens)
    return Limits(config.max_turns or env.turn_limit, turn_tokens, max_tokens, config.history)


class TokenizedEnv:
    def __init__(self, model: Model, env: EnvSpec, config: RolloutConfig) -> None:
        self.model, self.env, self.chat = model, env, model.chat
        self.step_timeout = config.step_timeout
        self.opening = functools.lru_cache(4096)(self._opening)
        self.reply = functools.lru_cache(4096)(self._reply)
        starts = [self.chat.shared_start(x, env.tools) for x in env.possible_starts()]
        self.prefix = common_start([np.array(x, np.int32) for x in starts], min(map(len, starts)))
        ids = map(self.chat.tokenizer.token_to_id, env.symbols)
        self.knows_symbols = model.is_tiny and bool(env.symbols) and None not in ids
        self.limits = self._limits(config)

    def _opening(self, prompt: str, earlier: str = "[]") -> Sequence[int]:
        """The tokens between the prefix and the agent's first turn. `earlier` messages are JSON."""
        messages = self.env.messages([prompt], json.loads(earlier))
        return self.chat.opening(messages, self.env.tools)[len(self.prefix) :]

    def _reply(self, last: int, observation: str) -> Sequence[int]:
        """The tokens between a turn that ended with `last` and the next."""
        return self.chat.between(last, [{"role": self.env.reply_role, "content": observation}])

    def _limits(self, config: RolloutConfig) -> Limits:
        max_turns, turn_tokens, max_tokens, _ = dataclasses.astuple(text_limits(self.env, config))
        with GuardedEnv(self.env, config.step_timeout) as env:
            try:
                prompt, _ = env.call("reset()", lambda e: self.env.reset(e, Start("train", 0, 0)))
            except EnvError as error:
                raise UserError(f"{self.env.name} failed to reset: {error}") from error
            declaration = env.call("reading it", lambda e: attribute(e, "declaration"))
        first = len(self.opening(self.chat.head(prompt, self.model.context_length)))
        if self.knows_symbols and declaration is not None:  # room for the longest possible episode
            turn_tokens = config.turn_tokens or longest_call(declaration) + 1
            observation = len(declaration.fields) + 2
            shown = min(max_turns, (config.history or max_turns) + 1)
            max_tokens = observation + shown * (turn_tokens + 1 + observation)
        room = self.model.context_length - len(self.prefix)
        if first >= room:
            raise UserError(
                f"the system prompt and the first task take {len(self.prefix) + first} tokens "
                f"or more, and the model's context holds {self.model.context_length}"
            )
        max_tokens = min(config.max_tokens or max_tokens, room)
        if first >= max_tokens:
            raise UserError(
                f"the first task's prompt takes {first} tokens, which leaves none of "
                f"rollout.max_tokens ({max_tokens}) for the agent"
            )
        return Limits(max_turns, min(turn_tokens, max_tokens), max_tokens, config.history)


class TokenRunner(EnvRunner):
    """Also records the tokens that the model reads and samples, and stops at `max_tokens`."""

    def __init__(self, env: GuardedEnv, tokenized: TokenizedEnv) -> None:
        super().__init__(env, tokenized.limits.max_turns, tokenized.limits.history)
        self._tokenized, self._chat, self._limits = tokenized, tokenized.chat, tokenized.limits

    def reset(self, start: Start) -> Self:
        self._turns: list[list[int]] = []  # the tokens of each, and of the observation after it
        episode = super().reset(start).episode
        episode.turn_tokens = self._turns
        episode.model = self._tokenized.model
        if episode.error is None:
            self._begin_row()
        return self.run(map(self.action, start.history))

    @property
    def context(self) -> list[int]:
        """The tokens so far, after the prefix."""
        return self.episode.rows[-1].tokens[len(self._tokenized.prefix) :]

    @property
    def turn_tokens(self) -> int:
        """How many tokens the next turn may have."""
        return min(self._limits.turn_tokens, self._limits.max_tokens - len(self.context))

    def action(self, tokens: Sequence[int], logp: Sequence[float] = ()) -> Action:
        """A turn that was cut short is sent to the environment as far as it got."""
        counts = len(self.episode.rows[-1].tokens), len(tokens)
        truncated = not self._chat.ends_turn(tokens)
        return Action(self._chat.decode(tokens), *counts, truncated, tokens, logp)

    def _step(self, action: Action) -> None:
        self.episode.rows[-1].append(action.tokens, action.logp, len(self.episode.rewards))
        super()._step(action)
        if self.episode.error is None:
            reply = self._tokenized.reply(action.tokens[-1], self.episode.texts[-1])
            self._turns.append([*action.tokens, *reply])
            if self.episode.rows[-1].tokens:
                self._observe(reply)
            else:
                self._begin_row()

    def _begin_row(self) -> None:
        """Earlier turns come as the tokens that were sampled, and are not trained again."""
        self.episode.rows[-1].append(self._tokenized.prefix.tolist())
        shown = itertools.chain(*self._turns[-(self._limits.history or 0) :])
        opening = self._tokenized.opening(self.episode.texts[0], json.dumps(self.earlier))
        self._observe([*opening, *shown])

    def _observe(self, tokens: Sequence[int]) -> None:
        if len(self.context) + len(tokens) < self._limits.max_tokens:
            self.episode.rows[-1].append(tokens)
        else:
            self.run_out_of_tokens(f"rollout.max_tokens ({self._limits.max_tokens})")

    def _visible(self, text: str) -> str:
        return self._chat.head(super()._visible(text), self._limits.max_tokens)
