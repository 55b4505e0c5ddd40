"""Starts a harness on an episode, and ends it. It is used from the server's loop alone."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import secrets
import signal
import sys
from typing import Protocol

import httpx2

from turnax.experiments.config.schema import HarnessConfig
from turnax.experiments.core.addresses import is_loopback_url
from turnax.experiments.core.errors import UserError, describe
from turnax.experiments.serving.harness import worker
from turnax.experiments.serving.harness.client import Rollout
from turnax.experiments.serving.harness.processes import WORKER, descendants, kill_all, marked

_HEALTH_SECONDS = 30.0


class HarnessError(Exception):
    pass


class Launcher(Protocol):
    reports_later: bool  # after `run` has returned

    async def prepare(self) -> None:
        """Raises a `UserError` if no episode could start."""

    async def run(self, rollout: Rollout) -> None:
        """Raises a `HarnessError` if the harness fails. Cancelling it ends the harness."""

    async def close(self) -> None: ...


def launcher_for(config: HarnessConfig) -> Launcher:
    return Service(config.url, config.timeout) if config.url else Local(config)


class Service:
    reports_later = True

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._patience = url.rstrip("/"), min(timeout, _HEALTH_SECONDS)
        self._client = httpx2.AsyncClient(
            timeout=None,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not is_loopback_url(url),
        )

    async def prepare(self) -> None:
        why = "it gave no answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while True:
                    try:
                        return await self._ask("GET", "health")
                    except HarnessError as error:
                        why = str(error)
                    await asyncio.sleep(0.25)
        raise UserError(
            f"the harness at {self._url} is not healthy after {self._patience:g} s: {why}"
        )

    async def run(self, rollout: Rollout) -> None:
        await self._ask("POST", "rollout", json.dumps(dataclasses.asdict(rollout)))

    async def close(self) -> None:
        await self._client.aclose()

    async def _ask(self, method: str, route: str, body: str | None = None) -> None:
        headers = {"content-type": "application/json"}
        try:
            response = await self._client.request(
                method, f"{self._url}/{route}", content=body, headers=headers
            )
        except httpx2.HTTPError as error:
            raise HarnessError(describe(error)) from None
        if not response.is_success:
            raise HarnessError(f"/{route} answered {response.status_code}\n{response.text[:4096]}")


class Local:
    """A function or a command, through a worker process.

    A thread cannot be killed. So a worker whose function hung, or crashed and may have left
    processes behind, gets no more episodes, and is killed when its others are done.
    """

    reports_later = False

    def __init__(self, config: HarnessConfig) -> None:
        self._config, self._starting = config, asyncio.Lock()
        self._workers: list[_Worker] = []

    async def prepare(self) -> None:
        await self._worker()

    async def run(self, rollout: Rollout) -> None:
        own = await self._worker()
        try:
            await own.run(rollout)
        except (HarnessError, asyncio.CancelledError) as error:
            has_hung = isinstance(error, asyncio.CancelledError)
            if self._config.function and (has_hung or len(marked(WORKER, own.mark)) > 1):
                own.is_retired = True
            raise
        finally:
            if own.is_retired and not own.playing and own in self._workers:
                self._workers.remove(own)
                await own.close()

    async def close(self) -> None:
        while self._workers:
            await self._workers.pop().close()

    async def _worker(self) -> "_Worker":
        async with self._starting:
            if not self._workers or self._workers[-1].is_retired:
                self._workers.append(await _Worker.start(self._config))
            return self._workers[-1]


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process, mark: str) -> None:
        self.mark = mark
        self.process, self.is_retired, self._count = process, False, itertools.count()
        self.playing: dict[int, asyncio.Future[str | None]] = {}
        self._reading = asyncio.create_task(self._read())

    @classmethod
    async def start(cls, config: HarnessConfig) -> "_Worker":
        env = {name: x for name, x in os.environ.items() if name != config.key_variable}
        env[WORKER] = mark = secrets.token_hex(8)
        for name in ("no_proxy", "NO_PROXY"):
            others = env.get(name) or env.get(name.swapcase())
            env[name] = others if others == "*" else ",".join(filter(None, [others, "127.0.0.1"]))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", worker.__name__, json.dumps([config.function, config.command])),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=env,
            start_new_session=True,
        )
        assert process.stdout
        line, seconds = b"", max(config.timeout, 60)
        try:
            with contextlib.suppress(TimeoutError):
                line = await asyncio.wait_for(process.stdout.readline(), seconds)
            silent = f"importing it exited, or took {seconds:g} s"
            if error := json.loads(line)[1] if line else silent:
                raise UserError(f"harness.function: {error}")
        except BaseException:
            await _kill(process, mark)
            raise
        return cls(process, mark)

    async def run(self, rollout: Rollout) -> None:
        episode = next(self._count)
        self.playing[episode] = result = asyncio.get_running_loop().create_future()
        self._order(episode, dataclasses.asdict(rollout))
        try:
            error = await result
        except asyncio.CancelledError:
            self._order(episode, None)
            raise
        finally:
            del self.playing[episode]
        if error:
            raise HarnessError(error)

    async def close(self) -> None:
        """It ends its own processes, unless its function keeps it from running."""
        assert self.process.stdin
        self.process.stdin.close()
        try:
            await asyncio.wait([self._reading], timeout=2)
        finally:
            await _kill(self.process, self.mark)
            self._reading.cancel()

    def _order(self, *order: object) -> None:
        assert self.process.stdin
        if not self.process.stdin.is_closing():
            self.process.stdin.write(f"{json.dumps(order)}\n".encode())

    async def _read(self) -> None:
        assert self.process.stdout
        async for line in self.process.stdout:
            self._finish(*json.loads(line))
        self.is_retired = True
        for episode in self.playing:
            self._finish(episode, "its process died")

    def _finish(self, episode: int, error: str | None) -> None:
        if (result := self.playing.get(episode)) and not result.done():
            result.set_result(error)


async def _kill(process: asyncio.subprocess.Process, mark: str) -> None:
    family = descendants(process.pid) if process.returncode is None else []
    kill_all(family + marked(WORKER, mark))
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):  # a process that got away may hold its pipe
        await asyncio.wait_for(process.wait(), 2)
