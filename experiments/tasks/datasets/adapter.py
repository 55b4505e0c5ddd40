"""Opens a file of prompts as an environment, whose functions score episodes after they end."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from turnax.experiments.config.schema import Config, EnvConfig
from turnax.experiments.models.model import Model
from turnax.experiments.models.template import Message
from turnax.experiments.tasks.adapters.options import read_options
from turnax.experiments.tasks.adapters.specs import read_spec
from turnax.experiments.tasks.datasets.dataset import DatasetOptions, PromptDataset, open_dataset
from turnax.experiments.tasks.datasets.env import DatasetEnv
from turnax.experiments.tasks.datasets.prompts import DatasetPrompts
from turnax.experiments.tasks.datasets.reward_uses import check_has_reward
from turnax.experiments.tasks.datasets.splitting import split_dataset
from turnax.experiments.tasks.datasets.templated import check_only_messages
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.episode import Episode, Start
from turnax.experiments.tasks.splits import Needs


def open_env(config: EnvConfig, timeout: float, steps: int) -> EnvSpec:
    options = read_options(config, DatasetOptions)
    settings = options.as_dataclass(DatasetOptions)
    dataset = open_dataset(Path(config.name), settings, timeout, steps)
    spec = read_spec(functools.partial(DatasetEnv, dataset), options, timeout)
    spec = dataclasses.replace(
        spec,
        is_scored=dataset.is_scored,
        scores_in_batches=True,
        answers_each_call=True,
        templated=settings.templated,
    )
    return DatasetSpec(**vars(spec), dataset=dataset)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetSpec(EnvSpec):
    dataset: PromptDataset

    def with_own_split(self, needs: Needs) -> "DatasetSpec":
        """Keeps only the split's rows, so the dataset then counts its tasks as the split does."""
        dataset, split = split_dataset(Path(self.name), self.dataset, needs)
        ids = {side: np.arange(len(rows)) for side, rows in dataset.tasks.items()}
        split = dataclasses.replace(split, ids=ids, source_ids=split.ids)
        make = functools.partial(DatasetEnv, dataset)
        return dataclasses.replace(self, make=make, split=split, dataset=dataset)

    def prompts(self, model: Model) -> DatasetPrompts:
        return DatasetPrompts(model, self.messages([]), self.tools, self.dataset)

    def opening(self, start: Start, prompt: str) -> list[Message]:
        """Returns the messages of the task's row, which may have several."""
        messages = self.dataset.tasks[start.split][start.task].asking(prompt)
        return self.messages([]) + (messages[1:] if self.dataset.system_prompt else messages)

    def note_step(self, episode: Episode, info: Mapping[str, Any]) -> None:
        episode.tool_messages.append(info["tool_messages"])

    def score(self, starts: Sequence[Start], episodes: Sequence[Episode]) -> None:
        self.dataset.score(starts, episodes)

    def check_config(self, config: Config) -> None:
        check_has_reward(config, self.dataset.options)

    def check_for_endpoint(self) -> None:
        check_only_messages(self.dataset)
