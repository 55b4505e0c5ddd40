"""One model talking to one environment: how their turns become tokens, and how many may."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from turnax.envs.text import longest_call
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.errors import UserError
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.environments import TaskEnv, attribute
from turnax.experiments.rollout.guard import EnvError, GuardedEnv

TURN_TOKENS, EPISODE_TOKENS = 128, 1024  # by default


@dataclasses.dataclass(frozen=True)
class Limits:
    max_turns: int
    turn_tokens: int  # sampled in one turn
    max_tokens: int  # in an episode, after the shared prefix


def text_limits(env: TaskEnv, config: RolloutConfig) -> Limits:
    """For a model that reads words, on this machine or behind an endpoint."""
    max_tokens = config.max_tokens or EPISODE_TOKENS
    turn_tokens = min(config.turn_tokens or TURN_TOKENS, max_tokens)
    return Limits(config.max_turns or env.turn_limit, turn_tokens, max_tokens)


class Dialogue:
    def __init__(self, model: Model, env: TaskEnv, config: RolloutConfig) -> None:
        self.model, self.env, self.chat = model, env, model.chat
        self.step_timeout = config.step_timeout
        self._opening = functools.lru_cache(4096)(self._render_opening)
        self._reply = functools.lru_cache(4096)(self._render_reply)
        self.prefix = np.array(self.chat.shared_start(env.messages([]), env.tools), np.int32)
        self.knows_symbols = (
            model.is_tiny
            and bool(env.symbols)
            and all(self.chat.tokenizer.token_to_id(symbol) is not None for symbol in env.symbols)
        )
        self.limits = self._limits(config)

    def opening(self, prompt: str) -> Sequence[int]:
        """The tokens between the prefix and the agent's first turn."""
        return self._opening(prompt)[len(self.prefix) :]

    def reply(self, last: int, observation: str) -> Sequence[int]:
        """The tokens between a turn that ended with `last` and the next."""
        return self._reply(last, observation)

    def _render_opening(self, prompt: str) -> tuple[int, ...]:
        return tuple(self.chat.opening(self.env.messages([prompt]), self.env.tools))

    def _render_reply(self, last: int, observation: str) -> tuple[int, ...]:
        return tuple(
            self.chat.between(last, [{"role": self.env.reply_role, "content": observation}])
        )

    def _limits(self, config: RolloutConfig) -> Limits:
        max_turns, turn_tokens, max_tokens = dataclasses.astuple(text_limits(self.env, config))
        with GuardedEnv(self.env, config.step_timeout) as env:
            try:
                prompt = env.call("reset()", lambda own: self.env.reset(own, "train", 0, seed=0))
            except EnvError as error:
                raise UserError(f"{self.env.name} failed to reset: {error}") from error
            declaration = env.call("reading it", lambda own: attribute(own, "declaration"))
        first = len(self.opening(self.chat.head(prompt, self.model.context_length)))
        if self.knows_symbols and declaration is not None:  # room for the longest possible episode
            turn_tokens = config.turn_tokens or longest_call(declaration) + 1
            observation = len(declaration.fields) + 2
            max_tokens = observation + max_turns * (turn_tokens + 1 + observation)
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
        return Limits(max_turns, min(turn_tokens, max_tokens), max_tokens)
