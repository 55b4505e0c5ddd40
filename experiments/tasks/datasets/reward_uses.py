"""Which settings read the reward, so that a dataset needs `env.reward` only for those."""

from collections.abc import Iterator

from turnax.experiments.config.parts import find_part
from turnax.experiments.config.schema import Config
from turnax.experiments.core.errors import UserError
from turnax.experiments.tasks.datasets.dataset import DatasetOptions

_REWARD_INPUTS = "rewards", "turn_rewards", "token_rewards", "values"  # a critic learns returns


def check_has_reward(config: Config, options: DatasetOptions) -> None:
    """Refuses a run that would learn from a reward that the dataset does not have."""
    if not options.reward and (use := next(_uses(config), None)):
        raise UserError(
            f"env.reward is missing, and {use} reads the reward. Name a function as FILE.py:NAME."
        )


def _uses(config: Config) -> Iterator[str]:
    plan, judge = config.plan, config.rl.judge
    if "sft" in plan and config.sft.teacher and config.sft.min_reward is not None:
        yield "sft.min_reward"
    if "preference" in plan and not config.preference.data:
        yield "the preference stage"
    is_replaced = config.algo.signal == "success" or (judge is not None and judge.use == "reward")
    if "rl" in plan and not is_replaced:
        advantage = find_part("rl", "advantage", config.algo.advantage)
        if advantage.takes(*_REWARD_INPUTS):
            yield str(advantage)
