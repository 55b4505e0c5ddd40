"""The game: "heal the ally and get to cover"."""

from typing import Literal

from pydantic import StrictBool
from pydantic.dataclasses import dataclass

from turnax.envs.declaration import Environment
from turnax.envs.game import rules, tasks
from turnax.envs.game.demonstrators import DEMONSTRATORS
from turnax.envs.game.rewards import REWARDS
from turnax.envs.options import RULES, CostOptions


@dataclass(frozen=True, kw_only=True, config=RULES)
class Game(CostOptions):
    reward: Literal["shaped", "outcome", "win_only"] = "shaped"
    hints: StrictBool = False

    def declare(self) -> Environment:
        return Environment(
            name="game",
            instructions=rules.INSTRUCTIONS,
            tools=rules.TOOLS,
            fields=rules.HINTED_FIELDS if self.hints else rules.FIELDS,
            max_turns=rules.MAX_TURNS,
            tasks=tasks.generate(),
            reset=rules.reset,
            step=rules.step,
            reward=self.with_costs(REWARDS[self.reward], rules.MAX_TURNS),
            verify=rules.verify,
            demonstrators=DEMONSTRATORS,
            space=tasks.space(),
            idle_tool=rules.IDLE,
        )
