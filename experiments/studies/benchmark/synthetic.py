"""A workload's model and environment: random weights, random tokens and random rewards."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from tokenizers import Tokenizer, models, pre_tokenizers

from turnax.algos.policy.initialization import init_variables
from turnax.algos.policy.transformer import Variables
from turnax.envs import AnyText
from turnax.experiments.config.loading import flatten, load_config, parse_overrides
from turnax.experiments.config.schema import Config
from turnax.experiments.core.devices import Devices, choose_devices
from turnax.experiments.core.errors import UserError
from turnax.experiments.models.model import Model, tiny_model
from turnax.experiments.models.tiny import ASSISTANT, END, SYSTEM, TEMPLATE
from turnax.experiments.studies.benchmark.workloads import Workload, random_reply, random_text, word
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.pools import Split
from turnax.experiments.tasks.token_env import StepResult
from turnax.experiments.training.player import Player
from turnax.experiments.training.rl.trainer import Trainer

_CONTROLS = [SYSTEM, ASSISTANT, END]  # the last ids of the vocabulary
_OVERRIDABLE = "devices", "shard", "precision", "micro_batch_tokens", "rollout.parallel", "rl.tasks"
_POOL = 4096  # tasks


def workload_config(workload: Workload, overrides: list[str]) -> Config:
    for key in flatten(parse_overrides(overrides)):
        if key not in _OVERRIDABLE:
            raise UserError(
                f"{key} is part of the workload. You may set {', '.join(_OVERRIDABLE)}."
            )
    source = {
        "env": "benchmark",
        "policy": "tiny",
        "algo": "grpo",
        "compile": "rollouts",  # so that the rollout and the update can be timed apart
        "micro_batch_tokens": workload.micro_batch_tokens,
        "rl": {"tasks": workload.tasks, "group_size": workload.group_size, "learning_rate": 1e-6},
        "rollout": {"turn_tokens": workload.turn_tokens, "max_tokens": workload.episode_tokens},
        "eval": {"tasks": 1},
    }
    return load_config(source, overrides)


@contextlib.contextmanager
def synthetic_trainer(
    workload: Workload, overrides: list[str], devices: Devices = ()
) -> Iterator[Trainer]:
    config = workload_config(workload, overrides)
    devices = devices or choose_devices(config.devices, workload.cpu_devices)
    with Player(config, synthetic_model(workload), synthetic_env(workload), devices) as player:
        yield Trainer(config, player)


def random_weights(model: Model) -> Variables:
    return dict(init_variables(model.arch, jax.random.key(0)))


def synthetic_model(workload: Workload) -> Model:
    """Each word is a token. No token ends a turn, so each runs to its full length."""
    tokenizer = Tokenizer(models.WordLevel({word(i): i for i in range(workload.words)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(_CONTROLS)
    length = workload.system + workload.episode_tokens
    config = {"model_type": "llama", "max_position_embeddings": length} | workload.model
    texts = {
        "config.json": json.dumps(config),
        "tokenizer.json": tokenizer.to_str(),
        "chat_template.jinja": TEMPLATE,
    }
    model = tiny_model({name: text.encode() for name, text in texts.items()})
    model.chat.stop_ids = frozenset()
    return model


def synthetic_env(workload: Workload) -> EnvSpec:
    tokens = _RandomTokens(workload.words, workload.prompt, workload.reply - 1, workload.turns)
    return EnvSpec(
        name="the benchmark",
        make=lambda: _RandomText(workload),
        system_prompt=workload.system_prompt,
        tools=[],
        symbols=["a"],
        demonstrators=[],
        max_turns=workload.turns,
        split=Split({"train": np.arange(_POOL), "eval": np.arange(_POOL)}),
        seed_is_task=False,
        jax_env=(lambda _: tokens) if workload.compiled else None,
    )


@dataclasses.dataclass
class _RandomText(gymnasium.Env[str, str]):
    workload: Workload
    action_space = observation_space = AnyText()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self._rng, self._turns = np.random.default_rng(seed), 0
        return random_text(self.workload, self._rng, self.workload.prompt - 1), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        self._rng, reply, reward = random_reply(self.workload, self._rng, action)
        self._turns += 1
        return reply, reward, self._turns == self.workload.turns, False, {"success": reward > 0.5}


@struct.dataclass
class _RandomTokens:
    """The same in JAX. Its state is a key and a count of turns."""

    words: int = struct.field(pytree_node=False)
    prompt: int = struct.field(pytree_node=False)
    reply: int = struct.field(pytree_node=False)
    turns: int = struct.field(pytree_node=False)

    @property
    def usual_reply(self) -> int:
        return self.reply + 1

    def tasks(self, split: str, indices: Any, task_overrides: Any = ()) -> Any:
        return indices

    def reset(self, task: Any, seed: jax.Array, step: jax.Array) -> tuple[Any, jax.Array]:
        key = jax.random.key(seed)
        return (key, jnp.int32(0)), self._tokens(key, self.prompt)

    def step(self, state: Any, action: jax.Array) -> StepResult:
        key = jax.random.fold_in(state[0], action @ (self.words + 3) ** jnp.arange(len(action)))
        reply, done = self._tokens(key, self.reply), state[1] + 1 == self.turns
        return StepResult((key, state[1] + 1), reply, jax.random.uniform(key), done, done)

    def verify(self, state: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        return jax.random.bernoulli(state[0]), {}

    def _tokens(self, key: jax.Array, count: int) -> jax.Array:
        cue = self.words + _CONTROLS.index(ASSISTANT)
        return jnp.append(jax.random.randint(key, (count - 1,), 0, self.words), cue)
