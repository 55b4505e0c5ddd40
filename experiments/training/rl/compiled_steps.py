"""Many RL steps as one program: scanned over steps, mapped over runs and spread over devices."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.credit import Advantage
from turnax.algos.keys import subkey
from turnax.algos.learner import RUNS, CompiledLearner, scan_where
from turnax.algos.packing.flat import FlatPacking
from turnax.algos.policy.sharding import AXIS
from turnax.algos.step import Parts, Report, RLState, rl_step
from turnax.experiments.config.schema import Config
from turnax.experiments.core.devices import Devices
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.memory import tokens_that_fit
from turnax.experiments.rollout.compiled import CompiledRollouts
from turnax.experiments.training.optimizer import StageOptimizer
from turnax.experiments.training.parts import top_tokens_of
from turnax.experiments.training.player import Player
from turnax.experiments.training.rl.groups import run_key

_MOST_STEPS = 25  # in one call
_MOST_TOKENS = 2**21  # in the reports of one run in one call, and in one step of all runs
_MOST_RUNS = 64
_EQUAL_ROWS = 8  # that the update computes once
_LONGEST_ROW_ON_CPU = 96  # tokens. Longer ones share so much that a tree of them is faster


class Call(NamedTuple):
    """One run's arguments."""

    parts: Parts
    state: RLState
    key: jax.Array  # the run's
    learning_rates: Any  # [steps]


@dataclasses.dataclass
class CompiledSteps:
    parts: Parts
    key: jax.Array
    optimizer: StageOptimizer
    rollouts: CompiledRollouts
    devices: Devices
    length: int  # of the scan. A call that needs fewer steps passes over the rest
    pays: bool  # for a run that is alone
    most_together: int  # runs, by default. On a CPU, mapping is slower than taking turns

    def run(self, state: RLState, most: int) -> tuple[RLState, list[Report]]:
        return run_together([self], [state], most)[0]

    def call(self, state: RLState, count: int) -> Call:
        first, rates = int(state.step), np.zeros(self.length, np.float32)
        rates[:count] = [self.optimizer.at(first + i).learning_rate for i in range(count)]
        # The program counts in 32 bits, so it starts from 0.
        return Call(self.parts, state.replace(sampled=np.zeros(2, np.int32)), self.key, rates)

    def results(
        self, before: RLState, after: RLState, stacked: Report, count: int
    ) -> tuple[RLState, list[Report]]:
        """Brings all but the weights to the host, with a report for each step."""
        stacked, curriculum = jax.device_get((stacked, after.curriculum))
        self.rollouts.check(stacked.fresh.episodes.rewards[:count])
        stacked = stacked._replace(sampled=before.sampled + stacked.sampled)
        reports = [jax.tree.map(operator.itemgetter(i), stacked) for i in range(count)]
        return before.replace(
            train=after.train,
            curriculum=curriculum,
            step=np.int32(before.step + count),
            sampled=reports[-1].sampled,
        ), reports


def run_together(
    runs: Sequence[CompiledSteps], states: Sequence[RLState], most: int, width: int = 1
) -> list[tuple[RLState, list[Report]]]:
    """Takes up to `most` steps of each run. The calls of all must have one `signature`.

    Copies fill the program up to `width` runs, so that fewer neither compile nor round otherwise.
    """
    count = min(most, runs[0].length)
    calls = [run.call(state, count) for run, state in zip(runs, states, strict=True)]
    calls += calls[-1:] * (width - len(calls))
    devices = runs[0].devices
    is_due = np.arange(runs[0].length) < count
    outputs = _program(devices)(calls, is_due, np.zeros(len(devices)))
    return [
        run.results(before, after, reports, count)
        for run, before, (after, reports) in zip(runs, states, outputs, strict=False)
    ]


def signature(run: CompiledSteps, state: RLState) -> Any:
    """Returns what is equal for runs that differ only in their seeds and numbers."""
    leaves, structure = jax.tree.flatten(run.call(state, 0))
    return run.devices, structure, [(np.shape(x), jnp.result_type(x)) for x in leaves]


def take_steps(call: Call, is_due: jax.Array) -> tuple[RLState, Report]:
    def step(state: RLState, learning_rate: jax.Array) -> tuple[RLState, Report]:
        rule = call.parts.update_rule
        rule = rule.replace(optimizer=rule.optimizer.replace(learning_rate=learning_rate))
        return rl_step(call.parts.replace(update_rule=rule), state, subkey(call.key, state.step))

    return scan_where(step, call.state, call.learning_rates, is_due)


@functools.cache
def _program(devices: Devices) -> Any:
    def run(calls: list[Call], is_due: jax.Array, _: jax.Array) -> list[tuple[RLState, Report]]:
        if len(calls) == 1:
            return [take_steps(calls[0], is_due)]
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *calls)
        learner = stacked.parts.learner.replace(is_mapped=True)
        stacked = stacked._replace(parts=stacked.parts.replace(learner=learner))
        outputs = jax.vmap(take_steps, (0, None), axis_name=RUNS)(stacked, is_due)
        return [jax.tree.map(operator.itemgetter(i), outputs) for i in range(len(calls))]

    return jax.pmap(run, AXIS, in_axes=(None, None, 0), out_axes=None, devices=devices)


def open_compiled_steps(
    config: Config,
    player: Player,
    on_host: Parts,
    advantage: Advantage | None,
    optimizer: StageOptimizer,
) -> CompiledSteps | None:
    """Swaps the host's parts for pure ones, unless something needs the host in every step."""
    obstacle = _obstacle(config, player, advantage)
    if obstacle and config.compile == "steps":
        raise UserError(f"compile=steps is not possible with {obstacle}")
    if obstacle or config.compile == "rollouts":
        return None
    assert player.compiled and advantage  # noqa: PT018

    rl, limits, model = config.rl, player.limits, player.model.transformer
    packing = FlatPacking(
        rows=max((config.micro_batch_tokens or tokens_that_fit(model)) // limits.max_tokens, 1),
        targets_per_row=min(limits.most_sampled_in_a_row, limits.max_tokens - 1),
        copies=_EQUAL_ROWS,
    )
    reported = "states" in advantage.settings.inputs, top_tokens_of(config)
    parts = on_host.replace(
        roll_out=player.compiled.for_steps(rl.group_size, rl.temperature, *reported),
        advantage=advantage,
        learner=CompiledLearner(model, packing),
    )
    tokens = rl.tasks * rl.group_size * limits.rows * limits.max_tokens
    is_cpu = player.devices[0].platform == "cpu"
    return CompiledSteps(
        parts=parts,
        key=run_key(config),
        optimizer=optimizer,
        rollouts=player.compiled,
        devices=player.devices,
        length=min(max(_MOST_TOKENS // tokens, 1), _MOST_STEPS),
        pays=config.compile == "steps" or not is_cpu or limits.max_tokens <= _LONGEST_ROW_ON_CPU,
        most_together=1 if is_cpu else min(max(_MOST_TOKENS // tokens, 1), _MOST_RUNS),
    )


def _obstacle(config: Config, player: Player, advantage: Advantage | None) -> str | None:
    obstacles = {
        "a list in env": player.members,
        "an environment that is not in JAX, or a policy that is not tiny": not player.compiled,
        "an advantage that cannot run under jax.jit, or that reads metrics": advantage is None,
        "rl.teacher": advantage and "teacher_logp" in advantage.settings.inputs,
        "algo.selector": config.algo.selector,
        "algo.resample": config.algo.resample,
        "rl.lag": config.rl.lag,
        "rl.judge": config.rl.judge,
        "replay.episodes": config.replay.episodes,
        "evolution.proposals": config.evolution.proposals,
        "curriculum=probe": config.curriculum.mode == "probe",
        "shard": config.shard,
        "several hosts": jax.process_count() > 1,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)
