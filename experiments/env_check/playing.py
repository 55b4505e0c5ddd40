"""Plays scripts and experts against an environment, in text, and keeps what happened."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from turnax.envs import messages
from turnax.envs.kit.attempt import named_values
from turnax.experiments import seeding
from turnax.experiments.config.schema import RolloutConfig
from turnax.experiments.errors import USER_CODE_ERRORS, describe
from turnax.experiments.rollout.environments import TaskEnv, TextEnv, attribute
from turnax.experiments.rollout.text_episode import checked_step
from turnax.experiments.rollout.time_limits import time_limit

_ERROR = re.compile(r'error\b|\{"error": "', re.IGNORECASE)
_PLACEHOLDERS = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class Place(NamedTuple):
    split: str
    task: int


@dataclasses.dataclass(frozen=True)
class Exchange:
    message: str
    observation: str
    reward: float

    @functools.cached_property
    def call(self) -> messages.ToolRequest | None:
        with contextlib.suppress(messages.MessageError):
            said = messages.read_message(self.message)
            return said if isinstance(said, messages.ToolRequest) else None
        return None

    @property
    def failed(self) -> bool:
        return _ERROR.match(self.observation) is not None


@dataclasses.dataclass
class Play:
    """An episode in progress. Two are equal if they went alike."""

    source: TaskEnv = dataclasses.field(compare=False)
    env: TextEnv = dataclasses.field(compare=False)
    place: Place
    prompt: str = ""
    exchanges: list[Exchange] = dataclasses.field(default_factory=list)
    success: bool = False
    over: bool = False
    crash: str | None = None

    def __post_init__(self) -> None:
        with self._catching("reset"):
            seed = seeding.integer("check", *self.place)
            self.prompt = self.source.reset(self.env, *self.place, seed)

    @property
    def total_reward(self) -> float:
        return sum(exchange.reward for exchange in self.exchanges)

    def say(self, message: str) -> None:
        with self._catching("step"):
            step = checked_step(self.source.name, self.env.step(message))
            self.exchanges.append(Exchange(message, step.observation, step.reward))
            self.success, self.over = bool(step.success), step.terminated or step.truncated

    def run(self, script: Iterable[str]) -> "Play":
        """Up to the turn limit."""
        script = iter(script)
        while not self.over and len(self.exchanges) < self.source.turn_limit:
            message = None
            with self._catching("the expert"):
                message = next(script, None)
            if message is None:
                break
            self.say(message)
        return self

    @contextlib.contextmanager
    def _catching(self, what: str) -> Iterator[None]:
        try:
            with time_limit(self.source.name, what, RolloutConfig.step_timeout):
                yield
        except USER_CODE_ERRORS as error:
            self.crash = f"{what} raised {describe(error, self.source.secrets)}"
            self.over, self.success = True, False


def expert_script(env: TextEnv) -> Iterator[str]:
    rng = seeding.generator("check")
    while True:
        yield attribute(env, "demonstrators")["expert"](rng)


def parsed(text: str) -> Any:
    """JSON, or else lines of `key: value`, or else the text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return dict(re.findall(r"^([\w ]+): (.*)$", text, re.MULTILINE)) or text


def probes(source: TaskEnv, play: Play) -> list[str]:
    """A call of each tool that the play left out, with values from it where the names match."""
    calls = [exchange.call for exchange in play.exchanges if exchange.call]
    texts = [play.prompt, *(exchange.observation for exchange in play.exchanges)]
    known = dict(named_values([*map(parsed, texts), *(call.arguments for call in calls)]))
    functions = [tool["function"] for tool in source.tools]
    return [
        messages.call_message(function["name"], _arguments(function.get("parameters", {}), known))
        for function in functions
        if function["name"] not in {call.name for call in calls}
    ]


def _arguments(schema: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {}
    for name in schema.get("required", ()):
        own = schema.get("properties", {}).get(name)
        own = own if isinstance(own, Mapping) else {}
        fallback = (
            own["enum"][0] if own.get("enum") else _PLACEHOLDERS.get(str(own.get("type")), "a")
        )
        value = known.get(name, fallback)
        arguments[name] = (
            value if isinstance(fallback, str) else parsed(json.dumps(value).strip('"'))
        )
    return arguments
