"""Plays a policy's episodes in a run's environment or harness, and has its judge score them."""

import contextlib
import functools
import math
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.trajectory import End, Trajectory
from turnax.experiments.config.env_parts import eval_set_configs, member_configs
from turnax.experiments.config.schema import Config
from turnax.experiments.core.devices import Devices
from turnax.experiments.core.errors import UserError
from turnax.experiments.evaluation.random_play import random_play
from turnax.experiments.models.compute import on_devices
from turnax.experiments.models.memory import most_episodes
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.compiled import CompiledRollouts, open_compiled
from turnax.experiments.rollout.hosted import HostedRollouts
from turnax.experiments.rollout.mixed import MixedRollouts, widest
from turnax.experiments.rollout.outcomes import Outcomes
from turnax.experiments.rollout.request import RolloutRequest, Rollouts
from turnax.experiments.rollout.sources import open_rollouts, over_hosts
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.mixture import Mixture
from turnax.experiments.tasks.sources import TaskSource, eval_sets_of
from turnax.experiments.tasks.tokenized import Limits, TokenizedEnv
from turnax.experiments.training.judge.scoring import Judge


class Player(contextlib.ExitStack):
    """A run that trains only on files has no `source`, and then this plays nothing."""

    def __init__(
        self,
        config: Config,
        model: Model,
        source: TaskSource | None,
        devices: Devices,
        recordings: Path | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.model = on_devices(model, config, devices, trains=True)
        self.source = source
        self.devices = devices
        has_judge = config.rl.judge and "rl" in config.plan
        self.judge = Judge(config, self.model, devices) if has_judge else None
        self.has_had_verdicts = False
        self.compiled: CompiledRollouts | None = None
        self._tokenized: TokenizedEnv | None = None
        self.members: dict[str, Player] = {}  # of a mixture
        if isinstance(source, Mixture):
            self.members = self._players(member_configs(config), source.members)
            self._open_mixed(source)
        elif source is not None:
            self._open(source, recordings)
        self.eval_sets = self._players(eval_set_configs(config), eval_sets_of(source))

    def _open(self, source: TaskSource, recordings: Path | None) -> None:
        config, devices = self.config, self.devices
        most = _largest_request(config, source, self.model.transformer)
        rollouts = open_rollouts(self.model, source, config.rollout, devices, most, recordings)
        self.limits: Limits = rollouts.limits
        if isinstance(rollouts, HostedRollouts):
            self._tokenized = rollouts.tokenized
            self.compiled = open_compiled(rollouts.tokenized, config, devices)
        self.rollouts: Rollouts = over_hosts(self.compiled or rollouts, self.model.transformer)
        self.callback(self.rollouts.close)

    def _open_mixed(self, mixture: Mixture) -> None:
        players = self.members.values()
        self.limits = widest([x.limits for x in players], max(x.context_tokens for x in players))
        roll_out = {label: player.roll_out for label, player in self.members.items()}
        self.rollouts = MixedRollouts(mixture, roll_out, self.limits)

    def _players(
        self, configs: Mapping[str, Config], specs: Mapping[str, EnvSpec]
    ) -> dict[str, "Player"]:
        return {
            label: self.enter_context(Player(configs[label], self.model, spec, self.devices))
            for label, spec in specs.items()
        }

    @functools.cached_property
    def random_play(self) -> dict[str, Outcomes]:
        """Has the outcomes of random actions on the evaluated tasks, if there are such actions."""
        assert self.source
        return random_play(self.config, self.source)

    def roll_out(self, variables: Variables, request: RolloutRequest) -> Trajectory:
        """Once the verifier has spoken, episodes that a limit cut before it could are failures."""
        episodes = self.rollouts(variables, request)
        is_cut = np.isin(episodes.end, [End.TURN_LIMIT, End.TOKEN_LIMIT])
        if self.has_had_verdicts and episodes.has_verdict is not None:
            episodes = episodes._replace(has_verdict=episodes.has_verdict | is_cut)
        self.has_had_verdicts |= episodes.has_success and bool(episodes.valid.any())
        return episodes

    def score(self, episodes: Trajectory) -> Trajectory:
        """Returns the episodes with the judge's rewards, if there is one, in place of their own."""
        return self.judge.score(episodes) if self.judge else episodes

    def num_tasks(self, split: str) -> int:
        return self.source.num_tasks(split) if self.source else 0

    @property
    def context_tokens(self) -> int:
        """Counts the most tokens of a row and its prefix."""
        return self.limits.max_tokens + (len(self._tokenized.prefix) if self._tokenized else 0)

    @property
    def tokenized(self) -> TokenizedEnv:
        """Returns the environment, for the offline stages, which run its episodes themselves."""
        if self.source is None:
            raise UserError("env is missing, and only training on files can do without one")
        if self.members:
            raise UserError(
                "forks, and a demonstrator's pairs or episodes for a judge, need one "
                "environment, not a list"
            )
        if self._tokenized is None:
            raise UserError(
                "with a harness, SFT and preferences learn from files: set sft.data or "
                "preference.data. turnax convert-data makes them from recordings."
            )
        return self._tokenized


def _largest_request(config: Config, source: TaskSource, model: Transformer) -> int:
    """Counts this host's share of the most episodes that are asked for at once."""
    probed = source.num_tasks("train") if config.curriculum.mode == "probe" else 0
    trained = max(probed, config.rl.tasks) * config.rl.group_size
    evaluated = min(config.eval.tasks, source.num_tasks(config.eval.split)) * config.eval.samples
    hosts: int = jax.process_count()
    return math.ceil(most_episodes(config, model, trained, evaluated) / hosts)
