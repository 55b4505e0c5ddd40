"""Recorded rollouts: an outside harness plays each episode, and calls the policy over HTTP."""

import asyncio
import concurrent.futures
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from turnax.algos.packing import power_of_two
from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import End, Host, Trajectory
from turnax.experiments import hosts
from turnax.experiments.addresses import is_loopback, is_loopback_url
from turnax.experiments.errors import UserError, needing_extra
from turnax.experiments.harness.client import Rollout
from turnax.experiments.harness.tasks import Harness
from turnax.experiments.redaction import redacted, secrets_in
from turnax.experiments.rollout.dialogue import Limits
from turnax.experiments.rollout.played import metric_columns, report_problems
from turnax.experiments.rollout.request import Request, Start
from turnax.experiments.serving.recording import Recording
from turnax.experiments.serving.sampler import Sampler

with needing_extra("serve", "a harness"):
    from turnax.experiments.harness.launchers import HarnessError, launcher_for
    from turnax.experiments.serving.app import Server, invitation
    from turnax.experiments.serving.episodes import Episodes, Report
    from turnax.experiments.serving.listening import Listener, bind, server_key
    from turnax.experiments.serving.policy import Policy

_SECONDS_TO_EXIT = 10  # after its report, for a harness to clean up
_MOST_WARNINGS = 8

_log = logging.getLogger(__name__)


class RecordedRollouts:
    def __init__(
        self, harness: Harness, sampler: Sampler, limits: Limits, parallel: int, folder: Path | None
    ) -> None:
        self._harness, self.sampler, self.limits = harness, sampler, limits
        config, policy, self._parallel = harness.config, Policy(sampler), parallel
        self._name, self._said = folder.parent.name if folder else None, set[str]()
        key = server_key(config.host, config.key_variable)
        has_no_address = is_loopback(config.host) or config.host in ("0.0.0.0", "::")
        if (
            config.url
            and not is_loopback_url(config.url)
            and has_no_address
            and not config.public_url
        ):
            raise UserError(
                "a harness on another machine must be able to reach this one: "
                "set harness.host to this one's address, or set harness.public_url"
            )
        self._episodes = Episodes(folder if config.record else None, policy.release)
        self._server = Server(policy, self._episodes, "policy", key)
        self._launcher = launcher_for(config)
        self._listener = Listener(self._server, bind(config.host, config.port))
        try:
            self._listener.start(self._launcher.prepare()).result()
        except BaseException:
            self.close()
            raise

    def __call__(self, variables: Variables, request: Request) -> Trajectory:
        recordings = self.recordings(variables, request)
        tasks = np.repeat(request.tasks, request.group_size)
        return to_trajectory(recordings, tasks, self.sampler.prefix, self.limits)

    def recordings(self, variables: Variables, request: Request) -> list[Recording]:
        starts = [start for start in request.starts() for _ in range(request.group_size)]
        keys = request.keys().reshape(-1, 2)
        with self.sampler.running(variables) as failure:
            playing = self._listener.start(self._play_all(request, starts, keys))
            try:
                futures: list[concurrent.futures.Future[Any]] = [playing, failure]
                concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)
                if failure.done():
                    failure.result()
                recordings = playing.result()
            finally:
                playing.cancel()
        for start in range(0, len(recordings), request.group_size):
            _score_unreported(recordings[start : start + request.group_size])
        if request.may_all_fail:
            return recordings
        report_problems(recordings, "the harness", request.is_evaluation)
        if names := next((r.models for r in recordings if len(r.models) > 1), None):
            self._say_once(
                f"an episode called the models {' and '.join(sorted(names))}. The policy answers "
                "and is trained as all of them, so give a grader or a simulated user its own URL."
            )
        if not any(hosts.gather(any(r.turns or r.had_no_room for r in recordings))):
            raise UserError(
                "the harness got no turn from the policy. It must call the base URL it is given."
            )
        return recordings

    def close(self) -> None:
        try:
            self._listener.start(self._launcher.close()).result()
        finally:
            self._listener.close()

    def _say_once(self, warning: str, details: str = "") -> None:
        if warning not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(warning)
            _log.warning("%s", f"{warning}\n{details}".rstrip())

    async def _play_all(
        self, request: Request, starts: Sequence[Start], keys: Host
    ) -> list[Recording]:
        await self._launcher.prepare()
        seats = asyncio.Semaphore(self._parallel)

        async def play(start: Start, key: Host) -> Recording:
            async with seats:
                original = self._harness.tasks[start.split][start.task]
                recording = Recording(
                    task=original if start.content is None else start.content,
                    is_evolved=start.content is not None,
                    split=start.split,
                    is_evaluation=request.is_evaluation,
                    policy=self._name,
                    policy_version=request.policy_version,
                    max_turns=self.limits.max_turns,
                    temperature=request.temperature,
                    sampling_key=key,
                )
                await self._play(recording, start)
                return recording

        tasks = [asyncio.create_task(play(*pair)) for pair in zip(starts, keys, strict=True)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _play(self, recording: Recording, start: Start) -> None:
        config, saved = self._harness.config, self._episodes.add(recording)
        given = invitation(config.public_url or self._listener.url, recording)
        rollout = Rollout(**given, seed=start.seed, step=start.step)
        running = asyncio.create_task(self._run(rollout, recording, saved))
        try:
            either: list[asyncio.Future[Any]] = [running, saved]
            await asyncio.wait(either, timeout=config.timeout, return_when=asyncio.FIRST_COMPLETED)
            if recording.end is not None:
                await asyncio.wait([running], timeout=min(config.timeout, _SECONDS_TO_EXIT))
            elif recording.bad_verdict:
                raise UserError(f"the harness reported {recording.bad_verdict}")
            elif recording.limit is not None and config.limit_reward is not None:
                await self._episodes.report(
                    recording.reward_id, Report(config.limit_reward, {}, False)
                )
            else:
                why = running.result() if running.done() else f"no reward in {config.timeout:g} s"
                await self._episodes.abandon(recording, why)
            await saved
        finally:
            running.cancel()
            await asyncio.wait([running])

    async def _run(
        self, rollout: Rollout, recording: Recording, saved: asyncio.Future[None]
    ) -> str:
        """Runs the harness, and says what went wrong should it not have reported."""
        try:
            await self._launcher.run(rollout)
        except HarnessError as error:
            keys = self._server.keys(*recording.secrets, *secrets_in(self._harness.config.command))
            why, _, details = redacted(str(error), keys).partition("\n")
            if recording.limit is None:  # at a limit, raising is what a harness does
                self._say_once(f"the harness failed with {why[:500]}", details)
            return why[:500]
        if self._launcher.reports_later:
            await asyncio.wait([saved])
        return "an end with no call of update_reward"


def _score_unreported(group: Sequence[Recording]) -> None:
    """An episode that ran into a limit without a reward gets 0, or the group's worst if lower.

    So running into a limit never pays, whatever the scale of the harness's rewards.
    """
    worst = min([0.0, *(sum(recording.rewards) for recording in group)])
    for recording in group:
        if recording.error is None and recording.turns and not recording.rewards:
            recording.rewards = [0.0] * (len(recording.turns) - 1) + [worst]


def to_trajectory(
    recordings: Sequence[Recording], tasks: Host, prefix: Host, limits: Limits
) -> Trajectory:
    """Every row starts with `prefix`."""
    episodes = [[] if r.end == End.ENV_ERROR else r.rows() for r in recordings]
    # The number of rows is a shape, and each shape compiles.
    shape = len(episodes), power_of_two(max(map(len, episodes))), limits.max_tokens - len(prefix)
    arrays = {
        "tokens": np.zeros(shape, np.int32),
        "logp": np.zeros(shape, np.float32),
        "turn": np.full(shape, -1, np.int32),
    }
    length = np.zeros(shape[:2], np.int32)
    rewards = np.zeros((len(episodes), limits.max_turns), np.float32)
    for i, (recording, rows) in enumerate(zip(recordings, episodes, strict=True)):
        rewards[i, : len(recording.rewards)] = recording.rewards
        for j, row in enumerate(rows):
            for name, values in row.arrays().items():
                length[i, j] = len(values) - len(prefix)
                arrays[name][i, j, : length[i, j]] = values[len(prefix) :]
    return Trajectory(
        prefix=prefix,
        length=length,
        rewards=rewards,
        success=np.array([recording.success for recording in recordings], bool),
        end=np.array([recording.end for recording in recordings], np.int32),
        task=tasks.astype(np.int32),
        truncated_turns=np.array([r.truncated_turns for r in recordings], np.int32),
        metrics=metric_columns(recordings),
        **{name: x.reshape(len(x), -1) for name, x in arrays.items()},
    )
