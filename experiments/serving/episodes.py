"""The episodes that are under way, and how each ends. It is used from the server's loop alone."""

import asyncio
import collections
import functools
import json
import numbers
import reprlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from turnax.algos.trajectory import LARGEST_REWARD, End
from turnax.experiments.core.errors import suggestion
from turnax.experiments.data.fields import BadField, expect
from turnax.experiments.serving import store
from turnax.experiments.serving.protocol import ApiError, Json
from turnax.experiments.serving.recorder import Recorder

MOST_OPEN = 65_536
NO_EPISODE = "there is no such episode, or it is over"
_MOST_METRICS, _LONGEST_NAME = 256, 200


class BadVerdict(BadField):
    """A mistake in the harness's code. Leaving such episodes out would bias its success."""


class Report(NamedTuple):
    reward: float | list[float]
    metrics: dict[str, float]
    success: bool | None
    states: list[str] | None = None


class _Ended(NamedTuple):
    report: Report | None
    saved: asyncio.Future[None]


class OpenEpisodes:
    def __init__(
        self, folder: Path | None, release: Callable[[Recorder], None], secrets: Sequence[str] = ()
    ) -> None:
        self._folder, self._release = folder, release
        self._secrets = secrets  # which the policy may read, and no recording may hold
        self._open: dict[str, tuple[Recorder, asyncio.Future[None]]] = {}  # by id
        self._unkept: set[str] = set()  # likewise
        self._by_key: dict[str, Recorder] = {}
        self._by_reward_id: dict[str, Recorder] = {}
        self._ended: collections.OrderedDict[str, _Ended] = collections.OrderedDict()  # likewise

    def add(self, recorder: Recorder, *, is_kept: bool = True) -> asyncio.Future[None]:
        """The future is set once the episode has ended and, if it is kept, is on disk."""
        if len(self._open) >= MOST_OPEN:
            raise ApiError(429, f"{MOST_OPEN} episodes are open. Report their rewards.")
        saved = asyncio.get_running_loop().create_future()
        self._open[recorder.id] = recorder, saved
        if not is_kept:
            self._unkept.add(recorder.id)
        self._by_key[recorder.key] = self._by_reward_id[recorder.reward_id] = recorder
        return saved

    def find(self, episode: str | None, key: str | None) -> Recorder | None:
        """By its id, or else by its key."""
        if episode is not None:
            return self._open[episode][0] if episode in self._open else None
        return self._by_key.get(key or "")

    def secrets_of(self, reward_id: str) -> list[str]:
        recorder = self._by_reward_id.get(reward_id)
        return recorder.secrets if recorder else [reward_id]

    def older_than(self, seconds: float) -> list[Recorder]:
        return [r for r, _ in self._open.values() if r.began + seconds <= time.time()]

    async def report(self, reward_id: str, report: Report) -> None:
        """Ends an episode, and returns once it is on disk. The same report may come again."""
        if (ended := self._ended.get(reward_id)) and ended.report:
            if ended.report != report:
                raise ApiError(400, "this episode already has another reward")
            return await asyncio.shield(ended.saved)
        if (recorder := self._by_reward_id.get(reward_id)) is None:
            raise ApiError(404, NO_EPISODE)
        if recorder.had_no_room:
            return await asyncio.shield(self._lost(recorder, recorder.had_no_room, report))
        turns = len(recorder.turns)
        if report.states is not None and len(report.states) != turns:
            raise BadField("states", f"it has {len(report.states)} keys, for {turns} turns")
        if not isinstance(report.reward, list):
            recorder.episode.rewards = [0.0] * (turns - 1) + [report.reward]
        elif len(report.reward) == turns:
            recorder.episode.rewards = report.reward
        else:
            raise BadField("reward", f"it has {len(report.reward)} numbers, for {turns} turns")
        recorder.episode.metrics = report.metrics
        recorder.episode.states = list(report.states or ())
        recorder.episode.verdict = None if report.success is None else bool(report.success)
        return await asyncio.shield(self._end(recorder, recorder.limit or End.FINISHED, report))

    def note_bad_verdict(self, reward_id: str, error: BadVerdict) -> None:
        if recorder := self._by_reward_id.get(reward_id):
            recorder.bad_verdict = str(error)

    async def abandon(self, recorder: Recorder, why: str) -> None:
        """Ends an episode that has no report.

        One that ran into a limit is the agent's failure, with no reward. Any other is lost.
        """
        if recorder.episode.end is not None:
            return
        if recorder.limit is None or recorder.had_no_room:
            await asyncio.shield(self._lost(recorder, recorder.had_no_room or why, None))
        else:
            recorder.episode.verdict = False
            await asyncio.shield(self._end(recorder, recorder.limit, None))

    def _lost(self, recorder: Recorder, why: str, report: Report | None) -> asyncio.Future[None]:
        recorder.episode.error = why
        return self._end(recorder, End.ENV_ERROR, report)

    def _end(self, recorder: Recorder, end: End, report: Report | None) -> asyncio.Future[None]:
        recorder.episode.end, recorder.episode.seconds = end, time.time() - recorder.began
        saved = self._open.pop(recorder.id)[1]
        del self._by_key[recorder.key], self._by_reward_id[recorder.reward_id]
        self._ended[recorder.reward_id] = _Ended(report, saved)
        if len(self._ended) > MOST_OPEN:
            self._ended.popitem(last=False)
        self._release(recorder)
        if self._folder is None or recorder.id in self._unkept:
            self._unkept.discard(recorder.id)
            saved.set_result(None)
            return saved

        def finish(writing: asyncio.Future[None]) -> None:
            error = writing.exception()
            saved.set_exception(error) if error else saved.set_result(None)

        loop = asyncio.get_running_loop()
        writing = loop.run_in_executor(None, store.write, self._folder, recorder, self._secrets)
        writing.add_done_callback(finish)
        return saved


def read_report(body: Json) -> Report:
    if unknown := sorted(body.keys() - set(Report._fields)):
        raise BadField(unknown[0][:40], f"unknown key. {suggestion(unknown[0], Report._fields)}")
    given, success = body.get("reward"), body.get("success")
    finite = functools.partial(_finite, field="reward")
    reward = list(map(finite, given)) if isinstance(given, list) else finite(given)
    if success not in (None, True, False):
        raise BadVerdict(
            "success", f"expected true or false, or 1 or 0, not {reprlib.repr(success)}"
        )
    metrics = expect(body.get("metrics") or {}, dict, "metrics", "an object of numbers")
    if len(metrics) > _MOST_METRICS or any(len(name) > _LONGEST_NAME for name in metrics):
        raise BadField("metrics", f"expected {_MOST_METRICS} at most, with short names")
    values = {name: _finite(x, f"metrics.{name}") for name, x in metrics.items() if x is not None}
    if (states := body.get("states")) is not None:
        keys = expect(states, list, "states", "a list with a key for each turn")
        states = [json.dumps(key, sort_keys=True) for key in keys]
    return Report(reward, values, success, states)


def _finite(value: Any, field: str) -> float:
    if not abs(expect(value, numbers.Real, field, "a number")) < LARGEST_REWARD:
        raise BadField(field, f"expected a finite number, below {LARGEST_REWARD:g}")
    return float(value)
