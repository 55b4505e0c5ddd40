"""Demonstrations and preference pairs, from episodes played in an environment."""

import logging
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from turnax.algos.trajectory import End
from turnax.experiments import seeding
from turnax.experiments.config.schema import PreferenceConfig, SFTConfig
from turnax.experiments.data.conversations import Conversation, Pair
from turnax.experiments.data.examples import Example, example
from turnax.experiments.errors import UserError
from turnax.experiments.rollout.episode import Episode
from turnax.experiments.rollout.players import Player
from turnax.experiments.rollout.request import Request

_log = logging.getLogger(__name__)


class Segment(NamedTuple):
    """Turns of an episode to train on, after the turns before them."""

    episode: Episode
    turns: range

    @property
    def said(self) -> tuple[tuple[int, ...], ...]:
        return tuple(filter(None, map(self.episode.said, self.turns)))

    def example(self) -> Example:
        """In the tokens in which it was played."""
        prefix = self.episode.dialogue.prefix.tolist()
        turn = [t - self.turns.start if t in self.turns else -1 for t in self.episode.turn]
        return example(prefix + self.episode.tokens, [-1] * len(prefix) + turn)

    def conversation(self) -> Conversation:
        dialogue, texts = self.episode.dialogue, self.episode.texts[: 2 * self.turns.stop + 1]
        return Conversation(
            dialogue.env.messages(texts), dialogue.env.tools, self.episode.total_reward
        )


def as_pair(chosen: Segment, rejected: Segment) -> Pair:
    dialogue = chosen.episode.dialogue
    prompt = dialogue.env.messages(chosen.episode.texts[: 2 * chosen.turns.start + 1])
    sides = (side.conversation().messages[len(prompt) :] for side in (chosen, rejected))
    return Pair(Conversation(prompt, dialogue.env.tools), *sides)


def collect_demonstrations(play: Player, pool: int, config: SFTConfig, seed: int) -> list[Segment]:
    """The episodes that score at least `min_reward`, as AgentTuning filters them."""
    tasks = seeding.shuffled(pool, 0, config.episodes, (seed, "sft", "tasks"))
    request = Request("train", tasks, 1, config.temperature, (seed, "sft"))
    episodes = [episode for episode in play(request, request.starts()) if _usable(episode)]
    played = [_whole(episode) for episode in episodes if episode.end != End.TOKEN_LIMIT]
    if cut := len(episodes) - len(played):
        message = f"{cut} of {config.episodes} episodes for SFT did not fit in rollout.max_tokens"
        if not played:
            raise UserError(message)
        _log.warning("%s, and are left out", message)
    threshold = -np.inf if config.min_reward is None else config.min_reward
    kept = [segment for segment in played if segment.episode.total_reward >= threshold]
    if not kept:
        best = max((segment.episode.total_reward for segment in played), default=None)
        raise UserError(f"no episode reached sft.min_reward ({threshold}): the best scored {best}")
    _log.info("kept %d of %d episodes for SFT", len(kept), config.episodes)
    return kept


def collect_pairs(
    play: Player, pool: int, config: PreferenceConfig, seed: int
) -> list[tuple[Segment, Segment]]:
    """At most a pair for each task: its best continuation, against one drawn from the worse."""
    rng = seeding.generator(seed, "preference", "pairs")
    tasks = seeding.shuffled(pool, 0, config.tasks, (seed, "preference", "tasks"))
    request = Request("train", tasks, config.group_size, config.temperature, (seed, "preference"))
    find = _forks if config.pairs == "forks" else _episodes
    pairs = []
    for group in find(play, request, config.fork_turns, rng):
        # What follows a segment is noise, which averaging over its continuations reduces.
        alike: dict[object, list[Segment]] = {}
        for segment in group:
            alike.setdefault(segment.said, []).append(segment)
        scored = [
            (statistics.fmean(s.episode.total_reward for s in same), same[0])
            for same in alike.values()
        ]
        if scored:
            top, chosen = max(scored, key=lambda item: item[0])
            if worse := [
                segment for score, segment in scored if round(top - score, 6) > config.min_gap
            ]:
                pairs.append((chosen, worse[rng.integers(len(worse))]))
    if not pairs:
        raise UserError(
            f"no pairs: on none of {config.tasks} tasks did two {config.pairs} differ in reward by "
            f"more than {config.min_gap}. Warm start the policy or raise preference.tasks, "
            "with a new --out."
        )
    _log.info("found %d pairs on %d tasks", len(pairs), config.tasks)
    return pairs


def _episodes(
    play: Player, request: Request, length: int, rng: np.random.Generator
) -> Iterator[list[Segment]]:
    for group in _groups(play(request, request.starts()), request.group_size):
        yield [_whole(episode) for episode in group if _usable(episode)]


def _forks(
    play: Player, request: Request, length: int, rng: np.random.Generator
) -> Iterator[list[Segment]]:
    """Plays each task once, replays it up to a random turn, and lets a group go on from there."""
    once = Request("train", request.tasks, 1, request.temperature, (*request.seed, "trunk"))
    trunks = play(once, request.starts())
    forks = [int(rng.integers(max(len(trunk.rewards), 1))) for trunk in trunks]
    starts = [
        trunk.start._replace(history=tuple(map(trunk.said, range(fork))))
        for trunk, fork in zip(trunks, forks, strict=True)
    ]
    groups = _groups(play(request, starts), request.group_size)
    for trunk, fork, group in zip(trunks, forks, groups, strict=True):
        group, seen = [episode for episode in group if _usable(episode)], slice(2 * fork + 1)
        if trunk.texts and any(episode.texts[seen] != trunk.texts[seen] for episode in group):
            raise UserError(
                f"{trunk.dialogue.env.name} did not repeat itself on task {trunk.start.task}. "
                "Forks need the same seed and actions to give the same observations."
            )
        yield [Segment(episode, range(fork, fork + length)) for episode in group]


def _groups(episodes: Sequence[Episode], size: int) -> list[Sequence[Episode]]:
    return [episodes[i : i + size] for i in range(0, len(episodes), size)]


def _usable(episode: Episode) -> bool:
    return episode.error is None and bool(episode.rewards)


def _whole(episode: Episode) -> Segment:
    return Segment(episode, range(len(episode.rewards)))
