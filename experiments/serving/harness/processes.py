"""A harness's command: its environment, and ending all that it started."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from turnax.experiments.serving.harness.client import Rollout

_GONE = psutil.Error, OSError  # a process may have ended by now, or be another user's
# Processes inherit these, and can be known by them wherever they have gone.
_EPISODE, WORKER = "TURNAX_BASE_URL", "TURNAX_WORKER"


class Command:
    """One episode's process. `end` may be called from any thread."""

    def __init__(self, words: Sequence[str], rollout: Rollout) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="turnax-", ignore_cleanup_errors=True)
        self._url = rollout.base_url
        task = Path(self._folder.name, "task.json")
        task.write_text(json.dumps(rollout.task))
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            words,
            env=_environment(rollout, task),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def wait(self) -> None:
        """Raises, with the end of its output, unless it exits 0."""
        with self._output:
            code = self._process.wait()
            self.end()
            self._output.seek(max(self._output.seek(0, os.SEEK_END) - 4096, 0))
            tail = self._output.read().decode(errors="replace").strip()
        if code:
            last = tail.rpartition("\n")[2]
            raise ChildProcessError(f"exit status {code}. {last}\nIts output ended with:\n{tail}")

    def end(self) -> None:
        """Its children too, even those that have left its session or outlived it."""
        family = descendants(self._process.pid) if self._process.poll() is None else []
        kill_all(family + marked(_EPISODE, self._url))
        self._folder.cleanup()
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)


def descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(*_GONE):
        return psutil.Process(pid).children(recursive=True)
    return []


def marked(variable: str, value: str) -> list[psutil.Process]:
    """The other processes that have this in their environment."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(*_GONE):
            if process.pid != os.getpid() and process.environ().get(variable) == value:
                found.append(process)
    return found


def kill_all(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(*_GONE):
            process.kill()


def _environment(rollout: Rollout, task: Path) -> dict[str, str]:
    urls = _EPISODE, "OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL"
    keys = "TURNAX_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"
    own = {"TURNAX_TASK_FILE": task, "TURNAX_SEED": rollout.seed, "TURNAX_STEP": rollout.step}
    own["TURNAX_REWARD_URL"] = rollout.reward_url
    own |= dict.fromkeys(urls, rollout.base_url) | dict.fromkeys(keys, rollout.api_key)
    inherited = {name: x for name, x in os.environ.items() if name != "ANTHROPIC_AUTH_TOKEN"}
    return inherited | {name: str(value) for name, value in own.items()}
