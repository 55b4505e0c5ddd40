"""Recorded rollouts: an outside harness plays each episode, and calls the policy over HTTP."""

import asyncio
import concurrent.futures
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import End, Trajectory
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.core import hosts
from turnax.experiments.core.addresses import is_loopback, is_loopback_url
from turnax.experiments.core.devices import Devices
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.redaction import redacted
from turnax.experiments.inference.async_engine import AsyncEngine
from turnax.experiments.models.memory import rows_that_fit
from turnax.experiments.models.model import Model
from turnax.experiments.rollout.blame import assign_blame
from turnax.experiments.rollout.episodes import settle_lost, to_trajectory
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.serving.app import Server, episode_urls
from turnax.experiments.serving.episodes import OpenEpisodes, Report
from turnax.experiments.serving.harness.client import Rollout
from turnax.experiments.serving.harness.launchers import HarnessError, launcher_for
from turnax.experiments.serving.listening import Listener, bind, server_key
from turnax.experiments.serving.policy_backend import PolicyBackend
from turnax.experiments.serving.recorder import Recorder
from turnax.experiments.tasks.episode import Episode, Start
from turnax.experiments.tasks.harness import Harness
from turnax.experiments.tasks.tokenized import TURN_TOKENS, Limits, served_tokens

_TURNS, _COMMANDS = 64, 32  # by default: in an episode, and running at once
_SECONDS_TO_EXIT = 10  # after its report, for a harness to clean up
_MOST_WARNINGS = 8

_log = logging.getLogger(__name__)


class RecordedRollouts:
    def __init__(
        self,
        model: Model,
        harness: Harness,
        rollout: RolloutConfig,
        devices: Devices,
        max_episodes: int,
        folder: Path | None = None,
    ) -> None:
        """Starts the server and the harness. Finished episodes are kept in `folder`."""
        if rollout.history is not None:
            raise UserError("rollout.history needs env: a harness decides what its model sees")
        self._harness, config = harness, harness.config
        tokens = served_tokens(rollout, model)
        turn_tokens = min(rollout.turn_tokens or TURN_TOKENS, tokens)
        self.limits = Limits(rollout.max_turns or _TURNS, turn_tokens, tokens)
        rows = min(
            rollout.parallel or rows_that_fit(model.transformer, tokens, devices), max_episodes
        )
        self._parallel = config.parallel or (min(rows, _COMMANDS) if config.command else rows)
        self.engine = AsyncEngine(model, min(rows, self._parallel), tokens, turn_tokens, devices)
        policy = PolicyBackend(self.engine)
        self._name, self._warned = folder.parent.name if folder else None, set[str]()
        key = server_key(config.host, config.key_variable)
        has_no_address = is_loopback(config.host) or config.host in ("0.0.0.0", "::")
        is_remote = config.url and not is_loopback_url(config.url)
        if is_remote and has_no_address and not config.public_url:
            raise UserError(
                "a harness on another machine must be able to reach this one: "
                "set harness.host to this one's address, or set harness.public_url"
            )
        recordings = folder if config.record else None
        self._episodes = OpenEpisodes(recordings, policy.release, harness.secrets)
        self._server = Server(policy, self._episodes, "policy", key)
        self._launcher = launcher_for(config)
        self._listener = Listener(self._server, bind(config.host, config.port))
        try:
            self._listener.start(self._launcher.prepare()).result()
        except BaseException:
            self.close()
            raise

    def __call__(self, variables: Variables, request: RolloutRequest) -> Trajectory:
        episodes, prefix = self.episodes(variables, request), self.engine.prefix
        limits = dataclasses.replace(self.limits, max_tokens=self.limits.max_tokens - len(prefix))
        return to_trajectory(episodes, request, prefix, limits)

    def episodes(self, variables: Variables, request: RolloutRequest) -> list[Episode]:
        starts = [start for start in request.starts() for _ in range(request.group_size)]
        keys = request.keys().reshape(-1, 2)
        with self.engine.running(variables) as failure:

            def play(places: Sequence[int], is_replay: bool) -> list[Recorder]:
                chosen = [starts[i] for i in places]
                run_all = self._run_all(request, chosen, keys[list(places)], is_replay)
                running = self._listener.start(run_all)
                try:
                    futures: list[concurrent.futures.Future[Any]] = [running, failure]
                    concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)
                    if failure.done():
                        failure.result()
                    return running.result()
                finally:
                    running.cancel()

            def replay(places: Sequence[int]) -> list[Episode]:
                """With the same seed and sampling key, the policy says the same again."""
                return _episodes_of(play(places, is_replay=True), group_size=1)

            recorders = play(range(len(starts)), is_replay=False)
            episodes = _episodes_of(recorders, request.group_size)
            if not request.may_all_fail:
                assign_blame(episodes, request.group_size, replay)
        for episode in episodes:
            if episode.end == End.ENV_ERROR and not episode.has_verdict:
                episode.rows = []  # they are not trained, and would widen the batch
        if request.may_all_fail:
            return episodes
        settle_lost(episodes, "the harness", request.is_evaluation)
        if names := next((r.models for r in recorders if len(r.models) > 1), None):
            self._warn_once(
                f"an episode called the models {' and '.join(sorted(names))}. The policy answers "
                "and is trained as all of them, so give a grader or a simulated user its own URL."
            )
        if not any(hosts.gather(any(r.turns or r.had_no_room for r in recorders))):
            raise UserError(
                "the harness got no turn from the policy. It must call the base URL it is given."
            )
        return episodes

    def close(self) -> None:
        try:
            self._listener.start(self._launcher.close()).result()
        finally:
            self._listener.close()

    def _warn_once(self, warning: str, details: str = "") -> None:
        if warning not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(warning)
            _log.warning("%s", f"{warning}\n{details}".rstrip())

    async def _run_all(
        self, request: RolloutRequest, starts: Sequence[Start], keys: np.ndarray, is_replay: bool
    ) -> list[Recorder]:
        await self._launcher.prepare()
        slots = asyncio.Semaphore(self._parallel)

        async def run(start: Start, key: np.ndarray) -> Recorder:
            async with slots:
                original = self._harness.tasks[start.split][start.task]
                recorder = Recorder(
                    task=original if start.task_override is None else start.task_override,
                    is_evolved=start.task_override is not None,
                    split=start.split,
                    is_evaluation=request.is_evaluation,
                    policy=self._name,
                    policy_version=request.policy_version,
                    max_turns=self.limits.max_turns,
                    temperature=request.temperature,
                    sampling_key=key,
                    top_tokens=request.top_tokens,
                )
                await self._run_episode(recorder, start, is_replay)
                return recorder

        tasks = [asyncio.create_task(run(*pair)) for pair in zip(starts, keys, strict=True)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _run_episode(self, recorder: Recorder, start: Start, is_replay: bool) -> None:
        config, saved = self._harness.config, self._episodes.add(recorder, is_kept=not is_replay)
        given = episode_urls(config.public_url or self._listener.url, recorder)
        rollout = Rollout(**given, seed=start.seed, step=start.step)
        running = asyncio.create_task(self._launch(rollout, recorder, saved))
        try:
            either: list[asyncio.Future[Any]] = [running, saved]
            await asyncio.wait(either, timeout=config.timeout, return_when=asyncio.FIRST_COMPLETED)
            if recorder.episode.end is not None:
                await asyncio.wait([running], timeout=min(config.timeout, _SECONDS_TO_EXIT))
            elif recorder.bad_verdict:
                raise UserError(f"the harness reported {recorder.bad_verdict}")
            elif recorder.limit is not None and config.limit_reward is not None:
                report = Report(config.limit_reward, {}, False)
                await self._episodes.report(recorder.reward_id, report)
            else:
                why = running.result() if running.done() else f"no reward in {config.timeout:g} s"
                recorder.episode.hung = not running.done()
                await self._episodes.abandon(recorder, why)
            await saved
        finally:
            running.cancel()
            await asyncio.wait([running])

    async def _launch(
        self, rollout: Rollout, recorder: Recorder, saved: asyncio.Future[None]
    ) -> str:
        """Runs the harness, and says what went wrong should it not have reported."""
        try:
            await self._launcher.run(rollout)
        except HarnessError as error:
            keys = self._server.keys(*recorder.secrets, *self._harness.secrets)
            why, _, details = redacted(str(error), keys).partition("\n")
            if recorder.limit is None:  # at a limit, raising is what a harness does
                self._warn_once(f"the harness failed with {why[:500]}", details)
            return why[:500]
        if self._launcher.reports_later:
            await asyncio.wait([saved])
        return "an end with no call of update_reward"


def _episodes_of(recorders: Sequence[Recorder], group_size: int) -> list[Episode]:
    """An episode that ended without a reward gets 0, or its group's worst if that is lower.

    So running into a limit never pays, whatever the scale of the harness's rewards.
    """
    episodes = [recorder.with_rows() for recorder in recorders]
    for first in range(0, len(episodes), group_size):
        group = slice(first, first + group_size)
        worst = min(0.0, *(sum(episode.rewards) for episode in episodes[group]))
        for recorder, episode in zip(recorders[group], episodes[group], strict=True):
            if recorder.turns and not episode.rewards:
                episode.rewards = [0.0] * (len(recorder.turns) - 1) + [worst]
    return episodes
