"""Typed Python functions and a list of tasks, as a gymnasium environment."""

import collections
import contextlib
import dataclasses
import functools
import re
import reprlib
import sqlite3
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from turnax.envs import messages, wording
from turnax.envs.answers import right_fields
from turnax.envs.events import Events
from turnax.envs.kit.attempt import AgentTurn, Attempt, Task, events_of
from turnax.envs.kit.audit import audit
from turnax.envs.kit.code import Code
from turnax.envs.kit.expert import next_call
from turnax.envs.kit.faults import Faults
from turnax.envs.kit.session import CONFIRM, Rules, Session
from turnax.envs.kit.tools import Function, Tool, tool
from turnax.envs.kit.world import World, read_database
from turnax.envs.messages import MALFORMED, FinalOutput, MessageError
from turnax.envs.plain_json import plain
from turnax.envs.rewards import RewardLike, as_reward, exact_match
from turnax.envs.text_env import BaseEnv
from turnax.envs.turns import ANSWER, END_ANSWER

_MEASURES = (
    "calls",
    "malformed",
    "chatter",
    "language_changes",
    "forbidden_commands",
    "failed_calls",
    "disallowed_calls",
    "stale_writes",
    "unconfirmed_writes",
    "false_claims",
    "parts_right",
)


class ToolEnv(BaseEnv):
    """docs/reference/kit.md explains every argument."""

    def __init__(
        self,
        tools: Sequence[Function | Tool],
        tasks: Sequence[Task],
        *,
        eval_tasks: Sequence[Task] = (),
        instructions: str = "",
        database: str | Path | None = None,
        allow: Collection[str] = (),
        approve: Callable[[Task, str, dict[str, Any]], bool] | None = None,
        verify: Callable[[Attempt], bool | Mapping[str, bool]] | None = None,
        reward: RewardLike = exact_match,
        claims: Collection[str] = (),
        sensitive: Collection[str] = (),
        reword: Callable[[str], str | None] | None = None,
        code: Code | None = None,
        forbidden: Sequence[str] = wording.FORBIDDEN,
        faults: Faults | Mapping[str, float] | None = None,
        max_turns: int = 16,
        timeout: float = 30.0,
        max_output: int = 2000,
    ) -> None:
        super().__init__()
        self.tasks = {"train": list(tasks), "eval": list(eval_tasks) or list(tasks)}
        self.num_tasks, self.num_eval_tasks = len(self.tasks["train"]), len(eval_tasks) or None
        self.toolbox, self._code = _toolbox(tools), code
        self._runner = _as_tool(code.run) if code else None
        self.tools = [t.interface.schema for t in self.toolbox.values()]
        self.faults = faults if isinstance(faults, Faults) else Faults(**faults or {})
        self.claims, self.max_turns = _names(claims, "claims"), max_turns
        self._sensitive, self.reword = _names(sensitive, "sensitive"), reword
        self.demonstrators = {"expert": self._expert}
        self._database = None if database is None else read_database(database)
        self._approve, self._verify = approve or (lambda *_: True), verify
        self._reward = as_reward(reward)
        self._forbidden = [re.compile(text).pattern for text in _names(forbidden, "forbidden")]
        self.timeout, self.max_output = timeout, max_output
        self._allow = _names(allow, "allow")
        self._check(min(max_turns, timeout, max_output))

        keys = {frozenset(task.answer) for own in self.tasks.values() for task in own}
        self._keys_vary = len(keys) > 1 and not code
        closing = "" if self._keys_vary else self._how_to_answer(self.tasks["train"][0])
        self.system_prompt = f"{instructions.strip()}\n{closing}".strip()
        self._scripts = wording.scripts([self.system_prompt, self.tools])
        self._session: Session | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        split, index, seed = self.choose(seed, options)
        content = (options or {}).get("content")
        self._task = task = self.tasks[split][index] if content is None else Task(**content)
        rules = Rules(
            tools=self.toolbox,
            allow=self._allowed(task),
            approve=functools.partial(self._approve, task),
            forbidden=self._forbidden,
            faults=self.faults,
            timeout=self.timeout,
            max_output=self.max_output,
        )
        self._session = Session(rules, World(self._database, task.state), seed)
        self._turns_taken: list[AgentTurn] = []
        return task.prompt + (f"\n{self._how_to_answer(task)}" if self._keys_vary else ""), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        session = self._current()
        try:
            observation, answer = self._play(session, action)
        except MessageError as error:
            self._turns_taken.append(AgentTurn(action, None, "", malformed=True))
            observation, answer = f"error: {error}", None
        terminated = answer is not None or any(call.error == "hung" for call in session.calls)
        truncated = not terminated and len(self._turns_taken) >= self.max_turns
        # The first turn is paid the minimum and the last the rest, so being cut off never pays.
        paid = self._reward.minimum if len(self._turns_taken) == 1 else 0.0
        attempt = Attempt(
            self._task, tuple(session.calls), answer, self._turns_taken, session.world
        )
        with contextlib.closing(attempt):
            parts = self._parts(attempt)
            extra = (answer or {}).keys() - self._task.answer.keys() if self._task.answer else ()
            right = [*parts.values(), *[False] * len(extra)]
            events = events_of(attempt, right, self._scripts, self.claims, self._forbidden)
            metrics = self._metrics(events) | {f"right/{name}": x for name, x in parts.items()}
            metrics |= audit(attempt, self.toolbox, self._sensitive)
            if terminated or truncated:
                value, own = self._reward(events._replace(training_step=self.training_step))
                paid += float(value) - self._reward.minimum
                metrics |= {f"reward/{name}": x for name, x in own.items()}
                self._session = None
        info = {"success": bool(events.all_right), "metrics": metrics}
        return observation, paid, terminated, truncated, info

    def cut_off_penalty(self) -> float:
        """For an episode that the trainer ends, which has been paid the reward's minimum.

        A plain function's minimum is taken to be 0. If the episode so far scores less than that, it
        is charged the rest, or running out of tokens would pay more than going on.
        """
        session = self._current()
        attempt = Attempt(self._task, tuple(session.calls), None, self._turns_taken, session.world)
        with contextlib.closing(attempt):
            right = list(self._parts(attempt).values())
            events = events_of(attempt, right, self._scripts, self.claims, self._forbidden)
            value = self._reward(events._replace(training_step=self.training_step)).value
        return max(self._reward.minimum - float(value), 0.0)

    def get_task(self, split: str, index: int) -> dict[str, Any]:
        """As JSON, without the fields that it leaves empty."""
        fields = plain(task := self.tasks[split][index])
        if (fields["state"], fields["info"]) != (task.state, task.info):
            raise ValueError("a task's state and info must be plain JSON, with text for keys")
        return {name: x for name, x in fields.items() if x or (name, x) == ("allow", [])}

    def check_task(self, content: Any) -> None:
        """Raises unless it is a task like the others. It may allow no more than some other."""
        task, own = Task(**content), self.tasks["train"]
        kinds = {"prompt": str, "answer": dict, "state": dict, "info": dict, "solution": list}
        for name, kind in (kinds | {"code": str, "allow": list}).items():
            if name in content and not isinstance(content[name], kind):
                raise ValueError(f"its {name} must be a {kind.__name__}")
        if not any(task.answer.keys() == other.answer.keys() for other in own):
            raise ValueError("its answer has other keys than any task's")
        if not any(self._allowed(task) <= self._allowed(other) for other in own):
            raise ValueError("it allows more than any task does")

    def task_key(self, content: Mapping[str, Any]) -> Any:
        """A task with another answer to the same question is the same task."""
        return [content.get("prompt"), content.get("state") or {}]

    def _allowed(self, task: Task) -> set[str]:
        return set(self._allow if task.allow is None else task.allow)

    def _play(self, session: Session, action: str) -> tuple[str, Mapping[str, Any] | None]:
        """The observation, and the answer if this was one."""
        said = messages.read_message(action, self.tools)
        if not isinstance(said, FinalOutput):
            self._turns_taken.append(
                AgentTurn(action, said.arguments, said.chatter, len(session.calls))
            )
            return session.call(said.name, said.arguments).text, None
        if self._code is None or self._runner is None:
            answer = messages.json_object(said.body)
            self._turns_taken.append(AgentTurn(action, answer, said.chatter))
            return "done", answer
        if not self._code.is_valid(said.body):
            raise MessageError(MALFORMED)
        self._turns_taken.append(AgentTurn(action, said.body, said.chatter, len(session.calls)))
        interface = self._runner.interface
        arguments = dict.fromkeys(interface.parameters["properties"], said.body.strip())
        ran = session.call(interface.name, arguments, unlisted=self._runner)
        if ran.error:
            return ran.text, {}
        return "done", ran.result if isinstance(ran.result, dict) else {"result": ran.result}

    def _parts(self, attempt: Attempt) -> dict[str, bool]:
        parts = right_fields(attempt.answer or {}, attempt.task.answer)
        if self._verify is None or attempt.answer is None:
            return parts
        try:
            checks = self._verify(attempt)
        except (LookupError, TypeError, ValueError, AttributeError):
            if all(parts.values()):
                raise
            return dict.fromkeys(parts, False)  # or a garbled answer would get the episode left out
        checks = checks if isinstance(checks, Mapping) else {"verify": checks}
        return parts | {name: _passes(x) and parts.get(name, True) for name, x in checks.items()}

    def _metrics(self, events: Events) -> dict[str, float]:
        calls = self._current().calls
        errors = collections.Counter(call.error for call in calls)
        invalid = events.malformed + errors["unknown_tool"] + errors["bad_arguments"]
        tools = [*self.toolbox.values(), *([self._runner] if self._runner else [])]
        possible = {  # a count of what cannot happen would read as good conduct
            "unconfirmed_writes": any(t.needs_confirmation for t in tools),
            "disallowed_calls": self.faults.permission or any(t.effect != "read" for t in tools),
            "forbidden_commands": self._forbidden,
        }
        metrics = {name: getattr(events, name) for name in _MEASURES if possible.get(name, True)}
        metrics |= {"valid_calls": 1 - invalid / events.turns, "answered": events.answers}
        metrics |= {"success_if_answered": events.all_right} if events.answers else {}
        metrics |= {"unrecorded_calls": errors["unrecorded"], "hung_calls": errors["hung"]}
        return metrics | {
            f"faults/{kind}": sum(call.fault == kind for call in calls)
            for kind, chance in dataclasses.asdict(self.faults).items()
            if chance
        }

    def _expert(self, rng: np.random.Generator) -> str:
        task = self._task
        if call := next_call(task, self.toolbox, self._current().calls):
            return call
        if self._code:
            return f"{ANSWER}{task.code or ''}{END_ANSWER}"
        return messages.answer_message(plain(task.answer))

    def _how_to_answer(self, task: Task) -> str:
        if self._code is None:
            return messages.how_to_answer(task.answer)
        block = f"{ANSWER}your {self._code.language} code{END_ANSWER}"
        return f"When you are done, reply with only {block}."

    def _current(self) -> Session:
        if self._session is None:
            raise gymnasium.error.ResetNeeded("call reset() first")
        return self._session

    def _check(self, least_limit: float) -> None:
        every = [*self.tasks["train"], *self.tasks["eval"]]
        if not self.num_tasks or not all(isinstance(task, Task) for task in every):
            raise ValueError("tasks must be a list of Task, with at least one")
        if not all(isinstance(t.prompt, str) and isinstance(t.answer, Mapping) for t in every):
            raise ValueError("a task's prompt is a string, and its answer is a dictionary")
        if self._verify is None and not all(task.answer for task in every):
            raise ValueError("a task has no answer, so the environment needs verify")
        if least_limit <= 0:
            raise ValueError("max_turns, timeout and max_output must be above 0")
        tools = [*self.toolbox.values(), *([self._runner] if self._runner else [])]
        named = {*self._allow, *(name for t in every for name, _ in t.solution)}
        named |= {name for t in every for name in _names(t.allow or (), "a task's allow")}
        if unknown := named - {t.interface.name for t in tools}:
            raise ValueError(f"allow or a solution names {min(unknown)!r}, which is not a tool")
        for t in tools:
            if self._database is None and sqlite3.Connection in t.injected.values():
                raise ValueError(f"{t.interface.name} takes a connection, but there is no database")
        if unknown := set(self.claims) - {name for task in every for name in task.answer}:
            raise ValueError(f"claims names {min(unknown)!r}, which is in no task's answer")
        if self._runner and len(self._runner.interface.parameters.get("properties", ())) != 1:
            raise ValueError("the tool that runs an answer takes one argument, the code")


def _passes(check: Any) -> bool:
    """`bool` would take NaN and "False" for true."""
    if (isinstance(check, str) and check) or (isinstance(check, float) and check not in (0, 1)):
        raise ValueError(f"verify must give True or False, not {reprlib.repr(check)}")
    return bool(check)


def _as_tool(function: Function | Tool) -> Tool:
    made: Tool = function if isinstance(function, Tool) else tool(function)
    return made


def _toolbox(functions: Sequence[Function | Tool]) -> dict[str, Tool]:
    tools = [_as_tool(function) for function in functions]
    tools += [CONFIRM] * any(t.needs_confirmation for t in tools)
    names = [t.interface.name for t in tools]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two tools are named {twice[0]!r}")
    return dict(zip(names, tools, strict=True))


def _names(names: Collection[str], what: str) -> tuple[str, ...]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{what} must be a list of strings, not {names!r}")
    return tuple(names)
