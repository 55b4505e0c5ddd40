"""Policies with their weights: a new one, a pretrained one, or what a run has trained.

Weights from files are lazy, and are read as they are placed on devices.
"""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
from tokenizers import Tokenizer

from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.initialization import init_adapters, init_variables, weight_shapes
from turnax.algos.policy.transformer import Variables
from turnax.experiments.config.schema import TINY, Config, PolicyConfig
from turnax.experiments.core import seeding
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import atomic, remove
from turnax.experiments.core.redaction import around_keys
from turnax.experiments.models.hub import model_folder
from turnax.experiments.models.model import Model, read_model, tiny_model
from turnax.experiments.models.template import system_with_tools
from turnax.experiments.models.tiny import MERGES, learn_tokenizer, tiny_files
from turnax.experiments.models.weights import (
    by_layer,
    fingerprint,
    merge_adapters,
    read_weights,
    trainable,
    write_weights,
)
from turnax.experiments.runs.checkpoints import Checkpoints, Position
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.harness import Harness
from turnax.experiments.tasks.samples import sample_texts

_log = logging.getLogger(__name__)
_init_variables = jax.jit(init_variables, static_argnums=0)


def load_policy(config: Config, env: EnvSpec | Harness | None) -> tuple[Model, Variables]:
    """What `config.policy` names, with fresh adapters if it asks for them."""
    policy = config.policy
    if policy.name == TINY:
        env = env if isinstance(env, EnvSpec) else None
        # The system message never changes, so to a model with no language it is one token.
        symbols = [*env.symbols, system_with_tools(env.system_prompt, env.tools)] if env else []
        symbols = around_keys(symbols, env.secrets if env else ())  # the vocabulary is stored
        base = _tiny_tokenizer(config, env) if env and not env.symbols else None
        model = tiny_model(tiny_files(policy, symbols, base))
        variables = _new_weights(model.arch, config.seed)
    else:
        model, variables = load_pretrained(policy)
    model = model.with_adapters(policy.lora_rank, policy.lora_alpha)
    if not policy.lora_rank:
        return model, trainable(variables)
    key = jax.random.key(seeding.integer(config.seed, "lora"))
    return model, by_layer(variables) | init_adapters(model.arch, key)


def _tiny_tokenizer(config: Config, env: EnvSpec) -> Tokenizer | None:
    """Learned from the environment's text, unless a judge or a teacher must read its tokens."""
    judge = config.rl.judge.name if config.rl.judge else None
    for name in filter(None, [judge, config.rl.teacher]):
        if (run := RunFolder(Path(name))).is_run and (other := run.model()).is_tiny:
            return Tokenizer.from_buffer(other.files["tokenizer.json"])
    if not (merges := MERGES if config.policy.merges is None else config.policy.merges):
        return None
    shown = config.sft.demonstrator or next(iter(env.demonstrators), None)
    texts = sample_texts(env, shown, config.rollout.step_timeout)
    return learn_tokenizer(around_keys(texts, env.secrets), merges)


def load_pretrained(policy: PolicyConfig) -> tuple[Model, Variables]:
    """A Hub model, a model folder, or a run folder. The result has no adapters."""
    run = RunFolder(Path(policy.name))
    if run.is_run:
        if "judge" in run.config().plan and policy.revision is None:
            _log.warning("warning: %s trained a judge, which is no longer a policy", policy.name)
        model, variables = trained_policy(run, policy.revision, policy.chat_template_kwargs)
        return model.with_adapters(0, None), merge_adapters(model.arch, variables)
    folder = model_folder(policy.name, policy.revision)
    model = read_model(folder, policy.chat_template_kwargs)
    return model, read_weights(folder, model.arch)


def trained_policy(
    run: RunFolder, checkpoint: str | None = None, template_kwargs: Mapping[str, Any] | None = None
) -> tuple[Model, Variables]:
    """The policy at the named checkpoint, or at the latest."""
    checkpoints = run.checkpoints()
    at, model = checkpoints.find(checkpoint), run.model(template_kwargs)
    return model, frozen_weights(run, model) | trained_weights(checkpoints, at, model.arch)


def split_weights(variables: Variables) -> tuple[Variables, Variables]:
    """Those that train, and those that do not."""
    name = "lora" if "lora" in variables else "params"
    return {name: variables[name]}, {key: value for key, value in variables.items() if key != name}


def trained_weights(checkpoints: Checkpoints, at: Position, arch: Architecture) -> Variables:
    weights: Variables = checkpoints.read(at, "weights", split_weights(weight_shapes(arch))[0])
    return weights


def keep_base(run: RunFolder, config: Config, frozen: Variables) -> None:
    """Copies the weights under the adapters, if they are a checkpoint of another run."""
    if frozen and RunFolder(Path(config.policy.name)).is_run:
        remove(run.base)
        with atomic(run.base) as partial:
            partial.mkdir()
            write_weights(partial, frozen)


def frozen_weights(run: RunFolder, model: Model) -> Variables:
    """Under LoRA the checkpoints hold the adapters only, and the base is loaded again."""
    config, arch = run.config(), model.with_adapters(0, None).arch
    policy = config.policy
    if not policy.lora_rank:
        return {}
    bases: Iterable[Variables]
    if run.base.exists():
        bases = [read_weights(run.base, arch)]
    elif policy.name == TINY:
        bases = [_new_weights(arch, config.seed)]
    elif (other := RunFolder(Path(policy.name))).is_run:  # format 1 did not say which checkpoint
        names = map(str, reversed(other.checkpoints().positions()))
        bases = (load_pretrained(dataclasses.replace(policy, revision=name))[1] for name in names)
    else:
        bases = [read_weights(model_folder(policy.name, policy.revision), arch)]
    for base in bases:
        if fingerprint(base) == run.info().get("base_weights"):
            return by_layer(base)
    if run.base.exists():
        raise UserError(f"the weights in {run.base} are damaged. Restore them from a backup.")
    raise UserError(
        f"{policy.name} has changed since {run.path} trained adapters for it. "
        "Restore it, or set policy.revision in that run's config.yaml."
    )


def _new_weights(arch: Architecture, seed: int) -> Variables:
    return dict(_init_variables(arch, jax.random.key(seeding.integer(seed, "weights"))))
