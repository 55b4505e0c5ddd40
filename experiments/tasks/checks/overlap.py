"""Whether an environment's held-out tasks are among its training tasks."""

import collections
import itertools
from collections.abc import Iterable, Iterator

from turnax.experiments.tasks.checks.scripts import run_script, started
from turnax.experiments.tasks.episode import Start
from turnax.experiments.tasks.guard import GuardedEnv
from turnax.experiments.tasks.pools import FRESH_SEEDS


def overlaps(env: GuardedEnv, starts: Iterable[Start]) -> Iterator[str]:
    """A few recurring prompts are no leak if play shows that they hide the rest of the task."""
    if (overlap := env.spec.split.overlap) is None:
        return
    if env.spec.held_out != FRESH_SEEDS:
        yield f"leak: {overlap}"
    elif not _prompts_hide_tasks(env, starts):
        advice = "If a hidden state differs, give a task_key"
        yield f"leak: {overlap}, as far as their prompts tell. {advice}"


def _prompts_hide_tasks(env: GuardedEnv, starts: Iterable[Start]) -> bool:
    """Whether two tasks with one prompt go on differently, under one seed and one player.

    The player is a demonstrator, or else one that repeats the prompt.
    """
    player = next(iter(env.spec.demonstrators), "")
    continuations = collections.defaultdict(set)
    for start in starts:
        runner = started(env, start._replace(seed=0))
        echo = itertools.cycle(runner.episode.texts[:1])
        episode = run_script(runner, None if player else echo, player)
        if episode.error is None:
            prompt, *rest = episode.texts
            continuations[prompt].add((*rest, episode.total_reward))
    return any(len(seen) > 1 for seen in continuations.values())
