"""The game's rewards."""

from turnax.envs.events import Amount, Events
from turnax.envs.game.rules import MAX_TURNS
from turnax.envs.rewards import Reward, with_process


def _outcome(events: Events) -> Amount:
    own = events.details
    return 1.0 * own.healed + 1.0 * own.both_in_cover - 2.0 * own.death


_OUTCOME = Reward(_outcome, minimum=-2.0)
_PROCESS = {
    "exposed_move": Reward(lambda e: -0.3 * e.details.exposed_move, minimum=-0.3 * MAX_TURNS),
    "first_check": Reward(lambda e: 0.1 * e.details.first_check),
    "missing_item": Reward(lambda e: -1.0 * e.details.missing_item, minimum=-1.0 * MAX_TURNS),
}
REWARDS = {
    "shaped": with_process(_OUTCOME, _PROCESS, weight=1.0),
    "outcome": _OUTCOME,
    # Wrong on purpose: it pays for ending alive in cover, with or without the ally.
    "win_only": Reward(lambda events: events.details.took_cover),
}
