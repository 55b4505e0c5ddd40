"""Held-out evaluation. It reads the verifier, and never the training reward."""

import dataclasses

import numpy as np

from turnax.algos.policy.transformer import Variables
from turnax.algos.trajectory import Host, Trajectory
from turnax.experiments.config.schema import EvalConfig
from turnax.experiments.evaluation.intervals import paired_gain, wilson
from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.request import Request, Rollouts
from turnax.experiments.rollout.summary import Metrics, summarise


@dataclasses.dataclass(frozen=True)
class Evaluation:
    episodes: Trajectory
    per_task: Host  # each task's success rate; NaN if environment errors lost all its episodes

    def metrics(self, baseline: Host | None = None) -> Metrics:
        """With the `per_task` of an earlier evaluation, also the gain since then."""
        judged = self.per_task[~np.isnan(self.per_task)]
        low, high = wilson(float(judged.mean()), len(judged))
        metrics = summarise(self.episodes, "eval")
        metrics = {name: x for name, x in metrics.items() if "/metrics/reward/" not in name}
        metrics |= {"eval/success": float(judged.mean()), "eval/tasks": len(judged)}
        metrics |= {"eval/success_low": low, "eval/success_high": high}
        if baseline is not None:
            names = "eval/gain", "eval/gain_low", "eval/gain_high"
            metrics |= dict(zip(names, paired_gain(baseline, self.per_task), strict=True))
        return metrics


def evaluate_policy(
    rollouts: Rollouts, variables: Variables, env: TaskEnv, config: EvalConfig
) -> Evaluation:
    """Every evaluation of every run meets the same tasks with the same luck, so they pair up."""
    tasks = env.spread(config.split, config.tasks)
    request = Request(config.split, tasks, config.samples, config.temperature, ("eval",))
    episodes = rollouts(variables, request)
    valid, success = (x.reshape(len(tasks), -1) for x in (episodes.valid, episodes.success))
    trials = np.where(valid.any(-1), valid.sum(-1), np.nan)
    return Evaluation(episodes, (success & valid).sum(-1) / trials)
