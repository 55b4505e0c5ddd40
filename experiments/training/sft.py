"""Supervised fine-tuning, as AgentTuning does it: good episodes, mixed with general data.

The loss covers the agent's tokens only.
"""

import contextlib
import functools
import math

import numpy as np

from turnax.algos.objectives import Likelihood
from turnax.algos.policy.transformer import Variables
from turnax.algos.update import TrainState
from turnax.experiments.config.schema import PolicyConfig, RolloutConfig
from turnax.experiments.core import hosts, seeding
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.metrics import Metrics
from turnax.experiments.core.placement import within_host
from turnax.experiments.data.examples import Dataset, Example, checksum, read_examples
from turnax.experiments.inference.scoring import trained_rows
from turnax.experiments.models.adapters import policy_fingerprint
from turnax.experiments.models.compute import on_devices
from turnax.experiments.rollout.external import demonstrator
from turnax.experiments.rollout.hosted import HostedRollouts
from turnax.experiments.runs.policies import load_pretrained
from turnax.experiments.tasks.environments import RANDOM, EnvSpec
from turnax.experiments.tasks.tokenized import TokenizedEnv
from turnax.experiments.training.context import TrainContext
from turnax.experiments.training.demonstrations import Segment, collect_demonstrations
from turnax.experiments.training.stage import StageState, check_divides, offline_update


class SFTStage:
    needs_reference = False

    def __init__(self, context: TrainContext) -> None:
        self._context, self._config = context, context.config.sft
        agentic, general = read_files(context)
        self._checksum = checksum(agentic + general)
        hosts.check_same({"the checksum of the sft data": self._checksum})
        shown = [segment.example(context.model.chat) for segment in demonstrations(context)]
        agentic += map(Example._make, hosts.broadcast(shown))
        self._data, self._sizes = Dataset(agentic + general), (len(agentic), len(general))

    def init(self, train: TrainState, reference: Variables | None) -> StageState:
        return StageState(train=train, checksum=self._checksum)

    def step(self, state: StageState, step: int) -> tuple[StageState, Metrics]:
        (agentic, general), size = self._sizes, self._config.batch_size
        seed, start = (self._context.config.seed, "sft"), (step - 1) * size
        # Counted from the first step, so that the share holds even where a batch cannot show it.
        share = self._config.general_share if general else 0
        before, after = (math.floor(seen * share + 0.5) for seen in (start, start + size))
        index = np.concatenate([
            seeding.shuffled(agentic, start - before, size - (after - before), (*seed, "order")),
            seeding.shuffled(general, before, after - before, (*seed, "general")) + agentic,
        ])  # fmt: skip
        rows = trained_rows(self._data.prefix, *self._data.arrays(index))
        state, metrics = offline_update(self._context, state, rows, Likelihood(), ("sft", step))
        counts = {"data/examples": agentic, "data/general_share": (after - before) / size}
        return state, metrics | counts


def read_files(context: TrainContext) -> tuple[list[Example], list[Example]]:
    """The examples of `sft.data` and of `sft.general_data`, once the settings are checked."""
    config = context.config.sft
    check_divides(config.batch_size, "sft.batch_size", context)
    if name := _demonstrator_name(context):
        demonstrator(context.tokenized, name)  # a wrong name fails now
    elif not (config.data or config.teacher):
        raise UserError(
            "SFT has nothing to learn from: set sft.data, sft.demonstrator or sft.teacher"
        )

    def read(path: str, min_reward: float | None = None) -> list[Example]:
        return read_examples(
            path,
            context.model,
            config,
            pairs=False,
            min_reward=min_reward,
            may_train_on=context.may_train_on,
            templated=context.is_templated(path),
        )

    agentic = read(config.data, config.min_reward) if config.data else []
    general = read(config.general_data) if config.general_data else []
    return agentic, general


def demonstrations(context: TrainContext) -> list[Segment]:
    """The episodes of `sft.demonstrator` and of `sft.teacher`."""
    config, seed, segments = context.config.sft, context.config.seed, []
    if name := _demonstrator_name(context):
        run = demonstrator(context.tokenized, name)
        segments += collect_demonstrations(run, context.num_tasks("train"), config, seed)
    if config.teacher:
        env, rollout, devices = context.tokenized.env, context.config.rollout, context.devices
        teacher = PolicyConfig(name=config.teacher, revision=config.teacher_revision)
        model, variables = load_pretrained(teacher)
        context.models["sft.teacher"] = policy_fingerprint(model.arch, variables)
        # Tokens, and limits on them, mean something only for the tokenizer that they came from.
        is_foreign = model.files != context.model.files
        in_turns = RolloutConfig(max_turns=rollout.max_turns, history=rollout.history)
        limits = in_turns if is_foreign else rollout
        tokenized = TokenizedEnv(on_devices(model, context.config, devices), env, limits)
        hosted = HostedRollouts(tokenized, rollout, devices, config.episodes)
        with contextlib.closing(hosted):
            run = functools.partial(hosted.episodes, within_host(context.place(variables)))
            taught = collect_demonstrations(run, env.num_tasks("train"), config, seed)
        segments += [segment._replace(retokenize=is_foreign) for segment in taught]
    return segments


def _demonstrator_name(context: TrainContext) -> str | None:
    """With nothing else to learn from, SFT teaches the valid actions."""
    config, source = context.config.sft, context.task_source
    has_random = isinstance(source, EnvSpec) and RANDOM in source.demonstrators
    return config.demonstrator or (
        RANDOM if has_random and not (config.data or config.teacher) else None
    )
