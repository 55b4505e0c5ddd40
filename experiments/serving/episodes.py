"""The episodes that are under way, and how each ends. It is used from the server's loop alone."""

import asyncio
import collections
import numbers
import reprlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from turnax.algos.trajectory import LARGEST_REWARD, End
from turnax.experiments.data.fields import BadField, expect
from turnax.experiments.errors import suggestion
from turnax.experiments.serving import store
from turnax.experiments.serving.exchange import ApiError, Json
from turnax.experiments.serving.recording import Recording

MOST_OPEN = 65_536
NO_EPISODE = "there is no such episode, or it is over"
_MOST_METRICS, _LONGEST_NAME = 256, 200


class BadVerdict(BadField):
    """A mistake in the harness's code. Leaving such episodes out would bias its success."""


class Report(NamedTuple):
    reward: float | list[float]
    metrics: dict[str, float]
    success: bool | None


class _Ended(NamedTuple):
    report: Report | None
    saved: asyncio.Future[None]


class Episodes:
    def __init__(self, folder: Path | None, release: Callable[[Recording], None]) -> None:
        self._folder, self._release = folder, release
        self._open: dict[str, tuple[Recording, asyncio.Future[None]]] = {}  # by id
        self._by_key: dict[str, Recording] = {}
        self._by_reward_id: dict[str, Recording] = {}
        self._ended: collections.OrderedDict[str, _Ended] = collections.OrderedDict()  # likewise

    def add(self, recording: Recording) -> asyncio.Future[None]:
        """The future is set once the episode has ended and is on disk."""
        if len(self._open) >= MOST_OPEN:
            raise ApiError(429, f"{MOST_OPEN} episodes are open. Report their rewards.")
        saved = asyncio.get_running_loop().create_future()
        self._open[recording.id] = recording, saved
        self._by_key[recording.key] = self._by_reward_id[recording.reward_id] = recording
        return saved

    def find(self, episode: str | None, key: str | None) -> Recording | None:
        """By its id, or else by its key."""
        if episode is not None:
            return self._open[episode][0] if episode in self._open else None
        return self._by_key.get(key or "")

    def secrets_of(self, reward_id: str) -> list[str]:
        recording = self._by_reward_id.get(reward_id)
        return recording.secrets if recording else [reward_id]

    def older_than(self, seconds: float) -> list[Recording]:
        return [r for r, _ in self._open.values() if r.began + seconds <= time.time()]

    async def report(self, reward_id: str, report: Report) -> None:
        """Ends an episode, and returns once it is on disk. The same report may come again."""
        if (ended := self._ended.get(reward_id)) and ended.report:
            if ended.report != report:
                raise ApiError(400, "this episode already has another reward")
            return await asyncio.shield(ended.saved)
        if (recording := self._by_reward_id.get(reward_id)) is None:
            raise ApiError(404, NO_EPISODE)
        if recording.had_no_room:
            return await asyncio.shield(self._lost(recording, recording.had_no_room, report))
        turns = len(recording.turns)
        if not isinstance(report.reward, list):
            recording.rewards = [0.0] * (turns - 1) + [report.reward]
        elif len(report.reward) == turns:
            recording.rewards = report.reward
        else:
            raise BadField("reward", f"it has {len(report.reward)} numbers, for {turns} turns")
        recording.metrics = report.metrics
        recording.success, recording.judged = bool(report.success), report.success is not None
        return await asyncio.shield(self._end(recording, recording.limit or End.FINISHED, report))

    def note_bad_verdict(self, reward_id: str, error: BadVerdict) -> None:
        if recording := self._by_reward_id.get(reward_id):
            recording.bad_verdict = str(error)

    async def abandon(self, recording: Recording, why: str) -> None:
        """Ends an episode that has no report.

        One that ran into a limit is the agent's failure, with no reward. Any other is lost.
        """
        if recording.end is not None:
            return
        if recording.limit is None or recording.had_no_room:
            await asyncio.shield(self._lost(recording, recording.had_no_room or why, None))
        else:
            recording.judged = True
            await asyncio.shield(self._end(recording, recording.limit, None))

    def _lost(self, recording: Recording, why: str, report: Report | None) -> asyncio.Future[None]:
        recording.error = why
        return self._end(recording, End.ENV_ERROR, report)

    def _end(self, recording: Recording, end: End, report: Report | None) -> asyncio.Future[None]:
        recording.end, recording.seconds = end, time.time() - recording.began
        saved = self._open.pop(recording.id)[1]
        del self._by_key[recording.key], self._by_reward_id[recording.reward_id]
        self._ended[recording.reward_id] = _Ended(report, saved)
        if len(self._ended) > MOST_OPEN:
            self._ended.popitem(last=False)
        self._release(recording)
        if self._folder is None:
            saved.set_result(None)
            return saved

        def finish(writing: asyncio.Future[None]) -> None:
            error = writing.exception()
            saved.set_exception(error) if error else saved.set_result(None)

        loop = asyncio.get_running_loop()
        loop.run_in_executor(None, store.write, self._folder, recording).add_done_callback(finish)
        return saved


def read_report(body: Json) -> Report:
    if unknown := sorted(body.keys() - set(Report._fields)):
        raise BadField(unknown[0][:40], f"unknown key. {suggestion(unknown[0], Report._fields)}")
    given, success = body.get("reward"), body.get("success")
    reward = (
        [_finite(value, "reward") for value in given]
        if isinstance(given, list)
        else _finite(given, "reward")
    )
    if success not in (None, True, False):
        raise BadVerdict(
            "success", f"expected true or false, or 1 or 0, not {reprlib.repr(success)}"
        )
    metrics = expect(body.get("metrics") or {}, dict, "metrics", "an object of numbers")
    if len(metrics) > _MOST_METRICS or any(len(name) > _LONGEST_NAME for name in metrics):
        raise BadField("metrics", f"expected {_MOST_METRICS} at most, with short names")
    values = {name: _finite(x, f"metrics.{name}") for name, x in metrics.items() if x is not None}
    return Report(reward, values, success)


def _finite(value: Any, field: str) -> float:
    if not abs(expect(value, numbers.Real, field, "a number")) < LARGEST_REWARD:
        raise BadField(field, f"expected a finite number, below {LARGEST_REWARD:g}")
    return float(value)
