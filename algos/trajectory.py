"""The record of a batch of episodes, which joins rollouts, rewards and updates."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from turnax.algos.arrays import Array
from turnax.algos.policy.details import BLANK, Details

LARGEST_REWARD = 1e18  # float32 can square that


class End(enum.IntEnum):
    """Why an episode ended. Only `ENV_ERROR` keeps it out of the loss and the baseline."""

    FINISHED = 0
    TURN_LIMIT = 1
    TOKEN_LIMIT = 2
    ENV_ERROR = 3  # an outage, or a task that cannot be played
    AGENT_ERROR = 4  # what the agent wrote broke the environment or the reward


ERRORS = End.ENV_ERROR, End.AGENT_ERROR


class Trajectory(NamedTuple):
    """One episode at each index of the first axis. The members of a group are neighbours.

    Tokens are the ids that the policy read and sampled, never text tokenised again. A row is one
    context. An episode has one, unless a harness rewrote its history. Its R rows of T tokens lie
    end to end, so whatever sums along that axis sums over the episode. The arrays are NumPy's,
    except inside a compiled step.
    """

    prefix: Array  # [P] what every row starts with; the rest describes what follows it
    tokens: Array  # [episodes, R × T] anything past a row's `length`
    length: Array  # [episodes, R]
    logp: Array  # [episodes, R × T] of each sampled token, at the sampling temperature; else 0
    turn: Array  # [episodes, R × T] the turn in which each token was sampled; −1 if it was read
    loss_mask: Array  # [episodes, R × T] which of the sampled tokens may be trained on
    rewards: Array  # [episodes, turns]
    success: Array  # [episodes] the verifier's verdict, or a judge's
    end: Array  # [episodes] an `End`
    task: Array  # [episodes]
    group: Array  # [episodes] equal for episodes that began alike, and so can be compared
    truncated_turns: Array  # [episodes] how many of its turns a token limit cut short
    metrics: dict[str, Array]  # [episodes] each; NaN where an episode did not report one
    # [episodes, turns] if asked for: equal where turns of a group began alike; −1 after the end
    states: Array | None = None
    # [episodes] whether `success` was given; None if all were
    has_verdict: Array | None = None
    # [episodes] once a judge has set `success`: the verifier's 0 or 1, or NaN if it gave none
    verified: Array | None = None
    # [episodes, R × T, ...] what else the sampler reported, as in `policy/details.py`
    details: Details | None = None

    @property
    def has_success(self) -> bool:
        return self.has_verdict is None or has_success(self.has_verdict, self.success, self.end)

    @property
    def valid(self) -> Array:
        return self.end != End.ENV_ERROR.value

    @property
    def trained(self) -> Array:
        """Marks the tokens that enter the loss."""
        return (self.turn >= 0) & self.loss_mask & self.valid[:, None]

    @property
    def lost(self) -> np.ndarray:
        """Which episodes ended in an error, whoever caused it."""
        return np.isin(self.end, ERRORS)

    @property
    def returns(self) -> np.ndarray:
        # Summed in float32, the same rewards in another order could differ in the last bit, and
        # GRPO's division by the standard deviation would turn that into an advantage.
        return np.asarray(self.rewards.sum(-1, dtype=np.float64), np.float32)

    @property
    def num_turns(self) -> Array:
        return self.turn.max(-1) + 1

    @property
    def row_width(self) -> int:
        return int(self.tokens.shape[1] // self.length.shape[1])

    def rows_of(self, episode: int) -> list[range]:
        """The places of the tokens of each row that is not empty."""
        width, lengths = self.row_width, enumerate(self.length[episode].tolist())
        return [range(i * width, i * width + length) for i, length in lengths if length]

    def take(self, index: Array) -> "Trajectory":
        """The episodes that an index array or a mask selects."""
        taken: Trajectory = jax.tree.map(lambda x: x[index], self._replace(prefix=None))
        return taken._replace(prefix=self.prefix)


def has_success(has_verdict: np.ndarray, success: np.ndarray, end: np.ndarray) -> bool:
    """Whether these episodes come from an environment with a notion of success.

    One that hit a limit may lack a verdict all the same, so those that finished decide.
    """
    is_sound = ~np.isin(end, ERRORS)
    if not is_sound.any():
        return bool(has_verdict.any() or (end == End.ENV_ERROR).all())
    telling = end == End.FINISHED if (end == End.FINISHED).any() else is_sound
    return bool(has_verdict[telling].any() or success.any())


def concatenate(parts: Sequence[Trajectory]) -> Trajectory:
    """The episodes of all parts, whose prefix and a row together have one length."""
    names = sorted({name for part in parts for name in part.metrics})
    rows, prefix = max(part.length.shape[1] for part in parts), parts[0].prefix
    if not all(np.array_equal(part.prefix, prefix) for part in parts):
        prefix = prefix[:0]
    width = max(len(part.prefix) + part.row_width for part in parts) - len(prefix)

    reported = {name: x for part in parts for name, x in (part.details or {}).items()}
    first_groups = np.cumsum([0, *(part.group.max(initial=-1) + 1 for part in parts[:-1])])

    def episodes(part: Trajectory, first_group: int) -> Trajectory:
        absent = np.full(len(part.task), np.nan, np.float32)
        metrics = {name: part.metrics.get(name, absent) for name in names}
        states = None if any(x.states is None for x in parts) else part.states
        verified = None if any(x.verified is None for x in parts) else part.verified
        known = np.ones_like(part.success) if part.has_verdict is None else part.has_verdict
        details = dict(part.details or {})
        for name in reported.keys() - details.keys():
            details[name] = np.full(part.tokens.shape + reported[name].shape[2:], BLANK[name])
        part = part._replace(details=details or None)
        return _widened(part, rows, width, len(prefix))._replace(
            prefix=np.zeros(0),
            group=part.group + first_group,
            metrics=metrics,
            states=states,
            has_verdict=known,
            verified=verified,
        )

    alike = map(episodes, parts, first_groups.tolist())
    joined: Trajectory = jax.tree.map(lambda *x: np.concatenate(x), *alike)
    return joined._replace(prefix=prefix)


def with_room_for(part: Trajectory, tokens: int, turns: int) -> Trajectory:
    """Pads the episodes to rows of so many tokens, the prefix among them, and to so many turns."""
    more = [(0, 0), (0, turns - part.rewards.shape[1])]
    states = None if part.states is None else np.pad(part.states, more, constant_values=-1)
    wide = _widened(part, part.length.shape[1], tokens, prefix=0)
    return wide._replace(prefix=part.prefix[:0], rewards=np.pad(part.rewards, more), states=states)


def _widened(part: Trajectory, rows: int, width: int, prefix: int) -> Trajectory:
    """With that many rows of that width, into which all but the start of its prefix has moved."""
    moved, more = part.prefix[prefix:], [(0, 0), (0, rows - part.length.shape[1])]

    def widen(x: np.ndarray, start: np.ndarray | int, fill: int) -> np.ndarray:
        of_a_token = x.shape[2:]
        wide = np.full((len(x), rows, width, *of_a_token), fill, x.dtype)
        own = wide[:, : part.length.shape[1], len(moved) : len(moved) + part.row_width]
        own[:] = x.reshape(own.shape)
        wide[:, :, : len(moved)] = start
        return wide.reshape(len(x), rows * width, *of_a_token)

    details = {name: widen(x, BLANK[name], BLANK[name]) for name, x in (part.details or {}).items()}
    return part._replace(
        tokens=widen(part.tokens, moved, 0),
        logp=widen(part.logp, 0, 0),
        turn=widen(part.turn, -1, -1),
        loss_mask=widen(part.loss_mask, False, False),
        details=details or None,
        length=np.pad(part.length + np.int32(len(moved)) * (part.length > 0), more),
    )
