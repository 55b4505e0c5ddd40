"""Evaluates what a run has trained."""

from collections.abc import Iterable
from pathlib import Path

from turnax.experiments.config.loading import flatten, from_dict, merge, parse_overrides, to_dict
from turnax.experiments.devices import choose_devices, replicate
from turnax.experiments.errors import UserError
from turnax.experiments.evaluation.held_out import evaluate_policy
from turnax.experiments.rollout.environments import open_environment
from turnax.experiments.rollout.summary import Metrics
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.policies import trained_policy
from turnax.experiments.training.agent import Agent

_OVERRIDABLE = "eval", "env", "rollout", "devices", "precision"


def evaluate(
    run: str | Path, overrides: Iterable[str] = (), *, checkpoint: str | None = None
) -> Metrics:
    """The `eval/` metrics of the latest checkpoint, or of a named one, without that prefix."""
    folder, changes = RunFolder(Path(run)), parse_overrides(overrides)
    config = from_dict(merge(to_dict(folder.config()) | {"devices": None}, changes))
    if fixed := [key for key in flatten(changes) if key.split(".")[0] not in _OVERRIDABLE]:
        raise UserError(
            f"{fixed[0]} has no effect here. Evaluation reads {', '.join(_OVERRIDABLE)}."
        )
    if config.env is None:
        raise UserError(f"{run} was trained without an environment. Name one, as in env=game.")
    devices = choose_devices(config.devices)
    env = open_environment(config.env)
    model, variables = trained_policy(folder, checkpoint)
    with Agent(config, model, env, devices) as agent:
        result = evaluate_policy(agent.rollouts, replicate(variables, devices), env, config.eval)
    return {name.removeprefix("eval/"): value for name, value in result.metrics().items()}
