"""From finished episodes to a `Trajectory`, and what to say about those that were lost."""

import itertools
import logging
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from turnax.algos.policy.details import BLANK, Details, last_entries
from turnax.algos.sizes import power_of_two
from turnax.algos.trajectory import End, Trajectory
from turnax.experiments.core import hosts
from turnax.experiments.core.errors import UserError
from turnax.experiments.rollout.blame import assign_blame, pay_spoiled_least
from turnax.experiments.rollout.outcomes import metric_columns
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.tasks.episode import NO_REWARD, PROMPT_TOO_LONG, Action, Episode
from turnax.experiments.tasks.guard import GuardedEnv
from turnax.experiments.tasks.protocol import missing_verdict
from turnax.experiments.tasks.runner import EnvRunner
from turnax.experiments.tasks.tokenized import Limits
from turnax.experiments.tasks.workers import EnvWorker

_BLAMED = ". What the agent wrote caused that, so they are paid least"

_log = logging.getLogger(__name__)


def score_and_check(
    workers: Sequence[EnvWorker],
    max_turns: int,
    episodes: Sequence[Episode],
    request: RolloutRequest,
) -> None:
    """What is left to do once all of a request's episodes in an environment have ended."""
    spec = workers[0].env.spec
    starts = [start for start in request.starts() for _ in range(request.group_size)]

    def play_again(env: GuardedEnv, place: int) -> Episode:
        runner = EnvRunner(env, max_turns).reset(starts[place])
        runner.run(map(Action, episodes[place].texts[1::2]))
        runner.run_out_of_tokens("the replay")  # a token limit is what ended it, if nothing else
        return runner.episode

    def replay(places: Sequence[int]) -> list[Episode]:
        turns = zip(itertools.cycle(workers), places)
        waits = [worker.start(play_again, worker.env, place) for worker, place in turns]
        return [wait() for wait in waits]

    if not request.may_all_fail:
        assign_blame(episodes, request.group_size, replay)
    spec.score(starts, episodes)
    for episode in episodes:
        if spec.has_success and episode.end == End.AGENT_ERROR:  # its verifier may have broken too
            episode.verdict = episode.success
    finished = [episode.has_verdict for episode in episodes if episode.end == End.FINISHED]
    if not all(finished) and any(e.has_verdict for e in episodes if e.error is None):
        raise missing_verdict(spec.name, ", in every episode or in none")
    if not request.may_all_fail:
        settle_lost(episodes, spec.name, request.is_evaluation, spec.scores_in_batches)


def settle_lost(
    episodes: Sequence[Episode], name: str, is_evaluation: bool, scores_in_batches: bool = False
) -> None:
    """Scores the episodes that the agent spoiled, and reports all that were lost on any host.

    An outage in every episode stops the run, unless a verifier that `scores_in_batches` still gave
    an evaluation its verdicts. A training batch may also happen to draw only unusable tasks.
    """
    pay_spoiled_least(episodes)
    own = [(episode.end, episode.error or "", episode.has_verdict) for episode in episodes]
    every = list(itertools.chain(*hosts.gather(own)))
    spoiled = [error for end, error, _ in every if end == End.AGENT_ERROR]
    lost = [error for end, error, _ in every if end == End.ENV_ERROR]
    unusable = [error for error in lost if error.startswith((PROMPT_TOO_LONG, NO_REWARD))]
    outages = [error for error in lost if not error.startswith((PROMPT_TOO_LONG, NO_REWARD))]
    is_verified = scores_in_batches and any(has_verdict for _, _, has_verdict in every)
    is_useless = not is_verified if is_evaluation else bool(outages)
    if len(lost) == len(every) and is_useless:
        raise UserError(f"{name} failed in every episode, with {(outages or lost)[0]}")
    for alike, remark in [(outages, ""), (unusable, ""), (spoiled, _BLAMED)]:
        if alike:
            share = 100 * len(alike) / len(every)
            _log.warning("%.3g%% of episodes lost to %s%s", share, alike[0], remark)


def to_trajectory(
    episodes: Sequence[Episode], request: RolloutRequest, prefix: np.ndarray, limits: Limits
) -> Trajectory:
    """Every row starts with `prefix`, and has at most `limits.max_tokens` after it."""
    # The number of rows is a shape, and each shape compiles.
    shape = len(episodes), power_of_two(max(len(e.rows) for e in episodes)), limits.max_tokens
    tokens, length = np.zeros(shape, np.int32), np.zeros(shape[:2], np.int32)
    logp, turn = tokens.astype(np.float32), tokens - 1
    rewards = np.zeros((len(episodes), limits.max_turns), np.float32)
    for i, episode in enumerate(episodes):
        rewards[i, : len(episode.rewards)] = episode.rewards
        for j, row in enumerate(episode.rows):
            length[i, j] = len(row.tokens) - len(prefix)
            for array, name in [(tokens, "tokens"), (logp, "logp"), (turn, "turn")]:
                array[i, j, : length[i, j]] = getattr(row, name)[len(prefix) :]
    has_verdict = np.array([episode.has_verdict for episode in episodes], bool)
    return Trajectory(
        prefix=prefix,
        tokens=tokens.reshape(len(episodes), -1),
        length=length,
        logp=logp.reshape(len(episodes), -1),
        turn=turn.reshape(len(episodes), -1),
        loss_mask=turn.reshape(len(episodes), -1) >= 0,
        rewards=rewards,
        success=np.array([episode.success for episode in episodes], bool),
        end=np.array([episode.end for episode in episodes], np.int32),
        task=np.repeat(request.tasks, request.group_size).astype(np.int32),
        group=np.arange(len(episodes), dtype=np.int32) // request.group_size,
        truncated_turns=np.array([episode.truncated_turns for episode in episodes], np.int32),
        metrics=metric_columns(episodes),
        states=number_states([e.states for e in episodes], request, limits.max_turns),
        has_verdict=None if has_verdict.all() else has_verdict,
        details=_details(episodes, shape, len(prefix)),
    )


def _details(episodes: Sequence[Episode], shape: tuple[int, ...], prefix: int) -> Details | None:
    """Lays what the sampler reported out as the tokens are."""
    arrays: dict[str, np.ndarray] = {}
    rows = [(i, j, row) for i, episode in enumerate(episodes) for j, row in enumerate(episode.rows)]
    for i, j, row in rows:
        for length, details in row.details.items():
            end = length - prefix
            for name, x in last_entries(details, end).items():
                if name not in arrays:
                    arrays[name] = np.full((*shape, *x.shape[1:]), BLANK[name])
                arrays[name][i, j, end - len(x) : end] = x
    return {name: x.reshape(len(x), -1, *x.shape[3:]) for name, x in arrays.items()} or None


def number_states(
    states: Iterable[Sequence[Hashable]], request: RolloutRequest, max_turns: int
) -> np.ndarray | None:
    """Each group's distinct states, numbered in the order in which they first appear."""
    if not request.with_states:
        return None
    numbers = np.full((len(request.tasks) * request.group_size, max_turns), -1, np.int32)
    known: list[dict[Hashable, int]] = [{} for _ in request.tasks]
    for i, keys in enumerate(states):
        seen = known[i // request.group_size]
        numbers[i, : len(keys)] = [seen.setdefault(key, len(seen)) for key in keys]
    return numbers
