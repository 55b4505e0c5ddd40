"""DPO and DMPO, on a fixed set of pairs. The reference is the policy as the stage finds it."""

import logging
from collections.abc import Sequence

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host
from turnax.algos.update import TrainState
from turnax.experiments import hosts, seeding
from turnax.experiments.data.collecting import Segment, collect_pairs
from turnax.experiments.data.examples import Dataset, Example, checksum, read_examples
from turnax.experiments.errors import UserError
from turnax.experiments.rollout.episode import Episode
from turnax.experiments.rollout.players import demonstrator, policy_player
from turnax.experiments.rollout.request import Request, Start
from turnax.experiments.rollout.summary import Metrics
from turnax.experiments.runs.episodes import Groups
from turnax.experiments.training.agent import Agent
from turnax.experiments.training.algorithm import preference_objective
from turnax.experiments.training.learner import Rows, trained_rows
from turnax.experiments.training.stage import (
    Memory,
    budget_metrics,
    check_divides,
    check_same_data,
    optimizer_at,
    summarise_updates,
)

_log = logging.getLogger(__name__)


class PreferenceStage:
    needs_reference = True
    played: Groups | None = None

    def __init__(self, agent: Agent) -> None:
        self._agent, self._config = agent, (config := agent.config.preference)
        self._algo = config.algo or agent.config.algo
        self._objective = preference_objective(self._algo)
        check_divides(config.batch_size, "preference.batch_size", agent)
        if config.data and config.demonstrator:
            raise UserError("set preference.data or preference.demonstrator, and not both")
        if not config.data and agent.config.env is None:
            raise UserError("there are no pairs to learn from: set preference.data, or env")
        if config.demonstrator:
            demonstrator(agent.dialogue, config.demonstrator)  # a wrong name fails now
        self._read = (
            read_examples(config.data, agent.model, config, pairs=True) if config.data else []
        )
        self._files = checksum(self._read)
        hosts.check_same({"the checksum of the preference data": self._files})

    def begin(self, reference: Variables | None) -> Memory:
        assert reference is not None
        played, self._budget = ([], {}) if self._read else played_pairs(self._agent, reference)
        sides = hosts.from_first([side.example() for pair in played for side in pair])
        self._data = Dataset([*self._read, *map(Example._make, sides)])
        if self._algo.loss == "dmpo" and self._data.most_turns == 1:
            _log.warning("warning: no side of a pair trains more than one turn, so DMPO is DPO")

        # The reference's log-probs, once for each pair that the stage will reach.
        size, pairs = self._config.batch_size, len(self._data) // 2
        reached = self._order(0, min(pairs, size * self._agent.config.plan["preference"]))
        self._ref_logp: dict[int, Host] = {}
        for start in range(0, len(reached), size):
            index = _sides(np.resize(reached[start : start + size], size))
            rows = self._rows(index)
            scores = self._agent.learner.score(reference, rows, together=2)
            for i, logp, mask in zip(index.tolist(), scores, rows.targets.mask, strict=True):
                self._ref_logp.setdefault(i, logp[mask])
        return {"files": np.asarray(self._files, np.int64)}

    def step(
        self, state: TrainState, memory: Memory, step: int
    ) -> tuple[TrainState, Memory, Metrics]:
        check_same_data(memory, self._files, "preference")
        index = _sides(self._order((step - 1) * self._config.batch_size, self._config.batch_size))
        rows = self._rows(index)
        ref_logp = np.zeros(rows.tokens.shape, np.float32)
        ref_logp[rows.targets.mask] = np.concatenate([self._ref_logp[i] for i in index.tolist()])
        rows = trained_rows(rows.prefix, rows.tokens, rows.targets.turn, ref_logp=ref_logp)
        optimizer = optimizer_at(self._agent, "preference", step)
        state, metrics = self._agent.learner.update(state, rows, self._objective, optimizer)
        return (
            state,
            memory,
            summarise_updates([metrics], optimizer)
            | {"data/pairs": len(self._data) // 2}
            | self._budget,
        )

    def _order(self, start: int, count: int) -> Host:
        seed = self._agent.config.seed, "preference", "order"
        return seeding.shuffled(len(self._data) // 2, start, count, seed)

    def _rows(self, index: Host) -> Rows:
        return trained_rows(self._data.prefix, *self._data.arrays(index))


def played_pairs(
    agent: Agent, variables: Variables
) -> tuple[list[tuple[Segment, Segment]], Metrics]:
    """Of `preference.demonstrator`, or else of the policy with these weights, and their cost."""
    config, dialogue = agent.config.preference, agent.dialogue
    rest = dialogue.env.num_tasks("train"), config, agent.config.seed
    if config.demonstrator:
        return collect_pairs(demonstrator(dialogue, config.demonstrator), *rest), {}
    devices, most = agent.learner.devices, config.tasks * config.group_size
    tokens: list[int] = []  # of each episode
    with policy_player(dialogue, variables, agent.config.rollout, devices, most) as play:

        def counted(request: Request, starts: Sequence[Start]) -> list[Episode]:
            episodes = play(request, starts)
            tokens.extend(int(e.output_tokens) - sum(map(len, e.start.history)) for e in episodes)
            return episodes

        return collect_pairs(counted, *rest), budget_metrics(len(tokens), sum(tokens))


def _sides(pairs: Host) -> Host:
    return np.ravel(2 * pairs[:, None] + np.arange(2))
