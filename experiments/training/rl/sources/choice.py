"""Wraps the plain source of batches in those that a config asks for."""

from typing import Any

from turnax.algos.step import Parts
from turnax.experiments.config.schema import Config
from turnax.experiments.training.learner import HostLearner
from turnax.experiments.training.rl.groups import GroupPlayer
from turnax.experiments.training.rl.sources.lag import SampleAhead, encode_pending, with_lag
from turnax.experiments.training.rl.sources.probes import with_probes
from turnax.experiments.training.rl.sources.replay import Replay
from turnax.experiments.training.rl.sources.resampling import with_resampling
from turnax.experiments.training.rl.sources.selector import TaskSelector


def with_sources(
    parts: Parts, config: Config, groups: GroupPlayer, learner: HostLearner
) -> tuple[Parts, dict[str, Any]]:
    """Also returns the memory with which they start."""
    source, selector = parts.source, None
    memory: dict[str, Any] = {}
    if config.algo.selector:
        selector = TaskSelector(config, groups.player.num_tasks("train"))
        source = selector.draw_batch
        memory["selector"] = selector.first_state
    if config.rl.lag:
        source = with_lag(source, groups.score)
        parts = parts.replace(learn=SampleAhead(config, groups, selector))
        memory["pending"] = encode_pending([])
    if config.algo.resample:
        source = with_resampling(source, config.algo.resample)
    if config.replay.episodes:
        replay = Replay(config, groups.player, learner)
        source = replay.added_to(source)
        memory["replay"] = replay.empty()
    if config.curriculum.mode == "probe":
        source = with_probes(source)
    return parts.replace(source=source), memory
