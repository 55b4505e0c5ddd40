"""What is measured between steps: held-out success, and apart from it the training reward."""

import contextlib
import dataclasses
import time

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host
from turnax.experiments.evaluation.evidence import NotMeasured
from turnax.experiments.evaluation.held_out import fixed_request, success_by_task, success_metrics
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
    if config.env is None or (stage == "sft" and stage != list(config.plan)[-1]):
        return False
    scheduled = stage != "sft" and config.eval.every and step % config.eval.every == 0
    return bool(scheduled) or step in (0, config.plan[stage])


def measure(
    agent: Agent, variables: Variables, stage: str, step: int, baseline: Host | None
) -> Measurement:
    started, config = time.perf_counter(), agent.config
    pool = agent.dialogue.env.num_tasks(config.eval.split)
    episodes = agent.rollouts(variables, fixed_request(config.eval, pool))
    outcomes = outcomes_of(episodes, config.eval.samples)
    metrics = prefixed("eval", success_metrics(outcomes, baseline))
    if config.monitor.tasks and stage != "sft" and config.plan[stage]:
        metrics |= prefixed("monitor", _reward(agent, variables, step if stage == "rl" else 0))
    if config.eval.pass_k and step == config.plan[stage]:
        metrics |= prefixed("eval", _pass_at_k(agent, variables))
    metrics["time/eval"] = time.perf_counter() - started
    return Measurement(Groups(episodes, config.eval.samples), success_by_task(outcomes), metrics)


def _pass_at_k(agent: Agent, variables: Variables) -> Metrics:
    config = agent.config.eval
    sampled = dataclasses.replace(config, samples=config.pass_k, temperature=1.0)
    request = fixed_request(sampled, agent.dialogue.env.num_tasks(config.split))
    outcomes = outcomes_of(agent.rollouts(variables, request), config.pass_k)
    metrics: Metrics = dict.fromkeys(f"pass@{k}" for k in pass_ks(config.pass_k))
    for k in pass_ks(config.pass_k):
        with contextlib.suppress(NotMeasured):
            metrics[f"pass@{k}"] = pass_at(k, outcomes).value
    return metrics


def _reward(agent: Agent, variables: Variables, step: int) -> Metrics:
    """On fixed training tasks, since the curriculum moves a batch to whatever is still hard.

    It decodes as evaluation does. Sampled reward would rise as the policy merely grew sharper.
    """
    config = agent.config
    tasks = min(config.monitor.tasks, config.eval.tasks)
    fixed = dataclasses.replace(config.eval, split="train", tasks=tasks)
    request = fixed_request(fixed, agent.dialogue.env.num_tasks("train"))
    episodes = agent.rollouts(variables, dataclasses.replace(request, step=step))
    episodes = episodes.take(episodes.valid)
    return {
        "reward/mean": float(episodes.returns.mean(dtype=float)),
        "reward/std": float(episodes.returns.std(dtype=float)),
        "success": float(episodes.success.mean()),
        "tasks": len(set(episodes.task.tolist())),
    }
