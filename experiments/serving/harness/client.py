"""What a harness is given for one episode, and how it reports. It needs only Python itself."""

import dataclasses
import functools
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from turnax.experiments.core.addresses import is_loopback_url

_TRIES, _SECONDS = 5, 60


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout:
    base_url: str = dataclasses.field(repr=False)  # for an OpenAI or an Anthropic client
    api_key: str = dataclasses.field(repr=False)
    reward_url: str = dataclasses.field(repr=False)
    task: Any = None
    seed: int = 0  # for the harness's own randomness; a group shares it
    step: int = 0  # of RL, for a reward that follows a schedule

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        """From the body of `POST /rollout`, or the response to `POST /episodes`."""
        return cls(**{f.name: body[f.name] for f in dataclasses.fields(cls) if f.name in body})

    @classmethod
    @functools.cache
    def from_env(cls) -> Self:
        """In a process that `harness.command` started.

        It takes the task and the reward's URL away, or a shell of the policy's would have them.
        """
        if "TURNAX_REWARD_URL" not in os.environ:
            raise RuntimeError("TURNAX_REWARD_URL is not set, so turnax did not start this process")
        file = Path(os.environ.pop("TURNAX_TASK_FILE"))
        task = json.loads(file.read_bytes())
        file.unlink()
        return cls(
            base_url=os.environ["TURNAX_BASE_URL"],
            api_key=os.environ["TURNAX_API_KEY"],
            reward_url=os.environ.pop("TURNAX_REWARD_URL"),
            task=task,
            seed=int(os.environ["TURNAX_SEED"]),
            step=int(os.environ["TURNAX_STEP"]),
        )

    def update_reward(
        self,
        reward: float | Sequence[float],
        metrics: Mapping[str, float] | None = None,
        *,
        success: bool | None = None,
        states: Sequence[Any] | None = None,
    ) -> None:
        """Ends the episode, with one reward or one for each turn. Evaluation reads `success` alone.

        `states` may hold a key for the state in which each turn began, as JSON data.
        It raises ValueError if the server refuses, and OSError if it cannot be reached.
        """
        report = {"reward": reward, "metrics": dict(metrics or {}), "success": success}
        report |= {} if states is None else {"states": list(states)}
        request = urllib.request.Request(
            self.reward_url,
            json.dumps(report, default=_plain).encode(),
            {"content-type": "application/json"},
        )
        proxies = urllib.request.ProxyHandler({} if is_loopback_url(self.reward_url) else None)
        for attempt in range(_TRIES):
            try:
                urllib.request.build_opener(proxies).open(request, timeout=_SECONDS).close()
                return
            except OSError as error:
                if isinstance(error, urllib.error.HTTPError) and error.code < 500:
                    why = error.read().decode(errors="replace")
                    raise ValueError(f"the reward was refused: {why}") from None
                if attempt == _TRIES - 1:
                    raise
            time.sleep(0.1 * 2**attempt)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as arrays and their numbers have
        raise TypeError(f"a report holds numbers, and not a {type(value).__name__}")
    return value.tolist()
