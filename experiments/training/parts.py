"""Binds an algorithm's parts to their options, and tries each before any training."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from turnax.algos.algorithms import INPUTS, TOKENWISE_LOSSES, TOKENWISE_REDUCTIONS, TOP_INPUTS
from turnax.algos.arrays import jit_to_host
from turnax.algos.credit import Figures
from turnax.algos.objectives import PolicyGradient, Preference
from turnax.algos.policy.architecture import Architecture
from turnax.algos.policy.details import BLANK, ROUTES, TOP_IDS, TOP_LOGP, Details
from turnax.experiments.config.loading import with_secrets
from turnax.experiments.config.parts import Part, find_part
from turnax.experiments.config.schema import AlgoConfig, Config
from turnax.experiments.core.errors import USER_CODE_ERRORS, UserError, describe
from turnax.experiments.tasks.tokenized import Limits

_SAMPLE = np.random.default_rng(0).normal(size=(4, 7)).astype(np.float32)
_RESULTS = {"reduction": 2, "selector": 2}  # how many values come before a part's metrics, if not 1

_log = logging.getLogger(__name__)


class WrongResult(Exception):
    """The message says what came instead."""


def bind(part: Part, options: Mapping[str, Any]) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """A function from all the inputs on offer, by name, to the part's result and its metrics.

    It is a pytree in which the float options are traced and the rest are static.
    """
    given = {key: options[key] for key in part.options() if key in options}
    traced = {key: value for key, value in given.items() if isinstance(value, float)}
    static = {key: value for key, value in given.items() if key not in traced}
    return jax.tree_util.Partial(_with_static(part, json.dumps(static)), traced)


@functools.cache  # an equal function must be the same object, or it would compile again
def _with_static(part: Part, static: str) -> Callable[..., tuple[Any, dict[str, Any]]]:
    def call(traced: dict[str, Any], /, **inputs: Any) -> tuple[Any, dict[str, Any]]:
        result, size = part.call(inputs, json.loads(static) | traced), _RESULTS.get(part.kind, 1)
        if (
            isinstance(result, tuple)
            and len(result) == size + 1
            and isinstance(result[-1], Mapping)
        ):
            return result[0] if size == 1 else result[:-1], dict(result[-1])
        return result, {}

    return call


@contextlib.contextmanager
def calling(part: Part, wanted: str, is_trial: bool = False) -> Iterator[None]:
    """Around a call of a part, and the checks of its result."""
    try:
        yield
    except WrongResult as error:
        raise UserError(f"{part} must return {wanted}, and gave {error}") from None
    except UserError:
        raise
    except USER_CODE_ERRORS as error:
        where = " on made-up data" if is_trial else ""
        raise UserError(f"{part} failed{where}: {describe(error)}") from error


def require_shape(result: Any, *shapes: tuple[int, ...]) -> None:
    if getattr(result, "shape", None) not in shapes:
        kind = f"shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        raise WrongResult(kind)


def as_figures(part: Part, metrics: Mapping[str, Any]) -> Figures:
    return {f"{part.kind}/{name}": (np.asarray(x, np.float64), None) for name, x in metrics.items()}


def top_tokens_of(config: Config) -> int:
    """Says how many of its likeliest tokens the sampler must report for the config's loss."""
    reads_them = find_part("rl", "loss", config.algo.loss).takes(*TOP_INPUTS)
    return config.rl.top_tokens if reads_them else 0


def blank_details(config: Config, arch: Architecture, shape: tuple[int, ...]) -> Details | None:
    """Makes arrays like those that the sampler would report for an RL batch of this shape."""
    sizes: dict[str, tuple[int, ...]] = {}
    if top := min(top_tokens_of(config), arch.vocab_size):
        sizes = {TOP_IDS: (top,), TOP_LOGP: (top,)}
    if arch.experts_per_token:
        sizes[ROUTES] = arch.layers, arch.experts_per_token
    return {name: np.full((*shape, *size), BLANK[name]) for name, size in sizes.items()} or None


def policy_objective(config: Config, limits: Limits, precision: str) -> tuple[PolicyGradient, Part]:
    """Also gives the part that is its loss."""
    algo, rl, options = config.algo, config.rl, with_secrets(config.algo.options, "algo")
    if algo.reduction == "seq-mean-token-sum-norm" and options["norm_length"] is None:
        longest = limits.max_turns * limits.turn_tokens
        options["norm_length"] = float(
            min(longest, limits.max_tokens) if limits.history is None else longest
        )
    loss, reduction = (find_part("rl", kind, getattr(algo, kind)) for kind in ("loss", "reduction"))
    if loss.is_plugin:
        _check_loss(loss, bind(loss, options))
    if reduction.is_plugin:
        _check_reduction(reduction, bind(reduction, options))
    # In float32 the sampler and the trainer agree to about 1e-6, which leaves nothing to correct.
    # A loss that reads the sampler's likeliest tokens corrects for the gap by itself.
    has_gap = (precision != "float32" or rl.lag > 0) and not loss.takes(*TOP_INPUTS)
    corrects = has_gap if rl.importance_sampling == "auto" else rl.importance_sampling
    objective = PolicyGradient(
        token_loss=bind(loss, options),
        reduction=bind(reduction, options),
        kl_coef=rl.kl_coef,
        kl_estimator=rl.kl_estimator,
        entropy_coef=rl.entropy_coef,
        trains_entropy=rl.entropy_coef > 0 or loss.takes("entropy"),
        sums_over_tokens=loss.name in TOKENWISE_LOSSES and reduction.name in TOKENWISE_REDUCTIONS,
        importance_cap=rl.importance_cap if corrects else None,
        value_coef=rl.value_coef,
        value_clip=rl.value_clip,
        # A user's loss may have terms of its own, which no advantage scales and no clip stops.
        measures_clipping=not loss.is_plugin,
    )
    return objective, loss


def preference_objective(config: AlgoConfig) -> Preference:
    part = find_part("preference", "loss", config.loss)
    loss, turn = bind(part, with_secrets(config.options, "algo")), np.zeros(_SAMPLE.shape, np.int32)
    inputs = dict(zip(INPUTS["preference"]["loss"], [_SAMPLE, _SAMPLE, turn, turn], strict=True))
    with calling(part, "one loss for each pair, and metrics that are numbers or one for each pair"):
        result, metrics = jax.eval_shape(_call, loss, **inputs)
        require_shape(result, _SAMPLE.shape[:1])
        for value in metrics.values():
            require_shape(value, (), result.shape)
    return Preference(loss)


def _call(function: Callable[..., Any], /, **inputs: Any) -> Any:
    return function(**inputs)


compiled_call = jit_to_host(_call)


def _check_loss(part: Part, loss: Callable[..., Any]) -> None:
    mask, logp = _SAMPLE > -0.5, -np.abs(_SAMPLE)
    inputs = dict.fromkeys(INPUTS["rl"]["loss"], 0.9 * logp) | {"logp": logp, "entropy": -logp}
    inputs |= {"advantages": _SAMPLE[::-1], "mask": mask, "turn": np.where(mask, 0, -1)}
    top_logp = logp[..., None] - np.array([1, 2], np.float32)
    inputs |= {"top_logp": top_logp, "sampler_top_logp": 1.1 * top_logp}
    with calling(part, "an array with the shape of logp"):
        whole, metrics = compiled_call(loss, **inputs)
        require_shape(whole, logp.shape)
        half = compiled_call(loss, **{name: x[:2] for name, x in inputs.items()})[0]
    if not part.takes("logp", "entropy"):
        raise UserError(f"{part} takes neither logp nor entropy, so it has no gradient")
    if not np.isfinite(whole[mask]).all():
        _log.warning("warning: %s is not finite on made-up data", part)
    with calling(part, "metrics that are numbers, or have one for each row or for each token"):
        for value in metrics.values():
            require_shape(value, (), logp.shape[:1], logp.shape)
    if not np.allclose(whole[:2][mask[:2]], half[mask[:2]], atol=1e-5, equal_nan=True):
        message = "warning: %s mixes rows, so its gradient depends on micro-batches and devices"
        _log.warning(message, part)


def _check_reduction(part: Part, reduction: Callable[..., Any]) -> None:
    """Were it not a sum over rows, micro-batches and devices would change the gradient."""

    def run(per_token: np.ndarray, mask: np.ndarray) -> Any:
        result, metrics = compiled_call(reduction, per_token=per_token, mask=mask)
        for value in metrics.values():
            require_shape(value, (), mask.shape[:1], mask.shape)
        return result

    mask, first = _SAMPLE > -0.5, np.arange(len(_SAMPLE))[:, None] < 1
    with calling(part, "(total, count), both of them sums over rows"):
        if not (isinstance(whole := run(_SAMPLE, mask), tuple) and np.shape(whole) == (2,)):
            raise WrongResult("something else")
        in_parts = np.add(run(_SAMPLE, mask & first), run(_SAMPLE, mask & ~first))
        if not np.allclose(in_parts, whole, atol=1e-4) or run(0 * _SAMPLE, mask)[1] != whole[1]:
            raise WrongResult("a pair that is not")
