"""One episode of a gymnasium text environment, recorded as tokens."""

from collections.abc import Sequence

import numpy as np

from turnax.algos.trajectory import Host, Trajectory
from turnax.experiments.rollout.dialogue import Dialogue
from turnax.experiments.rollout.guard import GuardedEnv
from turnax.experiments.rollout.played import metric_columns
from turnax.experiments.rollout.request import Start
from turnax.experiments.rollout.text_episode import TextEpisode


class Episode(TextEpisode):
    def __init__(self, dialogue: Dialogue, env: GuardedEnv, start: Start) -> None:
        self.dialogue = dialogue
        super().__init__(env, start, dialogue.limits.max_turns)
        self.tokens: list[int] = []
        self.logp: list[float] = []
        self.turn: list[int] = []
        if self.error is None:
            self._read(dialogue.opening(self.texts[0]))
        for tokens in start.history:
            if self.end is None:
                self.act(tokens, [0.0] * len(tokens))

    def said(self, turn: int) -> tuple[int, ...]:
        return tuple(token for token, t in zip(self.tokens, self.turn, strict=True) if t == turn)

    @property
    def room(self) -> int:
        """How many tokens the next turn may have."""
        limits = self.dialogue.limits
        return min(limits.turn_tokens, limits.max_tokens - len(self.tokens))

    def act(self, tokens: Sequence[int], logp: Sequence[float]) -> None:
        """Plays one turn. A turn that was cut short is played as far as it got."""
        context = len(self.dialogue.prefix) + len(self.tokens)
        self._append(tokens, logp, len(self.rewards))
        chat = self.dialogue.chat
        self.say(chat.decode(tokens), context, len(tokens), tokens[-1] not in chat.stop_ids)
        if self.error is None:
            self._read(self.dialogue.reply(tokens[-1], self.texts[-1]))

    def _read(self, tokens: Sequence[int]) -> None:
        if len(self.tokens) + len(tokens) < self.dialogue.limits.max_tokens:
            self._append(tokens, [0.0] * len(tokens), -1)
        else:
            self.run_out_of_tokens(f"rollout.max_tokens ({self.dialogue.limits.max_tokens})")

    def _kept(self, text: str) -> str:
        return self.dialogue.chat.head(super()._kept(text), self.dialogue.limits.max_tokens)

    def _append(self, tokens: Sequence[int], logp: Sequence[float], turn: int) -> None:
        self.tokens += tokens
        self.logp += logp
        self.turn += [turn] * len(tokens)


def to_trajectory(dialogue: Dialogue, episodes: Sequence[Episode]) -> Trajectory:
    def padded(name: str, width: int, fill: int, dtype: type) -> Host:
        rows: Host = np.full((len(episodes), width), fill, dtype)
        for row, episode in zip(rows, episodes, strict=True):
            values = getattr(episode, name)
            row[: len(values)] = values
        return rows

    limits = dialogue.limits
    return Trajectory(
        prefix=dialogue.prefix,
        tokens=padded("tokens", limits.max_tokens, 0, np.int32),
        length=np.array([[len(episode.tokens)] for episode in episodes], np.int32),
        logp=padded("logp", limits.max_tokens, 0, np.float32),
        turn=padded("turn", limits.max_tokens, -1, np.int32),
        rewards=padded("rewards", limits.max_turns, 0, np.float32),
        success=np.array([episode.success for episode in episodes], bool),
        end=np.array([episode.end for episode in episodes], np.int32),
        task=np.array([episode.start.task for episode in episodes], np.int32),
        truncated_turns=np.array([episode.truncated_turns for episode in episodes], np.int32),
        metrics=metric_columns(episodes),
    )
