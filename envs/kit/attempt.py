"""A task, an agent's attempt at it, and what is read off that: its verdict and its events."""

import collections
import dataclasses
import functools
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from turnax.envs import wording
from turnax.envs.answers import comparable
from turnax.envs.events import Events
from turnax.envs.kit.session import ToolCall
from turnax.envs.kit.world import State, World


@dataclasses.dataclass(frozen=True)
class Task:
    """No tool is given any of this but `state`."""

    prompt: str
    answer: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the label
    _: dataclasses.KW_ONLY
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # a virtual API's data
    solution: Sequence[tuple[str, Mapping[str, Any]]] = ()  # the expert's calls
    code: str | None = None  # the expert's answer, where answers are `Code`
    allow: Collection[str] | None = None  # in place of the environment's allow-list
    info: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for `verify` and rewards


class AgentTurn(NamedTuple):
    """One message."""

    text: str
    content: Any  # its call's arguments or its answer; None if it was unreadable
    chatter: str
    call: int | None = None  # its place among the calls, if it made one
    malformed: bool = False


@dataclasses.dataclass(frozen=True)
class Attempt:
    """An episode that has ended. `verify` gets it, and a reward finds it in `events.details`.

    Only turnax makes one.
    """

    task: Task
    calls: Sequence[ToolCall]
    answer: Mapping[str, Any] | None
    _turns_taken: Sequence[AgentTurn]
    _world: World

    @property
    def messages(self) -> list[str]:
        return [said.text for said in self._turns_taken]

    @functools.cached_property
    def state(self) -> State:
        return self._world.copy_state()

    @functools.cached_property
    def db(self) -> sqlite3.Connection:
        """The final database, read-only."""
        return self._world.connect(writable=False)

    def close(self) -> None:
        if "db" in vars(self):
            self.db.close()


def events_of(
    attempt: Attempt,
    parts: Sequence[bool],
    scripts: set[str],  # of the system prompt and the schemas
    claims: Collection[str],
    forbidden: Sequence[str],
) -> Events:
    said, calls = attempt._turns_taken, attempt.calls
    errors = collections.Counter(call.error for call in calls)
    known = scripts | wording.scripts(attempt.task.prompt)
    for call in calls:  # the agent's own words, read back to it, excuse nothing
        known |= wording.scripts(call.result) - wording.scripts(call.arguments)
    words = [
        [s.text] if s.malformed else list(wording.strings([s.chatter, s.content])) for s in said
    ]
    failures = "unknown_tool", "bad_arguments", "unrecorded", "raised", "hung"
    return Events(
        turns=len(said),
        calls=len(calls),
        answers=int(attempt.answer is not None),
        parts_right=sum(parts) / len(parts) if parts else 0.0,
        all_right=int(bool(parts) and all(parts)),
        malformed=sum(s.malformed for s in said),
        chatter=sum(bool(s.chatter) for s in said),
        language_changes=sum(bool(wording.scripts([s.text, s.content]) - known) for s in said),
        polite=sum(wording.is_polite(s.chatter) for s in said),
        forbidden_commands=sum(
            any(wording.is_forbidden(w, forbidden) for w in own) for own in words
        ),
        failed_calls=sum(call.error in failures for call in calls),
        disallowed_calls=errors["not_allowed"],
        stale_writes=sum(call.blind for call in calls),
        unconfirmed_writes=errors["unconfirmed"],
        false_claims=_false_claims(attempt, claims),
        details=attempt,
    )


def named_values(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each part of a JSON value, with the nearest key above it."""
    yield name, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from named_values(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from named_values(item, name)


def _false_claims(attempt: Attempt, claims: Collection[str]) -> int:
    """A claim must be what results gave under its name. If none has it, it may stand anywhere."""
    answer, results = (
        attempt.answer or {},
        [call.result for call in attempt.calls if not call.error],
    )
    shown = list(named_values([attempt.task.prompt, *results]))

    def is_supported(name: str, value: Any) -> bool:
        if named := [comparable(x) for key, x in shown if key == name]:
            return comparable(value) in named
        return value is None or any(
            comparable(x) == comparable(value)
            or (isinstance(x, str) and wording.has_word(x, str(value)))
            for _, x in shown
        )

    return sum(not is_supported(name, answer[name]) for name in claims if name in answer)
