"""`turnax memory`: what a run needs on each device, from the programs that it would compile.

They are compiled for shapes alone, so no weight is read and the devices may be virtual.
"""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from turnax.algos.batch import trained_rows
from turnax.algos.objectives import Likelihood, Objective, Targets
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.initialization import weight_shapes
from turnax.algos.policy.rounding import rounded_copies
from turnax.algos.policy.transformer import Transformer, Variables
from turnax.algos.policy.value_head import init_value_head
from turnax.algos.update import TrainState
from turnax.experiments.config.parts import find_part
from turnax.experiments.config.schema import TINY, Config
from turnax.experiments.core.devices import Devices, choose_devices, memory_limit
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.files import read_json_object
from turnax.experiments.core.lazy import LazyArray
from turnax.experiments.core.memory import peak_rss_gb
from turnax.experiments.core.placement import bytes_per_device, is_sharded, place
from turnax.experiments.inference.engine import Engine
from turnax.experiments.models import memory
from turnax.experiments.models.compute import (
    choose_compute,
    preferred_compute,
    without_library_kernel,
)
from turnax.experiments.models.hf_config import read_architecture
from turnax.experiments.models.hub import model_folder
from turnax.experiments.models.model import Model, read_model
from turnax.experiments.models.peft_format import is_adapter
from turnax.experiments.models.pretrained import find_base
from turnax.experiments.models.weights import by_layer, has_weights, read_weights
from turnax.experiments.runs import policies
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.tasks.environments import EnvSpec
from turnax.experiments.tasks.sources import open_environment
from turnax.experiments.tasks.tokenized import (
    CONTEXT_TOKENS,
    EPISODE_TOKENS,
    Limits,
    TokenizedEnv,
    context_tokens,
)
from turnax.experiments.training.learner import HostLearner
from turnax.experiments.training.optimizer import optimizer_of, state_shapes
from turnax.experiments.training.parts import blank_details, policy_objective, preference_objective

FORMAT_VERSION = 1
_STATE = "weights", "optimizer", "reference", "other_models", "runtime"
_PHASES = {"update": ("update",), "rollout": ("sampler_weights", "kv_cache", "decoding")}
_MEANINGS = {
    "weights": "trained and frozen",
    "optimizer": "its state, such as Adam's moments",
    "reference": "the starting policy, for the KL term or for preferences",
    "other_models": "a teacher or a judge",
    "runtime": "Python and the compiler, which share a CPU's memory",
    "update": "gradients and activations, during an update",
    "sampler_weights": "the sampler's copy of the weights that train, during a rollout",
    "kv_cache": "during a rollout",
    "decoding": "temporaries, during a rollout",
}


class _Shapes(NamedTuple):
    arch: Architecture
    variables: Variables
    model: Model | None  # if it has a tokenizer


def plan_memory(config: Config, *, device_gb: float | None = None) -> dict[str, Any]:
    """docs/reference/devices.md describes the result.

    The plan is for this machine's kind of device, or for accelerators with `device_gb` each.
    """
    if device_gb is not None and not 0 < device_gb < math.inf:
        raise UserError(f"a device's memory must be above 0 GB, not {device_gb}")
    devices, own = _devices(config.devices)
    notes: list[str] = []
    arch, variables, model = _policy_shapes(config, notes)
    limit = device_gb * 1e9 if device_gb else memory_limit(own)
    compute = _planned_compute(arch, config, devices, limit, own)
    # A CPU that stands in for an accelerator would widen every rounded weight at once.
    is_stand_in = compute.keeps_rounded and devices[0].platform == "cpu"
    compiled_as = dataclasses.replace(compute, keeps_rounded=False) if is_stand_in else compute
    transformer = Transformer(arch, compiled_as)
    limits, prefix = _lengths(config, model, notes)
    trained, frozen = place(policies.split_weights(variables), devices, config.shard)

    learner = HostLearner(transformer, devices, config.micro_batch_tokens)
    parts = _update_parts(config, learner, TrainState(trained, frozen, None), limits, prefix)
    if is_stand_in:
        copies = jax.eval_shape(lambda x: rounded_copies(x, compute), frozen | trained)
        parts["update"] += bytes_per_device(copies) // (len(devices) if config.shard else 1)
    judge = config.rl.judge and config.rl.judge.name
    others = [(config.rl.teacher, config.rl.teacher_revision), (judge, None)]
    parts["other_models"] = sum(
        bytes_per_device(
            place(_pretrained_shapes(name, at, notes, model).variables, devices, config.shard)
        )
        for name, at in others
        if name and "rl" in config.plan
    )
    parallel = 0
    if config.task_source:
        parallel = config.rollout.parallel or memory.rows_that_fit(
            transformer, limits.max_tokens, devices
        )
        parallel = min(parallel, _most_episodes(config, transformer))
        engine = Engine(transformer, prefix, parallel, limits.max_tokens, devices)
        parts |= _rollout_parts(config, engine, TrainState(trained, frozen, None), devices)
    if limit is None:  # this process has loaded and compiled much the same as a run would
        parts["runtime"] = int(peak_rss_gb() * 1e9 / len(devices))

    gb = {name: parts.get(name, 0) / 1e9 for name in _MEANINGS}
    phases = {phase: sum(gb[name] for name in names) for phase, names in _PHASES.items()}
    state = sum(gb[name] for name in _STATE)
    total = state + (sum(phases.values()) if config.rl.lag else max(phases.values()))
    can_cut_batch = learner.micro_batch_tokens > max(limits.max_tokens, 512)
    is_virtual = limit is None and len(devices) > 1
    available = None if is_virtual else (limit or memory.device_bytes(devices)) / 1e9
    return {
        "format_version": FORMAT_VERSION,
        "per_device_gb": total,
        "parts": gb,
        "device_gb": available,
        "fits": available and total <= available,
        "advice": _advice(config, gb, can_cut_batch) if available and total > available else [],
        "devices": len(devices),
        "precision": transformer.compute.dtype,
        "micro_batch_tokens": learner.micro_batch_tokens,
        "parallel": parallel,
        "episode_tokens": limits.max_tokens,
        "prefix_tokens": len(prefix),
        "compiled_for": devices[0].platform,
        "notes": notes,
    }


def memory_lines(plan: dict[str, Any]) -> Iterator[str]:
    total = f"{plan['per_device_gb']:.2f} GB on each device"
    yield f"{total}, with devices={plan['devices']} and {plan['precision']}."
    for name, size in plan["parts"].items():
        if size:
            yield f"  {name.replace('_', ' '):<16}{size:7.2f} GB  {_MEANINGS[name]}"
    yield (
        "That is for episodes of {episode_tokens:,} tokens after a prefix of {prefix_tokens:,}, "
        "rollout.parallel={parallel} and micro_batch_tokens={micro_batch_tokens}."
    ).format(**plan)
    yield from (f"note: {note}" for note in plan["notes"])
    if plan["device_gb"]:
        verdict = "It fits" if plan["fits"] else "It does NOT fit"
        yield " ".join([f"{verdict} in {plan['device_gb']:.1f} GB.", *plan["advice"]])


def _devices(count: int | None) -> tuple[Devices, Any]:
    """Those to compile for, which are virtual if there are too few real ones, and a real one."""
    try:
        return (devices := choose_devices(count)), devices[0]
    except UserError:
        if len(virtual := jax.devices("cpu")) < (count or 1):
            raise
        return tuple(virtual[:count]), jax.local_devices()[0]


def _planned_compute(
    arch: Architecture, config: Config, devices: Devices, limit: float | None, own: Any
) -> ComputeConfig:
    compute = preferred_compute(arch, config.precision, "gpu" if limit else "cpu")
    if devices[0] == own and own.platform != "cpu":
        compute = choose_compute(arch, config.precision, own)
    else:
        compute = without_library_kernel(compute)
    if limit is None:
        return compute
    return memory.within_memory(compute, arch, config, len(devices), limit, trains=True)


def _policy_shapes(config: Config, notes: list[str]) -> _Shapes:
    """As `load_policy` gives them."""
    policy = config.policy
    if policy.name == TINY:
        model, variables = policies.load_policy(config, open_environment(config))
        return _Shapes(model.arch, _abstract(variables), model)
    arch, variables, known = _pretrained_shapes(policy.name, policy.revision, notes)
    arch = dataclasses.replace(arch, lora_rank=policy.lora_rank)
    shapes = weight_shapes(arch)
    return _Shapes(arch, shapes | variables if policy.lora_rank else shapes, known)


def _pretrained_shapes(
    name: str, revision: str | None, notes: list[str], lender: Model | None = None
) -> _Shapes:
    run = RunFolder(Path(name))
    folder = run.path / "model" if run.is_run else model_folder(name, revision, with_weights=False)
    if is_adapter(folder):
        folder, _ = find_base(name, folder, with_weights=False)
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} is not a model folder: it has no config.json")
    settings = read_json_object(folder / "config.json")
    has_tokenizer = any(folder.glob("tokenizer.*"))
    model = read_model(folder, lender=lender) if has_tokenizer else None
    arch = model.arch if model else read_architecture(settings, str(folder))
    if has_weights(folder):
        return _Shapes(arch, _abstract(read_weights(folder, arch)), model)
    dtype = "float32" if run.is_run else settings.get("dtype") or settings.get("torch_dtype")
    if dtype not in ("float32", "bfloat16", "float16"):
        notes.append(f"the config.json of {name} names no dtype, so this assumes bfloat16.")
        dtype = "bfloat16"
    unread = jax.tree.map(lambda x: LazyArray(x.shape, jnp.dtype(dtype), list), weight_shapes(arch))
    return _Shapes(arch, _abstract(by_layer(unread)), model)


def _lengths(config: Config, model: Model | None, notes: list[str]) -> tuple[Limits, np.ndarray]:
    """Of the episodes, and the prefix that they share."""
    rollout = config.rollout
    if model and config.env and isinstance(env := open_environment(config), EnvSpec):
        tokenized = TokenizedEnv(model, env, rollout)
        return tokenized.limits, tokenized.prefix
    stated = [rollout.max_tokens, config.sft.max_tokens, config.preference.max_tokens]
    default = CONTEXT_TOKENS if config.harness else EPISODE_TOKENS
    tokens = max(
        filter(None, stated), default=context_tokens(rollout, default, rollout.max_turns or 1)
    )
    notes.append(
        "the prompts were not read, so any shared prefix is counted as part of an episode."
    )
    return Limits(rollout.max_turns or 1, rollout.turn_tokens or tokens, tokens), np.zeros(
        0, np.int32
    )


def _most_episodes(config: Config, model: Transformer) -> int:
    """In one request, unless the environment has fewer tasks than an evaluation asks for."""
    trained = config.rl.tasks * config.rl.group_size
    probes = 2**31 if config.curriculum.mode == "probe" else 0
    evaluated = config.eval.tasks * config.eval.samples
    return memory.most_episodes(config, model, max(trained, probes), evaluated)


def _update_parts(
    config: Config, learner: HostLearner, state: TrainState, limits: Limits, prefix: np.ndarray
) -> dict[str, int]:
    objective: Objective = Likelihood()
    stage, targets, head, keys = config.algo.stage, [], {}, "sft.batch_size"
    has_reference, count = "preference" in config.plan, config.sft.batch_size
    if stage == "preference":
        objective, count = preference_objective(config.algo), 2 * config.preference.batch_size
        targets, keys = ["ref_logp"], "2 × preference.batch_size"
    elif stage == "rl":
        objective, loss = policy_objective(config, limits, learner.model.compute.dtype)
        has_reference |= config.rl.kl_coef > 0 or loss.takes("ref_logp")
        count = config.rl.tasks * config.rl.group_size // config.rl.minibatches
        keys = "rl.tasks × rl.group_size / rl.minibatches"
        targets = [name for name in Targets._fields[1:] if name not in ("monitored", "details")]
        if find_part("rl", "advantage", config.algo.advantage).takes("values"):
            head = place(
                _abstract(init_value_head(learner.model.arch)), learner.devices, config.shard
            )
    if count % learner.num_devices:
        raise UserError(f"{learner.num_devices} devices do not divide a batch of {count} ({keys})")
    tokens = np.zeros((count, limits.max_tokens), np.int32)
    zeros = dict.fromkeys(targets, tokens.astype(np.float32))
    details = blank_details(config, learner.model.arch, tokens.shape) if stage == "rl" else None
    rows = trained_rows(prefix, tokens, tokens - 1, details=details, **zeros)
    trained = state.trained | head
    optimizer = optimizer_of(config, stage, learning_rate=1.0)
    opt_state = place(state_shapes(optimizer, trained), learner.devices, config.shard)
    state = TrainState(trained, state.frozen, opt_state)
    used = learner.lowered(state, rows, objective, optimizer).compile().memory_analysis()
    return {
        "weights": bytes_per_device((trained, state.frozen)),
        "optimizer": bytes_per_device(state.opt_state),
        "reference": bytes_per_device(state.policy) * has_reference,
        "update": used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes,
    }


def _rollout_parts(
    config: Config, engine: Engine, state: TrainState, devices: Devices
) -> dict[str, int]:
    variables, snapshot = state.variables, 0
    if config.rl.lag:  # the sampler then has whole weights, and its own copy of those that train
        variables = place(_abstract(variables), devices)
        outside = (x for name, x in state.trained.get("params", {}).items() if name != "layers")
        snapshot = bytes_per_device(_abstract([*outside]))
        snapshot += bytes_per_device(_abstract(state.frozen)) * is_sharded(state.frozen)
    parts = engine.memory(variables)
    return parts | {"sampler_weights": parts["sampler_weights"] + snapshot}


def _advice(config: Config, gb: dict[str, float], can_cut_batch: bool) -> list[str]:
    """The largest parts come first, and those too small to matter are left out."""
    update = "Lower micro_batch_tokens." if can_cut_batch else "Lower rollout.max_tokens."
    state = sum(gb[name] for name in _STATE) + gb["update"] * (not config.policy.lora_rank)
    options = [(state, advice) for advice in memory.state_advice(config)]
    options += [(gb["update"], update), (gb["kv_cache"], "Lower rollout.parallel.")]
    options += [(gb["sampler_weights"] + gb["kv_cache"], "Set rl.lag=0.")] * (config.rl.lag > 0)
    ranked = sorted(options, key=lambda option: -option[0])
    return [advice for size, advice in ranked if size > sum(gb.values()) / 20]


def _abstract(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
