"""The record of a batch of episodes, which joins rollouts, rewards and updates."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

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
    end to end, so whatever sums along that axis sums over the episode.
    """

    prefix: np.ndarray  # [P] what every row starts with; the rest describes what follows it
    tokens: np.ndarray  # [episodes, R × T] anything past a row's `length`
    length: np.ndarray  # [episodes, R]
    logp: np.ndarray  # [episodes, R × T] of each sampled token, at the sampling temperature; else 0
    turn: np.ndarray  # [episodes, R × T] the turn of each sampled token; −1 elsewhere
    rewards: np.ndarray  # [episodes, turns]
    success: np.ndarray  # [episodes] the verifier's verdict
    end: np.ndarray  # [episodes] an `End`
    task: np.ndarray  # [episodes]
    truncated_turns: np.ndarray  # [episodes] how many of its turns a token limit cut short
    metrics: dict[str, np.ndarray]  # [episodes] each; NaN where an episode did not report one
    # [episodes, turns] if asked for: equal where turns of a group began alike; −1 after the end
    states: np.ndarray | None = None
    has_verdict: np.ndarray | None = (
        None  # [episodes] whether `success` was given; None if all were
    )

    @property
    def has_success(self) -> bool:
        return self.has_verdict is None or has_success(self.has_verdict, self.success, self.end)

    @property
    def valid(self) -> np.ndarray:
        return np.asarray(self.end != End.ENV_ERROR)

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
    def num_turns(self) -> np.ndarray:
        return np.asarray(self.turn.max(-1) + 1)

    @property
    def row_width(self) -> int:
        return int(self.tokens.shape[1] // self.length.shape[1])

    def rows_of(self, episode: int) -> list[range]:
        """The places of the tokens of each row that is not empty."""
        width, lengths = self.row_width, enumerate(self.length[episode].tolist())
        return [range(i * width, i * width + length) for i, length in lengths if length]

    def take(self, index: np.ndarray) -> "Trajectory":
        """The episodes that an index array or a mask selects."""
        taken: Trajectory = jax.tree.map(lambda x: x[index], self._replace(prefix=None))  # type: ignore[arg-type]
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

    def episodes(part: Trajectory) -> Trajectory:
        absent = np.full(len(part.task), np.nan, np.float32)
        metrics = {name: part.metrics.get(name, absent) for name in names}
        states = None if any(x.states is None for x in parts) else part.states
        wide = _widened(part, rows, width, len(prefix))
        known = np.ones_like(part.success) if part.has_verdict is None else part.has_verdict
        return wide._replace(prefix=np.zeros(0), metrics=metrics, states=states, has_verdict=known)

    joined: Trajectory = jax.tree.map(lambda *x: np.concatenate(x), *map(episodes, parts))
    return joined._replace(prefix=prefix)


def _widened(part: Trajectory, rows: int, width: int, prefix: int) -> Trajectory:
    """With that many rows of that width, into which all but the start of its prefix has moved."""
    moved, more = part.prefix[prefix:], [(0, 0), (0, rows - part.length.shape[1])]

    def widen(x: np.ndarray, start: np.ndarray | int, fill: int) -> np.ndarray:
        x = x.reshape(*part.length.shape, part.row_width)
        x = np.pad(
            x, [*more, (len(moved), width - len(moved) - part.row_width)], constant_values=fill
        )
        x[..., : len(moved)] = start
        return x.reshape(len(x), rows * x.shape[2])

    return part._replace(
        tokens=widen(part.tokens, moved, 0),
        logp=widen(part.logp, 0, 0),
        turn=widen(part.turn, -1, -1),
        length=np.pad(part.length + np.int32(len(moved)) * (part.length > 0), more),
    )
