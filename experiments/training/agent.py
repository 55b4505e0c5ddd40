"""What training and evaluation are built from: a model, an environment, and devices."""

import dataclasses
from typing import Self

from turnax.experiments.arithmetic import choose_arithmetic
from turnax.experiments.config.schema import Config
from turnax.experiments.devices import Devices
from turnax.experiments.errors import UserError
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.dialogue import Dialogue
from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.request import Rollouts
from turnax.experiments.rollout.sources import open_rollouts
from turnax.experiments.training.learner import Learner


class Agent:
    """Without an environment it can only train on files."""

    def __init__(self, config: Config, model: Model, env: TaskEnv | None, devices: Devices) -> None:
        model = on_devices(model, config, devices)
        self.config, self.model = config, model
        self.learner = Learner(model.arch, devices, config.micro_batch_tokens)
        self._playing = None
        if env is not None:
            dialogue = Dialogue(model, env, config.rollout)
            tasks = env.num_tasks("train") if config.curriculum.mode == "probe" else 0
            evaluated = min(config.eval.tasks, env.num_tasks(config.eval.split))
            most = max(
                max(tasks, config.rl.tasks) * config.rl.group_size, evaluated * config.eval.samples
            )
            self._playing = dialogue, open_rollouts(dialogue, config.rollout, devices, most)

    @property
    def dialogue(self) -> Dialogue:
        return self._needs_env()[0]

    @property
    def rollouts(self) -> Rollouts:
        return self._needs_env()[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._playing:
            self.rollouts.close()

    def _needs_env(self) -> tuple[Dialogue, Rollouts]:
        if self._playing is None:
            raise UserError("env is missing, and only training on files can do without one")
        return self._playing


def on_devices(model: Model, config: Config, devices: Devices) -> Model:
    """The model with the arithmetic that the config asks for on these devices."""
    how = choose_arithmetic(model.arch, config.precision, devices[0])
    return dataclasses.replace(model, arch=dataclasses.replace(model.arch, arithmetic=how))
