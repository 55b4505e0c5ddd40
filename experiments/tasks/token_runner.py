"""Steps an environment for a local model, whose turns are tokens."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

from turnax.algos.policy.details import Details
from turnax.envs.turns import END_THINK, THINK
from turnax.experiments.models.template import Message
from turnax.experiments.tasks.episode import Action, Start
from turnax.experiments.tasks.guard import GuardedEnv
from turnax.experiments.tasks.runner import EnvRunner
from turnax.experiments.tasks.split_env import Reset
from turnax.experiments.tasks.tokenized import TokenizedEnv


class TokenRunner(EnvRunner):
    """Also records the tokens that the model reads and samples, and stops at `max_tokens`."""

    def __init__(self, env: GuardedEnv, tokenized: TokenizedEnv) -> None:
        super().__init__(env, tokenized.limits.max_turns, tokenized.limits.history)
        self._tokenized, self._chat, self._limits = tokenized, tokenized.chat, tokenized.limits

    def reset(self, start: Start) -> Self:
        super().reset(start)
        return self.run(iter(self.replayed_action, None))

    def replayed_action(self) -> Action | None:
        """Returns the next of the turns that the episode's start replays, if one is left."""
        turn = len(self.episode.rewards)
        if self.episode.end is None and turn < len(self.start.history):
            return self.action(self.start.history[turn])
        return None

    @property
    def context(self) -> list[int]:
        """The tokens so far, after the prefix."""
        return self.episode.rows[-1].tokens[len(self._tokenized.prefix) :]

    @property
    def turn_tokens(self) -> int:
        """How many tokens the next turn may have."""
        return min(self._limits.turn_tokens, self._room)

    def action(
        self, tokens: Sequence[int], logp: Sequence[float] = (), details: Details | None = None
    ) -> Action:
        """A turn that was cut short is sent to the environment as far as it got.

        Of a turn that the prompt began, the environment gets what was sampled, as in TRL. If the
        prompt left the reasoning open, it gets the tag too, as it does when the template opens it.
        """
        context = self.episode.rows[-1].tokens
        opened = ""
        if self._goes_on_from_prompt:
            opened = self._chat.reasoning_start(context) or self._open_reasoning()
            text = opened + self._chat.decode_part(tokens)
        else:
            text = self._chat.decode(tokens, context)
        truncated = not self._chat.ends_turn(tokens)
        out_of_room = len(tokens) >= self._room
        counts = len(context), len(tokens)
        return Action(text, *counts, truncated, tokens, logp, out_of_room, opened, details)

    def _open_reasoning(self) -> str:
        """Returns the tag if the prompt ends inside the agent's reasoning."""
        begun = self._tokenized.begun_answer(self.start, self.opening)
        return f"{THINK}\n" if begun.rfind(THINK) > begun.rfind(END_THINK) else ""

    @property
    def _goes_on_from_prompt(self) -> bool:
        is_begun = self.episode.is_templated or self.opening[-1]["role"] == "assistant"
        return is_begun and not self.episode.rewards

    @property
    def _room(self) -> int:
        """How many more tokens the context can hold."""
        used = len(self.episode.rows[-1].tokens) - len(self._tokenized.prefix)
        return self._limits.max_tokens - used

    def _finish_reset(self, wait: Callable[[], Reset]) -> None:
        super()._finish_reset(wait)
        self._turns: list[list[int]] = []  # the tokens of each, and of the observation after it
        episode = self.episode
        episode.turn_tokens = self._turns
        episode.model = self._tokenized.model
        if episode.error is None:
            prompt = self._tokenized.templated_prompt(self.start, self.opening)
            episode.is_templated = prompt is not None
            self._begin_row(self.opening)

    def _finish_step(self, action: Action, wait: Callable[[], Any]) -> None:
        row, tools = self.episode.rows[-1], self.tools
        row.append(action.tokens, action.logp, len(self.episode.rewards), action.details)
        super()._finish_step(action, wait)
        if self.episode.error is None:
            exchange = self._exchanges[-1]
            history = row.conversation.messages[: -len(exchange)]
            reply = self._tokenized.reply(action.tokens[-1], exchange[1:], history, tools)
            self._turns.append([*action.tokens, *reply])
            if self.episode.rows[-1].tokens:
                self._observe(reply)
            else:
                self._begin_row(self._window_start())

    def _begin_row(self, opening: Sequence[Message]) -> None:
        """Earlier turns come as the tokens that were sampled, and are not trained again."""
        self.episode.rows[-1].append(self._tokenized.prefix.tolist())
        shown = itertools.chain(*self._in_window(self._turns))
        self._observe([*self._tokenized.opening(self.start, opening, self.tools), *shown])

    def _observe(self, tokens: Sequence[int]) -> None:
        if len(tokens) < self._room:
            self.episode.rows[-1].append(tokens)
        else:
            self.run_out_of_tokens(self._tokenized.limit_name)

    def _visible(self, text: str) -> str:
        return self._chat.head(super()._visible(text), self._limits.max_tokens)
