"""One episode of a gymnasium text environment, whoever speaks in it."""

import math
import numbers
import reprlib
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from turnax.algos.trajectory import LARGEST_REWARD, End
from turnax.experiments.data.conversations import Conversation
from turnax.experiments.errors import UserError
from turnax.experiments.redaction import redacted
from turnax.experiments.rollout.environments import TextEnv, attribute
from turnax.experiments.rollout.guard import EnvError, GuardedEnv
from turnax.experiments.rollout.played import PROMPT_TOO_LONG
from turnax.experiments.rollout.request import Start


class Step(NamedTuple):
    observation: str
    reward: float  # NaN if the environment gave no usable one
    terminated: bool
    truncated: bool
    success: bool | None  # None if it has not said
    metrics: dict[str, float]


class TextEpisode:
    def __init__(self, env: GuardedEnv, start: Start, max_turns: int) -> None:
        self.source, self.env, self.start, self._max_turns = env.source, env, start, max_turns
        self.texts: list[str] = []  # the prompt, then each turn and the reply to it
        self.rewards: list[float] = []
        self.metrics: dict[str, float] = {}
        self.success = self.judged = False
        self.end: End | None = None
        self.error: str | None = None
        self.input_tokens = self.output_tokens = self.seconds = 0.0
        self.truncated_turns = 0
        self._began = time.perf_counter()
        where = start.split, start.task, start.seed, start.step, start.content
        try:
            prompt = env.call(f"reset() of {self._task}", lambda e: self.source.reset(e, *where))
        except EnvError as error:
            self.lose(str(error))
        else:
            self.texts.append(self._kept(prompt))

    @property
    def total_reward(self) -> float:
        return round(math.fsum(self.rewards), 6)  # so that float32 rewards meet a threshold of 2.1

    def conversations(self) -> list[Conversation]:
        return [Conversation(self.source.messages(self.texts), self.source.tools)]

    def say(
        self, message: str, input_tokens: float, output_tokens: float, was_cut: bool = False
    ) -> None:
        """Plays one turn. The counts are NaN for a speaker that has no tokens."""
        try:
            what = f"step() in turn {len(self.rewards) + 1} of {self._task}"
            result = self.env.call(what, lambda env: env.step(message))
        except EnvError as error:
            return self.lose(str(error))
        step = checked_step(self.source.name, result)
        if math.isnan(step.reward):
            return self.lose(f"ValueError: the reward is {result[1]}")
        self.rewards.append(step.reward)
        self.texts += [message, self._kept(step.observation)]
        self.success, self.judged = bool(step.success), step.success is not None
        self.metrics |= step.metrics
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.truncated_turns += was_cut
        self.seconds = time.perf_counter() - self._began
        if step.terminated:
            self.end = End.FINISHED
        elif step.truncated:
            self.end = End.TURN_LIMIT
        elif len(self.rewards) == self._max_turns:
            self._cut_off(End.TURN_LIMIT)
        return None

    def run_out_of_tokens(self, limit: str) -> None:
        """That is the agent's failure, unless it never had a turn."""
        if not self.rewards:
            self.lose(PROMPT_TOO_LONG + limit)
        elif self.end is None:
            self._cut_off(End.TOKEN_LIMIT)

    def lose(self, why: str) -> None:
        self.end, self.error, self.success = End.ENV_ERROR, why, False

    def _cut_off(self, end: End) -> None:
        """Ends an episode that its environment takes to be under way."""

        def penalty(env: TextEnv) -> float:
            return float((attribute(env, "cut_off_penalty") or float)())

        try:
            charged = self.env.call(f"cut_off_penalty() of {self._task}", penalty)
        except EnvError as error:
            return self.lose(str(error))
        if not abs(charged) < LARGEST_REWARD:
            return self.lose(f"ValueError: the penalty is {charged}")
        self.rewards[-1] -= charged
        self.end = end
        return None

    @property
    def _task(self) -> str:
        return f"{self.start.split} task {self.source.task_ids[self.start.split][self.start.task]}"

    def _kept(self, text: str) -> str:
        """What the episode keeps of the environment's text, and shows to the agent."""
        return redacted(text, self.source.secrets)


def checked_step(name: str, result: Any) -> Step:
    """A broken protocol is the user's to fix, where an exception only loses an episode."""
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise UserError(
            f"{name}: step() must give (observation, reward, terminated, truncated, info)"
        )
    observation, given, terminated, truncated, info = result
    if not isinstance(observation, str):
        raise UserError(f"{name}: an observation must be a str, not {type(observation).__name__}")
    if not isinstance(info, Mapping) or not isinstance(info.get("metrics") or {}, Mapping):
        raise UserError(f"{name}: info and info['metrics'] must be dictionaries")
    try:
        reward = math.nan if given is None else float(given)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{name}: a reward must be a number, not {reprlib.repr(given)}") from None
    ends = (
        bool(_flag(terminated, f"{name}: terminated")),
        bool(_flag(truncated, f"{name}: truncated")),
    )
    if not abs(reward) < LARGEST_REWARD:  # a grader that failed may have no verdict either
        return Step(observation, math.nan, *ends, None, {})
    success = _flag(info.get("success"), f"{name}: info['success']")
    if ends[0] and success is None:
        found = ", and it is None" * ("success" in info)
        raise UserError(f"{name}: the last info must hold 'success', the verifier's verdict{found}")
    metrics = {
        str(key): float(value)
        for key, value in (info.get("metrics") or {}).items()
        if _is_number(value)
    }
    return Step(observation, reward, *ends, success, metrics)


def _flag(value: Any, what: str) -> bool | None:
    """`bool` would take NaN and "False" for true."""
    if value is not None and not (_is_number(value) and value in (0, 1)):
        raise UserError(f"{what} must be True or False, not {reprlib.repr(value)}")
    return None if value is None else bool(value)


def _is_number(value: Any) -> bool:
    """Python's, or a scalar of NumPy, JAX or PyTorch."""
    is_scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
    return isinstance(value.item() if is_scalar else value, numbers.Real)
