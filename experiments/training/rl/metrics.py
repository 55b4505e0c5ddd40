"""The metrics of an RL step's rollouts. Those that evaluation shares are in rollout/outcomes.py."""

import numpy as np

from turnax.algos.trajectory import Trajectory
from turnax.experiments.core.errors import UserError
from turnax.experiments.core.metrics import Metrics, mean, prefixed
from turnax.experiments.rollout.failures import failure_shares
from turnax.experiments.rollout.outcomes import outcomes_of, summarise
from turnax.experiments.runs.episodes import EpisodeGroups
from turnax.experiments.tasks.sources import is_scored
from turnax.experiments.training.context import TrainContext
from turnax.experiments.training.rl.batches import Batch, has_signal
from turnax.experiments.training.rl.state import Evolved


def summarise_rollouts(
    context: TrainContext, original: Trajectory, first_batch: Batch, evolved: Evolved
) -> tuple[EpisodeGroups, Metrics]:
    """Of the batch before resampling and replay, so that algorithms' figures can be compared.

    `original` has the verifier's verdicts, where the batch may have a judge's.
    """
    size, judge = context.config.rl.group_size, context.judge
    episodes = first_batch.episodes._replace(
        success=original.success, has_verdict=original.has_verdict
    )
    outcomes, sampled = outcomes_of(episodes, size), episodes.turn >= 0
    metrics = _reward_metrics(*first_batch[:2], size) | prefixed("rollout", summarise(outcomes))
    if not is_scored(context.task_source):  # every reward is then 0, which says nothing
        metrics = {name: x for name, x in metrics.items() if "/reward/" not in name}
    metrics |= prefixed("analysis/failures", failure_shares(outcomes))
    metrics["rollout/entropy"] = mean(-episodes.logp[sampled & episodes.valid[:, None]])
    if judge:
        metrics |= prefixed("rollout/judge", judge.against_verifier(episodes, original))
    if (monitored := monitored_token(context)) is not None:
        uses = (sampled & (episodes.tokens == monitored)).sum()
        metrics["rollout/token/per_turn"] = uses / max(episodes.num_turns.sum(), 1)
    kept = np.repeat(
        has_signal(first_batch.advantages, size) | (not context.config.algo.resample), size
    )
    return EpisodeGroups(
        episodes, size, first_batch.advantages, episodes.valid & kept, evolved
    ), metrics


def monitored_token(context: TrainContext) -> int | None:
    if (text := context.config.monitor.token) is None:
        return None
    ids = context.model.chat.tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) != 1:
        raise UserError(f"monitor.token must be one token, and {text!r} is {len(ids)}")
    return int(ids[0])


def _reward_metrics(episodes: Trajectory, advantages: np.ndarray, group_size: int) -> Metrics:
    columns = episodes.returns, episodes.success, episodes.valid
    returns, success, valid = (x.reshape(-1, group_size) for x in columns)
    signal = has_signal(advantages, group_size)[:, None]
    no_advantage = ~signal[:, 0]
    lowest = returns.min(-1, where=valid, initial=np.inf, keepdims=True)
    equal, counted = (returns == lowest).all(-1, where=valid), valid.any(-1)
    by_verdict = {
        "analysis/all_pass_groups": mean((no_advantage & success.all(-1, where=valid))[counted]),
        "analysis/all_fail_groups": mean((no_advantage & ~success.any(-1, where=valid))[counted]),
    }
    return {
        "rollout/reward/mean": mean(returns[valid]),
        # In these two stored names, "valid" means with an advantage, and "zero_adv" equal rewards.
        "rollout/reward/valid_mean": mean(returns[valid & signal]),
        "rollout/reward/zero_frac": mean(returns[valid] == 0),
        "analysis/zero_adv_groups": mean(equal[counted]),
        "analysis/no_signal_groups": mean(no_advantage[counted]),
    } | (by_verdict if episodes.has_success else {})
