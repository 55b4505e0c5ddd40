"""The RL step: curriculum -> tasks -> rollouts -> advantages -> updates."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from turnax.algos.curriculum import CurriculumState, init_curriculum
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host, Trajectory
from turnax.algos.update import Optimizer, TrainState
from turnax.experiments import seeding
from turnax.experiments.devices import replicate
from turnax.experiments.errors import UserError
from turnax.experiments.evaluation.failures import failure_shares
from turnax.experiments.evolution.pool import Evolution, Evolved, from_bytes, to_bytes
from turnax.experiments.rollout.request import Request
from turnax.experiments.rollout.summary import Metrics, mean, outcomes_of, prefixed, summarise
from turnax.experiments.runs.episodes import Groups
from turnax.experiments.runs.policies import split_weights
from turnax.experiments.training.agent import Agent
from turnax.experiments.training.algorithm import OnlineAlgorithm
from turnax.experiments.training.batches import (
    Batch,
    groups_with_signal,
    has_signal,
    join,
    shuffle_rewards,
    summarise_rewards,
)
from turnax.experiments.training.learner import Rows, trained_rows
from turnax.experiments.training.replay import Replay
from turnax.experiments.training.stage import (
    Memory,
    budget_metrics,
    check_divides,
    copy_weights,
    optimizer_at,
    summarise_updates,
)
from turnax.experiments.training.task_choice import choose_tasks, remember, summarise_pool


@dataclasses.dataclass
class _Round:
    """What one step has played so far, and what that has taught the curriculum."""

    agent: Agent
    variables: Variables
    step: int
    pool: CurriculumState
    evolved: Evolved
    spent: Host  # episodes, and their tokens, since the stage began

    def play(self, tasks: Host, seed: seeding.Seed, contents: Sequence[Any] = ()) -> Trajectory:
        config = self.agent.config.rl
        request = Request(
            *("train", tasks, config.group_size, config.temperature, seed, self.step),
            policy_version=f"rl-{self.step - 1}",
            may_all_fail=bool(contents),
            contents=contents or [self.evolved.get(task) for task in tasks.tolist()],
        )
        episodes = self.agent.rollouts(self.variables, request)
        self.spent = self.spent + np.array([len(episodes.task), (episodes.turn >= 0).sum()])
        return episodes


class RL:
    played: Groups | None = None

    def __init__(self, agent: Agent) -> None:
        self._agent, self._config = agent, agent.config.rl
        self._algorithm = OnlineAlgorithm(agent.config.algo, self._config, agent.limits)
        self.needs_reference = self._config.kl_coef > 0
        tasks, minibatches = self._config.tasks, self._config.minibatches
        if tasks % minibatches:
            raise UserError(f"rl.minibatches ({minibatches}) must divide rl.tasks ({tasks})")
        rows = tasks // minibatches * self._config.group_size
        check_divides(rows, "rl.tasks × rl.group_size / rl.minibatches", agent)
        self._followed = _followed_token(agent)
        algo = agent.config.algo
        if algo.advantage == "analytic_passk" and algo.options["k"] >= self._config.group_size:
            raise UserError(f"algo.k must be below rl.group_size ({self._config.group_size})")
        self._replay = Replay(agent) if agent.config.replay.episodes else None
        rows += agent.config.replay.episodes // minibatches
        check_divides(rows, "with replay.episodes / rl.minibatches", agent)
        self._evolution = None
        if agent.config.evolution.proposals and agent.setting:
            folder = agent.folder.proposals if agent.folder else None
            self._evolution = Evolution(
                agent.config, agent.setting, agent.limits.max_turns, folder, agent
            )

    def begin(self, reference: Variables | None) -> Memory:
        self._reference = reference and split_weights(reference)[0]
        pool = jax.device_get(init_curriculum(self._agent.num_tasks("train")))
        memory = {**pool._asdict(), "played": np.zeros(2, np.int64)}
        if self._reference and self._config.kl_anchor == "phase":
            memory["anchor"], self._reference = self._reference, None
        if self._evolution:
            memory["evolved"] = to_bytes({})
        if self._replay:
            memory["replay"] = self._replay.empty()
        if self._agent.judge:
            memory["files"] = np.asarray(self._agent.judge.checksum, np.int64)
        return memory

    def step(
        self, state: TrainState, memory: Memory, step: int
    ) -> tuple[TrainState, Memory, Metrics]:
        started, agent, size = time.perf_counter(), self._agent, self._config.group_size
        if agent.judge and memory["files"] != agent.judge.checksum:
            raise UserError("rl.judge has changed since this run began with it")
        pool = CurriculumState(memory["passes"], memory["trials"])
        evolved = from_bytes(memory["evolved"]) if self._evolution else {}
        now = _Round(agent, state.variables, step, pool, evolved, memory["played"])
        memory, metrics = dict(memory), {}
        if step > 1 and (step - 1) % self._config.phase_steps == 0:
            metrics = self._next_phase(now, state, memory)
        played, draws = self._collect(now)
        collected = time.perf_counter()

        batch = groups_with_signal(draws, size) if agent.config.algo.resample else draws[0]
        metrics["train/groups_with_signal"] = int(has_signal(batch.advantages, size).sum())
        if self._replay:
            seed, fresh = (agent.config.seed, "rl", step), batch.episodes
            past, figures = self._replay.draw(memory["replay"], state.variables, fresh.prefix, seed)
            memory["replay"] = self._replay.add(memory["replay"], fresh)
            batch, metrics = join([batch, past]), metrics | figures
        metrics |= self._summarise(played, draws[0], now.evolved)
        optimizer = optimizer_at(agent, "rl", step, metrics["analysis/all_pass_groups"] or 0.0)
        state, learned = self.learn(state, *batch, optimizer, step, memory.get("anchor"))

        memory |= {**now.pool._asdict(), "played": now.spent}
        metrics |= learned | budget_metrics(*now.spent.tolist())
        metrics |= summarise_pool(agent.config.curriculum, now.pool)
        metrics["time/rollout"] = collected - started
        metrics["time/update"] = time.perf_counter() - collected
        return state, memory, metrics

    def learn(
        self,
        state: TrainState,
        episodes: Trajectory,
        advantages: Host,
        optimizer: Optimizer,
        step: int,
        anchor: Variables | None = None,
    ) -> tuple[TrainState, Metrics]:
        """Every update on one batch. The KL term is to `anchor`, or else to the stage's start."""
        config, learner = self._config, self._agent.learner
        rows = self._rows(episodes, advantages)
        groups = np.arange(len(rows.tokens)).reshape(-1, config.group_size)
        seed = self._agent.config.seed, "rl", step, "order"
        epochs = [
            seeding.generator(*seed, epoch).permutation(groups).reshape(config.minibatches, -1)
            for epoch in range(config.epochs)
        ]
        rows = self._scored(rows, epochs[0], state, anchor or self._reference)
        updates: list[dict[str, float]] = []
        for index in np.concatenate(epochs):
            minibatch = _with_a_needed_row(rows.take(index))
            if not minibatch.targets.mask.any() and rows.targets.mask.any():
                continue
            objective = self._algorithm.objective.replace(on_policy=not updates)
            state, metrics = learner.update(
                state, minibatch, objective, optimizer, config.temperature
            )
            updates.append(metrics)
        # Only in the first update does the trainer have the sampler's weights.
        gaps = [(update.pop("logp_gap"), update.pop("logp_gap_max")) for update in updates]
        gap = {"analysis/logp_gap/mean": gaps[0][0], "analysis/logp_gap/max": gaps[0][1]}
        return state, summarise_updates(updates, optimizer) | gap

    def _next_phase(self, now: _Round, state: TrainState, memory: Memory) -> Metrics:
        """Moves the anchor up to the policy, and evolves the pool."""
        if "anchor" in memory:
            memory["anchor"] = copy_weights(state.trained)
        if not self._evolution:
            return {}

        def probe(places: Host, contents: list[Any]) -> Trajectory:
            seed = self._agent.config.seed, "rl", now.step, "candidates"
            return self._agent.judged(now.play(places, seed, contents))

        now.evolved, now.pool, metrics = self._evolution.next_phase(
            now.evolved, now.pool, now.step, probe
        )
        memory["evolved"] = to_bytes(now.evolved)
        return metrics

    def _collect(self, now: _Round) -> tuple[Trajectory, list[Batch]]:
        """Draws a batch, or more under `algo.resample`. Also gives the first as it was played."""
        agent, config, size = self._agent, self._config, self._config.group_size
        curriculum = agent.config.curriculum
        seed: seeding.Seed = agent.config.seed, "rl", now.step
        if probes := curriculum.mode == "probe":
            every = now.play(np.arange(len(now.pool.trials)), (*seed, "probe"))
            now.pool = remember(now.pool, agent.judged(every), size, decay=0.0)
        played: list[Trajectory] = []
        draws: list[Batch] = []
        for _ in range(1 + agent.config.algo.resample):
            tasks = choose_tasks(curriculum, now.pool, config.tasks, (*seed, "tasks"))
            played.append(now.play(tasks, (*seed, "batch")))
            episodes = agent.judged(played[-1])
            if not probes:  # evidence fades once a step
                now.pool = remember(now.pool, episodes, size, 1.0 if draws else curriculum.decay)
            scored = shuffle_rewards(episodes, seed) if config.shuffle_rewards else episodes
            draws.append(Batch(episodes, self._algorithm.advantages(scored)))
            if sum(has_signal(draw.advantages, size).sum() for draw in draws) >= config.tasks:
                break
            seed = (*seed, "again")
        return played[0], draws

    def _summarise(self, played: Trajectory, draw: Batch, evolved: Evolved) -> Metrics:
        """The first draw is what any algorithm would have seen, so its figures compare."""
        size, judge = self._config.group_size, self._agent.judge
        episodes = draw.episodes._replace(success=played.success)  # the verifier's, not a judge's
        kept = has_signal(draw.advantages, size) | (not self._agent.config.algo.resample)
        self.played = Groups(
            episodes, size, draw.advantages, episodes.valid & np.repeat(kept, size), evolved
        )
        outcomes = outcomes_of(episodes, size)
        metrics = summarise_rewards(*draw, size) | prefixed("rollout", summarise(outcomes))
        metrics |= prefixed("analysis/failures", failure_shares(outcomes))
        sampled = (episodes.turn >= 0) & episodes.valid[:, None]
        metrics["rollout/entropy"] = mean(-episodes.logp[sampled])
        if judge:
            metrics |= prefixed("rollout/judge", judge.against_verifier(episodes, played))
        if self._followed is not None:
            said = (episodes.tokens == self._followed) & (episodes.turn >= 0)
            metrics["rollout/token/per_turn"] = said.sum() / max(episodes.num_turns.sum(), 1)
        return metrics

    def _rows(self, episodes: Trajectory, advantages: Host) -> Rows:
        turn = np.where(episodes.valid[:, None], episodes.turn, -1)
        targets = {"sampler_logp": episodes.logp, "advantages": advantages}
        if self._followed is not None:
            targets["followed"] = episodes.tokens == self._followed
        rows = trained_rows(episodes.prefix, episodes.tokens, turn, **targets)
        needed = np.asarray(advantages.any(-1)) | self._algorithm.needs_every_row
        return rows._replace(split=episodes.length.shape[1], needed=needed)

    def _scored(
        self, rows: Rows, minibatches: Host, state: TrainState, anchor: Variables | None
    ) -> Rows:
        """With the old log-probs, and the anchor's.

        The old ones are the trainer's own. The sampler's differ by rounding, which in bfloat16 is
        enough for a narrow clip to act on weights that have not moved.
        """
        learner, config = self._agent.learner, self._config

        def score(variables: Variables, indices: Host) -> Host:
            logp = np.array(rows.targets.sampler_logp)  # stays where the gradient is zero anyway
            for index in indices:  # in the shapes of the updates, which then round alike
                scores = learner.score(variables, rows.take(index), config.temperature)
                logp[index] = np.where(rows.needed[index, None], scores, logp[index])
            return logp

        # The first update is on-policy, so its rows need scoring only if they come again.
        targets: dict[str, Any] = {
            "old_logp": score(state.variables, minibatches[int(config.epochs == 1) :])
        }
        if anchor is not None:  # after a resume, it is still in host memory
            weights = state.frozen | replicate(anchor, learner.devices)
            targets["ref_logp"] = score(weights, minibatches)
        return rows._replace(targets=rows.targets._replace(**targets))


def _followed_token(agent: Agent) -> int | None:
    if (text := agent.config.monitor.token) is None:
        return None
    ids = agent.model.chat.tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) != 1:
        raise UserError(f"monitor.token must be one token, and {text!r} is {len(ids)}")
    return int(ids[0])


def _with_a_needed_row(rows: Rows) -> Rows:
    """Even a batch with no gradient measures the gap to the sampler, on one row."""
    if rows.needed.any():
        return rows
    return rows._replace(needed=np.arange(len(rows.needed)) == rows.targets.mask.any(-1).argmax())
