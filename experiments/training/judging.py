"""Trains an outcome judge on episodes that the verifier labelled: SFT on one token, its verdict."""

import itertools
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from turnax.algos.objectives import Likelihood
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host, Trajectory
from turnax.algos.update import TrainState
from turnax.envs.task_sets import digest
from turnax.experiments import hosts, seeding
from turnax.experiments.data.conversations import Conversation, is_trained
from turnax.experiments.data.examples import common_start
from turnax.experiments.data.reading import rows_to_train
from turnax.experiments.errors import UserError
from turnax.experiments.judge.quality import quality
from turnax.experiments.judge.verdicts import Reader, case_in, case_of
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.environments import HELD_OUT_SHARE
from turnax.experiments.rollout.episode import to_trajectory
from turnax.experiments.rollout.players import demonstrator
from turnax.experiments.rollout.request import Request
from turnax.experiments.rollout.summary import Metrics, prefixed
from turnax.experiments.runs.episodes import Groups
from turnax.experiments.training.agent import Agent
from turnax.experiments.training.stage import (
    Memory,
    check_divides,
    check_same_data,
    optimizer_at,
    summarise_updates,
)


class Case(NamedTuple):
    tokens: Host
    success: bool
    held_out: bool


class JudgeStage:
    needs_reference = True  # to play the episodes
    played: Groups | None = None

    def __init__(self, agent: Agent) -> None:
        self._agent, self._config = agent, (config := agent.config.judge)
        check_divides(config.batch_size, "judge.batch_size", agent)
        if not (config.data or (config.episodes and agent.config.setting)):
            raise UserError("a judge has nothing to learn from: set judge.data, env or harness")
        self._script = (
            demonstrator(agent.dialogue, config.demonstrator) if config.demonstrator else None
        )
        self._read = read_cases(config.data, agent.model) if config.data else []
        self._files = zlib.crc32(
            b"".join(c.tokens.tobytes() + bytes([c.success]) for c in self._read)
        )
        hosts.check_same({"the checksum of the judge's data": self._files})

    def begin(self, reference: Variables | None) -> Memory:
        assert reference is not None
        agent, cases = self._agent, list(self._read)
        if agent.config.setting and self._config.episodes:
            cases += self._play(reference, "train", self._config.episodes, held_out=False)
            split, count = agent.config.eval.split, self._config.eval_episodes
            cases += self._play(reference, split, count, held_out=True)
        self._train, self._held_out = ([c for c in cases if c.held_out == x] for x in (False, True))
        if len({case.success for case in self._train}) < 2:
            raise UserError(
                "a judge must see successes and failures, and its episodes have only one kind. "
                "Start from a better policy, or add judge.demonstrator or judge.data."
            )
        every = [case.tokens for case in cases]
        prefix = common_start(every, min(map(len, every)) - 1)
        width = -(-(max(map(len, every)) - len(prefix) + 1) // 32) * 32 - 1
        self._reader = Reader(agent.model.chat, agent.learner, prefix, width)
        return {"files": np.asarray(self._files, np.int64)}

    def step(
        self, state: TrainState, memory: Memory, step: int
    ) -> tuple[TrainState, Memory, Metrics]:
        check_same_data(memory, self._files, "judge")
        config, size = self._agent.config, self._config.batch_size
        order = seeding.shuffled(len(self._train), (step - 1) * size, size, (config.seed, "judge"))
        rows = self._reader.rows(*_columns([self._train[i] for i in order]))
        optimizer = optimizer_at(self._agent, "judge", step)
        state, update = self._agent.learner.update(state, rows, Likelihood(), optimizer)
        metrics = summarise_updates([update], optimizer) | {"data/examples": len(self._train)}
        if step == config.plan["judge"] or (config.eval.every and step % config.eval.every == 0):
            cases, truth = _columns(self._held_out)
            metrics |= prefixed(
                "judge", quality(self._reader.chances(state.variables, cases), truth)
            )
        return state, memory, metrics

    def _play(self, variables: Variables, split: str, count: int, *, held_out: bool) -> list[Case]:
        """The policy's episodes. With a demonstrator, it plays a share of those to train on."""
        agent, seed = self._agent, (self._agent.config.seed, "judge", "episodes", held_out)
        tasks = seeding.shuffled(agent.num_tasks(split), 0, count, seed)
        request = Request(split, tasks, 1, self._config.temperature, seed, policy_version="judge-0")
        shown = round(count * self._config.demonstrator_share) * bool(self._script and not held_out)
        batches: list[Trajectory] = [
            agent.rollouts(variables, request.take(np.arange(shown, count)))
        ]
        if self._script and shown:
            scripted = request.take(np.arange(shown))
            batches.append(to_trajectory(agent.dialogue, self._script(scripted, scripted.starts())))
        return [
            Case(case_of(agent.model.chat, batch, i), bool(batch.success[i]), held_out)
            for batch in batches
            for i in np.flatnonzero(batch.valid & (batch.num_turns > 0)).tolist()
        ]


def read_cases(path: str, model: Model) -> list[Case]:
    """A share of the prompts is held out, with all their episodes, and so are held-out tasks."""
    cases = []
    for row in rows_to_train(Path(path), also_used=("success", "task", "split")):
        record, where = row.record, row.where
        if not isinstance(record, Conversation) or record.extra.get("success") not in (True, False):
            raise UserError(f"{where}: a judge needs conversations with success, true or false")
        tokens = case_in(model.chat, record)
        if len(tokens) >= model.context_length:
            raise UserError(
                f"{where}: the row takes {len(tokens)} tokens, more than the model reads"
            )
        prompt = list(itertools.takewhile(lambda m: not is_trained(m), record.messages))
        start = json.dumps(
            [record.extra.get("task"), [m["content"] for m in prompt]], sort_keys=True
        )
        held_out = (
            record.extra.get("split") == "eval" or digest(start) % 1000 < 1000 * HELD_OUT_SHARE
        )
        cases.append(Case(tokens, bool(record.extra["success"]), held_out))
    return cases


def _columns(cases: list[Case]) -> tuple[list[Host], Host]:
    return [case.tokens for case in cases], np.array([case.success for case in cases], bool)
