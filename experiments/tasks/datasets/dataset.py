"""A file of prompts with the functions that score its episodes, split into tasks."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import model_validator
from pydantic.dataclasses import dataclass

from turnax.envs.kit.tools import Interface, Tool
from turnax.envs.options import RULES
from turnax.experiments.config.paths import MCP
from turnax.experiments.config.schema import Name, Number, Positive, Size
from turnax.experiments.core.errors import UserError
from turnax.experiments.tasks.datasets.completions import completion_of, trial_completion
from turnax.experiments.tasks.datasets.mcp_tools import list_tools
from turnax.experiments.tasks.datasets.rows import Row, read_prompts
from turnax.experiments.tasks.datasets.scoring import Scorer
from turnax.experiments.tasks.datasets.tools import Interfaces, load_tool
from turnax.experiments.tasks.episode import Episode, Start


@dataclass(frozen=True, kw_only=True, config=RULES)
class DatasetOptions:
    reward: Name | tuple[Name, ...] = ()
    reward_weights: tuple[Number, ...] | None = None
    success: Name | None = None
    eval_tasks: Name | None = None
    task_key: Name | None = None
    prompt_column: Name = "prompt"
    system_prompt: Name | None = None
    templated: bool | None = None
    encoding: Name | None = None
    tools: Name | tuple[Name, ...] = ()
    max_turns: Size = 8
    timeout: Positive = 30.0
    max_output: Size = 2000

    @model_validator(mode="after")
    def _check(self) -> Self:
        count = len(_listed(self.reward))
        if self.reward_weights is not None and len(self.reward_weights) != count:
            raise ValueError(f"reward_weights needs a number for each of the {count} rewards")
        return self


@dataclasses.dataclass(frozen=True)
class PromptDataset:
    options: DatasetOptions
    tasks: dict[str, list[Row]]  # by split. Until `split_dataset`, each has its whole file
    system_prompt: str  # if all rows have the same
    has_own_systems: bool
    tools: Interfaces  # all of them
    functions: dict[str, Tool]  # those that are in Python
    servers: dict[str, list[Interface]]  # and those of each MCP server
    scorer: Scorer

    @property
    def is_scored(self) -> bool:
        """Whether it has a reward or a verifier, without which evaluation would mean nothing."""
        return bool(self.options.reward or self.options.success)

    def score(self, starts: Sequence[Start], episodes: Sequence[Episode]) -> None:
        """Sets the rewards and verdicts of episodes that have ended."""
        played, batch = [], []
        for start, episode in zip(starts, episodes, strict=True):
            episode.verdict = None
            if episode.rewards and not episode.error:
                played.append(episode)
                batch.append(
                    completion_of(self.tasks[start.split][start.task], episode, self.tools)
                )
        if played:
            self.scorer.score(played, batch, starts[0].step)


def open_dataset(path: Path, options: DatasetOptions, timeout: float, steps: int) -> PromptDataset:
    files = [_rows(Path(name), options) for name in (path, options.eval_tasks) if name]
    rows = {"train": files[0], "eval": files[-1]}
    firsts = [row.messages[0] for file in files for row in file]
    systems = {first["content"] if first["role"] == "system" else None for first in firsts}
    shared = "" if len(systems) > 1 else next(iter(systems)) or ""

    named = _listed(options.tools)
    functions = [load_tool(name) for name in named if not name.startswith(MCP)]
    servers = {name: list_tools(name, options.timeout) for name in named if name.startswith(MCP)}
    tools = _by_name([*(own.interface for own in functions), *itertools.chain(*servers.values())])
    rewards = _listed(options.reward)
    weights = options.reward_weights or [1.0] * len(rewards)
    scorer = Scorer(list(zip(rewards, weights, strict=True)), options.success, timeout, steps)
    scorer.try_functions([trial_completion(own[0], tools) for own in rows.values()])
    return PromptDataset(
        options=options,
        tasks=rows,
        system_prompt=shared,
        has_own_systems=not shared and systems != {None},
        tools=tools,
        functions={own.interface.name: own for own in functions},
        servers=servers,
        scorer=scorer,
    )


def _by_name(interfaces: Sequence[Interface]) -> Interfaces:
    named: dict[str, Interface] = {}
    for own in interfaces:
        if named.setdefault(own.name, own) is not own:
            raise UserError(f"env.tools has two tools named {own.name}")
    return named


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _rows(path: Path, options: DatasetOptions) -> list[Row]:
    """`env.system_prompt` goes before each prompt that has none."""
    rows = read_prompts(path, options.prompt_column, options.encoding)
    if not options.system_prompt:
        return rows
    system = [{"role": "system", "content": options.system_prompt}]
    return [
        row if row.messages[0]["role"] == "system" else row._replace(messages=system + row.messages)
        for row in rows
    ]
