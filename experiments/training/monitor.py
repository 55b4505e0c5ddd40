"""What is measured between steps: held-out success, and apart from it the training reward."""

import contextlib
import dataclasses
import time

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host, Trajectory
from turnax.experiments.config.schema import EvalConfig
from turnax.experiments.evaluation.evidence import NotMeasured
from turnax.experiments.evaluation.held_out import (
    fixed_request,
    lost_counts,
    success_by_task,
    success_metrics,
)
from turnax.experiments.evaluation.measures import pass_at, pass_ks
from turnax.experiments.rollout.summary import Metrics, outcomes_of, prefixed
from turnax.experiments.runs.episodes import Groups
from turnax.experiments.training.agent import Agent


@dataclasses.dataclass(frozen=True)
class Measurement:
    held_out: Groups
    success_by_task: Host
    metrics: Metrics


def is_due(agent: Agent, stage: str, step: int) -> bool:
    """The next stage's step 0 shows where a warm start ended, so that needs none of its own."""
    config = agent.config
    if config.setting is None or stage == "judge":
        return False
    if stage == "sft" and stage != list(config.plan)[-1]:
        return False
    scheduled = stage != "sft" and config.eval.every and step % config.eval.every == 0
    return bool(scheduled) or step in (0, config.plan[stage])


def measure(
    agent: Agent, variables: Variables, stage: str, step: int, baseline: Host | None
) -> Measurement:
    started, config = time.perf_counter(), agent.config

    def play(how: EvalConfig, rl_step: int = 0) -> Trajectory:
        request = fixed_request(how, agent.num_tasks(how.split))
        request = dataclasses.replace(request, step=rl_step, policy_version=f"{stage}-{step}")
        return agent.rollouts(variables, request)

    episodes = play(config.eval)
    outcomes = outcomes_of(episodes, config.eval.samples)
    metrics = prefixed("eval", success_metrics(outcomes, baseline))
    if config.monitor.tasks and stage != "sft" and config.plan[stage]:
        # On fixed training tasks, since the curriculum moves a batch to whatever is still hard. It
        # decodes as evaluation does: sampled reward would rise as the policy merely grew sharper.
        tasks = min(config.monitor.tasks, config.eval.tasks)
        fixed = dataclasses.replace(config.eval, split="train", tasks=tasks)
        metrics |= prefixed("monitor", _reward(agent, play(fixed, step if stage == "rl" else 0)))
    if config.eval.pass_k and step == config.plan[stage]:
        sampled = dataclasses.replace(config.eval, samples=config.eval.pass_k, temperature=1.0)
        metrics |= prefixed("eval", _pass_at_k(play(sampled), config.eval.pass_k))
    metrics["time/eval"] = time.perf_counter() - started
    return Measurement(Groups(episodes, config.eval.samples), success_by_task(outcomes), metrics)


def _pass_at_k(episodes: Trajectory, samples: int) -> Metrics:
    outcomes = outcomes_of(episodes, samples)
    metrics: Metrics = dict.fromkeys(f"pass@{k}" for k in pass_ks(samples))
    metrics |= prefixed("pass_k", lost_counts(outcomes))
    for k in pass_ks(samples):
        with contextlib.suppress(NotMeasured):
            metrics[f"pass@{k}"] = pass_at(k, outcomes).value
    return metrics


def _reward(agent: Agent, episodes: Trajectory) -> Metrics:
    counts = lost_counts(outcomes_of(episodes, 1))
    episodes = episodes.take(episodes.valid)
    paid = agent.judged(episodes)
    errors = agent.judge.against_verifier(paid, episodes) if agent.judge else {}
    return (
        prefixed("judge", errors)
        | counts
        | {
            "reward/mean": float(paid.returns.mean(dtype=float)),
            "reward/std": float(paid.returns.std(dtype=float)),
            "success": float(episodes.success.mean()),
            "tasks": len(set(episodes.task.tolist())),
        }
    )
