"""A file of prompts with the functions that score its episodes, split into tasks."""

import dataclasses
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import model_validator
from pydantic.dataclasses import dataclass

from turnax.envs.kit.tools import Tool, tool
from turnax.envs.options import RULES
from turnax.envs.turns import parse_turn
from turnax.experiments.config.schema import Name, Number, Positive, Size
from turnax.experiments.core.errors import USER_CODE_ERRORS, UserError, describe
from turnax.experiments.core.plugins import load_function
from turnax.experiments.models.template import Message, tool_call
from turnax.experiments.tasks.datasets.functions import Completion, RewardFunction, Score
from turnax.experiments.tasks.datasets.rows import Row, read_prompts
from turnax.experiments.tasks.episode import NO_REWARD, Episode, Start
from turnax.experiments.tasks.time_limits import time_limit

_TRIAL = "I do not know."  # the completion on which each function is tried before training


@dataclass(frozen=True, kw_only=True, config=RULES)
class DatasetOptions:
    reward: Name | tuple[Name, ...]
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
        if not (count := len(_listed(self.reward))):
            raise ValueError("reward must name a function")
        if self.reward_weights is not None and len(self.reward_weights) != count:
            raise ValueError(f"reward_weights needs a number for each of the {count} rewards")
        return self


@dataclasses.dataclass(frozen=True)
class PromptDataset:
    options: DatasetOptions
    tasks: dict[str, list[Row]]  # by split. Until `split_dataset`, each has its whole file
    system_prompt: str  # if all rows have the same
    has_own_systems: bool
    tools: dict[str, Tool]
    rewards: dict[str, tuple[RewardFunction, float]]  # with their weights, by the metric's name
    success: RewardFunction | None
    timeout: float
    steps: int

    def score(self, starts: Sequence[Start], episodes: Sequence[Episode]) -> None:
        """Sets rewards and verdicts. Each function gets the whole batch at once, as in TRL."""
        pairs = [(s, e) for s, e in zip(starts, episodes, strict=True) if e.rewards and not e.error]
        if not pairs:
            return
        batch = [self._completion(self.tasks[s.split][s.task], e) for s, e in pairs]
        step, episodes = pairs[0][0].step, [episode for _, episode in pairs]
        terms: list[list[float]] = [[] for _ in episodes]
        for name, (function, weight) in self.rewards.items():
            scores = self._scores(function, batch, step, episodes)
            for episode, score, own in zip(episodes, scores, terms, strict=True):
                episode.metrics |= {f"reward/{name}/{key}": x for key, x in score.metrics.items()}
                if score.value is not None:
                    episode.metrics[f"reward/{name}"] = score.value
                    own.append(weight * score.value)
        for episode, own in zip(episodes, terms, strict=True):
            episode.rewards[-1] = sum(own)
            if not (own or episode.error):
                episode.lose(NO_REWARD)
        if self.success:
            verdicts = self._scores(self.success, batch, step, episodes)
            for episode, (verdict, _) in zip(episodes, verdicts, strict=True):
                episode.verdict = _verdict(self.success, verdict)
                if verdict is None and not episode.error:
                    episode.lose(f"{NO_REWARD}: {self.success.name} gave None")

    def try_functions(self) -> None:
        """On the first row of each split."""
        functions = [function for function, _ in self.rewards.values()]
        said = [{"role": "assistant", "content": _TRIAL}]
        for row, function in (
            (x[0], f) for x in self.tasks.values() for f in [*functions, self.success] if f
        ):
            try:
                (score,) = self._call(function, [Completion(row, _TRIAL, said, [0] * 4)], 0)
            except UserError:
                raise
            except USER_CODE_ERRORS as error:
                raise UserError(
                    f"{function.name} fails on {row.where}, with the completion {_TRIAL!r}: "
                    f"{describe(error)}. It was given the completion as "
                    f"{'text' if isinstance(row.prompt, str) else 'messages'}, like the prompt, "
                    f"and the columns {reprlib.repr(row.columns)}."
                ) from error
            if function is self.success:
                _verdict(function, score.value)

    def _call(self, function: RewardFunction, batch: list[Completion], step: int) -> list[Score]:
        with time_limit(function.name, "scoring", self.timeout):
            return function(batch, step, self.steps)

    def _scores(
        self, function: RewardFunction, batch: list[Completion], step: int, episodes: list[Episode]
    ) -> list[Score]:
        """If the function raises, it gets one at a time, and only those that fail are lost."""
        try:
            return self._call(function, batch, step)
        except UserError:
            raise
        except USER_CODE_ERRORS as error:
            if len(batch) == 1 or isinstance(error, TimeoutError):
                for episode in episodes:
                    episode.lose(f"{describe(error)}, in {function.name}")
                return [Score(None, {})] * len(batch)
        pairs = zip(batch, episodes, strict=True)
        return [self._scores(function, [one], step, [episode])[0] for one, episode in pairs]

    def _completion(self, row: Row, episode: Episode) -> Completion:
        texts = episode.texts[1:-1]
        turns = zip(texts[::2], episode.tool_messages, strict=True)
        messages = [x for text, results in turns for x in (self._said(text), *results)]
        ids = [
            token for x in episode.rows for token, t in zip(x.tokens, x.turn, strict=True) if t >= 0
        ]
        # An endpoint gives only a count, and a script not even that.
        count = (
            episode.output_tokens
            if episode.output_tokens >= 0
            else len("".join(texts[::2]).split())
        )
        return Completion(row, "\n".join(texts), messages, ids or [0] * int(count))

    def _said(self, text: str) -> Message:
        turn = parse_turn(text, self.tools)
        if not turn.calls:
            return {"role": "assistant", "content": text}
        calls = [tool_call(call.name, call.arguments) for call in turn.calls]
        return {"role": "assistant", "content": turn.content, "tool_calls": calls}


def open_dataset(path: Path, options: DatasetOptions, timeout: float, steps: int) -> PromptDataset:
    files = [_rows(Path(name), options) for name in (path, options.eval_tasks) if name]
    rows = {"train": files[0], "eval": files[-1]}
    firsts = [row.messages[0] for file in files for row in file]
    systems = {first["content"] if first["role"] == "system" else None for first in firsts}
    shared = "" if len(systems) > 1 else next(iter(systems)) or ""

    rewards: dict[str, tuple[RewardFunction, float]] = {}
    for i, function in enumerate(map(RewardFunction.load, _listed(options.reward))):
        name = f"{function.name}_{i + 1}" if function.name in rewards else function.name
        rewards[name] = function, options.reward_weights[i] if options.reward_weights else 1.0
    dataset = PromptDataset(
        options=options,
        tasks=rows,
        system_prompt=shared,
        has_own_systems=not shared and systems != {None},
        tools={own.interface.name: own for own in map(_tool, _listed(options.tools))},
        rewards=rewards,
        success=RewardFunction.load(options.success) if options.success else None,
        timeout=timeout,
        steps=steps,
    )
    dataset.try_functions()
    return dataset


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _rows(path: Path, options: DatasetOptions) -> list[Row]:
    """`env.system_prompt` goes before each prompt that has none."""
    rows = read_prompts(path, options.prompt_column, options.encoding)
    system = [{"role": "system", "content": options.system_prompt}] * bool(options.system_prompt)
    return [
        row if row.messages[0]["role"] == "system" else row._replace(messages=system + row.messages)
        for row in rows
    ]


def _tool(spec: str) -> Tool:
    try:
        return tool(load_function(spec), effect="write")  # type: ignore[no-any-return]
    except (TypeError, ValueError, NameError) as error:
        raise UserError(f"env.tools: {error}") from None


def _verdict(function: RewardFunction, value: float | None) -> bool:
    if value not in (None, 0, 1):
        raise UserError(f"env.success: {function.name} must give True or False, and gave {value}")
    return bool(value)
