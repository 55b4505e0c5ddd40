"""Times a curriculum step on a large pool, and hosted rollouts with a slow tool."""

import argparse
import contextlib
import dataclasses
import time
import timeit
from typing import Any

import gymnasium
import jax
import numpy as np

from turnax.algos import init_curriculum, record_outcomes, select_tasks
from turnax.experiments.core.devices import choose_devices
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.studies.benchmark import synthetic
from turnax.experiments.studies.benchmark.workloads import WORKLOADS
from turnax.experiments.training.context import TrainContext


class Slow(gymnasium.Wrapper[str, str, str, str]):
    delay = 0.0

    def step(self, action: str) -> Any:
        time.sleep(self.delay)
        return self.env.step(action)


def curriculum_step(pool: int) -> float:
    state = init_curriculum(pool)

    def step() -> None:
        tasks = select_tasks(state, jax.random.key(0), size=128)
        jax.block_until_ready(record_outcomes(state, tasks, np.ones((128, 8), bool)))

    return min(timeit.repeat(step, number=1, repeat=5))


def rollouts(delay: float) -> float:
    """256 episodes of `tiny-1024`, hosted."""
    workload = dataclasses.replace(WORKLOADS["tiny-1024"], tasks=32, compiled=False)
    fast, Slow.delay = synthetic.synthetic_env(workload), delay
    config = synthetic.workload_config(workload, [])
    env = dataclasses.replace(fast, make=lambda: Slow(fast.make()))
    context = TrainContext(config, synthetic.synthetic_model(workload), env, choose_devices(1))
    with contextlib.closing(context.rollouts) as source:
        variables = synthetic.random_weights(context)
        request = RolloutRequest("train", np.arange(32), 8, 1.0, (0,))
        return min(timeit.repeat(lambda: source(variables, request), number=1, repeat=3))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for pool in (100_000, 1_000_000):
        print(f"curriculum step, {pool:>9,} tasks  {1000 * curriculum_step(pool):6.1f} ms")
    for delay in (0.0, 0.1):
        print(f"256 episodes of 8 turns, {1000 * delay:3.0f} ms a call  {rollouts(delay):.2f} s")


if __name__ == "__main__":
    main()
