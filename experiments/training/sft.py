"""Supervised fine-tuning, as AgentTuning does it: good episodes, mixed with general data.

The loss covers the agent's tokens only.
"""

import math

import numpy as np

from turnax.algos.objectives import Likelihood
from turnax.algos.policy.transformer import Variables
from turnax.algos.update import TrainState
from turnax.experiments import hosts, seeding
from turnax.experiments.arithmetic import on_devices
from turnax.experiments.config.schema import PolicyConfig, RolloutConfig
from turnax.experiments.data.collecting import Segment, collect_demonstrations
from turnax.experiments.data.examples import Dataset, Example, checksum, encode, read_examples
from turnax.experiments.errors import UserError
from turnax.experiments.rollout.dialogue import Dialogue
from turnax.experiments.rollout.players import demonstrator, policy_player
from turnax.experiments.rollout.summary import Metrics
from turnax.experiments.runs.episodes import Groups
from turnax.experiments.runs.policies import load_policy
from turnax.experiments.training.agent import Agent
from turnax.experiments.training.learner import trained_rows
from turnax.experiments.training.stage import (
    Memory,
    check_divides,
    check_same_data,
    optimizer_at,
    summarise_updates,
)


class SFT:
    needs_reference = False
    played: Groups | None = None

    def __init__(self, agent: Agent) -> None:
        self._agent, self._config = agent, agent.config.sft
        own, general = read_files(agent)
        self._files = checksum(own + general)
        hosts.check_same({"the checksum of the sft data": self._files})
        played = hosts.from_first([self._example(segment) for segment in demonstrations(agent)])
        own += map(Example._make, played)
        self._data, self._sizes = Dataset(own + general), (len(own), len(general))

    def begin(self, reference: Variables | None) -> Memory:
        return {"files": np.asarray(self._files, np.int64)}

    def step(
        self, state: TrainState, memory: Memory, step: int
    ) -> tuple[TrainState, Memory, Metrics]:
        check_same_data(memory, self._files, "sft")
        (own, general), size = self._sizes, self._config.batch_size
        seed, start = (self._agent.config.seed, "sft"), (step - 1) * size
        # Counted from the first step, so that the share holds even where a batch cannot show it.
        share = self._config.general_share if general else 0
        before, after = (math.floor(seen * share + 0.5) for seen in (start, start + size))
        index = np.concatenate([
            seeding.shuffled(own, start - before, size - (after - before), (*seed, "order")),
            seeding.shuffled(general, before, after - before, (*seed, "general")) + own,
        ])  # fmt: skip
        rows = trained_rows(self._data.prefix, *self._data.arrays(index))
        optimizer = optimizer_at(self._agent, "sft", step)
        state, metrics = self._agent.learner.update(state, rows, Likelihood(), optimizer)
        counts = {"data/examples": own, "data/general_share": (after - before) / size}
        return state, memory, summarise_updates([metrics], optimizer) | counts

    def _example(self, segment: Segment) -> Example:
        model = self._agent.model
        if segment.episode.dialogue.model.files == model.files:
            return segment.example()
        return encode(model.chat, segment.conversation())  # a teacher with other tokens


def read_files(agent: Agent) -> tuple[list[Example], list[Example]]:
    """The examples of `sft.data` and of `sft.general_data`, once the settings are checked."""
    config = agent.config.sft
    check_divides(config.batch_size, "sft.batch_size", agent)
    if not (config.data or config.demonstrator or config.teacher):
        raise UserError(
            "SFT has nothing to learn from: set sft.data, sft.demonstrator or sft.teacher"
        )
    if config.demonstrator:
        demonstrator(agent.dialogue, config.demonstrator)  # a wrong name fails now
    own, general = (
        read_examples(path, agent.model, config, pairs=False, min_reward=least) if path else []
        for path, least in [(config.data, config.min_reward), (config.general_data, None)]
    )
    return own, general


def demonstrations(agent: Agent) -> list[Segment]:
    """The episodes of `sft.demonstrator` and of `sft.teacher`."""
    config, segments = agent.config.sft, []
    if config.demonstrator:
        play, pool = (
            demonstrator(agent.dialogue, config.demonstrator),
            agent.dialogue.env.num_tasks("train"),
        )
        segments += collect_demonstrations(play, pool, config, agent.config.seed)
    if config.teacher:
        env = agent.dialogue.env
        model, variables = load_policy(
            PolicyConfig(name=config.teacher, revision=config.teacher_revision)
        )
        # Limits in tokens mean something only for the tokenizer that they were set for.
        rollout = agent.config.rollout
        limits = (
            rollout
            if model.files == agent.model.files
            else RolloutConfig(max_turns=rollout.max_turns)
        )
        devices = agent.learner.devices
        dialogue = Dialogue(on_devices(model, agent.config, devices), env, limits)
        with policy_player(dialogue, variables, rollout, devices, config.episodes) as play:
            segments += collect_demonstrations(
                play, env.num_tasks("train"), config, agent.config.seed
            )
    return segments
