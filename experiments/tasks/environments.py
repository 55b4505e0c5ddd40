"""From a config's `env` to gymnasium environments, and their training and held-out tasks."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from tokenizers import Tokenizer

from turnax.envs.gym_view import GymView
from turnax.envs.registry import BUILT_IN, declare
from turnax.experiments.config.loading import with_secrets
from turnax.experiments.config.schema import EnvConfig, RolloutConfig
from turnax.experiments.config.validation import checked
from turnax.experiments.core import seeding
from turnax.experiments.core.errors import USER_CODE_ERRORS, UserError, describe, suggestion
from turnax.experiments.core.plugins import is_plugin, load_plugin, parameters
from turnax.experiments.core.redaction import redacted, secrets_in
from turnax.experiments.models.template import Message
from turnax.experiments.tasks.episode import Start
from turnax.experiments.tasks.jax_env import JaxEnv
from turnax.experiments.tasks.sop_bench.env import SopBench, SopBenchOptions
from turnax.experiments.tasks.symbols import symbol_view
from turnax.experiments.tasks.time_limits import time_limit

TextEnv = gymnasium.Env[str, str]

HELD_OUT, FRESH_SEEDS, TRAINING_TASKS = "held-out tasks", "fresh seeds", "training tasks"
HELD_OUT_SHARE = 0.2
SEED_POOL = 1280  # the tasks of an environment that does not say how many it has


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """How to make instances of an environment, and what one of them said about itself."""

    name: str
    make: Callable[[], TextEnv]
    system_prompt: str
    tools: list[dict[str, Any]]
    symbols: list[str]
    demonstrators: list[str]
    max_turns: int | None
    task_ids: dict[str, np.ndarray]  # for each split, what `reset` is given for each of its tasks
    seed_is_task: bool  # the environment draws its task from the seed
    jax_env: Callable[[Tokenizer], JaxEnv] | None  # of one that can be compiled
    no_training: str | None = None  # why it may only be evaluated on
    held_out: str = HELD_OUT  # what the `eval` split is, for whoever reports on it
    secrets: Sequence[str] = dataclasses.field(default=(), repr=False)  # among its options

    @property
    def turn_limit(self) -> int:
        return self.max_turns or 16

    def num_tasks(self, split: str) -> int:
        return len(self.task_ids[split])

    @property
    def reply_role(self) -> str:
        return "tool" if self.tools else "user"

    def messages(self, texts: Sequence[str]) -> list[Message]:
        """A prompt, then turns and the replies to them, as chat messages."""
        roles = itertools.chain(["user"], itertools.cycle(["assistant", self.reply_role]))
        system = [{"role": "system", "content": self.system_prompt}]
        rest = [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
        return system + rest if self.system_prompt else rest

    def check_trainable(self) -> None:
        if self.no_training:
            raise UserError(f"turnax will not train on {self.name}: {self.no_training}")

    def reset(self, env: TextEnv, start: Start) -> tuple[str, Any]:
        """Starts one of the split's tasks, and returns its prompt and its info."""
        env.set_wrapper_attr("training_step", start.step, force=False)
        task = int(self.task_ids[start.split][start.task])
        seed = seeding.integer("task", task) if self.seed_is_task else int(start.seed)
        evolved = {} if start.task_override is None else {"content": start.task_override}
        result = env.reset(seed=seed, options={"task": task, "split": start.split} | evolved)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], str)):
            raise UserError(f"{self.name} is not a text environment: reset() must give (str, info)")
        return result[0], result[1]


def open_env_spec(config: EnvConfig, timeout: float = RolloutConfig.step_timeout) -> EnvSpec:
    config = dataclasses.replace(config, options=with_secrets(config.options, "env"))
    name, factory, secrets = config.name, _factory(config), secrets_in(config.options)

    def make_one() -> TextEnv:
        try:
            env = factory()
        except UserError:
            raise
        except USER_CODE_ERRORS as error:
            why = describe(error, secrets)
            raise UserError(f"cannot create the environment {name}: {why}") from error
        if not isinstance(env, gymnasium.Env):
            raise UserError(f"{name} must give a gymnasium.Env, not a {type(env).__name__}")
        return env

    with _instance(name, make_one, timeout) as env:

        def read(key: str, kind: Any) -> Any:
            value = attribute(env, key)
            value = int(value) if isinstance(value, numbers.Integral) else value
            return checked(kind | None, value, f"{name}: {key}")

        num_tasks = read("num_tasks", int)
        view = functools.partial(symbol_view, attribute(env, "declaration"))
        return EnvSpec(
            name=name,
            make=make_one,
            system_prompt=redacted(read("system_prompt", str) or "", secrets),
            tools=[_wrapped(tool) for tool in read("tools", list[dict[str, Any]]) or []],
            symbols=read("symbols", list[str]) or [],
            demonstrators=list(read("demonstrators", dict[str, Any]) or {}),
            # The last is where gymnasium's `TimeLimit` keeps it.
            max_turns=read("max_turns", int)
            or read("max_episode_steps", int)
            or read("_max_episode_steps", int),
            task_ids=split_tasks(name, num_tasks, read("num_eval_tasks", int)),
            seed_is_task=num_tasks is None,
            jax_env=view if type(env) is GymView else None,  # a wrapper cannot be compiled
            no_training=read("no_training", str),
            secrets=secrets,
        )


@contextlib.contextmanager
def _instance(name: str, make: Callable[[], TextEnv], timeout: float) -> Iterator[TextEnv]:
    try:
        with time_limit(name, "creating it", timeout):
            env = make()
    except TimeoutError as error:
        raise UserError(f"cannot create the environment {name}: {error}") from None
    try:
        yield env
    finally:
        # A failure here is reported when the rollouts close their own instances.
        with contextlib.suppress(*USER_CODE_ERRORS), time_limit(name, "close()", timeout):
            env.close()


def attribute(env: TextEnv, name: str) -> Any:
    """An optional attribute, from under any wrappers."""
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def _factory(config: EnvConfig) -> Callable[[], Any]:
    name, options = config.name, config.options
    if name in BUILT_IN:
        return functools.partial(GymView, declare(_settings(config, BUILT_IN[name])))
    if is_plugin(name):
        _check_options(config, load_plugin(name))
        return functools.partial(load_plugin(name), **options)
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on too long a name)
        return functools.partial(SopBench, Path(name), _settings(config, SopBenchOptions))
    if name in gymnasium.registry or ":" in name:  # gymnasium imports the module of MODULE:ID
        return functools.partial(gymnasium.make, name, disable_env_checker=True, **options)
    ours = [key for key in gymnasium.registry if key.startswith("turnax/")]
    raise UserError(
        f"unknown environment {name!r}: env is a built-in name, a gymnasium id, FILE.py:FACTORY "
        f"or an SOP-Bench folder. {suggestion(name, [*BUILT_IN, *ours])}"
    )


def _settings(config: EnvConfig, kind: type) -> Any:
    _check_options(config, kind)
    return checked(kind, config.options, "env")


def _check_options(config: EnvConfig, factory: Callable[..., Any]) -> None:
    if any(p.kind == p.VAR_KEYWORD for p in inspect.signature(factory).parameters.values()):
        return
    for key in sorted(config.options.keys() - parameters(factory).keys()):
        hint = suggestion(f"env.{key}", [f"env.{known}" for known in parameters(factory)])
        raise UserError(f"env.{key} is not an option of {config.name}. {hint}")


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def split_tasks(
    name: str, num_tasks: int | None, num_eval_tasks: int | None
) -> dict[str, np.ndarray]:
    if num_tasks is None:
        ids = np.arange(SEED_POOL)
        held_out = round(SEED_POOL * HELD_OUT_SHARE)
        return {"train": ids[held_out:], "eval": ids[:held_out]}
    if num_tasks < (1 if num_eval_tasks else 2) or (num_eval_tasks or 0) < 0:
        raise UserError(f"{name} needs a task to train on and one to hold out, and has {num_tasks}")
    if num_eval_tasks:
        return {"train": np.arange(num_tasks), "eval": np.arange(num_eval_tasks)}
    # The same split whatever the run's seed. Multiples of the golden ratio spread over the pool.
    order = np.argsort(np.arange(1, num_tasks + 1, dtype=np.uint32) * np.uint32(2654435769))
    held_out = max(round(num_tasks * HELD_OUT_SHARE), 1)
    return {"train": np.sort(order[held_out:]), "eval": np.sort(order[:held_out])}
