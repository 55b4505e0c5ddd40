"""The process that runs a harness's function on threads, or its command in processes.

It reads lines of JSON that start and end episodes, and writes a line as each returns. When its
input closes, because turnax is done or was killed, it ends all that it started.
"""

import asyncio
import contextlib
import functools
import inspect
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from turnax.experiments.core.errors import UserError
from turnax.experiments.core.plugins import load_plugin
from turnax.experiments.serving.harness import processes
from turnax.experiments.serving.harness.client import Rollout

_LONGEST_ERROR = 5000  # characters


def main(function: str | None, words: list[str] | None) -> None:
    orders, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a harness may read, or print
    os.dup2(2, 1)
    lock = threading.Lock()
    commands: dict[int, processes.Command] = {}

    def tell(episode: int | None, error: str | None) -> None:
        with lock, contextlib.suppress(OSError):
            print(json.dumps([episode, error and error[:_LONGEST_ERROR]]), file=results)

    def play(episode: int, run: Callable[[], Any]) -> None:
        try:
            if inspect.iscoroutine(result := run()):
                asyncio.run(result)
            tell(episode, None)
        except BaseException as error:  # sys.exit() too
            line = " ".join(f"{type(error).__name__}: {error}".split())
            tell(episode, f"{line}\n{traceback.format_exc(-4)}" if function else str(error))
        commands.pop(episode, None)

    try:
        harness = function and load_plugin(function)
    except UserError as error:
        return tell(None, str(error))
    tell(None, None)
    try:
        for episode, given in map(json.loads, orders):
            if given is None:
                if command := commands.get(episode):
                    command.end()
                continue
            rollout = Rollout.from_json(given)
            try:
                if not harness:
                    commands[episode] = processes.Command(words or [], rollout)
                run = functools.partial(harness, rollout) if harness else commands[episode].wait
                threading.Thread(target=play, args=(episode, run), daemon=True).start()
            except (OSError, RuntimeError) as error:
                tell(episode, f"it could not be started: {error}")
    finally:
        for command in list(commands.values()):
            command.end()
        processes.kill_all(
            processes.descendants(os.getpid())
            + processes.marked(processes.WORKER, os.environ[processes.WORKER])
        )
        sys.stdout.flush()
        os.killpg(os.getpid(), signal.SIGKILL)  # a thread may hang, and so may an exit handler


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
